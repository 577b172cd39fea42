"""Packed parameters start frozen. Code that reads `requires_grad` to learn what should train needs the original's."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from welter.torch.tensor import PackedTensor


@contextlib.contextmanager
def thawed(model: nn.Module) -> Iterator[None]:
    """Within this, each packed parameter requires a gradient if its original would."""
    frozen = [weight for weight in model.parameters() if _is_frozen_by_packing(weight)]
    for weight in frozen:
        weight.requires_grad_()
    try:
        yield
    finally:
        for weight in frozen:
            if isinstance(weight, PackedTensor):  # It may have been cast meanwhile.
                Tensor.requires_grad_(weight, False)  # This leaves `trainable` as it is.


def thaw_when_replaced(module: nn.Module) -> None:
    """`load_state_dict(assign=True)` gives each new parameter the `requires_grad` of the one that it replaces."""
    module._load_state_dict_pre_hooks["welter"] = functools.partial(_before_loading, module._parameters)  # type: ignore[index]


def _before_loading(
    parameters: Mapping[str, Any], state: Mapping[str, Tensor], prefix: str, metadata: Mapping[str, Any], *others: Any
) -> None:
    for name, weight in parameters.items() if metadata.get("assign_to_params_buffers") else ():
        if _is_frozen_by_packing(weight) and not isinstance(state.get(prefix + name, weight), PackedTensor):
            weight.requires_grad_()


def _is_frozen_by_packing(weight: Tensor | None) -> bool:
    return isinstance(weight, PackedTensor) and weight.trainable and not weight.requires_grad
