"""Rounding a model's weights as ComfyUI's own loader does under dynamic VRAM, its default on NVIDIA cards.

That loader merges a LoRA when a layer first runs, in the type that the layer computes in. That one call gets the
merged values as they are, and later calls get them rounded to the weight's type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.float
import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from torch import Tensor, nn

from welter.integrations.comfyui.layers import copied, pack_layer, replaced


class Unmerged(NamedTuple):
    """The LoRAs that a loaded weight or bias still lacks."""

    key: str
    apply: Callable[[Tensor], Tensor]


def classic_patcher(core: type, model: nn.Module, load_device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `core`, the class that ComfyUI would use, and marks the layers that it would load dynamically."""
    if core is not comfy.model_patcher.ModelPatcher and not comfy.model_management.is_device_cpu(load_device):
        vars(model)["welter_has_dynamic_layers"] = True
        for layer in model.modules():
            if hasattr(layer, "comfy_cast_weights"):
                vars(layer)["welter_is_dynamic"] = True
    return comfy.model_patcher.ModelPatcher(model, load_device, *args, **kwargs)


def unmerged_of(layer: nn.Module) -> dict[str, Unmerged]:
    """By the parameter's name."""
    return vars(layer).get("welter_unmerged", {})


def merge_at_first_use(layer: Any, name: str, unmerged: Unmerged) -> None:
    vars(layer).setdefault("welter_unmerged", {})[name] = unmerged
    layer.comfy_cast_weights = True


def cast_and_merge(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`comfy.ops.cast_bias_weight`, which gives a layer its weight and bias for one call."""
    unmerged = getattr(layer, "welter_unmerged", None)
    if not unmerged:
        return original(layer, *args, **kwargs)

    def functions(name: str) -> list[Callable[[Tensor], Tensor]]:
        later = getattr(layer, f"{name}_function")
        wants_rounded = kwargs.get("want_requant", False) and not later

        def merge(values: Tensor) -> Tensor:
            values = unmerged[name].apply(values.to(dtype=kwargs.get("compute_dtype")))
            rounded = _keep(layer, name, values)
            return rounded if wants_rounded else values

        return [merge, *later] if name in unmerged else later

    with replaced(layer, "weight_function", functions("weight")), replaced(layer, "bias_function", functions("bias")):
        return original(layer, *args, **kwargs)


def _keep(layer: Any, name: str, values: Tensor) -> Tensor:
    """Makes the merged values the layer's own, and returns them rounded."""
    old, seed = getattr(layer, name), comfy.utils.string_to_seed(unmerged_of(layer)[name].key.rpartition(".")[0])
    if hasattr(old, "requantize_from_float"):
        rounded = old.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed)
    else:
        rounded = comfy.float.stochastic_rounding(values, old.dtype, seed=seed)
    setattr(layer, name, nn.Parameter(copied(rounded.to(old.dtype), old.device), requires_grad=False))
    del unmerged_of(layer)[name]
    if hasattr(layer, "welter_options"):
        pack_layer(layer, layer.welter_options)
    return rounded
