"""GPU memory that another library reads, on streams that we are not told.

DALI drops an array once it has queued the work that reads it, and CuPy would hand that memory to
the next batch at once. So what comes back is held until the whole GPU has been waited for.
"""

from dataclasses import dataclass

from gpuarrays._util.process import per_process
from gpuarrays.model import Block
from gpuarrays.runtime.arrays import device_of, module_of

_ALLOWANCE = 256 << 20
"""The wait includes the caller's training step, so one wait frees this many bytes."""


def lend(block: Block) -> Block:
    """A view of a contiguous block, whose memory is not reused while any stream may read it."""
    if device_of(block) == "cpu":
        return block
    free_returned(_ALLOWANCE)
    cupy, loan = module_of(block), _Loan(block, _returned())
    memory = cupy.cuda.UnownedMemory(block.data.ptr, block.nbytes, loan, block.device.id)
    return cupy.ndarray(block.shape, block.dtype, cupy.cuda.MemoryPointer(memory, 0))


def free_returned(allowance: int = 0) -> None:
    """Free the blocks whose views are all gone, if they hold more than `allowance` bytes."""
    blocks = _returned().copy()  # The borrower's threads may add to it meanwhile.
    if sum(block.nbytes for block in blocks.values()) > allowance:
        for device in {block.device.id: block.device for block in blocks.values()}.values():
            device.synchronize()
        for key in blocks:
            _returned().pop(key, None)


@dataclass
class _Loan:
    block: Block
    returned: dict[int, Block]

    def __del__(self) -> None:
        self.returned[id(self.block)] = self.block


@per_process()
def _returned() -> dict[int, Block]:
    return {}
