"""What concerns a whole model as it loads: fusing, the budget, slabs, the plan and exact schedules."""

import os
import weakref
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from welter import _core
from welter.integrations.vllm import _graphs, _norm, _swiglu
from welter.integrations.vllm._options import options_of
from welter.integrations.vllm._weights import SLAB_BYTES, ServedStorage, as_parameter
from welter.torch import native
from welter.torch.linear import check_exact_schedules, pack_weight
from welter.torch.models import weight_bytes
from welter.torch.plans import use_plan
from welter.torch.tensor import PackedTensor, have_same_bytes

_MOST_EXACT_TOKENS = 128  # Checking a count takes time at start-up, and beyond this decoding costs a product little.


class Packer:
    """Packs one model's layers on this rank, each as it becomes complete."""

    def __init__(self, engine: Any) -> None:
        self._engine, self.options = engine, options_of(engine)
        # LoRA adds to gate and up before the activation, and an exact product must round them as BF16's does.
        self.fuses = engine.lora_config is None and not self.options.exact
        self._sleeps = engine.model_config.enable_cumem_allocator and torch.cuda.is_available()
        self._loose: list[ServedStorage] = []
        self._tables: list[tuple[weakref.ref[nn.Parameter], Any]] = []
        if self.options.layout != "dense":
            # From 0.35 on, vLLM would rather write into a weight's memory.
            os.environ["VLLM_RELOAD_MODE"] = "layerwise"
            if self.options.mode == "fast" and self._has_pdl():
                _norm.prefer_our_norm(engine)

    def adopt(self, model: nn.Module) -> nn.Module:
        for module in model.modules():
            if hasattr(method := getattr(module, "quant_method", None), "packer"):
                method.packer = self  # type: ignore[union-attr]
        for mlp in list(model.modules()) if self.fuses else ():
            method = getattr(mlp._modules.get("gate_up_proj"), "quant_method", None)
            if hasattr(method, "applies_swiglu") and (activation := _swiglu.fusable_activation(mlp)):
                method.applies_swiglu = True  # type: ignore[union-attr]
                mlp.set_submodule(activation, nn.Identity())
        return model

    def pack(self, weight: nn.Parameter, *, forced: bool = False, paired: bool = False) -> nn.Parameter:
        """The parameter to hold in place of `weight`, which is `weight` itself if it would not shrink."""
        packed = self._encode(weight, forced=forced, paired=paired)
        return weight if packed is None else self._keep(packed, weight)

    def pack_table(self, weight: nn.Parameter, may_be_tied: bool) -> nn.Parameter:
        """Tied tables pack to the same bytes, also where the checkpoint holds a copy for each."""
        if (packed := self._encode(weight)) is None:
            return weight
        for source, table in self._tables:
            if (may_be_tied or source() is weight) and have_same_bytes(table, packed):
                return table
        self._tables.append((weakref.ref(weight), self._keep(packed, weight)))
        return self._tables[-1][1]

    def finish(self, model: nn.Module) -> None:
        layers = [module for module in model.modules() if hasattr(module, "welter_shapes")]
        if self.options.memory_bytes is not None:
            self._spend_budget(model, layers, self.options.memory_bytes)
        self._fill_slabs(0)
        self._tables.clear()
        if self.options.plan is not None:
            use_plan(self.options.plan, self._engine.device_config.device)
        if self.options.exact:
            sizes = {*range(1, 9), *(self._engine.compilation_config.cudagraph_capture_sizes or ())}
            for layer in filter(_is_multiplied, layers):
                check_exact_schedules(layer, sorted(size for size in sizes if size <= _MOST_EXACT_TOKENS))
        if layers and self._engine.device_config.device_type == "cpu":
            torch.cpu._init_amx()  # vLLM's attention counts on a BF16 product having asked Linux for these registers.
        if layers:
            _graphs.watch_workers()
        torch.cuda.empty_cache()

    def _has_pdl(self) -> bool:
        return self._engine.device_config.device_type == "cuda" and torch.cuda.get_device_capability()[0] == 9

    def _encode(self, weight: nn.Parameter, **how: bool) -> PackedTensor | None:
        # Under a budget all start at their smallest, since no size is known before the last layer has been read.
        layout = self.options.layout if self.options.memory is None else "huffman"
        is_bf16 = weight.dtype == torch.bfloat16
        return pack_weight(weight.data, layout, mode=self.options.mode, **how) if is_bf16 else None

    def _keep(self, packed: PackedTensor, source: nn.Parameter) -> nn.Parameter:
        parameter: Any = as_parameter(packed, source)
        self._loose.append(parameter._storage)
        if self.options.memory is None:
            self._fill_slabs(SLAB_BYTES)
        return parameter

    def _fill_slabs(self, least_bytes: int) -> None:
        """A matrix left where it was packed would pin the larger block that a BF16 one has just freed."""
        while (loose_bytes := sum(storage.nbytes for storage in self._loose)) > least_bytes:
            slab = [self._loose.pop(0)]
            while self._loose and sum(storage.nbytes for storage in slab) < min(SLAB_BYTES, loose_bytes):
                slab.append(self._loose.pop(0))
            ServedStorage.gather(slab, self._sleeps)

    def _spend_budget(self, model: nn.Module, layers: list[Any], budget_bytes: int) -> None:
        weights = ((getattr(layer, name), layer) for layer in layers for name in layer.welter_shapes)
        multiplied: dict[Any, bool] = {}
        for weight, layer in weights:
            if isinstance(weight, PackedTensor):
                multiplied[weight._storage] = multiplied.get(weight._storage, False) or _is_multiplied(layer)

        def in_palette(storage: ServedStorage) -> tuple[torch.Tensor, _core.MatrixInfo]:
            return native.encode(storage.matrix.decode(), "palette")

        sizes = [(in_palette(each)[1].packed_bytes, each.nbytes, used) for each, used in multiplied.items()]
        other_bytes = weight_bytes(model) - sum(storage.nbytes for storage in multiplied)
        for storage, layout in zip(multiplied, _core.choose_layouts(sizes, other_bytes, budget_bytes), strict=True):
            if layout == "palette":
                storage.hold(*in_palette(storage))


def _is_multiplied(layer: nn.Module) -> bool:
    return isinstance(layer, ParallelLMHead) or not isinstance(layer, VocabParallelEmbedding)
