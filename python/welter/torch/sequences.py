"""The keys and values of a batch of sequences, in packed pages, and tensors that PyTorch's attention reads them by."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from welter import _core
from welter.torch.pages import PAGE_TOKENS, PackedPages

_GROWTH_PAGES = 4  # The least that a sequence grows by, since growing copies all the pages.
# transformers caches MLA's latent as keys, and its rotated channels as values. Side by side they make one latent head.
_LATENT_PARTS = (512, 64)


def _page_sizes(widths: tuple[int, int]) -> tuple[int, int]:
    return (_core.KV_LATENT_SIZE, widths[0]) if widths == _LATENT_PARTS else widths


def why_not_packable(keys: Tensor, values: Tensor) -> str | None:
    """The reason that `PackedSequences` cannot hold these, or None if it can."""
    if keys.requires_grad or values.requires_grad:
        return "they require gradients, outside torch.no_grad()"
    if (keys.dtype, values.dtype) != (torch.bfloat16,) * 2 or keys.device.type not in ("cpu", "cuda"):
        return f"they are {keys.dtype} and {values.dtype} on {keys.device}"
    if keys.dim() != 4 or (keys.shape[:-1], keys.device) != (values.shape[:-1], values.device):
        return "they differ in shape or device"
    if keys.shape[3] == _core.KV_LATENT_SIZE or values.shape[3] == 0:
        return f"pages hold no keys of {keys.shape[3]} with values of {values.shape[3]}"
    try:
        _core.kv_page_bytes(keys.shape[1], *_page_sizes((keys.shape[3], values.shape[3])))
    except _core.Error as error:
        return str(error)
    return None


class PackedSequences:
    """Sequences of one length, given and returned as batch x heads x tokens x head_size.

    Pages are taken a row at a time, one for each sequence: row r is the pages r x batch + sequence.
    """

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self._batch, self.widths = len(keys), (keys.shape[3], values.shape[3])
        self.pages = PackedPages(keys.shape[1], *_page_sizes(self.widths), keys.device)
        self._first = self._end = 0  # The places in the block table between which the tokens lie.
        self._refusals = 0
        self._set_rows([])
        self.append(keys, values)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the keys."""
        return self._batch, self.pages.heads, self._end - self._first, self.widths[0]

    def can_append(self, keys: Tensor, values: Tensor) -> bool:
        ours = (self._batch, self.pages.heads, *self.widths, self.pages.device)
        return (
            not why_not_packable(keys, values)
            and (*keys.shape[:2], keys.shape[3], values.shape[3], keys.device) == ours
        )

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Waits for the device, to see whether the overflow pool must grow."""
        if passed := self._first // PAGE_TOKENS:  # Rows that hold only forgotten tokens are used again.
            self._first, self._end = self._first - passed * PAGE_TOKENS, self._end - passed * PAGE_TOKENS
            self._set_rows(self._rows[passed:] + self._rows[:passed])
        end = self._end + keys.shape[2]
        if (missing := -(-end // PAGE_TOKENS) - len(self._rows)) > 0:
            added = max(missing, _GROWTH_PAGES)
            self.pages.add_pages(added * self._batch)
            self._set_rows([*self._rows, *range(len(self._rows), len(self._rows) + added)])
        places = torch.arange(self._end, end, device=self.pages.device)
        slots = self._table[:, places // PAGE_TOKENS].long() * PAGE_TOKENS + places % PAGE_TOKENS
        if self.widths == _LATENT_PARTS:
            keys, values = torch.cat([keys, values], 3), keys
        while slots.numel() > 0:
            self.pages.append(keys.transpose(1, 2), values.transpose(1, 2), slots)
            pool = self.pages.pool_status()
            if pool.refusals == self._refusals:
                break
            # Appending the same tokens again repairs those that a full pool lost.
            self.pages.add_entries(pool.refusals - self._refusals + pool.entries // 8)
            self._refusals = pool.refusals
        self._end = end

    def keep_last(self, tokens: int) -> None:
        self._first = max(self._first, self._end - tokens)

    def read(self) -> list[Tensor]:
        """The keys and the values, each contiguous and in memory of its own."""
        both = self.pages.read(self._table[:, : -(-self._end // PAGE_TOKENS)])
        if self.widths == _LATENT_PARTS:
            both = both[1], both[0][..., self.widths[0] :]
        by_head = (states[:, self._first : self._end].transpose(1, 2) for states in both)
        return [states.clone(memory_format=torch.contiguous_format) for states in by_head]

    def attend(self, query: Tensor, scale: float) -> Tensor:
        lengths, window = self._table.new_full((len(query),), self._end), self._end - self._first
        return self.pages.attend(query.transpose(1, 2), self._table, lengths, scale, window).transpose(1, 2)

    def _set_rows(self, rows: list[int]) -> None:
        self._rows = rows
        table = torch.tensor(rows, dtype=torch.int32) * self._batch + torch.arange(self._batch)[:, None].int()
        self._table = table.to(self.pages.device)


class Snapshot:
    """The tokens that `sequences` has now. `decode` is called at most once, and must be before more are appended."""

    def __init__(self, sequences: PackedSequences, decode: Callable[[PackedSequences], list[Tensor]]) -> None:
        self.sequences, self._decode = copy.copy(sequences), decode

    @functools.cached_property
    def decoded(self) -> list[Tensor]:
        return self._decode(self.sequences)


class Undecoded(Tensor):
    """A snapshot's keys (index 0) or values (1). Plain attention reads their pages, and anything else decodes them."""

    snapshot: Snapshot
    which: int

    def __new__(cls, snapshot: Snapshot, which: int) -> "Undecoded":
        sequences = snapshot.sequences
        shape, device = (*sequences.shape[:3], sequences.widths[which]), sequences.pages.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bfloat16, device=device)
        self.snapshot, self.which = snapshot, which
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3 and _can_read_pages(*args, **kwargs):
            return args[1].snapshot.sequences.attend(args[0], kwargs.get("scale") or 0)
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(function, "__name__", None) not in ("__get__", "size", "dim"):  # These need only the shape.
                args, kwargs = _decode_all((args, kwargs))
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*_decode_all(args), **_decode_all(kwargs or {}))


def _decode_all(arguments: Any) -> Any:
    return tree_map_only(Undecoded, lambda states: states.snapshot.decoded[states.which], arguments)


def _can_read_pages(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> bool:
    return (
        isinstance(key, Undecoded)
        and isinstance(value, Undecoded)
        and (key.snapshot, key.which, value.which) == (value.snapshot, 0, 1)
        and key.snapshot.sequences.widths != _LATENT_PARTS
        and "decoded" not in vars(key.snapshot)  # Decoded values may have been written to.
        and (query.dim() == 4 and query.shape[2] == 1 and not query.requires_grad)
        and (attn_mask is None and options.get("scale") != 0)
        and not (options.get("dropout_p") or options.get("is_causal"))
    )
