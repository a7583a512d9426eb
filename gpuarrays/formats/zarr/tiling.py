"""Sees a Zarr array's chunks as tiles, whatever the order of their axes.

The order in which a chunk's bytes hold the axes decides. Two neighbours in that order are the
tile's rows and columns, those before them count planes, and those after them are samples.
"""

import base64
import math
import posixpath
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from gpuarrays.model import (
    Jpeg,
    Level,
    Raw,
    Shards,
    TiledLevel,
    TransposedLevel,
    Wrapped,
    grid_shape,
)
from gpuarrays.model.axes import UNKNOWN
from gpuarrays.model.zarr import JPEG_CODEC

_Codec: TypeAlias = tuple[str, Mapping[str, Any]]

_COMPRESSIONS = ("zstd", "gzip", "zlib", "lz4", "blosc")
_SMALLEST_TILE = 256
"""In values. Each tile costs a row in several tables, so a smaller one takes in another axis."""


@dataclass(frozen=True)
class Chain:
    """An array's codecs, in the same terms for Zarr v2 and v3. Shapes have the array's axes."""

    file_shape: tuple[int, ...]
    chunk: tuple[int, ...]
    order: tuple[int, ...]
    """The axes, as a chunk's bytes hold them."""
    codecs: Sequence[_Codec]
    """Those of a chunk, after its transposes."""
    table_order: tuple[int, ...] = ()
    sharding: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, array: Any, metadata: Mapping[str, Any]) -> Self:
        order = tuple(range(array.ndim))
        if "codecs" not in metadata:
            stages = (*(metadata["filters"] or ()), metadata["compressor"])
            endian = {">": "big", "<": "little"}.get(array.dtype.str[0])
            codecs = [("bytes", {"endian": endian}), *((s["id"], s) for s in stages if s)]
            chunk = tuple(metadata["chunks"])
            return cls(chunk, chunk, order[:: -1 if metadata["order"] == "F" else 1], codecs)
        shape = tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"])
        order, rest = _transposed(order, metadata["codecs"])
        if [name for name, _ in rest] != ["sharding_indexed"]:
            return cls(shape, shape, order, rest)
        sharding = rest[0][1]
        chunk = tuple(edge for _, edge in sorted(zip(order, sharding["chunk_shape"], strict=True)))
        return cls(shape, chunk, *_transposed(order, sharding["codecs"]), order, sharding)

    @property
    def name(self) -> str:
        names = [name for name, _ in self.codecs if name not in ("bytes", "crc32c")]
        return " + ".join(names) or Raw.name

    @property
    def entries(self) -> int:
        """In a shard's table."""
        return math.prod(grid_shape(self.file_shape, self.chunk)) if self.sharding else 0

    @property
    def table_at_end(self) -> bool:
        return _text(self.sharding.get("index_location")) != "start"


def _named(listed: Any) -> list[_Codec]:
    return [(c["name"].removeprefix("numcodecs."), c.get("configuration", {})) for c in listed]


def _transposed(order: tuple[int, ...], listed: Any) -> tuple[tuple[int, ...], list[_Codec]]:
    """The order after the transposes with which a list of codecs starts, and the rest of it."""
    codecs = _named(listed)
    while codecs[0][0] == "transpose":
        order = tuple(order[axis] for axis in codecs.pop(0)[1]["order"])
    return order, codecs


