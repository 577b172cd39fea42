import importlib.util
import os
import shutil
import warnings

import pytest
import torch

from welter import _core

HAS_GPU = torch.cuda.is_available() and _core.built_with_cuda()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECOND_CHOICE = "distilbert/distilgpt2"  # For a mirror of the Hub that lacks the first.


def pytest_configure(config):
    os.environ.setdefault("WELTER_TUNE", "0")  # On most GPUs, each new shape would be tuned as it loads.
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "vllm_ci: the few tests of the vLLM plugin that CI has time for")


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
def no_plan(monkeypatch, tmp_path):
    from welter.torch import native

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    native.scheduler_on.cache_clear()
    yield
    native.scheduler_on.cache_clear()


@pytest.fixture
def cached_repository(tmp_path, monkeypatch):
    """Takes the Hub's client offline, and puts a folder in its cache as a download would."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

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


@pytest.fixture(scope="module")
def private_vllm(tmp_path_factory):
    """A vLLM that reports to nobody, listens on loopback alone, and leaves the user's cache as it is."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM: run `make test-vllm`")
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache")),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        # vLLM would start a Python for each architecture, only to import its class.
        patch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
        yield


def as_bf16_chat_model(source, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(folder)
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    AutoTokenizer.from_pretrained(source, chat_template=template).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """The folder or repository that WELTER_TEST_MODEL names, or else SmolLM2, or else a cast of DistilGPT2."""
    from welter._hub import resolve

    choice = os.environ.get("WELTER_TEST_MODEL")
    if choice == "none":
        pytest.skip("WELTER_TEST_MODEL=none")
    if choice:
        return resolve(choice)
    try:
        return resolve(REAL_MODEL)
    except _core.Error as error:
        warnings.warn(f"testing with {SECOND_CHOICE}, since {error}", stacklevel=1)
    try:
        return as_bf16_chat_model(SECOND_CHOICE, tmp_path_factory.mktemp("model"))
    except OSError as error:
        advice = "Set WELTER_TEST_MODEL to a local BF16 chat model, or to none to skip the tests that need one"
        pytest.fail(f"No model can be downloaded. {advice}. ({error})", pytrace=False)


@pytest.fixture(scope="session")
def real_bundle(real_model, tmp_path_factory):
    import welter

    bundle = tmp_path_factory.mktemp("real") / "bundle"
    welter.pack(real_model, bundle)
    return bundle
