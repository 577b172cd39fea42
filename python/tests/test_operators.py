"""The operators, as torch.compile and vLLM trace and capture them. These need no vLLM."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import welter
import welter.torch as wt
from support import activations, assert_near, small_model
from welter.torch import ops
from welter.torch.routing import Routing
from welter.torch.tensor import pack


def block(rows, choices, shares, table, projection, experts):
    x = ops.linear(ops.gather_rows(rows, table, 256), projection, None, 384, False)
    routing = Routing(choices, 3)
    rows = ops.grouped_linear(x, experts, routing.token_ends, 128, False, routing.sources)
    return routing.combine(rows, shares)


def dense_block(rows, choices, shares, table, projection, experts):
    every = torch.einsum("tk,enk->ten", F.linear(table[rows], projection), experts)
    share_of_expert = ((choices[..., None] == torch.arange(3, device=rows.device)) * shares[..., None]).sum(1)
    return (every * share_of_expert[..., None]).sum(1)


def block_weights(device):
    return [activations(*shape, device=device) for shape in ((300, 256), (384, 256), (3, 128, 384))]


def block_inputs(tokens, device):
    """Some choices are of experts that are not there."""
    choices = torch.randint(-1, 4, (tokens, 2), dtype=torch.int32, device=device)
    return torch.randint(300, (tokens,), device=device), choices, activations(tokens, 2, device=device)


@torch.inference_mode()
def test_one_compiled_graph_serves_any_weights_in_any_layout(device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for layout, stance in (("palette", "default"), ("huffman", "fail_on_recompile")):
        weights, inputs = block_weights(device), block_inputs(9, device)
        handles = [pack(weight, layout)._handle for weight in weights]
        with torch.compiler.set_stance(stance):
            assert_near(compiled(*inputs, *handles), dense_block(*inputs, *weights))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["palette", "huffman"])
@torch.inference_mode()
def test_graphs_that_share_a_pool_replay_on_new_inputs(layout):
    """As vLLM does it: on the last GPU, the largest batch first, each after one eager run."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    weights = block_weights(device)
    handles = [pack(weight, layout)._handle for weight in weights]
    with torch.cuda.device(device):
        pool, captured = torch.cuda.graph_pool_handle(), []
        for tokens in (2048, 512, 40, 1):
            inputs, graph = block_inputs(tokens, device), torch.cuda.CUDAGraph()
            block(*inputs, *handles)
            with torch.cuda.graph(graph, pool):
                captured.append((graph, inputs, block(*inputs, *handles)))
        for graph, inputs, y in reversed(captured):
            for old, new in zip(inputs, block_inputs(len(y), device), strict=True):
                old.copy_(new)
            graph.replay()
            assert_near(y, dense_block(*inputs, *weights))


def test_a_handle_and_its_aliases_keep_the_matrix_alive():
    handle = pack(activations(256, 256), "palette")._handle
    alias, matrix = handle.detach(), weakref.ref(ops.matrix_of(handle))
    del handle
    assert ops.linear(activations(1, 256), alias, None, 256, False).isfinite().all()
    with pytest.raises(welter.Error, match="copy of a packed weight's handle"):
        ops.linear(activations(1, 256), alias.clone(), None, 256, False)
    del alias
    assert matrix() is None


@pytest.mark.parametrize("merge", [False, True])
@torch.no_grad()
def test_layers_of_any_values_and_layout_share_one_graph(merge):
    torch.compiler.reset()
    reference = small_model(num_hidden_layers=3).model
    x = activations(1, 4, 256)
    rotation = reference.rotary_emb(x, torch.arange(4)[None])
    graphs, sizes = [], set()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    run = torch.compile(lambda layer: layer(x, position_embeddings=rotation), fullgraph=True, backend=backend)
    for index, (layer, layout) in enumerate(zip(reference.layers, ["palette", "palette", "huffman"], strict=True)):
        layer.mlp.up_proj.weight[: 100 * index, ::8] = torch.logspace(-30, -10, 32)  # More than a palette holds.
        expected = layer(x, position_embeddings=rotation)
        sizes.add(wt.weight_bytes(wt.compress(layer, layout, merge=merge)))
        assert_near(run(layer), expected)
    assert (len(sizes), len(graphs)) == (3, 1)
