"""`welter run` puts this folder on PYTHONPATH, so that each Python process of the program runs this file as it starts.

Welter is imported only after PyTorch or safetensors, since the program may first set variables that those read.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from runpy import run_path

_HERE = Path(__file__).parent

if sys.version_info >= (3, 10) and find_spec("welter") and find_spec("torch"):
    _when_imported = run_path(str(_HERE.parent / "_imports.py"))["when_imported"]
    for _library in ("torch", "safetensors"):
        _when_imported(_library, lambda _: __import__("welter.torch"))

# This file hides the environment's own `sitecustomize`, which must still run.
_hidden = PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(str(_HERE)) + 1 :])
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
