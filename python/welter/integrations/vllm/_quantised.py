"""Bundles of FP8, GPTQ, AWQ and other quantised models. vLLM sees them as they were, and runs its own method."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.transformers_utils import config as configs

from welter import _core
from welter._methods import other_quantization
from welter.integrations.vllm._loader import METHOD, QUANTISED_MARK


@functools.cache
def register() -> None:
    # vLLM chooses a model's method, and more besides, as soon as it has parsed the config.
    configs.HFConfigParser.parse = functools.partialmethod(_parse, configs.HFConfigParser.parse)


def _parse(parser: Any, parse: Callable[..., Any], model: str | Path, *args: Any, **kwargs: Any) -> Any:
    values, config = parse(parser, model, *args, **kwargs)
    stored = values.get("quantization_config")
    if not isinstance(stored, dict) or stored.get("quant_method") != METHOD or "format_version" not in stored:
        return values, config
    original = other_quantization(stored)
    if original or _has_settings_elsewhere(model, config, kwargs.get("revision")):
        del values["quantization_config"], config.quantization_config
        if original:
            values["quantization_config"] = config.quantization_config = original
        setattr(config, QUANTISED_MARK, True)
        _show_original_headers()
    return values, config


def _has_settings_elsewhere(model: str | Path, config: Any, revision: str | None) -> bool:
    text_config = config.get_text_config()
    return (
        (text_config is not config and getattr(text_config, "quantization_config", None) is not None)
        or getattr(config, "compression_config", None) is not None
        or configs.file_or_path_exists(model, "hf_quant_config.json", revision)
    )


@functools.cache
def _show_original_headers() -> None:
    """GPTQ and AWQ tell their layers by the dtypes in the files' headers, where every packed tensor is U8."""
    read = configs.get_safetensors_params_metadata

    def read_originals(model: str, *, revision: str | None = None) -> dict[str, Any]:
        tensors = read(model, revision=revision)
        if _core.INDEX_TENSOR_NAME not in tensors:
            return tensors
        from huggingface_hub import snapshot_download

        is_local = Path(model).exists()
        folder = model if is_local else snapshot_download(model, revision=revision, allow_patterns="*.safetensors")
        reader = _core.TensorReader.of_all(sorted(Path(folder).glob("*.safetensors")))
        return {entry.name: {"dtype": entry.dtype, "shape": entry.shape} for entry in reader.tensors()}

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("get_safetensors_params_metadata") is read:
            vars(module)["get_safetensors_params_metadata"] = read_originals
