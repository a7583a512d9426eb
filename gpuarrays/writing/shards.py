"""One sharded Zarr v3 array: its metadata, and the bytes of its shards."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import google_crc32c
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block
from gpuarrays.runtime.arrays import module_of, to_host
from gpuarrays.runtime.process import map_on_all_cores
from gpuarrays.writing.publish import write_file

CHUNK_EDGE = 512
_SHARD_BYTES = 64 << 20
_ZSTD_LEVEL = 1
_ABSENT = 2**64 - 1


@dataclass(frozen=True)
class ShardedArray:
    """Its last two axes are y and x. A chunk is part of one plane; a shard holds all channels."""

    folder: Path
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]
    shard: tuple[int, ...]

    @classmethod
    def plan(cls, folder: Path, axes: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        leading = [n if axis == "c" else 1 for axis, n in zip(axes[:-2], shape, strict=False)]
        chunks = _SHARD_BYTES // (math.prod(leading) * CHUNK_EDGE**2 * dtype.itemsize)
        # A power of two, so that the shards of one level halve into those of the next.
        most = 2 ** (max(1, math.isqrt(chunks)).bit_length() - 1)
        edges = [min(CHUNK_EDGE, length) for length in shape[-2:]]
        spans = [e * min(most, math.ceil(n / e)) for e, n in zip(edges, shape[-2:], strict=True)]
        return cls(folder, axes, shape, dtype, (*(1,) * len(leading), *edges), (*leading, *spans))

    def metadata(self) -> dict[str, Any]:
        little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
        zstd = {"name": "zstd", "configuration": {"level": _ZSTD_LEVEL, "checksum": False}}
        checksum = {"name": "crc32c"}
        sharding = {
            "chunk_shape": self.chunk,
            "codecs": [little_endian, zstd, checksum],
            "index_codecs": [little_endian, checksum],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "dimension_names": list(self.axes),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shard}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": self.dtype.type(0).item(),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }

    def shard_folders(self) -> Iterator[Path]:
        for index in np.ndindex(*_count(self.shape, self.shard)[:-1]):
            yield self._path(index)

    def write(self, index: tuple[int, ...], block: Block) -> None:
        """Write the shard at `index` in the grid of shards. `block` is all of it that exists."""
        grid = _count(block.shape, self.chunk)
        encoded = map_on_all_cores(_encode, self._chunks(block, grid))
        lengths = np.array([sum(map(len, parts)) for parts in encoded], np.uint64)
        table = np.full((*_count(self.shard, self.chunk), 2), _ABSENT, "<u8")
        entries = np.stack([np.cumsum(lengths) - lengths, lengths], axis=-1)
        table[tuple(map(slice, grid))] = entries.reshape(*grid, 2)
        write_file(self._path(index), itertools.chain(*encoded, _checksummed(table.tobytes())))

    def _path(self, index: tuple[int, ...]) -> Path:
        return self.folder.joinpath("c", *map(str, index))

    def _chunks(self, block: Block, grid: tuple[int, ...]) -> NDArray[Any]:
        """The block's chunks in C order, padded to full size, on the host."""
        xp = module_of(block)
        (down, across), (height, width) = grid[-2:], self.chunk[-2:]
        padded_shape = (*block.shape[:-2], down * height, across * width)
        if block.shape != padded_shape:
            padded = xp.zeros(padded_shape, block.dtype)
            padded[tuple(map(slice, block.shape))] = block
            block = padded
        chunks = block.reshape(-1, down, height, across, width).swapaxes(2, 3)
        on_host = to_host(xp.ascontiguousarray(chunks))
        return on_host.astype(self.dtype.newbyteorder("<"), copy=False).reshape(-1, height * width)


def _count(shape: tuple[int, ...], step: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(length / part) for length, part in zip(shape, step, strict=True))


def _encode(chunk: NDArray[Any]) -> tuple[bytes, bytes]:
    data: Any = chunk.view(np.uint8)
    return _checksummed(bytes(imagecodecs.zstd_encode(data, _ZSTD_LEVEL)))


def _checksummed(data: bytes) -> tuple[bytes, bytes]:
    return data, google_crc32c.value(data).to_bytes(4, "little")
