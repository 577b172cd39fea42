import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import welter.torch as wt
from support import activations, assert_near, assert_same_bits, bf16_linear

LAYOUTS = ["palette", "huffman", "block", "dense"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_bit_pattern_comes_back(device, layout):
    linear = bf16_linear(256, 256, device=device)
    linear.weight.data = torch.arange(-32768, 32768, device=device).short().view(torch.bfloat16).view(256, 256)
    layer = wt.PackedLinear.from_linear(linear, layout)
    assert layer.layout == layout
    assert_same_bits(layer.unpack(), linear.weight)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("out_features", "in_features"), [(384, 256), (130, 101), (1, 1)])
def test_products_agree_with_float64(device, layout, out_features, in_features):
    for bias in (False, True):
        linear = bf16_linear(in_features, out_features, bias, device)
        layer = wt.PackedLinear.from_linear(linear, layout)
        for shape in [(), (1,), (2, 3), (70,), (600,)]:
            x = activations(*shape, in_features, device=device)
            expected = F.linear(x.double(), linear.weight.double(), linear.bias.double() if bias else None)
            with torch.no_grad():
                assert_near(layer(x), expected.bfloat16(), tolerance=0.005)


def test_layouts_take_the_bits_they_promise(device):
    linear = bf16_linear(1024, 1024, device=device)
    nn.init.normal_(linear.weight, std=0.02)
    bits = {layout: 8 * wt.PackedLinear.from_linear(linear, layout).nbytes / 2**20 for layout in LAYOUTS}
    assert 10 < bits["huffman"] < 11.3 and 12 <= bits["palette"] < 12.2 and bits["dense"] == 16


def test_a_matrix_that_padding_would_grow_is_left_dense_under_auto():
    assert wt.PackedLinear.from_linear(bf16_linear(256, 2), "auto").nbytes == 2 * 256 * 2


def test_noise_is_left_dense_under_auto():
    linear = bf16_linear()
    linear.weight.data = torch.randint(-32768, 32768, (384, 256)).short().view(torch.bfloat16)
    layer = wt.PackedLinear.from_linear(linear, "auto")
    assert (layer.layout, layer.nbytes) == ("dense", 2 * 384 * 256)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_strided_misaligned_and_empty_inputs(device, mode, exact):
    linear = bf16_linear(device=device)
    layer = wt.PackedLinear.from_linear(linear, exact=exact)
    wide = activations(4, 6, 512, device=device)
    inputs = [wide[..., ::2], wide[:, -1:, :256], wide[0, :, 1:257], wide[0, :1, :256].expand(5, 256), wide[0, 0, :256]]
    with mode():
        for x in [*inputs, activations(256, 3, device=device).t(), wide[:0, :, :256], wide[0, :0, :256]]:
            (assert_same_bits if exact else assert_near)(layer(x), linear(x))


def test_wrong_inputs_are_named():
    layer = wt.PackedLinear.from_linear(bf16_linear())
    with torch.no_grad():
        with pytest.raises(TypeError, match=r"bfloat16 input, not torch\.float32"):
            layer(torch.zeros(1, 256))
        with pytest.raises(RuntimeError, match="256 input features"):
            layer(activations(1, 255))
    with pytest.raises(TypeError, match=r"torch\.float16"):
        layer(torch.zeros(1, 256).half())
    with pytest.raises(TypeError, match=r"torch\.float32"):
        wt.PackedLinear.from_linear(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="unknown layout 'zip'"):
        wt.PackedLinear.from_linear(bf16_linear(), "zip")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_converts_the_input(device, dtype):
    linear = bf16_linear(device=device)
    layer, x = wt.PackedLinear.from_linear(linear), torch.randn(3, 256, device=device)
    with torch.autocast(device, dtype):
        assert_near(layer(x), linear(x))


def test_the_weight_reads_like_any_other(device):
    linear = bf16_linear(device=device)
    weight = wt.PackedLinear.from_linear(linear).weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device) == (linear.weight.shape, torch.bfloat16, linear.weight.device)
    assert torch.equal(weight, linear.weight) and weight[3].tolist() == linear.weight[3].tolist()
    for use in (torch.t, torch.abs, torch.Tensor.float, lambda w: w[5:90:7, 3:], lambda w: w.view(4, 96, 256)[2].mT):
        assert_same_bits(use(weight), use(linear.weight))
    rows = torch.tensor([[0, -1], [7, 7]], device=device)
    assert_same_bits(weight[rows], linear.weight[rows])


def test_writes_through_views_reach_the_packed_weight(device):
    linear = bf16_linear(device=device)
    layer = wt.PackedLinear.from_linear(linear)
    for module in (linear, layer):
        module.weight.data[3:5] = 7
        module.weight.data *= 0.5
        module.weight.data.t()[0].zero_()
    assert layer.layout == "palette"
    assert_same_bits(layer.unpack(), linear.weight)


