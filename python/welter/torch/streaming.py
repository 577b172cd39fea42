"""Weights that the native streamer copies before their turn. This gives it the memory and the stream."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from welter import _core
from welter.torch import native
from welter.torch.matrix import Matrix


class _Ring:
    def __init__(self, size_bytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # Autograd may be shown a slot later.
            self.memory = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self.streamer = _core.Streamer(self.memory.data_ptr(), size_bytes, native.cuda_index(device))


class Feed:
    """A ring for a model's streamed weights. Each device has its own, for as long as it has any of those weights."""

    def __init__(self, ring_bytes: int = 0) -> None:
        self.ring_bytes = ring_bytes
        self._rings = weakref.WeakValueDictionary[int, _Ring]()

    def ring_on(self, device: torch.device) -> _Ring:
        index = native.cuda_index(device)
        ring = self._rings[index] = self._rings.get(index) or _Ring(self.ring_bytes, device)
        return ring


class Route(NamedTuple):
    """How a weight whose bytes stay off the device reaches it."""

    feed: Feed
    device: torch.device


class Supply:
    """A weight's packed bytes on their route. Each use gets a slot with a copy of them."""

    def __init__(self, packed: Tensor, route: Route) -> None:
        self.packed, self.route, self._ring = packed, route, route.feed.ring_on(route.device)
        place, queue = (packed.data_ptr(), packed.nbytes), native.queue_on(route.device)
        self._weight = _core.StreamedWeight(self._ring.streamer, *place, queue, (packed, self._ring))

    @contextlib.contextmanager
    def slot(self) -> Iterator[Tensor]:
        """The bytes are valid for the work that this block enqueues in the current stream, and for no other."""
        weight, memory, queue = self._weight, self._ring.memory, native.queue_on(self.route.device)
        address = weight.take(queue)
        if not address:
            own = memory.new_empty(weight.slot_bytes)
            weight.fill(own.data_ptr(), queue)
            yield own
            return
        try:
            yield memory.narrow(0, address - memory.data_ptr(), weight.slot_bytes)
        finally:
            weight.release(queue)


class StreamedMatrix(Matrix):
    """A matrix in host memory. Look-ups and experts read just their rows from there, and the rest read a slot."""

    def __init__(self, supply: Supply, info: _core.MatrixInfo, mode: str, transposed: bool) -> None:
        super().__init__(supply.packed.data_ptr(), info, supply.route.device, mode, transposed)
        self.supply, self.route = supply, supply.route

    def multiply(self, *args: Any, **kwargs: Any) -> Tensor:
        with self.supply.slot() as slot:
            return self._in(slot).multiply(*args, **kwargs)

    def decode(self) -> Tensor:
        with self.supply.slot() as slot:
            return self._in(slot).decode()

    def _in(self, slot: Tensor) -> Matrix:
        return Matrix(slot.data_ptr(), self.info, self.device, self.mode, self.transposed)
