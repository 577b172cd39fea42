"""Every function of another library that Welter replaces, each with its reason. Importing this module applies them.

It imports none of those libraries but PyTorch. Each of the others is taught once someone else has imported it, so the
order of imports does not matter. vLLM's patches are in its own package.
"""

import abc
import functools
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_any_only, tree_map_only

from welter._core import Error, finish_killed_saves
from welter._imports import when_imported
from welter._methods import is_mark, other_quantization, without_mark
from welter._versions import complaint
from welter.integrations.saving import save_pretrained
from welter.torch import readers
from welter.torch.loading import WelterConfig
from welter.torch.sharding import is_sharded, local_part
from welter.torch.tensor import PackedTensor
from welter.torch.training import thawed

# ---- Reading files. Neither safetensors nor `torch.load` has an extension point.


def _teach_safetensors(safetensors: Any) -> None:
    original = safetensors.safe_open

    class safe_open(abc.ABC):  # noqa: B024  It is a class so that annotations and `isinstance` still work.
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return readers.open_any(original, *args, **kwargs)

    safe_open.register(original)
    safe_open.register(readers.safe_open)
    _replace_everywhere(original, functools.update_wrapper(safe_open, original, updated=()))
    _replace_everywhere(safetensors.deserialize, _wrapped(safetensors.deserialize, readers.deserialize_any))


# ---- Opening a folder. A save that was killed among its renames is finished before a library reads the configuration
# or looks for shards, since it would otherwise mix the old model with the new one.


def _teach_cached_files(hub: Any) -> None:
    def cached_files(original: Any, path_or_repo_id: Any, *args: Any, **kwargs: Any) -> Any:
        finish_killed_saves(Path(str(path_or_repo_id), kwargs.get("subfolder") or ""))
        return original(path_or_repo_id, *args, **kwargs)

    if not complaint("transformers", sys.modules["transformers"].__version__):
        hub.cached_files = _wrapped(hub.cached_files, cached_files)


