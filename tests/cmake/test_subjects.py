"""A subject of src/ that includes a header from above it, or from beside it, does not build."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A configured copy of the project, without CUDA."""
    copy = tmp_path_factory.mktemp("project")
    for folder in ("bench", "cli", "cmake", "include", "src"):
        shutil.copytree(ROOT / folder, copy / folder)
    (copy / "python").mkdir()
    for file in ("CMakeLists.txt", "python/CMakeLists.txt"):
        shutil.copy(ROOT / file, copy / file)
    options = ["-G", "Ninja", "-DWELTER_CUDA=OFF", "-DWELTER_TESTS=OFF"]
    subprocess.run(["cmake", "-S", copy, "-B", copy / "build", *options], check=True, capture_output=True)
    return copy


def build_with(tree, file, include, target):
    path = tree / file
    original = path.read_text()
    path.write_text(f"#include {include}\n{original}")
    try:
        command = ["cmake", "--build", tree / "build", "-j1", "--target", target]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    finally:
        path.write_text(original)


@pytest.mark.parametrize(
    ("file", "include", "target"),
    [
        ("src/base/device.cpp", '"welter/bundle.hpp"', "welter_base"),
        ("include/welter/bundle.hpp", "<welter/matrix.hpp>", "welter_storage_format"),
        ("src/kv/kv_cache.cpp", '"weights/layout/geometry.hpp"', "welter_kv"),
        ("src/weights/schedule/rule.cpp", '"welter/linear.hpp"', "welter_weights_schedule"),
        ("src/weights/cuda/sm90/ring.cuh", '"../../schedule/rule.hpp"', "welter_weights_cuda"),
        ("src/weights/linear/product.hpp", '"load/budget.hpp"', "welter_weights_linear"),
        ("src/load/budget.cpp", '"tune/tune.hpp"', "welter_load"),
    ],
)
def test_an_include_upwards_fails_the_build(tree, file, include, target):
    result = build_with(tree, file, include, target)
    assert result.returncode != 0
    assert f"{file} includes" in " ".join(result.stdout.split())


def test_an_include_downwards_is_allowed(tree):
    result = build_with(tree, "src/tune/tune.cpp", '"weights/layout/geometry.hpp"', "welter_tune_includes")
    assert result.returncode == 0, result.stdout
