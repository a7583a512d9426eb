"""The head of a BigTIFF: every directory, as tifffile writes it, and each level's blank tile."""

import io
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tifffile

from gpuarrays.model import Description
from gpuarrays.model.tiles import Column
from gpuarrays.writing.container import StoredPyramid
from gpuarrays.writing.tiff.encodings import TILE_MULTIPLE
from gpuarrays.writing.tiff.levels import TiffLevel

_PER_CENTIMETRE = 1e4
_SETTLED_LAST = (
    *("TileOffsets", "TileByteCounts"),
    *("ImageLength", "ImageWidth", "TileLength", "TileWidth"),
)


class Structure:
    """Its size is settled from the start, so that tiles can be placed after it as they arrive."""

    def __init__(self, pyramids: Sequence[StoredPyramid[TiffLevel]], xml: bytes) -> None:
        self._pyramids, self._stream = pyramids, io.BytesIO()
        with tifffile.TiffWriter(self._stream, bigtiff=True, byteorder="<") as writer:
            for pyramid in pyramids:
                described = pyramid.plan.image.description
                for number, level in enumerate(pyramid.levels):
                    options = _options(level, described, number)
                    if number == 0:
                        options["subifds"] = len(pyramid.levels) - 1
                        options["description"] = xml if pyramid is pyramids[0] else None
                    writer.write(itertools.repeat(b"", math.prod(level.grid)), **options)
        self._blanks = {}
        for level in (level for pyramid in pyramids for level in pyramid.levels):
            self._blanks[level.path] = self._stream.seek(0, io.SEEK_END), len(level.blank)
            self._stream.write(level.blank)
        self.size = len(self._stream.getbuffer())

    def filled(self, places: Mapping[str, Column], xml: bytes) -> bytes:
        """With the offsets and lengths of each level's tiles, by its path, and XML as long."""
        self._stream.seek(0)
        with tifffile.TiffFile(self._stream, mode="r+", is_ome=False) as tiff:
            tiff.pages.first.tags["ImageDescription"].overwrite(xml, erase=False)
            for level, plane, page in self._pages(tiff):
                tiles = places[level.path].reshape(2, level.planes, -1)[:, plane]
                tiles = np.where(tiles[1], tiles, np.c_[self._blanks[level.path]].T)
                values = [*tiles.tolist(), *level.plan.shape[-2:], *level.plan.chunk[-2:]]
                settled = zip(_SETTLED_LAST, values, strict=True)
                for name, value in (*settled, *level.corrections.items()):
                    page.tags[name].overwrite(value)
        head = self._stream.getvalue()
        assert len(head) == self.size
        return head

    def _pages(self, tiff: tifffile.TiffFile) -> Iterator[tuple[TiffLevel, int, Any]]:
        pages = iter(tiff.pages)
        for pyramid in self._pyramids:
            for plane in range(pyramid.levels[0].planes):
                page: Any = next(pages)
                for level, each in zip(pyramid.levels, [page, *(page.pages or ())], strict=True):
                    yield level, plane, each


def _options(level: TiffLevel, described: Description, number: int) -> dict[str, Any]:
    plan, is_colour = level.plan, level.samples > 1
    # tifffile refuses the sizes that some scanners' tiles have, so it gets as many larger ones.
    tile = [-(-edge // TILE_MULTIPLE) * TILE_MULTIPLE for edge in plan.chunk[-2:]]
    shape = np.multiply(tile, level.grid[-2:]).tolist()
    options = {
        "shape": (level.planes, *shape, *[level.samples] * is_colour),
        "dtype": plan.dtype,
        "tile": tile,
        "photometric": "rgb" if is_colour else "minisblack",
        "planarconfig": "contig" if is_colour else None,
        "extrasamples": ["unassalpha"] if level.samples == 4 else None,
        "subfiletype": tifffile.FILETYPE.REDUCEDIMAGE if number else None,
        "iccprofile": None if number else described.icc_profile,
        "software": "gpuarrays",
        "metadata": None,
    }
    density = _PER_CENTIMETRE / np.array(described.mpp or np.inf) / 2**number
    if ((density > 1e-6) & (density < 2**31)).all():  # The tag is a ratio of 32-bit integers.
        options |= {"resolution": tuple(density.tolist()), "resolutionunit": "centimeter"}
    return options | dict(level.tags)
