"""`welter generate`: text from a bundle, and what it cost."""

import argparse
import json
import os
import re
import resource
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

import welter.torch as wt
from welter import Error, _core
from welter._hub import is_repository_name
from welter.torch._attention import group_attention
from welter.torch._decoding import Decoder

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: argparse.Namespace) -> None:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()

    device = _choose_device(arguments.device)
    model, tokenizer = _load(arguments, device)
    prompts = _tokenize(tokenizer, arguments.prompt, arguments.raw).to(device)
    max_new_tokens = _room_for_new_tokens(model.config, prompts.input_ids.shape[1], arguments.max_new_tokens)
    compile = _should_compile(arguments, device)
    if compile:
        print("Compiling the decode step, which is cached for next time (--no-compile skips it)", file=sys.stderr)
    decoder = Decoder(model, prompts.input_ids, prompts.attention_mask, max_new_tokens, arguments.temperature, compile)

    torch.manual_seed(arguments.seed)
    transcript = _Transcript(tokenizer, _stop_tokens(model, tokenizer), len(arguments.prompt), not arguments.json)
    times = [time.perf_counter()]
    for tokens in decoder:
        times.append(time.perf_counter())
        if transcript.add(tokens):
            break
    transcript.finish()

    figures = _figures(model, device, transcript, times)
    if arguments.json:
        print(json.dumps({"texts": transcript.texts(), "tokens": transcript.tokens, **figures}))
    else:
        print(_describe(figures))


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() and _core.built_with_cuda() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Error(f"there is no device {name}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return device


def _load(arguments: argparse.Namespace, device: torch.device) -> tuple[Any, Any]:
    path = arguments.bundle
    if not is_repository_name(path) and not Path(path, "config.json").is_file():
        cause = "it is not a model folder with a config.json" if Path(path).exists() else "no such folder"
        raise Error(f"{path}: {cause}")
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    options = wt.WelterConfig(
        arguments.layout,
        arguments.exact,
        merge=not arguments.exact,
        memory=arguments.memory,
        plan=arguments.plan,
        decode_ahead=arguments.decode_ahead,
    )
    model = AutoModelForCausalLM.from_pretrained(path, device_map=device, quantization_config=options)
    if not arguments.exact:
        group_attention(model)
    return model, tokenizer


def _tokenize(tokenizer: Any, prompts: list[str], raw: bool) -> Any:
    is_chat = bool(tokenizer.chat_template) and not raw
    if is_chat:
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # Masked out, so any token will do.
    batch = tokenizer(prompts, add_special_tokens=not is_chat, padding=True, return_tensors="pt")
    if not batch.attention_mask.any(dim=1).all():
        raise Error("a prompt is empty, and this model has no token to start from")
    return batch


def _room_for_new_tokens(config: Any, prompt_length: int, wanted: int) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context is not None and prompt_length >= context:
        raise Error(f"the prompt has {prompt_length} tokens, and the model's context holds {context}")
    return wanted if context is None else min(wanted, context - prompt_length)


def _should_compile(arguments: argparse.Namespace, device: torch.device) -> bool:
    if arguments.compile is not None:
        return arguments.compile
    # Compiled norms round differently, and Triton builds its launchers with the machine's C compiler.
    return device.type == "cuda" and not arguments.exact and bool(shutil.which(os.environ.get("CC", "gcc")))


def _stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}


class _Transcript:
    """Each prompt's tokens up to its stop token. If `shown`, prints the first text as it grows and the rest last."""

    def __init__(self, tokenizer: Any, stop_tokens: set[int], prompt_count: int, shown: bool) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(prompt_count)]
        self._tokenizer, self._stop_tokens, self._shown = tokenizer, stop_tokens, shown
        self._open = set(range(prompt_count))
        self._context_start = self._printed_tokens = 0

    def add(self, tokens: list[int]) -> bool:
        """Returns whether every text has ended."""
        for row in sorted(self._open):
            self.tokens[row].append(tokens[row])
            if tokens[row] in self._stop_tokens:
                self._open.remove(row)
        if self._shown:
            self._print_new_text(final=False)
        return not self._open

    def finish(self) -> None:
        if self._shown:
            self._print_new_text(final=True)
            print(*(f"\n\n{_as_plain_text(text)}" for text in self.texts()[1:]), sep="", end="\n\n")

    def texts(self) -> list[str]:
        return [self._decode(tokens) for tokens in self.tokens]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _print_new_text(self, final: bool) -> None:
        # How a token reads depends on the one before, and a character may span several.
        tokens = self.tokens[0]
        before = self._decode(tokens[self._context_start : self._printed_tokens])
        text = self._decode(tokens[self._context_start :])[len(before) :]
        if text and (final or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            print(_as_plain_text(text), end="", flush=True)
            self._context_start, self._printed_tokens = self._printed_tokens, len(tokens)


def _as_plain_text(text: str) -> str:
    """A model can write terminal escapes as well as anything else."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _figures(model: Any, device: torch.device, transcript: _Transcript, times: list[float]) -> dict[str, Any]:
    new_tokens = sum(map(len, transcript.tokens))
    later_tokens = new_tokens - len(transcript.tokens)
    is_gpu = device.type == "cuda"
    host_peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else "CPU",
        "new_tokens": new_tokens,
        "first_token_seconds": times[1] - times[0],
        "tokens_per_second": later_tokens / (times[-1] - times[1]) if later_tokens else None,
        "weight_bytes": wt.weight_bytes(model),
        "original_weight_bytes": sum(weight.numel() * weight.dtype.itemsize for weight in model.parameters()),
        "peak_memory_bytes": torch.cuda.max_memory_allocated(device) if is_gpu else host_peak_bytes,
    }


def _describe(figures: dict[str, Any]) -> str:
    rate = f", then {figures['tokens_per_second']:.1f} tokens/s" if figures["tokens_per_second"] else ""
    packed, original = figures["weight_bytes"], figures["original_weight_bytes"]
    return (
        f"{figures['new_tokens']} tokens on {figures['device']}: "
        f"the first in {figures['first_token_seconds']:.2f} s{rate}\n"
        f"Memory: weights {packed / 1e6:,.1f} MB ({packed / original:.1%} of {original / 1e6:,.1f} MB), "
        f"peak {figures['peak_memory_bytes'] / 1e6:,.1f} MB"
    )
