"""The check before each step, that no weight has left the place where a CUDA graph reads it."""

import contextlib
import gc
import itertools
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support import assert_near
from welter.torch import ops, slabs
from welter.torch.packer import Options, Packer, Weight

pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")
from welter.integrations.vllm.graphs import Watch
from welter.integrations.vllm.patches import guard_pool_snapshots
from welter.integrations.vllm.weights import LayerWeight, ServedStorage

WIDTH = 256


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setattr("welter.integrations.vllm.graphs.get_tp_group", lambda: SimpleNamespace(world_size=1))


def values():
    return torch.randn(WIDTH, WIDTH).bfloat16()


def parameter():
    return nn.Parameter(values(), requires_grad=False)


def packed(weight, served_as=None):
    return Packer(Options(), {"weight": Weight(weight.shape)}, served_as=served_as).pack("weight", weight)["weight"]


def served_layer():
    layer = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16)
    LayerWeight.install(layer, "weight", packed(layer.weight.data, ServedStorage))
    return layer


def offload_and_restore(layer):
    layer.weight.data = values()[:0]
    layer.weight.data = values()


def replace_in_two_steps(layer):
    del layer.weight
    layer.register_parameter("weight", parameter())


def write_a_row_that_packs_badly(layer):
    layer.weight.data[3].copy_(torch.randint(1 << 14, (WIDTH,)).short().view(torch.bfloat16))


MOVES = {
    "data": lambda layer: setattr(layer.weight, "data", values()),
    "attribute": lambda layer: setattr(layer, "weight", parameter()),
    "delete and register": replace_in_two_steps,
    "dictionary": lambda layer: layer._parameters.__setitem__("weight", parameter()),
    "update": lambda layer: layer._parameters.update(weight=parameter()),
    "swap": lambda layer: torch.utils.swap_tensors(layer.weight, parameter()),
    "offload": offload_and_restore,
    "cast": lambda layer: layer.float().bfloat16(),
    "assign": lambda layer: layer.load_state_dict({"weight": values()}, assign=True),
}
MOVES_WHILE_PACKED = MOVES | {
    "row": write_a_row_that_packs_badly,
    "packed data": lambda layer: setattr(layer.weight, "data", packed(values()).data),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(MOVES_WHILE_PACKED, MOVES)))
def test_no_move_goes_unseen_whatever_came_before(first, second):
    layer, x = served_layer(), torch.eye(WIDTH, dtype=torch.bfloat16)
    watch, kept = Watch(), []
    for move in (MOVES_WHILE_PACKED[first], MOVES[second]):
        assert not watch.has_moved(ranks_share_graphs=False)
        kept.append(layer.weight.data)  # So that nothing is told by its end, and no address comes again.
        move(layer)
        assert watch.has_moved(ranks_share_graphs=False)
        assert_near(ops.linear(x, layer.weight_handle, None, WIDTH, False), layer.weight.detach().contiguous().t())


@pytest.mark.parametrize("slab_layers", [1, 5, 30])
def test_a_reload_that_outgrows_every_place_moves_each_slab_about_once(slab_layers, monkeypatch):
    layers, pools = [served_layer() for _ in range(30)], []
    storages = [layer.weight._storage for layer in layers]
    for first in range(0, 30, slab_layers):
        slabs.move_together(storages[first : first + slab_layers])
    monkeypatch.setattr(ServedStorage, "sleeps", True)
    monkeypatch.setattr(
        "welter.integrations.vllm.weights._weights_pool", lambda: contextlib.nullcontext(pools.append(None))
    )
    monkeypatch.setattr(slabs, "SLAB_BYTES", slab_layers * storages[0].nbytes)
    watch, larger = Watch(), values() * torch.where(torch.rand(WIDTH, WIDTH) < 0.02, 2.0**-30, 1).bfloat16()
    for layer in layers:
        layer.weight.data.copy_(larger)
    assert watch.has_moved(False) and not watch.has_moved(False)
    assert 0 < len(pools) <= 4 * 30 // slab_layers
    for first, second in itertools.pairwise(storages[:slab_layers]):
        assert abs(first.matrix.address - second.matrix.address) < 1.1 * slab_layers * first.nbytes
    assert all(torch.equal(layer.weight.unpack(), larger) for layer in layers)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a PyTorch that is built for CUDA")
def test_a_snapshot_of_a_late_pool_frees_neither_its_number_nor_its_flag():
    guard_pool_snapshots()
    pool, _spare = SimpleNamespace(id=(0, 257)), [257, True] * 200  # So that a failure is no crash.
    gc.collect()
    before = [sys.getrefcount(each) for each in (257, True)]
    for _ in range(100):
        torch.cuda.MemPool.snapshot(pool)
    assert all(sys.getrefcount(each) > count - 50 for each, count in zip((257, True), before, strict=True))


def test_a_step_looks_at_no_packed_weight(monkeypatch):
    layers = [served_layer() for _ in range(3)]
    gc.collect()
    watch, looks = Watch(), []
    monkeypatch.setattr(
        LayerWeight, "place", lambda weight, place=LayerWeight.place: looks.append(weight) or place(weight)
    )
    ops.linear(values(), layers[0].weight_handle, None, WIDTH, False)
    assert not watch.has_moved(ranks_share_graphs=False)
    assert not {weight._layer() for weight in looks} & set(layers)


def test_watching_keeps_no_weight_alive():
    layer = served_layer()
    watch, storage = Watch(), weakref.ref(layer.weight._storage)
    del layer
    gc.collect()
    assert storage() is None and not watch.has_moved(ranks_share_graphs=False)


def test_a_watched_layer_still_compiles():
    layer, x = served_layer(), values()
    layer.bias = nn.Parameter(values()[0], requires_grad=False)
    Watch()

    def forward(x):
        return ops.linear(x, layer.weight_handle, layer.bias, WIDTH, False)

    assert torch.equal(torch.compile(forward, backend="aot_eager", fullgraph=True)(x), forward(x))
