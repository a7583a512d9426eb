"""A small picture of a slide, at a cost that does not grow with the slide.

Its pieces are read from a coarse grid to a fine one, so that time may run out anywhere.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import NDArray

from gpuarrays import reader
from gpuarrays.model import FileKey, Layout, Level, Region, TiledLevel
from gpuarrays.slide.preview.plan import NoPictureError, Piece, Plan, Span, plan, step_of

SECONDS = 0.6
_AVERAGED, _AVERAGED_ALONE = 3, 16
"""How many pixels along each axis make one of the picture, and the colour of a whole piece."""
_BATCH_BYTES = 4 << 20
_THREADS, _REQUESTS = min(4, CPU_COUNT), 16


class Preview(NamedTuple):
    pixels: NDArray[np.float64]
    """(height, width, channels). They are NaN where time ran out."""
    notes: list[str]


@dataclass(frozen=True)
class _Lenient(reader.Options):
    damaged: list[str] = field(default_factory=list)

    def report(self, file: FileKey, level: Level, part: str, reason: str) -> None:
        self.damaged.append(part)


def read_preview(file: FileKey, layout: Layout) -> Preview:
    """The host decodes it: starting CUDA and compiling a decoder take longer than all of this."""
    level, plane, whole, rows, columns = planned = plan(layout)
    pieces = sorted(product(range(len(rows)), range(len(columns))), key=step_of, reverse=True)
    # Each read costs as much Python as decoding several tiles. At a URL, requests cost more.
    together = isinstance(level, TiledLevel) and plane.shape == level.shape and not file.url
    size = plane.size // (level.height * level.width) * len(rows[0].read) * len(columns[0].read)
    step = max(1, _BATCH_BYTES // (size * level.dtype.itemsize)) if together else 1
    batches, options = [pieces[n : n + step] for n in range(0, len(pieces), step)], _Lenient()
    read = partial(_read, file, planned, options)
    found = _in_time(read, batches, _REQUESTS if file.url else _THREADS)
    if len(found) < planned.fewest:
        raise NoPictureError(f"too little of {level.name} could be read in {SECONDS} s")
    notes = [level.name, *_parts_shown(level, plane)]
    if not whole:
        notes[0] += f", sampled at {len(found):,} places because no level is small enough"
    elif len(found) < len(pieces):
        notes[0] += f", of which {len(found) / len(pieces):.0%} could be read in {SECONDS} s"
    if count := len(options.damaged):
        notes.append(f"{count:,} damaged tile{'s' * (count > 1)} left blank")
    return Preview(_painted(found, rows, columns), notes)


def _read(file: FileKey, planned: Plan, options: _Lenient, pieces: list[Piece]) -> dict[Piece, Any]:
    level, plane, whole, rows, columns = planned
    regions = [
        plane.replace(level.y_axis, rows[i].read).replace(level.x_axis, columns[j].read)
        for i, j in pieces
    ]
    if len(pieces) == 1:
        blocks = [reader.read(file, level, regions[0], "cpu", options)]
    else:
        out = np.empty((len(pieces), *np.max([r.shape for r in regions], 0)), level.dtype)
        corners = np.array([(rows[i].read.start, columns[j].read.start) for i, j in pieces])
        reader.read_patches(file, level, corners, out, "cpu", options)
        blocks = [patch[Region.whole(r.shape).key] for patch, r in zip(out, regions, strict=True)]
    return {
        (i, j): _shrunk(
            _as_yxc(block, level.axes),
            len(rows[i].painted) if whole else 1,
            len(columns[j].painted) if whole or len(columns) == 1 else 1,
        )
        for (i, j), block in zip(pieces, blocks, strict=True)
    }


def _painted(found: dict[Piece, Any], rows: list[Span], columns: list[Span]) -> NDArray[Any]:
    """A piece's mean stands in for the pieces of finer grids after it, unless they were read."""
    channels = next(iter(found.values())).shape[-1]
    pixels = np.full((rows[-1].painted.stop, columns[-1].painted.stop, channels), np.nan)
    sharp = 2 * len(found) >= len(rows) * len(columns)  # A few sharp pieces look like damage.
    for i, j in sorted(found, key=step_of, reverse=True):
        top, left, step = rows[i].painted, columns[j].painted, step_of((i, j))
        bottom, right = rows[i : i + step][-1].painted, columns[j : j + step][-1].painted
        if step > 1 or not sharp:
            mean = _shrunk(found[i, j], 1, len(left) if len(columns) == 1 else 1)
            pixels[top.start : bottom.stop, left.start : right.stop] = mean
        if sharp:
            pixels[top.start : top.stop, left.start : left.stop] = found[i, j]
    return pixels


def _parts_shown(level: Level, plane: Region) -> list[str]:
    return [
        f"the first {len(span)} channels" if axis == "c" else f"{axis} = {span.start}"
        for axis, span, n in zip(level.axes, plane, level.shape, strict=True)
        if len(span) < n
    ]


def _as_yxc(pixels: NDArray[Any], axes: str) -> NDArray[Any]:
    pixels = np.moveaxis(pixels, (axes.index("y"), axes.index("x")), (0, 1))
    return pixels.reshape(*pixels.shape[:2], -1)


def _shrunk(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    pixels = pixels[_picks(len(pixels), height)].take(_picks(pixels.shape[1], width), 1)
    pixels = abs(pixels) if pixels.dtype.kind == "c" else pixels
    with np.errstate(all="ignore"):
        rows = pixels.reshape(height, -1, *pixels.shape[1:]).mean(1, np.float64)
        return np.asarray(rows.reshape(height, width, -1, pixels.shape[2]).mean(2))


def _picks(old: int, new: int) -> NDArray[np.int64]:
    """Evenly spread indices, the same number for each new one."""
    count = new * min(-(-old // new), _AVERAGED if new > 1 else _AVERAGED_ALONE)
    return (2 * np.arange(count) + 1) * old // (2 * count)


def _in_time(
    read: Callable[[list[Piece]], dict[Piece, Any]], batches: list[list[Piece]], threads: int
) -> dict[Piece, Any]:
    """Those that are read by the deadline. Nothing waits for a read that outlasts it."""
    waiting, found = deque(batches), {}
    errors: list[Exception] = []

    def work() -> None:
        try:
            while not errors:
                try:
                    batch = waiting.popleft()
                except IndexError:
                    return
                found.update(read(batch))
        except Exception as error:
            errors.append(error)

    deadline = time.monotonic() + SECONDS
    workers = [threading.Thread(target=work, daemon=True) for _ in batches[:threads]]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
    return found.copy()
