"""The packed KV cache under vLLM's OffloadingConnector."""

import argparse
import contextlib
import ctypes
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from vllm_cache_support import (
    CHUNKED,
    PACKED,
    hybrid_model,
    latent_model,
    pool_of,
    prompts_of,
    with_noisy_cache,
    with_overflows,
)
from vllm_support import assert_right, engine, generate, graphed, logits_in, model_of, saved

pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")
pytestmark = pytest.mark.usefixtures("private_vllm", "copies_on_a_cpu", "no_stale_pinning")


@pytest.fixture
def copies_on_a_cpu(monkeypatch):
    """vLLM's worker needs a GPU only for its streams and its batched copy. Here a copy is made as late as it may be."""
    if torch.cuda.is_available():
        return
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    class OnDevice(torch.Tensor):
        is_xpu = True

    class Event:
        def __init__(self, **_):
            self.copies, self.polls = [], 0

        def record(self, _):
            self.copies, self.polls, batch[:] = list(batch), 0, []

        def query(self):
            self.polls += 1
            return self.polls > 1 and self.synchronize()

        def synchronize(self):
            while self.copies:
                source, target, size = self.copies.pop()
                ctypes.memmove(target, source, size)
            return True

        def elapsed_time(self, _):
            return 1.0

    def copy_later(*arrays, **_):
        batch.extend(zip(*(array.tolist() for array in arrays), strict=True))

    def get_worker(self, caches):
        for each in caches.tensors:
            each.tensor = each.tensor.as_subclass(OnDevice)
        return self.create_worker(caches)

    batch, stream = [], types.SimpleNamespace(wait_stream=id, wait_event=id)
    streams = {"Stream": lambda: stream, "current_stream": lambda: stream, "stream": contextlib.nullcontext}
    monkeypatch.setattr(gpu_worker, "current_platform", types.SimpleNamespace(is_xpu=bool, **streams))
    monkeypatch.setattr(gpu_worker, "torch", types.SimpleNamespace(**vars(torch) | {"Event": Event}))
    monkeypatch.setattr(gpu_worker, "_select_swap_blocks_fn", lambda *_: copy_later)
    monkeypatch.setattr(spec.CPUOffloadingSpec, "get_worker", get_worker)


@pytest.fixture
def no_stale_pinning(monkeypatch):
    """If an engine fails to start, vLLM unmaps its host memory but leaves it pinned. The next engine may get the same
    addresses, and CUDA then copies zeros from them."""
    from vllm.v1.kv_offload.cpu import gpu_worker

    regions, pin = [], gpu_worker.pin_mmap_region
    monkeypatch.setattr(gpu_worker, "pin_mmap_region", lambda region: (regions.append(region), pin(region)))
    yield
    for region in regions:
        region.cleanup()


def offloading(host_bytes=16 << 20, **settings):
    settings["cpu_bytes_to_use"] = host_bytes
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    return {"kv_transfer_config": connector}


def forget_on_device(llm):
    """Leaves the host with the only copy of every page and entry."""

    def spoil(worker):
        worker.welter_offloading.wait_for_all()
        worker.welter_store.clear()
        for layer in worker._packed_layers.values():
            layer.kv_cache.zero_()

    generate(llm, prompts_of(1), 8)  # vLLM starts and collects transfers only as it steps.
    assert llm.reset_prefix_cache()
    llm.collective_rpc(spoil)


def assert_restored(llm, model, prompts, block_tokens=16):
    """A prefix that comes from the host gives the very logits that it gave from the device's own prefix cache."""
    assert_right(generate(llm, prompts), model)
    expected = [generate(llm, [prompt])[0] for prompt in prompts]
    forget_on_device(llm)
    for prompt, before in zip(prompts, expected, strict=True):
        (after,) = generate(llm, [prompt])
        assert after.num_cached_tokens == before.num_cached_tokens == len(prompt) // block_tokens * block_tokens > 0
        assert torch.equal(logits_in(after.outputs[0].logprobs), logits_in(before.outputs[0].logprobs))


