"""One Zarr array as a level. The reader fetches the shards that it can decode itself."""

import base64
import posixpath
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import CorruptTileError, FormatError, GPUArraysError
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
from gpuarrays.model.zarr import JPEG_CODEC

_LARGEST_CHUNK = 1 << 31


def read_level(file: FileKey, array: Any, name: str, axes: str) -> Level:
    if array.dtype.kind not in "biufc" or not array.size:
        raise FormatError(f"{file.path} holds {array.shape} of {array.dtype}, which is no image")
    dtype, metadata = array.dtype.newbyteorder("="), array.metadata.to_dict()
    background = 0 if array.fill_value is None else dtype.type(array.fill_value).item()
    level = DelegatedLevel(
        name,
        axes,
        array.shape,
        dtype,
        background,
        array.chunks,
        _codec_name(metadata),
        partial(_read, array),
    )
    if np.prod(level.chunk_shape, dtype=float) * dtype.itemsize > _LARGEST_CHUNK:
        raise FormatError(f"{file.path} has chunks of {level.chunk_shape}, which exceed 2 GiB")
    match metadata.get("codecs"):
        case [{"name": "sharding_indexed", "configuration": sharding}] if not file.url:
            return _sharded(level, array, sharding) or level
    return level


def _read(array: Any, region: Region) -> NDArray[Any]:
    try:
        return np.asarray(array[region.key], array.dtype.newbyteorder("="))
    except (GPUArraysError, MemoryError):
        raise
    except Exception as error:  # Each codec library has exception classes of its own.
        raise CorruptTileError(str(error) or repr(error)) from error


def _codec_name(metadata: Mapping[str, Any]) -> str:
    if "codecs" not in metadata:
        return str((metadata["compressor"] or {}).get("id", Raw.name))
    codecs = metadata["codecs"]
    if codecs[0]["name"] == "sharding_indexed":
        codecs = codecs[0]["configuration"]["codecs"]
    names = [codec["name"] for codec in codecs if codec["name"] not in ("bytes", "crc32c")]
    return " + ".join(names) or Raw.name


def _sharded(level: DelegatedLevel, array: Any, sharding: Mapping[str, Any]) -> Level | None:
    """The level as tiles, if its chunks are laid out and encoded in a way that the reader knows."""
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
    shards = Shards(shard, key, sharding.get("index_location", "end") == "end", checksummed)
    encoding = Wrapped(inner, chunk[:y], "zstd" in names, "crc32c" in names)
    tiled = TiledLevel(
        level.name, axes, shape, level.dtype, level.background, chunk[y : y + 2], shards, encoding
    )
    if axes == level.axes:
        return tiled
    return TransposedLevel(
        level.name, level.axes, level.shape, level.dtype, level.background, tiled, order
    )


def _encoding(level: Level, codec: Mapping[str, Any], wrappers: list[str]) -> Raw | Jpeg | None:
    if codec["name"] == "bytes" and wrappers in ([], ["zstd"], ["crc32c"], ["zstd", "crc32c"]):
        return Raw(swapped=_endian(codec) != sys.byteorder)
    if codec["name"] == JPEG_CODEC and wrappers in ([], ["crc32c"]) and level.axes.endswith("yx"):
        planes = np.prod(
            [n for axis, n in zip(level.axes[:-2], level.shape, strict=False) if axis != "c"],
            dtype=int,
        )
        settings = codec["configuration"]
        tables = (base64.b64decode(settings["tables"]),) * int(planes)
        return Jpeg(tables, settings["components"] == "ycbcr")
    return None


def _endian(codec: Mapping[str, Any]) -> str:
    endian = codec.get("configuration", {}).get("endian") or "little"
    return str(getattr(endian, "value", endian))
