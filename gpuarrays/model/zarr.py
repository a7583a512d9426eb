"""The names and numbers in a Zarr store that its reader and its writer have to agree on."""

from collections.abc import Sequence

ROOT_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
"""A folder with one of these is a store. The first that is there stands for its version."""

ATTRIBUTE = "gpuarrays"
"""Holds what OME-NGFF has no place for."""
JPEG_CODEC = "gpuarrays.jpeg"
LABELS = "labels"

ABSENT = 2**64 - 1
"""In a shard's table, the offset and the length of a chunk that is not stored."""
CHECKSUM_BYTES = 4

AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
"""Every axis that an OME-Zarr image may have, in the order that the specification demands."""

_MOST_SAMPLES = 4


def guess_axes(shape: Sequence[int]) -> str:
    """For an array whose axes have no names: y and x come last, or before a few channels."""
    interleaved = len(shape) > 2 and shape[-1] <= _MOST_SAMPLES < shape[-3]
    return ("yxc" if interleaved else "yx").rjust(len(shape), "q")
