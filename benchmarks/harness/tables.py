"""Figures as text: a line while a suite runs, and tables in Markdown."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.harness.records import Figure, Role, Run, grouped, runs_of

COMPARISON = "Job, on the scanner slide unless stated"
"""The table whose rows each have their own peers and limits, and which is also drawn."""

_VISIBLE = 1e-3
"""A difference of up to this many grey levels is the rounding of float32, and is not shown."""


def number(value: float) -> str:
    return f"{value:,.10g}".replace("e-0", "e-")


def speed(figure: Figure) -> float:
    """More is faster, whether the unit is a rate or a time."""
    return figure.value if "/" in figure.unit else 1 / figure.value


def ranked(figures: Iterable[Figure], role: Role) -> list[Figure]:
    """Those that were measured, the fastest first."""
    found = [figure for figure in figures if figure.role == role and figure.value is not None]
    return sorted(found, key=speed, reverse=True)


def line(figure: Figure) -> str:
    parts = [f"{figure.row} | {figure.column}: {_text(figure, figure.unit)}", figure.reason]
    if figure.difference is not None:
        parts.append(f"largest difference {number(figure.difference)}")
    return "; ".join(filter(None, parts))


def table(figures: Sequence[Figure]) -> str:
    """A caption names the machine and the commit, and numbers the figures of any other runs."""
    name, runs = figures[0].table, runs_of(figures)
    marks = ["", *(f"<sup>{n}</sup>" for n in range(1, len(runs)))]

    def cell(figure: Figure, unit: str = "") -> str:
        return _text(figure, unit) + marks[runs.index(figure.run)]

    head, *body = (_comparison if name == COMPARISON else _grid)(figures, cell)
    rows = [f"| {' | '.join(cells)} |" for cells in ([name, *head], *body)]
    rows.insert(1, "|---" * (1 + len(head)) + "|")
    captions = [
        f"{mark}*{_caption(run, versions=name == COMPARISON)}*"
        for mark, run in zip(marks, runs, strict=True)
    ]
    return "\n\n".join(["\n".join(rows), *captions])


def _grid(figures: Sequence[Figure], cell: Callable[..., str]) -> list[list[str]]:
    """A unit goes in the heading if the whole column has it, and otherwise in each cell."""
    shared = {
        column: group[0].unit if len({figure.unit for figure in group}) == 1 else ""
        for column, group in grouped(figures, "column").items()
    }
    rows = [[f"{column}, {unit}" if unit else column for column, unit in shared.items()]]
    for name, group in grouped(figures, "row").items():
        cells = {f.column: cell(f, "" if shared[f.column] else f.unit) for f in group}
        rows.append([name, *(cells.get(column, "") for column in shared)])
    return rows


def _comparison(figures: Sequence[Figure], cell: Callable[..., str]) -> list[list[str]]:
    rows = [["gpuarrays", "Peers", "Limits", "Share of the limit"]]
    for name, group in grouped(figures, "row").items():
        named = {role: [] for role in ("ours", "peer", "limit")}
        for figure in group:
            named[figure.role].append(f"{figure.column} " * (figure.role != "ours") + cell(figure))
        ours, limits = ranked(group, "ours"), ranked(group, "limit")
        comparable = ours and limits and ours[0].run == limits[-1].run
        share = f"{speed(ours[0]) / speed(limits[-1]):.0%}" if comparable else ""
        rows.append([f"{name}, {group[0].unit}", *map("; ".join, named.values()), share])
    return rows


def _text(figure: Figure, unit: str) -> str:
    if figure.value is None:
        return figure.note
    remarks = [figure.note]
    if (figure.difference or 0) > _VISIBLE:
        remarks.append(f"off by {number(figure.difference)}")
    if figure.failed:
        remarks.append("failed its check")
    remark = ", ".join(filter(None, remarks))
    return " ".join(filter(None, [number(figure.value), unit, remark and f"({remark})"]))


def _caption(run: Run, versions: bool) -> str:
    hardware = "; ".join(f"{part}: {text}" for part, text in run.machine.items())
    listed = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return f"Commit {run.commit}. {hardware}." + f" Versions: {listed}." * versions
