"""ComfyUI's `ModelPatcher`, which merges LoRAs and moves layers between devices, for a model with packed weights."""

import contextlib
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from torch import Tensor, nn

from welter.integrations.comfyui.layers import CPU, decoded, pack_layer, packed_part, replaced

# Random FP32, FP16 and FP8 weights pack to less than this fraction. Weights that were cast from a narrower type pack to
# much less, but only until a LoRA fills their low bits.
_MERGED_FRACTION = 0.88


class PackedPatcher(comfy.model_patcher.ModelPatcher):
    def model_size(self) -> int:
        """The packed size, with this patcher's LoRAs. ComfyUI would measure it once, and merging can change it."""
        return comfy.model_management.module_size(self.model) + sum(map(self._growth_bytes, self.patches))

    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
        """A weight is packed again as soon as a LoRA is merged into it. ComfyUI's backup of it is packed too."""
        returned = super().patch_weight_to_device(key, *args, **kwargs)
        layer = self.model.get_submodule(key.rpartition(".")[0])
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
        with contextlib.ExitStack() as stack:
            for layer in self.model.modules():
                if packed_part(weight := layer._parameters.get("weight")) is not None:
                    stack.enter_context(replaced(layer, "weight", nn.Parameter(decoded(weight, CPU), False)))
            return super().model_state_dict_for_saving(*args, **kwargs)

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
        is_pending = key in self.patches and key not in self.backup
        packed = packed_part(comfy.utils.get_attr(self.model, key)) if is_pending else None
        if packed is None or packed.dtype == torch.bfloat16:
            return 0
        return max(0, int(_MERGED_FRACTION * _decoded_bytes(packed)) - packed.nbytes)


def _decoded_bytes(packed: Tensor) -> int:
    return packed.numel() * packed.dtype.itemsize
