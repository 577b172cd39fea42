"""The README and the manual say what the files in docs/results/ say."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from manual import PAGES, ROOT


def figures(*arguments):
    command = [sys.executable, ROOT / "python/benchmarks/figures.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def manual(tmp_path):
    """A made-up sweep, in which speed falls with the count of tokens."""
    ours = {"subject": "product", "weights": "gaussian", "out_features": 8, "in_features": 4, "default": True}
    ours |= {"copies": 5, "bits_per_weight": 12, "microseconds": 1}
    rows = [
        ours | {"layout": layout, "tokens": tokens, "pdl": pdl, "speedup_over_cublas": speedup}
        for layout in ("palette", "huffman")
        for tokens, pdl, speedup in [(1, False, 1), (1, True, 2), (64, False, 0.5), (300, False, 0.25)]
    ]
    (tmp_path / "docs/results").mkdir(parents=True)
    (tmp_path / "docs/results/sweep.json").write_text(json.dumps({"run": {"device": "Test GPU"}, "rows": rows}))
    return tmp_path


def test_the_pages_agree_with_the_results():
    result = figures("--check")
    assert result.returncode == 0, result.stdout + result.stderr
    readme = (ROOT / "README.md").read_text()
    assert "<!--/-->" in readme and '.json")' in readme and "<!--/-->" in (ROOT / "docs/benchmarks.md").read_text()


def test_every_results_file_is_named_by_a_page():
    named = {name for page in PAGES for name in re.findall(r"[\w-]+\.json", page.read_text())}
    assert not {file.name for file in (ROOT / "docs/results").iterdir()} - named


def test_no_figure_in_a_sentence_starts_a_line():
    """Markdown takes a line that starts with a comment for HTML, and ends the paragraph there."""
    lines = (line for page in PAGES for line in page.read_text().splitlines())
    assert not [line for line in lines if line.startswith("<!--") and not line.endswith("-->")]


def test_tables_cells_and_charts_follow_the_results(manual):
    page, results = manual / "README.md", manual / "docs/results/sweep.json"
    page.write_text(
        'A <!--rule sweep|Built-in|Cases-->9<!--/-->.\n<!--sweep-->\n<!--/-->\n![](a.svg "docs/results/sweep.json")\n'
    )
    before = page.read_text()
    assert figures("--root", manual, "--check").returncode == 1 and page.read_text() == before
    assert figures("--root", manual).returncode == figures("--root", manual, "--check").returncode == 0
    assert "-->2<!--/-->." in page.read_text()
    assert "| `huffman` | small | PDL | 1.00 (0.50) |  |  | 0.25 (0.25) |" in page.read_text()
    assert "| `huffman` | small | plain | 0.71 (0.50) |  |  | 0.25 (0.25) |" in page.read_text()
    assert "0.25×" in (manual / "a.svg").read_text()
    results.write_text(results.read_text().replace("0.25", "0.75"))
    stale = figures("--root", manual, "--check").stdout
    assert "README.md" in stale and "a.svg" in stale


def write_serving(manual, name, loads):
    """Each load is a model, its concurrency, and what every figure came to in each round."""
    keys = ["tokens_per_second", "first_token_ms", "between_tokens_ms"]
    rows = [
        {"model": model, "concurrency": level, "ranges": dict.fromkeys(keys, rounds)} | dict.fromkeys(keys, rounds[0])
        for model, level, *rounds in loads
    ]
    (manual / f"docs/results/{name}.json").write_text(json.dumps({"run": {"device": "Test GPU"}, "rows": rows}))


def test_the_chart_of_serving_compares_within_each_run_and_follows_every_file(manual):
    write_serving(manual, "a", [("bf16", 8, 800), ("palette", 8, 1000)])
    write_serving(manual, "b", [("bf16", 8, 500), ("huffman", 8, 1000)])
    (manual / "README.md").write_text('![](a.svg "docs/results/a.json docs/results/b.json")')
    assert figures("--root", manual).returncode == 0
    assert re.findall(r"[\d.]+×", (manual / "a.svg").read_text()) == ["1.25×", "2.00×"]
    write_serving(manual, "b", [("bf16", 8, 500), ("huffman", 8, 900)])
    assert "a.svg" in figures("--root", manual, "--check").stdout


def test_a_server_is_compared_with_the_bf16_of_its_own_run_and_a_longer_wait_is_a_loss(manual):
    write_serving(manual, "a", [("bf16", None, 800), ("palette", None, 1000)])
    write_serving(manual, "b", [("bf16", None, 500), ("huffman", None, 1000)])
    (manual / "README.md").write_text("<!--serving a b--><!--/-->")
    assert figures("--root", manual).returncode == 0
    cells = [line.split("|")[2].strip() for line in (manual / "README.md").read_text().splitlines()[3:-1]]
    assert cells[0::3] == ["800", "800", "800.0"]
    assert cells[1::3] == ["1,000 (1.25x)", "1,000 (0.80x)", "1000.0 (0.80x)"]
    assert cells[2::3] == ["2.00x", "0.50x", "0.50x"]


def test_the_spread_of_serving_is_that_of_its_least_steady_load_over_all_runs(manual):
    write_serving(manual, "a", [("bf16", 1, 100, 101), ("bf16", 8, 400, 500), ("palette", 1, 200, 200)])
    write_serving(manual, "b", [("bf16", 1, 139, 140)])
    markers = (f"<!--serving_spread {names}|Most|first_token_ms--><!--/-->" for names in ("a", "a b"))
    (manual / "README.md").write_text(" ".join(markers))
    assert figures("--root", manual).returncode == 0
    assert re.findall(r"\d+%", (manual / "README.md").read_text()) == ["25%", "40%"]


def test_an_engine_is_compared_only_with_the_bf16_of_its_own_run(manual):
    for name, bf16_ms in [("a", 3), ("b", 1)]:
        rows = [
            {"shape": name, "model": model} | figure
            for model, tokens, milliseconds in [("bf16", 100, bf16_ms), ("palette", 110, 2)]
            for figure in [{"figure": "memory", "cache_tokens": tokens}, {"figure": name, "milliseconds": milliseconds}]
        ]
        rows.append({"shape": name, "model": "palette", "figure": "too large for BF16", "milliseconds": 1})
        (manual / f"docs/results/{name}.json").write_text(json.dumps({"rows": rows}))
    (manual / "README.md").write_text("<!--engine a b--><!--/-->")
    assert figures("--root", manual).returncode == 0
    table = (manual / "README.md").read_text().splitlines()[3:-1]
    assert table == ["| Cache tokens | 1.10 | 1.10 |", "| A | 1.50 |  |", "| B |  | 0.50 |"]


def test_the_gpus_busy_time_has_a_table_of_its_own(manual):
    rows = [
        {"shape": "a", "model": model, "figure": figure, "milliseconds": milliseconds}
        for model, times in [("bf16", (6, 4)), ("auto", (5, 2))]
        for figure, milliseconds in zip(("step 1x8", "busy 1x8"), times, strict=True)
    ]
    (manual / "docs/results/a.json").write_text(json.dumps({"rows": rows}))
    (manual / "README.md").write_text("<!--engine a--><!--/-->\n<!--engine_busy a--><!--/-->")
    assert figures("--root", manual).returncode == 0
    figured = [line for line in (manual / "README.md").read_text().splitlines() if re.search(r"\d\.\d", line)]
    assert figured == ["| Step 1x8 | 1.20 |", "| a, `auto` | 2.00 |"]


def test_no_table_is_made_of_streamed_latents_that_differ(manual):
    results = manual / "docs/results/streaming.json"
    results.write_text(json.dumps({"rows": [{"same_bits": True}, {"same_bits": False}]}))
    (manual / "README.md").write_text("<!--streaming--><!--/-->")
    assert "latents that differ" in figures("--root", manual).stderr


def test_experts_are_compared_with_the_faster_control_under_each_routing(manual):
    rows = [
        {"shape": "a", "tokens": 8, "microseconds": {"vllm": vllm, "transformers": other, "auto": 2, "huffman": 4}}
        for vllm, other in [(3, 9), (9, 1)]
    ]
    (manual / "docs/results/experts.json").write_text(json.dumps({"rows": rows}))
    (manual / "README.md").write_text("<!--experts--><!--/-->")
    assert figures("--root", manual).returncode == 0
    table = (manual / "README.md").read_text().splitlines()[3:-1]
    assert table == ["| a | `palette` | 0.50–1.50 |", "| a | `huffman` | 0.25–0.75 |"]


def test_a_table_drawn_as_bars_shows_each_of_its_cells_and_follows_them(manual):
    def write(control):
        times = {"transformers": 99, "auto": 2, "huffman": 4}
        rows = [
            {"shape": "a", "tokens": tokens, "microseconds": times | {"vllm": vllm}}
            for tokens, vllm in [(1, 3), (1, 5), (8, control), (64, 1)]
        ]
        (manual / "docs/results/experts.json").write_text(json.dumps({"rows": rows}))

    write(6)
    (manual / "README.md").write_text('![](a.svg "experts; Tokens; Speed-up")')
    assert figures("--root", manual).returncode == figures("--root", manual, "--check").returncode == 0
    texts = re.findall(r">([^<>]+)</text>", (manual / "a.svg").read_text())
    assert texts[-8:] == ["1.50–2.50", "3.00", "0.50", "0.75–1.25", "1.50", "0.25", "a, palette", "a, huffman"]
    write(7)
    assert "a.svg" in figures("--root", manual, "--check").stdout


@pytest.mark.parametrize(
    "text",
    [
        "<!--nothing--><!--/-->",
        "<!--sweep lost--><!--/-->",
        "<!--sweep|no|row--><!--/-->",
        "<!--sweep failed--><!--/-->",
        "<!--sweep--> Text",
    ],
)
def test_a_marker_that_cannot_be_filled_is_named_and_nothing_is_written(manual, text):
    failed = shutil.copy(manual / "docs/results/sweep.json", manual / "docs/results/failed.json")
    failed.write_text(failed.read_text().replace('"copies"', '"failure": "wrong outputs", "copies"', 1))
    page = f"{text}\n<!--sweep--><!--/-->"
    (manual / "README.md").write_text(page)
    result = figures("--root", manual)
    assert result.returncode == 1 and result.stderr.startswith(text.partition(">")[0])
    assert (manual / "README.md").read_text() == page
