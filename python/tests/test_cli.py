import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

import welter.torch as wt
from support import random_tokens, small_model
from welter import _generate, cli
from welter.torch._attention import group_attention
from welter.torch._decoding import Decoder

QUESTION = "What is the capital of France?"


@pytest.fixture
def generate(monkeypatch, capsys):
    """Runs `welter generate` in this process, which has PyTorch loaded. Returns its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["welter", "generate", *map(str, arguments)])
        capsys.readouterr()
        return cli.main(), *capsys.readouterr()

    return run


def welter_command(*arguments):
    return subprocess.run([sys.executable, "-m", "welter", *arguments], capture_output=True, text=True, check=False)


def test_one_command_has_the_native_subcommands_too(tmp_path):
    assert {"pack", "verify", "generate"} <= set(welter_command("--help").stdout.split())
    missing = welter_command("verify", tmp_path / "absent")
    assert missing.returncode == 1 and "absent" in missing.stderr
    assert welter_command("frobnicate").returncode == 2
    assert welter_command("generate", "bundle", "--prompt", "x", "--max-new-tokens", "0").returncode == 2


def test_a_native_subcommand_ends_quietly_when_its_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "welter", "bench", "--shape", "64x64", "--tokens", "1", "--device", "cpu"]
    with os.fdopen(writing, "w") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


def test_generate_answers_as_transformers_does(device, generate, real_model, real_bundle):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    model = AutoModelForCausalLM.from_pretrained(real_model, device_map=device)
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=2)[0, -2:], skip_special_tokens=True)

    status, output, _ = generate(
        real_bundle, "--prompt", QUESTION, "--max-new-tokens", 8, "--device", device, "--exact"
    )
    assert status == 0 and output.startswith(expected)
    assert "tokens/s" in output and "Memory: weights" in output


def test_generate_reports_a_batch_as_json(device, generate, real_bundle):
    prompts = ["--prompt", "One, two,", "--prompt", "Monday, Tuesday, Wednesday,"]
    status, output, _ = generate(real_bundle, *prompts, "--raw", "--max-new-tokens", 4, "--device", device, "--json")
    figures = json.loads(output)
    assert status == 0 and [len(tokens) for tokens in figures["tokens"]] == [4, 4]
    assert figures["weight_bytes"] < 0.8 * figures["original_weight_bytes"]


def test_generate_names_a_missing_bundle(generate, tmp_path):
    status, _, errors = generate(tmp_path / "absent", "--prompt", "x")
    assert status == 1 and "absent: no such folder" in errors


def test_streamed_text_is_whole_characters_and_no_escapes(capsys):
    tokenizer = ByT5Tokenizer()
    transcript = _generate._Transcript(tokenizer, set(), prompt_count=1, shown=True)
    for token in tokenizer("né 日本\x1b[2J\n!", add_special_tokens=False).input_ids:
        transcript.add([token])
    assert capsys.readouterr().out == "né 日本\\x1b[2J\n!"


# FP32, so that no near tie between two tokens is broken differently. Mistral's window is shorter than the text.
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_the_decoder_continues_padded_prompts_as_generate_does(device, architecture):
    model = small_model(architecture, torch.float32).to(device)
    prompts = random_tokens(device=device)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], device=device)
    expected = model.generate(prompts, attention_mask=mask, max_new_tokens=8, pad_token_id=0)[:, 5:]
    group_attention(model)
    assert (model.config._attn_implementation == "sdpa") == (architecture == "gpt2")  # It alone shares no heads.
    decoder = Decoder(model, prompts, mask, max_new_tokens=8)
    assert list(decoder) == list(decoder) == expected.t().tolist()


@torch.no_grad()
def test_grouped_attention_gives_a_decode_step_the_same_logits(device):
    model, tokens = small_model("gemma3_text", torch.float32).to(device), random_tokens(device=device)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], device=device)
    expected = model(tokens, mask).logits[:, -1:]
    group_attention(model)
    cache = model(tokens[:, :-1], mask[:, :-1]).past_key_values
    torch.testing.assert_close(model(tokens[:, -1:], mask, past_key_values=cache).logits, expected, atol=1e-4, rtol=0)


def test_sampling_follows_the_seed(device):
    model, prompts = wt.compress(small_model().to(device), merge=True), random_tokens(device=device)
    decoder = Decoder(model, prompts, torch.ones_like(prompts), max_new_tokens=6, temperature=1.0)
    runs = [torch.manual_seed(seed) and list(decoder) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
