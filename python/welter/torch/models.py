"""Packing any `nn.Module`: finding its layers, handing their weights to the packer, and putting the results in."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from welter.torch import merge, stored
from welter.torch._budget import BYTES_PER_WEIGHT, held_weights
from welter.torch.files import StoredTensor
from welter.torch.first_load import tune_first_load
from welter.torch.linear import PackedLinear, check_exact_schedules
from welter.torch.packer import Exact, Merge, Options, Packer, Weight
from welter.torch.sharding import check_sharding, is_sharded, local_part, sharded_like
from welter.torch.tensor import PackedTensor
from welter.torch.training import thaw_when_replaced

ModuleT = TypeVar("ModuleT", bound=nn.Module)

logger = logging.getLogger("welter")


class Packable(NamedTuple):
    """A parameter that its module multiplies by, or looks rows up in."""

    module: nn.Module
    attribute: str
    transposed: bool = False
    is_experts: bool = False
    adapt: Callable[[Any, Options], None] | None = None  # Has the module compute in the way that suits the options.
    is_matrix: bool = True  # Any other weight is packed only with `all_weights=True`.

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.attribute)


def _find_in_pytorch(module: nn.Module) -> list[Packable]:
    is_matrix = isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None)
    is_known = is_matrix or isinstance(module, nn.modules.conv._ConvNd)
    # A weight that is computed on each access is not among the module's parameters.
    has_weight = is_known and module._parameters.get("weight") is not None
    return [Packable(module, "weight", is_matrix=is_matrix)] if has_weight else []


# Each finds the packable weights of the modules that it knows. A library with other kinds of layer adds one.
FINDERS: list[Callable[[nn.Module], list[Packable]]] = [_find_in_pytorch]


class ModelPacker:
    """The packer for a model that may still be on the meta device. Whoever has the values calls `parameter_for`.

    `tied` gives, for a parameter that is going to be the same tensor as another, the other's name.
    """

    def __init__(self, model: nn.Module, options: Options, tied: Mapping[str, str] | None = None) -> None:
        check_sharding(model, options)
        self.model, self.options, packable = model, options, find_packable(model, options.packs_all)
        self.selected = {name: entry for name, entry in packable.items() if _is_selected(name, options)}
        if options.batch_invariant and any(entry.is_experts for entry in self.selected.values()):
            raise ValueError("batch_invariant=True does not cover packed experts: leave them out with only=")
        if options.only and not self.selected:
            raise ValueError(f"only={list(options.only)} matches no weight; their names are like {list(packable)[:3]}")

        # The packer knows each tensor by one name, the first of its names that is selected.
        parameters = dict(nn.Module.named_parameters(model, remove_duplicate=False))  # Wrappers may rename theirs.
        names_of = defaultdict(list)
        for name, parameter in parameters.items():
            names_of[parameters.get((tied or {}).get(name, name), parameter)].append(name)
        self._first_names: dict[str, str] = {}
        self.holders: dict[str, set[tuple[nn.Module, str]]] = {}  # By that name, each module and attribute with it.
        weights, other_bytes = {}, 0
        for tensor, names in names_of.items():
            first = next((name for name in names if name in self.selected), None)
            if first is None:
                other_bytes += tensor.nbytes
                continue
            self._first_names |= dict.fromkeys(names, first)
            self.holders[first] = {
                (model.get_submodule(path), own) for path, _, own in (each.rpartition(".") for each in names)
            }
            looks_up = [isinstance(module, nn.Embedding) for module, _ in self.holders[first]]
            entry = self.selected[first]
            on_host = entry.is_experts and options.host_experts
            weights[first] = Weight(tensor.shape, not all(looks_up), any(looks_up), entry.transposed)._replace(
                on_host=on_host, value_bytes=tensor.dtype.itemsize, is_matrix=entry.is_matrix
            )
            if tensor.is_meta:  # A library that is about to load the model looks at the modules' classes first.
                self._adapt(first)

        self._merges = dict(self._find_merges()) if options.merge and not options.unpacks else {}
        self._packer = Packer(options, weights, self._merges, other_bytes)
        self._interim: dict[str, nn.Parameter] = {}  # What merged projections hold until their siblings have come.
        self._replacements: dict[str, Tensor] = {}

    def measure(self, read: Callable[[str], Tensor | None]) -> None:
        """As `Packer.measure`. Only weights of a type that is packed are read."""
        self._packer.measure(lambda name: read(name) if self._packs(weight := self.selected[name].weight) else weight)

    def read_from(self, find: Callable[[str], StoredTensor | None]) -> None:
        """Lets streamed weights for which the host has no room stay in the files in which this finds them."""
        self._packer.offloader.find_stored = find

    def stream(self, names: Collection[str]) -> bool:
        """Streams these parameters, unless over 3% of their bytes are not packed and so would take the GPU's memory."""
        sizes = {name: self.model.get_parameter(name) for name in names}
        packed = {name for name, weight in sizes.items() if name in self._first_names and self._packs(weight)}
        rest_bytes = sum(weight.nbytes for name, weight in sizes.items() if name not in packed)
        if not packed or self.options.unpacks or rest_bytes > 0.03 * sum(each.nbytes for each in sizes.values()):
            return False
        self._packer.streamed.update(self._first_names[name] for name in packed)
        return True

    def bytes_per_element(self, name: str, placeholder: Tensor) -> float:
        """An estimate, for dividing a model between devices before it is loaded."""
        if name not in self.selected or not self._packs(placeholder):
            return placeholder.element_size()
        is_streamed = self.options.offload or self._first_names[name] in self._packer.streamed
        if is_streamed or (self.selected[name].is_experts and self.options.host_experts):
            return 0
        if not (_is_bf16(placeholder) and self.selected[name].is_matrix):
            return BYTES_PER_WEIGHT[stored.LAYOUT] * placeholder.element_size() / 2
        return BYTES_PER_WEIGHT[self._packer.planned_layout(self._first_names[name])]

    def keep_apart(self) -> None:
        """Merges no more projections."""
        self._replace_interim(self._packer.keep_apart())

    def parameter_for(self, name: str, values: Tensor) -> nn.Parameter:
        """What the caller is to install under this name. Of a sharded weight, both are this process's part."""
        name = self._first_names[name]
        results = self._packer.pack(name, values)
        parameter = _as_parameter(results.pop(name))
        if self._packer.is_waiting(name):
            self._interim[name] = parameter
        self._replace_interim(results)
        self._adapt(name)
        return parameter

    def pack_in_place(self, name: str) -> None:
        """Packs the weight that the model has under this name, for every module that holds it."""
        weight = self.selected[name].weight
        if is_sharded(weight):
            part = nn.Parameter(local_part(weight).detach(), weight.requires_grad)
            parameter = sharded_like(self.parameter_for(name, part), weight)
        else:
            parameter = self.parameter_for(name, weight)
        for module, attribute in self.holders[name]:
            setattr(module, attribute, parameter)

    def finish(self, was_asked: bool = True) -> None:
        """`was_asked` says that the user asked for packing, and did not just open a bundle."""
        self.keep_apart()  # A checkpoint may lack a sibling.
        merge.release_parents(self.model)
        for candidate in self._merges.values():
            merge.join(candidate)
        warm_up(self.model, ())
        self._packer.finish(self.model)
        tune_first_load(self.model)
        _log_summary(self.model, self.options, was_asked)

    def _packs(self, weight: Tensor) -> bool:
        return _is_bf16(weight) or (self.options.packs_all and stored.can_store(weight.dtype))

    def _find_merges(self) -> Iterator[tuple[Merge, merge.Candidate]]:
        # Merging would untie a tied weight, and a projection that two parents share can be in only one matrix.
        free = {self.selected[name].module: name for name, holders in self.holders.items() if len(holders) == 1}
        free = {module: name for module, name in free.items() if _is_bf16(self.selected[name].weight)}
        for candidate in merge.find_candidates(self.model):
            if len(free.keys() & candidate.members) == len(candidate.members):
                yield Merge(tuple(map(free.pop, candidate.members)), candidate.swiglu), candidate

    def _replace_interim(self, results: dict[str, Tensor]) -> None:
        """A caller may ask for several parameters before it installs any, so a replacement may have to wait."""
        self._replacements |= results
        for name in [name for name in self._replacements if self.selected[name].weight is self._interim[name]]:
            old, new = self._interim.pop(name), _as_parameter(self._replacements.pop(name))
            if not isinstance(old, PackedTensor):
                vars(new).update(vars(old))  # transformers marks the parameters that it has loaded.
            setattr(self.selected[name].module, self.selected[name].attribute, new)

    def _adapt(self, name: str) -> None:
        """Has a weight's modules call the packed products by the shortest way. They keep their identity and hooks."""
        entry = self.selected[name]
        for module, _ in self.holders[name]:
            merge.separate(module)
            if self.options.unpacks:
                module._load_state_dict_pre_hooks.pop("welter", None)  # type: ignore[call-overload]
            else:
                thaw_when_replaced(module)
            if type(module) in (nn.Linear, PackedLinear):
                module.__class__ = PackedLinear if self._packs(entry.weight) and not self.options.unpacks else nn.Linear
        if entry.adapt is not None:
            entry.adapt(entry.module, self.options)


