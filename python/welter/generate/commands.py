"""`welter generate` and `welter chat`: text from a bundle, and what it cost."""

import argparse
import functools
import json
import resource
import sys
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from welter import Error, _core
from welter._hub import is_repository_name
from welter._methods import other_quantization
from welter.generate.decoder import cache_argument
from welter.generate.loop import generate, may_use_own_loop
from welter.generate.transcript import Transcript
from welter.integrations.transformers.cache import PackedCache
from welter.torch.loading import WelterConfig
from welter.torch.models import weight_bytes

_Conversation = list[dict[str, str]]
_CHAT_HELP = """/clear  Start the conversation again
/help   Show these commands
/exit   End, as Ctrl-D does"""


def run(arguments: argparse.Namespace) -> None:
    tokenizer = _load_tokenizer(arguments.bundle)
    if not arguments.raw and (tokenizer.chat_template or arguments.system is not None):
        turns = ({"role": "user", "content": prompt} for prompt in arguments.prompt)
        prompts = _tokenize_chats(tokenizer, [[*_opening(arguments), turn] for turn in turns])
    else:
        prompts = _tokenize(tokenizer, arguments.prompt, add_special_tokens=True)
    model = _load_model(arguments, tokenizer)
    if _may_compile(arguments, model):
        _answer(model, tokenizer, prompts, arguments, shown=False, max_time=0.0)  # Keeps compiling out of the figures.

    torch.manual_seed(arguments.seed)
    cache = _packed_cache(arguments, model)
    transcript = _answer(model, tokenizer, prompts, arguments, shown=not arguments.json, cache=cache)
    figures = _figures(model, transcript)
    if cache is not None:
        used, entries = cache.pool_entries()
        figures["kv_cache"] = {"bytes": cache.nbytes, "pool_entries_used": used, "pool_entries": entries}
    if arguments.json:
        print(json.dumps({"texts": transcript.texts(), "tokens": transcript.tokens, **figures}))
    else:
        print(_describe(figures))


