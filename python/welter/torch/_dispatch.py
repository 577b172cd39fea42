"""What each of PyTorch's operators does with a packed tensor."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from welter.torch import ops
from welter.torch._view import StorageView, over
from welter.torch.storage import MOST_EDITED_ROWS, Storage

aten = torch.ops.aten


def dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    result = _SHORTCUTS[op](*args, **kwargs) if op in _SHORTCUTS else NotImplemented
    if result is NotImplemented:
        result = op.decompose(*args, **kwargs)  # Inference mode passes `linear` and its like down whole.
    if result is not NotImplemented:
        return result
    if op._schema.is_mutable:
        return _run_and_repack(op, args, kwargs)
    if op.is_view and isinstance(args[0], StorageView):
        views = op(over(args[0], _meta_like(args[0]._storage)), *args[1:], **kwargs)
        return tree_map_only(Tensor, args[0]._with_geometry_of, views)
    args, kwargs = tree_map_only(StorageView, StorageView._values, (args, kwargs))
    return op(*args, **kwargs)


def _meta_like(storage: Storage) -> Tensor:
    return torch.empty(storage.packing.shape, dtype=storage.packing.dtype, device="meta")


def _run_and_repack(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation that writes to some of its arguments."""
    schema = op._schema.arguments
    values = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    outputs = [values.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, StorageView)]
    if written and torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} would change a packed tensor's shape in place; call .unpack() first")

    rows, first_row = None, 0
    if len(written) == 1 and written[0]._is_few_rows(MOST_EDITED_ROWS):
        first_row = written[0]._rows().start
        rows = torch.arange(first_row, written[0]._rows().stop, device=written[0].device)
    storages = dict.fromkeys(tensor._storage for tensor in written)
    decoded = {storage: storage.decode() if rows is None else storage.read_rows(rows) for storage in storages}
    originals: dict[int, StorageView] = {}

    def stand_in(tensor: StorageView) -> Tensor:
        is_written = any(tensor is each for each in written)
        ordinary = over(tensor, decoded[tensor._storage], first_row) if is_written else tensor._values()
        originals[id(ordinary)] = tensor
        return ordinary

    args, kwargs = tree_map_only(StorageView, stand_in, (args, kwargs))
    result = op(*args, **kwargs)
    for storage, new_values in decoded.items():
        if rows is None:
            storage.overwrite(new_values)
        else:
            storage.write_rows(rows, new_values)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


# Operations that need no decoded copy. Each returns NotImplemented for the operands that it cannot take.


