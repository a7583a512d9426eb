"""Lets threads take turns at feeding the GPU.

A read makes over a hundred short calls that each release the GIL. When many threads do that at
once, every call hands the GIL over, and waking the next thread costs more than the call: sixteen
threads then read no faster than one. So one thread at a time runs a read's Python, and gives up
its turn only while it waits for the disk, the GPU or other threads.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from gpuarrays._util.process import per_process

Work = Literal["read", "encode"]

_IN_FLIGHT = 4
"""Of each kind of work. That overlaps disk, Python and GPU, and as many calls of nvCOMP fill an
H200. Each one more keeps scratch memory on its own stream."""


class _Turns:
    def __init__(self) -> None:
        self.admitted = {work: threading.BoundedSemaphore(_IN_FLIGHT) for work in get_args(Work)}
        self._lock = threading.Lock()
        self._holder: int | None = None

    def take(self) -> None:
        self._lock.acquire()
        self._holder = threading.get_ident()

    def give_up(self) -> bool:
        """Returns whether it was this thread's turn."""
        if self._holder != threading.get_ident():
            return False
        self._holder = None
        self._lock.release()
        return True


_turns = per_process()(_Turns)


@contextmanager
def in_turn(work: Work = "read") -> Iterator[None]:
    turns = _turns()
    with turns.admitted[work]:
        try:
            turns.take()
            yield
        finally:
            turns.give_up()


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a body that blocks. If it is this thread's turn, others get one meanwhile."""
    turns = _turns()
    had_turn = turns.give_up()
    try:
        yield
    finally:
        if had_turn:
            turns.take()
