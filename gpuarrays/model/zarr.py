"""The names and numbers in a Zarr store that its reader and its writer have to agree on."""

ROOT_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
"""A folder with one of these is a store. The first that is there stands for its version."""

ATTRIBUTE = "gpuarrays"
"""Holds what OME-NGFF has no place for."""
JPEG_CODEC = "gpuarrays.jpeg"
LABELS = "labels"

ABSENT = 2**64 - 1
"""In a shard's table, the offset and the length of a chunk that is not stored."""
ENTRY_BYTES = 16
CHECKSUM_BYTES = 4
