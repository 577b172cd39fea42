"""`welter pack`, `unpack`, `verify` and `inspect`, as a shell sees them."""

import json
import os
import re
import resource
import signal
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from checkpoints import PROGRAM, bf16, digests, model_of_every_kind, safetensors_bytes, welter, write_folder


@pytest.fixture
def source(tmp_path):
    return model_of_every_kind(tmp_path / "source")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("arguments", ["", "pack one", "pack a b c", "verify a --threads -1", "inspect a --wrong"])
def test_wrong_usage_gives_status_2(arguments):
    assert welter(*arguments.split(), status=2).stderr


def test_zero_threads_means_the_default(source, tmp_path):
    welter("pack", source, tmp_path / "bundle", "--threads", 0)
    welter("verify", tmp_path / "bundle", "--against", source, "--threads", 0)


def test_failures_give_status_1_with_the_cause_and_overwrite_nothing(source, tmp_path):
    bundle = tmp_path / "bundle"
    welter("pack", source, bundle)
    before = digests(tmp_path)
    assert "No such file" in welter("pack", tmp_path / "absent", tmp_path / "new", status=1).stderr
    assert "already exists" in welter("pack", source, bundle, status=1).stderr
    assert "already exists" in welter("unpack", bundle, source, status=1).stderr
    assert digests(tmp_path) == before
    with (bundle / "model.safetensors").open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    for command in (["verify", bundle], ["inspect", bundle], ["unpack", bundle, tmp_path / "new"]):
        assert "model.safetensors is damaged" in welter(*command, status=1).stderr
    assert names_in(tmp_path) == ["bundle", "source"]


def test_a_hub_snapshot_is_followed_and_its_blobs_left_alone(tmp_path):
    blobs = write_folder(tmp_path / "blobs", {"1f": safetensors_bytes({"w": bf16(64, 64)}), "2e": b"{}"})
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to("../../blobs/1f")
    (snapshot / "config.json").symlink_to("../../blobs/2e")
    before = digests(blobs)
    welter("pack", snapshot, tmp_path / "bundle")
    welter("verify", tmp_path / "bundle", "--against", snapshot)
    assert digests(blobs) == before
    assert (
        json.loads((tmp_path / "bundle" / "config.json").read_text())["quantization_config"]["quant_method"] == "welter"
    )


def test_only_may_come_before_the_paths_and_repeat(source, tmp_path):
    welter("pack", "--only", "f*", "--only", "weight", source, tmp_path / "bundle")
    tensors = json.loads(welter("inspect", tmp_path / "bundle", "--json").stdout)["tensors"]
    assert {tensor["name"] for tensor in tensors if tensor["storage"] != "plain"} == {"f16", "f32", "fp8", "weight"}


def test_inspect_foretells_exactly_what_pack_gives(source, tmp_path):
    foretold = json.loads(welter("inspect", source, "--json").stdout)
    assert names_in(tmp_path) == ["source"]
    welter("pack", source, tmp_path / "bundle")
    found = json.loads(welter("inspect", tmp_path / "bundle", "--json").stdout)
    assert (foretold["is_bundle"], found["is_bundle"]) == (False, True)
    assert all(foretold[key] == found[key] for key in ("stored_bytes", "original_bytes", "files", "tensors"))
    assert found["stored_bytes"] == sum(path.stat().st_size for path in (tmp_path / "bundle").rglob("*.*"))


def test_inspect_gives_exponents_and_each_matrix_a_layout_with_its_reason(tmp_path):
    tensors = {"good": bf16(256, 512), "noise": ("BF16", [256, 512], np.random.default_rng(0).bytes(1 << 18))}
    tensors["ones"] = ("F16", [3], np.float16([1, -1, 4]).tobytes())
    (tmp_path / "model").write_bytes(safetensors_bytes(tensors))
    good, noise, ones = json.loads(welter("inspect", tmp_path / "model", "--json").stdout)["tensors"]
    assert good["resident"]["layout"] == "palette"
    assert 10.4 < good["stored_bits"] < good["resident"]["layouts"]["huffman"]["bits"] < 12
    assert noise["resident"]["layout"] == "dense"
    assert "under 3%" in noise["resident"]["reason"]
    exponents = np.frombuffer(tensors["good"][2], np.uint16) >> 7 & 255
    assert good["exponents"] == {"first": exponents.min(), "counts": np.bincount(exponents - exponents.min()).tolist()}
    assert ones["exponents"] == {"first": 15, "counts": [2, 0, 1]}
    assert "under 3%" in welter("inspect", tmp_path / "model").stdout


