"""welter.h, called as another language would call it."""

import contextlib
import ctypes
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import welter
from support import activations, assert_near, assert_same_bits
from welter import _core

DENSE, PALETTE, HUFFMAN = range(3)
LINEAR, SWIGLU, EMBEDDING = range(3)

library = ctypes.CDLL(_core.__file__)  # The extension links libwelter, whose symbols are found through it.
library.welter_last_error.restype = library.welter_plan_warning.restype = c_char_p


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Queue = struct(device=c_int32, threads=c_int32, stream=c_void_p)
TensorInfo = struct(name=c_char_p, dtype=c_char_p, shape=POINTER(c_uint64), rank=c_size_t, bytes=c_size_t)
Source = struct(names=POINTER(c_char_p), count=c_size_t, role=c_int32)
MatrixInfo = struct(out_features=c_int64, in_features=c_int64, bytes=c_size_t, layout=c_int32)
Product = struct(x=c_void_p, y=c_void_p, tokens=c_int64, bias=c_void_p, x_stride=c_int64, y_stride=c_int64)


class Failed(Exception):
    pass


def call(name, *arguments):
    def as_c(value):
        if isinstance(value, torch.Tensor):
            return c_void_p(value.data_ptr())
        if isinstance(value, ctypes.Structure):
            return byref(value)
        return c_int64(value) if isinstance(value, int) else value

    if getattr(library, f"welter_{name}")(*map(as_c, arguments)) != 0:
        raise Failed(library.welter_last_error().decode())


def result_of(kind, name, *arguments):
    result = kind()
    call(name, *arguments, byref(result))
    return result


def queue_on(device):
    return Queue(-1, 1) if device == "cpu" else Queue(0, 0, torch.cuda.current_stream().cuda_stream)


def source(names, role=LINEAR):
    return Source((c_char_p * len(names))(*map(str.encode, names)), len(names), role)


@pytest.fixture
def weights():
    shapes = {"gate": (384, 256), "up": (384, 256), "key": (70, 256), "narrow": (8, 200), "norm": (256,)}
    tensors = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    noise = torch.randint(-(1 << 15), 1 << 15, (128, 256), dtype=torch.int16).view(torch.bfloat16)
    return tensors | {"noise": noise, "wide": torch.randn(4, 4)}


@pytest.fixture
def bundle(weights, tmp_path):
    save_file(weights, tmp_path / "model.safetensors")
    welter.pack(tmp_path / "model.safetensors", tmp_path / "packed")
    handle = result_of(c_void_p, "bundle_open", bytes(tmp_path / "packed"))
    yield handle
    library.welter_bundle_close(handle)


@pytest.fixture
def load(bundle):
    matrices = []

    def load(names, role=LINEAR, layout=PALETTE, device="cpu", plan=None):
        matrices.append(result_of(c_void_p, "matrix_load", bundle, source(names, role), layout, plan, queue_on(device)))
        return matrices[-1]

    yield load
    for matrix in matrices:
        library.welter_matrix_destroy(matrix)


def multiply(matrix, x, bias=None, within=None):
    y = x.new_empty(len(x), result_of(MatrixInfo, "matrix_describe", matrix).out_features)
    product = Product(x.data_ptr(), y.data_ptr(), len(x), None if bias is None else bias.data_ptr(), x.stride(0))
    workspace = x.new_empty(result_of(c_size_t, "workspace_bytes", matrix, product).value, dtype=torch.uint8)
    if within is None:
        call("multiply", matrix, product, workspace, len(workspace), queue_on(x.device.type))
    else:
        call("pass_multiply", within, matrix, product, workspace, len(workspace))
    return y


def load_plan(folder, device, gpu, **choice):
    entry = {"layout": "palette", "out_features": 384, "in_features": 256, "decode_multiprocessors": 0} | choice
    path = folder / "plan.json"
    path.write_text(json.dumps({"version": 1, "gpu": gpu, "buckets": [{"tokens": 8, "matrices": [entry]}]}))
    return result_of(c_void_p, "plan_load", bytes(path), queue_on(device).device)


def test_every_tensor_is_listed_and_read_back(device, bundle, weights):
    assert library.welter_bundle_tensor_count(bundle) == len(weights)
    for index in range(len(weights)):
        tensor = result_of(TensorInfo, "bundle_tensor", bundle, index)
        dtype = {b"BF16": torch.bfloat16, b"F32": torch.float32}[tensor.dtype]
        values = torch.empty(tensor.shape[: tensor.rank], dtype=dtype, device=device)
        call("bundle_read", bundle, tensor.name, values, tensor.bytes, queue_on(device))
        assert_same_bits(values, weights[tensor.name.decode()])


