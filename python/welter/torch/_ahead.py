"""Decoding ahead, as a product meets it: the pass through a model that is under way on this thread."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from welter import _core
from welter.torch.matrix import Matrix
from welter.torch.native import queue_on


class Pass:
    """One pass through a model. It starts at its first product, because only that tells the token count."""

    def __init__(self, device: torch.device, storages: Sequence[Any], room_bytes: int) -> None:
        # The pass knows matrices by address, so it holds their handles to keep those from being reused.
        self._handles, self._order = [each.handle for each in storages], [each.matrix.linear for each in storages]
        self._device, self._room_bytes = device, room_bytes
        self._place = self._current_place()
        self._native: _core.Pass | None = None

    def native_for(self, device: torch.device, tokens: int) -> _core.Pass | None:
        if device != self._device or self._current_place() != self._place:
            return None
        if self._native is None:
            # PyTorch may hand these bytes out again in the stream's order, which by then includes the side stream.
            size_bytes = _core.Pass.slot_bytes(self._order, tokens, self._room_bytes)
            self._slots = torch.empty(size_bytes, dtype=torch.uint8, device=device)
            side = _side_stream(device.index).cuda_stream
            self._native = _core.Pass(self._order, tokens, self._slots.data_ptr(), size_bytes, queue_on(device), side)
        return self._native

    def layer_for(self, matrix: Matrix, tokens: int, linear: _core.Linear) -> _core.LayerInPass | None:
        """The hook that sends a product through this pass. Only a fast product follows a plan."""
        native = self.native_for(matrix.device, tokens) if matrix.mode == "fast" else None
        return None if native is None else native.layer(linear)

    def finish(self) -> None:
        if self._native is not None:
            self._native.finish()

    def _current_place(self) -> tuple[int, bool]:
        """Slots are ordered against one stream, and what a graph reads must be filled inside that graph."""
        with torch.cuda.device(self._device):
            return torch.cuda.current_stream().cuda_stream, torch.cuda.is_current_stream_capturing()


class _Current(threading.local):
    running: Pass | None = None

    def __init__(self) -> None:
        self.side_streams: dict[int, torch.cuda.Stream] = {}


current = _Current()


def _side_stream(cuda_index: int) -> torch.cuda.Stream:
    """Each thread has its own, since a stream that has joined a graph capture can serve nothing else."""
    if cuda_index not in current.side_streams:
        # The high priority lets decoding take its SMs from a product that would fill them all.
        current.side_streams[cuda_index] = torch.cuda.Stream(cuda_index, priority=-1)
    return current.side_streams[cuda_index]
