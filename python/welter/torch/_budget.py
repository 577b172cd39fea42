"""A memory budget: which matrices must be `huffman` for a model to fit. The native `choose_layouts` has the rule."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from welter import _core
from welter.torch import native
from welter.torch.sharding import local_part
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor

# Upper estimates for typical weights, for planning before any values can be read.
BYTES_PER_WEIGHT = {"dense": 2.0, "palette": 1.53, "huffman": 1.4, "block": 1.56}
# The matrices yet to come are taken to be this much larger than those seen, so that few have to be packed again.
_CAUTION = 1.005

_Names = tuple[str, ...]  # The weights of one matrix.


class Claim(NamedTuple):
    """What is known of a matrix before it is read."""

    weights: int
    is_multiplied: bool


class Sizes(NamedTuple):
    """A matrix's bytes in each layout, or in BF16 where it would stay as it is."""

    palette: int
    huffman: int


class Budget:
    """Plans all layouts from the sizes that it has, and from estimates of the rest. Each new size improves the plan."""

    def __init__(self, total_bytes: int, other_bytes: int, decode_ahead: bool, claims: dict[_Names, Claim]) -> None:
        self._total_bytes, self._other_bytes, self._decode_ahead = total_bytes, other_bytes, decode_ahead
        self._claims = claims
        self._measured: dict[_Names, Sizes] = {}
        self._chosen: dict[_Names, str] = {}
        self._names_of = weakref.WeakKeyDictionary[Storage, _Names]()
        self._plan: dict[_Names, str] | None = None

    def regroup(self, claims: dict[_Names, Claim]) -> None:
        """Takes other claims in place of those of the matrices that are yet to be packed."""
        self._claims, self._plan = claims, None

    def record(self, names: _Names, sizes: Sizes) -> None:
        self._measured[names], self._plan = sizes, None

    def plan(self) -> dict[_Names, str]:
        """A layout for each matrix. If the budget looks too small, that is the smallest one."""
        if self._plan is None:
            rates, matrices = self._bytes_per_weight(), []
            for names, claim in self._claims.items():
                estimate = Sizes(*(round(claim.weights * rate) for rate in rates))
                matrices.append((*self._measured.get(names, estimate), claim.is_multiplied))
            available_bytes = self._total_bytes - self._other_bytes - self._scratch_bytes()
            least_bytes = sum(min(matrix[:2]) for matrix in matrices)
            layouts = _core.choose_layouts(matrices, 0, max(available_bytes, least_bytes))
            self._plan = dict(zip(self._claims, layouts, strict=True))
        return self._plan

    def check(self) -> None:
        """Raises, naming the least budget that would do, if every matrix has been measured and they cannot fit."""
        if not self._has_estimates():
            matrices = [(*self._measured[names], True) for names in self._claims]
            _core.choose_layouts(matrices, self._other_bytes + self._scratch_bytes(), self._total_bytes)

    def choose(self, names: _Names, measure: Callable[[], Sizes]) -> str:
        """The layout for a matrix that is being packed: `palette`, unless that takes the model past the plan so far."""
        if names not in self._measured:
            self.record(names, measure())
        plan, sizes = self.plan(), self._measured
        layout = self._chosen.setdefault(names, "palette")
        excess = sum(
            getattr(sizes[each], chosen) - getattr(sizes[each], plan[each]) for each, chosen in self._chosen.items()
        )
        # `enforce` cannot reach a matrix that stays BF16, so one that only `huffman` shrinks must not wait for it.
        is_last_chance = self._has_estimates() and sizes[names].palette == 2 * self._claims[names].weights
        if (excess > 0 or is_last_chance) and sizes[names].huffman < sizes[names].palette:
            layout = self._chosen[names] = "huffman"
        return layout

    def track(self, names: _Names, storage: Storage) -> None:
        self._names_of[storage] = names

    def enforce(self, model: nn.Module) -> int:
        """Packs matrices again, in place, if estimates have let `model` outgrow the budget. Returns the bytes left."""
        held = [each for each in held_weights(model) if isinstance(each, Tensor) or not each.packing.stays_on_host]
        ours = {each: self._names_of[each] for each in held if isinstance(each, Storage) and each in self._names_of}
        sizes = [
            (each.nbytes, self._measured[names].huffman, self._claims[names].is_multiplied)
            for each, names in ours.items()
        ]
        other_bytes = sum(each.nbytes for each in held) - sum(each.nbytes for each in ours) + self._scratch_bytes()
        for storage, layout in zip(ours, _core.choose_layouts(sizes, other_bytes, self._total_bytes), strict=True):
            if layout == "huffman":
                storage.hold(*native.encode(storage.matrix.decode(), layout))
        return self._total_bytes - sum(each.nbytes for each in held)

    def _has_estimates(self) -> bool:
        return not self._claims.keys() <= self._measured.keys()

    def _bytes_per_weight(self) -> list[float]:
        """In `palette` and in `huffman`, for the matrices that have not been measured."""
        counts = {names: self._claims[names].weights for names in self._measured.keys() & self._claims.keys()}
        seen = [self._measured[names] for names, count in counts.items() if count]
        if not seen:
            return [BYTES_PER_WEIGHT[layout] for layout in Sizes._fields]
        return [_CAUTION * sum(sizes) / sum(counts.values()) for sizes in zip(*seen, strict=True)]

    def _scratch_bytes(self) -> int:
        counts = (claim.weights for claim in self._claims.values() if claim.is_multiplied and self._decode_ahead)
        return _core.slot_reserve_bytes(max(counts, default=0))


def held_weights(model: nn.Module) -> list[Storage | Tensor]:
    """What holds `model`'s parameters in this process, each once: a packed one's storage, or an ordinary tensor."""
    parts = map(local_part, model.parameters())
    return list(dict.fromkeys(part._storage if isinstance(part, PackedTensor) else part for part in parts))
