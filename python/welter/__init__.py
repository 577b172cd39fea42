"""Lossless compression of model weights. This module needs no PyTorch; `welter.torch` runs what it packs.

Each function returns what the subcommand of the same name prints with `--json`, and raises `Error` on failure.
`threads=0` uses every core. `progress`, if given, is called with the bytes done and the bytes in all.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from welter import _core
from welter._core import Error, __version__
from welter._hub import resolve

__all__ = ["Error", "__version__", "inspect", "pack", "unpack", "verify"]

_Path = str | os.PathLike[str]
_Progress = Callable[[int, int], object] | None


def pack(
    source: _Path,
    destination: _Path,
    only: str | Iterable[str] | None = None,
    *,
    threads: int = 0,
    progress: _Progress = None,
) -> dict[str, Any]:
    """Packs a model folder, one file, or a model on the Hugging Face Hub into `destination`, which must not exist.

    With `only`, just the tensors whose names match one of those globs are compressed.
    """
    globs = [only] if isinstance(only, str) else list(only or ())
    return _report(_core.pack(resolve(source), destination, globs, threads, progress))


def unpack(bundle: _Path, destination: _Path, *, threads: int = 0, progress: _Progress = None) -> dict[str, Any]:
    """Restores every byte of what was packed into `destination`, which must not exist."""
    return _report(_core.unpack(bundle, destination, threads, progress))


def verify(
    bundle: _Path, against: _Path | None = None, *, threads: int = 0, progress: _Progress = None
) -> dict[str, Any]:
    """Checks every checksum and, with `against`, compares with the original. Returns only if all is well."""
    return _report(_core.verify(bundle, against, threads, progress))


def inspect(path: _Path, *, threads: int = 0, progress: _Progress = None) -> dict[str, Any]:
    """Describes a bundle, or what packing a model would save."""
    return _report(_core.inspect(path, threads, progress))


def _report(text: str) -> dict[str, Any]:
    report = json.loads(text)
    for warning in report.get("warnings", ()):
        warnings.warn(warning, stacklevel=3)
    return report
