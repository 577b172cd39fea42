"""What a module does with its projections, as `torch.fx` traces it. Whatever cannot be traced counts as no."""

import contextlib
import copy
import inspect
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

_Classes = tuple[type, ...]


def find_swiglu(
    mlp: nn.Module, projections: Sequence[str], layers: _Classes = (nn.Linear,), activations: _Classes = ()
) -> fx.Node | None:
    """The step of `mlp.forward` that gives silu(gate) * up, if the projections' outputs go there and nowhere else.

    Many MLPs look like that, but scale or clamp on the way.

    Args:
        projections: The names of gate and up, or of one layer that computes both.
        layers: The classes of linear layers, which may return their output together with a bias.
        activations: The classes that apply SwiGLU to the two halves of one layer's output.
    """
    if len(inspect.signature(mlp.forward).parameters) != 1:  # Another argument might lead down another path.
        return None
    graph, in_training = (_trace(mlp, layers + activations, training, {}) for training in (False, True))
    if not graph.find_nodes(op="output") or str(graph) != str(in_training):
        return None
    outputs = [_output_of(graph, name) for name in projections]
    step = _only_user(outputs[0])
    if step is None or len(outputs) == 1:
        is_swiglu = step and step.op == "call_module" and type(mlp.get_submodule(str(step.target))) in activations
        return step if is_swiglu else None
    product = _only_user(step) if step.target is F.silu else None
    return product if product and product.target is operator.mul and product is _only_user(outputs[1]) else None


def spares_input(module: nn.Module, projections: Sequence[str]) -> bool:
    """Whether `module` gives these projections one input, which nothing can change before the last has read it."""
    _, *others = _arguments_of(module) or [None]
    defaults = {each.name: each.default for each in others if each.default is not each.empty}
    nothing = dict.fromkeys(each.name for each in others)
    # A trace sees one path, so this tries the ways in which a module is commonly led down another.
    for training in (False, True):
        for given in ({}, defaults, nothing):
            nodes = list(_trace(module, (nn.Linear,), training, given, until=projections).nodes)
            calls = [node for node in nodes if node.op == "call_module" and node.target in projections]
            if given is nothing and not calls:
                continue  # The module needs one of those arguments.
            if len(calls) != len(projections) or {call.target for call in calls} != set(projections):
                return False
            # Any earlier tensor may be the input under another name, so until the last call only their sizes are read.
            start = nodes.index(calls[0])
            earlier = {node for node in nodes[:start] if not _is_size(node)}
            between = (node for node in nodes[start:] if node not in calls and not _is_size(node))
            if len({call.args for call in calls}) != 1 or any(earlier & {*node.all_input_nodes} for node in between):
                return False
    return True


def _output_of(graph: fx.Graph, layer: str) -> fx.Node | None:
    """The output of a layer that is called once, and whose parameters are not used in any other way."""
    uses = [node for node in graph.nodes if node.op != "placeholder" and str(node.target).partition(".")[0] == layer]
    if len(uses) != 1 or (uses[0].op, uses[0].target) != ("call_module", layer):
        return None
    users = [user for user in uses[0].users if user.users or user.target is not operator.getitem]
    is_first_of_pair = len(users) == 1 and (users[0].target, users[0].args) == (operator.getitem, (uses[0], 0))
    return users[0] if is_first_of_pair else uses[0]


def _only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def _is_size(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    if getattr(node.target, "__module__", None) == "_operator":
        return all(map(_is_size, node.all_input_nodes))
    return node.op == "call_method" and node.target in ("size", "dim")


def _arguments_of(module: nn.Module) -> list[Any]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _trace(
    module: nn.Module, leaves: _Classes, training: bool, given: dict[str, Any], until: Sequence[str] = ()
) -> fx.Graph:
    """As much of a call as can be traced, up to the last of the layers `until`. Arguments not `given` are symbols."""
    tracer, twin = _Tracer(leaves, until), _twin(module, leaves, training)

    class Root(nn.Module):  # The tracer would run the class's `forward`, and an engine may give an instance another.
        def forward(self) -> Any:
            symbols = {each.name: tracer.create_proxy("placeholder", each.name, (), {}) for each in _arguments_of(twin)}
            return twin.forward(**symbols | given)

    root = Root()
    root._modules, root._parameters = twin._modules, twin._parameters
    # This runs the model's own code on symbols, which may trip over anything.
    with contextlib.suppress(Exception), torch.set_grad_enabled(training):
        tracer.trace(root)
    return tracer.graph


def _twin(module: Any, leaves: _Classes, training: bool) -> Any:
    """A copy that shares the layers and the tensors, so that what the traced code stores does not reach the model."""
    if module is None or isinstance(module, leaves):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(
        {
            name: copy.copy(value) if isinstance(value, list | dict | set) else value
            for name, value in vars(module).items()
        }
    )
    forward: Any = vars(module).get("forward")
    if getattr(forward, "__self__", None) is module:  # An engine gave this instance its own.
        twin.forward = forward.__func__.__get__(twin)
    twin._modules.update({name: _twin(child, leaves, training) for name, child in module._modules.items()})
    twin.training, twin._forward_hooks, twin._forward_pre_hooks = training, {}, {}
    return twin


class _Symbol(fx.Proxy):
    def __len__(self) -> int:
        raise TypeError("a symbol has no length")  # Python's `*shape` asks, and lets only this error pass.


class _Tracer(fx.Tracer):
    def __init__(self, leaves: _Classes, until: Sequence[str]) -> None:
        super().__init__()
        self._leaves, self._until = leaves, set(until)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, self._leaves)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Symbol(node, self)

    def call_module(self, *args: Any, **kwargs: Any) -> Any:
        result = super().call_module(*args, **kwargs)
        if self._until and self._until <= {node.target for node in self.graph.nodes if node.op == "call_module"}:
            raise fx.proxy.TraceError("the rest is of no interest")
        return result

    def iter(self, obj: Any) -> Iterator[Any]:
        """Lets attention write `x.view(*shape, -1)`. How many sizes there are makes no difference to what is asked."""
        return iter([obj[0]]) if _is_size(obj.node) else super().iter(obj)