def _teach_load_config(owner: Any) -> None:
    def load_config(original: Any, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        finish_killed_saves(Path(str(pretrained_model_name_or_path), kwargs.get("subfolder") or ""))
        return original(cls, pretrained_model_name_or_path, *args, **kwargs)

    owner.load_config = classmethod(_wrapped(owner.load_config.__func__, load_config))


# ---- Writing packed weights


def _teach_safetensors_saving(module: Any) -> None:
    for save in (module.save, module.save_file):
        _replace_everywhere(save, _wrapped(save, _with_decoded_weights))


def _teach_hub(module: Any) -> None:
    """huggingface_hub measures a tensor subclass by the tensors inside it, of which ours has only a handle."""
    _replace_everywhere(module.save_torch_state_dict, _wrapped(module.save_torch_state_dict, _with_decoded_weights))
    for name, answer in {
        "get_torch_storage_size": lambda weight: weight.untyped_storage().nbytes(),
        "get_torch_storage_id": lambda weight: None if weight.is_meta else (weight.device, weight.data_ptr()),
    }.items():
        setattr(module, name, functools.singledispatch(getattr(module, name)))
        getattr(module, name).register(PackedTensor, answer)


def _with_decoded_weights(save: Any, *args: Any, **kwargs: Any) -> Any:
    """These savers read a tensor's memory. They get BF16 copies on the host, and one copy for weights that are tied."""
    copies: dict[object, torch.Tensor] = {}

    def decoded(weight: PackedTensor) -> torch.Tensor:
        key = weight.data_ptr(), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
        if key not in copies:
            copies[key] = weight.unpack().detach().cpu()
        return copies[key]

    if tree_any_only(PackedTensor, lambda _: True, (args, kwargs)):
        args, kwargs = tree_map_only(PackedTensor, decoded, (args, kwargs))
    return save(*args, **kwargs)


# ---- transformers


def _teach_transformers(modeling: Any) -> None:
    _teach_saving(modeling.PreTrainedModel)
    if _is_supported("transformers"):
        import_module("welter.integrations.transformers.layers")
        import_module("welter.integrations.transformers.quantizer")
        _replace_everywhere(modeling.get_hf_quantizer, _wrapped(modeling.get_hf_quantizer, _get_hf_quantizer))
        modeling.PreTrainedModel.hqq_quantized = _IsPacked()
        _wrap(modeling.PreTrainedModel, "resize_token_embeddings", _resize)


def _resize(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A resized table and head take the `requires_grad` of the old ones, which only packing may have frozen."""
    with thawed(model):
        return original(model, *args, **kwargs)


def _teach_trainer(module: Any) -> None:
    if _is_supported("transformers"):
        _wrap(module.Trainer, "_inner_training_loop", _train)  # `train` may build a new model before it calls this.


def _train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`Trainer` would leave out the weights that only packing has frozen, and train just the norms and biases."""
    parts = (local_part(weight) for weight in trainer.model.parameters() if is_sharded(weight))
    if any(isinstance(part, PackedTensor) for part in parts) and not getattr(trainer.model, "peft_config", None):
        raise Error("packed weights cannot train under tensor parallelism: add a PEFT adapter, or use layout='dense'")
    with thawed(trainer.model):
        return original(trainer, *args, **kwargs)


def _get_hf_quantizer(original: Any, config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers takes a bundle for quantised, and so refuses or ignores the caller's `quantization_config`.

    The mark stays only if nobody else chooses a quantizer: the caller, the model or the model's text part.
    """
    mark = getattr(config, "quantization_config", None)
    if is_mark(mark):
        config.__dict__ = without_mark(vars(config))
        parts = config, config.get_text_config(decoder=True)
        if quantization_config is None and not any(getattr(part, "quantization_config", None) for part in parts):
            config.quantization_config = mark
    return original(config, quantization_config, *args, **kwargs)


class _IsPacked:
    """PEFT's `prepare_model_for_kbit_training` casts every model to FP32, but for a fixed list of methods.

    This attribute puts a packed model on that list. Nothing else reads `hqq_quantized`, and a model can set its own.
    """

    def __get__(self, model: Any, owner: Any = None) -> bool:
        return model is not None and has_packed_weights(model)


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(local_part(weight), PackedTensor) for weight in model.parameters())


# ---- diffusers

_chosen_by_caller: ContextVar[Any] = ContextVar("chosen_by_caller", default=None)


def _teach_diffusers(modeling: Any) -> None:
    _teach_saving(modeling.ModelMixin)
    if _is_supported("diffusers"):
        import_module("welter.integrations.diffusers")
        _wrap(modeling.DiffusersAutoQuantizer, "merge_quantization_configs", _merge_quantization_configs)
        _wrap(modeling.DiffusersAutoQuantizer, "from_config", _quantizer_from_config)


def _merge_quantization_configs(original: Any, quantization_config: Any, quantization_config_from_args: Any) -> Any:
    """diffusers takes a bundle for quantised too, and so ignores the caller's `quantization_config`."""
    if other := other_quantization(quantization_config):
        return original(other, quantization_config_from_args)
    _chosen_by_caller.set(quantization_config_from_args)
    return quantization_config_from_args or WelterConfig.from_dict(quantization_config)


def _quantizer_from_config(original: Any, quantization_config: Any, **kwargs: Any) -> Any:
    """diffusers calls this next, and would tell the caller's quantizer that its work is already done."""
    if quantization_config is _chosen_by_caller.get():
        kwargs["pre_quantized"] = False
    _chosen_by_caller.set(None)
    return original(quantization_config, **kwargs)


def _offload_group(original: Any, group: Any) -> None:
    """diffusers writes a group with safetensors, and reads it back into the same parameters at every step."""
    for weight in group.tensor_to_key if group.offload_to_disk_path else ():
        if isinstance(weight, PackedTensor):
            torch.utils.swap_tensors(weight, nn.Parameter(weight.unpack(), requires_grad=False))
    original(group)


def _teach_group_offloading(module: Any) -> None:
    _wrap(module.ModuleGroup, "offload_", torch.compiler.disable(_offload_group))
    if hasattr(module, "_apply_to_inner_tensors"):  # Earlier releases call the weight's own methods.
        _wrap(module, "_apply_to_inner_tensors", _move_packed_bytes)


def _move_packed_bytes(original: Any, tensor: Any, fn: Any) -> Any:
    """diffusers moves a tensor subclass by moving the tensors inside it, of which ours has only a handle."""
    if not isinstance(tensor, PackedTensor):
        return original(tensor, fn)
    moved = tensor.with_bytes(fn)
    vars(moved)["_is_param"] = isinstance(tensor, nn.Parameter)  # diffusers swaps this into the parameter's place.
    return moved


def _teach_layerwise_casting(module: Any) -> None:
    """diffusers casts an FP8 layer up for each call and then down again, which would leave it unpacked."""

    def cast_up(original: Any, hook: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        held: list[tuple[Any, str, Any]] = [
            (part._parameters, name, weight)
            for part in layer.modules()
            for name, weight in part._parameters.items()
            if weight is not None
        ]
        narrow = [(parameters, name, weight) for parameters, name, weight in held if weight.dtype == hook.storage_dtype]
        packed = [(parameters, name, weight) for parameters, name, weight in narrow if isinstance(weight, PackedTensor)]
        # diffusers' two calls of `Module.to` take much of Python's time, so in inference a plain layer skips them.
        is_plain = len(narrow) == len(held) and not (layer._modules or layer._buffers or torch.is_grad_enabled())
        hook.is_bypassed = bool(packed) and is_plain
        hook.kept = narrow if hook.is_bypassed else packed
        for parameters, name, weight in hook.kept:
            is_packed = isinstance(weight, PackedTensor)
            values = weight.cast(hook.compute_dtype) if is_packed else weight.to(hook.compute_dtype)
            parameters[name] = nn.Parameter(values, weight.trainable if is_packed else weight.requires_grad)
        return (args, kwargs) if hook.is_bypassed else original(hook, layer, *args, **kwargs)

    def put_back(original: Any, hook: Any, layer: nn.Module, output: Any) -> Any:
        kept = vars(hook).pop("kept", ())
        for parameters, name, _ in kept:
            parameters[name] = None  # So that diffusers has nothing to cast down.
        try:
            return output if vars(hook).pop("is_bypassed", False) else original(hook, layer, output)
        finally:
            for parameters, name, weight in kept:
                parameters[name] = weight

    _wrap(module.LayerwiseCastingHook, "pre_forward", cast_up)
    _wrap(module.LayerwiseCastingHook, "post_forward", put_back)


# ---- All libraries


def _teach_saving(owner: Any) -> None:
    """No library has a hook that is told the folder, or that takes options such as `bundle=True`."""
    _wrap(owner, "save_pretrained", save_pretrained)


def _is_supported(library: str) -> bool:
    """A release that is out of range gets a warning and no error, since the program may not need it for a bundle."""
    if sentence := complaint(library, sys.modules[library].__version__):
        warnings.warn(sentence, stacklevel=1)
    return not sentence


def _wrapped(original: Any, patch: Callable[..., Any]) -> Any:
    """A function that looks like `original`, and calls `patch` with `original` as its first argument."""
    return functools.wraps(original)(lambda *args, **kwargs: patch(original, *args, **kwargs))


def _wrap(owner: Any, name: str, patch: Callable[..., Any]) -> None:
    wrapper = _wrapped(getattr(owner, name), patch)
    setattr(owner, name, staticmethod(wrapper) if isinstance(vars(owner).get(name), classmethod) else wrapper)


def _replace_everywhere(original: Any, replacement: Any) -> None:
    """Rebinds the name in its own module, and in each module that has already imported it."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load.
            names.update({name: replacement for name, value in list(names.items()) if value is original})


_replace_everywhere(torch.load, _wrapped(torch.load, readers.load_any))
when_imported("safetensors", _teach_safetensors)
when_imported("safetensors.torch", _teach_safetensors_saving)
when_imported("huggingface_hub.serialization._torch", _teach_hub)
when_imported("accelerate", lambda _: _is_supported("accelerate"))
when_imported("peft", lambda _: _is_supported("peft"))
when_imported("peft.peft_model", lambda module: _teach_saving(module.PeftModel))
when_imported("transformers.utils.hub", _teach_cached_files)
when_imported("transformers.modeling_utils", _teach_transformers)
when_imported("transformers.trainer", _teach_trainer)
when_imported("diffusers.configuration_utils", lambda module: _teach_load_config(module.ConfigMixin))
when_imported("diffusers.models.modeling_utils", _teach_diffusers)
when_imported("diffusers.pipelines.pipeline_utils", lambda module: _teach_saving(module.DiffusionPipeline))
when_imported("diffusers.hooks.group_offloading", _teach_group_offloading)
when_imported("diffusers.hooks.layerwise_casting", _teach_layerwise_casting)
