"""JPEG 2000 on the GPU, from bytes that are already there.

The coding passes are serial within a code-block. So they run over all the code-blocks of the batch
at once, and leave bit planes, which are small. Coefficients take ten times the room of 8-bit
pixels, so the stages after that take some tiles at a time.

Headers are parsed on the device, so tiles may differ in everything but their size and type. The
host reads only how much room the next stages need, and a status for each tile.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuarrays.codecs.batch import Refusal, batch_fields, shared_grid
from gpuarrays.model import Block, Jpeg2000, TiledLevel, Tiles, even_step
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, WARP, Kernel, compile_together
from gpuarrays.runtime.launch_lock import waiting

_HERE = Path(__file__).parent
_HEADERS = Kernel(_HERE / "headers.cu", "read_headers")
_PACKETS = Kernel(_HERE / "packets.cu", "read_packets")
_PASSES = Kernel(_HERE / "passes.cu", "decode_blocks")
_DEQUANTISE = Kernel(_HERE / "dequantise.cu", "dequantise_blocks")
_WAVELET = Kernel(_HERE / "wavelet.cu", "synthesise_level")
_WRITE = Kernel(_HERE / "colour.cu", "write_pixels")

_CODESTREAM_BYTES, _BLOCK_BYTES, _PIECE_BYTES, _STATE_BYTES = 192, 64, 16, 4096
_LATER_FIELDS = (
    *("blocks", "pieces", "keys"),
    *("queue", "words", "scratch", "lanes"),
    *("first_tile", "halvings"),
)
_WARPS = THREADS // WARP
_BUSY_WARPS = 4096
"""Enough to fill a large GPU. Code-blocks share a warp only if there are more than this."""
_LEAST_SCRATCH, _SCRATCH_SHARE = 16 << 20, 0.5
"""In bytes, and of the decoded batch."""
_MOST_PIXELS = 1 << 22
"""In a tile. All its coefficients are held at once, in up to 126 MB that no budget counts."""
_REFUSALS = {  # By ``Status`` in job.cuh.
    1: "its headers are unusual",
    2: "its size, offset, sampling or tiling is rare",
    3: "it uses a rare option of JPEG 2000",
    4: "its packets do not match its headers",
    5: "its coefficients are too large",
}


class _Totals(NamedTuple):
    """``Totals`` in job.cuh."""

    blocks: int
    pieces: int
    words: int
    queued: int
    levels: int
    taken: int


class _Job:
    """``Job`` in job.cuh, whose later fields are filled as the stages come to need them."""

    def __init__(self, *first: int | Block) -> None:
        self._first = first
        self._later: dict[str, int | Block] = dict.fromkeys(_LATER_FIELDS, 0)

    def run(self, kernel: Kernel, grid: tuple[int, ...], **fields: int | Block) -> None:
        self._later |= fields
        kernel(grid, *self._first, *self._later.values())


def why_not_on_device(level: TiledLevel) -> str | None:
    if math.prod(level.tile_shape) > _MOST_PIXELS:
        return f"its JPEG 2000 tiles have over {_MOST_PIXELS:,} pixels"
    return None


def decode(
    level: TiledLevel, encoding: Jpeg2000, data: Block, tiles: Tiles, out: Block
) -> list[Refusal]:
    compile_together((_HEADERS, _PACKETS, _PASSES, _DEQUANTISE, _WAVELET, _WRITE), out)
    xp, count = module_of(out), len(tiles)
    status = xp.empty(count, np.int32)
    codestreams = xp.empty((count, _CODESTREAM_BYTES), np.uint8)
    totals = xp.zeros(len(_Totals._fields), np.int64)
    batch = batch_fields(level, data, tiles, out)
    job = _Job(*batch, int(encoding.ycbcr), level.samples, status, codestreams, totals)

    def needs() -> _Totals:
        return _Totals(*to_host(finish(totals)).tolist())

    job.run(_HEADERS, (-(-count // THREADS),))
    found = needs()
    blocks = xp.zeros((found.blocks, _BLOCK_BYTES), np.uint8)
    pieces = xp.empty((found.pieces, _PIECE_BYTES), np.uint8)
    keys = xp.zeros(found.blocks, np.int64)
    job.run(_PACKETS, (-(-count // _WARPS),), blocks=blocks, pieces=pieces, keys=keys)
    found = needs()

    room = max(_LEAST_SCRATCH, int(count * level.tile_bytes * _SCRATCH_SHARE))
    lanes, thread_blocks = _threads_for(found.queued, room)
    step = even_step(count, max(1, room // _coefficient_bytes(level)))
    states = thread_blocks * _WARPS * lanes * _STATE_BYTES
    scratch = xp.empty(max(states, step * _coefficient_bytes(level)), np.uint8)
    if found.queued:
        with waiting():  # CuPy's sort blocks.
            queue = xp.argsort(keys)
        words = xp.zeros(found.words, np.uint32)
        job.run(_PASSES, (thread_blocks,), queue=queue, words=words, scratch=scratch, lanes=lanes)
    for first in range(0, count, step):
        some, shares = shared_grid(level, tiles[first : first + step])
        job.run(_DEQUANTISE, (some, shares * level.samples), scratch=scratch, first_tile=first)
        for halvings in reversed(range(found.levels)):
            job.run(_WAVELET, (some, shares * level.samples), halvings=halvings)
        job.run(_WRITE, (some, shares))

    codes = to_host(finish(status))
    return [
        Refusal(int(tiles.number[row]), _REFUSALS[codes[row]], damaged=False)
        for row in codes.nonzero()[0]
    ]


def _threads_for(code_blocks: int, room: int) -> tuple[int, int]:
    """How many threads of each warp decode code-blocks, and in how many thread blocks."""
    threads = max(1, min(code_blocks, room // _STATE_BYTES, _BUSY_WARPS * WARP))
    lanes = min(WARP, -(-max(1, code_blocks) // _BUSY_WARPS))
    return lanes, -(-threads // (_WARPS * lanes))


def _coefficient_bytes(level: TiledLevel) -> int:
    """Of a tile: see ``Job::component_size``."""
    height, width = level.tile_shape
    return (5 * height + 1) // 2 * width * level.samples * 4
