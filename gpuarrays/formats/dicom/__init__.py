"""DICOM whole-slide images. A slide is a series of instances, each in a file of its own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from gpuarrays.errors import OpenError
from gpuarrays.formats.base import Files, UnreadableError, check_series
from gpuarrays.formats.dicom.pyramid import Pyramid, pyramids
from gpuarrays.formats.dicom.series import Member, identify, neighbours
from gpuarrays.model import Layout

__all__ = ["read_layout", "series_id"]


def read_layout(files: Files, series: int) -> Layout:
    found, members = _in_folder(files, series) if files.main.folder else _round_file(files)
    check_series(files, series, len(found))
    nameless = tuple(each.file.path for each in members if each.series is None)
    return replace(found[series].layout, passed_over=nameless)


def series_id(files: Files) -> str | None:
    """The SeriesInstanceUID of the main file, if that is a whole-slide instance."""
    member = None if files.main.folder or files.main.member else identify(files, files.main)
    return (member and member.series) or None


def _round_file(files: Files) -> tuple[list[Pyramid], list[Member]]:
    """The file's own pyramid comes first, and the file overrules any that show the same."""
    main = identify(files, files.main) or Member(files.main, "")
    if not main.series:
        return pyramids(files, [main]), []
    others = [each for each in neighbours(files) if each.file.path != main.file.path]
    found = pyramids(files, [main, *(each for each in others if each.series == main.series)])
    return sorted(found, key=lambda pyramid: not pyramid.holds(main.file)), others


def _in_folder(files: Files, series: int) -> tuple[list[Pyramid], list[Member]]:
    """In the order of the names of their first files, and no more of them than `series` needs."""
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
    in_order = _in_order(files, list(by_series.values()))
    return list(islice(in_order, series + 1 if series >= 0 else None)), members


def _in_order(files: Files, groups: list[list[Member]]) -> Iterator[Pyramid]:
    """A stray file that is damaged, or a label in a series of its own, must not hide a slide."""
    strays, labels = [], []
    for group in groups:
        if all(member.associated is not None for member in group):
            labels.append(group)
            continue
        found = pyramids(files, group)
        if len(group) == 1 and not found[0].is_sound():
            strays += found
        else:
            yield from found
    yield from strays
    for group in labels:
        yield from pyramids(files, group)
