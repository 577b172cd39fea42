"""The packer. Given named weights, it chooses their layouts, merges them, fits them to a budget and fills slabs.

It knows no engine. An engine describes its weights with `Weight` and `Merge`, hands each to `Packer.pack` as it is
loaded, puts what comes back in its layers, and calls `Packer.finish`. So the BF16 model never has to exist.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from welter import _core
from welter.torch import native, slabs, stored
from welter.torch._budget import Budget, Claim, Sizes
from welter.torch._offload import Offloader, connect, feed_for
from welter.torch.plans import follow_plan
from welter.torch.storage import Packing, Storage
from welter.torch.tensor import PackedTensor, pack

Exact = bool | Literal["auto"] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `compress`, checked."""

    layout: str = "auto"
    exact: Exact = None
    only: str | Iterable[str] | None = None
    merge: bool = False
    host_experts: bool = False
    memory: int | str | None = None
    plan: str | os.PathLike[str] | None = None
    decode_ahead: bool = False
    batch_invariant: bool = False
    all_weights: bool = field(default=False, kw_only=True)
    offload: bool | int | str = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.layout != "auto" and self.layout not in _core.LAYOUTS:
            raise ValueError(f"unknown layout {self.layout!r}: choose auto, {', '.join(_core.LAYOUTS)}")
        if self.exact not in (None, True, False, "auto"):
            raise ValueError(f'exact must be True, False or "auto", not {self.exact!r}')
        if self.exact and self.merge:
            raise ValueError(f"exact={self.exact!r} rules out merge=True: a merged product adds in another order")
        if self.exact and self.batch_invariant:
            raise ValueError(f"exact={self.exact!r} rules out batch_invariant=True: BF16's outputs depend on the batch")
        if self.mode == "auto" and self.decode_ahead:
            raise ValueError("exact='auto' rules out decode_ahead=True: a pass adds in another order")
        if self.mode not in ("fast", "auto") and (self.plan is not None or self.decode_ahead):
            raise ValueError(f"{self.mode}=True rules out plan= and decode_ahead=True: such products follow no plan")
        if self.memory_bytes is not None and self.layout != "auto" and not self.offload:
            raise ValueError(f"memory= chooses the layouts itself, so layout must be 'auto', not {self.layout!r}")
        if (self.offload_bytes or self.offload) and self.unpacks:
            raise ValueError("offload= streams packed weights, so it rules out layout='dense'")
        if self.all_weights and self.batch_invariant:
            raise ValueError("batch_invariant=True rules out all_weights=True: PyTorch multiplies by those weights")
        if self.plan is not None:
            _core.read_plan(self.plan)  # So that a malformed one is refused before any work.
        if self.only is not None:
            object.__setattr__(self, "only", (self.only,) if isinstance(self.only, str) else tuple(self.only))

    @property
    def mode(self) -> str:
        if self.batch_invariant:
            return "batch_invariant"
        if self.exact is None:  # These options are of use only in the fastest order.
            return "fast" if self.merge or self.decode_ahead or self.host_experts or self.plan is not None else "auto"
        return "auto" if self.exact == "auto" else "exact" if self.exact else "fast"

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else _core.parse_bytes(str(self.memory))

    @property
    def offload_bytes(self) -> int | None:
        return None if isinstance(self.offload, bool) else _core.parse_bytes(str(self.offload))

    @property
    def packs_all(self) -> bool:
        """Whether weights of other types, and convolutions, are packed. Only a packed weight can be streamed."""
        return bool(self.all_weights or self.offload) and not self.unpacks and not self.batch_invariant

    @property
    def unpacks(self) -> bool:
        """Whether weights are to be ordinary tensors. Batch invariance needs Welter's products even on all 16 bits."""
        return self.layout == "dense" and not self.batch_invariant


class Weight(NamedTuple):
    """What an engine knows of a matrix, or of a stack of matrices, before it has the values."""

    shape: Sequence[int]
    is_multiplied: bool = True  # False for an embedding whose rows are only looked up.
    is_table: bool = False  # A vocabulary table. Engines discard and replace these, so each gets a slab of its own.
    transposed: bool = False  # It is held as in_features x out_features.
    paired: bool = False  # Its two halves are the gate and up of a fused SwiGLU.
    forced: bool = False  # It is packed even if that saves nothing.
    on_host: bool = False  # It stays in pinned host memory, and does not count against a budget.
    value_bytes: int = 2
    is_matrix: bool = True  # False for a weight that Welter has no product for, such as a convolution's.


