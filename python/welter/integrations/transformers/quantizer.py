"""Packing a model as `from_pretrained` loads it, through transformers' registries. Importing this registers it."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import MergeModulelist, WeightConverter, build_glob_alternation
from transformers.distributed.sharding_utils import DtensorShardOperation
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoQuantizationConfig, register_quantizer
from transformers.quantizers.base import HfQuantizer

from welter._methods import METHOD, other_quantization
from welter.torch.deferred import defer
from welter.torch.files import StoredTensor
from welter.torch.loading import Loader, WelterConfig
from welter.torch.models import compress
from welter.torch.sharding import check_sharding, is_sharded, local_part
from welter.torch.tensor import PackedTensor


class _StoredConfig(WelterConfig):
    """What a bundle's `config.json` asks for. A quantised model's own quantizer gets the decoded tensors."""

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Any:
        other = other_quantization(settings)
        return AutoQuantizationConfig.from_dict(other) if other else WelterConfig.from_dict(settings)


AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = _StoredConfig


@register_quantizer(METHOD)
class WelterQuantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    streams_to: Any = None  # The GPU that has taken the CPU's place in the device map.

    def __init__(self, quantization_config: WelterConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.was_asked = not kwargs.get("pre_quantized", True)
        # transformers sees a bundle's original tensors. Told that they are yet to be packed, it reads none ahead.
        self.pre_quantized = False
        self.device_map: Any = None
        self.loader: Loader | None = None

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        """A copy, since streaming changes it."""
        self.device_map = dict(device_map) if isinstance(device_map, Mapping) else device_map
        return self.device_map

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        self.device_map = device_map  # If this map is "auto", transformers calls again with the final one.
        if self.loader is not None:
            self._stream_from_cpu()
            self.loader.follow(device_map)

    def _stream_from_cpu(self) -> None:
        """accelerate would copy each layer that the map has on the CPU to the first GPU, when its turn has come."""
        places = self.device_map if isinstance(self.device_map, dict) else {}
        gpus = [place for place in places.values() if _is_gpu(place)]
        on_cpu = [name for name, place in places.items() if str(place) == "cpu"]
        if self.loader is None or not gpus or not on_cpu or "disk" in places.values():
            return
        parameters = self.loader.model.named_parameters(remove_duplicate=False)
        if self.loader.packer.stream([name for name, _ in parameters if str(get_device(places, name)) == "cpu"]):
            places.update(dict.fromkeys(on_cpu, gpus[0]))
            self.streams_to = gpus[0]

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        config, tied = self.quantization_config, getattr(model, "all_tied_weights_keys", None)
        check_sharding(model, config)
        self.loader = Loader(model, checkpoint_files or (), config, self.device_map, tied, model.base_model_prefix)
        self._stream_from_cpu()

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.loader.packer.bytes_per_element(param_name, param) if self.loader else param.element_size()

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """transformers passes `model` from 5.21 on."""
        if self.loader is None:  # An adapter is being loaded into a finished model.
            return weight_conversions
        wrapped = [
            _Converter(self, conversion) if isinstance(conversion, WeightConverter) else conversion
            for conversion in weight_conversions
        ]
        return [*wrapped, _Converter(self, None)]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        assert self.loader is not None
        # Saving reverses these conversions, so they must be the model's own again.
        conversions = [entry.inner if isinstance(entry, _Converter) else entry for entry in model._weight_conversions]
        model._weight_conversions = [conversion for conversion in conversions if conversion is not None]
        # transformers refuses to cast or to evaluate a model that it takes for quantised. A lossless one can do both.
        model.is_quantized = False
        del model.quantization_method, model.config.quantization_config
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        loader, self.loader = self.loader, None
        loader.packer.finish(self.was_asked)
        if self.streams_to is not None and not hasattr(model, "_hf_hook"):
            # With the map as it was given, accelerate would have moved the inputs.
            from accelerate.hooks import AlignDevicesHook, add_hook_to_module

            skipped = model._skip_keys_device_placement
            add_hook_to_module(model, AlignDevicesHook(self.streams_to, io_same_device=True, skip_keys=skipped))
            model.hf_device_map = self.device_map
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Saving decodes a shard at a time, which should not happen in the GPU's memory."""
        copies: dict[int, Tensor] = {}
        state = model.state_dict()
        for name, tensor in state.items():
            if isinstance(tensor, PackedTensor) and tensor.is_cuda:
                if tensor.data_ptr() not in copies:
                    copies[tensor.data_ptr()] = tensor.cpu()
                state[name] = copies[tensor.data_ptr()]
        return state, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        compress(model, layout="dense")
        return model if dtype == model.config.dtype else nn.Module.to(model, dtype)


