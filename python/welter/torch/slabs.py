"""Slabs: large allocations that packed matrices fill, so that no memory is stranded in PyTorch's cache.

A newly packed matrix lands in the larger block that some BF16 one has just left, and pins all of it. Even a block of
its own is rounded up, by 3% over a typical model. A slab is freed with the last of its matrices.
"""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch

from welter.torch.storage import Storage

SLAB_BYTES = 512 << 20  # The driver rounds each slab up to 2 MiB, and one is held twice while it is filled.
ROOM = 1 / 256  # Training changes a matrix's packed size by far less than this fraction.
_LEAST_BYTES = 1 << 20  # PyTorch keeps smaller tensors apart, in blocks that it fills well.
_LEAST_ALONE_BYTES = 20 << 20  # A smaller slab may take a block of this size.
_ALIGNMENT_BYTES = 512


def fill(storages: Mapping[Storage, bool], room: float) -> None:
    """Moves matrices into new slabs. One that is mapped to True gets a slab of its own, so it can be freed alone."""
    for slab in _slabs_of(storages, SLAB_BYTES):
        move_together(slab, room)


def compact(storages: Mapping[Storage, bool]) -> None:
    """Like `fill`, for a loaded model that may leave little memory free. It moves only large matrices on GPUs."""
    large = [each for each in storages if each.handle.is_cuda and each.nbytes > _LEAST_BYTES]
    for slab in _slabs_of(
        {each: storages[each] and each.nbytes > _LEAST_ALONE_BYTES for each in large}, SLAB_BYTES // 2
    ):
        with torch.cuda.device(slab[0].device):
            torch.cuda.empty_cache()
            try:
                move_together(slab)
            except torch.OutOfMemoryError:
                break  # The matrices work as well where they are.
            finally:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()


def move_together(storages: Sequence[Storage], room: float = 0) -> None:
    """Moves matrices into one new slab, where each can grow by the fraction `room`, and sets their `neighbours`."""
    sizes = [math.ceil(each.nbytes * (1 + room) / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for each in storages]
    slab, start, neighbours = _new_slab(sum(sizes), storages[0].device), 0, weakref.WeakSet(storages)
    for storage, size in zip(storages, sizes, strict=True):
        # This slices PyTorch's storage and not the tensor, since each `Matrix` hangs on a storage of its own.
        place = slab.new_empty(0).set_(slab.untyped_storage()[start : start + size])[: storage.nbytes]
        storage.hold(place.copy_(storage.packed), storage.info)
        storage.neighbours = neighbours
        start += size


def _slabs_of(storages: Mapping[Storage, bool], slab_bytes: int) -> Iterator[list[Storage]]:
    slab: list[Storage] = []
    for storage, is_alone in storages.items():
        if is_alone:
            yield [storage]
        elif slab and (storage.device != slab[0].device or sum(each.nbytes for each in slab) > slab_bytes):
            yield slab
            slab = [storage]
        else:
            slab.append(storage)
    if slab:
        yield slab


def _new_slab(size_bytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cuda":
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)
    # The cache keeps each stream's blocks apart, so on another stream the slab cannot land in a gap and pin its block.
    with torch.cuda.stream(torch.cuda.Stream(device)):
        slab = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    slab.record_stream(torch.cuda.current_stream(device))
    return slab
