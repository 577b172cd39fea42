"""A tensor that keeps its values packed, so that any module can hold one as its weight."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from welter.torch import _ops
from welter.torch._storage import Packing, Storage

aten = torch.ops.aten


class PackedTensor(Tensor):
    """A BF16 tensor whose values lie in a resident layout.

    Products and row look-ups run from the packed bytes. Any other operation gets a decoded copy, one that writes
    packs its result again, and a view decodes nothing until it is used. Autograd sees an ordinary tensor, so a
    backward pass keeps only the packed weight.
    """

    _storage: Storage

    # Everything is caught one level down, in `__torch_dispatch__`, so that reading `.shape` stays cheap.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Acts as `nn.Parameter(data)`: accelerate rebuilds each parameter it moves by calling the old one's type."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    def unpack(self) -> Tensor:
        """The values as an ordinary contiguous tensor."""
        values = self._values()
        is_all = values.storage_offset() == 0 and self.numel() == self._storage.numel()
        return values.contiguous() if is_all else values.clone(memory_format=torch.contiguous_format)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The packed size; for a view, its share."""
        return self._storage.packed.numel() * self.numel() // self._storage.numel()

    def element_size(self) -> float:  # type: ignore[override]
        """Bytes for each value, about 1.5, so that `numel() * element_size()` is the memory in use."""
        return self._storage.packed.numel() / self._storage.numel()

    def __repr__(self) -> str:  # type: ignore[override]
        layout = self._storage.matrix.layout
        return f"PackedTensor(shape={tuple(self.shape)}, layout={layout!r}, device='{self.device}')"

    # Code that reads a tensor's memory, such as safetensors, first asks for it contiguous, and so gets it decoded.
    # The addresses are for libraries that tell tied weights by them.

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.unpack().contiguous(*args, **kwargs)

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def data_ptr(self) -> int:
        packed = self._storage.packed
        return 0 if packed.is_meta else packed.data_ptr() + self._first_row()

    def untyped_storage(self) -> torch.UntypedStorage:
        packed = self._storage.packed
        if type(packed) is not Tensor or packed.is_meta or torch.compiler.is_compiling():
            return super().untyped_storage()
        return packed.untyped_storage()[self._first_row() :]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, PackedTensor):
            replacement = value._with_geometry_of(value)
        elif value.dtype != self.dtype or value.dim() != self.dim() or value.is_meta or value.numel() == 0:
            torch.utils.swap_tensors(self, nn.Parameter(value, self.requires_grad))
            return
        else:
            replacement = self._packed_alike(value)
        Tensor.data.__set__(self, replacement)  # type: ignore[attr-defined]
        self._storage = replacement._storage

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        if id(self._storage) not in memo:
            memo[id(self._storage)] = self._storage.clone()
        copy = self._on(memo[id(self._storage)])
        copy.requires_grad_(self.requires_grad)
        copy.__dict__.update({**self.__dict__, **copy.__dict__})
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Layouts may change between releases, so a pickle holds BF16. A module's parameter is packed on loading."""
        if type(self._storage.packed) is not Tensor:  # torch.compile pickles its stand-ins to key its cache.
            return tuple, ((self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad),)
        values = self.unpack().detach().cpu()
        if not isinstance(self, nn.Parameter):
            return values.__reduce_ex__(protocol)
        packing = self._storage.packing
        return _restore, (values, self.device, self._storage.matrix.layout, packing.transposed, packing.exact)

    # What torch.compile needs to trace through to the packed bytes.

    @property
    def _packed(self) -> Tensor:
        return self._storage.packed

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Packing, int]]:
        return ["_packed"], (self._storage.packing, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Packing, int], shape: Sequence[int], strides: Sequence[int]
    ) -> "PackedTensor":
        return _wrap(Storage(inner["_packed"], context[0]), shape, strides, context[1])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = _SHORTCUTS[op](*args, **kwargs) if op in _SHORTCUTS else NotImplemented
        if result is NotImplemented:
            result = op.decompose(*args, **kwargs)  # Inference mode passes `linear` and its like down whole.
        if result is not NotImplemented:
            return result
        if op._schema.is_mutable:
            return _run_and_repack(op, args, kwargs)
        if op.is_view and op is not aten.view.dtype and isinstance(args[0], PackedTensor):
            views = op(_over(args[0], _meta_like(args[0]._storage)), *args[1:], **kwargs)
            return tree_map_only(Tensor, args[0]._with_geometry_of, views)
        args, kwargs = tree_map_only(PackedTensor, PackedTensor._values, (args, kwargs))
        return op(*args, **kwargs)

    def _values(self) -> Tensor:
        """An ordinary tensor with these values and strides. Of a small part, only the rows needed are decoded."""
        storage, width = self._storage, self._storage.matrix.in_features
        first_row = self._first_row()
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        end_row = (int(self.storage_offset()) + span) // width + 1
        if storage.packing.transposed or self.numel() == 0 or 2 * (end_row - first_row) > storage.matrix.out_features:
            return _over(self, storage.decode())
        rows = torch.arange(first_row, end_row, device=self.device)
        part = _ops.gather_rows(storage.packed, storage.packing.info, rows)
        return part.as_strided(self.shape, self.stride(), self.storage_offset() - first_row * width)

    def _first_row(self) -> int:
        return int(self.storage_offset()) // self._storage.matrix.in_features

    def _is_whole(self, swapped: bool = False) -> bool:
        """Whether this is all that was packed, as it was or, if `swapped`, with its last two dimensions swapped."""
        shape = list(self._storage.packing.shape)
        strides = _contiguous_strides(shape)
        if swapped:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        return list(self.shape) == shape and list(self.stride()) == strides and self.storage_offset() == 0

    def _on(self, storage: Storage) -> "PackedTensor":
        return _wrap(storage, self.shape, self.stride(), int(self.storage_offset()))

    def _with_geometry_of(self, view: Tensor) -> "PackedTensor":
        geometry = view.shape, view.stride(), int(view.storage_offset())
        if torch.is_inference_mode_enabled() == self.is_inference():
            return _wrap(self._storage, *geometry)
        with torch.inference_mode(self.is_inference()):  # A view must be of the same kind as its base.
            return _wrap(self._storage, *geometry)

    def _packed_alike(self, values: Tensor) -> "PackedTensor":
        packing = self._storage.packing
        return pack(values, self._storage.matrix.layout, transposed=packing.transposed, exact=packing.exact)


