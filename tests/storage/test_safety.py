"""What a bundle's files need of each other, what they give away, and what Welter leaves alone."""

import json
import os
import shutil
import struct
import tempfile
from pathlib import Path

import pytest
import reference_decoder
from checkpoints import bf16, digests, safetensors_bytes, tuned, welter, write_folder

FROZEN = bf16(300, 200)
SECRET = b"not for sharing"


def report_of(*arguments, **options):
    return json.loads(welter(*arguments, "--json", **options).stdout)


def model_files(step=0):
    weights = safetensors_bytes({"frozen": FROZEN, "head": tuned(bf16(40, 200), seed=step)})
    return {"model.safetensors": weights, "config.json": b'{"step": %d}' % step}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def model(tmp_path):
    return write_folder(tmp_path / "model", model_files())


@pytest.fixture
def run(tmp_path):
    """A training run, whose checkpoints have a tensor in common."""
    for step in 1, 2, 3:
        files = model_files(step) | {"optimizer.pt": bf16(600, 1000)[2], "trainer_state.json": b"{}"}
        write_folder(tmp_path / f"run/step-{step}", files)
    shutil.copytree(tmp_path / "run", tmp_path / "original")
    return tmp_path / "run"


# No file needs another


@pytest.mark.parametrize("in_place", [False, True])
def test_each_checkpoint_of_a_packed_run_outlives_the_others_and_the_run(in_place, run, tmp_path):
    bundle = run if in_place else tmp_path / "bundle"
    report = report_of("pack", run, "--in-place" if in_place else bundle)
    optimizers = [file for file in report["files"] if file["path"].endswith("optimizer.pt")]
    assert all(0.6 < file["stored_bytes"] / file["original_bytes"] < 0.7 for file in optimizers)
    shutil.rmtree(bundle / "step-1")
    assert "`welter update` accepts that its folder" in welter("verify", bundle, status=1).stderr
    welter("verify", bundle / "step-2", "--against", tmp_path / "original/step-2")
    assert "removed step-1/model.safetensors" in report_of("update", bundle)["changes"]
    welter("verify", bundle)

    best = (bundle / "step-3").rename(tmp_path / "best")
    shutil.rmtree(bundle)
    assert "only its packed files can be checked" in welter("unpack", best, tmp_path / "restored").stderr
    assert digests(tmp_path / "restored") == digests(tmp_path / "original/step-3")
    welter("pack", best, "--in-place")
    assert not welter("verify", best, "--against", tmp_path / "restored").stderr


def test_a_hard_link_outlives_the_name_that_was_packed(run, tmp_path):
    (run / "step-3/optimizer.pt").unlink()
    (run / "step-3/optimizer.pt").hardlink_to(run / "step-1/optimizer.pt")
    welter("pack", run, "--in-place")
    shutil.rmtree(run / "step-1")
    welter("verify", run / "step-3", "--against", tmp_path / "original/step-3")
    welter("update", run)
    welter("verify", run)


def test_packing_in_place_again_takes_what_is_new_and_leaves_inner_bundles_alone(run, tmp_path):
    later = (run / "step-3").rename(tmp_path / "later")
    welter("pack", run / "step-2", "--in-place")
    inner = digests(run / "step-2")
    assert report_of("pack", run, "--in-place")["left_out"] == ["step-2"]
    shutil.rmtree(run / "step-1")
    later.rename(run / "step-3")
    welter("pack", run, "--in-place")
    assert digests(run / "step-2") == inner
    assert {Path(file["path"]).parts[0] for file in report_of("verify", run)["files"]} == {"step-3"}
    shutil.rmtree(tmp_path / "original/step-1")
    welter("pack", run, tmp_path / "archive")
    welter("verify", tmp_path / "archive", "--against", tmp_path / "original")


