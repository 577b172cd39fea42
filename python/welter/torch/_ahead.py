"""Decoding ahead, as the operators meet it: the pass through a model that is under way on this thread."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from welter import _core
from welter.torch import _native, _schedules
from welter.torch._native import Info, matrix_info

# A product by this schedule, from scratch that already holds the first step of its pipeline.
PreparedProduct = Callable[[_core.Schedule, Tensor], Tensor]


class Pass:
    """Starts at its first product, which tells the token count."""

    def __init__(self, device: torch.device, matrices: Sequence[tuple[Tensor, Info]], room_bytes: int) -> None:
        # Holding the matrices keeps each address valid, and its own, for as long as a slot may stand for it.
        self._device, self._matrices, self._room_bytes = device, matrices, room_bytes
        self._place = self._current_place()
        self._native: _core.DecodeAhead | None = None
        self._slots = torch.empty(0)
        self._tokens = 0

    def multiply(self, x: Tensor, packed: Tensor, info: Info, tokens: int, product: PreparedProduct) -> Tensor | None:
        """The product's result, or None if it is not one that this pass decodes ahead."""
        if x.device != self._device or self._current_place() != self._place:
            return None
        if self._native is None:
            self._native = self._start(tokens)
        if tokens != self._tokens:
            return None

        def from_slot(address: int, size_bytes: int, schedule: _core.Schedule) -> Tensor:
            return product(schedule, self._slots.narrow(0, address - self._slots.data_ptr(), size_bytes))

        return self._native.use(_native.view_from(x.device, packed, info), from_slot)

    def finish(self) -> None:
        if self._native is not None:
            self._native.finish()

    def _current_place(self) -> tuple[int, bool]:
        """Slots are ordered against one stream, and what a graph reads must be filled inside that graph."""
        with torch.cuda.device(self._device):
            return torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()

    def _start(self, tokens: int) -> _core.DecodeAhead:
        index = self._device.index
        order = []
        for packed, info in self._matrices:
            choice = _schedules.plan_on(index).find(matrix_info(info), tokens, index)
            if choice is not None and choice.decode_multiprocessors:
                upcoming = _core.Upcoming(_native.view_from(self._device, packed, info), choice)
                if _core.slot_bytes([upcoming]) <= self._room_bytes:
                    order.append(upcoming)
        # PyTorch may hand these bytes out again in the stream's order, which by then includes the side stream's work.
        self._slots = torch.empty(_core.slot_bytes(order), dtype=torch.uint8, device=self._device)
        self._tokens = tokens
        side = _side_stream(index)
        queue = _native.queue_on(self._device)
        return _core.DecodeAhead(order, self._slots.data_ptr(), self._slots.numel(), queue, side.cuda_stream)


class _Current(threading.local):
    running: Pass | None = None

    def __init__(self) -> None:
        self.side_streams: dict[int, torch.cuda.Stream] = {}


current = _Current()


def _side_stream(cuda_index: int) -> torch.cuda.Stream:
    """One for each thread, since a stream that a capture has drawn in can serve nothing else."""
    if cuda_index not in current.side_streams:
        # The high priority lets decoding take its SMs from a product that would fill them all.
        current.side_streams[cuda_index] = torch.cuda.Stream(cuda_index, priority=-1)
    return current.side_streams[cuda_index]
