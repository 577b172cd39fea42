"""What loading a bundle takes in any library that builds a model on the meta device and then fills it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from welter import _core
from welter._hub import BaseArgument
from welter.torch._budget import BYTES_PER_WEIGHT
from welter.torch._files import stored_tensors
from welter.torch.models import Options, adapt_module, finish, layouts_for, pack_for_slot, selected_slots
from welter.torch.sharding import is_sharded, local_part, sharded_like
from welter.torch.tensor import PackedTensor

METHOD = "welter"


def check_not_quantized(original: dict[str, Any] | None) -> None:
    """`original` is the `quantization_config` that a model had before it was packed."""
    if original and original.get("quant_method") != METHOD:
        raise _core.Error(
            f"this bundle holds a model quantised with {original.get('quant_method')!r}, which Welter stores but does "
            "not run: restore it with `welter unpack` and load that"
        )


def other_quantization(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """The settings of the method that a model is quantised with, from the `quantization_config` in its folder.

    Packing wraps them in its own. Their quantiser then loads the bundle, and is handed each tensor decoded.
    """
    while stored and stored.get("quant_method") == METHOD:
        stored = stored.get("original")
    return stored or None


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(local_part(weight), PackedTensor) for weight in model.parameters())


def finish_loading(model: Any, options: Options, was_asked: bool) -> None:
    """`was_asked` says that the caller asked for packing, and did not just open a bundle."""
    # The libraries refuse to cast or to evaluate a quantised model. A lossless one can do both.
    model.is_quantized = False
    del model.quantization_method
    finish(model, options, was_asked=was_asked)


class Loader:
    """Turns a checkpoint's tensors into a model's parameters, one at a time, so that the BF16 model never exists."""

    def __init__(
        self,
        model: nn.Module,
        files: Iterable[str | os.PathLike[str]],
        options: Options,
        device: str | int | torch.device = "cpu",
        base: BaseArgument = None,
    ) -> None:
        """With a memory budget, this first reads and measures each matrix on `device`."""
        self.options = options
        self.slots = selected_slots(model, options)
        self.stored = stored_tensors(
            [file for file in files if Path(file).suffix == ".safetensors"], base, lazily=False
        )
        for slot in self.slots.values():
            adapt_module(slot.module, options)

        def read(name: str) -> Tensor | None:
            stored = self.stored.get(name) or self.stored.get(
                name.removeprefix(f"{getattr(model, 'base_model_prefix', '')}.")
            )
            if stored is None or stored.shape != self.slots[name].weight.shape:
                return None
            return stored.read(torch.device(device)).bfloat16()

        self.layouts = layouts_for(model, self.slots, options, read, getattr(model, "all_tied_weights_keys", None))

    def bytes_per_element(self, name: str, placeholder: Tensor) -> float:
        if name not in self.slots or placeholder.dtype != torch.bfloat16:
            return placeholder.element_size()
        return 0 if self.slots[name].is_experts and self.options.host_experts else BYTES_PER_WEIGHT[self.layouts[name]]

    def convert(self, name: str, value: Tensor, placeholder: Tensor, dtype: torch.dtype) -> Tensor:
        """`value` as the model should hold it. Floating-point values become `dtype`.

        If the placeholder is sharded, `value` is this process's part.
        """
        if value.shape != (shape := local_part(placeholder).shape):
            raise _core.Error(
                f"{name} is {tuple(value.shape)} in the checkpoint, but the model's configuration makes it "
                f"{tuple(shape)}"
            )
        if value.is_floating_point():
            value = value.to(dtype)
        if name in self.slots:
            value = pack_for_slot(self.slots[name], value, self.options.with_layout(self.layouts[name]))
        elif is_sharded(placeholder):
            value = nn.Parameter(value, value.is_floating_point())
        return sharded_like(value, placeholder) if is_sharded(placeholder) else value
