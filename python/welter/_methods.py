"""The mark that packing puts in a `config.json`: a `quantization_config` of Welter's, around the model's own if any."""

from collections.abc import Mapping
from typing import Any

METHOD = "welter"


def is_mark(settings: Any) -> bool:
    """Whether a `quantization_config` is Welter's. It may be a dictionary, an object or None."""
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    # In a diffusers model, advice follows a colon, since diffusers prints the method when it does not know it.
    return isinstance(method, str) and method.partition(":")[0] == METHOD


def other_quantization(settings: Any) -> Any:
    """The `quantization_config` that the model had before it was packed, or None."""
    while is_mark(settings):
        settings = settings.get("original") if isinstance(settings, dict) else None
    return settings or None


def without_mark(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a model's configuration, as it was before packing."""
    copy = dict(config)
    if is_mark(copy.get("quantization_config")) and (other := other_quantization(copy.pop("quantization_config"))):
        copy["quantization_config"] = other
    return copy
