"""The device memory budget, and how running tasks, results and CuPy's cache share it."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from dask.utils import format_bytes

from gpuarrays._util.optional import loaded
from gpuarrays._util.process import per_process
from gpuarrays._util.settings import count_setting, size_setting
from gpuarrays.errors import DeviceMemoryError
from gpuarrays.model import Device
from gpuarrays.runtime.gpus import load_cupy, visible_gpus, why_no_gpu

T = TypeVar("T")
Spill = Callable[[Callable[[], bool]], None]
"""Moves arrays to the host for as long as the function that it is given returns True."""

_ASSUMED_GPU_MEMORY = 32 << 30
"""For a client that cannot see its workers' GPUs."""
_WORKING_SHARE, _RESULTS_SHARE, _SPARE_SHARE = 0.5, 0.4, 0.1
ROOM_FOR_COPIES = 16
"""The bytes for each value of a block that other code is taken to need: two copies as doubles."""
_PATIENCE_SECONDS = 30
_SMALLER_BLOCKS = "Open the slide with smaller chunks=, or lower gpuarrays.block-size.cuda"


def device_budget() -> int:
    """The bytes of GPU memory to keep to: by default, half of this process's share of the GPU."""
    if configured := size_setting("device-budget"):
        return configured
    sizes = [gpu.memory for gpu in visible_gpus() if gpu.memory]
    return min(sizes, default=_ASSUMED_GPU_MEMORY) // 2 // count_setting("workers-per-gpu")


def bytes_for_results() -> int:
    """How much of what a worker holds stays on the GPU."""
    return int(device_budget() * _RESULTS_SHARE)


def require_room(device: Device, block: int) -> None:
    if device == "cuda" and block > (budget := device_budget()):
        raise DeviceMemoryError(
            f"a block of {format_bytes(block)} cannot fit the device budget of "
            f"{format_bytes(budget)}. {_SMALLER_BLOCKS}, or raise gpuarrays.device-budget"
        )


def is_out_of_memory(error: BaseException) -> bool:
    cupy = loaded("cupy")
    return cupy is not None and isinstance(error, cupy.cuda.memory.OutOfMemoryError)


def does_not_fit(reason: str) -> DeviceMemoryError:
    return DeviceMemoryError(
        f"a task does not fit the GPU: {reason} The device budget is "
        f"{format_bytes(device_budget())}. {_SMALLER_BLOCKS}; reduce a whole level, or use "
        "to_numpy, before computing it. If other programs use the GPU, lower "
        "gpuarrays.device-budget"
    )


def explain_if_full(call: Callable[[], T]) -> T:
    try:
        return call()
    except MemoryError as error:
        if not is_out_of_memory(error):
            raise
        reason = str(error)
    # CuPy's error is not chained. It would hold its task's memory, and need CuPy on the client.
    raise does_not_fit(reason)


@per_process()
def spill_when_full(spill: Spill) -> None:
    """Call `spill` when a task needs room, and before an allocation that failed is tried again."""
    _spills().append(spill)
    cuda = load_cupy().cuda
    allocator = cuda.get_allocator()

    def allocate(size: int) -> Any:
        with suppress(MemoryError):
            return allocator(size)
        spill(lambda: True)
        return allocator(size)

    with suppress(ValueError):  # This thread is inside `using_allocator`.
        cuda.set_allocator(allocate)


@per_process()
def _spills() -> list[Spill]:
    return []


class _Request(NamedTuple):
    size: int
    budget: int
    first: bool
    admitted: threading.Event
    """Each has its own, since waking a thread that does not fit would only take the GIL."""


class Ledger:
    """Lets tasks run while the memory that they have announced fits a budget."""

    def __init__(self) -> None:
        self._held: dict[int, int] = {}
        """By thread."""
        self._working: set[int] = set()
        self._lingering: set[int] = set()
        self._waiting: dict[int, _Request] = {}
        self._lock = threading.RLock()

    @property
    def threads(self) -> set[int]:
        """Those that are in `reserve`."""
        with self._lock:
            return self._working | self._waiting.keys()

    @contextmanager
    def reserve(self, size: int, budget: int, *, first: bool = False) -> Iterator[None]:
        """Wait for room. A task that is larger than the whole budget runs alone.

        A thread that is already at work would wait for itself, so it goes straight on. One that
        waits with blocks in hand has to go `first`, or every thread would come to do so.
        """
        thread = threading.get_ident()
        if thread in self._working:
            yield
            return
        admitted = threading.Event()
        try:
            with self._lock:
                self._waiting[thread] = _Request(size, budget, first, admitted)
                self._release(thread)
            while not admitted.wait(_PATIENCE_SECONDS):
                with self._lock:
                    # A user's function may wait for this very task. It may linger, or hold room
                    # that a task which goes first is waiting for.
                    self._admit(list(self._waiting), beside=self._working)
            yield
        finally:
            with self._lock:
                self._waiting.pop(thread, None)
                self._working.discard(thread)
                if thread not in self._lingering:
                    self._release(thread)

    @contextmanager
    def lingering(self) -> Iterator[None]:
        """Within this, a thread keeps each reservation until its next one."""
        self._lingering.add(thread := threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._lingering.discard(thread)
                if thread not in self._working:  # A traceback may have put this off.
                    self._release(thread)

    def _release(self, thread: int) -> None:
        self._held.pop(thread, None)
        firsts = [other for other, asked in self._waiting.items() if asked.first]
        self._admit(firsts, beside=self._held)
        if self._waiting.keys().isdisjoint(firsts):
            self._admit(list(self._waiting), beside=self._held)

    def _admit(self, threads: Iterable[int], *, beside: Iterable[int]) -> None:
        held = sum(self._held[other] for other in beside)
        for thread in threads:
            asked = self._waiting.get(thread)
            if asked and (not held or held + asked.size <= asked.budget):
                self._held[thread], held = asked.size, held + asked.size
                self._working.add(thread)
                self._waiting.pop(thread, None)
                asked.admitted.set()


_ledger = per_process()(Ledger)


def whole_task() -> AbstractContextManager[None]:
    """dask fuses other steps onto ours. They hold the block, so its reservation lasts for them."""
    return _ledger().lingering()


@contextmanager
def reserve(device: Device, size: int, *, first: bool = False) -> Iterator[None]:
    """Hold `size` bytes of the device budget. Host memory is left to dask."""
    if device == "cpu":
        yield
        return
    budget = device_budget()
    with _ledger().reserve(size, int(budget * _WORKING_SHARE), first=first):
        if not why_no_gpu():
            _make_room(size, budget)
        yield


def reserving_threads() -> set[int]:
    return _ledger().threads


def used_bytes() -> int:
    """What CuPy's arrays really hold, whoever made them."""
    return 0 if why_no_gpu() else int(load_cupy().get_default_memory_pool().used_bytes())


def _make_room(size: int, budget: int) -> None:
    pool = load_cupy().get_default_memory_pool()
    for spill in _spills():
        spill(lambda: pool.used_bytes() + size > budget * (1 - _SPARE_SHARE))
    # CuPy keeps freed memory for reuse. Blocks of changing sizes make that grow without end.
    if pool.total_bytes() > budget * 3 // 4 and pool.free_bytes() > budget * _SPARE_SHARE:
        pool.free_all_blocks()
