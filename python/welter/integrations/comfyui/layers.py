"""Packing the layers of a model while ComfyUI fills them from a file, and decoding them for use.

A layer is any module that ComfyUI can cast and offload, which it marks with `comfy_cast_weights`. So no architecture
is named here.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import transform_subclass

from welter.torch.deferred import DeferredTensor, defer
from welter.torch.files import stored_tensors
from welter.torch.packer import Options, Packer, Weight
from welter.torch.readers import safe_open
from welter.torch.tensor import PackedTensor

CPU = torch.device("cpu")
_VALUES = "_qdata"  # Where a quantised tensor of ComfyUI's keeps its values, beside their scale.
_MOST_STATIC_BYTES = 16 * 1024  # Dynamic VRAM loads a layer of this size or less in the classic way.


def open_file(path: str) -> tuple[dict[str, Tensor], dict[str, str] | None]:
    """A packed or ordinary safetensors file's tensors and metadata. Matrices stay on disk until they are used."""
    stored = stored_tensors([path], lazily=False)
    tensors = {name: defer(each) if len(each.shape) > 1 else each.read(CPU) for name, each in sorted(stored.items())}
    return tensors, safe_open(path).metadata()


def read(tensor: Any) -> Any:
    return tensor.read(CPU) if isinstance(tensor, DeferredTensor) else tensor


@contextlib.contextmanager
def packing(layout: str) -> Iterator[None]:
    """Meanwhile, `load_state_dict` packs each layer as soon as it has filled it.

    ComfyUI builds a model and fills it in one call. Until a layer is filled, its memory is reserved but not touched.
    """
    options, original = Options(layout, exact=True, all_weights=True), nn.Module.load_state_dict

    def load_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer in model.modules():
                # ComfyUI's quantised layers take their weight before PyTorch's hooks would run.
                vars(layer)["_load_from_state_dict"] = functools.partial(_fill, layer, options)
                stack.callback(vars(layer).pop, "_load_from_state_dict")
            return original(model, *args, **kwargs)

    with replaced(nn.Module, "load_state_dict", load_state_dict):
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def pack_layer(layer: Any, options: Options) -> None:
    """Packs `layer.weight`, unless that gains nothing."""
    weight = layer._parameters.get("weight")
    if weight is None or weight.dim() < 2 or packed_part(weight) is not None:
        return

    def pack(name: str, values: Tensor) -> Tensor:
        kind = Weight(values.shape, is_matrix=values.dim() == 2)
        return Packer(options, {name: kind}).pack(name, values)[name].detach() if name == _VALUES else values

    if packed_part(packed := _map_parts(pack, weight.detach())) is not None:
        layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.welter_options = options
        layer.comfy_cast_weights = True  # The layer then asks `cast_to` for its weight, which decodes it.


def packed_part(weight: Any) -> PackedTensor | None:
    """The weight if it is packed, or the packed values inside it if ComfyUI has wrapped them with their scale."""
    values = getattr(weight, _VALUES, weight)
    return values if isinstance(values, PackedTensor) else None


def copied(weight: Tensor, device: torch.device) -> Tensor:
    """A copy on `device` that is as packed, and as quantised, as the weight is."""
    return _map_parts(lambda _, part: part.to(device, copy=True), weight.detach())


def decoded(weight: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    """A copy of the weight on `device`, as it was before packing. It travels packed, on the current stream."""

    def decode(name: str, part: Tensor) -> Tensor:
        # A CPU would decode bytes that have not arrived.
        moved = part.to(device, non_blocking=non_blocking and device.type == "cuda")
        return moved._values() if isinstance(moved, PackedTensor) else moved  # `unpack` would lose the strides.

    return _map_parts(decode, weight)


def _fill(layer: nn.Module, options: Options, tensors: dict[str, Any], prefix: str, *args: Any) -> None:
    """Every module gets its tensors read, since some keep the ones that they are given."""
    own = [name for name in tensors if name.startswith(prefix) and "." not in name[len(prefix) :]]
    tensors.update({name: read(tensors[name]) for name in own})  # PyTorch makes this dictionary for the layer alone.
    if getattr(layer, "welter_is_dynamic", False) and own:
        _fill_as_dynamic_vram(layer, {name[len(prefix) :]: tensors[name] for name in own})
    type(layer)._load_from_state_dict(layer, tensors, prefix, *args)
    # Decoding a table whole to look up a few rows would take more memory than packing it saves.
    if f"{prefix}weight" in own and hasattr(layer, "comfy_cast_weights") and not isinstance(layer, nn.Embedding):
        pack_layer(layer, options)
        # malloc would keep the pages of each original weight, so the process would end up larger than with all of them.
        ctypes.CDLL(None).malloc_trim(0)


def _fill_as_dynamic_vram(layer: Any, tensors: dict[str, Tensor]) -> None:
    """Dynamic VRAM holds the file's own tensors, and casts only those of large layers to the model's type."""
    layer.comfy_cast_weights = True
    layer.welter_file_dtype = getattr(tensors.get("weight"), "dtype", None)
    if sum(each.nbytes for each in tensors.values()) > _MOST_STATIC_BYTES:
        return
    layer.welter_is_dynamic = False
    for name, parameter in layer.named_parameters(recurse=False):
        if name in tensors and tensors[name].is_floating_point():
            parameter.data = parameter.data.to(tensors[name].dtype)


def _map_parts(change: Callable[[str, Tensor], Tensor], weight: Tensor) -> Tensor:
    return transform_subclass(weight, change) if hasattr(weight, _VALUES) else change(_VALUES, weight)
