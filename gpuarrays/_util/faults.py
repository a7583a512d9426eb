"""Other libraries' errors: what caused them, and raising ours in their place."""

import errno
import os
import re
from typing import NoReturn

# C libraries report these in their own exception classes, beside damage.
_NO_MEMORY = re.compile(
    r"(not enough|insufficient|out.of|cannot allocate).memory|MEM_ERROR|alloc.failed", re.IGNORECASE
)
_NO_THREAD = re.compile(r"can't (start|create) new thread|cannot schedule new futures")
_OF_THE_SYSTEM = (errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE, errno.EACCES, errno.ENOSPC)


def outside_cause(error: BaseException) -> Exception | None:
    """What lies behind `error`, if that is the machine or a library, and not the stored bytes.

    Only damage to those may be filled with background.
    """
    if isinstance(error, ImportError | MemoryError | TimeoutError):
        return error
    if isinstance(error, OSError) and error.errno:  # bz2 and gzip give none, for damage.
        return error
    behind = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    if cause := next(filter(None, map(outside_cause, filter(None, behind))), None):
        return cause
    message = str(error)
    if _NO_MEMORY.search(message):
        return MemoryError(message)
    if _NO_THREAD.search(message):
        return RuntimeError(message)
    return next((OSError(n, message) for n in _OF_THE_SYSTEM if os.strerror(n) in message), None)


def raise_alone(error: Exception) -> NoReturn:
    """``from None`` only hides the other, which may hold credentials, or not load on a client."""
    try:
        raise error from None
    finally:
        error.__context__ = None
