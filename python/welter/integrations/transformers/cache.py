"""A `DynamicCache` whose keys and values are packed.

Each layer is transformers' own, but for where its `keys` and `values` rest. Whoever asks for them gets ordinary
tensors, which are then the layer's contents until they are packed again. So every method of the layer, and every write
by a caller, does what it does in a `DynamicCache`.
"""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from welter.torch.sequences import PackedSequences, Snapshot, Undecoded, why_not_packable


class PackedCache(cache_utils.DynamicCache):
    """Takes the place of `DynamicCache` as `past_key_values`, in about 12 bits a value and with no bit changed.

    Layers that cannot be packed stay as transformers has them. The overflow pool grows as needed, so each update waits
    for the device, and no CUDA graph can capture it.

    Args:
        config: The model's.
        fused: Whether a step without a mask attends straight from the pages, which by default it does on a GPU.
            Otherwise the model's own attention gets one layer at a time, decoded, and gives the bits it always does.
    """

    def __init__(self, config: Any, fused: bool | None = None) -> None:
        super().__init__(config=config)
        for layer in self.layers:
            if type(layer) in _PACKED_LAYERS:
                layer.__class__, layer.fused = _PACKED_LAYERS[type(layer)], fused

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self._pack_unused()
        return super().update(*args, **kwargs)

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values take, overflow pools included."""
        self._pack_unused()
        layers = (layer for layer in self.layers if getattr(layer, "is_initialized", False))
        return sum(layer.sequences.pages.nbytes if _is_packed(layer) else _ordinary_bytes(layer) for layer in layers)

    def pool_entries(self) -> tuple[int, int]:
        """How many entries of the overflow pools are in use, and how many there are."""
        self._pack_unused()
        pools = [layer.sequences.pages.pool_status() for layer in self.layers if _is_packed(layer)]
        return sum(pool.used for pool in pools), sum(pool.entries for pool in pools)

    def _pack_unused(self) -> None:
        for layer in self.layers:
            if isinstance(layer, _Packed):
                layer.pack_if_unused()


def _is_packed(layer: Any) -> bool:
    return isinstance(layer, _Packed) and layer.sequences is not None


def _ordinary_bytes(layer: Any) -> int:
    return sum(states.nbytes for states in (layer.keys, layer.values) if states is not None)


def _ordinary_property(which: int) -> property:
    def get(layer: "_Packed") -> Tensor | None:
        return _alias(layer.unpack()[which])

    def assign(layer: "_Packed", states: Tensor | None) -> None:
        layer.unpack()[which] = _alias(states)

    return property(get, assign)


def _then_packing(name: str) -> Any:
    """transformers' own method, after which the layer is packed at once, so that the whole cache is never BF16."""

    def method(layer: "_Packed", *args: Any, **kwargs: Any) -> None:
        getattr(super(_Packed, layer), name)(*args, **kwargs)
        layer.pack_if_unused()

    return method


