"""The packed KV cache in the real vLLM. Every generated token is judged by transformers, which has no cache here."""

import itertools
import logging
import random
import sys
import types

import pytest
import torch

import welter
from support import assert_near, logits_of, save_and_pack
from vllm_cache_support import (
    CHUNKED,
    PACKED,
    hybrid_model,
    latent_model,
    packed_layers_of,
    pool_of,
    prompts_of,
    with_noisy_cache,
    with_overflows,
)
from vllm_support import (
    SAMPLING,
    assert_right,
    centred,
    drafts_of,
    eagle_in,
    engine,
    generate,
    graphed,
    logits_in,
    model_of,
    saved,
)

vllm = pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")
pytestmark = pytest.mark.usefixtures("private_vllm")


@pytest.fixture
def log(caplog, monkeypatch):
    """Through a filter, since vLLM removes handlers as it starts."""
    monkeypatch.setattr(logging.getLogger("vllm.welter"), "filters", [caplog.handler.handle])
    return caplog


@pytest.fixture
def small_scratch(monkeypatch):
    """It then holds little more than a step's tokens."""
    monkeypatch.setattr("welter.integrations.vllm.cache.batch.SCRATCH_TOKENS", 0)


@pytest.fixture(params=["default", pytest.param("older", marks=pytest.mark.gpu)])
def runner(request, monkeypatch):
    """On a CPU, the older one is the default."""
    if request.param == "older":
        from vllm import envs

        if "VLLM_USE_V2_MODEL_RUNNER" not in envs.environment_variables:
            pytest.skip("this vLLM has only one runner")
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")


@pytest.mark.vllm_ci
def test_chunks_prefixes_and_preemption_with_packed_weights(runner, tmp_path, small_scratch):
    model = with_overflows(model_of())
    options = CHUNKED | graphed() | {"num_gpu_blocks_override": 24, "disable_log_stats": False}
    with engine(save_and_pack(model, tmp_path)[1], welter=PACKED | {"kv_pool": 1}, **options) as llm:
        assert_right(generate(llm, prompts_of(1, 7, 16, 33, 230, 2, 17)), model)
        results = generate(llm, prompts_of(3, 20, 9, 40, 1, shared=70, rare=True))
        assert_right(results, model)
        assert min(result.num_cached_tokens for result in results[1:]) == 64
        assert_right(generate(llm, prompts_of(*[50] * 6, rare=True), 40), model, 40)
        (preemptions,) = (metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")
        assert preemptions > 0


def test_a_new_prompt_decodes_no_page(tmp_path, monkeypatch):
    from welter.integrations.vllm.cache.backend import PackedAttention

    model = model_of()
    with engine(saved(model, tmp_path), welter=PACKED) as llm:
        monkeypatch.delattr(PackedAttention, "_attend_to_context")
        assert_right(generate(llm, prompts_of(40, 3, 70)), model)


ARCHITECTURE_CASES = {
    "gemma2": {"head_dim": 256, "sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 1},
    "llama": {"head_dim": 80},
    "mistral": {"head_dim": 192, "sliding_window": None},
}


@pytest.mark.parametrize("architecture", ARCHITECTURE_CASES)
def test_windows_soft_caps_and_head_sizes(architecture, tmp_path, small_scratch):
    model = model_of(architecture, **ARCHITECTURE_CASES[architecture])
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED | {"block_size": 32}) as llm:
        assert_right(generate(llm, prompts_of(5, 200, 31) + prompts_of(9, 30, shared=70)), model)


@pytest.fixture(params=["dense", "paged"])
def prompts_path(request, monkeypatch):
    """Prompts read the pages on a GPU whose FlashAttention does not take their heads."""
    if request.param == "paged":
        monkeypatch.setattr("welter.integrations.vllm.cache.backend.dense_attention", lambda *_: None)
    return request.param


@pytest.mark.parametrize("is_installed", [True, False])
def test_flash_attention_4_is_chosen_only_if_it_can_be_imported(is_installed, monkeypatch):
    """vLLM offers it even where the packages that it needs are missing."""
    from vllm.v1.attention.backends import fa_utils

    from welter.integrations.vllm.cache import dense

    monkeypatch.setattr(dense, "current_platform", types.SimpleNamespace(is_cpu=bool))
    monkeypatch.setattr(dense, "_has_flash_attention_4", dense._has_flash_attention_4.__wrapped__)
    monkeypatch.setattr(fa_utils, "get_flash_attn_version", lambda **_: 4)
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", print, raising=False)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn.cute.interface", sys if is_installed else None)
    for sizes in [(512, 512, False), (192, 128, True), (128, 128, False)]:
        assert (dense.dense_attention(*sizes) is not None) == is_installed


