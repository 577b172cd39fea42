"""One model of `model.py`, in the process that holds it."""

import argparse
import gc
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config

import welter.torch as wt
from forced_plan import forced_plan
from llama import build, convert, llama_config
from llama_step import Replayer, Step
from welter import _core
from welter.torch.plans import multiplied_on

torch.set_grad_enabled(False)
torch._dynamo.config.recompile_limit = 64
torch._inductor.config.compile_threads = 1  # The processes already fill the cores.

_arguments: argparse.Namespace
_model: Any = None
_step: Any = None
_pool: Any = None
_tunings: dict[int, dict[str, Any]] = {}
_replayers: dict[str, Replayer] = {}
_plans = tempfile.TemporaryDirectory()
_tuned_plan = Path(_plans.name, "plan.json")


def load(name: str, arguments: argparse.Namespace, **overrides: int) -> None:
    global _arguments, _model
    unload()
    _arguments = arguments
    wt.use_plan(None, arguments.device)
    _model = build(llama_config(arguments.shape, **overrides), arguments.device, partial(convert, name))
    torch.cuda.empty_cache()


def unload() -> None:
    global _model, _step
    _model = _step = None
    _replayers.clear()
    gc.collect()  # Merged projections refer to each other.
    torch.cuda.empty_cache()


def fill_compiler_cache(name: str, arguments: argparse.Namespace, batch: int, length: int, attention: str) -> None:
    overrides = {"num_hidden_layers": 1} if arguments.compile == "layer" else {}
    if overrides and name != arguments.models[0]:  # What follows the layers is the same for every model.
        overrides["vocab_size"] = 1024
    load(name, arguments, **overrides)
    Step(_model, batch, length, arguments.compile, attention).run()
    unload()


def prepare(batch: int, length: int, attention: str) -> None:
    global _step, _pool
    _step = None
    _replayers.clear()
    gc.collect()  # The last step's cache must not count in this one's peak.
    torch.cuda.empty_cache()
    wt.use_plan(None, _arguments.device)
    _pool = torch.cuda.graph_pool_handle() if _arguments.device == "cuda" else None
    _step = Step(_model, batch, length, _arguments.compile, attention)
    _step.run()
    torch.cuda.empty_cache()


def tune(tokens: int) -> dict[str, Any]:
    """A plan is keyed by shapes, so the first few layers can stand for all, and each trial is that much shorter."""

    def step(tokens: int) -> None:
        _step.rewind()
        _step.run()

    if tokens not in _tunings:
        layers = _model.model.layers
        _model.model.layers = layers[: _arguments.tune_layers]
        try:
            report = wt.tune(
                _model, step, [tokens], seconds=_arguments.tune_seconds, plan=_tuned_plan, progress=lambda line: None
            )
        finally:
            _model.model.layers = layers
        _tunings[tokens] = {"seconds": round(report["seconds"], 1), **report["steps"][0]}
        torch.cuda.empty_cache()
    return _tunings[tokens]


def capture(plan: str, tokens: int) -> tuple[dict[str, int], Any]:
    """Returns the step's use of memory, and its logits."""
    wt.use_plan(_plan_named(plan, tokens), _arguments.device)
    memory = {"weight_bytes": wt.weight_bytes(_model), "cache_bytes": _step.cache_bytes}
    if _pool is not None:
        torch.cuda.reset_peak_memory_stats()
    _replayers[plan] = Replayer(_step, _pool)
    if _pool is not None:
        memory |= {"scratch_bytes": _scratch_bytes(tokens), "peak_bytes": torch.cuda.max_memory_allocated()}
    return memory, _replayers[plan].logits.numpy()


def _scratch_bytes(tokens: int) -> int:
    """The slots of the plan in use, and the most that one product takes beside them."""
    device = _model.device
    slots = beside = 0
    for storage in multiplied_on(device, _model):
        linear = storage.matrix.linear
        choice = linear.ahead(tokens)
        is_ahead = choice is not None
        first_step = _core.scratch_bytes(
            storage.info, (choice.schedule if choice else linear.schedule(tokens)).pipeline
        )
        in_all = max(first_step, linear.workspace_bytes(0, tokens, 0, 0) or 0)
        slots, beside = max(slots, 2 * first_step * is_ahead), max(beside, in_all - first_step * is_ahead)
    return slots + beside


def _plan_named(name: str, tokens: int) -> Any:
    if name in ("rule", "tuned"):
        return _tuned_plan if name == "tuned" else None
    pipeline, _, multiprocessors = name.partition(" ahead ")
    return forced_plan(_model, tokens, pipeline, int(multiprocessors or 0))


def milliseconds(plan: str) -> float:
    return _replayers[plan].milliseconds()


def profile() -> str:
    """The kernels of a layer's length from the middle of the step, and the step's last few."""
    _step.rewind()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        _replayers["rule"].time(2)
    on_gpu = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    kernels = sorted(on_gpu, key=lambda kernel: kernel.time_range.end)
    middle, per_layer = 3 * len(kernels) // 4, len(kernels) // (2 * _model.config.num_hidden_layers)
    lines = ["  took µs   added µs"]  # A kernel that starts early adds less than it takes.
    for index in [*range(middle, middle + per_layer + 1), *range(len(kernels))[-6:]]:
        span, before = kernels[index].time_range, kernels[index - 1].time_range
        lines.append(f"{span.elapsed_us():9.1f} {span.end - before.end:10.1f}  {kernels[index].name[:100]}")
    return "\n".join(lines)
