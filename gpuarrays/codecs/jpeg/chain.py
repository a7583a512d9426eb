"""Many calls of a C function, for one release of the GIL.

Once threads queue for the GIL, each release has to wake one of them, and a process manages only so
many wake-ups a second however many cores it has. The C library can do the looping instead:
``makecontext`` prepares a call, and names another context that takes over when the call returns.
"""

import ctypes
import os
import platform
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from gpuarrays._util.process import per_process

_LINKS = 128
_STACK_BYTES = 256 << 10
_STEP = 128
"""The calls share a stack. Each starts this far above the one before, so that what ``makecontext``
left there for it is still intact when its turn comes."""


class _Context(ctypes.Structure):
    """``ucontext_t``"""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("successor", c_void_p),
        ("stack", c_void_p),
        ("stack_flags", c_int),
        ("stack_bytes", c_size_t),
        ("registers", ctypes.c_uint64 * 32),
        ("signal_mask", ctypes.c_uint64 * 16),
        ("floating_point", ctypes.c_uint64 * 75),
    )


class Chain:
    """For one thread at a time, and a function from `ctypes.CDLL` that never calls into Python.

    The function's `argtypes` are at most six pointers and integers.
    """

    def __init__(self, function: Any) -> None:
        self._function, self._available = function, _has_contexts()
        if not self._available:
            return
        holding_the_gil = ctypes.PyDLL("libc.so.6")
        self._make = holding_the_gil.makecontext
        self._make.argtypes = (c_void_p, c_void_p, c_int, *function.argtypes)
        self._swap = ctypes.CDLL("libc.so.6").swapcontext
        self._stack = ctypes.create_string_buffer(_STACK_BYTES + _STEP * _LINKS)
        self._contexts = (_Context * (_LINKS + 1))()
        *self._links, self._home = (c_void_p(ctypes.addressof(each)) for each in self._contexts)
        for n, successor in enumerate((*self._links[1:], self._home)):
            context = self._contexts[n]
            holding_the_gil.getcontext(self._links[n])
            # A context brings its own signal mask. A full one can never unblock a signal.
            holding_the_gil.sigfillset(context.signal_mask)
            context.successor, context.stack = successor, ctypes.addressof(self._stack)
            context.stack_bytes = _STACK_BYTES + _STEP * n

    def run(self, calls: Sequence[tuple[Any, ...]]) -> None:
        """Call the function with each tuple of arguments in turn, and drop the results."""
        function = self._function
        if len(calls) == 1 or not self._available:
            for arguments in calls:
                function(*arguments)
            return
        make, count = self._make, len(function.argtypes)
        for start in range(0, len(calls), _LINKS):
            part = calls[start : start + _LINKS]
            links = self._links[-len(part) :]
            for link, arguments in zip(links, part, strict=True):
                make(link, function, count, *arguments)
            if self._swap(self._home, links[0]):
                raise OSError("the C library could not switch contexts")


@per_process()
def _has_contexts() -> bool:
    """POSIX promises to pass on only ints. glibc passes pointers too on this processor.

    Where shadow stacks are on, it would map one for each call.
    """
    system = platform.libc_ver()[0], platform.machine(), ctypes.sizeof(c_void_p)
    return system == ("glibc", "x86_64", 8) and "SHSTK" not in os.getenv("GLIBC_TUNABLES", "")
