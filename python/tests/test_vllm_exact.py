"""The default, `"exact": "auto"`, in the real vLLM, against BF16. `make test-vllm` runs this."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from support import WIDE_MODELS, assert_same_bits, save_and_pack, small_model
from vllm_support import assert_same_logits, engine, model_of, saved, weights_of
from welter import _core

pytestmark = pytest.mark.usefixtures("private_vllm")

# The number of requests that run together, and the length of their longest prompt.
BATCHES = [(1, 9), (1, 300), (1, 1100), (1, 8000), (7, 700), (64, 100), (300, 20)]


def answers_of(folder, options, batches):
    """For each batch, every request's tokens and their five likeliest log-probabilities. It runs in its own process."""
    from vllm import SamplingParams
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    sampling = SamplingParams(max_tokens=12, temperature=0, logprobs=5, detokenize=False, ignore_eos=True)
    draw, answers = random.Random(0), {}
    with engine(folder, **options) as llm:  # The engine is in this process, so it has all requests before it steps.
        for count, longest in batches:
            lengths = [longest, *(draw.randint(1, longest) for _ in range(count - 1))]
            prompts = [{"prompt_token_ids": draw.choices(range(3, 256), k=length)} for length in lengths]
            outputs = (result.outputs[0] for result in llm.generate(prompts, sampling, use_tqdm=False))
            answers[count, longest] = [
                (list(each.token_ids), [{token: it.logprob for token, it in step.items()} for step in each.logprobs])
                for each in outputs
            ]
    return answers


def all_at_once(jobs):
    """A start takes a minute, nearly all of it on the host, so the engines share the GPU and start together."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in jobs]
    try:
        running = [pool.submit(answers_of, *job) for pool, job in zip(pools, jobs.values(), strict=True)]
        return {name: future.result() for name, future in zip(jobs, running, strict=True)}
    finally:
        for pool in pools:
            pool.shutdown()


@pytest.fixture(scope="module")
def answers(private_vllm, real_model, tmp_path_factory):
    if _core.gpu_capability(0) != 90:
        pytest.skip("only Hopper's kernel is known to follow cuBLAS")
    torch.manual_seed(0)
    folders = {"real": real_model}
    for name, sizes in WIDE_MODELS.items():
        with torch.device("cuda"):
            model = model_of(name, **sizes)
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
        folders[name] = saved(model, tmp_path_factory.mktemp(name))

    shared = {"max_model_len": 8192, "max_num_seqs": 300, "max_num_batched_tokens": 8192, "max_logprobs": 5}
    shared |= {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.05, "enable_prefix_caching": False}
    # Inductor otherwise picks some norms' kernels by timing them, and two starts of BF16 itself may differ.
    compiler = {"inductor_compile_config": {"deterministic": True}, "cudagraph_capture_sizes": [1, 8, 16, 64, 304]}
    shared |= {"enforce_eager": False, "compilation_config": compiler}
    sides = {"bf16": shared, "auto": shared | {"quantization": "welter"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        return all_at_once(
            {(name, side): (folder, own, BATCHES) for name, folder in folders.items() for side, own in sides.items()}
        )


@pytest.mark.gpu
@pytest.mark.parametrize("batch", BATCHES, ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("model", ["real", *WIDE_MODELS])
def test_tokens_and_log_probabilities_are_bf16s_bit_for_bit(answers, model, batch):
    ours, theirs = answers[model, "auto"][batch], answers[model, "bf16"][batch]
    assert len(ours) == batch[0] and all(len(tokens) == len(steps) == 12 for tokens, steps in ours)
    differing = [request for request, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]]
    assert not differing, f"{len(differing)} requests differ, the first as {ours[differing[0]][1][0]}"


def test_two_engines_of_one_kind_answer_a_fixed_batch_alike(tmp_path):
    """The comparison above means something only if a batch is really fixed."""
    job = saved(model_of(), tmp_path), {"quantization": "welter", "welter": {"exact": "auto"}}, [(1, 9), (7, 40)]
    first, second = all_at_once({"first": job, "second": job}).values()
    assert first == second and len({str(tokens) for tokens, _ in first[7, 40]}) > 1


def test_auto_packs_experts_and_fuses_swiglu_with_the_engines_rounding(tmp_path):
    reference = small_model("qwen3_moe", initializer_range=0.05, num_hidden_layers=2, mlp_only_layers=[0])
    with engine(save_and_pack(reference, tmp_path)[1], welter={"exact": "auto"}) as llm:
        assert_same_logits(llm, reference)
        ((packed, _),) = weights_of(llm, tmp_path)
        (roundings,) = llm.collective_rpc("swiglu_roundings")
    (down,) = (values for name, (values, _) in packed.items() if name.endswith("w2_weight"))
    assert_same_bits(down, reference.model.layers[1].mlp.experts.down_proj)
    assert roundings == ["swiglu_eager", "swiglu_eager" if torch.cuda.is_available() else "swiglu"]
