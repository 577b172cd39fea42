"""Models that fill a stack of experts with `copy_`, as gpt-oss does, and not through its weight loader."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
from vllm.model_executor.model_loader.weight_utils import default_weight_loader


def catch_whole_writes(layer: nn.Module) -> None:
    """A parameter is on the meta device while it loads or reloads, where such a copy would be lost."""
    for name, parameter in layer.named_parameters(recurse=False):
        # vLLM keeps a parameter's attributes for reloading, and only as a method does one not keep the layer alive.
        parameter.copy_ = MethodType(_copy_to(name), layer)  # type: ignore[method-assign]


def _copy_to(name: str) -> Callable[..., Tensor]:
    def copy_(layer: Any, values: Tensor, non_blocking: bool = False) -> Tensor:
        parameter = getattr(layer, name)
        if not parameter.is_meta:
            return Tensor.copy_(parameter, values, non_blocking)
        parameter.weight_loader = MethodType(_load_part_or_all, layer)
        make_online_process_loader(layer, name)(parameter, values)
        return parameter

    return copy_


def _load_part_or_all(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    load = layer.weight_loader if args or kwargs else default_weight_loader
    return load(param, loaded_weight, *args, **kwargs)
