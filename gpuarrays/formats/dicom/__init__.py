"""DICOM whole-slide images. A slide is a series of instances, each in a file of its own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from gpuarrays.errors import OpenError
from gpuarrays.formats.base import Files, UnreadableError, choose, series_names
from gpuarrays.formats.dicom.pyramid import Pyramid, pyramids
from gpuarrays.formats.dicom.series import Member, identify, neighbours
from gpuarrays.model import Choice, Layout

__all__ = ["read_layout", "series_id"]

_Found = tuple[list[Pyramid], list[Pyramid], list[Member]]
"""The slides, the photographs that have a series of their own, and the folder's instances."""


def read_layout(files: Files, series: Choice) -> Layout:
    """Series go by their numbers, since whatever else names one can identify a patient."""
    slides, labels, members = _in_folder(files) if files.main.folder else _round_file(files)
    if not slides:
        slides, labels = labels, []
    names = series_names([None] * len(slides))
    number = choose(files, series, names, photographs=len(labels))
    in_order = _sound_first(slides) if files.main.folder else slides
    layout = next(islice(chain(in_order, labels), number, None)).layout
    nameless = tuple(each.file.path for each in members if each.series is None)
    return replace(layout, passed_over=nameless, series=number, series_names=names)


def series_id(files: Files) -> str | None:
    """The SeriesInstanceUID of the main file, if that is a whole-slide instance."""
    member = None if files.main.folder or files.main.member else identify(files, files.main)
    return (member and member.series) or None


def _round_file(files: Files) -> _Found:
    """The file's own pyramid comes first, and the file overrules any that show the same."""
    main = identify(files, files.main) or Member(files.main, "")
    if not main.series:
        return pyramids(files, [main]), [], []
    others = [each for each in neighbours(files) if each.file.path != main.file.path]
    found = pyramids(files, [main, *(each for each in others if each.series == main.series)])
    return sorted(found, key=lambda pyramid: not pyramid.holds(main.file)), [], others


def _in_folder(files: Files) -> _Found:
    """In the order of the names of their first files."""
    if not (members := neighbours(files)):
        raise OpenError(
            f"{files.main.path} is a folder, and not a Zarr store; it holds no DICOM slide either"
        )
    by_series: dict[str, list[Member]] = {}
    for member in members:
        if member.series is not None:
            by_series.setdefault(member.series or member.file.path, []).append(member)
    if not by_series:
        raise UnreadableError(f"its file {members[0].file.path} is unreadable, damaged or cut off")
    slides: list[Pyramid] = []
    labels: list[Pyramid] = []
    for group in by_series.values():
        is_label = all(member.associated is not None for member in group)
        (labels if is_label else slides).extend(pyramids(files, group))
    return slides, labels, members


def _sound_first(slides: list[Pyramid]) -> Iterator[Pyramid]:
    """A stray file that is damaged must not hide a slide."""
    strays = []
    for slide in slides:
        if len(slide.members) + len(slide.photographs) == 1 and not slide.is_sound():
            strays.append(slide)
        else:
            yield slide
    yield from strays