def _is_right_operand(x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight` is the product that `weight` was packed for."""
    return (
        isinstance(weight, StorageView)
        and weight._storage.packing.is_matrix
        and not (isinstance(x, StorageView) or weight._storage.packing.paired)
        and weight._is_whole(swapped=not weight._storage.packing.transposed)
    )


def _mm(x: Tensor, weight: Any) -> Any:
    if not isinstance(weight, StorageView) or isinstance(x, StorageView) or len(weight._storage.packing.shape) != 3:
        return _addmm(None, x, weight)
    # The weight may be one expert of a stack, as a model that loops over its experts takes them.
    packing = weight._storage.packing
    count, height, width = packing.shape
    geometry = ((height, width), (width, 1)) if packing.transposed else ((width, height), (1, width))
    expert, rest = divmod(int(weight.storage_offset()), height * width)
    if rest or (weight.shape, weight.stride()) != geometry or weight.dtype != torch.bfloat16 or packing.mode == "exact":
        return NotImplemented
    token_ends = (torch.arange(count, device=x.device) >= expert).int() * x.shape[0]
    return ops.grouped_linear(x, weight._handle, token_ends, weight.shape[1], False)


def _bmm(x: Tensor, experts: Any) -> Any:
    """A batched product is a grouped one in which every expert has the same number of tokens."""
    if not _is_right_operand(x, experts) or x.dim() != 3 or x.shape[0] != experts.shape[0]:
        return NotImplemented
    token_ends = torch.arange(1, x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]
    y = _grouped_mm(x.flatten(0, 1), experts, token_ends, was_batched=True)
    return y if y is NotImplemented else y.view(*x.shape[:2], experts.shape[2])


def _addmm(bias: Tensor | None, x: Tensor, weight: Any, **scales: float) -> Any:
    if not _is_right_operand(x, weight) or weight.dim() != 2 or any(scale != 1 for scale in scales.values()):
        return NotImplemented
    if bias is not None and (isinstance(bias, StorageView) or bias.shape != weight.shape[1:]):
        return NotImplemented
    return ops.linear(x, weight._handle, bias, weight.shape[1], False)


def _grouped_mm(
    x: Tensor,
    experts: Any,
    offs: Tensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
    was_batched: bool = False,
) -> Any:
    if not isinstance(experts, StorageView) or (x.dim(), experts.dim()) != (2, 3):
        return NotImplemented
    if experts._storage.packing.mode == "exact":
        return NotImplemented
    if offs is None or offs.shape != experts.shape[:1] or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    if _is_right_operand(x, experts):
        # PyTorch's grouped product adds in plain order. The order of its batched one is not known.
        is_unsplit = experts._storage.packing.mode == "auto" and not was_batched
        return ops.grouped_linear(x, experts._handle, offs, experts.shape[2], False, None, False, is_unsplit)
    if torch.__version__ >= "2.9":
        return NotImplemented
    # This is a backward pass. PyTorch 2.8 has a grouped product only on Hopper, so each expert is multiplied alone.
    y, values = x.new_zeros(len(x), experts.shape[2]), experts._values()
    for expert, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        y[start:end] = x[start:end] @ values[expert]
    return y


def _has_plain_rows(weight: Tensor) -> bool:
    return isinstance(weight, StorageView) and weight._is_whole() and weight._storage.packing.keeps_rows


def _embedding(weight: Any, indices: Tensor, *gradient_options: Any) -> Any:
    if not _has_plain_rows(weight) or weight.dim() != 2:
        return NotImplemented
    return weight._storage.read_rows(indices)


def _index(weight: Any, indices: list[Tensor | None]) -> Any:
    """`weight[chosen]`, as when transformers picks out the routed experts."""
    chosen = indices[0] if len(indices) == 1 else None
    if chosen is None or chosen.dtype != torch.int64 or not _has_plain_rows(weight):
        return NotImplemented
    chosen = torch.where(chosen < 0, chosen + weight.shape[0], chosen).to(weight.device)
    height = weight.shape[1:-1].numel()
    rows = chosen.unsqueeze(-1) * height + torch.arange(height, device=weight.device)
    return weight._storage.read_rows(rows).view(*chosen.shape, *weight.shape[1:])


def _index_put(weight: Any, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`weight[chosen] = values`, as when new tokens are given their embeddings."""
    chosen = indices[0]
    if chosen is None or chosen.dim() > 1 or not _has_plain_rows(weight) or weight.dim() != 2:
        return NotImplemented
    rows, places = torch.arange(len(weight), device=weight.device)[chosen].unique(return_inverse=True)
    if not 0 < len(rows) <= MOST_EDITED_ROWS or (chosen.dim() == 0 and chosen.dtype == torch.bool):
        return NotImplemented
    storage = weight._storage
    storage.write_rows(rows, aten.index_put_(storage.read_rows(rows), [places, *indices[1:]], values, accumulate))
    return weight


def _copy(weight: Any, source: Tensor, non_blocking: bool = False) -> Any:
    """Overwrites a whole weight without decoding its old values, whose memory a server may have released."""
    storage = weight._storage if isinstance(weight, StorageView) else None
    if storage is None or weight.is_meta or weight.numel() != storage.numel() or 0 in weight.stride():
        return NotImplemented
    if weight.dtype != storage.packing.dtype:
        return NotImplemented
    whole = torch.empty(storage.packing.shape, dtype=weight.dtype, device=weight.device)
    over(weight, whole).copy_(source)
    storage.overwrite(whole)
    return weight


def _to_copy(tensor: StorageView, **options: Any) -> Any:
    keeps_values = options.get("dtype") in (None, tensor.dtype) and not tensor._storage.is_traced
    if not keeps_values or options.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    if not (tensor._is_whole() or tensor._storage.packing.merged):
        return NotImplemented
    device = options.get("device") or tensor.device
    if device == tensor.device:
        return _clone(tensor)
    return tensor._on(tensor._storage.to(device, int(tensor.storage_offset()), options.get("non_blocking", False)))


def _clone(tensor: StorageView, memory_format: torch.memory_format | None = None) -> Any:
    if tensor._storage.is_traced or not tensor._is_whole() or memory_format not in (None, torch.preserve_format):
        return NotImplemented
    return tensor._on(tensor._storage.clone())


def _equal(left: Tensor, right: Tensor) -> Any:
    """Spares decoding two copies of a tied output head to find that they are the same."""
    if not (isinstance(left, StorageView) and isinstance(right, StorageView) and left.device == right.device):
        return NotImplemented
    return True if left._is_whole() and right._is_whole() and _have_same_bytes(left, right) else NotImplemented


def _have_same_bytes(left: StorageView, right: StorageView) -> bool:
    first, second = left._storage, right._storage
    if first.is_traced or (first.packing, first.device) != (second.packing, second.device):
        return False
    if (left.shape, left.stride(), first.packed.device) != (right.shape, right.stride(), second.packed.device):
        return False
    return first.nbytes > 0 and first.info.layout == second.info.layout and torch.equal(first.packed, second.packed)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    # Code that is being compiled cannot reach a handle, so it passes the weight in its place.
    ops.linear: lambda x, weight, *others: ops.linear(x, weight._handle, *others),
    aten.mm.default: _mm,
    aten.bmm.default: _bmm,
    aten.addmm.default: _addmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.index_put_.default: _index_put,
    aten.copy_.default: _copy,
    aten._to_copy.default: _to_copy,
    aten.clone.default: _clone,
    aten.equal.default: _equal,
    aten.detach.default: lambda tensor: tensor._with_geometry_of(tensor),
}
