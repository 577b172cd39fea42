"""The report's charts, each as the address of an SVG image that holds its own data."""

import base64
import io
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from welter.report._results import FEW_COUNTS, Json, Run, Timing, grouped

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    # For series that COLOURS does not name. Matplotlib's own first two are `palette`'s and `huffman`'s.
    "axes.prop_cycle": cycler(color=["#aa3377", "#117733", "#ddaa33", "#332288", "#44aa99", "#661100"]),
    "grid.color": "#e8e8e8",
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "svg.hashsalt": "welter",
}
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = {
    "cuBLAS": "#000000",
    "bf16": "#000000",
    "stored": "#009e73",
    "dense": "#888888",
    "palette": "#0072b2",
    "full-decode from palette": "#56b4e9",
    "huffman": "#d55e00",
    "full-decode from huffman": "#e69f00",
    "block": "#8c6d31",
    "full-decode from block": "#bd9e39",
    "palette-transcode": "#009e73",
    "exponent-decode": "#cc79a7",
}
# What fits across a chart. A legend's key takes as much room as six.
LEGEND_LETTERS = 92


@dataclass(frozen=True)
class Chart:
    caption: str  # Names from a model go here and never in the picture, whose font has few scripts.
    address: str


def sweep_charts(run: Run) -> Iterator[Chart]:
    for matrix, timings in run.sweeps().items():
        yield _chart(str(matrix), _draw_speed, timings, run.baseline, True)


def speed_charts(run: Run) -> Iterator[Chart]:
    """For each matrix of which a sweep's chart does not show all."""
    sweeps = run.sweeps()
    for matrix, timings in grouped(run.fastest(), lambda timing: timing.matrix).items():
        if matrix not in sweeps or any(timing.is_compressed and not timing.is_default for timing in timings):
            yield _chart(str(matrix), _draw_speed, timings, run.baseline, False)


def energy_charts(run: Run) -> Iterator[Chart]:
    measured = [timing for timing in run.timings if timing.millijoules is not None]
    for (matrix, tokens), timings in grouped(measured, lambda timing: (timing.matrix, timing.tokens)).items():
        yield _chart(f"{matrix}; tokens: {tokens}", _draw_energy, timings)


def memory_charts(run: Run) -> Iterator[Chart]:
    by_tokens = grouped((timing for timing in run.fastest() if not timing.pdl), lambda timing: timing.tokens)
    for tokens in sorted({min(by_tokens), max(by_tokens)} if by_tokens else ()):
        yield _chart(f"A point for each matrix; tokens: {tokens}", _draw_memory, by_tokens[tokens], run.baseline)


def model_charts(model: Json) -> Iterator[Chart]:
    histograms: dict[str, Counter[int]] = defaultdict(Counter)
    for tensor in model["tensors"]:
        histograms[tensor["dtype"]].update(tensor["exponents"])
    for dtype, histogram in histograms.items():
        if histogram.total():
            yield _chart(f"Exponents of all {dtype} values", _draw_exponents, histogram)
    if matrices := [tensor["bits"] for tensor in model["tensors"] if set(tensor["bits"]) - {"stored"}]:
        yield _chart("Each BF16 matrix on disk, and in each layout in memory", _draw_bits, matrices)


def serving_charts(serving: Json) -> Iterator[Chart]:
    for figure, caption, unit in (
        ("speedup", "Throughput against BF16: higher is better", "Speed-up"),
        ("tokens_per_second", "Throughput: higher is better", "Tokens a second"),
        ("first_token_ms", "Median time to the first token: lower is better", "Milliseconds"),
        ("between_tokens_ms", "Median time between tokens: lower is better", "Milliseconds"),
    ):
        if loads := [load for load in serving["loads"] if load[figure]]:
            yield _chart(caption, _draw_serving, loads, figure, unit)


