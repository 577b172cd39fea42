"""Models named by their repository on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from welter._core import Error

_REPOSITORY_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHTS_IN_OTHER_FORMATS = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.tflite"]
_EXPORTS = ["*.onnx", "*.onnx_data", "onnx/*", "openvino/*", "coreml/*"]


def is_repository_name(source: str | os.PathLike[str]) -> bool:
    """Whether `source` has the form `owner/name` and cannot be a local path, not even a mistyped one."""
    return isinstance(source, str) and bool(_REPOSITORY_NAME.fullmatch(source)) and not Path(source).parent.exists()


def resolve(source: str | os.PathLike[str]) -> Path:
    """A local path as it is, or a repository downloaded to the Hub's cache, less its weights in other formats."""
    if not is_repository_name(source):
        return Path(source)

    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(str(source), ignore_patterns=_WEIGHTS_IN_OTHER_FORMATS + _EXPORTS))
    except Exception as error:  # The Hub's client lets its HTTP library's own exceptions through.
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"{source}: no such file or folder, and downloading it from the Hub failed: {cause}") from error
    if not any(folder.rglob("*.safetensors")):
        raise Error(
            f"{source} has no safetensors weights. To store its other files, fetch them with `hf download` and pack "
            "that folder"
        )
    return folder
