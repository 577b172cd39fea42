"""Grouped-query attention for a decode step that reads the cache once.

Given a mask, as a static cache always is, transformers' own copies each key and value head for every query head that
shares it. For a batch, those copies take longer than the products do.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

GROUPED_ATTENTION = "welter_grouped"


def group_attention(model: Any) -> None:
    """Switches `model` to this attention, if it shares heads and would otherwise use transformers' `sdpa`."""
    shares_heads = any(getattr(module, "num_key_value_groups", 1) > 1 for module in model.modules())
    if shares_heads and model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(GROUPED_ATTENTION)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    batch, heads, length, width = query.shape
    has_one_mask = attention_mask is not None and attention_mask.shape[1] == 1 and options.get("position_bias") is None
    if length > 1 or not has_one_mask or options.get("dropout"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # The heads of a group become that many queries of one head.
    queries = query.reshape(batch, key.shape[1], -1, width)
    output = F.scaled_dot_product_attention(queries, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(GROUPED_ATTENTION, _attend)
AttentionMaskInterface.register(GROUPED_ATTENTION, sdpa_mask)
