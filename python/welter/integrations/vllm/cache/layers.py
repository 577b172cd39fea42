"""Which layers get a packed cache. The others stay as vLLM made them, and the log says why.

A layer is packed as soon as it is made, because some models look at its backend to choose kernels that write to the
cache. Once the whole model is there, packing is undone if vLLM could not lay out the pages of all layers together.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from welter import _core
from welter.integrations.vllm import patches
from welter.integrations.vllm.cache.backend import PackedAttention, PackedBackend
from welter.integrations.vllm.cache.latent import LatentAttention, LatentBackend
from welter.integrations.vllm.cache.limits import is_offloading
from welter.integrations.vllm.cache.pages import PagesImpl
from welter.integrations.vllm.options import logger, pool_fraction_of
from welter.torch.pages import PAGE_TOKENS

_UNCACHED = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
# A model that names any other backend needs something that only that backend does.
_BACKENDS_FOR_UNEQUAL_WIDTHS = ("FlashAttentionDiffKVBackend", "TritonAttentionDiffKVBackend")


def pack_new_layers() -> None:
    """This stays in place for later engines of the process, which may not have a packed cache."""
    patches.after_each_init(Attention, _pack_attention)
    # Models that make an MLAAttention without this wrapper have their own kernels write to its cache.
    patches.after_each_init(MultiHeadLatentAttentionWrapper, _pack_latent)


def settle(engine: Any) -> dict[str, Any]:
    """Returns the layers that are packed, by name."""
    every = {
        name: layer
        for name, layer in engine.compilation_config.static_forward_context.items()
        if isinstance(layer, AttentionLayerBase) and getattr(layer, "attn_type", None) not in _UNCACHED
    }
    layers = {name: layer for name, layer in every.items() if not layer.get_attn_backend().is_ssm()}
    packed = {name: layer for name, layer in layers.items() if _is_packed(layer)}
    if reason := _first_of(_conflicts(engine, layers, has_states=len(layers) < len(every))):
        while packed:
            _unpack(packed.popitem()[1], reason, engine)
    for layer in packed.values():
        layer.impl.has_own_keys = _source_of(layer) is None  # A draft model's layers are told only after they are made.
        if isinstance(layer, MLAAttention):  # That fusion writes to the cache itself.
            engine.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
    left = defaultdict(list)
    for name, layer in layers.items():
        if name not in packed:
            left[getattr(layer, "_welter_reason", f"its {type(layer).__name__}")].append(name)
    for reason, names in left.items():
        message = "The KV cache of %d of %d layers, such as %s, is not packed, because of %s."
        logger.warning(message, len(names), len(layers), names[0], reason)
    return packed


def _pack_attention(layer: Any, given: Mapping[str, Any]) -> None:
    engine = get_current_vllm_config()
    if pool_fraction_of(engine) is None or layer.attn_type in _UNCACHED:
        return
    extras, named = dict(given["extra_impl_args"]), given["attn_backend"]
    sinks, model = extras.pop("sinks", None), engine.model_config
    obstacles = {
        "cross-attention": layer.attn_type != AttentionType.DECODER,
        "chunked local attention": isinstance(layer, ChunkedLocalAttention),
        f"its {getattr(named, '__name__', '')}": named and named.__name__ not in _BACKENDS_FOR_UNEQUAL_WIDTHS,
        "ALiBi": given["alibi_slopes"] is not None,
        "bidirectional attention over images": layer.use_mm_prefix and model.is_mm_prefix_lm,
        "reference sliding windows": model.rswa_window is not None,
        "the kernels of HPC_ATTN": layer.attn_backend.get_name() == "HPC_ATTN",  # They write to the cache themselves.
        **{f"attention with {name}": value is not None for name, value in extras.items()},
    }
    if _is_free_of(obstacles, layer, layer.head_size_v, engine):
        impl = PackedAttention(layer, given["scale"], given["logits_soft_cap"], sinks)
        _replace(layer, attn_backend=PackedBackend, impl=impl, backend=AttentionBackendEnum.CUSTOM)


def _pack_latent(wrapper: Any, _: Mapping[str, Any]) -> None:
    engine, layer = get_current_vllm_config(), wrapper.mla_attn
    if pool_fraction_of(engine) is None or type(layer) is not MLAAttention:
        return
    obstacles = {
        "sparse attention": layer.use_sparse,
        "MLA in a sliding window": layer.sliding_window is not None,
        "attention that is not causal": layer.non_causal_multi_token_decode,
        "MLA that shares another layer's cache": _source_of(layer) is not None,
        f"a latent of {layer.head_size}": layer.head_size != _core.KV_LATENT_SIZE,
    }
    if _is_free_of(obstacles, layer, layer.kv_lora_rank, engine):
        impl = LatentAttention(layer)
        _replace(layer, attn_backend=LatentBackend, impl=impl, q_pad_num_heads=None, is_amx_bmm_enabled=False)


def _is_free_of(obstacles: Mapping[str, object], layer: Any, value_size: int, engine: Any) -> bool:
    """Also looks for the obstacles that any kind of layer may have. The layer keeps the first, for the log."""
    dtype, sizes = torch.get_default_dtype(), (layer.head_size, value_size)
    is_latent = layer.head_size == _core.KV_LATENT_SIZE
    heads = f"heads of {layer.head_size}" + (f" with values of {value_size}" if value_size != layer.head_size else "")
    common = {
        f"a model of {dtype}": dtype != torch.bfloat16,
        f"a cache of {layer.kv_cache_dtype}": layer.kv_cache_dtype not in ("auto", "bfloat16"),
        heads: sizes not in _core.KV_HEAD_SIZES or is_latent != isinstance(layer, MLAAttention),
        "the diffusion of tokens": engine.model_config.is_diffusion,
        "non-causal attention": engine.attention_config.use_non_causal,
    }
    layer._welter_reason = _first_of(obstacles) or _first_of(common)
    return layer._welter_reason is None


def _conflicts(engine: Any, layers: Mapping[str, Any], has_states: bool) -> dict[str, object]:
    """What keeps a whole model's cache unpacked. `has_states` is whether it also has recurrent layers."""
    packed = [layer for layer in layers.values() if _is_packed(layer)]
    others = [layer for layer in layers.values() if not _is_packed(layer)]
    has_latents = any(isinstance(layer, MLAAttention) for layer in packed)
    # vLLM gives the pages of different kinds of layer one size. It pads those that do not divide it, which would take
    # away all that packing saves.
    has_kinds = has_states or len({_kind_of(layer, engine) for layer in layers.values()}) > 1
    sizes = [layer.impl.page_bytes for layer in packed]
    return {
        "layers that share keys with unpacked ones": any(
            _is_packed(layer) != _is_packed(layers.get(_source_of(layer), layer)) for layer in layers.values()
        ),
        "pages that vLLM would pad to the size of other layers'": (
            (has_kinds and (others or any(max(sizes) % size for size in sizes))) or (has_states and has_latents)
        ),
        "other layers, whose backend cannot take blocks of 16 tokens": not all(map(_takes_our_blocks, others)),
        # vLLM keeps one copy on the host for all ranks, and only the rank that stored it would have its entries.
        "offloading MLA under tensor parallelism": (
            has_latents and is_offloading(engine) and engine.parallel_config.tensor_parallel_size > 1
        ),
    }


