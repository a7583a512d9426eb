"""Baseline JPEG on the GPU, from bytes that are already there.

Five kernels run in turn over the whole batch, and the host reads nothing but a status for each
tile. Headers are parsed on the device too, so tiles may differ in tables and in sampling.
"""

import math
from pathlib import Path

import numpy as np

from gpuarrays.bitstreams.jpeg import largest_frame, preamble
from gpuarrays.codecs.batch import Refusal, batch_fields, shared_grid
from gpuarrays.model import Block, Jpeg, TiledLevel, Tiles
from gpuarrays.model.tiles import Column, distinct_in
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel, struct_of

_HERE = Path(__file__).parent
_PARSE = Kernel(_HERE / "parse.cu", "parse_headers")
_UNSTUFF = Kernel(_HERE / "unstuff.cu", "unstuff_scans")
_INDEX = Kernel(_HERE / "index.cu", "index_blocks")
_TRANSFORM = Kernel(_HERE / "idct.cu", "transform_blocks")
_WRITE = Kernel(_HERE / "colour.cu", "write_pixels")

_FRAME_BYTES = 120
_REFUSALS = {  # By ``Status`` in job.cuh: the reason, and whether it proves damage.
    1: ("its headers are unusual", False),
    2: ("it is not baseline JPEG", False),
    3: ("its sampling, scan order or size is rare", False),
    4: ("its scan has a missing or unexpected marker", False),
    5: ("its scan has data after the last block", False),
    6: ("its coefficients are too large for 8-bit pixels", False),
    7: ("its scan holds an invalid code", True),
    8: ("its scan ends before the last block", True),
}


def decode(
    level: TiledLevel, encoding: Jpeg, data: Block, tiles: Tiles, out: Block
) -> list[Refusal]:
    xp = module_of(out)
    count = len(tiles)
    height, width = largest_frame(level, encoding)
    plane_blocks = height * width // 64
    tables, *spans = _tables(encoding, tiles.number // math.prod(level.grid[1:]))
    scan_words = tiles.length // 4 + 1
    extras = np.array((*spans, scan_words.cumsum() - scan_words)).tobytes("F")
    uploaded = xp.asarray(np.frombuffer(extras + tables, np.uint8))
    status = xp.empty(count, np.int32)
    job = (  # The fields of ``Job`` in job.cuh.
        *batch_fields(level, data, tiles, out),
        uploaded,
        uploaded[len(extras) :],
        int(encoding.ycbcr),
        int(encoding.bare),
        height,
        width,
        status,
        xp.empty((count, _FRAME_BYTES), np.uint8),
        xp.empty(int(scan_words.sum()), np.uint32),
        xp.empty(1 if encoding.bare else (count, plane_blocks), np.uint32),
        xp.empty((count, level.samples, plane_blocks, 2), np.uint32),
        xp.empty((count, level.samples, height, width), np.uint8),
    )
    struct, shared = struct_of(job), shared_grid(level, tiles)
    _PARSE.launch((-(-count // THREADS),), struct)
    _UNSTUFF.launch((count,), struct)
    _INDEX.launch((count,), struct)
    _TRANSFORM.launch(shared, struct)
    _WRITE.launch(shared, struct)
    codes = to_host(finish(status))
    return [Refusal(int(tiles.number[row]), *_REFUSALS[codes[row]]) for row in codes.nonzero()[0]]


def _tables(encoding: Jpeg, planes: Column) -> tuple[bytes, Column, Column]:
    """The tables of these planes end to end, and the offset and length of each plane's."""
    distinct = distinct_in(planes)
    tables = [preamble(encoding, plane) for plane in distinct.tolist()]
    lengths = np.array([len(table) for table in tables], np.int64)
    which = distinct.searchsorted(planes)
    return b"".join(tables), (lengths.cumsum() - lengths)[which], lengths[which]
