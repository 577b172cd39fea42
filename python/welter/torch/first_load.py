"""Tuning a model's shapes as they first load on a GPU that the built-in rule was not fitted to."""

import os
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import nn

from welter import _core
from welter.torch import _tune, plans
from welter.torch.matrix import Matrix
from welter.torch.native import scheduler_on
from welter.torch.sharding import local_part
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor

_FITTED_CAPABILITY = 90
_TOKENS = tuple(2**power for power in range(10))
_MOST_SECONDS = 30.0  # For all GPUs together, and including any wait for another process.
_SPARE_SECONDS = 5.0  # The search's own limit leaves out its first passes, and the trial that it has begun.
_LEAST_SECONDS = 10.0  # A shorter search is left to a later start.


def tune_first_load(model: nn.Module, tables: Iterable[nn.Module] = ()) -> None:
    """Adds those of the model's shapes that are new to each GPU's cached plan, and has the GPU follow that plan.

    `tables` are modules, besides any `nn.Embedding`, whose rows are only looked up. A failure is only a warning.
    """
    if os.environ.get("WELTER_TUNE") == "0":
        return
    deadline = time.monotonic() + _MOST_SECONDS
    for index, matrices in _matrices_by_gpu(model, set(tables)).items():
        if index in plans.chosen_by_caller or _core.gpu_capability(index) == _FITTED_CAPABILITY:
            continue
        name, room_bytes = _core.gpu_name(index), plans.scratch_room(model)
        try:
            _tune_new_shapes(name, index, matrices, room_bytes, deadline)
        except (OSError, RuntimeError) as error:
            warnings.warn(f"Welter could not tune for {name}, and WELTER_TUNE=0 stops it trying: {error}", stacklevel=1)
        scheduler_on(index).plan = _core.load_plan(index, None, warnings.warn)  # Another process may have added to it.


def _matrices_by_gpu(model: nn.Module, tables: set[nn.Module]) -> dict[int, list[Matrix]]:
    modules = (module for module in model.modules() if not (isinstance(module, nn.Embedding) or module in tables))
    weights = (local_part(module._parameters.get("weight")) for module in modules)
    found: dict[int, list[Matrix]] = {}
    for storage in dict.fromkeys(weight._storage for weight in weights if isinstance(weight, PackedTensor)):
        is_plain_matrix = storage.packing.is_matrix and len(storage.packing.shape) == 2
        if is_plain_matrix and _is_on_gpu(storage) and storage.matrix.follows_plan:
            found.setdefault(storage.matrix.index, []).append(storage.matrix)
    return found


def _is_on_gpu(storage: Storage) -> bool:
    return storage.device.type == "cuda" and not (storage.packing.stays_on_host or storage.is_streamed)


def _shape_of(matrix: Matrix) -> str:
    return f"{matrix.info.layout} {matrix.info.out_features}x{matrix.info.in_features}"


def _tune_new_shapes(name: str, index: int, matrices: list[Matrix], room_bytes: int, deadline: float) -> None:
    plan = _core.cached_plan_path(name)
    # A plan has no entry where the rule won, so the shapes that were searched are listed beside it.
    searched = plan.with_suffix(".searched")

    def new_matrices() -> list[Matrix]:
        known = {*_core.read_plan(plan).shapes, *_lines_of(searched)} if plan.exists() else set()
        return [matrix for matrix in matrices if _shape_of(matrix) not in known]

    try:
        plan.parent.mkdir(parents=True, exist_ok=True)
        # One process tunes at a time. Ranks with the same shapes wait for it, and then find nothing new.
        held = FileLock(plan.with_suffix(".lock")).acquire(timeout=max(deadline - time.monotonic(), 0))
    except Timeout:
        return  # The other process has saved what it has found so far.
    except OSError:
        if new_matrices():  # A plan that could not be kept would cost the same time at every start.
            raise
        return
    with held:
        new, seconds = new_matrices(), deadline - time.monotonic() - _SPARE_SECONDS
        if not new or seconds < _LEAST_SECONDS:
            return
        if not plan.exists():
            searched.unlink(missing_ok=True)
        _tune.show(f"Welter is tuning for {name}, once, for at most {_MOST_SECONDS:.0f} s. WELTER_TUNE=0 skips this.")
        _search(index, new, seconds, room_bytes)
        with searched.open("a") as file:
            file.writelines(f"{shape}\n" for shape in dict.fromkeys(map(_shape_of, new)))
        _tune.show(f"Welter has tuned for {name}. The plan is {plan}")


def _lines_of(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.is_file() else []


def _search(index: int, matrices: list[Matrix], seconds: float, room_bytes: int) -> None:
    sample = _sample(matrices, 4 * torch.cuda.get_device_properties(index).L2_cache_size)
    step = _step_over(sample)
    try:
        _tune.search(index, nn.Module(), step, _TOKENS, seconds, None, room_bytes, _progress())
    finally:
        del step
        torch.cuda.empty_cache()  # An engine is about to give what is free to its KV cache.


def _sample(matrices: list[Matrix], least_bytes: int) -> list[Matrix]:
    """The first matrices of each shape, until there are too many bytes of them to stay in the GPU's cache."""
    taken: dict[str, int] = {}
    sample = []
    for matrix in matrices:
        if (so_far := taken.get(shape := _shape_of(matrix), 0)) < least_bytes:
            taken[shape] = so_far + matrix.info.packed_bytes
            sample.append(matrix)
    return sample


def _step_over(matrices: list[Matrix]) -> Callable[[int], None]:
    device = matrices[0].device
    generator = torch.Generator(device).manual_seed(0)  # Loading must not move the caller's random state.
    inputs = {
        width: torch.randn(max(_TOKENS), width, generator=generator, dtype=torch.bfloat16, device=device)
        for width in {matrix.info.in_features for matrix in matrices}
    }
    fast = [Matrix(matrix.address, matrix.info, device, "fast") for matrix in matrices]

    def step(tokens: int) -> None:
        for matrix in fast:
            matrix.multiply(inputs[matrix.info.in_features][:tokens])

    return step


def _progress() -> Callable[[str], None]:
    """The search reports each shape at each token count. This shows each count once."""
    shown: set[int] = set()

    def report(line: str) -> None:
        if (tokens := int(line.partition(" ")[0])) not in shown:
            shown.add(tokens)
            _tune.show(f"Welter is tuning: step {_TOKENS.index(tokens) + 1} of {len(_TOKENS)}")

    return report
