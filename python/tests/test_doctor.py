import json
import os
import subprocess
import sys

import pytest

from welter import _core
from welter.cli import NATIVE_PROGRAM

needs_cuda_build = pytest.mark.skipif(not _core.built_with_cuda(), reason="needs a CUDA build")


def run(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)


def test_a_sound_machine_has_no_problem_and_its_kernels_were_tried(device):
    result = run(NATIVE_PROGRAM, "doctor", "--json")
    assert result.returncode == 0, result.stdout
    findings = json.loads(result.stdout)
    assert "products are right" in findings["cpu" if device == "cpu" else "cuda:0 kernel"]["found"]


def test_a_library_outside_the_declared_range_is_named_with_its_remedy(tmp_path):
    (tmp_path / "torch-2.7.0.dist-info").mkdir()
    (tmp_path / "torch-2.7.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.7.0\n")
    result = run(sys.executable, "-m", "welter", "doctor", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert result.returncode == 1
    assert "PROBLEM: Welter does not work with torch 2.7.0: run `pip install 'torch>=2.8" in result.stdout


@needs_cuda_build
def test_an_old_driver_is_called_old_wherever_a_gpu_is_wanted(tmp_path):
    (tmp_path / "driver.c").write_text("int cuDriverGetVersion(int* version) { *version = 11040; return 0; }")
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "driver.c", "-o", tmp_path / "libcuda.so.1"], check=True)
    bench = ("bench", "--shape", "64x64", "--tokens", "1", "--once")
    for arguments, status in ((("doctor",), 1), ((*bench, "--device", "cuda"), 1), (bench, 0)):
        result = run(NATIVE_PROGRAM, *arguments, LD_LIBRARY_PATH=str(tmp_path))
        assert result.returncode == status
        assert "driver is too old: it supports CUDA 11.4" in result.stdout + result.stderr
        assert "Install driver 5" in result.stdout + result.stderr
