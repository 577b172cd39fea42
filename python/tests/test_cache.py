"""PackedCache, against transformers' own cache."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

import welter
import welter.torch as wt
from support import random_tokens, small_model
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
    used, entries = ours.pool_entries()
    assert 0 < used <= entries


def test_a_sliding_layer_stops_growing_and_refuses_to_go_back():
    cache = wt.PackedCache(config=transformers.MistralConfig(num_hidden_layers=1, sliding_window=20))
    sizes = set()
    for _ in range(30):
        cache.update(*torch.randn(2, 1, 1, 10, 64).bfloat16(), 0)
        sizes.add(cache.nbytes)
    assert len(sizes) == 1
    with pytest.raises(welter.Error, match="left the window"):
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


def test_what_it_cannot_hold_is_refused_by_name():
    def update(states):
        wt.PackedCache(config=transformers.LlamaConfig(num_hidden_layers=1)).update(states, states, 0)

    with pytest.raises(welter.Error, match="64, 128 or 256, not 96"):
        update(torch.zeros(1, 1, 1, 96).bfloat16())
    with pytest.raises(welter.Error, match=r"needs keys of torch\.bfloat16"):
        update(torch.zeros(1, 1, 1, 64))
    with pytest.raises(welter.Error, match="no gradients"):
        update(torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16, requires_grad=True))
    with pytest.raises(welter.Error, match="encoder-decoder"):
        wt.PackedCache(config=transformers.T5Config())
    with pytest.raises(welter.Error, match="only keys and values"):
        wt.PackedCache(config=transformers.Qwen3NextConfig())
