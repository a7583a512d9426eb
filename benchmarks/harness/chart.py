"""Draws the comparison with peers and limits as SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.harness.records import Figure, grouped
from benchmarks.harness.tables import number, ranked, speed

_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT = 2, 440, 108
_NAMES, _BARS, _PITCH = 122, 240, 22
"""The width for names, the length of the longest bar, and the distance between bars."""
_GREY = "#787f88"
"""There is no background, and this is legible on both a white page and a black one."""
_BLUE = "#2f81f7"
_STYLES = {
    "ours": f'fill="{_BLUE}"',
    "peer": f'fill="{_GREY}"',
    "limit": f'fill="none" stroke="{_GREY}" stroke-dasharray="3 2"',
}


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{f" {style}" if style else ""}>{escape(text)}</text>'


def _panel(row: Sequence[Figure]) -> Iterator[str]:
    """gpuarrays, the fastest peer and the tightest limit."""
    (ours,), peers, limit = ranked(row, "ours"), ranked(row, "peer"), ranked(row, "limit")[-1:]
    shown = [ours, *peers[: 2 - len(limit)], *limit]
    fastest = max(map(speed, shown))
    yield _text(0, 14, f"{ours.row.replace('`', '')}, in {ours.unit}", 'font-weight="bold"')
    for n, figure in enumerate(shown):
        y, length = 24 + n * _PITCH, max(1, _BARS * speed(figure) / fastest)
        style = f'fill="{_BLUE}" font-weight="bold"' if figure.role == "ours" else ""
        name = figure.column.partition(",")[0]
        yield _text(_NAMES - 8, y + 12, name, f'text-anchor="end" {style}'.strip())
        box = f'x="{_NAMES}" y="{y}" width="{length:.1f}" height="15" rx="2"'
        yield f"<rect {box} {_STYLES[figure.role]}/>"
        value = number(figure.value) + "*" * (figure.run != ours.run)
        yield _text(_NAMES + length + 6, y + 12, value, style)


def draw(figures: Sequence[Figure]) -> str:
    rows = [row for row in grouped(figures, "row").values() if ranked(row, "ours")]
    width = _COLUMNS * _PANEL_WIDTH
    height = math.ceil(len(rows) / _COLUMNS) * _PANEL_HEIGHT + 24
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="Arial, sans-serif" font-size="13" fill="{_GREY}">',
        "<title>gpuarrays beside its peers and the hardware's limits</title>",
    ]
    for n, row in enumerate(rows):
        down, across = divmod(n, _COLUMNS)
        x, y = 8 + across * _PANEL_WIDTH, 4 + down * _PANEL_HEIGHT
        parts += [f'<g transform="translate({x} {y})">', *_panel(row), "</g>"]
    key = "Longer is faster, and each job has its own scale. A dashed bar is the hardware's limit."
    if any(figure.run != row[0].run for row in rows for figure in row):
        key += " A star marks a figure from another run."
    return "\n".join([*parts, _text(8, height - 10, key), "</svg>\n"])
