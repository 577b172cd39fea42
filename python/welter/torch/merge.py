"""Projections that share an input, run as one product.

Each projection stays a module with its own name, and its weight becomes a view of the merged matrix. So checkpoints,
hooks and adapters see the same model as before. Outputs are shared only within one call of the projections' parent,
and only while nothing has been changed or hooked; otherwise each projection runs alone, which is slower.
"""

import inspect
import operator
import re
import threading
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules import module as all_modules

from welter import _core
from welter.torch import ops
from welter.torch.linear import PackedLinear, is_plain_inference, needs_gradient
from welter.torch.tensor import PackedTensor, pack


class _Group:
    """The projections of one merged matrix, and the output that they share in a call of their parent."""

    def __init__(self, members: Sequence[Any], gated_by: list[tuple[str, object]] | None) -> None:
        self.members = tuple(members)
        self.gated_by = gated_by  # For a SwiGLU parent, whose rows are interleaved: what it was made of.
        self.caller: int | None = None  # The thread that is in the parent.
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

    def multiply(self, x: Tensor, swiglu: bool = False) -> Tensor:
        weight, biases, bias = self.members[0].weight, [member.bias for member in self.members], None
        if biases[0] is not None:
            bias = torch.cat(biases) if self.gated_by is None else torch.stack(biases, dim=1).flatten()
        if is_plain_inference(x):
            return weight._storage.matrix.multiply(x, bias, swiglu)
        rows, width = weight._storage.packing.shape
        if swiglu:
            return ops.linear(x, weight, bias, rows // 2, True)
        return F.linear(x.contiguous(), weight.as_strided((rows, width), (width, 1), 0), bias)

    def output_for(self, x: Tensor) -> Tensor | None:
        """The merged output, or None if the members must multiply by their own weights."""
        thread = _thread()
        if self.caller != thread or needs_gradient(x):
            return self.multiply(x) if self.can_run(x) else None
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
        merged = self.group.output_for(input)
        return super().forward(input) if merged is None else merged[..., start:stop:step]


def forward(parent: Any, *args: Any, **kwargs: Any) -> Any:
    """Bound to merged projections' parent in place of its own. A pickle finds a method by its name."""
    ready = [group for group in parent._merged if group.can_run() and not any(map(_is_hooked, group.members))]
    if ready and len(args) == 1 and not kwargs and _can_fuse(parent, ready[0], args[0]):
        return parent.down_proj(ready[0].multiply(args[0], swiglu=True))
    for group in ready:
        group.caller, group.shared = _thread(), None
    try:
        return type(parent).forward(parent, *args, **kwargs)
    finally:
        for group in ready:
            group.caller = group.shared = None


def _can_fuse(mlp: Any, group: _Group, x: Tensor) -> bool:
    if group.gated_by is None or mlp.gate_proj is not group.members[0] or mlp.up_proj is not group.members[1]:
        return False
    for name, kind in group.gated_by:
        part = getattr(type(mlp) if name == "forward" else mlp, name, None)
        if (type(part) is not kind or _is_hooked(part)) if isinstance(part, nn.Module) else part is not kind:
            return False
    # Only the unfused product has gradients, autocast and transforms.
    is_compiled = torch.compiler.is_compiling() and not (needs_gradient(x) or torch.is_autocast_enabled(x.device.type))
    return x.dtype == torch.bfloat16 and (is_compiled or is_plain_inference(x))


def _is_hooked(module: nn.Module) -> bool:
    has_global_hooks = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or has_global_hooks or "forward" in module.__dict__)


def _geometry(weight: PackedTensor) -> tuple[int, ...]:
    return *weight.shape, *weight.stride(), weight._offset


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def merge_projections(model: nn.Module) -> None:
    for parent, _, names, interleaved in list(_candidates(model)):
        members = [getattr(parent, name) for name in names]
        # accelerate's hooks move one module's weights at a time, and keep calling the `forward` that they found.
        if all(type(each) is PackedLinear and not hasattr(each, "_hf_hook") for each in members):
            kinds = {_kind_of(each.weight) for each in members}
            if len(kinds) == 1 and None not in kinds:
                _merge(parent, members, interleaved)


def _kind_of(weight: Tensor) -> object:
    if not isinstance(weight, PackedTensor):
        return None
    return weight._storage.info.layout, weight.device, weight._storage.packing.mode


def merge_candidates(model: nn.Module) -> Iterator[tuple[list[str], bool]]:
    """The names of the modules that would merge if packed alike, and whether their rows would alternate."""
    for _, prefix, names, interleaved in _candidates(model):
        yield [f"{prefix}.{name}".removeprefix(".") for name in names], interleaved


