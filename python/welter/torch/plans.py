"""Choosing the plan that products run with, and decoding ahead where it says so."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from welter import _core
from welter.torch import _ahead, native
from welter.torch.matrix import hooked
from welter.torch.native import scheduler_on
from welter.torch.sharding import local_part
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor

chosen_by_caller: set[int] = set()  # The GPUs that the caller has taken off their cached plan.


def use_plan(plan: str | os.PathLike[str] | _core.Plan | None, device: str | int | torch.device = "cuda") -> None:
    """Has every later product on a GPU, in any model, follow the plan in this file; with None, the built-in rule.

    Compiled code follows it too. A CUDA graph keeps the schedules that it was captured with.
    """
    device = torch.device(device)
    if device.type == "cuda" and torch.cuda.is_available():
        index = native.cuda_index(device)
        if isinstance(plan, str | os.PathLike):
            plan = _core.load_plan(index, plan, warnings.warn)
        scheduler_on(index).plan = _core.Plan() if plan is None else plan
        chosen_by_caller.add(index)
    elif isinstance(plan, str | os.PathLike):
        _core.read_plan(plan)
        warnings.warn(f"ignoring the plan {os.fspath(plan)!r}: only a GPU follows one", stacklevel=2)


@contextlib.contextmanager
def decoding_ahead(model: nn.Module) -> Iterator[None]:
    """Marks one pass through `model`, in which the plan may decode its matrices before their turn.

    Enter it inside a CUDA graph's capture, and outside compiled code.
    """
    gpu = next(_gpus_in_order(model), None) if _ahead.current.running is None else None
    if gpu is None or not scheduler_on(gpu.index).plan.decodes_ahead:
        yield
        return
    running = _ahead.current.running = _ahead.Pass(gpu, multiplied_on(gpu, model), scratch_room(model))
    try:
        with hooked(running.layer_for):
            yield
    finally:
        _ahead.current.running = None
        running.finish()


def follow_plan(
    model: nn.Module, plan: str | os.PathLike[str] | None, decode_ahead: bool, room_bytes: int | None
) -> None:
    """Applies the options of `compress` that concern plans. `room_bytes` is what a memory budget leaves."""
    gpus = gpus_of(model)
    if plan is not None:
        for device in gpus or [torch.device("cpu")]:
            use_plan(plan, device)
    for device in gpus:
        scheduler_on(device.index)  # So that a malformed cached plan fails now, and not in a product.

    model.__dict__.pop("_welter_room_bytes", None)
    if room_bytes is not None:
        model.__dict__["_welter_room_bytes"] = room_bytes
    for handle in model.__dict__.pop("_welter_hooks", ()):
        handle.remove()
    if decode_ahead:
        hooks = model.register_forward_pre_hook(_begin_pass), model.register_forward_hook(_end_pass, always_call=True)
        model.__dict__["_welter_hooks"] = hooks


def is_set_to_decode_ahead(model: nn.Module) -> bool:
    return "_welter_hooks" in model.__dict__


def scratch_room(model: nn.Module) -> int:
    room_bytes = getattr(model, "_welter_room_bytes", None)
    return _core.MOST_SCRATCH_BYTES if room_bytes is None else max(min(room_bytes, _core.MOST_SCRATCH_BYTES), 0)


def gpus_of(model: nn.Module) -> list[torch.device]:
    """The GPUs that hold its packed weights, in the order of the layers."""
    return list(dict.fromkeys(_gpus_in_order(model)))


def _gpus_in_order(model: nn.Module) -> Iterator[torch.device]:
    weights = map(local_part, model.parameters())
    return (weight.device for weight in weights if isinstance(weight, PackedTensor) and weight.is_cuda)


def multiplied_on(device: torch.device, model: nn.Module) -> list[Storage]:
    """The matrices that a plan applies to, in the order of the modules. Merged projections have one between them."""
    modules = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    weights: Iterator[Tensor | None] = (module._parameters.get("weight") for module in modules)
    storages = dict.fromkeys(weight._storage for weight in weights if isinstance(weight, PackedTensor))
    return [each for each in storages if each.device == device and each.packing.mode == "fast" and not each.is_streamed]


class _HookedPass(threading.local):
    def __init__(self) -> None:
        self.scope = contextlib.ExitStack()


_hooked = _HookedPass()


def _begin_pass(model: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _hooked.scope.close()  # Ctrl-C skips the hook that ends a pass.
        _hooked.scope.enter_context(decoding_ahead(model))


def _end_pass(model: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        _hooked.scope.close()
