"""Packed weights as a server holds them: they take new values in place, and their handles outlast any change."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from welter import Error, _core
from welter.integrations.vllm import patches
from welter.torch import ops, slabs
from welter.torch.matrix import Matrix
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor


class ServedStorage(Storage):
    """Takes new values at its old address if they fit, so that CUDA graphs stay valid."""

    changes: ClassVar[int] = 0  # Goes up whenever a storage may have moved, or left its layer.
    _outgrown: ClassVar["weakref.WeakSet[ServedStorage]"] = weakref.WeakSet()  # These lie outside their slabs for now.
    sleeps = False  # Whether vLLM's sleep mode is to free its memory.

    @staticmethod
    def note_change() -> None:
        ServedStorage.changes += 1

    def overwrite(self, weight: Tensor) -> None:
        if self.is_streamed:  # The streamer may be reading the old bytes.
            return super().overwrite(weight)
        new = Storage.encode(weight, self.info.layout, self.packing)
        info, place = _core.successor(self.info, new.info), self._handle.untyped_storage()
        if new.nbytes <= place.nbytes():
            self.hold(new.packed.new_empty(0).set_(place)[: new.nbytes].copy_(new.packed), info)
            return
        self.hold(new.packed, info)
        del place
        self._outgrown.add(self)
        if sum(each.nbytes for each in self._outgrown) > slabs.SLAB_BYTES:
            self.settle()

    @classmethod
    def settle(cls) -> None:
        """Moves each slab that a matrix has outgrown, since the hole that the matrix left there would be wasted.

        Matrices wait for this so that a slab moves once for several. Under sleep mode each move opens a memory pool.
        """
        if not cls._outgrown:
            return
        pool = _weights_pool if any(each.sleeps for each in cls._outgrown) else contextlib.nullcontext
        while cls._outgrown:
            storage = cls._outgrown.pop()
            neighbours = list(storage.neighbours or [storage])
            cls._outgrown.difference_update(neighbours)
            with pool():
                slabs.move_together(neighbours, slabs.ROOM)
                if storage.device.type == "cuda":
                    torch.cuda.synchronize(storage.device)
            torch.cuda.empty_cache()
        with pool():  # vLLM frees what is unused in its older pools, such as the old slab, only as it opens another.
            pass


def _noting(change: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        ServedStorage.note_change()
        return change(*args, **kwargs)

    return run


class _NotedParameters(dict[str, Any]):
    """A layer's `_parameters`, which libraries also write to directly. It counts each parameter that is put in."""

    __setitem__ = _noting(dict.__setitem__)
    __ior__ = _noting(dict.__ior__)
    setdefault = _noting(dict.setdefault)
    update = _noting(dict.update)


def _weights_pool() -> Any:
    from vllm.device_allocator import get_mem_allocator_instance

    patches.guard_pool_snapshots()
    return get_mem_allocator_instance().use_memory_pool(tag="weights")


def serve(packed: Any, source: nn.Parameter, sleeps: bool) -> None:
    """Prepares the parameter `packed`, which has a `ServedStorage`, to take the place of `source`."""
    packed._storage.sleeps = sleeps
    if hasattr(source, "weight_loader"):  # vLLM goes on calling it with the experts of other ranks.
        packed.weight_loader = source.weight_loader
    packed.data_ptr = _refuse_address


def _refuse_address() -> int:
    """A Triton kernel that was given the weight would read the packed bytes as BF16."""
    raise Error("vLLM's code for this model reads a weight's memory itself, so it runs only with the layout \"dense\"")


class LayerWeight:
    """What the operators find behind a layer's handle: its parameter as it is now, packed in any way or not at all.

    vLLM reuses compiled code for other weights, so whatever depends on the values is looked up here, at run time.
    """

    live: ClassVar[weakref.WeakSet["LayerWeight"]] = weakref.WeakSet()

    def __init__(self, layer: nn.Module, name: str) -> None:
        self._layer, self._name, self._shape = weakref.ref(layer), name, tuple(getattr(layer, name).shape)
        self._strides = getattr(layer, name).stride()
        self._rounding = getattr(getattr(layer, "quant_method", None), "swiglu", None) or "swiglu"

    @classmethod
    def install(cls, layer: Any, name: str, parameter: nn.Parameter) -> None:
        """The parameter is for code that reads weights. Compiled code meets only the handle and the shape."""
        setattr(layer, name, parameter)
        weight = cls(layer, name)
        cls.live.add(weight)
        byte = torch.zeros(1, dtype=torch.uint8, device=parameter.device)
        setattr(layer, f"{name}_handle", ops.handle_of(byte, weight))
        layer.welter_shapes = getattr(layer, "welter_shapes", {}) | {name: tuple(parameter.shape)}

    @property
    def parameter(self) -> Any:
        layer = self._layer()
        return None if layer is None else layer._parameters.get(self._name)

    def place(self) -> Matrix | int | None:
        """What a CUDA graph would hold of it. A packed weight gives another object after each write."""
        parameter = self.parameter
        if isinstance(parameter, PackedTensor):
            return parameter._storage.matrix
        return None if parameter is None else parameter.data_ptr()

    def count_changes(self) -> bool:
        """Makes `ServedStorage.changes` go up whenever `place` changes. For a BF16 weight it cannot, and says so."""
        layer, parameter = self._layer(), self.parameter
        if layer is None or not isinstance(getattr(parameter, "_storage", None), ServedStorage):
            return False
        if not isinstance(layer._parameters, _NotedParameters):
            layer._parameters = _NotedParameters(layer._parameters)
        return True

    def _matrix(self, paired: bool) -> Matrix | None:
        parameter = self.parameter
        if not isinstance(parameter, PackedTensor) or parameter.stride() != self._strides:
            return None
        packing = parameter._storage.packing
        is_as_needed = packing.shape == self._shape and packing.paired == paired and not packing.transposed
        return parameter._storage.matrix if is_as_needed else None

    def multiply(self, x: Tensor, bias: Tensor | None, swiglu: bool) -> Tensor:
        if (matrix := self._matrix(swiglu)) is not None:
            return matrix.multiply(x, bias, swiglu, self._rounding)
        return self._activated(F.linear(x, self.parameter, bias), swiglu)

    def multiply_grouped(
        self,
        x: Tensor,
        token_ends: Tensor,
        swiglu: bool,
        sources: Tensor | None = None,
        settled: bool = False,
        unsplit: bool = False,
        scales: Tensor | None = None,
    ) -> Tensor:
        if (matrix := self._matrix(swiglu)) is not None:
            return matrix.multiply_grouped(x, token_ends, swiglu, sources, settled, unsplit, scales, self._rounding)
        x = x if sources is None else x[sources.clamp(0, len(x) - 1)]  # The sources of unused rows are unwritten.
        y = torch._grouped_mm(x, self.parameter.mT, offs=token_ends)
        return self._activated(y if scales is None else (y * scales.unsqueeze(1)).to(y.dtype), swiglu)

    def gather_rows(self, rows: Tensor) -> Tensor:
        matrix = self._matrix(False)
        return F.embedding(rows, self.parameter) if matrix is None else matrix.gather_rows(rows)

    def _activated(self, y: Tensor, swiglu: bool) -> Tensor:
        if swiglu:
            gate, up = y.chunk(2, dim=-1)
            y = (F.silu(gate.float() if self._rounding == "swiglu_compiled" else gate) * up).to(y.dtype)
        return y.contiguous()
