import json
import subprocess
from pathlib import Path
from statistics import geometric_mean

import pytest
import torch
from safetensors.torch import save_file

import welter
from welter.cli import NATIVE_PROGRAM


def bench(*arguments):
    command = [NATIVE_PROGRAM, "bench", "--threads", "1", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rows_of(result, subject):
    assert result.returncode == 0, result.stderr
    return [row for row in json.loads(result.stdout)["rows"] if row["subject"] == subject]


def test_every_layout_is_timed_beside_its_controls_with_and_without_rotation(device):
    result = bench("--shape", "100x200", "--tokens", "1,3", "--device", device, "--reuse", "--sweep", "--json")
    products = rows_of(result, "product")
    assert {(row["layout"], row["tokens"], row["copies"] > 1) for row in products} == {
        (layout, tokens, rotated)
        for layout in ("dense", "palette", "huffman")
        for tokens in (1, 3)
        for rotated in (False, True)
    }
    for row in products:
        assert 0 < row["error"] <= 1 and row["speedup_over_dense"] > 0 and not row["real"]
        assert row["byte_ceiling"] == pytest.approx(16 / row["bits_per_weight"], rel=1e-3)
        assert ("speedup_over_cublas" in row) == (device == "cuda")
    assert len(rows_of(result, "decode")) == len(rows_of(result, "encode")) == 3
    assert bool(rows_of(result, "candidate")) == (device == "cuda")


def test_a_quick_sweep_over_ranges_reports_the_worst_ratio_and_the_geometric_mean(device):
    arguments = ("--shape", "100x200", "--tokens", "2:7:2,9,10:11", "--device", device, "--quick", "--pdl")
    result = bench(*arguments, "--json")
    products = rows_of(result, "product")
    summaries = json.loads(result.stdout)["summary"]
    assert len(summaries) == (4 if device == "cuda" else 2)
    assert all(row["default"] and 0 < row["error"] <= 1 for row in products)
    control = "speedup_over_cublas" if device == "cuda" else "speedup_over_dense"
    for summary in summaries:
        own = [row for row in products if row["layout"] == summary["layout"] and row["pdl"] <= summary["pdl"]]
        ratios = {row["tokens"]: row[control] for row in own}
        assert list(ratios) == [2, 4, 6, 9, 10, 11]
        assert summary["worst_speedup"] == ratios[summary["worst_tokens"]] == min(ratios.values())
        assert summary["geometric_mean_speedup"] == pytest.approx(geometric_mean(ratios.values()), abs=1e-3)


def test_each_mode_is_timed_and_summarised_apart(device):
    arguments = ("--shape", "70x600", "--tokens", "1,7,17", "--layout", "huffman", "--device", device, "--quick")
    result = bench(*arguments, "--mode", "fast,batch-invariant", "--json")
    products = [row for row in rows_of(result, "product") if row["layout"] == "huffman"]
    modes = ["fast", "batch-invariant"]
    assert [(row["tokens"], row["mode"]) for row in products] == [(count, it) for count in (1, 7, 17) for it in modes]
    assert all(row["default"] and 0 < row["error"] <= 1 for row in products)
    assert [(it["mode"], it["counts"]) for it in json.loads(result.stdout)["summary"]] == [(it, 3) for it in modes]


def test_energy_is_marked_absent_without_nvml():
    result = bench("--shape", "64x64", "--tokens", "1", "--device", "cpu", "--energy", "--json")
    assert json.loads(result.stdout)["run"]["energy"] == "absent"
    assert not any("millijoules" in row for row in rows_of(result, "product"))


def test_a_bundle_is_measured_on_its_own_matrices_or_tiled(tmp_path):
    name = "up\x1b[31m.weight"
    matrices = {name: torch.randn(128, 256), "bias": torch.randn(128), "ones": torch.ones(64, 128)}
    save_file({key: value.bfloat16() for key, value in matrices.items()}, tmp_path / "model.safetensors")
    welter.pack(tmp_path / "model.safetensors", tmp_path / "packed.safetensors")
    options = ("--tokens", "1", "--layout", "huffman", "--device", "cpu", "--once")

    own = {row["weights"]: row for row in rows_of(bench(tmp_path / "packed.safetensors", *options, "--json"), "encode")}
    assert set(own) == {name, "ones"} and all(row["real"] for row in own.values())
    assert (own[name]["out_features"], own[name]["in_features"]) == (128, 256)
    assert own["ones"]["bits_per_weight"] < own[name]["bits_per_weight"]
    assert "\x1b" not in bench(tmp_path / "packed.safetensors", *options).stdout

    (packed,), (plain,) = (
        rows_of(bench(tmp_path / file, "--shape", "500x700", *options, "--json"), "encode")
        for file in ("packed.safetensors", "model.safetensors")
    )
    assert packed["out_features"] == 500 and packed["bits_per_weight"] == plain["bits_per_weight"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("--shape", "12"),
        ("--shape", "0x5"),
        ("--shape", "16777216x16777216"),
        *(("--tokens", text) for text in ("0", "8:4", "1:8:0", "1:", ":8", "1:8:2:2", "1:65537", "1:65536,1")),
        ("--layout", "zip"),
        ("--mode", "exact"),
        ("--mode", "fast", "--kernel", "mma"),
        ("--weights", "zip"),
        ("--schedule", "split=two"),
        ("--schedule", "colour=1"),
        ("--device", "tpu"),
        ("--once", "--sweep"),
    ],
)
def test_wrong_usage_names_the_flag(arguments):
    result = bench(*arguments)
    assert result.returncode == 2 and arguments[0] in result.stderr


