"""The geometry of a packed tensor: which values of its storage it stands for, and how to get them."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack

from welter.torch.storage import Storage

NO_MEMORY = "a packed weight has no BF16 values in memory to point to: call .unpack(), or use layout='dense'"

View = TypeVar("View", bound="StorageView")


class StorageView(Tensor):
    """The part of `PackedTensor` that its operators use."""

    trainable = True
    _storage: Storage
    _offset: int  # `storage_offset()`, which torch.compile cannot trace.

    @classmethod
    def _wrap(
        cls: type[View],
        storage: Storage,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        dtype: torch.dtype,
        trainable: bool = True,
    ) -> View:
        tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=storage.device)
        tensor.__dict__.update(_storage=storage, _offset=offset, trainable=trainable)
        if not storage.is_traced:  # DLPack and TorchScript go around Python, and would read from a null pointer.
            address = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
            torch._C._set_storage_data_ptr_access_error_msg(address, NO_MEMORY)
        return tensor

    @property
    def _handle(self) -> Tensor:
        return self._storage.handle

    def _values(self) -> Tensor:
        """An ordinary tensor with these values and strides. Of a small part, only the rows needed are decoded."""
        storage, rows = self._storage, self._rows()
        if not self._is_few_rows(storage.packing.matrix_shape[0] // 2):
            return over(self, storage.decode())
        return over(self, storage.read_rows(torch.arange(rows.start, rows.stop, device=self.device)), rows.start)

    def _skips_operators(self) -> bool:
        """Whether `_direct_values` can serve."""
        storage = self._storage
        return not (storage.packing.is_matrix or storage.is_traced or self.is_meta or _len_torch_dispatch_stack())

    def _direct_values(self) -> Tensor:
        """As `_values`, in less of Python's time."""
        return over(self, self._storage.matrix.decode())

    def _rows(self) -> range:
        """The rows of the packed matrix that this view lies in, provided that packing kept the order of the rows."""
        packing = self._storage.packing
        row_bytes, first = packing.dtype.itemsize * packing.matrix_shape[1], int(self.storage_offset())
        end = first + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return range(first * self.dtype.itemsize // row_bytes, -(-end * self.dtype.itemsize // row_bytes))

    def _is_few_rows(self, most: int) -> bool:
        is_plain = self.dtype == torch.bfloat16 and self._storage.packing.keeps_rows
        return is_plain and self.numel() > 0 and len(self._rows()) <= most

    def _is_whole(self, swapped: bool = False) -> bool:
        """Whether this is all that was packed, as it was or, if `swapped`, with its last two dimensions swapped."""
        if not self._storage.packing.is_matrix:
            is_all = (self.numel(), self.dtype) == (self._storage.numel(), self._storage.packing.dtype)
            return is_all and is_dense(self)
        shape = list(self._storage.packing.shape)
        strides = contiguous_strides(shape)
        if swapped:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        geometry = list(self.shape), list(self.stride()), self.storage_offset(), self.dtype
        return geometry == (shape, strides, 0, torch.bfloat16)

    @functools.cached_property
    def _is_all_rows(self) -> bool:
        """Whether this is the matrix itself, row for row."""
        return self.dim() == 2 and self._is_whole() and self._storage.packing.keeps_rows

    def _on(self: View, storage: Storage) -> View:
        return self._wrap(storage, self.shape, self.stride(), int(self.storage_offset()), self.dtype, self.trainable)

    def _with_geometry_of(self: View, view: Tensor) -> View:
        geometry = view.shape, view.stride(), int(view.storage_offset()), view.dtype
        if torch.is_inference_mode_enabled() == self.is_inference():
            return self._wrap(self._storage, *geometry, self.trainable)
        with torch.inference_mode(self.is_inference()):  # A view must be of the same kind as its base.
            return self._wrap(self._storage, *geometry, self.trainable)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return strides


def is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions."""
    steps = sorted(((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1))
    return not steps or [stride for stride, _ in steps] == [1, *(stride * size for stride, size in steps[:-1])]


def over(view: StorageView, values: Tensor, first_row: int = 0) -> Tensor:
    """The same view of `values`, which hold the decoded storage from `first_row` on."""
    offset = view.storage_offset() - first_row * view._storage.packing.matrix_shape[1]
    if view.dtype != values.dtype:
        values = values.flatten().view(view.dtype)
    return values.as_strided(view.shape, view.stride(), values.storage_offset() + offset)
