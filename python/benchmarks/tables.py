"""The manual's tables, each made from files in docs/results/. A table's first row is its heading."""

import itertools
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Row = dict[str, Any]
Table = list[list[str]]

LAYOUTS = ("palette", "huffman")
BANDS = {"1 to 64": (1, 64), "65 to 128": (65, 128), "129 to 256": (129, 256), "257 and more": (257, 1 << 16)}
# Below this many weights, the fixed costs of a launch show in its time.
SMALL_WEIGHTS = 1 << 25
SERVING_FILES = ("serving", "serving-huffman")
SERVING_FIGURES = {
    "tokens_per_second": "Tokens a second",
    "first_token_ms": "First token, ms",
    "between_tokens_ms": "Between tokens, ms",
}


def grouped(rows: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def matching(rows: Iterable[Row], **fields: object) -> list[Row]:
    return [row for row in rows if all(row.get(name) == value for name, value in fields.items())]


def span(values: Iterable[float]) -> str:
    """The least and the greatest, or one figure where they print alike."""
    ordered = sorted(values)
    return "–".join(dict.fromkeys(f"{value:.2f}" for value in ordered[:1] + ordered[-1:]))


def numbers_backwards(text: str) -> list[int]:
    """Orders steps by their context, and then by their batch."""
    return [int(number) for number in reversed(re.findall(r"\d+", text))]


def shape_of(row: Row) -> str:
    return f"{row['out_features']}x{row['in_features']}"


def size_of(shape: str) -> str:
    return "small" if math.prod(map(int, shape.split("x"))) < SMALL_WEIGHTS else "large"


def rule_rows(rows: list[Row], layout: str, pdl: bool, mode: str = "fast") -> list[Row]:
    """The built-in rule's products. A schedule with no form for PDL is what a caller who asks for PDL gets."""
    own = [row for row in matching(rows, subject="product", default=True, layout=layout) if row["copies"] > 1]
    own = [row for row in own if row.get("mode", "fast") == mode and row["pdl"] <= pdl]
    cases = grouped(own, lambda row: (row["weights"], shape_of(row), row["tokens"]))
    return [max(twins, key=lambda row: row["pdl"]) for twins in cases.values()]


def by_band(rows: list[Row], key: str) -> list[str]:
    """The geometric mean, and in brackets the worst."""
    bands = ([row[key] for row in rows if first <= row["tokens"] <= last] for first, last in BANDS.values())
    return [f"{statistics.geometric_mean(band):.2f} ({min(band):.2f})" if band else "" for band in bands]


def by_tokens(heading: list[str], lines: dict[tuple[str, ...], list[Row]], key: str) -> Table:
    counts = sorted({row["tokens"] for rows in lines.values() for row in rows})
    cells = (
        [*names, *(span(row[key] for row in matching(rows, tokens=tokens)) for tokens in counts)]
        for names, rows in lines.items()
    )
    return [[*heading, *map(str, counts)], *cells]


class Tables:
    """Each public method is a table. Its arguments are the words after its name in a page's marker."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _rows(self, name: str) -> list[Row]:
        rows = json.loads((self._folder / f"{name}.json").read_text())["rows"]
        if failed := [row for row in rows if "failure" in row or isinstance(row.get("error"), str)]:
            raise ValueError(f"{name}.json holds a failure, which a table would hide: {failed[0]}")
        return rows

    def _steps(self, name: str) -> dict[str, dict[str, Row]]:
        """The whole-model benchmark without a plan, by step and model. BF16 is the faster of the baselines."""

        def step(row: Row) -> str:
            if row["length"] > 1:
                return f"{row['length']:,}-token prompt"
            return f"Batch {row['batch']}" + ("" if row["attention"] == "grouped" else ", stock attention")

        steps = {}
        for title, rows in grouped(matching(self._rows(name), plan="rule"), step).items():
            # A later heat times a baseline again. Speed-ups in the first were taken against the first timing.
            models = {model: own[0] for model, own in grouped(rows, lambda row: row["model"]).items()}
            baselines = [models[model] for model in ("bf16", "bf16-merged") if model in models]
            steps[title] = models | {"BF16": min(baselines, key=lambda row: row["milliseconds"])}
        return steps

    def serving(self, *names: str) -> Table:
        """Each figure at each number of concurrent requests, and in brackets how many times better than BF16's.

        A later file has a BF16 of its own, which is not shown. So of its other models only the speed-ups are.
        """
        first, *later = map(self._rows, names or SERVING_FILES)
        levels = [row["concurrency"] for row in matching(first, model="bf16")]

        def cell(rows: list[Row], row: Row, figure: str) -> str:
            (control,) = matching(rows, model="bf16", concurrency=row["concurrency"])
            text = f"{row[figure]:,.0f}" if figure != "between_tokens_ms" else f"{row[figure]:.1f}"
            gain = control[figure] / row[figure] if figure.endswith("_ms") else row[figure] / control[figure]
            if row is control:
                return text
            return f"{text} ({gain:.2f}x)" if rows is first else f"{gain:.2f}x"

        lines = (
            [
                f"{title}: BF16" if model == "bf16" else f"`{model}`",
                *("".join(cell(rows, row, figure) for row in matching(own, concurrency=level)) for level in levels),
            ]
            for figure, title in SERVING_FIGURES.items()
            for rows in (first, *later)
            for model, own in grouped(rows, lambda row: row["model"]).items()
            if model != "bf16" or rows is first
        )
        return [["Concurrent requests", *(str(level or "Unlimited") for level in levels)], *lines]

    def serving_spread(self, *names: str) -> Table:
        """The most by which the rounds of one model under one load differ, in whichever file they stand."""
        rows = itertools.chain(*map(self._rows, names or SERVING_FILES))
        loads = grouped(rows, lambda row: (row["model"], row["concurrency"])).values()

        def cell(figure: str) -> str:
            rounds = ([value for row in load for value in row["ranges"][figure]] for load in loads)
            return f"{max(max(values) / min(values) - 1 for values in rounds):.0%}"

        return [["", *SERVING_FIGURES], ["Most", *map(cell, SERVING_FIGURES)]]

    def engine(self, *names: str, busy: bool = False) -> Table:
        """Speed-ups over the first contender in the same file, and how many times as many tokens the cache holds."""
        columns: dict[str, dict[str, str]] = {}
        for rows in map(self._rows, names or ["engine"]):
            first = rows[0]["model"]
            controls = {row["figure"]: row for row in matching(rows, model=first) if ("busy" in row["figure"]) == busy}
            for row in rows:
                if row["model"] == first or not (control := controls.get(row["figure"])):
                    continue
                if "milliseconds" in row:
                    title, gain = row["figure"].capitalize(), control["milliseconds"] / row["milliseconds"]
                else:
                    title, gain = "Cache tokens", row["cache_tokens"] / control["cache_tokens"]
                columns.setdefault("{shape}, `{model}`".format_map(row), {})[title] = f"{gain:.2f}"
        kinds = grouped(dict.fromkeys(itertools.chain(*columns.values())), lambda title: title.split()[0])
        titles = (title for kind in kinds.values() for title in sorted(kind, key=numbers_backwards))
        return [["", *columns], *([title, *(column.get(title, "") for column in columns.values())] for title in titles)]

    def engine_busy(self, *names: str) -> Table:
        """The same, by the time for which the GPU is busy in a step. Each contender has a row."""
        return [list(line) for line in zip(*self.engine(*names, busy=True), strict=True)]

    def engine_weights(self, *names: str) -> Table:
        """The same, for the contenders that leave the KV cache in BF16."""
        columns = (column for column in zip(*self.engine(*names), strict=True) if "+kv" not in column[0])
        return [list(line) for line in zip(*columns, strict=True)]

    def model(self, name: str = "model") -> Table:
        """Speed-ups, with the range that the slowest and the fastest sample give."""
        steps = self._steps(name)
        models = [model for model in ("dense", *LAYOUTS) if any(model in rows for rows in steps.values())]

        def cell(row: Row) -> str:
            baseline = row["speedup"] * row["milliseconds"]
            return f"{row['speedup']:.2f} ({span(baseline / time for time in row['range'])})"

        lines = (
            [title, f"{rows['BF16']['milliseconds']:.2f}", *(cell(rows[it]) if it in rows else "" for it in models)]
            for title, rows in steps.items()
        )
        first = next(iter(steps.values()))
        sizes = (f"{first[model]['weight_bytes'] / 1e9:.1f}" for model in ("BF16", *models))
        return [["Step", "BF16, ms", *(f"`{model}`" for model in models)], *lines, ["Weights, GB", *sizes]]

    def logits(self, name: str = "model-logits") -> Table:
        """How far logits lie from those of BF16 without merged projections, as a share of their norm."""
        steps, models = self._steps(name), ("bf16-merged", *LAYOUTS)
        if not all("bf16" in rows for rows in steps.values()):
            raise ValueError(f"{name}.json lacks the model bf16, so its distances are from another")
        lines = ([title, *(f"{rows[it]['logits_difference']:.1%}" for it in models)] for title, rows in steps.items())
        return [["Step", *models], *lines]

    def sweep(self, name: str = "sweep") -> Table:
        """For each layout, size of matrix and way of launching, by band of tokens."""
        sizes = grouped(matching(self._rows(name), subject="product"), lambda row: size_of(shape_of(row)))
        lines = (
            [f"`{layout}`", size, launch, *by_band(rule_rows(rows, layout, launch == "PDL"), "speedup_over_cublas")]
            for layout in LAYOUTS
            for size, rows in sizes.items()
            for launch in ("PDL", "plain")
        )
        return [["Layout", "Matrices", "Launch", *BANDS], *lines]

    def modes(self, name: str = "invariant") -> Table:
        """For each layout and mode without PDL, over all shapes together, in the bands that were timed."""
        rows = self._rows(name)
        lines = (
            [f"`{layout}`", mode, *by_band(rule_rows(rows, layout, False, mode), "speedup_over_cublas")]
            for layout in LAYOUTS
            for mode in ("fast", "batch-invariant")
        )
        columns = [column for column in zip(["Layout", "Mode", *BANDS], *lines, strict=True) if any(column[1:])]
        return [list(line) for line in zip(*columns, strict=True)]

    def rule(self, name: str = "rule") -> Table:
        """The built-in rule's time over that of the best candidate, both with PDL."""
        products = matching(self._rows(name), subject="product", pdl=True)
        cases = grouped(products, lambda row: (row["layout"], shape_of(row), row["tokens"])).values()
        losses = [
            matching(rows, default=True)[0]["microseconds"] / min(row["microseconds"] for row in rows) - 1
            for rows in cases
        ]
        cells = [f"{statistics.mean(losses):.1%}", f"{max(losses):.0%}", str(sum(loss > 0.1 for loss in losses))]
        return [["Rule", "Cases", "Mean", "Worst", "Over 10%"], ["Built-in", str(len(losses)), *cells]]

    def generation(self, name: str = "generate-line") -> Table:
        lines = ([row["model"], f"`{row['line']}`", f"{row['tokens_per_second']:.0f}"] for row in self._rows(name))
        return [["Model", "Call", "Tokens a second"], *lines]

    def experts(self, name: str = "experts") -> Table:
        """Speed-ups over the faster control, as a range over the routings. `palette` has vLLM's bits."""
        lines = defaultdict(list)
        for row in self._rows(name):
            times = row["microseconds"]
            for layout, contender in (("palette", "auto"), ("huffman", "huffman")):
                speedup = min(times["vllm"], times["transformers"]) / times[contender]
                lines[row["shape"], f"`{layout}`"].append(row | {"speedup": speedup})
        return by_tokens(["Experts", "Layout"], lines, "speedup")

    def products(self, name: str, launch: str = "plain") -> Table:
        """Each shape and count of a short run, with our own uncompressed kernel where it was timed."""
        rows, pdl = self._rows(name), {"pdl": True, "plain": False}[launch]
        lines = {
            (f"`{layout}`", shape): own
            for layout in (*LAYOUTS, "dense")
            for shape, own in grouped(rule_rows(rows, layout, pdl), shape_of).items()
        }
        return by_tokens(["Layout", "Shape"], lines, "speedup_over_cublas")

    def pipelines(self, name: str = "bench-large") -> Table:
        """Each pipeline's best schedule without PDL, as a range over the shapes."""

        def title(row: Row) -> tuple[str]:
            if row["pipeline"] == "full-decode":
                return (f"`full-decode` from `{row['layout']}`",)
            return (f"`{row['pipeline']}`",)

        products = matching(self._rows(name), subject="product", pdl=False)
        cases = grouped(products, lambda row: (title(row), shape_of(row), row["tokens"]))
        best = (max(rows, key=lambda row: row["speedup_over_cublas"]) for rows in cases.values())
        return by_tokens(["Tokens"], dict(sorted(grouped(best, title).items())), "speedup_over_cublas")

    def stand_in(self, name: str = "bench-mma") -> Table:
        """The fused kernel against CUTLASS, as a range over the shapes. `full-decode` is calculated, since cuBLAS would
        have used instructions that the older cards lack."""
        rows = self._rows(name)
        lines = {(f"`{layout}`",): matching(rows, pipeline=f"direct-{layout}") for layout in LAYOUTS}
        decodes = {shape_of(row): row["microseconds"] for row in matching(rows, subject="decode", layout="palette")}
        lines["`full-decode`, calculated",] = [
            row | {"speedup_over_cutlass": row["microseconds"] / (row["microseconds"] + decodes[shape_of(row)])}
            for row in matching(rows, subject="cutlass")
        ]
        return by_tokens(["Tokens"], lines, "speedup_over_cutlass")

    def kinds(self, name: str = "bench-kinds") -> Table:
        """For each kind of weights, as a range over the shapes and counts."""
        rows = self._rows(name)
        lines = (
            [
                f"`{kind}`",
                *(
                    span(row[key] for row in rule_rows(own, layout, pdl=False))
                    for layout in LAYOUTS
                    for key in ("bits_per_weight", "speedup_over_cublas")
                ),
            ]
            for kind, own in grouped(rows, lambda row: row["weights"]).items()
        )
        return [["Weights", "`palette`: bits", "Speed-up", "`huffman`: bits", "Speed-up"], *lines]

    def energy(self, name: str = "bench-study") -> Table:
        """At the most tokens that were measured."""
        measured = [row for row in self._rows(name) if "millijoules" in row]
        rows = matching(measured, tokens=max(row["tokens"] for row in measured))
        (cublas,) = matching(rows, subject="cublas")
        lines = (
            [
                f"`{row['layout']}`" if "layout" in row else "cuBLAS",
                f"{row.get('bits_per_weight', 16):.2f}",
                f"{row['microseconds']:.1f}",
                f"{row['millijoules']:.1f} ({row['millijoules'] / cublas['millijoules']:.2f})",
            ]
            for row in rows
        )
        return [[f"{cublas['tokens']} tokens", "Bits", "µs", "mJ (of cuBLAS's)"], *lines]

    def agreement(self, name: str = "agreement") -> Table:
        labels = {"bf16": "BF16", "exact": "`exact=True`", "palette": "`palette`"}
        lines = (
            [
                f"{labels[row['model']]}, batch {row['batch']}",
                f"{row['equal_logits']:.0%}",
                *(f"{row[key]:.1%}" for key in ("distance", "distance_from_fp32", "same_choices")),
                f"{row['same_texts']} of {row['texts']}",
            ]
            for row in self._rows(name)
        )
        return [["", "Equal logits", "Distance", "From FP32", "Same next token", "Same greedy text"], *lines]

    def streaming(self, name: str = "streaming") -> Table:
        """A step's milliseconds for each type of weights, and in brackets the GiB of weights on the GPU."""
        rows = self._rows(name)
        if not all(row["same_bits"] for row in rows):
            raise ValueError(f"{name}.json holds latents that differ from the resident model's")
        types = sorted({row["type"] for row in rows})

        def cell(row: Row) -> str:
            held = f" ({row['weight_bytes'] / 2**30:.1f})" if row["weight_bytes"] else ""
            return f"{row['milliseconds']:.0f}{held}"

        lines = (
            [f"`{contender}`", *("".join(map(cell, matching(own, type=kind))) for kind in types)]
            for contender, own in grouped(rows, lambda row: row["contender"]).items()
        )
        gains = (f"{matching(rows, type=kind, contender='streamed')[0]['speed_of_diffusers']:.2f}x" for kind in types)
        return [["", *map(str.upper, types)], *lines, ["Streamed, over diffusers' faster way", *gains]]

    def stored_size(self, name: str = "stored-size") -> Table:
        by_weights = grouped(self._rows(name), lambda row: row["weights"])
        lines = ([f"`{weights}`", *(f"{row['share']:.1%}" for row in own)] for weights, own in by_weights.items())
        return [["Weights", *dict.fromkeys(row["type"] for row in self._rows(name))], *lines]

    def exact(self, name: str = "exact") -> Table:
        rows = [row for row in self._rows(name) if "shape" in row]
        if not all(row["equal"] and row["auto_equal"] for row in rows):
            raise ValueError(f"{name}.json holds outputs that differ from BF16's")
        lines = (
            [size, f"`{exact}`", *by_band(own, key)]
            for size, own in grouped(rows, lambda row: size_of(row["shape"])).items()
            for exact, key in (('"auto"', "auto_speedup"), ("False", "inexact_speedup"))
        )
        return [["Matrices", "`exact`", *BANDS], *lines]

    def kv_cache(self, name: str = "kv-cache") -> Table:
        lines = (
            [
                f"{row['sequences']} x " + "–".join(f"{it:,}" for it in sorted({row["shortest"], row["length"]})),
                "{query_heads} on {heads} of {head_size}".format_map(row),
                str(row["query_tokens"]),
                f"{row['bits']:.2f}",
                "{fa3_us:.1f} / {palette_us:.1f}".format_map(row),
                f"{row['fa3_us'] / row['palette_us']:.2f}",
                f"{row['palette_error'] / row['fa3_error']:.2f}",
            ]
            for row in self._rows(name)
        )
        shape = ["Requests x length", "Heads", "Query tokens", "Bits"]
        return [[*shape, "FA3 / Welter, µs", "Speed-up", "Error, over FA3's"], *lines]

    def kv_offloading(self, name: str = "kv-offloading") -> Table:
        rows = {(row["model"], row["figure"]): row for row in self._rows(name)}
        held = [
            rows[model, "memory"]["host_tokens"] * 2**30 / rows[model, "memory"]["host_bytes"]
            for model in ("bf16", "kv")
        ]
        lines = [["Tokens in a GiB of host memory", *(f"{it:,.0f}" for it in held), f"{held[1] / held[0]:.2f}"]]
        for model, figure in rows:
            if model == "kv" and figure.startswith("restore"):
                times = [rows[each, figure]["milliseconds"] for each in ("bf16", "kv")]
                label = f"Restoring {int(figure.split()[1]):,} tokens, ms"
                lines.append([label, *(f"{it:.1f}" for it in times), f"{times[0] / times[1]:.2f}"])
        return [["Figure", "BF16", "Packed", "Gain"], *lines]

    def kv_cache_real(self, name: str = "kv-cache-real") -> Table:
        lines = (
            [
                row["model"].split("/")[-1],
                "{sequences} x {length:,}".format_map(row),
                f"{row['bits']:.2f}",
                "{entries:,} of {sheets:,}".format_map(row),
                f"{row['palette_error'] / row['control_error']:.2f}",
            ]
            for row in self._rows(name)
        )
        return [["Model", "Requests x length", "Bits", "Sheets that overflow", "Error, over the control's"], *lines]

    def sizes(self, name: str = "layout-size") -> Table:
        """In percent of BF16."""
        forms = {"stored": "On disk", "huffman": "`huffman`", "palette": "`palette`"}
        lines = (
            [row["model"].split("/")[-1], *(f"{100 * row[form] / 16:.1f}" for form in forms)]
            for row in self._rows(name)
        )
        return [["Model", *forms.values()], *lines]

    def peers(self, name: str = "peers") -> Table:
        rows = self._rows(name)
        counts = sorted({row["tokens"] for row in rows if "tokens" in row})
        lines = (
            [
                f"{codec} {own[0].get('version', '')}".strip(),
                f"{own[0]['bits_per_weight']:.2f}",
                f"{matching(own, subject='decode')[0]['microseconds']:.0f}",
                *(span(row["speedup_over_torch"] for row in matching(own, tokens=tokens)) for tokens in counts),
            ]
            for codec, own in grouped(rows, lambda row: row["codec"]).items()
        )
        return [["Codec", "Bits", "Decoding, µs", f"{counts[0]} token", *map(str, counts[1:])], *lines]

    def cpu(self, *names: str) -> Table:
        lines = (
            [
                f"{'Xeon' if 'Xeon' in row['cpu'] else row['cpu'].removeprefix('AMD ')}, {row['isa']['torch']}",
                str(row["threads"]),
                str(row["tokens"]),
                *(f"{row['microseconds'][control] / 1e3:.1f}" for control in ("torch", "dense")),
                *(f"{row['speedup_over_best_uncompressed'][layout]:.2f}" for layout in LAYOUTS),
            ]
            for name in names or ("cpu-xeon", "cpu-epyc", "cpu-epyc-avx2")
            for row in self._rows(name)
        )
        heading = ["Processor", "Threads", "Tokens", "PyTorch, ms", "`dense`, ms", "`palette`", "`huffman`"]
        return [heading, *lines]

    def codec(self, name: str = "bundle-codec", threads: str = "1") -> Table:
        """A cell has each codec, in the order of the file."""
        rows = [row for row in matching(self._rows(name), threads=int(threads)) if "codec" in row]
        lines = (
            [
                weights,
                *(" / ".join(f"{row[key]:.2f}" for row in own) for key in ("percent", "pack_gb_s", "unpack_gb_s")),
            ]
            for weights, own in grouped(rows, lambda row: row["weights"]).items()
        )
        return [[" / ".join(grouped(rows, lambda row: row["codec"])), "Size, %", "Pack, GB/s", "Unpack, GB/s"], *lines]

    def deltas(self, name: str = "bundle-deltas") -> Table:
        """A cell has each codec, in the order of the file."""
        rows = [row for row in self._rows(name) if "codec" in row]
        lines = (
            [
                f"{base.split('/')[-1]}, {'1% moved' if weights == '1% moved' else 'fine-tuned'}",
                *(" / ".join(f"{row[key]:.2f}" for row in own) for key in ("bits", "pack_gb_s", "unpack_gb_s")),
            ]
            for (base, weights), own in grouped(rows, lambda row: (row["base"], row["weights"])).items()
        )
        return [[" / ".join(grouped(rows, lambda row: row["codec"])), "Bits", "Pack, GB/s", "Unpack, GB/s"], *lines]

    def busy_loading(self, *names: str) -> Table:
        def line(row: Row) -> list[str]:
            seconds = (f"{row[key]:.2f}" for key in ("idle_seconds", "busy_seconds", "ratio"))
            return ["`{load}`, {device}, {cores} cores".format_map(row), *seconds]

        return [["Load", "Idle, s", "Busy, s", "Ratio"], *(line(row) for name in names for row in self._rows(name))]

    def loading(self, name: str = "bundle-loading") -> Table:
        lines = ([row["load"], f"{row['seconds']:.2f}", span(row["runs"])] for row in self._rows(name))
        return [["Load", "Seconds", "All runs"], *lines]
