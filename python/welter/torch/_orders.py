"""Keeping the orders of PyTorch's sums in the user's cache folder, so that a later start need not search again."""

import contextlib
import ctypes
import hashlib
import json
import logging
import os
import re
import uuid
from pathlib import Path

import torch

from welter import _core
from welter.torch.matrix import Matrix, blas_settings

logger = logging.getLogger("welter")

# Each of these can change cuBLAS's workspace, the SMs that it counts on, or the function that PyTorch calls.
_VARIABLES = ("CUBLAS", "TORCH_CUBLAS", "TORCH_BLAS", "DISABLE_ADDMM", "PYTORCH_TUNABLEOP", "CUDA_MPS_ACTIVE")
_MOST_FILE_BYTES = 1 << 16
_DIGITS = "0123456789abcdefg"


class KeptOrders:
    """The file for one kind of matrix. It has a digit for each token count from 1 on: the parts of a sum, or 0.

    Digits above nine are letters. The file is named after all that decides the orders, and its checksum covers that
    too. Anything else in its place counts as no file.
    """

    def __init__(self, matrix: Matrix, has_bias: bool, counts: int) -> None:
        info, self._counts = matrix.info, counts
        shape = f"{info.layout}-{info.out_features}x{info.in_features}"
        self._key = json.dumps([shape, matrix.transposed, has_bias, counts, _machine(matrix.index)])
        self._name = f"{shape}-{_digest(self._key)[:16]}.txt"

    def read(self) -> dict[int, int]:
        """The parts by token count. It is empty if none are kept."""
        try:
            path = self._path()
            is_plausible = path.is_file() and path.stat().st_size <= _MOST_FILE_BYTES
            text = path.read_text(errors="replace") if is_plausible else ""
        except (OSError, _core.Error):
            return {}
        digits = text.partition("\n")[0]
        if not re.fullmatch(f"[{_DIGITS}]{{{self._counts}}}", digits) or text != self._text(digits):
            return {}
        return dict(enumerate(map(_DIGITS.index, digits), start=1))

    def write(self, parts: dict[int, int]) -> None:
        """Replaces the file whole, so several processes may write it at once. A failure only costs the next start."""
        temporary = None
        try:
            path = self._path()
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
            temporary.write_text(self._text("".join(_DIGITS[parts[tokens + 1]] for tokens in range(self._counts))))
            temporary.replace(path)
        except (OSError, _core.Error) as error:
            logger.info("Welter cannot keep the orders of cuBLAS's sums, so each start finds them again: %s", error)
            if temporary is not None:
                with contextlib.suppress(OSError):
                    temporary.unlink()

    def _text(self, digits: str) -> str:
        return f"{digits}\n{self._key}\n{_digest(digits + self._key)}\n"

    def _path(self) -> Path:
        return _core.cache_folder() / "orders" / self._name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _machine(cuda_index: int) -> dict[str, object]:
    found: dict[str, object] = {
        "welter": _core.__version__,
        "torch": [torch.__version__, torch.version.git_version],
        "settings": repr(blas_settings()),
        "variables": sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)),
    }
    if cuda_index >= 0:
        found["gpu"] = [_core.gpu_name(cuda_index), torch.cuda.get_device_properties(cuda_index).multi_processor_count]
        found["cuda"] = [_core.driver_version(), _cublas_version(), torch.cuda.tunable.is_enabled()]
    return found


def _cublas_version() -> int | None:
    """That of the library which PyTorch has loaded. A PyTorch that has it built in is known by its own version."""
    name = f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD | os.RTLD_LAZY).cublasLtGetVersion()
    except OSError:
        return None
