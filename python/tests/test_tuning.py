"""Memory budgets, plans, decoding ahead and tuning, from PyTorch and from the command line."""

import copy
import functools
import json
import re
import subprocess
from pathlib import Path
from runpy import run_path

import pytest
import torch
from transformers import AutoModelForCausalLM

import welter
import welter.torch as wt
from support import (
    activations,
    assert_near,
    assert_same_bits,
    assert_same_weights,
    least_budget,
    logits_of,
    save_and_pack,
    small_model,
)
from welter import _core, cli
from welter.torch import _ahead, native
from welter.torch.matrix import hooked

forced_plan = run_path(Path(__file__).parents[1] / "benchmarks" / "forced_plan.py")["forced_plan"]
WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}
PIPELINES = ["full-decode", "exponent-decode", "palette-transcode"]

pytestmark = pytest.mark.usefixtures("no_plan")


def layouts_of(model):
    return [weight._storage.info.layout for weight in model.parameters() if isinstance(weight, wt.PackedTensor)]


def watch_passes(monkeypatch):
    """The token counts of the products that a pass has slots for."""
    counts, native_for = [], _ahead.Pass.native_for

    def watched(running, device, tokens):
        native = native_for(running, device, tokens)
        if native is not None and running._slots.numel():
            counts.append(tokens)
        return native

    monkeypatch.setattr(_ahead.Pass, "native_for", watched)
    return counts


def write_plan(path, gpu, **entry):
    matrix = {"layout": "palette", "out_features": 256, "in_features": 256} | entry
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "gpu": gpu, "buckets": [{"tokens": 8, "matrices": [matrix]}]}))
    return path


def native_tune(*arguments):
    return subprocess.run(
        [cli.NATIVE_PROGRAM, "tune", *map(str, arguments)], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("architecture", "merge"), [("llama", False), ("llama", True), ("gemma", True), ("gpt2", False)]
)
def test_the_least_budget_named_is_exactly_what_loading_takes(architecture, merge, device, tmp_path):
    original = small_model(architecture, **({} if architecture == "gpt2" else WIDE))
    _, bundle = save_and_pack(original, tmp_path)

    def load(memory):
        options = wt.WelterConfig(memory=memory, merge=merge)
        return AutoModelForCausalLM.from_pretrained(bundle, device_map=device, quantization_config=options)

    least = least_budget(load)
    assert least == least_budget(lambda memory: wt.compress(original, memory=memory, merge=merge))
    assert not layouts_of(original)
    model = load(least)
    assert wt.weight_bytes(model) == least
    assert_same_weights(model, original)
    assert "quantization_config" not in model.config.to_dict()


def test_a_budget_mixes_the_layouts_and_counts_the_slots():
    model = small_model(**WIDE)
    most = wt.weight_bytes(wt.compress(model, memory="1GiB"))
    assert set(layouts_of(model)) == {"palette"}
    least = least_budget(lambda memory: wt.compress(model, memory=memory))
    middle = (least + most) // 2
    assert least < wt.weight_bytes(wt.compress(model, memory=middle)) <= middle
    assert {"palette", "huffman"} == set(layouts_of(model.model.layers[0])) == set(layouts_of(model.model.layers[1]))
    assert (
        least_budget(lambda memory: wt.compress(model, memory=memory, decode_ahead=True)) == least + 2 * 2 * 512 * 512
    )


def test_a_budget_holds_for_experts_that_could_only_be_estimated(tmp_path):
    original = small_model("mixtral")
    for weight in original.model.layers[0].mlp.experts.parameters():
        weight.data[..., ::12] *= 2**-20  # Larger when packed than typical weights are.
    _, bundle = save_and_pack(original, tmp_path)
    budget = wt.weight_bytes(wt.compress(original)) - 1000
    model = AutoModelForCausalLM.from_pretrained(bundle, quantization_config=wt.WelterConfig(memory=budget))
    assert wt.weight_bytes(model) <= budget


def test_bad_options_are_refused_before_any_work(tmp_path):
    model = small_model()
    with pytest.raises(welter.Error, match="not an amount of memory"):
        wt.compress(model, memory="lots")
    with pytest.raises(ValueError, match="layout must be 'auto'"):
        wt.compress(model, layout="huffman", memory="1GB")
    with pytest.raises(ValueError, match="rules out"):
        wt.compress(model, exact=True, decode_ahead=True)
    with pytest.raises(welter.Error, match=r"matrices\[0\].pipeline is missing"):
        wt.compress(model, plan=write_plan(tmp_path / "plan.json", "any"))
    with pytest.raises(welter.Error, match="on one GPU"):
        wt.tune(model, print)
    assert not layouts_of(model)
    assert native_tune(tmp_path, "--memory", "lots").returncode == 2
    on_cpu = native_tune(tmp_path, "--device", "cpu")
    assert on_cpu.returncode == 1 and "needs a GPU" in on_cpu.stderr


def test_a_plan_for_another_device_is_ignored_with_a_warning(device, tmp_path):
    plan = write_plan(tmp_path / "plan.json", "Voodoo", pipeline="full-decode", decode_multiprocessors=0)
    model = small_model().to(device)
    expected = logits_of(wt.compress(model, exact=False))
    with pytest.warns(UserWarning, match="ignoring the plan"):
        wt.compress(model, plan=plan, decode_ahead=True)
    assert_same_bits(logits_of(copy.deepcopy(model)), expected)


