"""Welter's norm as one of vLLM's providers. vLLM chooses those after its own fusions, which therefore stay."""

import functools
import logging
from typing import Any

from torch import Tensor
from vllm import ir
from vllm.logger import suppress_logging

from welter.torch import _norm
from welter.vllm._loader import METHOD


def _fits(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return weight is not None and variance_size is None and _norm.fits(x, x_residual, weight)


def _add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _norm.add_rms_norm(x, x_residual, weight, epsilon)


@functools.cache
def _register() -> None:
    with suppress_logging(logging.WARNING):  # vLLM warns that its priorities leave a late provider out.
        ir.ops.fused_add_rms_norm.register_impl(METHOD, supports_args=_fits)(_add_rms_norm)


def prefer_our_norm(engine: Any) -> None:
    """Only where the compiler would otherwise write the norm. The next engine's worker sets its own choice."""
    priorities = engine.kernel_config.ir_op_priority
    if priorities.fused_add_rms_norm == ["native"]:
        _register()
        priorities.fused_add_rms_norm = [METHOD, "native"]  # The compiler's cache is keyed on this.
        ir.ops.fused_add_rms_norm.set_default(priorities.fused_add_rms_norm)
