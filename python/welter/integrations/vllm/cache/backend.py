"""The attention backend. Decoding reads the packed pages, and prompts go to the dense attention."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder

from welter import _core
from welter.integrations.vllm.cache.batch import Batch, Call, Paged, Run, scratch_pages
from welter.integrations.vllm.cache.dense import dense_attention
from welter.integrations.vllm.cache.limits import refuse
from welter.integrations.vllm.cache.pages import PagesBackend, PagesImpl, attend
from welter.torch.native import queue_on
from welter.torch.pages import PAGE_TOKENS


class PackedBackend(PagesBackend):
    forward_includes_kv_cache_update = True  # One operator for each layer costs the host less time than two.

    @staticmethod
    def get_impl_cls() -> type["PackedAttention"]:
        return PackedAttention

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A draft model may add its own tokens to those that are verified.
        self.reorder_batch_threshold = 1 + 2 * vllm_config.num_speculative_tokens

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        if common_attn_metadata.causal is not True:
            refuse("attention that is not causal")
        return Batch(common_attn_metadata, self.reorder_batch_threshold, self.vllm_config)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Batch:
        """A graph cannot plan prompts, so every sequence reads the pages."""
        return Batch(common_attn_metadata, common_attn_metadata.max_query_len, self.vllm_config)


class PackedAttention(PagesImpl, AttentionImpl):
    def __init__(self, layer: Any, scale: float, soft_cap: float | None, sinks: Tensor | None) -> None:
        self.num_heads, self.num_kv_heads = layer.num_heads, layer.num_kv_heads
        self.head_size, self.value_size = layer.head_size, layer.head_size_v
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), layer.kv_cache_dtype, sinks
        self._window, self._soft_cap = layer.sliding_window or 0, float(soft_cap or 0)
        self._engine = get_current_vllm_config()
        # Without it, prompts read the pages.
        self._dense: Any = dense_attention(self.head_size, self.value_size, sinks is not None)
        if envs.VLLM_BATCH_INVARIANT:
            self._dense = None
        window_size = (self._window - 1, 0) if self._window else None
        self._scoring = {"softmax_scale": self.scale, "softcap": self._soft_cap, "window_size": window_size}
        if self._dense is None:
            self._check_longest_prompt()

    def _check_longest_prompt(self) -> None:
        """The kernel's limit on query tokens is better met now than at the first long prompt."""
        tokens = min(self._engine.scheduler_config.max_num_batched_tokens, self._engine.model_config.max_model_len)
        sizes = _core.KvCache(0, 0, 0, 0, self.num_kv_heads, self.head_size, value_size=self.value_size)
        try:
            sizes.workspace_bytes(_core.KvAttention(0, 0, self.num_heads, 1, 0, 1, 0, tokens, 0, 0, 1), cuda_index=-1)
        except _core.Error as error:
            refuse(f"so large a --max-num-batched-tokens where prompts read the pages: {error}")

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:
            return self._rehearse(output)
        cache, queue = self.cache_of(kv_cache), queue_on(query.device)
        all_paged, prompts = attn_metadata.paged, attn_metadata.prompts
        if prompts and self._dense is None:
            all_paged, prompts = [*all_paged, prompts], None
        # This conversion comes before the append, so that PDL can overlap the append with attention.
        sinks = self.sinks.float() if self.sinks is not None and all_paged else None
        slots = get_forward_context().slot_mapping.get(layer.layer_name)
        appended = None
        if self.has_own_keys and slots is not None:
            key, value = _with_dense_tokens(key), _with_dense_tokens(value)
            addresses = (key.data_ptr(), value.data_ptr(), slots.data_ptr())
            appended = _core.KvTokens(*addresses, min(slots.shape[0], key.shape[0]), *_strides(key, value))
            if not attn_metadata.appends_inside:
                cache.append(appended, queue)
                appended = None
        for paged in all_paged:
            query = _with_dense_tokens(query)
            attend(cache, self._attention_of(attn_metadata, paged, query, sinks, output), query.device, appended)
        for run in attn_metadata.runs(self._window, self.has_own_keys) if prompts else ():
            if (call := run.calls[0]).pages is None:
                fresh = (query[run.tokens], key[run.tokens], value[run.tokens])
                self._dense(*fresh, out=output[run.tokens], s_aux=self.sinks, **self._scoring, **call.arguments)
            else:
                self._attend_to_context(cache, queue, run, query[run.tokens], output[run.tokens])
        return output

    def _attention_of(
        self, batch: Batch, paged: Paged, query: Tensor, sinks: Tensor | None, out: Tensor
    ) -> _core.KvAttention:
        table_pages, first_bytes = batch.table.stride(0), 4 * paged.first
        return _core.KvAttention(
            query.data_ptr(),
            out.data_ptr(),
            self.num_heads,
            paged.sequences,
            batch.table.data_ptr() + first_bytes * table_pages,
            table_pages,
            batch.lengths.data_ptr() + first_bytes,
            paged.query_tokens,
            self.scale,
            self._window,
            paged.splits,
            query_starts=batch.starts.data_ptr() + first_bytes,
            query_stride=_strides(query)[0],
            soft_cap=self._soft_cap,
            sinks=0 if sinks is None else sinks.data_ptr(),
        )

    def _attend_to_context(
        self, cache: _core.KvCache, queue: _core.Queue, run: Run, query: Tensor, out: Tensor
    ) -> None:
        def attend_once(call: Call, sinks: Tensor | None) -> Any:
            assert call.pages is not None
            keys, values = self._scratch(out, len(call.pages))
            cache.read_pages(call.pages.data_ptr(), len(call.pages), keys.data_ptr(), values.data_ptr(), queue)
            arguments = self._scoring | call.arguments
            return self._dense(query, keys, values, out=out, s_aux=sinks, return_softmax_lse=True, **arguments)[1]

        total = attend_once(run.calls[0], self.sinks)
        if len(run.calls) == 1:
            return
        merged = out.float()
        for call in run.calls[1:]:
            added = attend_once(call, None)
            weight = (added - total).sigmoid().t()[..., None]
            merged.mul_(1 - weight).addcmul_(out, weight)
            total = torch.logaddexp(total, added)
        out.copy_(merged)

    def _scratch(self, like: Tensor, pages: int) -> list[Tensor]:
        """For decoded keys and values."""
        return [
            like.new_empty(pages, PAGE_TOKENS, self.num_kv_heads, size) for size in (self.head_size, self.value_size)
        ]

    def _rehearse(self, output: Tensor) -> Tensor:
        """vLLM runs a step without a cache to measure its activations, and this makes it count the scratch."""
        if self._dense and not (output.is_cuda and torch.cuda.is_current_stream_capturing()):
            pages = scratch_pages(self._engine, self._window)
            is_merged = not self._window and self._engine.model_config.max_model_len > (pages - 1) * PAGE_TOKENS
            _held = self._scratch(output, pages), output.float() if is_merged else None
        return output.zero_()


def _with_dense_tokens(array: Tensor) -> Tensor:
    """The kernels need each token's values to be contiguous and aligned to 16 bytes, but take any token stride."""
    token, head, channel = array.stride()
    _, heads, head_size = array.shape
    if channel == 1 and (head == head_size or heads == 1) and token % 8 == 0 and array.data_ptr() % 16 == 0:
        return array
    return array.clone(memory_format=torch.contiguous_format)


def _strides(*arrays: Tensor) -> list[int]:
    """PyTorch may give a lone token any stride."""
    return [array.stride(0) if array.shape[0] > 1 else 0 for array in arrays]
