"""Folders with many models in them, and weights in other containers than safetensors."""

import io
import json
import resource
import shutil
import struct
import subprocess
import zipfile

import numpy as np
import pytest
from checkpoints import (
    base_and_tuned_model,
    bf16,
    digests,
    normal,
    npy_bytes,
    safetensors_bytes,
    welter,
    write_folder,
)

FROZEN = bf16(300, 200)


def bytes_on_disk(folder):
    """Each file once, however many names it has."""
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in files}.values())


def pack(*arguments, **options):
    return json.loads(welter("pack", *arguments, "--json", **options).stdout)


@pytest.fixture
def run(tmp_path):
    steps = {f"step-{n}/model.safetensors": {f"frozen{n}": FROZEN, "head": bf16(20, 200, seed=n)} for n in (1, 2, 3)}
    return write_folder(tmp_path / "run", {path: safetensors_bytes(tensors) for path, tensors in steps.items()})


def test_on_request_a_tensor_is_stored_once_under_any_name_and_each_file_still_unpacks(run, tmp_path):
    bundle = tmp_path / "bundle"
    report = pack(run, bundle, "--share")
    assert report["stored_bytes"] == bytes_on_disk(bundle) < 0.28 * report["original_bytes"]
    tensors = json.loads(welter("inspect", bundle, "--json").stdout)["tensors"]
    assert [tensor["storage"] for tensor in tensors if tensor["name"] != "head"] == ["blob", "shared", "shared"]
    welter("verify", bundle / "step-3/model.safetensors", "--against", run / "step-3/model.safetensors")
    shutil.rmtree(bundle / "step-1")
    failure = welter("verify", bundle / "step-3/model.safetensors", status=1).stderr
    assert "shares tensors with" in failure and "step-1/model.safetensors, which is missing" in failure


@pytest.fixture
def cache(tmp_path):
    """As the Hub's client leaves two revisions."""
    blobs = {"blobs/1f": safetensors_bytes({"w": FROZEN}), "blobs/2e": b"{}", "blobs/3d": b"vocabulary\n" * 1000}
    cache = write_folder(tmp_path / "cache", blobs)
    for revision in "ab":
        (cache / "snapshots" / revision).mkdir(parents=True)
        for name, blob in zip(("model.safetensors", "config.json", "vocab.txt"), blobs, strict=True):
            (cache / "snapshots" / revision / name).symlink_to(f"../../{blob}")
    (cache / "blobs/4c").hardlink_to(cache / "blobs/1f")
    return cache


def test_a_file_behind_several_links_is_stored_counted_and_restored_once(cache, tmp_path):
    bundle, restored = tmp_path / "bundle", tmp_path / "restored"
    report = pack(cache, bundle)
    assert report["original_bytes"] == pytest.approx(bytes_on_disk(cache), abs=4)
    assert report["stored_bytes"] == bytes_on_disk(bundle) < 0.75 * bytes_on_disk(cache)
    assert b'"welter"' in (bundle / "snapshots/b/config.json").read_bytes()
    welter("verify", bundle / "snapshots/b/model.safetensors", "--against", cache / "blobs/1f")
    welter("unpack", bundle, restored)
    assert digests(restored) == digests(cache)
    assert bytes_on_disk(restored) == bytes_on_disk(cache)
    assert str((restored / "snapshots/a/config.json").readlink()) == "../../blobs/2e"


@pytest.mark.parametrize("links", ["followed", "dropped"])
def test_links_survive_a_copy_that_does_not_keep_them(links, cache, tmp_path):
    pack(cache, tmp_path / "bundle")
    copy = shutil.copytree(tmp_path / "bundle", tmp_path / "copy", symlinks=links == "dropped")
    for path in list(copy.rglob("*")):
        if path.is_symlink():
            path.unlink()
    assert "up to date" in welter("update", copy).stdout
    welter("verify", copy, "--against", cache)
    (copy / "snapshots/a/vocab.txt").write_text("other words")
    assert "vocab.txt is damaged or was edited" in welter("verify", copy, status=1).stderr
    welter("update", copy)
    welter("unpack", copy, tmp_path / "restored")
    assert (tmp_path / "restored/snapshots/a/vocab.txt").read_text() == "other words"
    assert (tmp_path / "restored/snapshots/b/vocab.txt").read_bytes() == (cache / "blobs/3d").read_bytes()


@pytest.mark.parametrize("options", [[], ["--share"]], ids=["alone", "shared"])
def test_packing_in_place_gives_the_same_bundle_and_unpacking_in_place_the_original(options, tmp_path):
    _, source = base_and_tuned_model(tmp_path)
    original = digests(source)
    pack(source, tmp_path / "bundle", *options)
    for _ in range(2):
        pack(source, "--in-place", *options)
        assert digests(source) == digests(tmp_path / "bundle")
    welter("unpack", source, "--in-place")
    assert digests(source) == original
    assert str((source / "step/config.json").readlink()) == "../config.json"


