"""Acting on a library once someone imports it. `welter run` loads this file alone, so it imports nothing of Welter."""

import sys
from collections.abc import Callable
from typing import Any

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


sys.meta_path.insert(0, _Finder())