def compress(
    model: ModuleT,
    layout: str = "auto",
    exact: Exact = None,
    only: str | Iterable[str] | None = None,
    *,
    merge: bool = False,
    host_experts: bool = False,
    memory: int | str | None = None,
    plan: str | os.PathLike[str] | None = None,
    decode_ahead: bool = False,
    batch_invariant: bool = False,
    all_weights: bool = False,
    offload: bool | int | str = False,
) -> ModuleT:
    """Packs the BF16 weights of `model`'s linear layers, embeddings and experts in place, and returns it.

    Called on a packed model, it gives the selected weights what packing the BF16 model with these options would.

    Args:
        layout: "palette" (about 12 bits), "huffman" (about 11), "block" (the reference design), "dense" to unpack,
            or "auto" for "palette". A weight that the layout would not shrink stays as it is.
        exact: True makes outputs equal the BF16 model's bit for bit. "auto" does so wherever a fused kernel can, and
            elsewhere takes the fastest order of sums. False always takes the fastest. The default is "auto", or False
            with `merge`, `host_experts`, `plan` or `decode_ahead`.
        only: Globs for the names of the modules or parameters to pack, such as "*.mlp.*".
        merge: Run q, k and v as one product, and gate and up as another.
        host_experts: Keep experts' weights in pinned host memory, from which the GPU reads the routed ones.
        memory: A budget for the weights and the slots, in bytes or as in "11GiB". Just enough matrices become
            "huffman" to meet it. If none would, this raises, naming the least that would do, and changes nothing.
        plan: A file from tuning, for `use_plan`. By default a GPU follows the cached plan, if there is one.
        decode_ahead: Run each call of the model in `decoding_ahead`, and keep room for its slots in the budget.
        batch_invariant: Make a token's output from each product the same however many others share it.
        all_weights: Also pack FP16, FP8 and F32 weights, and convolutions. They are decoded for each use.
        offload: Keep what exceeds `memory`, or without a budget every packed weight, in host memory, and send each to
            the GPU ahead of its turn. A size limits that host memory. It implies `all_weights`.
    """
    usual = layout, exact, only, merge, host_experts, memory, plan, decode_ahead, batch_invariant
    options = Options(*usual, all_weights=all_weights, offload=offload)
    offloaded = [name for name, each in model.named_parameters() if isinstance(each, PackedTensor) and each.is_meta]
    if any(_is_selected(name, options) for name in offloaded):
        raise ValueError("an offloaded weight cannot be packed again: give these options to from_pretrained instead")
    packer = ModelPacker(model, options)
    packer.measure(lambda name: packer.selected[name].weight)
    for name in packer.holders:
        packer.pack_in_place(name)
    packer.finish()
    return model


