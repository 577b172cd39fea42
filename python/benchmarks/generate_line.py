"""Times whole calls of `welter.torch.generate` and of `model.generate`, on a Llama with `gaussian` weights.

A call's time has everything in it but the first compilation: the prompt, the capture of the graph, and each token.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

import welter.torch as wt
from harness import Row, Stopwatch, report, save
from llama import build, convert, llama_config

PROMPT_TOKENS = 16


def time_call(call: Callable[..., torch.Tensor], new_tokens: int) -> Row:
    stopwatch = Stopwatch()
    began = time.perf_counter()
    call(max_new_tokens=new_tokens, eos_token_id=None, streamer=stopwatch).cpu()
    seconds = time.perf_counter() - began
    steps = [later - earlier for earlier, later in pairwise(stopwatch.times[1:])]
    return {
        "new_tokens": new_tokens,
        "tokens_per_second": round(new_tokens / seconds, 1),
        "first_token_ms": round(1000 * (stopwatch.times[1] - began), 1),
        "step_ms": round(1000 * statistics.median(steps), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["bf16", "bf16-merged", "palette-merged", "palette", "huffman-merged"]
    parser.add_argument("--models", nargs="+", choices=names, default=names[:4])
    parser.add_argument("--eager", nargs="*", choices=names, default=["bf16", "palette"], help="for `model.generate`")
    parser.add_argument("--shape", choices=["8b", "tiny"], default="8b")
    parser.add_argument("--new-tokens", type=int, default=496)
    parser.add_argument("--eager-tokens", type=int, default=128, help="fewer, since its rate does not change")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()

    rows: list[Row] = []
    config = llama_config(arguments.shape)
    prompt = torch.randint(config.vocab_size, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    prompt = prompt.to(arguments.device)
    for name in arguments.models:
        model = build(config, arguments.device, partial(finish, name))
        calls = {"wt.generate": partial(wt.generate, model, prompt, compile=arguments.compile)}
        if name in arguments.eager:
            calls["model.generate"] = partial(model.generate, prompt)
        for line, call in calls.items():
            is_ours = line == "wt.generate"
            new_tokens, repeats = (arguments.new_tokens, arguments.repeats) if is_ours else (arguments.eager_tokens, 1)
            began = time.perf_counter()
            call(max_new_tokens=new_tokens, max_time=0.0)  # Compiles for that length, and stops.
            first_call_seconds = round(time.perf_counter() - began, 1)
            samples = [time_call(call, new_tokens) for _ in range(repeats)]
            figures = {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}
            rates = [sample["tokens_per_second"] for sample in samples]
            report(rows, {"model": name, "line": line, **figures, "samples": rates, "first_call_s": first_call_seconds})
            save(rows, arguments.output)
        del model, calls, call


def finish(name: str, part: torch.nn.Module) -> None:
    if name == "palette":
        if any(weight.dim() == 2 for weight in part.parameters()):
            wt.compress(part, exact=False)
    else:
        convert(name if name.startswith("bf16") else name.removesuffix("-merged"), part)


if __name__ == "__main__":
    main()
