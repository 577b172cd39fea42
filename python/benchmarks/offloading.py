"""vLLM's OffloadingConnector: the tokens that host memory holds, and the time to restore a prefix from there.

"restore" runs from when the worker is asked for a prefix until it reports that the prefix is on the device. "first
token" is the whole request, which adds one token to the prefix. Other options go to vLLM.
"""

import argparse
import time
from typing import Any

import contenders
from engine import Engine, timed
from harness import Row, report, save


class Gauges:
    """vLLM adds this to each of its workers."""

    def _side(self) -> Any:
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group().connector_worker

    def time_restores(self) -> None:
        side, began = self._side(), []
        start, finish = side.start_kv_transfers, side.get_finished
        self._seconds: list[float] = []

        def start_timed(metadata: Any) -> None:
            if metadata.load_jobs:
                began.append(time.perf_counter())
            start(metadata)

        def finish_timed(requests: set[str]) -> Any:
            sent, restored = finish(requests)
            self._seconds += [time.perf_counter() - began.pop() for _ in restored]
            return sent, restored

        side.start_kv_transfers, side.get_finished = start_timed, finish_timed

    def restore_seconds(self) -> list[float]:
        seconds, self._seconds = self._seconds, []
        return seconds

    def host_memory(self) -> tuple[int, int, int]:
        """The tokens that it holds, the bytes of their pages, and the bytes of the overflow entries saved so far."""
        spec, entry_bytes = self._side().spec, getattr(self._side().worker, "saved_bytes", 0)
        tokens = spec.num_chunks * spec.blocks_per_chunk / sum(1 / each for each in spec.tokens_per_block)
        return round(tokens), spec.num_chunks * spec.kv_bytes_per_chunk, entry_bytes


class OffloadingEngine(Engine):
    def ask(self, gauge: str) -> Any:
        return self._engine.collective_rpc(gauge)[0]

    def restores(self, prefix_tokens: int, rounds: int) -> tuple[list[float], list[float]]:
        """Seconds to restore a prefix, and to the first token after it."""
        prompt = self._prompt(prefix_tokens + 1)
        self._first_token(prompt)
        self.answer([(1, 32)])  # vLLM finishes its stores only as it steps.
        first_tokens = [self._first_token(prompt) for _ in range(rounds + 1)]  # One warms up.
        restores = self.ask("restore_seconds")
        if len(restores) != rounds + 1:
            raise RuntimeError(f"the host's cache does not hold a prefix of {prefix_tokens}: raise --host-gib")
        return restores[1:], first_tokens[1:]

    def _first_token(self, prompt: list[int]) -> float:
        self.answer([(1, 2)])  # vLLM frees the last request's blocks only as it steps.
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not empty the device's prefix cache")
        began = time.perf_counter()
        self._submit(prompt, 1, reports=True)
        (arrived,) = self._token_times()
        return arrived - began


def measure(name: str, options: list[str], arguments: argparse.Namespace) -> list[Row]:
    own = ["--worker-extension-cls=offloading.Gauges", f"--max-model-len={max(arguments.prefixes) + 16}"]
    engine = OffloadingEngine([*options, *own, "--enable-prefix-caching", f"--kv-offloading-size={arguments.host_gib}"])
    engine.ask("time_restores")
    rows: list[Row] = []
    about = {"shape": arguments.model or arguments.shape, "model": name}
    for tokens in arguments.prefixes:
        for figure, seconds in zip(("restore", "first token"), engine.restores(tokens, arguments.rounds), strict=True):
            report(rows, about | timed(f"{figure} {tokens}", seconds))
    held, page_bytes, entry_bytes = engine.ask("host_memory")
    # A full cache would have overflow entries at the rate of the prefixes above.
    host_bytes = page_bytes + entry_bytes * held // min(sum(arguments.prefixes), held)
    report(rows, about | {"figure": "memory", "host_tokens": held, "host_bytes": host_bytes})
    engine.stop()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    contenders.add_arguments(parser, ["bf16", "kv"])
    parser.add_argument("--prefixes", nargs="+", type=int, default=[1024, 8192, 16000], help="in tokens")
    parser.add_argument("--host-gib", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, extra_options = parser.parse_known_args()
    rows: list[Row] = []
    with contenders.prepared(arguments) as (_, options):
        for name, own in options.items():
            rows += contenders.apart(measure, name, [*own, *extra_options], arguments)
            save(rows, arguments.output)


if __name__ == "__main__":
    main()
