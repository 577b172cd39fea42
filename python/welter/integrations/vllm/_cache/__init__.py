"""The packed KV cache in vLLM. docs/kv-cache.md says how to use it.

vLLM knows nothing of an overflow pool, so its workers and its scheduler each gain a few methods. Every vLLM process
imports this module, which therefore leaves the others until they are needed.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.v1.attention import selector
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.worker_base import WorkerBase

from welter.integrations.vllm._loader import METHOD


@functools.cache
def register() -> None:
    # A plugin can add a backend, but only the user can choose it.
    selector._cached_get_attn_backend = functools.partial(_choose_backend, selector._cached_get_attn_backend)
    WorkerBase.__init__ = _followed_by(WorkerBase.__init__, _adopt_worker)
    Scheduler.__init__ = _followed_by(Scheduler.__init__, _adopt_scheduler)


def _is_asked(engine: Any) -> bool:
    if not isinstance(engine.additional_config, dict) or METHOD not in engine.additional_config:
        return False
    from welter.integrations.vllm._options import pool_share_of

    return pool_share_of(engine) is not None


def _choose_backend(choose: Callable[..., Any], backend: Any, attn_selector_config: Any, **options: Any) -> Any:
    if not _is_asked(get_current_vllm_config()):
        return choose(backend, attn_selector_config, **options)
    from welter.integrations.vllm._cache import _backend, _limits

    if attn_selector_config.attn_type in _limits.UNCACHED_ATTENTION:
        return choose(backend, attn_selector_config, **options)
    _limits.check_attention(attn_selector_config, backend)
    return _backend.PackedBackend


def _followed_by(initialise: Callable[..., None], adopt: Callable[[Any], None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if _is_asked(self.vllm_config):
            adopt(self)

    return run


def _adopt_worker(worker: Any) -> None:
    from welter.integrations.vllm._cache import _limits, _worker

    _limits.check_engine(worker.vllm_config)
    extend(worker, _worker.PackedWorker)


def _adopt_scheduler(scheduler: Any) -> None:
    from welter.integrations.vllm._cache._scheduler import PackedScheduler

    extend(scheduler, PackedScheduler).watch_pool()


def extend(instance: Any, mixin: type) -> Any:
    """Puts `mixin` before the class of `instance`, which the platform or the user has chosen."""
    instance.__class__ = type(type(instance).__name__, (mixin, type(instance)), {})
    return instance
