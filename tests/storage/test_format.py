"""The stored format against its own description, its past, and the safetensors library."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import reference_decoder
from checkpoints import (
    PROGRAM,
    base_and_tuned_model,
    bf16,
    digests,
    model_of_every_kind,
    safetensors_bytes,
    welter,
    write_folder,
)
from safetensors import SafetensorError, deserialize

# Frozen: a change that cannot read these breaks the format's promise. Add to them; never pack them again.
GOLDEN = sorted(path.with_suffix("") for path in (Path(__file__).parent / "golden").glob("*.sha256"))
DECODERS = {"native": lambda bundle, out: welter("unpack", bundle, out), "reference": reference_decoder.unpack}


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("bundle", GOLDEN, ids=lambda path: path.name)
def test_golden_bundles_open_whole_and_file_by_file(bundle, decoder, tmp_path):
    lines = bundle.with_suffix(".sha256").read_text().splitlines()
    expected = {name: digest for digest, name in map(str.split, lines)}
    DECODERS[decoder](bundle, tmp_path / "whole")
    assert digests(tmp_path / "whole") == expected
    (tmp_path / "single").mkdir()
    for name in ("model.safetensors", "pytorch_model.bin"):
        DECODERS[decoder](bundle / name, tmp_path / "single" / name)
        assert digests(tmp_path / "single")[name] == expected[name]


def test_the_reference_decoder_reads_what_is_packed_today(tmp_path):
    source = model_of_every_kind(tmp_path / "source")
    write_folder(source, {"large.safetensors": safetensors_bytes({"w": bf16(700, 1001)})})
    welter("pack", source, tmp_path / "bundle")
    reference_decoder.unpack(tmp_path / "bundle", tmp_path / "restored")
    assert digests(tmp_path / "restored") == digests(source)


@pytest.mark.parametrize("is_base_packed", [False, True])
def test_the_reference_decoder_reads_todays_deltas(is_base_packed, tmp_path):
    base, source = base_and_tuned_model(tmp_path)
    if is_base_packed:
        welter("pack", "--in-place", base)
    (source / "hard.safetensors").hardlink_to(source / "step/model.safetensors")
    welter("pack", source, tmp_path / "bundle", "--base", base, "--share")
    reference_decoder.unpack(tmp_path / "bundle", tmp_path / "restored")
    assert digests(tmp_path / "restored") == digests(source)


@pytest.mark.parametrize("bundle", GOLDEN, ids=lambda path: path.name)
def test_golden_bundles_pack_again_and_unpack_in_place(bundle, tmp_path):
    copy = shutil.copytree(bundle.parent, tmp_path / "golden", symlinks=True) / bundle.name
    welter("unpack", copy, tmp_path / "original")
    welter("pack", copy, tmp_path / "again")
    welter("verify", tmp_path / "again", "--against", tmp_path / "original")
    (copy / "notes.txt").write_text("added later")
    welter("update", copy)
    welter("unpack", copy, "--only", "*.safetensors", tmp_path / "weights")
    welter("unpack", copy, "--in-place")
    (copy / "notes.txt").unlink()
    assert digests(copy) == digests(tmp_path / "original")


def test_a_delta_of_version_2_outlives_changes_to_the_rest_of_its_base(tmp_path):
    golden = shutil.copytree(GOLDEN[0].parent, tmp_path / "golden", symlinks=True)
    welter("unpack", golden / "version-2.base", "--in-place")
    write_folder(golden / "version-2.base", {"adapter.safetensors": safetensors_bytes({"a": bf16(8, 8)})})
    welter("verify", golden / "version-2")


def test_the_reference_decoder_notices_damage(tmp_path):
    damaged = shutil.copytree(GOLDEN[0], tmp_path / "bundle") / "model.safetensors"
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        reference_decoder.unpack(tmp_path / "bundle", tmp_path / "restored")


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512", "neon"])
def test_every_instruction_set_writes_the_same_bundle(isa, tmp_path):
    base, source = base_and_tuned_model(tmp_path)
    model_of_every_kind(source / "more")
    forced = os.environ | {"WELTER_CODEC_ISA": isa}
    if (
        b"one that this processor runs"
        in subprocess.run([PROGRAM, "verify", GOLDEN[0]], env=forced, capture_output=True).stderr
    ):
        pytest.skip(f"this processor lacks {isa}")
    welter("pack", source, tmp_path / "forced", "--base", base, env=forced)
    welter("pack", source, tmp_path / "chosen", "--base", base)
    assert digests(tmp_path / "forced") == digests(tmp_path / "chosen")


def test_a_packed_file_has_the_same_names_and_metadata_but_stops_the_library(tmp_path):
    metadata = {"format": "pt", "note": 'é"\n'}
    tensors = {"权重/\x1b": bf16(64, 64), "norm": bf16(8)}
    (tmp_path / "source").write_bytes(
        safetensors_bytes(tensors, lambda entries: json.dumps(entries | {"__metadata__": metadata}))
    )
    welter("pack", tmp_path / "source", tmp_path / "packed")
    packed = (tmp_path / "packed").read_bytes()
    # In another process, since this one may have taught the library.
    reading = [sys.executable, "-c", "import safetensors; safetensors.safe_open('packed', 'np')"]
    failure = subprocess.run(reading, cwd=tmp_path, capture_output=True, text=True).stderr
    assert re.search(r"SafetensorError.*`welter unpack`.*`import welter\.torch`", failure)
    header = json.loads(packed[8 : 8 + int.from_bytes(packed[:8], "little")])
    assert list(header) == ["__welter__", "__metadata__", *tensors]
    assert (header["权重/\x1b"]["dtype"], header["norm"]["dtype"]) == ("welter unpack", "BF16")
    assert header["__metadata__"] == metadata


def test_opaque_bytes_stop_an_unpickler_and_their_warning_does_not_read_like_damage(tmp_path):
    (tmp_path / "state.pt").write_bytes(pickle.dumps(bf16(100, 100)))
    (warning,) = json.loads(welter("pack", tmp_path / "state.pt", tmp_path / "packed", "--json").stdout)["warnings"]
    assert "not in the safetensors format" in warning and "header" not in warning
    with pytest.raises(ModuleNotFoundError, match="`welter unpack`"):
        pickle.loads((tmp_path / "packed").read_bytes())


def test_the_mark_of_a_diffusers_model_says_what_to_do(tmp_path):
    files = {"config.json": b'{"_class_name": "UNet2DModel"}', "unet.safetensors": safetensors_bytes({"w": bf16(8)})}
    welter("pack", write_folder(tmp_path / "source", files), tmp_path / "bundle")
    config = json.loads((tmp_path / "bundle/config.json").read_text())
    assert re.fullmatch("welter: .*`welter unpack`", config["quantization_config"]["quant_method"])
    (tmp_path / "bundle/config.json").write_text(json.dumps(config, indent=4))
    welter("update", tmp_path / "bundle")
    welter("unpack", tmp_path / "bundle", "--in-place")
    assert json.loads((tmp_path / "bundle/config.json").read_text()) == {"_class_name": "UNet2DModel"}


def with_each(entries, **fields):
    return {name: entry | fields for name, entry in entries.items()}


WEIGHT = {"w": bf16(64, 256)}
PLAIN = safetensors_bytes(WEIGHT)
HEADERS = {
    "indented": lambda entries: json.dumps(entries, indent="\t", sort_keys=True),
    "white space around": lambda entries: " \r\n" + json.dumps(entries) + "\t\n ",
    "null metadata": lambda entries: json.dumps({"__metadata__": None} | entries),
    "numeric metadata": lambda entries: json.dumps({"__metadata__": {"step": 1}} | entries),
    "unknown fields": lambda entries: json.dumps(with_each(entries, stride=[256, 1], extra={"a": None})),
    "unknown dtype": lambda entries: json.dumps(with_each(entries, dtype="BF17")),
    "fractional shape": lambda entries: json.dumps(with_each(entries, shape=[64.0, 256])),
    "padded with NUL": lambda entries: json.dumps(entries) + "\0\0",
    "byte order mark": lambda entries: "\ufeff" + json.dumps(entries),
}
BITS_OF_DTYPES = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
EVERY_DTYPE = {
    dtype: (dtype, [8, 1024], bf16(512 * bits)[2])
    for bits, dtypes in BITS_OF_DTYPES.items()
    for dtype in dtypes.split()
}
FILES = {name: safetensors_bytes(WEIGHT, write) for name, write in HEADERS.items()} | {
    "every dtype": safetensors_bytes(EVERY_DTYPE),
    "odd offset, scalar and empty": safetensors_bytes({"b": ("BOOL", [], b"\1"), "e": ("I8", [0], b"")} | WEIGHT),
    "cut off": PLAIN[:-1],
    "trailing bytes": PLAIN + b"\n",
    "pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "empty": b"",
}


@pytest.mark.parametrize("form", FILES)
def test_every_file_round_trips_and_is_parsed_exactly_if_the_library_reads_it(form, tmp_path):
    source = write_folder(tmp_path / "source", {"model.safetensors": FILES[form]})
    report = json.loads(welter("pack", source, tmp_path / "bundle", "--json").stdout)
    welter("unpack", tmp_path / "bundle", tmp_path / "restored")
    assert digests(tmp_path / "restored") == digests(source)
    try:
        deserialize(FILES[form])
    except SafetensorError:
        (warning,) = report["warnings"]
        assert "model.safetensors is stored as opaque bytes" in warning
    else:
        assert not report["warnings"]
        assert report["stored_bytes"] < 0.9 * report["original_bytes"]