def _kind_of(layer: Any, engine: Any) -> object:
    """Layers of one kind keep the same tokens, so they share a block table and may have pages of any sizes."""
    if not (_is_packed(layer) or type(layer) in (Attention, ChunkedLocalAttention, MLAAttention)):
        return type(layer)
    if engine.scheduler_config.disable_hybrid_kv_cache_manager:
        return None
    return layer.sliding_window, getattr(layer, "attention_chunk_size", None)


def _takes_our_blocks(layer: Any) -> bool:
    backend = layer.get_attn_backend()
    sizes, layouts = backend.get_supported_kernel_block_sizes(), backend.supported_kv_cache_layouts()
    fits = any(size == PAGE_TOKENS if isinstance(size, int) else PAGE_TOKENS % size.base == 0 for size in sizes)
    return fits and (layouts is None or KVCacheLayout.LBHNC in layouts)


def _replace(layer: Any, **attributes: Any) -> None:
    layer._welter_replaced = {name: getattr(layer, name) for name in attributes}
    vars(layer).update(attributes)


def _unpack(layer: Any, reason: str, engine: Any) -> None:
    vars(layer).update(layer._welter_replaced, _welter_reason=reason)
    layer.impl.process_weights_after_loading(engine.model_config.dtype)
    if source := _source_of(layer):
        layer.impl.kv_sharing_target_layer_name = source


def _is_packed(layer: Any) -> bool:
    return isinstance(getattr(layer, "impl", None), PagesImpl)


def _source_of(layer: Any) -> Any:
    """The name of the layer whose keys and values this one reads, or None if it has its own."""
    return getattr(layer, "kv_sharing_target_layer_name", None)


def _first_of(obstacles: Mapping[str, object]) -> str | None:
    return next((name for name, is_there in obstacles.items() if is_there), None)
