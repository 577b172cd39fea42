"""Experts in each form that transformers has. scripts/sweep_architectures.py tries every architecture."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import welter.torch as wt
from support import (
    ARCHITECTURES,
    activations,
    assert_near,
    assert_same_bits,
    assert_same_weights,
    logits_of,
    packed_names,
    save_and_pack,
    small_model,
)
from welter.torch.matrix import Matrix

_DBRX = {"d_model": 256, "n_heads": 4, "n_layers": 1, "vocab_size": 256}
OWN_FORWARD = {
    "llama4_text": ARCHITECTURES["llama"] | {"num_local_experts": 4, "intermediate_size_mlp": 256},
    "jetmoe": {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    | {"num_key_value_heads": 2, "kv_channels": 64, "num_local_experts": 8},
    "dbrx": _DBRX
    | {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"hidden_size": 256, "ffn_hidden_size": 256, "moe_num_experts": 4}},
}


@pytest.mark.parametrize("architecture", OWN_FORWARD)
def test_experts_with_a_forward_of_their_own_load_packed_and_are_never_decoded_whole(device, architecture, tmp_path):
    config = transformers.AutoConfig.for_model(architecture, **OWN_FORWARD[architecture])
    folders = save_and_pack(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tmp_path)
    reference, model = (transformers.AutoModelForCausalLM.from_pretrained(path, device_map=device) for path in folders)
    assert packed_names(model) >= {name for name, weight in reference.named_parameters() if weight.numel() > 2**17}
    assert wt.weight_bytes(model) < 0.8 * wt.weight_bytes(reference)
    with mock.patch.object(Matrix, "decode", side_effect=AssertionError):
        assert_near(logits_of(model), logits_of(reference))
    assert_same_weights(model, reference)
    assert_same_bits(logits_of(wt.compress(model, exact=True)), logits_of(reference))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_multiplies_whole_or_an_expert_at_a_time(device, transposed):
    weight = activations(3, 256, 192, device=device)
    packed = wt.tensor.pack(weight, "palette", transposed=transposed)
    for right in (lambda stack: stack, lambda stack: stack.mT, lambda stack: stack[1:], lambda stack: stack[:, :128]):
        for tokens in (0, 5):
            x = activations(len(right(weight)), tokens, right(weight).shape[1], device=device)
            assert_near(x @ right(packed), x @ right(weight))
            for expert in range(len(x)):
                assert_near(x[expert] @ right(packed)[expert], x[expert] @ right(weight)[expert])


def test_a_norm_after_each_expert_is_applied(device):
    if "has_post_expert_norm" not in use_experts_implementation.__kwdefaults__:
        pytest.skip("this transformers has no such experts")
    reference = small_model("qwen3_moe").to(device)
    experts = reference.model.layers[0].mlp.experts
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda rows, ids: nn.functional.normalize(rows) * (1 + ids[:, None])
    assert_near(logits_of(wt.compress(copy.deepcopy(reference))), logits_of(reference))


def test_transformers_keeps_the_experts_that_welter_does_not_run():
    model = small_model("qwen3_moe")
    theirs = model.config._experts_implementation
    for options in ({"layout": "dense"}, {"exact": True}):
        assert wt.compress(model, exact=False).config._experts_implementation == "welter"
        assert wt.compress(model, **options).config._experts_implementation == theirs
    model.model.layers[0].mlp.experts.has_something_new = True
    assert wt.compress(model).config._experts_implementation == theirs


def test_experts_that_were_cast_still_run(device):
    reference = small_model("qwen3_moe").to(device)
    assert_near(logits_of(wt.compress(copy.deepcopy(reference)).float()), logits_of(reference.float()), 1e-5)
