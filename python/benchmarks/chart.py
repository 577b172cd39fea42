"""Draws the README's chart from a results file of `welter bench`: the built-in rule's speed against cuBLAS."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from welter.report._charts import COLOURS, STYLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    with rc_context(STYLE | {"font.size": 11, "legend.fontsize": 11, "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        axes = figure.add_subplot()
        for layout in ("palette", "huffman"):
            rows = [
                row
                for row in results["rows"]
                if row["subject"] == "product" and row.get("default") and row["layout"] == layout and not row["pdl"]
            ]
            speedups = defaultdict(list)
            for row in rows:
                speedups[row["tokens"]].append(row["speedup_over_cublas"])
            tokens, samples = list(speedups), list(speedups.values())
            label = f"{layout}, {max(row['bits_per_weight'] for row in rows):.2f} bits a weight"
            axes.plot(tokens, [statistics.median(it) for it in samples], "o-", color=COLOURS[layout], label=label)
            axes.fill_between(tokens, [*map(min, samples)], [*map(max, samples)], color=COLOURS[layout], alpha=0.15)
        axes.axhline(1, color="black", linewidth=1, label="cuBLAS, 16 bits")
        axes.set(xscale="log", xlabel="Tokens in one product", ylabel="Speed against cuBLAS", ylim=(0, 1.6))
        axes.set_title(f"{results['run']['device']}: median and range over the matrices", fontsize=11)
        axes.set_xticks(tokens, map(str, tokens))
        axes.minorticks_off()
        axes.legend(loc="lower left")
        figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
