"""Shrinks a slide, without ever holding a level whole."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.array as da
import numpy as np
from dask.system import CPU_COUNT

from gpuarrays._util.progress import Advance, progress
from gpuarrays.graph import to_numpy
from gpuarrays.model import Block
from gpuarrays.ndimage.resample import rescale
from gpuarrays.runtime.arrays import current_gpu, finish
from gpuarrays.slide.derived import Pyramid


def thumbnail(slide: Pyramid, width: int, height: int) -> Block:
    """From the coarsest level that is large enough to fill the box."""
    sizes = [np.take(shape, slide.plane) for shape in slide.shapes]
    scale = min(1, *((height, width) / sizes[0]))
    size = [max(1, round(n * scale)) for n in sizes[0]]
    pixels = slide.pixels(max(n for n, own in enumerate(sizes) if (own >= size).all()))
    shape, (array, is_local) = pixels.rectangle((0, 0), size).shape, pixels.in_blocks()
    steps = tuple(np.divide(pixels.shape, shape).tolist())
    small = rescale(array, shape, steps, discrete=slide.is_discrete)
    if not isinstance(small, da.Array):
        return finish(small.copy() if small is array else small)
    if not is_local:
        return (to_numpy(small) if pixels.device == "cpu" else small).compute()
    # A new thread starts on the first GPU, and a training process may have chosen another.
    initializer = current_gpu().use if pixels.device == "cuda" else None
    with (
        progress("making a thumbnail") as advance,
        ThreadPoolExecutor(CPU_COUNT, initializer=initializer) as pool,
    ):
        callbacks = [_counting(advance)] if advance else None
        return finish(small.compute(scheduler="threads", pool=pool, callbacks=callbacks))


def _counting(advance: Advance) -> tuple[Any, ...]:
    """dask's five callbacks, of which the fourth follows each task."""

    def count(key: Any, result: Any, graph: Any, state: dict[str, Any], worker: Any) -> None:
        done = len(state["finished"])
        left = sum(len(state[kind]) for kind in ("waiting", "ready", "running"))
        advance(done / (done + left))

    advance(0)
    return None, None, None, count, None
