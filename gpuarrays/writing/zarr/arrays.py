"""One Zarr array: its metadata, and the files that hold each shard.

Zarr v2 has no shards. There the word means the chunks that one task writes, each to its own file.
"""

import itertools
import math
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from gpuarrays.codecs import blosc, checksums, encode
from gpuarrays.codecs.encode import Compression, Packed
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Block, FileKey, Level, Region, Url, grid_shape
from gpuarrays.model.zarr import ABSENT
from gpuarrays.runtime import pinned
from gpuarrays.storage.location import files_round
from gpuarrays.writing.container import Codec, StoredLevel
from gpuarrays.writing.pyramid import Index, Resolution
from gpuarrays.writing.store import File, Store
from gpuarrays.writing.zarr.extremes import extremes

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CHECKSUM = {"name": "crc32c"}


class ZarrCodec(Codec, Protocol):
    def metadata(self, zarr_format: int) -> Any:
        """The ``compressor`` of Zarr v2, or the ``codecs`` of a chunk in Zarr v3."""


@dataclass(frozen=True)
class Compressed:
    name: Compression | Literal["blosc"]
    checksum: bool

    def metadata(self, zarr_format: int) -> Any:
        if self.name == "blosc":
            return blosc.SETTINGS
        settings: dict[str, Any] = {"level": encode.LEVEL}
        if zarr_format == 2:
            return None if self.name == "none" else {"id": self.name, **settings}
        if self.name == "none":
            return [_LITTLE_ENDIAN, CHECKSUM]
        settings |= {"checksum": False} if self.name == "zstd" else {}
        return [_LITTLE_ENDIAN, {"name": self.name, "configuration": settings}, CHECKSUM]

    def encode(self, level: Resolution, region: Region, block: Block) -> Packed:
        if self.name == "blosc":
            return blosc.encode_blosc(block, level.chunk)
        return encode.encode(block, level.chunk, self.name, checksum=self.checksum)

    def working_bytes(self, level: Resolution, size: int) -> int:
        return encode.working_bytes(size, level.chunk, level.dtype.itemsize)


@dataclass(frozen=True)
class ZarrArray(StoredLevel):
    codec: ZarrCodec
    zarr_format: int
    measured: bool = False
    """Whether a shard's notes are the extremes of its channels."""

    def __post_init__(self) -> None:
        size = math.prod(self.plan.chunk) * self.plan.dtype.itemsize
        if size > blosc.LARGEST_CHUNK and self.codec == Compressed("blosc", checksum=False):
            raise ArgumentError(f"chunks of {self.plan.chunk} are too large for codec='blosc'")

    @property
    def reads_back(self) -> bool:
        """Copied tiles are exact too, but no cheaper to read than the source."""
        return isinstance(self.codec, Compressed)

    def folders(self) -> list[str]:
        counts = grid_shape(
            self.plan.shape, self.plan.shard if self.zarr_format == 3 else self.plan.chunk
        )
        return [self._key(index) for index in np.ndindex(*counts[:-1])]

    def files(self, index: Index, block: Block) -> tuple[dict[str, File], Any]:
        region, notes = self.plan.region(index), []
        if self.measured:
            c = (self.plan.axes or "").find("c")
            first = region.start[c] if c >= 0 else 0
            notes = list(enumerate(extremes(block, c if c >= 0 else None), first))
        return self._files(index, self.codec.encode(self.plan, region, block)), notes

    def staged(self, store: Store, index: Index) -> tuple[FileKey, Level, Region]:
        from gpuarrays.formats.zarr import unlisted_level

        place = store.place
        file = FileKey(str(place), 0, 0, url=place if isinstance(place, Url) else None)
        level = unlisted_level(files_round(file), self.path, self.metadata(), self.plan.axes or "")
        return file, level, self.plan.region(index)

    def _files(self, index: Index, packed: Packed) -> dict[str, File]:
        region = self.plan.region(index)
        grid = grid_shape(region.shape, self.plan.chunk)
        lengths, ends = packed.lengths, np.cumsum(packed.lengths)
        if self.zarr_format == 2:
            first = np.floor_divide(region.start, self.plan.chunk)
            data = pinned.download_on_all_cores(packed.data)
            keys = map(self._key, itertools.product(*map(range, first, first + grid)))
            parts = zip(keys, np.split(data, ends[:-1]), strict=True)
            return {key: File(part.size, [part.data]) for key, part in parts}
        entries = np.column_stack((ends - lengths, lengths)).astype("<u8")
        entries[lengths == 0] = ABSENT
        table = np.full((*grid_shape(self.plan.shard, self.plan.chunk), 2), ABSENT, "<u8")
        table[tuple(map(slice, grid))] = entries.reshape(*grid, 2)
        tail = (text := table.tobytes()) + checksums.suffix(text)
        pieces = itertools.chain(pinned.pieces(packed.data), [tail])
        return {self._key(index): File(int(ends[-1]) + len(tail), pieces)}

    def metadata(self) -> dict[str, Any]:
        codecs, fill = (
            self.codec.metadata(self.zarr_format),
            _as_json(self.plan.dtype.type(self.plan.fill)),
        )
        if self.zarr_format == 2:
            return {
                "zarr_format": 2,
                "shape": self.plan.shape,
                "chunks": self.plan.chunk,
                "dtype": self.plan.dtype.newbyteorder("<").str,
                "fill_value": fill,
                "order": "C",
                "filters": None,
                "compressor": codecs,
                "dimension_separator": "/",
            }
        sharding = {
            "chunk_shape": self.plan.chunk,
            "codecs": codecs,
            "index_codecs": [_LITTLE_ENDIAN, CHECKSUM],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.plan.shape,
            "data_type": self.plan.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.plan.shard}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": fill,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        } | ({"dimension_names": list(self.plan.axes)} if self.plan.axes else {})

    def documents(self, attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The metadata files by their paths."""
        if self.zarr_format == 3:
            documents = {"zarr.json": self.metadata() | {"attributes": attributes or {}}}
        else:
            names = {"_ARRAY_DIMENSIONS": list(self.plan.axes)} if self.plan.axes else {}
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
