"""Speculative decoding in the real vLLM, with packed targets and packed drafts. `make test-vllm` runs this."""

import gc
import weakref

import pytest
import safetensors.torch
import torch

import welter
from support import assert_near, assert_same_bits, edit_config, save_and_pack
from vllm_support import (
    TOKENS,
    assert_right,
    centred_logits,
    drafts_of,
    eagle_in,
    engine,
    generate,
    graphed,
    model_of,
    saved,
)
from welter.torch import slabs

pytestmark = pytest.mark.usefixtures("private_vllm")

PROMPTS = [TOKENS[0].tolist(), TOKENS[0, :3].tolist()]


def packed(folder):
    bundle = folder.with_suffix(".welter")
    welter.pack(folder, bundle)
    return bundle


def speculate(target, reference, folder, **settings):
    """Checks the answers. Returns the draft's packed weights, and the fraction of its tokens that were accepted."""
    options = {"speculative_config": {"num_speculative_tokens": 2} | settings, "disable_log_stats": False}
    with engine(target, **options | graphed()) as llm:
        assert_right(generate(llm, PROMPTS), reference)
        llm.collective_rpc("save_draft_weights", args=(str(folder / "draft.pt"),))
        drafted, accepted = drafts_of(llm)
    return torch.load(folder / "draft.pt"), accepted / drafted


@pytest.mark.parametrize("bundles", ["target", "draft", "target and draft"])
def test_a_draft_model_that_equals_its_target_is_accepted(bundles, tmp_path):
    model = model_of()
    folders = save_and_pack(model, tmp_path)
    target, draft = (folders[role in bundles] for role in ("target", "draft"))
    weights, acceptance = speculate(target, model, tmp_path, method="draft_model", model=str(draft))
    assert acceptance > 0.7 and len(weights) == (10 if "draft" in bundles else 0)


@pytest.mark.parametrize("is_bundle", [False, True])
def test_an_eagle_draft_is_packed_if_it_is_a_bundle(is_bundle, tmp_path):
    model, draft = model_of(), eagle_in(tmp_path / "eagle")
    settings = {"method": "eagle", "model": str(packed(draft) if is_bundle else draft)}
    weights, _ = speculate(save_and_pack(model, tmp_path)[1], model, tmp_path, **settings)
    assert ("model.layers.0.mlp.down_proj.weight" in weights) == is_bundle


@pytest.mark.vllm_ci
def test_an_eagle_draft_that_takes_the_targets_method_is_packed(tmp_path):
    """With these settings MiniCPM computes what Llama does."""
    settings = {"architectures": ["MiniCPMForCausalLM"], "scale_emb": 1, "scale_depth": 2**0.5, "dim_model_base": 256}
    model, head = model_of(), model_of(num_hidden_layers=1)
    tensors = {name.replace(".layers.", ".eagle_layers."): each for name, each in head.state_dict().items()}
    tensors |= {f"model.input_norm{index}.weight": torch.ones(256).bfloat16() for index in (1, 2)}
    tensors["model.fc.weight"] = 0.05 * torch.randn(256, 512).bfloat16()
    target, draft = saved(model, tmp_path / "target"), saved(head, tmp_path / "draft")
    safetensors.torch.save_file(tensors, draft / "model.safetensors")
    for folder in (target, draft):
        edit_config(folder, **settings)
    weights, _ = speculate(packed(target), model, tmp_path, method="eagle", model=str(draft))
    for name in ("model.eagle_layers.0.mlp.down_proj.weight", "lm_head.weight"):
        assert_same_bits(weights[name], tensors[name])


def deepseek_with_mtp(folder):
    """Writes a model whose second layer is its MTP draft. Returns that layer."""
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "n_group": 1}
    sizes |= {"topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 256, "num_key_value_heads": 4}
    model = model_of("deepseek_v3", **sizes, topk_method="noaux_tc", scoring_func="sigmoid", initializer_range=0.02)
    tensors = safetensors.torch.load_file(saved(model, folder) / "model.safetensors")
    extras = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), tensors["model.norm.weight"])
    extras |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
    extras["eh_proj"] = 0.05 * torch.randn(256, 512).bfloat16()
    tensors |= {f"model.layers.1.{name}.weight": each for name, each in extras.items()}
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=1, num_nextn_predict_layers=1)
    return model.model.layers[1]


def test_an_mtp_drafts_discarded_head_leaves_nothing_in_a_slab(tmp_path, monkeypatch):
    def noting(storages, *args, move=slabs.move_together):
        move(storages, *args)
        filled.append([weakref.ref(each) for each in storages])

    filled = []
    monkeypatch.setattr(slabs, "move_together", noting)
    layer = deepseek_with_mtp(tmp_path / "model")
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}, "disable_log_stats": False}
    with engine(tmp_path / "model", **options) as llm:
        expected = centred_logits(llm)
    with engine(packed(tmp_path / "model"), **options) as llm:
        assert_near(centred_logits(llm), expected)
        generate(llm, PROMPTS)
        gc.collect()
        lives = [{each() is not None for each in slab} for slab in filled]
        assert drafts_of(llm)[0] > 0
        (draft,) = llm.collective_rpc(lambda worker: worker.get_draft_model().model.layers["1"].mtp_block)
        assert_same_bits(draft.mlp.experts.routed_experts.w2_weight.unpack(), layer.mlp.experts.down_proj)
    assert {False} in lives and {False, True} not in lives
