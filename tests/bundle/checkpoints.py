"""Checkpoints for the tests of the native program, and a way to run it."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np

PROGRAM = Path(os.environ.get("WELTER_PROGRAM", Path(__file__).resolve().parents[2] / "build" / "welter"))


def welter(*arguments, status=0, **options):
    result = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == status, result.stderr
    return result


def digests(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, shape).astype(np.float32)


def top_bytes(values, count):
    """Floats cut down to their last `count` bytes: BF16 from F32, or FP8 from F16."""
    return np.ascontiguousarray(values[..., None].view(np.uint8)[..., -count:])


def bf16(*shape, seed=0):
    return "BF16", shape, top_bytes(normal(*shape, seed=seed), 2).tobytes()


def safetensors_bytes(tensors, write_header=json.dumps):
    """`tensors` maps a name to a dtype, a shape and bytes."""
    entries, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    header = write_header(entries).encode()
    return b"".join([len(header).to_bytes(8, "little"), header, *(data for _, _, data in tensors.values())])


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def model_of_every_kind(folder):
    """A model that needs every part of the format."""
    random = np.random.default_rng(1)
    spread = normal(20000) * 2.0 ** random.integers(-70, 1, 20000).astype(np.float32)
    spread[:6] = [np.inf, np.nan, 1e-40, -0.0, 1e30, 1e-30]
    tensors = {
        "weight": bf16(67, 129),
        "odd_offset": ("U8", [3], b"abc"),
        "tied": bf16(67, 129),
        "spread": ("BF16", [20000], top_bytes(spread, 2).tobytes()),
        "f16": ("F16", [5000], normal(5000).astype(np.float16).tobytes()),
        "f32": ("F32", [4200], normal(4200).tobytes()),
        "widened": ("F32", [5000], (normal(5000).view(np.uint32) & 0xFFFF0000).tobytes()),
        "uneven_tails": ("F32", [6000], (normal(6000).view(np.uint32) & 0x7FF0F3F3).tobytes()),
        "fp8": ("F8_E5M2", [9000], top_bytes(normal(9000).astype(np.float16), 1).tobytes()),
        "chunks": ("BF16", [(1 << 20) + 700], bytes(2 << 20) + random.bytes(1400)),
        "positions": ("I64", [500], np.arange(500).tobytes()),
        "empty": ("F32", [0, 4], b""),
    }
    files = {
        "config.json": b'{\r\n\t"quantization_config": {"quant_method": "fp8"},\r\n\t"limit": Infinity\r\n}',
        "model.safetensors": safetensors_bytes(tensors),
        "pytorch_model.bin": b"never unpickled " * 70_000,
        "encoder/config.json": b"{}",
        "encoder/model.safetensors": safetensors_bytes({"bias": bf16(8)}),
        "encoder/vocab.txt": b"one\ntwo\n",
    }
    return write_folder(folder, files)
