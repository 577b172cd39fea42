"""Where one model's streamed weights go: into host memory while there is room, and then nowhere but their bundle."""

import sys
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from welter import _core
from welter.torch._budget import Claim
from welter.torch.files import StoredTensor
from welter.torch.storage import Storage
from welter.torch.streaming import Feed, Route
from welter.torch.tensor import PackedTensor, in_file


class Offloader:
    # Gives the tensor of the checkpoint that has a weight's name, if the model is being loaded from files.
    find_stored: Callable[[str], StoredTensor | None] | None = None

    def __init__(self, limit_bytes: int | None) -> None:
        """Without `limit_bytes`, the limit is what the host has free, and holds only for weights that a bundle has."""
        self._limit_bytes, self._used_bytes = limit_bytes, 0
        self._room_bytes = _core.host_room_bytes() if limit_bytes is None else limit_bytes
        self._no_ring = Feed()  # The ring's size is known only at the end.

    def place(self, names: tuple[str, ...], packed: PackedTensor, values: Tensor) -> PackedTensor:
        """Returns what is to stand for `packed`, which has these values."""
        is_full = self._used_bytes + packed.nbytes > self._room_bytes
        source = self.find_stored(names[0]) if is_full and self.find_stored and len(names) == 1 else None
        # Only a bundle's checksums would show that the file has been written to since.
        if source is not None and source.entry.is_blob and _holds(source, values):
            return in_file(source, Route(self._no_ring, packed.device))
        if is_full and self._limit_bytes is not None:
            raise _core.Error(
                f"{names[0]} does not fit in the {self._limit_bytes} bytes of offload=, and no bundle holds it as the "
                "model does: give offload= or memory= more"
            )
        self.stream(packed._storage)
        return packed

    def stream(self, storage: Storage) -> None:
        self._used_bytes += storage.nbytes
        storage.follow(Route(self._no_ring, storage.device))


def feed_for(storages: Mapping[Storage, Claim], room_bytes: int | None) -> Feed:
    """The feed of a model with these storages. `room_bytes` is what a budget leaves."""
    if not any(each.is_streamed for each in storages):
        return Feed()
    sizes = [claim.with_size(each.nbytes, each.is_streamed) for each, claim in storages.items()]
    return Feed(min(_core.copying_ring_bytes(sizes), sys.maxsize if room_bytes is None else room_bytes))


def connect(storages: Iterable[Storage], feed: Feed) -> None:
    """Call this once the resident weights lie where they will stay. `storages` are in the order of their use."""
    for storage in storages:
        if feed.ring_bytes and storage.is_streamed:
            storage.follow(Route(feed, storage.device))


def _holds(source: StoredTensor, values: Tensor) -> bool:
    """A library may cast or rearrange a tensor as it loads it, and keep its name."""
    if (source.dtype, source.shape) != (values.dtype, values.shape) or not values.is_contiguous():
        return False
    return torch.equal(source.read(values.device).view(torch.uint8), values.detach().view(torch.uint8))
