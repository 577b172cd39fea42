"""vLLM's layers on packed weights. vLLM shards and merges a layer in BF16, and Welter then packs this rank's result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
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
from welter.integrations.vllm import experts, patches, rounding
from welter.integrations.vllm.options import logger, options_of, refuse
from welter.torch import ops
from welter.torch.packer import Weight


def method_for(layer: nn.Module, config: Any, engine: Any) -> Any:
    """None leaves a layer to vLLM, but a linear layer must be given a method."""
    model, options, load_format = engine.model_config, options_of(engine), engine.load_config.load_format
    if model.dtype != torch.bfloat16 and options.layout != "dense":
        logger.warning_once("Welter packs only torch.bfloat16, so this model stays in %s.", model.dtype)
    packs = options.layout != "dense" and model.dtype == torch.bfloat16

    if isinstance(layer, LinearBase):
        # A layer with a `forward` of its own, such as a router, gives its weight to special kernels on a GPU.
        is_plain = type(layer).forward.__module__ == LinearBase.__module__
        if not (packs and is_plain and layer.params_dtype == torch.bfloat16):
            return UnquantizedLinearMethod()
        if (backend := engine.kernel_config.linear_backend) != "auto":
            refuse(f"--linear-backend {backend}")
        return WelterLinearMethod(load_format)
    if isinstance(layer, RoutedExperts) and packs:
        if options.mode not in ("fast", "auto"):
            logger.warning_once("Welter leaves experts in BF16, since its product of them is not %s.", options.mode)
            return None
        experts.check_backends(layer.moe_config)
        return WelterExpertsMethod(layer.moe_config, load_format, options.mode, engine.device_config.device_type)
    if isinstance(layer, VocabParallelEmbedding) and packs and model.head_dtype == model.dtype:
        is_tied = (
            getattr(model.hf_text_config, "tie_word_embeddings", False) or model.word_embeddings_untied_by_checkpoint
        )
        if not isinstance(layer, ParallelLMHead):
            config.packs_embedding = True
        elif is_tied and not config.packs_embedding:
            return None  # This model keeps its embedding in BF16, and a head that shares it takes no memory.
        return WelterVocabularyMethod(load_format, is_tied)
    return None


def packed_layers(model: nn.Module) -> dict[str, Any]:
    """The layers that have one of Welter's methods, by their paths in the model."""
    modules = model.named_modules()
    return {path: layer for path, layer in modules if isinstance(getattr(layer, "quant_method", None), _Method)}


def is_only_looked_up(layer: Any) -> bool:
    return not any(weight.is_multiplied for weight in layer.quant_method.weights_of(layer).values())


class _Method:
    swiglu: str | None = None  # The `_core.Epilogue` with which a product takes the place of the activation.
    # The loader sets these two once the model is built.
    path = ""
    pack: Callable[[nn.Module, str], None] | None = None

    def __init__(self, load_format: str) -> None:
        self.load_format = load_format

    def weights_of(self, layer: Any) -> dict[str, Weight]:
        """What to pack, by the name of its parameter."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this when the layer is complete, again at the end, and in each reload. Only the first call packs.

        In a reload vLLM goes on to copy the new BF16 values to the packed parameter, which packs them.
        """
        if hasattr(layer, "welter_shapes"):
            return
        if self.pack is None:
            raise Error(f'the loader for --load-format {self.load_format} cannot pack: use the layout "dense"')
        if self.load_format != "dummy" and not get_layerwise_info(layer).load_numel:
            raise Error(
                f"no weights were loaded for {self.path}. Either the checkpoint lacks them, or vLLM's code for this "
                'model does not use the layer\'s weight loader, and then it runs only with the layout "dense"'
            )
        for name in self.weights_of(layer):
            self.pack(layer, name)


@register_weight_loader_v2_supported_method
class WelterLinearMethod(_Method, LinearMethodBase):
    """The weight is on the meta device until all its parts are at hand, and is then in BF16 only for a moment."""

    uses_meta_device = True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            UnquantizedLinearMethod().create_weights(layer, *args, **kwargs)
        initialize_online_processing(layer)

    def weights_of(self, layer: Any) -> dict[str, Weight]:
        return {"weight": Weight(layer.weight.shape, paired=bool(self.swiglu))}

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        width = layer.welter_shapes["weight"][0] // (2 if self.swiglu else 1)
        return ops.linear(x, layer.weight_handle, bias, width, bool(self.swiglu))


class WelterVocabularyMethod(_Method, QuantizeMethodBase):
    """An embedding or a head. It gets a slab of its own, since vLLM may discard a draft model's for the target's."""

    uses_meta_device = False

    def __init__(self, load_format: str, may_be_tied: bool) -> None:
        super().__init__(load_format)
        self.may_be_tied = may_be_tied

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        UnquantizedEmbeddingMethod().create_weights(layer, *args, **kwargs)

    def weights_of(self, layer: Any) -> dict[str, Weight]:
        return {"weight": Weight(layer.weight.shape, is_multiplied=isinstance(layer, ParallelLMHead), is_table=True)}

    def process_weights_after_loading(self, layer: Any) -> None:
        """Models tie their tables in many ways, so the loader packs them together, once the whole model is loaded."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, layer.weight_handle, bias, layer.num_embeddings_per_partition, False)

    def embedding(self, layer: Any, rows: Tensor) -> Tensor:
        return ops.gather_rows(rows, layer.weight_handle, layer.embedding_dim)


class WelterExpertsMethod(_Method, OnlineMoEMethodBase):
    """This rank's experts, as two stacks. vLLM routes the tokens, runs any shared expert and sums over ranks."""

    uses_meta_device = True
    supports_eplb = False  # Balancing copies single experts between ranks.
    moe_kernel: Any

    def __init__(self, moe: Any, load_format: str, mode: str, device_type: str) -> None:
        _Method.__init__(self, load_format)
        OnlineMoEMethodBase.__init__(self, moe)
        self._mode, self._device_type = mode, device_type

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        patches.catch_whole_writes(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return FusedMoEQuantConfig.make()

    def weights_of(self, layer: Any) -> dict[str, Weight]:
        if experts.has_plain_swiglu(layer):
            self.swiglu = rounding.in_experts(self._mode, self._device_type)
        return {
            "w13_weight": Weight(layer.w13_weight.shape, paired=bool(self.swiglu), forced=True),
            "w2_weight": Weight(layer.w2_weight.shape, forced=True),
        }

    def process_weights_after_loading(self, layer: Any) -> None:
        if get_layerwise_info(layer).load_numel:  # New values have come, and some all-to-all backends pad them.
            self._zero_padding(layer)
        super().process_weights_after_loading(layer)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = experts.make_kernel(layer, self.moe_quant_config, bool(self.swiglu), self._mode == "auto")

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_local = isinstance(self.moe_kernel.prepare_finalize, MoEPrepareAndFinalizeNoDPEPModular)
        if not is_local or layer.apply_router_weight_on_input:
            return super().apply(layer, x, topk_weights, topk_ids, *args, **kwargs)
        # No token leaves this rank, so the modular kernel would only add a copy of the result, which interrupts PDL.
        choices = experts.local_choices(topk_ids, layer.expert_map)
        return self.moe_kernel.fused_experts.run(x, choices, topk_weights)
