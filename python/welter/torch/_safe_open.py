"""Packed files, in the forms that safetensors' and PyTorch's readers give and take."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

import welter
from welter._hub import BaseArgument
from welter.torch._deferred import defer
from welter.torch._files import StoredTensor, stored_tensors

# For as long as this object lives, `get_tensor` reads nothing yet: it will take the tensors one at a time.
deferring_for: ContextVar[weakref.ref[Any] | None] = ContextVar("deferring_for", default=None)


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
        if framework not in ("pt", "torch", "pytorch"):
            raise ValueError(f"welter.torch reads PyTorch's tensors, so framework must be 'pt', not {framework!r}")
        self._path, self._device = filename, torch.device("cpu" if device is None else device)
        self._tensors = stored_tensors([filename], base)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *exception: object) -> None:
        self._tensors = {}

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def offset_keys(self) -> list[str]:
        return list(self._tensors)

    def metadata(self) -> dict[str, str] | None:
        # Packing keeps it as it was. `safetensors.safe_open` would lead back here.
        with safetensors._safetensors_rust.safe_open(self._path, "pt") as file:
            return file.metadata()

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._find(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        stored, taker = self._find(name), deferring_for.get()
        return defer(stored) if taker and taker() is not None and stored.shape else stored.read(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._tensors}

    def _find(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise safetensors.SafetensorError(f"{os.fspath(self._path)} does not contain tensor {name}")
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


@contextlib.contextmanager
def unpacked(path: str | os.PathLike[str]) -> Iterator[Path]:
    """The original of a packed file, in the folder for temporary files."""
    with tempfile.TemporaryDirectory() as folder:
        original = Path(folder, Path(path).name)
        welter.unpack(path, original)
        yield original


def unpack_bytes(packed: bytes) -> bytes:
    """The original of a packed file that is held in memory."""
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as source:
        Path(source.name).write_bytes(packed)
        with unpacked(source.name) as original:
            return original.read_bytes()
