"""Packing the weights of a whole model."""

import logging
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from welter import _core
from welter.torch import _budget, experts, slabs
from welter.torch.linear import PackedLinear, check_exact_schedules, check_layout, is_trainable, mode_of, pack_weight
from welter.torch.merge import merge_projections, release_parents, separate_projection
from welter.torch.plans import follow_plan
from welter.torch.sharding import check_sharding, is_sharded, local_part, sharded_like
from welter.torch.storage import Storage
from welter.torch.tensor import PackedTensor
from welter.torch.training import thaw_when_replaced

ModuleT = TypeVar("ModuleT", bound=nn.Module)

logger = logging.getLogger("welter")


@dataclass(frozen=True)
class Options:
    """The arguments of `compress`, checked."""

    layout: str = "auto"
    exact: bool = False
    only: str | Iterable[str] | None = None
    merge: bool = False
    host_experts: bool = False
    memory: int | str | None = None
    plan: str | os.PathLike[str] | None = None
    decode_ahead: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_layout(self.layout)
        if self.exact and self.merge:
            raise ValueError("exact=True rules out merge=True: a merged product adds in another order")
        if self.mode != "fast" and (self.plan is not None or self.decode_ahead):
            raise ValueError(f"{self.mode}=True rules out plan= and decode_ahead=True: such products follow no plan")
        if self.memory_bytes is not None and self.layout != "auto":
            raise ValueError(f"memory= chooses the layouts itself, so layout must be 'auto', not {self.layout!r}")
        if self.plan is not None:
            _core.read_plan(self.plan)  # So that a malformed one is refused before any work.
        if self.only is not None:
            object.__setattr__(self, "only", (self.only,) if isinstance(self.only, str) else tuple(self.only))

    @property
    def mode(self) -> str:
        return mode_of(self.exact, self.batch_invariant)

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else _core.parse_bytes(str(self.memory))

    def with_layout(self, layout: str) -> "Options":
        """The options for one weight, whose layout is settled."""
        return replace(self, layout=layout, memory=None, plan=None)

    def selects(self, parameter_name: str) -> bool:
        names = parameter_name, parameter_name.rpartition(".")[0]
        return self.only is None or any(fnmatchcase(name, glob) for name in names for glob in self.only)


class Slot(NamedTuple):
    """A parameter that its module multiplies by, or looks rows up in."""

    module: nn.Module
    attribute: str
    transposed: bool = False
    is_experts: bool = False

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.attribute)


def compress(
    model: ModuleT,
    layout: str = "auto",
    exact: bool = False,
    only: str | Iterable[str] | None = None,
    *,
    merge: bool = False,
    host_experts: bool = False,
    memory: int | str | None = None,
    plan: str | os.PathLike[str] | None = None,
    decode_ahead: bool = False,
    batch_invariant: bool = False,
) -> ModuleT:
    """Packs the BF16 weights of `model`'s linear layers, embeddings and experts in place, and returns it.

    Called on a packed model, it applies the new options.

    Args:
        layout: "palette" (about 12 bits), "huffman" (about 11), "block" (the reference design), "dense" to unpack,
            or "auto" for "palette". A weight that the layout would not shrink stays as it is.
        exact: Make outputs equal the BF16 model's bit for bit.
        only: Globs for the names of the modules or parameters to pack, such as "*.mlp.*".
        merge: Run q, k and v as one product, and gate and up as another.
        host_experts: Keep experts' weights in pinned host memory, from which the GPU reads the routed ones.
        memory: A budget for the weights and the slots, in bytes or as in "11GiB". Just enough matrices become
            "huffman" to meet it. If none would, this raises, naming the least that would do, and changes nothing.
        plan: A file from tuning, for `use_plan`. By default a GPU follows the cached plan, if there is one.
        decode_ahead: Run each call of the model in `decoding_ahead`, and keep room for its slots in the budget.
        batch_invariant: Make a token's output from each product the same however many others share it.
    """
    options = Options(layout, exact, only, merge, host_experts, memory, plan, decode_ahead, batch_invariant)
    check_sharding(model, options)
    slots = selected_slots(model, options)
    layouts = layouts_for(
        model, slots, options, lambda name: None if slots[name].weight.is_meta else slots[name].weight
    )
    owners = _owners_by_parameter(model)
    in_use = weakref.WeakSet(_storages_of(model))  # A CUDA graph may hold their addresses.
    for name, slot in slots.items():
        if id(slot.weight) not in owners:
            continue  # Tied to one that is done.
        sharing = owners.pop(id(slot.weight))
        packed = pack_for_slot(slot, slot.weight, options.with_layout(layouts[name]))
        for module, attribute in sharing:
            setattr(module, attribute, packed)
            adapt_module(module, options)
    finish(model, options, in_use)
    return model


