"""A way round TLS to the workers that were started together on this machine.

Python decrypts 16 kB a call, which triples the processor time of moving a block. So each worker
also listens on a Unix socket, in a folder that only its owner can enter, and the other workers
and the scheduler take that if they can. Every other connection uses TLS.
"""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed.comm import CommClosedError, registry, tcp
from distributed.comm.core import BaseListener
from tornado import netutil
from tornado.iostream import IOStream

from gpuarrays._util.optional import internal
from gpuarrays._util.private import is_private

_BUFFER_BYTES = 4 << 20


def connect_through(folder: Path, server: Any) -> None:
    """Make a worker or a scheduler look there for a socket, before it calls a worker."""
    arguments = internal("distributed", server, "rpc.connection_args")
    registry.backends["tls"] = _Backend()
    server.rpc.connection_args = arguments | {"sockets": folder}


async def listen_in(folder: Path, worker: Any) -> None:
    with suppress(OSError):  # Such as a path that is too long for a socket.
        if is_private(folder):
            worker.listeners.append(await _Listener(folder, worker))


class _Socket(socket.socket):
    def setsockopt(self, level: int, *others: Any) -> None:
        """distributed sets TCP's time-outs on every stream, and logs a failure."""
        if level != socket.SOL_TCP:
            super().setsockopt(level, *others)


def _comm(connection: socket.socket, local: str, peer: str, deserialize: bool) -> tcp.TCP:
    own = _Socket(fileno=connection.detach())
    own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    stream = IOStream(own, max_buffer_size=int(tcp.MAX_BUFFER_SIZE))
    return tcp.TCP(stream, local, peer, deserialize)


class _Listener(BaseListener):
    def __init__(self, folder: Path, worker: Any) -> None:
        super().__init__()
        self._path, self._worker = folder / worker.address.removeprefix("tls://"), worker

    async def start(self) -> None:
        self._socket = netutil.bind_unix_socket(str(self._path))
        self._stop_accepting = netutil.add_accept_handler(
            self._socket,
            lambda connection, _: self._worker.loop.add_callback(self._serve, connection),
        )

    async def _serve(self, connection: socket.socket) -> None:
        if self._socket.fileno() < 0:
            connection.close()
            return
        comm = _comm(
            connection, self.contact_address, self.contact_address, self._worker.deserialize
        )
        with suppress(CommClosedError):
            await self.on_connection(comm)
            await self._worker.handle_comm(comm)

    def stop(self) -> None:
        if self._socket.fileno() >= 0:
            self._stop_accepting()
            self._socket.close()
            self._path.unlink(missing_ok=True)

    @property
    def contact_address(self) -> str:
        return str(self._worker.address)

    @property
    def listen_address(self) -> str:
        return self.contact_address


class _Connector(tcp.TLSConnector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Any:
        if (folder := arguments.get("sockets")) and is_private(folder):
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)  # A Unix socket connects at once, or not at all.
                connection.connect(str(folder / address))
                return _comm(connection, self.prefix + address, self.prefix + address, deserialize)
        return await super().connect(address, deserialize, **arguments)  # type: ignore[no-untyped-call]


class _Backend(tcp.TLSBackend):
    def get_connector(self) -> _Connector:
        return _Connector()
