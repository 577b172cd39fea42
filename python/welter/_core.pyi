"""The native library, as python/binding/ exposes it. Memory and streams are passed by address."""

import builtins
import enum
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

_Path: TypeAlias = str | os.PathLike[str]
_Progress: TypeAlias = Callable[[int, int], object] | None

__version__: str
INDEX_TENSOR_NAME: str
LAYOUTS: list[str]
MOST_SCRATCH_BYTES: int
MERGE_GROUPS: list[tuple[list[str], bool]]

class Error(RuntimeError): ...

class Queue:
    def __init__(self, cuda_index: int, stream: int, threads: int) -> None: ...

def built_with_cuda() -> bool: ...
def gpu_name(cuda_index: int) -> str: ...
def gpu_capability(cuda_index: int) -> int: ...
def set_lender(lend: Callable[[int, int], tuple[int, object]]) -> None: ...

# Bundles

def pack(
    source: _Path,
    destination: _Path | None,
    only: Sequence[str],
    bases: Sequence[_Path],
    source_bases: Sequence[_Path],
    share: bool,
    threads: int,
    progress: _Progress,
) -> str: ...
def unpack(
    bundle: _Path,
    destination: _Path | None,
    only: Sequence[str],
    bases: Sequence[_Path],
    salvage: bool,
    threads: int,
    progress: _Progress,
) -> str: ...
def save_files(
    staged: _Path, folder: _Path, removed: Sequence[str], pack: bool, bases: Sequence[_Path], threads: int
) -> str: ...
def verify(bundle: _Path, against: _Path | None, bases: Sequence[_Path], threads: int, progress: _Progress) -> str: ...
def update(bundle: _Path, threads: int, progress: _Progress) -> str: ...
def inspect(path: _Path, bases: Sequence[_Path], values: bool, threads: int, progress: _Progress) -> str: ...
def is_bundle(path: _Path) -> bool: ...
def is_packed_file(path: _Path) -> bool: ...
def finish_killed_saves(path: _Path) -> None: ...
def base_places(bundle: _Path) -> list[Path]: ...
def printable(text: str) -> str: ...
def max_blob_bytes(dtype: str, shape: list[int]) -> int: ...
def encode_blob(dtype: str, shape: list[int], data: int, blob: int, threads: int) -> int: ...
def decode_blob(blob: int, blob_bytes: int, out: int, out_bytes: int, queue: Queue) -> None: ...

class TensorEntry:
    name: str
    file: str
    path: int
    is_blob: bool
    dtype: str
    shape: list[int]

class TensorReader:
    def __init__(self, path: _Path) -> None: ...
    @staticmethod
    def of_all(paths: Sequence[_Path]) -> TensorReader: ...
    def open_bases(self, bases: Sequence[_Path]) -> None: ...
    def needed_files(self) -> list[Path]: ...
    def omissions(self) -> list[str]: ...
    def tensors(self) -> list[TensorEntry]: ...
    def read(self, tensor: int, out: int, out_bytes: int, queue: Queue) -> None: ...
    def read_together(self, tensors: Sequence[int], out: int, out_bytes: int, queue: Queue) -> None: ...
    def read_rows(
        self, tensor: int, first_row: int, row_count: int, out: int, out_bytes: int, queue: Queue
    ) -> None: ...

# Matrices

class MatrixInfo:
    layout: str
    out_features: int
    in_features: int
    packed_bytes: int
    max_tile_bytes: int
    is_worth_packing: bool

def encode(
    weights: int,
    out_features: int,
    in_features: int,
    layout: str,
    allocate: Callable[[int], int],
    queue: Queue,
) -> MatrixInfo: ...
def measure(weights: int, out_features: int, in_features: int, layout: str, queue: Queue) -> MatrixInfo: ...
def place_parts(heights: Sequence[int], interleaved: bool) -> list[tuple[int, int, int]]: ...

# Products

class Pipeline(enum.Enum):
    direct = 0
    full_decode = 1
    exponent_decode = 2
    palette_transcode = 3