def pack(weight: Tensor, layout: str, *, transposed: bool = False, exact: bool = False) -> PackedTensor:
    """Packs a BF16 matrix or stack of matrices. `transposed` says that each is in_features x out_features."""
    storage = Storage.encode(weight, layout, transposed)
    storage.packing = storage.packing._replace(exact=exact)
    return _wrap(storage, weight.shape, _contiguous_strides(weight.shape), 0)


def _restore(values: Tensor, device: torch.device, layout: str, transposed: bool, exact: bool) -> nn.Parameter:
    # The values were saved from the CPU, so if they are elsewhere now, `map_location` asked for that.
    if values.is_cpu and device.type == "cuda" and torch.cuda.is_available():
        values = values.to(device)
    return nn.Parameter(pack(values, layout, transposed=transposed, exact=exact), requires_grad=False)


def _wrap(storage: Storage, shape: Sequence[int], strides: Sequence[int], offset: int) -> PackedTensor:
    tensor = Tensor._make_wrapper_subclass(
        PackedTensor, shape, strides, offset, dtype=torch.bfloat16, device=storage.device
    )
    tensor._storage = storage
    return tensor


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return strides


def _meta_like(storage: Storage) -> Tensor:
    return torch.empty(storage.packing.shape, dtype=torch.bfloat16, device="meta")


