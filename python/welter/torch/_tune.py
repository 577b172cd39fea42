"""Tuning a real model: the native search, timing replays of the caller's step."""

import json
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from welter import _core
from welter.torch.matrix import Matrix, follows_bf16, hooked
from welter.torch.native import scheduler_on
from welter.torch.plans import chosen_by_caller, decoding_ahead, gpus_of, scratch_room
from welter.torch.tensor import PackedTensor

# A trial replays its step for about this long, and at least twice.
_TRIAL_SECONDS = 0.01
_MOST_REPLAYS = 50


def tune(
    model: nn.Module,
    step: Callable[[int], object],
    tokens: Iterable[int] = (1,),
    *,
    seconds: float = 240,
    plan: str | os.PathLike[str] | None = None,
    progress: Callable[[str], object] | None = None,
) -> dict[str, Any]:
    """Finds the schedules that make `step` fastest, saves the plan and uses it. Returns what `welter tune` prints.

    Args:
        model: A packed model on one GPU.
        step: Runs the model once on that many tokens in all. It is captured in CUDA graphs and replayed many times,
            so it must not wait for the GPU, nor run out of anything, such as room in a cache.
        seconds: The time limit, after one eager call of `step` for each count.
        plan: The file to add to; by default the cached plan, which later loads pick up.
        progress: Called with lines of text, which by default go to standard error.
    """
    gpus = gpus_of(model)
    if len(gpus) != 1:
        raise _core.Error(f"tuning needs a model whose packed weights are on one GPU, and these are on {len(gpus)}")
    modes = {each._storage.packing.mode for each in model.parameters() if isinstance(each, PackedTensor)}
    if "auto" in modes and follows_bf16(gpus[0]):
        warnings.warn(
            "no plan changes BF16's order of sums, which this model keeps: load it with exact=False to tune it",
            stacklevel=2,
        )
    return search(gpus[0].index, model, step, tokens, seconds, plan, scratch_room(model), progress or show)


def search(
    index: int,
    model: nn.Module,
    step: Callable[[int], object],
    tokens: Iterable[int],
    seconds: float,
    plan: str | os.PathLike[str] | None,
    scratch_bytes: int,
    progress: Callable[[str], object],
) -> dict[str, Any]:
    """`tune`, on the GPU of that index. Only `model`'s matrices may be decoded ahead."""
    scheduler = scheduler_on(index)
    before = scheduler.plan
    try:
        with torch.cuda.device(index), torch.no_grad(), _Timer(scheduler, model, step) as timer:
            steps = [(count, timer.warm_up(count)) for count in tokens]
            report = json.loads(_core.tune(steps, index, timer, plan, seconds, scratch_bytes, progress))
    finally:
        scheduler.plan = before
    scheduler.plan = _core.load_plan(index, plan, show)
    if plan is not None:
        chosen_by_caller.add(index)
    return report


def show(line: str) -> None:
    print(line, file=sys.stderr)


class _Timer:
    """Runs everything on a stream of its own, since the default one cannot be captured."""

    def __init__(self, scheduler: _core.Scheduler, model: nn.Module, step: Callable[[int], object]) -> None:
        self._scheduler, self._model, self._step = scheduler, model, step
        self._on_stream = torch.cuda.stream(torch.cuda.Stream())
        self._graph: torch.cuda.CUDAGraph | None = None

    def __enter__(self) -> "_Timer":
        torch.cuda.synchronize()
        self._on_stream.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._on_stream.__exit__(*error)
        torch.cuda.synchronize()

    def warm_up(self, tokens: int) -> list[_core.MatrixInfo]:
        """Lets the step compile, and returns the matrices that it multiplies by this many tokens."""
        if tokens < 1:
            raise ValueError(f"token counts must be positive, not {tokens}")
        self._scheduler.plan = _core.Plan()
        products: list[tuple[Matrix, int]] = []
        with hooked(lambda matrix, count, linear: products.append((matrix, count))):
            self._step(tokens)
        return [matrix.info for matrix, count in dict.fromkeys(products) if count == tokens and matrix.follows_plan]

    def __call__(self, plan: _core.Plan, tokens: int) -> float:
        self._scheduler.plan = plan
        # `torch.cuda.graph` would empty the allocator's cache each time. Each graph takes over the last one's memory.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(None if self._graph is None else self._graph.pool(), capture_error_mode="relaxed")
        try:
            with decoding_ahead(self._model):
                self._step(tokens)
        finally:
            graph.capture_end()
        self._graph = graph
        (first,) = _replay(graph, 1)  # The first replay also uploads the graph, so it is not counted.
        return statistics.median_low(_replay(graph, max(2, min(int(_TRIAL_SECONDS / first), _MOST_REPLAYS))))


def _replay(graph: torch.cuda.CUDAGraph, times: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]
