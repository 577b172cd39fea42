"""Size and speed of the stored codec beside ZipNN and zstd -3, on real weights and casts of them.

Each codec gets one tensor at a time and allocates its own output, and every result is checked. A time is the sum over
tensors of the best of several runs, in which the codecs take turns. The `one buffer` mode gives each all the values at
once instead. The `files` mode goes from a file in the page cache to one on the disk, with fsync.

All outputs come from malloc in ordinary pages; `GLIBC_TUNABLES=glibc.malloc.hugetlb=1` gives every codec huge ones.
ZipNN comes from `pip install --no-deps zipnn`, which leaves PyTorch and transformers as they are.
"""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import welter
from harness import Row, report, save
from welter import _core
from welter._hub import resolve

T = TypeVar("T")
DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3"}
MODES = ["tensors", "one buffer", "files"]


class Welter:
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.dtype, self.value_bytes, self.threads = DTYPES[dtype], dtype.itemsize, threads
        self.queue = _core.Queue(-1, 0, threads)

    def pack(self, data: np.ndarray) -> np.ndarray:
        shape = [data.size // self.value_bytes]
        blob = np.empty(_core.max_blob_bytes(self.dtype, shape), np.uint8)
        return blob[: _core.encode_blob(self.dtype, shape, data.ctypes.data, blob.ctypes.data, self.threads)]

    def unpack(self, blob: np.ndarray, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        _core.decode_blob(blob.ctypes.data, blob.size, data.ctypes.data, size, self.queue)
        return data


class ZipNN:
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        import zipnn

        name = str(dtype).removeprefix("torch.")
        self.codec = zipnn.ZipNN(input_format="byte", bytearray_dtype=name, threads=threads)

    def pack(self, data: np.ndarray) -> memoryview:
        return self.codec.compress(data.data)

    def unpack(self, blob: memoryview, size: int) -> memoryview:
        return self.codec.decompress(blob)


class Zstd:
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        import zstandard

        self.compressor = zstandard.ZstdCompressor(level=3, threads=threads if threads > 1 else 0)
        self.decompressor = zstandard.ZstdDecompressor()

    def pack(self, data: np.ndarray) -> bytes:
        return self.compressor.compress(data)

    def unpack(self, blob: bytes, size: int) -> bytes:
        return self.decompressor.decompress(blob)


Codec = Welter | ZipNN | Zstd
CODECS = {"welter": Welter, "zipnn": ZipNN, "zstd-3": Zstd}


def timed(action: Callable[..., T], *arguments: object) -> tuple[float, T]:
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def in_memory(codec: Codec, tensors: list[np.ndarray]) -> np.ndarray:
    """For each tensor: its stored size, and the seconds to pack and to unpack it."""
    figures = []
    for data in tensors:
        pack_seconds, blob = timed(codec.pack, data.copy())  # ZipNN rearranges its input in place.
        unpack_seconds, restored = timed(codec.unpack, blob, data.size)
        assert np.array_equal(np.frombuffer(restored, np.uint8), data)
        figures.append((len(blob), pack_seconds, unpack_seconds))
        del blob, restored
    return np.array(figures)


def transcode(source: Path, destination: Path, sizes: list[int], convert: Callable[..., object]) -> list[int]:
    """Converts a file a piece at a time, and returns the new pieces' sizes."""
    with source.open("rb") as reader, destination.open("wb") as writer:
        written = [
            writer.write(convert(index, np.fromfile(reader, np.uint8, size))) for index, size in enumerate(sizes)
        ]
        writer.flush()
        os.fsync(writer.fileno())
    return written


def on_disk(codec: Codec, source: Path, tensors: list[np.ndarray], threads: int) -> np.ndarray:
    """Only Welter has a format for whole files; the others get the file's tensors without its header."""
    packed, restored = source.with_name("packed"), source.with_name("restored")
    if isinstance(codec, Welter):
        pack_seconds, _ = timed(lambda: welter.pack(source, packed, threads=threads))
        unpack_seconds, _ = timed(lambda: welter.unpack(packed, restored, threads=threads))
    else:
        source = source.with_name("values")
        sizes = [data.size for data in tensors]
        pack_seconds, blob_sizes = timed(transcode, source, packed, sizes, lambda _, data: codec.pack(data))
        unpack_seconds, _ = timed(
            transcode, packed, restored, blob_sizes, lambda index, blob: codec.unpack(blob.data, sizes[index])
        )
    assert restored.read_bytes() == source.read_bytes()
    stored = packed.stat().st_size
    packed.unlink()
    restored.unlink()
    return np.array([(stored, pack_seconds, unpack_seconds)])


def entropy_bits(tensors: list[np.ndarray]) -> float:
    """The mean, over 16-bit values, of the entropy of the tensor that each is in."""
    bits = 0.0
    for data in tensors:
        counts = np.bincount(data.view(np.uint16))
        counts = counts[counts > 0]
        bits -= float((counts * np.log2(counts / counts.sum())).sum())
    return 2 * bits / sum(data.size for data in tensors)


def checkpoints(arguments: argparse.Namespace) -> Iterator[tuple[str, torch.dtype, dict[str, torch.Tensor]]]:
    for model in arguments.models:
        weights = load_file(resolve(model) / "model.safetensors")
        own = next(iter(weights.values())).dtype
        for dtype in [own] if arguments.no_casts else [own, torch.float16, torch.float8_e4m3fn]:
            name = f"{Path(model).name} {DTYPES[dtype]}{'' if dtype == own else ' cast'}"
            yield name, dtype, {key: tensor.to(dtype) for key, tensor in weights.items()}


def measure(weights: dict[str, torch.Tensor], dtype: torch.dtype, arguments: argparse.Namespace) -> Iterator[Row]:
    tensors = [tensor.flatten().view(torch.uint8).numpy() for tensor in weights.values()]
    values = np.concatenate(tensors)
    repeated = np.tile(values, arguments.repeat)
    if dtype.itemsize == 2:
        yield {"entropy_bits": round(entropy_bits(tensors), 4)}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "model.safetensors"
        if "files" in arguments.modes:
            save_file(weights, source)
            values.tofile(source.with_name("values"))
        for mode, threads in product(arguments.modes, arguments.threads):
            runs: dict[str, list[np.ndarray]] = {name: [] for name in arguments.codecs}
            for _, name in product(range(arguments.runs), runs):
                codec = CODECS[name](dtype, threads)
                if mode == "files":
                    runs[name].append(on_disk(codec, source, tensors, threads))
                else:
                    runs[name].append(in_memory(codec, tensors if mode == "tensors" else [repeated]))
            for name, figures in runs.items():
                copies = arguments.repeat if mode == "one buffer" else 1
                stored, pack_seconds, unpack_seconds = np.min(figures, axis=0).sum(axis=0) / copies
                yield {
                    "mode": mode,
                    "codec": name,
                    "threads": threads,
                    "percent": round(100 * stored / values.size, 3),
                    "bits": round(8 * dtype.itemsize * stored / values.size, 4),
                    "pack_gb_s": round(values.size / pack_seconds / 1e9, 2),
                    "unpack_gb_s": round(values.size / unpack_seconds / 1e9, 2),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=list(CODECS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--no-casts", action="store_true")
    parser.add_argument("--repeat", type=int, default=1, help="copies of the values in the `one buffer` mode")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    settings = {name: os.environ.get(name) for name in ("WELTER_CODEC_ISA", "GLIBC_TUNABLES")}
    report(rows, {"processor": processor[:1], "cores": os.cpu_count(), **settings})
    np._core.multiarray._set_madvise_hugepage(False)  # Or Welter's outputs alone would get huge pages, from NumPy.
    for name, dtype, weights in checkpoints(arguments):
        for row in measure(weights, dtype, arguments):
            report(rows, {"weights": name} | row)
        save(rows, arguments.output)


if __name__ == "__main__":
    main()
