"""How other libraries come to know bundles: by `import welter.torch` or `welter run`, and never unasked."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import safetensors
import safetensors.numpy
import torch
from transformers import AutoModelForCausalLM

import welter
import welter.torch as wt
from support import assert_same_bits
from welter import _versions

pytestmark = pytest.mark.filterwarnings("ignore:.*opaque bytes")

WEIGHT = torch.linspace(0, 1, 600_000).bfloat16().float()


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A folder with WEIGHT in two packed files: `w.safetensors` and `w.pt`."""
    plain, folder = tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("packed")
    safetensors.numpy.save_file({"w": WEIGHT.numpy()}, plain / "w.safetensors")
    torch.save({"w": WEIGHT}, plain / "w.pt")
    for file in plain.iterdir():
        assert welter.pack(file, folder / file.name)["stored_bytes"] < 0.6 * WEIGHT.nbytes
    return folder


def run(*command, cwd=None, **environment):
    command = [sys.executable, *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=cwd, env=os.environ | environment)


def test_names_that_were_bound_before_the_import_are_taught(llama, packed):
    code = """
import sys
from safetensors import safe_open as opened
from safetensors.torch import load_file
from torch import load
from transformers import LlamaForCausalLM
assert not [name for name in sys.modules if name.startswith("welter")]
import welter.torch
print(opened("w.safetensors", "pt").get_tensor("w")[-1].item(), load_file("w.safetensors")["w"][-1].item())
print(load("w.pt")["w"][-1].item(), type(LlamaForCausalLM.from_pretrained(sys.argv[1]).lm_head.weight).__name__)
print("diffusers" in sys.modules)
"""
    result = run("-c", code, llama[1], cwd=packed)
    assert result.stdout.split() == ["1.0", "1.0", "1.0", "PackedTensor", "False"], result.stderr


def test_libraries_that_are_imported_later_are_taught(llama):
    code = """
import sys, welter.torch
assert not {"transformers", "diffusers", "peft", "safetensors"} & set(sys.modules)
from transformers import LlamaForCausalLM
print(type(LlamaForCausalLM.from_pretrained(sys.argv[1]).lm_head.weight).__name__)
"""
    result = run("-c", code, llama[1])
    assert result.stdout.split() == ["PackedTensor"], result.stderr


