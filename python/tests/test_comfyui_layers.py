"""The parts of the ComfyUI nodes that work without ComfyUI. test_comfyui.py runs the nodes in a real one."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import welter
from manual import commands
from support import assert_same_bits, assert_same_weights, packed_names, watch_decoded_bytes
from welter.integrations.comfyui.install import NODE_PACK, install
from welter.integrations.comfyui.layers import CPU, decoded, open_file, pack_layer, packed_part, packing
from welter.torch.files import StoredTensor
from welter.torch.packer import Options


class Scaled(torch.Tensor):
    """Values and their scale in one tensor, as ComfyUI holds a quantised weight."""

    def __new__(cls, values, scale):
        tensor = cls._make_wrapper_subclass(cls, values.shape, values.stride(), device=values.device)
        tensor._qdata, tensor.scale = values, scale
        return tensor

    def __tensor_flatten__(self):
        return ["_qdata", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *geometry):
        return Scaled(parts["_qdata"], parts["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return Scaled(op(args[0]._qdata), op(args[0].scale))


def small_model(dtype=torch.bfloat16):
    """Its layers are marked as ComfyUI marks its own, but for the last."""
    layers = {f"linear{index}": nn.Linear(512, 512) for index in range(4)}
    layers |= {"conv": nn.Conv2d(128, 256, 3), "table": nn.Embedding(512, 256), "norm": nn.LayerNorm(512)}
    for layer in layers.values():
        layer.comfy_cast_weights = False
    return nn.ModuleDict(layers | {"foreign": nn.Linear(512, 512)}).to(dtype)


@pytest.mark.parametrize("name", ["model.safetensors", "packed.safetensors"])
@pytest.mark.parametrize("assign", [False, True])
def test_marked_layers_are_packed_one_at_a_time(name, assign, tmp_path, monkeypatch):
    original, model = small_model(), small_model()
    save_file(original.state_dict(), tmp_path / "model.safetensors", {"kind": "small"})
    welter.pack(tmp_path / "model.safetensors", tmp_path / "packed.safetensors")
    held_bytes = watch_decoded_bytes(StoredTensor, monkeypatch)
    tensors, metadata = open_file(str(tmp_path / name))
    with torch.inference_mode(), packing("huffman"):
        model.load_state_dict(tensors, assign=assign)
    assert type(model.foreign.weight) is nn.Parameter
    assert metadata == {"kind": "small"} and max(held_bytes) < 1.5 * original.conv.weight.nbytes
    assert packed_names(model) == {f"linear{index}.weight" for index in range(4)} | {"conv.weight"}
    assert model.linear0.comfy_cast_weights and model.linear0.weight.nbytes < 0.72 * original.linear0.weight.nbytes
    assert_same_weights(model, original)


def test_a_load_that_fails_leaves_pytorch_as_it_was():
    model = small_model()
    with pytest.raises(RuntimeError, match="size mismatch"), packing("palette"):
        model.load_state_dict({"linear0.weight": torch.ones(3, 3)}, strict=False)
    model.load_state_dict(small_model().state_dict())
    assert packed_names(model) <= {"linear0.weight"}


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("name", ["linear0", "conv"])
def test_a_weight_travels_packed_and_arrives_as_it_was(device, name, dtype, is_wrapped):
    layer = small_model(dtype).to(memory_format=torch.channels_last)[name]
    values = layer.weight.detach()
    if is_wrapped:
        layer.weight = nn.Parameter(Scaled(values, torch.ones(())), requires_grad=False)
    pack_layer(layer, Options(all_weights=True))
    assert packed_part(layer.weight).nbytes < 0.9 * values.nbytes
    there = decoded(layer.weight, torch.device(device), non_blocking=True)
    moved = packed_part(layer.weight).to(device)
    back = decoded(Scaled(moved, torch.ones((), device=device)) if is_wrapped else moved, CPU, non_blocking=True)
    assert there.device.type == device and back.is_cpu
    for weight in (there, back):
        assert isinstance(weight, Scaled) == is_wrapped and packed_part(weight) is None
        assert weight.stride() == values.stride()
        assert_same_bits(weight._qdata if is_wrapped else weight, values)


def test_the_guide_installs_the_nodes_and_packs_a_file(tmp_path):
    for folder in ("custom_nodes", "models/diffusion_models"):
        (tmp_path / "ComfyUI" / folder).mkdir(parents=True)
    original = tmp_path / "ComfyUI/models/diffusion_models/flux1-dev.safetensors"
    save_file(small_model().state_dict(), original)
    script = [f'welter() {{ {sys.executable} -m welter "$@"; }}', *commands("docs/guides/comfyui.md")]
    subprocess.run(["bash", "-ec", "\n".join(script)], cwd=tmp_path, check=True)
    assert (tmp_path / "ComfyUI/custom_nodes/welter/example_workflows/flux.json").is_file()
    assert welter.verify(original.with_suffix(".welter.safetensors"), against=original)["files"]


def test_installing_replaces_only_its_own_link(tmp_path):
    with pytest.raises(welter.Error, match="no folder custom_nodes"):
        install(tmp_path)
    link = tmp_path / "custom_nodes/welter"
    link.mkdir(parents=True)
    with pytest.raises(welter.Error, match="not Welter's link"):
        install(tmp_path)
    link.rmdir()
    link.symlink_to(tmp_path / "someone/elses")
    with pytest.raises(welter.Error, match="not Welter's link"):
        install(tmp_path)
    link.unlink()
    link.symlink_to(tmp_path / "gone/welter/integrations/comfyui/node_pack")
    assert install(tmp_path) == install(tmp_path) == link and link.resolve() == NODE_PACK
