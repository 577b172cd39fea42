"""vLLM's layers on packed weights. vLLM shards and merges a layer in BF16, and Welter then packs this rank's result."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info, initialize_online_processing

from welter import Error
from welter.integrations.vllm._model import Packer
from welter.integrations.vllm._options import logger
from welter.integrations.vllm._weights import LayerWeight
from welter.integrations.vllm._whole_writes import catch_whole_writes
from welter.torch import ops
from welter.torch.packer import Options
from welter.torch.routing import Routing


def method_for(layer: nn.Module, prefix: str, options: Options, config: Any, engine: Any) -> Any:
    """None leaves a layer to vLLM, but a linear layer must be given a method."""
    model = engine.model_config
    if model.dtype != torch.bfloat16 and options.layout != "dense":
        logger.warning_once("Welter packs only torch.bfloat16, so this model stays in %s.", model.dtype)
    packs = options.layout != "dense" and model.dtype == torch.bfloat16
    load_format = engine.load_config.load_format

    if isinstance(layer, LinearBase):
        # A layer with a `forward` of its own, such as a router, gives its weight to special kernels on a GPU.
        is_plain = type(layer).forward.__module__ == LinearBase.__module__
        packs = packs and is_plain and layer.params_dtype == torch.bfloat16
        return WelterLinearMethod(prefix, load_format) if packs else UnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts) and packs:
        if options.mode != "fast":
            logger.warning_once("Welter leaves experts in BF16, since its product of them is not %s.", options.mode)
            return None
        if layer.moe_config.is_lora_enabled:
            from welter.integrations.vllm._lora import WelterAdaptedExpertsMethod

            return WelterAdaptedExpertsMethod(layer.moe_config, prefix, load_format)
        return WelterExpertsMethod(layer.moe_config, prefix, load_format)
    if isinstance(layer, VocabParallelEmbedding) and packs and model.head_dtype == model.dtype:
        is_tied = (
            getattr(model.hf_text_config, "tie_word_embeddings", False) or model.word_embeddings_untied_by_checkpoint
        )
        if not isinstance(layer, ParallelLMHead):
            config.packs_embedding = True
        elif is_tied and not config.packs_embedding:
            return None  # This model keeps its embedding from any quantization, and sharing that costs nothing.
        return WelterVocabularyMethod(prefix, load_format, is_tied)
    return None


class _Method:
    uses_meta_device: bool

    def __init__(self, name: str, load_format: str) -> None:
        self.name, self.load_format = name, load_format
        self.packer: Packer | None = None  # The loader gives it, once the model is built.

    def packer_for(self, layer: nn.Module) -> Packer | None:
        """None after the first time: vLLM calls each method as its layer is complete, and again at the end.

        In a reload it then copies the new BF16 values to the packed parameter, which packs them.
        """
        if hasattr(layer, "welter_shapes"):
            return None
        if self.packer is None:
            raise Error(f'the loader for --load-format {self.load_format} cannot pack: use the layout "dense"')
        if self.uses_meta_device and self.load_format != "dummy" and not get_layerwise_info(layer).load_numel:
            raise Error(
                f"no weights were loaded for {self.name}. Either the checkpoint lacks them, or vLLM's code for this "
                'model writes them behind the layer\'s back, and then it runs only with the layout "dense"'
            )
        return self.packer


@register_weight_loader_v2_supported_method
class WelterLinearMethod(_Method, LinearMethodBase):
    """The weight is on the meta device until all its parts are at hand, and is BF16 only for a moment then."""

    uses_meta_device = True
    applies_swiglu = False  # In place of the MLP's own activation.

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            UnquantizedLinearMethod().create_weights(layer, *args, **kwargs)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if packer := self.packer_for(layer):
            LayerWeight.install(layer, "weight", packer.pack(layer.weight, paired=self.applies_swiglu))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        width = layer.welter_shapes["weight"][0] // (2 if self.applies_swiglu else 1)
        return ops.linear(x, layer.weight_handle, bias, width, self.applies_swiglu)


class WelterVocabularyMethod(_Method, QuantizeMethodBase):
    """An embedding or a head. These load in BF16 and are packed last, because models tie them in many ways."""

    uses_meta_device = False

    def __init__(self, name: str, load_format: str, may_be_tied: bool) -> None:
        super().__init__(name, load_format)
        self.may_be_tied = may_be_tied

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        UnquantizedEmbeddingMethod().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        if packer := self.packer_for(layer):
            LayerWeight.install(layer, "weight", packer.pack_table(layer.weight, self.may_be_tied))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, layer.weight_handle, bias, layer.num_embeddings_per_partition, False)

    def embedding(self, layer: Any, rows: Tensor) -> Tensor:
        return ops.gather_rows(rows, layer.weight_handle, layer.embedding_dim)


class WelterExpertsMethod(_Method, OnlineMoEMethodBase):
    """This rank's experts, as two stacks. vLLM routes the tokens, runs any shared expert and sums over ranks."""

    uses_meta_device = True
    supports_eplb = False  # Balancing copies single experts between ranks.

    def __init__(self, moe: Any, name: str, load_format: str) -> None:
        _Method.__init__(self, name, load_format)
        OnlineMoEMethodBase.__init__(self, moe)
        self.activation_config = ApplyMoEActivationConfig.from_configs(moe, FusedMoEQuantConfig.make())

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        catch_whole_writes(layer)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if packer := self.packer_for(layer):
            for name, paired in (("w13_weight", self._is_swiglu(layer)), ("w2_weight", False)):
                LayerWeight.install(layer, name, packer.pack(getattr(layer, name), forced=True, paired=paired))

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        experts, hidden_size, _ = layer.welter_shapes["w2_weight"]
        if layer.expert_map is not None:  # It gives -1 for another rank's experts. A padding token chooses -1 too.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        routing = Routing(topk_ids, experts)

        sources: Tensor | None = routing.sources
        if layer.apply_router_weight_on_input:
            x, sources = routing.spread(x) * routing.in_row_order(topk_weights.to(x.dtype))[:, None], None
        rows = self._activations(layer, x, routing, sources)
        rows = ops.grouped_linear(rows, layer.w2_weight_handle, routing.token_ends, hidden_size, False, None, True)
        rows = routing.add_bias(rows, layer.w2_bias if self.moe.has_bias else None)
        return routing.combine(rows, None if layer.apply_router_weight_on_input else topk_weights)

    def _is_swiglu(self, layer: Any) -> bool:
        is_plain = self.activation_config.clamp_limit is None and not self.moe.has_bias
        return is_plain and layer.activation == MoEActivation.SILU

    def _activations(self, layer: Any, x: Tensor, routing: Routing, sources: Tensor | None) -> Tensor:
        height, width = layer.welter_shapes["w13_weight"][1], layer.welter_shapes["w2_weight"][2]
        if self._is_swiglu(layer):
            return ops.grouped_linear(x, layer.w13_weight_handle, routing.token_ends, width, True, sources)
        rows = ops.grouped_linear(x, layer.w13_weight_handle, routing.token_ends, height, False, sources)
        rows = routing.add_bias(rows, layer.w13_bias if self.moe.has_bias else None)
        return activate(rows, layer.activation, width, self.activation_config)


def activate(rows: Tensor, activation: Any, width: int, config: Any) -> Tensor:
    if activation == MoEActivation.SWIGLUOAI and rows.is_cpu:  # vLLM has gpt-oss's only for GPUs.
        gate, up = rows[:, ::2].clamp(max=7), rows[:, 1::2].clamp(-7, 7)
        return (up + 1) * (gate * torch.sigmoid(1.702 * gate))
    activated = rows.new_empty(rows.shape[0], width)
    apply_moe_activation(activation, activated, rows, activation_config=config)
    return activated
