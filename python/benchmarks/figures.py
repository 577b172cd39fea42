"""Writes the tables and charts of the README and the manual from docs/results/. `--check` only compares.

In a page, `<!--NAME ARGUMENT...-->` and `<!--/-->` enclose the table that tables.py makes under that name, and
`<!--NAME|ROW|COLUMN-->` and `<!--/-->` enclose one of its cells, found by its row's first cell and its heading.
A picture whose title names results files, as in `![...](charts/speed.svg "results/sweep.json")`, is drawn by chart.py.
So is a table, as bars, where the title is `NAME ARGUMENT...; X LABEL; Y LABEL`.
"""

import argparse
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import chart
from tables import Table, Tables

ROOT = Path(__file__).resolve().parents[2]
MARKED = re.compile(r"<!--(?!/)([^\n]*?)-->(?:(?!<!--).)*(<!--/-->)?", re.DOTALL)
FIGURE = re.compile(r"(\d[^x]*(x\)?)?)?")
PICTURE = re.compile(r'\]\((\S+\.svg) "([^"]+\.json)"\)')
BARS = re.compile(r'\]\((\S+\.svg) "([^";]+); ([^";]*); ([^";]+)"\)')


def markdown(table: Table) -> str:
    rows = table[1:]
    if not rows:
        raise ValueError("the table has no rows")
    is_numeric = (all(map(FIGURE.fullmatch, column)) for column in zip(*rows, strict=True))
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([lines[0], "|" + "".join("--:|" if it else "---|" for it in is_numeric), *lines[1:]])


def filled(tables: Tables, match: re.Match[str]) -> str:
    call, *place = match[1].split("|")
    try:
        if not match[2]:
            raise ValueError("<!--/--> must follow it")
        name, *arguments = call.split()
        heading, *rows = table = getattr(tables, name)(*arguments)
        if not place:
            return f"<!--{match[1]}-->\n{markdown(table)}\n<!--/-->"
        (cells,) = [row for row in rows if row[0] == place[0]]
        return f"<!--{match[1]}-->{cells[heading.index(place[1])]}<!--/-->"
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"<!--{match[1]}--> cannot be made: {error!r}") from error


def repairs(root: Path) -> dict[Path, Callable[[], object]]:
    """The files that disagree with the results, and what would write each anew."""
    tables = Tables(root / "docs/results")
    fill = partial(filled, tables)
    found: dict[Path, Callable[[], object]] = {}
    for page in [root / "README.md", *sorted(root.glob("docs/**/*.md"))]:
        text = page.read_text()
        if (fresh := MARKED.sub(fill, text)) != text:
            found[page] = partial(page.write_text, fresh)
        for name, sources in PICTURE.findall(text):
            picture, results = page.parent / name, [page.parent / source for source in sources.split()]
            if not chart.is_drawn_from(picture, chart.source_of(results)):
                found[picture] = partial(chart.draw, results, picture)
        for name, call, *labels in BARS.findall(text):
            table_name, *arguments = call.split()
            picture, table = page.parent / name, getattr(tables, table_name)(*arguments)
            source = repr((table, labels)).encode()
            if not chart.is_drawn_from(picture, source):
                found[picture] = partial(chart.draw_table, table, *labels, picture, source)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if anything is out of date")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout")
    arguments = parser.parse_args()
    try:
        stale = repairs(arguments.root)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    for path, repair in stale.items():
        if arguments.check:
            print(f"{path} disagrees with docs/results/: run `make figures`")
        else:
            repair()
            print(f"Wrote {path}")
    return int(arguments.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
