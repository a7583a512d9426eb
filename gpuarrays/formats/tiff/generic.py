"""Any TIFF file, with its pages grouped into pyramids as tifffile groups them."""

from collections.abc import Iterable
from functools import partial
from typing import cast

from tifffile import TiffPageSeries

from gpuarrays.formats.base import UnreadableError, choose, series_names
from gpuarrays.formats.tiff import dialect, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.level import read_level
from gpuarrays.model import Choice, Layout, Level

_ASSOCIATED = ("label", "macro", "thumbnail")


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    if not (pyramids := _pyramids(tiff)):
        raise UnreadableError("it holds no image")
    images = [pyramids[0], *(p for p in pyramids[1:] if p[0].name.lower() not in _ASSOCIATED)]
    photographs = [p for p in pyramids[1:] if p[0].name.lower() in _ASSOCIATED]
    names = series_names([p[0].name if p[0].kind == "shaped" else None for p in images])
    number = choose(tiff.files, series, names, photographs=len(photographs))
    pyramids = images + photographs
    levels = tuple(_level(f"level {n}", level) for n, level in enumerate(pyramids[number]))
    return Layout(
        format="tiff",
        levels=levels,
        description=tags.describe(pyramids[number][0].keyframe, levels[0]),
        associated=_associated(pyramid[0] for pyramid in pyramids[1:]),
        series=number,
        series_names=names,
    )


def read_without_xml(tiff: Tiff, series: Choice) -> Layout:
    """tifffile would otherwise parse it and trust it."""
    vars(tiff).update(is_ome=False, is_scn=False)
    return read_layout(tiff, series)


def _pyramids(tiff: Tiff) -> list[list[TiffPageSeries]]:
    """tifffile's pyramids, with the levels that it sets apart because of a large step."""
    pyramids: list[list[TiffPageSeries]] = []
    for series in tiff.series:
        if pyramids and _is_level_of(pyramids[-1][0], series):
            pyramids[-1] = sorted([*pyramids[-1], *series.levels], key=lambda level: -level.size)
        else:
            pyramids.append(list(series.levels))
    return pyramids


def _is_level_of(base: TiffPageSeries, series: TiffPageSeries) -> bool:
    fine, page = base.keyframe, series.keyframe
    marked = page.is_reduced or cast(Tiff, fine.parent).is_aperio
    if not (page.is_tiled and marked) or series.name.lower() in ("label", "macro"):
        return False
    same_stack = (series.axes, len(series)) == (base.axes, len(base))
    return same_stack and dialect.is_reduction(page, fine)


def _level(name: str, series: TiffPageSeries) -> Level:
    page, pages = series.keyframe, list(series)
    count = series.size // max(1, page.size) if series.is_truncated else len(pages)
    fits = series.size == count * page.size
    if not fits and series.kind != "scanimage":  # It states what was planned, and may be stopped.
        raise UnreadableError(
            f"its metadata gives the shape {series.shape}, "
            f"but it has {count} pages of shape {page.shape}"
        )
    leading = len(series.shape) - page.ndim
    axes, shape = series.axes[:leading], series.shape[:leading]
    if not fits or series.shape[leading:] != page.shape or set(axes) & set("YXS"):
        axes, shape = ("Q", (count,)) if count > 1 else ("", ())
    return read_level(name, pages, axes.lower(), shape)


def _associated(others: Iterable[TiffPageSeries]) -> dict[str, Level]:
    named = ((series.name.lower(), series) for series in others)
    return dialect.photographs((n, partial(_level, n, s)) for n, s in named if n in _ASSOCIATED)
