"""Finding fused schedules whose outputs equal PyTorch's bit for bit. docs/python.md says what this proves."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from welter import _core
from welter.torch import _native
from welter.torch._native import Info, matrix_info
from welter.torch._schedules import direct_schedules

CHECKED_OUTPUTS = 1_000_000
TOKENS_CHECKED_AT_LOAD = (*range(1, 33), 48, 64, 128)

# A narrower matrix would need tens of thousands of launches to yield enough outputs, and costs little to decode.
_MIN_OUT_FEATURES = 128
# cuBLASLt picks its algorithm by the operands' alignment, up to this.
_ALIGNMENT_BYTES = 256


class _Case(NamedTuple):
    """All that PyTorch's choice of algorithm, and ours, can depend on, but for the token count."""

    cuda_index: int
    layout: str
    out_features: int
    in_features: int
    has_bias: bool
    transposed: bool
    blas_settings: tuple[object, ...]


# A schedule less its ring depth, which differs between matrices of one shape and cannot change a sum.
_Order = tuple[_core.Kernel, int, int, int, int]

_verdicts: dict[tuple[_Case, int], _Order | None] = {}
_schedules: dict[tuple[Info, int, int, _Order], _core.Schedule | None] = {}


def reference_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """What the BF16 model computes. `transposed` says that it holds the weight as in_features x out_features."""
    return F.linear(x, weight.t().contiguous().t() if transposed else weight, bias)


def checked_schedule(x: Tensor, info: Info, bias: Tensor | None, transposed: bool) -> _core.Schedule | None:
    """The fused schedule that `check` found for this very product, if it did."""
    if not x.is_cuda or not _is_like_the_probe(x) or not (bias is None or _is_like_the_probe(bias)):
        return None
    tokens, index = x.numel() // x.shape[-1], x.device.index
    order = _verdicts.get((_case(info, index, bias is not None, transposed), tokens))
    if order is None:
        return None
    key = (info, tokens, index, order)
    if key not in _schedules:
        matching = (schedule for schedule in direct_schedules(info, tokens, index) if _order(schedule) == order)
        _schedules[key] = next(matching, None)
    return _schedules[key]


def check(info: Info, device: torch.device, has_bias: bool, transposed: bool, token_counts: Iterable[int]) -> None:
    """Compares schedules with PyTorch for matrices of this shape, once for each token count. Synchronises."""
    if device.type != "cuda":
        return
    case = _case(info, device.index, has_bias, transposed)
    unchecked = [tokens for tokens in token_counts if (case, tokens) not in _verdicts]
    if not unchecked or case.out_features < _MIN_OUT_FEATURES:
        return
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        probe = Probe(case.out_features, case.in_features, case.layout, has_bias, transposed, device)
        for tokens in unchecked:
            # The kernel and the split set the order of additions, so the fastest of each pair is all there is to try.
            fastest: dict[tuple[_core.Kernel, int], _core.Schedule] = {}
            for schedule in direct_schedules(probe.info, tokens, device.index):
                fastest.setdefault((schedule.kernel, schedule.split), schedule)
            matching = (_order(schedule) for schedule in fastest.values() if probe.matches(schedule, tokens))
            _verdicts[case, tokens] = next(matching, None)


class Probe:
    """A matrix and inputs whose true products are zero, so that each output is nothing but rounding error.

    Every column has a twin elsewhere, with the opposite weights and the same input. Adding in another order then
    changes most outputs, where on ordinary inputs it changes under 1%. One row in eight does not cancel, to show how
    a full-sized sum meets the bias and is rounded.
    """

    def __init__(
        self, out_features: int, in_features: int, layout: str, has_bias: bool, transposed: bool, device: torch.device
    ) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._twins = torch.randperm(in_features // 2, generator=self._generator, device=device)
        self._cancelling_rows = out_features - math.ceil(out_features / 8)

        weight = self._normal(out_features, in_features)
        self._mirror(weight[: self._cancelling_rows], sign=-1)
        self.packed, self.info = _native.encode(weight, layout)
        self.weight = weight.t().contiguous().t() if transposed else weight

        self.bias = self._normal(out_features) if has_bias else None
        if self.bias is not None:
            # As small as the errors, so that it does not round them away.
            self.bias[: self._cancelling_rows] *= 2.0**-16

    def inputs(self, products: int, tokens: int) -> Tensor:
        """products x tokens x in_features, with each product's input contiguous and aligned."""
        in_features = self.weight.shape[1]
        values = _ALIGNMENT_BYTES // 2
        stride = math.ceil(tokens * in_features / values) * values
        # Cubes span enough magnitudes for nearly every addition to round.
        x = self._normal(products, stride).pow_(3)[:, : tokens * in_features].unflatten(1, (tokens, in_features))
        self._mirror(x, sign=1)
        return x

    def matches(self, schedule: _core.Schedule, tokens: int) -> bool:
        remaining = math.ceil(CHECKED_OUTPUTS / (tokens * self._cancelling_rows))
        products = 1  # A wrong order nearly always shows in the first.
        while remaining > 0:
            inputs = self.inputs(min(products, remaining), tokens)
            ours = torch.stack([_native.multiply(x, self.packed, self.info, self.bias, schedule) for x in inputs])
            theirs = torch.stack([F.linear(x, self.weight, self.bias) for x in inputs])
            if not torch.equal(ours.view(torch.int16), theirs.view(torch.int16)):
                return False
            remaining -= products
            products = 64
        return True

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.bfloat16, device=self._twins.device)

    def _mirror(self, values: Tensor, sign: int) -> None:
        half = self._twins.numel()
        values[..., half : 2 * half] = values[..., self._twins].mul_(sign)
        values[..., 2 * half :] = 0


def _case(info: Info, cuda_index: int, has_bias: bool, transposed: bool) -> _Case:
    matrix, cuda = matrix_info(info), torch.backends.cuda
    settings = (
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        getattr(cuda.matmul, "allow_bf16_reduced_precision_reduction_split_k", None),
        cuda.preferred_blas_library(),
    )
    return _Case(cuda_index, matrix.layout, matrix.out_features, matrix.in_features, has_bias, transposed, settings)


def _order(schedule: _core.Schedule) -> _Order:
    return schedule.kernel, schedule.tile_tokens, schedule.tile_rows, schedule.split, schedule.blocks


def _is_like_the_probe(operand: Tensor) -> bool:
    return operand.is_contiguous() and operand.data_ptr() % _ALIGNMENT_BYTES == 0
