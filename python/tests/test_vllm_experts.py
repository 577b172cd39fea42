"""Mixtures of experts in the real vLLM. `make test-vllm` runs this."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support import (
    ARCHITECTURES,
    assert_near,
    assert_same_bits,
    save_and_pack,
    small_model,
)
from vllm_support import assert_same_logits, centred_logits, engine, weights_of

pytestmark = pytest.mark.usefixtures("private_vllm")


EXPERTS = {
    "mixtral": ("mixtral", {}, {}),
    "stacked_checkpoint": ("qwen3_moe", {"save_original_format": False}, {}),
    "tensor_parallel": ("mixtral", {}, {"tensor_parallel_size": 2}),
    "expert_parallel": ("qwen3_moe", {}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
}


@pytest.mark.parametrize("case", EXPERTS)
def test_experts(case, tmp_path):
    architecture, save_options, options = EXPERTS[case]
    reference = small_model(architecture, initializer_range=0.05)  # So that the experts weigh in the logits.
    with engine(save_and_pack(reference, tmp_path, **save_options)[1], **options) as llm:
        assert_same_logits(llm, reference)
        held = weights_of(llm, tmp_path)
    parts = [values for packed, _ in held for name, (values, _) in packed.items() if name.endswith("w2_weight")]
    joined = torch.cat(parts, 0 if case == "expert_parallel" else 2)
    assert_same_bits(joined, reference.model.layers[0].mlp.experts.down_proj)


_SHARED = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "initializer_range": 0.05}
# Each has a shared expert. The first has latent attention too, and the second linear attention.
HYBRIDS = {
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "q_lora_rank": 256, "num_key_value_heads": 4},
    "qwen3_next": {"num_experts": 4, "shared_expert_intermediate_size": 128}
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_hybrid_architectures_match_vllms_own_bf16(architecture, tmp_path):
    config = AutoConfig.for_model(architecture, **ARCHITECTURES["llama"] | _SHARED | HYBRIDS[architecture])
    original, bundle = save_and_pack(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tmp_path)
    with engine(original) as llm:
        expected = centred_logits(llm)
    with engine(bundle) as llm:
        assert_near(centred_logits(llm), expected)
        assert any("shared_expert" in name for name in weights_of(llm, tmp_path)[0][0])