def test_a_case_too_large_for_memory_fails_alone():
    result = bench(
        "--shape", "1x16777216", "--tokens", "65536", "--device", "cpu", "--weights", "gaussian,heavy", "--json"
    )
    assert result.returncode == 1
    assert [row["failure"].startswith("this case needs about") for row in json.loads(result.stdout)["rows"]] == [
        True
    ] * 2


def test_output_is_written_once_and_never_overwritten(tmp_path):
    output = tmp_path / "results.json"
    arguments = ("--shape", "64x64", "--tokens", "1", "--device", "cpu", "--output", output)
    table = bench(*arguments, "--tokens", "2").stdout
    assert "direct-palette" in table and "1 to 2     tokens: geometric mean" in table
    written = output.read_text()
    assert json.loads(written)["rows"]
    again = bench(*arguments)
    assert again.returncode == 1 and "exists" in again.stderr and output.read_text() == written


def test_an_instruction_set_can_be_forced_and_an_unknown_one_is_named(monkeypatch):
    arguments = ("--shape", "64x64", "--tokens", "1", "--device", "cpu", "--json")
    monkeypatch.setenv("WELTER_PRODUCT_ISA", "portable")
    assert len(rows_of(bench(*arguments), "product")) == 3
    monkeypatch.setenv("WELTER_PRODUCT_ISA", "mmx")
    result = bench(*arguments)
    assert result.returncode == 1 and "WELTER_PRODUCT_ISA must be one that this processor runs" in result.stdout


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_results_that_cannot_be_printed_are_an_error(form):
    command = [NATIVE_PROGRAM, "bench", "--shape", "64x64", "--tokens", "1", "--device", "cpu", "--threads", "1", *form]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 1 and "cannot write to standard output" in result.stderr


def test_cutlass_is_the_control_where_it_can_be(device):
    result = bench("--shape", "512x2048", "--tokens", "1,40,300", "--device", device, "--cutlass", "--quick", "--json")
    if device == "cpu":
        assert result.returncode == 1 and "--cutlass needs a GPU" in result.stderr
        return
    if "WELTER_CUTLASS" in result.stderr:
        pytest.skip("needs a build with CUTLASS")
    assert [row["tokens"] for row in rows_of(result, "cutlass")] == [1, 40, 300] and not rows_of(result, "cublas")
    assert all(row["speedup_over_cutlass"] > 0 for row in rows_of(result, "product"))


@pytest.mark.gpu
def test_a_gpu_that_stands_in_for_an_older_one_runs_that_ones_kernels(monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a GPU that is newer than Ada")
    monkeypatch.setenv("WELTER_GPU_ISA", "sm_89")
    result = bench("--shape", "512x2048", "--tokens", "1,300", "--quick", "--json")
    assert json.loads(result.stdout)["run"]["device"].endswith(" as sm_89")
    assert [row["kernel"] for row in rows_of(result, "product")] == ["mma"] * 4
