"""Reads results files. A row that the page only shows stays the JSON that it was, with its figures checked."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from welter import Error

MOST_FILE_BYTES = 256 << 20
BENCH_FORMAT = "welter-bench-1"
CUBLAS = "cuBLAS"
# Beyond this many token counts, a run is a sweep: too many to mark or to list one by one.
FEW_COUNTS = 12

Json = dict[str, Any]
Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Matrix(NamedTuple):
    out_features: int
    in_features: int
    weights: str
    real: bool

    def __str__(self) -> str:
        return f"{self.out_features}×{self.in_features}, {'real' if self.real else 'synthetic'} ({self.weights})"


@dataclass(frozen=True)
class Timing:
    """One product: ours, or cuBLAS's."""

    matrix: Matrix
    tokens: int
    layout: str
    pipeline: str
    pdl: bool
    reused: bool
    is_default: bool
    bits: float
    microseconds: float
    speedup: float | None
    millijoules: float | None

    @property
    def is_compressed(self) -> bool:
        return self.layout.partition(",")[0] not in ("dense", CUBLAS)

    @property
    def name(self) -> str:
        return f"full-decode from {self.layout}" if self.pipeline.startswith("full-decode") else self.pipeline


@dataclass
class Run:
    """What `welter bench` measured on one device, from one file or several."""

    device: str
    baseline: str
    facts: list[Json] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    summaries: list[Json] = field(default_factory=list)  # Of the built-in rule, over a range of token counts.
    failures: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)

    def fastest(self) -> list[Timing]:
        """Of timings that differ only in their schedule, the fastest. Rotating copies only."""
        best: dict[object, Timing] = {}
        for timing in sorted(self.timings, key=lambda timing: -(timing.speedup or 0)):
            if not timing.reused and timing.speedup is not None:
                best.setdefault((timing.matrix, timing.tokens, timing.name, timing.pdl), timing)
        return sorted(best.values(), key=lambda timing: (timing.matrix, timing.tokens, timing.name, timing.pdl))

    def sweeps(self) -> dict[Matrix, list[Timing]]:
        """The built-in rule's timings by rising token count, for each matrix that has many."""
        timings = (it for it in self.timings if it.is_default and not it.reused and it.speedup is not None)
        found = grouped(sorted(timings, key=lambda timing: timing.tokens), lambda timing: timing.matrix)
        return {matrix: rows for matrix, rows in sorted(found.items()) if len({it.tokens for it in rows}) > FEW_COUNTS}


@dataclass
class Results:
    runs: dict[tuple[str, int], Run] = field(default_factory=dict)
    models: list[Json] = field(default_factory=list)
    peers: list[Json] = field(default_factory=list)
    servings: list[Json] = field(default_factory=list)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def read_results(paths: list[Path]) -> Results:
    results = Results()
    for path in paths:
        document, is_whole = _parse(path)
        try:
            if "tensors" in document:
                results.models.append(_model(path, document))
            elif document["run"].get("format") == BENCH_FORMAT:
                _add_run(results, path, document, is_whole)
            elif document["rows"] and all("package" in row for row in document["rows"]):
                results.peers += [_peer(document["run"], row) for row in document["rows"]]
            elif _is_serving(document):
                results.servings.append(_serving(path, document))
            else:
                raise ValueError(f"its format is not {BENCH_FORMAT}")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Error(f"{path} is not the JSON of bench, inspect, serving.py or peers.py: {cause}") from error
    return results


def _parse(path: Path) -> tuple[Json, bool]:
    """The document, and whether it was whole: a benchmark that was killed leaves its rows without their ending."""
    with path.open("rb") as file:
        data = file.read(MOST_FILE_BYTES + 1)
    if len(data) > MOST_FILE_BYTES:
        raise Error(f"{path} is over {MOST_FILE_BYTES >> 20} MiB, the limit for a results file")
    try:
        return json.loads(data), True
    except (ValueError, RecursionError) as error:
        try:
            return json.loads(data[: data.rfind(b"\n") + 1] + b"]}"), False
        except (ValueError, RecursionError):
            raise Error(f"{path} is not JSON: {error}") from error


