"""Works through the tiles that a screen lacks of one layer, and forgets those that it has left."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from threading import Condition, Event, Thread
from typing import Any, Protocol

from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays.graph import LevelSource
from gpuarrays.viewer.background import DaemonPool, compute
from gpuarrays.viewer.layer import Layer, Tile

JOBS = 4
"""How many are computed at once."""

_PYRAMID_STEP = 4
"""Up to this step a file's own level is always read: its pyramid has nothing cheaper."""


class Replies(Protocol):
    def tile(self, layer: Layer, tile: Tile, pixels: NDArray[Any]) -> None: ...
    def work(self, tiles: list[Tile], cost: int, *, whole: bool) -> None: ...
    def refusal(self, tiles: list[Tile], cost: int) -> None: ...
    def failure(self, tiles: list[Tile], error: BaseException) -> None: ...


@dataclass(frozen=True)
class Request:
    layer: Layer
    tiles: list[Tile]
    """Of one grid, plane and choice of channels; the most urgent first."""
    limit: float
    on_the_way: Callable[[], set[Tile]]
    """Those that were sent, but had not arrived when the browser asked."""


@dataclass(frozen=True, eq=False)
class _Job:
    layer: Layer
    tiles: list[Tile]
    fills_cache: bool = False
    """Whether it first computes the whole level, which any other tile of that level waits for."""
    dropped: Event = field(default_factory=Event)

    @property
    def level(self) -> int:
        return self.layer.grids[self.tiles[0].grid].level

    def serves(self, tiles: set[Tile]) -> bool:
        levels = (self.layer.grids[tile.grid].level for tile in tiles)
        return self.level in levels if self.fills_cache else not tiles.isdisjoint(self.tiles)


class TileQueue:
    """It has threads only while it has work, and none of its methods waits for them."""

    def __init__(self, replies: Replies) -> None:
        self._replies, self._changed = replies, Condition()
        self._request: Request | None = None
        self._wanted: set[Tile] = set()
        self._allowed: set[Tile] = set()
        self._running: dict[Future[None], _Job] = {}
        self.busy = False

    def ask(self, request: Request | None, *, allow: bool = False) -> None:
        """Replace all earlier requests. With `allow`, these tiles may cost anything."""
        with self._changed:
            self._request, self._wanted = request, set(request.tiles if request else ())
            self._allowed = self._wanted if allow else self._allowed & self._wanted
            for job in self._running.values():
                if not job.serves(self._wanted):
                    job.dropped.set()
            if request and not self.busy:
                self.busy = True
                Thread(target=self._serve, name="gpuarrays-view", daemon=True).start()
            self._changed.notify()

    def _serve(self) -> None:
        queue: list[_Job] = []
        with (
            DaemonPool(CPU_COUNT, "gpuarrays-view-task") as tasks,
            DaemonPool(JOBS, "gpuarrays-view-job") as jobs,
        ):
            while request := self._next_request(queue, jobs, tasks):
                try:
                    queue = self._plan(request)
                except Exception as error:
                    self._replies.failure(request.tiles, error)
                    queue = []

    def _next_request(self, queue: list[_Job], jobs: Executor, tasks: Executor) -> Request | None:
        """Run the queue until a request comes, or until there is nothing left to do."""
        with self._changed:
            while not self._request:
                while queue and self._wanted and len(self._running) < JOBS:
                    job = queue.pop(0)
                    self._running[future := jobs.submit(self._run, job, tasks)] = job
                    future.add_done_callback(self._finished)
                if not self._running:
                    self.busy = False
                    return None
                self._changed.wait()
            request, self._request = self._request, None
            return request

    def _finished(self, future: Future[None]) -> None:
        with self._changed:
            del self._running[future]
            self._changed.notify()

    def _plan(self, request: Request) -> list[_Job]:
        with self._changed:
            live = [job for job in self._running.values() if not job.dropped.is_set()]
            allowed = self._allowed
        coming = request.on_the_way().union(*(job.tiles for job in live))
        layer, tiles = request.layer, [tile for tile in request.tiles if tile not in coming]
        if not tiles:
            return []
        level, _, edge = layer.grids[tiles[0].grid]
        due, cutout = layer.cache.due(level, request.limit), layer.cutout(tiles)
        fills_cache = due is not None
        if not (isinstance(cutout.source, LevelSource) and cutout.step <= _PYRAMID_STEP):
            cost = cutout.cost if due is None else due
            begun = fills_cache and any(job.fills_cache and job.level == level for job in live)
            unasked = [tile for tile in tiles if tile not in allowed]
            if unasked and not begun and cost > request.limit:
                self._replies.refusal(unasked, cost)
                tiles = [tile for tile in tiles if tile in allowed]
            if tiles and cost:
                self._replies.work(tiles, cost, whole=fills_cache or cutout.spans_the_plane)
        if tiles and cutout.native_edge > edge * cutout.step:
            return [_Job(layer, tiles, fills_cache)]
        return [_Job(layer, [tile], fills_cache) for tile in tiles]

    def _run(self, job: _Job, pool: Executor) -> None:
        layer, tiles = job.layer, job.tiles
        edge = layer.grids[tiles[0].grid].edge
        top, left = min(tile.row for tile in tiles), min(tile.column for tile in tiles)
        run = partial(compute, pool=pool, dropped=job.dropped)
        try:
            if job.fills_cache:
                layer.cache.fill(job.level, run)
            pixels = run(layer.cutout(tiles).pixels())
            for tile in tiles:
                y, x = (tile.row - top) * edge, (tile.column - left) * edge
                self._replies.tile(layer, tile, pixels[y : y + edge, x : x + edge])
        except BaseException as error:  # Whatever a user's function raises, the screen has to hear.
            if not job.dropped.is_set():
                self._replies.failure(tiles, error)
