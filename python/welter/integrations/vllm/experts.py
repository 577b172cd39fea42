"""Packed experts as a modular MoE kernel, which is what data parallelism, all-to-all backends and LoRA need."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    FusedMoEKernel,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from welter.integrations.vllm.options import refuse
from welter.torch import ops
from welter.torch.routing import Routing

# These move only tokens. The others need the experts' weights in a layout of their own, or are not for CUDA.
_ALL_TO_ALL_BACKENDS = ("allgather_reducescatter", "alltoall_batched", "deepep", "flashinfer", "mooncake_ep", "nixl_ep")


def check_backends(moe: Any) -> None:
    """This runs as a layer is built, so a refusal comes before any weight is read."""
    if moe.moe_backend != "auto":
        refuse(f"--moe-backend {moe.moe_backend}")
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels and not parallel.all2all_backend.startswith(_ALL_TO_ALL_BACKENDS):
        refuse(f"--all2all-backend {parallel.all2all_backend}")


def make_kernel(layer: Any, quant_config: Any, applies_swiglu: bool, wants_bf16_bits: bool) -> Any:
    moe, tables = layer.moe_config, layer._expert_routing_tables()
    dispatcher = maybe_make_prepare_finalize(moe, quant_config, tables, allow_new_interface=True)
    experts = AdaptedExperts if moe.is_lora_enabled else Experts
    return FusedMoEKernel(dispatcher, experts(layer, quant_config, dispatcher, applies_swiglu, wants_bf16_bits))


def has_plain_swiglu(layer: Any) -> bool:
    """Whether the first product may apply the activation too. It cannot if anything comes between the two."""
    moe = layer.moe_config
    is_plain = moe.swiglu_limit is None and not moe.has_bias and not moe.is_lora_enabled
    return is_plain and layer.activation == MoEActivation.SILU


def local_choices(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Each choice as one of this rank's experts, or else -1. Padding arrives as -1 or as the number of all experts."""
    return topk_ids if expert_map is None else F.pad(expert_map, (0, 1), value=-1)[topk_ids]


class Experts(FusedMoEExpertsModular):
    """Takes tokens in whichever format the dispatcher gives them: in one list, or in a batch for each expert."""

    def __init__(
        self, layer: Any, quant_config: Any, dispatcher: Any, applies_swiglu: bool, wants_bf16_bits: bool
    ) -> None:
        self._layer, self._format = weakref.ref(layer), dispatcher.activation_format
        self._is_batched = self._format == FusedMoEActivationFormat.BatchedExperts
        self._applies_swiglu = applies_swiglu
        # Triton's kernel adds a bias before it rounds, and we add it afterwards.
        self._follows_triton = wants_bf16_bits and not (self._is_batched or layer.moe_config.has_bias)
        sizes = (dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()) if self._is_batched else ()
        super().__init__(layer.moe_config, quant_config, *sizes)

    @staticmethod
    def _supports(*_: Any) -> bool:
        """vLLM demands these methods, but calls them only to choose among its own kernels."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supports
    _supports_activation = _supports_parallel_config = _supports

    def activation_format(self) -> Any:
        return self._format

    def finalize_weight_and_reduce_impl(self) -> Any:
        """A dispatcher of batches weights and sums the experts' results itself."""
        return TopKWeightAndReduceDelegate() if self._is_batched else TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (local_num_experts, M, K) if self._is_batched else (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        if self._is_batched:
            experts, slots = (torch.arange(size, device=output.device) for size in hidden_states.shape[:2])
            is_filled = slots < expert_tokens_meta.expert_num_tokens[: len(experts), None]
            choices = torch.where(is_filled, experts[:, None], -1).view(-1, 1)
            output.copy_(self.run(hidden_states.flatten(0, 1), choices, None).view_as(output))
        else:
            weights = None if apply_router_weight_on_input else topk_weights
            output.copy_(self.run(hidden_states, local_choices(topk_ids, expert_map), weights))

    def run(self, x: Tensor, choices: Tensor, weights: Tensor | None) -> Tensor:
        """For each token, the sum over its chosen experts, weighted if there are `weights`."""
        layer: Any = self._layer()
        experts, hidden_size, width = layer.welter_shapes["w2_weight"]
        fuses, unsplit = self._applies_swiglu, self._follows_triton
        height = width if fuses else layer.welter_shapes["w13_weight"][1]
        # Triton's kernel never splits a sum, and it weights each expert's result before rounding it.
        routing = Routing(choices, experts, weights if unsplit else None)
        ends, scales, weights = routing.token_ends, routing.scales, None if unsplit else weights
        rows = ops.grouped_linear(x, layer.w13_weight_handle, ends, height, fuses, routing.sources, False, unsplit)
        if not fuses:
            rows = self._activate(routing.add_bias(rows, getattr(layer, "w13_bias", None)), layer.activation, width)
        rows = ops.grouped_linear(rows, layer.w2_weight_handle, ends, hidden_size, False, None, True, unsplit, scales)
        return routing.combine(routing.add_bias(rows, getattr(layer, "w2_bias", None)), weights)

    def _activate(self, rows: Tensor, activation: Any, width: int) -> Tensor:
        if activation == MoEActivation.SWIGLUOAI and rows.is_cpu:  # vLLM has gpt-oss's activation only for GPUs.
            gate, up = rows[:, ::2].clamp(max=7), rows[:, 1::2].clamp(-7, 7)
            return (up + 1) * (gate * torch.sigmoid(1.702 * gate))
        activated = rows.new_empty(rows.shape[0], width)
        apply_moe_activation(activation, activated, rows, activation_config=self.activation_config)
        return activated


class AdaptedExperts(LoRAExpertsMixin, Experts):
    """Under LoRA the products are Welter's, and vLLM's kernels add the adapters' terms to each."""

    def apply(  # type: ignore[override]
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        layer, (tokens, choices) = self._layer(), topk_ids.shape
        # Each choice is routed as a token of its own, so every product comes back in the order that the adapters need.
        routing = Routing(local_choices(topk_ids, expert_map).reshape(-1, 1), len(w1))
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        adapters = self._lora_context  # None if `--lora-target-modules` leaves the experts out.
        shared = {"topk_weights": weights, "w1": w1, "w2": w2, "num_tokens": tokens, "top_k_num": choices}

        def product(x: Tensor, stack: str, scales: Tensor | None) -> Tensor:
            handle, height = getattr(layer, f"{stack}_weight_handle"), (w1 if stack == "w13" else w2).shape[1]
            rows = ops.grouped_linear(routing.spread(x), handle, routing.token_ends, height, False)
            rows = routing.add_bias(rows, getattr(layer, f"{stack}_bias", None))
            return routing.combine(rows, scales).view(tokens, choices, height)

        gate_up = product(hidden_states.repeat_interleave(choices, dim=0), "w13", None)
        if adapters is not None:
            order = self.apply_w13_lora(
                adapters, y=gate_up, x=hidden_states, topk_ids=topk_ids, expert_map=expert_map, **shared
            )
        activated = self._activate(gate_up.flatten(0, 1), activation, w2.shape[2])
        down = product(activated, "w2", weights.reshape(-1, 1))
        if adapters is not None:
            names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
            self.apply_w2_lora(adapters, y=down, x=activated, **dict(zip(names, order, strict=True)), **shared)
        torch.sum(down, dim=1, out=output)
