"""Nodes that test_comfyui.py adds to ComfyUI: they make small models with random weights, and look into results."""

import ctypes
import hashlib
import json
import math
from pathlib import Path
from unittest import mock

import comfy.clip_model
import comfy.ldm.flux.model
import comfy.ldm.modules.diffusionmodules.openaimodel
import comfy.ldm.wan.model
import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.taesd.taesd
import comfy.utils
import folder_paths
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from safetensors.torch import save_file

from welter.integrations.comfyui.layers import packed_part

BUILD = {"device": "meta", "dtype": torch.float32, "operations": comfy.ops.disable_weight_init}
NODE_CLASS_MAPPINGS = {}


def node(*returns, **inputs):
    """Makes a node of a function. One that returns no type reports its result as JSON."""

    def register(function):
        def run(self, **arguments):
            result = function(**arguments)
            return result if returns else {"ui": {"text": [json.dumps(result)]}}

        members = {"RETURN_TYPES": returns, "OUTPUT_NODE": not returns, "FUNCTION": "run", "run": run}
        members["INPUT_TYPES"] = staticmethod(lambda: {"required": {name: (kind,) for name, kind in inputs.items()}})
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


def random_weights(model, dtype):
    def values(name, shape):
        if len(shape) > 1:
            return torch.randn(shape) / math.sqrt(shape[1:].numel())
        return torch.randn(shape) / 20 + name.endswith(("weight", "scale"))

    return {name: values(name, each.shape).to(dtype) for name, each in model.state_dict().items()}


def random_lora(weights, prefix):
    lora = {}
    for name, weight in weights.items():
        if name.endswith(".weight") and weight.dim() in (2, 4) and "embedding" not in name:
            layer = prefix + name.removesuffix(".weight")
            lora[f"{layer}.lora_down.weight"] = torch.randn(4, *weight.shape[1:]) / math.sqrt(weight[0].numel())
            lora[f"{layer}.lora_up.weight"] = torch.randn(len(weight), 4, *[1] * (weight.dim() - 2)) / 8
    return lora


def flux(width=256, depth=1):
    sizes = {"hidden_size": width, "num_heads": width // 128, "depth": depth, "depth_single_blocks": depth}
    sizes |= {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 768, "mlp_ratio": 4.0}
    sizes |= {"axes_dim": [16, 56, 56], "theta": 10000, "patch_size": 2, "txt_ids_dims": []}
    return random_weights(
        comfy.ldm.flux.model.Flux(**sizes, qkv_bias=True, guidance_embed=True, **BUILD), torch.bfloat16
    )


def as_diffusers_names_it(weights):
    places = comfy.utils.flux_to_diffusers({"depth": 1, "depth_single_blocks": 1, "hidden_size": 256})
    places = {name: (place, None) if isinstance(place, str) else place for name, place in places.items()}
    return {
        name: (weights[own] if rows is None else weights[own].narrow(*rows)).clone()
        for name, (own, rows, *_) in places.items()
        if own in weights
    }


def in_scaled_fp8(weights):
    scaled = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn), **weights}
    for name, weight in weights.items():
        if "blocks" in name and weight.dim() == 2:
            scale = weight.float().abs().max() / 448
            scaled[name] = (weight / scale).to(torch.float8_e4m3fn)
            scaled[name.removesuffix("weight") + "scale_weight"] = scale
    return scaled


def unet():
    sizes = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "num_heads": 8}
    sizes |= {"num_res_blocks": [1, 1], "channel_mult": [1, 1], "context_dim": 768, "use_spatial_transformer": True}
    sizes |= {"transformer_depth": [1, 0], "transformer_depth_middle": 1, "transformer_depth_output": [1, 1, 0, 0]}
    return random_weights(comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel(**sizes, **BUILD), torch.float16)


