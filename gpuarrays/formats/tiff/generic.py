"""Any TIFF file: each of its images, with what a microscope has noted about it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from gpuarrays.formats.base import Memo, UnreadableError, choose, series_names
from gpuarrays.formats.tiff import dialect, microscopes, pyramids, tags, unread
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.formats.tiff.microscopes.notes import Notes
from gpuarrays.formats.tiff.pyramids import Pyramid
from gpuarrays.model import Choice, Layout

_Grouping: TypeAlias = Callable[[Tiff], list[Pyramid]]
_every_series: Memo[list[Layout | str]] = Memo(1)
"""Each one's layout, or why it has none. Finding one image takes as long as finding them all."""


def read_layout(tiff: Tiff, series: Choice, grouping: _Grouping = pyramids.of) -> Layout:
    if series in (None, 0):
        return _Contents(tiff, grouping).layout(0)
    common, *layouts = _every_series.get(tiff.key, lambda: _Contents(tiff, grouping).layouts())
    assert isinstance(common, Layout)
    names = common.series_names
    found = layouts[choose(tiff.files, series, names, photographs=len(layouts) - len(names))]
    if isinstance(found, str):
        raise UnreadableError(found)
    return found


def read_without_xml(tiff: Tiff, series: Choice) -> Layout:
    """tifffile would otherwise parse it and trust it."""
    vars(tiff).update(is_ome=False, is_scn=False)
    return read_layout(tiff, series)


class _Contents:
    def __init__(self, tiff: Tiff, grouping: _Grouping) -> None:
        if not (found := grouping(tiff)):
            raise UnreadableError("it holds no image")
        images = [each for pyramid in found if not pyramid.role for each in _images(pyramid)]
        others = [pyramid for pyramid in found if pyramid.role]
        photographs = [pyramid for pyramid in others if pyramid.role != pyramids.MASK]
        associated = dialect.photographs(
            (each.role, partial(each.base.read, each.role)) for each in photographs
        )
        stacks = (stack for pyramid in found for stack in pyramid.levels)
        pages = sum(stack.count for stack in stacks if not stack.first.is_subifd)
        left = {
            "the transparency mask": len(photographs) < len(others),
            unread.PAGES: len(associated) < len(photographs) or pages < len(tiff.directories),
        }
        self._series = [*images, *((pyramid, Notes()) for pyramid in others)]
        self._common = Layout(
            format="tiff",
            levels=(),
            associated=associated,
            series_names=series_names([pyramid.name for pyramid, _ in images]),
            unread=unread.those(left),
        )

    def layout(self, number: int) -> Layout:
        pyramid, notes = self._series[number]
        levels = tuple(stack.read(f"level {n}") for n, stack in enumerate(pyramid.levels))
        page = pyramid.base.first
        later = () if notes.unread else unread.in_later_pages(pyramid.base.pages)
        return replace(
            self._common,
            levels=levels,
            description=notes.added_to(tags.describe(page, levels[0]), levels[0]),
            series=number,
            unread=(*unread.of(page), *later, *notes.unread, *self._common.unread),
        )

    def layouts(self) -> list[Layout | str]:
        """What they have in common, and then each."""
        found: list[Layout | str] = [self._common]
        for number in range(len(self._series)):
            try:
                found.append(self.layout(number))
            except UnreadableError as error:
                found.append(str(error))
        return found


def _images(pyramid: Pyramid) -> Iterator[tuple[Pyramid, Notes]]:
    notes = microscopes.notes_on(pyramid.base)
    if len(pyramid.levels) > 1:
        yield pyramid, notes
        return
    for stack in (notes.stack or pyramid.base).by_position():
        yield replace(pyramid, levels=[stack]), notes
