"""The native library, as python/binding/ exposes it. Memory and streams are passed by address."""

import enum
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

_Path: TypeAlias = str | os.PathLike[str]
_Progress: TypeAlias = Callable[[int, int], object] | None
_Result = TypeVar("_Result")

__version__: str
INDEX_TENSOR_NAME: str
MOST_SCRATCH_BYTES: int

class Error(RuntimeError): ...

class Queue:
    def __init__(self, cuda_index: int, stream: int, threads: int) -> None: ...

def built_with_cuda() -> bool: ...

# Bundles

def pack(source: _Path, destination: _Path, only: Sequence[str], threads: int, progress: _Progress) -> str: ...
def unpack(bundle: _Path, destination: _Path, threads: int, progress: _Progress) -> str: ...
def verify(bundle: _Path, against: _Path | None, threads: int, progress: _Progress) -> str: ...
def inspect(path: _Path, threads: int, progress: _Progress) -> str: ...
def printable(text: str) -> str: ...
def max_blob_bytes(dtype: str, shape: list[int]) -> int: ...
def encode_blob(dtype: str, shape: list[int], data: int, blob: int, threads: int) -> int: ...
def decode_blob(blob: int, blob_bytes: int, out: int, out_bytes: int, queue: Queue) -> None: ...

class TensorEntry:
    name: str
    file: str
    dtype: str
    shape: list[int]

class TensorReader:
    def __init__(self, path: _Path) -> None: ...
    def tensors(self) -> list[TensorEntry]: ...
    def read(self, tensor: int, out: int, out_bytes: int, queue: Queue) -> None: ...
    def read_rows(
        self, tensor: int, first_row: int, row_count: int, out: int, out_bytes: int, queue: Queue
    ) -> None: ...

# Matrices

class MatrixInfo:
    words: list[int]
    layout: str
    out_features: int
    in_features: int
    packed_bytes: int
    def __init__(self, words: Sequence[int]) -> None: ...

class PackedView:
    def __init__(self, info: MatrixInfo, data: int) -> None: ...

def encode(
    weights: int,
    out_features: int,
    in_features: int,
    layout: str,
    allocate: Callable[[int], int],
    queue: Queue,
) -> MatrixInfo: ...
def measure(weights: int, out_features: int, in_features: int, layout: str, queue: Queue) -> MatrixInfo: ...
def decode(matrix: PackedView, weights: int, queue: Queue) -> None: ...
def gather_rows(matrix: PackedView, rows: int, row_count: int, out: int, queue: Queue) -> None: ...

# Products

class Pipeline(enum.Enum):
    direct = 0
    full_decode = 1
    exponent_decode = 2
    palette_transcode = 3

class Kernel(enum.Enum):
    wgmma = 0
    mma = 1

class Schedule:
    pipeline: Pipeline
    kernel: Kernel
    tile_tokens: int
    tile_rows: int
    split: int
    stages: int
    activation_stages: int
    multicast: bool
    blocks: int
    pdl: bool
    def __init__(self) -> None: ...

class Product:
    def __init__(self, x: int, y: int, tokens: int, bias: int, x_stride: int, swiglu: bool) -> None: ...

def describe(schedule: Schedule, matrix: MatrixInfo) -> str: ...
def default_schedule(matrix: MatrixInfo, tokens: int, cuda_index: int) -> Schedule: ...
def candidate_schedules(matrix: MatrixInfo, tokens: int, cuda_index: int) -> list[Schedule]: ...
def workspace_bytes(matrix: MatrixInfo, product: Product, schedule: Schedule, queue: Queue) -> int: ...
def multiply(
    matrix: PackedView, product: Product, schedule: Schedule, workspace: int, workspace_bytes: int, queue: Queue
) -> None: ...
def scratch_bytes(matrix: MatrixInfo, pipeline: Pipeline) -> int: ...
def multiply_prepared(
    matrix: PackedView,
    scratch: int,
    scratch_bytes: int,
    product: Product,
    schedule: Schedule,
    workspace: int,
    workspace_bytes: int,
    queue: Queue,
) -> None: ...
def multiply_grouped(
    experts: PackedView, token_ends: int, expert_count: int, product: Product, queue: Queue
) -> None: ...

# Budgets and plans

def parse_bytes(text: str) -> int: ...
def choose_layouts(matrices: Sequence[tuple[int, int, bool]], other_bytes: int, budget_bytes: int) -> list[str]: ...

class Choice:
    schedule: Schedule
    decode_multiprocessors: int
    def __init__(self, schedule: Schedule, decode_multiprocessors: int) -> None: ...

class Plan:
    decodes_ahead: bool
    def __init__(self) -> None: ...
    def __len__(self) -> int: ...
    def find(self, matrix: MatrixInfo, tokens: int, cuda_index: int) -> Choice | None: ...
    def set(self, matrix: MatrixInfo, tokens: int, choice: Choice) -> None: ...

class Upcoming:
    def __init__(self, matrix: PackedView, choice: Choice) -> None: ...

class DecodeAhead:
    def __init__(
        self, order: Sequence[Upcoming], slots: int, slot_bytes: int, queue: Queue, side_stream: int
    ) -> None: ...
    def use(self, matrix: PackedView, product: Callable[[int, int, Schedule], _Result]) -> _Result | None: ...
    def finish(self) -> None: ...

def slot_bytes(order: Sequence[Upcoming]) -> int: ...
def read_plan(path: _Path) -> Plan: ...
def load_plan(cuda_index: int, path: _Path | None, warn: Callable[[str], object]) -> Plan: ...
def candidate_choices(matrix: MatrixInfo, tokens: int, cuda_index: int) -> list[Choice]: ...
def tune(
    steps: Sequence[tuple[int, Sequence[MatrixInfo]]],
    cuda_index: int,
    timer: Callable[[Plan, int], float],
    plan: _Path | None,
    seconds: float,
    scratch_bytes: int,
    progress: Callable[[str], object],
) -> str: ...