def warm_up(model: nn.Module, tokens: Iterable[int]) -> None:
    """Lets an `exact=True` model use fused kernels at these token counts, wherever they match PyTorch on its GPU.

    Loading does this for every count up to a few thousand. Any other is decoded and multiplied by PyTorch.
    """
    token_counts = list(tokens)
    if any(count < 1 for count in token_counts):
        raise ValueError(f"token counts must be positive, not {token_counts}")
    for module in model.modules():
        check_exact_schedules(module, token_counts)


def weight_bytes(model: nn.Module) -> int:
    """The memory that `model`'s parameters take in this process, packed or not, counting a shared one once."""
    parts = map(local_part, model.parameters())
    tensors = (weight._storage if isinstance(weight, PackedTensor) else weight for weight in parts)
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())


def selected_slots(model: nn.Module, options: Options) -> dict[str, Slot]:
    """The slots that `options.only` selects, by parameter name."""
    slots = {
        f"{prefix}.{slot.attribute}".removeprefix("."): slot
        for prefix, module in model.named_modules(remove_duplicate=False)
        for slot in _slots_of(module)
    }
    selected = {name: slot for name, slot in slots.items() if options.selects(name)}
    if options.batch_invariant and any(slot.is_experts for slot in selected.values()):
        raise ValueError("batch_invariant=True does not cover packed experts: leave them out with only=")
    if options.only and not selected:
        raise ValueError(f"only={list(options.only)} matches no weight; their names are like {list(slots)[:3]}")
    return selected


