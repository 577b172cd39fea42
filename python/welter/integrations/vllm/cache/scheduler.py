"""What the scheduler does for the overflow pool: it keeps room there, and takes back any step that found none."""

import time
from collections.abc import Iterable
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from welter.integrations.vllm import patches
from welter.integrations.vllm.cache.messages import Orders, Report
from welter.integrations.vllm.options import logger

_CROWDED = 0.75  # From here on, cached prefixes are dropped and no request is admitted.
_LOG_SECONDS = 10
_ADVICE = 'Raise "kv_pool" in --additional-config \'{"welter": {...}}\'; at 1 the pool is never full.'
FAILURE = f"The overflow pool of the packed KV cache is too small for this request. {_ADVICE}"


class WatchedBlocks(BlockPool):
    """Notes which blocks are newly taken, and which hold tokens that no request or cached prefix needs."""

    unwanted: set[int]
    taken: list[int]
    may_have_cached = False

    def get_new_blocks(self, num_blocks: int) -> list[Any]:
        blocks = super().get_new_blocks(num_blocks)
        self.taken += (block.block_id for block in blocks)
        return blocks

    def free_blocks(self, ordered_blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        blocks = list(ordered_blocks)
        super().free_blocks(blocks, *args, **kwargs)
        self.unwanted.update(
            block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None and not block.is_null
        )
        self.may_have_cached = self.enable_caching

    def drop_cached(self) -> None:
        """Evicts the quarter of the idle cached blocks that vLLM would reuse first."""
        if not self.may_have_cached:
            return
        cached = [block.block_id for block in self.free_block_queue.get_all_free_blocks() if block.block_hash]
        dropped = set(cached[: len(cached) // 4 + 1])
        self.evict_blocks(dropped)
        self.unwanted |= dropped
        self.may_have_cached = len(cached) > len(dropped)


class PackedScheduler(Scheduler):
    """Values that find no room in the pool are lost, which may spoil any request that shares their page.

    So after such a step all requests start again from their last good token, half as many at a time. A request fails
    only if it fills the pool alone.
    """

    max_num_active_reqs: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._blocks: WatchedBlocks = patches.extend_block_pool(self.kv_cache_manager.block_pool, WatchedBlocks)
        self._blocks.unwanted, self._blocks.taken = set(), []
        self._copies: dict[int, list[tuple[int, int]]] = {}
        self._managers = self.kv_cache_manager.coordinator.single_type_managers
        for manager in self._managers:
            patches.report_block_copies(manager, self._note_copies)
        self._most_requests = self._allowed_requests = self.max_num_active_reqs
        self._restarted: set[str] = set()
        self._epoch, self._logged_at, self._logged = 0, 0.0, Report()
        self._begin_epoch()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        blocks, is_crowded = self._blocks, self.pool_report.fullness >= _CROWDED
        if is_crowded:
            blocks.drop_cached()
        elif self.finished_req_ids:  # Admitting more only after one has finished guarantees progress.
            doubled = min(2 * self._allowed_requests, self._most_requests)
            self._allowed_requests = doubled if self.requests else self._most_requests
        self.max_num_active_reqs = min(self._allowed_requests, max(len(self.running), 1) if is_crowded else 1 << 30)
        released = set(blocks.unwanted) if self.pool_report.used else set()
        step = super().schedule(*args, **kwargs)
        if self._restarted:
            step.finished_req_ids, self._restarted = step.finished_req_ids | self._restarted, set()
        if not step.total_num_scheduled_tokens:
            return step
        # Rewriting a page frees its entries, unless the block goes to layers of another group, with other pages.
        if len(self._managers) > 1:
            released.update(blocks.taken)
        blocks.unwanted.difference_update(released, blocks.taken)
        Orders(self._epoch, sorted(released), self._copies).attach(step)
        blocks.taken, self._copies = [], {}
        if len(self._served) < 2:
            self._served.update(step.num_scheduled_tokens)
        return step

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, EngineCoreOutputs]:
        orders, failed = Orders.of(scheduler_output), []
        if orders is not None and orders.epoch == self._epoch:
            self.pool_report = Report.of(model_runner_output)
            if self.pool_report.refusals:
                failed = self._take_back_steps()
            self._log_fullness()
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in failed:
            reason = {"finish_reason": request.get_finished_reason(), "stop_reason": FAILURE}
            output = EngineCoreOutput(request.request_id, [], events=request.take_events(), **reason)
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        return outputs

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """vLLM also calls this before it sleeps, after which the pool may hold anything."""
        if was_reset := super().reset_prefix_cache(*args, **kwargs):
            self._begin_epoch()
        return was_reset

    def _begin_epoch(self) -> None:
        """No block is held, so the workers clear the pool. The results of steps still in flight are discarded."""
        self._epoch += 1
        self.pool_report = Report()
        self._served: set[str] = set()
        self._blocks.unwanted.clear()
        for request in self.requests.values():
            if request.num_stale_output_tokens:
                request.drop_stale_output = True
                self._restart_if_unanswered(request)

    def _restart_if_unanswered(self, request: Any) -> None:
        """vLLM's older runner gives a prompt's log-probabilities once, even in a step that is discarded. So the workers
        are told that the request has ended, and then meet it as a new one."""
        is_unanswered = request.sampling_params is not None and not request.num_output_tokens
        has_older_runner = not getattr(self, "use_v2_model_runner", True)  # From 0.34 on there is only the newer.
        if has_older_runner and is_unanswered and request.status == RequestStatus.PREEMPTED:
            request.status = RequestStatus.WAITING
            self._restarted.add(request.request_id)

    def _take_back_steps(self) -> list[Any]:
        """Returns the requests that fail."""
        # A stream of input that waits for more holds its blocks, and vLLM cannot compute them again.
        doomed = {
            name
            for name, request in self.requests.items()
            if request.status != RequestStatus.RUNNING and request.num_computed_tokens
        }
        if len(self._served) == 1:
            doomed |= self._served
        failed = self.finish_requests(doomed, RequestStatus.FINISHED_ERROR)
        for request in failed:
            logger.error("Request %s failed. %s", request.request_id, FAILURE)
        if self.running:
            self._allowed_requests = max(len(self.running) // 2, 1)
            message = "The KV cache's overflow pool is full, so %d requests are computed again, %d at a time. %s"
            logger.warning(message, len(self.running), self._allowed_requests, _ADVICE)
        self.reset_prefix_cache(reset_running_requests=True)
        return failed

    def _note_copies(self, group: int, copies: list[Any]) -> None:
        self._copies.setdefault(group, []).extend((source.block_id, target.block_id) for source, target in copies)

    def _log_fullness(self) -> None:
        report = self.pool_report
        if report.entries and report != self._logged and time.monotonic() >= self._logged_at + _LOG_SECONDS:
            self._logged, self._logged_at = report, time.monotonic()
            message = "The KV cache's overflow pool is %.1f%% full: %d of %d entries. %s"
            advice = _ADVICE if report.fullness >= _CROWDED else ""
            logger.info(message, 100 * report.fullness, report.used, report.entries, advice)
