import copy
import weakref

import pytest
import torch
from torch import nn

import welter
import welter.torch as wt
from support import (
    activations,
    assert_near,
    assert_same_bits,
    assert_same_weights,
    bf16_linear,
    logits_of,
    packed_names,
    random_tokens,
    small_model,
)
from welter.torch.matrix import Matrix


@pytest.fixture
def calls(monkeypatch):
    """The names of the operations on packed matrices that have run."""
    names = []
    for name in ("multiply", "multiply_grouped", "decode", "gather_rows"):
        function = getattr(Matrix, name)
        monkeypatch.setattr(Matrix, name, lambda *args, name=name, run=function: names.append(name) or run(*args))
    return names


def test_any_module_that_uses_a_weight_directly_still_works(device):
    reference = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True, device=device, dtype=torch.bfloat16).eval()
    layer, x = wt.compress(copy.deepcopy(reference)), activations(2, 3, 256, device=device)
    assert packed_names(layer) == {"linear1.weight", "linear2.weight", "self_attn.out_proj.weight"}
    with torch.inference_mode():
        assert_near(layer(x), reference(x))


def test_a_lone_linear_is_packed_in_place_and_its_weight_freed():
    linear = bf16_linear()
    original = weakref.ref(linear.weight)
    assert wt.compress(linear) is linear and isinstance(linear, wt.PackedLinear)
    assert original() is None


def test_only_takes_module_and_parameter_names():
    model = wt.compress(small_model(), only=["*.gate_proj", "*up_proj.weight"])
    assert packed_names(model) == {f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up")}
    with pytest.raises(ValueError, match="matches no weight"):
        wt.compress(model, only="*.gaet_proj")


def test_experts_that_cannot_be_packed_are_reported(caplog):
    model = nn.ModuleDict({"router": bf16_linear(), "experts": nn.ParameterList([activations(4, 250, 500)])})
    wt.compress(model)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "Not packed: 1.00 MB" in record.message


@pytest.mark.parametrize("layout", ["palette", "huffman"])
def test_a_models_logits_are_the_same_in_every_run(device, layout):
    reference = small_model("qwen3_moe").to(device)
    first, second = (wt.compress(copy.deepcopy(reference), layout, merge=True) for _ in range(2))
    for model in (first, second, second):
        assert_same_bits(logits_of(model), logits_of(first))


@pytest.mark.parametrize("layout", ["palette", "huffman"])
def test_embeddings_are_looked_up_packed(device, layout, calls):
    reference = nn.Embedding(1000, 250, padding_idx=3, device=device, dtype=torch.bfloat16)
    embedding = wt.compress(copy.deepcopy(reference), layout)
    for rows in (torch.tensor([[999, 0], [3, 0]]), torch.tensor(5, dtype=torch.int32), torch.zeros(0).long()):
        assert_same_bits(embedding(rows.to(device)), reference(rows.to(device)))
    assert calls == ["gather_rows"] * 3


def test_a_row_out_of_range_is_an_error_on_the_cpu():
    embedding = wt.compress(nn.Embedding(256, 256, dtype=torch.bfloat16))
    with pytest.raises(welter.Error, match="256"):
        embedding(torch.tensor([256]))


@pytest.mark.parametrize("architecture", ["gemma", "gpt2", "t5", "qwen3_moe"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_decodes_no_matrix(device, architecture, mode, calls):
    model = wt.compress(small_model(architecture).to(device), exact=False)
    with mode():
        model.generate(random_tokens(device=device), max_new_tokens=2, pad_token_id=0)
    assert "multiply" in calls and "decode" not in calls
    assert calls.count("multiply_grouped") == (4 if architecture == "qwen3_moe" else 0)


# Llama has SwiGLU, Qwen2 adds biases, and Gemma's GELU cannot be fused.
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma"])
def test_merging_leaves_four_products_in_a_layer(device, architecture, calls):
    reference = small_model(architecture)
    model = copy.deepcopy(wt.compress(copy.deepcopy(reference), merge=True)).to(device)
    calls.clear()
    assert_near(logits_of(model), logits_of(reference))
    assert calls.count("multiply") == 4 + 1
    assert wt.weight_bytes(model) < 0.8 * wt.weight_bytes(reference)
    assert_same_weights(model, reference)
    assert_same_bits(logits_of(wt.compress(model, exact=True)), logits_of(reference.to(device)))


def test_merged_projections_take_many_tokens(device):
    reference = small_model(mlp_bias=True).to(device)
    tokens = random_tokens(4, 500 if device == "cuda" else 40, device)
    assert_near(logits_of(wt.compress(copy.deepcopy(reference), merge=True), tokens), logits_of(reference, tokens))


@torch.no_grad()
def test_a_merged_projection_never_serves_another_inputs_output():
    reference = small_model().model.layers[0].self_attn
    attention = wt.compress(copy.deepcopy(reference), merge=True)
    first, second = activations(2, 256), activations(2, 256)
    for name, x in [("q_proj", first), ("k_proj", second), ("v_proj", first), ("k_proj", first)]:
        assert_near(getattr(attention, name)(x), getattr(reference, name)(x))
    first.neg_()
    assert_near(attention.k_proj(first), reference.k_proj(first))


def test_an_mlp_that_only_looks_like_swiglu_keeps_its_own_forward():
    class Clamped(type(small_model().model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=0.1))

    reference = small_model()
    reference.model.layers[0].mlp.__class__ = Clamped
    assert_near(logits_of(wt.compress(copy.deepcopy(reference), merge=True)), logits_of(reference))


def test_exact_rules_out_merging():
    with pytest.raises(ValueError, match="exact=True rules out merge=True"):
        wt.compress(bf16_linear(), exact=True, merge=True)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_moe"])
def test_a_merged_model_compiles_to_one_graph(device, architecture, calls):
    torch.compiler.reset()
    model = wt.compress(small_model(architecture).to(device), merge=True)
    calls.clear()
    expected, eager_calls = logits_of(model), sorted(calls)
    model.compile(fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    calls.clear()
    assert_near(logits_of(model), expected)
    assert sorted(calls) == eager_calls


@pytest.mark.gpu
@pytest.mark.parametrize(("host_experts", "packed_on"), [(False, "cuda"), (True, "cuda"), (True, "cpu")])
def test_experts_run_in_a_cuda_graph(host_experts, packed_on):
    reference = small_model("qwen3_moe").cuda().model.layers[0].mlp
    block = wt.compress(copy.deepcopy(reference).to(packed_on), host_experts=host_experts).cuda()
    assert block.experts.down_proj._storage.packed.is_cpu == host_experts
    x, graph = activations(1, 8, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
        x.normal_()
        graph.replay()
        assert_near(y, reference(x))
    assert_same_weights(block, reference)
