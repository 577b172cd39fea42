"""Finding which of our fused SwiGLUs rounds as an engine's own kernel does."""

from collections.abc import Callable

import torch
from torch import Tensor

from welter.torch import native
from welter.torch.matrix import Matrix

ROUNDINGS = ("swiglu_eager", "swiglu_compiled")
_WIDTH = 8
_NARROW_TOKENS = 8  # A GPU stores narrow and wide tiles with different code.


def rounding_of(activation: Callable[[Tensor], Tensor], device: torch.device) -> str | None:
    """The epilogue that gives `activation`'s values for every BF16 gate and every significand of up, if one does.

    `activation` takes rows whose first half are gates and whose second half are ups. This synchronises.
    """
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        gates = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(torch.bfloat16)
        ups = (torch.arange(128, 256, dtype=torch.float32, device=device) / 128).bfloat16()
        halves = torch.broadcast_tensors(gates, ups.unsqueeze(1))
        expected = activation(torch.cat(halves, dim=1))

        # Each gate is a bias on a row of zeros, since a weight that is not finite would spoil the whole sum.
        weight, x = gates.new_zeros(2 * len(gates), _WIDTH), gates.new_zeros(len(ups), _WIDTH)
        weight[1::2, 0], x[:, 0] = 1, ups
        bias = torch.stack([gates, torch.zeros_like(gates)], dim=1).flatten()
        packed, info = native.encode(weight, "palette")
        matrix = Matrix(packed.data_ptr(), info, packed.device, "fast")

        def agrees(rounding: str, tokens: int) -> bool:
            ours, theirs = matrix.multiply(x[:tokens], bias, True, rounding), expected[:tokens]
            return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())

        return next((each for each in ROUNDINGS if agrees(each, _NARROW_TOKENS) and agrees(each, len(x))), None)
