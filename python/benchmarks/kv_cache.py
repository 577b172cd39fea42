"""Decoding attention from the packed KV cache, beside FlashAttention 3 as vLLM ships and calls it. Needs vLLM."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from harness import Row, report, save, time_interleaved
from welter import _core
from welter.torch.pages import PAGE_TOKENS, PackedPages

HEADS = "32:8:128"
CASES = ["32x1024", "32x4096", "32x8192", "256x1024", "1x1024", "1x32768", "32x4096x4", "64x100-1300", "256x100-1300"]
CASES += ["1x128", "32x128", "32x8192/64:8:64", "32x8192/16:2:256", "32x8192/16:1:576", "32x8192/128:1:576"]
LATENT_SIZE, LATENT_VALUES = 576, 512
CASE_FORM = "REQUESTSx[SHORTEST-]LENGTH[xQUERY_TOKENS][/QUERY_HEADS:HEADS:HEAD_SIZE]"
LEAST_BYTES = 1 << 28  # A graph's calls together read far more than L2 holds.
CHECKED_SEQUENCES = 32  # The error of a single sequence varies by a percent or two with its random values.
GRAPHED_SPLITS = 32  # vLLM's limit under CUDA graphs.


def flash_attention(
    queries: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor
) -> Callable[[], Tensor]:
    """vLLM plans a step once for all layers, so the plan is not timed."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    sequences, tokens, query_heads, head_size = queries.shape
    starts = torch.arange(sequences + 1, dtype=torch.int32, device="cuda") * tokens
    shared = {"max_seqlen_q": tokens, "max_seqlen_k": table.shape[1] * PAGE_TOKENS, "cu_seqlens_q": starts}
    shared |= {"causal": True, "num_splits": GRAPHED_SPLITS}
    queries, latent = queries.flatten(0, 1), {}
    if head_size == LATENT_SIZE:  # FlashAttention 3 takes the channels that are also values apart from the others.
        latent = {"q_v": queries[..., :LATENT_VALUES], "softmax_scale": head_size**-0.5}
        queries, keys = queries[..., LATENT_VALUES:], keys[..., LATENT_VALUES:]
    heads = {"num_heads_q": query_heads, "num_heads_kv": keys.shape[2]}
    heads |= {"headdim": keys.shape[3], "headdim_v": values.shape[3]}
    plan = get_scheduler_metadata(sequences, **heads, cache_seqlens=lengths, page_size=PAGE_TOKENS, **shared)
    paged = {"seqused_k": lengths, "block_table": table, "scheduler_metadata": plan, "fa_version": 3}
    return functools.partial(flash_attn_varlen_func, queries, keys, values, **shared, **paged, **latent)


def in_float64(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """For one sequence. Each argument is tokens x heads x head_size."""
    tokens, length = len(queries), len(keys)
    grouped = queries.double().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgc,thc->hgqt", grouped, keys.double()) * queries.shape[2] ** -0.5
    is_later = torch.ones(tokens, length, dtype=torch.bool, device=keys.device).triu(length - tokens + 1)
    weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
    return torch.einsum("hgqt,thc->qhgc", weights, values.double()).flatten(1, 2)


def packed(keys: Tensor, values: Tensor) -> PackedPages:
    """With a pool entry for one sheet in a hundred."""
    count, _, heads, head_size = keys.shape
    pages = PackedPages(heads, head_size, values.shape[3], keys.device)
    pages.add_pages(count)
    pages.add_entries(_core.kv_page_sheets(heads, head_size) * count // 100)
    pages.append(keys, values, torch.arange(count * PAGE_TOKENS, device=keys.device).view(count, -1))
    return pages


def measure(case: str) -> Row:
    batch, _, heads = case.partition("/")
    sequences, span, tokens = (*batch.split("x"), "1")[:3]
    lengths = int(span.split("-")[0]), int(span.split("-")[-1])
    return measure_shape(int(sequences), *lengths, int(tokens), *map(int, (heads or HEADS).split(":")))


def measure_shape(
    sequences: int, shortest: int, length: int, tokens: int, query_heads: int, heads: int, head_size: int
) -> Row:
    table_pages, is_latent = -(-length // PAGE_TOKENS), head_size == LATENT_SIZE
    token_values = heads * head_size * (1 if is_latent else 2)
    layers = max(2, LEAST_BYTES // (sequences * (shortest + length) * token_values))
    shape = (layers * sequences * table_pages, PAGE_TOKENS, heads, head_size)
    keys = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    values = keys[..., :LATENT_VALUES] if is_latent else torch.randn_like(keys)
    pages = packed(keys, values)
    tables = torch.randperm(len(keys), dtype=torch.int32, device="cuda").view(layers, sequences, table_pages)
    lengths = torch.randint(shortest, length + 1, (sequences,), dtype=torch.int32, device="cuda")
    queries = torch.randn(sequences, tokens, query_heads, head_size, dtype=torch.bfloat16, device="cuda")
    calls: dict[str, list[Callable[[], Tensor]]] = {
        "palette": [functools.partial(pages.attend, queries, table, lengths) for table in tables],
        "fa3": [flash_attention(queries, keys, values, table, lengths) for table in tables],
    }
    row: Row = {"sequences": sequences, "shortest": shortest, "length": length, "query_tokens": tokens}
    row |= {"query_heads": query_heads, "heads": heads, "head_size": head_size, "pool_used": pages.pool_status().used}
    row["bits"] = round(8 * pages.nbytes / (len(keys) * PAGE_TOKENS * token_values), 3)
    checked = zip(queries[:CHECKED_SEQUENCES], tables[0], lengths, strict=False)
    expected = torch.cat(
        [in_float64(own, *(each[table].flatten(0, 1)[:end] for each in (keys, values))) for own, table, end in checked]
    )
    for name, time in time_interleaved(dict(calls)).items():
        error = (calls[name][0]().view(-1, *expected.shape[1:])[: len(expected)] - expected).norm() / expected.norm()
        row |= {f"{name}_us": time, f"{name}_error": round(error.item(), 6)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar=CASE_FORM)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows: list[Row] = []
    for case in arguments.cases:
        report(rows, measure(case))
    save(rows, arguments.output)


if __name__ == "__main__":
    main()
