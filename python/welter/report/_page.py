"""Puts the page together."""

from pathlib import Path

import jinja2

from welter import Error
from welter.report import _charts
from welter.report._results import read_results
from welter.report._verdict import judge, judge_serving

MOST_LISTED = 1000


def write_report(inputs: list[Path], output: Path) -> None:
    if output.exists():
        raise Error(f"{output} already exists: remove it, or name another file with --output")
    results = read_results(inputs)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("welter.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["fixed"] = lambda value, digits=2: "" if value is None else f"{value:,.{digits}f}"
    page = environment.get_template("page.html").render(
        results=results, charts=_charts, judge=judge, judge_serving=judge_serving, most_listed=MOST_LISTED
    )
    with output.open("x", encoding="utf-8", errors="backslashreplace") as file:
        file.write(page)
