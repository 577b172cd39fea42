"""A tensor that keeps its values packed, so that any module can hold one as its weight."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from welter import _core
from welter.torch import stored
from welter.torch._dispatch import dispatch
from welter.torch._view import NO_MEMORY, StorageView, contiguous_strides, is_dense
from welter.torch.files import StoredTensor
from welter.torch.storage import Packing, Storage
from welter.torch.streaming import Route


class _Identity(float):
    """Stands in for an address where libraries look for tied weights. It is no integer, so no kernel accepts it."""

    def __index__(self) -> int:
        raise _core.Error(NO_MEMORY)

    __int__ = __index__


class PackedTensor(StorageView):
    """A BF16 tensor whose values lie in a resident layout, or one of any float type in the `stored` layout.

    In a resident layout, products and row look-ups run from the packed bytes. Any other operation gets a decoded copy,
    one that writes packs its result again, and a view decodes nothing until it is used. Autograd sees an ordinary
    tensor, so a backward pass keeps only the packed weight.

    A packed parameter starts frozen. `trainable` remembers whether its original would require a gradient, and the
    ordinary parameter that a cast or unpacking makes of it does so again.
    """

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
        if torch.compiler.is_compiling() or not self._skips_operators():
            return self.detach().unpack().to(dtype)  # type: ignore[attr-defined]
        return self._direct_values().to(dtype)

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
        storage = Tensor.untyped_storage(PackedTensor._wrap(self._storage, (self.numel(),), (1,), 0, self.dtype))
        storage.data_ptr = self.detach().data_ptr  # type: ignore[method-assign]
        return storage

    def storage(self, *args: Any, **kwargs: Any) -> Any:
        raise _core.Error(NO_MEMORY)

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

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Packing, int, torch.dtype]]:
        return ["_handle"], (self._storage.packing, int(self.storage_offset()), self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[Packing, int, torch.dtype],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> "PackedTensor":
        return PackedTensor._wrap(Storage(inner["_handle"], context[0]), shape, strides, *context[1:])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(op, args, kwargs or {})


def pack(weight: Tensor, layout: str, trainable: bool = True, **packing: Any) -> PackedTensor:
    """Packs a BF16 matrix or stack of matrices. The other keywords are fields of `Packing`.

    The layout "stored" takes any floats and keeps their strides, by which PyTorch chooses a convolution's algorithm.
    """
    if layout == stored.LAYOUT:
        values = weight.detach()._values() if isinstance(weight, PackedTensor) else weight.detach()
        values = values if is_dense(values) else values.contiguous()
        row = Packing((values.numel(),), mode="exact", dtype=values.dtype, is_matrix=False)
        storage = Storage.encode(values.as_strided(row.shape, (1,)), layout, row)
        return PackedTensor._wrap(storage, values.shape, values.stride(), 0, values.dtype, trainable)
    storage = Storage.encode(weight, layout, Packing(tuple(weight.shape), **packing))
    return PackedTensor._wrap(storage, weight.shape, contiguous_strides(weight.shape), 0, torch.bfloat16, trainable)


def in_file(tensor: StoredTensor, route: Route) -> PackedTensor:
    """A weight that is read from its file for each use."""
    row = Packing((tensor.shape.numel(),), mode="exact", dtype=tensor.dtype, is_matrix=False)
    storage = Storage.of(torch.empty(0, dtype=torch.uint8, device="cpu"), stored.InFile(tensor), row, route)
    return PackedTensor._wrap(storage, tensor.shape, contiguous_strides(tensor.shape), 0, tensor.dtype)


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
