"""vLLM's engine without HTTP, compiled and graphed: a decoding step, a prompt's first token, and a full load.

A step also gets the time for which the GPU is busy: where that is less, vLLM's own Python sets the pace. The full load
is all requests at once, with prompts of 100 to 1,000 tokens and answers of 50 to 450. A rollout, as in
reinforcement learning, is 24 prompts of 400 tokens with eight answers of 300 to 1,700 tokens each. With --speculate, a
"step" is the time for one token of each request. Other options go to vLLM.

A host's speed drifts by more than the contenders differ. Where it sets the pace, use --together and several --turns.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import contenders
from harness import Row, report, save
from turns import Turns

WINDOWS, WINDOW_STEPS, SETTLING_STEPS = 3, 24, 12
PROMPTS = 12  # Of each length. The first is not counted.
MOST_PROFILED_CONTEXT = 1024  # Longer prompts take seconds to read again, and their steps keep any GPU busy.
STEPS = SETTLING_STEPS + WINDOWS * WINDOW_STEPS + 1


class Gauges:
    """vLLM adds this to each of its workers."""

    model_runner: Any

    def weight_bytes(self) -> int:
        """On a CPU this misses the BF16 matrices, which vLLM hands to oneDNN."""
        from welter.torch import weight_bytes

        return weight_bytes(self.model_runner.get_model())

    def has_tuned_experts(self) -> bool | None:
        """Whether vLLM has tuned its Triton kernels for this GPU and these experts. None if there are no experts."""
        from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

        stacks = (each for name, each in self.model_runner.get_model().named_parameters() if name.endswith("w2_weight"))
        stack = next(stacks, None)
        if stack is None or not stack.is_cuda or stack.dtype != torch.bfloat16:
            return None
        return get_moe_configs(stack.shape[0], stack.shape[2], None) is not None

    def start_profile(self) -> None:
        torch.cuda.synchronize()
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def busy_seconds(self) -> float | None:
        """For each graph that was launched since `start_profile`. Kernels overlap under PDL, and count once."""
        torch.cuda.synchronize()
        self._profile.stop()
        events = self._profile.profiler.kineto_results.events()
        on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
        busy_ns = reached = 0
        for start, end in sorted((event.start_ns(), event.end_ns()) for event in on_gpu):
            busy_ns, reached = busy_ns + max(end - max(start, reached), 0), max(end, reached)
        graphs = sum(event.name().startswith("cudaGraphLaunch") for event in events)
        return busy_ns / graphs / 1e9 if graphs else None


class Engine:
    def __init__(self, options: list[str]) -> None:
        from vllm import EngineArgs, LLMEngine
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        own = ["--skip-tokenizer-init", "--disable-log-stats", "--worker-extension-cls=engine.Gauges", "--model"]
        parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([*own, *options])
        self._engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parsed))
        self._config, self._random, self._names = self._engine.vllm_config, random.Random(0), itertools.count()

    def memory(self) -> Row:
        cache, model, ranks = self._config.cache_config, self._config.model_config, self._config.parallel_config
        token_bytes = 4 * model.get_num_layers(ranks) * model.get_num_kv_heads(ranks) * model.get_head_size()
        return {
            "cache_tokens": cache.num_gpu_blocks * cache.block_size,
            "bf16_token_bytes": token_bytes,
            "weight_bytes": self._engine.collective_rpc("weight_bytes")[0],
            "vllm_has_tuned_experts": self._engine.collective_rpc("has_tuned_experts")[0],
        } | contenders.about_vllm()

    def steps(self, batch: int, context: int) -> list[float]:
        """Seconds a step, in each of a few windows. There are none if the cache is too small."""
        times = list(self._decode(batch, context, STEPS))[SETTLING_STEPS::WINDOW_STEPS]
        return [(end - start) / WINDOW_STEPS for start, end in itertools.pairwise(times)]

    def busy_seconds(self, batch: int, context: int) -> list[float]:
        """Over the middle window of `steps`. The profiler slows the host from then on, so this comes last."""
        first, seconds = SETTLING_STEPS + WINDOW_STEPS, None
        for step, _ in enumerate(self._decode(batch, context, first + 2 * WINDOW_STEPS)):
            if step == first:
                self._engine.collective_rpc("start_profile")
            elif step == first + WINDOW_STEPS // 2:
                seconds = self._engine.collective_rpc("busy_seconds")[0]
        return [seconds] if seconds else []

    def first_tokens(self, length: int) -> list[float]:
        return [self.answer([(length, 1)]) for _ in range(PROMPTS)][1:]

    def load(self, requests: list[tuple[int, ...]]) -> list[float]:
        return [self.answer(requests)]

    def answer(self, requests: list[tuple[int, ...]]) -> float:
        """Seconds until all are answered. A request is the length of a prompt, and then of each answer to it."""
        drawn = [(self._prompt(length), answers) for length, *answers in requests]
        prompts = [(prompt, tokens) for prompt, answers in drawn for tokens in answers]
        began = time.perf_counter()
        for prompt, tokens in prompts:
            self._submit(prompt, tokens, reports=False)
        list(self._token_times())
        return time.perf_counter() - began

    def stop(self) -> None:
        self._engine.engine_core.shutdown()

    def _decode(self, batch: int, context: int, tokens: int) -> Iterator[float]:
        """The times of the last request's tokens. The others start sooner, and get enough to outlast it."""
        if batch * (context + STEPS) > self._config.cache_config.num_gpu_blocks * self._config.cache_config.block_size:
            return iter(())
        head_start = batch * context // (self._config.scheduler_config.max_num_batched_tokens - batch) + batch // 8 + 4
        head_start *= 1 + self._config.num_speculative_tokens
        for request in range(batch):
            is_last = request == batch - 1
            self._submit(self._prompt(context), tokens + (0 if is_last else head_start), reports=is_last)
        return self._token_times()

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(self._config.model_config.get_vocab_size()), k=length)

    def _submit(self, prompt: list[int], tokens: int, reports: bool) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        kind = RequestOutputKind.DELTA if reports else RequestOutputKind.FINAL_ONLY
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, output_kind=kind)
        name = "reports" if reports else str(next(self._names))
        self._engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling)

    def _token_times(self) -> Iterator[float]:
        """Runs until every request is answered."""
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                if output.request_id == "reports":
                    yield from [time.perf_counter()] * len(output.outputs[0].token_ids)


