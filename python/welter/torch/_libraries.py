"""What Welter adds to each library, as soon as that library is imported. It imports none of them itself."""

import warnings
from typing import Any

import torch
from torch import nn

from welter._hook import when_imported
from welter._versions import complaint
from welter.torch import experts
from welter.torch._training import keep_packed_for_kbit_training, warn_of_frozen_weights
from welter.torch.tensor import PackedTensor


def teach_libraries() -> None:
    # transformers and diffusers are refused when they meet a bundle. These two never call Welter.
    for name in ("accelerate", "peft"):
        when_imported(name, _warn_if_out_of_range)
    when_imported("transformers.integrations.moe", _register_experts)
    when_imported("transformers.modeling_utils", lambda module: keep_packed_for_kbit_training(module.PreTrainedModel))
    when_imported("transformers.trainer", lambda module: warn_of_frozen_weights(module.Trainer))
    when_imported("diffusers.hooks.group_offloading", _unpack_groups_for_disk)


def _warn_if_out_of_range(library: Any) -> None:
    if sentence := complaint(library.__name__, library.__version__):
        warnings.warn(sentence, stacklevel=2)


def _register_experts(moe: Any) -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register(experts.IMPLEMENTATION, experts.experts_forward)


def _unpack_groups_for_disk(offloading: Any) -> None:
    """diffusers writes a group with safetensors, and reads it back into the same parameters at every step."""
    original = offloading.ModuleGroup.offload_

    def offload_(group: Any) -> None:
        for weight in group.tensor_to_key if group.offload_to_disk_path else ():
            if isinstance(weight, PackedTensor):
                torch.utils.swap_tensors(weight, nn.Parameter(weight.unpack(), requires_grad=False))
        original(group)

    offloading.ModuleGroup.offload_ = torch.compiler.disable(offload_)
