"""vLLM's entry point into Welter. It decides whether an engine uses Welter, and leaves the other engines alone.

Every vLLM process runs this module, whatever it serves. So nothing here may fail because vLLM has renamed something.
"""

import logging
from typing import Any

from packaging.version import Version

from welter import Error
from welter._methods import METHOD
from welter._versions import RANGES, complaint

__all__ = ["register"]


def register() -> None:
    """Adds the quantization method "welter", lets the config parsers recognise bundles, and watches for engines."""
    try:
        from welter.integrations.vllm import config, parser, patches

        patches.after_each_engine_config(_configure)
        config.register()
        parser.register()
    except Exception as error:  # vLLM would not start otherwise.
        logging.getLogger("welter").warning("Welter does not work with this vLLM, and leaves it as it is: %r", error)


def _configure(engine: Any) -> None:
    if _uses_welter(engine):
        _check_version()
        from welter.integrations.vllm.engine import configure

        configure(engine)


def _uses_welter(engine: Any) -> bool:
    """Whether Welter has options in `--additional-config`, or the model or its draft is packed or is a bundle."""
    from welter.integrations.vllm.parser import is_bundle, models_of

    asked, models = getattr(engine, "additional_config", None), models_of(engine)
    if isinstance(asked, dict) and METHOD in asked:
        return bool(models)
    return any(getattr(model, "quantization", None) == METHOD or is_bundle(model) for model in models)


def _check_version() -> None:
    """An older vLLM lacks what the plugin needs. A newer one may well work."""
    from vllm import __version__ as version

    if sentence := complaint("vllm", version):
        if Version(version) < Version(RANGES["vllm"][0]):
            raise Error(sentence)
        logging.getLogger("vllm.welter").warning("Welter has not been tested with vLLM %s.", version)
