"""Engines that each live in a process of their own, and that are timed in turn."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

from harness import spawned

_engines: list[Any] = []  # In an engine's process, that engine.


def _start(kind: type, options: list[str]) -> None:
    _engines.append(kind(options))


def _call(method: Callable[..., Any], *arguments: object) -> Any:
    return method(_engines[0], *arguments)


def _stop() -> None:
    for engine in _engines:
        engine.stop()


class Turns(contextlib.ExitStack):
    """Starts a `kind(options)` for each name, all at once. When it is left, they are stopped and the GPU is empty."""

    def __init__(self, kind: type, options: dict[str, list[str]]) -> None:
        super().__init__()
        self._random = random.Random(0)
        with contextlib.ExitStack() as starting:
            self._pools = {name: starting.enter_context(spawned(1)) for name in options}
            for pool in self._pools.values():
                starting.callback(pool.submit, _stop)
            for started in [pool.submit(_start, kind, options[name]) for name, pool in self._pools.items()]:
                started.result()
            self.push(starting.pop_all())

    def call(self, method: Callable[..., Any], *arguments: object) -> dict[str, Any]:
        """Each engine's result. They run one at a time, in a random order, so that none always follows another."""
        order = self._random.sample(list(self._pools), len(self._pools))
        results = {name: self._pools[name].submit(_call, method, *arguments).result() for name in order}
        return {name: results[name] for name in self._pools}

    def samples(self, turns: int, method: Callable[..., list[float]], *arguments: object) -> dict[str, list[float]]:
        results = [self.call(method, *arguments) for _ in range(turns)]
        return {name: [sample for result in results for sample in result[name]] for name in self._pools}
