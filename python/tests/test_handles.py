"""Products by handle, as vLLM compiles and captures them. These need no vLLM."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from support import activations, assert_near
from welter.torch import _handles
from welter.torch._experts import Routing
from welter.torch._tensor import pack


def block(rows, choices, shares, table, projection, experts):
    x = _handles.linear(_handles.embedding(rows, table, 256), projection, None, 384)
    routing = Routing(choices, 3, some_absent=True)
    return routing.combine(_handles.grouped_linear(routing.spread(x), experts, routing.token_ends, 128), shares)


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
        handles = [_handles.handle_of(pack(weight, layout)) for weight in weights]
        with torch.compiler.set_stance(stance):
            assert_near(compiled(*inputs, *handles), dense_block(*inputs, *weights))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["palette", "huffman"])
@torch.inference_mode()
def test_graphs_that_share_a_pool_replay_on_new_inputs(layout):
    """As vLLM does it: on the last GPU, the largest batch first, each after one eager run."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    weights = block_weights(device)
    handles = [_handles.handle_of(pack(weight, layout)) for weight in weights]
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


def test_a_handle_takes_its_weight_with_it():
    weight = pack(activations(256, 256), "palette")
    handle, storage = _handles.handle_of(weight), weakref.ref(weight._storage)
    del weight
    assert storage() is not None
    del handle
    assert storage() is None
