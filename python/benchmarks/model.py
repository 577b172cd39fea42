"""Whole-model speed and memory: Llama-3.1-8B's shape, with other `gaussian` weights in each layer, packed and in BF16.

Every model is compiled alike and replayed as one CUDA graph. Each has a process to itself, so that they compile side
by side and their memory is counted apart; they are timed in turns. Speed-ups are against the faster BF16 model.
What fails gets a row with the error, and the rest goes on.
"""

import argparse
import importlib
import random
import statistics
import sys
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from harness import Row, report, save, spawned

BASELINES = ("bf16", "bf16-merged")
# An 80 GB card holds one of these pairs at a time: the first with both baselines, the second with the merged one.
WHOLE, GATE_UP = ("palette", "huffman"), ("palette-gate-up", "huffman-gate-up")
CONTROL = ("dense",)  # Welter's kernels and fusion without compression.
MODELS = (*BASELINES, *WHOLE, *GATE_UP, *CONTROL)


class Case(NamedTuple):
    batch: int
    length: int
    attention: str


def _call(function: str, *arguments: object) -> Any:
    # Only the children spend time on importing transformers.
    return getattr(importlib.import_module("llama_contender"), function)(*arguments)


class Contenders:
    """The models' processes, and the rows so far."""

    def __init__(self, models: Iterable[str]) -> None:
        self.rows: list[Row] = []
        self._processes = {model: spawned(1) for model in models}
        for model in self._processes:
            self.start(model, "unload")  # Starts the imports.

    def start(self, model: str, *call: object) -> Future[Any]:
        try:
            return self._processes[model].submit(_call, *call)
        except RuntimeError as error:  # Its process has died.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def finish(self, calls: dict[tuple[str, str], Future[Any]], case: Case | None) -> dict[tuple[str, str], Any]:
        """The results of those calls, by model and plan, that succeed."""
        results = {}
        for (model, plan), call in calls.items():
            if (error := call.exception()) is None:
                results[model, plan] = call.result()
            else:
                traceback.print_exception(error)
                where = {"model": model, "plan": plan, **(case._asdict() if case else {})}
                report(self.rows, where | {"error": str(error).partition("\n")[0]})
        return results

    def run(self, subject: tuple[str, str], case: Case, *call: object) -> dict[tuple[str, str], Any]:
        return self.finish({subject: self.start(subject[0], *call)}, case)


def plans_for(model: str, case: Case, arguments: argparse.Namespace) -> list[str]:
    plans = ["rule"]
    if model in BASELINES:
        return plans
    if arguments.tune_seconds:
        plans.append("tuned")
    if arguments.pipelines and (case.attention == "grouped" or case.length > 1):
        staged = ["full-decode", *(["exponent-decode", "palette-transcode"] if model.startswith("huffman") else [])]
        plans += ["direct", *staged, *(f"{name} ahead {count}" for name in staged for count in arguments.decode_sms)]
    return plans


def measure(contenders: Contenders, models: list[str], case: Case, arguments: argparse.Namespace) -> None:
    tokens = case.batch * case.length
    prepared = contenders.finish({(model, "rule"): contenders.start(model, "prepare", *case) for model in models}, case)
    subjects = [(model, plan) for model, _ in prepared for plan in plans_for(model, case, arguments)]
    tunings = {}
    for subject in subjects:
        if subject[1] == "tuned":
            tunings |= contenders.run(subject, case, "tune", tokens)
    subjects = [subject for subject in subjects if subject[1] != "tuned" or subject in tunings]
    captured = contenders.finish(
        {each: contenders.start(each[0], "capture", each[1], tokens) for each in subjects}, case
    )

    samples: dict[tuple[str, str], list[float]] = {subject: [] for subject in captured}
    for round_index in range(arguments.rounds):
        # A GPU at its power limit slows down for what comes next, so no subject always follows the same one.
        for subject, earlier in random.Random(round_index).sample(list(samples.items()), len(samples)):
            is_forced = subject[1] not in ("rule", "tuned")
            if len(earlier) == round_index and not (is_forced and round_index >= arguments.pipeline_rounds):
                earlier.extend(contenders.run(subject, case, "milliseconds", subject[1]).values())
    times = {subject: statistics.median(values) for subject, values in samples.items() if values}
    baselines = [subject for subject in times if subject[0] in BASELINES]

    for subject, milliseconds in times.items():
        memory, logits = captured[subject]
        row = {
            "model": subject[0],
            "plan": subject[1],
            **case._asdict(),
            "milliseconds": round(milliseconds, 3),
            "range": [round(min(samples[subject]), 3), round(max(samples[subject]), 3)],
            "tokens_per_second": round(1000 * tokens / milliseconds, 1),
        }
        if baselines:
            expected = captured[baselines[0]][1]
            difference = numpy.linalg.norm(logits - expected) / numpy.linalg.norm(expected)
            row["speedup"] = round(min(times[baseline] for baseline in baselines) / milliseconds, 3)
            row["logits_difference"] = round(float(difference), 4)
        report(contenders.rows, row | memory | ({"tuning": tunings[subject]} if subject in tunings else {}))
    save(contenders.rows, arguments.output)
    for subject in times:
        if subject[0] in arguments.profile and subject[1] == "rule":
            print(subject[0], case, *contenders.run(subject, case, "profile").values(), sep="\n", file=sys.stderr)


