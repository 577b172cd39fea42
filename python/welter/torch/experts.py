"""A mixture-of-experts layer in two grouped products. It never synchronises, and reads only the routed experts."""

from typing import Any

import torch
from torch import Tensor

from welter.torch.routing import Routing
from welter.torch.sharding import local_part
from welter.torch.tensor import PackedTensor

IMPLEMENTATION = "welter"

# What transformers may declare of an experts module and `experts_forward` obeys.
_KNOWN_FEATURES = {"has_gate", "has_bias", "has_post_expert_norm"}

# The weights of transformers' experts that have a `forward` of their own, and whether they are transposed.
_OWN_FORWARD = {
    "Llama4TextExperts": (("gate_up_proj", "down_proj"), True),
    "DbrxExpertGLU": (("w1", "v1", "w2"), False),
    "InklingSharedExperts": (("gate_proj", "up_proj", "down_proj"), False),
    "JetMoeParallelExperts": (("weight",), False),
}


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For modules that follow transformers' convention.

    Its own `grouped_mm` would do as much, but `generate` swaps that for a product on copies of the experts.
    """
    if not isinstance(local_part(experts.down_proj), PackedTensor):  # They were cast or unpacked.
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    routing = Routing(top_k_index, experts.num_experts)

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        right = weight if experts.is_transposed else weight.mT
        y = torch._grouped_mm(x.to(weight.dtype), right, offs=routing.token_ends)
        return routing.add_bias(y, getattr(experts, f"{name}_bias") if experts.has_bias else None)

    x = routing.spread(hidden_states)
    x = experts._apply_gate(project(x, "gate_up_proj")) if experts.has_gate else experts.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        x = experts._apply_post_expert_norm(x, routing.expert_of_row())
    return routing.combine(x, top_k_weights).to(hidden_states.dtype)


def stacked_weights(module: Any) -> dict[str, bool]:
    """The names of `module`'s parameters that hold a matrix for each expert, and whether those are transposed."""
    if _follows_convention(module):
        parameters = module.named_parameters(recurse=False)
        return {name: bool(module.is_transposed) for name, weight in parameters if weight.dim() == 3}
    names, transposed = _OWN_FORWARD.get(type(module).__name__, ((), False))
    return {name: transposed for name in names if module._parameters.get(name) is not None}


def choose_forward(module: Any, wants_ours: bool) -> None:
    """Puts `experts_forward` in the place of transformers' grouped products, or puts those back."""
    if not _follows_convention(module):
        return
    features = {name for name, value in vars(module).items() if name.startswith("has_") and value}
    is_bf16 = all(getattr(module, name).dtype == torch.bfloat16 for name in stacked_weights(module))
    wants_ours = wants_ours and is_bf16 and features <= _KNOWN_FEATURES
    current = module.config._experts_implementation
    if wants_ours and current in ("grouped_mm", "auto"):
        module._replaced_implementation, module.config._experts_implementation = current, IMPLEMENTATION
    elif not wants_ours and current == IMPLEMENTATION:
        module.config._experts_implementation = vars(module).pop("_replaced_implementation", "grouped_mm")


def _follows_convention(module: Any) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "config"))
