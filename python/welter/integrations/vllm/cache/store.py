"""One worker's packed cache: the overflow pools, and the native view of each layer's pages."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils import torch_utils

from welter import _core
from welter.integrations.vllm.cache.limits import refuse
from welter.integrations.vllm.cache.pool import Pool, entry_bytes_of
from welter.torch.native import queue_on
from welter.torch.pages import PAGE_TOKENS


def sent_to(device: torch.device, numbers: Any) -> Tensor:
    """Copies `numbers` to the device as 32-bit integers, without waiting for it."""
    return torch_utils.async_tensor_h2d(np.array(numbers, dtype=np.int32), device=device)


class Store:
    """Layers of one head size share a pool, since outliers gather in a few of them."""

    def __init__(self, layers: Iterable[Any], pool_fraction: float, device: torch.device) -> None:
        """`layers` has the `impl` of each layer that writes to packed pages."""
        self._pool_fraction, self._device = pool_fraction, device
        # Of one page in each layer.
        self._page_bytes = 0
        self._page_sheets: Counter[int] = Counter()
        self._least_sheet_bytes: dict[int, int] = {}
        for layer in layers:
            self._page_bytes += layer.page_bytes
            size, sheets = layer.head_size, _core.kv_page_sheets(layer.num_kv_heads, layer.head_size)
            self._page_sheets[size] += sheets
            sheet_bytes = layer.page_bytes // sheets
            self._least_sheet_bytes[size] = min(self._least_sheet_bytes.get(size, sheet_bytes), sheet_bytes)
        self.allocate_pools(0)  # vLLM measures its graphs on a stand-in cache, to which it writes nothing.

    def pages_bytes_within(self, budget_bytes: int) -> int:
        pool_bytes = self._pool_fraction * sum(
            count * entry_bytes_of(size) for size, count in self._page_sheets.items()
        )
        rounding_bytes = sum(2 * entry_bytes_of(size) for size in self.pools)
        return int((budget_bytes - rounding_bytes) / (1 + pool_bytes / max(self._page_bytes, 1)))

    def allocate_pools(self, pages_bytes: int) -> None:
        self.pools: dict[int, Pool] = {}
        for size, sheets in self._page_sheets.items():
            entries = math.ceil(self._pool_fraction * sheets * pages_bytes / self._page_bytes)
            self.pools[size] = Pool(size, entries, pages_bytes // self._least_sheet_bytes[size], self._device)
        self._caches: dict[tuple[int, ...], tuple[Pool, _core.KvCache]] = {}

    def cache_of(self, pages: Tensor, head_size: int, value_size: int) -> _core.KvCache:
        """Layers whose pages lie in the same memory get one cache, so that each frees the entries that others left."""
        # The key leaves out the number of pages, which vLLM 0.36 lowers after its graphs have captured the cache.
        key = (pages.data_ptr(), *pages.shape[1:])
        if key not in self._caches:
            if pages.shape[2] != PAGE_TOKENS or not pages.is_contiguous():
                refuse("layers whose pages vLLM pads to one size")
            pool = self.pools[head_size]
            self._caches[key] = pool, pool.cache_over(pages, head_size, value_size, len(self._caches))
        return self._caches[key][1]

    def make_room(self, pages: int) -> None:
        """For a step that writes to this many pages in each layer."""
        for size, pool in self.pools.items():
            pool.make_room(pages * self._page_sheets[size])
            for owner, cache in self._caches.values() if pool.is_due_for_sweep() else ():
                if owner is pool:
                    cache.sweep_pool(queue_on(self._device))

    def clear(self) -> None:
        for pool in self.pools.values():
            pool.clear()

    def copy(self, caches: Iterable[_core.KvCache], block_pages: int, copies: Sequence[tuple[int, int]]) -> None:
        pages = np.add.outer(np.array(copies).T * block_pages, np.arange(block_pages)).reshape(2, -1)
        sources, targets = sent_to(self._device, np.ascontiguousarray(pages))
        for cache in caches:
            cache.copy_pages(sources.data_ptr(), targets.data_ptr(), len(sources), queue_on(self._device))
