import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from huggingface_hub import errors

import welter
import welter.torch as wt
from support import activations, assert_same_bits
from welter import _core, _hub, cli
from welter.torch.files import stored_tensors


@pytest.fixture
def weights(tmp_path):
    tensors = {
        "matrix": activations(300, 700),
        "float": torch.randn(5000),
        "scalar": torch.tensor(3),
        "empty": activations(0, 4),
        "flags": torch.rand(9) < 0.5,
        "fp8": torch.randn(64, 64).to(torch.float8_e4m3fn),
    }
    safetensors.torch.save_file(tensors | {"duplicate": tensors["matrix"].clone()}, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def test_pack_verify_inspect_unpack(weights, tmp_path):
    progress = []
    report = welter.pack(weights, tmp_path / "packed", progress=lambda done, total: progress.append(done / total))
    assert report["stored_bytes"] == (tmp_path / "packed").stat().st_size < 0.5 * report["original_bytes"]
    assert progress == sorted(progress) and progress[-1] == 1
    welter.verify(tmp_path / "packed", against=weights)
    assert welter.inspect(tmp_path / "packed")["stored_bytes"] == report["stored_bytes"]
    welter.unpack(tmp_path / "packed", tmp_path / "restored")
    assert (tmp_path / "restored").read_bytes() == weights.read_bytes()


def test_load_file_matches_safetensors(device, weights, tmp_path):
    welter.pack(weights, tmp_path / "packed.safetensors")
    expected = safetensors.torch.load_file(weights)
    for file in (weights, tmp_path / "packed.safetensors"):
        tensors = wt.load_file(file, device=device)
        assert tensors.keys() == expected.keys()
        for name, tensor in tensors.items():
            assert type(tensor) is torch.Tensor and tensor.device.type == device
            assert_same_bits(tensor, expected[name])


def test_load_file_will_not_choose_between_two_tensors_of_one_name(weights, tmp_path):
    (tmp_path / "copy.safetensors").write_bytes(weights.read_bytes())
    with pytest.raises(welter.Error, match=r"both 'copy\.safetensors' and 'weights\.safetensors'"):
        wt.load_file(tmp_path)


def test_an_interrupted_pack_leaves_nothing(weights, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        welter.pack(weights, tmp_path / "packed", progress=interrupt)
    assert list(tmp_path.iterdir()) == [weights]


def test_errors_name_the_path_even_if_it_is_not_utf8(tmp_path):
    with pytest.raises(welter.Error, match="absent"):
        welter.verify(tmp_path / "absent\udcff")


def test_a_mistyped_local_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert _hub.is_repository_name("owner/model-1.5B")
    assert not any(map(_hub.is_repository_name, ["models/lama", "lama", "./owner/model", "/owner/model", "a/b/c"]))


def test_pack_takes_a_name_on_the_hub_if_it_has_safetensors(weights, tmp_path, cached_repository):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    with pytest.raises(welter.Error, match="owner/pickled has no safetensors"):
        welter.pack(cached_repository("owner/pickled", folder), tmp_path / "bundle")
    with pytest.raises(welter.Error, match="owner/absent: no such file or folder, and downloading"):
        welter.pack("owner/absent", tmp_path / "bundle")
    weights.rename(folder / "model.safetensors")
    welter.pack(cached_repository("owner/model", folder), tmp_path / "bundle")
    welter.verify(tmp_path / "bundle", against=folder)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("GatedRepoError", "it is gated"),
        ("RepositoryNotFoundError", "no such model"),
        ("RevisionNotFoundError", "no revision 'v2'"),
        (None, "cannot be reached: no route"),
    ],
)
def test_a_failed_download_keeps_its_cause(error, cause, tmp_path, monkeypatch):
    def download(name, **options):
        reason = getattr(errors, error)("refused", response=mock.MagicMock()) if error else ConnectionError("no route")
        raise errors.LocalEntryNotFoundError("it is not in the cache") from reason

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(welter.Error, match=cause):
        welter.pack("owner/model", tmp_path / "bundle", revision="v2")


@pytest.fixture
def family(tmp_path):
    """The folders of a base and of a fine-tune."""
    base = activations(300, 700)
    for name, weight in {"base": base, "tuned": base + 0.01 * activations(300, 700)}.items():
        (tmp_path / name).mkdir()
        safetensors.torch.save_file({"w": weight}, tmp_path / name / "model.safetensors")
    return tmp_path / "base", tmp_path / "tuned"