def test_unpack_restores_what_was_saved_into_the_folder_later(run, tmp_path):
    later = (run / "step-3").rename(tmp_path / "later")
    welter("pack", run / "step-2", "--in-place")
    welter("pack", run, "--in-place")
    later.rename(run / "step-3")
    for folder in run, tmp_path / "original":
        write_folder(folder, {"step-1/tokenizer.json": b"{}"})
    write_folder(run, {".gitattributes": b"", "deploy.pem": SECRET})
    warnings = welter("unpack", run, tmp_path / "restored").stderr
    assert digests(tmp_path / "restored") == digests(tmp_path / "original")
    assert "step-2 was added after packing" in warnings and "deploy.pem is not part of the bundle" in warnings
    assert "step-2 is a bundle of its own, and stays packed" in welter("unpack", run, "--in-place").stderr


def test_folders_keep_their_times_since_trainers_delete_the_oldest(run, tmp_path):
    times = {".": 4000, "step-1": 3000, "step-2": 1000, "step-3": 2000}
    for name, seconds in times.items():
        os.utime(run / name, (seconds, seconds))
    copies = [("pack", run, tmp_path / "bundle"), ("unpack", tmp_path / "bundle", tmp_path / "restored")]
    in_place = [(command, path, "--in-place") for path in (run / "step-2", run) for command in ("pack", "unpack")]
    for command in copies + in_place:
        welter(*command)
        folder = run if command in in_place else command[2]
        assert {name: (folder / name).stat().st_mtime for name in times} == times


def test_a_part_of_a_bundle_is_packed_and_unpacked_in_place_and_the_whole_stays_sound(run, tmp_path):
    welter("pack", run, "--in-place", "--only", "*")  # That leaves the optimizers as they are.
    for command, part in [("pack", "step-1/optimizer.pt")] * 2 + [("unpack", "step-2"), ("pack", "step-2")]:
        welter(command, run / part, "--in-place")
        assert not welter("verify", run, "--against", tmp_path / "original").stderr
        if command == "unpack":
            assert digests(run / part) == digests(tmp_path / "original" / part)
    assert (run / "step-1/optimizer.pt").stat().st_size < (run / "step-3/optimizer.pt").stat().st_size
    assert "is a side file" in welter("pack", run / "step-1/config.json", "--in-place", status=1).stderr


def test_a_folder_whose_tensors_others_share_is_not_unpacked_on_its_own(run, tmp_path):
    welter("pack", run, "--in-place", "--share")
    assert "shares its tensors" in welter("unpack", run / "step-1", "--in-place", status=1).stderr
    welter("unpack", run / "step-3", "--in-place")
    welter("verify", run, "--against", tmp_path / "original")


def test_weights_that_were_saved_over_a_bundle_without_welter_can_be_packed(model, tmp_path):
    welter("pack", model, "--in-place")
    write_folder(model, model_files(7))
    assert "has changed since it was packed" in welter("pack", model, "--in-place").stderr
    welter("verify", model, "--against", write_folder(tmp_path / "expected", model_files(7)))


def test_a_bundle_that_lost_its_manifest_gets_a_new_one_with_a_warning(model, tmp_path):
    welter("pack", model, tmp_path / "bundle")
    (tmp_path / "bundle/welter.manifest").unlink()
    assert "may go unnoticed" in welter("pack", tmp_path / "bundle", "--in-place").stderr
    welter("verify", tmp_path / "bundle", "--against", model)


# Files that are in use


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "train.log", "config.json"])
def test_packing_in_place_leaves_a_file_that_is_open_for_writing(name, run):
    path = write_folder(run / "step-1", {"train.log": b"loss 2.5\n"}) / name
    before = path.read_bytes()
    with path.open("ab") as file, (run / "step-2/optimizer.pt").open("rb"):
        assert report_of("pack", run, "--in-place")["left_out"] == [f"step-1/{name}"]
        assert "is open for writing" in welter("pack", path, "--in-place", status=1).stderr
        file.write(b" ")
    assert path.read_bytes() == before + b" "
    welter("verify", run)
    assert "left_out" not in report_of("pack", run, "--in-place")


# Permissions


