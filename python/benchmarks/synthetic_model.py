"""Checkpoints of well-known models' shapes, with `gaussian` weights and a tokenizer that has a word for each token."""

from pathlib import Path
from typing import Any

import torch

_FIELDS = (
    "model_type hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
)
SHAPES = {
    "llama-8b": ("llama", 4096, 14336, 32, 32, 8, 128256),
    "qwen3-32b": ("qwen3", 5120, 25600, 64, 64, 8, 151936),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936),
    "tiny": ("llama", 256, 512, 2, 2, 1, 1024),
}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def write_model(folder: Path, shape: str, layers: int | None = None, has_weights: bool = True) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    fields: dict[str, Any] = dict(zip(_FIELDS.split(), SHAPES[shape], strict=True))
    fields |= {"num_hidden_layers": layers or fields["num_hidden_layers"], "max_position_embeddings": 16384}
    config = AutoConfig.for_model(**fields, head_dim=128, **(_EXPERTS if fields["model_type"] == "qwen3_moe" else {}))
    torch.manual_seed(0)
    with torch.device("meta" if not has_weights else "cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if has_weights:
        model.save_pretrained(folder, max_shard_size="4GB")
    else:
        model.config.update({"architectures": [type(model).__name__]})
        model.config.save_pretrained(folder)

    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
