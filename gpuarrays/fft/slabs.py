"""Plans a lazy transform: before each pass, the array is cut into slabs whole along its axis."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from gpuarrays.fft.passes import Pass, real_dtype, run_passes
from gpuarrays.graph.exchange import Step, run_steps
from gpuarrays.graph.find_source import planned_device
from gpuarrays.model import Chunks, even_step
from gpuarrays.runtime.arrays import meta_for
from gpuarrays.workers.target import block_size

_SLABS = 32
"""An exchange takes a task for each pair of slabs, so slabs grow toward this count."""
_MOST_BLOCKS_PER_SLAB = 4
_WORKING_COPIES = 2
"""Besides its input, a pass holds the lines made contiguous, and the result."""


def transform_lazily(array: da.Array, passes: Sequence[Pass], *, grows: bool = True) -> da.Array:
    """Unless it `grows`, a slab is no larger than a block, and every thread may hold one."""
    device, passes = planned_device(array), _whole_axes_first(passes, array.chunks)
    shapes = [array.shape]
    for step in passes:
        shapes.append(step.shape_after(shapes[-1]))
    if not array.size:
        meta = meta_for(device, array.ndim, passes[-1].dtype_after(array.dtype))
        zeros: da.Array = da.zeros_like(da.from_array(meta), shape=shapes[-1], chunks=-1)
        return zeros
    longest = np.max(shapes, axis=0).tolist()
    itemsize, block = 2 * real_dtype(array.dtype).itemsize, block_size(device)
    total = max(map(math.prod, shapes)) * itemsize
    most = _MOST_BLOCKS_PER_SLAB if grows else 1
    values = int(np.clip(total // _SLABS, block, most * block)) // itemsize

    steps, chunks, dtype = [], array.chunks, array.dtype
    for group in _groups(passes, longest, values):
        whole = {step.axis: longest[step.axis] for step in group}
        chunks = takes = _slabs(chunks, whole, values, most)
        for step in group:
            length = step.shape_after([1] * array.ndim)[step.axis]
            chunks = (*chunks[: step.axis], (length,), *chunks[step.axis + 1 :])
            dtype = step.dtype_after(dtype)
        padding = math.prod(length / sum(takes[axis]) for axis, length in whole.items())
        size = math.ceil(_WORKING_COPIES * itemsize * padding)
        steps.append(Step(partial(run_passes, group), takes, chunks, dtype, size))
    return run_steps(array, steps, passes[0].kind)


def transform_images(kind: str, array: Any, ndim: int) -> Any:
    """The complex transform `kind` along the first `ndim` axes, with further steps to come."""
    passes = [Pass(kind, axis, array.shape[axis]) for axis in reversed(range(ndim))]
    if isinstance(array, da.Array):
        return transform_lazily(array, passes, grows=False)
    return run_passes(passes, array)


def _groups(passes: Sequence[Pass], lengths: Sequence[int], values: int) -> list[list[Pass]]:
    """Passes share a step while their axes fit in one slab together."""
    groups = [[passes[0]]]
    for step in passes[1:]:
        if math.prod(lengths[other.axis] for other in (*groups[-1], step)) <= values:
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _whole_axes_first(passes: Sequence[Pass], chunks: Chunks) -> list[Pass]:
    """That saves an exchange, as when a spectrum is transformed back."""
    movable = iter(
        sorted((p for p in passes if p.is_complex), key=lambda p: len(chunks[p.axis]) > 1)
    )
    return [next(movable) if step.is_complex else step for step in passes]


def _slabs(chunks: Chunks, whole: dict[int, int], values: int, slack: int) -> Chunks:
    """Chunks of at most `values`, or of one line. `whole` gives those axes' longest lengths.

    The given chunks stay if they are whole along those, and at most `slack` times too large.
    """
    room = max(1, values // math.prod(whole.values()))
    others = [sizes for axis, sizes in enumerate(chunks) if axis not in whole]
    suits = math.prod(map(max, others)) <= slack * room and all(map(all, others))
    if suits and all(len(chunks[axis]) == 1 for axis in whole):
        return chunks
    shape = tuple(map(sum, chunks))
    steps = list(shape)
    for axis in reversed(range(len(shape))):
        if axis not in whole:
            steps[axis] = even_step(shape[axis], room)
            room = max(1, room // steps[axis])
    return tuple(normalize_chunks(tuple(steps), shape))
