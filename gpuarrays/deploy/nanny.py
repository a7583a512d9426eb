"""The process that runs one worker, and starts it again whenever it dies.

It is run as a file, so only the worker imports gpuarrays. Its argument is a socket to its parent,
on which the nanny's options arrive, TLS keys among them, and it answers with None or with why it
could not start. It closes when the parent does, however that ends.
"""

import asyncio
import logging
import shutil
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from distributed import Nanny, Worker, WorkerPlugin

_CLOSE_SECONDS = 3
"""A worker that is busy for longer is killed."""


class _SetUp(WorkerPlugin):
    name = "gpuarrays"

    def __init__(self, sockets: Path | None) -> None:
        self._sockets = sockets

    async def setup(self, worker: Worker) -> None:
        from gpuarrays.deploy.closing import quieten
        from gpuarrays.deploy.sockets import connect_through, listen_in
        from gpuarrays.workers.install import install

        install()
        quieten(worker)
        if self._sockets:
            connect_through(self._sockets, worker)
            await listen_in(self._sockets, worker)
        # distributed logs this from the worker itself, when it closes with its scheduler.
        logging.getLogger("distributed.nanny").addFilter(
            lambda record: record.msg != "Worker process died unexpectedly"
        )

    async def teardown(self, worker: Worker) -> None:
        from gpuarrays.deploy.closing import drain

        await drain(worker)


async def _serve(parent: Connection) -> None:
    options, loop, stop = parent.recv(), asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(parent, stop.set)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    nanny = Nanny(plugins=[_SetUp(sockets := options.pop("sockets"))], **options)

    async def run() -> None:
        await nanny
        parent.send(None)
        await nanny.finished()

    running, stopped = asyncio.create_task(run()), asyncio.create_task(stop.wait())
    await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
    loop.remove_reader(parent)
    if sockets and parent.poll():  # It was killed, and cannot remove them.
        shutil.rmtree(sockets, ignore_errors=True)
    if running.done():
        running.result()
    running.cancel()
    logging.disable(logging.WARNING)  # Killing a slow worker, or cutting a call, is now intended.
    await nanny.close(_CLOSE_SECONDS, reason="parent-closed")


def _main(parent: Connection) -> None:
    try:
        asyncio.run(_serve(parent))
    except Exception as error:
        with suppress(OSError):
            cause = error.__cause__ or error
            parent.send(f"{type(cause).__name__}: {cause}")
        sys.exit(1)


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