def test_gemma_4_has_heads_of_256_and_of_512(prompts_path, tmp_path, small_scratch):
    """Its last two layers read the keys and values of the first two."""
    from welter.integrations.vllm.cache.dense import dense_attention

    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    heads = {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 1, "num_kv_shared_layers": 2}
    model = model_of("gemma4_text", **layers, **heads, sliding_window=24, hidden_size_per_layer_input=0)
    for layer in model.model.layers:  # It does not scale its scores, so rounding would decide between tokens.
        layer.self_attn.q_norm.weight.data /= 16
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        assert packed_layers_of(llm) == [0, 1, 2, 3]
        assert_right(generate(llm, prompts_of(5, 200, 31) + prompts_of(9, 30, shared=70)), model)
        if prompts_path == "dense" and dense_attention(512, 512, False) is None:
            pytest.skip("prompts read the pages, and were right: heads of 512 need FlashAttention 4 to be dense")


def test_keys_of_192_with_values_of_128(prompts_path, tmp_path, small_scratch, monkeypatch):
    """As in MiMo V2, whose layers name a backend. Here Llama's values and its outputs are cut to 128 channels."""
    from vllm.model_executor.models import llama
    from vllm.v1.attention.backends.triton_attn_diffkv import TritonAttentionDiffKVBackend

    class Narrow(llama.Attention):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, head_size_v=128, attn_backend=TritonAttentionDiffKVBackend)

        def forward(self, query, key, value):
            out = super().forward(query, key, value.unflatten(1, (-1, 192))[..., :128].flatten(1))
            return torch.nn.functional.pad(out.unflatten(1, (-1, 128)), (0, 64)).flatten(1)

    monkeypatch.setattr(llama, "Attention", Narrow)
    model = with_overflows(model_of(head_dim=192))
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data.unflatten(0, (-1, 192))[:, 128:] = 0
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        (pages,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn.kv_cache)
        assert 8 * pages[0].nbytes / (16 * 2 * (192 + 128)) < 12.3
        assert_right(generate(llm, prompts_of(5, 200, 31) + prompts_of(9, 30, shared=70, rare=True)), model)


@pytest.mark.parametrize("weights", [None, "palette"])
def test_mla_attends_from_the_packed_latents(weights, runner, tmp_path, monkeypatch):
    """vLLM's workspace is cut down, so that a long context takes several chunks, and short ones share one."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    monkeypatch.setattr(
        MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", staticmethod(lambda _: 144)
    )
    model = latent_model(monkeypatch)
    folder = save_and_pack(model, tmp_path)[bool(weights)]
    with engine(folder, welter=PACKED, **CHUNKED | graphed() | {"num_gpu_blocks_override": 30}) as llm:
        (pages,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.mla_attn.mla_attn.kv_cache)
        assert 8 * pages[0].nbytes / (16 * 576) < 12.3
        assert_right(generate(llm, prompts_of(1, 7, 16, 33, 230, 2, 17)), model)
        results = generate(llm, prompts_of(3, 20, 9, 40, 1, shared=70))
        assert_right(results, model)
        assert min(result.num_cached_tokens for result in results[1:]) == 64 and pool_of(llm).used > 0


def test_mla_verifies_drafts_of_a_model_with_ordinary_attention(tmp_path, monkeypatch):
    """Random drafts are rejected, so short prompts show that a sequence's later queries read the pages rightly."""
    model, drafter = latent_model(monkeypatch), eagle_in(tmp_path / "eagle")
    options = {"speculative_config": {"method": "eagle", "num_speculative_tokens": 3, "model": str(drafter)}}
    with engine(saved(model, tmp_path), welter=PACKED, disable_log_stats=False, **CHUNKED | graphed() | options) as llm:
        assert packed_layers_of(llm) == [0, 1, 2]
        assert_right(generate(llm, prompts_of(4, 2, 3, 126, 31), 8), model, 8)
        assert drafts_of(llm)[0] > 0


