"""Packed files, in the forms that safetensors' and PyTorch's readers give and take."""

import contextlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from welter import _core
from welter._hub import BaseArgument
from welter.torch.deferred import defer
from welter.torch.files import StoredTensor, stored_tensors

_PYTORCH = ("pt", "torch", "pytorch")
_FIRST_KEY = b'{"__welter__"'  # It follows the 8 bytes of a packed safetensors header's length.
_LAST_BYTES = b"\x89WELTERI"  # Every packed file ends with them.

# A weak reference to the quantizer that is loading a model, if it takes the tensors one at a time. While it lives,
# `get_tensor` reads nothing yet. The reference is weak because a library does not tell a quantizer that a load failed.
deferring_for: ContextVar[Callable[[], Any]] = ContextVar("deferring_for", default=lambda: None)


class safe_open:
    """As `safetensors.safe_open`, for a packed or an ordinary file. A slice decodes only the rows that it lies in."""

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str = "pt",
        device: str | int | torch.device | None = "cpu",
        *,
        backend: str | None = None,
        base: BaseArgument = None,
    ) -> None:
        if framework not in _PYTORCH:
            raise ValueError(f"welter.torch reads PyTorch's tensors, so framework must be 'pt', not {framework!r}")
        self._path, self._device = filename, torch.device("cpu" if device is None else device)
        quantizer = deferring_for.get()()
        self._defers = quantizer is not None
        base = base or (quantizer and quantizer.quantization_config.base)
        self._tensors = stored_tensors([filename], base, download=self._defers)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *exception: object) -> None:
        self._tensors = {}

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def offset_keys(self) -> list[str]:
        return list(self._tensors)

    def metadata(self) -> dict[str, str] | None:
        with Path(self._path).open("rb") as file:  # Packing keeps it as it was.
            return json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._find(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        stored = self._find(name)
        return defer(stored) if self._defers and stored.shape else stored.read(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._tensors}

    def _find(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            from safetensors import SafetensorError  # Nothing else here needs that library.

            raise SafetensorError(f"{os.fspath(self._path)} does not contain tensor {name}")
        return self._tensors[name]


class _Slice:
    def __init__(self, stored: StoredTensor, device: torch.device) -> None:
        self._stored, self._device = stored, device

    def get_shape(self) -> list[int]:
        return list(self._stored.entry.shape)

    def get_dtype(self) -> str:
        return self._stored.entry.dtype

    def __getitem__(self, index: Any) -> Tensor:
        if index is Ellipsis or not self._stored.shape:
            return self._stored.read(self._device)[index]
        part = defer(self._stored)[index]
        return torch.empty(part.shape, dtype=part.dtype, device=self._device).copy_(part)


def open_any(original: Any, filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
    """`safetensors.safe_open`, which is `original`, for packed files too."""
    if framework in _PYTORCH and _is_packed(filename):
        return safe_open(filename, framework, *args, **kwargs)
    with _unpacked(filename) as path:  # safetensors keeps the file open, so it can be deleted at once.
        return original(path, framework, *args, **kwargs)


def deserialize_any(original: Any, bytes: Any) -> Any:
    """`safetensors.deserialize`, for a packed file's bytes too."""
    if bytes[8 : 8 + len(_FIRST_KEY)] != _FIRST_KEY:
        return original(bytes)
    with _unpacked(io.BytesIO(bytes)) as path:
        return original(path.read_bytes())


def load_any(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.load`, for packed files too."""
    with _unpacked(f) as source:
        return original(source, *args, **kwargs)


def _is_packed(source: Any) -> bool:
    """`source` is a path or an open file. Only the kinds of file that seek at no cost are looked into."""
    if isinstance(source, io.BytesIO | io.BufferedReader | io.FileIO) and source.seekable():
        start = source.tell()
        source.seek(max(start, source.seek(0, os.SEEK_END) - len(_LAST_BYTES)))
        last_bytes = source.read()
        source.seek(start)
        return last_bytes == _LAST_BYTES
    return isinstance(source, str | os.PathLike) and _core.is_packed_file(source)


@contextlib.contextmanager
def _unpacked(source: Any) -> Iterator[Any]:
    """`source` itself or, if it is packed, the path of its original in a private, temporary folder."""
    if not _is_packed(source):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(source, str | os.PathLike):
            with Path(folder, "packed").open("wb") as copy:
                shutil.copyfileobj(source, copy)
            source = copy.name
        original = Path(folder, f"original{Path(source).suffix}")
        _core.unpack(source, original, [], [], False, 0, None)  # `welter.unpack` may download a delta's base.
        yield original
