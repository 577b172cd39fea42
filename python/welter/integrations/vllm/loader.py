"""vLLM's model loaders, extended to pack a model and to read bundles. They treat other models as before."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.logger import suppress_logging
from vllm.model_executor.model_loader import (
    _LOAD_FORMAT_TO_MODEL_LOADER,
    BaseModelLoader,
    DefaultModelLoader,
    register_model_loader,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from welter import Error
from welter._methods import METHOD
from welter.integrations.vllm.methods import packed_layers
from welter.integrations.vllm.model import ModelPacker, prepare_engine
from welter.integrations.vllm.offload import in_place_of_vllm
from welter.integrations.vllm.parser import is_bundle
from welter.integrations.vllm.reading import read_checkpoint

BUNDLE_FORMATS = ("auto", "hf", "safetensors", "mistral")


@functools.cache
def register() -> None:
    """Every format keeps its name, because a draft model or a later reload may choose another than the engine's."""
    for name, base in list(_LOAD_FORMAT_TO_MODEL_LOADER.items()):
        mixin = BundleLoader if name in BUNDLE_FORMATS and issubclass(base, DefaultModelLoader) else PackingLoader
        with suppress_logging(logging.WARNING):  # vLLM would warn that each name is taken.
            register_model_loader(name)(type(base.__name__, (mixin, base), {}))


class PackingLoader(BaseModelLoader):
    """A quantization method sees one layer at a time. This shows Welter the whole model, whichever loader fills it."""

    _packer: ModelPacker | None = None

    def create_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        if is_asked := model_config.quantization == METHOD:
            prepare_engine(vllm_config)
        with in_place_of_vllm(vllm_config) if is_asked else contextlib.nullcontext():
            model = super().create_model(vllm_config, model_config, *args, **kwargs)
        # Some draft models take the target's quantization config, so their layers are Welter's whatever their own says.
        if is_asked or packed_layers(model):
            self._packer = ModelPacker(vllm_config, model)
        return model

    def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
        load_format = self.load_config.load_format
        if is_bundle(model_config) and load_format != "dummy" and not isinstance(self, BundleLoader):
            raise Error(f"the loader for --load-format {load_format} cannot read a bundle: use one of {BUNDLE_FORMATS}")
        model = super().load_model(vllm_config, model_config, *args, **kwargs)
        if self._packer is not None:
            self._packer.finish()
            self._packer = None  # vLLM keeps the loader, and may yet discard some of the model's layers.
        return model


class BundleLoader(PackingLoader, DefaultModelLoader):
    _is_packed = _is_bundle = False
    enable_weights_track: bool | None

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if model_config.quantization == METHOD and self.enable_weights_track is None:
            self.enable_weights_track = True  # By default vLLM looks for missing tensors only in unquantized models.
        # Some models, such as Mamba 2, replace the weight loader through which vLLM sees that a layer is complete.
        for layer in packed_layers(model).values():
            if layer.quant_method.uses_meta_device:
                initialize_online_processing(layer)
        super().load_weights(model, model_config)

    def track_weights_loading(self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False) -> None:
        """A packed model is filled from the tensors of a BF16 checkpoint, and is checked as an unquantized one."""
        super().track_weights_loading(model, loaded_weights, quantized and not self._is_packed)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        self._is_packed, self._is_bundle = model_config.quantization == METHOD, is_bundle(model_config)
        return super().get_all_weights(model_config, model)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Tensor]]:
        if self._is_packed or self._is_bundle:
            _, files, are_safetensors, *_ = self._prepare_weights(
                source.model_or_path,
                source.subfolder,
                source.revision,
                source.fall_back_to_pt,
                source.allow_patterns_overrides,
            )
            if are_safetensors:
                self.counter_before_loading_weights = time.perf_counter()
                return ((source.prefix + name, tensor) for name, tensor in read_checkpoint(sorted(files)))
        return super()._get_weights_iterator(source)
