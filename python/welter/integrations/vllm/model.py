"""Handing a whole model to the packer: its weights, the activations that can be fused, and its tied tables."""

from typing import Any

import torch
import vllm
from packaging.version import Version
from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear

from welter import _core
from welter.integrations.vllm import norm, offload, patches, rounding
from welter.integrations.vllm.methods import (
    WelterLinearMethod,
    WelterVocabularyMethod,
    is_only_looked_up,
    packed_layers,
)
from welter.integrations.vllm.options import options_of
from welter.integrations.vllm.weights import LayerWeight, ServedStorage, serve
from welter.torch.linear import check_exact_schedules
from welter.torch.packer import Packer, Weight
from welter.torch.tensor import PackedTensor
from welter.torch.tracing import find_swiglu


def prepare_engine(engine: Any) -> None:
    """What must be set before a packed model is built."""
    options = options_of(engine)
    if options.layout == "dense":
        return
    patches.reload_layer_by_layer()
    if not _has_pdl(engine):
        return
    patches.wait_first_in_compiled_kernels()
    if options.mode == "fast":
        norm.prefer_our_norm(engine)
    if options.mode in ("fast", "auto") and not _needs_ordinary_launches(engine):
        # Inductor's own kernels then take part in PDL too. Its norm is one of them under "auto", since ours adds in
        # another order.
        engine.compilation_config.inductor_compile_config.setdefault("triton.enable_pdl", True)


def may_fuse_swiglu(engine: Any) -> bool:
    # LoRA adds to gate and up before the activation, and `exact` leaves some products to PyTorch.
    return engine.lora_config is None and options_of(engine).mode != "exact" and not _needs_ordinary_launches(engine)


def _needs_ordinary_launches(engine: Any) -> bool:
    # In the FlashInfer that vLLM 0.32 pins, the `trtllm` all-reduce reads the residual before its PDL wait. Our
    # products let the next kernel start at once, so it could start while the previous all-reduce still writes that
    # residual. vLLM's own activation is an ordinary launch, which waits for all before it, so there it must stay.
    is_parallel = engine.parallel_config.tensor_parallel_size > 1
    return is_parallel and Version(vllm.__version__).release < (0, 33) and _has_pdl(engine)


def _has_pdl(engine: Any) -> bool:
    return engine.device_config.device_type == "cuda" and _core.gpu_capability(torch.cuda.current_device()) == 90


class ModelPacker:
    """Packs one model's layers on this rank. A layer's method calls `pack` when the layer is complete."""

    def __init__(self, engine: Any, model: nn.Module) -> None:
        self._engine, self._model, self._options = engine, model, options_of(engine)
        if may_fuse_swiglu(engine):
            _fuse_swiglus(engine, model)
        self._layers = packed_layers(model)
        self._tables = {
            path: layer
            for path, layer in self._layers.items()
            if isinstance(layer.quant_method, WelterVocabularyMethod)
        }
        weights: dict[str, Weight] = {}
        declared = set()
        for path, layer in self._layers.items():
            if path in self._tables:  # Tables that may prove tied have one name, so that a budget counts them once.
                path = next(other for other, first in self._tables.items() if _may_be_tied(first, layer))
            layer.quant_method.path, layer.quant_method.pack = path, self.pack
            for name, weight in layer.quant_method.weights_of(layer).items():
                if (parameter := getattr(layer, name)).dtype == torch.bfloat16:
                    declared.add(id(parameter))
                    if weight.is_multiplied or f"{path}.{name}" not in weights:
                        weights[f"{path}.{name}"] = weight
        other_bytes = sum(each.nbytes for each in model.parameters() if id(each) not in declared)
        options = offload.with_offloading(engine, weights, other_bytes)
        self._packer = Packer(options, weights, other_bytes=other_bytes, served_as=ServedStorage)

    def pack(self, layer: Any, name: str) -> None:
        parameter = getattr(layer, name)
        if parameter.dtype == torch.bfloat16:
            (packed,) = self._packer.pack(f"{layer.quant_method.path}.{name}", parameter.data).values()
            if isinstance(packed, PackedTensor):
                serve(packed, parameter, sleeps=self._engine.model_config.enable_cumem_allocator and packed.is_cuda)
                parameter = packed
        LayerWeight.install(layer, name, parameter)

    def finish(self) -> None:
        for first, *others in self._tied_tables():
            self.pack(first, "weight")
            for layer in others:
                LayerWeight.install(layer, "weight", first.weight)
        self._packer.finish(self._model)

        for layer in self._layers.values():
            layer.quant_method.pack = None  # It would keep every layer alive, also those that vLLM discards.
            if not is_only_looked_up(layer):
                check_exact_schedules(layer)
        if self._layers and self._engine.device_config.device_type == "cpu":
            torch.cpu._init_amx()  # vLLM's attention counts on a BF16 product having asked Linux for these registers.
        torch.cuda.empty_cache()

    def _tied_tables(self) -> list[list[Any]]:
        """The embeddings and heads, in groups that can share one packed table."""
        groups: list[list[Any]] = []
        for layer in self._tables.values():
            if group := next((group for group in groups if _are_tied(group[0], layer)), None):
                group.append(layer)
            else:
                groups.append([layer])
        return groups


def _may_be_tied(first: Any, second: Any) -> bool:
    is_alike = (first.weight.shape, first.weight.dtype) == (second.weight.shape, second.weight.dtype)
    return first.weight is second.weight or (is_alike and second.quant_method.may_be_tied)


def _are_tied(first: Any, second: Any) -> bool:
    """A checkpoint may hold a copy for each of two tied tables, and vLLM then loads both."""
    bits = (layer.weight.data.view(torch.int16) for layer in (first, second))
    return _may_be_tied(first, second) and (first.weight is second.weight or torch.equal(*bits))


def _fuse_swiglus(engine: Any, model: nn.Module) -> None:
    """Moves each plain SwiGLU into the product before it."""
    activations = {mlp: name for mlp in model.modules() if (name := _swiglu_of(mlp))}
    if activations and (epilogue := rounding.in_mlps(engine)):
        for mlp, name in activations.items():
            mlp.get_submodule("gate_up_proj").quant_method.swiglu = epilogue  # type: ignore[union-attr]
            mlp.set_submodule(name, nn.Identity())


def _swiglu_of(mlp: Any) -> str | None:
    """The name of `mlp`'s activation, if it only applies SwiGLU to the output of its `gate_up_proj`."""
    layer = mlp._modules.get("gate_up_proj")
    if type(layer) is not MergedColumnParallelLinear or not isinstance(layer.quant_method, WelterLinearMethod):
        return None
    if layer.output_sizes != [layer.output_size // 2] * 2 or layer.bias is not None or layer.gather_output:
        return None
    activation = find_swiglu(mlp, ("gate_up_proj",), layers=(LinearBase,), activations=(SiluAndMul,))
    return None if activation is None else str(activation.target)