@pytest.mark.vllm_ci
def test_a_cache_in_which_every_page_overflows_comes_back_from_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr("welter.integrations.vllm.cache.pool._GROWTH_BYTES", 1 << 12)
    model, options = with_noisy_cache(model_of()), CHUNKED | graphed() | offloading()
    with engine(saved(model, tmp_path), welter=PACKED | {"kv_pool": 0}, **options) as llm:
        assert_restored(llm, model, prompts_of(230, 17, 70))


def test_steps_that_warm_up_have_no_connector(tmp_path, monkeypatch):
    """On a GPU, vLLM takes it away while it warms up its kernels for graphs."""
    from vllm.v1.core.sched.output import SchedulerOutput

    model = with_overflows(model_of())
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED | offloading()) as llm:
        with monkeypatch.context() as patch:
            patch.setattr("vllm.distributed.kv_transfer.kv_transfer_state._KV_CONNECTOR_AGENT", None)
            patch.setattr("welter.integrations.vllm.worker.Worker.execute_model", lambda *_: "ran")
            assert llm.collective_rpc("execute_model", args=(SchedulerOutput.make_empty(),)) == ["ran"]
        assert_restored(llm, model, prompts_of(70, rare=True))


def test_chunks_of_several_blocks_of_several_pages(tmp_path):
    """Only some sheets overflow. The second prompt's load starts inside a chunk, after the prefix that they share."""
    model, options = with_overflows(model_of()), CHUNKED | {"block_size": 32} | offloading(blocks_per_chunk=2)
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        prompts = prompts_of(100, 165, shared=35, rare=True)
        assert_restored(llm, model, prompts + prompts_of(70), block_tokens=64)


@pytest.mark.parametrize("given", ["numbers", "addresses"])
def test_layers_with_a_window_and_without(given, tmp_path, monkeypatch):
    """They make two groups. vLLM 0.36 gives a worker the blocks' addresses, which this imitates on earlier ones."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker as Side

    from welter.integrations.vllm.cache.offloading import PackedOffloading

    def by_address(self, blocks, blocks_of=PackedOffloading._blocks_of):
        groups, counts = caches[0].group_data_refs, blocks.group_sizes
        by_group = np.split(blocks.block_ids.astype(np.int64), np.cumsum(counts)[:-1])
        arrays = [[caches[0].tensors[ref.tensor_idx].tensor for ref in refs] for refs in groups]
        ptrs = [
            each.data_ptr() + own * each.stride(0) for some, own in zip(arrays, by_group, strict=True) for each in some
        ]
        sizes = {"group_block_counts": counts, "group_data_ref_counts": list(map(len, groups))}
        return blocks_of(self, types.SimpleNamespace(ptrs=np.concatenate(ptrs).astype(np.uint64), **sizes))

    caches = []
    if given == "addresses":
        monkeypatch.setattr(
            Side, "_init_worker", lambda *args, run=Side._init_worker: (caches.append(args[1]), run(*args))
        )
        monkeypatch.setattr(PackedOffloading, "_blocks_of", by_address)
    model = with_noisy_cache(model_of("gemma2", num_hidden_layers=4, sliding_window=40, query_pre_attn_scalar=64))
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED | offloading()) as llm:
        assert_restored(llm, model, prompts_of(200, 50))


def test_mla(tmp_path, monkeypatch):
    model = latent_model(monkeypatch)
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED | offloading()) as llm:
        assert_restored(llm, model, prompts_of(200, 50))


def test_pages_of_random_bits_come_back_whole(tmp_path, monkeypatch):
    """The model's own keys and values are replaced. Attention is left out, since it would only give NaN."""
    from welter import _core
    from welter.integrations.vllm.cache.backend import PackedAttention
    from welter.torch.native import queue_on

    def write_and_check(self, layer, query, key, value, pages, batch, output, **_):
        if batch is None or batch.lengths[0] < 80:
            return output.zero_()
        cache, queue, table = self.cache_of(pages), queue_on(pages.device), batch.table[0, :5].contiguous()
        if len(query) >= 80:
            both = written[layer.layer_name] = (
                torch.randint(-(1 << 15), 1 << 15, (2, 80, 2, 64)).short().to(pages.device)
            )
            slots = (16 * table[:, None] + torch.arange(16, device=pages.device)).flatten()
            cache.append(_core.KvTokens(both[0].data_ptr(), both[1].data_ptr(), slots.data_ptr(), 80), queue)
        else:
            both = read[layer.layer_name] = torch.empty_like(written[layer.layer_name])
            cache.read_pages(table.data_ptr(), 5, both[0].data_ptr(), both[1].data_ptr(), queue)
        return output.zero_()

    written, read, prompts = {}, {}, prompts_of(81)
    with engine(saved(model_of(), tmp_path), welter=PACKED, block_size=16, **offloading()) as llm:
        monkeypatch.setattr(PackedAttention, "forward", write_and_check)
        generate(llm, prompts, 1)
        forget_on_device(llm)
        assert generate(llm, prompts, 1)[0].num_cached_tokens == 80
    assert len(read) == 2 and all(torch.equal(read[name], written[name]) for name in written)


