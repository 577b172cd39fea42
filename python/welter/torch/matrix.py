"""The native `Linear`, on tensors. It chooses how a product runs, and this gives it the memory and the stream."""

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from welter import _core
from welter.torch.native import cuda_index, queue_on, scheduler_on

_PROBED_ALIGNMENT_BYTES = 256
LARGER_COUNTS = -1  # In a table of exact schedules, this entry has the order of the largest counts that were checked.

_exact_schedules: dict[object, _core.ExactSchedules] = collections.defaultdict(_core.ExactSchedules)

# A hook is told the matrix and the token count of a product. It may return what is to multiply in the `Linear`'s place.
Hook = Callable[["Matrix", int, _core.Linear], _core.LayerInPass | None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.hooks: list[Hook] = []


_thread = _ThreadState()
_has_noted_fast_order = False


class Matrix:
    """Packed bytes that `device` can read. It holds only their address, since it hangs on their storage."""

    def __init__(
        self, address: int, info: _core.MatrixInfo, device: torch.device, mode: str, transposed: bool = False
    ) -> None:
        """`mode` is a `_core.Mode`, or "auto", which is "exact" where a fused kernel can be and "fast" elsewhere.

        `transposed` says that the BF16 model holds the weight as in_features x out_features.
        """
        self.address, self.info, self.device, self.mode, self.transposed = address, info, device, mode, transposed
        self._rows, self._width = info.out_features, info.in_features
        self._blas_settings: object = None
        self._follows_bf16 = mode == "auto" and follows_bf16(device)
        self._first_mode = "exact" if self._follows_bf16 else "fast" if mode == "auto" else mode
        self._linears: dict[tuple[str, str], _core.Linear] = {}

    @functools.cached_property
    def index(self) -> int:
        return cuda_index(self.device)

    @property
    def follows_plan(self) -> bool:
        return self.mode in ("fast", "auto")

    @functools.cached_property
    def _can_follow_experts(self) -> bool:
        """Whether a grouped product takes scales and an engine's rounding of SwiGLU."""
        return self.index < 0 or (self.info.layout == "palette" and follows_bf16(self.device))

    @property
    def linear(self) -> _core.Linear:
        return self._linear(self._first_mode, "none")

    def _linear(self, mode: str, epilogue: str) -> _core.Linear:
        if (linear := self._linears.get((mode, epilogue))) is None:
            how = _core.Mode[mode], _core.Epilogue[epilogue], self.exact_schedules() if mode == "exact" else None
            linear = self._linears[mode, epilogue] = _core.Linear(
                self.info, self.address, scheduler_on(self.index), *how
            )
        return linear

    def exact_schedules(self) -> _core.ExactSchedules:
        """The table of all matrices for which PyTorch, as it is set now, would choose the same algorithms."""
        settings = blas_settings()
        return _exact_schedules[self.index, self.info.layout, self._rows, self._width, self.transposed, settings]

    def multiply(self, x: Tensor, bias: Tensor | None = None, swiglu: bool = False, rounding: str = "swiglu") -> Tensor:
        """x Wᵀ + bias or, with `swiglu`, silu(gate) * up of its alternating columns.

        `rounding` names the `_core.Epilogue` of that SwiGLU.
        """
        shape, width = x.shape, self._width
        if x.dtype is not torch.bfloat16 or not shape or shape[-1] != width or x.device != self.device:
            self._refuse(x)
        bias_address = 0
        if bias is not None:
            if (bias.dtype, bias.device, bias.shape) != (x.dtype, self.device, (self._rows,)):
                raise RuntimeError(
                    f"the bias must be {self._rows} values of {x.dtype} on {x.device}, "
                    f"not {tuple(bias.shape)} of {bias.dtype} on {bias.device}"
                )
            contiguous_bias = bias.contiguous()
            bias_address = contiguous_bias.data_ptr()
        if self._first_mode == "exact":
            is_irregular = not x.is_contiguous() or x.dim() == 1 or not (bias is None or bias.is_contiguous())
            if is_irregular and self.mode == "exact":
                return self._multiply_in_pytorch(x, bias)
            if self._follows_bf16 and (is_irregular or x.data_ptr() % _PROBED_ALIGNMENT_BYTES):
                # PyTorch most likely adds as it would for a contiguous copy, but no probe has shown that.
                note_fast_order("a strided or unaligned input")
                x = x.clone(memory_format=torch.contiguous_format)
            if (settings := blas_settings()) != self._blas_settings:
                self._linears, self._blas_settings = {}, settings

        tokens = x.numel() // width
        rows, stride = (x, width) if x.is_contiguous() else _as_rows(x, width)
        address, epilogue = rows.data_ptr(), rounding if swiglu else "none"
        linear = self._linear(self._first_mode, epilogue)
        if self._follows_bf16:
            if linear.workspace_bytes(address, tokens, stride, bias_address) is None:
                linear = self._linear(self._mode_for_unknown_order(tokens, bias is not None), epilogue)
        elif self.mode == "auto" and tokens and not _has_noted_fast_order:
            note_fast_order(f"products on {self.device}")
        runner: _core.Linear | _core.LayerInPass = linear
        for hook in _thread.hooks:
            runner = hook(self, tokens, linear) or runner
        needed = runner.workspace_bytes(address, tokens, stride, bias_address)
        if needed is None:
            return self._multiply_in_pytorch(x, bias)

        y = x.new_empty((*shape[:-1], self._rows // 2 if swiglu else self._rows))
        # Only a GPU needs a workspace, and there PyTorch aligns to 512 bytes.
        workspace = x.new_empty((needed + 1) // 2) if needed else None
        room = 0 if workspace is None else workspace.data_ptr()
        index = self.index
        stream, threads = (torch._C._cuda_getCurrentRawStream(index), 0) if index >= 0 else (0, torch.get_num_threads())
        runner.multiply(address, y.data_ptr(), tokens, stride, bias_address, room, needed, stream, threads)
        return y

    def _mode_for_unknown_order(self, tokens: int, has_bias: bool) -> str:
        """cuBLAS cuts sums only to fill the GPU. So once it has stopped, more tokens take plain order too."""
        table = self.exact_schedules()
        if table.find(tokens, has_bias) is None and table.find(LARGER_COUNTS, has_bias) == 1:
            return "batch_invariant"
        if tokens:
            note_fast_order(f"{tokens} tokens times a {self._rows}x{self._width} matrix on {self.device}")
        return "fast"

    def multiply_grouped(
        self,
        x: Tensor,
        token_ends: Tensor,
        swiglu: bool = False,
        sources: Tensor | None = None,
        settled: bool = False,
        unsplit: bool = False,
        scales: Tensor | None = None,
        rounding: str = "swiglu",
    ) -> Tensor:
        """The tokens up to `token_ends[e]` meet expert e. Those past the last end are left unwritten.

        `sources`, `settled`, `unsplit` and `scales` are as in `Routing` of `product.hpp`.
        """
        if x.dtype is not torch.bfloat16 or x.shape[1:] != (self._width,) or x.device != self.device:
            self._refuse(x)
        experts = token_ends.numel()
        if not _is_index(token_ends, x) or experts == 0 or self._rows % experts:
            raise RuntimeError(f"token_ends must be one torch.int32 on {x.device} for each expert of {self._rows} rows")
        if sources is not None and not _is_index(sources, x):
            raise RuntimeError(f"sources must be a vector of torch.int32 on {x.device}")
        settled, token_ends = settled and token_ends.is_contiguous(), token_ends.contiguous()
        sources = None if sources is None else sources.contiguous()
        y = x.new_empty((x if sources is None else sources).shape[0], self._rows // experts // (2 if swiglu else 1))
        if scales is not None and (scales.dtype, scales.device, scales.shape) != (torch.float32, x.device, y.shape[:1]):
            raise RuntimeError(f"scales must be one torch.float32 on {x.device} for each of {len(y)} tokens")
        if self.mode == "auto" and (unsplit or rounding != "swiglu") and not self._can_follow_experts:
            y = self.multiply_grouped(x, token_ends, swiglu, sources, settled)
            return y if scales is None else (y * scales.unsqueeze(1)).to(y.dtype)
        scales = None if scales is None else scales.contiguous()
        if self.mode == "auto" and not (unsplit and x.is_cuda):
            note_fast_order(f"{self.info.layout} experts on {self.device}")
        x, stride = _as_rows(x, self._width)
        if stride % 8 or x.data_ptr() % 16:
            stride = -(-self._width // 8) * 8
            x = x.new_empty(len(x), stride)[:, : self._width].copy_(x)
        routing = token_ends.data_ptr(), experts, 0 if sources is None else sources.data_ptr(), x.shape[0], settled
        order = unsplit, 0 if scales is None else scales.data_ptr()
        linear = self._linear("fast" if self.mode == "auto" else self.mode, rounding if swiglu else "none")
        linear.multiply_grouped(*routing, *order, x.data_ptr(), y.data_ptr(), y.shape[0], stride, queue_on(self.device))
        return y

    def gather_rows(self, rows: Tensor) -> Tensor:
        if rows.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"row indices must be torch.int32 or torch.int64, not {rows.dtype}")
        self._require_device(rows)
        rows = rows.to(torch.int64).contiguous()
        out = rows.new_empty((*rows.shape, self._width), dtype=torch.bfloat16)
        self.linear.gather_rows(rows.data_ptr(), rows.numel(), out.data_ptr(), queue_on(self.device))
        return out

    def decode(self) -> Tensor:
        weight = torch.empty(self._rows, self._width, dtype=torch.bfloat16, device=self.device)
        self.linear.decode(weight.data_ptr(), queue_on(self.device))
        return weight

    def _multiply_in_pytorch(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """An exact product that no kernel of ours adds in PyTorch's order: the BF16 model's own call."""
        weight = self.decode()
        return F.linear(x, weight.t().contiguous().t() if self.transposed else weight, bias).contiguous()

    def _refuse(self, x: Tensor) -> None:
        if x.dtype != torch.bfloat16:
            raise TypeError(
                f"a packed weight takes torch.bfloat16 input, not {x.dtype}: convert the input or use torch.autocast"
            )
        self._require_device(x)
        raise RuntimeError(f"the packed weight has {self._width} input features, but the input is {tuple(x.shape)}")

    def _require_device(self, x: Tensor) -> None:
        if x.device != self.device:
            raise RuntimeError(f"the packed weight is on {self.device} but the input is on {x.device}")


@contextlib.contextmanager
def hooked(hook: Hook) -> Iterator[None]:
    """Calls `hook` before each of this thread's plain products. That is how decoding ahead and the tuner see them."""
    hooks = _thread.hooks
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)


def follows_bf16(device: torch.device) -> bool:
    """Whether `exact="auto"` looks for BF16's orders here. Only Hopper's kernels are known to be fast in those."""
    return device.type == "cuda" and _core.gpu_capability(cuda_index(device)) == 90


def note_fast_order(products: str) -> None:
    """Says, once in a process, that `exact="auto"` has met a product whose BF16 order it does not know."""
    global _has_noted_fast_order
    if not _has_noted_fast_order:
        _has_noted_fast_order = True
        logging.getLogger("welter").warning(
            "Welter has no fused kernel that is known to add in BF16's order for %s. Such products stay fast, so "
            "outputs may differ slightly from BF16's. exact=True rules that out, and exact=False silences this.",
            products,
        )


def _is_index(index: Tensor, x: Tensor) -> bool:
    return index.dtype == torch.int32 and index.dim() == 1 and index.device == x.device


def _as_rows(x: Tensor, width: int) -> tuple[Tensor, int]:
    """`x`, or a copy, with each token's values side by side; and the stride between tokens."""
    x = x.reshape(-1, width)
    return (x, x.stride(0)) if x.stride(1) == 1 and x.stride(0) >= width else (x.contiguous(), width)


def blas_settings() -> tuple[object, ...]:
    return torch._C._get_cublas_allow_bf16_reduced_precision_reduction(), torch._C._get_blas_preferred_backend()
