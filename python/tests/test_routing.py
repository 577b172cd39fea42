"""The native steps around a grouped product, against PyTorch's own operations."""

import pytest
import torch

import welter
from support import activations, assert_near, assert_same_bits
from welter.torch.routing import Routing


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(0, 2, 4), (1, 8, 128), (33, 1, 1), (513, 2, 7), (9000, 8, 300)]
)
def test_choices_are_sorted_stably_and_absent_ones_get_no_row(device, tokens, top_k, experts, skewed):
    choices = torch.randint(-1, experts + 2, (tokens, top_k))
    if skewed:
        choices[torch.rand(choices.shape) < 0.9] = experts // 2
    weights = torch.rand(choices.shape)
    token_ends, places, sources, scales = (
        result.cpu() for result in torch.ops.welter.sort_choices(choices.to(device), experts, weights.to(device))
    )
    is_here = (choices >= 0) & (choices < experts)
    order = torch.where(is_here, choices, experts).flatten().argsort(stable=True)
    assert torch.equal(places.long(), torch.where(is_here, order.argsort().view_as(choices), -1))
    assert torch.equal(token_ends.long(), choices[is_here].bincount(minlength=experts).cumsum(0))
    assert torch.equal(sources[: token_ends[-1]].long(), order[: token_ends[-1]] // top_k)
    assert torch.equal(scales[: token_ends[-1]], weights.flatten()[order[: token_ends[-1]]])


def through_scaling_experts(x, choices, weights):
    """Expert e multiplies by 2 ** e."""
    routing = Routing(choices, 3)
    rows = routing.spread(x) * 2 ** routing.expert_of_row()[:, None]
    is_unwritten = torch.arange(len(rows), device=x.device)[:, None] >= routing.token_ends[-1]
    return routing.combine(rows.masked_fill(is_unwritten, torch.nan), weights)


@pytest.mark.parametrize("width", [1, 100, 2048])
@pytest.mark.parametrize("trains", [False, True])
def test_each_token_gets_the_weighted_sum_of_its_experts(device, width, trains):
    x = activations(37, width, device=device).requires_grad_(trains)
    choices, weights = torch.randint(-1, 4, (37, 5), device=device), torch.rand(37, 5, device=device)
    scales = (torch.tensor([1, 2, 4, 0, 0], device=device)[choices] * weights).sum(1, keepdim=True)
    y = through_scaling_experts(x, choices, weights)
    assert_near(y, (x * scales).bfloat16(), 0.005)
    if trains:
        assert_near(torch.autograd.grad(y.sum(), x)[0], scales.expand_as(x).bfloat16())
    else:
        assert_same_bits(y, through_scaling_experts(x.cpu(), choices.cpu(), weights.cpu()))


def test_operands_that_do_not_fit_are_refused():
    choices = torch.zeros(4, 2, dtype=torch.int32)
    with pytest.raises(welter.Error, match="of 0 experts"):
        Routing(choices, 0)
    with pytest.raises(RuntimeError, match="needs 4 BF16 rows"):
        Routing(choices, 3).spread(activations(5, 8))
    with pytest.raises(RuntimeError, match="needs 8 BF16 rows"):
        Routing(choices, 3).combine(activations(4, 8), None)
