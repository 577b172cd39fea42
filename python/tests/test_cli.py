import io
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, MambaConfig

import welter.torch as wt
from support import save_and_pack, small_model
from welter import cli
from welter.generate.transcript import Transcript, _as_plain_text

QUESTION = "What is the capital of France?"


@pytest.fixture
def generate(monkeypatch, capsys):
    """Runs `welter generate` in this process, which has PyTorch loaded. Returns its status, output and errors."""

    def run(*arguments, command="generate"):
        monkeypatch.setattr(sys, "argv", ["welter", command, *map(str, arguments)])
        capsys.readouterr()
        return cli.main(), *capsys.readouterr()

    return run


def welter_command(*arguments):
    return subprocess.run([sys.executable, "-m", "welter", *arguments], capture_output=True, text=True, check=False)


def test_one_command_has_the_native_subcommands_too(tmp_path):
    assert {"pack", "verify", "generate", "chat"} <= set(welter_command("--help").stdout.split())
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
    answer = model.generate(**prompt, max_new_tokens=8)[0, prompt.input_ids.shape[1] :]
    expected = tokenizer.decode(answer, skip_special_tokens=True)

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


def test_a_packed_cache_gives_the_same_text(device, generate, tmp_path):
    options = [
        byte_bundle(small_model(), tmp_path),
        "--prompt",
        "Hi",
        "--max-new-tokens",
        20,
        "--device",
        device,
        "--exact",
    ]
    plain, packed = (json.loads(generate(*options, "--json", "--kv-cache", kind)[1]) for kind in ("bf16", "palette"))
    assert packed["tokens"] == plain["tokens"] and packed["kv_cache"]["bytes"] > 0
    assert "pool entries" in generate(*options, "--kv-cache", "palette")[1]


def test_generate_names_a_missing_bundle(generate, tmp_path):
    status, _, errors = generate(tmp_path / "absent", "--prompt", "x")
    assert status == 1 and "absent: no such folder" in errors


def test_streamed_text_is_whole_characters_and_no_escapes(capsys):
    tokenizer = ByT5Tokenizer()
    transcript = Transcript(tokenizer, set(), prompt_count=1, shown=True)
    transcript.put(torch.tensor([[5, 6]]))
    for token in tokenizer("né 日本\x1b[2J\n!", add_special_tokens=False).input_ids:
        transcript.put(torch.tensor([token]))
    assert capsys.readouterr().out == "né 日本\\x1b[2J\n!"


TEMPLATE = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }};{% endfor %}a:"


def byte_bundle(model, folder, template=TEMPLATE):
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder / "model")
    return save_and_pack(model, folder)[1]


@pytest.fixture(scope="module")
def chat_bundle(tmp_path_factory):
    """FP32, and with weights large enough for an answer to depend on all of its prompt."""
    torch.manual_seed(0)
    model = small_model(dtype=torch.float32, initializer_range=0.2, vocab_size=128, max_position_embeddings=100)
    model.generation_config.update(do_sample=True, temperature=5.0, top_k=7)
    return byte_bundle(model, tmp_path_factory.mktemp("chat"))


@pytest.fixture
def answer(generate, chat_bundle):
    def run(*options, prompt="Hi", bundle=chat_bundle):
        status, output, errors = generate(
            bundle, "--prompt", prompt, "--max-new-tokens", 6, "--no-compile", "--json", *options
        )
        assert status == 0, errors
        return json.loads(output)["tokens"][0]

    return run


def test_sampling_follows_the_flags_the_seed_and_if_asked_the_model(answer):
    greedy, hot = answer(), answer("--temperature", 5)
    assert greedy != hot == answer("--temperature", 5) != answer("--temperature", 5, "--seed", 1)
    assert greedy == answer("--temperature", 5, "--top-k", 1) == answer("--temperature", 5, "--top-p", 1e-6)
    assert hot != answer("--model-defaults") == answer("--temperature", 5, "--top-k", 7)
    assert greedy == answer("--model-defaults", "--temperature", 0)


def test_a_system_message_goes_through_the_template(answer, generate, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(bundle := byte_bundle(small_model(), tmp_path, None))
    assert answer() != answer("--system", "Be brief") == answer("--system", "Be brief")
    for command, options in {"generate": ["--prompt", "Hi", "--system", "Be brief"], "chat": []}.items():
        status, _, errors = generate(bundle, *options, command=command)
        assert status == 1 and "no chat template" in errors
    picky = byte_bundle(model, tmp_path / "picky", "{{ raise_exception('No system role') }}")
    assert "No system role" in generate(picky, "--prompt", "Hi", "--system", "Be brief")[2]


def test_chat_keeps_the_conversation_until_it_is_cleared(generate, chat_bundle, monkeypatch):
    prompts, real = [], wt.generate
    monkeypatch.setattr(
        "welter.generate.commands.generate",
        lambda model, ids, **rest: prompts.append(ids[0]) or real(model, ids, **rest),
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n\n/help\nTwo\n/clear\nThree\n{'x' * 100}\n"))
    options = "--system", "S", "--max-new-tokens", 4, "--no-compile"
    status, output, errors = generate(chat_bundle, *options, command="chat")
    first, second, third = (ByT5Tokenizer().decode(prompt) for prompt in prompts)
    assert (first, third) == ("s:S;u:One;a:", "s:S;u:Three;a:")
    reply = second.removeprefix(first).removesuffix(";u:Two;a:")
    assert reply and output.startswith(_as_plain_text(reply))
    assert status == 1 and "context holds 100" in errors and "/exit" in errors
    monkeypatch.setattr(sys, "stdin", io.StringIO("/exit\nFour\n"))
    assert generate(chat_bundle, *options, command="chat")[:2] == (0, "") and len(prompts) == 3


def test_generate_runs_a_model_with_no_keys_and_values(answer, tmp_path):
    config = MambaConfig(vocab_size=256, hidden_size=256, num_hidden_layers=1, eos_token_id=1)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = answer("--device", "cpu", "--exact", bundle=byte_bundle(model, tmp_path))
    prompt = ByT5Tokenizer()("u:Hi;a:", add_special_tokens=False, return_tensors="pt").input_ids
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert tokens == reference.generate(prompt, max_new_tokens=6)[0, 7:].tolist()
