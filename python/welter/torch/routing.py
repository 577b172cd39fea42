"""Sorting tokens by expert, and summing what the experts make of them."""

import functools

import torch
from torch import Tensor

from welter import _core
from welter.torch.native import queue_on
from welter.torch.ops import define


class Routing:
    """Rows, one for each token and each of its choices, sorted by expert.

    A choice outside `range(expert_count)` adds nothing: another process has that expert. `sources` names
    each row's token, so that a grouped product can do without `spread`. If there are `weights`, `scales` has
    each row's weight in FP32, for a grouped product. Rows that no expert here takes are left unwritten in both.
    """

    def __init__(self, choices: Tensor, expert_count: int, weights: Tensor | None = None) -> None:
        self.token_ends, self._places, self.sources, scales = _sort_choices(choices, expert_count, weights)
        self.scales: Tensor | None = None if weights is None else scales

    def expert_of_row(self) -> Tensor:
        every_row = torch.arange(self._places.numel(), dtype=torch.int32, device=self._places.device)
        return torch.searchsorted(self.token_ends, every_row, right=True).clamp(max=len(self.token_ends) - 1)

    def spread(self, x: Tensor) -> Tensor:
        """Gives each row a copy of its token's values in `x`."""
        if _is_native(x):
            return _spread_tokens(x, self._places)
        return self.in_row_order(x.unsqueeze(1).expand(-1, self._places.shape[1], -1))

    def in_row_order(self, values: Tensor) -> Tensor:
        """Sorts `values`, which has an entry for each token and choice, as the rows are sorted."""
        values, count = values.flatten(0, 1), self._places.numel()
        spare_last = torch.where(self._places < 0, count, self._places).flatten().long()
        return values.new_zeros(count + 1, *values.shape[1:]).index_copy(0, spare_last, values)[:count]

    def add_bias(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return rows if bias is None else rows + bias[self.expert_of_row()]

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        """Each token's sum of its rows, times `weights` if given."""
        if _is_native(rows, weights):
            return _combine_rows(rows, self._places, weights)
        # No product wrote the last rows if some experts are absent, and they may hold NaN.
        chosen = torch.where(self._places.unsqueeze(-1) < 0, 0, rows[self._places])
        return (chosen if weights is None else chosen * weights.unsqueeze(-1)).sum(dim=1).to(rows.dtype)


def _is_native(values: Tensor, weights: Tensor | None = None) -> bool:
    needs_gradient = values.requires_grad or (weights is not None and weights.requires_grad)
    return values.dtype == torch.bfloat16 and not (needs_gradient and torch.is_grad_enabled())


def _new_order(choices: Tensor, experts: int, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    new = functools.partial(choices.new_empty, dtype=torch.int32)
    scales = new(0 if weights is None else choices.numel(), dtype=torch.float32)
    return new(experts), new(choices.shape), new(choices.numel()), scales


def _per_choice(weights: Tensor | None, choices: Tensor) -> Tensor | None:
    return None if weights is None else weights.to(choices.device, torch.float32).expand(choices.shape).contiguous()


def _run_sort(choices: Tensor, experts: int, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    choices, weights = choices.int().contiguous(), _per_choice(weights, choices)
    token_ends, places, sources, scales = _new_order(choices, experts, weights)
    (tokens, top_k), order = choices.shape, (token_ends.data_ptr(), experts, places.data_ptr(), sources.data_ptr())
    scaling = 0 if weights is None else weights.data_ptr(), scales.data_ptr()
    _core.sort_choices(choices.data_ptr(), tokens, top_k, *order, *scaling, queue_on(choices.device))
    return token_ends, places, sources, scales


def _routes(places: Tensor, values: Tensor, count: int) -> tuple[int, int, int, int]:
    if (values.shape[:-1], values.dtype, values.device) != ((count,), torch.bfloat16, places.device):
        raise RuntimeError(f"routing needs {count} BF16 rows on {places.device}, not {values.shape} on {values.device}")
    if places.dtype != torch.int32 or places.dim() != 2 or not places.is_contiguous():
        raise RuntimeError("places must be as torch.ops.welter.sort_choices gives them")
    return places.data_ptr(), places.shape[0], places.shape[1], values.shape[1]


def _run_spread(x: Tensor, places: Tensor) -> Tensor:
    x, rows = x.contiguous(), x.new_empty(places.numel(), x.shape[-1])
    _core.spread_tokens(*_routes(places, x, len(places)), x.data_ptr(), rows.data_ptr(), queue_on(x.device))
    return rows


def _run_combine(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    rows, y = rows.contiguous(), rows.new_empty(len(places), rows.shape[-1])
    weights = _per_choice(weights, places)
    addresses = rows.data_ptr(), 0 if weights is None else weights.data_ptr(), y.data_ptr()
    _core.combine_rows(*_routes(places, rows, places.numel()), *addresses, queue_on(rows.device))
    return y


_sort_choices = define(
    "sort_choices(Tensor choices, int experts, Tensor? weights) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_sort,
    _new_order,
)
_spread_tokens = define(
    "spread_tokens(Tensor x, Tensor places) -> Tensor",
    _run_spread,
    lambda x, places: x.new_empty(places.numel(), x.shape[-1]),
)
_combine_rows = define(
    "combine_rows(Tensor rows, Tensor places, Tensor? weights) -> Tensor",
    _run_combine,
    lambda rows, places, weights: rows.new_empty(places.shape[0], rows.shape[-1]),
)
