"""Small models and comparisons that several test files use."""

import json
import re
import weakref

import pytest
import torch
import transformers
from torch import nn

import welter
import welter.torch as wt

VOCABULARY = 256
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_T5 = {"d_model": 256, "d_ff": 256, "d_kv": 64, "num_heads": 4, "num_layers": 1, "decoder_start_token_id": 0}
ARCHITECTURES = {
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma": _DECODER,
    "gemma3_text": _DECODER,
    "phi3": _DECODER,
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 256, "n_layer": 1, "n_head": 4, "n_positions": 64, "n_inner": 512},
    "t5": _T5 | {"vocab_size": VOCABULARY},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
_WIDE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
_WIDE |= {"head_dim": 128, "vocab_size": 4096, "max_position_embeddings": 8192, "initializer_range": 0.03}
# These are wide enough for cuBLAS to cut its sums.
WIDE_MODELS = {
    "qwen2": _WIDE,  # It has biases.
    "gemma3_text": _WIDE,  # It has GELU, more norms and a sliding window.
    "qwen3_moe": _WIDE | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768},
}


def auto_class(architecture):
    return transformers.AutoModelForSeq2SeqLM if architecture == "t5" else transformers.AutoModelForCausalLM


def small_model(architecture="llama", dtype=torch.bfloat16, **overrides):
    config = transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture] | overrides)
    model = auto_class(architecture).from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start as zeros, which would hide a bias that is left out.
            nn.init.normal_(parameter, std=0.1)
    return model.eval()


def save_and_pack(model, folder, **save_options):
    model.save_pretrained(folder / "model", **save_options)
    welter.pack(folder / "model", folder / "bundle")
    return folder / "model", folder / "bundle"


def random_tokens(batch=2, length=5, device="cpu"):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


@torch.no_grad()
def logits_of(model, tokens=None):
    tokens = random_tokens(device=model.device) if tokens is None else tokens
    decoder_inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **decoder_inputs).logits


def bf16_linear(in_features=256, out_features=384, bias=True, device="cpu"):
    return nn.Linear(in_features, out_features, bias, device=device, dtype=torch.bfloat16)


def activations(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def packed_names(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, weight in parameters if isinstance(weight, wt.PackedTensor)}


def watch_decoded_bytes(stored_tensor_class, monkeypatch):
    """A list that gains, as each tensor of a bundle is read, the bytes of all those read that are still alive."""
    decoded, held_bytes, read = weakref.WeakSet(), [], stored_tensor_class.read

    def read_and_count(*arguments, **options):
        tensor = read(*arguments, **options)
        decoded.add(tensor.untyped_storage())
        held_bytes.append(sum(storage.nbytes() for storage in decoded))
        return tensor

    monkeypatch.setattr(stored_tensor_class, "read", read_and_count)
    return held_bytes


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (
        tensor.detach().contiguous().cpu().reshape(-1).view(torch.uint8) for tensor in (actual, expected)
    )
    assert torch.equal(actual, expected)


def assert_same_weights(model, reference):
    state, expected = model.state_dict(), reference.state_dict()
    assert state.keys() == expected.keys()
    for name in expected:
        assert_same_bits(state[name], expected[name])


def assert_near(actual, expected, tolerance=0.02):
    """Within a few BF16 roundings, relative to the outputs' size."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual.float().cpu() - expected.float().cpu()).norm() <= tolerance * expected.float().cpu().norm()


def least_budget(load):
    with pytest.raises(welter.Error, match="least that would do") as refusal:
        load("1kB")
    return int(re.search(r"is (\d+) bytes", str(refusal.value))[1])


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def flip_bit(file, share=0.5):
    """Damages the byte that lies this far into `file`."""
    data = bytearray(file.read_bytes())
    data[int(len(data) * share)] ^= 1
    file.write_bytes(data)