@pytest.mark.parametrize("layout", [DENSE, PALETTE, HUFFMAN])
@pytest.mark.parametrize("tokens", [1, 5, 600])
def test_merged_projections_multiply_as_their_parts_do(device, load, weights, layout, tokens):
    x = activations(tokens, 257, device=device)[:, 1:]  # Strided, and off the 16-byte boundary.
    gate, up, key = (F.linear(x.float(), weights[name].to(device).float()) for name in ("gate", "up", "key"))
    stacked = load(["key", "up"], LINEAR, layout, device)
    assert result_of(MatrixInfo, "matrix_describe", stacked).layout == layout
    assert_near(multiply(stacked, x), torch.cat([key, up], dim=1).bfloat16())

    bias = activations(384, 2, device=device)
    expected = F.silu(gate + bias[:, 0]) * (up + bias[:, 1])
    assert_near(multiply(load(["gate", "up"], SWIGLU, layout, device), x, bias), expected.bfloat16())


@pytest.mark.parametrize(("name", "layout"), [("gate", HUFFMAN), ("noise", DENSE)])
def test_rows_are_looked_up_bit_for_bit_in_the_smaller_layout(device, load, weights, name, layout):
    matrix, rows = load([name], EMBEDDING, HUFFMAN, device), torch.tensor([127, 0, 64, 64], device=device)
    assert result_of(MatrixInfo, "matrix_describe", matrix).layout == layout
    out = activations(4, 256, device=device)
    call("gather_rows", matrix, rows, len(rows), out, queue_on(device))
    assert_same_bits(out, weights[name][rows.cpu()])


def test_a_budget_is_met_to_the_byte_or_refused(device, bundle, load):
    parts = [(["gate", "up"], SWIGLU), (["noise"], LINEAR), (["key", "up"], LINEAR)]
    sources, layouts = (Source * 3)(*(source(*part) for part in parts)), (c_int32 * 3)()

    def bytes_under(budget):
        call("choose_layouts", bundle, sources, 3, budget, queue_on(device), layouts)
        matrices = [load(*part, layout, device) for part, layout in zip(parts, layouts, strict=True)]
        return sum(result_of(MatrixInfo, "matrix_describe", matrix).bytes for matrix in matrices)

    with pytest.raises(Failed, match="does not fit") as refusal:
        bytes_under(1000)
    least = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    assert bytes_under(least) == least
    most = bytes_under(-1)  # SIZE_MAX.
    assert list(layouts) == [PALETTE] * 3 and least < bytes_under(most - 1) < most


def test_what_exceeds_a_budget_is_streamed_and_gives_the_same_bits(device, bundle, load):
    parts, queue = [(["gate"], LINEAR), (["up"], LINEAR), (["gate", "up"], SWIGLU)] * 4, queue_on(device)
    sources, layouts, streamed = (Source * 12)(*(source(*part) for part in parts)), (c_int32 * 12)(), (c_uint8 * 12)()
    ring_bytes = result_of(c_size_t, "choose_streamed", bundle, sources, 12, 1_500_000, queue, layouts, streamed).value
    matrices = [load(*part, layout, device) for part, layout in zip(parts, layouts, strict=True)]
    sizes = [result_of(MatrixInfo, "matrix_describe", matrix).bytes for matrix in matrices]
    assert (
        1_200_000 < ring_bytes + sum(size for size, goes in zip(sizes, streamed, strict=True) if not goes) <= 1_500_000
    )

    x, streamer = activations(3, 256, device=device), result_of(c_void_p, "streamer_create", ring_bytes, queue.device)
    expected = [multiply(matrix, x) for matrix in matrices]
    for matrix in itertools.compress(matrices, streamed):
        call("matrix_stream", matrix, streamer, queue)
    library.welter_streamer_destroy(streamer)
    running = result_of(c_void_p, "pass_begin", (c_void_p * 12)(*matrices), 12, 3, None, 0, queue, None)
    for within in (None, None, running):
        for matrix, y in zip(matrices, expected, strict=True):
            assert_same_bits(multiply(matrix, x, within=within), y)
    library.welter_pass_end(running)


def test_a_plan_is_followed_on_its_own_gpu_alone(device, load, tmp_path):
    with pytest.raises(Failed, match="pipeline is missing"):
        load_plan(tmp_path, device, "Voodoo")
    for gpu in ["Voodoo", *([_core.gpu_name(0)] if device == "cuda" else [])]:
        plan = load_plan(tmp_path, device, gpu, pipeline="full-decode")
        assert (b"ignoring the plan" in (library.welter_plan_warning(plan) or b"")) == (gpu == "Voodoo")
        matrix = load(["gate"], device=device, plan=plan)
        library.welter_plan_destroy(plan)
        workspace = result_of(c_size_t, "workspace_bytes", matrix, Product(tokens=5)).value
        assert (workspace >= 2 * 384 * 256) == (gpu != "Voodoo")


