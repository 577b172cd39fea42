"""A memory budget: which matrices must be `huffman`, or be streamed, for a model to fit. The rules are native."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from welter import _core
from welter.torch import native
from welter.torch.sharding import local_part
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor

# Upper estimates for typical weights, for planning before any values can be read.
BYTES_PER_WEIGHT = {"dense": 2.0, "palette": 1.53, "huffman": 1.4, "block": 1.56, "stored": 1.76}
# The matrices yet to come are taken to be this much larger than those seen, so that few have to be packed again.
_CAUTION = 1.005

_Names = tuple[str, ...]  # The weights of one matrix.


class Claim(NamedTuple):
    """What is known of a matrix before it is read."""

    weights: int  # In BF16's worth: half its bytes.
    is_multiplied: bool
    is_routed: bool = False

    def with_size(self, least_bytes: int, is_streamed: bool) -> tuple[int, int, bool, bool, bool]:
        """As the native rules of streaming take it."""
        return least_bytes, least_bytes, self.is_multiplied, self.is_routed, is_streamed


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
        self._streamed: dict[_Names, bool] = {}
        self._plan: dict[_Names, str] | None = None

    def regroup(self, claims: dict[_Names, Claim]) -> None:
        """Takes other claims in place of those of the matrices that are yet to be packed."""
        self._claims, self._plan = claims, None

    def record(self, names: _Names, sizes: Sizes) -> None:
        self._measured[names], self._plan = sizes, None

    def plan(self) -> dict[_Names, str]:
        """A layout for each matrix. If the budget looks too small, that is the smallest one."""
        if self._plan is None:
            matrices = [(*sizes, self._claims[names].is_multiplied) for names, sizes in self._sizes().items()]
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

    def must_stream(self, names: _Names, is_forced: bool) -> bool:
        """Whether a matrix that has just been packed goes to the host, which is whatever stays nearer to the plan."""
        least = {each: min(sizes) for each, sizes in self._sizes().items()}
        matrices = [self._claims[each].with_size(size, False) for each, size in least.items()]
        chosen, _ = _core.choose_streamed(matrices, self._other_bytes + self._scratch_bytes(), self._total_bytes)
        plan = dict(zip(least, chosen, strict=True))
        self._streamed[names] = False
        excess = sum(least[each] * (plan[each] - is_streamed) for each, is_streamed in self._streamed.items())
        self._streamed[names] = is_forced or 2 * excess > least[names]
        return self._streamed[names]

    def enforce(
        self, model: nn.Module, names_of: Mapping[Storage, _Names], stream: Callable[[Storage], None] | None
    ) -> int:
        """Makes `model` fit, if estimates have let it outgrow the budget, and returns the bytes left.

        It packs matrices again, in place. If that is not enough and there is a `stream`, it hands some to that.
        """
        held = [each for each in held_weights(model) if isinstance(each, Tensor) or not each.packing.stays_on_host]
        ours = {each: names_of[each] for each in held if isinstance(each, Storage) and each in names_of}
        other_bytes = sum(map(_resident_bytes, held)) - sum(map(_resident_bytes, ours)) + self._scratch_bytes()
        if stream is not None:
            least = [self._claims[of].with_size(min(self._measured[of]), each.is_streamed) for each, of in ours.items()]
            chosen, ring_bytes = _core.choose_streamed(least, other_bytes, self._total_bytes)
            other_bytes += ring_bytes
            for storage in [each for each, goes in zip(ours, chosen, strict=True) if goes and not each.is_streamed]:
                stream(storage)
        ours = {each: names for each, names in ours.items() if not each.is_streamed}
        sizes = [
            (each.nbytes, self._measured[names].huffman, self._claims[names].is_multiplied)
            for each, names in ours.items()
        ]
        for storage, layout in zip(ours, _core.choose_layouts(sizes, other_bytes, self._total_bytes), strict=True):
            if layout == "huffman":
                storage.hold(*native.encode(storage.matrix.decode(), layout))
        return self._total_bytes - sum(map(_resident_bytes, held))

    def _sizes(self) -> dict[_Names, Sizes]:
        """Measured, or else estimated."""
        rates = self._bytes_per_weight()
        return {
            names: self._measured.get(names) or Sizes(*(round(claim.weights * rate) for rate in rates))
            for names, claim in self._claims.items()
        }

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


def _resident_bytes(held: Storage | Tensor) -> int:
    return 0 if isinstance(held, Storage) and held.is_streamed else held.nbytes


def held_weights(model: nn.Module) -> list[Storage | Tensor]:
    """What holds `model`'s parameters in this process, each once: a packed one's storage, or an ordinary tensor."""
    parts = map(local_part, model.parameters())
    return list(dict.fromkeys(part._storage if isinstance(part, PackedTensor) else part for part in parts))
