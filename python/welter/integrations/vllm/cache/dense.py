"""Attention over keys and values in BF16: vLLM's FlashAttention on a GPU, and the same in plain PyTorch on a CPU."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

_CPU_QUERIES = 128  # At a time, which bounds the scores' memory.


def dense_attention(head_size: int, value_size: int, has_sinks: bool) -> Callable[..., Any] | None:
    """A function that takes the arguments of `flash_attn_varlen_func`, or None if this GPU has none for such heads."""
    if current_platform.is_cpu():
        return attend_on_cpu
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    version = get_flash_attn_version(head_size=head_size, head_size_v=value_size, has_sinks=has_sinks)
    # Sinks or unequal widths need FlashAttention 3. Both together, or heads of over 256, need FlashAttention 4.
    needed = 4 if head_size > 256 else 2 + has_sinks + (value_size != head_size)
    if version is None or version < needed or (version == 4 and not _has_flash_attention_4()):
        return None
    return functools.partial(flash_attn_varlen_func, fa_version=version)


@functools.cache
def _has_flash_attention_4() -> bool:
    """vLLM looks only for its own files, which it imports at the first call. They need packages that may be missing."""
    try:
        importlib.import_module("vllm.vllm_flash_attn.cute.interface")
    except ImportError:
        return False
    return True


def attend_on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    cu_seqlens_q: Tensor,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] | None,
    softcap: float,
    s_aux: Tensor | None,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    **_sizes: Any,
) -> tuple[Tensor, Tensor]:
    """Returns `out`, and the logarithm of each head's and query's sum of weights."""
    totals = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    starts = cu_seqlens_q.tolist()
    for row, (start, end) in enumerate(itertools.pairwise(starts)):
        if block_table is None or seqused_k is None:
            keys, values = k[start:end].float(), v[start:end].float()
        else:
            keys, values = (pages[block_table[row]].flatten(0, 1)[: seqused_k[row]].float() for pages in (k, v))
        for first in range(start, end, _CPU_QUERIES):
            some = slice(first, min(first + _CPU_QUERIES, end))
            grouped = q[some].float().unflatten(1, (keys.shape[1], -1))
            scores = torch.einsum("qhgc,thc->hgqt", grouped, keys) * softmax_scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if causal:
                ages = torch.arange(first, some.stop)[:, None] + (len(keys) - end) - torch.arange(len(keys))
                scores.masked_fill_((ages < 0) | (ages > (window_size[0] if window_size else len(keys))), -torch.inf)
            total = scores.logsumexp(-1)
            if s_aux is not None:
                total = torch.logaddexp(total, s_aux.float().view(keys.shape[1], -1, 1))
            out[some] = torch.einsum("hgqt,thc->qhgc", (scores - total[..., None]).exp(), values).flatten(1, 2)
            totals[:, some] = total.flatten(0, 1)
    return out, totals
