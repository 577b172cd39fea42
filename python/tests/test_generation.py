"""`welter.torch.generate` against transformers' own. FP32, so that no near tie between tokens is broken differently."""

import copy
import functools
from unittest import mock

import pytest
import tokenizers
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    MambaConfig,
    MaxLengthCriteria,
    PreTrainedTokenizerFast,
    StoppingCriteriaList,
)

import welter.torch as wt
from support import ARCHITECTURES, assert_same_bits, random_tokens, small_model
from welter.generate import decoder as decoding
from welter.generate import known, loop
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


@pytest.fixture(autouse=True)
def own_loop_on_a_cpu_too(monkeypatch):
    """A CPU takes Welter's loop only to compile, which would make these tests slow."""
    monkeypatch.setattr(loop, "may_use_own_loop", lambda model, compile: known.knows_model(model))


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


def text_and_scores(generate, device, **options):
    scores = []
    note = lambda tokens, step: scores.append(step.clone()) or step  # noqa: E731
    options = {"attention_mask": MASK.to(device), "max_new_tokens": 8, "pad_token_id": 0} | options
    torch.manual_seed(1)
    return generate(inputs=random_tokens(device=device), logits_processor=[note], **options), torch.cat(scores)


def assert_generates_alike(model, compile=False, **options):
    expected, expected_scores = text_and_scores(model.generate, model.device, **options)
    actual, scores = text_and_scores(functools.partial(wt.generate, model, compile=compile), model.device, **options)
    assert torch.equal(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
    torch.testing.assert_close(scores, expected_scores, atol=2e-3, rtol=0)
    return actual


_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_EXPERTS |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
_EXPERTS |= {"moe_k": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_SMALL = ARCHITECTURES["llama"] | _EXPERTS | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
_SMALL |= {"num_hidden_layers": 2, "initializer_range": 0.2, "tie_word_embeddings": False}
_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}  # Shorter than the text.
_GEMMA4 = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": _BOTH_KINDS["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_OWN_SETTINGS = {
    **dict.fromkeys(["cohere2", "exaone4", "gemma2", "gemma3_text", "gpt_oss", "ministral", "olmo3"], _BOTH_KINDS),
    **{kind: {"sliding_window": 4} for kind in ("mistral", "mixtral", "phi3", "starcoder2")},
    **{kind: _BOTH_KINDS | {"use_sliding_window": True} for kind in ("qwen2", "qwen3")},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16},
    "gemma4_text": _BOTH_KINDS | _GEMMA4,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def known_model(kind):
    text = f"{kind}_text" if f"{kind}_text" in known.MODEL_TYPES else kind
    defaults = AutoConfig.for_model(text)
    names = {*dir(defaults), *defaults.attribute_map}
    settings = {name: value for name, value in _SMALL.items() if name in names} | _OWN_SETTINGS.get(text, {})
    if text != kind:
        settings = {"text_config": settings, "vision_config": _VISION if kind == "gemma3" else None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=torch.float32).eval()


@pytest.mark.parametrize("kind", sorted(known.MODEL_TYPES))
def test_each_known_model_continues_padded_prompts_as_in_transformers(device, kind, steps):
    model = known_model(kind).to(device)
    attention = model.config._attn_implementation
    assert_generates_alike(model, eos_token_id=None)
    assert len(steps) == 7 and model.config._attn_implementation == attention
    assert all(steps) or device == "cpu" or kind not in ("llama", "mistral", "gemma3_text", "gpt2")


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"attention_mask": None, "do_sample": True}], ids=["padded", "sampled"])
def test_an_exact_model_gives_the_scores_of_bf16(device, architecture, options):
    reference = varied_model(architecture, torch.bfloat16).to(device)
    model = wt.compress(copy.deepcopy(reference), exact=True)
    actual = text_and_scores(functools.partial(wt.generate, model, compile=True), device, **options)
    assert_same_bits(actual[1], text_and_scores(reference.generate, device, **options)[1])


def test_a_cpu_takes_the_loop_only_to_compile(monkeypatch):
    monkeypatch.undo()
    model = varied_model()
    assert [loop.may_use_own_loop(model, compile) for compile in (None, False, True)] == [False, False, True]


@pytest.mark.parametrize(("new_tokens", "is_ours"), [(5, True), (6, False), (12, False)])
def test_long_rope_is_known_only_within_its_original_context(device, new_tokens, is_ours, steps):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [3.0] * 32}
    context = {"original_max_position_embeddings": 10}
    model = varied_model("phi3", rope_parameters=rope | context, max_position_embeddings=30, **context)
    assert_generates_alike(model.to(device), max_new_tokens=new_tokens)
    assert bool(steps) == is_ours


