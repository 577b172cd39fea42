"""vLLM's default model loader, taught to read bundles. It leaves other models to vLLM."""

import functools
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, BaseModelLoader, DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from welter import Error

METHOD = "welter"
LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral")
QUANTISED_MARK = "is_welter_bundle"  # On the config of a bundle whose model has a method of its own.


@functools.cache
def register() -> None:
    # A checkpoint cannot choose its loader, so this one stands in for the default. `register_model_loader` would warn
    # of that in every process, and would displace another plugin's.
    for name in LOAD_FORMATS:
        if _LOAD_FORMAT_TO_MODEL_LOADER.get(name) is DefaultModelLoader:
            _LOAD_FORMAT_TO_MODEL_LOADER[name] = BundleLoader
    BaseModelLoader.load_model = functools.partialmethod(_load_model, BaseModelLoader.load_model)


def _load_model(loader: Any, load_model: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """A quantization method sees one layer at a time. This shows Welter the whole model, whichever loader fills it."""
    if getattr(model_config.hf_config, QUANTISED_MARK, False):
        check_load_format(loader.load_config.load_format)
    if model_config.quantization != METHOD:
        return load_model(loader, vllm_config, model_config, *args, **kwargs)
    from welter.integrations.vllm._model import Packer  # Here, since every vLLM process imports this module.

    packer, create_model = Packer(vllm_config), loader.create_model
    loader.create_model = lambda *args, **kwargs: packer.adopt(create_model(*args, **kwargs))
    try:
        model = load_model(loader, vllm_config, model_config, *args, **kwargs)
    finally:
        del loader.create_model
    packer.finish(model)
    return model


def check_load_format(load_format: str) -> None:
    if load_format != "dummy" and not issubclass(_LOAD_FORMAT_TO_MODEL_LOADER.get(load_format, object), BundleLoader):
        raise Error(f"the loader for --load-format {load_format} cannot read a bundle: use one of {LOAD_FORMATS}")


class BundleLoader(DefaultModelLoader):
    is_welter = is_quantised_bundle = False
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
        self.is_quantised_bundle = getattr(model_config.hf_config, QUANTISED_MARK, False)
        return super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        if self.is_welter or self.is_quantised_bundle:
            _, files, are_safetensors, *_ = self._prepare_weights(
                source.model_or_path,
                source.subfolder,
                source.revision,
                source.fall_back_to_pt,
                source.allow_patterns_overrides,
            )
            if are_safetensors:
                from welter.integrations.vllm._reading import read_checkpoint

                self.counter_before_loading_weights = time.perf_counter()
                return ((source.prefix + name, tensor) for name, tensor in read_checkpoint(sorted(files)))
        return super()._get_weights_iterator(source)
