"""Recognising a bundle as vLLM parses its config, which is when vLLM chooses a model's dtype and quantization method.

A bundle of an FP8, GPTQ, AWQ or other quantised model gets its original settings back, so vLLM runs its own method.
"""

import logging
from pathlib import Path
from typing import Any

from vllm.logger import suppress_logging
from vllm.transformers_utils.config import file_or_path_exists, get_config_parser, register_config_parser

from welter._methods import is_mark, other_quantization
from welter.integrations.vllm import patches

_BUNDLE_FLAG = "is_welter_bundle"  # An attribute of the parsed config.


def register() -> None:
    """A model cannot choose its parser, so this extends the two that vLLM chooses between."""
    for name in ("hf", "mistral"):
        base = type(get_config_parser(name))
        add, parser = register_config_parser(name), type(base.__name__, (_BundleParser, base), {})
        with suppress_logging(logging.WARNING):  # vLLM would warn in every process that the name is taken.
            add(parser)


def models_of(engine: Any) -> list[Any]:
    """The configs of the model and of its draft model, as far as the engine has them."""
    draft = getattr(getattr(engine, "speculative_config", None), "draft_model_config", None)
    return [model for model in (getattr(engine, "model_config", None), draft) if model is not None]


def is_bundle(model_config: Any) -> bool:
    return getattr(getattr(model_config, "hf_config", None), _BUNDLE_FLAG, False)


class _BundleParser:
    def parse(self, *args: Any, **kwargs: Any) -> Any:
        parse = super().parse  # type: ignore[misc]
        parsed = parse(*args, **kwargs)
        stored = _stored_settings(parsed)
        if not is_mark(stored) or "format_version" not in stored:
            return parsed

        values, config = parsed
        original = other_quantization(stored)
        is_quantised = original or _has_settings_elsewhere(config, *args, **kwargs)
        # Without a dtype in the config, vLLM takes it from the headers. Mistral's parser has done so already.
        if is_quantised or values.get("dtype", values.get("torch_dtype")) not in ("bfloat16", "float16", "float32"):
            patches.read_original_headers()
            values, config = parse(*args, **kwargs)
        if is_quantised:
            del values["quantization_config"], config.quantization_config
        if original:
            values["quantization_config"] = config.quantization_config = original
        setattr(config, _BUNDLE_FLAG, True)
        return values, config


def _stored_settings(parsed: Any) -> dict[str, Any]:
    """The `quantization_config` in what a parser returns. This runs for every model, so it assumes little."""
    match parsed:
        case ({"quantization_config": dict() as stored}, _):
            return stored
    return {}


def _has_settings_elsewhere(config: Any, model: str | Path, *_: Any, revision: str | None = None, **__: Any) -> bool:
    """Some quantization methods keep their settings outside the top-level `quantization_config`."""
    text_config = config.get_text_config()
    return (
        (text_config is not config and getattr(text_config, "quantization_config", None) is not None)
        or getattr(config, "compression_config", None) is not None
        or file_or_path_exists(model, "hf_quant_config.json", revision)
    )
