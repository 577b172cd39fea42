"""Calls into the native library with tensors: on their own device, on the current stream, in PyTorch's memory."""

import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from welter import _core

Info = TypeVar("Info")


def cuda_index(device: torch.device) -> int:
    """The device as the native library numbers it: -1 for the CPU."""
    if device.type not in ("cpu", "cuda"):
        raise _core.Error(f"Welter runs on the CPU and on CUDA devices, not on {device}")
    if device.type == "cpu":
        return -1
    return torch.cuda.current_device() if device.index is None else device.index


def queue_on(device: torch.device) -> _core.Queue:
    index = cuda_index(device)
    stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0
    return _core.Queue(index, stream, torch.get_num_threads())


@functools.cache
def scheduler_on(cuda_index: int) -> _core.Scheduler:
    """All of a device's products use one scheduler. A GPU's follows the cached plan until it is given another."""
    scheduler = _core.Scheduler(cuda_index)
    if cuda_index >= 0:
        scheduler.plan = _core.load_plan(cuda_index, None, warnings.warn)
    return scheduler


def with_allocator(
    pack: Callable[[Callable[[int], int], _core.Queue], Info], device: torch.device
) -> tuple[Tensor, Info]:
    """Calls a native encoder with an allocator and a queue, and returns what it allocated and what it returned."""
    allocations: list[Tensor] = []

    def allocate(size_bytes: int) -> int:
        allocations.append(torch.empty(size_bytes, dtype=torch.uint8, device=device))
        return allocations[-1].data_ptr()

    info = pack(allocate, queue_on(device))
    return allocations[-1], info


def encode(weight: Tensor, layout: str) -> tuple[Tensor, _core.MatrixInfo]:
    """Packs a BF16 matrix on the device that holds it."""
    weight = weight.contiguous()
    out_features, in_features = weight.shape
    pack = functools.partial(_core.encode, weight.data_ptr(), out_features, in_features, layout)
    return with_allocator(pack, weight.device)


def measure(weight: Tensor, layout: str) -> _core.MatrixInfo:
    """What `encode` would give, found without packing anything."""
    weight = weight.contiguous()
    out_features, in_features = weight.shape
    return _core.measure(weight.data_ptr(), out_features, in_features, layout, queue_on(weight.device))


def pin(memory: Tensor) -> None:
    """Lets every GPU read and write these bytes of host memory at their own address, until `cudaHostUnregister`."""
    portable_and_mapped = 3
    status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, portable_and_mapped)
    torch.cuda.check_error(int(status))


def _lend(size_bytes: int, cuda_index: int) -> tuple[int, Tensor]:
    scratch = torch.empty(size_bytes, dtype=torch.uint8, device=torch.device("cuda", cuda_index))
    return scratch.data_ptr(), scratch


_core.set_lender(_lend)
