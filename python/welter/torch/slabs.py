"""Giving back to the driver what packing leaves stranded in PyTorch's cache.

A packed matrix lands in the larger block that some BF16 one has just left, and pins all of it. Even a block of its own
is rounded up, by 3% over a typical model. So once a model is packed, its matrices move into slabs that they fill.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from welter.torch.storage import Storage

_SLAB_BYTES = 256 << 20  # About this much is held twice while it moves. A slab is freed with its last matrix.
_LEAST_BYTES = 1 << 20  # PyTorch keeps smaller tensors apart, in blocks that it fills well.
_ALIGNMENT_BYTES = 512


def compact(storages: Iterable[Storage]) -> None:
    """Moves those on GPUs, so nothing may hold their addresses yet."""
    slabs: list[list[Storage]] = []
    for storage in dict.fromkeys(each for each in storages if each.handle.is_cuda and each.nbytes > _LEAST_BYTES):
        if not slabs or storage.device != slabs[-1][0].device or sum(each.nbytes for each in slabs[-1]) > _SLAB_BYTES:
            slabs.append([])
        slabs[-1].append(storage)
    for slab in slabs:
        with torch.cuda.device(slab[0].device):
            torch.cuda.empty_cache()
            try:
                move_together(slab)
            except torch.OutOfMemoryError:
                break  # They work as well where they are.
            finally:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()


def move_together(storages: Sequence[Storage], spare: float = 0) -> None:
    """Each gets room to grow by the share `spare`."""
    sizes = [math.ceil(each.nbytes * (1 + spare) / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for each in storages]
    slab, start = _new_slab(sum(sizes), storages[0].device), 0
    for storage, size in zip(storages, sizes, strict=True):
        # A slice of the storage, not of the tensor, since each matrix hangs on a storage of its own.
        place = slab.new_empty(0).set_(slab.untyped_storage()[start : start + size])[: storage.nbytes]
        storage.hold(place.copy_(storage.packed), storage.info)
        start += size


def _new_slab(size_bytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cuda":
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)
    # The cache keeps each stream's blocks apart, so on another one the slab cannot land in a gap and pin its block.
    with torch.cuda.stream(torch.cuda.Stream(device)):
        slab = torch.empty(size_bytes, dtype=torch.uint8, device=device)
    slab.record_stream(torch.cuda.current_stream(device))
    return slab
