"""The CPU product against PyTorch's BF16 linear on the same threads, with `gaussian` weights far beyond the cache."""

import argparse
import copy
import os
import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from harness import Row, distance, gaussian, report, save
from welter.torch.tensor import pack

ROUNDS = 9


def cache_bytes() -> int:
    answer = subprocess.run(["getconf", "LEVEL3_CACHE_SIZE"], capture_output=True, text=True, check=True).stdout.strip()
    return max(int(answer) if answer.isdigit() else 0, 32 << 20)


def time_in_turn(contenders: dict[str, list[Callable[[], object]]], calls: int) -> dict[str, float]:
    """Median microseconds a call. Each contender goes round its copies, `calls` of them at a turn."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1 + ROUNDS):
        for name, copies in contenders.items():
            for call in range(turn * calls, (turn + 1) * calls):
                start = time.perf_counter()
                copies[call % len(copies)]()
                samples[name].append(1e6 * (time.perf_counter() - start))
    return {name: round(statistics.median(times[calls:]), 1) for name, times in samples.items()}


def measure(weights: dict[str, list[Tensor]], tokens: int) -> Row:
    weight = weights["torch"][0]
    x = gaussian(tokens, weight.shape[1], device="cpu")
    expected = x.float() @ weight.float().T
    for name, copies in weights.items():
        error = distance(F.linear(x, copies[0]), expected)
        if not error < 0.01:
            raise ValueError(f"{name} multiplies wrongly: the relative error is {error}")
    contenders = {name: [partial(F.linear, x, it) for it in copies] for name, copies in weights.items()}
    times = time_in_turn(contenders, len(weights["torch"]) if tokens <= 8 else 1)
    best = min(times["torch"], times["dense"])
    return {
        "tokens": tokens,
        "microseconds": times,
        "speedup_over_best_uncompressed": {name: round(best / times[name], 3) for name in ("palette", "huffman")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[14336, 4096], metavar=("N", "K"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 128])
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    weight = gaussian(*arguments.shape, device="cpu")
    originals = {"torch": weight} | {layout: pack(weight, layout) for layout in ("dense", "palette", "huffman")}
    copies = max(5, 6 * cache_bytes() // weight.nbytes + 1)
    # Allocated in turn, since some of a machine's memory may be slower than the rest.
    sets = [copy.deepcopy(originals) for _ in range(copies)]
    weights = {name: [it[name] for it in sets] for name in originals}
    # An Arm processor has no name there.
    cpu, *_ = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    isas = {"torch": torch.backends.cpu.get_cpu_capability(), "welter": os.environ.get("WELTER_PRODUCT_ISA", "best")}
    facts = {"cpu": cpu, "isa": isas, "shape": arguments.shape}
    rows: list[Row] = []
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for tokens in arguments.tokens:
            report(rows, facts | {"threads": threads, "copies": copies} | measure(weights, tokens))
            save(rows, arguments.output)


if __name__ == "__main__":
    main()
