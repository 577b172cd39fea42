"""How a step is divided: sequences that decode go to the packed pages, and prompts to dense calls."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm import envs

from welter.integrations.vllm.cache.store import sent_to
from welter.torch.pages import PAGE_TOKENS

SCRATCH_TOKENS = 32768


def scratch_pages(engine: Any, window: int) -> int:
    """The most pages decoded at once. A step's new tokens, and all that a window shows them, always fit."""
    step_tokens = engine.scheduler_config.max_num_batched_tokens
    longest = engine.model_config.max_model_len
    return max(min(SCRATCH_TOKENS, longest + step_tokens), min(window, longest) + step_tokens) // PAGE_TOKENS + 3


class Call(NamedTuple):
    """One call of the dense attention."""

    arguments: dict[str, Any]
    pages: Tensor | None = None  # The pages to decode for it. With None, it reads the step's own keys and values.


class Run(NamedTuple):
    """Neighbouring prompts. Only one whose context outgrows the scratch needs several calls."""

    tokens: slice
    calls: list[Call]


class Paged(NamedTuple):
    """Neighbouring sequences that attend straight from the pages."""

    first: int
    sequences: int
    query_tokens: int  # The most that one of them has.
    splits: int


class Batch:
    """vLLM's metadata for one group of layers in one step. It puts the sequences with few queries first."""

    def __init__(self, common: Any, most_decoded_queries: int, engine: Any) -> None:
        self.table, self.lengths, self.starts = common.block_table_tensor, common.seq_lens, common.query_start_loc
        longest = max(int(common.max_query_len), 1)
        # With one split, a token's result depends neither on the batch nor on how its prompt was cut into chunks.
        splits = int(envs.VLLM_BATCH_INVARIANT)
        self.paged = [Paged(0, common.num_reqs, longest, splits)]
        self.prompts: Paged | None = None  # A layer reads the pages for these too, or else follows `runs`.
        # A sequence that reads a prefix which another is just completing needs that one's append to have ended.
        shares_pages = common.num_reqs > 1 and engine.cache_config.enable_prefix_caching
        self.appends_inside = longest == 1 and not shares_pages and engine.speculative_config is None
        if longest <= most_decoded_queries:
            return
        self._engine = engine
        self._starts = common.query_start_loc_cpu[: common.num_reqs + 1].numpy().copy()
        self._queries = np.diff(self._starts)
        self._contexts = np.maximum(common.seq_lens_cpu_upper_bound[: common.num_reqs].numpy() - self._queries, 0)
        self._decodes = decodes = int(np.argmax(self._queries > most_decoded_queries))
        self.paged = [Paged(0, decodes, int(self._queries[:decodes].max(initial=1)), splits)] if decodes else []
        self.prompts = Paged(decodes, common.num_reqs - decodes, longest, splits=1)
        self._runs: dict[tuple[int, bool], list[Run]] = {}

    def runs(self, window: int, has_own_keys: bool) -> list[Run]:
        """The first layer that asks plans them, and the others reuse its plan."""
        if (runs := self._runs.get((window, has_own_keys))) is None:
            runs = self._runs[window, has_own_keys] = list(self._plan(window, has_own_keys))
        return runs

    def _plan(self, window: int, has_own_keys: bool) -> Iterator[Run]:
        """New prompts that lie between two with context are decoded too, since a call costs more than that."""
        end = len(self._queries)
        paged = self._decodes + np.flatnonzero((self._contexts[self._decodes :] > 0) | (not has_own_keys))
        first_paged, end_paged = (int(paged[0]), int(paged[-1]) + 1) if len(paged) else (end, end)
        for first, last in ((self._decodes, first_paged), (end_paged, end)):
            if self._starts[first] < self._starts[last]:
                yield self._run(first, last, [self._fresh(first, last)])
        if len(paged):
            yield from self._paged_runs(first_paged, end_paged, window)

    def _paged_runs(self, first: int, end: int, window: int) -> Iterator[Run]:
        most = scratch_pages(self._engine, window)
        # A draft model may have one token more than the host is told.
        tokens = self._contexts + self._queries + (self._engine.speculative_config is not None)
        ends = np.clip(-(-tokens // PAGE_TOKENS), 1, self.table.shape[1])
        begins = np.maximum(self._contexts - window + 1, 0) // PAGE_TOKENS if window else np.zeros_like(ends)
        while first < end:
            last = first + max(int(np.searchsorted(np.cumsum((ends - begins)[first:end]), most, "right")), 1)
            calls = [self._paged(first, np.maximum(begins, ends - most)[first:last], ends[first:last], causal=True)]
            for edge in range(ends[first] - most, begins[first], -most):
                calls.append(self._paged(first, np.array([max(edge - most, 0)]), np.array([edge]), causal=False))
            yield self._run(first, last, calls)
            first = last

    def _run(self, first: int, end: int, calls: list[Call]) -> Run:
        return Run(slice(int(self._starts[first]), int(self._starts[end])), calls)

    def _queries_of(self, first: int, end: int) -> dict[str, Any]:
        starts = self.starts[first : end + 1]
        return {
            "cu_seqlens_q": starts - int(self._starts[first]) if first else starts,
            "max_seqlen_q": int(self._queries[first:end].max()),
        }

    def _fresh(self, first: int, end: int) -> Call:
        queries = self._queries_of(first, end)
        keys = {"cu_seqlens_k": queries["cu_seqlens_q"], "max_seqlen_k": queries["max_seqlen_q"]}
        return Call(queries | keys | {"causal": True, "num_splits": 1})

    def _paged(self, first: int, begins: np.ndarray, ends: np.ndarray, causal: bool) -> Call:
        """A call for the sequences from `first` on, each of which reads its pages from `begins` up to `ends`."""
        counts, end = ends - begins, first + len(begins)
        places = np.cumsum(counts) - counts
        rows = np.repeat(np.arange(len(counts)), counts)
        columns = np.arange(len(rows)) + (begins - places)[rows]
        table = places[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        parts = [first + rows, columns, begins * PAGE_TOKENS, counts * PAGE_TOKENS, table.ravel()]
        sent = sent_to(self.table.device, np.concatenate(parts)).split([len(part) for part in parts])
        keys = {
            "block_table": sent[4].view(table.shape),
            "seqused_k": (self.lengths[first:end] - sent[2]).minimum(sent[3]),
            "max_seqlen_k": int(counts.max()) * PAGE_TOKENS,
        }
        return Call(self._queries_of(first, end) | keys | {"causal": causal}, self.table[sent[0], sent[1]])
