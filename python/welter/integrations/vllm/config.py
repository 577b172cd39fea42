"""The quantization method "welter", which a bundle's config.json or `--quantization welter` chooses."""

from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from welter import Error
from welter._methods import METHOD, other_quantization


def register() -> None:
    register_quantization_config(METHOD)(WelterConfig)


class WelterConfig(QuantizationConfig):
    packs_embedding = False  # Whether the model has given this config to an embedding.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WelterConfig":
        if original := other_quantization(config):  # Welter's config parser would have handed it to that method.
            raise Error(
                f"this bundle holds a model quantised with {original.get('quant_method')!r}, which vLLM can read only "
                "with --config-format hf or mistral"
            )
        return cls()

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
        from welter.integrations.vllm.methods import method_for  # Here, since every vLLM process imports this module.

        return method_for(layer, self, get_current_vllm_config())
