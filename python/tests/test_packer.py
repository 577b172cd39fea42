"""The packer, driven as an engine would drive it, and through `compress` and `from_pretrained`."""

import copy
import gc
import random
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import welter.torch as wt
from support import (
    assert_near,
    assert_same_bits,
    assert_same_weights,
    least_budget,
    logits_of,
    packed_names,
    save_and_pack,
    small_model,
    watch_decoded_bytes,
)
from welter import _core
from welter.torch import slabs
from welter.torch.files import StoredTensor
from welter.torch.merge import MergedLinear
from welter.torch.packer import Merge, Options, Packer, Weight
from welter.torch.storage import Storage


@pytest.fixture
def encoded(monkeypatch):
    """The number of values in each matrix that has been encoded."""
    counts, encode = [], _core.encode
    monkeypatch.setattr(_core, "encode", lambda *call: counts.append(call[1] * call[2]) or encode(*call))
    return counts


def matrices(count, rows=512):
    generator = torch.Generator().manual_seed(count)
    return {f"w{index}": torch.randn(rows, 256, generator=generator).bfloat16() for index in range(count)}


def serve(values, tables=(), **options):
    """What a server does: it cannot read a weight before that weight's turn."""
    weights = {name: Weight(each.shape, is_table=name in tables) for name, each in values.items()}
    packer, model = Packer(Options(**options), weights, served_as=Storage), nn.ParameterDict()
    for name, each in values.items():
        model[name] = packer.pack(name, each)[name]
    packer.finish(model)
    return model


def layouts_of(model):
    packed = (weight for weight in model.parameters() if isinstance(weight, wt.PackedTensor))
    return [weight._storage.info.layout for weight in packed]


def middle_budget(model, **options):
    return (
        sum(wt.weight_bytes(wt.compress(copy.deepcopy(model), each, **options)) for each in ("palette", "huffman")) // 2
    )


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gemma", "qwen3_moe"])
def test_each_weight_is_encoded_once(architecture, has_budget, merge, encoded, tmp_path):
    original = small_model(architecture, num_hidden_layers=2)
    _, bundle = save_and_pack(original, tmp_path)
    options = {"merge": merge, "memory": middle_budget(original, merge=merge) if has_budget else None}
    for pack in (
        lambda: wt.compress(copy.deepcopy(original), **options),
        lambda: AutoModelForCausalLM.from_pretrained(bundle, quantization_config=wt.WelterConfig(**options)),
    ):
        encoded.clear()
        model = pack()
        assert sum(encoded) == sum(each.numel() for each in model.parameters() if isinstance(each, wt.PackedTensor))
        assert isinstance(model.model.layers[1].self_attn.k_proj, MergedLinear) == merge
        assert set(layouts_of(model)) == ({"palette", "huffman"} if has_budget else {"palette"})
        assert_same_weights(model, original)


def test_merging_frees_the_bf16_weights_without_the_garbage_collector():
    model = small_model()
    weights = [weakref.ref(weight) for weight in model.parameters() if weight.dim() == 2]
    gc.disable()
    try:
        wt.compress(model, merge=True)
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_merging_at_load_holds_only_one_merge_in_bf16(tmp_path, monkeypatch):
    original = small_model(num_hidden_layers=4)
    _, bundle = save_and_pack(original, tmp_path)
    held_bytes = watch_decoded_bytes(StoredTensor, monkeypatch)
    model = AutoModelForCausalLM.from_pretrained(bundle, quantization_config=wt.WelterConfig(merge=True))
    assert max(held_bytes) < wt.weight_bytes(original) / 8
    assert_same_bits(logits_of(model), logits_of(wt.compress(original, merge=True)))


def test_projections_whose_sibling_is_missing_are_packed_apart(tmp_path):
    original = small_model()
    original.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.self_attn.v_proj.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=wt.WelterConfig(merge=True))
    attention = model.model.layers[0].self_attn
    assert packed_names(attention) == {"q_proj.weight", "k_proj.weight", "o_proj.weight"}
    attention.v_proj = original.model.layers[0].self_attn.v_proj
    assert_same_weights(model, original)


