"""The manual's links lead somewhere, and its first programs run as they are written."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import welter

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^a-z0-9_ -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_file_and_heading(page):
    for name, heading in re.findall(r"\]\((?!https:)([^\s#)]*)#?([^\s)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not heading or heading in anchors(target)), f"{name}#{heading}"


def test_the_python_of_the_readme_and_its_reference_runs_in_order(real_bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    welter.unpack(shutil.copytree(real_bundle, "smollm2.welter"), "smollm2")
    names = {"linear": torch.nn.Linear(256, 256, dtype=torch.bfloat16)}
    for page in ("README.md", "docs/python.md"):
        for block in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
            exec(compile(block, page, "exec"), names)
    assert re.search(r"Entropy is \w", capsys.readouterr().out)
    assert names["layer"].layout == "palette" and welter.verify("copy.welter", against="copy")["files"]
