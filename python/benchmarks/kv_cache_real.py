"""Real models' keys and values in the packed cache, over Python's own help texts. Checks every bit.

It gives their size, and the error against float64 of the last tokens' attention, in the layer where that is furthest
above the control's. The control is FlashAttention 3 on a GPU, which needs vLLM, and PyTorch's attention on a CPU.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from harness import Row, distance, report, save
from kv_cache import flash_attention, in_float64
from welter.torch.pages import PAGE_TOKENS, PackedPages

QUERY_TOKENS = 4


def control_attention(queries: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    if queries.is_cuda:
        paged = (each.reshape(-1, PAGE_TOKENS, *each.shape[2:]).contiguous() for each in (keys, values))
        return flash_attention(queries, *paged, table, lengths)().view_as(queries)
    mask = causal_lower_right(QUERY_TOKENS, keys.shape[1])
    by_head = (each.transpose(1, 2) for each in (queries, keys, values))
    return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)


def measure_layer(queries: Tensor, keys: Tensor, values: Tensor) -> dict[str, Any]:
    """Each is sequences x tokens x heads x head_size."""
    sequences, length, heads, head_size = keys.shape
    slots = torch.arange(sequences * length, device=keys.device).view(sequences, length)
    table = (slots[:, ::PAGE_TOKENS] // PAGE_TOKENS).int()
    lengths, sheets = table.new_full((sequences,), length), 2 * heads * table.numel()
    pages = PackedPages(heads, head_size, head_size, keys.device)
    pages.add_pages(table.numel())
    pages.add_entries(sheets)
    pages.append(keys, values, slots)
    if not torch.equal(torch.stack(pages.read(table)).view(torch.int16), torch.stack([keys, values]).view(torch.int16)):
        raise SystemExit("a layer's keys and values did not come back")

    expected = torch.stack([in_float64(*each) for each in zip(queries, keys, values, strict=True)])
    own, control = pages.attend(queries, table, lengths), control_attention(queries, keys, values, table, lengths)
    entries = pages.pool_status().used
    least = PackedPages(heads, head_size, head_size, torch.device("meta"))
    least.add_pages(table.numel())
    least.add_entries(entries)
    row = {"bits": 4 * least.nbytes / keys.numel(), "sheets": sheets, "entries": entries}
    return row | {"palette_error": distance(own, expected), "control_error": distance(control, expected)}


@torch.no_grad()
def measure(name: str, tokens: int, device: str) -> Row:
    layers = []

    def measuring(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        arrays = (each.transpose(1, 2).bfloat16().contiguous() for each in (query[:, :, -QUERY_TOKENS:], key, value))
        layers.append(measure_layer(*arrays) | {"head_size": key.shape[-1]})
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    AttentionInterface.register("measuring", measuring)
    model = AutoModel.from_pretrained(name, attn_implementation="measuring", device_map=device)
    length = min(tokens, model.config.max_position_embeddings) // PAGE_TOKENS * PAGE_TOKENS
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    ids = ids[0, : tokens // length * length].view(-1, length)
    model(ids.to(device), use_cache=False)

    worst = max(layers, key=lambda layer: layer["palette_error"] / layer["control_error"])
    row: Row = {"model": name, "sequences": len(ids), "length": length, "head_size": worst["head_size"]}
    row["bits"] = round(sum(layer["bits"] for layer in layers) / len(layers), 3)
    row |= {key: sum(layer[key] for layer in layers) for key in ("sheets", "entries")}
    return row | {key: round(worst[key], 6) for key in ("palette_error", "control_error")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=8192, help="in as few sequences as the model allows")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    for name in arguments.models:
        report(rows, measure(name, arguments.tokens, arguments.device))
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
