"""Makes the tables and the chart of docs/performance.md from benchmarks/results."""

import argparse
import re
from pathlib import Path

from benchmarks.harness import chart, tables
from benchmarks.harness.records import Record

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

MARKED = re.compile(r"^<!-- (\w+): ([^\n]+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
"""A table in the page. Its first marker names the subcommand and the table."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    merging = "first merge these runs into the results; each figure keeps its machine and commit"
    parser.add_argument("--merge", nargs="+", type=Path, default=[], metavar="FILE", help=merging)


def run(options: argparse.Namespace) -> None:
    for newer in map(Record.load, options.merge):
        if any(figure.failed for figure in newer.figures):
            raise SystemExit(f"the run of {newer.subcommand} failed a check, so it is not merged")
        path = RESULTS / f"{newer.subcommand}.json"
        record = Record.load(path) if path.exists() else Record(newer.subcommand)
        record.merge(newer)
        record.save(path)
    for path, text in outputs().items():
        path.write_text(text)


def outputs() -> dict[Path, str]:
    """What the page and its chart should hold."""
    saved = {path.stem: Record.load(path).tables() for path in RESULTS.glob("*.json")}

    def filled(match: re.Match[str]) -> str:
        subcommand, name = match.groups()
        if name not in saved.get(subcommand, {}):
            raise SystemExit(f"the page shows the table {name!r}, which {subcommand}.json lacks")
        table = tables.table(saved[subcommand][name])
        return f"<!-- {subcommand}: {name} -->\n\n{table}\n\n<!-- end -->"

    return {
        PAGE: MARKED.sub(filled, PAGE.read_text()),
        PAGE.with_suffix(".svg"): chart.draw(saved["compare"][tables.COMPARISON]),
    }