class _Converter(WeightConverter):
    """Decodes a parameter's source tensors, runs the model's own conversion on them if it has one, and packs.

    With no `inner` conversion, it takes every key that no other converter does.
    """

    def __init__(self, quantizer: WelterQuantizer, inner: Any) -> None:
        if inner is None:
            super().__init__("welter", "welter", operations=[None])
        else:
            sources, targets = list(inner._original_source_patterns), list(inner._original_target_patterns)
            super().__init__(sources, targets, inner.operations)
            self.scope_prefix, self.base_model_prefix = inner.scope_prefix, inner.base_model_prefix
        self.force_cpu = True  # So transformers leaves what it reads on the CPU, and `read` moves it.
        self.inner = inner
        self.quantizer: Any = weakref.ref(quantizer)  # transformers deep-copies a converter for each parameter.
        self.device = torch.device("cpu")
        self.stored_shape: torch.Size | None = None

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (source_key, "welter") if self.inner is None else super().rename_source_key(source_key)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        stored = self.quantizer().loader.stored.get(source_key)
        self.stored_shape = None if stored is None else stored.shape
        placeholder = _placeholder(self.quantizer().loader.model, target_key)
        is_stacked = any(isinstance(operation, MergeModulelist) for operation in self.operations)
        index = len(self.collected_tensors.get(source_pattern, ())) if is_stacked else None

        def read() -> Tensor | None:
            if stored is None:
                value = future()
                return None if value is None else value.to(self.device)
            if placeholder is not None and is_sharded(placeholder):
                return _read_shard(stored, placeholder, index, self.device)
            return stored.read(self.device, transient=self.inner is not None)

        super().add_tensor(target_key, source_key, source_pattern, read)

    def convert(self, layer_name: str, model: Any = None, **kwargs: Any) -> dict[str, Tensor]:
        quantizer = self.quantizer()
        is_for_disk = get_device(quantizer.device_map, layer_name) == "disk"
        target = _placeholder(model, layer_name)
        if (
            is_for_disk
            and self.inner is None
            and isinstance(target, nn.Parameter)
            and self.stored_shape == target.shape
        ):
            # accelerate reads it from the checkpoint at every call, so there is no copy to write.
            kwargs["loading_info"].missing_keys.discard(layer_name)
            return {}
        if not is_for_disk and (self.inner is None or not self.inner.force_cpu):
            self.device = torch.device(get_device(quantizer.device_map, layer_name))
        if self.inner is None:
            values = {layer_name: self.materialize_tensors()["welter"][0]}
        else:
            values = super().convert(layer_name, model=model, **kwargs)

        for name, value in list(values.items()):
            placeholder = _placeholder(model, name)
            if placeholder is None:
                continue
            tensor = value[0] if isinstance(value, list) else value
            if tensor.shape == (shape := local_part(placeholder).shape):
                tensor = tensor.to(_dtype_of(model, name, placeholder)) if tensor.is_floating_point() else tensor
                if is_for_disk:  # transformers writes it with safetensors.
                    values[name] = tensor.contiguous()
                    continue
                values[name] = quantizer.loader.convert(name, tensor, placeholder)
                if is_sharded(placeholder):
                    _install(model, name, values.pop(name), kwargs["loading_info"])
                continue
            # transformers skips this under a quantizer. It then refuses the model, or obeys `ignore_mismatched_sizes`.
            kwargs["loading_info"].missing_keys.discard(name)
            kwargs["loading_info"].mismatched_keys.add((name, tensor.shape, shape))
            del values[name]
        return values


def _is_gpu(place: Any) -> bool:
    return isinstance(place, int) or str(place).startswith("cuda")


def _placeholder(model: Any, name: str) -> Tensor | None:
    try:
        return model.get_parameter_or_buffer(name)
    except AttributeError:
        return None


def _read_shard(stored: StoredTensor, placeholder: Tensor, index: int | None, device: torch.device) -> Tensor | None:
    """This rank's part, if any, of a parameter or of entry `index` of a stacked one."""
    part = DtensorShardOperation(placeholder).shard_tensor(defer(stored), index)
    # A slice of columns is copied, which frees the rest of its rows.
    return None if part is None else torch.empty(part.shape, dtype=part.dtype, device=device).copy_(part)


def _install(model: Any, name: str, parameter: Any, loading_info: Any) -> None:
    """Sets a sharded parameter. transformers would make it contiguous first, and so unpack it."""
    owner, _, attribute = name.rpartition(".")
    parameter._is_hf_initialized = True
    setattr(model.get_submodule(owner), attribute, parameter)
    loading_info.missing_keys.discard(name)


def _dtype_of(model: Any, name: str, placeholder: Tensor) -> torch.dtype:
    """The placeholder's dtype, unless the model asks to keep this tensor in FP32."""
    if plan := model._get_dtype_plan(model.config.dtype):
        pattern, globs, _ = build_glob_alternation(list(plan))
        if match := pattern.search(name):
            return plan[globs[match.lastgroup]]
    return placeholder.dtype
