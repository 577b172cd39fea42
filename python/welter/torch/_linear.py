from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from welter.torch import _exact, _ops
from welter.torch._native import LAYOUTS
from welter.torch._sharding import local_part
from welter.torch._tensor import PackedTensor, pack


class PackedLinear(nn.Linear):
    """An `nn.Linear` whose weight is a `PackedTensor`. Build one with `from_linear`, or many with `compress`.

    A weight that packing would not shrink stays an ordinary tensor, and `layout` is then "dense".
    """

    # Under tensor parallelism, transformers then gives `forward` this rank's part in place of a `DTensor`.
    _hf_quantized_needs_local_tp = True

    @classmethod
    def from_linear(cls, linear: nn.Linear, layout: str = "palette", exact: bool = False) -> "PackedLinear":
        """A packed copy of `linear`, whose weight must be BF16, on the same device.

        `layout` is "palette", "huffman", "block", "dense", or "auto" for "palette" unless that gains nothing.
        With `exact`, outputs equal `linear`'s bit for bit.
        """
        check_layout(layout)
        if linear.weight.dtype != torch.bfloat16:
            raise TypeError(f"only torch.bfloat16 weights can be packed, and this one is {linear.weight.dtype}")
        if linear.weight.is_meta:
            raise ValueError("a weight on the meta device has no values to pack")
        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        packed = pack_weight(linear.weight, layout, forced=layout != "auto", exact=exact)
        layer.weight = nn.Parameter(linear.weight.detach().clone() if packed is None else packed, requires_grad=False)
        if linear.bias is not None:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        check_exact_schedules(layer, _exact.TOKENS_CHECKED_AT_LOAD)
        return layer.train(linear.training)

    @property
    def layout(self) -> str:
        weight = local_part(self.weight)
        return weight._storage.matrix.layout if isinstance(weight, PackedTensor) else "dense"

    @property
    def nbytes(self) -> int:
        """The memory that the weight takes, metadata included."""
        return local_part(self.weight).nbytes

    def unpack(self) -> Tensor:
        """The weight as an ordinary tensor."""
        weight = local_part(self.weight).detach()
        return weight.unpack() if isinstance(weight, PackedTensor) else weight.clone()

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not isinstance(weight, PackedTensor):
            return F.linear(input, weight, bias)
        packing = weight._storage.packing
        if packing.exact and bias is not None and input.dim() != 2 and (input.dim() == 1 or not input.is_contiguous()):
            # For such an input PyTorch may round before it adds the bias, so it has to do the same here.
            return F.linear(input, weight, bias)
        if is_plain_inference(input, weight, bias) and not (packing.merged or packing.transposed):
            return _ops.run_linear(input, weight._storage.packed, packing.info, bias, packing.exact, False)
        if not weight.requires_grad:
            weight = weight.detach()  # `Module.to` cannot move a packed parameter that an autograd graph still holds.
        # Left to itself, PyTorch makes a strided batch times a frozen weight a batched product, which has no shortcut.
        return F.linear(input.flatten(0, -2) if input.dim() > 2 else input, weight, bias).view(
            *input.shape[:-1], weight.shape[0]
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, layout={self.layout}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        check_exact_schedules(self, _exact.TOKENS_CHECKED_AT_LOAD)  # It may be on another GPU now.
        return self


def is_plain_inference(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether a product may skip PyTorch's dispatch, having no use for autograd, autocast or tracing."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._len_torch_dispatch_stack():
        return False
    return not (torch._C._is_any_autocast_enabled() or torch._C._is_tracing() or needs_gradient(x, *parameters))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def check_layout(layout: str) -> None:
    if layout != "auto" and layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}: choose auto, {', '.join(LAYOUTS)}")


def pack_weight(
    weight: Tensor, layout: str, *, forced: bool = False, transposed: bool = False, exact: bool = False
) -> PackedTensor | None:
    """The packed form of a BF16 weight, or None if it is better left as it is."""
    if layout == "dense" or weight.numel() == 0:
        return None
    values = weight.detach().contiguous()
    packed = pack(values, "palette" if layout == "auto" else layout, transposed=transposed, exact=exact)
    return packed if forced or is_worth_packing(packed.nbytes, weight) else None


def is_worth_packing(packed_bytes: int, weight: Tensor) -> bool:
    # Layouts pad to whole tiles and PyTorch does not, so a very small matrix can even grow.
    return packed_bytes <= 0.97 * weight.numel() * weight.dtype.itemsize


def check_exact_schedules(module: nn.Module, token_counts: Iterable[int]) -> None:
    """If `module` multiplies by an exact packed weight, finds the fused schedules that it may use."""
    weight, bias = local_part(module._parameters.get("weight")), module._parameters.get("bias")
    if isinstance(weight, PackedTensor) and weight._storage.packing.exact and not isinstance(module, nn.Embedding):
        packing = weight._storage.packing
        _exact.check(packing.info, weight.device, bias is not None, packing.transposed, token_counts)
