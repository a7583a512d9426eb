"""One Zarr array: its metadata, and the files that hold each shard.

Zarr v2 has no shards. There the word means the chunks that one task writes, each to its own file.
"""

import itertools
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays.codecs import checksums, encode
from gpuarrays.codecs.encode import Compression, Packed
from gpuarrays.model import Block, Chunks, Region, grid_shape
from gpuarrays.model.zarr import ABSENT
from gpuarrays.runtime import pinned

Index = tuple[int, ...]

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CHECKSUM = {"name": "crc32c"}


@dataclass(frozen=True)
class File:
    size: int
    pieces: Iterable[bytes | memoryview]
    """Each is valid until the next is asked for."""


class Codec(Protocol):
    @property
    def lossless(self) -> bool: ...

    def metadata(self, zarr_format: int) -> Any:
        """The ``compressor`` of Zarr v2, or the ``codecs`` of a chunk in Zarr v3."""

    def encode(self, array: "ZarrArray", region: Region, block: Block) -> Packed:
        """The chunks, in C order, of the shard that covers `region`."""


@dataclass(frozen=True)
class Compressed:
    name: Compression
    lossless = True

    def metadata(self, zarr_format: int) -> Any:
        settings: dict[str, Any] = {"level": encode.LEVEL}
        if zarr_format == 2:
            return None if self.name == "none" else {"id": self.name, **settings}
        if self.name == "none":
            return [_LITTLE_ENDIAN, CHECKSUM]
        settings |= {"checksum": False} if self.name == "zstd" else {}
        return [_LITTLE_ENDIAN, {"name": self.name, "configuration": settings}, CHECKSUM]

    def encode(self, array: "ZarrArray", region: Region, block: Block) -> Packed:
        return encode.encode(block, array.chunk, self.name, checksum=array.zarr_format == 3)


@dataclass(frozen=True)
class ZarrArray:
    path: str
    """From the root of the output. It is empty if the array is the root."""
    zarr_format: int
    axes: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: float
    plane: tuple[int, ...]
    """The neighbouring axes, two unless there is only one, along which chunks are cut."""
    chunk: tuple[int, ...]
    shard: tuple[int, ...]
    codec: Codec

    @property
    def shards(self) -> Chunks:
        return tuple(normalize_chunks(self.shard, self.shape))

    def region(self, index: Index) -> Region:
        steps = zip(index, self.shard, strict=True)
        return Region(tuple(range(n * step, (n + 1) * step) for n, step in steps)).clip(self.shape)

    def folders(self) -> list[str]:
        counts = grid_shape(self.shape, self.shard if self.zarr_format == 3 else self.chunk)
        return [self._key(index) for index in np.ndindex(*counts[:-1])]

    def files(self, index: Index, block: Block) -> dict[str, File]:
        """Encode a shard, of which `block` is all that lies in the array."""
        region = self.region(index)
        packed, grid = self.codec.encode(self, region, block), grid_shape(region.shape, self.chunk)
        lengths, ends = packed.lengths, np.cumsum(packed.lengths)
        if self.zarr_format == 2:
            first, data = np.floor_divide(region.start, self.chunk), pinned.download(packed.data)
            keys = map(self._key, itertools.product(*map(range, first, first + grid)))
            parts = zip(keys, np.split(data, ends[:-1]), strict=True)
            return {key: File(part.size, [part.data]) for key, part in parts}
        entries = np.column_stack((ends - lengths, lengths)).astype("<u8")
        entries[lengths == 0] = ABSENT
        table = np.full((*grid_shape(self.shard, self.chunk), 2), ABSENT, "<u8")
        table[tuple(map(slice, grid))] = entries.reshape(*grid, 2)
        tail = (text := table.tobytes()) + checksums.suffix(text)
        pieces = itertools.chain(pinned.pieces(packed.data), [tail])
        return {self._key(index): File(int(ends[-1]) + len(tail), pieces)}

    def metadata(self) -> dict[str, Any]:
        codecs, fill = self.codec.metadata(self.zarr_format), _as_json(self.dtype.type(self.fill))
        if self.zarr_format == 2:
            return {
                "zarr_format": 2,
                "shape": self.shape,
                "chunks": self.chunk,
                "dtype": self.dtype.newbyteorder("<").str,
                "fill_value": fill,
                "order": "C",
                "filters": None,
                "compressor": codecs,
                "dimension_separator": "/",
            }
        sharding = {
            "chunk_shape": self.chunk,
            "codecs": codecs,
            "index_codecs": [_LITTLE_ENDIAN, CHECKSUM],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shard}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": fill,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        } | ({"dimension_names": list(self.axes)} if self.axes else {})

    def documents(self, attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The metadata files by their paths."""
        if self.zarr_format == 3:
            documents = {"zarr.json": self.metadata() | {"attributes": attributes or {}}}
        else:
            names = {"_ARRAY_DIMENSIONS": list(self.axes)} if self.axes else {}
            documents = {".zattrs": {**names, **(attributes or {})}, ".zarray": self.metadata()}
        return {posixpath.join(self.path, name): content for name, content in documents.items()}

    def _key(self, index: Iterable[int]) -> str:
        return "/".join([self.path, *["c"] * (self.zarr_format == 3), *map(str, index)]).lstrip("/")


def group_documents(path: str, zarr_format: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
    documents: dict[str, Any] = {".zattrs": attributes, ".zgroup": {"zarr_format": 2}}
    if zarr_format == 3:
        documents = {
            "zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        }
    return {posixpath.join(path, name): content for name, content in documents.items()}


def _as_json(value: Any) -> Any:
    if value.dtype.kind == "c":
        return [_as_json(value.real), _as_json(value.imag)]
    special = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return special.get(str(value), value.item())
