"""Packed weights as a server holds them: in slabs that they fill, behind handles that outlast any change to them."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from welter import Error, _core
from welter.torch import ops, slabs
from welter.torch.matrix import Matrix
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor

SLAB_BYTES = 512 << 20  # The driver rounds each up to 2 MiB, and one is held twice while it is filled.
# Training changes a matrix's packed size far less than this, so one that has outgrown its place seldom does again.
_SPARE = 1 / 256


class ServedStorage(Storage):
    """Takes new values at its old address if they fit, so that CUDA graphs stay valid."""

    changes: ClassVar[int] = 0  # Goes up whenever one may have moved, or left its layer.
    _strays: ClassVar["weakref.WeakSet[ServedStorage]"] = weakref.WeakSet()  # They have outgrown their places.
    _slab: "weakref.WeakSet[ServedStorage]"
    _sleeps = False

    @staticmethod
    def note_change() -> None:
        ServedStorage.changes += 1

    @staticmethod
    def gather(storages: Sequence["ServedStorage"], sleeps: bool, spare: float = 0) -> None:
        """`sleeps` says that vLLM's sleep mode is to free their memory."""
        slabs.move_together(storages, spare)
        slab = weakref.WeakSet(storages)
        for storage in storages:
            storage._slab, storage._sleeps = slab, sleeps

    def overwrite(self, weight: Tensor) -> None:
        new = Storage.encode(weight, self.info.layout, self.packing)
        info, place = _core.successor(self.info, new.info), self._handle.untyped_storage()
        if new.nbytes <= place.nbytes():
            self.hold(new.packed.new_empty(0).set_(place)[: new.nbytes].copy_(new.packed), info)
            return
        self.hold(new.packed, info)
        del place
        self._strays.add(self)
        if sum(stray.nbytes for stray in self._strays) > SLAB_BYTES:
            self.settle()

    @classmethod
    def settle(cls) -> None:
        """Moves each slab that a matrix has outgrown, or the hole that it left would be lost to the cache.

        This waits for several, since under sleep mode each move adds a pool, and vLLM then looks through them all.
        """
        if not cls._strays:
            return
        pool = _weights_pool if any(stray._sleeps for stray in cls._strays) else contextlib.nullcontext
        while cls._strays:
            stray = cls._strays.pop()
            neighbours = list(getattr(stray, "_slab", [stray]))
            cls._strays.difference_update(neighbours)
            with pool():
                cls.gather(neighbours, stray._sleeps, _SPARE)
                if stray.device.type == "cuda":
                    torch.cuda.synchronize(stray.device)
            torch.cuda.empty_cache()
        with pool():  # vLLM frees what is unused in its older pools, such as the old slab, only as it opens another.
            pass


def _noting(change: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        ServedStorage.note_change()
        return change(*args, **kwargs)

    return run


class _NotedParameters(dict[str, Any]):
    """A module's `_parameters`, which libraries also write to directly. No graph goes stale until one is put in."""

    __setitem__ = _noting(dict.__setitem__)
    __ior__ = _noting(dict.__ior__)
    setdefault = _noting(dict.setdefault)
    update = _noting(dict.update)


def _weights_pool() -> Any:
    from vllm.device_allocator import get_mem_allocator_instance

    _guard_pool_snapshots()
    return get_mem_allocator_instance().use_memory_pool(tag="weights")


@functools.cache
def _guard_pool_snapshots() -> None:
    """PyTorch's snapshot of a pool drops a reference to its number and to a flag, and so crashes from pool 257 on.

    Python never frees smaller numbers, nor from 3.12 on the flag. vLLM opens so many pools only for us.
    """
    snapshot = torch.cuda.memory_snapshot

    @functools.wraps(snapshot)
    def guarded(mempool_id: tuple[int, int] | None = None, *args: Any, **kwargs: Any) -> Any:
        for dropped in (*(mempool_id or ()), True, False):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dropped))
        return snapshot(mempool_id, *args, **kwargs)

    torch.cuda.memory_snapshot = guarded


def as_parameter(packed: PackedTensor, source: nn.Parameter) -> nn.Parameter:
    storage = ServedStorage.of(packed._storage.packed, packed._storage.info, packed._storage.packing)
    parameter = nn.Parameter(packed._on(storage), requires_grad=False)
    if hasattr(source, "weight_loader"):  # vLLM still offers it the experts of other ranks.
        parameter.weight_loader = source.weight_loader  # type: ignore[attr-defined]
    parameter.data_ptr = _refuse_address  # type: ignore[method-assign]
    return parameter


def _refuse_address() -> int:
    """A Triton kernel that was given the weight would read the packed bytes as BF16."""
    raise Error("vLLM's code for this model reads a weight's memory itself, so it runs only with the layout \"dense\"")


class LayerWeight:
    """What the operators find behind a layer's handle: its parameter as it is now, packed in any way or not at all.

    vLLM reuses a compiled graph whatever the values, so nothing that depends on them may be settled before this.
    """

    live: ClassVar[weakref.WeakSet["LayerWeight"]] = weakref.WeakSet()

    def __init__(self, layer: nn.Module, name: str) -> None:
        self._layer, self._name, self._shape = weakref.ref(layer), name, tuple(getattr(layer, name).shape)
        self._strides = getattr(layer, name).stride()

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
        """Has `ServedStorage.changes` go up whenever `place` changes. False if it cannot: BF16 moves without a word."""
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
            return matrix.multiply(x, bias, swiglu)
        return _activated(F.linear(x, self.parameter, bias), swiglu)

    def multiply_grouped(
        self, x: Tensor, token_ends: Tensor, swiglu: bool, sources: Tensor | None = None, settled: bool = False
    ) -> Tensor:
        if (matrix := self._matrix(swiglu)) is not None:
            return matrix.multiply_grouped(x, token_ends, swiglu, sources, settled)
        x = x if sources is None else x[sources.clamp(0, len(x) - 1)]  # The sources of unused rows are unwritten.
        return _activated(torch._grouped_mm(x, self.parameter.mT, offs=token_ends), swiglu)

    def gather_rows(self, rows: Tensor) -> Tensor:
        matrix = self._matrix(False)
        return F.embedding(rows, self.parameter) if matrix is None else matrix.gather_rows(rows)


def _activated(y: Tensor, swiglu: bool) -> Tensor:
    if swiglu:
        gate, up = y.chunk(2, dim=-1)
        y = F.silu(gate) * up
    return y.contiguous()
