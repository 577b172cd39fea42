"""`nn.Linear` on a packed weight, by the shortest way to the native product."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from welter.torch import _exact
from welter.torch.matrix import follows_bf16
from welter.torch.packer import Exact, Options, Packer, Weight, is_trainable
from welter.torch.sharding import local_part
from welter.torch.tensor import PackedTensor


class PackedLinear(nn.Linear):
    """An `nn.Linear` whose weight is a `PackedTensor`. Build one with `from_linear`, or many with `compress`.

    A weight that packing would not shrink stays an ordinary tensor, and `layout` is then "dense".
    """

    # Under tensor parallelism, transformers then gives `forward` this rank's part in place of a `DTensor`.
    _hf_quantized_needs_local_tp = True

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, layout: str = "palette", exact: Exact = None, *, batch_invariant: bool = False
    ) -> "PackedLinear":
        """A packed copy of `linear`, whose weight must be BF16, on the same device.

        `layout` is "palette", "huffman", "block", "dense", or "auto" for "palette" unless that gains nothing.
        `exact` and `batch_invariant` are as for `compress`.
        """
        options = Options(layout, exact, batch_invariant=batch_invariant)
        if linear.weight.dtype != torch.bfloat16:
            raise TypeError(f"only torch.bfloat16 weights can be packed, and this one is {linear.weight.dtype}")
        if linear.weight.is_meta:
            raise ValueError("a weight on the meta device has no values to pack")
        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        packer = Packer(options, {"weight": Weight(linear.weight.shape, forced=layout != "auto")})
        source = nn.Parameter(linear.weight.detach().contiguous(), is_trainable(linear.weight))
        weight = packer.pack("weight", source)["weight"]
        layer.weight = copy.deepcopy(source) if weight is source else weight
        if linear.bias is not None:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        check_exact_schedules(layer)
        return layer.train(linear.training)

    @property
    def layout(self) -> str:
        weight = local_part(self.weight)
        return weight._storage.info.layout if isinstance(weight, PackedTensor) else "dense"

    @property
    def nbytes(self) -> int:
        """The memory that the weight takes, metadata included."""
        return local_part(self.weight).nbytes

    def unpack(self) -> Tensor:
        """The weight as an ordinary tensor."""
        weight = local_part(self.weight).detach()
        return weight.unpack() if isinstance(weight, PackedTensor) else weight.clone()

    def forward(self, input: Tensor) -> Tensor:
        try:  # `Module.__getattr__` would take a tenth of a small product's time.
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:
            weight, bias = self.weight, self.bias  # type: ignore[assignment]
        if not isinstance(weight, PackedTensor):
            return F.linear(input, weight, bias)  # type: ignore[arg-type]
        packing = weight._storage.packing
        if packing.mode == "exact" and input.dim() != 2 and (input.dim() == 1 or not input.is_contiguous()):
            return F.linear(input, _as_it_was(weight), bias)
        if is_plain_inference(input, weight, bias):
            if weight._is_all_rows:
                return weight._storage.matrix.multiply(input, bias)
            if weight._skips_operators():
                return F.linear(input, weight._direct_values(), bias)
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
        check_exact_schedules(self)  # It may be on another GPU now.
        return self


def _as_it_was(weight: PackedTensor) -> Tensor:
    """For a strided or 1-D input, PyTorch's choice of GEMM depends on whether the weight requires a gradient."""
    if weight.requires_grad or torch.compiler.is_compiling():
        return weight
    with torch.inference_mode(weight.is_inference()):
        return weight.unpack().detach().requires_grad_(weight.trainable)


def is_plain_inference(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether a product may skip PyTorch's dispatch, having no use for autograd, autocast, transforms or tracing."""
    native = torch._C
    if torch.compiler.is_compiling() or type(x) is not Tensor or native._len_torch_dispatch_stack():
        return False
    if native._are_functorch_transforms_active() or forward_ad._current_level >= 0 or native._is_tracing():
        return False
    return not (native._is_any_autocast_enabled() or needs_gradient(x, *parameters))


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def check_exact_schedules(module: nn.Module, token_counts: Iterable[int] = ()) -> None:
    """If `module` multiplies by an exact packed weight, finds the fused schedules that it may use."""
    weight, bias = local_part(module._parameters.get("weight")), module._parameters.get("bias")
    packing = weight._storage.packing if isinstance(weight, PackedTensor) else None
    if packing is None or not (packing.is_matrix and weight.is_cuda) or isinstance(module, nn.Embedding):
        return
    if packing.mode == "exact" or (packing.mode == "auto" and follows_bf16(weight.device)):
        _exact.check(weight._storage.matrix, bias is not None, token_counts)
