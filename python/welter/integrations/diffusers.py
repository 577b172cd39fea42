"""Packing a diffusers model as it loads, through diffusers' tables of quantizers. Importing this registers it."""

import sys
import weakref
from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from welter._methods import METHOD, without_mark
from welter.torch.deferred import DeferredTensor
from welter.torch.loading import Loader, WelterConfig
from welter.torch.models import compress
from welter.torch.readers import deferring_for


class WelterQuantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    files: tuple[str, ...] = ()

    def update_device_map(self, device_map: Any) -> Any:
        """`from_pretrained` calls this before it reads a shard, all of whose tensors it would decode at once."""
        deferring_for.set(weakref.ref(self))
        return device_map

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        if hasattr(self, "loader"):  # This is diffusers' second call, which has the final map.
            self.loader.follow(device_map)

    def get_cuda_warm_up_factor(self) -> int:
        """diffusers starts by allocating this fraction of the model on the GPU, which may be more than a budget."""
        return sys.maxsize if self.quantization_config.offload else super().get_cuda_warm_up_factor()

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self.files = tuple(checkpoint_files)
        return loaded_keys

    def _process_model_before_weight_loading(self, model: Any, device_map: Any = None, **kwargs: Any) -> None:
        self.loader = Loader(model, self.files, self.quantization_config, device_map)

    def check_if_quantized_param(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def create_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, device: Any, *args: Any, **kwargs: Any
    ) -> None:
        place = torch.device(device)
        value = param_value.read(place) if isinstance(param_value, DeferredTensor) else param_value.to(place)
        module_name, _, attribute = param_name.rpartition(".")
        module = model.get_submodule(module_name)
        setattr(module, attribute, self.loader.convert(param_name, value, getattr(module, attribute)))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        deferring_for.set(lambda: None)
        # diffusers refuses to cast a model that it takes for quantised. A lossless one can be cast.
        model.is_quantized = False
        del model.quantization_method
        model._internal_dict = type(model.config)(without_mark(model.config))
        # `from_single_file` names no files, and calls every checkpoint quantised.
        self.loader.packer.finish(was_asked=not (self.pre_quantized and self.files))
        del self.loader

    def _dequantize(self, model: Any) -> Any:
        return compress(model, layout="dense")


AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = WelterConfig
AUTO_QUANTIZER_MAPPING[METHOD] = WelterQuantizer
