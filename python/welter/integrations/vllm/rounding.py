"""How a fused SwiGLU must round, so that `"exact": "auto"` keeps the bits of the kernel that it replaces."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul

from welter.integrations.vllm.options import device_of, logger, options_of
from welter.torch.swiglu import rounding_of

# With one of these, the model's compiled code may round otherwise than an activation that is compiled alone.
_NUMERIC_SETTINGS = ("emulate_", "eager_numerics", "use_fast_math")


def in_mlps(engine: Any) -> str | None:
    """A `_core.Epilogue`, or None if the activation must stay vLLM's."""
    if options_of(engine).mode != "auto":
        return "swiglu"
    if any(name.startswith(_NUMERIC_SETTINGS) for name in engine.compilation_config.inductor_compile_config):
        return None
    with set_current_vllm_config(engine):
        activation = SiluAndMul()  # It runs vLLM's own kernel or Inductor's, as the model's will.
    return _noted(rounding_of(activation, device_of(engine)))


@functools.cache
def in_experts(mode: str, device_type: str) -> str | None:
    """The same for experts, whose activation is always vLLM's own kernel. Only a GPU has BF16 experts to follow."""
    if mode != "auto" or device_type != "cuda":
        return "swiglu"
    return _noted(rounding_of(_silu_and_mul, torch.device(device_type)))


def _silu_and_mul(gates_and_ups: Tensor) -> Tensor:
    result = gates_and_ups.new_empty(len(gates_and_ups), gates_and_ups.shape[1] // 2)
    torch.ops._C.silu_and_mul(result, gates_and_ups)
    return result


def _noted(rounding: str | None) -> str | None:
    if rounding is None:
        logger.info("No fused SwiGLU of Welter's rounds as this engine's does, so the activation stays vLLM's.")
    return rounding
