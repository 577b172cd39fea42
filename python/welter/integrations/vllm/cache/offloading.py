"""Offloading through vLLM's OffloadingConnector.

vLLM copies the packed pages as bytes, to host memory and back. This adds the pool entries of the sheets that overflow.
Its kernels run on the model's stream, between steps, so they race with no append and no sweep.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from welter import _core
from welter.integrations.vllm.cache.store import Store, sent_to
from welter.torch.native import queue_on
from welter.torch.pages import PAGE_TOKENS

# What remains of a transfer once vLLM has copied its pages. It yields whenever the device must catch up with it.
_Rest = Iterator[torch.cuda.Event | None]


class _Layer(NamedTuple):
    cache: _core.KvCache
    head_size: int
    block_sheets: int
    pages: Tensor


class _Group(NamedTuple):
    """The packed ones among layers that share a block table."""

    block_pages: int
    layers: list[_Layer]


class _Part(NamedTuple):
    """The blocks of one group in one transfer."""

    group: _Group
    blocks: np.ndarray
    host_blocks: list[int]


class _Overflows(NamedTuple):
    """Of one block in one layer."""

    sheets: np.ndarray
    entries: np.ndarray


class PackedOffloading:
    """Stands before vLLM's `OffloadingWorker`, and reports a transfer only when its entries have moved too."""

    def __init__(self, side: Any, layers: dict[str, Any], store: Store, device: torch.device) -> None:
        """`side` is the connector's half in the worker, and `layers` are the packed ones by name."""
        self._worker, self._chunk_blocks = side.worker, side.spec.blocks_per_chunk
        self._store, self._device = store, device
        self._groups = [_group_of(group, layers) for group in side.spec.config.groups]
        # By block of the host's cache, and then by the layer's index in its group. Most blocks have none.
        self._saved: dict[int, dict[int, _Overflows]] = {}
        self._rests: dict[int, _Rest] = {}
        self._arrivals: dict[int, torch.cuda.Event | None] = {}
        self._copied: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    @property
    def saved_bytes(self) -> int:
        """The host memory that entries take, beside that of the pages."""
        return sum(array.nbytes for block in self._saved.values() for layer in block.values() for array in layer)

    def submit_store(self, job_id: int, source: Any, target: Any) -> bool:
        if is_accepted := self._worker.submit_store(job_id, source, target):
            self._rests[job_id] = self._each(self._save, source, target)
        return is_accepted

    def submit_load(self, job_id: int, source: Any, target: Any, **options: Any) -> bool:
        if is_accepted := self._worker.submit_load(job_id, source, target, **options):
            self._rests[job_id] = self._each(self._restore, target, source)
        return is_accepted

    def get_finished(self) -> list[Any]:
        copied, self._copied = [*self._copied, *self._worker.get_finished()], []
        finished: list[Any] = []
        for result in copied:
            arrival = self._arrivals.get(result.job_id)
            if not result.success:
                self._rests.pop(result.job_id, None)
            is_finished = (arrival is None or arrival.query()) and not self._advance(result.job_id)
            (finished if is_finished else self._copied).append(result)
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """vLLM calls this before it reuses the blocks of these transfers."""
        self._worker.wait(job_ids)
        for job_id in sorted(job_ids):
            while True:
                if arrival := self._arrivals.get(job_id):
                    arrival.synchronize()
                if not self._advance(job_id):
                    break

    make_compute_wait = wait  # Later releases would let the host go on, but it must see which sheets overflow.

    def wait_for_all(self) -> None:
        self.wait(set(self._rests))

    def _advance(self, job_id: int) -> bool:
        """Runs a transfer until it next waits for the device. Returns False if it has ended."""
        for arrival in self._rests.get(job_id, ()):
            self._arrivals[job_id] = arrival
            return True
        self._rests.pop(job_id, None)
        self._arrivals.pop(job_id, None)
        return False

    def _each(self, move: Callable[[_Part], Iterator[None]], on_device: Any, on_host: Any) -> _Rest:
        """Moves all groups side by side. A group's first block may lie inside a chunk of the host's cache."""
        chunks, rests = np.asarray(on_host.block_ids, dtype=np.int64), []
        for group, blocks, first in zip(self._groups, self._blocks_of(on_device), on_device.block_indices, strict=True):
            if len(blocks):
                chunk, within = np.divmod(first % self._chunk_blocks + np.arange(len(blocks)), self._chunk_blocks)
                rests.append(move(_Part(group, blocks, (chunks[chunk] * self._chunk_blocks + within).tolist())))
                chunks = chunks[chunk[-1] + 1 :]
        for _ in itertools.zip_longest(*rests):
            yield torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None

    def _blocks_of(self, on_device: Any) -> Sequence[np.ndarray]:
        """Each group's. vLLM 0.32 gives their numbers, and 0.36 their addresses in every layer."""
        if hasattr(on_device, "block_ids"):
            return np.split(on_device.block_ids, np.cumsum(on_device.group_sizes)[:-1])
        counts = on_device.group_block_counts
        ends = np.cumsum(np.multiply(counts, on_device.group_data_ref_counts))
        addresses = np.split(on_device.ptrs.astype(np.int64), ends[:-1])
        return [_blocks_at(*each) for each in zip(self._groups, counts, addresses, strict=True)]

    def _save(self, part: _Part) -> Iterator[None]:
        for block in part.host_blocks:
            self._saved.pop(block, None)
        layers, count = part.group.layers, len(part.blocks)
        if not layers:
            return
        pages, queue = self._pages_of(part), queue_on(self._device)
        sizes = [count * layer.block_sheets for layer in layers]
        flags = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        for layer, own in zip(layers, flags.split(sizes), strict=True):
            layer.cache.find_overflows(pages.data_ptr(), len(pages), own.data_ptr(), queue)
        flags = flags.to("cpu", non_blocking=True)
        yield
        on_the_way = []
        for index, own in enumerate(flags.split(sizes)):
            if (found := own.numpy().reshape(count, -1)).any():
                places, entries = self._room_for(layers[index], found)
                layers[index].cache.save_overflows(
                    pages.data_ptr(), len(pages), places.data_ptr(), entries.data_ptr(), queue
                )
                on_the_way.append((index, found, entries))
        if on_the_way:
            yield
        for index, found, entries in on_the_way:
            by_block = np.split(entries.numpy(), np.cumsum(found.sum(1))[:-1])
            for row in np.flatnonzero(found.any(1)):  # Each block gets a copy, so that it can be freed alone.
                overflows = _Overflows(np.flatnonzero(found[row]).astype(np.int32), by_block[row].copy())
                self._saved.setdefault(part.host_blocks[row], {})[index] = overflows

    def _restore(self, part: _Part) -> Iterator[None]:
        by_layer: dict[int, dict[int, _Overflows]] = {}
        for row, block in enumerate(part.host_blocks):
            for index, overflows in self._saved.get(block, {}).items():
                by_layer.setdefault(index, {})[row] = overflows
        if not by_layer:
            return
        pages, queue, on_the_way = self._pages_of(part), queue_on(self._device), []
        for index, rows in by_layer.items():
            layer = part.group.layers[index]
            found = np.zeros((len(part.blocks), layer.block_sheets), dtype=np.uint8)
            for row, overflows in rows.items():
                found[row, overflows.sheets] = 1
            places, entries = self._room_for(layer, found)
            np.concatenate([overflows.entries for overflows in rows.values()], out=entries.numpy())
            self._store.pools[layer.head_size].add_room(len(entries))
            layer.cache.restore_overflows(pages.data_ptr(), len(pages), places.data_ptr(), entries.data_ptr(), queue)
            on_the_way.append(entries)
        yield  # The kernels read `on_the_way`, and PyTorch does not know that.

    def _pages_of(self, part: _Part) -> Tensor:
        block_pages = part.group.block_pages
        return sent_to(self._device, np.add.outer(part.blocks * block_pages, np.arange(block_pages)).ravel())

    def _room_for(self, layer: _Layer, found: np.ndarray) -> tuple[Tensor, Tensor]:
        """Each sheet's place, and host memory for the entries that the device can read and write."""
        ends = np.cumsum(found, dtype=np.int32)
        shape = (int(ends[-1]), _core.kv_overflow_bytes(layer.head_size))
        entries = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")
        return sent_to(self._device, np.where(found.ravel(), ends - 1, -1)), entries


def _group_of(group: Any, packed: dict[str, Any]) -> _Group:
    block_pages, layers = group.tokens_per_block // PAGE_TOKENS, []
    for layer in (packed[name] for name in group.layer_names if name in packed and packed[name].impl.has_own_keys):
        impl, pages = layer.impl, layer.kv_cache
        block_sheets = block_pages * _core.kv_page_sheets(impl.num_kv_heads, impl.head_size)
        layers.append(_Layer(impl.cache_of(pages), impl.head_size, block_sheets, pages))
    return _Group(block_pages, layers)


def _blocks_at(group: _Group, count: int, addresses: np.ndarray) -> np.ndarray:
    """The numbers of a group's `count` blocks. They matter only if it has a packed layer."""
    if not group.layers:
        return np.zeros(count, dtype=np.int64)
    pages = group.layers[0].pages
    offsets = addresses - pages.data_ptr()
    return offsets[(offsets >= 0) & (offsets < pages.nbytes)][:count] // (group.block_pages * pages.stride(0))
