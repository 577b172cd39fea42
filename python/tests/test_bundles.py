import subprocess
import sys

import pytest
import safetensors.torch
import torch

import welter
import welter.torch as wt
from support import activations, assert_same_bits
from welter import _hub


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


def test_the_package_imports_without_torch():
    subprocess.run([sys.executable, "-c", "import sys, welter.cli; assert 'torch' not in sys.modules"], check=True)