class Schedule:
    pipeline: Pipeline

def describe(schedule: Schedule, matrix: MatrixInfo) -> str: ...
def scratch_bytes(matrix: MatrixInfo, pipeline: Pipeline) -> int: ...

class Mode(enum.Enum):
    fast = 0
    exact = 1
    batch_invariant = 2

class Epilogue(enum.Enum):
    none = 0
    swiglu = 1
    swiglu_eager = 2
    swiglu_compiled = 3

class Scheduler:
    plan: Plan
    def __init__(self, cuda_index: int) -> None: ...

class ExactSchedules:
    def set(self, tokens: int, has_bias: bool, parts: int) -> None: ...
    def find(self, tokens: int, has_bias: bool) -> int | None: ...

class _Multiplier:
    def workspace_bytes(self, x: int, tokens: int, x_stride: int, bias: int) -> int | None:
        """None for an exact product that no kernel adds in PyTorch's order."""
    def multiply(
        self,
        x: int,
        y: int,
        tokens: int,
        x_stride: int,
        bias: int,
        workspace: int,
        workspace_bytes: int,
        stream: int,
        threads: int,
    ) -> None: ...

class Linear(_Multiplier):
    def __init__(
        self,
        info: MatrixInfo,
        data: int,
        scheduler: Scheduler,
        mode: Mode,
        epilogue: Epilogue,
        exact: ExactSchedules | None,
    ) -> None: ...
    def schedule(self, tokens: int, has_bias: bool = False) -> Schedule: ...
    def ahead(self, tokens: int) -> Choice | None: ...
    def multiply_grouped(
        self,
        token_ends: int,
        experts: int,
        sources: int,
        source_tokens: int,
        is_settled: bool,
        is_unsplit: bool,
        scales: int,
        x: int,
        y: int,
        tokens: int,
        x_stride: int,
        queue: Queue,
    ) -> None: ...
    def gather_rows(self, rows: int, row_count: int, out: int, queue: Queue) -> None: ...
    def decode(self, weights: int, queue: Queue) -> None: ...

MOST_NORM_WIDTH: int

def add_rms_norm(
    x: int, residual: int, weight: int, y: int, sum: int, tokens: int, width: int, epsilon: float, queue: Queue
) -> None: ...
def sort_choices(
    choices: int,
    tokens: int,
    top_k: int,
    token_ends: int,
    experts: int,
    places: int,
    sources: int,
    weights: int,
    scales: int,
    queue: Queue,
) -> None: ...
def spread_tokens(places: int, tokens: int, top_k: int, width: int, x: int, rows: int, queue: Queue) -> None: ...
def combine_rows(
    places: int, tokens: int, top_k: int, width: int, rows: int, weights: int, y: int, queue: Queue
) -> None: ...
def is_launched_alike(captured: MatrixInfo, matrix: MatrixInfo) -> bool: ...
def successor(held: MatrixInfo, next: MatrixInfo) -> MatrixInfo: ...

class LayerInPass(_Multiplier): ...

class Pass:
    def __init__(
        self, order: Sequence[Linear], tokens: int, slots: int, slot_bytes: int, queue: Queue, side_stream: int
    ) -> None: ...
    @staticmethod
    def slot_bytes(order: Sequence[Linear], tokens: int, room_bytes: int) -> int: ...
    def layer(self, linear: Linear) -> LayerInPass: ...
    def finish(self) -> None: ...

# Budgets and plans

def parse_bytes(text: str) -> int: ...
def choose_layouts(matrices: Sequence[tuple[int, int, bool]], other_bytes: int, budget_bytes: int) -> list[str]: ...

class Choice:
    schedule: Schedule
    decode_multiprocessors: int
    def __init__(self, schedule: Schedule, decode_multiprocessors: int) -> None: ...

