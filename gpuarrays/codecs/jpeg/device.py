"""Baseline JPEG on the GPU, from bytes that are already there.

Five kernels run in turn over the whole batch, and the host reads nothing but a status for each
tile. Headers are parsed on the device too, so tiles may differ in tables and in sampling.
"""

from pathlib import Path

import numpy as np

from gpuarrays.bitstreams.jpeg import largest_frame, preamble
from gpuarrays.codecs.batch import Refusal, batch_fields, shared_grid
from gpuarrays.model import Block, Jpeg, TiledLevel, Tiles
from gpuarrays.model.tiles import distinct_in
from gpuarrays.runtime.arrays import finish, module_of, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel, compile_together, struct_of

_HERE = Path(__file__).parent
_PARSE = Kernel(_HERE / "parse.cu", "parse_headers")
_UNSTUFF = Kernel(_HERE / "unstuff.cu", "unstuff_scans")
_INDEX = Kernel(_HERE / "index.cu", "index_blocks")
_TRANSFORM = Kernel(_HERE / "idct.cu", "transform_blocks")
_WRITE = Kernel(_HERE / "colour.cu", "write_pixels")

_FRAME_BYTES = 128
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
    compile_together((_PARSE, _UNSTUFF, _INDEX, _TRANSFORM, _WRITE), out)
    xp = module_of(out)
    count = len(tiles)
    height, width = largest_frame(level, encoding)
    plane_blocks = height * width // 64
    extras, shares_tables = _extras(level, encoding, tiles)
    status = xp.empty(count, np.int32)
    job = (  # The fields of ``Job`` in job.cuh.
        *batch_fields(level, data, tiles, out, extras),
        int(shares_tables),
        int(encoding.ycbcr),
        int(encoding.bare),
        height,
        width,
        status,
        xp.empty((count, _FRAME_BYTES), np.uint8),
        xp.empty(int(tiles.length.sum()) // 4 + count, np.uint32),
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


def _extras(level: TiledLevel, encoding: Jpeg, tiles: Tiles) -> tuple[bytes, bool]:
    """``Extras`` in job.cuh, and whether all the tiles have the same tables."""
    count, down, across = level.grid
    if count == 1:
        table = preamble(encoding, 0)
        return np.array((0, 0, len(table)), np.int64).tobytes() + table, True
    planes = tiles.number // (down * across)
    distinct = distinct_in(planes)
    tables = [preamble(encoding, plane) for plane in distinct.tolist()]
    lengths = np.array([len(table) for table in tables], np.int64)
    spans = np.array((lengths.cumsum() - lengths, lengths)).T[distinct.searchsorted(planes)]
    return bytes(8) + spans.tobytes() + b"".join(tables), len(spans) == 1