def test_state_dict_loads_both_ways(device):
    linear = bf16_linear(device=device)
    layer = wt.PackedLinear.from_linear(bf16_linear(device=device))
    layer.load_state_dict(linear.state_dict())
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    restored = bf16_linear()
    restored.load_state_dict(torch.load(file, weights_only=True))
    assert layer.layout == "palette"
    assert_same_bits(restored.weight, linear.weight)


def test_safetensors_never_gets_packed_bytes_as_values():
    linear = bf16_linear()
    state = wt.PackedLinear.from_linear(linear).state_dict()
    saved = safetensors.torch.save(state)
    assert_same_bits(safetensors.torch.load(saved)["weight"], linear.weight)


def test_copies_are_packed_and_independent(device):
    linear = bf16_linear(device=device)
    layer = wt.PackedLinear.from_linear(linear, "huffman")
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    copies = [copy.deepcopy(layer), torch.load(file, weights_only=False)]
    layer.weight.data.zero_()
    for duplicate in copies:
        assert (duplicate.layout, duplicate.weight.device) == ("huffman", linear.weight.device)
        assert_same_bits(duplicate.unpack(), linear.weight)


def test_another_dtype_unpacks():
    linear = bf16_linear()
    layer, x = wt.PackedLinear.from_linear(linear).float(), torch.randn(2, 256)
    assert type(layer.weight) is nn.Parameter
    assert_same_bits(layer(x), linear.float()(x))


def test_moves_while_an_output_is_alive(device):
    layer, x = wt.PackedLinear.from_linear(bf16_linear()), activations(2, 256).requires_grad_()
    y = layer(x)
    assert_near(layer.to(device, torch.bfloat16)(x.to(device)), y)
    assert layer.layout == "palette"


def test_the_bytes_are_freed_with_the_layer():
    layer = wt.PackedLinear.from_linear(bf16_linear())
    layer(activations(1, 256))
    packed = weakref.ref(layer.weight._storage.handle.untyped_storage())
    gc.disable()
    try:
        del layer
        assert packed() is None
    finally:
        gc.enable()


def test_gradients_equal_bf16s_without_keeping_a_decoded_weight(device):
    linear = bf16_linear(device=device)
    saved, gradients = [], []
    upstream = activations(2, 3, 384, device=device)
    for module in (linear, wt.PackedLinear.from_linear(linear)):
        saved.clear()
        x = torch.ones(2, 3, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
            y = module(x)
        gradients.append(torch.autograd.grad(y, [x, module.bias], upstream))
    assert [type(tensor) for tensor in saved] == [wt.PackedTensor]
    for actual, expected in zip(*gradients, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("exact", [False, True])
def test_compiles_without_a_graph_break(device, exact):
    torch.compiler.reset()
    layer = wt.PackedLinear.from_linear(bf16_linear(device=device), exact=exact)
    # Inductor needs half a minute to set itself up for a CPU, and has nothing to add to a lone operator.
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    with torch.no_grad():
        for tokens in (1, 5, 9):
            x = activations(2, tokens, 256, device=device)
            assert_same_bits(compiled(x), layer(x))
    x.requires_grad_()
    assert_near(*(torch.autograd.grad(module(x).sum(), x)[0] for module in (compiled, layer)))


@torch.no_grad()
def test_a_tracer_sees_the_product():
    layer = wt.PackedLinear.from_linear(bf16_linear())
    graph, x = make_fx(layer)(activations(2, 256)), activations(2, 256)
    assert_same_bits(graph(x), layer(x))


def test_two_threads_get_their_own_results(device):
    layer = wt.PackedLinear.from_linear(bf16_linear(device=device)).requires_grad_(False)
    inputs = [activations(tokens, 256, device=device) for tokens in (2, 7)]
    expected = [layer(x).cpu() for x in inputs]
    start = threading.Barrier(2)

    def repeat(x):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [layer(x).cpu() for _ in range(20)]

    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(pool.map(repeat, inputs), expected, strict=True):
            assert all(torch.equal(result, wanted) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["palette", "huffman"])
def test_moves_between_devices_packed(layout):
    linear, x = bf16_linear(), activations(3, 256)
    layer = wt.PackedLinear.from_linear(linear, layout).cuda()
    assert layer.layout == layout
    with torch.no_grad():
        assert_near(layer(x.cuda()), linear(x))
        with pytest.raises(RuntimeError, match="cuda:0"):
            layer(x)
        assert_near(layer.cpu()(x), linear(x))


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("tokens", [1, 40, 2000])
def test_a_cuda_graph_captures_the_whole_product(tokens, exact):
    layer = wt.PackedLinear.from_linear(bf16_linear(device="cuda"), exact=exact).requires_grad_(False)
    x = activations(tokens, 256, device="cuda")
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert_same_bits(y, layer(x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_runs_on_the_tensors_gpu_not_the_current_one():
    linear, x = bf16_linear(device="cuda:1"), activations(3, 256, device="cuda:1")
    assert_near(wt.PackedLinear.from_linear(linear)(x), linear(x))
    assert torch.cuda.current_device() == 0
