import os
import shutil

import pytest
import torch

from welter import _core

HAS_GPU = torch.cuda.is_available() and _core.built_with_cuda()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU and a CUDA build")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cached_repository(tmp_path, monkeypatch):
    """Takes the Hub's client offline, and puts a folder in its cache as a download would."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def add(name, folder):
        root, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "1" * 40
        shutil.copytree(folder, root / "snapshots" / commit, copy_function=os.symlink)
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text(commit)
        return name

    return add


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folders of a model with a tied head, and of its bundle."""
    from support import save_and_pack, small_model

    torch.manual_seed(0)  # This runs before `seeded`.
    return save_and_pack(small_model(tie_word_embeddings=True, num_hidden_layers=2), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def real_model():
    """The folder that WELTER_TEST_MODEL names, or else SmolLM2 from the Hub."""
    from welter._hub import resolve

    try:
        return resolve(os.environ.get("WELTER_TEST_MODEL", REAL_MODEL))
    except _core.Error as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def real_bundle(real_model, tmp_path_factory):
    import welter

    bundle = tmp_path_factory.mktemp("real") / "bundle"
    welter.pack(real_model, bundle)
    return bundle
