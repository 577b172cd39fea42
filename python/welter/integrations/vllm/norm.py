"""Welter's RMS norm as a provider of vLLM's operator. vLLM chooses a provider after its own fusions, so they stay."""

import functools
import logging
import operator
from typing import Any

import torch
from torch import Tensor, fx
from vllm import ir
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.logger import suppress_logging

from welter._methods import METHOD
from welter.torch.norm import add_rms_norm, fits


def _fits(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return weight is not None and variance_size is None and fits(x, x_residual, weight)


def _add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, x_residual, weight, epsilon)


@functools.cache
def _register() -> None:
    with suppress_logging(logging.WARNING):  # vLLM warns that its priorities leave a late provider out.
        ir.ops.fused_add_rms_norm.register_impl(METHOD, supports_args=_fits)(_add_rms_norm)


def join_sums_to_norms(graph: fx.Graph) -> None:
    """transformers' models add the residual themselves, so vLLM never asks a provider for both steps.

    vLLM's own pass for this runs only beside its other fusions, and knows only two values of epsilon.
    """
    for norm in graph.find_nodes(op="call_function", target=torch.ops.vllm_ir.rms_norm.default):
        total, weight, epsilon, *options = norm.args
        if total.target != torch.ops.aten.add.Tensor or total.kwargs or any((*options, *norm.kwargs.values())):
            continue
        operands = (*total.args, weight)
        if not all(isinstance(each, fx.Node) for each in operands) or weight.op != "placeholder":
            continue
        values = [each.meta["val"] for each in operands]
        if not all(isinstance(each, Tensor) and each.is_contiguous() for each in values) or not fits(*values):
            continue
        with graph.inserting_before(total):
            both = graph.call_function(torch.ops.welter.add_rms_norm.default, (*operands, epsilon))
            results = [graph.call_function(operator.getitem, (both, index)) for index in range(2)]
        both.meta["val"] = (norm.meta["val"], total.meta["val"])
        for old, new in zip((norm, total), results, strict=True):
            old.replace_all_uses_with(new, propagate_meta=True)
            graph.erase_node(old)


def prefer_our_norm(engine: Any) -> None:
    """Does so only where the compiler would otherwise generate the norm. A later engine's worker resets the choice.

    This must come before the model is built, which copies the compiler's settings.
    """
    priorities = engine.kernel_config.ir_op_priority
    if priorities.fused_add_rms_norm == ["native"]:
        _register()
        priorities.fused_add_rms_norm = [METHOD, "native"]  # The compiler's cache is keyed on this.
        ir.ops.fused_add_rms_norm.set_default(priorities.fused_add_rms_norm)
        if priorities.rms_norm == ["native"] and engine.model_config.using_transformers_backend():
            settings = engine.compilation_config.inductor_compile_config
            settings.setdefault("post_grad_custom_post_pass", CallableInductorPass(join_sums_to_norms))