def test_load_file_finds_a_deltas_base_or_takes_it(device, family, tmp_path):
    base, tuned = family
    report = welter.pack(tuned, tmp_path / "delta", base=base)
    assert report["stored_bytes"] < 0.35 * report["original_bytes"]
    expected = safetensors.torch.load_file(tuned / "model.safetensors")["w"]
    assert_same_bits(wt.load_file(tmp_path / "delta", device)["w"], expected)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(welter.Error, match="needs the base"):
        wt.load_file(tmp_path / "delta", device)
    assert_same_bits(wt.load_file(tmp_path / "delta/model.safetensors", device, base=moved)["w"], expected)
    welter.unpack(tmp_path / "delta", tmp_path / "restored", base=moved)
    welter.verify(tmp_path / "delta", tmp_path / "restored", base=[moved])


def test_a_base_from_the_hub_is_found_in_another_machines_cache(family, tmp_path, cached_repository, monkeypatch):
    base, tuned = cached_repository("owner/base", family[0]), cached_repository("owner/tuned", family[1])
    (tmp_path / "hub/models--owner--tuned/refs/main").rename(tmp_path / "hub/models--owner--tuned/refs/v2")
    with pytest.raises(welter.Error, match="HF_HUB_OFFLINE is set"):
        welter.pack(tuned, tmp_path / "delta", base=base)
    arguments = cli._with_hub_names_downloaded(
        ["pack", "--revision=v2", tuned, str(tmp_path / "delta"), "--base", base]
    )
    subprocess.run([cli.NATIVE_PROGRAM, *arguments], check=True)
    monkeypatch.setenv("HF_HUB_CACHE", str((tmp_path / "hub").rename(tmp_path / "other")))
    assert welter.verify(tmp_path / "delta", family[1])["base_sha256"]


def test_a_shard_that_is_loaded_from_the_hub_brings_the_files_that_it_shares_with(family, tmp_path, monkeypatch):
    shutil.copy(family[0] / "model.safetensors", family[0] / "consolidated.safetensors")
    welter.pack(family[0], tmp_path / "remote", share=True)
    (snapshot := tmp_path / "hub/models--owner--model/snapshots" / ("1" * 40)).mkdir(parents=True)

    def download(name, revision, cache_dir, **options):
        assert (name, revision, cache_dir) == ("owner/model", snapshot.name, str(tmp_path / "hub"))
        for file in (tmp_path / "remote").iterdir():
            if not (snapshot / file.name).exists():
                (snapshot / file.name).symlink_to(file)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (snapshot / "model.safetensors").symlink_to(shutil.copy(tmp_path / "remote/model.safetensors", tmp_path / "blob"))
    expected = safetensors.torch.load_file(family[0] / "model.safetensors")["w"]
    with pytest.raises(welter.Error, match=r"consolidated\.safetensors"):
        wt.load_file(snapshot / "model.safetensors")
    stored = stored_tensors([snapshot / "model.safetensors"], download=True)
    assert_same_bits(stored["w"].read(torch.device("cpu")), expected)


@pytest.mark.filterwarnings("ignore:.*(is incomplete|opaque bytes)")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("second", [None, b"cut off"])
def test_load_file_never_returns_part_of_a_model(second, is_packed, weights, tmp_path):
    (folder := tmp_path / "model").mkdir()
    weights.rename(folder / "model-00001-of-00002.safetensors")
    if second:
        (folder / "model-00002-of-00002.safetensors").write_bytes(second)
    if is_packed:
        welter.pack(folder, in_place=True)
    with pytest.raises(welter.Error, match="model-00002-of-00002"):
        wt.load_file(folder)


def test_shards_that_are_read_in_turn_are_each_opened_once(tmp_path, monkeypatch):
    for number in range(300):
        tensors = {f"{part}{number}": activations(4, 256) + number % 50 for part in "ab"}
        safetensors.torch.save_file(tensors, tmp_path / f"{number}.safetensors")
    welter.pack(tmp_path, in_place=True)
    stored = stored_tensors(sorted(tmp_path.glob("*.safetensors")))
    assert len(list(Path("/proc/self/fd").iterdir())) < 200
    # With the manifest gone and the reader's class too, nothing can be opened again.
    (tmp_path / "welter.manifest").unlink()
    monkeypatch.delattr(_core, "TensorReader")
    for name in sorted(stored):
        assert stored[name].read(torch.device("cpu")).float().mean().item() == pytest.approx(
            int(name[1:]) % 50, abs=0.4
        )


@pytest.mark.filterwarnings("ignore:.*opaque bytes")
def test_a_torch_save_file_shrinks_as_safetensors_does(tmp_path):
    tensors = {"a": activations(301, 701), "b": torch.randn(100_001), "c": activations(700, 300)}
    torch.save(tensors, tmp_path / "model.bin")
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    reports = [welter.inspect(tmp_path / name, values=False) for name in ("model.bin", "model.safetensors")]
    theirs, ours = (report["stored_bytes"] / report["original_bytes"] for report in reports)
    assert theirs < ours + 0.005


def test_the_package_imports_without_torch():
    subprocess.run([sys.executable, "-c", "import sys, welter.cli; assert 'torch' not in sys.modules"], check=True)
