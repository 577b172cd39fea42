"""The examples, built against an installed Welter as docs/reference/c-api.md says."""

import subprocess
from pathlib import Path

import pytest
import torch

from support import assert_near, save_and_pack, small_model

ROOT = Path(__file__).resolve().parents[2]
BLOCK = "model.layers.0.mlp"


def run(*command, status=0):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if not (ROOT / "build" / "cmake_install.cmake").exists():
        pytest.skip("needs a CMake build in build/")
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module", params=["c", "rust"])
def example(request, prefix, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp(request.param), ROOT / "examples" / request.param
    if request.param == "c":
        strict = "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Wpedantic -Werror"
        run("cmake", "-S", source, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", strict)
        run("cmake", "--build", folder)
    else:
        libraries = next(prefix.rglob("libwelter.so")).parent
        linking = ["-L", libraries, "-C", f"link-arg=-Wl,-rpath,{libraries}"]
        run("rustc", "--edition", "2021", source / "mlp.rs", "--out-dir", folder, *linking)
    return folder / "mlp"


@torch.no_grad()
def test_an_example_computes_the_models_mlp(example, device, tmp_path):
    model = small_model(intermediate_size=384)
    _, bundle = save_and_pack(model, tmp_path)
    lines = run(example, bundle, BLOCK, *([0] if device == "cuda" else [])).stdout.splitlines()
    output = torch.tensor([[float(word) for word in line.split()] for line in lines]).bfloat16()
    x = (torch.arange(3 * 256) % 17 / 8 - 1).view(3, 256).bfloat16()
    assert_near(output, model.get_submodule(BLOCK)(x), tolerance=0.005)

    assert 'no tensor is named "absent.gate_proj.weight"' in run(example, bundle, "absent", status=1).stderr
    assert "usage" in run(example, bundle, BLOCK, "first", status=2).stderr


def test_the_installed_program_finds_its_library(prefix):
    assert str(prefix) in run("ldd", prefix / "bin" / "welter").stdout