def _chart(caption: str, draw: Callable[..., None], *data: object) -> Chart:
    image = io.BytesIO()
    with rc_context(STYLE):
        figure = Figure(figsize=(5.6, 3.6), layout="constrained")
        axes = figure.add_subplot()
        draw(axes, *data)
        if labels := axes.get_legend_handles_labels()[1]:
            columns = max(1, min(len(labels), LEGEND_LETTERS // (max(map(len, labels)) + 6)))
            figure.legend(loc="outside lower center", ncols=columns)
        figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(caption, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _plain(label: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return label.encode("ascii", "replace").decode().replace("$", r"\$")


def _against(baseline: str) -> str:
    """On two lines where one would be longer than the axis."""
    return textwrap.fill(f"Speed against {baseline}", 32)


def _series(name: str) -> dict[str, Any]:
    return {"label": _plain(name), "color": COLOURS.get(name.removeprefix("direct-"))}


def _draw_speed(axes: Any, timings: list[Timing], baseline: str, is_sweep: bool) -> None:
    """A sweep has a line for each layout, with its worst point marked. Any other run has one for each pipeline."""
    axes.axhline(1, color=COLOURS["cuBLAS"], linewidth=1)
    style = {"linewidth": 1.3, "marker": "" if is_sweep else "o", "markersize": 3.5}
    for name, own in grouped(timings, lambda timing: timing.layout if is_sweep else timing.name).items():
        plain = {timing.tokens: timing.speedup or 0 for timing in own if not timing.pdl}
        with_pdl = {timing.tokens: timing.speedup or 0 for timing in own if timing.pdl}
        (line,) = axes.plot(list(plain), list(plain.values()), **style, **_series(name))
        if with_pdl:  # A schedule that has no form with PDL runs as it is.
            points = zip(*sorted((plain | with_pdl).items()), strict=True)
            axes.plot(*points, "--", color=line.get_color(), markerfacecolor="white", **style)
        if is_sweep and plain and name != "dense":
            worst = min(plain.items(), key=lambda point: point[1])
            axes.plot(*worst, "o", markersize=4, color=line.get_color())
            line.set_label(f"{line.get_label()}: worst {worst[1]:.2f}× at {worst[0]}")
    if any(timing.pdl for timing in timings):
        axes.plot([], [], "--", color="#555555", markerfacecolor="white", label="with PDL", **style)
    axes.set_ymargin(0.15)
    axes.set(xscale="log", xlabel="Tokens", ylabel=_against(baseline), ylim=(0, None))
    counts = sorted({timing.tokens for timing in timings})
    if len(counts) > FEW_COUNTS:
        powers = [1 << bit for bit in range(counts[-1].bit_length()) if counts[0] <= 1 << bit]
        counts = powers if len(powers) > 2 else counts[:: len(counts) // 6]
    axes.set_xticks(counts, map(str, counts), rotation=90 if len(counts) > 8 else 0)
    axes.minorticks_off()


def _draw_serving(axes: Any, loads: list[Json], figure: str, unit: str) -> None:
    levels = list(grouped(loads, lambda load: load["concurrency"]))
    for model, own in grouped(loads, lambda load: load["model"]).items():
        places, values = [levels.index(it["concurrency"]) for it in own], [it[figure] for it in own]
        axes.plot(places, values, marker="o", markersize=3.5, **_series(model))
    axes.set_xticks(range(len(levels)), [str(level or "no limit") for level in levels])
    axes.set_ymargin(0.15)
    # With no limit, requests queue for a hundred times as long as a prompt takes.
    scale = {"yscale": "log"} if figure == "first_token_ms" else {"ylim": (0, None)}
    axes.set(xlabel="Concurrent requests", ylabel=unit, **scale)
    axes.yaxis.set_major_formatter("{x:,g}")


def _draw_energy(axes: Any, timings: list[Timing]) -> None:
    least = [
        min(same, key=lambda it: it.millijoules or 0)
        for same in grouped(timings, lambda it: (it.name, it.pdl)).values()
    ]
    bars = axes.barh(
        [_plain(timing.name) + (" with PDL" if timing.pdl else "") for timing in least],
        [timing.millijoules for timing in least],
        color=[_series(timing.name)["color"] or "#888888" for timing in least],
    )
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    axes.set(xlabel="Millijoules a product, for the whole board")


def _draw_memory(axes: Any, timings: list[Timing], baseline: str) -> None:
    for name, points in grouped(timings, lambda timing: timing.name).items():
        axes.scatter([it.bits for it in points], [it.speedup for it in points], s=18, **_series(name))
    bits = [tenths / 10 for tenths in range(100, 166)]
    axes.plot(bits, [16 / it for it in bits], ":", color="#555555", label="byte ceiling")
    axes.set(xlabel="Bits a weight in memory", ylabel=_against(baseline), ylim=(0, None))


def _draw_exponents(axes: Any, histogram: Counter[int]) -> None:
    used = {exponent: count / histogram.total() for exponent, count in histogram.items() if count}
    axes.bar(list(used), list(used.values()), color=COLOURS["palette"], log=True)
    axes.set(xlabel="Exponent field", ylabel="Share of values")


def _draw_bits(axes: Any, matrices: list[dict[str, float]]) -> None:
    for name in dict.fromkeys(name for bits in matrices for name in bits):
        axes.plot([bits.get(name) for bits in matrices], marker="." if len(matrices) < 50 else "", **_series(name))
    axes.axhline(16, color="black", linewidth=1, label="BF16")
    axes.set(xlabel="Matrices, in the files' order", ylabel="Bits a weight")
    axes.locator_params(axis="x", integer=True)
