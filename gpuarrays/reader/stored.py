"""Tiles as they are stored, for copying them without decoding."""

from dataclasses import replace

from gpuarrays.errors import ArgumentError
from gpuarrays.model import FileKey, Reads, Region, TiledLevel
from gpuarrays.model.tiles import Column
from gpuarrays.reader import plan
from gpuarrays.reader.locate import locate
from gpuarrays.storage import host


def tile_lengths(file: FileKey, level: TiledLevel) -> tuple[Column, Column]:
    """The numbers of all the tiles that have bytes, and how many each has."""
    tiles = locate(file, level, plan.tiles_of(level, Region.whole(level.shape))).tiles
    return tiles.number, tiles.length


def stored_tiles(file: FileKey, level: TiledLevel, region: Region) -> dict[int, memoryview]:
    """The bytes of the tiles under a region, by number. Those that have none are left out."""
    if level.holes:
        raise ArgumentError(
            f"{level.name} of {file.path} has lost tiles, and cannot be copied; use another codec"
        )
    with host.unchanged(file):
        found = locate(file, level, plan.tiles_of(level, region))
        reads = Reads.covering(found.files, found.tiles, gap=host.GAP)
        data = host.read_runs(reads).data
    tiles = replace(found.tiles, offset=reads.offsets)
    return {tile.number: data[tile.offset : tile.offset + tile.length] for tile in tiles}
