"""`save_pretrained` in transformers, diffusers and PEFT: writing a bundle, and writing over one."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from welter import _core
from welter._hub import BaseArgument, resolve_bases
from welter._methods import is_mark, without_mark

_STAGING_PREFIX = ".welter-partial-save-"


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
    _core.finish_killed_saves(folder)  # Their files may be among those that this save replaces.
    with _as_an_ordinary_model(model, kwargs.get("state_dict") is not None):
        if not (bundle or _holds_a_bundle(folder)):
            return original(model, save_directory, *args, **kwargs)
        if kwargs.get("distributed_checkpoint"):
            raise ValueError("distributed_checkpoint=True neither writes a bundle nor replaces one: use another folder")
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", Path(save_directory).name)
        bases = resolve_bases(base)
        folder.mkdir(parents=True, exist_ok=True)
        with _staging(_place_with_room(model, folder) if bundle else folder) as staged:
            if hasattr(model, "create_or_update_model_card") and (folder / "README.md").is_file():
                shutil.copyfile(folder / "README.md", staged / "README.md")  # PEFT adds to the card that it finds.
            result = original(model, str(staged), *args, **kwargs)
            if kwargs.get("is_main_process", True) and any(staged.iterdir()):  # The other ranks write nothing.
                _core.save_files(staged, folder, list(_stale_files(staged, folder)), bundle, bases, 0)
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


def _holds_a_bundle(folder: Path) -> bool:
    """A pipeline's component is a part of the bundle around it, and a new checkpoint beside a bundle's files is not."""
    weights = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    return (folder / "welter.manifest").exists() or any(map(_core.is_packed_file, weights))


def _place_with_room(model: Any, folder: Path) -> Path:
    """`folder`, unless it lacks room for both forms of the weights and the folder for temporary files has more."""
    parts = vars(model).values() if hasattr(model, "components") else [model]
    weights = (weight for part in parts if hasattr(part, "parameters") for weight in part.parameters())
    needed_bytes = 2 * sum(weight.numel() * weight.dtype.itemsize for weight in weights)
    elsewhere = Path(tempfile.gettempdir())
    return (
        folder if shutil.disk_usage(folder).free >= min(needed_bytes, shutil.disk_usage(elsewhere).free) else elsewhere
    )


@contextlib.contextmanager
def _staging(place: Path) -> Iterator[Path]:
    """An empty, private folder in `place`. It first clears those of killed saves, whose locks nobody holds."""
    for other in place.glob(f"{_STAGING_PREFIX}*"):
        with contextlib.suppress(OSError), (other / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock.fileno()).st_size > 0:  # An empty one is about to be locked.
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=place) as root, Path(root, "lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Some network file systems have no locks. Their folders are never cleared.
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.truncate(1)
        Path(root, "files").mkdir()
        yield Path(root, "files")


def _stale_files(staged: Path, folder: Path) -> Iterator[str]:
    """The shards and the index of the weights that are being replaced, which a loader might prefer to the new ones."""
    for inner in {file.parent.relative_to(staged) for file in staged.rglob("*") if file.is_file()}:
        written = {file.name for file in (staged / inner).iterdir()}
        replaced = set(map(_unsharded_name, written))
        for file in (folder / inner).glob("*"):
            if file.name not in written and _unsharded_name(file.name) in replaced and not file.is_dir():
                yield str(inner / file.name)


def _unsharded_name(name: str) -> str:
    """For `model.fp16-00001-of-00002.safetensors` and `model.safetensors.index.fp16.json`, `model.fp16.safetensors`."""
    name = re.sub(r"-\d{5}-of-\d{5}(?=.*\.(safetensors|bin)$)", "", name)
    return re.sub(r"\.(safetensors|bin)\.index(\..+)?\.json$", r"\2.\1", name)
