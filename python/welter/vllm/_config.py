"""Which of vLLM's layers are packed, and how."""

from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from welter import Error
from welter.vllm._loader import LOAD_FORMATS, METHOD, reads_bundles


def register() -> None:
    register_quantization_config(METHOD)(WelterConfig)


class WelterConfig(QuantizationConfig):
    def __init__(self, is_bundle: bool = False) -> None:
        super().__init__()
        self.is_bundle = is_bundle
        self.packs_embedding = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WelterConfig":
        from welter.torch._loading import check_not_quantized  # Here, since every vLLM process imports this module.

        check_not_quantized(config.get("original"))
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
        from welter.vllm import _methods

        engine = get_current_vllm_config()
        self._check_loader(engine.load_config.load_format)
        layout = _layout_of(engine)
        if layout != "dense":
            _check_features(engine)
        return _methods.method_for(layer, prefix, layout, self, engine)

    def _check_loader(self, load_format: str) -> None:
        if self.is_bundle and load_format != "dummy" and not reads_bundles(load_format):
            raise Error(f"the loader for --load-format {load_format} cannot read a bundle: use one of {LOAD_FORMATS}")


def _layout_of(engine: Any) -> str:
    from welter.torch._linear import check_layout

    options = engine.additional_config.get(METHOD, {}) if isinstance(engine.additional_config, dict) else {}
    if not isinstance(options, dict) or options.keys() - {"layout"}:
        raise ValueError(f'--additional-config takes {{"welter": {{"layout": NAME}}}}, not {{"welter": {options!r}}}')
    layout = options.get("layout", "auto")
    check_layout(layout)
    return layout


def _check_features(engine: Any) -> None:
    features = {
        "--cpu-offload-gb": engine.offload_config.uva.cpu_offload_gb,
        "--offload-group-size": engine.offload_config.prefetch.offload_group_size,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,  # A product's order of sums depends on the token count.
    }
    for name, is_on in features.items():
        if is_on:
            raise Error(f'{name} does not work with packed weights: leave it out, or use the layout "dense"')
