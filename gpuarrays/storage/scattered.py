"""Thousands of preads in a few system calls, through Linux's own asynchronous I/O.

Each `os.preadv` gives up the GIL and has to win it back, which beside a busy Python thread takes
hundreds of times as long as reading a tile. The standard library has no call for a list of reads.
"""

import ctypes
import os
import sys
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import per_process
from gpuarrays.model.tiles import Column


class _Calls(NamedTuple):
    setup: int
    destroy: int
    get_events: int
    submit: int


_BY_PROCESSOR = {"x86_64": _Calls(206, 207, 208, 209), "aarch64": _Calls(0, 1, 4, 2)}
_DEPTH = 256
"""Requests in one call."""
_QUEUES = 16
"""For a process. All programs on a machine share a limit on requests, by default 65,536."""
_REQUEST = np.dtype(  # ``struct iocb``, in which the operation 0 is a pread.
    {
        "names": ["tag", "fd", "address", "length", "offset"],
        "formats": ["i8", "u4", "i8", "i8", "i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype([("tag", "i8"), ("request", "i8"), ("count", "i8"), ("", "i8")])


class _Kernel:
    def __init__(self) -> None:
        self.calls = _BY_PROCESSOR.get(os.uname().machine) if sys.platform == "linux" else None
        self.idle_queues: list[int] = []
        """They are kept, because destroying one takes tens of milliseconds."""
        self.admitted = threading.BoundedSemaphore(_QUEUES)
        self._syscall = ctypes.CDLL(None).syscall
        self._syscall.restype = ctypes.c_long

    def __call__(self, *words: Any) -> int:
        return int(self._syscall(*map(ctypes.c_long, words)))


_kernel = per_process()(_Kernel)


def read(
    fd: int, out: NDArray[np.uint8], offsets: Column, lengths: Column, positions: Column
) -> Column:
    """Read ranges to their positions in `out`, and return each one's count.

    A read that fails, or that the system does not offer, counts 0, and is left to a plain pread.
    """
    assert out.flags.carray
    assert ((positions >= 0) & (positions + lengths <= out.nbytes)).all()
    with _kernel().admitted:
        return _read_by_queue(fd, out, offsets, lengths, positions)


def _read_by_queue(
    fd: int, out: NDArray[np.uint8], offsets: Column, lengths: Column, positions: Column
) -> Column:
    kernel, counts = _kernel(), np.zeros_like(lengths)
    if not (calls := kernel.calls):
        return counts
    try:
        queue = kernel.idle_queues.pop()
    except IndexError:
        if kernel(calls.setup, _DEPTH, ctypes.addressof(made := ctypes.c_long())):
            return counts
        queue = made.value
    requests, events = np.zeros(len(offsets), _REQUEST), np.empty(len(offsets), _EVENT)
    requests["tag"], requests["fd"] = np.arange(len(offsets)), fd
    requests["address"] = out.ctypes.data + positions
    requests["length"], requests["offset"] = lengths, offsets
    pointers = requests.ctypes.data + _REQUEST.itemsize * requests["tag"]
    done, drained = 0, False
    try:
        while count := min(_DEPTH, len(requests) - done):
            sent = kernel(calls.submit, queue, count, pointers[done:].ctypes.data)
            reply = events[done:].ctypes.data
            if sent <= 0 or kernel(calls.get_events, queue, sent, sent, reply, 0) != sent:
                break
            done += sent
        drained = not count or sent <= 0
    finally:
        if drained:
            kernel.idle_queues.append(queue)
        else:
            kernel(calls.destroy, queue)  # It waits for reads that might still write to memory.
    counts[events["tag"][:done]] = events["count"][:done].clip(0)
    return counts
