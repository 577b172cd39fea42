"""Projections that share an input, run as one product.

Each projection stays a module with its own name, and its weight becomes a view of the merged matrix. So checkpoints
and adapters see the same model as before.
"""

import operator
import threading
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from welter.torch import _ops
from welter.torch._linear import PackedLinear, is_plain_inference, needs_gradient
from welter.torch._tensor import PackedTensor, pack

_ATTENTION_NAMES = (("q_proj", "k_proj", "v_proj"), ("to_q", "to_k", "to_v"))
_MLP_NAMES = ("gate_proj", "up_proj")


class _Group:
    """The projections of one merged matrix, and the outputs that some of them have yet to collect."""

    def __init__(self, members: Sequence["MergedLinear"], interleaved: bool) -> None:
        self.members = tuple(members)
        self.interleaved = interleaved
        # The input, the merged output, the thread that made it, and the places of the members still to come. One
        # tuple, replaced whole, so that two threads can at worst repeat a product.
        self.pending: tuple[Tensor, Tensor, int, tuple[int, ...]] | None = None

    def is_intact(self) -> bool:
        """False once a member's weight has been replaced, converted or saved and loaded on its own."""
        weights = [member.weight for member in self.members]
        return all(isinstance(weight, PackedTensor) and weight._storage.packing.merged for weight in weights)

    def can_run(self, x: Tensor) -> bool:
        parameters = [parameter for member in self.members for parameter in (member.weight, member.bias)]
        return self.is_intact() and not needs_gradient(x, *parameters)

    def weight(self) -> Tensor:
        first = self.members[0]
        rows = sum([member.out_features for member in self.members])
        return first.weight.as_strided((rows, first.in_features), (first.in_features, 1), 0)

    def bias(self) -> Tensor | None:
        if self.members[0].bias is None:
            return None
        biases: list[Tensor] = [member.bias for member in self.members]
        return torch.stack(biases, dim=1).flatten() if self.interleaved else torch.cat(biases)

    def output_for(self, place: int, x: Tensor) -> Tensor:
        thread = 0 if torch.compiler.is_compiling() else threading.get_ident()
        pending = self.pending
        if pending is None or pending[0] is not x or pending[2] != thread or place not in pending[3]:
            pending = x, self._multiply(x), thread, tuple(range(len(self.members)))
        waiting = tuple([other for other in pending[3] if other != place])
        self.pending = (x, pending[1], thread, waiting) if waiting else None
        return pending[1]

    def _multiply(self, x: Tensor) -> Tensor:
        if is_plain_inference(x):
            storage = self.members[0].weight._storage  # type: ignore[attr-defined]
            return _ops.run_linear(x, storage.packed, storage.packing.info, self.bias(), False, False)
        return F.linear(x.contiguous(), self.weight(), self.bias())


class MergedLinear(PackedLinear):
    """A projection whose first call with an input also computes its siblings' outputs for that input."""

    group: _Group
    place: int
    rows: tuple[int, int, int]  # Start, stop and step in the merged matrix.

    def forward(self, input: Tensor) -> Tensor:
        if not self.group.can_run(input):
            return super().forward(input)
        start, stop, step = self.rows
        return self.group.output_for(self.place, input)[..., start:stop:step]


class SwigluMlp(nn.Module):
    """down(silu(gate(x)) * up(x)), with all but `down` in one launch."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.__dict__.update(mlp.__dict__)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self._modules["gate_proj"], self._modules["up_proj"], self._modules["down_proj"]
        assert gate is not None and up is not None and down is not None
        # An adapter wraps a projection, and must see its output.
        fusable = isinstance(gate, MergedLinear) and isinstance(up, MergedLinear) and gate.group.interleaved
        if fusable and isinstance(gate, MergedLinear) and x.dtype == torch.bfloat16 and gate.group.can_run(x):
            return down(_ops.merged_swiglu(x, gate.weight, gate.group.bias()))
        return down(F.silu(gate(x)) * up(x))


def merge_projections(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, module in parent.named_children():
            if (members := _mergeable(module, _MLP_NAMES)) and _is_swiglu(module):
                _merge(members, interleaved=True)
                if not isinstance(module, SwigluMlp):
                    setattr(parent, name, SwigluMlp(module))
    for module in model.modules():
        for names in (*_ATTENTION_NAMES, _MLP_NAMES):
            if (members := _mergeable(module, names)) and not getattr(module, "is_cross_attention", False):
                _merge(members, interleaved=False)


def merge_candidates(model: nn.Module) -> Iterator[tuple[list[str], bool]]:
    """The names of the modules that would merge if packed alike, and whether their rows would alternate."""
    for prefix, module in model.named_modules():
        for names in (*_ATTENTION_NAMES, _MLP_NAMES):
            children = map(module._modules.get, names)
            members = [child for child in children if isinstance(child, PackedLinear) or type(child) is nn.Linear]
            is_alike = len({(member.in_features, member.bias is None) for member in members}) == 1
            if len(members) == len(names) and is_alike and not getattr(module, "is_cross_attention", False):
                paths = [f"{prefix}.{name}".removeprefix(".") for name in names]
                yield paths, names == _MLP_NAMES and _is_swiglu(module)


def separate_projection(module: nn.Module) -> None:
    """Makes a projection that has been given a weight of its own an ordinary `PackedLinear` again."""
    if isinstance(module, MergedLinear):
        del module.group, module.place, module.rows
        module.__class__ = PackedLinear  # type: ignore[assignment]


def _mergeable(module: nn.Module, names: Sequence[str]) -> list[PackedLinear]:
    """The children of these names if all can share a product, or else none."""
    members = [child for child in map(module._modules.get, names) if type(child) is PackedLinear]
    kinds = {(member.in_features, member.bias is None, member.layout, member.weight.device) for member in members}
    if len(members) != len(names) or len(kinds) != 1:
        return []
    # accelerate's hooks move one module's weights at a time, and keep calling the `forward` that they found.
    ready = all(isinstance(member.weight, PackedTensor) and not hasattr(member, "_hf_hook") for member in members)
    return members if ready else []


def _merge(members: Sequence[PackedLinear], interleaved: bool) -> None:
    first = members[0]
    total_rows = sum(member.out_features for member in members)
    values = torch.empty(total_rows, first.in_features, dtype=torch.bfloat16, device=first.weight.device)
    ranges, start = [], 0
    for place, member in enumerate(members):
        ranges.append((place, total_rows, len(members)) if interleaved else (start, start + member.out_features, 1))
        values[slice(*ranges[-1])] = member.unpack()
        start += member.out_features

    merged = pack(values, first.layout)
    merged._storage.packing = merged._storage.packing._replace(merged=True)
    group = _Group(members, interleaved)  # type: ignore[arg-type]
    for place, member in enumerate(members):
        # A tensor in its own right: autograd and torch.compile must not look for a base behind it.
        member.weight = nn.Parameter(merged._with_geometry_of(values[slice(*ranges[place])]), requires_grad=False)
        member.__class__ = MergedLinear
        member.__dict__.update(group=group, place=place, rows=ranges[place])


class _ProjectionTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, nn.Linear)


def _is_swiglu(mlp: nn.Module) -> bool:
    """Whether `mlp` computes exactly what `SwigluMlp` does. Many that look alike scale or clamp on the way."""
    if isinstance(mlp, SwigluMlp):
        return True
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
