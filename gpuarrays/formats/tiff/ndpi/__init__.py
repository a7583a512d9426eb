"""Hamamatsu NDPI: a page for each level and focal plane, each of which is one JPEG stream."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tifffile import TiffPage

from gpuarrays.formats import text
from gpuarrays.formats.base import UnreadableError, choose
from gpuarrays.formats.tiff import dialect, tags, unread
from gpuarrays.formats.tiff.file import NDPI_TAG, Tiff
from gpuarrays.formats.tiff.ndpi.level import read_level
from gpuarrays.model import Channel, Choice, Description, Layout, Level
from gpuarrays.model.layout import RGB_NAMES

_LENS, _Z_OFFSET, _FILTER_SET, _CAPTURE_MODE, _SETTINGS = 65421, 65424, 65434, 65441, 65449
_ASSOCIATED = {-1.0: "macro", -2.0: "map"}
"""By what stands in place of their magnification."""
_OFFSETS = {
    65422: "XOffsetFromSlideCentre",
    65423: "YOffsetFromSlideCentre",
    _Z_OFFSET: "ZOffsetFromSlideCentre",
}
_TEXTS = {65427: "Reference", _FILTER_SET: "FilterSet", 65442: "SerialNumber"}
_READ = (NDPI_TAG, _LENS, _CAPTURE_MODE, _SETTINGS, *_OFFSETS, *_TEXTS, 65426, 65432)
"""The last two index the restart intervals."""
_SETTING = re.compile(r"(?:^|[\r\n])[^!-~\r\n]*+([^;=\r\n][^=\r\n]*)=([^\r\n]*)")
"""A key starts at the first ASCII character of its line, and a comment with a semicolon."""


def recognises(tiff: Tiff) -> bool:
    return NDPI_TAG in tiff.pages.first.tags


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    choose(tiff.files, series)
    pages = dialect.all_pages(tiff)
    if not (stacks := _stacks(pages)):
        raise UnreadableError("it holds no scan, only photographs of the slide")
    axes = _leading_axes(stacks[0])
    levels = tuple(
        read_level(f"level {n}", stack, "".join(axes), tuple(axes.values()))
        for n, stack in enumerate(stacks)
    )
    if stacks[0][0].tags.valueof(_CAPTURE_MODE) and tags.text_of(stacks[0][0], _FILTER_SET):
        levels = tuple(replace(level, background=0) for level in levels)  # Fluorescence is dark.
    return Layout(
        format="ndpi",
        levels=levels,
        description=_describe(stacks[0], levels[0]),
        associated=_associated(pages),
        unread=unread.of(stacks[0][0], _READ),
    )


def _stacks(pages: Sequence[TiffPage]) -> list[list[TiffPage]]:
    """The pages of each level, by filter set and then by depth. A level must have them all."""
    sizes: dict[tuple[int, int], list[TiffPage]] = {}
    scans = [page for page in pages if _lens(page) >= 0]
    filters = _filter_sets(scans)
    for page in sorted(scans, key=lambda page: (filters.index(_plane(page)[0]), _plane(page)[1])):
        sizes.setdefault((page.imagewidth, page.imagelength), []).append(page)
    stacks = [sizes[size] for size in sorted(sizes, reverse=True)]
    return [stack for stack in stacks if len(stack) == len(stacks[0])]


def _leading_axes(stack: Sequence[TiffPage]) -> dict[str, int]:
    planes = {*map(_plane, stack)}
    channels, depths = (len({*values}) for values in zip(*planes, strict=True))
    if not len(stack) == len(planes) == channels * depths:
        channels, depths = 1, len(stack)
    return {axis: count for axis, count in (("c", channels), ("z", depths)) if count > 1}


def _associated(pages: Sequence[TiffPage]) -> dict[str, Level]:
    named = ((_ASSOCIATED.get(_lens(page)), page) for page in pages)
    return dialect.photographs((n, partial(read_level, n, [page])) for n, page in named if n)


def _describe(stack: Sequence[TiffPage], level: Level) -> Description:
    page = stack[0]
    properties = {f"hamamatsu.{key}": value for key, value in _fields(page) if value}
    steps = np.diff(sorted({_plane(each)[1] for each in stack}))
    # Depths are rounded to whole nanometres.
    step = float(steps.mean()) / 1000 if len(steps) and np.ptp(steps) <= 1 else None
    description = tags.amended(tags.describe(page, level), properties, {"z": step})
    if level.axes.startswith("c"):
        return replace(description, channels=tuple(map(Channel, _filter_sets(stack))))
    if level.axes.endswith("c") and level.shape[-1] == 3:
        return replace(description, channels=tuple(map(Channel, RGB_NAMES)))
    return description


def _fields(page: TiffPage) -> Iterator[tuple[str, str]]:
    """Under the names that OpenSlide gives them, where it has any."""
    for key, value in _SETTING.findall(tags.text_of(page, _SETTINGS)):
        yield key.strip(), value.strip()
    yield from ((name, tags.text_of(page, tag)) for tag, name in _TEXTS.items())
    yield from ((name, str(_offset(page, t))) for t, name in _OFFSETS.items() if t in page.tags)
    if lens := _lens(page):
        yield "SourceLens", f"{lens:g}"


def _filter_sets(pages: Sequence[TiffPage]) -> list[str]:
    return list(dict.fromkeys(_plane(page)[0] for page in pages))


def _plane(page: TiffPage) -> tuple[str, int]:
    return tags.text_of(page, _FILTER_SET), _offset(page, _Z_OFFSET)


def _lens(page: TiffPage) -> float:
    return text.number(page.tags.valueof(_LENS)) or 0.0


def _offset(page: TiffPage, tag: int) -> int:
    """In nanometres. tifffile takes a negative one for unsigned if its high word is set."""
    value = page.tags.valueof(tag)
    return (value + 2**31) % 2**32 - 2**31 if isinstance(value, int) else 0
