"""Llama models with `gaussian` weights, made and packed one layer at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaForCausalLM, LlamaRotaryEmbedding

import welter.torch as wt

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_SHAPES = {
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "70b": (8192, 28672, 80, 64, 8, 128256),
    "tiny": (256, 512, 3, 4, 2, 1024),
}


def llama_config(shape: str, **overrides: int) -> LlamaConfig:
    fields = dict(zip(_FIELDS.split(), _SHAPES[shape], strict=True))
    return LlamaConfig(**fields | overrides, attn_implementation="sdpa")


def build(config: LlamaConfig, device: str, finish: Callable[[nn.Module], object]) -> Any:
    """`finish` gets each part as soon as it is made, in the order of a forward pass, so BF16 is never all there."""
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16().eval().requires_grad_(False)
    body = model.model
    with torch.device(device):
        body.rotary_emb = LlamaRotaryEmbedding(config)
    layers = {layer: 3 + index for index, layer in enumerate(body.layers)}
    for part, seed in {body.embed_tokens: 0, **layers, body.norm: 1, model.lm_head: 2}.items():
        torch.manual_seed(seed)
        part.to_empty(device=device).apply(_draw_weights)
        finish(part)
    return model


def _draw_weights(module: nn.Module) -> None:
    for weight in module.parameters(recurse=False):
        if weight.dim() == 2:
            weight.normal_(std=0.02)
        else:
            weight.fill_(1)


def convert(name: str, part: nn.Module) -> None:
    """Makes `part` one of the model of that name: "bf16", "bf16-merged", a layout, or a layout and "-gate-up"."""
    if name == "bf16-merged":
        _merge_bf16(part)
    elif name == "dense":
        _pack_uncompressed(part)
    elif name.endswith("-gate-up"):
        if hasattr(part, "mlp"):
            wt.compress(part, name.removesuffix("-gate-up"), only=["*.gate_proj", "*.up_proj"], merge=True)
            _merge_bf16(part.self_attn)
    elif name != "bf16" and any(weight.dim() == 2 for weight in part.parameters()):
        wt.compress(part, name, merge=True)


def _pack_uncompressed(part: nn.Module) -> None:
    """The control: Welter's kernels, merging and fusion on all 16 bits.

    `compress` keeps that layout only for batch invariance, so the matrices are then given the usual mode.
    """
    layers = [module for module in part.modules() if type(module) is nn.Linear]
    if layers:
        wt.compress(part, "dense", merge=True, batch_invariant=True)
    for storage in {layer.weight._storage for layer in layers}:
        storage.hold(storage.packed, storage.info, mode="fast")


class _SharedProduct(nn.Module):
    """One of several projections that run as one BF16 product. The first computes it, and the last drops it."""

    def __init__(self, weight: Tensor | None, columns: slice, is_last: bool, output: list[Tensor]) -> None:
        super().__init__()
        self.weight = None if weight is None else nn.Parameter(weight, requires_grad=False)
        self.start, self.stop, self.is_last, self.output = columns.start, columns.stop, is_last, output

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is not None:
            self.output.append(F.linear(x, self.weight))
        return (self.output.pop() if self.is_last else self.output[0])[..., self.start : self.stop]


def _merge_bf16(part: nn.Module) -> None:
    """Runs q, k and v as one cuBLAS product, and gate and up as another."""
    for module in list(part.modules()):
        for names in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
            if hasattr(module, names[0]):
                weights = [getattr(module, name).weight for name in names]
                output: list[Tensor] = []
                start = 0
                for name, weight in zip(names, weights, strict=True):
                    merged = torch.cat(weights) if name == names[0] else None
                    columns = slice(start, start + len(weight))
                    setattr(module, name, _SharedProduct(merged, columns, name == names[-1], output))
                    start = columns.stop
