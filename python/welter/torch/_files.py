"""Tensors from bundles and from ordinary safetensors files."""

import functools
import mmap
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from welter import _core
from welter.torch._native import queue_on

_DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


class StoredTensor:
    """A tensor on disk, as it was before packing. Nothing is read until `read`."""

    def __init__(self, open_reader: Callable[[], _core.TensorReader], index: int, entry: _core.TensorEntry) -> None:
        self.open_reader, self.index, self.entry = open_reader, index, entry

    @property
    def dtype(self) -> torch.dtype:
        if self.entry.dtype not in _DTYPE_NAMES:
            raise _core.Error(f"{self.entry.name!r} is of type {self.entry.dtype}, which PyTorch does not have")
        return getattr(torch, _DTYPE_NAMES[self.entry.dtype])

    @property
    def shape(self) -> torch.Size:
        shape = self.entry.shape
        if self.entry.dtype == "F4" and shape:  # PyTorch counts pairs.
            shape[-1] //= 2
        return torch.Size(shape)

    def read(self, device: torch.device, transient: bool = False, rows: range | None = None) -> Tensor:
        """Decodes all of it, or these `rows`, on `device` if Welter runs there, and checks the checksums.

        On the host a `transient` tensor gets pages of its own, since malloc would keep its memory once it is freed.
        """
        shape, dtype = self.shape if rows is None else torch.Size((len(rows), *self.shape[1:])), self.dtype
        if device.type == "cuda" and _core.built_with_cuda():
            tensor = torch.empty(shape, dtype=dtype, device=device)
        elif transient and shape.numel() > 0:
            pages = mmap.mmap(-1, shape.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
            tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        out = tensor.data_ptr(), tensor.nbytes, queue_on(tensor.device)
        if rows is None:
            self.open_reader().read(self.index, *out)
        else:
            self.open_reader().read_rows(self.index, rows.start, len(rows), *out)
        return tensor.to(device)


def stored_tensors(paths: Iterable[str | os.PathLike[str]]) -> dict[str, StoredTensor]:
    """The tensors of these files or folders, by name. As in transformers, a later path overrides an earlier one."""
    # A reader that has served a GPU holds staging buffers, so only one is kept open.
    open_reader = functools.lru_cache(maxsize=1)(_core.TensorReader)
    tensors: dict[str, StoredTensor] = {}
    for path in map(Path, paths):
        files: dict[str, str] = {}
        for index, entry in enumerate(open_reader(path).tensors()):
            if files.setdefault(entry.name, entry.file) != entry.file:
                both = f"{files[entry.name]!r} and {entry.file!r}"
                raise _core.Error(f"{path}: both {both} hold {entry.name!r}; load one file at a time")
            tensors[entry.name] = StoredTensor(functools.partial(open_reader, path), index, entry)
    return tensors


def load_file(path: str | os.PathLike[str], device: str | int | torch.device = "cpu") -> dict[str, Tensor]:
    """Reads a packed or ordinary safetensors file, or a folder of them, into ordinary tensors on `device`."""
    return {name: tensor.read(torch.device(device)) for name, tensor in stored_tensors([path]).items()}
