"""What both decoders take from a level about the headers of its tiles."""

from gpuarrays.bitstreams.jpeg import BLOCK_EDGE, LARGEST_MCU, START_OF_IMAGE, table_segments
from gpuarrays.model import Jpeg, TiledLevel


def largest_frame(level: TiledLevel, encoding: Jpeg) -> tuple[int, int]:
    """The height and width that a tile's frame may have: the tile's, padded to whole MCUs."""
    step = BLOCK_EDGE if encoding.bare else LARGEST_MCU  # An interval is whole MCUs already.
    height, width = (-(-edge // step) * step for edge in level.tile_shape)
    return height, width


def preamble(encoding: Jpeg, plane: int) -> bytes:
    """The segments that are read before each tile of a plane."""
    tables = encoding.tables[plane]
    return tables[len(START_OF_IMAGE) :] if encoding.bare else table_segments(tables)
