"""Packed weights in PyTorch. Importing this also teaches transformers and diffusers, if installed, to load bundles."""

import warnings
from importlib.util import find_spec

from welter.torch._compress import compress, warm_up, weight_bytes
from welter.torch._files import load_file
from welter.torch._linear import PackedLinear
from welter.torch._plans import decoding_ahead, use_plan
from welter.torch._tensor import PackedTensor
from welter.torch._tune import tune

__all__ = [
    "PackedLinear",
    "PackedTensor",
    "compress",
    "decoding_ahead",
    "load_file",
    "tune",
    "use_plan",
    "warm_up",
    "weight_bytes",
]

# A version that Welter cannot work with must not keep anyone from the rest of this package.
try:
    if find_spec("transformers"):
        from welter.torch._transformers import WelterConfig

        __all__ += ["WelterConfig"]
except ImportError as error:
    warnings.warn(f"transformers cannot load Welter's bundles, which need version 5.17: {error}", stacklevel=2)

try:
    if find_spec("diffusers"):
        from welter.torch import _diffusers  # noqa: F401
except (ImportError, RuntimeError) as error:  # diffusers reports a failed import as a RuntimeError.
    warnings.warn(f"diffusers cannot load Welter's bundles: {error}", stacklevel=2)
