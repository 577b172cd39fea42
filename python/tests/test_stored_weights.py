"""Weights of other types, and convolutions, in the `stored` layout. PyTorch computes with them, so all bits agree."""

import copy
import io

import pytest
import torch
from torch import nn

import welter
import welter.torch as wt
from support import (
    assert_same_bits,
    assert_same_weights,
    auto_class,
    least_budget,
    logits_of,
    packed_names,
    save_and_pack,
    small_model,
)
from welter.torch.tensor import pack

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]


def convolutions(dtype):
    layers = nn.Conv2d(48, 64, 3), nn.SiLU(), nn.ConvTranspose2d(64, 64, 3), nn.Flatten(2), nn.Conv1d(64, 96, 5)
    model = nn.Sequential(*layers, nn.Linear(32, 1024, bias=False), nn.Linear(1024, 64))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.02)
    return model.to(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [1, 511, 512, 32768, 32768 + 5, 70000])
def test_every_pattern_comes_back(device, dtype, count):
    noise = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    for values in (noise.to(device), (torch.randn(count) * 0.5).to(device, dtype)):
        packed = pack(values, "stored")
        assert (packed.dtype, packed.device) == (dtype, values.device)
        assert_same_bits(packed.unpack(), values)
        assert_same_bits(packed.cpu().unpack(), values)


@pytest.mark.parametrize(
    ("dtype", "most"), [(torch.float16, 0.865), (torch.float8_e4m3fn, 0.84), (torch.float32, 0.85)]
)
def test_ordinary_weights_shrink(dtype, most):
    values = (torch.randn(1024, 1024) * (30 if dtype.itemsize == 1 else 0.02)).to(dtype)
    assert 0.75 * values.nbytes < pack(values, "stored").nbytes < most * values.nbytes


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_outputs_and_gradients_are_pytorchs_own(device, dtype, memory_format):
    reference = convolutions(dtype).to(device, memory_format=memory_format)
    assert packed_names(wt.compress(copy.deepcopy(reference))) <= {"5.weight", "6.weight"}
    model = wt.compress(copy.deepcopy(reference), exact=True, all_weights=True)
    assert packed_names(model) >= {"0.weight", "2.weight", "4.weight", "6.weight"}
    assert model[0].weight.stride() == reference[0].weight.stride()
    x = torch.randn(2, 48, 6, 6).to(device, dtype).requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                assert_same_bits(model(x), reference(x))
        assert_same_bits(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, reference)))


def test_a_stored_weight_behaves_as_a_packed_one(device):
    reference = convolutions(torch.float16)
    model = wt.compress(copy.deepcopy(reference), all_weights=True).to(device, memory_format=torch.channels_last)
    names = packed_names(model)
    assert "0.weight" in names and model[0].weight.stride()[1] == 1
    for each in (model, reference):
        each[0].weight.data[3] += 1
        each[6].weight.data = each[6].weight.data * 2
    torch.save(model, file := io.BytesIO())
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert packed_names(each) == names
        assert_same_weights(each, reference)
    assert not packed_names(wt.compress(model)) and type(model[6]) is nn.Linear and model[0].weight.requires_grad
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    ("narrow", "wide", "most"), [(torch.bfloat16, torch.half, 0.71), (torch.half, torch.float, 0.45)]
)
def test_weights_from_a_narrower_type_shrink_more_even_if_unaligned(device, narrow, wide, most):
    values = (torch.randn(1 << 19) * 0.02).to(narrow).to(device, wide)[1:]
    packed = pack(values, "stored")
    assert packed.nbytes < most * values.nbytes
    assert_same_bits(packed.unpack(), values)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_an_fp16_bundle_loads_packed_only_if_asked(device, architecture, tmp_path):
    reference = small_model(architecture, torch.float16)
    _, bundle = save_and_pack(reference, tmp_path)

    def load(**options):
        config = wt.WelterConfig(merge=True, **options)
        return type(reference).from_pretrained(bundle, device_map=device, quantization_config=config)

    assert not packed_names(load())
    model = load(all_weights=True)
    assert wt.weight_bytes(model) < 0.9 * wt.weight_bytes(reference)
    assert_same_bits(logits_of(model), logits_of(reference.to(device)))
    assert least_budget(lambda memory: load(all_weights=True, memory=memory)) == wt.weight_bytes(model)


def test_a_budget_counts_the_weights_that_a_library_widens_as_it_loads_them(tmp_path):
    small_model("t5", torch.float32).save_pretrained(tmp_path)

    def load(**options):
        config = wt.WelterConfig(**options)
        return auto_class("t5").from_pretrained(tmp_path, dtype=torch.float16, quantization_config=config)

    reference, least = load(), wt.weight_bytes(load(all_weights=True))
    assert {weight.dtype for weight in reference.parameters()} == {torch.float16, torch.float32}
    assert_same_weights(load(all_weights=True, memory=least), reference)
    with pytest.raises(welter.Error, match=f"least that would do is {least} bytes"):
        load(all_weights=True, memory=least - 1)