def modes_in(folder):
    return {str(path.relative_to(folder)): path.stat().st_mode & 0o777 for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("in_place", [False, True])
def test_no_step_gives_anyone_more_access(in_place, model, tmp_path):
    write_folder(model, {"private/notes.txt": b"", "run.sh": b""})
    wanted = {".": 0o750, "private": 0o700, "model.safetensors": 0o600, "config.json": 0o640, "run.sh": 0o744}
    wanted["private/notes.txt"] = 0o400
    for name, mode in wanted.items():
        (model / name).chmod(mode)
    bundle, restored = (model, model) if in_place else (tmp_path / "bundle", tmp_path / "restored")
    welter("pack", model, "--in-place" if in_place else bundle)
    assert modes_in(bundle) == wanted | {"welter.manifest": 0o600}
    (bundle / "config.json").write_text("{}")
    welter("update", bundle)
    assert modes_in(bundle) == wanted | {"welter.manifest": 0o600}
    welter("unpack", bundle, "--in-place" if in_place else restored)
    assert modes_in(restored) == wanted


def test_a_single_file_keeps_its_mode_and_the_umask_tightens_a_copy(model, tmp_path):
    (model / "model.safetensors").chmod(0o640)
    welter("pack", model / "model.safetensors", tmp_path / "packed")
    welter("unpack", tmp_path / "packed", tmp_path / "restored")
    welter("unpack", tmp_path / "packed", tmp_path / "tight", umask=0o077)
    assert [modes_in(tmp_path)[name] for name in ("packed", "restored", "tight")] == [0o640, 0o640, 0o600]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a file away")
def test_a_file_keeps_its_group_and_in_place_its_owner(model, tmp_path):
    weights = model / "model.safetensors"
    os.chown(weights, 1234, 5678)
    weights.chmod(0o640)
    welter("pack", model, tmp_path / "bundle")
    welter("pack", model, "--in-place")
    assert (tmp_path / "bundle/model.safetensors").stat().st_gid == 5678
    assert (weights.stat().st_uid, weights.stat().st_gid) == (1234, 5678)


def test_an_access_list_is_kept_since_the_mode_alone_would_admit_the_group(model, tmp_path):
    name, anyone = "system.posix_acl_access", 0xFFFFFFFF
    entries = [(1, 6, anyone), (2, 4, 1234), (4, 0, anyone), (16, 4, anyone), (32, 0, anyone)]
    only_one_reader = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(model / "model.safetensors", name, only_one_reader)
    except OSError:
        pytest.skip("needs a file system with ACLs")
    welter("pack", model, tmp_path / "bundle")
    welter("pack", model, "--in-place")
    for folder in model, tmp_path / "bundle":
        assert os.getxattr(folder / "model.safetensors", name) == only_one_reader


# What stays out


def add_secrets(model):
    """Returns the paths that must be left out."""
    home = write_folder(model.parent / "home", {".ssh/id": SECRET, "diary.txt": SECRET, "data.bin": SECRET})
    names = [".env", ".env.production", "logs/wandb.env", "deploy.PEM", "id_ed25519", "logs/.netrc", "token"]
    names += ["openai_api_key.txt", "hf_token.txt", ".secrets.json"]
    write_folder(model, dict.fromkeys([*names, ".aws/config", ".git/config"], SECRET))
    write_folder(model, {"account.json": b'{"k": "-----BEGIN PRIVATE KEY-----%s"}' % SECRET})
    links = {"home": home, "up.txt": "../home/diary.txt", "inside.txt": ".env", "remote": ".git/config"}
    links |= {"key.bin": home / ".ssh/id", "twice.txt": "up.txt", "dangling": "nowhere"}
    links |= {"train.bin": home / "data.bin", "notes.safetensors": home / "diary.txt"}
    (model / "same.txt").hardlink_to(model / "token")
    for name, target in links.items():
        (model / name).symlink_to(target)
    return sorted([*names, *links, ".aws", ".git", "account.json", "same.txt"])


def test_secrets_and_links_that_leave_stay_out_by_name_and_verify_lists_them(model, tmp_path):
    expected = add_secrets(model)
    packed = report_of("pack", model, tmp_path / "bundle")
    assert packed["left_out"] == expected
    assert all(any(f"{name} " in warning for warning in packed["warnings"]) for name in expected)
    assert digests(tmp_path / "bundle").keys() == {*model_files(), "welter.manifest"}
    assert report_of("verify", tmp_path / "bundle", "--against", model)["left_out"] == expected
    lines = welter("verify", tmp_path / "bundle", "--against", model).stdout.splitlines()
    assert "except for" in lines[0] and lines[1:] == [f"not in the bundle: {name}" for name in expected]


@pytest.mark.parametrize("command", [["update"], ["pack", "--in-place"]], ids=" ".join)
def test_secrets_in_a_bundles_folder_stay_there_and_do_not_enter_it(command, model, tmp_path):
    welter("pack", model, "--in-place")
    add_secrets(model)
    welter(*command, model)
    welter("unpack", model, tmp_path / "restored")
    assert digests(tmp_path / "restored").keys() == model_files().keys()
    assert (model / ".env").read_bytes() == SECRET


def test_weights_behind_links_are_followed_but_not_what_lies_beside_them(model, tmp_path):
    other = write_folder(tmp_path / "other", model_files(1) | {"notes.txt": SECRET, "deeper/data.bin": SECRET})
    (model / "encoder").symlink_to(other)
    (model / "extra.safetensors").symlink_to(other / "model.safetensors")
    write_folder(other, {"train.bin": SECRET * 100_000, "state.pt": b"PK\3\4"})
    report = report_of("pack", model, tmp_path / "bundle")
    assert report["left_out"] == ["encoder/deeper", "encoder/notes.txt", "encoder/train.bin"]
    welter("unpack", tmp_path / "bundle", tmp_path / "restored")
    followed = {"extra.safetensors", "encoder/model.safetensors", "encoder/config.json", "encoder/state.pt"}
    assert digests(tmp_path / "restored").keys() == model_files().keys() | followed


# What a delta says of its base


def index_of(path):
    return reference_decoder.read_record(path.read_bytes(), b"I")[0].data


def test_a_delta_stores_only_the_way_to_its_base(model, tmp_path):
    tuned_model = write_folder(tmp_path / "tuned", model_files(1))
    welter("pack", tuned_model, tmp_path / "delta", "--base", model)
    assert index_of(tmp_path / "delta/model.safetensors").endswith(b"\x01\x08\0\0\0../model")


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a second tree of folders")
def test_a_way_through_the_root_is_not_stored_either(model, tmp_path):
    tuned_model = write_folder(tmp_path / "tuned", model_files(1))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        delta = Path(elsewhere, "delta")
        assert f"make {elsewhere}/model a link" in welter("pack", tuned_model, delta, "--base", model).stderr
        assert tmp_path.name.encode() not in index_of(delta / "model.safetensors")
        welter("verify", delta, "--base", model)
        Path(elsewhere, "model").symlink_to(model)
        welter("verify", delta)


def test_a_base_from_the_hub_is_named_by_repository_and_commit_and_found_in_any_cache(model, tmp_path, monkeypatch):
    commit = "0123456789" * 4
    snapshot = write_folder(tmp_path / "first-cache/models--some-one--base/snapshots" / commit, model_files(1))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "first-cache"))
    welter("pack", model, tmp_path / "delta", "--base", snapshot)
    assert b"cache" not in index_of(tmp_path / "delta/model.safetensors")
    assert report_of("inspect", tmp_path / "delta", "--no-values")["base_places"] == [f"some-one/base@{commit}"]

    (tmp_path / "first-cache").rename(tmp_path / "second-cache")
    assert f"--base some-one/base@{commit}" in welter("verify", tmp_path / "delta", status=1).stderr
    welter("unpack", tmp_path / "delta", tmp_path / "part", "--salvage", status=1)
    assert (tmp_path / "part/config.json").read_bytes() == model_files()["config.json"]
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "second-cache"))
    welter("verify", tmp_path / "delta", "--against", model)
    reference_decoder.unpack(tmp_path / "delta", tmp_path / "restored")
    assert digests(tmp_path / "restored") == digests(model)
