"""What the vLLM benchmarks share: the model, and the options that make vLLM each contender."""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import welter
from synthetic_model import SHAPES, write_model
from welter._hub import resolve

WELTER = {
    "palette": {"layout": "palette"},
    "huffman": {"layout": "huffman"},
    "palette+kv": {"layout": "palette", "kv_cache": "palette"},
}
CONTENDERS = ("bf16", *WELTER, "glyd")
SHARED = ["--max-model-len=9000", "--max-num-seqs=512", "--max-num-batched-tokens=8192", "--no-enable-prefix-caching"]


def add_arguments(parser: argparse.ArgumentParser, contenders: list[str]) -> None:
    add = parser.add_argument
    add("--model", help="a BF16 model's folder or Hub name; without it, `gaussian` weights of --shape")
    add("--shape", choices=SHAPES, default="llama-8b")
    add("--layers", type=int, help="fewer than the shape has")
    add("--contenders", nargs="+", choices=CONTENDERS, default=contenders, help="glyd needs its plugin installed")
    add("--no-bundle", action="store_true", help="pack the BF16 model as it loads, which needs less disk")
    add("--no-weights", action="store_true", help="let vLLM draw uniform weights as it loads, which needs no disk")
    add("--keep", type=Path, help="a folder in which to keep the model and its bundle for the next run")
    add("--output", type=Path)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls it in a new process, so that the GPU is empty afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def prepared(arguments: argparse.Namespace) -> Iterator[tuple[Path, dict[str, list[str]]]]:
    """The BF16 model's folder, and each contender's options with its model first. BF16 comes before the others."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.keep or Path(temporary)
        if arguments.model:
            model = Path(resolve(arguments.model))
        else:
            model = work / f"{arguments.shape}-{arguments.layers or 'all'}{'-empty' * arguments.no_weights}"
            if not (model / "tokenizer.json").exists():
                apart(write_model, model, arguments.shape, arguments.layers, not arguments.no_weights)
        bundle = model if arguments.no_bundle or arguments.no_weights else work / f"{model.name}.welter"
        if not bundle.exists():
            welter.pack(model, bundle)

        def options(name: str) -> list[str]:
            if name in WELTER:
                asked = json.dumps({"welter": WELTER[name]})
                own = [str(bundle), "--quantization=welter", f"--additional-config={asked}"]
            else:
                own = [str(model), *(["--quantization=glyd"] if name == "glyd" else [])]
            return [*own, *SHARED, *(["--load-format=dummy"] if arguments.no_weights else [])]

        yield model, {name: options(name) for name in sorted(arguments.contenders, key=CONTENDERS.index)}