def merged_values(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    heights = [len(part) for part in parts]
    values = torch.empty(sum(heights), parts[0].shape[1], dtype=torch.bfloat16, device=parts[0].device)
    for part, rows in zip(parts, _core.place_parts(heights, interleaved), strict=True):
        values[slice(*rows)] = part.detach()
    return values


def separate_projection(module: nn.Module) -> None:
    """Makes a projection that has been given a weight of its own an ordinary `PackedLinear` again."""
    if isinstance(module, MergedLinear):
        del module.group, module.rows, module.geometry
        module.__class__ = PackedLinear  # type: ignore[assignment]


def release_parents(model: nn.Module) -> None:
    """Gives its own `forward` back to each module whose projections have all been separated."""
    for parent in model.modules():
        if (groups := vars(parent).get("_merged")) is not None:
            groups[:] = [group for group in groups if any(vars(each).get("group") is group for each in group.members)]
            if not groups and has_plain_forward(parent):
                del parent._merged
                vars(parent).pop("forward", None)


def _candidates(model: nn.Module) -> Iterator[tuple[nn.Module, str, list[str], bool]]:
    for prefix, parent in model.named_modules():
        for names, is_gated in _core.MERGE_GROUPS:
            children = map(parent._modules.get, names)
            members = [child for child in children if isinstance(child, PackedLinear) or type(child) is nn.Linear]
            is_alike = len({(member.in_features, member.bias is None) for member in members}) == 1
            if len(members) != len(names) or not is_alike or getattr(parent, "is_cross_attention", False):
                continue
            if has_plain_forward(parent) and _spares_input(parent, names):
                yield parent, prefix, names, is_gated and _is_swiglu(parent)


def has_plain_forward(parent: nn.Module) -> bool:
    return getattr(parent.forward, "__func__", None) in (forward, type(parent).forward)


def _spares_input(parent: nn.Module, names: Sequence[str]) -> bool:
    """Whether the projections' input stays as it is from the first's call to the last's.

    Neither inference mode nor compiled code counts writes, so a model from outside the libraries must show it in its
    source: between those calls, nothing else takes that variable or writes in place.
    """
    own = inspect.unwrap(type(parent).forward)
    if own.__module__.startswith(("transformers.", "diffusers.")):
        return True
    try:
        source = inspect.getsource(own)
    except (OSError, TypeError):
        return False
    call = rf"\.(?:{'|'.join(names)})\((\w+)\)"
    calls = list(re.finditer(call, source))
    between = re.sub(call, "", source[calls[0].start() : calls[-1].end()]) if len(calls) >= len(names) else None
    return between is not None and not re.search(rf"\b{calls[0][1]}\b(?!\.shape|\.dtype)|\w_\(|[-+*/]=|\] *=", between)


def _merge(parent: nn.Module, members: Sequence[Any], interleaved: bool) -> None:
    first = members[0].weight._storage
    values = merged_values([member.weight for member in members], interleaved)
    merged = pack(values, first.info.layout, mode=first.packing.mode, merged=True)
    parts = {name: type(child) for name, child in parent.named_children() if not name.endswith("_proj")}
    parts |= {name: value for name, value in vars(parent).items() if callable(value)}
    group = _Group(members, list((parts | {"forward": type(parent).forward}).items()) if interleaved else None)
    places = _core.place_parts([len(member.weight) for member in members], interleaved)
    for member, rows in zip(members, places, strict=True):
        merged.trainable = member.weight.trainable
        # A tensor in its own right: autograd and torch.compile must not look for a base behind it.
        member.weight = nn.Parameter(merged._with_geometry_of(values[slice(*rows)]), requires_grad=False)
        member.__class__ = MergedLinear
        member.__dict__.update(group=group, rows=rows, geometry=_geometry(member.weight))
    vars(parent).setdefault("_merged", []).append(group)
    parent.forward = MethodType(forward, parent)  # torch.compile would tell apart layers with other callables.


class _ProjectionTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.Linear)


def _is_swiglu(mlp: nn.Module) -> bool:
    """Whether `mlp` computes exactly down(silu(gate(x)) * up(x)). Many that look alike scale or clamp on the way."""
    try:
        graph = _ProjectionTracer().trace(mlp)
    except Exception:  # Tracing runs the model's own code on symbols, and whatever it trips over means no.
        return False

    def expression(value: object) -> object:
        if not isinstance(value, fx.Node):
            return value
        if value.op == "placeholder":
            return "x"
        return (value.target, *map(expression, value.args))

    gated = (operator.mul, (F.silu, ("gate_proj", "x")), ("up_proj", "x"))
    nodes = list(graph.nodes)
    return len(nodes) == 7 and expression(nodes[-1]) == ("output", ("down_proj", gated))
