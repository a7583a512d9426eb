"""The axes along which an OME image's planes lie, and the place of each plane on them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar
from xml.etree.ElementTree import Element

from tifffile import TIFF

from gpuarrays.formats import text, xml

T = TypeVar("T")


def declared_sizes(pixels: Element) -> dict[str, int]:
    """Of c, z and t, slowest first."""
    order = pixels.get("DimensionOrder", "").strip().upper()
    sizes = {axis: xml.integer(pixels, f"Size{axis}", 1) for axis in "TZC"}
    if 0 in sizes.values():
        raise xml.InvalidXmlError("its XML gives an axis the length 0")
    if order[:2] == "XY" and sorted(order[2:]) == sorted(sizes):
        return {axis: sizes[axis] for axis in reversed(order[2:])}
    if sum(size > 1 for size in sizes.values()) > 1:
        raise xml.InvalidXmlError(f"its XML gives the DimensionOrder {order!r:.40}")
    return sizes


def in_planes(sizes: Mapping[str, int], samples: int) -> dict[str, int]:
    """SizeC counts samples. Writers get SamplesPerPixel wrong, so `samples` is the page's."""
    channels, left_over = divmod(sizes["C"], samples)
    return dict(sizes) if left_over else {**sizes, "C": channels}


def place(
    sizes: Mapping[str, int], entries: Sequence[Element], runs: Sequence[Sequence[T]]
) -> list[T | None]:
    """Each entry's run of planes, laid from its first c, z and t onwards."""
    starts: list[int | None] = [0] * len(entries)
    for axis, size in sizes.items():
        firsts = [xml.integer(entry, f"First{axis}", 0) for entry in entries]
        origin = int((min(firsts), max(firsts)) == (1, size))  # Some writers count from 1.
        # ImageJ keeps the entries of planes that it has cropped away.
        starts = [
            None if start is None or first - origin >= size else start * size + first - origin
            for start, first in zip(starts, firsts, strict=True)
        ]
    planes: list[T | None] = [None] * math.prod(sizes.values())
    for start, run in zip(starts, runs, strict=True):
        if start is not None:
            planes[start : start + len(run)] = run[: len(planes) - start]
    return planes


def unfolded(sizes: Mapping[str, int], notes: Sequence[Element]) -> Iterator[tuple[str, int]]:
    """With the axes, such as angle or lifetime, that a Modulo annotation folds into c, z or t."""
    for axis, size in sizes.items():
        along = next((e for note in notes for e in note.iter(f"ModuloAlong{axis}")), None)
        if along is not None and (inner := _length(along)) and size % inner == 0:
            letter = TIFF.AXES_CODES.get(along.get("Type", ""), "Q").lower()
            yield axis.lower(), size // inner
            yield "q" if letter in "tczyxs" else letter, inner
        else:
            yield axis.lower(), size


def _length(along: Element) -> int:
    start, end = text.number(along.get("Start")), text.number(along.get("End"))
    if start is None or end is None:
        return len(along.findall("Label"))
    steps = (end - start) / (text.number(along.get("Step")) or 1)
    return math.floor(steps + 1e-6) + 1 if 0 <= steps < math.inf else 0