def test_inspect_foretells_a_delta_and_names_its_base(tmp_path):
    base, source = base_and_tuned_model(tmp_path)
    foretold = json.loads(welter("inspect", source, "--base", base, "--json").stdout)
    report = pack(source, tmp_path / "bundle", "--base", base)
    assert all(foretold[key] == report[key] for key in ("stored_bytes", "base_sha256"))
    base.rename(tmp_path / "moved")
    described = welter("inspect", tmp_path / "bundle").stdout
    assert report["base_sha256"] in described and f"was at {base}" in described and " delta " in described
    assert "needs the base" in welter("inspect", tmp_path / "bundle", "--values", status=1).stderr
    found = json.loads(welter("inspect", tmp_path / "bundle", "--json", "--base", tmp_path / "moved").stdout)
    assert found["tensors"][0] == foretold["tensors"][0]


def test_thousands_of_shards_need_few_open_files(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    shards = {f"{number}.safetensors": safetensors_bytes({f"w{number}": bf16(1024)}) for number in range(2000)}
    base = write_folder(tmp_path / "base", shards)
    source = write_folder(tmp_path / "source", dict(list(shards.items())[:300]))
    assert pack(source, tmp_path / "bundle", "--base", base, preexec_fn=limit)["base_sha256"]
    welter("verify", tmp_path / "bundle", "--against", source, preexec_fn=limit)


def zip_of(arrays, **options):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", b"never unpickled" * 999, zipfile.ZIP_DEFLATED)
        for number, array in enumerate(arrays):
            with archive.open(f"model/data/{number}", "w", **options) as member:
                member.write(array)
    return file.getvalue()


def zip64_of(arrays):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        return zip_of(arrays, force_zip64=True)


def gguf_of(arrays):
    def text(string):
        return struct.pack("<Q", len(string)) + string.encode()

    head = b"GGUF" + struct.pack("<IQQ", 3, len(arrays), 2) + text("general.alignment") + struct.pack("<II", 4, 64)
    head += text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 3) + text("a") + text("bc") + text("")
    data = b""
    for number, array in enumerate(arrays):
        data += bytes(-len(data) % 64)
        head += text(f"blk.{number}") + struct.pack("<IQIQ", 1, len(array) // 2, 30, len(data))
        data += array
    return head + bytes(-len(head) % 64) + data


def onnx_of(arrays):
    def field(number, data):
        length = [len(data) >> shift & 127 | 128 for shift in (0, 7, 14)] + [len(data) >> 21]
        return bytes([number << 3 | 2, *length]) + data

    initializers = b"".join(field(5, field(8, b"w") + field(9, array)) for array in arrays[1:])
    constant = field(1, field(5, field(5, field(4, arrays[0]))))
    return b"\x08\x09" + field(7, constant + initializers)


CONTAINERS = {
    "zip": zip_of,
    "zip64": zip64_of,
    "npz": lambda arrays: zip_of([npy_bytes(np.frombuffer(array, np.uint8)) for array in arrays]),
    "gguf": gguf_of,
    "onnx": onnx_of,
    "npy": lambda arrays: npy_bytes(np.frombuffer(arrays[0], np.uint8)),
}


@pytest.mark.parametrize("form", CONTAINERS)
def test_floats_in_a_container_shrink_as_in_safetensors_and_a_broken_one_round_trips(form, tmp_path):
    tensors = {
        "a": bf16(301, 333),
        "b": ("F32", [70_001], normal(70_001).tobytes()),
        "c": ("F16", [80_001], normal(80_001).astype(np.float16).tobytes()),
    }
    if form == "npy":
        tensors = {"a": tensors["a"]}
    whole = CONTAINERS[form]([data for _, _, data in tensors.values()])
    files = {"safetensors": safetensors_bytes(tensors), "whole": whole, "cut": whole[:-100_000]}
    shares = {}
    for name in files:
        source = write_folder(tmp_path, {name: files[name]}) / name
        report = pack(source, source.with_suffix(".packed"))
        welter("verify", source.with_suffix(".packed"), "--against", source)
        shares[name] = report["stored_bytes"] / report["original_bytes"]
    assert shares["whole"] < shares["safetensors"] + 0.005


def test_weights_that_are_there_in_two_formats_can_be_stored_once(tmp_path):
    weight = bf16(600, 1000)
    files = {"model.safetensors": safetensors_bytes({"w": weight}), "a_model.bin": zip_of([weight[2]])}
    source = write_folder(tmp_path / "source", files)
    report = pack(source, tmp_path / "bundle", "--share")
    assert report["stored_bytes"] < 0.34 * report["original_bytes"]
    welter("verify", tmp_path / "bundle", "--against", source)
    (tmp_path / "bundle/a_model.bin").unlink()
    welter("verify", tmp_path / "bundle/model.safetensors")


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_bundle_survives_git_with_windows_line_endings(run, tmp_path):
    write_folder(run, {"step-1/config.json": b'{\n  "a": 1\n}\n', "README.md": b"# A\nmodel\n"})
    pack(run, tmp_path / "bundle")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "core.autocrlf=true"]
    for command in ("init", "add .", "commit -m model", "clone . ../clone"):
        subprocess.run([*git, *command.split()], cwd=tmp_path / "bundle", check=True, capture_output=True)
    assert b"\r\n" in (tmp_path / "clone/README.md").read_bytes()
    assert "line endings" in welter("unpack", tmp_path / "clone", tmp_path / "restored").stderr
    assert digests(tmp_path / "restored") == digests(run)
