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
from welter.torch.native import queue_on
from welter.torch.pages import PAGE_TOKENS


def sent_to(device: torch.device, numbers: Any) -> Tensor:
    """Copies `numbers` to the device as 32-bit integers, without waiting for it."""
    return torch_utils.async_tensor_h2d(np.array(numbers, dtype=np.int32), device=device)


class Store:
    """Layers of one head size share a pool, since outliers gather in a few of them."""

    def __init__(self, layers: Iterable[Any], pool_fraction: float, device: torch.device) -> None:
        self._device = device
        page_bytes: Counter[int] = Counter()
        for layer in layers:
            page_bytes[layer.head_size] += _core.kv_page_bytes(layer.num_kv_heads, layer.head_size)
        self._entries_per_byte = {
            size: pool_fraction * size_bytes / page_bytes.total() / (_core.kv_page_bytes(1, size) / 2)
            for size, size_bytes in page_bytes.items()
        }
        self.allocate_pools(0)  # vLLM measures its graphs on a stand-in cache, to which it writes nothing.

    def pages_bytes_within(self, budget_bytes: int) -> int:
        entry_bytes = {size: _core.kv_pool_bytes(size, 1) - _core.kv_pool_bytes(size, 0) for size in self.pools}
        ratio = sum(entries * entry_bytes[size] for size, entries in self._entries_per_byte.items())
        return int((budget_bytes - sum(_core.kv_pool_bytes(size, 1) for size in self.pools)) / (1 + ratio))

    def allocate_pools(self, pages_bytes: int) -> None:
        self.entries = {size: math.ceil(per_byte * pages_bytes) for size, per_byte in self._entries_per_byte.items()}
        self.pools = {
            size: torch.zeros(_core.kv_pool_bytes(size, entries), dtype=torch.uint8, device=self._device)
            for size, entries in self.entries.items()
        }
        self._counts = [pool[:16].view(torch.int64) for pool in self.pools.values()]
        self._caches: dict[tuple[int, ...], _core.KvCache] = {}

    def cache_of(self, pages: Tensor, head_size: int) -> _core.KvCache:
        """Layers whose pages lie in the same memory get one cache, so that each frees the entries that others left."""
        # The key leaves out the number of pages, which vLLM 0.36 lowers after its graphs have captured the cache.
        key = (pages.data_ptr(), *pages.shape[1:])
        if key not in self._caches:
            if pages.shape[2] != PAGE_TOKENS or not pages.is_contiguous():
                refuse("layers whose pages vLLM pads to one size")
            pool = self.pools[head_size]
            memory = (pages.data_ptr(), pages.nbytes, pool.data_ptr(), pool.nbytes)
            self._caches[key] = _core.KvCache(*memory, pages.shape[1], head_size, len(self._caches), hides_losses=True)
        return self._caches[key]

    def counts(self) -> Tensor:
        """For each pool, the entries in use and the refusals, as the device's work so far leaves them."""
        return self._counts[0] if len(self._counts) == 1 else torch.cat(self._counts)

    def clear(self) -> None:
        for pool in self.pools.values():
            pool.zero_()

    def release(self, caches: Iterable[_core.KvCache], block_tokens: int, blocks: Sequence[int]) -> None:
        pages, queue = self._pages_of(blocks, block_tokens), queue_on(self._device)
        for cache in caches:
            cache.release_pages(pages.data_ptr(), len(pages), queue)

    def copy(self, caches: Iterable[_core.KvCache], block_tokens: int, copies: Sequence[tuple[int, int]]) -> None:
        sources, targets = (self._pages_of(blocks, block_tokens) for blocks in zip(*copies, strict=True))
        for cache in caches:
            cache.copy_pages(sources.data_ptr(), targets.data_ptr(), len(sources), queue_on(self._device))

    def _pages_of(self, blocks: Sequence[int], block_tokens: int) -> Tensor:
        block_pages = block_tokens // PAGE_TOKENS
        return sent_to(self._device, np.add.outer(np.array(blocks) * block_pages, np.arange(block_pages)).ravel())
