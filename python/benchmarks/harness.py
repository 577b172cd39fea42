"""What the PyTorch benchmarks share: weights, timing under CUDA graphs, processes, ports, and the results file."""

import json
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import welter
from welter import _core

Row = dict[str, object]


def gaussian(*shape: int, device: str = "cuda") -> torch.Tensor:
    return torch.randn(shape, device=device).mul_(0.02).bfloat16()


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference, as a share of the expected norm."""
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def time_interleaved(contenders: dict[str, Sequence[Callable[[], object]]], replays: int = 21) -> dict[str, float]:
    """Median microseconds a call. A contender's calls, each on its own weights, are captured as one graph."""
    graphs = {}
    for name, calls in contenders.items():
        for call in calls:
            call()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for call in calls:
                call()

    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(replays):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # Keeps the GPU busy while the timed replay is being launched.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples[name].append(1000 * start.elapsed_time(end) / len(contenders[name]))
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


class Stopwatch:
    """A streamer for `generate` that notes when it is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def spawned(count: int) -> ProcessPoolExecutor:
    """A pool of new processes. A forked one could not use CUDA once its parent has."""
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def reserve_port() -> socket.socket:
    """vLLM takes many seconds to bind its port. While this socket is open, Linux offers that port to nobody else."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def report(rows: list[Row], row: Row) -> None:
    rows.append(row)
    print(json.dumps(row), flush=True)


def save(rows: list[Row], output: Path | None) -> None:
    if output is not None:
        device = _core.gpu_name(0) if torch.cuda.is_available() else "CPU"
        run = {"command": sys.argv, "device": device, "torch": torch.__version__, "welter": welter.__version__}
        lines = ",\n".join(map(json.dumps, rows))
        output.write_text(f'{{"run": {json.dumps(run)}, "rows": [\n{lines}\n]}}\n')
