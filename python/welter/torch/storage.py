"""The bytes behind a `PackedTensor`, shared by all its views."""

import functools
import math
import mmap
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from welter import _core
from welter.torch import native, ops
from welter.torch.matrix import Matrix

# Rows that are written wait beside the packed bytes, until there are this many or a product needs them.
MOST_EDITED_ROWS = 1024


class Packing(NamedTuple):
    """How a contiguous tensor maps to a packed matrix, whose rows are all its dimensions but the last, flattened.

    Compiled code depends on all of this, so none of it may depend on the values.
    """

    shape: tuple[int, ...]
    transposed: bool = False  # The last two dimensions were swapped first.
    paired: bool = False  # The rows of each matrix's two halves were made to alternate, for SwiGLU.
    mode: str = "fast"
    merged: bool = False  # Several modules' weights are views of it.
    stays_on_host: bool = False  # Moving it to a GPU only pins the bytes, and the GPU reads them from there.
    reading_gpu: int | None = None  # The GPU that reads the pinned bytes.

    @property
    def keeps_rows(self) -> bool:
        return not (self.transposed or self.paired)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        width = self.shape[-2 if self.transposed else -1]
        return math.prod(self.shape) // width, width

    def matrix_of(self, weight: Tensor) -> Tensor:
        values = weight.mT if self.transposed else weight
        return (values.unflatten(-2, (2, -1)).transpose(-3, -2) if self.paired else values).flatten(0, -2)