def layouts_for(
    model: nn.Module,
    slots: Mapping[str, Slot],
    options: Options,
    read: Callable[[str], Tensor | None],
    tied: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Each slot's layout. With a budget, `read` is asked for the weights one at a time, and gives None if it cannot."""
    layouts = dict.fromkeys(slots, options.layout)
    if options.memory_bytes is None:
        return layouts

    def read_matrix(name: str) -> Tensor | None:
        weight = read(name)
        if weight is None:
            return None
        values = weight.detach().contiguous()
        return (values.mT if slots[name].transposed else values).flatten(0, -2)

    bf16_slots = {name: slot for name, slot in slots.items() if slot.weight.dtype == torch.bfloat16}
    return layouts | _budget.choose_layouts(
        model,
        {name: not isinstance(slot.module, nn.Embedding) for name, slot in bf16_slots.items()},
        tied or {},
        read_matrix,
        budget_bytes=options.memory_bytes,
        merge=options.merge,
        decode_ahead=options.decode_ahead,
        on_host=[name for name, slot in bf16_slots.items() if slot.is_experts and options.host_experts],
    )


def pack_for_slot(slot: Slot, weight: Tensor, options: Options) -> nn.Parameter:
    """The parameter that should hold `weight` in `slot`: packed, if it can be and gains by it."""
    if is_sharded(weight):
        return sharded_like(pack_for_slot(slot, local_part(weight), options), weight)
    values = weight.detach()
    packed = None
    if isinstance(values, PackedTensor) and values.is_meta:
        raise ValueError("an offloaded weight cannot be packed again: give these options to from_pretrained instead")
    if isinstance(values, PackedTensor) and _is_packed_as_asked(values, options):
        packed = values
        packed._storage.hold(packed._storage.packed, packed._storage.info, mode=options.mode)
    elif values.dtype == torch.bfloat16 and values.device.type in ("cpu", "cuda"):
        packed = pack_weight(weight, options.layout, transposed=slot.transposed, mode=options.mode)

    if packed is not None:
        if slot.is_experts and options.host_experts:
            packed._storage.keep_in_host_memory()
        return nn.Parameter(packed, requires_grad=False)
    if isinstance(values, PackedTensor):
        return nn.Parameter(values.unpack(), weight.requires_grad or is_trainable(values))
    return weight if isinstance(weight, nn.Parameter) else nn.Parameter(values, values.is_floating_point())


def adapt_module(module: nn.Module, options: Options) -> None:
    """Has `module` call the packed products by the shortest way. It keeps its identity and its hooks."""
    separate_projection(module)
    thaw_when_replaced(module)
    if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16:
        module.__class__ = PackedLinear
    experts.choose_forward(module, wants_ours=not options.exact and options.layout != "dense")


def finish(model: nn.Module, options: Options, unmoved: Container[Storage] = (), was_asked: bool = True) -> None:
    """What remains once every weight is in place."""
    release_parents(model)
    if options.merge:
        merge_projections(model)
    warm_up(model, ())
    slabs.compact(storage for storage in _storages_of(model) if storage not in unmoved)
    room_bytes = None if options.memory_bytes is None else options.memory_bytes - _budget.resident_bytes(model)
    follow_plan(model, options.plan, options.decode_ahead, room_bytes)
    _log_summary(model, options, was_asked)


def _storages_of(model: nn.Module) -> list[Storage]:
    return [weight._storage for weight in map(local_part, model.parameters()) if isinstance(weight, PackedTensor)]


def _slots_of(module: nn.Module) -> list[Slot]:
    if stacked := experts.stacked_weights(module):
        return [Slot(module, name, transposed, is_experts=True) for name, transposed in stacked.items()]
    if module._parameters.get("weight") is None:  # Also true of a weight that is computed on each access.
        return []
    if isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None):
        return [Slot(module, "weight")]
    # No model can hold GPT-2's transposed linear layer unless transformers is already imported.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    return [Slot(module, "weight", transposed=True)] if isinstance(module, conv1d) else []


def _is_packed_as_asked(weight: PackedTensor, options: Options) -> bool:
    packing = weight._storage.packing
    leaves_host_memory = packing.stays_on_host and not options.host_experts
    return options.layout in ("auto", weight._storage.info.layout) and not (packing.merged or leaves_host_memory)


def _owners_by_parameter(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    # Keyed by id, so that each BF16 weight is freed as soon as its packed form replaces it.
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(parameter), []).append((module, name))
    return owners


def _log_summary(model: nn.Module, options: Options, was_asked: bool) -> None:
    every_slot = selected_slots(model, Options())
    packed_count = original_bytes = packed_bytes = 0
    ordinary_bytes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        weight = local_part(parameter)
        if isinstance(weight, PackedTensor):
            packed_count += 1
            original_bytes += 2 * weight.numel()
            packed_bytes += weight.nbytes
        else:
            ordinary_bytes[_why_ordinary(name, weight, every_slot, options)] += weight.nbytes
    rest = ", ".join(f"{size / 1e6:,.2f} MB {reason}" for reason, size in ordinary_bytes.most_common()) or "nothing"
    # Worth a warning if much of what was asked for stays as it was.
    unexpected_bytes = ordinary_bytes.total() - ordinary_bytes[_NOT_SELECTED]
    is_short = was_asked and unexpected_bytes > original_bytes / 10 and options.layout != "dense"
    level = logging.WARNING if is_short else logging.INFO
    logger.log(
        level,
        f"Welter packed {packed_count} weights from {original_bytes / 1e6:,.2f} MB to {packed_bytes / 1e6:,.2f} MB. "
        f"Not packed: {rest}.",
    )


_NOT_SELECTED = "outside only="


def _why_ordinary(name: str, weight: Tensor, every_slot: dict[str, Slot], options: Options) -> str:
    if name not in every_slot:
        return "of norms, biases and other layers"
    if not options.selects(name):
        return _NOT_SELECTED
    if weight.dtype != torch.bfloat16:
        return f"of {weight.dtype}"
    return "that would not shrink" if weight.device.type in ("cpu", "cuda") else f"on {weight.device.type}"