def warm_up(model: nn.Module, tokens: Iterable[int]) -> None:
    """Lets a model with `exact` use fused kernels at these token counts, wherever they match PyTorch on its GPU.

    Loading does this for every count up to a few thousand. At any other, `exact=True` decodes the weight for PyTorch.
    There "auto" adds in plain order if PyTorch did at the largest counts that were checked, and else in the fastest.
    """
    token_counts = list(tokens)
    if any(count < 1 for count in token_counts):
        raise ValueError(f"token counts must be positive, not {token_counts}")
    for module in model.modules():
        check_exact_schedules(module, token_counts)


def weight_bytes(model: nn.Module) -> int:
    """The memory that `model`'s parameters take in this process, packed or not, counting a shared one once."""
    return sum(weight.nbytes for weight in held_weights(model))


def find_packable(model: nn.Module, all_weights: bool = False) -> dict[str, Packable]:
    """Every parameter that could be packed, or that is, under each of its names."""
    return {
        f"{prefix}.{entry.attribute}".removeprefix("."): entry
        for prefix, module in model.named_modules(remove_duplicate=False)
        for find in FINDERS
        for entry in find(module)
        if entry.is_matrix or all_weights or isinstance(entry.weight, PackedTensor)
    }


def _is_selected(parameter_name: str, options: Options) -> bool:
    names = parameter_name, parameter_name.rpartition(".")[0]
    return options.only is None or any(fnmatchcase(name, glob) for name in names for glob in options.only)


