"""Which of vLLM's layers are packed, and how."""

from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from welter import Error
from welter._methods import other_quantization
from welter.integrations.vllm._loader import METHOD, check_load_format


def register() -> None:
    register_quantization_config(METHOD)(WelterConfig)


class WelterConfig(QuantizationConfig):
    def __init__(self, is_bundle: bool = False) -> None:
        super().__init__()
        self.is_bundle = is_bundle
        self.packs_embedding = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WelterConfig":
        if other := other_quantization(config):
            raise Error(
                f"this bundle holds a model quantised with {other.get('quant_method')!r}, which Welter stores but does "
                "not run: restore it with `welter unpack` and load that"
            )
        return cls(is_bundle="format_version" in config)

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # A bundle of the last two loads, and stays dense.

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from welter.integrations.vllm._methods import method_for
        from welter.integrations.vllm._options import options_of

        engine = get_current_vllm_config()
        if self.is_bundle:
            check_load_format(engine.load_config.load_format)
        return method_for(layer, prefix, options_of(engine), self, engine)
