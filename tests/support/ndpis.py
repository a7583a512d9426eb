"""Builds Hamamatsu NDPI files."""

import re
import struct
from dataclasses import dataclass, field

import numpy as np

from tests.support import files

DRI = 0xDD
LENS, Z_OFFSET, STARTS, HIGH_WORDS, FILTER_SET = 65421, 65424, 65426, 65432, 65434
CAPTURE_MODE, SETTINGS = 65441, 65449
_KINDS = dict.fromkeys((258, 259, 262, 277, 65420), (3, "<u2"))
_KINDS |= dict.fromkeys((65422, 65423, Z_OFFSET), (9, "<i4"))
_KINDS |= {282: (5, "<u4"), 283: (5, "<u4"), 296: (3, "<u2"), LENS: (11, "<f4")}


@dataclass
class Page:
    shape: tuple
    header: bytes
    intervals: list
    """Each with its marker. A number among them is a hole that follows an interval."""
    tags: dict = field(default_factory=dict)
    """None leaves a tag out, and a function changes its value."""
    pixels: np.ndarray = None


def with_size(header, height, width):
    segments = files.split(header)[0]
    size = struct.pack(">HH", *(n * (n < 2**16) for n in (height, width)))
    return b"\xff\xd8" + b"".join(
        s[:5] + size + s[9:] if s[1] == files.SOF0 else s for s in segments
    )


def with_markers(scans):
    markers = [bytes([0xFF, 0xD0 + n % 8]) for n in range(len(scans) - 1)] + [b"\xff\xd9"]
    return [scan + marker for scan, marker in zip(scans, markers, strict=True)]


def cut_up(pixels, mcus, **options):
    """The header of the pixels' JPEG stream, and its intervals without their markers."""
    stream = files.encode(pixels, restart_marker_blocks=mcus, **{"subsampling": 0} | options)
    scan = files.split(stream)[1]
    return stream[: -len(scan)], re.split(rb"\xff[\xd0-\xd7]", scan[:-2])


def scan(pixels, mcus=4, tags=None, **options):
    """A page of intervals of `mcus` MCUs. Its pixels are those of each decoded alone."""
    header, scans = cut_up(pixels, mcus, **options)
    sampling = options.get("subsampling") if pixels.ndim == 3 else None
    height, width = {"4:2:2": (8, 16), "4:2:0": (16, 16)}.get(sampling, (8, 8))
    alone = with_size(header, height, width * mcus)
    tiles = [files.decode(alone + data + b"\xff\xd9") for data in scans]
    decoded = files.paste(tiles, pixels.shape)
    return Page(pixels.shape, header, with_markers(scans), tags or {}, decoded)


def whole(pixels, tags=None, **options):
    """A page whose stream has no McuStarts."""
    stream = files.encode(pixels, **options)
    return Page(pixels.shape, b"", [stream], {STARTS: None} | (tags or {}), files.decode(stream))


def repeated(pixels, shape, mcus, tags=None, **options):
    """A page of any size, which repeats these pixels. Both are whole intervals of 8 rows."""
    header, scans = cut_up(pixels, mcus, **options)
    grid = np.arange(len(scans)).reshape(len(pixels) // 8, -1)
    rows, columns = np.ogrid[: shape[0] // 8, : shape[1] // (8 * mcus)]
    picks = grid[rows % len(grid), columns % grid.shape[1]].ravel().tolist()
    ended = [[data + bytes([0xFF, 0xD0 + n]) for n in range(8)] for data in scans]
    intervals = [ended[pick][n % 8] for n, pick in enumerate(picks)]
    intervals[-1] = scans[picks[-1]] + b"\xff\xd9"
    return Page((*shape, *pixels.shape[2:]), with_size(header, *shape), intervals, tags or {})


def write_large(path, edge=30_720, tile_width=2048, pixels=None):
    """One square level, for timing. `pixels` are repeated over it, at a scanner's quality."""
    pixels = files.picture(256, 2 * tile_width) if pixels is None else pixels
    height, width = len(pixels) // 8 * 8, pixels.shape[1] // tile_width * tile_width
    page = repeated(pixels[:height, :width], (edge, edge), tile_width // 8, quality=80)
    return write(path, [page])


def write(path, pages, gap=0):
    """As a scanner does: each stream, its tags' values, then its directory. `gap` is a hole."""
    with path.open("wb") as file:
        file.write(b"II*\0" + bytes(8))
        file.seek(gap, 1)
        link = 4
        for page in pages:
            entries = [_entry(file, *tag) for tag in sorted(_write_stream(file, page).items())]
            at = file.seek(file.tell() % 2, 1)
            file.write(struct.pack("<H", len(entries)) + b"".join(e[:12] for e in entries))
            file.write(bytes(8) + b"".join(e[12:] for e in entries))
            file.seek(link)
            file.write(struct.pack("<Q", at))
            link = at + 2 + 12 * len(entries)
            file.seek(0, 2)
    return path


def _write_stream(file, page):
    """Returns the page's tags."""
    offset, starts = file.tell(), []
    length = file.write(page.header)
    for part in page.intervals:
        if isinstance(part, int):
            file.seek(part, 1)
            length += part
        else:
            starts.append(length)
            length += file.write(part)
    high, low = np.divmod(starts, 2**32)
    (height, width), samples = page.shape[:2], (*page.shape, 1)[2]
    tags = {256: width, 257: height, 258: [8] * samples, 259: 7, 271: "Hamamatsu", 273: offset}
    tags |= {262: files.YCBCR if samples == 3 else files.GREY, 277: samples, 278: height}
    tags |= {279: length, 282: [40_000, 1], 283: [20_000, 1], 296: 3, 65420: 1, LENS: 20}
    tags |= {Z_OFFSET: 0, STARTS: low, HIGH_WORDS: high if high.any() else None}
    tags |= {tag: new(tags[tag]) if callable(new) else new for tag, new in page.tags.items()}
    return {tag: value for tag, value in tags.items() if value is not None}


def _entry(file, tag, value):
    """A directory's entry, with the high word of its value."""
    if isinstance(value, str | bytes):
        data = (value.encode() if isinstance(value, str) else value) + b"\0"
        kind, count = 2, len(data)
    elif tag in (273, 279):
        return struct.pack("<HHIQ", tag, 4, 1, value)
    else:
        kind, dtype = _KINDS.get(tag, (4, "<u4"))
        data, count = np.array(value, dtype).tobytes(), np.size(value) // (1 + (kind == 5))
    if len(data) > 4 or kind == 2:  # Text is never in its entry, however short.
        at = file.seek(file.tell() % 2, 1)
        file.write(data)
        data = struct.pack("<Q", at)
    return struct.pack("<HHI8s", tag, kind, count, data)
