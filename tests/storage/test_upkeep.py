"""Bundles in use: edited, damaged, incomplete, wanted in part, and sent through pipes."""

import json
import os
import subprocess

import pytest
from checkpoints import PROGRAM, bf16, digests, safetensors_bytes, welter, write_folder
from safetensors import deserialize

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
SHARDS = {
    FIRST: {"layer.0.up": bf16(100, 200), "layer.0.down": bf16(100, 200, seed=1), "layer.0.norm": bf16(8)},
    SECOND: {"layer.1.up": bf16(100, 200, seed=2), "head": bf16(100, 200, seed=3)},
}


@pytest.fixture
def source(tmp_path):
    index = {"weight_map": {name: shard for shard, tensors in SHARDS.items() for name in tensors}}
    files = {shard: safetensors_bytes(tensors) for shard, tensors in SHARDS.items()} | {
        "model.safetensors.index.json": json.dumps(index).encode(),
        "config.json": b'{\n  "layers": 2\n}\n',
        "README.md": b"# A model\n",
        "LICENSE": b"terms\n",
    }
    return write_folder(tmp_path / "source", files)


@pytest.fixture
def bundle(source, tmp_path):
    welter("pack", source, tmp_path / "bundle")
    return tmp_path / "bundle"


def tensors_in(path):
    return {name: bytes(tensor["data"]) for name, tensor in deserialize(path.read_bytes())}


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"damage")


def test_update_accepts_edited_added_and_removed_side_files(source, bundle, tmp_path):
    for folder in source, bundle:
        write_folder(folder, {"README.md": b"# Better\n", "extra/chat_template.jinja": b"{{ x }}"})
        (folder / "LICENSE").unlink()
    assert "`welter update` accepts" in welter("verify", bundle, status=1).stderr
    changes = json.loads(welter("update", bundle, "--json").stdout)["changes"]
    assert changes == ["edited README.md", "added extra", "added extra/chat_template.jinja", "removed LICENSE"]
    assert not welter("unpack", bundle, tmp_path / "restored").stderr
    assert digests(tmp_path / "restored") == digests(source)
    assert "up to date" in welter("update", bundle).stdout


EDITS = {
    "laid out again": lambda config: json.dumps(config, indent=4, sort_keys=True),
    "mark first": lambda config: json.dumps(dict(reversed(config.items()))),
    "byte order mark": lambda config: "\ufeff" + json.dumps(config, separators=",:"),
    "mark removed": lambda config: json.dumps({key: config[key] for key in config.keys() - {"quantization_config"}}),
}


@pytest.mark.parametrize("original", [{}, {"quantization_config": {"quant_method": "fp8", "bits": [8]}}])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_config_stays_marked_and_is_restored_without_its_mark(edit, original, source, tmp_path):
    (source / "config.json").write_text(json.dumps({"layers": 2} | original))
    welter("pack", source, tmp_path / "bundle")
    config = tmp_path / "bundle/config.json"
    config.write_text(EDITS[edit](json.loads(config.read_bytes()) | {"rope": 9}))
    welter("update", config.parent)
    assert json.loads(config.read_bytes())["quantization_config"]["quant_method"] == "welter"
    welter("unpack", config.parent, tmp_path / "restored")
    expected = {"layers": 2, "rope": 9} | ({} if edit == "mark removed" else original)
    assert json.loads((tmp_path / "restored/config.json").read_bytes()) == expected


CHANGES_OF_WEIGHTS = {
    "damaged": lambda bundle: overwrite(bundle / FIRST, 9000),
    "removed": lambda bundle: (bundle / FIRST).unlink(),
    "renamed": lambda bundle: (bundle / FIRST).rename(bundle / "notes.txt"),
    "replaced": lambda bundle: (bundle / FIRST).write_bytes(safetensors_bytes(SHARDS[FIRST])),
    "added": lambda bundle: (bundle / "adapter.safetensors").write_bytes(safetensors_bytes({})),
}


@pytest.mark.parametrize("change", CHANGES_OF_WEIGHTS)
def test_update_never_accepts_weights(change, bundle):
    CHANGES_OF_WEIGHTS[change](bundle)
    before = digests(bundle)
    assert "weights cannot be updated" in welter("update", bundle, status=1).stderr
    assert digests(bundle) == before


def test_tools_own_folders_are_no_part_of_a_model(source, tmp_path):
    expected = digests(source)
    own = {".git/lfs/objects/1f": b"large", ".cache/huggingface/.gitignore": b"*", "__pycache__/model.pyc": b""}
    assert ".git is a tool's own" in welter("pack", write_folder(source, own), tmp_path / "bundle").stderr
    assert digests(tmp_path / "bundle").keys() == expected.keys() | {"welter.manifest"}
    assert not welter("unpack", write_folder(tmp_path / "bundle", own), tmp_path / "restored").stderr
    assert digests(tmp_path / "restored") == expected


# What happens, and the tensors of the first shard that survive it.
DAMAGE = {
    "in a tensor": (lambda shard: overwrite(shard, 9000), {"layer.0.down", "layer.0.norm"}),
    "cut off": (lambda shard: os.truncate(shard, 40_000), {"layer.0.up"}),
    "in the index": (lambda shard: overwrite(shard, shard.stat().st_size - 60), {"layer.0.up", "layer.0.down"}),
    "in the header": (lambda shard: overwrite(shard, 40), set(SHARDS[FIRST])),
    "gone": (lambda shard: shard.unlink(), set()),
}


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_salvage_restores_all_that_is_intact_and_lists_the_rest(damage, has_manifest, source, bundle, tmp_path):
    spoil, intact = DAMAGE[damage]
    spoil(bundle / FIRST)
    if not has_manifest:
        (bundle / "welter.manifest").write_bytes(b"")
    restored = tmp_path / "restored"
    welter("unpack", bundle, restored, status=1)
    losses = welter("unpack", bundle, restored, "--salvage", status=1).stderr
    assert FIRST in losses
    salvaged = restored / f"{FIRST}.salvaged"
    if intact:
        assert tensors_in(salvaged) == {name: SHARDS[FIRST][name][2] for name in intact}
        assert all((name in losses) != (name in intact) for name in SHARDS[FIRST])
        salvaged.unlink()
    assert digests(restored) == {name: digest for name, digest in digests(source).items() if name != FIRST}


