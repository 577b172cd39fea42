"""`welter.torch.generate` against transformers' own. FP32, so that no near tie between tokens is broken differently."""

import functools
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, MambaConfig

import welter.torch as wt
from support import random_tokens, small_model
from welter.generate import decoder as decoding
from welter.generate.attention import group_attention

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


@pytest.fixture
def steps(monkeypatch):
    """For each step of Welter's own loop, whether it was the replay of a graph."""
    taken, advance = [], decoding.Decoder.advance

    def note(decoder, tokens):
        taken.append(decoder._graph is not None)
        advance(decoder, tokens)

    monkeypatch.setattr(decoding.Decoder, "advance", note)
    return taken


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The graphs that PyTorch is asked to compile. They run as they are."""
    graphs = []
    torch.compiler.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return graphs


def varied_model(architecture="llama", dtype=torch.float32, **overrides):
    """With the usual small weights, a model repeats one token whatever its cache holds."""
    return small_model(architecture, dtype, initializer_range=0.2, tie_word_embeddings=False, **overrides)


def assert_generates_alike(model, compile=False, **options):
    options = {"attention_mask": MASK.to(model.device), "max_new_tokens": 8, "pad_token_id": 0} | options
    torch.manual_seed(1)
    expected = model.generate(inputs=random_tokens(device=model.device), **options)
    torch.manual_seed(1)
    actual = wt.generate(model, random_tokens(device=model.device), compile=compile, **options)
    assert torch.equal(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
    return actual


# Mistral's window is shorter than the text.
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_padded_prompts_go_on_as_in_transformers(device, architecture, steps):
    model = varied_model(architecture).to(device)
    texts = assert_generates_alike(model)
    assert len(texts[:, 5:].unique()) > 4 and steps == [device == "cuda"] * 7
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 2.0, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(2, 40)), "max_new_tokens": 30},
        {"attention_mask": None},
    ],
    ids=lambda options: next(iter(options)),
)
def test_sampling_penalties_and_stops_are_transformers_own(device, options, steps):
    assert_generates_alike(varied_model().to(device), **options)
    assert steps


def test_a_text_may_fill_the_context_or_be_one_token(device):
    model = varied_model("gpt2", n_positions=16).to(device)
    for count in (1, 2, 12):
        assert assert_generates_alike(model, max_new_tokens=count).shape[1] == 5 + count


def test_the_cache_grows_with_the_text(device, monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_TOKENS_AHEAD", 2)
    monkeypatch.setattr(decoding, "_LEAST_CAPACITY", 8)
    with mock.patch.object(decoding.Decoder, "_grow", autospec=True, side_effect=decoding.Decoder._grow) as grow:
        assert_generates_alike(varied_model().to(device), max_new_tokens=16)
    assert grow.call_count == 2


@pytest.mark.parametrize("options", [{}, {"num_beams": 1, "return_dict_in_generate": True}], ids=["ours", "theirs"])
def test_a_streamer_gets_the_prompt_and_each_token_once(device, options):
    streamer, model = mock.Mock(), varied_model().to(device)
    texts = wt.generate(
        model, random_tokens(device=device), max_new_tokens=4, streamer=streamer, compile=False, **options
    )
    parts = [call.args[0].view(2, -1) for call in streamer.put.call_args_list]
    assert torch.equal(torch.cat(parts, dim=1), getattr(texts, "sequences", texts).cpu())
    streamer.end.assert_called_once()


def test_what_a_graph_cannot_do_goes_to_transformers(device, steps):
    model = varied_model().to(device)
    assert_generates_alike(model, num_beams=2)
    assert assert_generates_alike(model, return_dict_in_generate=True, output_scores=True).scores
    hook = model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    assert_generates_alike(model)
    hook.remove()
    assert_generates_alike(get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    assert_generates_alike(small_model("t5", torch.float32).to(device))
    mamba = AutoModelForCausalLM.from_config(MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=1))
    assert_generates_alike(mamba.eval().to(device))
    assert not steps


def test_an_adapter_runs_in_the_loop(device, steps):
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    assert_generates_alike(get_peft_model(varied_model().to(device), lora).eval())
    assert steps


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_packed_model_follows_its_weights_from_call_to_call(device, architecture, steps):
    model = wt.compress(varied_model(architecture, torch.bfloat16).to(device), merge=True)
    prompts = random_tokens(device=device)
    before = wt.generate(model, prompts, max_new_tokens=3, compile=False)
    with torch.no_grad():
        model.lm_head.weight.copy_(model.lm_head.weight.roll(1, 0))
        scores = model(before[:, :-1]).logits[:, 4:].roll(-1, -1).float()
    assert (scores.gather(-1, before[:, 5:, None])[..., 0] > scores.amax(-1) - 0.5).all()
    assert torch.equal(wt.generate(model, prompts, max_new_tokens=3, compile=False)[:, 5], (before[:, 5] + 1) % 256)
    assert steps == [device == "cuda"] * 4


@pytest.mark.filterwarnings("error:generating without compiling")
def test_one_compiled_layer_serves_every_layer_and_call(device, compiled_graphs):
    model = wt.compress(varied_model(dtype=torch.bfloat16, num_hidden_layers=3).to(device), merge=True)
    prompts = random_tokens(device=device)
    expected = wt.generate(model, prompts, max_new_tokens=6, compile=False)
    for count in (6, 4):
        assert torch.equal(wt.generate(model, prompts, max_new_tokens=count, compile=True), expected[:, : 5 + count])
    (graph,) = compiled_graphs
    assert sum("linear" in str(node.target) for node in graph.graph.nodes) == 4  # Merging holds there too.


def test_layers_that_compute_with_their_index_are_not_compiled_as_one(compiled_graphs):
    model = varied_model(num_hidden_layers=2)

    class Scaled(type(model.model.layers[0].self_attn)):
        def forward(self, *arguments, **options):
            output, weights = super().forward(*arguments, **options)
            return output * (3 if self.layer_idx == 1 else 1), weights

    for layer in model.model.layers:
        layer.self_attn.__class__ = Scaled
    with pytest.warns(UserWarning, match="without compiling.*their index"):
        assert_generates_alike(model, compile=True)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}], ids=str)
def test_a_step_that_reads_values_on_the_host_is_not_graphed(device, rope, steps):
    model, prompts = varied_model(rope_parameters=rope | {"rope_theta": 1e4}).to(device), random_tokens(device=device)
    reads = rope["rope_type"] == "dynamic"
    with torch.no_grad():
        positions = torch.arange(5, device=device)[None]
        decoder = decoding.Decoder(model, prompts, torch.ones_like(prompts), positions, 9, False, False)
        with decoding._HostWatcher() as watcher:
            decoder._rehearse()
    assert watcher.saw_the_host == reads
    assert_generates_alike(model)
    assert steps == [device == "cuda" and not reads] * 7


@torch.no_grad()
def test_grouped_attention_gives_a_decode_step_the_same_logits(device):
    model, tokens = small_model("gemma3_text", torch.float32).to(device), random_tokens(device=device)
    mask = MASK.to(device)
    expected = model(tokens, mask).logits[:, -1:]
    group_attention(model)
    assert model.config._attn_implementation != "sdpa"
    name = decoding.cache_argument(model)
    cache = {name: model(tokens[:, :-1], mask[:, :-1])[name]}
    torch.testing.assert_close(model(tokens[:, -1:], mask, **cache).logits, expected, atol=1e-4, rtol=0)