def test_sinks(prompts_path, tmp_path, small_scratch, monkeypatch):
    """Llama is given them, since vLLM runs the models that have their own only on a GPU."""
    from transformers.models.llama import modeling_llama
    from vllm.model_executor.layers.attention import Attention

    from welter.integrations.vllm.cache.layers import pack_new_layers

    pack_new_layers()  # It replaces `Attention.__init__` once in a process, and this test's own must go around that.

    def with_sinks(*args, initialise=Attention.__init__, **kwargs):
        initialise(*args, **kwargs | {"sinks": torch.tensor(sinks)})

    def eager(module, query, key, value, mask, scaling, **_):
        key, value = (array.repeat_interleave(2, 1) for array in (key, value))
        scores = query @ key.mT * scaling + mask
        scores = torch.cat([scores, torch.tensor(sinks).view(1, 4, 1, 1).expand(1, 4, scores.shape[2], 1)], -1)
        return (scores.softmax(-1)[..., :-1] @ value).transpose(1, 2), None

    sinks, model = [5.0, -1.0, 3.0, 6.0], model_of()
    monkeypatch.setattr(Attention, "__init__", with_sinks)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", eager)
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        assert_right(generate(llm, prompts_of(5, 200, 31)), model)


def test_a_layer_that_shares_anothers_keys_agrees_with_vllms_own_backend(tmp_path, monkeypatch):
    from vllm.model_executor.models import llama as code

    def sharing(*args, attention=code.Attention, prefix, **kwargs):
        target = prefix.replace(".1.", ".0.") if ".1." in prefix else None
        return attention(*args, **kwargs, prefix=prefix, kv_sharing_target_layer_name=target)

    monkeypatch.setattr(code, "Attention", sharing)
    folder, prompts, logits = saved(model_of(), tmp_path), prompts_of(1, 30, 49, 97), []
    for options in (None, PACKED):
        with engine(folder, welter=options, **CHUNKED | {"block_size": 32}) as llm:
            logits.append(torch.cat([logits_in(result.outputs[0].logprobs) for result in generate(llm, prompts, 1)]))
    assert_near(*logits)


@pytest.mark.parametrize("method", ["ngram", "eagle", "draft_model"])
def test_speculation(method, tmp_path, small_scratch, monkeypatch):
    """The draft model is the target itself, so its drafts are accepted if its own cache is right."""
    model = model_of()
    if method == "ngram":  # It loads Numba, after which vLLM's CPU build starts no other engine in that process.
        monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    drafter = eagle_in(tmp_path / "eagle") if method == "eagle" else tmp_path
    source = {"prompt_lookup_min": 1, "prompt_lookup_max": 2} if method == "ngram" else {"model": str(drafter)}
    options = {"speculative_config": {"method": method, "num_speculative_tokens": 3} | source}
    with engine(saved(model, tmp_path), welter=PACKED, disable_log_stats=False, **CHUNKED | graphed() | options) as llm:
        assert_right(generate(llm, prompts_of(5, 226, 100, 31), 30), model, 30)
        drafted, accepted = drafts_of(llm)
    assert drafted > 0 and (method != "draft_model" or accepted > 0.7 * drafted)


