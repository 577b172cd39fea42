"""Everything of vLLM's and PyTorch's that the plugin replaces, because no extension point serves.

Each function is one patch, and its docstring gives the reason. Only the first is made in every process, and it changes
nothing by itself. Each imports what it needs, so that a name which vLLM has changed breaks only that patch.
"""

import ctypes
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from welter import _core


@functools.cache
def after_each_engine_config(action: Callable[[Any], None]) -> None:
    """vLLM shows no plugin an engine's config before it starts the workers, and the config names their class."""
    from vllm.config import VllmConfig

    complete = VllmConfig.__post_init__

    @functools.wraps(complete)
    def complete_and_act(engine: Any, *args: Any, **kwargs: Any) -> None:
        complete(engine, *args, **kwargs)
        action(engine)

    VllmConfig.__post_init__ = complete_and_act


@functools.cache
def read_original_headers() -> None:
    """vLLM reads safetensors headers without its loader, and in a bundle those do not give the original dtypes.

    GPTQ and AWQ find their layers by dtype, and a config without a dtype takes it from there.
    """
    from huggingface_hub import snapshot_download
    from vllm.transformers_utils.config import get_safetensors_params_metadata as read

    def read_originals(model: str, *, revision: str | None = None) -> dict[str, Any]:
        tensors = read(model, revision=revision)
        if _core.INDEX_TENSOR_NAME not in tensors:
            return tensors
        is_local = Path(model).exists()
        folder = model if is_local else snapshot_download(model, revision=revision, allow_patterns="*.safetensors")
        reader = _core.TensorReader.of_all(sorted(Path(folder).glob("*.safetensors")))
        return {entry.name: {"dtype": entry.dtype, "shape": entry.shape} for entry in reader.tensors()}

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("get_safetensors_params_metadata") is read:
            vars(module)["get_safetensors_params_metadata"] = read_originals


def reload_layer_by_layer() -> None:
    """From 0.35 on, a reload would by default write straight into a weight's memory. Only this variable prevents it."""
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def catch_whole_writes(layer: nn.Module) -> None:
    """Some models, such as gpt-oss, fill a stack of experts with `copy_` and not through its weight loader.

    The stack is on the meta device while it loads or reloads, so those values would be lost.
    """
    from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    def load_part_or_all(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        load = layer.weight_loader if args or kwargs else default_weight_loader
        return load(param, loaded_weight, *args, **kwargs)

    def copy_to(name: str) -> Callable[..., Tensor]:
        def copy_(layer: Any, values: Tensor, non_blocking: bool = False) -> Tensor:
            parameter = getattr(layer, name)
            if not parameter.is_meta:
                return Tensor.copy_(parameter, values, non_blocking)
            parameter.weight_loader = MethodType(load_part_or_all, layer)
            make_online_process_loader(layer, name)(parameter, values)
            return parameter

        return copy_

    for name, parameter in layer.named_parameters(recurse=False):
        # vLLM saves a parameter's attributes for reloading. It unbinds methods, so these do not keep the layer alive.
        parameter.copy_ = MethodType(copy_to(name), layer)  # type: ignore[method-assign]


@functools.cache
def guard_pool_snapshots() -> None:
    """PyTorch's snapshot of a memory pool drops a reference to the pool's number and to a flag.

    That crashes from pool 257 on, since Python never frees smaller numbers. Under sleep mode each slab that moves opens
    a pool, and vLLM takes a snapshot of each.
    """
    snapshot = torch.cuda.memory_snapshot

    @functools.wraps(snapshot)
    def guarded(mempool_id: tuple[int, int] | None = None, *args: Any, **kwargs: Any) -> Any:
        for dropped in (*(mempool_id or ()), True, False):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(dropped))
        return snapshot(mempool_id, *args, **kwargs)

    torch.cuda.memory_snapshot = guarded


@functools.cache
def wait_first_in_compiled_kernels() -> None:
    """Under PDL, Inductor's kernels wait only before they touch what the kernel just before them wrote.

    Our products let the next kernel start while they still read their input, whose memory Inductor may have given to
    that kernel. So each now waits first. It then lets our next product start at once, and not after its last load.
    """
    from torch._inductor import config
    from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
    from torch._inductor.utils import Placeholder

    define, head = TritonScheduling.define_kernel, re.compile(rf"^def {Placeholder.KERNEL_NAME!s}\(.*\):\n", re.M)
    opening = rf"\g<0>    {TritonKernel.GDC_WAIT}\n    {TritonKernel.GDC_LAUNCH}\n"

    @functools.wraps(define)
    def define_waiting(scheduling: Any, source: str, *args: Any, **kwargs: Any) -> Any:
        if config.triton.enable_pdl:
            source, heads = head.subn(opening, source)
            if not heads:
                raise _core.Error('this PyTorch needs "triton.enable_pdl": false in inductor_compile_config')
        return define(scheduling, source, *args, **kwargs)

    TritonScheduling.define_kernel = define_waiting  # type: ignore[method-assign,assignment]


@functools.cache
def after_each_init(layer_class: Any, action: Callable[[Any, Mapping[str, Any]], None]) -> None:
    """A registered backend would not do for the packed cache. It cannot leave single layers to vLLM's own choice, and
    the CPU platform, draft models and some others ignore it. `action` gets each new layer, and its arguments by name.
    """
    initialise, signature = layer_class.__init__, inspect.signature(layer_class.__init__)

    @functools.wraps(initialise)
    def initialise_and_act(layer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(layer, *args, **kwargs)
        given = signature.bind(layer, *args, **kwargs)
        given.apply_defaults()
        action(layer, given.arguments)

    layer_class.__init__ = initialise_and_act
