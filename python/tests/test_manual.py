"""The manual's links lead somewhere, and its programs run as they are written."""

import ctypes
import filecmp
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from matplotlib.image import imread
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import welter
import welter.torch as wt
from manual import PAGES, ROOT, blocks, commands
from support import activations, assert_near, assert_same_weights, packed_names, small_model
from welter import _core

HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILDING = ("make ", "source .venv/")  # These make the environment that the tests run in.
SERVING = ("vllm serve ", "curl ")  # test_vllm_server.py runs these.
SHELL = f"""set -eo pipefail
welter() {{ {shlex.quote(sys.executable)} -m welter "$@"; }}
ssh() {{ (cd "$1" && "${{@:2}}"); }}  # A host is a folder here.
"""
C_FUNCTION = """#include <stdio.h>
#include <welter/welter.h>
int run(void* stream, const welter_bf16* x, welter_bf16* y, int64_t tokens, void* workspace) {
  %s
  const welter_source sources[] = {source};
  const size_t count = 1, budget_bytes = 1 << 30;
  welter_layout layouts[1];
  welter_matrix* matrices[1] = {NULL};
  %s
  return matrices[0] != NULL;
}"""


@pytest.fixture(autouse=True)
def empty_folder(no_plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^a-z0-9_ -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_python(pages, **names):
    for page in pages:
        for block in blocks(page, "python"):
            exec(compile(block, page, "exec"), names)
    return names


def run_script(script):
    done = subprocess.run(["bash", "-c", SHELL + script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_shell(page):
    return run_script(blocks(page, "sh")[0])


def run_commands(page, model=HUB_NAME):
    """Runs a page's commands, with a local model in place of the Hub's."""
    script = "\n".join(line for line in commands(page) if not line.startswith(BUILDING + SERVING))
    return run_script(script.replace(HUB_NAME, shlex.quote(str(model))))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for name, heading in re.findall(r"\]\((?!https:)([^\s#)]*)#?([^\s)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not heading or heading in anchors(target)), f"{name}#{heading}"


def test_the_readmes_make_targets_exist():
    targets = {line.split()[1] for line in commands("README.md") if line.startswith("make ")}
    assert "test" in targets and targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_the_readme_and_the_python_of_its_reference_run_in_order(real_model, capsys):
    run_commands("README.md", real_model)
    assert welter.verify("smollm2.welter", against="smollm2")["files"]
    linear = torch.nn.Linear(256, 256, dtype=torch.bfloat16)
    names = run_python(["README.md", "docs/reference/python.md"], linear=linear)
    assert re.search(r"Entropy is \w", capsys.readouterr().out)
    assert names["layer"].layout == "palette" and welter.verify("copy.welter", against="copy")["files"]


def test_the_page_on_streaming_runs(llama):
    shutil.copytree(llama[1], "smollm2.welter")
    assert run_python(["docs/reference/streaming.md"])["model"].lm_head.layout == "stored"


def test_the_guide_to_serving_packs_the_bundle_that_it_serves(llama):
    run_commands("docs/guides/serve.md", llama[0])
    assert welter.verify("smollm2.welter", against=llama[0])["files"]


def test_a_shipped_model_arrives_whole_in_each_form():
    model = small_model()
    model.save_pretrained("base")
    model.lm_head.weight.data[0] += 1
    model.save_pretrained("tuned")
    run_commands("docs/guides/ship.md")
    assert_same_weights(run_python(["docs/guides/ship.md"])["model"], model)
    assert welter.verify("delta.welter")["stored_bytes"] < 0.1 * welter.verify("tuned.welter")["stored_bytes"]
    for base in ("base", "received/their-base"):
        shutil.rmtree(base)
    for original in ("tuned", "received/tuned", "received/tuned-from-delta"):
        assert welter.verify("received/whole.welter", against=original)["files"]


def small_image_pipeline():
    """Stable Diffusion 3 with random weights, and a tokenizer that knows no words."""
    diffusers = pytest.importorskip("diffusers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=8)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "num_attention_heads": 1}
    clip = transformers.CLIPTextConfig(**sizes, num_hidden_layers=1, vocab_size=4, bos_token_id=1, eos_token_id=2)
    t5 = transformers.T5Config(d_model=256, d_ff=256, num_heads=4, num_layers=1, vocab_size=4)
    sizes = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "num_layers": 1, "num_attention_heads": 4}
    sizes |= {"caption_projection_dim": 256, "joint_attention_dim": 256, "pooled_projection_dim": 16}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(**sizes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.0),
        text_encoder=transformers.CLIPTextModelWithProjection(clip).eval(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip).eval(),
        text_encoder_3=transformers.T5EncoderModel(t5).eval(),
        **dict.fromkeys(["tokenizer", "tokenizer_2", "tokenizer_3"], tokenizer),
    ).to(torch.bfloat16)


def test_the_guide_to_images_draws_the_originals_image_in_less_memory(capsys):
    original = small_image_pipeline()
    original.save_pretrained("pipeline")
    layer = "transformer.transformer_blocks.0.ff.net.2"
    lora = {f"{layer}.lora_A.weight": torch.randn(4, 1024), f"{layer}.lora_B.weight": torch.randn(256, 4)}
    save_file(lora, "lora.safetensors")
    run_commands("docs/guides/images.md")
    page = run_python(["docs/guides/images.md"])
    page["draw"](original.to(page["device"]), "bf16.png")
    original.load_lora_weights("lora.safetensors")
    page["draw"](original, "tuned.png")

    sizes = re.findall(r"take (\d+) bytes", capsys.readouterr().out.replace(",", ""))
    palette, huffman, streamed, _, fused, fp16, bf16, _ = map(int, sizes)
    assert streamed <= huffman < palette < 0.8 * bf16 and max(fused, fp16) < 0.9 * bf16
    assert packed_names(page["pipeline"].text_encoder_3)
    plain, tuned = imread("bf16.png"), imread("tuned.png")
    assert plain.std() > 0.05 and abs(tuned - plain).mean() > 0.04
    for name in ("palette", "huffman", "streamed", "lora", "fused"):
        assert abs(imread(f"{name}.png") - (tuned if name in ("lora", "fused") else plain)).mean() < 0.02
    page["draw"](page["load"](torch.float16).to(page["device"]), "cast.png")
    assert (imread("fp16.png") == imread("cast.png")).all()


def test_the_packed_cache_fills_in_generation(real_bundle, device):
    model = AutoModelForCausalLM.from_pretrained(real_bundle, device_map=device)
    inputs = AutoTokenizer.from_pretrained(real_bundle)("Entropy is", return_tensors="pt").to(device)
    cache = run_python(["docs/reference/kv-cache.md"], wt=wt, model=model, inputs=inputs)["cache"]
    assert cache.get_seq_length() > inputs["input_ids"].shape[1]


def test_the_commands_for_bundles_run_in_order(llama):
    for name in ("Llama-3.1-8B", "tuned", "run"):
        shutil.copytree(llama[0], name)
    Path("host").mkdir()
    Path("model.gguf").write_bytes(b"GGUF" + activations(64, 256).view(torch.uint8).numpy().tobytes())
    run_shell("docs/reference/bundles.md")
    assert all(welter.verify(bundle, against=llama[0])["files"] for bundle in ("tuned.welter", "run"))
    assert {".mlp." in name for name in wt.load_file("part")} == {True}
    assert filecmp.cmp("model.gguf", "host/model.gguf", shallow=False)


def test_the_plan_can_be_read():
    (text,) = blocks("docs/reference/tuning.md", "json")
    Path("plan.json").write_text(text)
    assert len(_core.read_plan("plan.json")) == len(json.loads(text)["buckets"][0]["matrices"])


@pytest.mark.gpu
def test_the_commands_for_tuning_save_a_plan_and_generate(real_bundle):
    shutil.copytree(real_bundle, "smollm2.welter")
    assert run_shell("docs/reference/tuning.md").strip() and list(Path("cache/welter/plans").glob("*.json"))


@pytest.mark.gpu
def test_the_python_for_tuning_captures_the_models_step(real_bundle):
    model = AutoModelForCausalLM.from_pretrained(real_bundle, device_map="cuda")
    names = run_python(["docs/reference/tuning.md"], wt=wt, model=model)
    names["graph"].replay()
    assert [step["tokens"] for step in names["report"]["steps"]] == [1, 8, 64]
    assert_near(names["logits"], model(names["ids"]).logits, 0.1)


@torch.no_grad()
def test_the_c_multiplies_and_loads_under_a_budget(device, tmp_path):
    model = small_model().to(device)
    model.save_pretrained("model")
    welter.pack("model", "smollm2.welter")
    text = C_FUNCTION % tuple(blocks("docs/reference/c-api.md", "c"))
    if device == "cpu":  # As the line's own comment says.
        text = re.sub(r"(\{\.device.*\}); +// or (.*)", r"\2;", text)
    Path("run.c").write_text(text)
    subprocess.run(["cc", "-std=c99", "-Werror", "-shared", "-fPIC", f"-I{ROOT}/include", "run.c"], check=True)
    ctypes.CDLL(_core.__file__, ctypes.RTLD_GLOBAL)  # The extension links libwelter.

    mlp, x = model.model.layers[0].mlp, activations(3, model.config.hidden_size, device=device)
    expected = F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)
    y, workspace = torch.zeros_like(expected), x.new_empty(1 << 24)
    x_at, y_at, workspace_at = (ctypes.c_void_p(each.data_ptr()) for each in (x, y, workspace))
    assert ctypes.CDLL(str(tmp_path / "a.out")).run(None, x_at, y_at, ctypes.c_int64(len(x)), workspace_at) == 1
    assert_near(y, expected, 0.02)
