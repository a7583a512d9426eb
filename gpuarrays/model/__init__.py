"""Frozen values that the other layers exchange. Nothing here reads a file or touches a GPU."""

from typing import Any, Literal, TypeAlias

from gpuarrays.model.encoding import Delegated, Encoding, Jpeg, Raw
from gpuarrays.model.layout import FileKey, Layout, Level
from gpuarrays.model.region import Region, along
from gpuarrays.model.runs import Runs
from gpuarrays.model.tiles import Tiles

__all__ = [
    "Block",
    "Chunks",
    "Delegated",
    "Device",
    "Encoding",
    "FileKey",
    "Jpeg",
    "Layout",
    "Level",
    "Raw",
    "Region",
    "Runs",
    "Tiles",
    "Transport",
    "along",
]

Block: TypeAlias = Any
"""A NumPy or CuPy array."""

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
"""For each axis, the sizes of the blocks along it."""

Device: TypeAlias = Literal["cuda", "cpu"]
Transport: TypeAlias = Literal["auto", "gds", "staged"]
