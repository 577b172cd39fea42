"""The loader nodes. Each takes the inputs of ComfyUI's own loader, and a layout."""

from typing import Any

import comfy.sd
import folder_paths
import torch

from welter.integrations.comfyui import loading
from welter.integrations.comfyui.layers import CPU

_LAYOUT = ["palette", "huffman"], {"tooltip": "BF16 takes about 75% in palette, and 68% in huffman, which is slower."}
_NO_FILE = "none"
_WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


class _Loader:
    CATEGORY = "model/loaders"
    DESCRIPTION = "Keeps the weights compressed in memory, with no bit changed. The file may be packed or ordinary."
    FUNCTION = "load"


class DiffusionModelLoader(_Loader):
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list("diffusion_models")
        return {"required": {"unet_name": (files,), "weight_dtype": (list(_WEIGHT_DTYPES),), "layout": _LAYOUT}}

    def load(self, unet_name: str, weight_dtype: str, layout: str) -> tuple[Any]:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        return (loading.load_diffusion_model(path, layout, _WEIGHT_DTYPES[weight_dtype]),)


class TextEncoderLoader(_Loader):
    """It stands for ComfyUI's loaders of one, two, three and four files."""

    RETURN_TYPES = ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list("text_encoders")
        kinds = [kind.name.lower() for kind in comfy.sd.CLIPType]
        kind = kinds, {"tooltip": "As in ComfyUI's loaders. SDXL is stable_diffusion."}
        more = {f"clip_name{number}": ([_NO_FILE, *files],) for number in (2, 3, 4)}
        return {
            "required": {"clip_name1": (files,), "type": kind, "layout": _LAYOUT},
            "optional": more | {"device": (["default", "cpu"],)},
        }

    def load(self, type: str, layout: str, device: str = "default", **names: str) -> tuple[Any]:
        chosen = (name for _, name in sorted(names.items()) if name != _NO_FILE)
        paths = [folder_paths.get_full_path_or_raise("text_encoders", name) for name in chosen]
        options = {"load_device": CPU, "offload_device": CPU} if device == "cpu" else {}
        return (loading.load_text_encoders(paths, layout, comfy.sd.CLIPType[type.upper()], options),)


class CheckpointLoader(_Loader):
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"ckpt_name": (folder_paths.get_filename_list("checkpoints"),), "layout": _LAYOUT}}

    def load(self, ckpt_name: str, layout: str) -> tuple[Any, Any, Any]:
        return loading.load_checkpoint(folder_paths.get_full_path_or_raise("checkpoints", ckpt_name), layout)


# Saved workflows hold these names.
NODE_CLASS_MAPPINGS = {
    "WelterDiffusionModelLoader": DiffusionModelLoader,
    "WelterTextEncoderLoader": TextEncoderLoader,
    "WelterCheckpointLoader": CheckpointLoader,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "WelterDiffusionModelLoader": "Load Diffusion Model (Welter)",
    "WelterTextEncoderLoader": "Load Text Encoders (Welter)",
    "WelterCheckpointLoader": "Load Checkpoint (Welter)",
}
