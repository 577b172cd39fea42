"""Lets other libraries load a bundle, which they would otherwise take for a damaged model or fill with random weights.

`_welter_hook` runs this as Python starts, unless WELTER_NO_HOOK is set, and `welter.torch` imports it. It costs next
to nothing: no more of Welter is imported until a library meets a packed file.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PACKED_HEADER = b'{"__welter__"'
_HEADER_OFFSET = 8
_OPAQUE_MARK = b"\x89WELTERO"
MANIFEST_NAME = "welter.manifest"

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action` with the module of this name: now, or as soon as someone has imported it."""
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(action)


class _Finder:
    """Leaves the finding to the other finders, and runs what waits for a module once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for action in _waiting.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = exec_module
        return spec


def is_packed(path: Any) -> bool:
    """Whether this is a packed safetensors file."""
    return _first_bytes(path).startswith(_PACKED_HEADER, _HEADER_OFFSET)


def bundle_around(folder: Any) -> str | None:
    """The nearest folder, from this one up, that has a manifest."""
    path = os.path.realpath(folder)
    while not os.path.isfile(os.path.join(path, MANIFEST_NAME)):
        if path == os.path.dirname(path):
            return None
        path = os.path.dirname(path)
    return path


def _first_bytes(path: Any) -> bytes:
    try:
        if isinstance(path, (str, os.PathLike)) and os.path.isfile(path):  # Reading a pipe would use its bytes up.
            with open(path, "rb") as file:
                return file.read(_HEADER_OFFSET + len(_PACKED_HEADER))
    except OSError:
        pass  # The library says what is wrong with it, in its own way.
    return b""


def _teach_safe_open(module: Any) -> None:
    """safetensors has no extension point, so the name is replaced in each module that loads weights with it."""
    original = getattr(module, "safe_open", None)

    def safe_open(filename: Any, framework: str, *args: Any, **kwargs: Any) -> Any:
        if framework in ("pt", "torch", "pytorch") and is_packed(filename):
            from welter.torch import safe_open

            return safe_open(filename, framework, *args, **kwargs)
        return original(filename, framework, *args, **kwargs)  # type: ignore[misc]

    if original is not None:
        module.safe_open = safe_open


def _teach_deserialize(module: Any) -> None:
    original: Any = getattr(module, "deserialize", None)

    def deserialize(data: bytes) -> Any:
        if data[_HEADER_OFFSET : _HEADER_OFFSET + len(_PACKED_HEADER)] == _PACKED_HEADER:
            from welter.torch._safe_open import unpack_bytes

            data = unpack_bytes(data)
        return original(data)

    if original is not None:
        module.deserialize = deserialize


def _teach_torch_load(torch: Any) -> None:
    import functools

    original = getattr(torch, "load", None)
    if original is None:  # Some other module of that name.
        return

    @functools.wraps(original)
    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        if not _first_bytes(f).startswith(_OPAQUE_MARK):
            return original(f, *args, **kwargs)
        from welter.torch._safe_open import unpacked

        with unpacked(f) as path:
            return original(path, *args, **kwargs)

    torch.load = torch.serialization.load = load  # `pickle` finds the function under its second name.


def _teach_save_pretrained(owner: Any) -> None:
    """None of these libraries has a hook that is told the folder, so the method is wrapped."""
    import functools

    original = getattr(owner, "save_pretrained", None)
    if original is None:
        return

    @functools.wraps(original)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if "bundle" in kwargs or "welter.torch" in sys.modules or bundle_around(save_directory):
            from welter.torch._saving import save

            return save(original, self, save_directory, *args, **kwargs)
        return original(self, save_directory, *args, **kwargs)

    owner.save_pretrained = save_pretrained


def _register_quantizer_on_demand(module: Any) -> None:
    library = module.__name__.partition(".")[0]
    configs = getattr(module, "AUTO_QUANTIZATION_CONFIG_MAPPING", {})

    class Placeholder:
        @staticmethod
        def from_dict(*args: Any, **kwargs: Any) -> Any:
            from welter._versions import require

            require(library)
            __import__(f"welter.torch._{library}")  # It takes this one's place.
            return configs["welter"].from_dict(*args, **kwargs)

    configs.setdefault("welter", Placeholder)


sys.meta_path.insert(0, _Finder())
when_imported("torch", _teach_torch_load)
when_imported("safetensors.torch", _teach_deserialize)
for _name in (
    "safetensors",  # diffusers 0.44 calls `safetensors.safe_open` itself.
    "safetensors.torch",  # Its `load_file` serves PEFT, diffusers, sentence-transformers and `Trainer`.
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.integrations.accelerate",
    "peft.peft_model",
    "peft.utils.loftq_utils",
    "accelerate.utils.modeling",
    "accelerate.utils.offload",
    "diffusers.loaders.ip_adapter",
):
    when_imported(_name, _teach_safe_open)
for _name in ("transformers.quantizers.auto", "diffusers.quantizers.auto"):
    when_imported(_name, _register_quantizer_on_demand)
for _name, _owner in (
    ("transformers.modeling_utils", "PreTrainedModel"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"),
    ("peft.peft_model", "PeftModel"),
):
    when_imported(_name, lambda module, owner=_owner: _teach_save_pretrained(getattr(module, owner, None)))  # type: ignore[misc]
