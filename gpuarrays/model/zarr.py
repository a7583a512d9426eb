"""The names and numbers in a Zarr store that its reader and its writer have to agree on."""

ROOT_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
"""A folder with one of these is a store. The first that is there stands for its version."""
ZIP_SIGNATURE = b"PK\x03\x04"
"""Starts each member of a zip file, and so the file."""

ATTRIBUTE = "gpuarrays"
"""Holds what OME-NGFF has no place for."""
VERSION = 1
"""Of that attribute."""
JPEG_CODEC = "gpuarrays.jpeg"
LABELS = "labels"
SYSTEMS, TRANSFORMS = "coordinateSystems", "coordinateTransformations"

LAYOUT, INDEX, OME_XML = "bioformats2raw.layout", "OME", "METADATA.ome.xml"
"""The attribute of a store of several images, the group that lists them, and its file."""

METHODS = {
    "mean": {
        "description": "Each level is the 2 x 2 mean of the one before, rounded half to even."
    },
    "mode": {"description": "Each level has the commonest value of each 2 x 2 of the one before."},
}
"""The ``type`` and ``metadata`` of our pyramids. The reader knows stored ones by these words."""
VOLUME_METHODS = {
    "mean": {"description": "Each voxel is the mean of those under it, rounded half to even."},
    "mode": {"description": "Each voxel has the commonest value of those under it."},
}
"""For levels that halve other axes. Such a pyramid always has the `ATTRIBUTE`."""

ABSENT = 2**64 - 1
"""In a shard's table, the offset and the length of a chunk that is not stored."""
LOST = "is missing, though gpuarrays wrote it"
CUT = "is cut short"
ENTRY_BYTES = 16
CHECKSUM_BYTES = 4
