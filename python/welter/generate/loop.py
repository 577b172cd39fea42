"""`model.generate` at the speed of the products: transformers prepares the call, and Welter runs its loop."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerationMode

from welter.generate.attention import GROUPED_ATTENTION
from welter.generate.decoder import Decoder, static_layer_count
from welter.torch.merge import has_plain_forward
from welter.torch.plans import is_set_to_decode_ahead
from welter.torch.sharding import is_sharded
from welter.torch.tensor import PackedTensor

_CACHE_INPUTS = ("cache", "past_key_values")
_KNOWN_INPUTS = {*_CACHE_INPUTS, "attention_mask", "position_ids", "logits_to_keep", "use_cache"}
_OWN_LOOP_ARGUMENTS = (*_CACHE_INPUTS, "assistant_model", "custom_generate", "synced_gpus")


class _NeedsItsOwnLoop(Exception):
    """The prepared call asks for more than the next token of a text."""


def generate(model: Any, inputs: Tensor | None = None, *, compile: bool | None = None, **options: Any) -> Any:
    """Takes and returns what `model.generate` does, and on a GPU replays each step as one CUDA graph.

    The model need not be packed, and is left as it is. What a graph cannot do (beam search, images, state-space
    layers, several devices and so on) goes to `model.generate`.

    Args:
        compile: Whether to compile a layer for the step. By default, on a GPU unless the model is `exact`.
    """
    if not _has_a_plain_step(model) or any(options.get(name) is not None for name in _OWN_LOOP_ARGUMENTS):
        return model.generate(inputs=inputs, **options)
    streamer = options.pop("streamer", None)
    packed = (weight for weight in model.parameters() if isinstance(weight, PackedTensor))
    exact = any(weight._storage.packing.mode == "exact" for weight in packed)
    wants_compiling = model.device.type == "cuda" and not exact if compile is None else compile

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Tensor:
        if not _is_a_plain_call(model, generation_config, rest):
            raise _NeedsItsOwnLoop
        if streamer is not None:
            streamer.put(input_ids.cpu())
        prompts, mask = input_ids.to(model.device), rest.get("attention_mask")
        mask = torch.ones_like(prompts) if mask is None else mask.to(model.device)
        positions = rest["position_ids"].to(model.device)
        decoder = Decoder(model, prompts, mask, positions, generation_config.max_length, wants_compiling, exact)
        texts = _continue(decoder, prompts, logits_processor, stopping_criteria, generation_config, streamer)
        if streamer is not None:
            streamer.end()
        return texts.to(input_ids.device)

    try:
        return model.generate(inputs=inputs, custom_generate=loop, **options)
    except _NeedsItsOwnLoop:
        return model.generate(inputs=inputs, streamer=streamer, **options)


def _has_a_plain_step(model: Any) -> bool:
    if hasattr(model, "get_base_model"):  # PEFT's wrapper.
        if model.active_peft_config.is_prompt_learning:
            return False
        model = model.get_base_model()
    if type(model).generate is not GenerationMixin.generate or not static_layer_count(model):
        return False
    if model.device.type not in ("cpu", "cuda"):
        return False
    is_whole_here = all(weight.device == model.device and not is_sharded(weight) for weight in model.parameters())
    # accelerate's hooks, among others, put a `forward` of their own on a module.
    return is_whole_here and all(has_plain_forward(module) for module in model.modules() if "forward" in vars(module))


def _is_a_plain_call(model: Any, config: Any, inputs: dict[str, Any]) -> bool:
    # A graph would run a hook only as it is captured.
    modules = list(model.modules())[is_set_to_decode_ahead(model) :]
    positions = inputs.get("position_ids")
    return (
        config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        and config.use_cache
        and config.cache_implementation in (None, "dynamic", "static", "hybrid")
        and not (config.return_dict_in_generate or config.prefill_chunk_size or config.guidance_scale)
        and model.config._attn_implementation in ("sdpa", "eager", GROUPED_ATTENTION)
        and {name for name, value in inputs.items() if value is not None} <= _KNOWN_INPUTS
        and (positions is not None and positions.dim() == 2)
        and not any(module._forward_pre_hooks or module._forward_hooks for module in modules)
    )


def _continue(decoder: Decoder, texts: Tensor, process: Any, criteria: Any, config: Any, streamer: Any) -> Tensor:
    pads_ended_texts = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    padding = config._pad_token_tensor.to(texts.device) if pads_ended_texts else None
    has_ended = torch.zeros(len(texts), dtype=torch.bool, device=texts.device)
    while True:
        scores = process(texts, decoder.logits.to(torch.float32, copy=True))
        tokens = scores.softmax(dim=-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(dim=-1)
        if padding is not None:
            tokens = torch.where(has_ended, padding, tokens)
        texts = torch.cat([texts, tokens[:, None]], dim=1)
        has_ended = has_ended | criteria(texts, None)

        tokens_here, has_ended_here = (values.to("cpu", non_blocking=True) for values in (tokens, has_ended))
        has_room = texts.shape[1] < config.max_length
        if texts.is_cuda:
            # The next step is queued before we learn whether it is needed, so the GPU never waits for Python.
            copied = torch.cuda.current_stream(texts.device).record_event()
            if has_room:
                decoder.advance(tokens)
            copied.synchronize()
        if streamer is not None:
            streamer.put(tokens_here)
        if has_ended_here.all() or not has_room:
            return texts
        if not texts.is_cuda:
            decoder.advance(tokens)
