"""What loading a bundle takes in any library that builds a model on the meta device and then fills it."""

import enum
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from welter import _core
from welter._hub import BaseArgument
from welter._methods import METHOD
from welter.torch.files import StoredTensor, stored_tensors
from welter.torch.models import ModelPacker
from welter.torch.packer import Options
from welter.torch.sharding import is_sharded, local_part, sharded_like


class Method(str, enum.Enum):  # The libraries name their methods with members of an enumeration.
    WELTER = METHOD


@dataclass(frozen=True)
class WelterConfig(Options):
    """Pass as `quantization_config` to `from_pretrained` or `from_single_file`. The arguments are those of `compress`.

    With a bundle it sets how the weights are held. With an ordinary checkpoint it packs them as they load.
    `base` is a delta's base, if it is no longer where it was.
    """

    base: BaseArgument = None

    quant_method = Method.WELTER

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Any:
        """A downloaded `config.json` comes here too, so it may name neither a plan's file nor a base."""
        names = {field.name for field in fields(cls)} - {"plan", "base"}
        return cls(**{name: value for name, value in settings.items() if name in names})

    def to_dict(self) -> dict[str, Any]:
        """What the libraries may log, or send to the Hub with a request. It holds no path and no name."""
        return {"quant_method": METHOD, "layout": self.layout, "exact": self.exact}


class Loader:
    """Turns a checkpoint's tensors into a model's parameters, one at a time, so that the BF16 model never exists."""

    def __init__(
        self,
        model: nn.Module,
        files: Iterable[str | os.PathLike[str]],
        config: WelterConfig,
        device_map: Any,
        tied: Mapping[str, str] | None = None,
        prefix: str = "",
    ) -> None:
        """With a memory budget, this first reads and measures each matrix. The files' names may lack `prefix`."""
        self.model, self.packer = model, ModelPacker(model, config, tied)
        self.follow(device_map)
        paths = [file for file in files if Path(file).suffix == ".safetensors"]
        self.stored = stored_tensors(paths, config.base, lazily=False, download=True)

        in_files = self.stored

        def find(name: str) -> StoredTensor | None:
            return in_files.get(name) or in_files.get(name.removeprefix(f"{prefix}."))

        def read(name: str) -> Tensor | None:
            stored, placeholder = find(name), self.packer.selected[name].weight
            if stored is None or stored.shape != placeholder.shape:
                return None
            return stored.read(_first_gpu_or_cpu(device_map)).to(placeholder.dtype)

        if config.offload:
            self.packer.read_from(find)
        self.packer.measure(read)

    def follow(self, device_map: Any) -> None:
        """accelerate hooks each module of a model that is in several places, and hooked projections cannot merge."""
        places = set(device_map.values()) if isinstance(device_map, Mapping) else set()
        if len(places) > 1 or "disk" in places:
            self.packer.keep_apart()

    def convert(self, name: str, value: Tensor, placeholder: Tensor) -> Tensor:
        """`value` as the model should hold it. If the placeholder is sharded, `value` is this process's part."""
        if value.shape != (shape := local_part(placeholder).shape):
            raise _core.Error(
                f"{name} is {tuple(value.shape)} in the checkpoint, but the model's configuration makes it "
                f"{tuple(shape)}"
            )
        if name in self.packer.selected:
            value = self.packer.parameter_for(name, value)
        elif isinstance(placeholder, nn.Parameter) or is_sharded(placeholder):
            value = nn.Parameter(value, value.is_floating_point())
        return sharded_like(value, placeholder) if is_sharded(placeholder) else value


def _first_gpu_or_cpu(device_map: Any) -> torch.device:
    if isinstance(device_map, str):  # "auto" and its like, which are yet to be resolved.
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    places = (torch.device(place) for place in (device_map or {}).values() if place != "disk")
    return next((place for place in places if place.type == "cuda"), torch.device("cpu"))
