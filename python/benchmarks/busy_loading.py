"""Seconds to read a bundle from a warm page cache, on an idle machine and with a busy process on each core.

A fair scheduler leaves a reader half of each core, so a ratio of 2 is what sharing itself costs. Idle and busy runs
take turns, and each is given its median. Without `--model`, the model is random and has the layers of Llama 3.1 8B.
"""

import argparse
import gc
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import welter
import welter.torch as wt
from harness import Row, report, save
from llama import build, llama_config


@contextmanager
def busy_cores() -> Iterator[None]:
    spinners = []
    try:
        for core in os.sched_getaffinity(0):
            spinners.append(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            os.sched_setaffinity(spinners[-1].pid, {core})
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def seconds_for(load: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    loaded = load()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    del loaded
    return seconds


def compare(load: Callable[[], object], runs: int) -> Row:
    load()
    idle, busy = [], []
    for _ in range(runs):
        idle.append(seconds_for(load))
        with busy_cores():
            busy.append(seconds_for(load))
    idle_seconds, busy_seconds = statistics.median(idle), statistics.median(busy)
    ratio = round(busy_seconds / idle_seconds, 2)
    return {"idle_seconds": round(idle_seconds, 4), "busy_seconds": round(busy_seconds, 4), "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="the folder of a BF16 language model")
    parser.add_argument("--layers", type=int, default=2, help="of the random model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        original, bundle = arguments.model or Path(temporary, "model"), Path(temporary, "bundle")
        if arguments.model is None:
            config = llama_config("8b", num_hidden_layers=arguments.layers, vocab_size=8192)
            build(config, arguments.device, lambda _: None).save_pretrained(original)
        welter.pack(original, bundle)
        loads: dict[str, Callable[[], object]] = {
            "welter.verify": lambda: welter.verify(bundle),
            "welter.torch.load_file": lambda: wt.load_file(bundle, arguments.device),
            "from_pretrained": lambda: AutoModelForCausalLM.from_pretrained(bundle, device_map=arguments.device),
        }
        setting = {"device": arguments.device, "cores": len(os.sched_getaffinity(0))}
        rows: list[Row] = []
        for name, load in loads.items():
            report(rows, {"load": name, **setting, **compare(load, arguments.runs)})
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
