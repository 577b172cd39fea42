"""Weights that stay in host memory, or in their file. With the CPU as the device, all but the bus is the same."""

import copy
import gc
import random
import threading
import weakref

import accelerate
import pytest
import torch
from torch import nn

import welter
import welter.torch as wt
from support import assert_same_bits, assert_same_weights, logits_of, packed_names, save_and_pack, small_model
from welter.integrations.transformers import quantizer


def storages(model):
    return list(dict.fromkeys(each._storage for each in model.parameters() if isinstance(each, wt.PackedTensor)))


def streamed_names(model):
    return {name for name in packed_names(model) if model.get_parameter(name)._storage.is_streamed}


def host_bytes(model):
    return sum(each.nbytes for each in storages(model) if each.is_streamed)


def device_bytes(model):
    rings = {each.route.feed for each in storages(model) if each.route}
    return wt.weight_bytes(model) - host_bytes(model) + sum(feed.ring_bytes for feed in rings)


def stack(widths, dtype=torch.bfloat16):
    model = nn.ModuleList(nn.Linear(256, width) for width in widths)
    for layer in model:
        nn.init.normal_(layer.weight, std=0.02)
    return model.to(dtype)


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_any_budget_holds_and_any_order_gives_the_same_bits(device, seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    reference = stack([64 * draw.choice([2, 2, 3, 4, 12]) for _ in range(draw.randint(5, 24))], dtype).to(device)
    budget = int(wt.weight_bytes(reference) * draw.uniform(0.05, 0.65))
    model = wt.compress(copy.deepcopy(reference), exact=True, memory=budget, offload=True)
    largest = max(each.nbytes for each in storages(model))
    assert host_bytes(model) > 0 and budget - 2 * largest <= device_bytes(model) <= budget
    x, order = torch.randn(3, 256).to(device, dtype), draw.sample(range(len(model)), len(model))
    for index in [*order, *order, *order[::-1], *draw.choices(order, k=20)]:
        assert_same_bits(model[index](x), reference[index](x))


@torch.no_grad()
def test_a_budget_streams_some_fp16_weights_and_keeps_the_others_packed(device):
    reference = stack([32] * 300, torch.float16).to(device)
    for layer in reference:
        layer.weight.view(torch.int16).bitwise_and_(-16)
    model, x = (
        wt.compress(copy.deepcopy(reference), memory="2.5MB", offload=True),
        torch.randn(2, 256).half().to(device),
    )
    assert {each.is_streamed for each in storages(model)} == {True, False} and device_bytes(model) <= 2_500_000
    for ours, theirs in zip(model, reference, strict=True):
        assert_same_bits(ours(x), theirs(x))


def test_a_model_that_fits_is_not_streamed_and_one_that_cannot_is_refused():
    least = wt.weight_bytes(wt.compress(stack([256] * 4), "huffman"))
    assert not streamed_names(wt.compress(stack([256] * 4), memory=least + 4096, offload=True))
    with pytest.raises(welter.Error, match="least that would do is 2048 bytes"):
        wt.compress(stack([256] * 4), memory=2047, offload=True)
    with pytest.raises(welter.Error, match="does not fit in the 100000 bytes of offload="):
        wt.compress(stack([256] * 4), offload="100kB")
    with pytest.raises(welter.Error, match="not an amount of memory"):
        wt.WelterConfig(offload="yes")
    with pytest.raises(ValueError, match="rules out layout='dense'"):
        wt.WelterConfig("dense", offload=True)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_a_streamed_model_gives_the_resident_ones_bits(device, architecture):
    original = small_model(architecture, tie_word_embeddings=True)
    resident = wt.compress(copy.deepcopy(original), "huffman", merge=True).to(device)
    model = wt.compress(original, offload=True, merge=True).to(device)
    assert streamed_names(model) == packed_names(resident) and model.device.type == device
    assert all(each.packed.is_cpu and each.packed.is_pinned() == (device == "cuda") for each in storages(model))
    for _ in range(2):
        assert_same_bits(logits_of(model), logits_of(resident))


def test_a_streamed_weight_stays_streamed_until_it_is_packed_again(device):
    reference = stack([256] * 6).to(device)
    model = wt.compress(copy.deepcopy(reference), exact=True, offload=True)
    names, x = streamed_names(model), torch.randn(2, 256).to(device, torch.bfloat16).requires_grad_()
    for each in (model, reference):
        nn.Sequential(*each)(x)  # The ring now holds the first weights as they were.
        each[0].weight.data.mul_(2)
        each[1].weight.data = each[1].weight.data + 1
        each[2].weight.data[5] = 0
    for each in (model, copy.deepcopy(model), copy.deepcopy(model).cpu().to(device)):
        ours, theirs = (nn.Sequential(*layers)(x) for layers in (each, reference))
        assert_same_bits(ours, theirs)
        assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))
        assert streamed_names(each) == names
    assert packed_names(wt.compress(model)) == names and not streamed_names(model)
    assert_same_weights(model, reference)


