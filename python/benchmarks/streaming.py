"""A step of FLUX.1's transformer at 1024 x 1024, with synthetic weights: resident, streamed, and under a budget.

The controls are the uncompressed model, resident and in each of diffusers' ways of offloading on a stream. FP8 is
diffusers' layerwise casting, which computes in BF16. Welter runs with `exact=True`, so its latents must have the
resident model's bits. `--tiny` runs the same code on a small model, on any device.
"""

import argparse
import functools
import gc
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from diffusers import FluxTransformer2DModel
from diffusers.hooks import apply_layerwise_casting

import welter.torch as wt
from harness import Row, report, save
from welter.torch.storage import pinned_bytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TYPES = {"fp16": torch.float16, "fp8": torch.float8_e4m3fn, "bf16": torch.bfloat16}
TINY = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256}
ALIGNMENT_BYTES = 4096


@functools.cache
def pinned_room(size_bytes: int) -> torch.Tensor:
    return pinned_bytes(size_bytes)


def pin_weights(model: Any) -> None:
    """diffusers would copy each weight to the host and then again to pin it, which takes longer than all the timing."""
    room = pinned_room(sum(2 * weight.numel() + ALIGNMENT_BYTES for weight in model.parameters()))
    for weight in model.parameters():
        weight.data = room[: weight.nbytes].view(weight.dtype).view(weight.shape).copy_(weight)
        room = room[weight.nbytes + -weight.nbytes % ALIGNMENT_BYTES :]


def offload_groups(model: Any, **options: Any) -> None:
    if has_streams := DEVICE.type == "cuda":
        pin_weights(model)
    model.enable_group_offload(DEVICE, use_stream=has_streams, record_stream=has_streams, **options)


def contenders(budget: str) -> dict[str, Callable[[Any], object]]:
    """The controls come first, since the others are compared with them."""
    return {
        "resident": lambda model: None,
        "diffusers-blocks": lambda model: offload_groups(model, offload_type="block_level", num_blocks_per_group=1),
        "diffusers-leaves": lambda model: offload_groups(model, offload_type="leaf_level"),
        "streamed": lambda model: wt.compress(model, exact=True, offload=True),
        "packed": lambda model: wt.compress(model, all_weights=True),  # For the types other than BF16.
        "budget": lambda model: wt.compress(model, exact=True, memory=budget, offload=True),
    }


def build(dtype: torch.dtype, tiny: bool, blocks: list[int]) -> tuple[Any, dict[str, torch.Tensor]]:
    """The same model and inputs at every call."""
    torch.manual_seed(0)
    computed = torch.bfloat16 if dtype.itemsize == 1 else dtype
    shape = TINY if tiny else {"num_layers": blocks[0], "num_single_layers": blocks[1]}
    with torch.device("meta"):
        model = FluxTransformer2DModel(**shape).type(computed)
    for name, weight in model.to_empty(device=DEVICE).eval().named_parameters():
        # With the usual 0.02, half of FP8's values would be subnormal, and would shrink more than scaled weights do.
        weight.data.normal_(weight.dim() == 1 and name.endswith("weight"), 0.02 if dtype == computed else 0.25)
    if dtype != computed:
        apply_layerwise_casting(model, dtype, computed, skip_modules_pattern=("no layer",))
    side, words = (4, 8) if tiny else (64, 512)
    with DEVICE:
        places = torch.cartesian_prod(torch.arange(1), torch.arange(side), torch.arange(side)).float()
        inputs = {
            "hidden_states": torch.randn(1, side * side, 64, dtype=computed),
            "encoder_hidden_states": torch.randn(1, words, model.config.joint_attention_dim, dtype=computed),
            "pooled_projections": torch.randn(1, 768, dtype=computed),
            "timestep": torch.tensor([0.5], dtype=computed),
        }
        return model, inputs | {"img_ids": places, "txt_ids": torch.zeros(words, 3)}