def step_size(text: str) -> tuple[int, int]:
    batch, context = text.split("x")
    return int(batch), int(context)


def timed(figure: str, seconds: list[float]) -> Row:
    least, middle, most = (round(1000 * pick(seconds), 3) for pick in (min, statistics.median, max))
    return {"figure": figure, "milliseconds": middle, "range": [least, most]}


def measure(group: dict[str, list[str]], arguments: argparse.Namespace) -> list[Row]:
    """`group` has the options of the contenders that run together."""
    rows: list[Row] = []
    with Turns(Engine, group) as engines:

        def report_each(figures: dict[str, Row]) -> None:
            for name, figure in figures.items():
                report(rows, {"shape": arguments.model or arguments.shape, "model": name} | figure)

        def time_each(figure: str, rounds: int, method: Callable[..., list[float]], *given: object) -> None:
            samples = engines.samples(rounds, method, *given)
            report_each({name: timed(figure, seconds) for name, seconds in samples.items() if seconds})

        report_each({name: {"figure": "memory"} | memory for name, memory in engines.call(Engine.memory).items()})
        # First requests compile kernels.
        engines.call(Engine.answer, [(100 + 60 * request, 3 + request) for request in range(12)])
        for batch, context in arguments.steps:
            time_each(f"step {batch}x{context}", arguments.turns, Engine.steps, batch, context)
        for length in arguments.prompts:
            time_each(f"prompt {length}", arguments.turns, Engine.first_tokens, length)
        draw = random.Random(1)
        load = [(draw.randrange(100, 1000), draw.randrange(50, 450)) for _ in range(arguments.requests)]
        if load:
            time_each("full load", arguments.rounds, Engine.load, load)
        if arguments.rollout:
            draw = random.Random(2)
            rollout = [(400, *(draw.randint(300, 1700) for _ in range(8))) for _ in range(24)]
            time_each("rollout", arguments.rounds, Engine.load, rollout)
        for batch, context in arguments.steps if torch.cuda.is_available() and not arguments.speculate else ():
            if context <= MOST_PROFILED_CONTEXT:
                time_each(f"busy {batch}x{context}", 1, Engine.busy_seconds, batch, context)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    contenders.add_arguments(parser, ["bf16", "palette"])
    add = parser.add_argument
    steps = [(batch, 128) for batch in (1, 8, 32, 128, 200, 300, 512)]
    add("--steps", nargs="*", type=step_size, default=steps, help="REQUESTSxCONTEXT; left out if too large")
    add("--prompts", nargs="*", type=int, default=[300, 1100, 8000])
    add("--requests", type=int, default=600, help="of the full load")
    add("--rounds", type=int, default=1, help="of the full load and the rollout")
    add("--rollout", action="store_true", help="time a rollout too, which turns the prefix cache on")
    add("--together", action="store_true", help="start all contenders at once, and time them in turn")
    add("--turns", type=int, default=1, help="of each step and each length of prompt")
    arguments, extra_options = parser.parse_known_args()
    if arguments.together:
        if not any(option.replace("_", "-").startswith("--kv-cache-memory-bytes") for option in extra_options):
            parser.error("--together needs --kv-cache-memory-bytes, since each engine would otherwise fill the GPU")
        extra_options.insert(0, "--gpu-memory-utilization=0.02")  # vLLM refuses to start unless this much is free.
    extra_options += ["--enable-prefix-caching"] if arguments.rollout else []
    rows: list[Row] = []
    with contenders.prepared(arguments) as (_, options):
        for names in [list(options)] if arguments.together else [[name] for name in options]:
            rows += measure({name: [*options[name], *extra_options] for name in names}, arguments)
            save(rows, arguments.output)


if __name__ == "__main__":
    main()
