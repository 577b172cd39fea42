"""The backend for multi-head latent attention (MLA). Decoding reads the packed latents, and prompts stay vLLM's."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import AttentionCGSupport

from welter import _core
from welter.integrations.vllm.cache.pages import PagesBackend, PagesImpl, attend
from welter.torch.native import queue_on
from welter.torch.pages import PAGE_TOKENS


class LatentBackend(PagesBackend, mla.MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type["LatentAttention"]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type["LatentBuilder"]:
        return LatentBuilder


class Context(NamedTuple):
    """Where the tokens of one chunk of the prompts' context lie."""

    pages: Tensor
    rows: Tensor  # Of each token, once those pages are decoded one after the other.


@dataclass
class LatentMetadata(mla.MLACommonMetadata):
    decoded_queries: int = 1  # The most that a decoding sequence has.
    contexts: tuple[Context, ...] = ()


class LatentBuilder(mla.MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[mla.QueryLenSupport] = mla.QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, LatentMetadata)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> LatentMetadata:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        starts = common_attn_metadata.query_start_loc_cpu[: step.num_decodes + 1]
        step.decoded_queries = int(starts.diff().numpy().max(initial=1))
        if step.prefill is not None and (context := step.prefill.chunked_context) is not None:
            step.contexts = tuple(_context_of(chunk, step.prefill.block_table) for chunk in context.chunks)
        return step


def _context_of(chunk: Any, table: Tensor) -> Context:
    """This does not wait for the device. In a chunk, each request's context starts with a page."""
    tokens, requests = chunk.num_context_tokens, chunk.token_to_seq[: chunk.num_context_tokens].long()
    firsts = chunk.cu_seq_lens[requests]
    offsets = torch.arange(tokens, device=table.device) - firsts
    # Each request is given one page to spare, so that its last, partly filled page has a place of its own.
    rows = (firsts // PAGE_TOKENS + requests) * PAGE_TOKENS + offsets
    pages = table.new_zeros(tokens // PAGE_TOKENS + chunk.num_requests)
    columns = (chunk.starts[requests] + offsets) // PAGE_TOKENS
    pages[rows // PAGE_TOKENS] = table[chunk.request_slice][requests, columns]
    return Context(pages, rows)


class LatentAttention(PagesImpl, mla.MLACommonImpl):
    def __init__(self, layer: Any) -> None:
        sizes = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim")
        shared = ("num_heads", "head_size", "scale", "num_kv_heads", "kv_cache_dtype", "kv_b_proj", *sizes)
        unused = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name")
        settings = {name: getattr(layer, name) for name in shared} | dict.fromkeys(unused)
        super().__init__(attn_type=mla.AttentionType.DECODER, **settings)
        self.value_size = layer.kv_lora_rank
        self._splits = int(envs.VLLM_BATCH_INVARIANT)

    def do_kv_cache_update(self, latents: Tensor, rotated: Tensor, kv_cache: Tensor, slots: Tensor, *_: Any) -> None:
        if kv_cache.numel():
            keys = torch.cat([latents, rotated.flatten(1)], 1)
            tokens = _core.KvTokens(keys.data_ptr(), 0, slots.data_ptr(), min(slots.numel(), len(keys)))
            self.cache_of(kv_cache).append(tokens, queue_on(keys.device))

    def forward_mqa(self, q: Any, kv_cache: Tensor, step: LatentMetadata, layer: Any) -> tuple[Tensor, None]:
        query = (torch.cat(q, -1) if isinstance(q, tuple) else q).contiguous()
        out = query.new_empty(len(query), self.num_heads, self.value_size)
        table, lengths = step.decode.block_table, step.decode.seq_lens
        attention = _core.KvAttention(
            *(query.data_ptr(), out.data_ptr(), self.num_heads, step.num_decodes),
            *(table.data_ptr(), table.stride(0), lengths.data_ptr(), step.decoded_queries),
            scale=self.scale,
            window=0,
            splits=self._splits,
            query_starts=step.query_start_loc.data_ptr(),
        )
        attend(self.cache_of(kv_cache), attention, query.device)
        return out, None

    def _compute_prefill_context(self, q: Tensor, kv_cache: Tensor, step: LatentMetadata, *_: Any) -> Any:
        """The prompts' attention to their context, and the logarithms of its sums of weights."""
        chunked, merged = step.prefill.chunked_context, None
        for chunk, context in zip(chunked.chunks, step.contexts, strict=True):
            read = self._read(kv_cache, context, chunked.workspace[: len(context.rows)])
            projected = self.kv_b_proj(read[:, : self.value_size])[0].unflatten(1, (self.num_heads, -1))
            keys, values = projected.split([self.qk_nope_head_dim, self.v_head_dim], -1)
            keys = self._concat_k_nope_k_pe(keys, read[:, None, self.value_size :])
            part = step.prefill.prefill_backend.run_prefill_context_chunk(chunk, q[chunk.token_slice], keys, values)
            merged = merged or mla.init_mla_context_partial(chunked, *part, len(q))
            mla.accumulate_mla_context_chunk(chunk, *part, *merged)
        return merged

    def _read(self, kv_cache: Tensor, context: Context, out: Tensor) -> Tensor:
        pages = context.pages
        decoded = out.new_empty(len(pages) * PAGE_TOKENS, self.head_size)
        self.cache_of(kv_cache).read_pages(pages.data_ptr(), len(pages), decoded.data_ptr(), 0, queue_on(out.device))
        return torch.index_select(decoded, 0, context.rows, out=out)