def heats(arguments: argparse.Namespace) -> list[tuple[list[str], list[Case]]]:
    """The models that share the GPU, and their cases."""
    grouped = [Case(batch, 1, "grouped") for batch in arguments.batches]
    others = [Case(1, length, "stock") for length in arguments.prefills]
    others += [Case(batch, 1, "stock") for batch in arguments.stock_batches]
    baselines, whole, gate_up, control = (
        [model for model in group if model in arguments.models] for group in (BASELINES, WHOLE, GATE_UP, CONTROL)
    )
    if len(baselines + whole + control) <= 4:
        whole, control = whole + control, []
    every = [(baselines, whole, [*grouped[:3], *others, *grouped[3:]])]
    every += [(baselines[-1:], packed, grouped) for packed in (gate_up, control)]
    return [(dense + packed, cases) for dense, packed, cases in every if packed]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=[*BASELINES, *WHOLE, *CONTROL])
    add("--batches", nargs="*", type=int, default=[1, 8, 64], help="decoded with the attention of `welter generate`")
    add("--stock-batches", nargs="*", type=int, default=[1, 8, 64], help="decoded with transformers' own attention")
    add("--prefills", nargs="*", type=int, default=[2048])
    add("--pipelines", action="store_true", help="also force each pipeline on every matrix")
    add("--decode-sms", nargs="*", type=int, default=[33, 132], help="SMs to decode ahead on")
    add("--tune-seconds", type=float, default=0, help="also tune each token count for at most this long")
    add("--tune-layers", type=int, default=4, help="the layers that tuning times")
    add("--rounds", type=int, default=7)
    add("--pipeline-rounds", type=int, default=3, help="the rounds in which forced pipelines take part")
    add("--compile", choices=["layer", "model", "none"], default="layer")
    add("--compile-only", type=int, metavar="PROCESSES", help="fill the compiler's cache, and stop")
    add("--shape", choices=["8b", "tiny"], default="8b")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--profile", nargs="+", choices=MODELS, default=[], help="list a layer's kernels for these")
    add("--output", type=Path)
    arguments = parser.parse_args()
    if set(arguments.models) <= set(BASELINES) or not set(arguments.models) & set(BASELINES):
        parser.error("--models needs a BF16 baseline and a packed model")
    if arguments.device == "cpu" and (arguments.pipelines or arguments.tune_seconds):
        parser.error("only a GPU has pipelines and plans")
    return arguments


def fill_compiler_cache(arguments: argparse.Namespace) -> None:
    jobs = dict.fromkeys((model, case) for models, cases in heats(arguments) for case in cases for model in models)
    with spawned(arguments.compile_only) as pool:
        for future in [pool.submit(_call, "fill_compiler_cache", model, arguments, *case) for model, case in jobs]:
            future.result()


def main() -> int:
    arguments = parse_arguments()
    if arguments.compile_only:
        fill_compiler_cache(arguments)
        return 0

    began = time.perf_counter()
    contenders = Contenders(arguments.models)
    loaded: list[str] = []
    for models, cases in heats(arguments):
        contenders.finish({(old, "rule"): contenders.start(old, "unload") for old in loaded if old not in models}, None)
        loads = {(new, "rule"): contenders.start(new, "load", new, arguments) for new in models if new not in loaded}
        done = contenders.finish(loads, None)
        loaded = [model for model in models if model in loaded or (model, "rule") in done]
        print(f"{time.perf_counter() - began:.0f} s: loaded {', '.join(loaded)}", file=sys.stderr)
        for case in cases:
            measure(contenders, loaded, case, arguments)
            print(f"{time.perf_counter() - began:.0f} s: measured {case}", file=sys.stderr)
    return int(any("error" in row for row in contenders.rows))


if __name__ == "__main__":
    sys.exit(main())
