"""Makes chunks out of stretches of stored tiles, and a few bytes that go between them."""

import numpy as np
from numpy.typing import NDArray

from gpuarrays.codecs.encode import Packed
from gpuarrays.model import Block
from gpuarrays.model.tiles import Column
from gpuarrays.runtime import pinned
from gpuarrays.runtime.arrays import address_of, device_of, finish, module_of
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.launch_lock import launching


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
        xp, offsets, size = module_of(like), pieces[..., 0], len(self.stored)
        stored = pinned.upload(self.stored) if device_of(like) == "cuda" else self.stored
        with launching("encode"):
            added = xp.asarray(np.frombuffer(self._added + b"\0", np.uint8))
            bases = np.where(offsets < size, address_of(stored), address_of(added) - size)
            parts = np.dstack((bases + offsets, pieces[..., 1]))
            packed = Packed.from_parts(xp, parts, checksum=checksum)
            finish(packed.data)
            return packed
