"""`save_pretrained` where a bundle is written or written over."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import welter
import welter.torch as wt
from support import assert_same_weights, packed_names, small_model
from welter import _core

load = AutoModelForCausalLM.from_pretrained
SHARDED = {"max_shard_size": "300KB"}
WAYS = [{}, {"bundle": True}, SHARDED, {"bundle": True, **SHARDED}]


def files_in(folder):
    """Each file's identity and contents."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): (path.stat().st_ino, path.read_bytes()) for path in files}


@pytest.fixture
def volume(tmp_path):
    """Mounts a tmpfs of the given size."""
    (folder := tmp_path / "volume").mkdir()

    def mount(size_bytes):
        command = ["mount", "-t", "tmpfs", "-o", f"size={int(size_bytes)}", "welter-test", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            pytest.skip(f"needs leave to mount a tmpfs, as under `unshare -rm`: {result.stderr.splitlines()[0]}")
        return folder

    yield mount
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(
    ("before", "after"), [pair for pair in itertools.product(WAYS, WAYS) if "bundle" in pair[0] | pair[1]], ids=str
)
def test_a_save_replaces_the_model_and_touches_nothing_else(before, after, tmp_path):
    folder, new = tmp_path / "out", small_model(num_hidden_layers=2)
    new.save_pretrained(folder / "checkpoint-1")
    (folder / "tokens.bin").write_bytes(bytes(2 << 20))
    safetensors.torch.save_file({"w": torch.ones(999, 999)}, folder / "model.ema.safetensors")
    others = files_in(folder)
    small_model().save_pretrained(folder, **before)
    new.save_pretrained(folder, **after)

    new.save_pretrained(tmp_path / "fresh", **after)
    assert files_in(folder).items() >= others.items()
    assert files_in(folder).keys() - others.keys() == files_in(tmp_path / "fresh").keys()
    assert (folder / "welter.manifest").exists() == ("bundle" in after) == bool(packed_names(load(folder)))
    shutil.rmtree(folder / "checkpoint-1")
    assert_same_weights(load(folder), new)


def test_no_shard_of_a_saved_bundle_needs_another(tmp_path):
    model = small_model(num_hidden_layers=2)
    model.model.layers[1].load_state_dict(model.model.layers[0].state_dict())
    model.save_pretrained(tmp_path, bundle=True, **SHARDED)
    assert welter.verify(tmp_path)
    assert not any(_core.TensorReader.of_all([file]).needed_files() for file in tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("bundle", [False, True])
def test_a_save_over_a_bundle_that_was_edited_keeps_the_edits(bundle, llama, tmp_path, monkeypatch):
    folder, model = shutil.copytree(llama[1], tmp_path / "saved"), small_model()
    (folder / "notes.txt").write_text("mine")
    (folder / "generation_config.json").write_text("{}")
    (folder / "model.safetensors").unlink()
    monkeypatch.chdir(folder)
    model.save_pretrained(save_directory=".", bundle=bundle)
    assert_same_weights(load("."), model)
    assert (folder / "notes.txt").read_text() == "mine" and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("options", [{}, {"bundle": True}, {"bundle": True, **SHARDED}], ids=str)
def test_private_files_stay_private_throughout(options, llama, tmp_path, monkeypatch):
    folder, staging_modes, save_files = shutil.copytree(llama[1], tmp_path / "saved"), [], _core.save_files
    for file in folder.iterdir():
        file.chmod(0o600)

    def watch(staged, *arguments):
        staging_modes.append(staged.parent.stat().st_mode & 0o777)
        return save_files(staged, *arguments)

    monkeypatch.setattr(_core, "save_files", watch)
    small_model().save_pretrained(folder, **options)
    assert staging_modes == [0o700]
    assert {file.name for file in folder.iterdir() if file.stat().st_mode & 0o077} <= {"model.safetensors.index.json"}


def test_a_base_makes_a_delta_or_is_refused(llama, tmp_path):
    base, model = shutil.copytree(llama[1], tmp_path / "run/base"), load(llama[0])
    model.model.layers[0].mlp.up_proj.weight.data[0] += 1
    with pytest.raises(ValueError, match="bundle=True"):
        model.save_pretrained(tmp_path / "run/delta", base=base)
    with pytest.raises(welter.Error, match="base"):
        model.save_pretrained(base, bundle=True, base=base)
    assert_same_weights(load(base), load(llama[0]))
    model.save_pretrained(tmp_path / "run/delta", bundle=True, base=base)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert (moved / "delta/model.safetensors").stat().st_size < (moved / "base/model.safetensors").stat().st_size / 20
    assert_same_weights(load(moved / "delta"), model)


def test_options_that_cannot_make_a_bundle_are_refused(tmp_path):
    for option in ("push_to_hub", "distributed_checkpoint"):
        with pytest.raises(ValueError, match=option):
            small_model().save_pretrained(tmp_path, bundle=True, **{option: True})
    small_model().save_pretrained(tmp_path, bundle=True, is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_a_model_built_from_a_bundles_config_is_exported_without_the_mark(llama, tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(llama[1])).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_an_adapter_adds_to_the_model_card_that_is_there(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nMy own words.\n")
    peft.get_peft_model(small_model(), peft.LoraConfig(r=64)).save_pretrained(tmp_path, bundle=True)
    assert "My own words." in (card := (tmp_path / "README.md").read_text()) and "peft" in card


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("bundle", [False, True])
def test_a_killed_save_leaves_the_old_model_and_the_next_one_clears_up(bundle, tmp_path, monkeypatch):
    old, new = small_model(), small_model(num_hidden_layers=2)
    old.save_pretrained(tmp_path, bundle=True, **SHARDED)
    before = files_in(tmp_path)
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            monkeypatch.setattr(_core, "save_files", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            new.save_pretrained(tmp_path, bundle=bundle, **SHARDED)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert files_in(tmp_path).items() > before.items()
    assert_same_weights(load(tmp_path), old)
    assert welter.verify(tmp_path)["warnings"] == []
    new.save_pretrained(tmp_path, bundle=bundle)
    assert not list(tmp_path.glob(".*"))


def test_a_save_that_is_under_way_is_not_cleared_by_another(tmp_path, monkeypatch):
    first, save_files = small_model(), _core.save_files

    def interrupt(*arguments):
        monkeypatch.setattr(_core, "save_files", save_files)
        small_model().save_pretrained(tmp_path, bundle=True)
        return save_files(*arguments)

    monkeypatch.setattr(_core, "save_files", interrupt)
    first.save_pretrained(tmp_path, bundle=True)
    assert_same_weights(load(tmp_path), first)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_full_volume_leaves_the_old_model(options, volume):
    old, new = small_model(), small_model(num_hidden_layers=2)
    folder = volume(1.2 * wt.weight_bytes(old))
    old.save_pretrained(folder, bundle=True)
    before = files_in(folder)
    with pytest.raises(Exception, match="No space left"):
        new.save_pretrained(folder, **options)
    assert files_in(folder) == before
    assert_same_weights(load(folder), old)


@pytest.mark.parametrize("bundle", [False, True])
def test_a_save_works_on_a_volume_with_just_the_room_for_a_plain_one(bundle, volume, tmp_path, monkeypatch):
    old, new = small_model(), small_model()
    folder = volume(1.8 * wt.weight_bytes(old))
    (elsewhere := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(elsewhere))
    old.save_pretrained(folder, bundle=True)
    new.save_pretrained(folder, bundle=bundle)
    assert_same_weights(load(folder), new)
    assert not list(folder.glob(".*")) and not list(elsewhere.iterdir())
