"""Every function of ComfyUI that Welter replaces for good, each with its reason. Other weights pass through them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import comfy.lora
import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.utils
import torch
from torch import Tensor

from welter import _core
from welter.integrations.comfyui.layers import decoded, open_file, packed_part, read
from welter.integrations.comfyui.rounding import cast_and_merge


def _cast_to(
    original: Any,
    weight: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    stream: Any = None,
    r: Tensor | None = None,
) -> Tensor:
    """ComfyUI fetches a weight with this for a product or a LoRA, and would have it decoded before it crosses the bus.

    Its own arithmetic then runs on the original values, so the outputs are its own.
    """
    if packed_part(weight) is None:
        return original(weight, dtype, device, non_blocking, copy, stream, r)
    return _fetch(weight, dtype, weight.device if device is None else torch.device(device), non_blocking, stream, r)


@torch.compiler.disable
def _fetch(weight: Tensor, dtype: Any, device: torch.device, non_blocking: bool, stream: Any, out: Any) -> Tensor:
    with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
        values = decoded(weight, device, non_blocking)
        return values.to(dtype=dtype) if out is None else out.copy_(values)


def _vram_aligned_size(original: Any, tensor: Any) -> int:
    """Without cudaMallocAsync, ComfyUI copies an offloaded layer into a buffer. A packed weight takes no part of it."""
    return original(_unless_packed(tensor))


def _interpret_gathered_like(original: Any, tensors: list[Any], gathered: Tensor) -> Any:
    return original([_unless_packed(tensor) for tensor in tensors], gathered)


def _prefetch_prepared_value(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """A merge makes one model's weights the patches of another. A packed one stays out of the buffer for patches."""
    return original(value, *args, **kwargs) if packed_part(value) is None else value


def _unless_packed(tensor: Any) -> Any:
    return tensor if packed_part(tensor) is None else None


def _fp8_linear(original: Any, layer: Any, input: Tensor) -> Any:
    """Under dynamic VRAM, ComfyUI multiplies in FP8 only if the file has the weight in FP8."""
    return None if getattr(layer, "welter_declines_fp8", False) else original(layer, input)


def _load_safetensors(original: Any, ckpt: str) -> Any:
    """With dynamic VRAM, ComfyUI's own loaders parse a file themselves. A packed LoRA or VAE would stop them."""
    if not _core.is_packed_file(ckpt):
        return original(ckpt)
    tensors, metadata = open_file(ckpt)
    return {name: read(tensor) for name, tensor in tensors.items()}, metadata or {}


def _wrap(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs)))


_wrap(comfy.model_management, "cast_to", _cast_to)
_wrap(comfy.ops, "cast_to", _cast_to)
_wrap(comfy.ops, "cast_bias_weight", cast_and_merge)
_wrap(comfy.ops, "fp8_linear", _fp8_linear)
_wrap(comfy.memory_management, "vram_aligned_size", _vram_aligned_size)
_wrap(comfy.memory_management, "interpret_gathered_like", _interpret_gathered_like)
_wrap(comfy.lora, "prefetch_prepared_value", _prefetch_prepared_value)
_wrap(comfy.utils, "load_safetensors", _load_safetensors)
