"""Draws the manual's charts, from the results of `welter bench` or of serving.py, or from a table."""

import argparse
import hashlib
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tables import LAYOUTS, Row, Table, grouped, matching, rule_rows, shape_of

TICKS = [1 << bit for bit in range(17)]


def _digest(source: bytes) -> str:
    return f"Drawn from the results with SHA-256 {hashlib.sha256(source).hexdigest()}"


def source_of(results: list[Path]) -> bytes:
    return b"".join(path.read_bytes() for path in results)


def is_drawn_from(picture: Path, source: bytes) -> bool:
    """By a digest in the picture, since its bytes change with matplotlib's version."""
    return picture.exists() and _digest(source).encode() in picture.read_bytes()


def _draw_products(axes: Any, document: Row) -> None:
    """The built-in rule's speed against cuBLAS, by token count."""
    from welter.report._charts import COLOURS

    rows = document["rows"]
    has_pdl = any(row.get("pdl") for row in rows)
    for layout in LAYOUTS:
        own = sorted(rule_rows(rows, layout, has_pdl), key=lambda row: row["tokens"])
        counts = grouped(own, lambda row: row["tokens"])
        tokens, samples = list(counts), [[row["speedup_over_cublas"] for row in it] for it in counts.values()]
        colour, label = COLOURS[layout], f"{layout}, {max(row['bits_per_weight'] for row in own):.1f} bits a weight"
        axes.plot(tokens, [*map(statistics.geometric_mean, samples)], color=colour, label=label)
        axes.fill_between(tokens, [*map(min, samples)], [*map(max, samples)], color=colour, alpha=0.15, linewidth=0)
        worst = min(own, key=lambda row: row["speedup_over_cublas"])
        point = worst["tokens"], worst["speedup_over_cublas"]
        axes.plot(*point, "o", color=colour, markersize=4)
        axes.annotate(f"{point[1]:.2f}×", point, (0, -13), textcoords="offset points", ha="center", color=colour)
    axes.axhline(1, color="black", linewidth=1, label="cuBLAS, 16 bits")
    axes.set(xscale="log", xlabel="Tokens in one product", ylabel="Speed against cuBLAS", ylim=(0, None))
    matrices = f"{len(grouped(own, shape_of))} matrices at {len(tokens)} counts{', with PDL' * has_pdl}"
    axes.set_title(f"{document['run']['device']}: geometric mean and range of {matrices}", fontsize=10)
    ticks = [tick for tick in TICKS if tokens[0] <= tick <= tokens[-1]]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.legend(loc="lower left")


def _draw_serving(axes: Any, documents: list[Row]) -> None:
    """Each layout's throughput over that of the BF16 server in the same file, by load."""
    from welter.report._charts import COLOURS

    levels = [row["concurrency"] for row in matching(documents[0]["rows"], model="bf16")]
    gains: dict[str, list[float]] = {}
    for document in documents:
        speeds = {(row["model"], row["concurrency"]): row["tokens_per_second"] for row in document["rows"]}
        for model in grouped(document["rows"], lambda row: row["model"]):
            gains[model] = [speeds[model, level] / speeds["bf16", level] for level in levels]
    width = 0.84 / len(gains)
    for index, (model, heights) in enumerate(gains.items()):
        places = [at + (index - (len(gains) - 1) / 2) * width for at in range(len(levels))]
        if model == "bf16":
            axes.bar(places, heights, width, color="#bbbbbb", label="BF16")
        else:
            axes.bar_label(axes.bar(places, heights, width, color=COLOURS[model], label=model), fmt="%.2f×", fontsize=8)
    axes.set_xticks(range(len(levels)), [str(level or "Unlimited") for level in levels])
    axes.set(xlabel="Concurrent requests", ylabel="Tokens a second, against BF16")
    axes.margins(y=0.15)
    axes.xaxis.grid(False)
    devices = " and ".join(grouped(documents, lambda document: document["run"]["device"]))
    axes.set_title(f"vllm serve on one {devices}", fontsize=10)
    axes.legend(loc="upper right", ncols=len(gains))


def _draw_bars(axes: Any, table: Table, unit: str) -> None:
    """The table's longer side is the x axis. A range is a bar to its least figure, and a line to its greatest."""
    from welter.report._charts import COLOURS

    heading, *rows = table
    names = sum(not cell[:1].isdigit() for cell in rows[0])
    table = [
        [", ".join(line[:names]).replace("`", ""), *(it.replace("`", "") for it in line[names:])] for line in table
    ]
    if len(rows) >= len(heading) - names:
        table = [list(column) for column in zip(*table, strict=True)]
    (_, *places), *series = table
    width = 0.86 / len(series)
    is_crowded = len(places) * len(series) > 12
    colours: list[str | None] = []
    for index, (name, *cells) in enumerate(series):
        spans = [[float(figure) for figure in cell.split("–")] for cell in cells]
        colours.append(next((COLOURS[word] for word in re.split("[-, ]", name) if word in LAYOUTS), None))
        bars = axes.bar(
            [at + (index - (len(series) - 1) / 2) * width for at in range(len(places))],
            [span[0] for span in spans],
            width,
            yerr=[[0] * len(spans), [span[-1] - span[0] for span in spans]],
            color=colours[-1],
            alpha=0.55 if colours[-1] and colours[-1] in colours[:-1] else 1,
            label=name,
        )
        axes.bar_label(bars, cells, fontsize=8, padding=2, rotation=90 * is_crowded)
    if unit.startswith("Speed"):
        axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(range(len(places)), places)
    axes.margins(y=0.3 if is_crowded else 0.1)
    axes.xaxis.grid(False)
    axes.figure.legend(loc="outside upper center", ncols=len(series) if len(series) < 4 else 2)


def _save(picture: Path, source: bytes, fill: Callable[[Any], None]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from welter.report._charts import STYLE

    with rc_context(STYLE | {"font.size": 11, "legend.fontsize": 10, "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        fill(figure.add_subplot())
        figure.savefig(picture, metadata={"Date": None, "Description": _digest(source)})


def draw(results: list[Path], picture: Path) -> None:
    documents = [json.loads(path.read_text()) for path in results]
    if "concurrency" in documents[0]["rows"][0]:
        _save(picture, source_of(results), lambda axes: _draw_serving(axes, documents))
    else:
        (document,) = documents
        _save(picture, source_of(results), lambda axes: _draw_products(axes, document))


def draw_table(table: Table, x_label: str, y_label: str, picture: Path, source: bytes) -> None:
    def fill(axes: Any) -> None:
        _draw_bars(axes, table, y_label)
        axes.set(xlabel=x_label, ylabel=y_label)

    _save(picture, source, fill)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(arguments.results, arguments.picture)


if __name__ == "__main__":
    main()
