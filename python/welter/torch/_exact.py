"""Finding the order in which PyTorch adds, for fused kernels to follow.

docs/reference/python.md says what this proves.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from welter import _core
from welter.torch import native
from welter.torch._orders import KeptOrders
from welter.torch.matrix import LARGER_COUNTS, Matrix

CHECKED_OUTPUTS = 100_000

# Every token count up to a limit is checked. Above it, decoding costs little beside the product, while checking costs
# much. All the checks of one shape may take about a second on an H100.
_MOST_TOKENS = 4096
_MOST_OPERATIONS = 8e14
_MOST_PARTS = 16
# cuBLAS cuts its sums only where the outputs are too few to fill the GPU.
_MOST_TOKENS_IN_PARTS = 1024
_MANY_PARTS, _MOST_OUTPUTS_IN_MANY_PARTS = 8, 1 << 20
# A narrower matrix would need thousands of launches to yield enough outputs, and costs little to decode.
_MIN_OUT_FEATURES = 128


def check(matrix: Matrix, has_bias: bool, more_counts: Iterable[int] = ()) -> None:
    """Compares our orders with PyTorch's for matrices of this shape, once for each token count. Synchronises."""
    table, info = matrix.exact_schedules(), matrix.info
    most = min(_MOST_TOKENS, math.isqrt(int(_MOST_OPERATIONS) // (info.out_features * info.in_features)))
    is_new = table.find(1, has_bias) is None
    more = sorted({tokens for tokens in more_counts if tokens > most and table.find(tokens, has_bias) is None})
    if not (is_new or more) or info.out_features < _MIN_OUT_FEATURES:
        return
    with torch.no_grad(), torch.autocast("cuda", enabled=False):
        probe = Probe(info.out_features, info.in_features, info.layout, has_bias, matrix.transposed, matrix.device)
        found = _usual_orders(probe, KeptOrders(matrix, has_bias, most), most) if is_new else {}
        if is_new and all(found[tokens] == 1 for tokens in range(most // 2 + 1, most + 1)):
            found[LARGER_COUNTS] = 1
        found |= probe.search(more)
    for tokens, parts in found.items():
        table.set(tokens, has_bias, parts)


def _usual_orders(probe: "Probe", kept: KeptOrders, most: int) -> dict[int, int]:
    found = kept.read()
    if not (found and probe.confirms(found)):
        found = probe.search(range(1, most + 1))
        kept.write(found)
    return found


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
        self._packed, info = native.encode(weight, layout)
        # The probe has a table of its own, so that no model runs a schedule that is still being checked.
        self._trials = trials = _core.ExactSchedules()
        self.matrix = Matrix(self._packed.data_ptr(), info, weight.device, "exact", transposed)
        self.matrix.exact_schedules = lambda: trials  # type: ignore[method-assign]
        self.weight = weight.t().contiguous().t() if transposed else weight

        self.bias = self._normal(out_features) if has_bias else None
        if self.bias is not None:
            # The bias is as small as the rounding errors, so that adding it does not hide them.
            self.bias[: self._cancelling_rows] *= 2.0**-16

    def inputs(self, tokens: int) -> Tensor:
        # Cubed values span so many magnitudes that nearly every addition rounds.
        x = self._normal(tokens, self.weight.shape[1]).pow_(3)
        self._mirror(x, sign=1)
        return x

    def search(self, token_counts: Iterable[int]) -> dict[int, int]:
        """For each count, the number of parts in which PyTorch adds, or 0 if it adds in a way that we cannot."""
        found = dict.fromkeys(token_counts, 0)
        unmatched = list(found)
        for parts in range(1, _MOST_PARTS + 1):
            if unmatched:
                found |= dict.fromkeys(self.counts_in_parts(parts, unmatched), parts)
            most = _MOST_TOKENS_IN_PARTS if parts < _MANY_PARTS else _MOST_OUTPUTS_IN_MANY_PARTS // len(self.weight)
            unmatched = [tokens for tokens in unmatched if not found[tokens] and tokens <= most]
        return found

    def confirms(self, found: dict[int, int]) -> bool:
        """Tests an earlier search again, at both ends of each run of counts that have the same order.

        That takes a few products, and shows a change of cuBLAS or of our kernels that the file's key cannot.
        """
        ends: dict[int, list[int]] = {}
        for tokens, parts in found.items():
            if parts and not found.get(tokens - 1) == parts == found.get(tokens + 1):
                ends.setdefault(parts, []).append(tokens)
        return all(sorted(self.counts_in_parts(parts, counts)) == counts for parts, counts in ends.items())

    def counts_in_parts(self, parts: int, token_counts: list[int]) -> list[int]:
        """The counts at which PyTorch adds as we do in so many parts. Our outputs are the same at every count."""
        enough = math.ceil(CHECKED_OUTPUTS / self._cancelling_rows)
        x, has_bias = self.inputs(max(*token_counts, 2 * enough)), self.bias is not None
        self._trials.set(len(x), has_bias, parts)
        if self.matrix.linear.schedule(len(x), has_bias).pipeline is _core.Pipeline.full_decode:
            return []  # No kernel adds in that way.
        ours = self.matrix.multiply(x, self.bias).view(torch.int16)

        def agreeing(counts: list[int], thorough: bool) -> list[int]:
            differs = torch.zeros(len(counts), dtype=torch.bool, device=x.device)
            # The largest comes first, so that the others reuse its memory. In rising order, PyTorch would keep a new
            # block for each count, and so take all that the GPU has free.
            for index, tokens in sorted(enumerate(counts), key=lambda each: -each[1]):
                # cuBLASLt picks its algorithm by alignment, which a copy has.
                runs = (x[first : first + tokens].clone() for first in range(0, enough, tokens))
                outputs = [F.linear(run, self.weight, self.bias) for run in (runs if thorough else [x[:tokens]])]
                theirs = torch.cat(outputs) if thorough else outputs[0]
                torch.any((theirs.view(torch.int16) != ours[: len(theirs)]).flatten(), 0, out=differs[index])
            return [tokens for tokens, is_off in zip(counts, differs.tolist(), strict=True) if not is_off]

        likely = agreeing(token_counts, thorough=False)  # A wrong order nearly always shows in one product.
        few = [tokens for tokens in likely if tokens < enough]
        return agreeing(few, thorough=True) + [tokens for tokens in likely if tokens >= enough]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.bfloat16, device=self._twins.device)

    def _mirror(self, values: Tensor, sign: int) -> None:
        half = self._twins.numel()
        values[..., half : 2 * half] = values[..., self._twins].mul_(sign)
        values[..., 2 * half :] = 0
