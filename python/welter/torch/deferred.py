"""A checkpoint's tensor that is read only where it is used, so that each rank of a model reads its own rows."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from welter.torch.files import StoredTensor

aten = torch.ops.aten


class DeferredTensor(Tensor):
    """Looks like a tensor on the CPU. A view reads nothing, and a copy decodes on the device that it goes to."""

    _stored: StoredTensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def read(self, device: torch.device) -> Tensor:
        """An ordinary tensor with these values and strides, over the stored rows that they lie in."""
        if self.numel() == 0:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        row_size, start = self._stored.shape[1:].numel(), int(self.storage_offset())
        last = start + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        rows = range(start // row_size, last // row_size + 1)
        return self._stored.read(device, rows=rows).as_strided(self.shape, self.stride(), start % row_size)

    def numpy(self, *, force: bool = False) -> Any:
        return self.read(torch.device("cpu")).numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({self._stored.entry.name!r}, shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode passes `to` down whole.
            return result
        if op.is_view and op is not aten.view.dtype and isinstance(args[0], DeferredTensor):
            return args[0]._view(op, *args[1:], **kwargs)
        if op is aten.copy_.default and not isinstance(args[0], DeferredTensor):
            return args[0] if args[0].is_meta else args[0].copy_(args[1].read(args[0].device))
        if op._schema.is_mutable and isinstance(args[0], DeferredTensor):
            raise RuntimeError(f"{op} would change {args[0]!r}, which is still on disk: clone it first")
        cpu = torch.device("cpu")
        args, kwargs = tree_map_only(DeferredTensor, lambda tensor: tensor.read(cpu), (args, kwargs))
        return op(*args, **kwargs)

    def _view(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        whole = torch.empty(self._stored.shape, dtype=self.dtype, device="meta")
        views = op(whole.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        with torch.inference_mode(self.is_inference()):  # A view must be of the same kind as its base.
            return tree_map_only(Tensor, lambda view: _wrap(self._stored, view), views)


def defer(stored: StoredTensor) -> DeferredTensor:
    """`stored`, which has at least one dimension."""
    return _wrap(stored, torch.empty(stored.shape, dtype=stored.dtype, device="meta"))


def _wrap(stored: StoredTensor, view: Tensor) -> DeferredTensor:
    tensor = Tensor._make_wrapper_subclass(
        DeferredTensor, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=torch.device("cpu")
    )
    tensor._stored = stored
    return tensor
