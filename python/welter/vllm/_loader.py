"""vLLM's default model loader, taught to read bundles. It leaves other models to vLLM."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

METHOD = "welter"
LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral")


def register() -> None:
    # A checkpoint cannot choose its loader, so this one stands in for the default. `register_model_loader` would warn
    # of that in every process, and would displace another plugin's.
    for name in LOAD_FORMATS:
        if _LOAD_FORMAT_TO_MODEL_LOADER.get(name) is DefaultModelLoader:
            _LOAD_FORMAT_TO_MODEL_LOADER[name] = BundleLoader


def reads_bundles(load_format: str) -> bool:
    return issubclass(_LOAD_FORMAT_TO_MODEL_LOADER.get(load_format, object), BundleLoader)


class BundleLoader(DefaultModelLoader):
    is_welter = False
    enable_weights_track: bool | None

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if model_config.quantization == METHOD:
            if self.enable_weights_track is None:  # vLLM looks for missing tensors only in unquantized models.
                self.enable_weights_track = True
            # Some models, such as Mamba 2, replace the weight loader through which vLLM sees that a layer is complete.
            for layer in model.modules():
                if getattr(getattr(layer, "quant_method", None), "uses_meta_device", False):
                    initialize_online_processing(layer)
        super().load_weights(model, model_config)

    def track_weights_loading(self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False) -> None:
        """A bundle holds the tensors of a BF16 checkpoint, and is judged as one."""
        super().track_weights_loading(model, loaded_weights, quantized and not self.is_welter)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        self.is_welter = model_config.quantization == METHOD
        return super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        if self.is_welter:
            _, files, are_safetensors, *_ = self._prepare_weights(
                source.model_or_path,
                source.subfolder,
                source.revision,
                source.fall_back_to_pt,
                source.allow_patterns_overrides,
            )
            if are_safetensors:
                self.counter_before_loading_weights = time.perf_counter()
                return _read(sorted(files), source.prefix)
        return super()._get_weights_iterator(source)


def _read(files: list[str], prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Matrices stay on disk until vLLM copies its slice of them, which it does once their layer is complete."""
    from welter.torch._deferred import defer  # Here, since every vLLM process imports this module.
    from welter.torch._files import stored_tensors

    for name, stored in stored_tensors(files).items():
        is_matrix = stored.dtype == torch.bfloat16 and len(stored.shape) > 1
        yield prefix + name, defer(stored) if is_matrix else stored.read(torch.device("cpu"))
