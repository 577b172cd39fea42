"""The vLLM plugin, which vLLM finds by its entry point. docs/serving.md says how to use it."""

import logging

__all__ = ["register"]

OLDEST, NEWEST = (0, 32), (0, 36)
RANGE = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def register() -> None:
    """Adds the quantization method "welter", and the packed KV cache, and teaches vLLM's loader to read bundles."""
    try:
        from welter.integrations.vllm import _cache, _config, _loader, _quantised
    except ImportError as error:  # vLLM calls this whatever it serves, and would not start.
        logging.getLogger("welter").warning("this vLLM cannot load Welter's bundles, which need %s: %s", RANGE, error)
        return
    _cache.register()
    _config.register()
    _loader.register()
    _quantised.register()
