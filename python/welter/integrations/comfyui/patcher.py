"""ComfyUI's `ModelPatcher`, which merges LoRAs and moves layers between devices, for a model with packed weights."""

import contextlib
import math
import uuid
from typing import Any, NamedTuple

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from torch import Tensor, nn

from welter.integrations.comfyui.layers import CPU, copied, decoded, pack_layer, packed_part, replaced
from welter.integrations.comfyui.rounding import Unmerged, merge_at_first_use, unmerged_of

# Random FP32, FP16 and FP8 weights pack to less than this fraction. Weights that were cast from a narrower type pack to
# much less, but only until a LoRA fills their low bits.
_MERGED_FRACTION = 0.88


class _Backup(NamedTuple):
    weight: Tensor
    inplace_update: bool = False


class PackedPatcher(comfy.model_patcher.ModelPatcher):
    _is_classic = False  # A node has asked for a model without dynamic VRAM.

    def clone(self, disable_dynamic: bool = False, *args: Any, **kwargs: Any) -> Any:
        clone = super().clone(disable_dynamic, *args, **kwargs)
        clone._is_classic = self._is_classic or disable_dynamic
        return clone

    def load(self, *args: Any, **kwargs: Any) -> None:
        for layer in self.model.modules():
            if hasattr(layer, "welter_file_dtype"):
                layer.welter_declines_fp8 = self._rounds_dynamically and layer.welter_file_dtype != torch.float8_e4m3fn
        super().load(*args, **kwargs)

    def partially_load(self, device_to: Any, extra_memory: float = 0, force_patch_weights: bool = False) -> Any:
        """Where ComfyUI would load a second model without dynamic VRAM, this one merges its LoRAs again."""
        is_classic = self._is_classic or self.hook_patches or force_patch_weights
        is_dynamic = hasattr(self.model, "welter_has_dynamic_layers") and not is_classic
        if is_dynamic != self._rounds_dynamically and self.model.current_weight_patches_uuid is not None:
            self.model.current_weight_patches_uuid = uuid.uuid4()
        self.model.welter_rounds_dynamically = is_dynamic
        return super().partially_load(device_to, extra_memory, force_patch_weights)

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        freed_bytes = super().partially_unload(*args, **kwargs)
        self._forget_restored()
        return freed_bytes

    def unpatch_model(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_model(*args, **kwargs)
        self._forget_restored()

    def model_size(self) -> int:
        """The packed size, with this patcher's LoRAs. ComfyUI would measure it once, and merging can change it."""
        return comfy.model_management.module_size(self.model) + sum(map(self._growth_bytes, self.patches))

    def patch_weight_to_device(self, key: str, device_to: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A weight is packed again as soon as a LoRA is merged into it. ComfyUI's backup of it is packed too."""
        path, _, name = key.rpartition(".")
        layer = self.model.get_submodule(path)
        if device_to is not None and not kwargs.get("return_weight") and self._merges_at_first_use(key):
            weight = getattr(layer, name)
            self.backup.setdefault(key, _Backup(weight.to(device=self.offload_device)))
            setattr(layer, name, nn.Parameter(copied(weight, device_to), requires_grad=False))
            return merge_at_first_use(layer, name, Unmerged(key, comfy.model_patcher.LowVramPatch(key, self.patches)))
        returned = super().patch_weight_to_device(key, device_to, *args, **kwargs)
        if hasattr(layer, "welter_options"):
            pack_layer(layer, layer.welter_options)
        # Only a caller that saves the model uses the result, and it asks for that by name.
        is_wanted = kwargs.get("return_weight") and packed_part(returned) is not None
        return decoded(returned, CPU) if is_wanted else returned

    def pin_weight_to_device(self, key: str) -> None:
        """An offloaded weight's packed bytes are pinned, within ComfyUI's limit."""
        packed = packed_part(comfy.utils.get_attr(self.model, key))
        if packed is None:
            super().pin_weight_to_device(key)
        elif comfy.model_management.pin_memory(memory := packed._storage.packed):
            self.unpin_weight(key)
            self.pinned.add(key)
            self._pinned_bytes[key] = memory

    def unpin_weight(self, key: str) -> None:
        if key in self._pinned_bytes:
            self.pinned.discard(key)
            comfy.model_management.unpin_memory(self._pinned_bytes.pop(key))
        super().unpin_weight(key)

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        """Saving reads the weights' memory, so it gets them decoded, and on the host."""
        if any(map(self._merges_at_first_use, self.backup)):
            # Some LoRAs may not be merged yet. ComfyUI merges those of an offloaded weight as it saves it.
            self.partially_unload(self.offload_device, math.inf)
        with contextlib.ExitStack() as stack:
            for layer in self.model.modules():
                if packed_part(weight := layer._parameters.get("weight")) is not None:
                    stack.enter_context(replaced(layer, "weight", nn.Parameter(decoded(weight, CPU), False)))
            return super().model_state_dict_for_saving(*args, **kwargs)

    @property
    def _rounds_dynamically(self) -> bool:
        """How the model that all clones share was last loaded."""
        return getattr(self.model, "welter_rounds_dynamically", False)

    def _merges_at_first_use(self, key: str) -> bool:
        """Dynamic VRAM does so unless a LoRA changes the shape of the layer."""
        path = key.rpartition(".")[0]
        layer = self.model.get_submodule(path)
        if not (self._rounds_dynamically and getattr(layer, "welter_is_dynamic", False)):
            return False
        patched = {
            f"{path}.{own}": getattr(layer, own) for own in ("weight", "bias") if f"{path}.{own}" in self.patches
        }
        return key in patched and all(
            comfy.lora.calculate_shape(self.patches[each], weight, each) == weight.shape
            for each, weight in patched.items()
        )

    def _forget_restored(self) -> None:
        """ComfyUI takes a LoRA out by putting the backup back."""
        for unmerged in map(unmerged_of, self.model.modules()):
            for name in [name for name, each in unmerged.items() if each.key not in self.backup]:
                del unmerged[name]

    @property
    def _pinned_bytes(self) -> dict[str, Tensor]:
        """Shared by all clones. It keeps bytes alive while they are pinned, since a write moves a packed weight."""
        return self.model.__dict__.setdefault("welter_pinned_bytes", {})

    def _load_list(self, *args: Any, **kwargs: Any) -> Any:
        """For each layer, the memory that it needs to run while it is offloaded, and to be loaded."""
        entries = []
        for offloaded_bytes, loaded_bytes, name, layer, weights in super()._load_list(*args, **kwargs):
            if (packed := packed_part(weights.get("weight"))) is not None:
                offloaded_bytes += _decoded_bytes(packed)
                loaded_bytes += self._growth_bytes(f"{name}.weight")
            entries.append((offloaded_bytes, loaded_bytes, name, layer, weights))
        return entries

    def _growth_bytes(self, key: str) -> int:
        """How much a weight may grow when the LoRAs that it still lacks are merged. BF16's low bits are never coded."""
        path, _, name = key.rpartition(".")
        is_pending = key in self.patches and (
            key not in self.backup or name in unmerged_of(self.model.get_submodule(path))
        )
        packed = packed_part(comfy.utils.get_attr(self.model, key)) if is_pending else None
        if packed is None or packed.dtype == torch.bfloat16:
            return 0
        return max(0, int(_MERGED_FRACTION * _decoded_bytes(packed)) - packed.nbytes)


def _decoded_bytes(packed: Tensor) -> int:
    return packed.numel() * packed.dtype.itemsize
