"""What every packed layer does with its pages, be it ordinary attention or MLA."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import KVCacheLayout

from welter import _core
from welter.integrations.vllm.cache.store import Store
from welter.torch.native import cuda_index, queue_on
from welter.torch.pages import PAGE_TOKENS


class PagesBackend(AttentionBackend):
    """Tells vLLM the size and the layout of packed pages."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM takes no name but those in its list.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        page_bytes = _core.kv_page_bytes(1, spec.head_size, 0 if cls.is_mla() else spec.head_size_v)
        return replace(spec, dtype=torch.uint8, state_content_bytes=page_bytes // PAGE_TOKENS)


class PagesImpl:
    """A mixin for a layer's `impl`."""

    num_kv_heads: int
    head_size: int
    value_size: int
    has_own_keys = True
    store: Store  # The worker sets it.
    _pages: Callable[[], Tensor | None] | None = None

    @property
    def page_bytes(self) -> int:
        return _core.kv_page_bytes(self.num_kv_heads, self.head_size, self.value_size)

    def cache_of(self, pages: Tensor) -> _core.KvCache:
        # The reference is weak, since vLLM frees the cache of its profiling run.
        if self._pages is None or self._pages() is not pages:
            by_head = pages.unsqueeze(1) if pages.dim() == 3 else pages  # vLLM drops MLA's one head.
            self._pages, self._cache = weakref.ref(pages), self.store.cache_of(by_head, self.head_size, self.value_size)
        return self._cache


def attend(
    cache: _core.KvCache, attention: _core.KvAttention, device: torch.device, appended: _core.KvTokens | None = None
) -> None:
    workspace_bytes = cache.workspace_bytes(attention, cuda_index(device))
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
    cache.attend(attention, workspace.data_ptr(), workspace_bytes, queue_on(device), appended)
