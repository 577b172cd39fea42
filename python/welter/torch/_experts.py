"""A mixture-of-experts layer in two grouped products. It never synchronises, and reads only the routed experts."""

from typing import Any

import torch
from torch import Tensor


class Routing:
    """Rows, one for each token and each of its choices, sorted by expert.

    With `some_absent`, a choice outside `range(expert_count)` adds nothing: another process has that expert.
    """

    def __init__(self, choices: Tensor, expert_count: int, some_absent: bool) -> None:
        self.tokens, self.top_k = choices.shape
        self.absent = ((choices < 0) | (choices >= expert_count)) if some_absent else None
        if self.absent is not None:
            choices = choices.masked_fill(self.absent, expert_count)
        self.expert_of_row, self.order = choices.flatten().sort(stable=True)
        every_expert = torch.arange(expert_count, dtype=choices.dtype, device=choices.device)
        self.token_ends = torch.searchsorted(self.expert_of_row, every_expert, right=True, out_int32=True)

    def spread(self, x: Tensor) -> Tensor:
        """Each row's token of `x`."""
        return x.index_select(0, self.order // self.top_k)

    def add_bias(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return rows if bias is None else rows + bias[self.expert_of_row.clamp(max=bias.shape[0] - 1)]

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        """Each token's sum of its rows, times `weights` if given."""
        y = torch.empty_like(rows).index_copy_(0, self.order, rows).view(self.tokens, self.top_k, rows.shape[-1])
        if weights is not None:
            y = y * weights.unsqueeze(-1)
        if self.absent is not None:  # No product wrote these rows, and they may hold NaN.
            y = y.masked_fill_(self.absent.unsqueeze(-1), 0)
        return y.sum(dim=1)


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For modules that follow transformers' convention.

    Its own `grouped_mm` would do as much, but `generate` swaps that for a product on copies of the experts.
    """
    is_distributed = getattr(experts, "_is_hooked", False)  # transformers marks every module of a sharded model.
    routing = Routing(top_k_index, experts.num_experts, some_absent=is_distributed)

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        right = weight if experts.is_transposed else weight.mT
        y = torch._grouped_mm(x.to(weight.dtype), right, offs=routing.token_ends)
        return routing.add_bias(y, getattr(experts, f"{name}_bias") if experts.has_bias else None)

    x = routing.spread(hidden_states)
    x = experts._apply_gate(project(x, "gate_up_proj")) if experts.has_gate else experts.act_fn(project(x, "up_proj"))
    return routing.combine(project(x, "down_proj"), top_k_weights).to(hidden_states.dtype)
