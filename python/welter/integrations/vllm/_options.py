"""What `--additional-config` asks of Welter, and what it cannot be combined with."""

import os
from dataclasses import replace
from typing import Any

import vllm
from vllm import envs
from vllm.logger import init_logger

from welter import Error
from welter.integrations.vllm._loader import METHOD
from welter.torch.packer import Options
from welter.vllm import NEWEST, OLDEST, RANGE

logger = init_logger("vllm.welter")  # vLLM shows only the loggers under its own.

_WEIGHT_TYPES = {"layout": str, "exact": bool, "memory": str | int, "plan": str}
_TYPES = _WEIGHT_TYPES | {"base": str, "kv_cache": str, "kv_pool": float | int}
_DEFAULT_POOL_SHARE = 0.03  # It takes 1% of the cache's memory, and holds the keys of a layer or two that all overflow.


def asked_of(engine: Any) -> dict[str, Any]:
    asked = engine.additional_config.get(METHOD, {}) if isinstance(engine.additional_config, dict) else {}
    if not isinstance(asked, dict) or not all(isinstance(value, _TYPES.get(key, ())) for key, value in asked.items()):
        raise ValueError(
            '--additional-config takes some of {"welter": {"layout": NAME, "exact": true, "memory": SIZE, '
            f'"plan": FILE, "base": FOLDER, "kv_cache": "palette", "kv_pool": SHARE}}}}, '
            f'not {{"welter": {asked!r}}}'
        )
    return asked


def options_of(engine: Any) -> Options:
    check_version(vllm.__version__)
    options = Options(**{key: value for key, value in asked_of(engine).items() if key in _WEIGHT_TYPES})
    if options.layout == "dense":
        return options
    _check_features(engine)
    if envs.VLLM_BATCH_INVARIANT and (options.exact or options.plan):
        raise Error('VLLM_BATCH_INVARIANT fixes the order of sums itself, so it rules out "exact" and "plan"')
    return replace(options, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))


def pool_share_of(engine: Any) -> float | None:
    """The share of the KV cache's sheets that may overflow, or None if the cache is not packed."""
    asked = asked_of(engine)
    if "kv_cache" not in asked and "kv_pool" not in asked:
        return None
    check_version(vllm.__version__)
    if asked.get("kv_cache") != "palette":
        raise Error(f'a packed KV cache needs "kv_cache": "palette", not {asked.get("kv_cache")!r}')
    share = asked.get("kv_pool", _DEFAULT_POOL_SHARE)
    if isinstance(share, bool) or not 0 <= share <= 1:
        raise Error(f'"kv_pool" is the share of the KV cache that may overflow, from 0 to 1, not {share!r}')
    return float(share)


def check_version(version: str) -> None:
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if len(release) == 2 and release < OLDEST:
        raise Error(f"Welter needs vLLM {RANGE}, and this is {version}")
    if not OLDEST <= release <= NEWEST:
        logger.warning_once("Welter is tested with vLLM %s. This is %s: if it fails, use one of those.", RANGE, version)


def _check_features(engine: Any) -> None:
    transfer = getattr(engine.weight_transfer_config, "backend", None)
    features = {
        "--cpu-offload-gb": engine.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": engine.offload_config.prefetch.offload_group_size,
        "--enable-eplb": engine.parallel_config.enable_eplb,
        "VLLM_RELOAD_MODE=direct": os.environ.get("VLLM_RELOAD_MODE") == "direct",
        # It needs that mode, in the releases that have one.
        "the weight transfer sharded_rdt": transfer == "sharded_rdt" and hasattr(envs, "VLLM_RELOAD_MODE"),
    }
    for name, is_on in features.items():
        if is_on:
            raise Error(f'{name} does not work with packed weights: leave it out, or use the layout "dense"')
