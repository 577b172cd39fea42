import base64
import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from itertools import combinations

import pytest
import torch
from safetensors.torch import save_file

import welter
from welter import cli
from welter.report._results import read_results
from welter.report._verdict import judge, judge_serving

HOSTILE = '</td><script>alert("$x^$")</script> 層'


@pytest.fixture
def report(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["welter", "report", *map(str, arguments)])
        return cli.main(), capsys.readouterr().err

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def product(tokens, speedup, out_features=64, **changes):
    matrix = {"weights": "gaussian", "real": False, "out_features": out_features, "in_features": 64, "copies": 5}
    ours = {"subject": "product", "layout": "palette", "pipeline": "direct-palette", "bits_per_weight": 12}
    return matrix | ours | {"tokens": tokens, "microseconds": 10 / speedup, "speedup_over_cublas": speedup} | changes


def write_results(path, rows):
    """A made-up run on a GPU, laid out as `welter bench` writes it."""
    run = json.dumps({"format": "welter-bench-1", "device": "Test GPU", "cublas": "13"})
    path.write_text(f'{{"run":{run},"rows":[\n' + "\n,".join(map(json.dumps, rows)) + "\n]}\n")
    return path


def verdict_of(path):
    (run,) = read_results([path]).runs.values()
    return judge(run)


def test_real_results_make_one_page_in_which_names_stay_text(tmp_path, report):
    model = tmp_path / "model.safetensors"
    save_file({HOSTILE: torch.randn(128, 128).bfloat16(), "empty": torch.zeros(0), "ids": torch.arange(3)}, model)
    (tmp_path / "model.json").write_text(json.dumps(welter.inspect(model)))
    bench = [cli.NATIVE_PROGRAM, "bench", model, "--device", "cpu", "--tokens", "1", "--output", tmp_path / "run.json"]
    subprocess.run(bench, check=True, capture_output=True)

    assert report(tmp_path / "run.json", tmp_path / "model.json") == (0, "")
    page = Page(tmp_path / "run.html")
    assert "script" not in page.tags and f"real ({HOSTILE})" in page.text and f"{HOSTILE}BF16" in page.text
    assert len(page.sources) == 4 and all(source.startswith("data:image/svg+xml") for source in page.sources)
    assert "Absent" in page.text

    status, errors = report(tmp_path / "run.json")
    assert status == 1 and "already exists" in errors and Page(tmp_path / "run.html").text == page.text


@pytest.mark.parametrize(
    ("rows", "headline"),
    [
        ([product(1, 1.3), product(8, 1.2)], "pays: it is faster on every"),
        ([product(1, 1.3), product(8, 1.2), product(8, 0.9, out_features=128), product(64, 1.1)], "up to 1 token:"),
        ([product(1, 0.5), product(1, 1.3, pipeline="full-decode"), product(8, 1.01)], "up to 1 token:"),
        ([product(1, 0.9), product(8, 1.2)], "1 of the 2 cases"),
        ([product(1, 0.9), product(1, 1.3, pdl=True), product(1, 2, copies=1)], "does not pay"),
        ([product(1, 0.9), product(1, 1.1, layout="dense", pipeline="direct-dense")], "does not pay"),
        ([product(1, 1.3), product(8, 1.3, failure="wrong outputs")], "No verdict: 1 of"),
        ([product(1, 1.3, subject="candidate")], "No verdict"),
    ],
)
def test_verdict_counts_only_checked_plain_launches_of_compressed_weights(tmp_path, rows, headline):
    assert headline in verdict_of(write_results(tmp_path / "run.json", rows)).headline


def test_energy_is_charted_and_compared_with_cublas(tmp_path, report):
    rows = [product(1, 1, subject="cublas", millijoules=20), product(1, 1.3, millijoules=17, pipeline=HOSTILE)]
    assert report(write_results(tmp_path / "run.json", rows)) == (0, "")
    page = Page(tmp_path / "run.html")
    assert "Energy against cuBLAS: 0.85×" in page.text and "Absent" not in page.text


def test_a_sweep_is_one_line_for_each_layout_with_its_valley_marked(tmp_path, report):
    rows = [product(tokens, 0.61 if tokens == 272 else 1.3, default=True) for tokens in range(16, 1025, 16)]
    rows[-1]["pipeline"] = "full-decode"
    others = [product(16, 1.4, default=True, pdl=True), product(16, 0.4, default=True, mode="batch-invariant")]
    path = write_results(tmp_path / "run.json", [*rows, *others])
    summary = {"pdl": False, "first_tokens": 16, "last_tokens": 1024, "worst_speedup": 0.61, "worst_tokens": 272}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"summary": [rows[0] | summary]}))
    assert report(path) == (0, "")
    page = Page(tmp_path / "run.html")
    assert "1.30× at 80 to 256 tokens; 0.61–1.30× at 272 to 1024 tokens" in page.text
    assert "16–1024" in page.text and "0.61272" in page.text and "Speed against tokens" not in page.text
    chart = base64.b64decode(page.sources[0].partition(",")[2]).decode()
    assert "palette: worst 0.61× at 272" in chart and "palette, batch-invariant" in chart
    assert "with PDL" in chart and "full-decode" not in chart


