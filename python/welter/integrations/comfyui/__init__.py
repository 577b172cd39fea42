"""Loader nodes for ComfyUI. `install` and `layers` work without it, and the other modules run inside it."""