def test_a_load_that_outgrows_both_caches(tmp_path, monkeypatch):
    """Requests are pre-empted, blocks are reused while they are on their way, and the host evicts its own."""
    from welter.integrations.vllm.worker import Worker

    def watch(worker, step, run=Worker.execute_model):
        """vLLM's newer runner zeroes reused blocks first, so their transfers must have ended before it starts."""
        flushed.extend(jobs := getattr(step.kv_connector_metadata, "jobs_to_flush", None) or ())
        assert not worker.welter_offloading._rests.keys() & set(jobs)
        return run(worker, step)

    flushed = []
    monkeypatch.setattr(Worker, "execute_model", watch)
    model, draw, block_bytes = with_noisy_cache(model_of()), random.Random(0), 2 * 2 * 2 * 1576
    options = CHUNKED | {"num_gpu_blocks_override": 20} | offloading(48 * 16384, offload_prompt_only=False)
    prefixes, restored = prompts_of(*[100] * 8), 0
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        for _ in range(6):
            assert llm.reset_prefix_cache()
            results = generate(
                llm, [prefix + prompts_of(draw.randrange(1, 40))[0] for prefix in draw.sample(prefixes, 4)]
            )
            assert_right(results, model)
            restored += sum(result.num_cached_tokens for result in results)
        (saved_bytes,) = llm.collective_rpc(lambda worker: worker.welter_offloading.saved_bytes)
        assert flushed and restored >= 5 * 96 and 0 < saved_bytes <= 48 * block_bytes / 3
        assert pool_of(llm).used <= 3 * 20 * 8  # Entries of overwritten pages are swept.


def test_the_benchmark_finds_more_tokens_in_the_same_host_memory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from vllm.distributed import cleanup_dist_env_and_memory

    import offloading as benchmark

    folder, held = saved(model_of(head_dim=128, num_attention_heads=8, num_key_value_heads=8), tmp_path), []
    arguments = argparse.Namespace(model="test", prefixes=[96], host_gib=1 / 16, rounds=2)
    small = ["--enforce-eager", "--block-size=32", "--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.1"]
    for name, own in {"bf16": [], "kv": ['--additional-config={"welter": {"kv_cache": "palette"}}']}.items():
        *times, memory = benchmark.measure(name, [str(folder), *small, *own], arguments)
        cleanup_dist_env_and_memory()
        assert [row["figure"] for row in times] == ["restore 96", "first token 96"]
        held.append(memory["host_tokens"] / memory["host_bytes"])
    assert held[1] >= 1.28 * held[0]


def test_a_hybrid_models_states_travel_beside_its_pages(tmp_path):
    """Both kinds of layer take turns in the same memory, and a block is many pages."""
    model, options = hybrid_model(), {"max_model_len": 1024, "enable_prefix_caching": True} | offloading(64 << 20)
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        block_tokens = llm.llm_engine.vllm_config.cache_config.block_size
        assert_restored(llm, model, prompts_of(block_tokens + 9), block_tokens)