def write_serving(path, loads, *failures):
    """Made-up servers, laid out as serving.py writes them. A load is a model, its concurrency and its speed-up."""
    rows = [
        {"model": model, "concurrency": level, "tokens_per_second": 1000 * speedup, "speedup": speedup}
        | {"first_token_ms": 20, "between_tokens_ms": 5, "cache_tokens": 400 if model == "bf16" else 500}
        for model, level, speedup in loads
    ]
    run = {"command": ["python/benchmarks/serving.py"], "device": "Test GPU"}
    path.write_text(json.dumps({"run": run, "rows": [*rows, *failures]}))
    return path


def test_serving_results_are_charted_by_load_with_their_losses_and_failures(tmp_path, report):
    loads = [("bf16", None, 1), ("bf16", 8, 1), ("palette", None, 0.97), ("palette", 8, 1.3), (HOSTILE, 8, 1)]
    path = write_serving(tmp_path / "serving.json", loads, {"model": "x", "error": "no start"})
    assert report(path) == (0, "")
    page = Page(tmp_path / "serving.html")
    assert len(page.sources) == 4 and "script" not in page.tags and "x: no start" in page.text
    cells = "".join(page.text.split())
    assert cells.index("8palette1,3001.3020.05.00") < cells.index("nolimitpalette9700.97")
    assert "palette against BF16: throughput 0.97–1.30× (least with no limit)" in page.text
    assert "room in the KV cache 1.25×" in page.text


@pytest.mark.parametrize(
    ("loads", "headline"),
    [
        (
            [("palette", 1, 1.3), ("palette", 8, 0.9), ("palette+kv", 1, 1.2), ("palette+kv", 8, 1.1)],
            "pays: palette+kv",
        ),
        ([("palette", 1, 0.9), ("palette", 8, 1.1), ("huffman", 1, 1.3), ("huffman", 8, 0.9)], "pays in part"),
        ([("huffman", 1, 1.3), ("huffman", 8, 1.01)], "under 1 of the 2 loads"),
        ([("palette", 1, 0.9), ("glyd", 1, 1.3), ("dense", 1, 1.1)], "does not pay"),
        ([("palette", 32, 1.3)], "No verdict"),
    ],
)
def test_the_verdict_on_serving_counts_only_our_packed_models_beside_bf16(tmp_path, loads, headline):
    path = write_serving(tmp_path / "serving.json", [("bf16", 1, 1), ("bf16", 8, 1), *loads])
    assert headline in judge_serving(*read_results([path]).servings).headline


def test_a_run_in_which_no_server_started_shows_why(tmp_path, report):
    assert report(write_serving(tmp_path / "serving.json", [], {"model": "bf16", "error": "no start"})) == (0, "")
    assert all(words in Page(tmp_path / "serving.html").text for words in ("No verdict", "bf16: no start"))


def test_no_two_contenders_have_colours_that_look_alike(tmp_path, report):
    models = ("bf16", "palette", "huffman", "palette+kv", "huffman+kv", "glyd")
    assert report(write_serving(tmp_path / "serving.json", [(model, 1, 1) for model in models])) == (0, "")
    chart = base64.b64decode(Page(tmp_path / "serving.html").sources[0].partition(",")[2]).decode()
    colours = {bytes.fromhex(it) for it in re.findall(r"stroke: #(\w{6}); stroke-width: 1.5", chart)}
    assert len(colours) == len(models) and all(math.dist(*pair) > 60 for pair in combinations(colours, 2))


def test_a_killed_run_keeps_its_finished_rows(tmp_path):
    path = write_results(tmp_path / "run.json", [product(1, 1.3), product(8, 0.5)])
    path.write_text(path.read_text()[:-30])
    verdict = verdict_of(path)
    assert "faster on every" in verdict.headline and "cut short" in verdict.details[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write_results(tmp_path / "run.json", [product(1, 1.3)])
    expected = verdict_of(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert verdict_of(path) == expected


@pytest.mark.parametrize(
    "content",
    ["", "tokens  us", "[]", "3", "{}", '{"run": {"format": "welter-bench-2"}, "rows": []}', '{"tensors": [1]}'],
)
def test_any_other_file_is_refused_by_name(tmp_path, report, content):
    (tmp_path / "other.json").write_text(content)
    status, errors = report(tmp_path / "other.json")
    assert status == 1 and "other.json is not" in errors and not (tmp_path / "other.html").exists()


def test_results_against_cutlass_are_not_shown_as_results_against_cublas(tmp_path, report):
    path = write_results(tmp_path / "run.json", [product(1, 1.3)])
    path.write_text(path.read_text().replace('"cublas": "13"', '"cublas": "13", "control": "cutlass"'))
    status, errors = report(path)
    assert status == 1 and "run.json compares with CUTLASS" in errors