def test_the_ring_and_the_host_memory_go_with_the_model(device):
    model = wt.compress(nn.Sequential(*stack([256] * 4)).to(device), offload=True)
    model(torch.ones(256, dtype=torch.bfloat16, device=device))
    supply = model[0].weight._storage.matrix.supply
    left = [weakref.ref(each) for each in (supply.packed, supply._ring)]
    del model, supply
    gc.collect()
    assert [each() for each in left] == [None, None]


def test_threads_share_a_streamed_model(device):
    reference = nn.Sequential(*stack([256] * 8)).to(device)
    model, x = (
        wt.compress(copy.deepcopy(reference), exact=True, offload=True),
        torch.randn(2, 256).to(device).bfloat16(),
    )
    results = []

    @torch.no_grad()
    def run():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            results.extend(model(x).cpu() for _ in range(10))

    expected, threads = reference(x).cpu(), [threading.Thread(target=run) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(results) == 30 and all(torch.equal(each, expected) for each in results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_streamed_and_resident_layers_share_one_compiled_graph(device, dtype):
    torch.compiler.reset()
    reference, graphs = stack([256] * 16, dtype).to(device), []
    model = wt.compress(copy.deepcopy(reference), exact=True, memory="1.2MB", offload=True)
    assert set() < streamed_names(model) < packed_names(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    call = torch.compile(lambda layer, x: layer(x), backend=backend, fullgraph=True)
    x = torch.randn(4, 256).to(device, dtype)
    for ours, theirs in zip(model, reference, strict=True):
        assert_same_bits(call(ours, x), theirs(x))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_graphs_and_eager_calls_take_turns(dtype):
    reference = nn.Sequential(*stack([256] * 16, dtype)).cuda()
    model = wt.compress(copy.deepcopy(reference), exact=True, memory="1.2MB", offload=True)
    x, graph = torch.randn(8, 256).to("cuda", dtype), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same_bits(y, reference(x))
        torch.cuda._sleep(10**7)  # The side stream must not run ahead of the products.
        assert_same_bits(model(x), y)


def test_what_the_host_has_no_room_for_is_read_from_the_bundle(device, tmp_path):
    reference = small_model(num_hidden_layers=2)
    plain, bundle = save_and_pack(reference, tmp_path)
    config = wt.WelterConfig(exact=True, memory="600kB", offload="300kB")
    model = type(reference).from_pretrained(bundle, device_map=device, quantization_config=config)
    assert 0 < host_bytes(model) <= 300_000 and device_bytes(model) <= 600_000
    in_files = [each for each in model.parameters() if each.nbytes == 0]
    assert in_files
    for each in (model, copy.deepcopy(model).cpu().to(device)):
        assert_same_bits(logits_of(each), logits_of(reference.to(device)))
    in_files[0].data.add_(1)
    assert in_files[0].nbytes > 0 and in_files[0]._storage.is_streamed

    for folder, dtype in [(bundle, torch.float16), (plain, torch.bfloat16)]:
        with pytest.raises(welter.Error, match="no bundle holds it as the model does"):
            reference.from_pretrained(folder, device_map=device, dtype=dtype, quantization_config=config)
    with (bundle / "model.safetensors").open("r+b") as file:
        file.write(bytes((bundle / "model.safetensors").stat().st_size))
    with pytest.raises(welter.Error, match="damaged"):
        logits_of(model)


def test_the_layers_that_a_device_map_has_on_the_cpu_are_streamed(device, llama, monkeypatch):
    first = 0 if device == "cuda" else "cpu:0"
    if device == "cpu":
        monkeypatch.setattr(quantizer, "_is_gpu", lambda place: place == first)
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, first) | {"model.layers.1": "cpu"}
    reference = small_model().from_pretrained(llama[0], device_map=device)
    model = reference.from_pretrained(llama[1], device_map=places, quantization_config=wt.WelterConfig(exact=True))
    assert places["model.layers.1"] == "cpu"
    assert streamed_names(model) == {name for name in packed_names(model) if "layers.1." in name} != set()
    on_host = torch.arange(2, 12).view(2, 5)
    assert_same_bits(logits_of(model, on_host), logits_of(reference, on_host.to(device)))


def small_unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    return diffusers.UNet2DModel(8, block_out_channels=(32, 128), layers_per_block=1, **blocks).bfloat16().eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@torch.no_grad()
def test_a_diffusion_model_is_streamed(device, dtype, tmp_path):
    reference = small_unet()
    if dtype == torch.bfloat16:
        config = wt.WelterConfig(exact=True, memory="2MB", offload=True)
        bundle = save_and_pack(reference, tmp_path)[1]
        model = reference.from_pretrained(bundle, torch_dtype=dtype, quantization_config=config)
    else:
        model = copy.deepcopy(reference)
        for each in (model, reference):
            each.enable_layerwise_casting(dtype, torch.bfloat16)
        wt.compress(model, exact=True, memory="1.5MB", offload=True)
    reference.to(device)
    names, x = streamed_names(model.to(device)), torch.randn(1, 3, 8, 8).to(device, torch.bfloat16)
    assert any(model.get_parameter(name).dtype == dtype and "conv" in name for name in names)
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode():
            assert_same_bits(model(x, 3).sample, reference(x, 3).sample)
    assert streamed_names(model) == names


def groups(**options):
    return lambda model, device: model.enable_group_offload(device, use_stream=device.type == "cuda", **options)


OFFLOADING = {
    "model": accelerate.cpu_offload_with_hook,
    "sequential": accelerate.cpu_offload,
    "blocks": groups(offload_type="block_level", num_blocks_per_group=1),
    "leaves": groups(offload_type="leaf_level", low_cpu_mem_usage=True),
}


@pytest.mark.parametrize("way", OFFLOADING)
@torch.no_grad()
def test_each_of_diffusers_ways_to_offload_keeps_all_weights_packed(device, way):
    reference, x = small_unet(), torch.randn(1, 3, 8, 8).to(device, torch.bfloat16)
    model = wt.compress(copy.deepcopy(reference), exact=True, all_weights=True)
    names = packed_names(model)
    OFFLOADING[way](model, torch.device(device))
    for _ in range(2):
        assert_same_bits(model(x, 3).sample, reference.to(device)(x, 3).sample)
    assert packed_names(model) == names > {"mid_block.resnets.0.conv1.weight", "mid_block.attentions.0.to_q.weight"}


@pytest.mark.parametrize("all_weights", [False, True])
def test_diffusers_own_offloading_moves_the_packed_bytes(device, all_weights):
    """This is what diffusers does to each weight when it offloads groups on a stream."""
    hooks = pytest.importorskip("diffusers.hooks.group_offloading")
    if not hasattr(hooks, "_apply_to_inner_tensors"):
        pytest.skip("this release calls the weight's own methods")
    reference = stack([256], torch.float16 if all_weights else torch.bfloat16)[0]
    layer = wt.compress(copy.deepcopy(reference), exact=True, all_weights=all_weights)
    weight, x = layer.weight, torch.randn(2, 256).to(device, reference.weight.dtype)
    on_host = hooks.ModuleGroup._to_cpu(weight, low_cpu_mem_usage=device == "cpu")
    hooks._swap_wrapper_tensor(weight, hooks._apply_to_inner_tensors(on_host, lambda t: t.to(device, copy=True)))
    assert layer.weight is weight and isinstance(weight, nn.Parameter) and weight.data_ptr() != on_host.data_ptr()
    assert_same_bits(layer.to(device)(x), reference.to(device)(x))
