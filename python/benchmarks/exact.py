"""`exact=True` and `exact="auto"` against BF16, with `gaussian` weights. Needs a GPU.

It times `PackedLinear` against `F.linear` at each shape and count of tokens, and compares the logits of a
Llama-3.1-8B-shaped model.

With --probe it times nothing. It lists the counts at which no kernel of ours adds as PyTorch does. For a few of them it
names the kernels that PyTorch ran, and finds the columns at which they cut each output's sum.
"""

import argparse
import copy
import itertools
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import welter.torch as wt
from harness import Row, gaussian, report, save, time_interleaved
from llama import llama_config
from tables import BANDS, by_band, grouped
from welter import _core
from welter.torch._exact import Probe

SHAPES = ["14336x4096", "4096x14336", "28672x4096", "17408x5120", "5120x25600", "6144x4096", "4096x4096"]
COPIES = 5
SLICE_COLUMNS = 16  # A tensor core adds this many products in one step.
SAMPLED_ROWS, SAMPLED_TOKENS = 16, 8  # No tile of outputs is smaller than this.
MOST_EXAMINED_COUNTS, MOST_SHOWN_CUTS = 6, 32


def token_range(text: str) -> range:
    """A count, or FIRST:LAST:STEP as for `welter bench`."""
    first, *rest = map(int, text.split(":"))
    last, step = (*rest, 1)[:2] if rest else (first, 1)
    if not 1 <= first <= last or step < 1 or len(rest) > 2:
        raise ValueError(text)
    return range(first, last + 1, step)