def test_names_cannot_steer_the_terminal(tmp_path):
    name = "a\x1b]0;title\x07\x9b2J\u202e{0}%s"
    files = {
        f"{name}.safetensors": safetensors_bytes({name: bf16(8)}),
        "bad.safetensors": safetensors_bytes({name: (name, [], b"")}),
    }
    source = write_folder(tmp_path / name, files)
    results = [welter("inspect", source), welter("inspect", source, "--json"), welter("pack", source, source, status=1)]
    for result in results:
        assert "title" in result.stdout + result.stderr
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_a_write_that_fails_leaves_nothing_and_a_rerun_works(command, source, tmp_path):
    welter("pack", source, tmp_path / "bundle")
    arguments = command, source if command == "pack" else tmp_path / "bundle", tmp_path / "output"
    failed = welter(
        *arguments, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    )
    assert "cannot write" in failed.stderr
    assert names_in(tmp_path) == ["bundle", "source"]
    welter(*arguments)


def write_sparse_checkpoint(path, gibibytes):
    """One tensor of zeros, which takes no room on the disk."""
    size = int(gibibytes * 2**30)
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)


def test_a_long_run_shows_progress_on_a_terminal(tmp_path):
    write_sparse_checkpoint(tmp_path / "source", 200)
    screen, terminal = os.openpty()
    with subprocess.Popen([PROGRAM, "pack", tmp_path / "source", tmp_path / "packed"], stderr=terminal) as process:
        os.close(terminal)
        line = os.read(screen, 1000).decode()
        process.terminate()
    os.close(screen)
    assert re.match(r"pack: \d+% of 214.7 GB, .*B/s, \d+ s left", line)


def device_code(library):
    """For each CUDA source in it, the set of (kind, architecture) that its fat binary holds."""
    for magic in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", library):
        at = magic.end() + 8
        end, found = at + int.from_bytes(library[at - 8 : at], "little"), set()
        while at < end:
            kind, header_bytes, code_bytes, architecture = struct.unpack_from("<H2xIQ12xI", library, at)
            found.add(("ptx" if kind == 1 else "machine", architecture))
            at += header_bytes + code_bytes
        yield found


def test_every_kernel_but_hoppers_own_has_ptx_for_newer_gpus():
    sources = [code for code in device_code(PROGRAM.with_name("libwelter.so").read_bytes()) if code]
    if not sources:
        pytest.skip("needs a CUDA build")
    portable = [code for code in sources if code != {("machine", 90)}]
    assert portable and all(("ptx", 80) in code for code in portable)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_no_bundle_and_a_rerun_works(stop, source, tmp_path):
    write_sparse_checkpoint(source / "slow.safetensors", 200)
    bundle = tmp_path / "bundle"
    with subprocess.Popen(
        [PROGRAM, "pack", source, bundle], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/*/slow.safetensors")):
            time.sleep(0.01)
        process.send_signal(stop)
    assert process.returncode == -stop
    leftovers = list(tmp_path.glob(".*/partial"))
    assert len(names_in(tmp_path)) - 1 == len(leftovers) == (stop == signal.SIGKILL)
    for leftover in leftovers:
        assert "welter.manifest is missing" in welter("verify", leftover, status=1).stderr
    (source / "slow.safetensors").unlink()
    welter("pack", source, bundle)
    assert names_in(tmp_path) == ["bundle", "source"]


def test_a_tensor_over_4_gib_takes_little_memory(tmp_path):
    write_sparse_checkpoint(tmp_path / "source", 4.01)
    with (tmp_path / "source").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"past 32 bits")

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))

    welter("pack", tmp_path / "source", tmp_path / "packed", "--threads", 2, preexec_fn=limit)
    welter("verify", tmp_path / "packed", "--against", tmp_path / "source", "--threads", 2, preexec_fn=limit)


REPEAT = """
import pathlib, shutil, sys, welter
source = pathlib.Path(sys.argv[1])
for _ in range(40):
    welter.pack(source, source.with_name("bundle"), threads=1)
    welter.unpack(source.with_name("bundle"), source.with_name("restored"), threads=1)
    for name in ("bundle", "restored"):
        shutil.rmtree(source.with_name(name))
    print(pathlib.Path("/proc/self/statm").read_text().split()[1], len(list(pathlib.Path("/proc/self/fd").iterdir())))
"""


def test_repeated_calls_in_one_process_keep_no_memory_or_files(source):
    output = subprocess.run([sys.executable, "-c", REPEAT, source], capture_output=True, text=True, check=True).stdout
    pages, descriptors = np.loadtxt(output.splitlines()[5:]).T
    assert (pages[-1] - pages[0]) * resource.getpagesize() < 1 << 20
    assert descriptors[-1] == descriptors[0]
