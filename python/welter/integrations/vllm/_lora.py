"""Packed experts under LoRA: the products are Welter's, and vLLM's kernels add the adapters' terms to each."""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

from welter.integrations.vllm._methods import WelterExpertsMethod, activate
from welter.integrations.vllm._weights import LayerWeight
from welter.torch import ops
from welter.torch.routing import Routing


class WelterAdaptedExpertsMethod(WelterExpertsMethod):
    """vLLM gives adapters only to a method that has one of its modular kernels, and from then on calls just that."""

    apply = OnlineMoEMethodBase.apply

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        if packer := self.packer_for(layer):
            for name in ("w13_weight", "w2_weight"):
                LayerWeight.install(layer, name, packer.pack(getattr(layer, name), forced=True))
            config = self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            dispatch = maybe_make_prepare_finalize(self.moe, config, allow_new_interface=True)
            self.moe_kernel = FusedMoEKernel(dispatch, WelterExperts(layer, config))


class WelterExperts(TritonExperts):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__(layer.moe_config, config)
        self._layer = weakref.proxy(layer)

    def workspace_shapes(self, M: int, N: int, K: int, *args: Any, **kwargs: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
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
        tokens, choices = topk_ids.shape
        local_ids = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        # Each choice is routed as a token of its own, so every product comes back in the order that the adapters need.
        routing = Routing(local_ids.reshape(-1, 1), len(w1))
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        adapters = self._lora_context  # None if `--lora-target-modules` leaves the experts out.
        shared = {"topk_weights": weights, "w1": w1, "w2": w2, "num_tokens": tokens, "top_k_num": choices}

        def product(x: Tensor, stack: str, scales: Tensor | None) -> Tensor:
            handle, height = getattr(self._layer, f"{stack}_weight_handle"), (w1 if stack == "w13" else w2).shape[1]
            rows = ops.grouped_linear(routing.spread(x), handle, routing.token_ends, height, False)
            rows = routing.add_bias(rows, getattr(self._layer, f"{stack}_bias", None))
            return routing.combine(rows, scales).view(tokens, choices, height)

        gate_up = product(hidden_states.repeat_interleave(choices, dim=0), "w13", None)
        if adapters is not None:
            order = self.apply_w13_lora(
                adapters, y=gate_up, x=hidden_states, topk_ids=topk_ids, expert_map=expert_map, **shared
            )
        activated = activate(gate_up.flatten(0, 1), activation, w2.shape[2], self.activation_config)
        down = product(activated, "w2", weights.reshape(-1, 1))
        if adapters is not None:
            names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
            self.apply_w2_lora(adapters, y=down, x=activated, **dict(zip(names, order, strict=True)), **shared)
        torch.sum(down, dim=1, out=output)
