"""The bytes behind a `PackedTensor`, shared by all its views."""

import contextlib
import functools
import math
import mmap
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from welter import _core
from welter.torch import native, ops, stored
from welter.torch.matrix import Matrix
from welter.torch.streaming import Route, StreamedMatrix, Supply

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
    dtype: torch.dtype = torch.bfloat16
    is_matrix: bool = True  # Otherwise the shape is one row, of the values as they lay in memory.

    @property
    def keeps_rows(self) -> bool:
        return self.is_matrix and not (self.transposed or self.paired)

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
    def of(cls, packed: Tensor, info: Any, packing: Packing, route: Route | None = None) -> "Storage":
        storage = cls(packed, packing)
        storage.hold(packed, info, route)
        return storage

    @classmethod
    def encode(cls, weight: Tensor, layout: str, packing: Packing) -> "Storage":
        if not packing.is_matrix:
            return cls.of(*stored.encode(weight.detach()), packing)
        return cls.of(*native.encode(packing.matrix_of(weight.detach()), layout), packing)

    def hold(self, packed: Tensor, info: Any, route: Route | None = None, **changes: Any) -> None:
        """Has every view use these bytes from now on, by this route and with these changes to the packing."""
        self.note_change()
        self.packing = packing = self.packing._replace(**changes)
        self._handle = packed
        if route is not None:
            # The matrix owns the bytes, and the handle is a byte apart. So compiled code is the same for any route.
            self._handle = torch.empty(1, dtype=torch.uint8, device=route.device)
            route = route._replace(device=self._handle.device)
            packed = _placed(packed, route)
        matrix: Any
        if route is not None and isinstance(info, stored.InFile):
            matrix = stored.FileValues(info, route)
        elif not packing.is_matrix:
            matrix = stored.StoredValues(packed, info, packing.dtype, route)
        elif route is not None:
            matrix = StreamedMatrix(Supply(packed, route), info, packing.mode, packing.transposed)
        else:
            matrix = Matrix(packed.data_ptr(), info, self.device, packing.mode, packing.transposed)
        self._handle, self.matrix = ops.handle_of(self._handle, matrix), matrix
        self._edits = self._latest_move = None

    def follow(self, route: Route | None) -> None:
        """Moves the bytes to where `route` has them. Without a route they stay as they are."""
        if route is not None:
            self.hold(self.packed, self.info, route)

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
        matrix: Any = ops.matrix_of(self.handle)
        if self.route is None or isinstance(matrix, stored.FileValues):
            return self.handle.as_strided((self.info.packed_bytes,), (1,))
        return matrix.supply.packed

    @property
    def route(self) -> Route | None:
        return None if self.is_traced else getattr(ops.matrix_of(self._handle), "route", None)

    @property
    def is_streamed(self) -> bool:
        return self.route is not None

    @property
    def address(self) -> int:
        """Where the bytes start."""
        return self._handle.data_ptr() if self.route is None else ops.matrix_of(self._handle).address

    @property
    def is_traced(self) -> bool:
        """Whether this belongs to a compiler's fake tensor, which has no bytes and no `info`."""
        return type(self._handle) is not Tensor

    @property
    def info(self) -> _core.MatrixInfo:
        return ops.matrix_of(self._handle).info

    @property
    def nbytes(self) -> int:
        return self.original_bytes if self.is_traced else self.info.packed_bytes

    @property
    def original_bytes(self) -> int:
        return self.numel() * self.packing.dtype.itemsize

    @property
    def device(self) -> torch.device:
        gpu = self.packing.reading_gpu
        return self._handle.device if gpu is None else torch.device("cuda", gpu)

    def numel(self) -> int:
        return math.prod(self.packing.shape)

    def decode(self) -> Tensor:
        shape = self.packing.shape
        matrix = ops.decode(self.handle, self.packing.matrix_shape, self.device, self.packing.dtype)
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
        self.hold(new.packed if self.packing.reading_gpu is None else _pinned_copy(new.packed), new.info, self.route)

    def clone(self) -> "Storage":
        packed = self.packed.clone() if self.packing.reading_gpu is None else _pinned_copy(self.packed)
        return Storage.of(packed, self.info, self.packing, self.route)

    def to(self, device: torch.device, view_offset: int, non_blocking: bool = False) -> "Storage":
        # `Module.to` moves one parameter at a time, and merged projections must still share one matrix afterwards.
        # A view that is moved twice gets two copies.
        moved, offsets = (self._latest_move[0](), self._latest_move[1]) if self._latest_move else (None, set())
        is_there = moved and (moved.device.type, moved.device.index or 0) == (device.type, device.index or 0)
        if moved and is_there and view_offset not in offsets:
            offsets.add(view_offset)
            return moved
        route = self.route._replace(device=device) if self.route and device.type in ("cpu", "cuda") else None
        if route is not None:
            packed, gpu = self.packed, None  # Nothing writes to these bytes, so both storages can have them.
        elif self.packing.stays_on_host and device.type == "cuda":
            packed, gpu = _pinned_copy(self.packed), native.cuda_index(device)
        else:
            packed, gpu = self.packed.to(device, non_blocking=non_blocking, copy=True), None
        moved = Storage.of(packed, self.info, self.packing._replace(reading_gpu=gpu), route)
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


def _placed(packed: Tensor, route: Route) -> Tensor:
    must_pin = route.device.type == "cuda" and packed.numel() > 0 and not (packed.is_cpu and packed.is_pinned())
    return _pinned_copy(packed) if must_pin else packed.cpu()


def pinned_bytes(size_bytes: int) -> Tensor:
    pages = _PinnedPages(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    # Pinning touches fresh pages one by one. Large pages, touched by all threads first, make it five times as fast.
    with contextlib.suppress(OSError):  # A kernel may have none.
        pages.madvise(mmap.MADV_HUGEPAGE)
    pinned = torch.frombuffer(pages, dtype=torch.uint8).zero_()
    native.pin(pinned)
    pages.address = pinned.data_ptr()
    return pinned


def _pinned_copy(packed: Tensor) -> Tensor:
    return pinned_bytes(packed.numel()).copy_(packed)
