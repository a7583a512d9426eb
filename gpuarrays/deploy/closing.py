"""Closing quietly.

distributed cuts whatever connections are under way when a worker or a client closes, and both ends
log that as they would a failure.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from distributed import Status
from distributed.comm import CommClosedError

from gpuarrays._util.optional import internal

_LAG_SECONDS = 2
"""How much later than its scheduler, or another worker, a worker may learn that all are closing."""
_DRAIN_SECONDS = 2
_POLL_SECONDS = 0.01


@contextmanager
def closing_quietly(*loops: Any) -> Iterator[None]:
    """For a scheduler and a client in this process. Another cluster's have loops of their own."""

    def is_news(record: logging.LogRecord) -> bool:
        return not _may_come_of_closing(record, *loops)

    with ExitStack() as stack:
        for logger in _add_filter(is_news):
            stack.callback(logger.removeFilter, is_news)
        yield


def quieten(worker: Any) -> None:
    """A worker reports a lost connection a moment late, and only if it is still running then."""

    def is_closing() -> bool:
        return worker.status in (Status.closing, Status.closed)

    def report(record: logging.LogRecord) -> None:
        if not is_closing():
            logging.getLogger(record.name).callHandlers(record)

    def is_news(record: logging.LogRecord) -> bool:
        if not _may_come_of_closing(record, worker.loop):
            return True
        if record.exc_info or record.name == "distributed.comm.tcp":
            worker.loop.call_later(_LAG_SECONDS, report, record)
            return False
        return not is_closing()

    _add_filter(is_news)


async def drain(worker: Any) -> None:
    """Lets a closing worker's calls end, for the sake of a scheduler whose log is not ours."""
    for callback in worker.periodic_callbacks.values():
        callback.stop()
    with suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while worker.rpc.active or internal("distributed", worker, "rpc._connecting"):
                await asyncio.sleep(_POLL_SECONDS)


def _may_come_of_closing(record: logging.LogRecord, *loops: Any) -> bool:
    """A cut connection and a cancelled call may. Any other exception is a fault at any time."""
    try:
        current = asyncio.get_running_loop()
    except RuntimeError:
        return False
    error = record.exc_info and record.exc_info[1]
    expected = not error or isinstance(error, CommClosedError | asyncio.CancelledError)
    ours = any(loop.asyncio_loop is current for loop in loops)
    return ours and expected and record.levelno >= logging.WARNING


def _add_filter(is_news: Callable[[logging.LogRecord], bool]) -> list[logging.Logger]:
    """A logger's filter does not see the records of those below it, so each gets it."""
    names = [name for name in [*logging.root.manager.loggerDict] if name.startswith("distributed.")]
    loggers = [*map(logging.getLogger, names)]
    for logger in loggers:
        logger.addFilter(is_news)
    return loggers
