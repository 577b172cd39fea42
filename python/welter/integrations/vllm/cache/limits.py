"""What the packed KV cache cannot serve."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from vllm.v1.attention.backend import AttentionType

from welter import Error
from welter.integrations.vllm.options import has_older_ray_executor

HEAD_SIZES = (64, 80, 96, 128, 192, 256)  # Prompts go to FlashAttention, which takes no wider head.
UNCACHED_ATTENTION = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


def refuse(feature: str) -> NoReturn:
    raise Error(f'the packed KV cache ("kv_cache": "palette") does not work with {feature}')


def refuse_any(features: Mapping[str, object]) -> None:
    for name, is_on in features.items():
        if is_on:
            refuse(name)


def check_engine(engine: Any) -> None:
    model, cache, parallel = engine.model_config, engine.cache_config, engine.parallel_config
    transfer, device = engine.kv_transfer_config, engine.device_config.device_type
    drafting = getattr(engine.speculative_config, "method", None)
    refuse_any(
        {
            f"{device} devices": device not in ("cpu", "cuda") or torch.version.hip,
            "MLA": model.use_mla,
            "encoder-decoder models": model.is_encoder_decoder,
            "diffusion models": model.is_diffusion,
            f"--block-size {cache.block_size}, which is no multiple of 16": cache.block_size % 16,
            "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
            "KV connectors or offloading": transfer is not None and transfer.is_kv_transfer_instance,
            "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            # It runs a step without calling the worker, which is where the pool gets its room.
            "the older Ray executor (VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0)": has_older_ray_executor(engine),
            "--enable-dbo or --ubatch-size": parallel.use_ubatching,
            "--enable-elastic-ep": parallel.enable_elastic_ep,
            # These write to the cache from outside its layers.
            f"speculation by {drafting}": drafting in ("dflash", "dspark"),
        }
    )


def check_attention(asked: Any, chosen_backend: Any) -> None:
    """`asked` is what one layer asks of its backend."""
    refuse_any(
        {
            "--attention-backend": chosen_backend is not None,
            "MLA": asked.use_mla,
            "sparse attention": asked.use_sparse,
            f"heads of {asked.head_size}: it takes {HEAD_SIZES}": asked.head_size not in HEAD_SIZES,
            f"a model of {asked.dtype}: it holds BF16": asked.dtype != torch.bfloat16,
            f"--kv-cache-dtype {asked.kv_cache_dtype}": asked.kv_cache_dtype not in (None, "auto", "bfloat16"),
            "cross-attention": asked.attn_type != AttentionType.DECODER,
            "bidirectional attention over images": asked.use_mm_prefix,
            "attention that is not causal": asked.use_non_causal,
            "reference sliding windows": asked.use_rswa,
            "adaptive verification of drafts": asked.use_adaptive_verification,
        }
    )
