"""Frozen values that the other layers exchange. Nothing here reads a file or touches a GPU."""

from typing import Any, Literal, TypeAlias

from gpuarrays.model.address import FileKey, Url
from gpuarrays.model.encoding import Compressed, Delegated, Encoding, Jpeg, Jpeg2000, Raw, Wrapped
from gpuarrays.model.layout import Calibration, Channel, Description, Direction, Layout, Plate
from gpuarrays.model.level import (
    DelegatedLevel,
    Level,
    Shards,
    TiledLevel,
    TileTable,
    TransposedLevel,
)
from gpuarrays.model.region import Region, along, even_step, grid_shape
from gpuarrays.model.series import Choice, Entry, RawArray, Series, ZarrImage
from gpuarrays.model.tiles import Reads, Tiles

__all__ = [
    "Block",
    "Calibration",
    "Channel",
    "Choice",
    "Chunks",
    "Compressed",
    "Delegated",
    "DelegatedLevel",
    "Description",
    "Device",
    "Direction",
    "Encoding",
    "Entry",
    "FileKey",
    "Jpeg",
    "Jpeg2000",
    "Layout",
    "Level",
    "Plate",
    "Raw",
    "RawArray",
    "Reads",
    "Region",
    "Series",
    "Shards",
    "TileTable",
    "TiledLevel",
    "Tiles",
    "Transport",
    "TransposedLevel",
    "Url",
    "Wrapped",
    "ZarrImage",
    "along",
    "even_step",
    "grid_shape",
]

Block: TypeAlias = Any
"""A NumPy or CuPy array."""

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
"""For each axis, the sizes of the blocks along it."""

Device: TypeAlias = Literal["cuda", "cpu"]
Transport: TypeAlias = Literal["auto", "gds", "staged"]
