"""Models and prompts for the tests of the packed KV cache in vLLM."""

import torch

from support import VOCABULARY
from vllm_support import model_of

PACKED = {"kv_cache": "palette"}
CHUNKED = {"max_model_len": 256, "max_num_seqs": 6, "max_num_batched_tokens": 48, "block_size": 16}
RARE = range(VOCABULARY - 8, VOCABULARY)  # Tokens that `with_overflows` singles out.


def with_overflows(model):
    """In the first layer, half the channels of a rare token's values are tiny. No sheet has the patches for that."""
    table, values = model.model.embed_tokens.weight.data, model.model.layers[0].self_attn.v_proj.weight.data
    table[RARE, 0] = 0
    values[::2, 1:] *= 2**-40
    table[: RARE[0], 0] = 0.1
    model.lm_head.weight.data[RARE] = 0  # So none is generated.
    return model


def prompts_of(*lengths, shared=0, rare=False):
    prefix = torch.randint(2, RARE[0], (shared,)).tolist()
    prompts = [prefix + torch.randint(2, RARE[0], (length,)).tolist() for length in lengths]
    for prompt in prompts if rare else ():
        prompt[5::16] = [RARE[1]] * len(prompt[5::16])
    return prompts


def pool_of(llm):
    (pool,) = llm.collective_rpc(lambda worker: worker.welter_store)[0].pools.values()
    return pool


def with_noisy_cache(model):
    """Half the channels of all keys and values are tiny, so every sheet overflows."""
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data[::2] *= 2**-40
        layer.self_attn.k_proj.weight.data[::2] *= 2**-40
    return model


def hybrid_model():
    """One recurrent layer, and one whose values all overflow."""
    layers = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 2}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "moe_intermediate_size": 128}
    model = model_of("qwen3_next", **layers, **heads, num_experts_per_tok=2, shared_expert_intermediate_size=128)
    model.model.layers[1].self_attn.v_proj.weight.data[::2] *= 2**-40
    return model


def latent_model(monkeypatch, **overrides):
    """DeepSeek V3 without experts. Half the channels of its first layer's latents are tiny, so those overflow."""
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.platforms.cpu import CpuPlatform

    def keep_chunks_and_prefixes(engine, update=CpuPlatform.check_and_update_config):
        """vLLM turns them off for its own MLA kernel on a CPU."""
        scheduler, cache = engine.scheduler_config, engine.cache_config
        before = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        update(engine)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = before

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_chunks_and_prefixes))
    # With its kernel for CPUs, vLLM rotates a part of each head wrongly, whatever the cache.
    monkeypatch.setattr(RotaryEmbedding, "forward_cpu", RotaryEmbedding.forward_native)
    sizes = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 128, "first_k_dense_replace": 2}
    model = model_of("deepseek_v3", **sizes | {"initializer_range": 0.04} | overrides)
    model.model.layers[0].self_attn.kv_a_layernorm.weight.data[::2] *= 2**-40
    return model


def packed_layers_of(llm):
    """The numbers of the layers whose cache is packed."""
    (names,) = llm.collective_rpc(lambda worker: list(worker._packed_layers))
    return [int(part) for name in names for part in name.split(".") if part.isdigit()]