def test_salvage_keeps_an_edited_side_file_from_locking_weights_in_and_passes_a_sound_bundle(source, bundle, tmp_path):
    welter("unpack", bundle, tmp_path / "sound", "--salvage")
    (bundle / "config.json").write_text("<<<<<<< conflict")
    assert "config.json" in welter("unpack", bundle, tmp_path / "restored", "--salvage", status=1).stderr
    assert digests(tmp_path / "restored").items() ^ digests(source).items() == {
        ("config.json", digests(source)["config.json"])
    }


def test_only_restores_files_and_tensors_and_reads_no_others(bundle, tmp_path):
    overwrite(bundle / SECOND, 40_000)
    line = welter("unpack", bundle, tmp_path / "part", "--only", "*.up", "--only", "config.*").stdout
    assert "Unpacked" in line and "stored as" not in line  # Whole files' stored size says nothing of their parts.
    assert digests(tmp_path / "part").keys() == {FIRST, SECOND, "config.json"}
    assert tensors_in(tmp_path / "part" / SECOND) == {"layer.1.up": SHARDS[SECOND]["layer.1.up"][2]}
    assert "no file's path and no tensor" in welter("unpack", bundle, tmp_path / "no", "--only", "up", status=1).stderr
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("fault", ["missing", "missing, without an index", "oddly named", "cut"])
def test_pack_and_verify_report_a_source_that_lacks_part_of_a_shard(fault, source, tmp_path):
    index, named = source / "model.safetensors.index.json", SECOND
    if fault == "cut":
        os.truncate(source / SECOND, 5000)
    else:
        (source / SECOND).unlink()
    if fault == "missing, without an index":
        index.unlink()
    if fault == "oddly named":
        (source / FIRST).rename(source / "first.safetensors")
        index.write_text(index.read_text().replace(FIRST, "first.safetensors").replace(SECOND, named := "last.st"))
    assert named in welter("pack", source, tmp_path / "bundle").stderr
    assert named in welter("verify", tmp_path / "bundle", "--against", source).stderr


@pytest.mark.parametrize("spoil", [lambda at: overwrite(at / FIRST, 9000), lambda at: (at / "LICENSE").unlink()])
def test_inspect_decodes_only_when_asked_and_can_keep_to_headers(spoil, bundle):
    assert "huffman" not in welter("inspect", bundle).stdout
    assert "huffman" in welter("inspect", bundle, "--values").stdout
    spoil(bundle)
    welter("inspect", bundle, status=1)
    assert "layer.*.up" in welter("inspect", bundle, "--no-values").stdout
    assert "exponents" not in welter("inspect", bundle, "--json", "--no-values").stdout


def piped(*arguments, data=b"", status=0, **options):
    result = subprocess.run([PROGRAM, *arguments], input=data, capture_output=True, timeout=60, **options)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def test_pipes_carry_a_file_in_order_and_leave_nothing_behind(bundle, tmp_path):
    (tmp_path / "spool").mkdir()
    here = {"cwd": tmp_path / "spool", "env": os.environ | {"TMPDIR": str(tmp_path / "spool")}}
    original = safetensors_bytes({"flag": ("U8", [1], b"1"), "large": bf16(3000, 1001), "small": bf16(8)})
    packed = piped("pack", "-", "-", data=original, **here)
    assert len(packed) < 0.7 * len(original)
    assert piped("unpack", "-", "-", "--threads", "4", data=packed, **here) == original
    assert b"is sound" in piped("verify", "-", data=packed, **here)
    assert piped("unpack", bundle, "-", "--only", "README.md", **here) == b"# A model\n"
    assert b"standard input is damaged" in piped("unpack", "-", "-", data=packed[:-1], status=1, **here)
    assert b"standard input is empty" in piped("pack", "-", "out", status=1, **here)
    assert b"a pipe takes one file" in piped("unpack", bundle, "-", status=1, **here)
    assert b"a pipe takes one file" in piped("pack", tmp_path / "source", "-", status=1, **here)
    assert not list((tmp_path / "spool").iterdir())


@pytest.mark.parametrize("url", ["s3://bucket/model", "gs:/bucket/model", "https://example.com/model"])
def test_a_url_is_refused_wherever_a_path_goes(url, source, bundle, tmp_path):
    commands = [("pack", source, url), ("pack", url, "new"), ("unpack", bundle, url), ("verify", url)]
    for command in [*commands, ("pack", source, "new", "--base", url)]:
        assert "is a URL" in welter(*command, status=1, cwd=tmp_path).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "source"]


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]])
def test_closed_standard_streams_get_no_files_bytes(closed, source, tmp_path):
    def close():
        for descriptor in closed:
            os.close(descriptor)

    write_folder(source, {"unreadable.safetensors": b"gives a warning"})
    for command in (["pack", source, "bundle"], ["update", "bundle"], ["unpack", "bundle", "restored"]):
        welter(*command, cwd=tmp_path, preexec_fn=close)
    assert digests(tmp_path / "restored") == digests(source)
