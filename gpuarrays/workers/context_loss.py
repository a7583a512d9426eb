"""Replaces a worker whose CUDA context is lost.

After an error such as an illegal address, every CUDA call of the process fails for good. The
worker then ends before it reports anything, so dask treats it as it does a crash: it runs the
tasks again, and gives up on one that keeps bringing workers down.
"""

import asyncio
import logging
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gpuarrays._util.optional import loaded
from gpuarrays.errors import ClusterWarning
from gpuarrays.workers.local import instances, local_workers, name_of

_STICKY = {214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 812, 911, 999}
"""The codes, the same for the driver and the runtime, after which a process has to start again."""
_TELL_SECONDS = 5
_EXIT_CODE = 70

_logger = logging.getLogger("gpuarrays")
_leaving = threading.Lock()


@contextmanager
def watching_context() -> Iterator[None]:
    """Checks the context if the body fails."""
    try:
        yield
    except Exception:
        check_context()
        raise


def check_context() -> None:
    """Waits for the kernels of this thread's stream, since their faults show only afterwards."""
    if (workers := local_workers()) and (error := _sticky_error()):
        with _leaving:
            for worker in workers:
                _leave(worker, error)


def _sticky_error() -> Exception | None:
    if cupy := loaded("cupy"):
        try:
            cupy.cuda.driver.ctxGetCurrent()  # Fails if CUDA has not started, and starts nothing.
            cupy.cuda.get_current_stream().synchronize()
        except Exception as error:
            return error if getattr(error, "status", None) in _STICKY else None
    return None


def _leave(worker: Any, error: Exception) -> None:
    if instances("Scheduler") and not worker.nanny:
        return  # The process is the user's own, and the error reaches them.
    fate = "restarts" if worker.nanny else "has no nanny to restart it, and closes"
    warning = ClusterWarning(f"{name_of(worker)} {fate} after a CUDA error: {error}")
    _logger.error("%s", warning)
    # The worker's own loop may be the caller, or wait for it.
    teller = threading.Thread(target=asyncio.run, args=[_tell(worker, warning)], daemon=True)
    teller.start()
    teller.join(_TELL_SECONDS)
    if worker.nanny:
        os._exit(_EXIT_CODE)
    worker.loop.add_callback(worker.close, executor_wait=False, reason="cuda-error")


async def _tell(worker: Any, warning: Warning) -> None:
    """As `distributed.warn` does, but it has arrived when this returns."""
    from distributed import rpc

    event = {"message": pickle.dumps(warning)}
    with suppress(OSError):
        async with rpc(worker.scheduler.address, connection_args=worker.connection_args) as to:
            await to.log_event(topic="warn", msg=event)
