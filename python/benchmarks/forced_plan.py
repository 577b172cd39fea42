"""Plans that make every product take one pipeline, so that a benchmark or a test can run that pipeline alone."""

from torch import nn

from welter import _core
from welter.torch.plans import gpus_of, multiplied_on


def forced_plan(model: nn.Module, tokens: int, pipeline: str, decode_multiprocessors: int = 0) -> _core.Plan:
    """One pipeline for every matrix that it applies to and that has room for its scratch."""
    wanted = _core.Pipeline[pipeline.replace("-", "_")]
    if wanted is _core.Pipeline.direct and decode_multiprocessors:
        raise ValueError("the direct pipeline has nothing to decode ahead")
    plan, device = _core.Plan(), gpus_of(model)[0]
    # Sorted so that, of one shape, the matrix with the largest tiles has the last word.
    for matrix in sorted((each.info for each in multiplied_on(device, model)), key=lambda info: info.max_tile_bytes):
        candidates = _core.candidate_choices(matrix, tokens, device.index)
        choices = [choice for choice in candidates if choice.schedule.pipeline is wanted]
        slots = 2 if decode_multiprocessors else 1
        if choices and slots * _core.scratch_bytes(matrix, wanted) <= _core.MOST_SCRATCH_BYTES:
            nearest = min(choices, key=lambda choice: abs(choice.decode_multiprocessors - decode_multiprocessors))
            plan.set(matrix, tokens, _core.Choice(nearest.schedule, decode_multiprocessors))
    return plan
