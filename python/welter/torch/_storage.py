"""The bytes behind a `PackedTensor`, shared by all its views."""

import math
import mmap
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from welter import _core
from welter.torch import _native, _ops
from welter.torch._native import Info, matrix_info


class Packing(NamedTuple):
    """How a contiguous tensor maps to a packed matrix, whose rows are all its dimensions but the last, flattened."""

    info: Info
    shape: tuple[int, ...]
    transposed: bool = False  # The last two dimensions were swapped first.
    exact: bool = False
    merged: bool = False  # Several modules' weights are views of it.
    stays_on_host: bool = False  # Moving it to a GPU only pins the bytes, and the GPU reads them from there.
    reading_gpu: int | None = None  # That GPU.


class Storage:
    def __init__(self, packed: Tensor, packing: Packing) -> None:
        self.packed = packed
        self.packing = packing
        self._latest_move: weakref.ref[Storage] | None = None

    @classmethod
    def encode(cls, weight: Tensor, layout: str, transposed: bool) -> "Storage":
        matrix = (weight.mT if transposed else weight).detach().flatten(0, -2)
        packed, info = _native.encode(matrix, layout)
        return cls(packed, Packing(info, tuple(weight.shape), transposed))

    @property
    def matrix(self) -> _core.MatrixInfo:
        return matrix_info(self.packing.info)

    @property
    def device(self) -> torch.device:
        gpu = self.packing.reading_gpu
        return self.packed.device if gpu is None else torch.device("cuda", gpu)

    def numel(self) -> int:
        return math.prod(self.packing.shape)

    def decode(self) -> Tensor:
        matrix, shape = _ops.decode(self.packed, self.packing.info, self.device), self.packing.shape
        if self.packing.transposed:
            return matrix.view(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()
        return matrix.view(shape)

    def overwrite(self, weight: Tensor) -> None:
        """Packs `weight` as the old contents were packed."""
        old = self.packing
        new = Storage.encode(weight, self.matrix.layout, transposed=old.transposed)
        self.packed = new.packed if old.reading_gpu is None else _pinned_copy(new.packed)
        self.packing = old._replace(info=new.packing.info, shape=new.packing.shape)
        self._latest_move = None

    def clone(self) -> "Storage":
        in_host_memory = self.packing.reading_gpu is not None
        return Storage(_pinned_copy(self.packed) if in_host_memory else self.packed.clone(), self.packing)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Storage":
        # `Module.to` moves one parameter at a time. Merged projections must still share one matrix afterwards.
        moved = self._latest_move() if self._latest_move else None
        if moved is None or (moved.device.type, moved.device.index or 0) != (device.type, device.index or 0):
            if self.packing.stays_on_host and device.type == "cuda":
                packed, gpu = _pinned_copy(self.packed), _native.cuda_index(device)
            else:
                packed, gpu = self.packed.to(device, non_blocking=non_blocking, copy=True), None
            moved = Storage(packed, self.packing._replace(reading_gpu=gpu))
            self._latest_move = weakref.ref(moved) if self.packing.merged else None
        return moved

    def keep_in_host_memory(self) -> None:
        """Frees the GPU's copy. Its kernels then fetch, over the bus, just the bytes that they read."""
        self.packing = self.packing._replace(stays_on_host=True)
        if self.packed.is_cuda:
            self.packing = self.packing._replace(reading_gpu=self.packed.device.index)
            self.packed = _pinned_copy(self.packed)


class _PinnedPages(mmap.mmap):
    """Pinned memory of exactly the size asked for. PyTorch's own rounds up to a power of two."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            torch.cuda.cudart().cudaHostUnregister(self.address)  # Waits for the kernels that may read it.


def _pinned_copy(packed: Tensor) -> Tensor:
    portable_and_mapped = 3
    pages = _PinnedPages(-1, packed.numel(), flags=mmap.MAP_PRIVATE)
    pinned = torch.frombuffer(pages, dtype=torch.uint8)
    status = torch.cuda.cudart().cudaHostRegister(pinned.data_ptr(), pinned.numel(), portable_and_mapped)
    torch.cuda.check_error(int(status))
    pages.address = pinned.data_ptr()
    return pinned.copy_(packed)
