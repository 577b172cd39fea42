"""Says in plain words whether compression pays."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, takewhile

from welter.report._results import CUBLAS, FEW_COUNTS, Json, Matrix, Run, Timing, grouped

# Runs of one benchmark differ by about this much, so a smaller gain is not called one.
CLEAR_GAIN = 1.02
PACKED_LAYOUTS = ("palette", "huffman", "block")


@dataclass(frozen=True)
class Verdict:
    headline: str
    details: list[str]


def judge(run: Run) -> Verdict:
    """Judges plain launches alone, since PDL's gain depends on what runs between two products."""
    plain = [timing for timing in run.fastest() if not timing.pdl]
    ours = [timing for timing in plain if timing.is_compressed]
    details = [f"{name} was cut short: its finished rows are shown." for name in run.unfinished]
    for layout in sorted({timing.layout for timing in ours}, reverse=True):
        timings = [timing for timing in ours if timing.layout == layout]
        details.append(_describe_layout(layout, timings, run.baseline) + _describe_energy(timings, plain))
    if run.failures:
        return Verdict(f"No verdict: {len(run.failures)} of the checks failed.", details)
    return Verdict(_headline(ours) if ours else "No verdict: no compressed product was timed.", details)


def judge_serving(serving: Json) -> Verdict:
    """Judges by the throughput of the one packed model that wins most, since a server keeps its layout at any load."""
    controls = {load["concurrency"]: load for load in serving["loads"] if load["model"] == "bf16"}
    others = (load for load in serving["loads"] if load["model"] != "bf16" and load["speedup"] is not None)
    compared = grouped((load for load in others if load["concurrency"] in controls), lambda load: load["model"])
    details = [_describe_server(model, loads, controls) for model, loads in compared.items()]
    # Other projects' codecs and `dense` are controls.
    packed = [model for model in compared if model.startswith(PACKED_LAYOUTS)]
    wins = {model: sum(load["speedup"] >= CLEAR_GAIN for load in compared[model]) for model in packed}
    if not packed:
        return Verdict("No verdict: no packed model was measured beside BF16.", details)
    best = max(packed, key=wins.__getitem__)
    if not wins[best]:
        return Verdict("Compression does not pay in throughput under any load measured.", details)
    if wins[best] == len(controls):
        return Verdict(f"Compression pays: {best} is faster than BF16 under every load measured.", details)
    part = f"{wins[best]} of the {len(controls)} loads"
    return Verdict(f"Compression pays in part: {best} is faster than BF16 under {part} measured.", details)


def _describe_server(model: str, loads: list[Json], controls: dict[int | None, Json]) -> str:
    worst = min(loads, key=lambda load: load["speedup"])["concurrency"]
    parts = [f"throughput {_span(load['speedup'] for load in loads)}×"]
    if len(loads) > 1:
        parts[0] += f" (least at concurrency {worst})" if worst else " (least with no limit)"
    for figure, name in (
        ("first_token_ms", "time to the first token"),
        ("between_tokens_ms", "time between tokens"),
        ("cache_tokens", "room in the KV cache"),
    ):
        pairs = ((load[figure], controls[load["concurrency"]][figure]) for load in loads)
        if ratios := [ours / control for ours, control in pairs if ours and control]:
            parts.append(f"{name} {_span(ratios)}×")
    return f"{model} against BF16: {'; '.join(parts)}."


def _best_by_tokens(timings: list[Timing]) -> dict[int, list[float]]:
    """For each token count in rising order, every matrix's best speed-up."""
    best: dict[int, dict[Matrix, float]] = defaultdict(dict)
    for timing in timings:
        matrices = best[timing.tokens]
        matrices[timing.matrix] = max(matrices.get(timing.matrix, 0), timing.speedup or 0)
    return {tokens: list(best[tokens].values()) for tokens in sorted(best)}


def _headline(timings: list[Timing]) -> str:
    speedups = _best_by_tokens(timings)
    winning = list(takewhile(lambda tokens: min(speedups[tokens]) >= CLEAR_GAIN, speedups))
    if len(winning) == len(speedups):
        return "Compression pays: it is faster on every matrix and token count measured."
    if winning:
        return f"Compression pays up to {_tokens(winning[-1])}: that far, it is faster on every matrix measured."
    cases = [speedup for matrices in speedups.values() for speedup in matrices]
    if wins := sum(speedup >= CLEAR_GAIN for speedup in cases):
        return f"Compression pays in part: it is faster in {wins} of the {len(cases)} cases measured."
    return "Compression does not pay in speed: it is faster in none of the cases measured."


def _describe_layout(layout: str, timings: list[Timing], baseline: str) -> str:
    speedups = _best_by_tokens(timings)
    bands = [[tokens] for tokens in speedups]
    if len(bands) > FEW_COUNTS:
        bands = [list(band) for _, band in groupby(speedups, lambda tokens: (tokens > 64, tokens > 256))]
    speeds = "; ".join(f"{_span(it for tokens in band for it in speedups[tokens])}× at {_band(band)}" for band in bands)
    return (
        f"{layout} takes {_span(timing.bits for timing in timings)} bits a weight. Speed against {baseline}: {speeds}."
    )


def _describe_energy(timings: list[Timing], controls: list[Timing]) -> str:
    baseline = {(it.matrix, it.tokens): it.millijoules for it in controls if it.layout == CUBLAS}
    least: dict[object, float] = {}
    for timing in timings:
        case = (timing.matrix, timing.tokens)
        if timing.millijoules and (control := baseline.get(case)):
            least[case] = min(timing.millijoules / control, least.get(case, float("inf")))
    return f" Energy against {CUBLAS}: {_span(least.values())}×." if least else ""


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    lowest, highest = f"{ordered[0]:.2f}", f"{ordered[-1]:.2f}"
    return lowest if lowest == highest else f"{lowest}–{highest}"


def _band(counts: list[int]) -> str:
    return _tokens(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]} tokens"


def _tokens(count: int) -> str:
    return f"{count} token{'' if count == 1 else 's'}"
