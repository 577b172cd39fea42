"""The sizes of real models' matrices on disk and in each layout, beside 8 bits plus the entropy of their exponents."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import welter
from harness import Row, report, save


def bits_a_weight(tensor: dict[str, Any]) -> dict[str, float]:
    counts = tensor["exponents"]["counts"]
    weights = sum(counts)
    return {
        "stored": 8 * tensor["stored_bytes"] / weights,
        **{layout: tensor["resident"]["layouts"][layout]["bits"] for layout in ("palette", "huffman")},
        "bound": 8 - sum(count / weights * math.log2(count / weights) for count in counts if count),
    }


def measure(model: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        welter.pack(model, Path(folder, "bundle"))
        tensors = [tensor for tensor in welter.inspect(Path(folder, "bundle"))["tensors"] if "resident" in tensor]
    sized = [(math.prod(tensor["shape"]), bits_a_weight(tensor)) for tensor in tensors]
    total = sum(weights for weights, _ in sized)
    means = {form: round(sum(weights * bits[form] for weights, bits in sized) / total, 3) for form in sized[0][1]}
    return {"model": model, "matrices": len(tensors), "weights": total, **means}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="BF16 models: folders, or names on the Hugging Face Hub")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    for model in arguments.models:
        report(rows, measure(model))
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
