"""What a worker does for the packed cache: it makes room for the pool, obeys the scheduler, and reports to it."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from welter import _core
from welter.integrations.vllm import patches
from welter.integrations.vllm.cache.backend import PackedBackend
from welter.integrations.vllm.cache.limits import UNCACHED_ATTENTION, check_attention, refuse, refuse_any
from welter.integrations.vllm.cache.messages import Orders, Report
from welter.integrations.vllm.cache.store import Store
from welter.integrations.vllm.options import logger, pool_fraction_of


def _choose_backend(chosen: Any, asked: Any) -> Any:
    """This stays in place for later engines of the process, which may not have a packed cache."""
    if pool_fraction_of(get_current_vllm_config()) is None or asked.attn_type in UNCACHED_ATTENTION:
        return None
    check_attention(asked, chosen)
    return PackedBackend


def packed_layers(engine: Any) -> dict[str, Any]:
    """Some models choose a backend themselves, or wrap the one that they are given. Those are refused."""
    layers = {}
    for name, layer in engine.compilation_config.static_forward_context.items():
        if not isinstance(layer, AttentionLayerBase) or getattr(layer, "attn_type", None) in UNCACHED_ATTENTION:
            continue
        if (backend := layer.get_attn_backend()).is_ssm():
            continue
        if backend is not PackedBackend:
            refuse(f"{type(layer).__name__} on {backend.__name__}, as in {name}")
        refuse_any({"keys and values of different sizes": layer.head_size_v != layer.head_size})
        layers[name] = layer
    refuse_any({"a model that caches no keys and values": not layers})
    return layers


class Reading:
    """The pools' counts after a step's forward pass, on their way to the host."""

    def __init__(self, store: Store) -> None:
        self._entries, counts = list(store.entries.values()), store.counts()
        if get_tp_group().world_size > 1:  # Only one rank answers the scheduler. Not all transports take integers.
            counts = get_tp_group().all_gather(counts.float(), dim=0)
        self._counts = counts.to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream().record_event() if counts.is_cuda else None

    def attach(self, output: Any) -> Any:
        """The counts left the device before the step's tokens, so waiting for them delays nothing."""
        if isinstance(output, AsyncModelRunnerOutput):
            return _ReportedLater(output, self)
        if self._arrival is not None:
            self._arrival.synchronize()
        pools = self._counts.view(-1, 2).tolist()
        reports = (Report(self._entries[at % len(self._entries)], int(used)) for at, (used, _) in enumerate(pools))
        fullest = max(reports, key=lambda report: report.fullness)
        fullest._replace(refusals=sum(int(refusals) for _, refusals in pools)).attach(output)
        return output


class _ReportedLater(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, reading: Reading) -> None:
        self._output, self._reading = output, reading

    def get_output(self) -> Any:
        return self._reading.attach(self._output.get_output())

    def get_kv_connector_output(self) -> Any:
        """vLLM demands this from 0.33 on."""
        return self._output.get_kv_connector_output()


class PackedWorker(WorkerBase):
    _epoch = -1
    _reading: Reading | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        patches.choose_attention_backend(_choose_backend)
        super().load_model(*args, **kwargs)
        self._packed_layers = packed_layers(self.vllm_config)
        writers = [layer for layer in self._packed_layers.values() if layer.impl.has_own_keys]
        self.welter_store = Store(writers, pool_fraction_of(self.vllm_config) or 0, self.device)
        for layer in self._packed_layers.values():
            layer.impl.store = self.welter_store

    def determine_available_memory(self) -> int:
        return self.welter_store.pages_bytes_within(super().determine_available_memory())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        with self._maybe_get_memory_pool_context(tag="kv_cache"):  # So the pool sleeps with the pages.
            self.welter_store.allocate_pools(kv_cache_config.kv_cache_tensors[0].size)
        super().initialize_from_config(kv_cache_config)
        self._groups = [
            # Before 0.36 a group has its block size only in its specification.
            (getattr(group, "kv_cache_spec", group).block_size, group.layer_names)
            for group in kv_cache_config.kv_cache_groups
        ]
        for _, names in self._groups:
            self._caches_of(names)  # This may refuse a layer, which is better now than at the first request.
        pool_mib = sum(pool.nbytes for pool in self.welter_store.pools.values()) / 2**20
        logger.info("The KV cache is packed, and its overflow pool takes %.1f MiB.", pool_mib)

    def execute_model(self, scheduler_output: Any) -> Any:
        if (orders := Orders.of(scheduler_output)) is None:
            return super().execute_model(scheduler_output)
        self._obey(orders, scheduler_output)
        output = super().execute_model(scheduler_output)
        # What a draft model loses after this is reported with the next step, which is the first to use its drafts.
        self._reading = Reading(self.welter_store)
        return self._reported(output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._reported(super().sample_tokens(grammar_output))

    def _reported(self, output: Any) -> Any:
        if output is None or self._reading is None:
            return output
        reading, self._reading = self._reading, None
        return reading.attach(output)

    @torch.inference_mode()
    def _obey(self, orders: Orders, step: Any) -> None:
        if orders.epoch != self._epoch:
            self._epoch = orders.epoch
            self.welter_store.clear()
        done: set[_core.KvCache] = set()
        for block_tokens, names in self._groups if orders.released else ():
            if caches := self._caches_of(names) - done:
                self.welter_store.release(caches, block_tokens, orders.released)
                done |= caches
        for group, copies in orders.copies.items():
            block_tokens, names = self._groups[group]
            if caches := self._caches_of(names):
                # vLLM would copy the bytes alone, and two pages would point to the entry that one of them owns.
                self.welter_store.copy(caches, block_tokens, copies)
                targets = {target for _, target in copies}
                step.kv_cache_block_copies = [each for each in step.kv_cache_block_copies if each[1] not in targets]
                step.new_block_ids_to_zero = [each for each in step.new_block_ids_to_zero or () if each not in targets]

    def _caches_of(self, names: list[str]) -> set[_core.KvCache]:
        layers = (self._packed_layers[name] for name in names if name in self._packed_layers)
        return {layer.impl.cache_of(layer.kv_cache) for layer in layers}
