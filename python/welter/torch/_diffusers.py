"""Loading a bundle's diffusers components, through diffusers' tables of quantizers."""

import enum
from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from welter import _core
from welter.torch._compress import Options, finish
from welter.torch._loading import METHOD, Loader, check_no_disk_offload, check_not_quantized


class _Method(str, enum.Enum):  # diffusers reads `.value`.
    WELTER = METHOD


class _Config(QuantizationConfigMixin):
    def __init__(self, original: dict[str, Any] | None = None, **stored: Any) -> None:
        check_not_quantized(original)
        self.quant_method = _Method.WELTER

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class _Quantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    loader: Loader

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        check_no_disk_offload(device_map)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self.files = checkpoint_files
        return [key for key in loaded_keys if key != _core.INDEX_TENSOR_NAME]

    def _process_model_before_weight_loading(self, model: Any, keep_in_fp32_modules: Any = None, **kwargs: Any) -> None:
        self.loader = Loader(model, self.files, Options())
        self.kept_in_fp32 = set(keep_in_fp32_modules or ())

    def check_if_quantized_param(self, model: Any, param_value: Tensor, param_name: str, *args: Any, **kw: Any) -> bool:
        return True

    def create_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, device: Any, *args: Any, dtype: Any = None
    ) -> None:
        stored = self.loader.stored.get(param_name)
        if stored is None and param_value.dtype == torch.uint8:
            raise _core.Error(f"diffusers renamed {param_name} from an old format: unpack the bundle and save it anew")
        value = param_value.to(device) if stored is None else stored.read(torch.device(device))

        module_name, _, attribute = param_name.rpartition(".")
        module = model.get_submodule(module_name)
        placeholder = getattr(module, attribute)
        dtype = torch.float32 if self.kept_in_fp32 & set(param_name.split(".")) else dtype or placeholder.dtype
        value = self.loader.convert(param_name, value, placeholder, dtype)
        if isinstance(placeholder, nn.Parameter) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, placeholder.requires_grad)
        setattr(module, attribute, value)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        finish(model, self.loader.options)
        del self.loader


AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = _Config
AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
