"""Tensors from bundles and from ordinary safetensors files."""

import mmap
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from welter import _core
from welter._hub import BaseArgument, fetch, fetch_bases, resolve, resolve_bases
from welter.torch.native import queue_on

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


def stored_tensors(
    paths: Iterable[str | os.PathLike[str]], base: BaseArgument = None, *, lazily: bool = True, download: bool = False
) -> dict[str, StoredTensor]:
    """The tensors of these files or folders, by name. As in transformers, a later path overrides an earlier one.

    A delta's base is looked for at once, or `lazily` at the first read. With `download`, files and bases that
    are needed from the Hub are fetched. Otherwise only a `base` that is named on the Hub is.
    """
    opened = list(map(Path, paths))
    reader = _core.TensorReader.of_all(opened)
    if omissions := reader.omissions():
        raise _core.Error(f"{'; '.join(omissions)}. What is there loads one file at a time")

    lock, is_ready = threading.Lock(), False

    def open_reader() -> _core.TensorReader:
        nonlocal is_ready
        with lock:
            if not is_ready:
                for file in reader.needed_files() if download else ():
                    fetch(file, into_same_cache=True)
                reader.open_bases(fetch_bases(base, opened) if download else resolve_bases(base))
                is_ready = True
        return reader

    tensors: dict[str, StoredTensor] = {}
    for index, entry in enumerate(reader.tensors()):
        if (earlier := tensors.get(entry.name)) and earlier.entry.path == entry.path:
            both = f"{earlier.entry.file!r} and {entry.file!r}"
            raise _core.Error(f"{opened[entry.path]}: both {both} hold {entry.name!r}; load one file at a time")
        tensors[entry.name] = StoredTensor(open_reader, index, entry)
    if not lazily:
        open_reader()
    return tensors


def load_file(
    path: str | os.PathLike[str], device: str | int | torch.device = "cpu", *, base: BaseArgument = None
) -> dict[str, Tensor]:
    """Reads a packed or ordinary safetensors file, a folder of them or a model on the Hub into tensors on `device`.

    A folder that lacks a shard is refused. `base` is a delta's base, if it is no longer where it was.
    """
    tensors = stored_tensors([resolve(path)], base)
    return {name: tensor.read(torch.device(device)) for name, tensor in tensors.items()}