def test_a_pass_gives_each_product_its_own_matrix(device, load, weights, tmp_path):
    on_gpu, names = device == "cuda", ["gate", "key", "up"]
    gpu = _core.gpu_name(0) if on_gpu else "Voodoo"
    plan = load_plan(tmp_path, device, gpu, pipeline="full-decode", decode_multiprocessors=16)
    matrices = {name: load([name], device=device, plan=plan) for name in names}
    library.welter_plan_destroy(plan)
    order, x = (c_void_p * 3)(*matrices.values()), activations(5, 256, device=device)
    slots = x.new_zeros(result_of(c_size_t, "pass_slot_bytes", order, 3, 5).value, dtype=torch.uint8)
    assert len(slots) == (2 * weights["gate"].nbytes if on_gpu else 0)
    side = torch.cuda.Stream().cuda_stream if on_gpu else None
    uses = [("gate", 5), ("key", 5), ("up", 5), ("up", 2), ("gate", 5)]

    for graph in [None, *([torch.cuda.CUDAGraph()] if on_gpu else [])]:
        with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
            running = result_of(c_void_p, "pass_begin", order, 3, 5, slots, len(slots), queue_on(device), side)
            outputs = [multiply(matrices[name], x[:tokens], within=running) for name, tokens in uses]
            library.welter_pass_end(running)
        if graph:
            slots.zero_()
            graph.replay()
            decoded = slots.view(torch.bfloat16).view(2, -1, 256).cpu()  # "up" is the last that the pass starts on.
            assert any(torch.equal(slot, weights["up"]) for slot in decoded)
        for y, (name, tokens) in zip(outputs, uses, strict=True):
            assert_near(y, F.linear(x[:tokens], weights[name].to(device)))


@pytest.mark.gpu
def test_a_graph_captures_a_product_on_the_callers_stream(load):
    matrix, x = load(["gate", "up"], SWIGLU, HUFFMAN, "cuda"), activations(3, 256, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = multiply(matrix, x)
    x.normal_()
    graph.replay()
    assert_same_bits(y, multiply(matrix, x))
    with pytest.raises(Failed, match="the matrix is on device 0 and the queue on device -1"):
        multiply(matrix, x.cpu())


def test_each_mistake_fails_with_its_cause(bundle, load, tmp_path):
    matrix, x, cpu = load(["gate"]), activations(2, 384), queue_on("cpu")
    product = Product(x.data_ptr(), x.data_ptr(), 2)
    mistakes = {
        "absent.*No such file": lambda: result_of(c_void_p, "bundle_open", bytes(tmp_path / "absent")),
        "path is NULL": lambda: result_of(c_void_p, "bundle_open", None),
        "there is no tensor 99": lambda: result_of(TensorInfo, "bundle_tensor", bundle, 99),
        "must have 512 bytes, not 2": lambda: call("bundle_read", bundle, b"norm", x, 2, cpu),
        'no tensor is named "absent"': lambda: load(["absent"]),
        "must name a tensor": lambda: load([]),
        r'"norm" is BF16 of shape \[256\]': lambda: load(["norm"]),
        '"wide" is F32': lambda: load(["wide"]),
        '"narrow" .* cannot be merged with "up"': lambda: load(["up", "narrow"]),
        '"key" .* cannot be merged with "gate"': lambda: load(["gate", "key"], SWIGLU),
        "takes 2 tensors, not 1": lambda: load(["gate"], SWIGLU),
        "7 is not a welter_role": lambda: load(["gate"], role=7),
        "7 is not a welter_layout": lambda: load(["gate"], layout=7),
        "no rows to look up": lambda: call("gather_rows", load(["gate", "up"], SWIGLU), x, 1, x, cpu),
        "384": lambda: call("gather_rows", matrix, torch.tensor([384]), 1, x, cpu),
        "matrix is NULL": lambda: call("multiply", None, product, None, 0, cpu),
        "product->x is NULL": lambda: call("multiply", matrix, Product(tokens=1), None, 0, cpu),
        "cannot have -1 tokens": lambda: call("multiply", matrix, Product(tokens=-1), None, 0, cpu),
        "values apart do not fit": lambda: call("multiply", matrix, Product(1, 1, 3, None, 1 << 62), None, 0, cpu),
        "rows cannot have": lambda: call("gather_rows", matrix, x, 1 << 61, x, cpu),
        "out cannot have": lambda: call("gather_rows", matrix, x, 1 << 56, x, cpu),
        "order cannot have": lambda: result_of(c_size_t, "pass_slot_bytes", x, 1 << 61, 1),
        "from cannot have": lambda: call("copy", x, x, -1, cpu),
        "workspace cannot have": lambda: call("multiply", matrix, product, x, -1, cpu),
        "1 is not a welter_mode": lambda: result_of(c_void_p, "matrix_load_in_mode", bundle, None, 1, 1, None, cpu),
        "pass is NULL": lambda: call("pass_multiply", None, matrix, product, None, 0),
        "order is NULL": lambda: result_of(c_void_p, "pass_begin", None, 1, 1, None, 0, cpu, None),
        "no CUDA device 99|CPU-only build": lambda: call("multiply", matrix, product, None, 0, Queue(99)),
        "out of host memory": lambda: result_of(c_void_p, "buffer_create", 1 << 62, -1),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(Failed, match=cause):
            mistake()
    with ThreadPoolExecutor() as elsewhere:
        assert elsewhere.submit(library.welter_last_error).result() == b""