def test_a_hybrid_model_shares_parts_of_blocks(tmp_path, monkeypatch):
    """Values that all overflow show whether a copied page has entries of its own."""
    from welter.integrations.vllm.cache.store import Store

    copies = []
    monkeypatch.setattr(Store, "copy", lambda *args, copy=Store.copy: copies.append(copy(*args)))
    model = hybrid_model()
    options = {"max_model_len": 1024, "enable_prefix_caching": True, "prefix_match_unit": 32}
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        first = prompts_of(70, 400)
        assert_right(generate(llm, first), model)
        results = generate(llm, [prompt + more for prompt in first for more in prompts_of(9, 40)])
        assert_right(results, model)
        assert copies and all(result.num_cached_tokens for result in results)


@pytest.mark.parametrize("pool", [0, 0.03])
def test_a_cache_in_which_every_page_overflows_serves_a_full_load(pool, tmp_path, log, monkeypatch):
    monkeypatch.setattr("welter.integrations.vllm.cache.pool._GROWTH_BYTES", 1 << 16)
    monkeypatch.setattr("welter.integrations.vllm.cache.pool._LOG_SECONDS", 0)
    model = with_noisy_cache(model_of())
    options = CHUNKED | graphed() | {"num_gpu_blocks_override": 60, "enable_prefix_caching": bool(pool)}
    with engine(saved(model, tmp_path), welter=PACKED | {"kv_pool": pool}, **options) as llm:
        assert_right(generate(llm, prompts_of(3, 200, 90, 17, 150, 64, 120, 1, 180, 100), 30), model, 30)
        assert pool_of(llm).used >= 50 * 2 * 2 * 2  # Every sheet of nearly all the 60 blocks.
    assert 'raise "kv_pool"' in log.text


def test_entries_of_pages_that_were_overwritten_come_back(tmp_path):
    model = with_noisy_cache(model_of())
    options = CHUNKED | {"num_gpu_blocks_override": 20, "enable_prefix_caching": False}
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        for _ in range(6):
            assert_right(generate(llm, prompts_of(100), 3), model, 3)
            llm.apply_model(lambda model: [layer.self_attn.attn.kv_cache.zero_() for layer in model.model.layers])
        assert 0 < pool_of(llm).used <= 2 * 7 * 2 * 2 * 2  # Two requests' sheets.


