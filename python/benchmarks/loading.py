"""Peak memory while `from_pretrained` loads a bundle, against the packed model plus twice its largest tensor.

Host memory is the rise in the process's peak resident set, mapped files included, after a first load has paid for
imports and for starting CUDA. GPU memory is the peak that PyTorch allocated, plus the most that a sampler
saw allocated outside it.
"""

import argparse
import ctypes
import gc
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import welter
import welter.torch as wt
from harness import Row, report, save
from llama import llama_config


def host_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def gpu_bytes_outside_torch() -> int:
    before = torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    return total - free - max(before, torch.cuda.memory_reserved())


def load_sampling_gpu(bundle: Path, device: str) -> tuple[torch.nn.Module, int]:
    """The model, and how far GPU memory outside PyTorch rose."""
    samples = [gpu_bytes_outside_torch() if device == "cuda" else 0]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(AutoModelForCausalLM.from_pretrained, bundle, device_map=device)
        while device == "cuda" and not wait([loading], timeout=0.005).done:
            samples.append(gpu_bytes_outside_torch())
    # A lone high sample is an allocation of PyTorch's that it has yet to count.
    steady = [min(samples[index : index + 3]) for index in range(len(samples))]
    return loading.result(), max(0, max(steady) - samples[0])


def measure(bundle: Path, device: str) -> Row:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory kept from an earlier load would hide this one's needs.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    host_before, gpu_before = host_bytes("VmRSS"), 0
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        gpu_before = torch.cuda.memory_allocated()

    start = time.perf_counter()
    model, staging_bytes = load_sampling_gpu(bundle, device)
    seconds = time.perf_counter() - start

    largest = max(weight.numel() * weight.dtype.itemsize for weight in model.parameters())
    sizes = {
        "packed_model": wt.weight_bytes(model),
        "largest_tensor": largest,
        "limit": wt.weight_bytes(model) + 2 * largest,
        "host_peak": host_bytes("VmHWM") - host_before,
        "gpu_peak": torch.cuda.max_memory_allocated() - gpu_before + staging_bytes if device == "cuda" else 0,
        "gpu_outside_torch": staging_bytes,
    }
    megabytes = {f"{name}_mb": round(size / 1e6, 1) for name, size in sizes.items()}
    return {"bundle": bundle.name, "device": device, "seconds": round(seconds, 2), **megabytes}


def generate_bundles(folder: Path, device: str) -> Iterator[Path]:
    configs = {
        "llama-8b, 4 layers": llama_config("8b", num_hidden_layers=4),
        "qwen3-30b-a3b, 2 layers": Qwen3MoeConfig(num_hidden_layers=2, num_experts=128, moe_intermediate_size=768),
    }
    for name, config in configs.items():
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with tempfile.TemporaryDirectory() as original:
            model.save_pretrained(original, max_shard_size="1GB")
            welter.pack(original, folder / name)
        yield folder / name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--generated", action="store_true", help="also a few random layers of two large models")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    device = arguments.device
    with tempfile.TemporaryDirectory() as folder:
        bundles = [*arguments.bundles, *(generate_bundles(Path(folder), device) if arguments.generated else ())]
        measure(bundles[0], device)
        for bundle in bundles:
            report(rows, measure(bundle, device))
            save(rows, arguments.output)


if __name__ == "__main__":
    main()
