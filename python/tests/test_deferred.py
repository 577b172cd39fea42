"""Tensors that stay on disk until a part of them is copied."""

import pytest
import torch
from safetensors.torch import save_file

import welter
from support import activations, assert_same_bits, flip_bit
from welter.torch.deferred import defer
from welter.torch.files import stored_tensors

VIEWS = {
    "whole": lambda tensor: tensor,
    "rows": lambda tensor: tensor.narrow(0, 3, 2),
    "columns": lambda tensor: tensor.narrow(2, 100, 77),
    "one_expert": lambda tensor: tensor.chunk(2, dim=1)[1].unbind()[4].t(),
    "reshaped": lambda tensor: tensor.reshape(-1, 256)[700:1900:3],
    "empty": lambda tensor: tensor[6:],
    "computed": lambda tensor: torch.cat([tensor.transpose(1, 2).reshape(6, -1), tensor.flatten(1)]).float(),
}


@pytest.fixture
def stored(tmp_path):
    """A tensor, and the file that holds it packed."""
    tensor = activations(6, 1024, 256)
    save_file({"weight": tensor}, tmp_path / "model.safetensors")
    welter.pack(tmp_path / "model.safetensors", tmp_path / "packed.safetensors")
    return tensor, tmp_path / "packed.safetensors"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_view_of_a_deferred_tensor_copies_like_the_tensor(device, stored, mode):
    tensor, file = stored
    with mode():
        for view in VIEWS.values():
            copy = torch.empty_like(view(tensor), device=device).copy_(view(defer(stored_tensors([file])["weight"])))
            assert_same_bits(copy, view(tensor))


def test_a_deferred_tensor_reads_only_the_rows_that_are_copied(device, stored):
    tensor, file = stored
    flip_bit(file, 0.75)
    deferred = defer(stored_tensors([file])["weight"])
    torch.empty_like(tensor, device="meta").copy_(deferred)
    half = torch.empty_like(tensor[:3], device=device)
    assert_same_bits(half.copy_(deferred[:3]), tensor[:3])
    with pytest.raises(welter.Error, match=r"packed\.safetensors"):
        half.copy_(deferred[3:])
    with pytest.raises(RuntimeError, match="clone it first"):
        deferred.zero_()
