"""A generation loop with nothing between steps. `model.generate` spends longer in Python than a GPU does on a token."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer

from welter.torch._plans import decoding_ahead, is_set_to_decode_ahead


class Decoder:
    """Continues a batch of left-padded prompts. On one GPU, each step is the replay of one CUDA graph."""

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        prompts: Tensor,
        attention_mask: Tensor,
        max_new_tokens: int,
        temperature: float = 0.0,
        compile: bool = False,
    ) -> None:
        self._model, self._prompts, self._temperature = model, prompts, temperature
        self._max_new_tokens = max_new_tokens
        batch, prompt_length = prompts.shape
        # Attention kernels want the mask's rows aligned. Two steps are run before the graph is captured.
        capacity = -(-(prompt_length + max(max_new_tokens, 2)) // 16) * 16
        self._cache = _static_cache(model.config, capacity)
        self._mask = torch.ones(batch, capacity, dtype=torch.bool, device=prompts.device)
        self._mask[:, :prompt_length] = attention_mask
        self._tokens = prompts.new_zeros(batch, 1)
        self._positions = prompts.new_zeros(batch, 1)

        self._graph: torch.cuda.CUDAGraph | None = None
        self._next_tokens = torch.compile(self._predict, dynamic=False) if compile else self._predict
        if prompts.is_cuda and len(set(getattr(model, "hf_device_map", {}).values())) <= 1:
            self._capture()

    @torch.no_grad()
    def __iter__(self) -> Iterator[list[int]]:
        """Yields the next token of every prompt, `max_new_tokens` times."""
        self._prefill()
        for produced in range(1, self._max_new_tokens + 1):
            tokens = self._tokens.flatten().tolist()
            more = produced < self._max_new_tokens
            if more and self._graph:
                self._graph.replay()  # Runs while the caller deals with these tokens.
            yield tokens
            if more and not self._graph:
                self._step()

    def _predict(self, tokens: Tensor, positions: Tensor) -> Tensor:
        output = self._model(
            tokens, attention_mask=self._mask, position_ids=positions, past_key_values=self._cache, logits_to_keep=1
        )
        scores = output.logits[:, -1:].float()
        if self._temperature > 0:  # The Gumbel trick samples without waiting for the GPU.
            scores = scores / self._temperature - torch.empty_like(scores).exponential_().log()
        return scores.argmax(dim=-1)

    def _prefill(self) -> None:
        self._cache.reset()
        positions = (self._mask[:, : self._prompts.shape[1]].cumsum(dim=1) - 1).clamp(min=0)
        self._tokens.copy_(self._predict(self._prompts, positions))
        self._positions.copy_(positions[:, -1:] + 1)

    def _step(self) -> None:
        # The hooks that would mark the pass do nothing in compiled code.
        with decoding_ahead(self._model) if is_set_to_decode_ahead(self._model) else contextlib.nullcontext():
            self._tokens.copy_(self._next_tokens(self._tokens, self._positions))
        self._positions += 1

    def _capture(self) -> None:
        with torch.cuda.device(self._prompts.device):
            self._prefill()
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):  # Compilation and lazy set-up cannot be captured.
                    self._step()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._step()


def _static_cache(config: Any, capacity: int) -> Any:
    cache = StaticCache(config=config, max_cache_len=capacity)
    # A sliding layer branches in Python on how full it is, which a graph would freeze. The mask alone does as well.
    cache.layers = [StaticLayer(capacity) if getattr(layer, "is_sliding", False) else layer for layer in cache.layers]
    return cache