def linear_of(weight: torch.Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


def measure(rows: list[Row], shape: str, layout: str, token_counts: list[int], replays: int) -> None:
    out_features, in_features = map(int, shape.split("x"))
    copies = max(COPIES, (300 << 20) // (out_features * in_features))
    dense = [linear_of(gaussian(out_features, in_features)) for _ in range(copies)]
    start = time.perf_counter()
    exact = [wt.PackedLinear.from_linear(linear, layout, exact=True) for linear in dense]
    check_seconds = time.perf_counter() - start
    auto = [wt.PackedLinear.from_linear(linear, layout, exact="auto") for linear in dense]
    inexact = [wt.PackedLinear.from_linear(linear, layout, exact=False) for linear in dense]
    matrix = exact[0].weight._storage.matrix

    for tokens in token_counts:
        x = torch.randn(tokens, in_features, device="cuda").bfloat16()
        contenders = {"bf16": dense, "exact": exact, "auto": auto, "inexact": inexact}
        calls = {name: [partial(layer, x) for layer in layers] for name, layers in contenders.items()}
        times = time_interleaved(calls, replays)
        row = {
            "shape": shape,
            "layout": layout,
            "tokens": tokens,
            "equal": all(torch.equal(ours(x), theirs(x)) for ours, theirs in zip(exact, dense, strict=True)),
            "exact_speedup": round(times["bf16"] / times["exact"], 3),
            "auto_equal": torch.equal(auto[0](x), dense[0](x)),
            "auto_speedup": round(times["bf16"] / times["auto"], 3),
            "inexact_speedup": round(times["bf16"] / times["inexact"], 3),
            "microseconds": times,
            "schedule": _core.describe(matrix.linear.schedule(tokens), matrix.info),
            "pack_and_check_seconds": round(check_seconds, 2),
        }
        report(rows, row)


def compare_logits(rows: list[Row], layout: str, layers: int) -> None:
    with torch.device("cuda"):
        config = llama_config("8b", num_hidden_layers=layers)
        reference = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    start = time.perf_counter()
    exact = wt.compress(copy.deepcopy(reference), layout, exact=True)
    report(rows, {"layers": layers, "pack_and_check_seconds": round(time.perf_counter() - start, 2)})
    inexact = wt.compress(copy.deepcopy(reference), layout, exact=False)
    for batch, length in [(1, 1), (8, 1), (32, 1), (1, 1000)]:
        tokens = torch.randint(reference.config.vocab_size, (batch, length), device="cuda")
        expected = reference(tokens).logits
        row = {
            "batch": batch,
            "length": length,
            "logits_equal": torch.equal(exact(tokens).logits, expected),
            "inexact_share_equal": round((inexact(tokens).logits == expected).float().mean().item(), 4),
        }
        report(rows, row)


def probe(rows: list[Row], shape: str, layout: str, most_tokens: int, device: torch.device) -> None:
    out_features, in_features = map(int, shape.split("x"))
    found = Probe(out_features, in_features, layout, False, False, device).search(range(1, most_tokens + 1))
    runs = [(parts, list(counts)) for parts, counts in itertools.groupby(found, found.get)]
    orders = {f"{counts[0]}-{counts[-1]}": parts or "none" for parts, counts in runs}
    report(rows, {"shape": shape, "parts_by_tokens": orders})

    ones = torch.ones(out_features, in_features, dtype=torch.bfloat16, device=device)
    for tokens in [counts[0] for parts, counts in runs if not parts][:MOST_EXAMINED_COUNTS]:
        multiply, x = partial(F.linear, weight=ones), ones.new_zeros(tokens, in_features)
        row = {"shape": shape, "tokens": tokens, "kernels": kernels_of(partial(multiply, x))}
        report(rows, row | cuts_of(multiply, x))


def kernels_of(run: Callable[[], object]) -> list[Row]:
    with torch.profiler.profile() as profile:
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    kernels = (event for event in events if event.get("cat") == "kernel")
    return [{"name": each["name"][:160], "grid": each["args"].get("grid")} for each in kernels]


def cuts_of(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Row:
    """Where `multiply`, whose weights are all 1, starts a new partial sum. It overwrites `x`, its input.

    A huge value stands just before a column and its negative on it, and a 1 follows in the next slice. One running sum
    keeps that 1. A partial sum that starts at the column loses it. A kernel that deals columns to several sums in turn
    shows as cut everywhere.
    """
    columns = range(2 * SLICE_COLUMNS, x.shape[1] - SLICE_COLUMNS, 2 * SLICE_COLUMNS)
    is_cut = []
    for column in columns:
        x.zero_()
        x[:, column - 1], x[:, column], x[:, column + SLICE_COLUMNS] = 2.0**40, -(2.0**40), 1
        is_cut.append(multiply(x)[::SAMPLED_TOKENS, ::SAMPLED_ROWS] != 1)
    by_output = torch.stack(is_cut, dim=-1).cpu()

    # Neighbouring rows with the same cuts make up a tile, or several.
    tiles = []
    for token, of_token in enumerate(by_output):
        if token and torch.equal(of_token, by_output[token - 1]):
            continue
        patterns, heights = torch.unique_consecutive(of_token, dim=0, return_counts=True)
        for pattern, first_row in zip(patterns, (heights.cumsum(0) - heights).tolist(), strict=True):
            cuts = [columns[index] for index in pattern.nonzero().flatten().tolist()]
            place = {"first_token": token * SAMPLED_TOKENS, "first_row": first_row * SAMPLED_ROWS}
            tiles.append(place | {"parts": len(cuts) + 1, "cuts": cuts[:MOST_SHOWN_CUTS]})

    x.zero_()
    x[:, 0], x[:, 1], x[:, -1] = 1, 2.0**-10, -1
    return {"rounds_parts_to_bf16": bool((multiply(x) == 0).any()), "regions": len(tiles), "tiles": tiles}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", default="palette")
    parser.add_argument("--shapes", nargs="*", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", type=token_range, nargs="+", default=[[1, 8, 16, 32, 64]], help="as in 16:1024:16")
    parser.add_argument("--replays", type=int, default=21, help="3 is enough for a sweep")
    parser.add_argument("--layers", type=int, default=32, help="of the model whose logits are compared; 0 for none")
    parser.add_argument("--probe", type=int, nargs="?", const=512, metavar="TOKENS", help="up to this count (512)")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    rows: list[Row] = []
    if arguments.probe:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        for shape in arguments.shapes:
            probe(rows, shape, arguments.layout, arguments.probe, device)
            save(rows, arguments.output)
        return
    counts = [tokens for each in arguments.tokens for tokens in each]
    for shape in arguments.shapes:
        measure(rows, shape, arguments.layout, counts, arguments.replays)
        save(rows, arguments.output)
    print(f"Summary: geometric mean (worst) at {', '.join(BANDS)} tokens")
    for shape, own in grouped(rows, lambda row: row["shape"]).items():
        differing = [row["tokens"] for row in own if not row["equal"]]
        print(shape, *by_band(own, "exact_speedup"), f"DIFFERS at {differing}" if differing else "equal", sep="\t")
        differing = [row["tokens"] for row in own if not row["auto_equal"]]
        print("  auto", *by_band(own, "auto_speedup"), f"other bits at {differing}" if differing else "equal", sep="\t")
    if arguments.layers:
        compare_logits(rows, arguments.layout, arguments.layers)
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
