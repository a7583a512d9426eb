"""Sizes that no real image reaches. A file that claims more is refused before it costs memory."""

import math
from collections.abc import Sequence

from gpuarrays.formats.base import UnreadableError
from gpuarrays.model import grid_shape

LONGEST_AXIS = 1 << 31
MOST_VALUES = 1 << 50
MOST_TILES = 1 << 25
"""In one level. Its index takes 16 bytes for each."""
LARGEST_TILE = 1 << 31
"""Decoded, in bytes."""
MOST_PADDING = 1 << 27
"""By how many bytes a decoded tile may exceed the part of it that can lie in the image."""
LONGEST_HEADER = 1 << 24
"""Of the formats whose header is text."""
MOST_FILES = 100_000
"""In one image."""


def check_shape(name: str, shape: Sequence[int]) -> None:
    if min(shape, default=0) < 1:
        raise UnreadableError(f"{name} has the shape {tuple(shape)}, and so no pixels")
    if max(shape) > LONGEST_AXIS or math.prod(shape) > MOST_VALUES:
        raise UnreadableError(f"{name} has the shape {tuple(shape)}, which is too large to be true")


def check_tiles(
    name: str, plane: Sequence[int], tile: Sequence[int], pixel_bytes: int, planes: int = 1
) -> None:
    """`plane` and `tile` are (height, width)."""
    size, described = math.prod(tile) * pixel_bytes, f"{name} has tiles of {tile[1]} x {tile[0]}"
    if min(tile) < 1 or size > LARGEST_TILE:
        raise UnreadableError(f"{described} pixels, which are empty or over 2 GiB")
    if size - math.prod(map(min, plane, tile)) * pixel_bytes > MOST_PADDING:
        raise UnreadableError(f"{described} pixels, far larger than the image")
    check_tile_count(name, planes * math.prod(grid_shape(plane, tile)))


def check_tile_count(name: str, count: int) -> None:
    if count > MOST_TILES:
        raise UnreadableError(f"{name} needs {count} tiles, and the limit is {MOST_TILES}")