def _number(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{value!r} stands where a measurement should")
    return float(value)


def _optional(row: Json, key: str) -> float | None:
    return None if row.get(key) is None else _number(row[key])


def _figures(row: Json, *required: str, optional: Iterable[str] = ()) -> Json:
    return {key: _number(row[key]) for key in required} | {key: _optional(row, key) for key in optional}


def _add_run(results: Results, path: Path, document: Json, is_whole: bool) -> None:
    facts = document["run"]
    if facts.get("control") == "cutlass":
        raise Error(f"{path} compares with CUTLASS, and a report compares with cuBLAS: run without --cutlass")
    on_gpu = "cublas" in facts
    threads = 0 if on_gpu else int(facts["threads"])
    device = str(facts["device"]) + ("" if on_gpu else f" with {threads} thread{'' if threads == 1 else 's'}")
    baseline = CUBLAS if on_gpu else "Welter's uncompressed product"
    run = results.runs.setdefault((device, threads), Run(device, baseline))
    run.facts.append({"file": path.name} | facts)
    if not is_whole:
        run.unfinished.append(path.name)
    for row in document["rows"]:
        matrix = _matrix(row)
        if "failure" in row:
            what = " ".join(str(row[key]) for key in ("subject", "pipeline", "layout") if key in row)
            run.failures.append(f"{matrix}, {what}: {row['failure']}")
        elif row["subject"] in ("product", "cublas") and "microseconds" in row:
            run.timings.append(_timing(matrix, row, "speedup_over_cublas" if on_gpu else "speedup_over_dense"))
    run.summaries += map(_summary, document.get("summary", []))


def _matrix(row: Json) -> Matrix:
    return Matrix(int(row["out_features"]), int(row["in_features"]), str(row["weights"]), bool(row["real"]))


def _with_mode(row: Json, key: str) -> str:
    """Another mode is a series of its own."""
    return str(row[key]) if row.get("mode", "fast") == "fast" else f"{row[key]}, {row['mode']}"


def _summary(row: Json) -> Json:
    """It has no figures if a check failed."""
    figures = _figures(row, optional=("geometric_mean_speedup", "worst_speedup", "worst_tokens"))
    tokens = "–".join(dict.fromkeys(str(int(row[key])) for key in ("first_tokens", "last_tokens")))
    return figures | {"matrix": _matrix(row), "layout": _with_mode(row, "layout"), "pdl": row["pdl"], "tokens": tokens}


def _timing(matrix: Matrix, row: Json, speedup_key: str) -> Timing:
    is_ours = row["subject"] == "product"
    if int(row["tokens"]) < 1:
        raise ValueError(f"a row has {row['tokens']} tokens")
    return Timing(
        matrix=matrix,
        tokens=int(row["tokens"]),
        layout=_with_mode(row, "layout") if is_ours else CUBLAS,
        pipeline=_with_mode(row, "pipeline") if is_ours else CUBLAS,
        pdl=bool(row.get("pdl")),
        reused=row["copies"] == 1,
        is_default=bool(row.get("default")),
        bits=_number(row["bits_per_weight"]) if is_ours else 16,
        microseconds=_number(row["microseconds"]),
        speedup=_optional(row, speedup_key) if is_ours else 1,
        millijoules=_optional(row, "millijoules"),
    )


def _model(path: Path, document: Json) -> Json:
    """What `welter inspect` found."""
    tensors = list(map(_tensor, document["tensors"]))
    return _figures(document, "original_bytes", "stored_bytes") | {"source": path.name, "tensors": tensors}


def _tensor(entry: Json) -> Json:
    layouts = entry.get("resident", {}).get("layouts", {})
    bits = {"stored": _optional(entry, "stored_bits")} | {name: _number(it["bits"]) for name, it in layouts.items()}
    histogram = entry.get("exponents", {"first": 0, "counts": []})
    return _figures(entry, "original_bytes") | {
        "name": str(entry["name"]),
        "dtype": str(entry["dtype"]),
        "shape": "×".join(map(str, entry["shape"])),
        "bits": {name: value for name, value in bits.items() if value is not None},
        "exponents": dict(enumerate(map(_number, histogram["counts"]), int(histogram["first"]))),
    }


def _is_serving(document: Json) -> bool:
    """By its command too, since no row has a load if no server started."""
    command = document["run"].get("command") or [""]
    return Path(command[0]).name == "serving.py" or any("concurrency" in row for row in document["rows"])


def _serving(path: Path, document: Json) -> Json:
    """What the serving benchmark measured. A load is a server under a number of concurrent requests, or of None."""
    loads = [
        _figures(row, "tokens_per_second", "first_token_ms", "between_tokens_ms", optional=("speedup", "cache_tokens"))
        | {"model": str(row["model"]), "concurrency": None if row["concurrency"] is None else int(row["concurrency"])}
        for row in document["rows"]
        if "error" not in row
    ]
    failures = [f"{row['model']}: {row['error']}" for row in document["rows"] if "error" in row]
    loads.sort(key=lambda load: load["concurrency"] or math.inf)
    return {"source": path.name, "device": document["run"]["device"], "loads": loads, "failures": failures}


def _peer(run: Json, row: Json) -> Json:
    return _figures(row, optional=("bits_per_weight", "microseconds", "gigabytes_per_second", "speedup_over_torch")) | {
        "device": run["device"],
        "codec": f"{row.get('codec', row['package'])} {row.get('version', '')}",
        "shape": f"{row['out_features']}×{row['in_features']}",
        "subject": row.get("failure") or (f"product of {row['tokens']}" if "tokens" in row else row["subject"]),
    }
