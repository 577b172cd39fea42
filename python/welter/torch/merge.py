"""Projections that share an input, run as one product.

Each projection stays a module with its own name, and its weight is a view of the merged matrix. So checkpoints, hooks
and adapters see the same model as before. Outputs are shared only within one call of the projections' parent, and only
while nothing has been changed or hooked. Otherwise each projection runs alone, which is slower.
"""

import copy
import threading
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from welter import _core
from welter.torch import ops
from welter.torch.linear import PackedLinear, is_plain_inference, needs_gradient
from welter.torch.tensor import PackedTensor
from welter.torch.tracing import find_swiglu, spares_input

# The classes of these packages are known to leave their projections' input alone. Any other must show it in a trace.
_KNOWN_PACKAGES = ("transformers.models.", "diffusers.models.")
_PLAIN_VALUES = (bool, int, float, str, type(None))


class Candidate(NamedTuple):
    """Children of `parent` that may run as one product. With `swiglu`, that product also applies the activation."""

    parent: nn.Module
    members: list[Any]
    swiglu: bool


class _Group:
    """The projections of one merged matrix, and the output that they share in a call of their parent."""

    def __init__(self, candidate: Candidate) -> None:
        self.members, self.swiglu = tuple(candidate.members), candidate.swiglu
        was_traced = self.swiglu or not _is_known(candidate.parent)
        self.traced = list(_settings_of(candidate.parent)) if was_traced else None  # What the trace depended on.
        self.caller: int | None = None  # The thread that is in the parent.
        self.served: tuple[int, ...] = ()  # The first rows of the members that it has called.
        # The input, its version, the thread and the output. Replaced whole, so threads at worst repeat a product.
        self.shared: tuple[Tensor, int, int, Tensor] | None = None

    def can_run(self, x: Tensor | None = None) -> bool:
        """False once a member's weight has been replaced, converted, or saved and loaded on its own."""
        first = self.members[0]
        for member in self.members:
            weight = member._parameters.get("weight")
            if type(member) is not MergedLinear or not isinstance(weight, PackedTensor):
                return False
            if weight._storage is not first.weight._storage or _geometry(weight) != member.geometry:
                return False
            if (member.bias is None) != (first.bias is None) or needs_gradient(x, weight, member.bias):
                return False
        return first.weight._storage.packing.merged

    def is_as_traced(self, parent: nn.Module) -> bool:
        for path, expected in self.traced or ():
            value: Any = parent
            for name in path:
                value = getattr(value, name, None)
            if isinstance(value, nn.Module):
                if type(value) is not expected or _is_hooked(value):
                    return False
            elif type(value) is not type(expected) or value != expected:
                return False
        return self.traced is not None

    def multiply(self, x: Tensor, swiglu: bool = False) -> Tensor:
        weight, biases, bias = self.members[0].weight, [member.bias for member in self.members], None
        if biases[0] is not None:
            bias = torch.stack(biases, dim=1).flatten() if self.swiglu else torch.cat(biases)
        if is_plain_inference(x):
            return weight._storage.matrix.multiply(x, bias, swiglu)
        rows, width = weight._storage.packing.shape
        if swiglu:
            return ops.linear(x, weight, bias, rows // 2, True)
        return F.linear(x.contiguous(), weight.as_strided((rows, width), (width, 1), 0), bias)

    def output_for(self, x: Tensor, first_row: int) -> Tensor | None:
        """The merged output for the member that starts at this row, or None if it must multiply by its own weight."""
        thread = _thread()
        # A member's second call shares nothing, since the parent may have written to what its first call returned.
        if self.caller != thread or needs_gradient(x) or first_row in self.served:
            return self.multiply(x) if self.can_run(x) else None
        self.served = (*self.served, first_row)
        # Neither inference mode nor compiled code counts writes. There, the trace or the known class vouches for `x`.
        shared, version = self.shared, 0 if torch.compiler.is_compiling() or x.is_inference() else x._version
        if shared is None or shared[0] is not x or shared[1] != version or shared[2] != thread:
            shared = self.shared = x, version, thread, self.multiply(x)
        return shared[3]


class MergedLinear(PackedLinear):
    """A projection whose first call with an input also computes its siblings' outputs for that input."""

    group: _Group
    rows: tuple[int, int, int]  # Start, stop and step in the merged matrix.
    geometry: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        start, stop, step = self.rows
        merged = self.group.output_for(input, start)
        return super().forward(input) if merged is None else merged[..., start:stop:step]


def forward(parent: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the `forward` of merged projections' parent. A pickle finds a method by this name."""
    ready = []
    for group in parent._merged:
        if group.can_run() and not any(map(_is_hooked, group.members)):
            is_as_traced = group.is_as_traced(parent)
            if is_as_traced and group.swiglu and len(args) == 1 and not kwargs and _can_fuse(parent, group, args[0]):
                return parent.down_proj(group.multiply(args[0], swiglu=True))
            if is_as_traced or _is_known(parent):
                ready.append(group)
    for group in ready:
        group.caller, group.served, group.shared = _thread(), (), None
    try:
        return type(parent).forward(parent, *args, **kwargs)
    finally:
        for group in ready:
            group.caller = group.shared = None


def _can_fuse(mlp: Any, group: _Group, x: Tensor) -> bool:
    if mlp.gate_proj is not group.members[0] or mlp.up_proj is not group.members[1]:
        return False
    # Only the unfused product has gradients, autocast and transforms.
    is_compiled = torch.compiler.is_compiling() and not (needs_gradient(x) or torch.is_autocast_enabled(x.device.type))
    return x.dtype == torch.bfloat16 and (is_compiled or is_plain_inference(x))


def _is_hooked(module: nn.Module) -> bool:
    has_global_hooks = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or has_global_hooks or "forward" in module.__dict__)


def _is_known(parent: nn.Module) -> bool:
    """diffusers' attention leaves the calls to a processor, which may be the user's own."""
    code = [type(parent).forward, type(parent.processor)] if hasattr(parent, "processor") else [type(parent).forward]
    return all((each.__module__ or "").startswith(_KNOWN_PACKAGES) for each in code)


def _settings_of(module: nn.Module, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    """What could lead `module` down another path than the traced one, each with the attributes that lead to it."""
    yield (*path, "__class__", "forward"), type(module).forward
    for name, value in (dict(vars(type(module))) | vars(module)).items():
        is_setting = isinstance(value, _PLAIN_VALUES) or (callable(value) and name in vars(module))
        if is_setting and not name.startswith("_") and name not in ("training", "forward"):
            yield (*path, name), value
    for name, child in module.named_children():
        if not isinstance(child, nn.Linear):
            yield (*path, name), type(child)
            yield from _settings_of(child, (*path, name))


def _geometry(weight: PackedTensor) -> tuple[int, ...]:
    return *weight.shape, *weight.stride(), weight._offset


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def has_plain_forward(parent: nn.Module) -> bool:
    return getattr(parent.forward, "__func__", None) in (forward, type(parent).forward)


def find_candidates(model: nn.Module) -> Iterator[Candidate]:
    for parent in model.modules():
        for names, is_gated in _core.MERGE_GROUPS:
            members: list[Any] = [parent._modules.get(name) for name in names]
            if not _can_join(parent, members) or getattr(parent, "is_cross_attention", False):
                continue
            if len({(member.in_features, member.bias is None) for member in members}) != 1:
                continue
            unmerged = copy.copy(parent)
            vars(unmerged).pop("forward", None)
            if _is_known(parent) or spares_input(unmerged, names):
                yield Candidate(parent, members, is_gated and _is_swiglu(unmerged, names))


def _can_join(parent: nn.Module, members: Sequence[Any]) -> bool:
    # accelerate's hooks move one module's weights at a time, and keep calling the `forward` that they found.
    is_plain = (
        type(each) in (nn.Linear, PackedLinear, MergedLinear) and not hasattr(each, "_hf_hook") for each in members
    )
    return all(is_plain) and has_plain_forward(parent)


def _is_swiglu(mlp: Any, names: Sequence[str]) -> bool:
    """Whether `mlp` computes down_proj(silu(gate_proj(x)) * up_proj(x)), and nothing else."""
    product = find_swiglu(mlp, names) if mlp.gate_proj.out_features == mlp.up_proj.out_features else None
    nodes = [] if product is None else list(product.graph.nodes)
    if len(nodes) != 7:
        return False
    down, output = nodes[-2:]
    return (down.op, down.target, down.args, output.args) == ("call_module", "down_proj", (product,), (down,))


def join(candidate: Candidate) -> None:
    """Has the projections share their product, if the packer has given them one matrix."""
    parent, members, swiglu = candidate
    storages = {getattr(member.weight, "_storage", None) for member in members}
    if len(storages) != 1 or None in storages or not _can_join(parent, members):
        return
    group, places = _Group(candidate), _core.place_parts([len(member.weight) for member in members], swiglu)
    for member, rows in zip(members, places, strict=True):
        member.__class__ = MergedLinear
        vars(member).update(group=group, rows=rows, geometry=_geometry(member.weight))
    vars(parent).setdefault("_merged", []).append(group)
    parent.forward = MethodType(forward, parent)  # torch.compile would tell apart layers with other callables.


def separate(module: nn.Module) -> None:
    """Makes a projection that has been given another weight an ordinary `PackedLinear` again."""
    if isinstance(module, MergedLinear):
        del module.group, module.rows, module.geometry
        module.__class__ = PackedLinear  # type: ignore[assignment]


def release_parents(model: nn.Module) -> None:
    """Undoes the rest of each merge that has lost a projection, and gives its parent its own `forward` back."""
    for parent in model.modules():
        if (groups := vars(parent).get("_merged")) is not None:
            for group in list(groups):
                left = [each for each in group.members if vars(each).get("group") is group]
                if len(left) < len(group.members):
                    groups.remove(group)
                    for member in left:
                        separate(member)
                        if isinstance(member.weight, PackedTensor):
                            member.weight.data = member.weight.unpack()  # This packs it as it was, but on its own.
            if not groups and has_plain_forward(parent):
                del parent._merged
                vars(parent).pop("forward", None)
