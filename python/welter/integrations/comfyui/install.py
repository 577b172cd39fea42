"""Adding the nodes to a ComfyUI."""

from pathlib import Path

from welter._core import Error

NODE_PACK = Path(__file__).resolve().with_name("node_pack")


def install(comfyui: Path) -> Path:
    """Links the nodes into `custom_nodes`, so that they are upgraded with the package. Returns the link."""
    link = comfyui / "custom_nodes" / "welter"
    if not link.parent.is_dir():
        raise Error(f"{comfyui} has no folder custom_nodes: give the folder that ComfyUI is in")
    if link.is_symlink() and link.readlink().parts[-4:] == NODE_PACK.parts[-4:]:
        link.unlink()  # It may lead to the package in an environment that is gone.
    elif link.is_symlink() or link.exists():
        raise Error(f"{link} exists and is not Welter's link: move it away first")
    link.symlink_to(NODE_PACK)
    return link
