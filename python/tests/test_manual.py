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
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import welter
import welter.torch as wt
from manual import PAGES, ROOT, blocks
from support import activations, assert_near, small_model
from welter import _core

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


def run_shell(page):
    done = subprocess.run(["bash", "-c", SHELL + blocks(page, "sh")[0]], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for name, heading in re.findall(r"\]\((?!https:)([^\s#)]*)#?([^\s)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not heading or heading in anchors(target)), f"{name}#{heading}"


def test_the_python_of_the_readme_and_its_reference_runs_in_order(real_bundle, capsys):
    welter.unpack(shutil.copytree(real_bundle, "smollm2.welter"), "smollm2")
    names = run_python(["README.md", "docs/python.md"], linear=torch.nn.Linear(256, 256, dtype=torch.bfloat16))
    assert re.search(r"Entropy is \w", capsys.readouterr().out)
    assert names["layer"].layout == "palette" and welter.verify("copy.welter", against="copy")["files"]


def test_the_packed_cache_fills_in_generation(real_bundle, device):
    model = AutoModelForCausalLM.from_pretrained(real_bundle, device_map=device)
    inputs = AutoTokenizer.from_pretrained(real_bundle)("Entropy is", return_tensors="pt").to(device)
    cache = run_python(["docs/kv-cache.md"], wt=wt, model=model, inputs=inputs)["cache"]
    assert cache.get_seq_length() > inputs["input_ids"].shape[1]


def test_the_commands_for_bundles_run_in_order(llama):
    for name in ("Llama-3.1-8B", "tuned", "run"):
        shutil.copytree(llama[0], name)
    Path("host").mkdir()
    Path("model.gguf").write_bytes(b"GGUF" + activations(64, 256).view(torch.uint8).numpy().tobytes())
    run_shell("docs/bundles.md")
    assert all(welter.verify(bundle, against=llama[0])["files"] for bundle in ("tuned.welter", "run"))
    assert {".mlp." in name for name in wt.load_file("part")} == {True}
    assert filecmp.cmp("model.gguf", "host/model.gguf", shallow=False)


def test_the_plan_can_be_read():
    (text,) = blocks("docs/tuning.md", "json")
    Path("plan.json").write_text(text)
    assert len(_core.read_plan("plan.json")) == len(json.loads(text)["buckets"][0]["matrices"])


@pytest.mark.gpu
def test_the_commands_for_tuning_save_a_plan_and_generate(real_bundle):
    shutil.copytree(real_bundle, "smollm2.welter")
    assert run_shell("docs/tuning.md").strip() and list(Path("cache/welter/plans").glob("*.json"))


@pytest.mark.gpu
def test_the_python_for_tuning_captures_the_models_step(real_bundle):
    model = AutoModelForCausalLM.from_pretrained(real_bundle, device_map="cuda")
    names = run_python(["docs/tuning.md"], wt=wt, model=model)
    names["graph"].replay()
    assert [step["tokens"] for step in names["report"]["steps"]] == [1, 8, 64]
    assert_near(names["logits"], model(names["ids"]).logits, 0.1)


@torch.no_grad()
def test_the_c_multiplies_and_loads_under_a_budget(device, tmp_path):
    model = small_model().to(device)
    model.save_pretrained("model")
    welter.pack("model", "smollm2.welter")
    text = C_FUNCTION % tuple(blocks("docs/c-api.md", "c"))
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
