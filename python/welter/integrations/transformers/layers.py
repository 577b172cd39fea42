"""transformers' own kinds of layer, which are experts and GPT-2's `Conv1D`. Importing this registers them."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward
from transformers.pytorch_utils import Conv1D

from welter.torch.matrix import follows_bf16, note_fast_order
from welter.torch.models import FINDERS, Packable
from welter.torch.packer import Options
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
    """A mixture of experts in two grouped products. It never synchronises, and reads only the routed experts.

    transformers' own `grouped_mm` would do as much, but `generate` swaps that for a product on copies of the experts.
    """
    if not isinstance(local_part(experts.down_proj), PackedTensor):  # They were cast or unpacked.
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


def _find_packable(module: Any) -> list[Packable]:
    if all(hasattr(module, name) for name in ("has_gate", "is_transposed", "config")):  # The convention for experts.
        return [
            Packable(module, name, bool(module.is_transposed), True, _choose_forward) for name in _stacks_of(module)
        ]
    names, transposed = _OWN_FORWARD.get(type(module).__name__, ((), False))
    if isinstance(module, Conv1D):
        names, transposed = ("weight",), True
    is_experts = not isinstance(module, Conv1D)
    return [
        Packable(module, name, transposed, is_experts) for name in names if module._parameters.get(name) is not None
    ]


def _stacks_of(experts: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in experts.named_parameters(recurse=False) if weight.dim() == 3}


def has_hopper() -> bool:
    """A model may be packed before it is on its GPU."""
    return torch.cuda.is_available() and follows_bf16(torch.device("cuda"))


def _choose_forward(experts: Any, options: Options) -> None:
    """Puts `experts_forward` in the place of transformers' grouped products, or puts those back."""
    features = {name for name, value in vars(experts).items() if name.startswith("has_") and value}
    is_bf16 = all(weight.dtype == torch.bfloat16 for weight in _stacks_of(experts).values())
    wants_ours = is_bf16 and features <= _KNOWN_FEATURES and not (options.mode == "exact" or options.unpacks)
    vars(experts).pop("fastest_implementation", None)
    if wants_ours and options.mode == "auto" and has_hopper():
        if experts.is_transposed:  # transformers' own code would decode the whole stack to pick a few experts.
            note_fast_order("experts that are held transposed")
        else:  # Only transformers' own code gives BF16's bits. `wt.generate` does not promise those, and takes ours.
            experts.fastest_implementation, wants_ours = IMPLEMENTATION, False
    current = experts.config._experts_implementation
    if wants_ours and current in ("grouped_mm", "auto"):
        experts._replaced_implementation, experts.config._experts_implementation = current, IMPLEMENTATION
    elif not wants_ours and current == IMPLEMENTATION:
        experts.config._experts_implementation = vars(experts).pop("_replaced_implementation", "grouped_mm")


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
FINDERS.append(_find_packable)
