"""The program for aarch64 writes the same bytes as this machine's, and each reads the other's. See `make test-arm`."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import (
    base_and_tuned_model,
    digests,
    model_of_every_kind,
    normal,
    safetensors_bytes,
    welter,
    write_folder,
)

ARM_COMMAND = os.environ.get("WELTER_ARM_COMMAND")  # Its words are separated by semicolons, as CMake's are.
pytestmark = pytest.mark.skipif(not ARM_COMMAND, reason="needs the cross build of `make test-arm`")

SHAPE = (132, 517)
KINDS = ("gaussian", "heavy", "quiet-rows", "quiet-columns", "outliers", "pruned", "noise")
FLOATS = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
NARROW_FLOAT_BITS = {"F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}


def on_arm(*arguments, isa="neon"):
    environment = os.environ | {"WELTER_CODEC_ISA": isa}
    subprocess.run([*ARM_COMMAND.split(";"), *map(str, arguments)], env=environment, check=True)


def weights_of(kind, shape):
    """As src/base/synthetic.hpp defines them. Noise is made by `tensor_of`."""
    random = np.random.default_rng(KINDS.index(kind))
    rows, columns = (shape[0], 1), (1, shape[1])
    if kind == "heavy":
        return 0.02 * random.standard_t(8, shape) * random.lognormal(0, 0.25, rows) * random.lognormal(0, 0.15, columns)
    scales = {
        "quiet-rows": np.where(random.random(rows) < 0.35, 2.0**-10, 1),
        "quiet-columns": np.where(random.random(columns) < 0.35, 2.0**-10, 1),
        "outliers": np.where(random.random(shape) < 0.015, 2.0**-20, 1),
        "pruned": (random.random((shape[0] * shape[1] // 4, 4)).argsort() < 2).reshape(shape),
    }
    return random.normal(0, 0.02, shape) * scales.get(kind, 1)


def tensor_of(kind, dtype, move, shape=SHAPE):
    """`move` is how far training has taken each weight, as a share of its size."""
    values = weights_of(kind, shape) * (1 + move * 50 * normal(*shape, seed=9))
    if dtype in NARROW_FLOAT_BITS:
        fields = np.unpackbits(np.clip(np.abs(values) * 200, 0, 15).astype(np.uint8)[..., None], axis=-1)
        data = np.packbits(fields[..., -NARROW_FLOAT_BITS[dtype] :])
    else:
        scale = 1000 if dtype.startswith("F8") else 1
        data = torch.from_numpy(values * scale).to(FLOATS[dtype]).view(torch.uint8).numpy().ravel()
    if kind == "noise":
        random = np.random.default_rng(0)
        data = random.integers(0, 256, data.size, np.uint8) ^ (random.random(data.size) < move)
    return dtype, shape, data.tobytes()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    base, source = base_and_tuned_model(folder)
    model_of_every_kind(source / "more")
    for model, move in ((base, 0), (source, 0.01)):
        tensors = {f"{kind}.{t}": tensor_of(kind, t, move) for kind in KINDS for t in (*FLOATS, *NARROW_FLOAT_BITS)}
        tensors["several_chunks"] = tensor_of("heavy", "BF16", move, (1200, 1001))
        write_folder(model, {"kinds.safetensors": safetensors_bytes(tensors)})
    return base, source


@pytest.mark.parametrize("isa", ["neon", "portable"])
@pytest.mark.parametrize("is_delta", [False, True], ids=["whole", "delta"])
def test_both_processors_write_the_same_bundle_and_restore_it(models, is_delta, isa, tmp_path):
    base, source = models
    options = ["--base", base, "--share"] if is_delta else []
    welter("pack", source, tmp_path / "here", *options)
    on_arm("pack", source, tmp_path / "arm", *options, "--threads", 3, isa=isa)
    assert digests(tmp_path / "arm") == digests(tmp_path / "here")
    # Bytes that were merely copied would be the same too.
    share = (tmp_path / "arm/kinds.safetensors").stat().st_size / (source / "kinds.safetensors").stat().st_size
    assert share < (0.65 if is_delta else 0.85)
    on_arm("unpack", tmp_path / "here", tmp_path / "restored", isa=isa)
    assert digests(tmp_path / "restored") == digests(source)


@pytest.mark.parametrize("sums", sorted(Path(__file__).parent.glob("golden/*.sha256")), ids=lambda path: path.stem)
def test_golden_bundles_open_on_arm(sums, tmp_path):
    on_arm("unpack", sums.with_suffix(""), tmp_path / "restored")
    expected = {name: digest for digest, name in map(str.split, sums.read_text().splitlines())}
    assert digests(tmp_path / "restored") == expected
