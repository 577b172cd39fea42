"""A layer of experts with `gaussian` weights, from the routing to the weighted sum. Needs a GPU and vLLM.

Welter runs as in its plugin. The controls are vLLM's Triton kernels and transformers' grouped products. At one token,
`host` is `palette` in transformers with `host_experts=True`. `auto` is `palette` as by default, with vLLM's bits.
`palette` and `huffman` are as with `exact=False`.

vLLM's kernels run with the settings that it has tuned for this GPU and shape. Where it has none, they run with the
fastest of its default and the settings that it has for the same shape on other NVIDIA GPUs. Each row says which.
"""

import argparse
import contextlib
import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts
from triton.runtime.errors import OutOfResources
from vllm.model_executor.layers.fused_moe import fused_moe, override_config

import welter.torch as wt
from harness import Row, distance, gaussian, report, save, time_interleaved
from welter.integrations.vllm import rounding
from welter.torch import ops
from welter.torch.routing import Routing
from welter.torch.tensor import pack

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

# Experts, those that a token chooses, the hidden size, and an expert's.
SHAPES = {"qwen3-30b-a3b": (128, 8, 2048, 768), "mixtral-8x7b": (8, 2, 4096, 14336)}
# Each call is routed afresh, so that between two uses of an expert several times the L2 has been read.
ROUTINGS = 16
# Reading from the host takes so long that fewer calls give a steady time.
HOST_ROUTINGS = 4


def bf16_experts(count: int, hidden: int, width: int) -> nn.Module:
    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=width)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj = nn.Parameter(gaussian(count, 2 * width, hidden))
    experts.down_proj = nn.Parameter(gaussian(count, hidden, width))
    return experts


def module_layer(experts: nn.Module) -> Layer:
    return lambda x, chosen, shares: experts(x, chosen.long(), shares.bfloat16())


def vllm_layer(dense: nn.Module, settings: Row | None) -> Layer:
    def layer(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        with override_config(settings):
            return fused_moe.fused_experts(x, *dense.parameters(), shares, chosen)

    return layer


def tuned_vllm_layer(dense: nn.Module, tokens: int, time: Callable[[Layer], float]) -> tuple[Layer, str]:
    """The control, and where its settings came from."""
    count, _, width = dense.down_proj.shape
    if fused_moe.get_moe_configs(count, width, None):
        return vllm_layer(dense, None), "tuned for this GPU"
    candidates: dict[str, Row | None] = {"default": None}
    for file in sorted(Path(fused_moe.__file__).with_name("configs").glob(f"E={count},N={width},device_name=NVIDIA*")):
        if "dtype" not in file.name:
            by_tokens = {int(key): each for key, each in json.loads(file.read_text()).items() if key.isdigit()}
            candidates[file.stem.rpartition("=")[2]] = by_tokens[min(by_tokens, key=lambda key: abs(key - tokens))]
    times = {}
    for name, settings in candidates.items():
        with contextlib.suppress(OutOfResources):
            times[name] = time(vllm_layer(dense, settings))
    best = min(times, key=times.__getitem__)
    return vllm_layer(dense, candidates[best]), f"{best}, the fastest of {len(times)}"


def auto_layer(dense: nn.Module) -> Layer:
    count = len(dense.down_proj)
    # These own the packed bytes, so the layer must hold them and not only their matrices.
    packed_gate_up = pack(dense.gate_up_proj.data, "palette", paired=True, mode="auto")
    packed_down = pack(dense.down_proj.data, "palette", mode="auto")
    epilogue = rounding.in_experts("auto", dense.down_proj.device.type) or "swiglu"

    def layer(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        gate_up, down = packed_gate_up._storage.matrix, packed_down._storage.matrix
        routing = Routing(chosen, count, shares)
        rows = gate_up.multiply_grouped(x, routing.token_ends, True, routing.sources, False, True, None, epilogue)
        rows = down.multiply_grouped(rows, routing.token_ends, False, None, True, True, routing.scales)
        return routing.combine(rows, None)

    return layer


def packed_layer(dense: nn.Module, layout: str) -> Layer:
    count, hidden, width = dense.down_proj.shape
    gate_up = pack(dense.gate_up_proj.data, layout, paired=True)
    down = pack(dense.down_proj.data, layout)

    def layer(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        routing = Routing(chosen, count)
        rows = ops.grouped_linear(x, gate_up._handle, routing.token_ends, width, True, routing.sources)
        rows = ops.grouped_linear(rows, down._handle, routing.token_ends, hidden, False, None, True)
        return routing.combine(rows, shares)

    return layer


def routings(tokens: int, count: int, top_k: int, skewed: bool) -> list[Tensor]:
    """Skewed, the nth most popular expert is drawn with a weight of 1 / n. Each call shifts the experts."""
    popularity = 1 / torch.arange(1.0, count + 1, device="cuda") ** skewed
    chosen, shuffled = popularity.expand(tokens, -1).multinomial(top_k), torch.randperm(count, device="cuda")
    chosen[0] = torch.arange(top_k)
    return [shuffled[(chosen + call * top_k) % count].int() for call in range(ROUTINGS)]


def measure(dense: nn.Module, layers: dict[str, Layer], shape: str, tokens: int, skewed: bool) -> Row:
    count, top_k, hidden, _ = SHAPES[shape]
    x = torch.randn(tokens, hidden, device="cuda").bfloat16()
    shares = torch.rand(tokens, top_k, device="cuda").softmax(-1)
    choices = routings(tokens, count, top_k, skewed)[: max(ROUTINGS * 64 // max(tokens, 64), 3)]

    def times(timed: dict[str, Layer]) -> dict[str, float]:
        calls = {name: [partial(layer, x, chosen, shares) for chosen in choices] for name, layer in timed.items()}
        if "host" in calls:
            del calls["host"][HOST_ROUTINGS:]
        return time_interleaved(calls, replays=5)

    control, settings = tuned_vllm_layer(dense, tokens, lambda layer: times({"vllm": layer})["vllm"])
    layers = {"vllm": control} | layers
    results = {name: layer(x, choices[0], shares) for name, layer in layers.items()}
    row: Row = {"shape": shape, "tokens": tokens, "routing": "skewed" if skewed else "even", "vllm_settings": settings}
    row["relative_difference"] = round(max(distance(result, results["vllm"]) for result in results.values()), 5)
    row["auto_share_equal"] = (results["auto"] == results["vllm"]).double().mean().item()
    return row | {"microseconds": times(layers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128, 256, 512, 1024, 8192])
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    rows: list[Row] = []
    for shape in arguments.shapes:
        count, _, hidden, width = SHAPES[shape]
        dense = bf16_experts(count, hidden, width)
        layers: dict[str, Layer] = {
            "auto": auto_layer(dense),
            "transformers": module_layer(dense),
            **{layout: packed_layer(dense, layout) for layout in ("palette", "huffman")},
        }
        host = {"host": module_layer(wt.compress(copy.deepcopy(dense), host_experts=True))}
        for tokens in arguments.tokens:
            for skewed in (False, True)[: 1 + (tokens > 1)]:
                report(rows, measure(dense, layers | (host if tokens == 1 else {}), shape, tokens, skewed))
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
