"""`--cpu-offload-gb`: the GPU keeps what it would of the BF16 model, and what does not fit there is streamed packed."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.offloader.base import NoopOffloader, get_offloader, set_offloader

from welter.integrations.vllm.options import checked_options, options_of, refuse
from welter.torch.packer import Options, Weight


def _offloaded_bytes(engine: Any) -> int:
    """It is 0 for a model that is not packed, which vLLM offloads itself."""
    packs = checked_options(engine).layout != "dense" and engine.model_config.dtype == torch.bfloat16
    return int(engine.offload_config.uva.cpu_offload_gb * 2**30) if packs else 0


@contextlib.contextmanager
def in_place_of_vllm(engine: Any) -> Iterator[None]:
    """While a packed model is built, keeps vLLM's offloader away from its layers, which have no values yet."""
    theirs = get_offloader()
    if _offloaded_bytes(engine):
        set_offloader(NoopOffloader())
    try:
        yield
    finally:
        if get_offloader() is not theirs:
            set_offloader(theirs)


def with_offloading(engine: Any, weights: Mapping[str, Weight], other_bytes: int) -> Options:
    """The options for a model with these weights on this rank."""
    options, offloaded_bytes = options_of(engine), _offloaded_bytes(engine)
    if not offloaded_bytes:
        return options
    if engine.offload_config.uva.cpu_offload_params:
        refuse("--cpu-offload-params")
    if engine.model_config.enable_sleep_mode:
        refuse("--cpu-offload-gb together with --enable-sleep-mode")
    kept_bytes = sum(2 * math.prod(weight.shape) for weight in weights.values()) - offloaded_bytes
    memory = options.memory or (other_bytes + kept_bytes if kept_bytes > 0 else None)
    return replace(options, memory=memory, offload=True)
