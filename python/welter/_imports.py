"""Acting on a library once someone imports it. `welter run` loads this file alone, so it imports nothing of Welter."""

import sys
from collections.abc import Callable
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action` with the module of this name: now, or as soon as someone has finished importing it."""
    module = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        action(module)
        return
    _waiting.setdefault(name, []).append(action)
    if module is not None:  # Under `welter run`, a library's own `import torch` leads here.
        _watch(module.__spec__)


def _watch(spec: Any) -> Any:
    """Python has no hook for the end of an import that has begun, but it then clears `_initializing` in the spec."""

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value and self.name in sys.modules:
                for action in _waiting.pop(self.name, ()):
                    action(sys.modules[self.name])

    spec.__class__ = Watched
    return spec


class _Finder:
    """Leaves the finding to the other finders, and watches the modules that something waits for."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        return next(map(_watch, filter(None, (finder.find_spec(name, path, target) for finder in later))), None)


sys.meta_path.insert(0, _Finder())
