"""Weights that torch.distributed splits over processes. Such a weight is a `DTensor` whose local part is packed."""

from typing import Any

from torch import Tensor, nn

from welter import _core


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh")  # Importing `DTensor` would cost every other user a second.


def local_part(weight: Any) -> Any:
    """What this process holds of `weight`."""
    return weight._local_tensor if is_sharded(weight) else weight


def sharded_like(part: Tensor, sharded: Any) -> nn.Parameter:
    """A parameter that is split as `sharded` is, and of which this process holds `part`."""
    geometry = {"shape": sharded.shape, "stride": sharded.stride()}
    whole = sharded.from_local(part.detach(), sharded.device_mesh, sharded.placements, run_check=False, **geometry)
    return nn.Parameter(whole, part.requires_grad)


def check_sharding(model: nn.Module, options: Any) -> None:
    """Refuses what does not work in `model` as it is sharded, or as transformers is about to shard it."""
    planned = getattr(getattr(model, "config", None), "distributed_config", None)
    has_fsdp, has_tp = ((getattr(planned, size, None) or 1) > 1 for size in ("fsdp_size", "tp_size"))
    if has_fsdp or any(hasattr(module, "_get_fsdp_state") for module in model.modules()):
        raise _core.Error("FSDP gathers weights as BF16, so they cannot be packed: use tensor parallelism")
    if not (has_tp or any(map(is_sharded, model.parameters()))):
        return
    if options.merge:
        raise ValueError("tensor parallelism rules out merge=True: each projection has hooks of its own")
    if options.memory is not None:
        raise ValueError("tensor parallelism rules out memory=, which measures whole matrices: choose a layout instead")
    if options.decode_ahead:
        raise ValueError("tensor parallelism rules out decode_ahead=True, which is tuned without collectives")
