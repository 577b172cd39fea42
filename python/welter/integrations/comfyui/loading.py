"""ComfyUI's own loading of models, from tensors that are still on disk and into layers that are packed.

Its dynamic VRAM copies raw memory, so these models use its classic partial loading, with the rounding of the
loader that ComfyUI would have chosen.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.memory_management
import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import folder_paths

import welter.integrations.comfyui.patches  # noqa: F401
from welter._core import Error
from welter.integrations.comfyui.layers import CPU, open_file, packing, read, replaced
from welter.integrations.comfyui.patcher import PackedPatcher
from welter.integrations.comfyui.rounding import classic_patcher


def load_diffusion_model(path: str, layout: str, options: dict[str, Any]) -> Any:
    tensors, metadata = _open(path)
    with _loading(layout):
        patcher = comfy.sd.load_diffusion_model_state_dict(tensors, {**options, "offload_device": CPU}, metadata)
    if patcher is None:
        raise Error(f"ComfyUI does not recognise {path} as a diffusion model")
    patcher.offload_device = comfy.model_management.unet_offload_device()
    return _adopt(patcher, lambda: load_diffusion_model(path, layout, options))


def load_text_encoders(paths: list[str], layout: str, kind: Any, options: dict[str, Any]) -> Any:
    files = [comfy.utils.convert_old_quants(tensors, "", metadata)[0] for tensors, metadata in map(_open, paths)]
    with _loading(layout):
        clip = comfy.sd.load_text_encoder_state_dicts(files, _embeddings(), kind, options)
    _adopt(clip.patcher, lambda: load_text_encoders(paths, layout, kind, options).patcher)
    return clip


def load_checkpoint(path: str, layout: str) -> tuple[Any, Any, Any]:
    """The model, its text encoders if the file has any, and its VAE, which is small and is not packed."""
    tensors, metadata = _open(path)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    config = comfy.model_detection.model_config_from_unet(tensors, prefix, metadata=metadata)
    if config is None:
        raise Error(f"ComfyUI does not recognise {path} as a checkpoint: try Load Diffusion Model (Welter)")
    vae_prefixes = tuple(config.vae_key_prefix)
    with_vae = {name: read(each) if name.startswith(vae_prefixes) else each for name, each in tensors.items()}
    vae = comfy.sd.load_state_dict_guess_config(with_vae, output_clip=False, output_model=False, metadata=metadata)[2]
    with _loading(layout):
        model, clip, *_ = comfy.sd.load_state_dict_guess_config(
            tensors, output_vae=False, embedding_directory=_embeddings(), metadata=metadata
        )
    _adopt(model, lambda: load_checkpoint(path, layout)[0])
    if clip is not None:
        _adopt(clip.patcher, lambda: load_checkpoint(path, layout)[1].patcher)
    if getattr(vae, "patcher", None) is not None:
        vae.patcher.cached_patcher_init = lambda **_: load_checkpoint(path, layout)[2].patcher, ()
    return model, clip, vae


def _open(path: str) -> Any:
    if path.lower().endswith((".safetensors", ".sft")):
        return open_file(path)
    return comfy.utils.load_torch_file(path, return_metadata=True)  # A pickle can only be read whole.


def _embeddings() -> list[str]:
    return folder_paths.get_folder_paths("embeddings")


@contextlib.contextmanager
def _loading(layout: str) -> Iterator[None]:
    convert = comfy.model_detection.convert_diffusers_mmdit
    patcher = functools.partial(classic_patcher, comfy.model_patcher.CoreModelPatcher)

    def convert_copies(*args: Any) -> Any:
        # It would write into the file's tensors. With this flag it takes them for read-only.
        with replaced(comfy.memory_management, "aimdo_enabled", True):
            return convert(*args)

    with (
        packing(layout),
        replaced(comfy.model_patcher, "CoreModelPatcher", patcher),
        replaced(comfy.model_detection, "convert_diffusers_mmdit", convert_copies),
        # On a GPU, a model that is yet to be filled would take its whole size.
        replaced(comfy.model_management, "unet_inital_load_device", lambda *_: CPU),
        replaced(comfy.model_management, "text_encoder_initial_device", lambda *_: CPU),
    ):
        yield


def _adopt(patcher: Any, load_again: Callable[[], Any]) -> Any:
    """ComfyUI calls `load_again` when it wants a copy of the model for another GPU."""
    patcher.__class__ = PackedPatcher
    patcher.cached_patcher_init = lambda **_: load_again(), ()
    return patcher