def as_tiles(level: Level, array: Any, chain: Chain, document: str, *, dense: bool) -> Level | None:
    """The level as tiles, if its chunks are encoded in a way that the reader knows."""
    (first, *wrappers), checksum = _without_checksum(chain.codecs)
    table, table_checksum = _without_checksum(_named(chain.sharding.get("index_codecs", ())))
    keys = getattr(array.metadata, "chunk_key_encoding", None)
    if (
        [name for name, _ in wrappers] not in ([], *([name] for name in _COMPRESSIONS))
        or getattr(keys, "name", "v2") not in ("default", "v2")
        or [(codec[0], _endian(codec)) for codec in table] not in ([], [("bytes", "little")])
        or any(n % edge for n, edge in zip(chain.file_shape, chain.chunk, strict=True))
    ):
        return None
    inner: Raw | Jpeg
    if first[0] == "bytes":
        inner, (order, y) = Raw(_endian(first) != sys.byteorder), _tile_axes(level, chain)
    elif first[0] == JPEG_CODEC and not wrappers and _holds_jpeg(level, chain):
        order = sorted(chain.order, key=lambda axis: level.axes[axis] == "c")
        y = order.index(level.y_axis)
        planes = math.prod(level.shape[axis] for axis in order[:y])
        tables = (base64.b64decode(first[1]["tables"]),) * planes
        inner = Jpeg(tables, first[1]["components"] == "ycbcr")
    else:
        return None

    # Of samples that are cut into chunks, each chunk's are a plane.
    chunk, grid = chain.chunk, grid_shape(level.shape, chain.chunk)
    leading, tile, samples = order[:y], order[y : y + 2], order[y + 2 :]
    cut = [axis for axis in samples if chunk[axis] != level.shape[axis]]
    placed = (*cut, *leading, *tile)
    shape = (
        *(grid[axis] if axis in cut else level.shape[axis] for axis in placed),
        *(chunk[axis] for axis in samples),
    )
    depth = (*(1 for _ in cut), *(chunk[axis] for axis in leading))
    encoding = Wrapped(inner, depth, _compression(*wrappers[0]) if wrappers else None, checksum)

    counts, within = grid_shape(chain.file_shape, chunk), chain.table_order
    steps = {axis: math.prod(counts[a] for a in within[n + 1 :]) for n, axis in enumerate(within)}
    fields = tuple(f"{{{placed.index(a)}}}" if a in placed else "0" for a in range(len(chunk)))
    folder = str(array.path).replace("{", "{{").replace("}", "}}")
    shards = Shards(
        posixpath.join(folder, array.metadata.encode_chunk_key(fields)).format,
        tuple(counts[axis] for axis in placed),
        tuple(steps.get(axis, 0) for axis in placed),
        chain.entries,
        chain.table_at_end,
        table_checksum,
        document,
        dense,
    )

    as_it_is = (*placed, *samples) == tuple(range(len(chunk))) and level.axes[y:][:2] == "yx"
    axes = level.axes if as_it_is else UNKNOWN * len(depth) + "yx" + UNKNOWN * len(samples)
    edges, values = (chunk[tile[0]], chunk[tile[1]]), (level.dtype, level.background)
    tiled = TiledLevel(level.name, axes, shape, *values, edges, shards, encoding)
    if as_it_is:
        return tiled
    return TransposedLevel(level.name, level.axes, level.shape, *values, tiled, (*placed, *samples))


def _tile_axes(level: Level, chain: Chain) -> tuple[list[int], int]:
    """An order of the axes that fits a chunk's bytes, and where in it the tile's two start."""
    axes, order, chunk = level.axes, list(chain.order), chain.chunk
    # An axis on which a chunk has one value fits anywhere, so it is kept out of the tile.
    start = min(map(order.index, map(axes.index, "yx")))
    order[start:] = sorted(order[start:], key=lambda axis: chunk[axis] > 1 or axes[axis] in "yx")
    # Samples are read whole, so they must not be mostly padding, as in RGB with cubic chunks.
    last = order[-1]
    start = len(order) - (3 if axes[last] == "c" and chunk[last] <= 2 * level.shape[last] else 2)
    while math.prod(chunk[axis] for axis in order[start:]) < min(_SMALLEST_TILE, math.prod(chunk)):
        start -= 1
    return order, start


def _holds_jpeg(level: Level, chain: Chain) -> bool:
    """Whether each chunk is one plane, with all of its one or three channels."""
    others = zip(level.axes[:-2], chain.chunk, level.shape, strict=False)
    fit = all(edge == n in (1, 3) if axis == "c" else edge == 1 for axis, edge, n in others)
    return fit and level.axes.endswith("yx") and list(chain.order) == sorted(chain.order)


def _without_checksum(codecs: Sequence[_Codec]) -> tuple[Sequence[_Codec], bool]:
    """numcodecs can also put its CRC32C first."""
    name, settings = codecs[-1] if codecs else ("", {})
    has_one = name == "crc32c" and settings.get("location") in (None, "end")
    return codecs[: len(codecs) - has_one], has_one


def _compression(name: str, settings: Mapping[str, Any]) -> str:
    if name != "blosc":
        return name
    return f"blosc/{_text(settings.get('cname', 'lz4')).removesuffix('hc')}"


def _endian(codec: _Codec) -> str:
    return _text(codec[1].get("endian") or "little")


def _text(setting: Any) -> str:
    """Some versions of zarr-python give an enum."""
    return str(getattr(setting, "value", setting))
