"""A memory budget: measuring what each of a model's matrices would take, for the native choice of layouts."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from welter import _core
from welter.torch import native
from welter.torch.merge import merge_candidates, merged_values
from welter.torch.tensor import PackedTensor

# Upper estimates for typical weights, for planning before their values can be read.
BYTES_PER_WEIGHT = dict.fromkeys(_core.LAYOUTS, 2.0) | {"auto": 1.53, "palette": 1.53, "huffman": 1.4, "block": 1.56}

# The matrix that a parameter of this name would be packed as, or None if it cannot be read yet.
ReadMatrix = Callable[[str], Tensor | None]


class _Unit(NamedTuple):
    """Parameters that must share a layout: one, or those that are to be merged."""

    names: list[str]
    interleaved: bool = False


def choose_layouts(
    model: nn.Module,
    packable: Mapping[str, bool],
    tied: Mapping[str, str],
    read: ReadMatrix,
    *,
    budget_bytes: int,
    merge: bool,
    decode_ahead: bool,
    on_host: Sequence[str] = (),
) -> dict[str, str]:
    """A layout for each parameter in `packable`, which says of each whether it is multiplied by or only looked up.

    `tied` gives, for a parameter that will be the same tensor as another, the other's name.
    """
    weights = dict(model.named_parameters(remove_duplicate=False))
    first_names: dict[int, str] = {}
    owners = {
        name: first_names.setdefault(id(weights.get(tied.get(name, name), weight)), name)
        for name, weight in weights.items()
    }
    packed = dict.fromkeys(owners[name] for name in packable if name not in on_host)
    multiplied = {owners[name] for name in packable if packable[name]}
    units = _units(model, list(packed), merge)

    others = [weights[name] for name in first_names.values() if name not in packed and name not in on_host]
    other_bytes = sum(weight.nbytes for weight in others)
    if decode_ahead:
        counts = (sum(weights[name].numel() for name in unit.names) for unit in units if unit.names[0] in multiplied)
        other_bytes += _core.slot_reserve_bytes(max(counts, default=0))

    sizes = [(*_sizes(unit, weights, read), unit.names[0] in multiplied) for unit in units]
    layouts = _core.choose_layouts(sizes, other_bytes, budget_bytes)
    chosen = {name: layout for unit, layout in zip(units, layouts, strict=True) for name in unit.names}
    return {name: chosen.get(owners[name], "palette") for name in packable}


def _units(model: nn.Module, names: list[str], merge: bool) -> list[_Unit]:
    units = {name: _Unit([name]) for name in names}
    for members, interleaved in merge_candidates(model) if merge else ():
        group = [f"{member}.weight" for member in members]
        if all(name in units for name in group):
            units[group[0]] = _Unit(group, interleaved)
            for name in group[1:]:
                del units[name]
    return list(units.values())


def _sizes(unit: _Unit, weights: Mapping[str, Tensor], read: ReadMatrix) -> tuple[int, int]:
    """Its bytes in `palette` and in `huffman`."""
    matrices = [matrix for matrix in map(read, unit.names) if matrix is not None]
    count = sum(weights[name].numel() for name in unit.names)

    def size_in(layout: str) -> int:
        if len(matrices) < len(unit.names):
            return round(count * BYTES_PER_WEIGHT[layout])
        apart = [native.resident_bytes(matrix, layout) for matrix in matrices]
        if len(apart) == 1 or any(size == matrix.nbytes for size, matrix in zip(apart, matrices, strict=True)):
            return sum(apart)  # A part that stays BF16 keeps the others from merging.
        return native.resident_bytes(merged_values(matrices, unit.interleaved), layout)

    return size_in("palette"), size_in("huffman")


def resident_bytes(model: nn.Module) -> int:
    """What counts against a budget: every parameter once, but for experts in host memory."""
    sizes = {}
    for weight in model.parameters():
        if not isinstance(weight, PackedTensor):
            sizes[id(weight)] = weight.nbytes
        elif not weight._storage.packing.stays_on_host:
            sizes[id(weight._storage)] = weight._storage.nbytes
    return sum(sizes.values())
