"""The launch lock, which lets one thread at a time feed the GPU.

A read makes over a hundred short calls that each release the GIL. When many threads do that at
once, every call hands the GIL over, and waking the next thread costs more than the call: sixteen
threads then read no faster than one. So one thread at a time runs a read's Python, and releases
the lock only while it waits for the disk, the GPU or other threads.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from gpuarrays._util.process import per_process

Work = Literal["read", "encode"]

_IN_FLIGHT = 4
"""Of each kind of work. That overlaps disk, Python and GPU. Each one more keeps scratch memory on
its own stream."""


class _LaunchLock:
    def __init__(self) -> None:
        self.admitted = {work: threading.BoundedSemaphore(_IN_FLIGHT) for work in get_args(Work)}
        self._lock = threading.Lock()
        self._holder: int | None = None

    def acquire(self) -> None:
        self._lock.acquire()
        self._holder = threading.get_ident()

    def release(self) -> bool:
        """Returns whether this thread held it."""
        if self._holder != threading.get_ident():
            return False
        self._holder = None
        self._lock.release()
        return True


_launch_lock = per_process()(_LaunchLock)


@contextmanager
def launching(work: Work = "read") -> Iterator[None]:
    """Hold the launch lock, except within `waiting`."""
    lock = _launch_lock()
    with lock.admitted[work]:
        try:
            lock.acquire()
            yield
        finally:
            lock.release()


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a body that blocks. If this thread holds the launch lock, others may meanwhile."""
    lock = _launch_lock()
    held = lock.release()
    try:
        yield
    finally:
        if held:
            lock.acquire()
