"""Loading a bundle's diffusers components, through diffusers' tables of quantizers."""

import enum
import weakref
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING, DiffusersAutoQuantizer
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from welter.torch._deferred import DeferredTensor
from welter.torch._loading import METHOD, Loader, finish_loading, other_quantization
from welter.torch._safe_open import deferring_for
from welter.torch.models import Options, compress


class _Method(str, enum.Enum):  # diffusers reads `.value`.
    WELTER = METHOD


class _Config(QuantizationConfigMixin):
    def __init__(self, **stored: Any) -> None:
        self.quant_method = _Method.WELTER

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        other = other_quantization(config_dict)
        return DiffusersAutoQuantizer.from_dict(other) if other else super().from_dict(config_dict, *args, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class _Quantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    loader: Loader

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        deferring_for.set(weakref.ref(self))  # diffusers reads a whole shard at once.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.loader = Loader(model, (), Options())

    def check_if_quantized_param(self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kw: Any) -> bool:
        return True

    def create_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, device: Any, *args: Any, **kwargs: Any
    ) -> None:
        place = torch.device(device)
        value = param_value.read(place) if isinstance(param_value, DeferredTensor) else param_value.to(place)
        module_name, _, attribute = param_name.rpartition(".")
        module = model.get_submodule(module_name)
        placeholder = getattr(module, attribute)
        value = self.loader.convert(param_name, value, placeholder, value.dtype)  # diffusers has cast it.
        if isinstance(placeholder, nn.Parameter) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, placeholder.requires_grad)
        setattr(module, attribute, value)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        deferring_for.set(None)
        finish_loading(model, self.loader.options, was_asked=False)
        del self.loader

    def _dequantize(self, model: Any) -> Any:
        self.unmark(model)
        return compress(model, layout="dense")

    def unmark(self, model: Any) -> None:
        """Has the model's configuration no longer ask for packing."""
        ours = ("quantization_config", "_pre_quantization_dtype")
        model._internal_dict = FrozenDict({name: value for name, value in model.config.items() if name not in ours})


AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = _Config
AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
