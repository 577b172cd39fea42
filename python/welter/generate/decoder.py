"""A model's decoding step with no Python in it. `model.generate` spends longer there than a GPU does on a token."""

import contextlib
import copy
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Iterator
from types import MethodType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GradientCheckpointingLayer, PreTrainedConfig
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from welter.generate.attention import group_attention
from welter.torch.plans import decoding_ahead, is_set_to_decode_ahead

# Attention reads the whole cache, filled or not, so it grows as the text does.
_MOST_TOKENS_AHEAD = 1024
_LEAST_CAPACITY = 256
_MOST_COMPILED_SHAPES = 256

_one_capture_at_a_time = threading.Lock()
_can_be_graphed: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


class Decoder:
    """Continues a batch of prompts, a token at a time. On a GPU, each step is the replay of one CUDA graph.

    `logits` are those of the next token. A graph holds addresses, and weights may move, so no graph outlives its
    decoder. A step is safe to take, needed or not, while the texts are shorter than `safe_length`.
    """

    def __init__(
        self, model: Any, prompts: Tensor, mask: Tensor, positions: Tensor, max_length: int, compile: bool
    ) -> None:
        self._model, self._twin, self._max_length, self._compile = model, model, max_length, compile
        self.safe_length = min(max_length, model.config.get_text_config().max_position_embeddings + 1)
        self._length = prompts.shape[1]
        capacity = self._capacity()
        # A sliding layer branches in Python on how full it is, which a graph would freeze. The mask keeps the window.
        self._cache = _Cache(layers=[StaticLayer(capacity) for _ in DynamicCache(config=model.config).layers])
        self._mask = F.pad(mask.bool(), (0, capacity - self._length), value=True)
        self._tokens = prompts[:, -1:].clone()
        self._positions = positions[:, -1:].expand_as(self._tokens) + 1
        self._graph: torch.cuda.CUDAGraph | None = None
        self.logits = self._forward(model, prompts, positions)
        if self._length + 1 < max_length:
            self._prepare()

    def advance(self, tokens: Tensor) -> None:
        """Appends a token to each text, without waiting for the GPU."""
        if self._length == self._mask.shape[1]:
            self._grow()
        self._tokens.copy_(tokens[:, None])
        self._length += 1
        if self._graph is None:
            self.logits = self._step()
        else:
            self._graph.replay()
            self.logits = self._graph_logits

    def _capacity(self) -> int:
        """The tokens that the cache should hold. Each size is compiled, so there are four between powers of two."""
        needed = max(min(self._max_length, self._length + _MOST_TOKENS_AHEAD), self._length + 1)
        step = max(_LEAST_CAPACITY, 1 << needed.bit_length() >> 3)
        return -(-needed // step) * step

    def _grow(self) -> None:
        added = self._capacity() - self._mask.shape[1]
        self._mask = F.pad(self._mask, (0, added), value=True)
        for layer in self._filled_layers():
            layer.keys, layer.values = F.pad(layer.keys, (0, 0, 0, added)), F.pad(layer.values, (0, 0, 0, added))
            layer.max_cache_len += added
        self._prepare()

    def _filled_layers(self) -> Iterator[Any]:
        return (layer for layer in self._cache.layers if layer.is_initialized)

    def _forward(self, model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        inputs = {cache_argument(model): self._cache, "attention_mask": self._mask, "position_ids": positions}
        return model(tokens, **inputs, logits_to_keep=1, use_cache=True, return_dict=True).logits[:, -1]

    def _step(self) -> Tensor:
        with decoding_ahead(self._model) if is_set_to_decode_ahead(self._model) else contextlib.nullcontext():
            logits = self._forward(self._twin, self._tokens, self._positions)
        self._positions += 1
        return logits

    def _rehearse(self) -> None:
        """Runs a step and takes it back. The next one overwrites the keys and values that it leaves."""
        positions = self._positions.clone()
        try:
            self._step()
        finally:
            self._positions.copy_(positions)
            for layer in self._filled_layers():
                layer.cumulative_length.fill_(self._length)

    def _prepare(self) -> None:
        self._graph = None
        self._twin = self._new_twin()
        if self._tokens.is_cuda and self._model not in _can_be_graphed:
            with _HostWatcher() as watcher:
                self._rehearse()
            _can_be_graphed[self._model] = not watcher.saw_the_host
        if not (self._tokens.is_cuda and _can_be_graphed[self._model]):
            if self._compile:
                self._warm_up()
            return
        with _one_capture_at_a_time, torch.cuda.device(self._tokens.device):
            stream = _capture_stream(self._tokens.device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._warm_up()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._graph_logits = self._step()
            self._graph = graph

    def _warm_up(self) -> None:
        """Runs a step before the capture, since compiling and lazy set-up cannot be captured."""
        if self._compile:
            try:
                _compile_layers(self._twin, self._cache)
                limits = {"recompile_limit": _MOST_COMPILED_SHAPES, "accumulated_recompile_limit": 1 << 16}
                with torch._dynamo.config.patch(limits):
                    return self._rehearse()
            except Exception as error:  # The model's own code and a compiler run here. A real fault comes again below.
                cause = str(error).strip().partition("\n")[0]
                warnings.warn(f"generating without compiling, which is slower: {cause}", stacklevel=2)
                self._twin, self._compile = self._new_twin(), False
        self._rehearse()

    def _new_twin(self) -> Any:
        configs: dict[int, Any] = {}
        twin = _twin_of(self._model, configs)
        group_attention(twin)
        for module in twin.modules():
            if implementation := vars(module).get("fastest_implementation"):
                module.config._experts_implementation_internal = implementation
        for config in configs.values():  # As in `model.generate`: on most GPUs a grouped product waits for the host.
            if self._tokens.is_cuda and getattr(config, "_experts_implementation", None) in ("grouped_mm", "auto"):
                config._experts_implementation_internal = "batched_mm"
        return twin


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All graphs are captured on one stream, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def cache_argument(model: Any) -> str:
    """The name by which `model` takes a cache, which later releases of transformers have changed."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def _twin_of(module: Any, configs: dict[int, Any]) -> Any:
    """Copies the modules and configurations, but not the tensors. Changing them leaves the caller's model alone."""
    if isinstance(module, nn.Linear):  # Merged projections know each other by identity.
        return module
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    if "forward" in vars(module):  # It is the parent of merged projections.
        twin.forward = MethodType(module.forward.__func__, twin)
    twin.__dict__["_modules"] = {
        name: None if child is None else _twin_of(child, configs) for name, child in module._modules.items()
    }
    if isinstance(config := module.__dict__.get("config"), PreTrainedConfig):
        twin.__dict__["config"] = copy.deepcopy(config, configs)
    return twin


def _compile_layers(twin: Any, cache: Any) -> None:
    """Compiles one layer for all that are alike, which takes seconds where the whole model takes minutes."""
    for layer in cache.layers:
        if layer.is_initialized:  # transformers marks these tensors so that code is compiled for their addresses.
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
            layer.cumulative_length = layer.cumulative_length.detach()
    compiled = functools.cache(lambda forward: torch.compile(forward, dynamic=False))
    for layer in twin.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = functools.partial(compiled(type(layer).forward), layer)
            for module in layer.modules():
                index = module.__dict__.get("layer_idx")
                is_copy = module is not layer and not isinstance(module, nn.Linear)
                if is_copy and isinstance(index, int) and index < len(cache.layers):
                    module.layer_idx = _Place(cache.layers[index])


class _Place:
    """Stands in for a layer's index into the cache: code that read the number would be compiled for each layer."""

    def __init__(self, layer: StaticLayer) -> None:
        self.layer = layer

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError("this model's layers compute with their index")

    __eq__ = __bool__ = __index__ = _refuse


class _Cache(Cache):
    def update(self, keys: Tensor, values: Tensor, layer_idx: "int | _Place", *args: Any, **kwargs: Any) -> Any:
        layer = layer_idx.layer if isinstance(layer_idx, _Place) else self.layers[layer_idx]
        return layer.update(keys, values, *args, **kwargs)


class _HostWatcher(TorchDispatchMode):
    """Notes whether values pass between the host and the device, which a graph cannot replay."""

    saw_the_host = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        name = op.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            indices = [index for index in args[1] if index is not None]
            meets_host = any(index.dtype == torch.bool or index.device != args[0].device for index in indices)
        elif name in ("to", "_to_copy", "copy_"):
            meets_host = inputs[-1].device != result.device
        elif name == "lift_fresh":  # `torch.tensor(values, device=...)`
            meets_host = not result.is_cpu
        else:
            reads = name in ("item", "is_nonzero") or torch.Tag.data_dependent_output in op.tags
            meets_host = reads or (torch.Tag.dynamic_output_shape in op.tags and name != "one_hot")
        self.saw_the_host |= meets_host
        return result
