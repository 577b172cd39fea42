"""A build compiles for the cards that are present, and for all of them where it cannot tell."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EVERY_GPU = ["80,code=[sm_80,sm_86,sm_89]", "90,code=[sm_90,sm_100,sm_120,compute_90]"]


def options_with(folder, cards, *definitions, status=0):
    """nvcc's options on a machine whose nvidia-smi prints `cards`, with the architectures that CUDA 12.8 knows."""
    known = "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90 sm_100 sm_101 sm_120"
    for name, script in {"nvidia-smi": f"printf '{cards}'; exit {status}", "nvcc": f"printf '%s\\n' {known}"}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "choose.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        include("{ROOT}/cmake/Gpus.cmake")
        welter_choose_gpus(architectures)
        welter_gpu_options(options "${{architectures}}")
        file(WRITE options "${{options}}")""")
    command = ["cmake", "-DCMAKE_CUDA_COMPILER=nvcc", *definitions, "-P", "choose.cmake"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}, check=True)
    return (folder / "options").read_text().replace("-gencode=arch=compute_", "").split(";")


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ("8.0\n8.0\n", ["80,code=[sm_80,compute_80]"]),
        ("8.9\n7.5\n", ["80,code=[sm_80,sm_89,compute_80]"]),
        ("9.0\n", ["80,code=[sm_80]", "90,code=[sm_90,compute_90]"]),
        ("12.0\n8.6\n10.0\n", ["80,code=[sm_80,sm_86]", "90,code=[sm_100,sm_120,compute_90]"]),
        ("12.1\n", ["80,code=[sm_80]", "90,code=[sm_120,compute_90]"]),
        ("15.0\n", ["80,code=[sm_80]", "90,code=[sm_90,compute_90]"]),
    ],
)
def test_each_card_gets_the_nearest_code_that_it_runs(cards, expected, tmp_path):
    assert options_with(tmp_path, cards) == expected


@pytest.mark.parametrize(("cards", "status"), [("", 0), ("7.5\n", 0), ("[N/A]\n", 0), ("NVML version: 580.95\n", 18)])
def test_without_a_usable_card_ampere_and_hopper_get_code(cards, status, tmp_path):
    assert options_with(tmp_path, cards, status=status) == ["80,code=[sm_80]", "90,code=[sm_90,compute_90]"]


@pytest.mark.parametrize("definition", ["-DSKBUILD=2", "-DWELTER_ALL_GPUS=ON"])
def test_a_wheel_ignores_the_cards_that_are_present(definition, tmp_path):
    assert options_with(tmp_path, "8.9\n", definition) == EVERY_GPU