def prefixed(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def save(folder, name, weights):
    path = Path(folder_paths.models_dir, folder, f"{name}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path)


@node()
def MakeModels():
    torch.manual_seed(0)
    config = json.loads(Path(comfy.clip_model.__file__).with_name("sd1_clip_config.json").read_text())
    clip = random_weights(comfy.clip_model.CLIPTextModel(config, **BUILD), torch.float16)
    wan = comfy.ldm.wan.model.WanModel(dim=256, ffn_dim=512, num_heads=2, num_layers=1, **BUILD)
    models = {"flux": flux(), "wan": random_weights(wan, torch.float16), "unet": unet()}
    vaes = {
        channels: random_weights(comfy.taesd.taesd.TAESD(None, None, channels), torch.float32) for channels in (4, 16)
    }

    clip_lora = random_lora(
        {n: each for n, each in clip.items() if ".layers.3." in n}, "text_encoders.clip_l.transformer."
    )
    for name, weights in models.items():
        save("diffusion_models", name, weights)
        save("loras", name, random_lora(weights, "diffusion_model.") | clip_lora)
    save("diffusion_models", "flux-diffusers", as_diffusers_names_it(models["flux"]))
    save("diffusion_models", "flux-scaled", in_scaled_fp8(models["flux"]))
    save("diffusion_models", "flux-large", flux(width=1024, depth=4))
    save("text_encoders", "clip", clip)
    save("vae", "flux", vaes[16])
    parts = prefixed("model.diffusion_model.", models["unet"]) | prefixed("cond_stage_model.transformer.", clip)
    save("checkpoints", "sd", parts | prefixed("first_stage_model.", vaes[4]))


@node("CONDITIONING", "LATENT", width="INT", shape="STRING")
def Inputs(width, shape):
    text = torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0))
    return [[text, {"pooled_output": text[:, 0]}]], {"samples": torch.zeros(json.loads(shape))}


@node("MODEL", model="MODEL", fraction="FLOAT")
def WithRoomFor(model, fraction):
    """Has ComfyUI load the model as it would on a device with room for this fraction of it, even on a CPU."""

    class Limited(type(model)):
        def partially_load(self, device, extra_memory=0, **options):
            return super().partially_load(device, fraction * self.model_size() - self.loaded_size(), **options)

    limited = model.clone()
    limited.__class__ = Limited
    return (limited,)


@node(result="*", model="*")
def Report(result, model):
    """The result's bits, and the state that making it left the model or text encoder in."""
    values = result["samples"] if isinstance(result, dict) else result[0][0] if isinstance(result, list) else result
    patcher = getattr(model, "patcher", model)
    weights = [*patcher.model.state_dict().values()]
    packed = [part for part in map(packed_part, weights) if part is not None]
    return {
        "digest": hashlib.sha256(values.float().cpu().numpy().tobytes()).hexdigest(),
        "spread": values.float().std().item(),
        "told_bytes": patcher.model_size(),
        "loaded_bytes": patcher.loaded_size(),
        "held_bytes": sum(part._storage.packed.numel() for part in packed)
        + sum(weight.nbytes for weight in weights if packed_part(weight) is None),
        "patches": len(patcher.patches),
    }


@node("MODEL", model="MODEL")
def LoadedAgain(model):
    """The copy that ComfyUI makes for another GPU."""
    return (model.deepclone_multigpu(),)


@node("MODEL", model="MODEL")
def Compiled(model):
    """ComfyUI's own node offers only backends that are slow to compile."""
    set_torch_compile_wrapper(compiled := model.clone(), backend="eager")
    return (compiled,)


@node(model="MODEL", key="STRING")
def AsOnGpu(model, key):
    """What ComfyUI does to an offloaded weight only on a GPU: it pins it, and makes room for it in a buffer."""
    weight, pinned, memory = comfy.utils.get_attr(model.model, key), {}, comfy.memory_management
    calls = {"pin_memory": lambda each: pinned.setdefault(each.data_ptr(), each.nbytes)}
    calls["unpin_memory"] = lambda each: pinned.pop(each.data_ptr())
    with mock.patch.multiple(comfy.model_management, **calls):
        model.pin_weight_to_device(key)
        pinned_bytes = sum(pinned.values())
        packed_part(weight).copy_(packed_part(weight).unpack())  # As a hook does. The packed bytes move.
        model.clone().unpin_all_weights()
    tensors = [weight, torch.ones(256)]
    buffer = torch.empty(memory.vram_aligned_size(tensors), dtype=torch.int8)
    places = [None if each is None else each.nbytes for each in memory.interpret_gathered_like(tensors, buffer)]
    return {"pins_all": pinned_bytes == weight.nbytes, "left_pinned": len(pinned), "places": places}


@node(name="STRING")
def ReadAsWithDynamicVram(name):
    tensors, _ = comfy.utils.load_safetensors(folder_paths.get_full_path("loras", name))
    return {name: [type(each).__name__, each.sum().item()] for name, each in tensors.items()}


@node(after="*")
def PeakMemory(after):
    """The most memory that the process has held since `ResetPeak`."""
    return kibibytes("VmHWM") * 1024


@node(count="INT")
def ResetPeak(count):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return kibibytes("VmRSS") * 1024


def kibibytes(name):
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])
