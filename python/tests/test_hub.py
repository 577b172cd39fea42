"""Names on the Hub work wherever a model is read, and nothing is downloaded unasked."""

import shutil
import subprocess

import pytest
import safetensors.torch
import torch

import welter
import welter.torch as wt
from support import activations, assert_same_bits
from welter import cli

COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub's client, with a model, its bundle and a fine-tune. It lists what it is asked for."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    weight, asked = activations(300, 700), []
    for name, values in {"base": weight, "tuned": weight + 0.01 * activations(300, 700)}.items():
        (folder := tmp_path / "remote" / name).mkdir(parents=True)
        safetensors.torch.save_file({"w": values}, folder / "model.safetensors")
        (folder / "pytorch_model.bin").write_bytes(b"the same weights")
    welter.pack("remote/base", "remote/bundle")

    def download(name, ignore_patterns=(), **options):
        asked.append(name)
        snapshot = tmp_path / "cache" / f"models--{name.replace('/', '--')}" / "snapshots" / COMMIT
        unwanted = shutil.ignore_patterns(*ignore_patterns)
        return shutil.copytree(
            tmp_path / name.replace("owner", "remote"), snapshot, ignore=unwanted, dirs_exist_ok=True
        )

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return asked


def command(*arguments):
    arguments = cli._with_hub_names_downloaded(list(arguments))
    return subprocess.run([cli.NATIVE_PROGRAM, *arguments], capture_output=True, text=True, check=False)


def test_python_takes_a_name_wherever_it_reads_a_model(hub, tmp_path):
    welter.pack("owner/base@v2", "packed")
    assert not (tmp_path / "packed/pytorch_model.bin").exists()
    welter.verify("packed", against="owner/base")
    welter.verify("owner/bundle", against="remote/base")  # A bundle comes with every file that its manifest lists.
    assert welter.inspect("owner/bundle")["is_bundle"] and not welter.inspect("owner/base")["is_bundle"]
    welter.unpack("owner/bundle", "restored")
    assert_same_bits(wt.load_file("owner/bundle")["w"], wt.load_file("restored")["w"])


@pytest.mark.parametrize(
    "arguments",
    [
        "pack --threads 1 owner/tuned delta --base=owner/base",
        "unpack --only w owner/bundle restored",
        "verify --json owner/bundle --against remote/base",
        "verify remote/bundle --against owner/bundle@refs/pr/1",
        "inspect --tensors -- owner/base",
        "bench --tokens 1 --once owner/bundle --device cpu",
    ],
)
def test_the_command_takes_a_name_wherever_it_reads_a_model(arguments, hub):
    result = command(*arguments.split())
    assert result.returncode == 0, result.stderr
    assert set(hub) == {word.rpartition("=")[2].partition("@")[0] for word in arguments.split() if "owner" in word}


def test_what_is_written_or_matched_is_never_taken_for_a_name(hub, tmp_path):
    for arguments in ("pack remote/base a/b", "pack owner/base --in-place", "unpack --in-place a/b", "update a/b"):
        command(*arguments.split())
    given = ["tune", "--plan=new/plan.json", "--tokens", "1", "owner/bundle"]
    assert cli._with_hub_names_downloaded(given)[:-1] == given[:-1]
    command("unpack", "remote/bundle", "restored", "--only", "unet/config.json")
    assert set(hub) == {"owner/bundle"}


@pytest.mark.filterwarnings("ignore:lost")
def test_a_deltas_base_is_downloaded_only_to_unpack_it_or_when_it_is_named(hub, tmp_path):
    welter.pack("remote/tuned", "delta", base="owner/base")
    shutil.rmtree(tmp_path / "cache")
    hub.clear()
    readers = [welter.verify, welter.inspect, wt.load_file]
    for read in (*readers, lambda folder: safetensors.torch.load_file(f"{folder}/model.safetensors")):
        with pytest.raises(welter.Error, match=f"owner/base@{COMMIT}"):
            read("delta")
    assert welter.unpack("delta", "salvaged", salvage=True)["losses"]
    for arguments in ("verify delta", "inspect delta --json", "unpack delta rest --salvage"):
        assert command(*arguments.split()).returncode == 1
    assert not hub and (tmp_path / "rest/pytorch_model.bin").exists()

    expected = wt.load_file("remote/tuned")["w"]
    assert_same_bits(wt.load_file("delta", base=f"owner/base@{COMMIT}")["w"], expected)
    (tmp_path / "cache/models--owner--base/snapshots" / COMMIT / "model.safetensors").unlink()
    assert command("unpack", "delta", "restored").returncode == 0
    assert torch.equal(wt.load_file("restored")["w"], expected) and hub == ["owner/base"] * 2
