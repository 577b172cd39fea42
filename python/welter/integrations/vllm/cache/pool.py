"""An overflow pool that is never full: it grows into pinned host memory before any step that could fill it."""

import mmap
import time
import weakref
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from welter import Error, _core
from welter.integrations.vllm.options import logger
from welter.torch.native import pin

_MAP_NORESERVE = 0x4000  # Python names it only from 3.13 on.
_GROWTH_BYTES = 2 << 20
_MOST_FULL = 7 / 8  # A free entry is then quick to find.
_LOG_SECONDS = 10


class _Step(NamedTuple):
    counts: Tensor  # On their way to the host, as they were before the step.
    arrival: torch.cuda.Event | None
    sheets: int  # The most entries that the step can take.


class Pool:
    """The pool of the layers with one head size. Its spill is address space, of which only a part is ever pinned."""

    def __init__(self, head_size: int, entries: int, sheets: int, device: torch.device) -> None:
        """`sheets` is the number that the whole cache holds."""
        self.entries, self._entry_bytes = entries, entry_bytes_of(head_size)
        self.memory = torch.zeros(16 + _core.kv_pool_bytes(head_size, entries), dtype=torch.uint8, device=device)
        self._counts = self.memory[:32].view(torch.int64)  # The spill's used and entries; the pool's used and refusals.
        # Each sheet has at most one entry. The rest is for those that await a sweep, and for the steps in flight.
        spill_bytes = (4 * sheets * self._entry_bytes // _GROWTH_BYTES + 1) * _GROWTH_BYTES
        space = mmap.mmap(-1, spill_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self._spill, self._spill_bytes = torch.frombuffer(space, dtype=torch.uint8), 0
        self._logged, self._logged_at = 0, 0.0
        self.clear()

    def cache_over(self, pages: Tensor, head_size: int, value_size: int, layer: int) -> _core.KvCache:
        pool, spill = self.memory[16:], self._spill
        return _core.KvCache(
            *(pages.data_ptr(), pages.nbytes, pool.data_ptr(), pool.nbytes, pages.shape[1], head_size, layer),
            hides_losses=True,  # vLLM's dummy steps read pages that were never written.
            value_size=value_size,
            spill=spill.data_ptr(),
            spill_bytes=spill.nbytes,
            spill_counts=self._counts.data_ptr(),
        )

    def clear(self) -> None:
        """Frees every entry. No page may be in use."""
        if self.memory.is_cuda:
            torch.cuda.synchronize(self.memory.device)
        self.memory.zero_()
        self._spill[: self._spill_bytes].zero_()
        self._counts[1].fill_(self._spill_bytes // self._entry_bytes)
        self._steps = deque([_Step(torch.zeros(4, dtype=torch.int64), None, 0)])
        self.used = self._least_used = 0

    def make_room(self, sheets: int) -> None:
        """For a step that writes to this many sheets, and for those in flight. It does not wait for the device."""
        counts = self._counts.to("cpu", non_blocking=True, copy=True)
        steps = self._steps
        steps.append(_Step(counts, torch.cuda.current_stream().record_event() if self.memory.is_cuda else None, sheets))
        while len(steps) > 1 and (steps[1].arrival is None or steps[1].arrival.query()):
            steps.popleft()
        spilled, _, used, refusals = steps[0].counts.tolist()
        if refusals:
            raise Error("the packed KV cache has lost tokens, because something wrote more of them than was scheduled")
        self.used = used + spilled
        self._least_used = min(self._least_used, self.used)
        self._log(spilled)
        self._grow_for_steps()

    def add_room(self, entries: int) -> None:
        """For entries that are taken between two steps."""
        self._steps[-1] = self._steps[-1]._replace(sheets=self._steps[-1].sheets + entries)
        self._grow_for_steps()

    def _grow_for_steps(self) -> None:
        needed = (self.used + sum(step.sheets for step in self._steps)) / _MOST_FULL
        if (spill_bytes := int(needed - self.entries + 1) * self._entry_bytes) > self._spill_bytes:
            self._grow(spill_bytes + self._spill_bytes // 4)

    def is_due_for_sweep(self) -> bool:
        """Pages that vLLM zeroes, or lends to other kinds of layer, leave their entries behind."""
        if is_due := self.used > 1.25 * self._least_used + self.entries // 4:
            self._least_used = self.used
        return is_due

    def _grow(self, spill_bytes: int) -> None:
        added = self._spill[self._spill_bytes : (spill_bytes // _GROWTH_BYTES + 1) * _GROWTH_BYTES]
        if self.memory.is_cuda and len(added):
            pin(added)
            weakref.finalize(self, lambda: torch.cuda.cudart().cudaHostUnregister(added.data_ptr())).atexit = False
        self._spill_bytes += len(added)
        self._counts[1].fill_(self._spill_bytes // self._entry_bytes)

    def _log(self, spilled: int) -> None:
        if self.used != self._logged and time.monotonic() >= self._logged_at + _LOG_SECONDS:
            self._logged, self._logged_at = self.used, time.monotonic()
            message = "The KV cache's overflow pool has %d of %d entries in use."
            if spilled:
                message += f' {spilled} more lie in host memory, which is slow to read: raise "kv_pool".'
            logger.info(message, self.used - spilled, self.entries)


def entry_bytes_of(head_size: int) -> int:
    return _core.kv_pool_bytes(head_size, 1) - _core.kv_pool_bytes(head_size, 0)