def chat(arguments: argparse.Namespace) -> None:
    tokenizer = _load_tokenizer(arguments.bundle)
    conversation = _opening(arguments)
    _tokenize_chats(tokenizer, [[*conversation, {"role": "user", "content": "Hello"}]])  # Refuses before a long load.
    model = _load_model(arguments, tokenizer)
    _may_compile(arguments, model)
    torch.manual_seed(arguments.seed)
    is_typed = sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401  It gives `input` editing and a history.

        print(_CHAT_HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if is_typed else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/help":
            print(_CHAT_HELP, file=sys.stderr)
        elif line == "/clear":
            conversation = _opening(arguments)
        elif line:
            asked = [*conversation, {"role": "user", "content": line}]
            try:
                prompts, cache = _tokenize_chats(tokenizer, [asked]), _packed_cache(arguments, model)
                transcript = _answer(model, tokenizer, prompts, arguments, shown=True, cache=cache)
            except Error as error:
                if not is_typed:
                    raise
                print(f"welter: {error}; /clear starts again", file=sys.stderr)
            else:
                conversation = [*asked, {"role": "assistant", "content": transcript.texts()[0]}]


def _answer(
    model: Any,
    tokenizer: Any,
    prompts: Any,
    arguments: argparse.Namespace,
    shown: bool,
    cache: Any = None,
    **options: Any,
) -> Transcript:
    batch, length = prompts.input_ids.shape
    transcript = Transcript(tokenizer, _stop_tokens(model, tokenizer), batch, shown)
    if cache is not None:
        options[cache_argument(model)] = cache
    # With --exact the model may hold no packed weight that would tell `wt.generate` so, as when it is FP32.
    run = model.generate if arguments.exact else functools.partial(generate, model, compile=arguments.compile)
    run(
        prompts.input_ids.to(model.device),
        attention_mask=prompts.attention_mask.to(model.device),
        max_new_tokens=_room_for_new_tokens(model.config, length, arguments.max_new_tokens),
        streamer=transcript,
        **options,
    )
    return transcript


def _packed_cache(arguments: argparse.Namespace, model: Any) -> Any:
    if arguments.kv_cache == "bf16":
        return None
    return PackedCache(config=model.config, fused=False if arguments.exact else None)


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() and _core.built_with_cuda() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Error(f"there is no device {name}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return device


def _load_tokenizer(path: str) -> Any:
    if not is_repository_name(path) and not Path(path, "config.json").is_file():
        cause = "it is not a model folder with a config.json" if Path(path).exists() else "no such folder"
        raise Error(f"{path}: {cause}")
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # Masked out, so any token will do.
    return tokenizer


def _load_model(arguments: argparse.Namespace, tokenizer: Any) -> Any:
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    options = WelterConfig(
        arguments.layout,
        arguments.exact,
        merge=not arguments.exact,
        memory=arguments.memory,
        plan=arguments.plan,
        decode_ahead=arguments.decode_ahead,
        base=arguments.base,
        offload=arguments.offload,
    )
    loading = {"device_map": _choose_device(arguments.device), "quantization_config": options}
    if other := other_quantization(getattr(AutoConfig.from_pretrained(arguments.bundle), "quantization_config", None)):
        asked = arguments.memory, arguments.offload, arguments.plan, arguments.decode_ahead, arguments.base
        if arguments.layout != "auto" or any(asked):
            flags = "--base, --layout, --memory, --offload, --plan and --decode-ahead"
            raise Error(f"{flags} are for BF16 models, and this one is quantised with {other.get('quant_method')!r}")
        del loading["quantization_config"]
    model = AutoModelForCausalLM.from_pretrained(arguments.bundle, **loading)
    model.generation_config = _generation_config(arguments, model, tokenizer)
    return model


def _generation_config(arguments: argparse.Namespace, model: Any, tokenizer: Any) -> Any:
    """The flags, over the model's own settings if asked for, and otherwise over greedy decoding."""
    config = model.generation_config if arguments.model_defaults else GenerationConfig()
    given = {"temperature": arguments.temperature, "top_k": arguments.top_k, "top_p": arguments.top_p}
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("temperature") == 0:
        given = {"do_sample": False, "temperature": None, "top_k": None, "top_p": None}
    elif given:  # Left to itself, transformers keeps the 50 likeliest tokens.
        given = {"do_sample": True} | ({} if arguments.model_defaults else {"top_k": 0}) | given
    one_streamed_text = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
    tokens = {"eos_token_id": sorted(_stop_tokens(model, tokenizer)) or None, "pad_token_id": tokenizer.pad_token_id}
    config.update(**given, **one_streamed_text, **tokens, max_length=None)
    return config


def _opening(arguments: argparse.Namespace) -> _Conversation:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def _tokenize_chats(tokenizer: Any, conversations: list[_Conversation]) -> Any:
    if not tokenizer.chat_template:
        raise Error("this model has no chat template, which a conversation and --system need")
    try:
        texts = tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise Error(f"the model's chat template refuses this conversation: {error}") from error
    return _tokenize(tokenizer, texts, add_special_tokens=False)


def _tokenize(tokenizer: Any, prompts: list[str], add_special_tokens: bool) -> Any:
    batch = tokenizer(
        prompts, add_special_tokens=add_special_tokens, padding=True, return_attention_mask=True, return_tensors="pt"
    )
    if not batch.attention_mask.any(dim=1).all():
        raise Error("a prompt is empty, and this model has no token to start from")
    return batch


def _room_for_new_tokens(config: Any, prompt_length: int, wanted: int) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if context is None or context < 0:
        return wanted
    if prompt_length >= context:
        raise Error(f"the prompt has {prompt_length} tokens, and the model's context holds {context}")
    return min(wanted, context - prompt_length)


def _may_compile(arguments: argparse.Namespace, model: Any) -> bool:
    """Whether the decode step will be compiled. If so this says it, since the first time takes a while."""
    is_wanted = arguments.compile is not False and not arguments.exact and arguments.kv_cache == "bf16"
    may = is_wanted and may_use_own_loop(model, arguments.compile)
    if may:
        print("Compiling the decode step, which is cached for next time (--no-compile skips it)", file=sys.stderr)
    return may


def _stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    configured = model.generation_config.eos_token_id
    return {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id} - {None}


def _figures(model: Any, transcript: Transcript) -> dict[str, Any]:
    device, times = model.device, transcript.times
    new_tokens = sum(map(len, transcript.tokens))
    later_tokens = new_tokens - len(transcript.tokens)
    is_gpu = device.type == "cuda"
    host_peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else "CPU",
        "new_tokens": new_tokens,
        "first_token_seconds": times[1] - times[0],
        "tokens_per_second": later_tokens / (times[-1] - times[1]) if later_tokens else None,
        "weight_bytes": weight_bytes(model),
        "original_weight_bytes": sum(weight.numel() * weight.dtype.itemsize for weight in model.parameters()),
        "peak_memory_bytes": torch.cuda.max_memory_allocated(device) if is_gpu else host_peak_bytes,
    }


def _describe(figures: dict[str, Any]) -> str:
    rate = f", then {figures['tokens_per_second']:.1f} tokens/s" if figures["tokens_per_second"] else ""
    packed, original = figures["weight_bytes"], figures["original_weight_bytes"]
    cache = ""
    if kv := figures.get("kv_cache"):
        pool = f"{kv['pool_entries_used']} of {kv['pool_entries']} pool entries"
        cache = f"KV cache {kv['bytes'] / 1e6:,.1f} MB ({pool}), "
    return (
        f"{figures['new_tokens']} tokens on {figures['device']}: "
        f"the first in {figures['first_token_seconds']:.2f} s{rate}\n"
        f"Memory: weights {packed / 1e6:,.1f} MB ({packed / original:.1%} of {original / 1e6:,.1f} MB), "
        f"{cache}peak {figures['peak_memory_bytes'] / 1e6:,.1f} MB"
    )
