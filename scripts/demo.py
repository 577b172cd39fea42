"""Packs a model, verifies the bundle and generates from it. Usage: demo.py [MODEL]"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import welter
from welter._hub import resolve

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is lossless compression?"
OUTPUT = Path("build/demo")


def make_stand_in(folder: Path) -> Path:
    """A small Llama with random weights, and a tokenizer of single bytes."""
    import torch
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=384, hidden_size=512, intermediate_size=1536, num_hidden_layers=4, num_attention_heads=8
    )
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return folder


def find_model() -> tuple[Path, str]:
    """The folder, and what to call it."""
    if len(sys.argv) > 1:
        return resolve(sys.argv[1]), sys.argv[1]
    print(f"Downloading {DEFAULT_MODEL} (270 MB, unless it is cached)", flush=True)
    try:
        return resolve(DEFAULT_MODEL), DEFAULT_MODEL
    except welter.Error as error:
        print(f"The Hugging Face Hub cannot be reached ({error.__cause__.__class__.__name__}).")
        print("Using a small GENERATED model with random weights instead, so its text will be nonsense.", flush=True)
        return make_stand_in(OUTPUT / "generated-model"), "a generated model with random weights"


def run(*arguments: str | Path) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ welter {shlex.join(words)}", flush=True)
    if subprocess.run([sys.executable, "-m", "welter", *words], check=False).returncode != 0:
        sys.exit(1)


def size_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def main() -> None:
    OUTPUT.mkdir(parents=True, exist_ok=True)
    model, label = find_model()
    bundle = OUTPUT / "bundle"
    if model.resolve().is_relative_to(bundle.resolve()):
        sys.exit(f"{model} is the demo's own output: give it a model that is not packed")
    shutil.rmtree(bundle, ignore_errors=True)

    run("pack", model, bundle)
    run("verify", bundle, "--against", model)
    run("generate", bundle, "--prompt", PROMPT, "--max-new-tokens", "64", "--no-compile")

    before, after = size_bytes(model), size_bytes(bundle)
    print(f"\nWeights of {label}: {before / 1e6:,.1f} MB, packed to {after / 1e6:,.1f} MB ({after / before:.1%}).")
    print(f"The bundle is in {bundle}.")


if __name__ == "__main__":
    try:
        main()
    except welter.Error as error:
        sys.exit(f"welter: {error}")