def test_every_reader_that_was_not_taught_stops_and_says_what_to_do(llama, packed, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = AutoModelForCausalLM.from_pretrained(llama[0])
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    welter.pack(tmp_path / "pickled", in_place=True)
    model.save_pretrained(tmp_path / "sharded", bundle=True, max_shard_size="1MB")
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path / "adapter", bundle=True)
    diffusers.AutoencoderKL(block_out_channels=(32,)).save_pretrained(tmp_path / "vae", bundle=True)
    readers = [
        f"safetensors.safe_open('{packed}/w.safetensors', 'np')",
        f"safetensors.torch.load(open('{packed}/w.safetensors', 'rb').read())",
        f"torch.load('{packed}/w.pt')",
        f"torch.load('{packed}/w.pt', weights_only=False)",
        f"load('{llama[1]}')",
        "load('sharded', ignore_mismatched_sizes=True)",
        f"load('sharded', config='{llama[0]}', ignore_mismatched_sizes=True)",
        "load('pickled')",
        f"peft.PeftModel.from_pretrained(load('{llama[0]}'), 'adapter', ignore_mismatched_sizes=True)",
        "diffusers.AutoencoderKL.from_pretrained('vae', ignore_mismatched_sizes=True)",
        "diffusers.AutoencoderKL.from_single_file('vae/diffusion_pytorch_model.safetensors', config='vae')",
    ]
    code = """
import sys, traceback, diffusers, peft, safetensors.torch, torch, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
for reader in sys.argv[1:]:
    try:
        eval(reader)
        print("went on:", reader)
    except Exception:
        message = traceback.format_exc().lower()
        # PyTorch 2.16 refuses all but zip files unread, and advises weights_only=False, which shows our advice.
        is_unread = "cannot use ``weights_only=true`` with a checkpoint that is not in the zipfile format" in message
        if not is_unread and not all(advice in message for advice in ("import welter", "welter run", "welter unpack")):
            print("gave no advice:", reader, message)
assert not [name for name in sys.modules if name.startswith("welter")]
"""
    result = run("-c", code, *readers, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_torch_load_takes_a_packed_file_in_any_form(packed):
    path = packed / "w.pt"
    with path.open("rb") as file:
        for source in (path, str(path), file, io.BytesIO(path.read_bytes())):
            assert_same_bits(torch.load(source)["w"], WEIGHT)
    assert_same_bits(torch.load(f=path, mmap=True)["w"], WEIGHT)


def test_safetensors_reads_a_packed_file_for_another_framework(packed):
    assert (safetensors.numpy.load_file(packed / "w.safetensors")["w"] == WEIGHT.numpy()).all()
    assert (safetensors.numpy.load((packed / "w.safetensors").read_bytes())["w"] == WEIGHT.numpy()).all()


def test_the_replacements_pass_for_the_originals(llama):
    assert pickle.loads(pickle.dumps(torch.load)) is torch.load
    for folder in llama:
        with safetensors.safe_open(folder / "model.safetensors", framework="pt") as file:
            assert isinstance(file, safetensors.safe_open | None)
            assert isinstance(file, wt.safe_open) == (folder == llama[1])


def test_run_teaches_a_script_and_its_children(packed, tmp_path):
    child = "from safetensors import safe_open; print(safe_open('w.safetensors', 'pt').get_tensor('w')[-1].item())"
    (tmp_path / "script.py").write_text(f"""
import subprocess, sys
print(sys.argv[1:], [name for name in sys.modules if name.startswith(("welter", "torch"))], flush=True)
subprocess.run(["python", "-c", {child!r}], check=True)
import torch
print(torch.load("w.pt")["w"][-1].item())
sys.exit(7)
""")
    result = run("-m", "welter", "run", tmp_path / "script.py", "--help", "--", "a b", cwd=packed)
    assert (result.returncode, result.stdout) == (7, "['--help', '--', 'a b'] []\n1.0\n1.0\n"), result.stderr


@pytest.mark.parametrize("first", ["transformers.modeling_utils", "peft"])
def test_run_teaches_a_library_whose_own_import_brings_pytorch(first, llama):
    code = f"""
import {first}, sys, transformers
print(transformers.LlamaModel.from_pretrained(sys.argv[1]).embed_tokens.weight)
"""
    result = run("-m", "welter", "run", sys.executable, "-c", code, llama[1])
    assert "PackedTensor" in result.stdout, result.stderr


def test_run_keeps_the_environments_own_start_up_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')\nname = 'mine'")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    twice = ["-m", "welter", "run", "--", sys.executable] * 2
    result = run("-u", *twice, "-c", "import sitecustomize; print(sitecustomize.name)", PYTHONPATH=path)
    assert result.stdout.split()[-2:] == ["mine", "mine"] and not result.stderr


def test_run_names_a_program_that_is_missing():
    result = run("-m", "welter", "run", "no-such-program")
    assert (result.returncode, result.stderr) == (
        1,
        "welter: no-such-program cannot be run: No such file or directory\n",
    )
    assert run("-m", "welter", "run").returncode == 2


def test_an_old_pytorch_gets_one_sentence(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.7.1+cu126'")
    command = run("-m", "welter", "chat", "bundle", cwd=tmp_path).stderr
    assert command == "welter: Welter does not work with torch 2.7.1+cu126: run `pip install 'torch>=2.8,<3'`.\n"
    assert run("-c", "import welter.torch", cwd=tmp_path).stderr.endswith(command.removeprefix("welter: "))


def test_the_package_declares_the_ranges_that_it_checks():
    declared = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    for name, (lowest, too_new) in _versions.RANGES.items():
        assert f'"{name}>={lowest},<{too_new}"' in declared or name == "vllm"  # Welter never installs vLLM.
        for build in (".0.dev0", ".0a0+git1234", ".12+cu130"):
            assert _versions.complaint(name, lowest + build) is None
            assert _versions.complaint(name, too_new + build) and _versions.complaint(name, "0.9" + build)
