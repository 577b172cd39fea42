"""Reading a checkpoint's tensors for vLLM's loader, from a bundle or from ordinary safetensors files."""

import collections
from collections.abc import Iterator

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from welter.integrations.vllm.options import asked_of
from welter.torch.deferred import defer
from welter.torch.files import StoredTensor, stored_tensors
from welter.torch.native import queue_on

# Below this size, reading a matrix costs mostly latency. A mixture of experts has thousands of such matrices.
_SMALL_BYTES = 32 << 20
# Until a layer is complete vLLM keeps every tensor of it whole, so larger layers are not read in one piece.
_MOST_LAYER_BYTES = 4 << 30


def read_checkpoint(files: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Matrices stay on disk until vLLM copies its slice of them, which it does once their layer is complete.

    But if this rank needs a part of every expert, and the experts are small, a layer's are decoded in one read.
    """
    engine = get_current_vllm_config()
    tensors, parallel = stored_tensors(files, asked_of(engine).get("base"), download=True), engine.parallel_config
    has_every_expert = parallel.pipeline_parallel_size == 1 and not parallel.enable_expert_parallel
    layers = _layers_of_small_experts(tensors) if has_every_expert else {}
    grouped = {name for names in layers.values() for name in names}
    for name, stored in tensors.items():
        if name in layers:
            yield from _read_together({each: tensors[each] for each in layers[name]}, engine.device_config.device)
        elif name not in grouped:
            # gpt-oss zeroes a stack of biases in place, on all ranks but one.
            is_matrix = _is_matrix(stored) and not name.endswith("bias")
            yield name, defer(stored) if is_matrix else stored.read(torch.device("cpu"))


def _is_matrix(stored: StoredTensor) -> bool:
    return stored.dtype == torch.bfloat16 and len(stored.shape) >= 2


def _layers_of_small_experts(tensors: dict[str, StoredTensor]) -> dict[str, list[str]]:
    """For each such layer, the names of its experts' matrices or stacks. The key is the first of those names."""
    layers = collections.defaultdict(list)
    for name, stored in tensors.items():
        if ".experts." in name and _is_matrix(stored) and 2 * stored.shape[-2:].numel() <= _SMALL_BYTES:
            layers[name.partition(".experts.")[0]].append(name)
    fit = (names for names in layers.values() if sum(2 * tensors[n].shape.numel() for n in names) <= _MOST_LAYER_BYTES)
    return {names[0]: names for names in fit}


def _read_together(tensors: dict[str, StoredTensor], device: torch.device) -> Iterator[tuple[str, Tensor]]:
    shapes = [stored.shape for stored in tensors.values()]
    values = torch.empty(sum(shape.numel() for shape in shapes), dtype=torch.bfloat16, device=device)
    reader, indices = next(iter(tensors.values())).open_reader(), [stored.index for stored in tensors.values()]
    reader.read_together(indices, values.data_ptr(), values.nbytes, queue_on(values.device))
    for name, part, shape in zip(tensors, values.split([shape.numel() for shape in shapes]), shapes, strict=True):
        yield name, part.view(shape)
