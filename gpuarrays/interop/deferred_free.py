"""GPU memory that another library reads, on streams that we are not told.

DALI drops an array once it has queued the work that reads it, and CuPy would hand that memory to
the next batch at once. So a dropped block is held until the whole GPU has been waited for.
"""

from dataclasses import dataclass

from gpuarrays._util.process import per_process
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, module_of

_MOST_PENDING = 256 << 20
"""The wait includes the caller's training step, so one wait frees this many bytes."""


def defer_free(block: Block) -> Block:
    """A view of a contiguous block, whose memory is not reused while any stream may read it."""
    if device_of(block) == "cpu":
        return block
    free_pending(_MOST_PENDING)
    cupy, owner = module_of(block), _Owner(block, _pending())
    memory = cupy.cuda.UnownedMemory(block.data.ptr, block.nbytes, owner, block.device.id)
    return cupy.ndarray(block.shape, block.dtype, cupy.cuda.MemoryPointer(memory, 0))


def free_pending(most: int = 0) -> None:
    """Free the blocks whose views are all gone, if they hold more than `most` bytes."""
    blocks = _pending().copy()  # The other library's threads may add to it meanwhile.
    if sum(block.nbytes for block in blocks.values()) > most:
        for device in {block.device.id: block.device for block in blocks.values()}.values():
            device.synchronize()
        for key in blocks:
            _pending().pop(key, None)


@dataclass
class _Owner:
    """Lives as long as a block's views, and then puts the block among those to be freed."""

    block: Block
    pending: dict[int, Block]

    def __del__(self) -> None:
        self.pending[id(self.block)] = self.block


@per_process()
def _pending() -> dict[int, Block]:
    return {}
