"""Packed weights in PyTorch. Importing this also teaches transformers, diffusers and PEFT to load and save bundles."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from welter._versions import require

require("torch")

import welter.integrations.patches  # noqa: F401
from welter.torch._pickled import register_old_names
from welter.torch._tune import tune
from welter.torch.files import load_file
from welter.torch.linear import PackedLinear
from welter.torch.loading import WelterConfig
from welter.torch.models import compress, warm_up, weight_bytes
from welter.torch.plans import decoding_ahead, use_plan
from welter.torch.readers import safe_open
from welter.torch.tensor import PackedTensor

if TYPE_CHECKING:
    from welter.generate.loop import generate as generate
    from welter.integrations.transformers.cache import PackedCache as PackedCache

__all__ = [
    "PackedLinear",
    "PackedTensor",
    "WelterConfig",
    "compress",
    "decoding_ahead",
    "load_file",
    "safe_open",
    "tune",
    "use_plan",
    "warm_up",
    "weight_bytes",
]

# Each name's module. transformers takes seconds to import, and the rest of this package works without it.
_NEEDING_TRANSFORMERS = {
    "PackedCache": "welter.integrations.transformers.cache",
    "generate": "welter.generate.loop",
}
if find_spec("transformers"):
    __all__.extend(_NEEDING_TRANSFORMERS)


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TRANSFORMERS or name not in __all__:
        lack = ": it needs transformers" if name in _NEEDING_TRANSFORMERS else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{lack}")
    require("transformers")
    return getattr(import_module(_NEEDING_TRANSFORMERS[name]), name)


register_old_names()
