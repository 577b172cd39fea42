"""What `--additional-config` asks of Welter, and what it cannot be combined with."""

import os
from dataclasses import replace
from typing import Any, NoReturn

import torch
from vllm import envs
from vllm.logger import init_logger

from welter import Error
from welter._methods import METHOD
from welter.torch.matrix import follows_bf16
from welter.torch.packer import Options

logger = init_logger("vllm.welter")  # vLLM shows only the loggers under its own.

_WEIGHT_TYPES = {"layout": str, "exact": bool | str, "memory": str | int, "plan": str}
_TYPES = _WEIGHT_TYPES | {"base": str, "kv_cache": str, "kv_pool": float | int}
# This takes 1% of the cache's memory, and has room for a layer or two whose keys all overflow.
_DEFAULT_POOL_FRACTION = 0.03


def asked_of(engine: Any) -> dict[str, Any]:
    asked = engine.additional_config.get(METHOD, {}) if isinstance(engine.additional_config, dict) else {}
    is_typed = isinstance(asked, dict) and all(isinstance(value, _TYPES.get(key, ())) for key, value in asked.items())
    if not is_typed or asked.get("exact") not in (None, True, False, "auto"):
        raise ValueError(
            '--additional-config takes some of {"welter": {"layout": NAME, "exact": "auto", true or false, '
            '"memory": SIZE, "plan": FILE, "base": FOLDER, "kv_cache": "palette", "kv_pool": FRACTION}}, '
            f'not {{"welter": {asked!r}}}'
        )
    return asked


def options_of(engine: Any) -> Options:
    """How a worker packs the weights."""
    options = checked_options(engine)
    if options.exact is None and options.mode == "auto" and not follows_bf16(device_of(engine)):
        # "auto" would keep vLLM's own norm and activation, which costs time and here gains nothing.
        logger.info_once("Welter gives BF16's own bits by default only on Hopper. Here it adds in the fastest order.")
        return replace(options, exact=False)
    return options


def device_of(engine: Any) -> torch.device:
    return torch.device(engine.device_config.device_type)


def checked_options(engine: Any) -> Options:
    """Refuses the engine's features that do not work with packed weights. It does not touch a GPU."""
    options = Options(**{key: value for key, value in asked_of(engine).items() if key in _WEIGHT_TYPES})
    if options.layout == "dense":
        return options
    _check_features(engine)
    if envs.VLLM_BATCH_INVARIANT and (options.exact or options.plan):
        raise Error('VLLM_BATCH_INVARIANT fixes the order of sums itself, so it rules out "exact" and "plan"')
    return replace(options, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))


def pool_fraction_of(engine: Any) -> float | None:
    """The fraction of the KV cache that may overflow, or None if the cache is not packed."""
    asked = asked_of(engine)
    if "kv_cache" not in asked and "kv_pool" not in asked:
        return None
    if asked.get("kv_cache") != "palette":
        raise Error(f'a packed KV cache needs "kv_cache": "palette", not {asked.get("kv_cache")!r}')
    fraction = asked.get("kv_pool", _DEFAULT_POOL_FRACTION)
    if isinstance(fraction, bool) or not 0 <= fraction <= 1:
        raise Error(f'"kv_pool" is the fraction of the KV cache that may overflow, from 0 to 1, not {fraction!r}')
    return float(fraction)


def refuse(feature: str) -> NoReturn:
    raise Error(f'{feature} does not work with packed weights: leave it out, or use the layout "dense"')


def _check_features(engine: Any) -> None:
    transfer = getattr(engine.weight_transfer_config, "backend", None)
    features = {
        "--offload-group-size": engine.offload_config.prefetch.offload_group_size,
        "--enable-eplb": engine.parallel_config.enable_eplb,
        "VLLM_RELOAD_MODE=direct": os.environ.get("VLLM_RELOAD_MODE") == "direct",
        # It needs that mode, in the releases that have one.
        "the weight transfer sharded_rdt": transfer == "sharded_rdt" and hasattr(envs, "VLLM_RELOAD_MODE"),
        # It runs a step without calling the worker, which is where CUDA graphs are captured again after a reload.
        "the older Ray executor (VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0)": has_older_ray_executor(engine),
    }
    for name, is_on in features.items():
        if is_on:
            refuse(name)


def has_older_ray_executor(engine: Any) -> bool:
    """Only vLLM 0.32 has it. An executor is given by a short name, by a qualified name, or as a class."""
    executor = engine.parallel_config.distributed_executor_backend
    if executor == "ray":
        return not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)
    return "RayDistributedExecutor" in str(getattr(executor, "__mro__", executor))
