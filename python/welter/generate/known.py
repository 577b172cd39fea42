"""What Welter's own loop is known to do as `model.generate` does. Anything that is not listed here goes to that."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from transformers import GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from welter.generate.attention import GROUPED_ATTENTION
from welter.torch.merge import has_plain_forward
from welter.torch.plans import is_set_to_decode_ahead
from welter.torch.sharding import is_sharded
from welter.torch.tensor import PackedTensor

# The tests compare each one's scores with those of `model.generate`.
MODEL_TYPES = frozenset(
    """apertus arcee cohere cohere2 deepseek_v3 ernie4_5 ernie4_5_moe exaone4 gemma gemma2 gemma3 gemma3_text gemma4
    gemma4_text glm glm4 glm4_moe gpt2 gpt_neox gpt_oss granite granitemoe helium hunyuan_v1_dense llama ministral
    ministral3 mistral mixtral olmo olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3
    stablelm starcoder2""".split()  # noqa: SIM905
)
_PACKAGES_OF_MODULES = ("torch.nn.", "transformers.", "welter.", "peft.tuners.lora.")
_FIXED_ROPES = {"default", "linear", "llama3", "proportional", "yarn"}

# Settings that transformers turns into the logits processors, the stopping criteria and the inputs that the loop gets.
_SETTINGS = frozenset(
    """max_length max_new_tokens min_length min_new_tokens max_time pad_token_id bos_token_id eos_token_id do_sample
    num_return_sequences temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty
    no_repeat_ngram_size bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id
    forced_eos_token_id exponential_decay_length_penalty renormalize_logits remove_invalid_values
    transformers_version _from_model_config _commit_hash""".split()  # noqa: SIM905
)
_ARGUMENTS = frozenset(
    """input_ids attention_mask generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn
    streamer""".split()  # noqa: SIM905
)


def knows_model(model: Any) -> bool:
    """`exact=True` is not known: a cache of fixed size has attention round otherwise than in the BF16 model."""
    if type(model).__module__ == "peft.peft_model" and model.active_peft_config.peft_type == "LORA":
        model = model.get_base_model()
    kind, text = model.config.model_type, model.config.get_text_config()
    packed = (weight for weight in model.parameters() if isinstance(weight, PackedTensor))
    # A graph would run a hook only as it is captured. The hooks that decode ahead are the decoder's to replace.
    hookable = list(model.modules())[is_set_to_decode_ahead(model) :]
    return (
        (kind in MODEL_TYPES and type(model).__name__ == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
        and text._attn_implementation in ("sdpa", "eager", GROUPED_ATTENTION)
        and getattr(text, "is_causal", True)
        and getattr(text, "use_bidirectional_attention", None) in (None, False, "vision")
        and all(map(_is_as_written, model.modules()))
        and not any(module.training for module in model.modules() if module is model or isinstance(module, nn.Dropout))
        and not any(module._forward_pre_hooks or module._forward_hooks for module in hookable)
        and not (all_modules._global_forward_pre_hooks or all_modules._global_forward_hooks)
        and all(weight.device == model.device and not is_sharded(weight) for weight in model.parameters())
        and all(weight._storage.packing.mode != "exact" for weight in packed)
        and (model.device.type in ("cpu", "cuda") and not torch.is_autocast_enabled(model.device.type))
    )


def _is_as_written(module: nn.Module) -> bool:
    """Whether a library wrote the module, and nobody but Welter has replaced a method of it."""
    replaced = {name for name, value in vars(module).items() if callable(value) and hasattr(type(module), name)}
    is_known = type(module).__module__.startswith(_PACKAGES_OF_MODULES)
    return is_known and (not replaced or (replaced == {"forward"} and has_plain_forward(module)))


def knows_options(options: Mapping[str, Any]) -> bool:
    """Whether each of these arguments of `generate` is listed above, or has its default."""
    defaults = GenerationConfig._get_default_generation_params()
    others = ((name, value) for name, value in options.items() if name not in _ARGUMENTS | _SETTINGS)
    return all(
        value is None or (isinstance(value, int | float | str) and value == defaults.get(name, False))
        for name, value in others
    )


def knows_call(model: Any, prompts: Tensor, config: Any, max_length: int | None) -> bool:
    """`config` has the caller's settings merged with the model's, and `max_length` is that of the stopping criteria."""
    return (
        knows_options({name: getattr(config, name, None) for name in vars(GenerationConfig())})
        and prompts.device == model.device
        and max_length is not None
        and _has_fixed_positions(model.config.get_text_config(), max_length)
    )


def _has_fixed_positions(config: Any, max_length: int) -> bool:
    """Past its original context, long RoPE changes its frequencies, and Phi-3 computes its cache again."""
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes] if "rope_type" in ropes else filter(None, ropes.values()):
        is_short = rope["rope_type"] == "longrope" and max_length <= rope["original_max_position_embeddings"]
        if not (rope["rope_type"] in _FIXED_ROPES or is_short):
            return False
    return True
