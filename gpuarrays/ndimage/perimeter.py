"""Perimeters, as counts of three kinds of step. The rule is scikit-image's.

A pixel is on its object's border if one of the four beside it is not the object's. The border's
pixels around it then tell whether the outline runs straight there, runs diagonally, or turns.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpuarrays.model import Block, Chunks, Region
from gpuarrays.ndimage.moments import Columns
from gpuarrays.ndimage.runs import Runs
from gpuarrays.runtime.arrays import as_computable, module_of
from gpuarrays.runtime.kernel import THREADS, Kernel
from gpuarrays.runtime.pinned import download

REACH = 2
"""How far off a pixel can be and still affect another's step."""
KINDS = np.zeros((5, 5), np.uint8)
"""By the number of diagonal neighbours on the border, and of those beside. 0 adds no length."""
KINDS[:3, 2:4], KINDS[2, 0], KINDS[3, 1], KINDS[1:3, 1] = 1, 2, 2, 3
_LANES = 8


def length_of(counts: Columns) -> Columns:
    straight, diagonal, turning = counts
    return np.asarray(straight + diagonal * math.sqrt(2) + turning * ((1 + math.sqrt(2)) / 2))


def inside(window: Region, shape: Sequence[int]) -> Region:
    """The pixels whose steps follow from a window of an array."""
    pairs = zip(window, shape, strict=True)
    return Region(
        tuple(
            range(s.start + REACH * (s.start > 0), s.stop - REACH * (s.stop < n)) for s, n in pairs
        )
    )


def seams_of(chunks: Chunks) -> list[Region]:
    """Thin boxes that hold all the pixels which are not `inside` a block."""
    shape = [*map(sum, chunks)]
    inner, seams = [], []
    for spans, length in zip(Region.spans_of(chunks), shape, strict=True):
        inner.append([*filter(None, (inside(Region((s,)), [length]).spans[0] for s in spans))])
        edges = [0, *(edge for span in inner[-1] for edge in (span.start, span.stop)), length]
        seams.append([*filter(None, map(range, edges[::2], edges[1::2]))])
    across = itertools.product(seams[0], Region.spans_of(chunks)[1])
    return [
        box for box in map(Region, [*across, *itertools.product(inner[0], seams[1])]) if box.size
    ]


def count_steps(runs: Runs, labels: Block, box: Region, counted: Region) -> Columns:
    """For the runs of a box in `labels`, as far as they lie in another box, `counted`."""
    xp, rows = module_of(labels), len(runs.label)
    if Kernel.takes(labels):
        labels, counts = as_computable(labels), xp.zeros((3, rows), np.int64)
        Kernel(Path(__file__).with_suffix(".cu"), "steps", (labels.dtype,))(
            (math.ceil(len(runs.row) * _LANES / THREADS),),
            *(*runs.fields, labels, *labels.shape),
            *(stride // labels.itemsize for stride in labels.strides),
            *box.start,
            *(edge for span in counted for edge in (span.start, span.stop)),
            *(xp.asarray(KINDS), counts),
        )
        return download(counts)
    wide = box.widened(REACH)
    padded, known = np.zeros(wide.shape, labels.dtype), wide.clip(labels.shape)
    padded[known.within(wide)] = labels[known.key]
    flat, width = padded.ravel(), wide.shape[1]
    along, down = flat[1:] != flat[:-1], flat[width:] != flat[:-width]
    border = np.zeros(flat.size, bool)
    for differs in along, down:
        border[: len(differs)] |= differs
        border[-len(differs) :] |= differs
    border &= flat != 0
    at = np.flatnonzero(border)
    for axis, (own, span) in enumerate(zip(box, counted, strict=True)):
        index = (at % width if axis else at // width) + wide.start[axis]
        at = at[(index >= max(own.start, span.start)) & (index < min(own.stop, span.stop))]
    label, code = flat[at], np.zeros(len(at), np.uint8)
    for dy, dx in {*itertools.product((-1, 0, 1), repeat=2)} - {(0, 0)}:
        other = at + (dy * width + dx)
        code += (border[other] & (flat[other] == label)) * np.uint8(5 if dy and dx else 1)
    bins = KINDS.ravel()[code].astype(int) * rows + np.searchsorted(runs.label, label)
    return np.bincount(bins, minlength=4 * rows).reshape(4, rows)[1:]
