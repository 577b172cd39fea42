"""What a worker does for the packed cache: it keeps room in the overflow pools, of which vLLM knows nothing."""

from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.worker.worker_base import WorkerBase

from welter import _core
from welter.integrations.vllm.cache import layers
from welter.integrations.vllm.cache.limits import is_offloading
from welter.integrations.vllm.cache.offloading import PackedOffloading
from welter.integrations.vllm.cache.store import Store
from welter.integrations.vllm.options import logger, pool_fraction_of
from welter.torch.pages import PAGE_TOKENS


class PackedWorker(WorkerBase):
    welter_offloading: PackedOffloading | None = None
    _is_discarded = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        layers.pack_new_layers()
        super().load_model(*args, **kwargs)
        with set_current_vllm_config(self.vllm_config):
            self._packed_layers = layers.settle(self.vllm_config)
        writers = [layer.impl for layer in self._packed_layers.values() if layer.impl.has_own_keys]
        self.welter_store = Store(writers, pool_fraction_of(self.vllm_config) or 0, self.device)
        for layer in self._packed_layers.values():
            layer.impl.store = self.welter_store

    def determine_available_memory(self) -> int:
        return self.welter_store.pages_bytes_within(super().determine_available_memory())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._groups = []
        if not self._packed_layers:
            return super().initialize_from_config(kv_cache_config)
        with self._maybe_get_memory_pool_context(tag="kv_cache"):  # So the pool sleeps with the pages.
            self.welter_store.allocate_pools(kv_cache_config.kv_cache_tensors[0].size)
        super().initialize_from_config(kv_cache_config)
        self._groups = [
            # Before 0.36 a group has its block size only in its specification.
            (getattr(group, "kv_cache_spec", group).block_size // PAGE_TOKENS, group.layer_names)
            for group in kv_cache_config.kv_cache_groups
        ]
        for _, names in self._groups:
            self._caches_of(names)  # This may refuse a layer, which is better now than at the first request.
        pool_mib = sum(pool.memory.nbytes for pool in self.welter_store.pools.values()) / 2**20
        logger.info("The KV cache is packed, and its overflow pool takes %.1f MiB.", pool_mib)

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compile_or_warm_up_model(*args, **kwargs)
        self.welter_store.clear()
        return result

    def execute_model(self, scheduler_output: Any) -> Any:
        # vLLM takes the connector away for the steps with which it warms up.
        if self._packed_layers and is_offloading(self.vllm_config) and has_kv_transfer_group():
            self._flush_offloading(scheduler_output.kv_connector_metadata)
        if scheduler_output.total_num_scheduled_tokens:  # Otherwise the cache may be asleep.
            self._prepare(scheduler_output)
        return super().execute_model(scheduler_output)

    def sleep(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_transfers()
        self._is_discarded = True
        return super().sleep(*args, **kwargs)

    def discard(self, tags: tuple[str, ...]) -> Any:
        self._finish_transfers()
        result = super().discard(tags)
        self._is_discarded |= "kv_cache" in tags
        return result

    def wake_up(self, tags: list[str] | None = None) -> Any:
        result = super().wake_up(tags)
        if self._is_discarded and (not tags or "kv_cache" in tags):
            self._is_discarded = False
            self.welter_store.clear()
        return result

    def _flush_offloading(self, transfers: Any) -> None:
        """Ends the transfers whose blocks this step reuses. vLLM may do so only after it has zeroed those blocks."""
        connector = get_kv_transfer_group()
        if self.welter_offloading is None:  # vLLM 0.36 may give the connector its cache only after warming up.
            side = connector.connector_worker
            side.worker = PackedOffloading(side, self._packed_layers, self.welter_store, self.device)
            self.welter_offloading = side.worker
        if transfers is not None and transfers.jobs_to_flush:
            connector.handle_preemptions(transfers)

    def _finish_transfers(self) -> None:
        if self.welter_offloading is not None:
            self.welter_offloading.wait_for_all()

    def _prepare(self, step: Any) -> None:
        requests, drafts = len(step.num_scheduled_tokens), self.vllm_config.num_speculative_tokens
        # A request's first token lies in one page, and every sixteen further ones, or fewer, may need another.
        further = step.total_num_scheduled_tokens - requests + (requests * (drafts + 1) if drafts else 0)
        copies = self._take_copies(step) if step.kv_cache_block_copies else []
        copied_pages = sum(block_pages * len(blocks) for _, block_pages, blocks in copies)
        self.welter_store.make_room(requests + min(further, further // PAGE_TOKENS + requests) + copied_pages)
        for copy in copies:
            self.welter_store.copy(*copy)

    def _take_copies(self, step: Any) -> list[tuple[set[_core.KvCache], int, list[tuple[int, int]]]]:
        """vLLM would copy a block's bytes alone, and two pages would then link to an entry that one of them owns.

        A step does not say to which group of layers a copy belongs, but its target is a new block of some request.
        """
        tables = [request.block_ids for request in step.scheduled_new_reqs]
        tables += filter(None, step.scheduled_cached_reqs.new_block_ids)
        taken = []
        for group, (block_pages, names) in enumerate(self._groups):
            blocks = {block for table in tables for block in table[group]}
            copies = [tuple(each) for each in step.kv_cache_block_copies if each[1] in blocks]
            if copies and (caches := self._caches_of(names)):
                taken.append((caches, block_pages, copies))
                self._copy_unpacked(names, block_pages, copies)
                targets = {target for _, target in copies}
                step.kv_cache_block_copies = [each for each in step.kv_cache_block_copies if each[1] not in targets]
                step.new_block_ids_to_zero = [each for each in step.new_block_ids_to_zero or () if each not in targets]
        return taken

    def _copy_unpacked(self, names: list[str], block_pages: int, copies: list[tuple[int, int]]) -> None:
        """A group's other layers have blocks of 16 tokens too."""
        for name in set(names) - set(self._packed_layers):
            blocks = self.vllm_config.compilation_config.static_forward_context[name].kv_cache.unflatten(
                0, (-1, block_pages)
            )
            for source, target in copies:
                blocks[target] = blocks[source]

    def _caches_of(self, names: list[str]) -> set[_core.KvCache]:
        packed = (self._packed_layers[name] for name in names if name in self._packed_layers)
        return {layer.impl.cache_of(layer.kv_cache) for layer in packed}
