"""Floats in pickles, as PyTorch, NumPy and joblib write them, shrink as they do in safetensors."""

import io
import pickle
import struct
import tarfile
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

import welter

pytestmark = pytest.mark.filterwarnings("ignore:.*opaque bytes")


@pytest.fixture(scope="module")
def tensors():
    """Single bytes lie between the floats, so an array that is not found is out of step with its neighbours."""
    generator = torch.Generator().manual_seed(0)
    made = {}
    for number, dtype in enumerate(2 * [torch.float32, torch.float16, torch.float64]):
        made[f"weight{number}"] = (torch.randn(201, 301 + number, generator=generator) / 50).to(dtype)
        made[f"mask{number}"] = torch.rand(2 * number + 1, generator=generator) < 0.5
    return made


def arrays_of(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def written(write, value, **options):
    file = io.BytesIO()
    write(value, file, **options)
    return file.getvalue()


def old_torch(tensors, **options):
    views = {f"{name}.row": tensor[0] for name, tensor in tensors.items()}
    others = {"step": 2**70, "rate": 0.1, "brain": torch.ones(3, dtype=torch.bfloat16), "empty": torch.zeros(0)}
    return written(torch.save, [others, tensors, views], _use_new_zipfile_serialization=False, **options)


def tar_of(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5  # A fraction takes an extended header.
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def first_torch_format(tensors):
    storages = pickle.dumps(len(tensors), 2)
    for key, tensor in enumerate(tensors.values()):
        storages += pickle.dumps((key, "cpu", getattr(torch, tensor.type()[6:].replace("Tensor", "Storage"))), 2)
        storages += struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()
    return tar_of({"sys_info": pickle.dumps({}, 2), "storages": storages, "pickle": pickle.dumps([], 2)})


def with_joblib(tensors, **options):
    others = {
        "words": {f"word{number}": number for number in range(300)},
        "names": np.array(["shape", None], dtype=object),
        "labels": np.array(["cat", "horse"]),
        "nodes": np.zeros(3, dtype=[("order", "i8"), ("leaf", "?")]),
        "scalar": np.array(1.5),
        "empty": np.zeros((0, 4)),
    }
    return written(pytest.importorskip("joblib").dump, others | arrays_of(tensors), **options)


def with_numpy(tensors, protocol):
    return pickle.dumps(arrays_of(tensors), protocol)


WRITERS = {
    "old torch.save": old_torch,
    "old torch.save, protocol 4": partial(old_torch, pickle_protocol=4),
    "first torch.save": first_torch_format,
    "torch.save in a tar": lambda tensors: tar_of({"notes": b"x", "wörter": written(torch.save, tensors)}),
    "torch.save of arrays": lambda tensors: written(torch.save, arrays_of(tensors), pickle_protocol=4),
    "pickled tensors": pickle.dumps,
    "one pickle after another": lambda tensors: b"".join(map(pickle.dumps, arrays_of(tensors).values())),
    "numpy.save of a dict": lambda tensors: written(lambda value, file: np.save(file, value), arrays_of(tensors)),
    **{f"numpy, protocol {protocol}": partial(with_numpy, protocol=protocol) for protocol in (3, 4, 5)},
    **{f"joblib, protocol {protocol}": partial(with_joblib, protocol=protocol) for protocol in (2, 4, 5)},
}


def saved_bytes(path, data):
    path.write_bytes(data)
    report = welter.pack(path, path.with_suffix(".packed"))
    welter.verify(path.with_suffix(".packed"), against=path)
    return report["original_bytes"] - report["stored_bytes"]


@pytest.mark.parametrize("form", WRITERS)
def test_pickled_floats_shrink_as_in_safetensors_and_a_cut_file_round_trips(form, tensors, tmp_path):
    data = WRITERS[form](tensors)
    expected = saved_bytes(tmp_path / "control.safetensors", safetensors.torch.save(tensors))
    assert saved_bytes(tmp_path / "whole", data) > 0.97 * expected
    assert saved_bytes(tmp_path / "cut", data[: len(data) // 2]) > 0
