"""Finding the MLPs whose activation can move into the product of gate and up."""

import inspect
import operator
from typing import Any

from torch import fx, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, LinearBase | SiluAndMul)


class _Caller(nn.Module):
    """A tracer would run the class's `forward`, and vLLM gives some instances another."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Any) -> Any:
        return self.mlp.forward(x)


def fusable_activation(mlp: Any) -> str | None:
    """The name of a SwiGLU in `mlp` that takes all of `mlp.gate_up_proj`'s output and nothing else."""
    layer = mlp._modules.get("gate_up_proj")
    names = [name for name, module in mlp.named_modules() if type(module) is SiluAndMul]
    if type(layer) is not MergedColumnParallelLinear or len(names) != 1:
        return None
    if layer.output_sizes != [layer.output_size // 2] * 2 or layer.bias is not None or layer.gather_output:
        return None
    if len(inspect.signature(mlp.forward).parameters) != 1:  # Another argument might lead elsewhere.
        return None
    try:
        nodes = _LayerTracer().trace(_Caller(mlp)).nodes
    except Exception:  # Tracing runs the model's own code on symbols, and whatever it trips over means no.
        return None
    products = [node for node in nodes if str(node.target).startswith("mlp.gate_up_proj")]
    activations = [node for node in nodes if node.target == f"mlp.{names[0]}"]
    if len(products) != 1 or len(activations) != 1:
        return None
    output = products[0]
    if layer.return_bias:
        used = [user for user in output.users if user.users]
        if len(used) != 1 or (used[0].target, used[0].args) != (operator.getitem, (output, 0)):
            return None
        output = used[0]
    return names[0] if list(output.users) == activations else None
