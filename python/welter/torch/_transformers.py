"""Loading bundles with `from_pretrained`, through transformers' registry of quantizers."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import MergeModulelist, WeightConverter, build_glob_alternation
from transformers.distributed.sharding_utils import DtensorShardOperation
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    AutoQuantizationConfig,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import MetalConfig, QuantizationConfigMixin

from welter import Error
from welter._hub import BaseArgument
from welter.torch._budget import resident_bytes
from welter.torch._deferred import defer
from welter.torch._files import StoredTensor
from welter.torch._loading import METHOD, Loader, finish_loading, other_quantization
from welter.torch.models import Options, compress
from welter.torch.sharding import check_sharding, is_sharded, local_part
from welter.torch.tensor import PackedTensor

AUTO_QUANTIZATION_CONFIG_MAPPING.pop(METHOD, None)  # The placeholder that imports this module.


# transformers lets the caller's configuration override a checkpoint's only for a fixed list of classes. This derives
# from the plainest of them for that reason alone, and inherits no behaviour.
@register_quantization_config(METHOD)
class WelterConfig(MetalConfig):
    """Pass as `quantization_config` to `from_pretrained`. The arguments are those of `compress`.

    With a bundle it sets how the weights are held. With an ordinary checkpoint it packs them as they load.
    `base` is a delta's base, if it is no longer where it was.
    """

    def __init__(
        self,
        layout: str = "auto",
        exact: bool = False,
        only: str | Iterable[str] | None = None,
        *,
        merge: bool = False,
        host_experts: bool = False,
        memory: int | str | None = None,
        plan: str | os.PathLike[str] | None = None,
        decode_ahead: bool = False,
        batch_invariant: bool = False,
        base: BaseArgument = None,
    ) -> None:
        self.quant_method, self.base = METHOD, base
        options = Options(layout, exact, only, merge, host_experts, memory, plan, decode_ahead, batch_invariant)
        self.__dict__.update(asdict(options))

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if other := other_quantization(config_dict.get("original")):
            config = AutoQuantizationConfig.from_dict(other)
        else:
            config = cls(**{name: config_dict[name] for name in asdict(Options()) if name in config_dict})
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def get_loading_attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in [*asdict(Options()), "base"]}

    def to_dict(self) -> dict[str, Any]:
        """What a saved model keeps. A budget, a plan and a base are for one machine."""
        options = QuantizationConfigMixin.to_dict(self)
        return {name: value for name, value in options.items() if name not in ("memory", "plan", "base")}


@register_quantizer(METHOD)
class WelterQuantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: WelterConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        options = quantization_config.get_loading_attributes()
        self.base = options.pop("base")
        self.options = Options(**options)
        self.was_asked = not kwargs.get("pre_quantized", True)
        # transformers sees a bundle's original tensors. Told that they are yet to be packed, it reads none ahead.
        self.pre_quantized = False
        self.device_map: Any = None
        self.loader: Loader | None = None
        self.model: Any = None  # While it loads.

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        self.device_map = device_map  # Called again with the final map, if this one is "auto".

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        check_sharding(model, self.options)
        inner = getattr(model.config.get_text_config(decoder=True), "quantization_config", None)
        if isinstance(inner, dict) and (other := other_quantization(inner)):  # Ours, one level up, would hide it.
            raise Error(
                f"this model's text part is quantised with {other.get('quant_method')!r}: to load it, delete "
                "`quantization_config` from its `AutoConfig`, and pass that as `config=`"
            )
        self.model = model
        self.loader = Loader(model, checkpoint_files or (), self.options, _first_gpu_or_cpu(self.device_map), self.base)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.loader.bytes_per_element(param_name, param) if self.loader else param.element_size()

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
        # Saving reverses these, and must meet the model's own.
        conversions = [entry.inner if isinstance(entry, _Converter) else entry for entry in model._weight_conversions]
        model._weight_conversions = [conversion for conversion in conversions if conversion is not None]
        self.loader = self.model = None
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        finish_loading(model, self.options, self.was_asked)
        if self.options.layout == "dense":
            self.unmark(model)
        if self.options.memory_bytes is not None and resident_bytes(model) > self.options.memory_bytes:
            compress(model, **asdict(self.options))  # Some weights could only be estimated, and were larger.
        return model

    def unmark(self, model: Any) -> None:
        """Has the model's configuration no longer ask for packing."""
        vars(model.config).pop("quantization_config", None)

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
        self.force_cpu = True  # `read` moves what transformers reads.
        self.inner = inner
        self.quantizer = _Uncopied(quantizer)
        self.device = torch.device("cpu")
        self.stored_shape: torch.Size | None = None

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (source_key, "welter") if self.inner is None else super().rename_source_key(source_key)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        stored = self.quantizer.value.loader.stored.get(source_key)
        self.stored_shape = None if stored is None else stored.shape
        placeholder = _placeholder(self.quantizer.value.model, target_key)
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
        quantizer = self.quantizer.value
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
                dtype = _dtype_of(model, name, placeholder)
                if is_for_disk:  # transformers writes it with safetensors.
                    values[name] = (tensor.to(dtype) if tensor.is_floating_point() else tensor).contiguous()
                    continue
                values[name] = quantizer.loader.convert(name, tensor, placeholder, dtype)
                if is_sharded(placeholder):
                    _install(model, name, values.pop(name), kwargs["loading_info"])
                continue
            # transformers skips this under a quantizer. It then refuses the model, or obeys `ignore_mismatched_sizes`.
            kwargs["loading_info"].missing_keys.discard(name)
            kwargs["loading_info"].mismatched_keys.add((name, tensor.shape, shape))
            del values[name]
        return values


class _Uncopied:
    """A reference that survives `deepcopy`: transformers copies a converter for each parameter."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Uncopied":
        return self


def _first_gpu_or_cpu(device_map: Any) -> Any:
    if isinstance(device_map, str):  # "auto" and its like, which are yet to be resolved.
        return "cuda" if torch.cuda.is_available() else "cpu"
    places = (place for place in (device_map or {}).values() if place != "disk")
    return next((place for place in places if torch.device(place).type == "cuda"), "cpu")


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
