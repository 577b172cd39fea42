import json
import os
import re
import subprocess
import sys
from pathlib import Path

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


def test_the_thorough_check_passes_and_says_whether_packing_pays(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = run(NATIVE_PROGRAM, "doctor", "--check", "--json", **hidden)
    findings, name = json.loads(result.stdout), "cpu" if device == "cpu" else "cuda:0"
    assert not any(finding["problem"] for subject, finding in findings.items() if subject.startswith(name)), findings
    for layout in _core.LAYOUTS:
        assert re.search(
            r"patterns decode, and [1-9]\d+ products are right", findings[f"{name} {layout} check"]["found"]
        )
    assert "attention from them is right" in findings[f"{name} cache check"]["found"]
    assert re.match(r"pays in memory.* 7\d% of BF16.* \d\.\d\dx at 1,", findings[f"{name} palette timing"]["found"])


# The program calls these functions of the library. Each stand-in calls the real one, and then spoils one value.
SABOTEUR = """
#include <dlfcn.h>
#include <cstdlib>
#include <string>
#include "weights/linear/product.hpp"
#include "welter/kv_cache.hpp"
#include "welter/linear.hpp"
using namespace welter;
template <class... Arguments> [[gnu::noinline]] void real(Arguments... arguments) {
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  reinterpret_cast<void (*)(Arguments...)>(dlsym(RTLD_NEXT, caller.dli_sname))(arguments...);
}
void spoil(std::string fault, Bf16& value, int bits) { value ^= std::getenv("FAULT") == fault ? bits : 0; }
void welter::multiply(const PackedView& matrix, const Product& product, const Schedule& schedule,
                      std::span<std::byte> workspace, const Queue& queue) {
  static int calls = 0;
  real(&matrix, &product, &schedule, workspace, &queue);
  const char* kind = is_gated(product.epilogue) ? "SwiGLU" : product.bias ? "bias" : "7 tokens";
  if (product.tokens > 1) spoil(kind, product.y[9], 0x8000);
  if (++calls == 2) spoil("second run", product.y[0], 1);
}
void Linear::multiply_routed(const Routing& routing, const Product& product, const Queue& queue) const {
  real(this, &routing, &product, &queue);
  spoil("experts", product.y[3], 0x8000);
}
void Linear::decode(Bf16* weights, const Queue& queue) const {
  real(this, weights, &queue);
  spoil("decoding", weights[12345], 1);
}
void welter::kv_read_pages(const KvCache& cache, std::span<const std::int32_t> pages, Bf16* keys, Bf16* values,
                           const Queue& queue) {
  real(&cache, pages, keys, values, &queue);
  spoil("reading back", values[777], 1);
}
void welter::kv_attend(const KvCache& cache, const KvAttention& attention, std::span<std::byte> workspace,
                       const Queue& queue) {
  real(&cache, &attention, workspace, &queue);
  spoil("attention", attention.out[200], 0x8000);
}
"""


def test_the_thorough_check_finds_one_wrong_value_and_times_nothing(tmp_path):
    root, library = Path(__file__).parents[2], tmp_path / "saboteur.so"
    compiler = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-I{root}/src", "-o", library]
    subprocess.run([*compiler, "-x", "c++", "-"], input=SABOTEUR, text=True, check=True)
    for fault in ("decoding", "7 tokens", "second run", "bias", "SwiGLU", "experts", "reading back", "attention"):
        result = run(NATIVE_PROGRAM, "doctor", "--check", LD_PRELOAD=str(library), FAULT=fault, CUDA_VISIBLE_DEVICES="")
        assert result.returncode == 1 and "timing" not in result.stdout
        assert re.search(f"PROBLEM: .*{fault}.* came out wrong. Do not use this device", result.stdout), result.stdout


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
