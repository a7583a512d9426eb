"""Makes chunks out of stretches of stored tiles, and a few bytes that go between them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs import checksums
from gpuarrays.codecs.encode import Packed
from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.model.zarr import CHECKSUM_BYTES
from gpuarrays.runtime import pinned
from gpuarrays.runtime.arrays import device_of, finish, module_of
from gpuarrays.runtime.kernel import THREADS, WARP, Kernel
from gpuarrays.runtime.launch_lock import launching

_SPLICE = Kernel(Path(__file__).with_suffix(".cu"), "splice_pieces")


class Splice:
    """A *piece* is an offset and a length, in the stored bytes or in those that were added."""

    def __init__(self, stored: NDArray[np.uint8]) -> None:
        self.stored, self._added = stored, bytearray()

    def add(self, text: bytes) -> tuple[int, int]:
        self._added += text
        return len(self.stored) + len(self._added) - len(text), len(text)

    def packed(self, pieces: Column, like: Block, *, checksum: bool) -> Packed:
        """From (chunks, pieces of each, 2), on the device of `like`. A CRC32C may follow each.

        Beside a GPU's other work, the host would take too long over the copying under the GIL.
        """
        if not (Kernel.takes(like) and pieces[..., 1].any()):
            data = b"".join((self.stored.data, self._added))
            chunks = (b"".join(data[at : at + n] for at, n in each) for each in pieces.tolist())
            return Packed.of(chunks, checksum=checksum)
        xp, lengths = module_of(like), pieces[..., 1]
        sizes = lengths.sum(axis=1)
        totals = sizes + CHECKSUM_BYTES * checksum * (sizes > 0)
        starts = np.cumsum(totals) - totals
        targets = starts[:, None] + np.cumsum(lengths, axis=1) - lengths
        moves = np.dstack((pieces, targets))[lengths > 0]
        stored = pinned.upload(self.stored) if device_of(like) == "cuda" else self.stored
        with launching("encode"):
            out = xp.empty(int(totals.sum()), np.uint8)
            _move(stored, xp.asarray(np.frombuffer(self._added + b"\0", np.uint8)), moves, out)
            if checksum:
                starts, sizes = starts[sizes > 0], sizes[sizes > 0]
                sums = checksums.of_stretches("crc32c", out, starts, sizes)
                each = np.full_like(sizes, CHECKSUM_BYTES)
                moves = np.column_stack((each.cumsum() - each, each, starts + sizes))
                _move(sums, sums, moves, out)
            return Packed(finish(out), totals)


def _move(stored: Block, added: Block, moves: Column, out: Block) -> None:
    grid, table = (-(-len(moves) * WARP // THREADS),), module_of(out).asarray(moves, order="C")
    _SPLICE(grid, stored, int(stored.nbytes), added, table, len(moves), out)
