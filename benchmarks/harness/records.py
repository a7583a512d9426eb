"""The figures that suites measure, and the JSON files that hold them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

Role = Literal["ours", "peer", "limit"]


@dataclass(frozen=True)
class Run:
    command: str
    commit: str
    machine: dict[str, str]
    versions: dict[str, str]
    note: str = ""


@dataclass(frozen=True)
class Figure:
    """One cell of a table."""

    table: str
    """The table's name, which is also the heading of its first column."""
    row: str
    column: str
    unit: str = ""
    value: float | None = None
    role: Role = "ours"
    difference: float | None = None
    """The largest one between the pixels and the reference, in grey levels."""
    note: str = ""
    failed: bool = False
    """Whether a check of gpuarrays failed. A peer that is wrong is only reported."""
    reason: str = ""
    """Why there is no value. It is printed but not saved, since it may name the machine's paths."""
    run: Run | None = None

    @property
    def cell(self) -> tuple[str, str, str]:
        return self.table, self.row, self.column


@dataclass
class Record:
    """What one subcommand measured. Each figure has its own run, so records can be merged."""

    subcommand: str
    figures: list[Figure] = field(default_factory=list)

    def add(self, figure: Figure, run: Run) -> Figure:
        value, difference = _rounded(figure.value), _rounded(figure.difference)
        self.figures.append(replace(figure, value=value, difference=difference, run=run))
        return self.figures[-1]

    def merge(self, newer: Self) -> None:
        """Its figures replace those in the same cells, unless they were not measured."""
        cells = {figure.cell: figure for figure in self.figures}
        cells |= {figure.cell: figure for figure in newer.figures if figure.value is not None}
        self.figures = list(cells.values())

    def tables(self) -> dict[str, list[Figure]]:
        return grouped(self.figures, "table")

    def save(self, path: Path) -> None:
        """A figure takes one line, and leaves out the fields that have their defaults."""
        runs = runs_of(self.figures)
        head = json.dumps({"subcommand": self.subcommand, "runs": [*map(asdict, runs)]}, indent=2)
        saved = (_saved(figure) | {"run": runs.index(figure.run)} for figure in self.figures)
        lines = ",\n".join(f"    {json.dumps(figure)}" for figure in saved)
        path.write_text(head.removesuffix("\n}") + f',\n  "figures": [\n{lines}\n  ]\n}}\n')

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        runs = [Run(**run) for run in saved["runs"]]
        figures = [Figure(**each | {"run": runs[each["run"]]}) for each in saved["figures"]]
        return cls(saved["subcommand"], figures)


def grouped(figures: Iterable[Figure], by: str) -> dict[str, list[Figure]]:
    groups: dict[str, list[Figure]] = {}
    for figure in figures:
        groups.setdefault(getattr(figure, by), []).append(figure)
    return groups


def runs_of(figures: Iterable[Figure]) -> list[Run]:
    """The one with the most figures comes first."""
    every = [figure.run for figure in figures if figure.run]
    distinct = [run for n, run in enumerate(every) if run not in every[:n]]
    return sorted(distinct, key=every.count, reverse=True)


def _rounded(value: float | None) -> float | None:
    """A count is exact, and no measurement repeats to more than three digits."""
    return value if value is None or isinstance(value, int) else float(f"{value:.3g}")


def _saved(figure: Figure) -> dict[str, Any]:
    defaults = {each.name: each.default for each in fields(Figure)}
    values = vars(replace(figure, reason="", run=None))
    return {name: value for name, value in values.items() if value != defaults[name]}
