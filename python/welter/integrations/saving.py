"""`save_pretrained` in transformers, diffusers and PEFT: writing a bundle, and writing over one."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import welter
from welter import _core
from welter._hub import BaseArgument
from welter._methods import is_mark, without_mark


def save_pretrained(
    original: Any,
    model: Any,
    /,
    save_directory: Any,
    *args: Any,
    bundle: bool = False,
    base: BaseArgument = None,
    **kwargs: Any,
) -> Any:
    """Calls `original`, which is a library's own method. With `bundle` the weights are packed, against `base` if any.

    Where a bundle is written or written over, the library saves into a hidden folder, and the files take their places
    only once all of them are on the disk. Every other save is the library's alone.
    """
    if base is not None and not bundle:
        raise ValueError("base= makes a delta, which is a bundle: pass bundle=True too")
    if bundle and kwargs.get("push_to_hub"):
        raise ValueError("bundle=True rules out push_to_hub=True: save the bundle, then upload its folder")
    folder = Path(save_directory).resolve()
    with _as_an_ordinary_model(model, kwargs.get("state_dict") is not None):
        distributed = torch.distributed
        is_first = not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0
        writes_here = kwargs.get("is_main_process", True) and is_first
        outer = next((path for path in (folder, *folder.parents) if (path / "welter.manifest").is_file()), None)
        if writes_here and outer and (outer == folder or any(map(_core.is_bundle, folder.rglob("*.safetensors")))):
            _unpack_in_place(outer)
        result = original(model, save_directory, *args, **kwargs)
        if writes_here and bundle:
            welter.pack(folder, in_place=True, base=base)
    return result


@contextlib.contextmanager
def _as_an_ordinary_model(model: Any, has_state_dict: bool) -> Iterator[None]:
    """What the library writes is not packed, so its configuration must not say so."""
    config = vars(model).get("_internal_dict") or vars(model).get("config")  # diffusers' place, and transformers'.
    if isinstance(config, dict) and is_mark(config.get("quantization_config")):
        model._internal_dict = type(config)(without_mark(config))
    elif is_mark(getattr(config, "quantization_config", None)):
        config.__dict__ = without_mark(vars(config))
    quantizer = vars(model).get("hf_quantizer")
    is_hidden = has_state_dict and is_mark(getattr(quantizer, "quantization_config", None))
    if is_hidden:  # Under a quantizer, transformers ignores the caller's `state_dict`.
        model.hf_quantizer = None
    try:
        yield
    finally:
        if is_hidden:
            model.hf_quantizer = quantizer
    if hasattr(type(model), "barrier_after_gathered_checkpoint_save"):  # Its own call came before the files were moved.
        model.barrier_after_gathered_checkpoint_save(getattr(config, "distributed_config", None))


def _unpack_in_place(folder: Path) -> None:
    welter.update(folder)  # An edited model card must not keep a model from being saved.
    plain = folder.with_name(f"{folder.name}.unpacked")
    welter.unpack(folder, plain)
    for file in [path for path in plain.rglob("*") if path.is_file() and not path.is_symlink()]:
        place = folder / file.relative_to(plain)
        if place.is_symlink():  # As into the Hub's cache, whose blobs stay as they are.
            place.unlink()
        shutil.move(file, place)
    shutil.rmtree(plain)
    (folder / "welter.manifest").unlink()
