"""The device memory budget, and the block size and concurrency that follow from it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpuarrays.model import Device
from gpuarrays.runtime.gpus import visible_gpus
from gpuarrays.runtime.process import per_process
from gpuarrays.runtime.settings import size_setting

_ASSUMED_GPU_MEMORY = 32 << 30
"""For a client that cannot see its workers' GPUs."""
_LARGEST_BLOCK = 768 << 20
"""A block costs some milliseconds of Python whatever its size. Here, decoding costs as much."""
_BLOCKS_PER_BUDGET = 64
"""Leaves room for several tasks at once, each with float32 copies of its block."""


def device_budget() -> int:
    """The bytes of GPU memory that running tasks may hold together: by default, half."""
    if configured := size_setting("device-budget"):
        return configured
    sizes = [gpu.memory for gpu in visible_gpus() if gpu.memory]
    return min(sizes, default=_ASSUMED_GPU_MEMORY) // 2


def block_size(device: Device) -> int:
    """The bytes of pixels that an automatically chosen block holds at most."""
    configured = size_setting(f"block-size.{device}")
    return configured or min(_LARGEST_BLOCK, device_budget() // _BLOCKS_PER_BUDGET)


class Ledger:
    """Lets tasks run while the memory that they have announced fits a budget."""

    def __init__(self) -> None:
        self._held = 0
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, size: int, budget: int) -> Iterator[None]:
        """Wait for room. A task that is larger than the whole budget runs alone."""
        with self._released:
            self._released.wait_for(lambda: not self._held or self._held + size <= budget)
            self._held += size
        try:
            yield
        finally:
            with self._released:
                self._held -= size
                self._released.notify_all()


@per_process()
def _ledger() -> Ledger:
    return Ledger()


@contextmanager
def reserve(device: Device, size: int) -> Iterator[None]:
    """Hold `size` bytes of the device budget. Host memory is left to dask. Do not nest."""
    if device == "cpu":
        yield
        return
    with _ledger().reserve(size, device_budget()):
        yield
