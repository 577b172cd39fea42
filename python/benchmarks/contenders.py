"""What the vLLM benchmarks share: the model, and the options that make vLLM each contender."""

import argparse
import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import welter
from harness import spawned
from synthetic_model import SHAPES, write_model
from welter._hub import resolve

WELTER = {
    "palette": {"layout": "palette", "exact": False},
    "huffman": {"layout": "huffman", "exact": False},
    "auto": {"layout": "palette", "exact": "auto"},
    "exact": {"layout": "palette", "exact": True},
    "palette+kv": {"layout": "palette", "exact": False, "kv_cache": "palette"},
}
# These take the BF16 model. FP8 is vLLM's own, and is lossy: it shows what giving up the exact weights would buy.
OTHERS = {
    "glyd": ["--quantization=glyd"],
    "kv": ['--additional-config={"welter": {"kv_cache": "palette"}}'],
    "fp8": ["--quantization=fp8"],
    "fp8+kv": ["--quantization=fp8", '--additional-config={"welter": {"kv_cache": "palette"}}'],
}
CONTENDERS = ("bf16", *WELTER, *OTHERS)
DRAFTED_TOKENS, TOKENS_A_STEP = 3, 2.5
SHARED = ["--max-model-len=9000", "--max-num-seqs=512", "--max-num-batched-tokens=8192", "--no-enable-prefix-caching"]


def add_arguments(parser: argparse.ArgumentParser, contenders: list[str]) -> None:
    add = parser.add_argument
    add("--model", help="a BF16 model's folder or Hub name; without it, `gaussian` weights of --shape")
    add("--shape", choices=SHAPES, default="llama-8b")
    add("--layers", type=int, help="fewer than the shape has")
    add("--contenders", nargs="+", choices=CONTENDERS, default=contenders, help="glyd needs its plugin installed")
    add("--no-bundle", action="store_true", help="pack the BF16 model as it loads, which needs less disk")
    add("--no-weights", action="store_true", help="let vLLM draw uniform weights as it loads, which needs no disk")
    add("--speculate", action="store_true", help="give every contender the same BF16 EAGLE draft; for Llama only")
    add("--keep", type=Path, help="a folder in which to keep the model and its bundle for the next run")
    add("--output", type=Path)


def apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls it in a new process, so that the GPU is empty afterwards."""
    with spawned(1) as pool:
        return pool.submit(function, *arguments).result()


def about_vllm() -> dict[str, object]:
    """Its version, and the optional backends that it lacks here. With those, a control might have been faster."""
    import vllm
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.utils.import_utils import has_deep_gemm, has_triton_kernels

    has_flashmla = any(Path(vllm.__file__).parent.glob("_flashmla_C*"))
    backends = {"FlashInfer": has_flashinfer(), "DeepGEMM": has_deep_gemm(), "FlashMLA": has_flashmla}
    backends["triton_kernels"] = has_triton_kernels()
    return {"vllm": vllm.__version__, "vllm_lacks": [name for name, is_there in backends.items() if not is_there]}


def _speculation(model: Path, draft: Path) -> list[str]:
    """A draft with random weights would never be right, so vLLM is told how many of its tokens to accept."""
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama":
        raise SystemExit(f"--speculate makes a draft only for a Llama, and this is {config['model_type']}")
    draft.mkdir()
    (draft / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "tie_word_embeddings": False}))
    settings = {"method": "eagle", "model": str(draft), "num_speculative_tokens": DRAFTED_TOKENS}
    settings |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": TOKENS_A_STEP}
    return [f"--speculative-config={json.dumps(settings | {'draft_load_config': {'load_format': 'dummy'}})}"]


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
        speculation = _speculation(model, Path(temporary, "draft")) if arguments.speculate else []

        def options(name: str) -> list[str]:
            if name in WELTER:
                asked = json.dumps({"welter": WELTER[name]})
                own = [str(bundle), "--quantization=welter", f"--additional-config={asked}"]
            else:
                own = [str(model), *OTHERS.get(name, [])]
            return [*own, *SHARED, *speculation, *(["--load-format=dummy"] if arguments.no_weights else [])]

        yield model, {name: options(name) for name in sorted(arguments.contenders, key=CONTENDERS.index)}
