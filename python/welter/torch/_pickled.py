"""The names that `torch.save` wrote for modules and classes that have since moved, so that those files still load."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# For each old module of `welter.torch`, the names that a saved model may hold, and where each of them is now.
_MOVED = {
    "_tensor": {"_restore": "welter.torch.tensor._restore"},
    "_linear": {"PackedLinear": "welter.torch.linear.PackedLinear"},
    "_merge": {"MergedLinear": "welter.torch.merge.MergedLinear", "_Group": "welter.torch.merge._Group"},
    "_plans": {"_begin_pass": "welter.torch.plans._begin_pass", "_end_pass": "welter.torch.plans._end_pass"},
    "_transformers": {
        "WelterConfig": "welter.torch.loading.WelterConfig",
        "WelterQuantizer": "welter.integrations.transformers.quantizer.WelterQuantizer",
    },
    "_diffusers": {
        "_Config": "welter.torch.loading.WelterConfig",
        "_Method": "welter.torch.loading.Method",
        "_Quantizer": "welter.integrations.diffusers.WelterQuantizer",
    },
    "_compress": {"Options": "welter.torch.packer.Options"},
}


class _MovedModule(ModuleType):
    """Imports a name's new module only when a file asks for that name."""

    def __getattr__(self, name: str) -> Any:
        place = _MOVED[self.__name__.rpartition(".")[2]].get(name)
        if place is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = place.rpartition(".")
        return getattr(import_module(module), attribute)


def register_old_names() -> None:
    for name in _MOVED:
        sys.modules[f"welter.torch.{name}"] = _MovedModule(f"welter.torch.{name}")
