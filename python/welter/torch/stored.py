"""Weights that no kernel of ours multiplies by: they are decoded for each use, and PyTorch does the rest."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from welter import _core
from welter.torch import native
from welter.torch.files import StoredTensor
from welter.torch.streaming import Route, Supply

LAYOUT = "stored"
_ALIGNMENT_BYTES = 16


def can_store(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize <= 4


def encode(values: Tensor) -> tuple[Tensor, _core.StoredInfo]:
    """Packs a contiguous tensor on the device that holds it."""
    values = values.clone() if values.data_ptr() % _ALIGNMENT_BYTES else values
    return native.with_allocator(
        functools.partial(_core.encode_stored, values.data_ptr(), values.nbytes, values.itemsize), values.device
    )


class StoredValues:
    """Values of any float type in the `stored` layout. They decode to one row."""

    def __init__(self, packed: Tensor, info: _core.StoredInfo, dtype: torch.dtype, route: Route | None) -> None:
        self.address, self.info, self.dtype, self.route = packed.data_ptr(), info, dtype, route
        self.device = packed.device if route is None else route.device
        self.supply = route and Supply(packed, route)

    def decode(self) -> Tensor:
        if self.supply is None:
            return self._decode_from(self.address)
        with self.supply.slot() as slot:
            return self._decode_from(slot.data_ptr())

    def _decode_from(self, address: int) -> Tensor:
        values = torch.empty(1, self.info.original_bytes // self.dtype.itemsize, dtype=self.dtype, device=self.device)
        _core.decode_stored(self.info, address, values.data_ptr(), native.queue_on(self.device))
        return values


class InFile(NamedTuple):
    """Describes a weight that takes no memory, since it is read from its file for each use."""

    tensor: StoredTensor
    layout: str = "file"
    packed_bytes: int = 0


class FileValues:
    def __init__(self, info: InFile, route: Route) -> None:
        self.info, self.device, self.route, self.address = info, route.device, route, id(self)

    def decode(self) -> Tensor:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise _core.Error("a CUDA graph cannot read a weight from its file: give offload= more host memory")
        return self.info.tensor.read(self.device).view(1, -1)
