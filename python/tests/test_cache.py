"""PackedCache, against transformers' own cache."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

import welter.torch as wt
from support import ARCHITECTURES, assert_same_bits, random_tokens, small_model
from welter.generate.decoder import cache_argument
from welter.torch.pages import PackedPages


def given(model, cache):
    return {cache_argument(model): cache}


def continued(model, cache, tokens, **options):
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True} | options
    return torch.stack(model.generate(tokens, do_sample=False, **given(model, cache), **options).logits)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("llama", {"num_beams": 2}), ("mistral", {"num_beams": 2}), ("gpt2", {})],
)
def test_the_models_own_attention_gives_the_same_logits(device, architecture, options):
    model = small_model(architecture).to(device)
    tokens = random_tokens(length=30, device=device)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    caches = DynamicCache(config=model.config), wt.PackedCache(config=model.config, fused=False)
    assert torch.equal(*(continued(model, cache, tokens, attention_mask=mask, **options) for cache in caches))


@pytest.mark.parametrize(
    ("attention", "is_padded", "calls"), [("sdpa", False, 3), ("sdpa", True, 0), ("eager", False, 0)]
)
@torch.no_grad()
def test_only_plain_attention_reads_the_pages(device, monkeypatch, attention, is_padded, calls):
    seen, attend = [], PackedPages.attend
    monkeypatch.setattr(PackedPages, "attend", lambda *arguments: seen.append(1) or attend(*arguments))
    model = small_model().to(device)
    model.set_attn_implementation(attention)
    tokens = random_tokens(length=18, device=device)
    mask = torch.ones_like(tokens)
    mask[0, 0] = not is_padded
    caches = DynamicCache(config=model.config), wt.PackedCache(config=model.config, fused=True)
    for start, end in [(0, 15), (15, 16), (16, 17), (17, 18)]:
        inputs = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]}
        expected, actual = (model(**inputs, **given(model, cache)).logits[:, -1] for cache in caches)
        torch.testing.assert_close(actual, expected, atol=0.02 if calls else 0, rtol=0)
    assert len(seen) == calls


@pytest.mark.parametrize("window", [None, 2, 17, 40])
def test_any_bits_come_back_through_updates_crops_and_selections(device, window):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
    ours, theirs = wt.PackedCache(config=config, fused=True), DynamicCache(config=config)
    for step, count in enumerate([70, 1, 1, 9, 1, 33, 1, 16, 1, 5, 1, 90, 1]):
        states = torch.randint(-(2**15), 2**15, (2, 2, 2, count, 64), dtype=torch.int16, device=device)
        results = [cache.update(*states.view(torch.bfloat16), 0) for cache in (ours, theirs)]
        for actual, expected in zip(*results, strict=True):
            assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))
        for cache in (ours, theirs):
            if step == 3:
                cache.batch_select_indices(torch.tensor([1, 1], device=device))
            if step > 6:
                cache.crop(-(count // 2))
            if step == 6:
                cache.layers[0].record_past = True
        ours = copy.deepcopy(ours) if step == 5 else ours
    del results, actual
    used, entries = ours.pool_entries()
    assert 0 < used <= entries


def test_a_sliding_layer_stops_growing_and_refuses_to_go_back():
    cache = wt.PackedCache(config=transformers.MistralConfig(num_hidden_layers=1, sliding_window=20))
    sizes = set()
    for _ in range(30):
        cache.update(*torch.randn(2, 1, 1, 10, 64).bfloat16(), 0)
        sizes.add(cache.nbytes)
    assert len(sizes) == 1
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-30)


@torch.no_grad()
def test_a_real_models_cache_comes_back_from_12_bits_a_value(real_model):
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.bfloat16).base_model
    ours, theirs = wt.PackedCache(config=model.config), DynamicCache(config=model.config)
    model(random_tokens(batch=1, length=64), **given(model, theirs))
    for index, layer in enumerate(theirs.layers):
        ours.update(layer.keys, layer.values, index)
        assert torch.equal(ours.layers[index].keys, layer.keys) and torch.equal(ours.layers[index].values, layer.values)
    assert 8 * ours.nbytes / sum(2 * layer.keys.numel() for layer in theirs.layers) < 12.5


def noise(tokens, device, head_size=64):
    return torch.randn(2, 2, 3, tokens, head_size, device=device).bfloat16()


def assert_same_states(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        for one, other in zip(actual, expected, strict=True):
            assert (one is None) == (other is None)
            if one is not None:
                assert_same_bits(one, other)


def write_to_the_last_update(cache, returned):
    returned[0][:, 1, -2:] = 3


def write_after_another_layers_update(cache, returned):
    held = cache.layers[0].values[1].mT
    cache.update(*torch.ones(2, 2, 3, 1, 64, dtype=torch.bfloat16, device=held.device), 1)
    assert cache.layers[0].keys is not None and getattr(cache, "nbytes", 1)
    held[0] = 2


def assign_and_then_write(cache, returned):
    mine = cache.layers[0].keys.flip(2)
    cache.layers[0].keys = mine
    assert getattr(cache, "nbytes", 1)
    mine.neg_()


def prune(cache, returned):
    layer = cache.layers[0]
    layer.keys, layer.values = layer.keys[:, :, 1::3], layer.values[:, :, 1::3]


def offload_and_fetch(cache, returned):
    cache.layers[0].offload()
    cache.layers[0].prefetch()


USES = {
    "in place": lambda cache, returned: cache.layers[0].values.mul_(2),
    "through data": lambda cache, returned: cache.layers[0].keys.data[:, :, 2:5].zero_(),
    "as integers": lambda cache, returned: cache.layers[0].keys.view(torch.int16).bitwise_and_(-8),
    "while iterating": lambda cache, returned: [values[0].zero_() for _, values, _ in cache],
    "what update returned": write_to_the_last_update,
    "a view that was kept": write_after_another_layers_update,
    "a tensor that was assigned": assign_and_then_write,
    "pruning": prune,
    "reordering": lambda cache, returned: cache.reorder_cache(torch.tensor([1, 0])),
    "repeating": lambda cache, returned: (cache.batch_repeat_interleave(2), cache.batch_select_indices([0, 3])),
    "resetting": lambda cache, returned: cache.reset(),
    "offloading": offload_and_fetch,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("window", [None, 19])
@pytest.mark.parametrize(("fused", "mode"), [(False, torch.inference_mode), (True, torch.no_grad)])
def test_whatever_is_done_to_it_does_what_it_does_to_a_dynamic_cache(device, use, window, fused, mode):
    config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=window)
    ours, theirs = wt.PackedCache(config=config, fused=fused), DynamicCache(config=config)
    with mode():
        for tokens in (70, 1, 1, 3, 1):
            states, results = noise(tokens, device), []
            for cache in (ours, theirs):
                cache.update(*states, 1)
                returned = cache.update(*states, 0)
                results.append([each.clone() for each in returned] if tokens == 3 else [])
                USES[use](cache, returned)
                del returned
            assert_same_states(results[:1], results[1:])
            assert ours.get_seq_length() == theirs.get_seq_length()
        states = noise(2, device)
        assert_same_states([ours.update(*states, 0)], [theirs.update(*states, 0)])
        assert_same_states(ours, theirs)
    assert ours.nbytes and all(layer.sequences is not None for layer in ours.layers if layer.is_initialized)


@torch.no_grad()
def test_a_fused_step_sees_a_write_and_outlives_later_ones(device):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=5)
    ours, theirs = wt.PackedCache(config=config, fused=True), DynamicCache(config=config)
    steps, outputs = [noise(1, device) for _ in range(90)], []
    for cache in (ours, theirs):
        kept = [cache.update(*states, 0) for states in steps]
        kept[-1][1][:, :, 0] = 9
        outputs.append([torch.nn.functional.scaled_dot_product_attention(steps[0][0], *kept[at]) for at in (3, -1)])
    assert_same_states(outputs[:1], outputs[1:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
@torch.no_grad()
def test_a_copy_is_packed_and_goes_its_own_way(device, duplicate):
    model, tokens = small_model(num_hidden_layers=2).to(device), random_tokens(length=70, device=device)
    ours, theirs = wt.PackedCache(config=model.config, fused=False), DynamicCache(config=model.config)
    for cache in (ours, theirs):
        model(tokens[:, :64], **given(model, cache))
    twin = duplicate(ours)
    assert twin.nbytes == ours.nbytes < 0.8 * sum(2 * layer.keys.nbytes for layer in theirs.layers)
    assert_same_bits(continued(model, twin, tokens), continued(model, copy.deepcopy(theirs), tokens))
    assert_same_states(DynamicCache(ours), theirs)


def test_it_can_be_filled_by_assignment(device):
    cache, states = wt.PackedCache(config=transformers.LlamaConfig(num_hidden_layers=2)), noise(20, device)
    for layer in cache.layers:
        layer.keys, layer.values = (each.clone() for each in states)
        layer.is_initialized = True
    for index in (0, 1):
        assert_same_states([cache.update(*states, index)], [states.repeat(1, 1, 1, 2, 1)])


_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
_MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_GEMMA = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}
_GEMMA |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 6}
# Each model's settings, and which of its first two layers are packed.
MIXED = {
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, [False, True]),
    "qwen3_5_text": (_LINEAR | {"layer_types": ["full_attention", "linear_attention"]}, [True, False]),
    "falcon_h1": (_MAMBA, [True, True]),  # Each layer has both a state and keys.
    "gemma3n_text": (_GEMMA | {"laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4}, [True, True]),
    "gemma4_text": (_GEMMA | {"global_head_dim": 24}, [True, False]),
    "deepseek_v3": ({"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}, [False, False]),
}


@pytest.mark.filterwarnings("ignore:PackedCache leaves")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("kind", MIXED)
def test_other_kinds_of_layer_stay_as_transformers_has_them(device, kind, options):
    settings, packed = MIXED[kind]
    config = transformers.AutoConfig.for_model(kind, **ARCHITECTURES["llama"] | {"num_hidden_layers": 2} | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device)
    ours, theirs = wt.PackedCache(config=config, fused=False), DynamicCache(config=config)
    tokens = random_tokens(length=20, device=device)
    assert_same_bits(continued(model, ours, tokens, **options), continued(model, theirs, tokens, **options))
    assert ours.nbytes and [getattr(layer, "sequences", None) is not None for layer in ours.layers[:2]] == packed


@pytest.mark.parametrize("fused", [False, True])
def test_mla_is_packed_and_gives_the_same_logits(device, fused):
    settings = ARCHITECTURES["llama"] | {"num_key_value_heads": 4, "q_lora_rank": 16, "head_dim": 64}
    config = transformers.AutoConfig.for_model("deepseek_v3", **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().to(device)
    ours, theirs = wt.PackedCache(config=config, fused=fused), DynamicCache(config=config)
    tokens = random_tokens(length=20, device=device)
    actual, expected = (continued(model, cache, tokens) for cache in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=0.02 if fused else 0, rtol=0)
    assert ours.nbytes and all(layer.sequences is not None for layer in ours.layers)


@pytest.mark.parametrize("widths", [(192, 128), (512, 64)])
@torch.no_grad()
def test_keys_and_values_of_different_widths_come_back_and_are_attended_to(device, widths):
    cache = wt.PackedCache(config=transformers.LlamaConfig(num_hidden_layers=1), fused=True)
    states = [torch.randn(2, 1, 40, width, device=device).bfloat16() for width in widths]
    for tokens in (slice(0, 20), slice(20, 39), slice(39, 40)):
        both = cache.update(*(each[:, :, tokens] for each in states), 0)
    query = torch.randn(2, 1, 1, widths[0], device=device).bfloat16()
    actual, expected = (torch.nn.functional.scaled_dot_product_attention(query, *each) for each in (both, states))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
    assert cache.layers[0].sequences is not None
    for returned, given_states in zip(both, states, strict=True):
        assert returned.shape == given_states.shape and torch.equal(returned, given_states)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_drafts_that_are_taken_back_leave_no_trace(device, architecture):
    model, tokens = small_model(architecture).to(device), random_tokens(batch=1, device=device).repeat(1, 5)
    caches = wt.PackedCache(config=model.config, fused=False), DynamicCache(config=model.config)
    assert_same_bits(*(continued(model, cache, tokens, prompt_lookup_num_tokens=3) for cache in caches))


@pytest.mark.parametrize(
    ("states", "reason"),
    [
        (torch.ones(1, 1, 2, 3).bfloat16(), "no head size of 3"),
        (torch.ones(1, 1, 2, 576).bfloat16(), "no keys of 576"),
        (torch.ones(1, 1, 2, 64), "torch.float32"),
        (torch.ones(1, 1, 2, 64, dtype=torch.bfloat16, requires_grad=True), "require gradients"),
    ],
)
def test_what_cannot_be_packed_is_kept_as_it_is_and_named(states, reason):
    cache = wt.PackedCache(config=transformers.LlamaConfig(num_hidden_layers=1))
    with pytest.warns(UserWarning, match=reason):
        keys, _ = [cache.update(states, states, 0) for _ in range(2)][-1]
        assert cache.nbytes == 4 * states.nbytes
    assert torch.equal(keys, states.repeat(1, 1, 2, 1)) and keys.requires_grad == states.requires_grad
