"""The memory that weights of other types than BF16 take in the `stored` layout, index included. It needs no GPU.

The model's matrices should be F32, so that every type uses all its bits. FP8 is scaled to fill its range for each
matrix, as quantisers do, or cast as it is, as diffusers does.
"""

import argparse
from pathlib import Path

import torch

import welter.torch as wt
from harness import Row, report, save
from welter.torch.tensor import pack

FP8 = torch.float8_e4m3fn
CASTS = {
    "F32": lambda weight: weight,
    "FP16": lambda weight: weight.half(),
    "FP8, scaled": lambda weight: (weight * (torch.finfo(FP8).max / weight.abs().max())).to(FP8),
    "FP8, cast": lambda weight: weight.to(FP8),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, a safetensors file or a name on the Hub")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    real = [each.float() for each in wt.load_file(arguments.model).values() if each.dim() == 2]
    rows: list[Row] = []
    for weights, matrices in {arguments.model: real, "gaussian": [0.02 * torch.randn(12288, 3072)]}.items():
        for name, cast in CASTS.items():
            sizes = [(pack(values, "stored").nbytes, values.nbytes) for values in map(cast, matrices)]
            packed_bytes, original_bytes = map(sum, zip(*sizes, strict=True))
            report(rows, {"weights": weights, "type": name, "share": round(packed_bytes / original_bytes, 4)})
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