def _over(view: PackedTensor, whole: Tensor) -> Tensor:
    """The part of `whole` that `view` is of its storage."""
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def _run_and_repack(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation that writes to some of its arguments."""
    schema = op._schema.arguments
    values = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    outputs = [values.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, PackedTensor)]
    if written and torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} would change a packed tensor's shape in place; call .unpack() first")

    decoded = {tensor._storage: tensor._storage.decode() for tensor in written}
    originals: dict[int, PackedTensor] = {}

    def stand_in(tensor: PackedTensor) -> Tensor:
        ordinary = _over(tensor, decoded[tensor._storage]) if tensor._storage in decoded else tensor._values()
        originals[id(ordinary)] = tensor
        return ordinary

    args, kwargs = tree_map_only(PackedTensor, stand_in, (args, kwargs))
    result = op(*args, **kwargs)
    for storage, whole in decoded.items():
        storage.overwrite(whole)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


# Operations that need no decoded copy. Each returns NotImplemented for the operands that it cannot take.


def _is_right_operand(x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight` is the product that `weight` was packed for."""
    return (
        isinstance(weight, PackedTensor)
        and not isinstance(x, PackedTensor)
        and weight._is_whole(swapped=not weight._storage.packing.transposed)
    )


def _addmm(bias: Tensor | None, x: Tensor, weight: Any, **scales: float) -> Any:
    if not _is_right_operand(x, weight) or any(scale != 1 for scale in scales.values()):
        return NotImplemented
    if bias is not None and (isinstance(bias, PackedTensor) or bias.shape != weight.shape[1:]):
        return NotImplemented
    packing = weight._storage.packing
    return _ops.linear(x, weight._storage.packed, packing.info, bias, packing.exact, packing.transposed)


def _grouped_mm(x: Tensor, experts: Any, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if not _is_right_operand(x, experts) or experts._storage.packing.exact or (x.dim(), experts.dim()) != (2, 3):
        return NotImplemented
    if offs is None or offs.shape != experts.shape[:1] or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    return _ops.grouped_linear(x, experts._storage.packed, experts._storage.packing.info, offs)


def _has_plain_rows(weight: Tensor) -> bool:
    return isinstance(weight, PackedTensor) and weight._is_whole() and not weight._storage.packing.transposed


def _embedding(weight: Any, indices: Tensor, *gradient_options: Any) -> Any:
    if not _has_plain_rows(weight) or weight.dim() != 2:
        return NotImplemented
    return _ops.gather_rows(weight._storage.packed, weight._storage.packing.info, indices)


def _index(weight: Any, indices: list[Tensor | None]) -> Any:
    """`weight[chosen]`, as when transformers picks out the routed experts."""
    chosen = indices[0] if len(indices) == 1 else None
    if chosen is None or chosen.dtype != torch.int64 or not _has_plain_rows(weight):
        return NotImplemented
    chosen = torch.where(chosen < 0, chosen + weight.shape[0], chosen).to(weight.device)
    height = weight.shape[1:-1].numel()
    rows = chosen.unsqueeze(-1) * height + torch.arange(height, device=weight.device)
    gathered = _ops.gather_rows(weight._storage.packed, weight._storage.packing.info, rows)
    return gathered.view(*chosen.shape, *weight.shape[1:])


def _to_copy(tensor: PackedTensor, **options: Any) -> Any:
    keeps_values = options.get("dtype") in (None, torch.bfloat16)
    if not keeps_values or options.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    if not (tensor._is_whole() or tensor._storage.packing.merged):
        return NotImplemented
    device = options.get("device") or tensor.device
    if device == tensor.device:
        return _clone(tensor)
    return tensor._on(tensor._storage.to(device, options.get("non_blocking", False)))


def _clone(tensor: PackedTensor, memory_format: torch.memory_format | None = None) -> Any:
    if not tensor._is_whole() or memory_format not in (None, torch.preserve_format):
        return NotImplemented
    return tensor._on(tensor._storage.clone())


def _equal(left: Tensor, right: Tensor) -> Any:
    """Spares decoding two copies of a tied output head to find that they are the same."""
    if not (isinstance(left, PackedTensor) and isinstance(right, PackedTensor) and left.device == right.device):
        return NotImplemented
    same_form = left._is_whole() and right._is_whole() and left._storage.packing == right._storage.packing
    return True if same_form and torch.equal(left._storage.packed, right._storage.packed) else NotImplemented


def _merged_swiglu(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    return _ops.swiglu(x, weight._storage.packed, weight._storage.packing.info, bias)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    _ops.merged_swiglu: _merged_swiglu,
    aten.mm.default: lambda x, weight: _addmm(None, x, weight),
    aten.addmm.default: _addmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten._to_copy.default: _to_copy,
    aten.clone.default: _clone,
    aten.equal.default: _equal,
    aten.detach.default: lambda tensor: tensor._with_geometry_of(tensor),
}
