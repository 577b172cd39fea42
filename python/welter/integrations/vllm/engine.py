"""Setting up the config of an engine that uses Welter, before it starts any worker."""

from typing import Any

from welter._methods import METHOD
from welter.integrations.vllm import mixins
from welter.integrations.vllm.cache import limits
from welter.integrations.vllm.options import checked_options, pool_fraction_of
from welter.integrations.vllm.parser import models_of


def configure(engine: Any) -> None:
    """Refuses what cannot work, and chooses Welter's worker. vLLM calls this again for each copy of the config."""
    if engine.model_config.is_submodel_config:  # It describes only a part of a model, whose own config came first.
        return
    if any(model.quantization == METHOD for model in models_of(engine)):
        checked_options(engine)
    workers = [f"{__package__}.worker.Worker"]
    if pool_fraction_of(engine) is not None:
        limits.check_engine(engine)
        workers.insert(0, f"{__package__}.cache.worker.PackedWorker")
    engine.parallel_config.worker_cls = mixins.name_of(*workers, engine.parallel_config.worker_cls)
