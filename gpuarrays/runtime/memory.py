"""The device memory budget, and the block size and concurrency that follow from it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpuarrays.model import Device
from gpuarrays.runtime.gpus import visible_gpus, why_no_gpu
from gpuarrays.runtime.load import load_cupy
from gpuarrays.runtime.process import per_process
from gpuarrays.runtime.settings import size_setting

_ASSUMED_GPU_MEMORY = 32 << 30
"""For a client that cannot see its workers' GPUs."""
_LARGEST_BLOCK = 768 << 20
"""A block costs some milliseconds of Python whatever its size. Here, decoding costs as much."""
_WORKING_SHARE = 0.5
"""Of the budget, for running tasks. The rest is for finished blocks and CuPy's cache."""
_BLOCKS_PER_BUDGET = 64
"""Leaves room for several tasks at once, each with float32 copies of its block."""


def device_budget() -> int:
    """The bytes of GPU memory to keep to: by default, half of the GPU's."""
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
        self._holders: set[int] = set()
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, size: int, budget: int) -> Iterator[None]:
        """Wait for room. A task that is larger than the whole budget runs alone.

        A thread that already holds some would wait for itself, so it goes straight on.
        """
        thread = threading.get_ident()
        if thread in self._holders:
            yield
            return
        with self._released:
            self._released.wait_for(lambda: not self._held or self._held + size <= budget)
            self._held += size
            self._holders.add(thread)
        try:
            yield
        finally:
            with self._released:
                self._held -= size
                self._holders.remove(thread)
                self._released.notify_all()


@per_process()
def _ledger() -> Ledger:
    return Ledger()


@contextmanager
def reserve(device: Device, size: int) -> Iterator[None]:
    """Hold `size` bytes of the device budget. Host memory is left to dask."""
    if device == "cpu":
        yield
        return
    budget = device_budget()
    with _ledger().reserve(size, int(budget * _WORKING_SHARE)):
        _release_spare_memory(budget)
        yield


def _release_spare_memory(budget: int) -> None:
    """CuPy keeps freed memory for reuse. Blocks of changing sizes make that grow without end."""
    if not why_no_gpu():
        pool = load_cupy().get_default_memory_pool()
        if pool.total_bytes() > budget * 3 // 4 and pool.free_bytes() > budget // 4:
            pool.free_all_blocks()
