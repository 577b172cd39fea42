"""The pages of the README and the manual, and their blocks of code."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The lines of a page's shell blocks, but for those that a comment marks as needing one GPU or several."""
    lines = (line.partition("  # ") for block in blocks(page, "sh") for line in block.splitlines())
    return [command.strip() for command, _, comment in lines if not re.match("needs .*GPU", comment)]