@pytest.mark.gpu
def test_loading_picks_up_the_cached_plan(tmp_path):
    gpu = _core.gpu_name(0)
    cached = tmp_path / "cache/welter/plans" / (re.sub("[^A-Za-z0-9]", "-", gpu) + ".json")
    write_plan(cached, gpu, pipeline="full-decode", decode_multiprocessors=0)
    layer = wt.compress(torch.nn.Linear(256, 256, device="cuda", dtype=torch.bfloat16), exact=False)
    pipelines = []
    with torch.no_grad(), hooked(lambda matrix, tokens, linear: pipelines.append(linear.schedule(tokens).pipeline)):
        for tokens in (4, 5, 8, 9):
            layer(activations(tokens, 256, device="cuda"))
    assert [pipeline is _core.Pipeline.full_decode for pipeline in pipelines] == [False, True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", PIPELINES)
@torch.no_grad()
def test_decoding_ahead_changes_no_bit(pipeline, monkeypatch):
    layers = small_model(**WIDE | {"num_hidden_layers": 3}).model.layers
    model = torch.nn.Sequential(*(layer.mlp for layer in layers)).cuda()
    x = activations(64, 512, device="cuda") * 4
    reference = model(x)
    wt.compress(model, "huffman", merge=True, decode_ahead=True)
    all_multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    wt.use_plan(forced_plan(model, 64, pipeline))
    expected, expected_backwards = model(x), model[0](model[1](model[2](x)))
    assert_near(expected, reference, 0.05)

    wt.use_plan(forced_plan(model, 64, pipeline, all_multiprocessors))
    assert_near(model[2](model[1](model[0](x))), expected, 0.05)  # Outside a pass, by the built-in rule.
    from_slots = watch_passes(monkeypatch)
    assert_same_bits(model(x), expected)
    with wt.decoding_ahead(model):
        assert_same_bits(model[0](model[1](model[2](x))), expected_backwards)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = model(x)
    for _ in range(2):
        graph.replay()
        assert_same_bits(replayed, expected)
    assert from_slots == [64] * 3 * 6


@pytest.mark.gpu
@torch.no_grad()
def test_an_exact_product_stays_out_of_another_models_pass(monkeypatch):
    model = wt.compress(small_model(**WIDE).cuda(), "huffman", decode_ahead=True)
    wt.use_plan(forced_plan(model, 64, "full-decode", 16))
    plain = torch.nn.Linear(4096, 64, dtype=torch.bfloat16, device="cuda")  # Too few rows for a fused exact product.
    exact, x = wt.PackedLinear.from_linear(plain, exact=True), activations(64, 4096, device="cuda")
    from_slots = watch_passes(monkeypatch)
    with wt.decoding_ahead(model):
        assert_same_bits(exact(x), plain(x))
    assert not from_slots


@pytest.mark.gpu
def test_the_compiled_step_of_generate_decodes_ahead(monkeypatch):
    model = wt.compress(small_model(**WIDE).cuda(), "huffman", merge=True, decode_ahead=True)
    prompts = torch.arange(6, device="cuda").view(2, 3)
    wt.use_plan(forced_plan(model, 2, "full-decode", 16))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    from_slots = watch_passes(monkeypatch)
    counts = []
    with hooked(lambda matrix, count, linear: counts.append(count)):
        tokens = wt.generate(model, prompts, max_new_tokens=3, compile=True)[0, 3:]
    # The prefill's layers have 6 tokens. Its head alone has 2, outside their pass.
    assert len(tokens) == 3 and counts.count(2) == len(from_slots) + 1


@pytest.mark.gpu
def test_tuning_a_model_saves_and_uses_what_it_reports(tmp_path):
    model = wt.compress(small_model(**WIDE).cuda(), "huffman", exact=False)
    x = torch.arange(64, device="cuda")[:, None]
    expected, lines = model(x).logits, []
    report = wt.tune(model, lambda tokens: model(x[:tokens]), [1, 64], seconds=120, progress=lines.append)
    assert [step["tokens"] for step in report["steps"]] == [1, 64]
    assert all(0 < step["tuned_seconds"] <= step["untuned_seconds"] and step["trials"] > 3 for step in report["steps"])
    assert report["plan"].startswith(str(tmp_path)) and "huffman 512x512" in lines[0]
    entries = sum(len(step["choices"]) for step in report["steps"])
    assert len(_core.read_plan(report["plan"])) == len(native.scheduler_on(x.device.index).plan) == entries
    assert_near(model(x).logits, expected, 0.05)


@pytest.mark.gpu
def test_the_native_program_tunes_a_bundle(tmp_path):
    _, bundle = save_and_pack(small_model(**WIDE), tmp_path)
    plan = tmp_path / "plan.json"
    done = native_tune(bundle, "--layout=huffman", "--tokens=1,64", "--seconds=120", "--plan", plan, "--json")
    assert done.returncode == 0, done.stderr
    assert "huffman 1024x512" in done.stderr and "warning" not in done.stderr
    steps = json.loads(done.stdout)["steps"]
    assert len(_core.read_plan(plan)) == sum(len(step["choices"]) for step in steps)
    assert "least that would do" in native_tune(bundle, "--memory=1MB").stderr
