"""The native KV cache in PyTorch's memory: packed pages and their overflow pool."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from welter import _core
from welter.torch.native import cuda_index, queue_on

PAGE_TOKENS = _core.KV_PAGE_TOKENS


class PoolStatus(NamedTuple):
    entries: int
    used: int
    refusals: int


class PackedPages:
    """One layer's pages, with the contracts of `kv_cache.hpp`. It starts with no page and an empty pool."""

    def __init__(self, heads: int, head_size: int, value_size: int, device: torch.device) -> None:
        self.heads, self.head_size, self.value_size = heads, head_size, value_size
        page_bytes = _core.kv_page_bytes(heads, head_size, value_size)
        self._pages = torch.zeros(0, page_bytes, dtype=torch.uint8, device=device)
        self._pool = torch.zeros(_core.kv_pool_bytes(head_size, 0), dtype=torch.uint8, device=device)
        self.device = self._pages.device

    def __len__(self) -> int:
        return len(self._pages)

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes + self._pool.nbytes

    def add_pages(self, count: int) -> None:
        self._pages = F.pad(self._pages, (0, 0, 0, count))

    def add_entries(self, count: int) -> None:
        added_bytes = _core.kv_pool_bytes(self.head_size, count) - _core.kv_pool_bytes(self.head_size, 0)
        self._pool = F.pad(self._pool, (0, added_bytes))

    def pool_status(self) -> PoolStatus:
        """Says how full the pool is, and for that waits for the device."""
        return PoolStatus(*self._native().pool_status(queue_on(self.device)))

    def append(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """`keys` and `values` have the shape of `slots`, and then heads x channels."""
        keys = self._checked("keys", keys, (*slots.shape, self.heads, self.head_size))
        values = self._checked("values", values, (*slots.shape, self.heads, self.value_size))
        slots = self._checked("slots", slots, slots.shape, torch.int64)
        tokens = _core.KvTokens(keys.data_ptr(), values.data_ptr(), slots.data_ptr(), slots.numel())
        self._native().append(tokens, queue_on(self.device))

    def read(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values of a block table's pages, each sequences x tokens x heads x channels."""
        table = self._checked("table", table, table.shape, torch.int32)
        shape = (len(table), table.shape[1] * PAGE_TOKENS, self.heads)
        keys = torch.empty(*shape, self.head_size, dtype=torch.bfloat16, device=self.device)
        values = keys[..., : self.value_size]  # As a latent cache has them.
        if self.head_size != _core.KV_LATENT_SIZE:
            values = values.new_empty(values.shape)
        queue = queue_on(self.device)
        self._native().read_pages(table.data_ptr(), table.numel(), keys.data_ptr(), values.data_ptr(), queue)
        return keys, values

    def attend(
        self, queries: Tensor, table: Tensor, lengths: Tensor, scale: float = 0, window: int = 0, splits: int = 0
    ) -> Tensor:
        """`queries`, like the result, is sequences x tokens x query heads x channels."""
        sequences, tokens, heads, _ = queries.shape
        queries = self._checked("queries", queries, (sequences, tokens, heads, self.head_size))
        table = self._checked("table", table, (sequences, table.shape[1]), torch.int32)
        lengths = self._checked("lengths", lengths, (sequences,), torch.int32)
        out = queries.new_empty(sequences, tokens, heads, self.value_size)
        batch = (sequences, table.data_ptr(), table.shape[1], lengths.data_ptr(), tokens)
        attention = _core.KvAttention(queries.data_ptr(), out.data_ptr(), heads, *batch, scale, window, splits)
        native = self._native()
        workspace = self._pool.new_empty(native.workspace_bytes(attention, cuda_index(self.device)))
        native.attend(attention, workspace.data_ptr(), len(workspace), queue_on(self.device))
        return out

    def _native(self) -> _core.KvCache:
        memory = (self._pages.data_ptr(), self._pages.nbytes, self._pool.data_ptr(), self._pool.nbytes)
        return _core.KvCache(*memory, self.heads, self.head_size, value_size=self.value_size)

    def _checked(self, name: str, array: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Tensor:
        if (array.dtype, array.shape, array.device) != (dtype, shape, self.device):
            wanted, given = f"{dtype} {list(shape)} on {self.device}", f"{array.dtype} {list(array.shape)}"
            raise _core.Error(f"the packed cache needs {name} of {wanted}, not of {given} on {array.device}")
        array = array.contiguous()
        return array if array.data_ptr() % 16 == 0 else array.clone()
