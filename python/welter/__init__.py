"""Lossless compression of model weights. This module needs no PyTorch; `welter.torch` runs what it packs.

Each function returns what the subcommand of the same name prints with `--json`, and raises `Error` on failure.
`threads=0` uses every core. `progress`, if given, is called with the bytes done and the bytes in all.
`base` is a model or a bundle, or a list of them for a chain of deltas. Any model or bundle that is only read may be
named as `owner/name` or `owner/name@revision`, and is then downloaded from the Hugging Face Hub.
"""

import json
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from welter import _core
from welter._core import Error, __version__
from welter._hub import BaseArgument, fetch_bases, resolve, resolve_bases

__all__ = ["Error", "__version__", "inspect", "pack", "unpack", "update", "verify"]

_Path = str | os.PathLike[str]
_Globs = str | Iterable[str] | None
_Progress = Callable[[int, int], object] | None


def pack(
    source: _Path,
    destination: _Path | None = None,
    only: _Globs = None,
    *,
    base: BaseArgument = None,
    source_base: BaseArgument = None,
    share: bool = False,
    in_place: bool = False,
    revision: str | None = None,
    threads: int = 0,
    progress: _Progress = None,
) -> dict[str, Any]:
    """Packs a model folder, a bundle, one file, or a model on the Hub into `destination`, which must not exist.

    With `only`, just the tensors whose names match one of those globs are compressed. With `base`, differences from
    that model are stored; `source_base` is the base of a source that is a delta itself. With `share`, a tensor that is
    in several files is stored once. With `in_place`, the source itself becomes the bundle.
    """
    if in_place != (destination is None):
        raise TypeError("pack takes either a destination or in_place=True")
    folder = source if in_place else resolve(source, revision)
    bases = resolve_bases(base), resolve_bases(source_base)
    return _report(_core.pack(folder, destination, _globs(only), *bases, share, threads, progress))


def unpack(
    bundle: _Path,
    destination: _Path | None = None,
    *,
    only: _Globs = None,
    base: BaseArgument = None,
    salvage: bool = False,
    in_place: bool = False,
    threads: int = 0,
    progress: _Progress = None,
) -> dict[str, Any]:
    """Restores every byte of what was packed into `destination`, which must not exist.

    With `only`, just the files and tensors that match one of those globs. With `salvage`, all that is intact; the
    rest is listed under "losses", and in warnings. With `in_place`, the bundle itself becomes the original.
    """
    if in_place != (destination is None):
        raise TypeError("unpack takes either a destination or in_place=True")
    bundle = Path(bundle) if in_place else resolve(bundle)
    bases = resolve_bases(base) if salvage else fetch_bases(base, [bundle])
    return _report(_core.unpack(bundle, destination, _globs(only), bases, salvage, threads, progress))


def verify(
    bundle: _Path,
    against: _Path | None = None,
    *,
    base: BaseArgument = None,
    threads: int = 0,
    progress: _Progress = None,
) -> dict[str, Any]:
    """Checks every checksum and, with `against`, compares with the original. Returns only if all is well."""
    original = None if against is None else resolve(against)
    return _report(_core.verify(resolve(bundle), original, resolve_bases(base), threads, progress))


def update(bundle: _Path, *, threads: int = 0, progress: _Progress = None) -> dict[str, Any]:
    """Accepts the side files that were edited, added or removed in a bundle, but no change to its weights."""
    return _report(_core.update(bundle, threads, progress))


def inspect(
    path: _Path, *, base: BaseArgument = None, values: bool = True, threads: int = 0, progress: _Progress = None
) -> dict[str, Any]:
    """Describes a bundle, or what packing a model would save. With `values=False`, only its headers are read."""
    return _report(_core.inspect(resolve(path), resolve_bases(base), values, threads, progress))


def _globs(only: _Globs) -> list[str]:
    return [only] if isinstance(only, str) else list(only or ())


def _report(text: str) -> dict[str, Any]:
    report = json.loads(text)
    for warning in [*report.get("warnings", ()), *(f"lost: {loss}" for loss in report.get("losses", ()))]:
        warnings.warn(warning, stacklevel=3)
    return report
