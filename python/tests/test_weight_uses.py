"""Whatever is done to a packed weight gives the right result or an error that says why."""

import copy
import ctypes
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune

import welter.torch as wt
from support import activations, assert_near, assert_same_bits, bf16_linear, logits_of, small_model
from welter.torch import native, slabs
from welter.torch.tensor import pack

WRITES = {
    "as integers": lambda weight: weight.view(torch.int16).bitwise_and_(-2),
    "a row as bytes": lambda weight: weight[7].view(torch.uint8)[::2].zero_(),
    "wider values": lambda weight: weight.view(torch.int32)[:, 3].zero_(),
    "rows by index": lambda weight: weight.__setitem__([5, -1, 9], 2.0),
    "values by index": lambda weight: weight.__setitem__(([5, 5, 9], [0, 1, 2]), 2.0),
    "rows by mask": lambda weight: weight.__setitem__(torch.arange(384, device=weight.device) % 50 == 0, 2.0),
    "one row from another": lambda weight: weight[3].copy_(weight[300]),
    "a row twice": lambda weight: weight[2].add_(1).mul_(weight[2]),
    "across two rows": lambda weight: weight.view(-1)[250:260].fill_(3),
    "out": lambda weight: torch.neg(weight[1], out=weight[4]),
    "several at once": lambda weight: torch._foreach_mul_([weight[0], weight[1]], 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_kept(device, write):
    linear, x = bf16_linear(device=device), activations(2, 256, device=device)
    layer = wt.PackedLinear.from_linear(linear)
    with torch.no_grad():
        layer(x)
        for module in (linear, layer):
            WRITES[write](module.weight)
        assert_same_bits(layer.weight[:10], linear.weight[:10])
        assert_near(layer(x), linear(x))
    assert_same_bits(layer.unpack(), linear.weight)


def test_editing_rows_packs_the_matrix_once(device, monkeypatch):
    reference = nn.Embedding(2000, 128, device=device, dtype=torch.bfloat16)
    table, rows = wt.compress(copy.deepcopy(reference)), torch.arange(0, 2000, 7, device=device)
    encodings, encode = [], native.encode
    monkeypatch.setattr(native, "encode", lambda *arguments: encodings.append(1) or encode(*arguments))
    for row in range(1400, 0, -35):
        for module in (reference, table):
            module.weight.data[row] = row
            module.weight.data[[row + 7, 0]] += 1
        assert_same_bits(table(rows), reference(rows))
    assert not encodings
    assert_same_bits(table.weight, reference.weight)
    assert len(encodings) == 1


def save_traced(layer):
    if not hasattr(torch.jit, "save"):
        pytest.skip("this PyTorch has no TorchScript")
    torch.jit.save(torch.jit.trace(layer, activations(1, 256)), io.BytesIO())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "read",
    [
        lambda layer: int(layer.weight.data_ptr()),
        lambda layer: ctypes.c_size_t(layer.weight.data_ptr()),
        lambda layer: layer.weight.storage(),
        lambda layer: layer.share_memory(),
        lambda layer: layer.weight.untyped_storage().clone(),
        lambda layer: int(layer.weight.untyped_storage().data_ptr()),
        lambda layer: torch.from_dlpack(layer.weight),
        lambda layer: torch.utils.dlpack.to_dlpack(layer.weight.detach()),
        save_traced,
    ],
)
def test_nothing_gets_the_packed_bytes_as_values(read):
    with pytest.raises(RuntimeError, match="packed weight has no BF16 values in memory"):
        read(wt.PackedLinear.from_linear(bf16_linear()))


def test_an_array_of_the_bits_is_right_and_cannot_be_written():
    linear = bf16_linear()
    bits = wt.PackedLinear.from_linear(linear).weight.view(torch.int16).numpy()
    assert (bits == linear.weight.detach().view(torch.int16).numpy()).all() and not bits.flags.writeable


def tangent_of(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


@pytest.mark.parametrize(
    "use",
    [
        tangent_of,
        lambda layer, x: torch.vmap(layer)(x),
        lambda layer, x: prune.l1_unstructured(layer, "weight", 0.5)(x),
        lambda layer, x: torch.func.functional_call(layer, {"weight": layer.weight.t()}, x),
        lambda layer, x: torch.func.functional_call(layer, {"weight": layer.weight[::2], "bias": None}, x),
    ],
)
@torch.no_grad()
def test_a_transformed_layer_computes_what_bf16_does(use):
    linear, x = bf16_linear(256, 256), activations(3, 256)
    assert_near(use(wt.PackedLinear.from_linear(linear), x), use(linear, x))


@pytest.mark.parametrize("merge", [False, True])
@torch.no_grad()
def test_a_token_does_not_depend_on_its_batch_if_asked(device, merge):
    mlp = small_model(hidden_size=1024).model.layers[0].mlp.to(device)
    model = wt.compress(nn.Sequential(mlp, bf16_linear(1024, 8, device=device)), merge=merge, batch_invariant=True)
    x = activations(4096 if device == "cuda" else 70, 1024, device=device)
    every = model(x)
    for tokens in (1, 7, 64, 300):
        assert_same_bits(model(x[:tokens]), every[:tokens])
    with pytest.raises(ValueError, match="rules out"):
        wt.compress(model, exact=True, batch_invariant=True)


@torch.no_grad()
def test_a_weight_whose_halves_alternate_still_reads_and_writes_in_order(device):
    values, x = bf16_linear(device=device).weight.detach(), activations(3, 256, device=device)
    weight = pack(values, "palette", paired=True)
    for tensor in (values, weight):
        tensor[200] = 1
    assert_same_bits(weight[190:210], values[190:210])
    assert_near(x @ weight.t(), x @ values.t())
    for tokens in (3, 3000 if device == "cuda" else 30):
        x = activations(tokens, 256, device=device)
        gate, up = (x @ values.t()).chunk(2, dim=1)
        assert_near(weight._storage.matrix.multiply(x, swiglu=True), nn.functional.silu(gate) * up)


def test_matrices_that_share_a_slab_stay_apart(device):
    model = wt.compress(small_model().to(device), merge=True)
    expected = logits_of(model)
    weights = [weight for weight in model.parameters() if isinstance(weight, wt.PackedTensor)]
    slabs.move_together(list(dict.fromkeys(weight._storage for weight in weights)))
    assert_same_bits(logits_of(model), expected)
    assert_same_bits(logits_of(copy.deepcopy(model)), expected)
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == len(weights)


@pytest.mark.gpu
@pytest.mark.parametrize("merge", [False, True])
def test_packing_strands_no_memory(merge):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 8}
    torch.cuda.empty_cache()
    stranded = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    with torch.device("cuda"):
        model = small_model(**sizes, num_hidden_layers=8)
    expected = logits_of(model)
    wt.compress(model, merge=merge)
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() - stranded < 0.08 * wt.weight_bytes(model)
    assert_near(logits_of(model), expected, 0.05)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_using_one_gpu_creates_no_context_on_another():
    program = (
        "import torch, welter.torch as wt; torch.cuda.set_device(1);"
        "layer = wt.compress(torch.nn.Linear(2048, 2048, device='cuda', dtype=torch.bfloat16));"
        "layer(layer.bias); del layer; assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