class Storage:
    neighbours: "weakref.WeakSet[Storage] | None" = None  # All that were put into its slab, if it has one.

    def __init__(self, handle: Tensor, packing: Packing) -> None:
        self._handle, self.packing = handle, packing
        self._edits: tuple[Tensor, Tensor] | None = None  # Ascending row numbers, and their values.
        self._latest_move: tuple[weakref.ref[Storage], set[int]] | None = None

    @classmethod
    def of(cls, packed: Tensor, info: _core.MatrixInfo, packing: Packing) -> "Storage":
        storage = cls(packed, packing)
        storage.hold(packed, info)
        return storage

    @classmethod
    def encode(cls, weight: Tensor, layout: str, packing: Packing) -> "Storage":
        return cls.of(*native.encode(packing.matrix_of(weight.detach()), layout), packing)

    def hold(self, packed: Tensor, info: _core.MatrixInfo, **changes: Any) -> None:
        """Has every view use these bytes from now on, with these changes to the packing."""
        self.note_change()
        self._handle, self.packing = packed, self.packing._replace(**changes)
        matrix = Matrix(packed.data_ptr(), info, self.device, self.packing.mode, self.packing.transposed)
        self._handle, self.matrix = ops.handle_of(packed, matrix), matrix
        self._edits = self._latest_move = None

    def note_change(self) -> None:
        """Called when the values are written, or a tensor leaves them for others. A server overrides it."""

    @property
    def handle(self) -> Tensor:
        if self._edits is not None:
            whole = ops.matrix_of(self._handle).decode().index_copy_(0, *self._edits)
            self.overwrite(whole.view(self.packing.shape))
        return self._handle

    @functools.cached_property
    def matrix(self) -> Matrix:
        return ops.matrix_of(self.handle)

    @property
    def packed(self) -> Tensor:
        return self.handle.as_strided((self.info.packed_bytes,), (1,))

    @property
    def is_traced(self) -> bool:
        """Whether this belongs to a compiler's fake tensor, which has no bytes and no `info`."""
        return type(self._handle) is not Tensor

    @property
    def info(self) -> _core.MatrixInfo:
        return ops.matrix_of(self._handle).info

    @property
    def nbytes(self) -> int:
        return 2 * self.numel() if self.is_traced else self.info.packed_bytes

    @property
    def device(self) -> torch.device:
        gpu = self.packing.reading_gpu
        return self._handle.device if gpu is None else torch.device("cuda", gpu)

    def numel(self) -> int:
        return math.prod(self.packing.shape)

    def decode(self) -> Tensor:
        matrix, shape = ops.decode(self.handle, self.packing.matrix_shape, self.device), self.packing.shape
        if self.packing.transposed:
            return matrix.view(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()
        if self.packing.paired:
            return matrix.view(*shape[:-2], -1, 2, shape[-1]).transpose(-3, -2).reshape(shape)
        return matrix.view(shape)

    def read_rows(self, rows: Tensor) -> Tensor:
        values = ops.gather_rows(rows, self._handle, self.packing.matrix_shape[1])
        if self._edits is None:
            return values
        edited, new_values = self._edits
        places = torch.searchsorted(edited, rows.long().contiguous()).clamp(max=len(edited) - 1)
        return torch.where((edited[places] == rows).unsqueeze(-1), new_values[places], values)

    def write_rows(self, rows: Tensor, values: Tensor) -> None:
        """Replaces these rows, whose numbers are distinct and ascending."""
        self.note_change()
        if self._edits is not None:
            kept = ~torch.isin(self._edits[0], rows)
            rows, order = torch.cat([self._edits[0][kept], rows]).sort()
            values = torch.cat([self._edits[1][kept], values])[order]
        self._edits, self._latest_move = (rows, values), None
        self.__dict__.pop("matrix", None)
        if len(rows) > min(MOST_EDITED_ROWS, self.packing.matrix_shape[0] // 8):
            _ = self.handle

    def overwrite(self, weight: Tensor) -> None:
        """Packs `weight` as the old contents were packed."""
        new = Storage.encode(weight, self.info.layout, self.packing._replace(reading_gpu=None))
        self.hold(new.packed if self.packing.reading_gpu is None else _pinned_copy(new.packed), new.info)

    def clone(self) -> "Storage":
        packed = self.packed.clone() if self.packing.reading_gpu is None else _pinned_copy(self.packed)
        return Storage.of(packed, self.info, self.packing)

    def to(self, device: torch.device, view_offset: int, non_blocking: bool = False) -> "Storage":
        # `Module.to` moves one parameter at a time, and merged projections must still share one matrix afterwards.
        # A view that is moved twice gets two copies.
        moved, offsets = (self._latest_move[0](), self._latest_move[1]) if self._latest_move else (None, set())
        is_there = moved and (moved.device.type, moved.device.index or 0) == (device.type, device.index or 0)
        if moved and is_there and view_offset not in offsets:
            offsets.add(view_offset)
            return moved
        if self.packing.stays_on_host and device.type == "cuda":
            packed, gpu = _pinned_copy(self.packed), native.cuda_index(device)
        else:
            packed, gpu = self.packed.to(device, non_blocking=non_blocking, copy=True), None
        moved = Storage.of(packed, self.info, self.packing._replace(reading_gpu=gpu))
        self._latest_move = (weakref.ref(moved), {view_offset}) if self.packing.merged else None
        return moved

    def keep_in_host_memory(self) -> None:
        """Frees the GPU's copy. Its kernels then fetch, over the bus, just the bytes that they read."""
        self.packing = self.packing._replace(stays_on_host=True)
        if (packed := self.packed).is_cuda:
            self.hold(_pinned_copy(packed), self.info, reading_gpu=packed.device.index)


class _PinnedPages(mmap.mmap):
    """Pinned memory of exactly the size asked for. PyTorch's own rounds up to a power of two."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            torch.cuda.cudart().cudaHostUnregister(self.address)  # Waits for the kernels that may read it.


def _pinned_copy(packed: Tensor) -> Tensor:
    pages = _PinnedPages(-1, packed.numel(), flags=mmap.MAP_PRIVATE)
    pinned = torch.frombuffer(pages, dtype=torch.uint8)
    native.pin(pinned)
    pages.address = pinned.data_ptr()
    return pinned.copy_(packed)
