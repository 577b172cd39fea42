"""The resident layouts of a model's matrices, in bits a weight, beside 8 plus the entropy of each one's exponents."""

import argparse
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import welter
from harness import Row, report, save

ROW_PALETTE_BITS = 64


def sizes(tensor: dict[str, Any]) -> dict[str, float]:
    counts = tensor["exponents"]["counts"]
    weights = sum(counts)
    layouts = tensor["resident"]["layouts"]
    bound = 8 - sum(count / weights * math.log2(count / weights) for count in counts if count)
    table, palettes = 8 * layouts["huffman"]["table_bytes"] / weights, ROW_PALETTE_BITS / tensor["shape"][-1]
    return {
        "palette": layouts["palette"]["bits"],
        "huffman": layouts["huffman"]["bits"],
        "bound": bound,
        "code_table": table,
        "row_palettes": palettes,
        "excess_without_tables": layouts["huffman"]["bits"] - table - palettes - bound,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    by_shape = defaultdict(list)
    for tensor in welter.inspect(arguments.model)["tensors"]:
        if "resident" in tensor:
            by_shape[tuple(tensor["shape"])].append(sizes(tensor))
    rows: list[Row] = []
    for shape, matrices in by_shape.items():
        means = {key: round(sum(it[key] for it in matrices) / len(matrices), 3) for key in matrices[0]}
        worst = round(max(it["excess_without_tables"] for it in matrices), 3)
        report(rows, {"shape": shape, "matrices": len(matrices), **means, "worst_excess_without_tables": worst})
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
