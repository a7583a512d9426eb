"""The kernel's side of the messages. ``front/store.js`` is the other."""

import logging
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

from gpuarrays.viewer.layer import Layer, Tile
from gpuarrays.viewer.tile_queue import Request, TileQueue

_READ_OUT_SHARE = 16
"""The pointer rests often, so a read-out may cost only this part of the limit."""
_REMEMBERED = 1024
_LOST_AFTER = 30
"""Seconds after which a tile that has not arrived is sent again."""
_LONGEST_ERROR = 2000

_logger = logging.getLogger("gpuarrays")


class Server:
    """A screen lists the tiles that it lacks. For each it gets pixels, a refusal or an error.

    Before pixels that are more than read from a pyramid, it hears how much work they take.
    """

    def __init__(self, send: Callable[[dict[str, Any], list[bytes]], None], limit: float) -> None:
        self._send, self._limit, self._lock = send, limit, RLock()
        self._layers: dict[int, Layer] = {}
        self._queues: dict[tuple[str, int, bool], TileQueue] = {}
        self._serial = 0
        self._sent: deque[tuple[int, float, Tile]] = deque(maxlen=_REMEMBERED)

    @property
    def busy(self) -> bool:
        return any(queue.busy for queue in [*self._queues.values()])

    def show(self, *layers: Layer) -> None:
        """Serve these from now on, and drop the work on any other."""
        with self._lock:
            for layer in {*self._layers.values()} - {*layers}:
                layer.cache.clear()
            self._layers = {layer.number: layer for layer in layers}
            for (_, number, _), queue in self._queues.items():
                if number not in self._layers:
                    queue.ask(None)

    def receive(self, message: Mapping[str, Any]) -> None:
        """Take a screen's wishes in place of its last ones. This computes nothing."""
        with self._lock:
            screen, seen = message["screen"], message["seen"]
            # A new page has missed whatever was sent before it, and says None.
            on_the_way = partial(self._sent_after, self._serial if seen is None else seen)
            wishes = {(screen, w["layer"], w["grid"] == 0): w for w in message["wishes"]}
            self._queues = {key: queue for key, queue in self._queues.items() if queue.busy}
            for key, queue in self._queues.items():
                if key[0] == screen and key not in wishes:
                    queue.ask(None)
            if message.get("gone"):  # ipywidgets holds a widget until it is closed, shown or not.
                for shown in self._layers.values():
                    shown.cache.clear()
            for key, wish in wishes.items():
                if layer := self._layers.get(wish["layer"]):
                    sheet = layer.number, wish["grid"], (*wish["plane"],), (*wish["channels"],)
                    tiles = [Tile(*sheet, column, row) for column, row in wish["tiles"]]
                    limit = self._limit / (1 if wish["grid"] else _READ_OUT_SHARE)
                    request = Request(layer, tiles, limit, on_the_way)
                    self._queues.setdefault(key, TileQueue(self)).ask(request, allow=wish["allow"])

    def tile(self, layer: Layer, tile: Tile, pixels: NDArray[Any]) -> None:
        data = np.asarray(pixels, layer.wire_dtype).tobytes()
        if layer.image.discrete:  # Others hardly shrink.
            data = zlib.compress(data, 1)
        reply = {"type": "tile", "shape": pixels.shape, "dtype": layer.wire_dtype.name}
        self._reply({**reply, "deflated": layer.image.discrete}, [tile], data)

    def work(self, tiles: list[Tile], cost: int, *, whole: bool) -> None:
        self._reply({"type": "work", "text": format_bytes(cost), "whole": whole}, tiles)

    def refusal(self, tiles: list[Tile], cost: int) -> None:
        self._reply({"type": "refusal", "text": format_bytes(cost)}, tiles)

    def failure(self, tiles: list[Tile], error: BaseException) -> None:
        _logger.debug("a tile failed", exc_info=error)
        text = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR]
        trace = "".join(traceback.format_exception(error))[-4 * _LONGEST_ERROR :]
        self._reply({"type": "failure", "text": _sendable(text), "trace": _sendable(trace)}, tiles)

    def _reply(self, reply: dict[str, Any], tiles: list[Tile], *buffers: bytes) -> None:
        with self._lock:
            if tiles[0].layer in self._layers:
                if buffers:
                    self._serial += 1
                    self._sent.append((self._serial, time.monotonic(), tiles[0]))
                reply |= {"serial": self._serial, "tiles": [*map(list, tiles)]}
                self._send(reply, [*buffers])

    def _sent_after(self, seen: int) -> set[Tile]:
        with self._lock:
            lately = time.monotonic() - _LOST_AFTER
            return {tile for serial, when, tile in self._sent if serial > seen and when > lately}


def _sendable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
