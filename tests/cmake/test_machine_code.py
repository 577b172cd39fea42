"""No kernel for Ampere, Ada or Blackwell spills registers or makes a system call.

This checks the architectures that the build has. `make test-machine-code` builds and checks them all.
"""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ALL_GPUS_BUILD = os.environ.get("WELTER_ALL_GPUS_BUILD")
BUILD = Path(ALL_GPUS_BUILD or ROOT / "build")

pytestmark = pytest.mark.skipif(not ALL_GPUS_BUILD and not shutil.which("nvcc"), reason="needs nvcc")

specification = importlib.util.spec_from_file_location("machine_code", ROOT / "scripts" / "machine_code.py")
machine_code = importlib.util.module_from_spec(specification)
specification.loader.exec_module(machine_code)

FAULTY_KERNELS = r"""
extern "C" __global__ __maxnreg__(24) void spills(volatile float* memory) {
  float values[64];
  for (int i = 0; i < 64; ++i) values[i] = memory[i];
  for (int i = 0; i < 64; ++i) memory[i] = values[63 - i];
}
extern "C" __global__ void has_an_array(float* memory, int count) {
  float values[64];
  for (int i = 0; i < count; ++i) values[i] = memory[i];
  memory[0] = values[threadIdx.x];
}
extern "C" __global__ void copies_to_a_cluster(const void* from, int to) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%0];"
               ::"r"(to), "l"(from));
}
"""


def test_the_library_has_neither_fault():
    if "CMAKE_CUDA_FLAGS:" not in (BUILD / "CMakeCache.txt").read_text() and not ALL_GPUS_BUILD:
        pytest.skip("this is a CPU-only build")
    kernels = list(machine_code.kernels_in(BUILD / "libwelter.so"))
    assert any("fused_mma" in kernel.name for kernel in kernels)
    if ALL_GPUS_BUILD:
        assert {kernel.architecture for kernel in kernels} == {80, 86, 89, 90, 100, 120}
    assert machine_code.faults_of(kernels) == []


def test_both_faults_are_found_and_an_array_on_the_stack_is_not_one(tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY_KERNELS)
    codes = "-gencode=arch=compute_90,code=[sm_100,sm_120]"
    subprocess.run(["nvcc", "-fatbin", codes, "faulty.cu"], cwd=tmp_path, check=True)
    faults = machine_code.faults_of(list(machine_code.kernels_in(tmp_path / "faulty.fatbin")))
    assert sorted(" ".join(fault.split()[:3]) for fault in faults) == [
        "sm_100: spills has",
        "sm_120: copies_to_a_cluster calls",
        "sm_120: spills has",
    ]


def test_code_from_cuda_12_keeps_its_own_architecture(monkeypatch):
    headings = ["64-bit ELF: type=ET_EXEC, ABI=8, sm=120, toolkit=12.8", "64bit elf: type=2, abi=7, sm=90, toolkit=128"]
    dump = "".join(f"{heading}\n.nv.info.kernel\nSpillRefill\n" for heading in headings)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, dump))
    assert [kernel.architecture for kernel in machine_code.kernels_in(Path("any"))] == [120, 90]
