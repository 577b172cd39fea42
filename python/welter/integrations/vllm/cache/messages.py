"""What the scheduler and its workers tell each other about the pool, inside the messages of vLLM's own steps."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

_REPORT_KEYS = ("welter: entries", "welter: used", "welter: refusals")


@dataclass
class Orders:
    """For the workers, before a step."""

    epoch: int  # How often the pool has been cleared.
    released: list[int]  # Blocks whose tokens are no longer needed.
    copies: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # For each group of layers: from and to.

    def attach(self, step: Any) -> None:
        step.welter_orders = self

    @staticmethod
    def of(step: Any) -> "Orders | None":
        """A step without tokens has none, since the cache may be asleep. Nor have those of vLLM's warm-up."""
        return getattr(step, "welter_orders", None)


class Report(NamedTuple):
    """For the scheduler, after a step: the fullest pool of any worker, and the refusals of all in this epoch."""

    entries: int = 0
    used: int = 0
    refusals: int = 0

    @property
    def fullness(self) -> float:
        return self.used / max(self.entries, 1)

    def attach(self, output: Any) -> None:
        # vLLM's output takes no new field. This one has room, since vLLM looks up only request ids in it.
        output.num_nans_in_logits = (output.num_nans_in_logits or {}) | dict(zip(_REPORT_KEYS, self, strict=True))

    @staticmethod
    def of(output: Any) -> "Report":
        return Report(*(output.num_nans_in_logits[key] for key in _REPORT_KEYS))
