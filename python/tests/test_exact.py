import copy
import functools
import importlib
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import welter.torch as wt
from support import activations, assert_same_bits, bf16_linear, logits_of, random_tokens, small_model
from welter import _core
from welter.torch import _exact


def test_the_probe_exposes_an_order_that_ordinary_inputs_hide():
    probe = _exact.Probe(256, 1024, "palette", has_bias=True, transposed=False, device=torch.device("cpu"))

    def share_equal(x):
        x, weight, bias = x.float(), probe.weight.float(), probe.bias.float()
        in_thirds = sum(F.linear(*parts) for parts in zip(x.chunk(3, 1), weight.chunk(3, 1), strict=True))
        return ((in_thirds + bias).bfloat16() == (F.linear(x, weight) + bias).bfloat16()).float().mean()

    assert share_equal(activations(32, 1024)) > 0.99
    assert share_equal(probe.inputs(32)) < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "in_features", "out_features"), [("palette", 4096, 14336), ("huffman", 9728, 2560)])
def test_every_count_matches_and_most_are_fused(layout, in_features, out_features):
    linear = bf16_linear(in_features, out_features, bias=False, device="cuda")
    layer = wt.PackedLinear.from_linear(linear, layout, exact=True)
    fused = []
    for tokens in (*range(1, 700, 13), 2000, 5000):
        x = activations(tokens, in_features, device="cuda")
        fused.append(layer.weight._storage.matrix.linear.schedule(tokens).pipeline is _core.Pipeline.direct)
        with torch.no_grad():
            assert_same_bits(layer(x), linear(x))
    assert sum(fused) > len(fused) / 2 and not fused[-1]


def test_the_probe_accepts_the_counts_that_add_as_we_do_and_no_others(monkeypatch):
    probe = _exact.Probe(1024, 256, "palette", has_bias=False, transposed=False, device=torch.device("cpu"))

    def linear(x, weight, bias):
        """Ours, but in another order at 3 tokens, and at 7 in every product but the first."""
        calls.append(len(x))
        if len(x) == 3 or (len(x) == 7 and calls.count(7) > 2):
            return (x.float().flip(1) @ weight.float().flip(1).T).bfloat16()
        first = (inputs == x[0]).all(dim=1).nonzero().item()  # On a CPU, a token's sums may depend on its place.
        return probe.matrix.multiply(inputs)[first : first + len(x)]

    calls, inputs = [], probe.inputs(224)
    monkeypatch.setattr(probe, "inputs", lambda tokens: inputs)
    monkeypatch.setattr(_exact, "F", types.SimpleNamespace(linear=linear))
    assert probe.counts_in_parts(1, [3, 5, 7, 200]) == [5, 200]
    assert probe.counts_in_parts(2, [5]) == []


def test_the_benchmarks_probe_finds_where_each_tile_is_cut(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    cuts_of = importlib.import_module("exact").cuts_of

    def in_parts(x, cuts, kept_as):
        parts = [part.float() for part in x.tensor_split(cuts, dim=1)]
        sums = [functools.reduce(torch.add, (each.sum(1) for each in part.split(16, dim=1))) for part in parts]
        return sum(each.to(kept_as).float() for each in sums).bfloat16().unsqueeze(1).expand(-1, 64)

    for kept_as in (torch.float32, torch.bfloat16):
        tiles = [[], [192], [64, 352]]
        found = cuts_of(lambda x: torch.cat([in_parts(x, cuts, kept_as) for cuts in tiles], 1), activations(9, 512))  # noqa: B023
        assert [(tile["first_row"], tile["cuts"]) for tile in found["tiles"]] == [
            (0, []),
            (64, [192]),
            (128, [64, 352]),
        ]
        assert found["rounds_parts_to_bf16"] == (kept_as is torch.bfloat16)


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_irregular_input_takes_the_way_that_it_takes_in_bf16(device, mode, bias, trainable):
    """PyTorch folds such a batch into one product or not, and the two can add in different orders."""
    linear = bf16_linear(1024, 128, bias, device).requires_grad_(trainable)
    layer, x = wt.PackedLinear.from_linear(linear, exact=True), activations(9, 5, 1024, device=device)

    def products_and_output(module, x):
        with mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = module(x)
        return [event.name for event in profile.events() if event.name.endswith("mm")], y

    for irregular in (x.transpose(0, 1), x[:, ::2], x.unflatten(0, (3, 3)).transpose(0, 2), x[0, 0]):
        (ours, y), (theirs, expected) = (products_and_output(module, irregular) for module in (layer, linear))
        assert ours == theirs
        assert_same_bits(y, expected)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_logits_equal_at_every_batch_and_on_a_long_prompt(device, architecture):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device(device):
        reference = small_model(architecture, **(sizes | {"num_hidden_layers": 2} if device == "cuda" else {}))
    model = wt.compress(copy.deepcopy(reference), exact=True)
    wt.warm_up(model, [1000])
    for batch, length in [(1, 1), (8, 1), (32, 1), (1, 1000)]:
        tokens = random_tokens(batch, length, device)
        assert torch.equal(logits_of(model, tokens), logits_of(reference, tokens))


def test_a_real_model_gives_the_same_200_tokens(device, real_model, real_bundle):
    prompt = AutoTokenizer.from_pretrained(real_model)("The history of the telescope", return_tensors="pt").to(device)
    options = {"max_new_tokens": 200, "min_new_tokens": 200, "do_sample": False}
    load = AutoModelForCausalLM.from_pretrained
    expected = load(real_model, device_map=device).generate(**prompt, **options)
    model = load(real_bundle, device_map=device, quantization_config=wt.WelterConfig(exact=True))
    assert isinstance(model.lm_head.weight, wt.PackedTensor)
    assert torch.equal(model.generate(**prompt, **options), expected)
