"""One Zarr array as a level. The reader fetches the shards that it can decode itself."""

import base64
import math
import posixpath
import sys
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
from gpuarrays.model import (
    DelegatedLevel,
    FileKey,
    Jpeg,
    Level,
    Raw,
    Region,
    Shards,
    TiledLevel,
    TransposedLevel,
    Wrapped,
)
from gpuarrays.model.zarr import ATTRIBUTE, ENTRY_BYTES, JPEG_CODEC, LOST

_NAMES = "_ARRAY_DIMENSIONS"


def read_level(
    file: FileKey, array: Any, name: str, axes: str, *, ours: bool, listed: bool = True
) -> Level:
    """`ours` is whether its group says that `to_zarr` wrote it. If `listed`, it has metadata."""
    if array.dtype.kind not in "biufc" or not array.size:
        raise FormatError(f"{file.path} holds {array.shape} of {array.dtype}, which is no image")
    dtype, metadata = array.dtype.newbyteorder("="), array.metadata.to_dict()
    _check_sizes(file, array)
    background = 0 if array.fill_value is None else dtype.type(array.fill_value).item()
    (first, *outer) = metadata.get("codecs", [{}])
    sharding = (
        first["configuration"] if first.get("name") == "sharding_indexed" and not outer else {}
    )
    # A table at the end is lost when its shard is cut short, but one at the start is not.
    at_start = _text(sharding.get("index_location")) == "start"
    entries = math.prod(array.shards) // math.prod(array.chunks) if at_start else 0
    document = posixpath.join(array.path, "zarr.json" if "codecs" in metadata else ".zarray")
    dense = (ours or ATTRIBUTE in array.attrs) and _is_encoded_as_ours(array, metadata, sharding)
    chunks = _Chunks(file, array, entries, document if listed else "", dense)
    codec = _codec_name(metadata)
    level = DelegatedLevel(
        name, axes, array.shape, dtype, background, array.chunks, codec, "zarr-python", chunks.read
    )
    return (sharding and not file.url and _sharded(level, chunks, sharding)) or level


def _is_encoded_as_ours(array: Any, metadata: Mapping[str, Any], sharding: Any) -> bool:
    """Programs copy attributes to arrays of their own, in which chunks may well be absent."""
    if "codecs" in metadata:
        return bool(sharding) and sharding["codecs"][-1]["name"] == "crc32c"
    level = (metadata["compressor"] or {"level": 1}).get("level")
    return (metadata["dimension_separator"], level) == ("/", 1) and _NAMES in array.attrs


def _check_sizes(file: FileKey, array: Any) -> None:
    shard = array.shards or array.chunks
    if (
        0 in (*array.chunks, *shard)
        or math.prod(array.chunks) * array.dtype.itemsize > LARGEST_TILE
    ):
        raise FormatError(
            f"{file.path} has chunks of {array.chunks}, which are empty or over 2 GiB"
        )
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
    dense: bool

    def read(self, region: Region) -> NDArray[Any]:
        absent: set[str] = set()
        store = self.array.store.watched(partial(_needs, self.entries), absent)
        array = zarr.AsyncArray(self.array.metadata, StorePath(store, self.array.path))
        pixels = _read(zarr.Array(array), region)
        if absent and self.document and sync(StorePath(store, self.document).get()) is None:
            raise MissingFileError(f"{self.file.path} has gone, or has lost {self.document}")
        if absent and self.dense:
            raise CorruptTileError(f"{min(absent)} {LOST}")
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


def _codec_name(metadata: Mapping[str, Any]) -> str:
    if "codecs" not in metadata:
        return str((metadata["compressor"] or {}).get("id", Raw.name))
    codecs = metadata["codecs"]
    if codecs[0]["name"] == "sharding_indexed":
        codecs = codecs[0]["configuration"]["codecs"]
    names = [codec["name"] for codec in codecs if codec["name"] not in ("bytes", "crc32c")]
    return " + ".join(names) or Raw.name


def _sharded(level: DelegatedLevel, chunks: _Chunks, sharding: Mapping[str, Any]) -> Level | None:
    """The level as tiles, if its chunks are laid out and encoded in a way that the reader knows."""
    array = chunks.array
    (first, *wrappers), (table, *table_wrappers) = sharding["codecs"], sharding["index_codecs"]
    names = [codec["name"] for codec in wrappers]
    checksummed = [codec["name"] for codec in table_wrappers] == ["crc32c"]
    if table["name"] != "bytes" or _endian(table) != "little" or len(table_wrappers) > checksummed:
        return None

    order, inner = tuple(range(len(level.shape))), _encoding(level, first, names)
    if isinstance(inner, Jpeg) and "c" in level.axes:
        order = tuple(sorted(order, key=lambda axis: level.axes[axis] == "c"))

    def stored(values: Any) -> tuple[Any, ...]:
        return tuple(values[axis] for axis in order)

    def key(index: tuple[int, ...]) -> str:
        place = tuple(index[axis] for axis in np.argsort(order))
        return posixpath.join(str(array.path), str(array.metadata.encode_chunk_key(place)))

    axes, shape = "".join(stored(level.axes)), stored(level.shape)
    chunk, shard, y = stored(array.chunks), stored(array.shards), axes.index("y")
    whole_pixels = len(axes) <= y + 3 and shape[y + 2 :] == chunk[y + 2 :] == shard[y + 2 :]
    if inner is None or axes[y:][:2] != "yx" or not whole_pixels:
        return None
    if isinstance(inner, Jpeg) and ({*chunk[:y]} - {1} or shape[y + 2 :] not in ((), (1,), (3,))):
        return None
    at_end = _text(sharding.get("index_location")) != "start"
    shards = Shards(shard, key, at_end, checksummed, chunks.document, chunks.dense)
    compression: Any = next((name for name in names if name != "crc32c"), None)
    encoding = Wrapped(inner, chunk[:y], compression, "crc32c" in names)
    tiled = TiledLevel(
        level.name, axes, shape, level.dtype, level.background, chunk[y : y + 2], shards, encoding
    )
    if axes == level.axes:
        return tiled
    return TransposedLevel(
        level.name, level.axes, level.shape, level.dtype, level.background, tiled, order
    )


def _encoding(level: Level, codec: Mapping[str, Any], wrappers: list[str]) -> Raw | Jpeg | None:
    wrappers = wrappers[:-1] if wrappers[-1:] == ["crc32c"] else wrappers
    if codec["name"] == "bytes" and wrappers in ([], ["zstd"], ["gzip"]):
        return Raw(swapped=_endian(codec) != sys.byteorder)
    if codec["name"] == JPEG_CODEC and not wrappers and level.axes.endswith("yx"):
        planes = np.prod(
            [n for axis, n in zip(level.axes[:-2], level.shape, strict=False) if axis != "c"],
            dtype=int,
        )
        settings = codec["configuration"]
        tables = (base64.b64decode(settings["tables"]),) * int(planes)
        return Jpeg(tables, settings["components"] == "ycbcr")
    return None


def _endian(codec: Mapping[str, Any]) -> str:
    return _text(codec.get("configuration", {}).get("endian") or "little")


def _text(setting: Any) -> str:
    """Some versions of zarr-python give an enum."""
    return str(getattr(setting, "value", setting))
