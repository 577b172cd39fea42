"""A tensor that keeps its values packed, so that any module can hold one as its weight."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from welter import _core
from welter.torch import ops, stored
from welter.torch.files import StoredTensor
from welter.torch.storage import MOST_EDITED_ROWS, Packing, Storage
from welter.torch.streaming import Route

aten = torch.ops.aten

_NO_MEMORY = "a packed weight has no BF16 values in memory to point to: call .unpack(), or use layout='dense'"


class _Identity(float):
    """Stands in for an address where libraries look for tied weights. It is no integer, so no kernel accepts it."""

    def __index__(self) -> int:
        raise _core.Error(_NO_MEMORY)

    __int__ = __index__


class PackedTensor(Tensor):
    """A BF16 tensor whose values lie in a resident layout, or one of any float type in the stored form.

    In a resident layout, products and row look-ups run from the packed bytes. Any other operation gets a decoded copy,
    one that writes packs its result again, and a view decodes nothing until it is used. Autograd sees an ordinary
    tensor, so a backward pass keeps only the packed weight.

    A packed parameter starts frozen. `trainable` remembers whether its original would require a gradient, and the
    ordinary parameter that a cast or unpacking makes of it does so again.
    """

    trainable = True
    _storage: Storage
    _offset: int  # `storage_offset()`, which torch.compile cannot trace.

    # Everything is caught one level down, in `__torch_dispatch__`, so that reading `.shape` stays cheap.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Acts as `nn.Parameter(data)`: accelerate rebuilds each parameter it moves by calling the old one's type."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_storage", "__class__") and "_storage" in self.__dict__:  # `swap_tensors` sets the class first.
            self._storage.note_change()
        if name == "requires_grad" and isinstance(self, nn.Parameter):
            self.trainable = value
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "PackedTensor":
        if isinstance(self, nn.Parameter):  # `nn.Parameter()` calls this too, before the tensor counts as one.
            self.trainable = requires_grad
        return super().requires_grad_(requires_grad)  # type: ignore[return-value]

    def unpack(self) -> Tensor:
        """The values as an ordinary contiguous tensor."""
        values = self._values()
        is_all = values.storage_offset() == 0 and values.nbytes == self._storage.original_bytes
        return values.contiguous() if is_all else values.clone(memory_format=torch.contiguous_format)

    def cast(self, dtype: torch.dtype) -> Tensor:
        """The values as an ordinary tensor of this type, outside autograd. It takes less of Python's time than `to`."""
        if torch.compiler.is_compiling() or not self._can_lend():
            return self.detach().unpack().to(dtype)  # type: ignore[attr-defined]
        with self._lend() as values:
            return values.to(dtype, copy=True)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The packed size. A view counts its fraction of the whole."""
        return self._storage.nbytes * self.numel() * self.dtype.itemsize // self._storage.original_bytes

    def element_size(self) -> float:  # type: ignore[override]
        """Bytes for each value, about 1.5, so that `numel() * element_size()` is the memory in use."""
        return self._storage.nbytes / self._storage.original_bytes * self.dtype.itemsize

    def __repr__(self) -> str:  # type: ignore[override]
        layout = None if self._storage.is_traced else self._storage.info.layout
        return f"PackedTensor(shape={tuple(self.shape)}, layout={layout!r}, device='{self.device}')"

    # Code that reads a tensor's memory, such as safetensors, first asks for it contiguous, and so gets it decoded.
    # `data_ptr` and `untyped_storage` are for libraries that tell tied weights by them.

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.unpack().contiguous(*args, **kwargs)

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.unpack().numpy(force=force)
        values.flags.writeable = False  # A write would not reach the packed bytes.
        return values

    def data_ptr(self) -> Any:
        return 0 if self.is_meta else _Identity(self._storage.address + self._rows().start)

    def untyped_storage(self) -> torch.UntypedStorage:
        if self._storage.is_traced or self.is_meta or torch.compiler.is_compiling():
            return super().untyped_storage()
        # Savers check that a tensor starts where its storage does, and fills it. This one has no memory to read.
        storage = Tensor.untyped_storage(_wrap(self._storage, (self.numel(),), (1,), 0, self.dtype))
        storage.data_ptr = self.detach().data_ptr  # type: ignore[method-assign]
        return storage

    def storage(self, *args: Any, **kwargs: Any) -> Any:
        raise _core.Error(_NO_MEMORY)

    __dlpack__ = storage

    # Libraries that offload weights on a stream of their own use these.

    def with_bytes(self, move: Callable[[Tensor], Tensor]) -> "PackedTensor":
        """The same weight, over what `move` makes of its packed bytes: a copy somewhere, or the bytes themselves."""
        storage = self._storage
        if storage.is_streamed or storage.packing.stays_on_host:  # Only the device that reads them can change.
            return self._on(storage.to(move(storage.handle).device, self._offset))
        packed = move(storage.packed)
        is_same = packed.data_ptr() == storage.address
        return self._on(storage if is_same else Storage.of(packed, storage.info, storage.packing))

    def pin_memory(self, device: Any = None) -> "PackedTensor":
        return self.with_bytes(Tensor.pin_memory)

    def is_pinned(self, device: Any = None) -> bool:
        return self._storage.handle.is_pinned()

    def record_stream(self, s: Any) -> None:
        self._storage.handle.record_stream(s)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, PackedTensor):
            replacement = value._with_geometry_of(value)
        elif value.dtype != self.dtype or value.dim() != self.dim() or value.is_meta or value.numel() == 0:
            trains = self.trainable and isinstance(self, nn.Parameter) and value.is_floating_point()
            ordinary = nn.Parameter(value, self.requires_grad or trains)
            if self.grad is not None and self.grad.shape == value.shape:
                ordinary.grad = self.grad.to(value)
            torch.utils.swap_tensors(self, ordinary)
            return
        else:
            kept = {name: getattr(self._storage.packing, name) for name in ("transposed", "paired", "mode")}
            replacement = pack(value, self._layout, **kept)
            if (route := self._storage.route) is not None:
                replacement._storage.follow(route._replace(device=value.device))
        Tensor.data.__set__(self, replacement)  # type: ignore[attr-defined]
        self._storage, self._offset = replacement._storage, replacement._offset
        self.__dict__.pop("_is_all_rows", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        if id(self._storage) not in memo:
            memo[id(self._storage)] = self._storage.clone()
        copy = self._on(memo[id(self._storage)])
        copy.requires_grad_(self.requires_grad)
        copy.__dict__.update({**self.__dict__, **copy.__dict__})
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Layouts may change between releases, so a pickle holds BF16. A module's parameter is packed on loading."""
        if self._storage.is_traced:  # torch.compile pickles its fake tensors to make the keys of its cache.
            return tuple, ((self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad),)
        values = self.unpack().detach().cpu()
        if not isinstance(self, nn.Parameter):
            return values.__reduce_ex__(protocol)
        layout, packing = self._layout, self._storage.packing
        how = packing.transposed, packing.mode, self.trainable, self.requires_grad
        return _restore, (values, self.device, layout, *how)

    @property
    def _layout(self) -> str:
        """How new values are packed in its place."""
        return self._storage.info.layout if self._storage.packing.is_matrix else stored.LAYOUT

    # torch.compile needs these to trace through to the handle.

    @property
    def _handle(self) -> Tensor:
        return self._storage.handle

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Packing, int, torch.dtype]]:
        return ["_handle"], (self._storage.packing, int(self.storage_offset()), self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[Packing, int, torch.dtype],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> "PackedTensor":
        return _wrap(Storage(inner["_handle"], context[0]), shape, strides, *context[1:])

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
        if op.is_view and isinstance(args[0], PackedTensor):
            views = op(_over(args[0], _meta_like(args[0]._storage)), *args[1:], **kwargs)
            return tree_map_only(Tensor, args[0]._with_geometry_of, views)
        weight = args[_WEIGHT_PLACES[op]] if op in _WEIGHT_PLACES else None
        if isinstance(weight, PackedTensor) and weight._can_lend():
            with weight._lend() as values:
                return op(*(values if each is weight else each for each in args), **kwargs)
        args, kwargs = tree_map_only(PackedTensor, PackedTensor._values, (args, kwargs))
        return op(*args, **kwargs)

    def _values(self) -> Tensor:
        """An ordinary tensor with these values and strides. Of a small part, only the rows needed are decoded."""
        storage, rows = self._storage, self._rows()
        if not self._is_few_rows(storage.packing.matrix_shape[0] // 2):
            return _over(self, storage.decode())
        return _over(self, storage.read_rows(torch.arange(rows.start, rows.stop, device=self.device)), rows.start)

    def _can_lend(self) -> bool:
        storage = self._storage
        return not (storage.packing.is_matrix or storage.is_traced or self.is_meta or _len_torch_dispatch_stack())

    @contextlib.contextmanager
    def _lend(self) -> Iterator[Tensor]:
        """As `_values`, but without a copy of values that were decoded ahead. The block must only read them."""
        with self._storage.matrix.lend() as values:  # type: ignore[attr-defined]
            yield _over(self, values)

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
            return is_all and _is_dense(self)
        shape = list(self._storage.packing.shape)
        strides = _contiguous_strides(shape)
        if swapped:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        geometry = list(self.shape), list(self.stride()), self.storage_offset(), self.dtype
        return geometry == (shape, strides, 0, torch.bfloat16)

    @functools.cached_property
    def _is_all_rows(self) -> bool:
        """Whether this is the matrix itself, row for row."""
        return self.dim() == 2 and _has_plain_rows(self)

    def _on(self, storage: Storage) -> "PackedTensor":
        return _wrap(storage, self.shape, self.stride(), int(self.storage_offset()), self.dtype, self.trainable)

    def _with_geometry_of(self, view: Tensor) -> "PackedTensor":
        geometry = view.shape, view.stride(), int(view.storage_offset()), view.dtype
        if torch.is_inference_mode_enabled() == self.is_inference():
            return _wrap(self._storage, *geometry, self.trainable)
        with torch.inference_mode(self.is_inference()):  # A view must be of the same kind as its base.
            return _wrap(self._storage, *geometry, self.trainable)


def pack(weight: Tensor, layout: str, trainable: bool = True, **packing: Any) -> PackedTensor:
    """Packs a BF16 matrix or stack of matrices. The other keywords are fields of `Packing`.

    The layout "stored" takes any floats and keeps their strides, by which PyTorch chooses a convolution's algorithm.
    """
    if layout == stored.LAYOUT:
        values = weight.detach()._values() if isinstance(weight, PackedTensor) else weight.detach()
        values = values if _is_dense(values) else values.contiguous()
        row = Packing((values.numel(),), mode="exact", dtype=values.dtype, is_matrix=False)
        storage = Storage.encode(values.as_strided(row.shape, (1,)), layout, row)
        return _wrap(storage, values.shape, values.stride(), 0, values.dtype, trainable)
    storage = Storage.encode(weight, layout, Packing(tuple(weight.shape), **packing))
    return _wrap(storage, weight.shape, _contiguous_strides(weight.shape), 0, torch.bfloat16, trainable)


def in_file(tensor: StoredTensor, route: Route) -> PackedTensor:
    """A weight that is read from its file for each use."""
    row = Packing((tensor.shape.numel(),), mode="exact", dtype=tensor.dtype, is_matrix=False)
    storage = Storage.of(torch.empty(0, dtype=torch.uint8, device="cpu"), stored.InFile(tensor), row, route)
    return _wrap(storage, tensor.shape, _contiguous_strides(tensor.shape), 0, tensor.dtype)


def _restore(
    values: Tensor,
    device: torch.device,
    layout: str,
    transposed: bool,
    mode: str,
    trainable: bool = True,
    requires_grad: bool = False,
) -> nn.Parameter:
    # The values were saved from the CPU, so if they are elsewhere now, `map_location` asked for that.
    must_move = values.is_cpu and device.type == "cuda" and torch.cuda.is_available()
    if sys._getframe(1).f_code is torch.serialization._legacy_load.__code__:
        # PyTorch's format from before 1.6 fills `values` only after this returns, so they cannot be packed or moved.
        if must_move:
            raise _core.Error("a packed model that was saved in PyTorch's legacy format needs map_location='cuda'")
        return nn.Parameter(values, trainable)
    values = values.to(device) if must_move else values
    return nn.Parameter(pack(values, layout, trainable, transposed=transposed, mode=mode), requires_grad)


def _wrap(
    storage: Storage,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    trainable: bool = True,
) -> PackedTensor:
    tensor = Tensor._make_wrapper_subclass(PackedTensor, shape, strides, offset, dtype=dtype, device=storage.device)
    tensor.__dict__.update(_storage=storage, _offset=offset, trainable=trainable)
    if not storage.is_traced:  # DLPack and TorchScript go around Python, and would read from a null pointer.
        address = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
        torch._C._set_storage_data_ptr_access_error_msg(address, _NO_MEMORY)
    return tensor


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return strides


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its dimensions."""
    steps = sorted(((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1))
    return not steps or [stride for stride, _ in steps] == [1, *(stride * size for stride, size in steps[:-1])]


def _meta_like(storage: Storage) -> Tensor:
    return torch.empty(storage.packing.shape, dtype=storage.packing.dtype, device="meta")


def _over(view: PackedTensor, values: Tensor, first_row: int = 0) -> Tensor:
    """The same view of `values`, which hold the decoded storage from `first_row` on."""
    offset = view.storage_offset() - first_row * view._storage.packing.matrix_shape[1]
    if view.dtype != values.dtype:
        values = values.flatten().view(view.dtype)
    return values.as_strided(view.shape, view.stride(), values.storage_offset() + offset)


def _run_and_repack(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation that writes to some of its arguments."""
    schema = op._schema.arguments
    values = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    outputs = [values.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, PackedTensor)]
    if written and torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} would change a packed tensor's shape in place; call .unpack() first")

    rows, first_row = None, 0
    if len(written) == 1 and written[0]._is_few_rows(MOST_EDITED_ROWS):
        first_row = written[0]._rows().start
        rows = torch.arange(first_row, written[0]._rows().stop, device=written[0].device)
    storages = dict.fromkeys(tensor._storage for tensor in written)
    decoded = {storage: storage.decode() if rows is None else storage.read_rows(rows) for storage in storages}
    originals: dict[int, PackedTensor] = {}

    def stand_in(tensor: PackedTensor) -> Tensor:
        is_written = any(tensor is each for each in written)
        ordinary = _over(tensor, decoded[tensor._storage], first_row) if is_written else tensor._values()
        originals[id(ordinary)] = tensor
        return ordinary

    args, kwargs = tree_map_only(PackedTensor, stand_in, (args, kwargs))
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
        isinstance(weight, PackedTensor)
        and weight._storage.packing.is_matrix
        and not (isinstance(x, PackedTensor) or weight._storage.packing.paired)
        and weight._is_whole(swapped=not weight._storage.packing.transposed)
    )


