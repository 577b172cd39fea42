"""The norm that stands between two products."""

import pytest
import torch
import torch.nn.functional as F

import welter
import welter.torch as wt
from support import activations, assert_near, assert_same_bits
from welter.torch.norm import add_rms_norm


@pytest.mark.parametrize("shape", [(0, 64), (1, 8), (3, 576), (2, 5, 4096), (700, 5120), (2, 16384)])
def test_it_gives_the_sum_and_its_norm(device, shape):
    x, residual = torch.randn(2, *shape, device=device).bfloat16()
    x[..., 3] *= 1000
    weight = torch.randn(shape[-1], device=device).bfloat16()
    y, total = add_rms_norm(x, residual, weight, 0.5)
    assert_same_bits(total, x + residual)
    expected = F.rms_norm(x.double() + residual.double(), shape[-1:], weight.double(), 0.5)
    torch.testing.assert_close(y.double(), expected, rtol=1.01 / 256, atol=0)


def test_it_takes_rows_that_are_apart_or_unaligned(device):
    x, weight = activations(4, 129, device=device)[:, 1:], activations(1, 129, device=device)[0, 1:]
    assert_same_bits(add_rms_norm(x, x, weight, 1e-6)[0], add_rms_norm(x.clone(), x.clone(), weight.clone(), 1e-6)[0])


def test_a_chain_with_products_keeps_its_order(device):
    """On a GPU each kernel starts before the last has ended."""
    dense = torch.nn.Linear(2048, 2048, bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    weight, start = torch.ones(2048, device=device).bfloat16(), activations(2, 2048, device=device)
    packed = wt.compress(torch.nn.Sequential(dense))

    def chain(wait):
        x = residual = start
        for _ in range(20):
            x, residual = add_rms_norm(packed(x), residual, weight, 1e-6)
            wait()
        return x

    expected = chain(torch.cuda.synchronize if start.is_cuda else lambda: None)
    assert_near(expected.float().square().mean(1), torch.ones(2, device=device))
    if start.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = chain(lambda: None)
        graph.replay()
        assert_same_bits(replayed, expected)


@pytest.mark.parametrize(("width", "dtype"), [(12, torch.bfloat16), (16392, torch.bfloat16), (64, torch.float16)])
def test_what_it_cannot_do_is_refused(width, dtype):
    x = torch.ones(2, width, dtype=dtype)
    with pytest.raises(welter.Error, match="the norm needs BF16 rows"):
        add_rms_norm(x, x, x[0], 1e-6)