def _is_bf16(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16


def _as_parameter(values: Tensor) -> nn.Parameter:
    return values if isinstance(values, nn.Parameter) else nn.Parameter(values, values.is_floating_point())


def _log_summary(model: nn.Module, options: Options, was_asked: bool) -> None:
    packable = find_packable(model, options.packs_all)
    packed_count = original_bytes = packed_bytes = streamed_bytes = 0
    ordinary_bytes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        weight = local_part(parameter)
        if isinstance(weight, PackedTensor):
            packed_count += 1
            original_bytes += weight.dtype.itemsize * weight.numel()
            streamed_bytes += weight.nbytes if weight._storage.is_streamed else 0
            packed_bytes += weight.nbytes
        else:
            ordinary_bytes[_why_ordinary(name, weight, packable, options)] += weight.nbytes
    rest = ", ".join(f"{size / 1e6:,.2f} MB {reason}" for reason, size in ordinary_bytes.most_common()) or "nothing"
    # Worth a warning if much of what was asked for stays as it was.
    unexpected_bytes = ordinary_bytes.total() - ordinary_bytes[_NOT_SELECTED]
    is_short = was_asked and unexpected_bytes > original_bytes / 10 and options.layout != "dense"
    level = logging.WARNING if is_short else logging.INFO
    streamed = f"Of those, {streamed_bytes / 1e6:,.2f} MB are streamed from the host. " if streamed_bytes else ""
    logger.log(
        level,
        f"Welter packed {packed_count} weights from {original_bytes / 1e6:,.2f} MB to {packed_bytes / 1e6:,.2f} MB. "
        f"{streamed}Not packed: {rest}.",
    )


_NOT_SELECTED = "outside only="


def _why_ordinary(name: str, weight: Tensor, packable: dict[str, Packable], options: Options) -> str:
    if name not in packable:
        return "of norms, biases and other layers"
    if not _is_selected(name, options):
        return _NOT_SELECTED
    if weight.dtype != torch.bfloat16 and not (options.packs_all and stored.can_store(weight.dtype)):
        return f"of {weight.dtype}"
    return "that would not shrink" if weight.device.type in ("cpu", "cuda") else f"on {weight.device.type}"
