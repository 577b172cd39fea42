"""The packed KV cache on several ranks. Every sheet overflows, so each rank must keep room in its own pool."""

import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from vllm_cache_support import CHUNKED, PACKED, prompts_of, with_noisy_cache
from vllm_support import assert_right, engine, generate, graphed, model_of, saved

pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")
pytestmark = pytest.mark.usefixtures("private_vllm")


@pytest.fixture
def one_rank(tmp_path):
    """A model, its prompts, and the tokens that a single rank gives."""
    model, prompts = with_noisy_cache(model_of()), prompts_of(60, 200, 3, 31) + prompts_of(9, 30, shared=70)
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        return model, prompts, tokens_of(generate(llm, prompts))


def tokens_of(results):
    return [list(result.outputs[0].token_ids) for result in results]


def answer(folder, prompts, **options):
    with engine(folder, welter=PACKED, **CHUNKED | graphed() | options) as llm:
        if "pipeline_parallel_size" in options and not torch.cuda.is_available():
            llm.collective_rpc("rehearse")
        results = generate(llm, prompts)
        assert all(used > 0 for used in llm.collective_rpc("pool_entries_in_use"))
        return results


def assert_as_one_rank(results, model, tokens):
    """A GPU's kernels round differently in other batches, so there only the logits are judged."""
    assert_right(results, model)
    assert torch.cuda.is_available() or tokens_of(results) == tokens


def test_tensor_parallelism(tmp_path):
    """It sums in another order, so its tokens may differ from one rank's."""
    model, prompts = with_noisy_cache(model_of()), prompts_of(60, 200, 3, 31) + prompts_of(9, 30, shared=70)
    assert_right(answer(saved(model, tmp_path), prompts, tensor_parallel_size=2), model)


def test_a_pipeline_gives_one_ranks_tokens(one_rank, tmp_path):
    model, prompts, tokens = one_rank
    assert_as_one_rank(answer(tmp_path, prompts, pipeline_parallel_size=2), model, tokens)


def allow_ray_on_cpus():
    """vLLM's CPU platform names no resource to ask Ray for, so here it asks for GPUs, which Ray merely counts."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"


def answer_on_ray(folder, prompts):
    """On a Ray of its own, whose processes use only loopback."""
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    )
    import ray
    from ray._private.node import Node

    # Even without a dashboard or usage statistics, this process would ask the clouds' metadata services where it runs.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *_, **__: None
    allow_ray_on_cpus()
    with tempfile.TemporaryDirectory() as logs:  # pytest's folders have too long a path for Ray's sockets.
        sizes = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 80 << 20}
        hook = {"worker_process_setup_hook": f"{__name__}.allow_ray_on_cpus"}
        ray.init("local", include_dashboard=False, runtime_env=hook, _temp_dir=logs, **sizes)
        try:
            assert ray.util.get_node_ip_address() == "127.0.0.1"
            return answer(folder, prompts, pipeline_parallel_size=2, distributed_executor_backend="ray")
        finally:
            ray.shutdown()


def test_a_pipeline_on_ray_gives_one_ranks_tokens(request, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray: run `make test-vllm`")
    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs")
    model, prompts, tokens = request.getfixturevalue("one_rank")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_as_one_rank(pool.submit(answer_on_ray, tmp_path, prompts).result(900), model, tokens)


def answer_as_rank(rank, port, folder, prompts):
    from test_vllm_experts import add_uneven_collectives

    add_uneven_collectives()
    settings = {"RANK": rank, "RANK_LOCAL": rank, "SIZE": 2, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
    os.environ |= {f"VLLM_DP_{name}": str(value) for name, value in settings.items()}
    return answer(folder, prompts, distributed_executor_backend="uni")


def test_data_parallel_ranks_give_one_ranks_tokens(tmp_path):
    """Ranks with experts step together, so the one with fewer prompts ends with dummy steps."""
    from vllm.utils.network_utils import get_open_port

    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs")
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    model, shares = (
        with_noisy_cache(model_of("qwen3_moe", **experts)),
        [prompts_of(20), prompts_of(200, 3, 31, shared=20)],
    )
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        expected = [tokens_of(generate(llm, prompts)) for prompts in shares]
    port = get_open_port()
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        ranks = pool.starmap_async(answer_as_rank, [(rank, port, tmp_path, shares[rank]) for rank in (0, 1)], 1).get(
            900
        )
    for results, tokens in zip(ranks, expected, strict=True):
        assert_as_one_rank(results, model, tokens)
