"""`model.generate` at the speed of the products: transformers prepares the call, and Welter runs its loop."""

from typing import Any

import torch
from torch import Tensor

from welter.generate.decoder import Decoder
from welter.generate.known import knows_call, knows_model, knows_options


class _UnknownCall(Exception):
    """The prepared call is not one that Welter's loop is known to answer as transformers' does."""


def generate(model: Any, inputs: Tensor | None = None, *, compile: bool | None = None, **options: Any) -> Any:
    """Takes and returns what `model.generate` does, and on a GPU replays each step as one CUDA graph.

    The model need not be packed, and is left as it is. Welter's loop takes only the models and the settings for which
    it is known to differ from `model.generate` by no more than rounding. All others go to `model.generate`, and so does
    an `exact` model.

    Args:
        compile: Whether to compile a layer for the step, which by default is done on a GPU. A CPU has no graphs, so
            there Welter's loop runs only if this is true.
    """
    if not (may_use_own_loop(model, compile) and knows_options(options)):
        return model.generate(inputs=inputs, **options)
    streamer = options.pop("streamer", None)

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Tensor:
        if not knows_call(model, input_ids, generation_config, stopping_criteria.max_length):
            raise _UnknownCall
        if streamer is not None:
            streamer.put(input_ids.cpu())
        mask = torch.ones_like(input_ids) if rest.get("attention_mask") is None else rest["attention_mask"]
        mask, positions = mask.to(model.device), rest["position_ids"].to(model.device)
        decoder = Decoder(model, input_ids, mask, positions, stopping_criteria.max_length, compile is not False)
        texts = _continue(decoder, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        if streamer is not None:
            streamer.end()
        return texts

    try:
        return model.generate(inputs=inputs, custom_generate=loop, **options)
    except _UnknownCall:
        return model.generate(inputs=inputs, streamer=streamer, **options)


def may_use_own_loop(model: Any, compile: bool | None) -> bool:
    return (model.device.type == "cuda" or bool(compile)) and knows_model(model)


def _continue(decoder: Decoder, texts: Tensor, process: Any, criteria: Any, config: Any, streamer: Any) -> Tensor:
    pads_ended_texts = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    has_ended = torch.zeros(len(texts), dtype=torch.bool, device=texts.device)
    while True:
        scores = process(texts, decoder.logits.to(torch.float32, copy=True))
        tokens = scores.softmax(dim=-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(dim=-1)
        if pads_ended_texts:
            tokens = torch.where(has_ended, config._pad_token_tensor, tokens)
        texts = torch.cat([texts, tokens[:, None]], dim=1)
        has_ended = has_ended | criteria(texts, None)

        tokens_here, has_ended_here = (values.to("cpu", non_blocking=True) for values in (tokens, has_ended))
        runs_ahead = texts.is_cuda and texts.shape[1] < decoder.safe_length
        if texts.is_cuda:
            # The next step is queued before we learn whether it is needed, so the GPU never waits for Python.
            copied = torch.cuda.current_stream(texts.device).record_event()
            if runs_ahead:
                decoder.advance(tokens)
            copied.synchronize()
        if streamer is not None:
            streamer.put(tokens_here)
        if has_ended_here.all():
            return texts
        if not runs_ahead:
            decoder.advance(tokens)