class Merge(NamedTuple):
    """Weights that become views of one matrix. For a fused SwiGLU their rows alternate."""

    names: tuple[str, ...]
    interleaved: bool = False


class Packer:
    """Packs one model's weights, in whatever order they come, and encodes each of them once.

    Args:
        weights: In the order of their use. A tied weight is named once.
        other_bytes: What the model's other parameters take of a budget.
        served_as: For a server, the class of the storages. Slabs are then filled while the model loads, on any
            device, and each matrix gets room to grow, since a server takes new values at the old addresses.
    """

    def __init__(
        self,
        options: Options,
        weights: Mapping[str, Weight],
        merges: Iterable[Merge] = (),
        other_bytes: int = 0,
        served_as: type[Storage] | None = None,
    ) -> None:
        self.options, self._weights, self._served_as = options, weights, served_as
        # The matrix that each weight goes into. A weight that stays apart is a merge of one.
        self._matrices = {name: Merge((name,)) for name in weights}
        self._stored = {name for name, weight in weights.items() if weight.value_bytes != 2 or not weight.is_matrix}
        self._matrices |= {name: merge for merge in merges for name in merge.names}
        self._waiting: dict[str, Tensor] = {}
        self._done: set[Merge] = set()
        self._loose = weakref.WeakKeyDictionary[Storage, bool]()  # Not yet in a slab, and whether each is a table.
        self._names_of = weakref.WeakKeyDictionary[Storage, tuple[str, ...]]()  # All that this has packed.
        # The weights that are streamed whatever a budget says. An engine may add to them before it packs any.
        self.streamed = set(weights) if options.offload and options.memory is None else set()
        self.offloader = Offloader(options.offload_bytes)
        self._budget = None
        if options.memory_bytes is not None:
            self._budget = Budget(options.memory_bytes, other_bytes, options.decode_ahead, self._claims())

    def measure(self, read: Callable[[str], Tensor | None]) -> None:
        """Under a budget, reads and measures each weight ahead of packing. `read` gives None for one that it cannot.

        If all can be read, the layouts are settled now, and a budget that is too small is refused now.
        """
        if self._budget is None or self.options.offload:  # Streaming makes up for any wrong estimate.
            return
        for matrix in dict.fromkeys(each for name, each in self._matrices.items() if not self._weights[name].on_host):
            parts = [part for part in map(read, matrix.names) if part is not None]
            if len(parts) == len(matrix.names):
                self._budget.record(matrix.names, self._sizes(matrix, _joined(parts, matrix.interleaved)))
        self._budget.check()

    def planned_layout(self, name: str) -> str:
        if self.options.layout != "auto":
            return self.options.layout
        if self._budget is not None and not self._weights[name].on_host:
            return self._budget.plan()[self._matrices[name].names]
        return "huffman" if name in self.streamed else "palette"

    def pack(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """What the model should hold from now on, by name. An ordinary weight that gains nothing comes back as it is.

        Part of a merge comes back as it is too, and then again, packed, together with the last part.
        """
        matrix, self._waiting[name] = self._matrices[name], values
        if any(each not in self._waiting for each in matrix.names):
            return {name: values}
        parts = [self._waiting[each] for each in matrix.names]
        is_stored = self._is_stored(values, self._weights[name])
        if len({(part.device, part.dtype) for part in parts}) > 1 or (is_stored and len(parts) > 1):
            return self.keep_apart([matrix])
        for each in matrix.names:
            del self._waiting[each]
        self._done.add(matrix)
        return dict(zip(matrix.names, self._pack_matrix(matrix, parts), strict=True))

    def is_waiting(self, name: str) -> bool:
        """Whether this weight is part of a merge that is not yet complete."""
        return name in self._waiting

    def keep_apart(self, merges: Iterable[Merge] | None = None) -> dict[str, Tensor]:
        """Gives up these merges, or all that are incomplete. Packs the parts that were waiting, and returns them."""
        names = [name for merge in merges or set(self._matrices.values()) - self._done for name in merge.names]
        self._matrices |= {name: Merge((name,)) for name in names}
        self._regroup()
        return {name: self.pack(name, self._waiting[name])[name] for name in names if name in self._waiting}

    def finish(self, model: nn.Module) -> None:
        """Call this once `model` holds all that `pack` gave. It raises if the model cannot meet the budget."""
        stream = self.offloader.stream if self.options.offload else None
        left_bytes = None if self._budget is None else self._budget.enforce(model, self._names_of, stream)
        storage_of = {names: storage for storage, names in self._names_of.items()}
        claims = {storage_of[names]: claim for names, claim in self._claims().items() if names in storage_of}
        feed = feed_for(claims, left_bytes)
        left_bytes = None if left_bytes is None else left_bytes - feed.ring_bytes
        loose = {storage: is_table for storage, is_table in self._loose.items() if not storage.is_streamed}
        if self._served_as is None:
            slabs.compact(loose)
        else:
            loose_bytes = sum(storage.nbytes for storage in loose)
            room = slabs.ROOM if left_bytes is None else min(slabs.ROOM, left_bytes / max(loose_bytes, 1))
            slabs.fill(loose, room)
        self._loose.clear()
        connect(claims, feed)
        follow_plan(model, self.options.plan, self.options.decode_ahead, left_bytes)

    def _regroup(self) -> None:
        if self._budget is not None:
            self._budget.regroup(self._claims())

    def _claims(self) -> dict[tuple[str, ...], Claim]:
        claims = {}
        for name, matrix in self._matrices.items():
            if not (weight := self._weights[name]).on_host:
                size = sum(math.prod(self._weights[each].shape) for each in matrix.names) * weight.value_bytes // 2
                # Stored values are decoded whole, even to look up a row or to use one expert.
                is_stored = name in self._stored and self.options.packs_all
                is_routed = len(weight.shape) == 3 and not (is_stored or self.options.mode == "exact")
                claims[matrix.names] = Claim(size, weight.is_multiplied or is_stored, is_routed)
        return claims

    def _is_stored(self, values: Tensor, weight: Weight) -> bool:
        """Whether these values are packed in the stored form, if they are packed."""
        is_other = values.dtype != torch.bfloat16 or not weight.is_matrix
        return self.options.packs_all and is_other and stored.can_store(values.dtype) and _has_values(values)

    def _sizes(self, matrix: Merge, values: Tensor) -> Sizes:
        weight, size = self._weights[matrix.names[0]], values.numel() * values.dtype.itemsize
        if self._is_stored(values, weight):
            info = _in_stored_form(values)._storage.info
            size = info.packed_bytes if self._is_kept(info, weight) else size
        if not _can_pack(values, weight):
            return Sizes(size, size)
        rows = Packing(tuple(values.shape), weight.transposed, weight.paired).matrix_of(values.detach().contiguous())
        asked = self.options.layout
        infos = (native.measure(rows, layout if asked == "auto" else asked) for layout in Sizes._fields)
        return Sizes(*(info.packed_bytes if self._is_kept(info, weight) else rows.nbytes for info in infos))

    def _is_kept(self, info: _core.MatrixInfo, weight: Weight) -> bool:
        # Only Welter's own products can promise batch invariance.
        return info.is_worth_packing or weight.forced or self.options.batch_invariant

    def _pack_matrix(self, matrix: Merge, parts: list[Tensor]) -> list[Tensor]:
        weight, values = self._weights[matrix.names[0]], _joined(parts, matrix.interleaved)
        original, is_stored = values, self._is_stored(values, weight)
        if is_stored:
            values = self._store(matrix, values)
        budget = None if weight.on_host else self._budget
        if budget is None:
            layout = self.planned_layout(matrix.names[0])
        else:
            layout = budget.choose(matrix.names, lambda: self._sizes(matrix, values))
            layout = layout if self.options.layout == "auto" else self.options.layout

        packed: Any = None
        if is_stored:
            packed = values
            self._loose[packed._storage] = weight.is_table
        elif _can_pack(values, weight) and not self.options.unpacks:
            packed = self._encoded(values, layout, weight, merged=len(parts) > 1)
        if packed is None or not self._is_kept(packed._storage.info, weight):
            return [_unpacked(part) for part in parts]

        is_streamed = matrix.names[0] in self.streamed or (weight.on_host and is_stored)
        if budget is not None and self.options.offload:
            is_streamed = budget.must_stream(matrix.names, is_streamed)
        if weight.on_host and not is_stored:
            packed._storage.keep_in_host_memory()
        elif is_streamed:
            self._loose.pop(packed._storage, None)
            packed = self.offloader.place(matrix.names, packed, original)
        if packed.nbytes > 0:
            self._names_of[packed._storage] = matrix.names
        if self._served_as is not None and self._budget is None:  # A budget's last word may still repack a matrix.
            self._fill_a_slab()
        views = [packed]
        if len(parts) > 1:  # Each is a tensor in its own right: autograd and torch.compile must not look for a base.
            places = _core.place_parts([len(part) for part in parts], matrix.interleaved)
            views = [packed._with_geometry_of(values[slice(*rows)]) for rows in places]
        for view, part in zip(views, parts, strict=True):
            view.trainable = is_trainable(part)
        return [nn.Parameter(view, requires_grad=False) for view in views]

    def _store(self, matrix: Merge, values: Tensor) -> PackedTensor:
        """Only packing tells their size. It overrides an earlier one, since a library may load them in another type."""
        packed = _in_stored_form(values)
        if matrix.names[0] not in self._stored:
            self._stored.add(matrix.names[0])
            self._regroup()
        if self._budget is not None:
            self._budget.record(matrix.names, self._sizes(matrix, packed))
        return packed

    def _encoded(self, values: Tensor, layout: str, weight: Weight, merged: bool) -> PackedTensor:
        if isinstance(values, PackedTensor) and _is_packed_as(values, layout, weight):
            storage = values._storage  # It keeps its address, which a CUDA graph may hold.
            storage.hold(storage.packed, storage.info, mode=self.options.mode)
            return values.detach()  # type: ignore[return-value]
        values, mode = values.detach().contiguous(), self.options.mode
        packed = pack(values, layout, transposed=weight.transposed, paired=weight.paired, mode=mode, merged=merged)
        if self._served_as is not None:
            storage = packed._storage
            packed = packed._on(self._served_as.of(storage.packed, storage.info, storage.packing))
        if not weight.on_host:
            self._loose[packed._storage] = weight.is_table
        return packed

    def _fill_a_slab(self) -> None:
        if sum(storage.nbytes for storage in self._loose) > slabs.SLAB_BYTES:
            slabs.fill(dict(self._loose), slabs.ROOM)
            self._loose.clear()


def is_trainable(weight: Tensor) -> bool:
    """Whether the BF16 model would train this weight. It would train a tensor that is read from a checkpoint."""
    if isinstance(weight, PackedTensor):
        return weight.requires_grad or weight.trainable
    return weight.requires_grad or not isinstance(weight, nn.Parameter)


def _has_values(values: Tensor) -> bool:
    return values.device.type in ("cpu", "cuda") and values.numel() > 0


def _can_pack(values: Tensor, weight: Weight) -> bool:
    """In a resident layout."""
    return values.dtype == torch.bfloat16 and weight.is_matrix and _has_values(values)


def _in_stored_form(values: Tensor) -> PackedTensor:
    is_kept = isinstance(values, PackedTensor) and values._is_whole() and values._storage.route is None
    if is_kept and values._layout == stored.LAYOUT:  # type: ignore[attr-defined]
        return values.detach()  # type: ignore[return-value]
    return pack(values, stored.LAYOUT)


def _is_packed_as(values: PackedTensor, layout: str, weight: Weight) -> bool:
    packing = values._storage.packing
    is_in_order = values._is_whole() and (packing.transposed, packing.paired) == (weight.transposed, weight.paired)
    is_in_place = (weight.on_host or not packing.stays_on_host) and not values._storage.is_streamed
    return is_in_order and is_in_place and values._storage.info.layout == layout


def _unpacked(weight: Tensor) -> Tensor:
    if not isinstance(weight, PackedTensor):
        return weight
    with torch.no_grad():
        values = weight._values() if weight._is_whole() else weight.unpack()  # A convolution keeps its strides.
        return nn.Parameter(values, is_trainable(weight))


def _joined(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    """The values of the matrix that these weights go into."""
    if len(parts) == 1:
        return parts[0]
    heights = [len(part) for part in parts]
    values = torch.empty(sum(heights), parts[0].shape[1], dtype=parts[0].dtype, device=parts[0].device)
    for part, rows in zip(parts, _core.place_parts(heights, interleaved), strict=True):
        values[slice(*rows)] = part.detach()
    return values
