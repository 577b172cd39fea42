"""What Welter adds to a worker: its loaders, and a check of the weights before each step."""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.worker_base import WorkerBase

from welter._methods import METHOD
from welter.integrations.vllm import loader, patches
from welter.integrations.vllm.graphs import Watch, capture_again
from welter.integrations.vllm.methods import is_only_looked_up, packed_layers
from welter.integrations.vllm.parser import is_bundle, models_of
from welter.integrations.vllm.weights import ServedStorage
from welter.torch.first_load import tune_first_load


def _with_room_for_frames(step: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `step` a frame of 64 KB, for which CPython maps a chunk of stack with about as much left over.

    Its chunks otherwise have 16 KB, and each call that crosses the end of one maps and unmaps another. Our own frames
    can push vLLM's attention across, which costs every layer tens of microseconds.
    """
    step.__code__ = step.__code__.replace(co_stacksize=8192)
    return step


class Worker(WorkerBase):
    _watch: Watch | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        loader.register()
        # vLLM sets up a draft model's quantization method here, and not in the process that parsed its config.
        if any(is_bundle(model) and model.quantization != METHOD for model in models_of(self.vllm_config)):
            patches.read_original_headers()
        super().load_model(*args, **kwargs)
        # Tuning captures graphs, so it comes after the loader, which may run in the memory pool of sleep mode.
        model = self.get_model()
        if layers := packed_layers(model).values():
            tune_first_load(model, tables=filter(is_only_looked_up, layers))

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compile_or_warm_up_model(*args, **kwargs)
        if self.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            self._watch = Watch()
        return result

    @_with_room_for_frames
    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_weights()
        return super().execute_model(*args, **kwargs)

    @_with_room_for_frames
    def execute_dummy_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_weights()
        return super().execute_dummy_batch(*args, **kwargs)

    def sleep(self, *args: Any, **kwargs: Any) -> Any:
        ServedStorage.settle()
        return super().sleep(*args, **kwargs)

    def wake_up(self, *args: Any, **kwargs: Any) -> Any:
        ServedStorage.settle()
        return super().wake_up(*args, **kwargs)

    def _follow_weights(self) -> None:
        """Weights can be written in many ways, so this looks for the effect, and does not wait for a reload."""
        ServedStorage.settle()
        if self._watch is not None and self._watch.has_moved(self.parallel_config.data_parallel_size > 1):
            capture_again(self)