def _mm(x: Tensor, weight: Any) -> Any:
    if not isinstance(weight, PackedTensor) or isinstance(x, PackedTensor) or len(weight._storage.packing.shape) != 3:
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
    y = _grouped_mm(x.flatten(0, 1), experts, token_ends)
    return y if y is NotImplemented else y.view(*x.shape[:2], experts.shape[2])


def _addmm(bias: Tensor | None, x: Tensor, weight: Any, **scales: float) -> Any:
    if not _is_right_operand(x, weight) or weight.dim() != 2 or any(scale != 1 for scale in scales.values()):
        return NotImplemented
    if bias is not None and (isinstance(bias, PackedTensor) or bias.shape != weight.shape[1:]):
        return NotImplemented
    return ops.linear(x, weight._handle, bias, weight.shape[1], False)


def _grouped_mm(x: Tensor, experts: Any, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if not isinstance(experts, PackedTensor) or (x.dim(), experts.dim()) != (2, 3):
        return NotImplemented
    if experts._storage.packing.mode == "exact":
        return NotImplemented
    if offs is None or offs.shape != experts.shape[:1] or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    if _is_right_operand(x, experts):
        return ops.grouped_linear(x, experts._handle, offs, experts.shape[2], False)
    if torch.__version__ >= "2.9":
        return NotImplemented
    # This is a backward pass. PyTorch 2.8 has a grouped product only on Hopper, so each expert is multiplied alone.
    y, values = x.new_zeros(len(x), experts.shape[2]), experts._values()
    for expert, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        y[start:end] = x[start:end] @ values[expert]
    return y


def _has_plain_rows(weight: Tensor) -> bool:
    return isinstance(weight, PackedTensor) and weight._is_whole() and weight._storage.packing.keeps_rows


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
    storage = weight._storage if isinstance(weight, PackedTensor) else None
    if storage is None or weight.is_meta or weight.numel() != storage.numel() or 0 in weight.stride():
        return NotImplemented
    if weight.dtype != storage.packing.dtype:
        return NotImplemented
    whole = torch.empty(storage.packing.shape, dtype=weight.dtype, device=weight.device)
    _over(weight, whole).copy_(source)
    storage.overwrite(whole)
    return weight


def _to_copy(tensor: PackedTensor, **options: Any) -> Any:
    keeps_values = options.get("dtype") in (None, tensor.dtype) and not tensor._storage.is_traced
    if not keeps_values or options.get("memory_format") not in (None, torch.preserve_format):
        return NotImplemented
    if not (tensor._is_whole() or tensor._storage.packing.merged):
        return NotImplemented
    device = options.get("device") or tensor.device
    if device == tensor.device:
        return _clone(tensor)
    return tensor._on(tensor._storage.to(device, int(tensor.storage_offset()), options.get("non_blocking", False)))


def _clone(tensor: PackedTensor, memory_format: torch.memory_format | None = None) -> Any:
    if tensor._storage.is_traced or not tensor._is_whole() or memory_format not in (None, torch.preserve_format):
        return NotImplemented
    return tensor._on(tensor._storage.clone())


def _equal(left: Tensor, right: Tensor) -> Any:
    """Spares decoding two copies of a tied output head to find that they are the same."""
    if not (isinstance(left, PackedTensor) and isinstance(right, PackedTensor) and left.device == right.device):
        return NotImplemented
    return True if left._is_whole() and right._is_whole() and have_same_bytes(left, right) else NotImplemented


def have_same_bytes(left: PackedTensor, right: PackedTensor) -> bool:
    first, second = left._storage, right._storage
    if first.is_traced or (first.packing, first.device) != (second.packing, second.device):
        return False
    if (left.shape, left.stride(), first.packed.device) != (right.shape, right.stride(), second.packed.device):
        return False
    return first.nbytes > 0 and first.info.layout == second.info.layout and torch.equal(first.packed, second.packed)


# Operations that never return or keep their weight's memory, and the place of the weight among their arguments.
_WEIGHT_PLACES = {
    aten.mm.default: 1,
    aten.bmm.default: 1,
    aten.addmm.default: 2,
    aten.convolution.default: 1,
    aten.embedding.default: 0,
    aten._to_copy.default: 0,
}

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
