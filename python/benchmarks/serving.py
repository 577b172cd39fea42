"""Serving over HTTP: `vllm serve` on 127.0.0.1 under the load of `vllm bench serve`, in BF16 and packed.

Every server gets the same options and the same requests: prompts of 100 to 1,000 tokens, answers of 50 to 450, and no
prefix cache. Options that are not listed here go to `vllm serve`. What fails gets a row with the error.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

import contenders
from harness import Row, report, reserve_port, save

LOGGED = {
    "cache_tokens": r"KV cache size: ([\d,]+) tokens",
    "weights_gib": r"Model loading took ([\d.]+) GiB",
    "load_seconds": r"Loading weights took ([\d.]+) seconds",
}
FIGURES = {
    "tokens_per_second": "output_throughput",
    "first_token_ms": "median_ttft_ms",
    "between_tokens_ms": "median_itl_ms",
    "mean_first_token_ms": "mean_ttft_ms",
    "p99_between_tokens_ms": "p99_itl_ms",
}
START_SECONDS = 1800
LEAST_REQUESTS = 9  # The median first token of fewer moves by a tenth between rounds.


@contextlib.contextmanager
def server(options: list[str], log: Path) -> Iterator[int]:
    """Its port, once it answers."""
    reservation = reserve_port()
    port = reservation.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *options]
    command += ["--served-model-name=served", "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                errors = re.findall(r"\w*(?:Error|error): .*", log.read_text())
                raise RuntimeError(f"the server did not start: {errors[0] if errors else 'it gave no reason'}")
            time.sleep(0.25)
        yield port
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        reservation.close()


def is_healthy(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


def bench(port: int, tokenizer: Path, concurrency: int | None, requests: int, seed: int) -> dict[str, Any]:
    """`vllm bench serve`, without the start of another process."""
    options = ["--host=127.0.0.1", f"--port={port}", "--model=served", f"--tokenizer={tokenizer}", f"--seed={seed}"]
    options += ["--dataset-name=random", "--random-input-len=550", "--random-output-len=250", "--temperature=0"]
    options += ["--random-range-ratio=0.8", f"--num-prompts={requests}", "--ignore-eos", "--disable-tqdm"]
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    with contextlib.redirect_stdout(sys.stderr):
        result = serve.main(
            parser.parse_args([*options, *([f"--max-concurrency={concurrency}"] if concurrency else [])])
        )
    if result["completed"] != requests:
        raise RuntimeError(f"only {result['completed']} of {requests} requests were answered")
    return result


def measure(name: str, options: list[str], model: Path, log: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    with server(options, log) as port:
        start: Row = {}
        for key, pattern in LOGGED.items():
            if found := re.search(pattern, log.read_text()):
                start[key] = json.loads(found[1].replace(",", ""))
        bench(port, model, None, min(32, arguments.requests), seed=1)  # First requests compile kernels.
        for concurrency in (level or None for level in arguments.concurrency):
            enough = max(3 * concurrency, LEAST_REQUESTS) if concurrency else arguments.requests
            requests = min(arguments.requests, enough)
            rounds = [bench(port, model, concurrency, requests, seed=0) for _ in range(arguments.rounds)]
            samples = {key: [result[source] for result in rounds] for key, source in FIGURES.items()}
            row: Row = {"model": name, "concurrency": concurrency, "requests": requests}
            row |= {key: round(statistics.median(values), 3) for key, values in samples.items()}
            ranges = {key: [round(pick(values), 3) for pick in (min, max)] for key, values in samples.items()}
            yield row | {"ranges": ranges} | start


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    contenders.add_arguments(parser, ["bf16", "palette", "huffman"])
    add = parser.add_argument
    add("--concurrency", nargs="+", type=int, default=[1, 8, 32, 128, 0], help="0 is no limit")
    add("--requests", type=int, default=600, help=f"with no limit; else 3 x concurrency, at least {LEAST_REQUESTS}")
    add("--rounds", type=int, default=2, help="of each load; a row has their medians and ranges")
    return parser.parse_known_args()


def main() -> int:
    arguments, extra_options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server outlives this.
    rows: list[Row] = []
    controls: dict[object, Any] = {}
    with tempfile.TemporaryDirectory() as work, contenders.prepared(arguments) as (model, all_options):
        for name, own in all_options.items():
            options, log = [*own, *extra_options], Path(work, "log")
            try:
                for row in measure(name, options, model, log, arguments):
                    if name == "bf16":
                        controls[row["concurrency"]] = row["tokens_per_second"]
                    if control := controls.get(row["concurrency"]):
                        row["speedup"] = round(row["tokens_per_second"] / control, 3)
                    report(rows, row)
            except RuntimeError as error:
                print(log.read_text(), file=sys.stderr)
                report(rows, {"model": name, "error": str(error)})
            save(rows, arguments.output)
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