def test_prompts_read_the_pages_under_batch_invariance(tmp_path, monkeypatch):
    """Only the cache sees the variable here, since vLLM's own batch-invariant kernels need a GPU."""
    from welter.integrations.vllm.cache import backend, batch

    for module in (backend, batch):
        monkeypatch.setattr(module, "envs", types.SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    monkeypatch.delattr(batch.Batch, "runs")
    model = with_overflows(model_of())
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        assert_right(generate(llm, prompts_of(5, 200, 1, 31) + prompts_of(9, 30, shared=70, rare=True)), model)


@pytest.mark.gpu
def test_batch_invariance_holds_between_batches_and_between_prompts_and_answers(tmp_path, monkeypatch):
    """The last prompt holds the first answer, so a prompt's pass must score it as generating did."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # The first makes vLLM patch PyTorch for good.
    model, (prompt,) = with_overflows(model_of()), prompts_of(70, rare=True)
    options = CHUNKED | graphed() | {"enable_prefix_caching": False}
    with engine(save_and_pack(model, tmp_path)[1], welter=PACKED, **options) as llm:
        (alone,) = generate(llm, [prompt])
        assert_right([alone], model)
        expected = logits_in(alone.outputs[0].logprobs)
        among_others = generate(llm, [*prompts_of(5, 100), prompt, *prompts_of(33)])[2]
        assert torch.equal(logits_in(among_others.outputs[0].logprobs), expected)
        (continued,) = generate(llm, [prompt + alone.outputs[0].token_ids[:11]], 1)
        assert torch.equal(logits_in(continued.outputs[0].logprobs)[0], expected[11])


@pytest.mark.parametrize("step_tokens", [48, 256])
def test_random_loads_on_a_small_pool_lose_no_log_probability(runner, step_tokens, tmp_path):
    """With shared prefixes, several answers to a prompt, and pre-emption."""
    model, draw = with_overflows(model_of()), random.Random(0)
    options = CHUNKED | {"num_gpu_blocks_override": 40, "max_num_batched_tokens": step_tokens}
    with engine(saved(model, tmp_path), welter=PACKED | {"kv_pool": 0.0625}, **options) as llm:
        for shared in (0, 33, 0, 33):
            prompts = prompts_of(*draw.sample(range(8, 60), 5), shared=shared, rare=True) + prompts_of(20, 70)
            draw.shuffle(prompts)
            scored = [draw.choice([None, -1]) for _ in prompts]
            asked = [SAMPLING | {"max_tokens": 12, "n": draw.choice([1, 2]), "prompt_logprobs": it} for it in scored]
            results = llm.generate(
                [{"prompt_token_ids": prompt} for prompt in prompts],
                [vllm.SamplingParams(**each) for each in asked],
                use_tqdm=False,
            )
            for result, each in zip(results, asked, strict=True):
                assert_right([result], model, answers=each["n"])
            for result in itertools.compress(results, scored):
                expected = logits_of(model.float(), torch.tensor([result.prompt_token_ids]))[0, :-1]
                assert_near(logits_in(result.prompt_logprobs[1:]), centred(expected), tolerance=0.035)
        assert pool_of(llm).used > pool_of(llm).entries


def test_pages_and_pool_share_the_budget_and_hold_more_tokens(tmp_path):
    budget = 64 << 20
    with engine(saved(model_of(head_dim=128), tmp_path), welter=PACKED, block_size=16) as llm:
        (store,) = llm.collective_rpc(lambda worker: worker.welter_store)
        (pages,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn.kv_cache)
    assert pages.untyped_storage().nbytes() + store.pools[128].memory.nbytes <= budget
    assert len(pages) * 16 >= 1.29 * budget / (2 * 2 * 2 * 128 * 2)


def test_a_cache_that_wakes_up_as_noise_is_not_trusted(tmp_path):
    """A CPU's worker does not sleep, but it hears the same calls as a GPU's."""
    if torch.cuda.is_available():
        pytest.skip("test_sleeping does this on a GPU")

    def spoil(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        for array in [
            *(pool.memory for pool in worker.welter_store.pools.values()),
            *(layer.kv_cache for layer in layers),
        ]:
            array.random_()

    model, prompts = with_overflows(model_of()), prompts_of(5, 100, rare=True)
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED) as llm:
        generate(llm, prompts)
        llm.sleep(1)
        llm.collective_rpc(spoil)
        llm.wake_up()
        assert_right(generate(llm, prompts), model)


@pytest.mark.gpu
def test_sleeping(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # Sleep mode serves one engine in a process.
    model, options = with_overflows(model_of()), CHUNKED | graphed() | {"enable_sleep_mode": True}
    options["kv_cache_memory_bytes"] = 4 << 30  # vLLM refuses to sleep if other processes take more than it frees.
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        for _ in range(2):
            assert_right(generate(llm, prompts_of(5, 100, rare=True)), model)
            llm.sleep(1)
            llm.wake_up()


UNPACKED_MODELS = {
    "heads of 32": ({"head_dim": 32}, {}),
    "a model of torch.float16": ({}, {"dtype": "float16"}),
    "ALiBi": ({"architecture": "bloom"}, {}),
}


@pytest.mark.parametrize("reason", UNPACKED_MODELS)
def test_a_model_that_is_not_covered_runs_unpacked_and_the_log_says_why(reason, tmp_path, log):
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version

    if reason == "ALiBi" and torch.cuda.is_available() and get_flash_attn_version(requires_alibi=True) is None:
        pytest.skip("vLLM's own backend needs FlashAttention 2 for ALiBi")
    settings, options = UNPACKED_MODELS[reason]
    model = model_of(**settings)
    with engine(saved(model, tmp_path), welter=PACKED, **options) as llm:
        assert_right(generate(llm, prompts_of(5, 70)), model)
        assert packed_layers_of(llm) == []
    assert f"is not packed, because of {reason}." in log.text and "2 of 2 layers" in log.text


def chunk_first_layer(monkeypatch, takes_16=True):
    """Llama's first layer gets chunked attention, as in Llama 4. Its chunks are too long to change the result."""
    from vllm.model_executor.layers.attention import ChunkedLocalAttention
    from vllm.model_executor.models import llama
    from vllm.v1.attention.backend import MultipleOf
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    def first_chunked(*args, attention=llama.Attention, prefix, num_kv_heads, **kwargs):
        if ".0." not in prefix:
            return attention(*args, **kwargs, prefix=prefix, num_kv_heads=num_kv_heads)
        return ChunkedLocalAttention(*args, 256, num_kv_heads, cache_config=kwargs["cache_config"], prefix=prefix)

    if takes_16:  # Its kernels do, though it asks for 32.
        monkeypatch.setattr(CPUAttentionBackend, "get_supported_kernel_block_sizes", lambda *_: [MultipleOf(16)])
    elif torch.cuda.is_available():
        pytest.skip("a GPU's backends take blocks of 16")
    monkeypatch.setattr(llama, "Attention", first_chunked)


@pytest.mark.parametrize(
    ("hybrid_manager", "takes_16", "reason"),
    [(False, True, None), (True, True, "pages that vLLM would pad"), (False, False, "other layers, whose backend")],
)
def test_layers_stay_unpacked_one_by_one_where_vllm_allows_it(
    hybrid_manager, takes_16, reason, tmp_path, log, monkeypatch
):
    chunk_first_layer(monkeypatch, takes_16)
    model, options = model_of(), {"block_size": 32, "disable_hybrid_kv_cache_manager": not hybrid_manager}
    with engine(saved(model, tmp_path), welter=PACKED, **CHUNKED | options) as llm:
        assert packed_layers_of(llm) == ([] if reason else [1])
        assert_right(generate(llm, prompts_of(5, 200, 31) + prompts_of(9, 30, shared=70)), model)
    assert "such as model.layers.0.self_attn.attn, is not packed, because of chunked local attention" in log.text
    assert reason is None or f"model.layers.1.self_attn.attn, is not packed, because of {reason}" in log.text


def test_a_copied_block_has_both_its_packed_and_its_unpacked_layers(tmp_path, monkeypatch):
    def copy(worker):
        layers = worker.vllm_config.compilation_config.static_forward_context.values()
        new = types.SimpleNamespace(block_ids=[[9]])
        step = {"scheduled_new_reqs": [new], "scheduled_cached_reqs": types.SimpleNamespace(new_block_ids=[])}
        step |= {"num_scheduled_tokens": {"new": 1}, "total_num_scheduled_tokens": 1, "new_block_ids_to_zero": [9]}
        worker._prepare(types.SimpleNamespace(kv_cache_block_copies=[(1, 9)], **step))
        return [(layer.kv_cache[2:4], layer.kv_cache[18:20]) for layer in layers]

    chunk_first_layer(monkeypatch)
    options = CHUNKED | {"block_size": 32, "disable_hybrid_kv_cache_manager": True}
    with engine(saved(model_of(), tmp_path), welter=PACKED, **options) as llm:
        generate(llm, prompts_of(100), 1)
        (pairs,) = llm.collective_rpc(copy)
        assert packed_layers_of(llm) == [1] and len(pairs) == 2
        assert all(source.any() and torch.equal(source, target) for source, target in pairs)


def offloading_with(**settings):
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    return {"kv_transfer_config": connector}


REFUSALS = {
    '"kv_cache": "palette", not .fp8': {"welter": {"kv_cache": "fp8"}},
    '"kv_cache": "palette", not None': {"welter": {"kv_pool": 0.1}},
    "from 0 to 1, not 2": {"welter": PACKED | {"kv_pool": 2}},
    "KV connector ExampleConnector": {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
    "offloading by TieringOffloadingSpec": offloading_with(spec_name="TieringOffloadingSpec"),
    "canonical_layout": offloading_with(canonical_layout=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_does_not_work_is_refused_by_name(message, tmp_path):
    folder, options = saved(model_of(), tmp_path), REFUSALS[message]
    with pytest.raises(welter.Error, match=message), engine(folder, **{"welter": PACKED} | options):
        pass
