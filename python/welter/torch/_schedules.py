"""Which schedule a product runs with. Every product that need not be exact asks `choose`, and nothing else."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

from welter import _core
from welter.torch._native import Info, matrix_info

_plans: dict[int, _core.Plan] = {}
_recordings: list[list[tuple[Info, int]]] = []


def plan_on(cuda_index: int) -> _core.Plan:
    """The plan that a GPU follows: the cached one, until another is set."""
    if cuda_index not in _plans:
        _plans[cuda_index] = _core.load_plan(cuda_index, None, warnings.warn)
    return _plans[cuda_index]


def set_plan(cuda_index: int, plan: _core.Plan) -> None:
    _plans[cuda_index] = plan
    choose.cache_clear()


def any_plan_decodes_ahead() -> bool:
    return any(plan.decodes_ahead for plan in _plans.values())


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[Info, int]]]:
    """Collects the distinct matrices and token counts that schedules are chosen for."""
    choose.cache_clear()
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@functools.lru_cache(maxsize=1 << 16)
def choose(info: Info, tokens: int, cuda_index: int) -> _core.Schedule:
    """The schedule of a product that is not decoded ahead."""
    for products in _recordings:
        products.append((info, tokens))
    matrix = matrix_info(info)
    planned = plan_on(cuda_index).find(matrix, tokens, cuda_index) if cuda_index >= 0 else None
    if planned is not None and not planned.decode_multiprocessors:
        return _with_pdl(planned.schedule)
    return _with_pdl(_core.default_schedule(matrix, tokens, cuda_index))


def direct_schedules(info: Info, tokens: int, cuda_index: int) -> list[_core.Schedule]:
    """The candidates that need no step before the product, the likeliest to be fast first."""
    candidates = _core.candidate_schedules(matrix_info(info), tokens, cuda_index)
    return [_with_pdl(schedule) for schedule in candidates if schedule.pipeline == _core.Pipeline.direct]


def _with_pdl(schedule: _core.Schedule) -> _core.Schedule:
    # No kernel before a product can still be writing its weights: encoding waits, and a move is a plain copy.
    schedule.pdl = schedule.pipeline == _core.Pipeline.direct
    return schedule