class HostPeak(threading.Thread):
    """The most that the process's resident memory grows by, from now until `stop`."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._first = self._most = psutil.Process().memory_info().rss
        self._ended = threading.Event()
        self.start()

    def run(self) -> None:
        while not self._ended.wait(0.02):
            self._most = max(self._most, psutil.Process().memory_info().rss)

    def stop(self) -> int:
        self._ended.set()
        return self._most - self._first


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def bus_bytes_per_second() -> float:
    source = torch.ones(
        1 << 28 if DEVICE.type == "cuda" else 1 << 20, dtype=torch.uint8, pin_memory=DEVICE.type == "cuda"
    )
    target, start = source.to(DEVICE, copy=True), now()
    for _ in range(4):
        target.copy_(source, non_blocking=True)
    return 4 * source.nbytes / (now() - start)


@torch.no_grad()
def measure(dtype: torch.dtype, prepare: Callable[[Any], object], arguments: Any) -> tuple[Row, torch.Tensor]:
    model, inputs = build(dtype, arguments.tiny, arguments.blocks)
    host, start = HostPeak(), now()
    prepare(model)
    row: Row = {"prepare_seconds": round(now() - start, 1)}
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(2):  # Both libraries learn the order of the layers first.
        model(**inputs)
    times = [now()]
    for _ in range(arguments.steps):
        latents = model(**inputs).sample
        times.append(now())
    storages = {each._storage for each in model.parameters() if isinstance(each, wt.PackedTensor)}
    streamed_bytes = sum(each.nbytes for each in storages if each.is_streamed)
    if DEVICE.type == "cuda":  # diffusers' own weights.
        streamed_bytes += sum(each.nbytes for each in model.parameters() if each.is_cpu)
    ring_bytes = sum(feed.ring_bytes for feed in {each.route.feed for each in storages if each.route})
    row |= {
        "milliseconds": round(1000 * statistics.median(b - a for a, b in itertools.pairwise(times)), 1),
        "range": [round(1000 * pick(b - a for a, b in itertools.pairwise(times)), 1) for pick in (min, max)],
        "weight_bytes": wt.weight_bytes(model) - streamed_bytes + ring_bytes,
        "streamed_bytes": streamed_bytes,
        "ring_bytes": ring_bytes,
        "host_peak_bytes": host.stop(),
        "gpu_peak_bytes": torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else None,
    }
    return row, latents.cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--types", nargs="+", choices=TYPES, default=list(TYPES))
    add("--only", nargs="+", choices=contenders(""), help="the contenders beside the resident control")
    add("--budget", help="for the weights; by default 16GiB, or 4MB with --tiny")
    add("--blocks", nargs=2, type=int, default=[19, 38], help="the numbers of double and of single blocks")
    add("--steps", type=int, default=3)
    add("--tiny", action="store_true")
    add("--output", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    bus = bus_bytes_per_second()
    ways = contenders(arguments.budget or ("4MB" if arguments.tiny else "16GiB"))
    expected: dict[str, torch.Tensor] = {}
    for contender, name in itertools.product(ways, arguments.types):
        if contender not in ["resident", *(arguments.only or ways)] or (contender, name) == ("packed", "bf16"):
            continue
        row, latents = measure(TYPES[name], ways[contender], arguments)
        gc.collect()
        assert expected.setdefault(name, latents).isfinite().all()
        own = [each for each in rows if each["type"] == name] + [row := {"type": name, "contender": contender} | row]
        offloaded = [each["milliseconds"] for each in own if each["contender"].startswith("diffusers")]
        compared = {
            "transfer_milliseconds": round(1000 * row["streamed_bytes"] / bus, 1),
            "memory_of_resident": round(row["weight_bytes"] / own[0]["weight_bytes"], 3),
            "speed_of_resident": round(own[0]["milliseconds"] / row["milliseconds"], 3),
            "speed_of_diffusers": round(min(offloaded) / row["milliseconds"], 3) if offloaded else None,
            "same_bits": torch.equal(latents.view(torch.uint8), expected[name].view(torch.uint8)),
        }
        report(rows, row | compared)
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
