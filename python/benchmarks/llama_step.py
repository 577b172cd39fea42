"""The step that is timed on a Llama model, compiled and captured alike whatever its weights are."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, StaticLayer

import welter.torch as wt
from welter.generate.attention import GROUPED_ATTENTION

CACHE_TOKENS = 256
FIRST_POSITION = 64
SAMPLE_MILLISECONDS = 40
# Past this, layers take turns with the same keys and values, so that several models fit on the GPU. That is still
# dozens of times the L2, so the traffic is the same.
MAX_CACHE_BYTES = 2 << 30


def _run_layer(layer: nn.Module, hidden: Tensor, mask: Tensor | None, rotation: Any, cache: Any) -> Tensor:
    return layer(hidden, attention_mask=mask, position_embeddings=rotation, past_key_values=cache)


def _mask_and_rotation(rotary: nn.Module, hidden: Tensor, position: Tensor) -> tuple[Tensor, Any]:
    unseen = torch.arange(CACHE_TOKENS, device=hidden.device) > position
    mask = hidden.new_zeros(len(hidden), 1, 1, CACHE_TOKENS).masked_fill(unseen, -torch.inf)
    return mask, rotary(hidden, position)


def _last_normalised(norm: nn.Module, hidden: Tensor) -> Tensor:
    return norm(hidden[:, -1:])


def _advance(logits: Tensor, tokens: Tensor, position: Tensor) -> None:
    tokens[:, -1:] = logits.argmax(dim=-1)
    position += 1


class Step:
    """One forward pass through transformers' own modules, and the choice of the next token.

    With a `length` of 1 it decodes against a static cache. Otherwise it is a causal prefill that keeps no cache.
    Either all of it is compiled as one graph, which takes minutes, or one layer is compiled and used for all.
    """

    def __init__(self, model: Any, batch: int, length: int, compile: str, attention: str) -> None:
        config, device = model.config, model.device
        model.set_attn_implementation(GROUPED_ATTENTION if attention == "grouped" else "sdpa")
        torch.manual_seed(0)
        self.model = model
        self._prompt = torch.randint(config.vocab_size, (batch, length), device=device)
        self._tokens = self._prompt.clone()
        self._first_position = FIRST_POSITION + torch.arange(length, device=device)[None]
        self._position = self._first_position.clone()
        self._caches = _filled_caches(config, batch, device) if length == 1 else []
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0  # Each has a `Cache` to itself, so that nothing tells them apart.

        def compiled(function: Callable[..., Any], wanted: str) -> Callable[..., Any]:
            return torch.compile(function, dynamic=False, fullgraph=True) if compile == wanted else function

        self._run_layer, self._mask_and_rotation, self._last_normalised, self._advance = (
            compiled(function, "layer") for function in (_run_layer, _mask_and_rotation, _last_normalised, _advance)
        )
        self.run = compiled(self._run, "model")
        self.rewind()

    @property
    def cache_bytes(self) -> int:
        return sum(2 * keys.nbytes for keys in {cache.layers[0].keys for cache in self._caches})

    def rewind(self) -> None:
        """Makes room for CACHE_TOKENS - FIRST_POSITION more runs."""
        self._tokens.copy_(self._prompt)
        self._position.copy_(self._first_position)
        for cache in self._caches[: len(self.model.model.layers)]:
            cache.layers[0].cumulative_length.fill_(FIRST_POSITION)

    def _run(self) -> Tensor:
        body = self.model.model
        hidden = body.embed_tokens(self._tokens)
        if self._tokens.shape[1] == 1:
            mask, rotation = self._mask_and_rotation(body.rotary_emb, hidden, self._position)
        else:
            mask, rotation = None, body.rotary_emb(hidden, self._position)
        for index, layer in enumerate(body.layers):
            hidden = self._run_layer(layer, hidden, mask, rotation, self._caches[index] if self._caches else None)
        logits = self.model.lm_head(self._last_normalised(body.norm, hidden))
        self._advance(logits, self._tokens, self._position)
        return logits


def _filled_caches(config: Any, batch: int, device: torch.device) -> list[Cache]:
    like = torch.empty(batch, config.num_key_value_heads, 0, config.head_dim, dtype=torch.bfloat16, device=device)
    layers = [StaticLayer(CACHE_TOKENS) for _ in range(config.num_hidden_layers)]
    for index, layer in enumerate(layers):
        layer.lazy_initialization(like, like)
        distinct = max(1, MAX_CACHE_BYTES // (2 * layer.keys.nbytes))
        layer.keys, layer.values = layers[index % distinct].keys.normal_(), layers[index % distinct].values.normal_()
    return [Cache(layers=[layer]) for layer in layers]


class Replayer:
    """A step under the plan in use, captured in a CUDA graph if it is on a GPU, and the logits of its first replay."""

    def __init__(self, step: Step, pool: Any) -> None:
        self._step = step
        step.rewind()
        self._graph = torch.cuda.CUDAGraph() if self._run().is_cuda else None
        step.rewind()
        if self._graph is None:
            logits = self._run()
        else:
            with torch.cuda.graph(self._graph, pool):
                logits = self._run()
            self._graph.replay()
        self.logits = logits[:8].float().cpu()

    def _run(self) -> Tensor:
        with wt.decoding_ahead(self._step.model):
            return self._step.run()

    def replay(self) -> None:
        self._run() if self._graph is None else self._graph.replay()

    def milliseconds(self) -> float:
        """The mean of some runs in a row. One before them tells how many make a sample."""
        self._step.rewind()
        return self.time(max(1, min(round(SAMPLE_MILLISECONDS / self.time(1)), 100)))

    def time(self, replays: int) -> float:
        self._wait()
        start = time.perf_counter()
        for _ in range(replays):
            self.replay()
        self._wait()
        return 1000 * (time.perf_counter() - start) / replays

    def _wait(self) -> None:
        if self._graph is not None:
            torch.cuda.synchronize()
