import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import welter.torch as wt
from support import assert_near, assert_same_bits, logits_of, packed_names, random_tokens, save_and_pack, small_model


def with_lora(model, seed=0):
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def loss_of(model):
    tokens = random_tokens(device=model.device)
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("options", [{"exact": True}, {}, {"merge": True}], ids=["exact", "plain", "merged"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_gradients_match_bf16s_and_the_loss_falls(device, architecture, options):
    base = small_model(architecture).to(device)
    model, reference = with_lora(wt.compress(copy.deepcopy(base), **options)).eval(), with_lora(base).eval()
    first_loss = loss_of(model)
    first_loss.backward()
    loss_of(reference).backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained and all("lora_" in name for name in trained)
    for name, weight in trained.items():
        expected = reference.get_parameter(name).grad
        assert expected.any()
        assert_same_bits(weight.grad, expected) if "exact" in options else assert_near(weight.grad, expected, 0.05)

    optimizer = torch.optim.Adam(trained.values(), lr=3e-3)
    for _ in range(5):
        optimizer.step()
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
    assert loss < 0.9 * first_loss


def test_gradients_pass_through_packed_experts(device):
    base = small_model("qwen3_moe").to(device)
    gradients = []
    for model in (wt.compress(copy.deepcopy(base)), base):
        block = model.model.layers[0].mlp
        x = torch.randn(1, 6, 256, generator=torch.Generator().manual_seed(0)).bfloat16().to(device).requires_grad_()
        gradients.append(torch.autograd.grad(block(x).square().sum(), x)[0])
    assert_near(*gradients)


def test_adapters_apply_swap_and_come_off(device, tmp_path):
    original, bundle = save_and_pack(small_model(), tmp_path)
    load = AutoModelForCausalLM.from_pretrained
    expected = {None: logits_of(load(original, device_map=device))}
    for seed, name in enumerate(["first", "second"]):
        adapted = with_lora(load(original, device_map=device), seed)
        adapted.save_pretrained(tmp_path / name)
        expected[name] = logits_of(adapted)

    base = load(bundle, device_map=device, quantization_config=wt.WelterConfig(exact=True))
    packed = packed_names(base)
    model = PeftModel.from_pretrained(base, tmp_path / "first", adapter_name="first")
    model.load_adapter(tmp_path / "second", adapter_name="second")
    for name in ("first", "second"):
        model.set_adapter(name)
        assert_same_bits(logits_of(model), expected[name])
    base = model.unload()
    assert packed_names(base) == packed
    assert_same_bits(logits_of(base), expected[None])


def test_transformers_loads_an_adapter_onto_a_bundle(tmp_path):
    original, bundle = save_and_pack(small_model(), tmp_path)
    adapted = with_lora(AutoModelForCausalLM.from_pretrained(original))
    adapted.save_pretrained(tmp_path / "adapter")
    model = AutoModelForCausalLM.from_pretrained(bundle)
    model.load_adapter(tmp_path / "adapter")
    assert_near(logits_of(model), logits_of(adapted))


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_merges_into_the_packed_weights(merge):
    base = small_model()
    model = with_lora(wt.compress(copy.deepcopy(base), merge=merge)).merge_and_unload()
    reference = with_lora(base).merge_and_unload()
    assert "model.layers.0.mlp.up_proj.weight" in packed_names(model)
    assert_same_bits(model.model.layers[0].mlp.up_proj.weight, reference.model.layers[0].mlp.up_proj.weight)
    assert_near(logits_of(model), logits_of(reference))
