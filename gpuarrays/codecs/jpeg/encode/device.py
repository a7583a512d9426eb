"""JPEG tiles from the kernels beside this file, which run in turn over the whole batch.

The host waits for them once, to learn the streams' lengths and allocate just that much.
"""

import functools
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from gpuarrays.bitstreams.jpeg import BLOCK_EDGE, DHT, DQT, LARGEST_MCU, SOS, Header, segments
from gpuarrays.codecs.encode import Packed
from gpuarrays.codecs.jpeg.encode import host
from gpuarrays.model import Block
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, WARP, Kernel, compile_together, struct_of
from gpuarrays.runtime.launch_lock import launching
from gpuarrays.runtime.streams import side_stream

_HERE = Path(__file__).parent
_KERNELS = _TRANSFORM, _COUNT, _TABLES, _SCAN, _MEASURE, _WRITE, _CHECKSUM = (
    Kernel(_HERE / "transform.cu", "transform_pixels"),
    Kernel(_HERE / "count.cu", "count_symbols"),
    Kernel(_HERE / "tables.cu", "make_tables"),
    Kernel(_HERE / "scan.cu", "write_scans"),
    Kernel(_HERE / "stuff.cu", "measure_streams"),
    Kernel(_HERE / "stuff.cu", "write_streams"),
    Kernel(_HERE / "checksum.cu", "append_checksums"),
)

# As in job.cuh.
_LUMA_BLOCKS, _MCU_BLOCKS = 4, 6
_SUMMARY_BYTES, _TOKEN_BYTES, _SCAN_BYTES = 4, 126, 112
"""For each 8 x 8 block."""
_PART_BYTES, _CODING_BYTES = 4104, 4840

_PART_BLOCKS, _MOST_PARTS = 4 * THREADS, 128
_SPARE_BYTES = 8192
"""For each tile: its segments, and the rounding of the allocations."""


@dataclass(frozen=True)
class Layout:
    """How the kernels divide a tile, in 8 x 8 blocks."""

    blocks: int
    groups: int
    """The thread blocks that transform it."""
    parts: int
    """Those that code it."""
    part_blocks: int

    @classmethod
    def of(cls, tile: tuple[int, int], samples: int) -> Self:
        edge, luma, all_ = (
            (LARGEST_MCU, _LUMA_BLOCKS, _MCU_BLOCKS) if samples > 1 else (BLOCK_EDGE, 1, 1)
        )
        mcus = math.prod(math.ceil(length / edge) for length in tile)
        blocks = mcus * all_
        each = _PART_BLOCKS * math.ceil(blocks / _PART_BLOCKS / _MOST_PARTS)
        return cls(blocks, math.ceil(mcus * luma / THREADS), math.ceil(blocks / each), each)

    @property
    def bytes(self) -> int:
        """The most memory for a tile. Stuffing at most doubles its scan."""
        block = _SUMMARY_BYTES + _TOKEN_BYTES + 3 * _SCAN_BYTES
        return self.blocks * block + self.parts * _PART_BYTES + _CODING_BYTES + _SPARE_BYTES


def encode(
    pixels: Block, tile: tuple[int, int], quality: int, checksum: bool, blank: int | None
) -> Packed:
    compile_together(_KERNELS, pixels)
    xp, (planes, height, width, samples) = module_of(pixels), pixels.shape
    count = planes * math.ceil(height / tile[0]) * math.ceil(width / tile[1])
    layout = Layout.of(tile, samples)
    blocks, parts = count * layout.blocks, (count, layout.parts)
    # The result belongs to the side stream, so it is only ever read by blocking copies.
    with launching("encode"), side_stream("encode"):
        shares = xp.empty(parts, np.int64)
        fields = (  # Those of ``Job`` in job.cuh, but for the last two.
            pixels,
            *pixels.shape,
            *pixels.strides,
            *map(int, tile),
            layout.blocks,
            layout.parts,
            layout.part_blocks,
            int(blank) if blank is not None and blank in range(256) else -1,
            CHECKSUM_BYTES * checksum,
            *_header(*tile, samples, quality),
            xp.zeros(count, np.uint8),
            xp.empty((blocks, _SUMMARY_BYTES), np.uint8),
            xp.empty((math.ceil(blocks / WARP), WARP * _TOKEN_BYTES), np.uint8),
            xp.empty((*parts, _PART_BYTES), np.uint8),
            xp.empty((count, _CODING_BYTES), np.uint8),
            xp.empty((blocks, _SCAN_BYTES), np.uint8),
            shares,
        )
        job = struct_of((*fields, 0, 0))
        _TRANSFORM.launch((count * layout.groups,), job)
        _COUNT.launch(parts, job)
        _TABLES.launch((count,), job)
        _SCAN.launch(parts, job)
        _MEASURE.launch(parts, job)

        ends = np.zeros(shares.size + 1, np.int64)
        to_host(finish(shares)).cumsum(out=ends[1:])
        offsets, out = xp.asarray(ends), xp.empty(int(ends[-1]), np.uint8)
        job = struct_of((*fields, offsets, out))
        _WRITE.launch(parts, job)
        if checksum:
            _CHECKSUM.launch((count,), job)
    return Packed(out, np.diff(ends[:: layout.parts]))


@functools.lru_cache(maxsize=64)
def _header(height: int, width: int, samples: int, quality: int) -> tuple[int, ...]:
    """The words of ``Header`` in job.cuh, from what libjpeg-turbo makes of one pixel."""
    header = Header.of(host.compress(np.zeros((1, 1, samples), np.uint8), quality))
    text, found = bytearray(header.text), list(segments(header.text))
    struct.pack_into(">HH", text, header.precision_at + 1, height, width)
    quanta = [text[start + 1 : stop] for marker, start, stop in found if marker == DQT]
    tables, scan = (min(start - 4 for m, start, _ in found if m == marker) for marker in (DHT, SOS))
    fields = quanta[0], quanta[-1], tables, len(text) - scan, text[:tables] + text[scan:]
    return struct.unpack("41q", struct.pack("64s64sBB198s", *fields))
