"""LoRA on a bundle against LoRA on its BF16 original: the first step's gradients, and the loss over a few steps.

The gradients of the same model in FP32 show how much of a difference is only BF16's rounding.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import welter
import welter.torch as wt
from harness import Row, distance, report, save
from welter._hub import resolve

TEXT = "The ferry to the outer islands leaves at seven, unless the pilot's geese have settled on the jetty again."


def train(base: Any, tokens: Tensor, steps: int) -> tuple[Tensor, list[float]]:
    """The first step's gradients, end to end, and each step's loss."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3)
    losses = []
    for step in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        if step == 0:
            gradients = torch.cat([weight.grad.flatten() for weight in trained])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    return gradients, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    original, device = resolve(arguments.model), "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(original)(TEXT, return_tensors="pt").input_ids.to(device)
    load = AutoModelForCausalLM.from_pretrained

    rows: list[Row] = []
    precise, _ = train(load(original, device_map=device, dtype=torch.float32), tokens, 1)
    expected, losses = train(load(original, device_map=device), tokens, arguments.steps)
    report(rows, {"base": "bf16", "losses": losses, "gradients_from_fp32": round(distance(expected, precise), 4)})
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "bundle"
        welter.pack(original, bundle)
        for exact in (True, False):
            base = load(bundle, device_map=device, quantization_config=wt.WelterConfig(exact=exact))
            gradients, losses = train(base, tokens, arguments.steps)
            row = {
                "base": "packed, exact" if exact else "packed",
                "losses": losses,
                "gradients_equal_bf16": torch.equal(gradients, expected),
                "gradients_from_bf16": round(distance(gradients, expected), 4),
                "gradients_from_fp32": round(distance(gradients, precise), 4),
            }
            report(rows, row)
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
