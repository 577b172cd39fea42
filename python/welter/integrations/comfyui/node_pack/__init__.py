"""The folder that ComfyUI sees in its `custom_nodes`. It offers the workflows beside this file as templates."""

from welter.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
