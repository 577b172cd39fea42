"""The features of an engine that cannot be combined with the packed KV cache."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from welter import Error
from welter.integrations.vllm.options import has_older_ray_executor


def refuse(feature: str) -> NoReturn:
    raise Error(f'the packed KV cache ("kv_cache": "palette") does not work with {feature}')


def refuse_any(features: Mapping[str, object]) -> None:
    for name, is_on in features.items():
        if is_on:
            refuse(name)


def is_offloading(engine: Any) -> bool:
    """After `check_engine`, the only connector is the OffloadingConnector."""
    return engine.kv_transfer_config is not None and engine.kv_transfer_config.is_kv_transfer_instance


def check_engine(engine: Any) -> None:
    cache, parallel, device = engine.cache_config, engine.parallel_config, engine.device_config.device_type
    drafting = getattr(engine.speculative_config, "method", None)
    refuse_any(
        {
            f"{device} devices": device not in ("cpu", "cuda") or torch.version.hip,
            f"--block-size {cache.block_size}, which is no multiple of 16": cache.block_size % 16,
            "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
            "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            # It runs a step without calling the worker, which is where the pool gets its room.
            "the older Ray executor (VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0)": has_older_ray_executor(engine),
            "--enable-dbo or --ubatch-size": parallel.use_ubatching,
            "--enable-elastic-ep": parallel.enable_elastic_ep,
            # These write to the cache from outside its layers.
            f"speculation by {drafting}": drafting in ("dflash", "dspark"),
            "adaptive verification of drafts": getattr(
                engine.speculative_config, "enable_adaptive_verification", False
            ),
        }
    )
    if is_offloading(engine):
        _check_connector(engine.kv_transfer_config)


def _check_connector(transfer: Any) -> None:
    """Anything else would move pages without their overflow entries."""
    settings = transfer.kv_connector_extra_config
    spec = settings.get("spec_name", "CPUOffloadingSpec")
    is_ours = transfer.kv_connector == "OffloadingConnector" and not transfer.kv_connector_module_path
    refuse_any(
        {
            f"the KV connector {transfer.kv_connector}: it takes only vLLM's OffloadingConnector": not is_ours,
            f"offloading by {spec}: it goes only to the worker's own host memory": spec != "CPUOffloadingSpec",
            "offloading with canonical_layout": settings.get("canonical_layout"),
        }
    )
