"""One Zarr array as a level. zarr-python reads those whose codecs the reader does not know."""

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.core.sync import sync
from zarr.storage import StorePath

from gpuarrays.errors import CorruptTileError, FormatError, GPUArraysError, MissingFileError
from gpuarrays.formats.limits import LARGEST_TILE, LONGEST_AXIS, MOST_VALUES
from gpuarrays.formats.zarr.tiling import Chain, as_tiles
from gpuarrays.model import DelegatedLevel, FileKey, Level, Region
from gpuarrays.model.zarr import ATTRIBUTE, ENTRY_BYTES

_NAMES = "_ARRAY_DIMENSIONS"


def read_level(
    file: FileKey, array: Any, name: str, axes: str, *, ours: bool, listed: bool = True
) -> Level:
    """`ours` is whether its group says that `to_zarr` wrote it. If `listed`, it has metadata."""
    if array.dtype.kind not in "biufc" or not array.size:
        raise FormatError(f"{file.path} holds {array.shape} of {array.dtype}, which is no image")
    dtype, metadata = array.dtype.newbyteorder("="), array.metadata.to_dict()
    chain = Chain.of(array, metadata)
    _check_sizes(file, array, chain)
    background = 0 if array.fill_value is None else dtype.type(array.fill_value).item()
    document = posixpath.join(array.path, "zarr.json" if "codecs" in metadata else ".zarray")
    dense = (ours or ATTRIBUTE in array.attrs) and _is_encoded_as_ours(array, metadata, chain)
    # A table at the end is lost when its shard is cut short, but one at the start is not.
    chunks = _Chunks(file, array, 0 if chain.table_at_end else chain.entries, document * listed)
    level = DelegatedLevel(
        name,
        axes,
        array.shape,
        dtype,
        background,
        chain.chunk,
        chain.name,
        "zarr-python",
        chunks.read,
    )
    return as_tiles(level, array, chain, chunks.document, dense=dense) or level


def _is_encoded_as_ours(array: Any, metadata: Mapping[str, Any], chain: Chain) -> bool:
    """Programs copy attributes to arrays of their own, in which chunks may well be absent."""
    if "codecs" in metadata:
        return bool(chain.sharding) and chain.codecs[-1][0] == "crc32c"
    compressor = metadata["compressor"] or {"level": 1}
    level = compressor.get("clevel" if compressor.get("cname") == "zlib" else "level")
    return (metadata["dimension_separator"], level) == ("/", 1) and _NAMES in array.attrs


def _check_sizes(file: FileKey, array: Any, chain: Chain) -> None:
    chunk = chain.chunk
    if 0 in (*chunk, *chain.file_shape) or math.prod(chunk) * array.dtype.itemsize > LARGEST_TILE:
        raise FormatError(f"{file.path} has chunks of {chunk}, which are empty or over 2 GiB")
    if max(array.shape) > LONGEST_AXIS or math.prod(array.shape) > MOST_VALUES:
        raise FormatError(f"{file.path} has the shape {array.shape}, which is too large to be true")


def _needs(entries: int, data: NDArray[np.uint8]) -> int:
    """The least size of a chunk's file, or of a shard that starts with a table of `entries`."""
    size = entries * ENTRY_BYTES
    if len(data) < size:
        return size
    return int(data[:size].view("<i8").reshape(-1, 2).sum(axis=1).max(initial=1))


@dataclass(frozen=True)
class _Chunks:
    """Reads through zarr-python, which would take any chunk that it does not find for empty."""

    file: FileKey
    array: Any
    entries: int
    document: str

    def read(self, region: Region) -> NDArray[Any]:
        absent: set[str] = set()
        store = self.array.store.watched(partial(_needs, self.entries), absent)
        array = zarr.AsyncArray(self.array.metadata, StorePath(store, self.array.path))
        pixels = _read(zarr.Array(array), region)
        if absent and self.document and sync(StorePath(store, self.document).get()) is None:
            raise MissingFileError(f"{self.file.path} has gone, or has lost {self.document}")
        return pixels


def _read(array: Any, region: Region) -> NDArray[Any]:
    try:
        return np.asarray(array[region.key], array.dtype.newbyteorder("="))
    except Exception as error:  # Each codec library has exception classes of its own.
        cause = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, GPUArraysError | MemoryError):
            raise cause from None
        raise CorruptTileError(str(cause) or repr(cause)) from error
