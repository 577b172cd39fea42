"""A Qwen3-30B-A3B-shaped layer of experts, with `gaussian` weights, against PyTorch's grouped product. Needs a GPU.

"products" is the two grouped products alone. "layer" adds sorting, gating and summing: `bf16` runs those as
transformers does, and `bf16_same_code` as Welter does, so that only the weights differ.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

import welter.torch as wt
from harness import Row, distance, gaussian, report, save, time_interleaved
from welter.torch._experts import experts_forward

EXPERTS, ROUTED, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
# Each call is routed afresh, so that between two uses of an expert several times the L2 has been read.
ROUTINGS = 16


def bf16_experts() -> nn.Module:
    config = Qwen3MoeConfig(num_experts=EXPERTS, hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj = nn.Parameter(gaussian(EXPERTS, 2 * INTERMEDIATE, HIDDEN))
    experts.down_proj = nn.Parameter(gaussian(EXPERTS, HIDDEN, INTERMEDIATE))
    return experts


def routings(tokens: int) -> list[Tensor]:
    """Uniform choices, shifted for each call so that calls in a row share no expert at one token."""
    shuffled = torch.randperm(EXPERTS, device="cuda")
    chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(ROUTED).indices
    chosen[0] = torch.arange(ROUTED)
    return [shuffled[(chosen + call * ROUTED) % EXPERTS] for call in range(ROUTINGS)]


def products(experts: nn.Module, chosen: Tensor) -> Callable[[], object]:
    ends = torch.bincount(chosen.flatten(), minlength=EXPERTS).cumsum(0).int()
    operands = [(gaussian(chosen.numel(), weight.shape[2]), weight.mT) for weight in experts.parameters()]
    return lambda: [torch._grouped_mm(x, weight, offs=ends) for x, weight in operands]


def measure(rows: list[Row], dense: nn.Module, packed: nn.Module, label: str, tokens: int) -> None:
    x = torch.randn(tokens, HIDDEN, device="cuda").bfloat16()
    shares = torch.rand(tokens, ROUTED, device="cuda").softmax(-1).bfloat16()
    choices = routings(tokens)
    expected = dense(x, choices[0], shares)
    error = distance(packed(x, choices[0], shares), expected)

    pair = {"bf16": dense, "welter": packed}
    alone = time_interleaved({name: [products(module, chosen) for chosen in choices] for name, module in pair.items()})
    layers = pair | {"bf16_same_code": partial(experts_forward, dense)}
    whole = time_interleaved(
        {name: [partial(layer, x, chosen, shares) for chosen in choices] for name, layer in layers.items()}
    )
    row = {
        "weights": label,
        "tokens": tokens,
        "products_speedup": round(alone["bf16"] / alone["welter"], 3),
        "layer_speedup": round(whole["bf16"] / whole["welter"], 3),
        "layer_speedup_same_code": round(whole["bf16_same_code"] / whole["welter"], 3),
        "products_microseconds": alone,
        "layer_microseconds": whole,
        "relative_difference": round(error, 5),
    }
    report(rows, row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    dense = bf16_experts()
    rows: list[Row] = []
    for label, options, token_counts in [
        ("palette", {}, (1, 8, 64, 2048)),
        ("huffman", {"layout": "huffman"}, (1, 8)),
        ("palette in host memory", {"host_experts": True}, (1,)),
    ]:
        packed = wt.compress(copy.deepcopy(dense), **options)
        for tokens in token_counts:
            measure(rows, dense, packed, label, tokens)
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