class _Packed(cache_utils.DynamicLayer):
    """Holds `sequences`, or ordinary tensors, or both while the model's attention reads what `update` returned."""

    fused: bool | None = None
    device: torch.device | None = None
    sequences: PackedSequences | None = None
    _ordinary: list[Any] | None = None
    _is_due = False  # Whether the ordinary tensors were handed out since packing was last tried.
    _versions: list[int] | None = None  # Of the ordinary tensors, when they were last equal to `sequences`.
    _snapshot: "weakref.ref[Snapshot] | None" = None  # What the latest fused step returned.

    keys, values = _ordinary_property(0), _ordinary_property(1)
    crop, reorder_cache = _then_packing("crop"), _then_packing("reorder_cache")
    batch_select_indices = _then_packing("batch_select_indices")
    batch_repeat_interleave = _then_packing("batch_repeat_interleave")

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._pack()  # A `DynamicCache` too parts here from the tensors that it has handed out.
        sequences = self.sequences
        if sequences is None or not sequences.can_append(key_states, value_states):
            return super().update(key_states, value_states, *args, **kwargs)
        is_fused = key_states.is_cuda if self.fused is None else self.fused
        if is_fused and key_states.shape[2] == 1 and not getattr(self, "record_past", False):
            sequences.append(key_states, value_states)
            snapshot = Snapshot(sequences, self._decode_snapshot)
            self._snapshot = weakref.ref(snapshot)
            if self.is_sliding:
                self.cumulative_length += 1
                sequences.keep_last(self.sliding_window - 1)
            return Undecoded(snapshot, 0), Undecoded(snapshot, 1)
        with _counting_writes():
            result = super().update(key_states, value_states, *args, **kwargs)
        kept = self.keys.shape[2]
        sequences.append(key_states[:, :, -kept:], value_states[:, :, -kept:])
        sequences.keep_last(kept)
        self._hold_both(sequences, self.unpack())
        return result

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.sequences is None or self.is_sliding else self.sequences.shape[2]

    def unpack(self) -> list[Any]:
        """The ordinary keys and values, which the caller may change."""
        self._end_snapshot()
        if self._ordinary is None:
            self._ordinary = [None, None] if self.sequences is None else self.sequences.read()
        self.sequences, self._is_due = None, True
        return self._ordinary

    def pack_if_unused(self) -> None:
        """Packs unless someone could still write to the ordinary tensors, or `offload` has moved them."""
        if self._is_due and all(map(self._is_ours_alone, self._ordinary or ())):
            self._pack()

    def _is_ours_alone(self, states: Tensor | None) -> bool:
        return states is None or (_users_of(states) == _ONE_USER and states.device == self.device)

    def _pack(self) -> None:
        self._end_snapshot()
        states, self._is_due = self._ordinary or [], False
        if not (states and self.is_initialized) or any(each is None or each.numel() == 0 for each in states):
            return
        if self.sequences is None or self._versions != [each._version for each in states]:
            if reason := why_not_packable(*states):
                warnings.warn(f"PackedCache leaves a layer's keys and values as they are: {reason}", stacklevel=1)
                return
            self.sequences = PackedSequences(*states)
        self._ordinary = None

    def _hold_both(self, sequences: PackedSequences, states: Sequence[Tensor]) -> None:
        self.sequences, self._ordinary = sequences, [_alias(each) for each in states]
        self._versions, self._is_due = [each._version for each in states], True

    def _decode_snapshot(self, seen: PackedSequences) -> list[Tensor]:
        assert self.sequences is not None
        with _counting_writes():
            decoded = seen.read()
        self._hold_both(self.sequences, [states[:, :, -self.sequences.shape[2] :] for states in decoded])
        return decoded

    def _end_snapshot(self) -> None:
        """The pages are about to change, so a snapshot that someone still holds is decoded."""
        if self._snapshot is not None and (snapshot := self._snapshot()):
            _ = snapshot.decoded
        self._snapshot = None

    def __getstate__(self) -> dict[str, Any]:
        """The format of pages may change between releases, so a pickle holds BF16."""
        states = [_alias(each) for each in self.unpack()]
        return vars(self) | {"_ordinary": states}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Packed":
        twin = copy.copy(self)
        twin.__dict__ = copy.deepcopy(twin.__dict__)  # `memo` would keep every layer's BF16 alive to the end.
        for layer in (self, twin):
            layer.pack_if_unused()
        return twin


class _PackedSliding(_Packed, cache_utils.DynamicSlidingWindowLayer):
    pass


class _PackedHybrid(_Packed, cache_utils.LinearAttentionAndFullAttentionLayer):
    pass


class _PackedSlidingHybrid(_Packed, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer):
    pass


_PACKED_LAYERS = {kind.__bases__[-1]: kind for kind in (_Packed, _PackedSliding, _PackedHybrid, _PackedSlidingHybrid)}


def _alias(states: Tensor | None) -> Tensor | None:
    """A tensor of the layer's own over the same memory, so that `_users_of` counts everyone else's."""
    return states if states is None or states.requires_grad else states.detach()


def _users_of(states: Tensor) -> int:
    storage = states.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_ONE_USER = _users_of(torch.empty(1, device="cpu"))


@contextlib.contextmanager
def _counting_writes() -> Iterator[None]:
    """Tensors that are made in inference mode have no version to tell a write by."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield
