"""Noticing that a weight has left the address at which CUDA graphs read it, and capturing those graphs again."""

import contextlib
import gc
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from welter import _core
from welter.integrations.vllm.options import logger
from welter.integrations.vllm.weights import LayerWeight, ServedStorage
from welter.torch.matrix import Matrix


class Watch:
    """The weights of a worker's process, and where they were at its last step."""

    def __init__(self) -> None:
        self._weights = list(LayerWeight.live)
        self._note_places()

    def _note_places(self) -> None:
        for weight in self._weights:
            weight.place()  # This packs any rows that were written, so all ranks see the resulting move in this step.
        ServedStorage.settle()
        self._places = [weight.place() for weight in self._weights]
        pairs = zip(self._weights, self._places, strict=True)
        self._uncounted = [(weight, place) for weight, place in pairs if not weight.count_changes()]
        self._changes = ServedStorage.changes

    def has_moved(self, ranks_share_graphs: bool) -> bool:
        """Whether this rank, or one that captures together with it, has graphs that no longer fit."""
        # The GPU often waits for this code, so a counter spares it a look at each weight, which takes microseconds.
        if self._changes == ServedStorage.changes and all(weight.place() == at for weight, at in self._uncounted):
            return False
        before = self._places
        self._note_places()
        if before == self._places:
            return False
        # vLLM writes weights on all ranks at once, so the other ranks reach this all-reduce too.
        moved = torch.tensor(ranks_share_graphs or not all(map(_is_alike, before, self._places)), device="cpu").int()
        if get_tp_group().world_size > 1:
            torch.distributed.all_reduce(moved, group=get_tp_group().cpu_group)
        return bool(moved)


def _is_alike(before: object, now: object) -> bool:
    """Whether a graph that was captured for the place `before` still reads the weight correctly."""
    if isinstance(before, Matrix) and isinstance(now, Matrix):
        return before.address == now.address and _core.is_launched_alike(before.info, now.info)
    return before == now or now is None


def capture_again(worker: Any) -> None:
    from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper
    from vllm.compilation.cuda_graph import CUDAGraphWrapper
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    logger.info("Packed weights have outgrown what the CUDA graphs hold, so those are captured again.")
    runner = worker.model_runner
    owners = [runner, getattr(runner, "speculator", None), getattr(runner, "model_state", None)]
    candidates = [value for owner in owners if owner is not None for value in vars(owner).values()]
    torch.cuda.synchronize()

    # PyTorch refuses to capture into a pool whose last graph is gone.
    pool = type(current_platform)._global_graph_pool = current_platform.graph_pool_handle()
    for manager in candidates:
        if isinstance(manager, CudaGraphManager):
            manager.release_graphs()
            manager.pool = pool
    for kind in (CUDAGraphWrapper, BreakableCUDAGraphWrapper):
        kind.clear_all_graphs()
        for wrapper in kind._all_instances:
            wrapper.graph_pool = pool
    gc.collect()
    torch.cuda.empty_cache()

    # The older runner would write its dummy tokens into the blocks of requests that are only paused.
    sparing_requests = getattr(runner, "preserve_serving_state", contextlib.nullcontext)
    with set_current_vllm_config(worker.vllm_config), sparing_requests():
        runner.capture_model()