def test_an_offloaded_model_is_not_merged(tmp_path):
    original = small_model(num_hidden_layers=2)
    _, bundle = save_and_pack(original, tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = AutoModelForCausalLM.from_pretrained(
        bundle,
        device_map=places | {"model.layers.1": "disk"},
        offload_folder=tmp_path / "offload",
        quantization_config=wt.WelterConfig(merge=True),
    )
    assert not model.model.layers[0].mlp.up_proj.weight._storage.packing.merged
    assert_near(logits_of(model), logits_of(original))


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_of_merges_may_come_in_any_order(seed, encoded):
    values = matrices(6)
    merges = [Merge(("w0", "w1", "w2")), Merge(("w4", "w5"), interleaved=True)]
    packer, held = Packer(Options(), {name: Weight(each.shape) for name, each in values.items()}, merges), {}
    for name in random.Random(seed).sample(list(values), len(values)):
        held |= packer.pack(name, values[name])
    assert sorted(encoded) == [512 * 256 * parts for parts in (1, 2, 3)]
    assert len({weight._storage for weight in held.values()}) == 3
    for name, each in values.items():
        assert_same_bits(held[name], each)


@pytest.mark.parametrize("tightness", [0.1, 0.5, 0.9])
def test_a_budget_is_met_with_weights_that_cannot_be_read_ahead(tightness, encoded):
    values = matrices(24)
    most, least = (wt.weight_bytes(serve(values, layout=layout)) for layout in ("palette", "huffman"))
    budget = round(most - tightness * (most - least))
    encoded.clear()
    model = serve(values, memory=budget)
    assert len(encoded) == len(values)
    assert budget - 2 * (most - least) / len(values) < wt.weight_bytes(model) <= budget
    layouts = layouts_of(model)
    assert abs(layouts[:12].count("huffman") - layouts[12:].count("huffman")) <= 2


def test_a_budget_holds_when_the_last_weights_are_larger_than_the_first_suggest():
    values = matrices(12)
    for name in ("w10", "w11"):
        values[name][:, ::8] *= 2**-20
    least = least_budget(lambda memory: serve(values, memory=memory))
    model = serve(values, memory=least)
    assert wt.weight_bytes(model) == least
    for name, each in values.items():
        assert_same_bits(model[name], each)


def test_a_budget_that_experts_cannot_meet_is_refused_with_the_least_that_would_do(tmp_path):
    _, bundle = save_and_pack(small_model("mixtral"), tmp_path)  # Loading stacks them, so they cannot be read ahead.

    def load(memory):
        return AutoModelForCausalLM.from_pretrained(bundle, quantization_config=wt.WelterConfig(memory=memory))

    least = least_budget(load)
    assert wt.weight_bytes(load(least)) == least


def test_a_budget_counts_the_matrices_that_grow_for_batch_invariance():
    model = small_model(hidden_size=16, intermediate_size=24, head_dim=4)
    bf16_bytes = wt.weight_bytes(model)
    least = least_budget(lambda memory: wt.compress(model, memory=memory, batch_invariant=True))
    assert wt.weight_bytes(wt.compress(model, memory=least, batch_invariant=True)) == least > bf16_bytes


def test_a_served_matrix_has_room_to_grow_unless_a_budget_needs_it():
    def spare_bytes(model):
        return [each._storage.handle.untyped_storage().nbytes() - each.nbytes for each in model.parameters()]

    values = matrices(3, rows=4096)
    model = serve(values, layout="huffman")
    assert min(spare_bytes(model)) >= slabs.ROOM * model["w0"].nbytes * 0.99 > 4096
    assert max(spare_bytes(serve(values, memory=wt.weight_bytes(model)))) < 512


def test_slabs_are_filled_while_a_server_loads(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 300_000)
    values = matrices(3)
    packer = Packer(Options(), {name: Weight(each.shape) for name, each in values.items()}, served_as=Storage)
    first, second, third = (packer.pack(name, each)[name]._storage for name, each in values.items())
    assert set(first.neighbours) == {first, second} and third.neighbours is None


def test_a_discarded_table_frees_its_slab(monkeypatch):
    made, new_slab = [], slabs._new_slab

    def watched(*arguments):
        slab = new_slab(*arguments)
        made.append(weakref.ref(slab.untyped_storage()))
        return slab

    monkeypatch.setattr(slabs, "_new_slab", watched)
    model = serve(matrices(4), tables=["w1"])
    del model["w1"]
    gc.collect()
    held_bytes = sum(slab().nbytes() for slab in made if slab() is not None)
    assert wt.weight_bytes(model) <= held_bytes < 1.01 * wt.weight_bytes(model)


def description(model):
    """All that packing decides about a model, and all that it could leave behind."""

    def held(weight):
        if not isinstance(weight, wt.PackedTensor):
            return weight.requires_grad
        return weight._storage.packing, weight._storage.info.layout, weight.nbytes, weight.trainable

    def attributes(module):
        return {name: len(value) if name.endswith("hooks") else None for name, value in vars(module).items()}

    modules = [(type(module), attributes(module)) for module in model.modules()]
    return modules, {name: held(each) for name, each in model.named_parameters()}, model.config._experts_implementation


CHOICES = [
    {"layout": "dense"},
    {},
    {"layout": "huffman"},
    {"merge": True},
    {"layout": "block", "merge": True, "decode_ahead": True},
    {"exact": True},
    {"memory": "1GiB"},
    {"host_experts": True},
    {"batch_invariant": True},
    {"layout": "dense", "batch_invariant": True, "merge": True},
]


@pytest.mark.parametrize("architecture", ["gemma", "gpt2", "qwen3_moe", "tiny"])
def test_packing_again_gives_what_a_fresh_packing_would(architecture):
    if architecture == "tiny":  # Its matrices are packed only for batch invariance.
        original = small_model(hidden_size=16, intermediate_size=24, head_dim=4)
    else:
        original = small_model(architecture)
    [module for module in original.modules() if hasattr(module, "weight") and module.weight.dim() == 2][
        1
    ].requires_grad_(False)
    choices = [each for each in CHOICES if architecture != "qwen3_moe" or "batch_invariant" not in each]
    fresh = [wt.compress(copy.deepcopy(original), **options) for options in choices]
    assert description(fresh[0]) == description(original)

    model, order = copy.deepcopy(original), random.Random(0).choices(range(len(choices)), k=20)
    for index in [*order, *(step for each in range(len(choices)) for step in (each, 0))]:
        wt.compress(model, **choices[index])
        assert description(model) == description(fresh[index])
        assert_same_bits(logits_of(model), logits_of(fresh[index]))
    assert_same_bits(logits_of(model), logits_of(original))


def test_unpacking_one_projection_frees_its_merged_matrix():
    original = small_model()
    model = wt.compress(wt.compress(copy.deepcopy(original), "huffman", merge=True), "dense", only="*.k_proj")
    attention = model.model.layers[0].self_attn
    assert [attention.q_proj.layout, type(attention.k_proj), attention.v_proj.layout] == [
        "huffman",
        nn.Linear,
        "huffman",
    ]
    assert not attention.q_proj.weight._storage.packing.merged and "forward" not in vars(attention)
    assert_same_weights(model, original)


def test_tied_projections_stay_tied_and_apart():
    original = small_model()
    attention = original.model.layers[0].self_attn
    attention.v_proj.weight = attention.k_proj.weight
    expected = logits_of(original)
    assert_near(logits_of(wt.compress(original, merge=True)), expected)
    assert attention.v_proj.weight is attention.k_proj.weight