def ends_rows_apart(texts, scores, **options):
    return texts.shape[1] >= torch.tensor([7, 9], device=texts.device)


@pytest.mark.parametrize(
    ("criterion", "options", "length"),
    [
        (MaxLengthCriteria(20), {}, 20),  # It takes the place of `max_new_tokens`.
        (MaxLengthCriteria(7), {}, 7),
        (ends_rows_apart, {}, 9),
        (ends_rows_apart, {"eos_token_id": 255}, 9),
    ],
)
def test_the_callers_criteria_say_where_a_text_ends(device, criterion, options, length, steps):
    criteria = StoppingCriteriaList([criterion])
    assert assert_generates_alike(varied_model().to(device), stopping_criteria=criteria, **options).shape[1] == length
    assert steps


def test_no_step_is_taken_ahead_past_the_last_position(device):
    model, ends = varied_model("gpt2", n_positions=8).to(device), StoppingCriteriaList([ends_rows_apart])
    assert assert_generates_alike(model, stopping_criteria=ends, max_new_tokens=50).shape[1] == 9


def test_stop_strings_end_a_text(device):
    model, tokenizer = varied_model(vocab_size=256).to(device), byte_tokenizer()
    stops = tokenizer.batch_decode(assert_generates_alike(model)[:, 7:8])
    assert assert_generates_alike(model, stop_strings=stops, tokenizer=tokenizer).shape[1] <= 8
    model.generation_config.stop_strings = stops
    assert assert_generates_alike(model, tokenizer=tokenizer).shape[1] <= 8


def byte_tokenizer():
    """A token for each of 256 letters."""
    letters = [*"abcdef", *(chr(0x100 + index) for index in range(250))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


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


class OwnNorm(torch.nn.Module):
    """Its result depends on how often it has run, which a graph would not count."""

    calls = 0

    def forward(self, x):
        self.calls = self.calls % 8 + 1
        return x.tanh() * self.calls


def with_shifted_positions(model):
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def shifted(*arguments, **options):
        inputs = prepare(*arguments, **options)
        return inputs | {"position_ids": 2 * inputs["position_ids"]}

    model.prepare_inputs_for_generation = shifted


CHANGES = {
    "a replaced method": with_shifted_positions,
    "a module of the user's": lambda model: setattr(model.model, "norm", OwnNorm()),
    "a subclass": lambda model: setattr(model, "__class__", type("Mine", (type(model),), {})),
    "training": lambda model: model.train(),
    "attention both ways": lambda model: setattr(model.config, "is_causal", False),
    "the model's own settings": lambda model: model.generation_config.update(num_beams=2),
    "no cache": lambda model: setattr(model, "generation_config", GenerationConfig(use_cache=False)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_not_known_goes_to_transformers(device, change, steps):
    model = varied_model(attention_dropout=0.5).to(device)
    CHANGES[change](model)
    assert_generates_alike(model)
    assert not steps


def test_a_hook_on_all_modules_sees_every_step(device, steps):
    with torch.nn.modules.module.register_module_forward_hook(lambda *arguments: None):
        assert_generates_alike(varied_model().to(device))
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


def test_layers_that_compute_with_their_index_are_not_compiled_as_one(compiled_graphs, monkeypatch):
    model = varied_model("gpt2", n_layer=2)
    attention = type(model.transformer.h[0].attn)
    forward = attention.forward
    scaled = lambda self, *args, **options: (forward(self, *args, **options)[0] * (1 + (self.layer_idx == 1)), None)  # noqa: E731
    monkeypatch.setattr(attention, "forward", scaled)
    with pytest.warns(UserWarning, match="without compiling.*their index"):
        assert_generates_alike(model, compile=True)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}], ids=str)
def test_a_step_that_reads_values_on_the_host_is_not_graphed(device, rope, steps):
    model, prompts = varied_model(rope_parameters=rope | {"rope_theta": 1e4}).to(device), random_tokens(device=device)
    reads = rope["rope_type"] == "dynamic"
    with torch.no_grad():
        positions = torch.arange(5, device=device)[None]
        decoder = decoding.Decoder(model, prompts, torch.ones_like(prompts), positions, 9, False)
        with decoding._HostWatcher() as watcher:
            decoder._rehearse()
    assert watcher.saw_the_host == reads
    assert_generates_alike(model)
    assert steps == ([] if reads else [device == "cuda"] * 7)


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
