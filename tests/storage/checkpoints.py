"""Checkpoints for the tests of the native program, and a way to run it."""

import hashlib
import io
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


def tuned(tensor, seed=0, spread=3e-4):
    """A BF16 or F32 matrix after training, in which some rows and columns moved further than others."""
    dtype, shape, data = tensor
    values = np.frombuffer(data, "<u2").astype("<u4") << 16 if dtype == "BF16" else np.frombuffer(data, "<u4")
    rows, columns = np.indices(shape)
    moves = normal(*shape, seed=seed + 100) * (spread / 0.02) * (1 + rows % 3) * (1 + columns % 2)
    moved = (values.view(np.float32).reshape(shape) + moves).astype(np.float32)
    return dtype, shape, (top_bytes(moved, 2) if dtype == "BF16" else moved).tobytes()


def stepped(tensor, value_type, share=0.01, step=1):
    dtype, shape, data = tensor
    values = np.frombuffer(data, value_type).copy()
    values[np.random.default_rng(0).random(values.size) < share] += step
    return dtype, shape, values.tobytes()


def through_fp8(rows, columns):
    """A BF16 matrix that has been through E4M3, with a scale for each block of 128 x 128."""
    row, column = np.indices((rows, columns)) // 128
    scales = 2e-4 + 1.3e-6 * (7 * row + column)
    scaled = normal(rows, columns) / scales
    steps = 2.0 ** (np.maximum(np.frexp(scaled)[1], -5) - 4)
    values = (np.round(scaled / steps) * steps * scales).astype(np.float32)
    return "BF16", (rows, columns), top_bytes(values, 2).tobytes()


def base_and_tuned_model(folder):
    """A base and a model, which together need every part of the format that deltas, shared tensors and links use."""
    base = {
        "matrix": bf16(200, 150),
        "grown": bf16(20, 64, seed=1),
        "frozen": bf16(30, 50, seed=2),
        "f32": ("F32", (20, 70), normal(20, 70).tobytes()),
        "widened": ("F32", (1500,), (normal(1500).view(np.uint32) & 0xFFFF0000).tobytes()),
        "f16": ("F16", (5000,), normal(5000).astype(np.float16).tobytes()),
        "fp8": ("F8_E5M2", (4001,), top_bytes(normal(4001).astype(np.float16), 1).tobytes()),
        "chunks": ("BF16", ((1 << 19) + 3000,), bytes(1 << 20) + bf16(3000)[2]),
        "shared": bf16(240, 128, seed=3),
    }
    model = base | {
        "matrix": tuned(base["matrix"]),
        "grown": ("BF16", (22, 64), tuned(base["grown"])[2] + bf16(2, 64)[2]),
        "f32": tuned(base["f32"]),
        "widened": stepped(base["widened"], "<u4", 0.5, 3 << 16),
        "f16": stepped(base["f16"], "<u2"),
        "fp8": stepped(base["fp8"], "u1", 0.2),
        "chunks": ("BF16", base["chunks"][1], bytes(1 << 20) + tuned(bf16(1, 3000))[2]),
        "shared": tuned(base["shared"], spread=3e-3),
        "tied": tuned(base["matrix"]),
        "from_fp8": through_fp8(130, 200),
    }
    metadata = {"__metadata__": {"format": "pt"}}
    write_folder(folder / "base", {"model.safetensors": safetensors_bytes(base, lambda e: json.dumps(e | metadata))})
    files = {
        "config.json": b"{}",
        "model.safetensors": safetensors_bytes(model),
        "pytorch_model.bin": npy_bytes(np.append(normal(3000), np.zeros(1 << 18, np.float32))),
        "step/model.safetensors": safetensors_bytes({"other_name": model["shared"]}),
    }
    source = write_folder(folder / "source", files)
    (source / "step/config.json").symlink_to("../config.json")
    (source / "step/link.safetensors").symlink_to("../model.safetensors")
    return folder / "base", source


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
