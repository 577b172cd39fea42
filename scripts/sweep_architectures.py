"""Tries Welter on every architecture in transformers, and exits with 1 if it fails on one.

Usage: sweep_architectures.py weights|outputs [MODEL_TYPE]...

weights  Builds each model at its default size, without memory, and names the large weights that would stay BF16.
         An expert's among them is a failure.
outputs  Shrinks each causal language model, and compares its logits when packed, and its text with a `PackedCache`,
         with transformers' own. One that transformers cannot run at that size is named and passed over.
"""

import contextlib
import copy
import logging
import sys
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

import welter.torch as wt
from welter.generate.decoder import cache_argument
from welter.torch.models import find_packable

LARGE_SHARE = 0.01
MOST_PARAMETERS = 60_000_000
SMALL_SIZES = {
    512: "vocab_size vocab_size_per_layer_input",
    256: "hidden_size d_model n_embd embedding_size word_embed_proj_dim intermediate_size intermediate_size_mlp "
    "ffn_dim decoder_ffn_dim encoder_ffn_dim moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size d_inner "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size lru_width",
    64: "head_dim kv_channels",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok moe_topk moe_top_k moe_k",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id",
}
# What else those sizes take in some architectures.
ADJUSTMENTS = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 64, "mamba_chunk_size": 8},
    "dots1": {"n_shared_experts": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def small_config(model_type: str) -> transformers.PreTrainedConfig:
    def shrunk(config: transformers.PreTrainedConfig) -> dict:
        fields = config.to_dict()
        changes = {name: size for size, names in SMALL_SIZES.items() for name in names.split() if name in fields}
        changes = {name: size for name, size in changes.items() if not isinstance(fields[name], list)}
        if "qk_rope_head_dim" in fields:
            changes.pop("head_dim", None)
        layers = getattr(config, "num_hidden_layers", None)
        per_layer = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == layers}
        if "per_layer_config" in fields:
            changes["per_layer_config"] = {}
        parts = {name: getattr(config, name) for name in config.sub_configs if getattr(config, name, None)}
        changes |= {name: value[:3] + value[-1:] for name, value in per_layer.items()}
        return changes | {name: part.to_dict() | shrunk(part) for name, part in parts.items()}

    changes = shrunk(transformers.AutoConfig.for_model(model_type)) | ADJUSTMENTS.get(model_type, {})
    return transformers.AutoConfig.for_model(model_type, **changes)


def weights_left(model_type: str) -> set[str] | None:
    """The kinds of weight that are a large share of the model and cannot be packed, or None if it cannot be built."""
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    try:
        with torch.device("meta"):
            auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
            model = auto.from_config(transformers.AutoConfig.for_model(model_type))
    except Exception:  # It has no default configuration, or needs another library.
        return None
    packable, counts = find_packable(model), defaultdict(int)
    for name, weight in model.named_parameters():
        owner, _, attribute = name.rpartition(".")
        if name not in packable and weight.dim() > 1:
            counts[f"{type(model.get_submodule(owner)).__name__}.{attribute}"] += weight.numel()
    return {kind for kind, count in counts.items() if count > LARGE_SHARE * model.num_parameters()}


def sweep_weights(model_types: list[str]) -> bool:
    users, unbuilt = defaultdict(list), []
    for model_type in model_types:
        kinds = weights_left(model_type)
        unbuilt += [model_type] * (kinds is None)
        for kind in kinds or ():
            users[kind].append(model_type)
    for kind, names in sorted(users.items()):
        print(f"{kind}: {' '.join(names)}")
    print(f"{len(model_types) - len(unbuilt)} architectures built. Not built: {' '.join(unbuilt)}")
    return not any("expert" in kind.lower() for kind in users)


@torch.no_grad()
def compare_outputs(model_type: str) -> str:
    """Returns "right", or "passed over" or "FAILED" with the cause."""
    torch.manual_seed(0)
    tokens = torch.randint(3, 30, (2, 6))
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 4, "eos_token_id": None, "do_sample": False}
    try:
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(small_config(model_type)).num_parameters()
        if size > MOST_PARAMETERS:
            return "passed over: still large"
        model = transformers.AutoModelForCausalLM.from_config(small_config(model_type), dtype=torch.bfloat16).eval()
        expected, wide = model(tokens).logits.float(), copy.deepcopy(model).float()
        rounding = (wide(tokens).logits - expected).norm()
        model.generate(tokens, **options)
    except Exception as error:
        return f"passed over: {error!r:.100}"
    try:
        if model._supports_default_dynamic_cache() and hasattr(model.config, "use_cache"):
            options |= {"use_cache": True, "cache_implementation": None}
            caches = wt.PackedCache(model.config), transformers.DynamicCache(config=model.config)
            texts = (model.generate(tokens, **{cache_argument(model): cache}, **options) for cache in caches)
            assert torch.equal(*texts), "the packed cache changes the text"
        assert torch.equal(wt.compress(model, exact=True)(tokens).logits.float(), expected), "exact logits differ"
        distance = (wt.compress(model, merge=True)(tokens).logits - expected).norm()
        assert distance <= max(3 * rounding, 0.02 * expected.norm()), "the logits differ by more than rounding"
        wt.generate(model, tokens, **options)
    except Exception as error:
        return f"FAILED: {error!r:.300}"
    return "right"


def sweep_outputs(model_types: list[str]) -> bool:
    verdicts = []
    for model_type in model_types:
        with contextlib.redirect_stdout(None):
            verdicts.append(compare_outputs(model_type))
        if verdicts[-1] != "right":
            print(f"{model_type}: {verdicts[-1]}", flush=True)
    print(f"{verdicts.count('right')} of {len(verdicts)} architectures are right")
    return "right" in verdicts and not any(verdict.startswith("FAILED") for verdict in verdicts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    match sys.argv[1:]:
        case ["weights", *chosen]:
            sys.exit(not sweep_weights(chosen or sorted({*MODEL_MAPPING_NAMES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES})))
        case ["outputs", *chosen]:
            sys.exit(not sweep_outputs(chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
        case _:
            sys.exit(__doc__)
