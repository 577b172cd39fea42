"""A cache for transformers whose keys and values are packed."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from welter._core import Error
from welter.torch.pages import PAGE_TOKENS, PackedPages

_GROWTH_PAGES = 4  # For each sequence. Growing copies the layer.


class PackedCache(Cache):
    """Takes the place of `DynamicCache` as `past_key_values`, in about 12 bits a value and with no bit changed.

    Its overflow pool grows as needed, so each update waits for the device, and no CUDA graph can capture it.

    Args:
        config: The model's. Heads must have 64, 128 or 256 channels of BF16.
        fused: Whether a step without a mask attends straight from the pages, which by default it does on a GPU.
            Otherwise the model's own attention gets one layer at a time, decoded, and gives the bits it always does.
    """

    def __init__(self, config: Any, fused: bool | None = None) -> None:
        if config.is_encoder_decoder:
            raise Error("PackedCache does not support encoder-decoder models")
        layers = DynamicCache(config=config).layers
        for layer in layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise Error(f"PackedCache holds only keys and values, and this model needs a {type(layer).__name__}")
        super().__init__(layers=[_PackedLayer(getattr(layer, "sliding_window", 0), fused) for layer in layers])

    @property
    def nbytes(self) -> int:
        """Pages and pools."""
        return sum(pages.nbytes for pages in self._pages())

    def pool_entries(self) -> tuple[int, int]:
        """How many entries of the overflow pools are in use, and how many there are."""
        pools = [pages.pool_status() for pages in self._pages()]
        return sum(pool.used for pool in pools), sum(pool.entries for pool in pools)

    def _pages(self) -> Iterator[PackedPages]:
        return (layer.pages for layer in self.layers if layer.is_initialized and len(layer.pages))


class _PackedLayer(DynamicLayer):
    """All sequences have one length, so pages come in rows: row r is the pages r x batch + sequence."""

    def __init__(self, window: int, fused: bool | None) -> None:  # The base class would set `keys` and `values`.
        self.sliding_window, self.is_sliding, self._fused = window, window > 0, fused
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self._length = self._start = 0  # Tokens before `_start`, which begins a page, have left the window.
        if hasattr(self, "pages"):
            del self.pages

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._batch, heads, _, head_size = key_states.shape
        self.dtype, self.device = key_states.dtype, key_states.device
        self.pages = PackedPages(heads, head_size, self.device)
        self._refusals = 0
        self._set_rows([])
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            raise Error("PackedCache keeps no gradients: use it under torch.no_grad()")
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        first = self._first_seen()
        if key_states.shape[2] == 1 and (key_states.is_cuda if self._fused is None else self._fused):
            self._append(key_states, value_states)
            step = _Step(self.pages, self._table, first - self._start, self._length - self._start)
            return _Undecoded(step, 0), _Undecoded(step, 1)
        past = self._read(first)
        self._append(key_states, value_states)
        return torch.cat([past[0], key_states], dim=2), torch.cat([past[1], value_states], dim=2)

    @property
    def keys(self) -> Tensor | None:
        return self._read(self._first_seen())[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self._read(self._first_seen())[1] if self.is_initialized else None

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length - self._first_seen() + query_length, self._first_seen()

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise Error(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        length = max(self._length + int(tokens_to_remove), 0)
        if self._start > max(length - self.sliding_window + 1, 0):
            raise Error("this crop needs tokens that have left the window: call activate_past_recording first")
        self._length = length
        if self.is_initialized:
            self._slide(length)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._length > 0:
            start = self._start
            keys, values = (states[torch.as_tensor(indices, device=self.device)] for states in self._read(start))
            self.lazy_initialization(keys, values)
            self._length = start
            self._append(keys, values)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._length > 0:
            self.batch_select_indices(torch.arange(self._batch).repeat_interleave(repeats))

    def _first_seen(self) -> int:
        """By the next token."""
        return max(self._length - self.sliding_window + 1, 0) if self.is_sliding else 0

    def _read(self, first: int) -> tuple[Tensor, ...]:
        return _Step(self.pages, self._table, first - self._start, self._length - self._start).decoded

    def _set_rows(self, rows: list[int]) -> None:
        self._rows = rows
        table = torch.tensor(rows, dtype=torch.int32) * self._batch + torch.arange(self._batch)[:, None].int()
        self._table = table.to(self.device)

    def _slide(self, length: int) -> None:
        """Rows that the last of `length` tokens does not see go to the end of the table, to be written again."""
        passed = (length - self.sliding_window - self._start) // PAGE_TOKENS
        if self.is_sliding and passed > 0:
            self._start += passed * PAGE_TOKENS
            self._set_rows(self._rows[passed:] + self._rows[:passed])

    def _append(self, keys: Tensor, values: Tensor) -> None:
        length = self._length + keys.shape[2]
        if not self.record_past:
            self._slide(length)
        if (missing := -((self._start - length) // PAGE_TOKENS) - len(self._rows)) > 0:
            added = max(missing, _GROWTH_PAGES)
            self.pages.add_pages(added * self._batch)
            self._set_rows([*self._rows, *range(len(self._rows), len(self._rows) + added)])
        skipped = max(self._start - self._length, 0)
        places = torch.arange(self._length + skipped - self._start, length - self._start, device=self.device)
        slots = self._table[:, places // PAGE_TOKENS].long() * PAGE_TOKENS + places % PAGE_TOKENS
        keys, values = (states[:, :, skipped:].transpose(1, 2) for states in (keys, values))
        while slots.numel() > 0:
            self.pages.append(keys, values, slots)
            pool = self.pages.pool_status()
            if pool.refusals == self._refusals:
                break
            # Appending the same tokens again repairs those that a full pool lost.
            self.pages.add_entries(pool.refusals - self._refusals + pool.entries // 8)
            self._refusals = pool.refusals
        self._length = length


class _Step:
    """The tokens from `first` to `end` of a block table, until the layer's next update."""

    def __init__(self, pages: PackedPages, table: Tensor, first: int, end: int) -> None:
        self.pages, self._table, self._first, self._end = pages, table, first, end
        self.shape = (len(table), pages.heads, end - first, pages.head_size)

    @functools.cached_property
    def decoded(self) -> tuple[Tensor, ...]:
        if self._first == self._end:
            return (torch.empty(self.shape, dtype=torch.bfloat16, device=self.pages.device),) * 2
        both = self.pages.read(self._table[:, : -(-self._end // PAGE_TOKENS)])
        return tuple(states[:, self._first : self._end].transpose(1, 2) for states in both)

    def attend(self, query: Tensor, scale: float) -> Tensor:
        lengths = self._table.new_full((len(query),), self._end)
        window = self._end - self._first
        return self.pages.attend(query.transpose(1, 2), self._table, lengths, scale, window).transpose(1, 2)


class _Undecoded(Tensor):
    """A step's keys (0) or values (1). Plain attention reads their pages, and anything else decodes them."""

    step: _Step
    kind: int

    def __new__(cls, step: _Step, kind: int) -> "_Undecoded":
        self = Tensor._make_wrapper_subclass(cls, step.shape, dtype=torch.bfloat16, device=step.pages.device)
        self.step, self.kind = step, kind
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) == 3 and _is_plain(*args, **kwargs):
            return args[1].step.attend(args[0], kwargs.get("scale") or 0)
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(function, "__name__", None) not in ("__get__", "size", "dim"):  # These need only the shape.
                args, kwargs = _decode_all((args, kwargs))
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*_decode_all(args), **_decode_all(kwargs or {}))


def _decode_all(arguments: Any) -> Any:
    return tree_map_only(_Undecoded, lambda states: states.step.decoded[states.kind], arguments)


def _is_plain(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> bool:
    return (
        isinstance(key, _Undecoded)
        and isinstance(value, _Undecoded)
        and (key.step, key.kind, value.kind) == (value.step, 0, 1)
        and (query.dim() == 4 and query.shape[2] == 1 and not query.requires_grad)
        and (attn_mask is None and options.get("scale") != 0)
        and not (options.get("dropout_p") or options.get("is_causal"))
    )