class Plan:
    decodes_ahead: bool
    shapes: builtins.set[str]  # Those that have an entry, as in "palette 4096x4096".
    def __init__(self) -> None: ...
    def __len__(self) -> int: ...
    def set(self, matrix: MatrixInfo, tokens: int, choice: Choice) -> None: ...

def slot_reserve_bytes(weights: int) -> int: ...
def cache_folder() -> Path: ...
def cached_plan_path(gpu_name: str) -> Path: ...
def driver_version() -> int: ...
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

class StoredInfo:
    layout: str
    original_bytes: int
    packed_bytes: int
    is_worth_packing: bool

def encode_stored(
    values: int, size_bytes: int, value_bytes: int, allocate: Callable[[int], int], queue: Queue
) -> StoredInfo: ...
def decode_stored(info: StoredInfo, packed: int, out: int, queue: Queue) -> None: ...
def host_room_bytes() -> int: ...
def copying_ring_bytes(matrices: Sequence[tuple[int, int, bool, bool, bool]]) -> int: ...
def choose_streamed(
    matrices: Sequence[tuple[int, int, bool, bool, bool]], other_bytes: int, budget_bytes: int
) -> tuple[list[bool], int]: ...

class Streamer:
    def __init__(self, ring: int, ring_bytes: int, cuda_index: int) -> None: ...

class StreamedWeight:
    slot_bytes: int
    def __init__(self, streamer: Streamer, data: int, size_bytes: int, queue: Queue, owners: object) -> None: ...
    def take(self, queue: Queue) -> int: ...
    def release(self, queue: Queue) -> None: ...
    def fill(self, slot: int, queue: Queue) -> None: ...

KV_PAGE_TOKENS: int
KV_LATENT_SIZE: int
KV_HEAD_SIZES: list[tuple[int, int]]

def kv_page_bytes(heads: int, head_size: int, value_size: int = 0) -> int: ...
def kv_page_sheets(heads: int, head_size: int) -> int: ...
def kv_overflow_bytes(head_size: int) -> int: ...
def kv_pool_bytes(head_size: int, entries: int) -> int: ...

class KvTokens:
    def __init__(
        self, keys: int, values: int, slots: int, count: int, key_stride: int = 0, value_stride: int = 0
    ) -> None: ...

class KvAttention:
    def __init__(
        self,
        queries: int,
        out: int,
        query_heads: int,
        sequences: int,
        block_table: int,
        table_pages: int,
        lengths: int,
        query_tokens: int,
        scale: float,
        window: int,
        splits: int = 0,
        query_starts: int = 0,
        query_stride: int = 0,
        soft_cap: float = 0,
        sinks: int = 0,
    ) -> None: ...

class KvCache:
    def __init__(
        self,
        pages: int,
        pages_bytes: int,
        pool: int,
        pool_bytes: int,
        heads: int,
        head_size: int,
        layer: int = 0,
        hides_losses: bool = False,
        value_size: int = 0,
        spill: int = 0,
        spill_bytes: int = 0,
        spill_counts: int = 0,
    ) -> None: ...
    def pool_status(self, queue: Queue) -> tuple[int, int, int]: ...
    def append(self, tokens: KvTokens, queue: Queue) -> None: ...
    def copy_pages(self, sources: int, targets: int, count: int, queue: Queue) -> None: ...
    def find_overflows(self, pages: int, count: int, found: int, queue: Queue) -> None: ...
    def save_overflows(self, pages: int, count: int, places: int, saved: int, queue: Queue) -> None: ...
    def restore_overflows(self, pages: int, count: int, places: int, saved: int, queue: Queue) -> None: ...
    def sweep_pool(self, queue: Queue) -> None: ...
    def read_pages(self, pages: int, count: int, keys: int, values: int, queue: Queue) -> None: ...
    def workspace_bytes(self, attention: KvAttention, cuda_index: int) -> int: ...
    def attend(
        self,
        attention: KvAttention,
        workspace: int,
        workspace_bytes: int,
        queue: Queue,
        appended: KvTokens | None = None,
    ) -> None: ...
