"""How far a real model's logits and greedy tokens move when it is packed, and when BF16 itself changes its batch size.

The reference is the BF16 model decoding each prompt alone. Every other run is fed the reference's tokens, a step at a
time, so its first different choice is where its own greedy text would part from the reference's.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import welter.torch as wt
from harness import Row, distance, report, save

PROMPT_TOKENS = 6  # The same for all, so that a batch needs no padding.
PROMPTS = (
    "The history of the printing press begins",
    "To bake a loaf of bread, first",
    "In thermodynamics, the entropy of a system",
    "def merge_sort(values):\n    if len(values)",
    "The old lighthouse keeper opened the door",
    "Dear customer, we regret to inform you",
    "The main difference between a virus and",
    "A prime number is a number that",
    "When the river floods in spring, the",
    "The committee met on Tuesday to discuss",
    "SELECT name, COUNT(*) FROM orders WHERE",
    "Here are three tips for learning a",
    "The moons of Jupiter were first seen",
    "Inflation rises when the supply of money",
    "She had never played the violin before",
    "The rules of chess are simple, but",
)


@torch.no_grad()
def decode(model: Any, prompts: Tensor, steps: int, forced: Tensor | None) -> Tensor:
    """The logits of each step, on the CPU. The next token is `forced`'s, or else the likeliest."""
    cache, tokens, logits = {}, prompts, []
    for step in range(steps):
        output = model(tokens.to(model.device), use_cache=True, logits_to_keep=1, **cache)
        cache = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
        logits.append(output.logits[:, -1].cpu())
        tokens = (logits[-1].argmax(-1) if forced is None else forced[:, step])[:, None]
    return torch.stack(logits, dim=1)


def decode_in_batches(model: Any, prompts: Tensor, batch: int, steps: int, forced: Tensor | None = None) -> Tensor:
    parts = (slice(start, start + batch) for start in range(0, len(prompts), batch))
    return torch.cat([decode(model, prompts[part], steps, None if forced is None else forced[part]) for part in parts])


def compare(logits: Tensor, reference: Tensor, wide: Tensor) -> Row:
    same_choice = logits.argmax(-1) == reference.argmax(-1)
    return {
        "equal_logits": round((logits == reference).float().mean().item(), 4),
        "distance": round(distance(logits, reference), 5),
        "largest_difference": (logits.float() - reference.float()).abs().max().item(),
        "distance_from_fp32": round(distance(logits, wide), 5),
        "same_choices": round(same_choice.float().mean().item(), 4),
        "same_texts": same_choice.all(dim=1).sum().item(),
        "texts": len(logits),
        "steps": logits.shape[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a BF16 model: a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()

    def load(dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, device_map=arguments.device)

    tokenizer, steps, whole = AutoTokenizer.from_pretrained(arguments.model), arguments.steps, len(PROMPTS)
    prompts = torch.tensor([tokens[:PROMPT_TOKENS] for tokens in tokenizer(list(PROMPTS)).input_ids])
    model = load(torch.bfloat16)
    reference = decode_in_batches(model, prompts, 1, steps)
    forced = reference.argmax(-1)
    wide = decode_in_batches(load(torch.float32), prompts, whole, steps, forced)

    rows: list[Row] = []
    report(rows, {"model": "bf16", "batch": 1, **compare(reference, reference, wide)})
    runs = [
        ("bf16", whole, None),
        ("exact", 1, {"exact": True}),
        *(("palette", batch, {"exact": False}) for batch in (1, whole)),
    ]
    for name, batch, options in runs:
        if options is not None:
            wt.compress(model, **options)
        logits = decode_in_batches(model, prompts, batch, steps, forced)
        report(rows, {"model": name, "batch": batch, **compare(logits, reference, wide)})
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
