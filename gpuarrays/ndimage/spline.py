"""The values of an array between its pixels, from a window of it.

A window is the array with parts cut out, so it keeps whichever edges the points come near.
Positions always count from the array's own corner. They are rounded, continued beyond the edges and
weighted in SciPy's order of operations, so that a tie falls the same way in every block and on
every device. The host does so with NumPy, since SciPy would continue a position by the window's
length and not by the array's.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import normalize_chunks
from numpy.typing import NDArray

from gpuarrays.graph.boundary import MODES, continued, copy_box, holds
from gpuarrays.graph.windows import Window
from gpuarrays.model import Block, Region, along
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.ndimage.line import Line
from gpuarrays.ndimage.separable import filter_lines
from gpuarrays.runtime.arrays import as_computable, cast, computable, module_of
from gpuarrays.runtime.kernel import Kernel, word_of

TAP_MODES = {
    "constant": "mirror",
    "grid-constant": "constant",
    "nearest": "nearest",
    "mirror": "mirror",
    "reflect": "reflect",
    "wrap": "mirror",
    "grid-wrap": "wrap",
}
"""For each mode, in the order of ``spline.cu``, how pixels near a position continue the array."""
FARTHEST = 2.0**52
"""Beyond this a position has no fraction, and no place in a period."""

_POLE, _DEPTH = math.sqrt(3) - 2, 28
_PREFILTER = tuple(math.sqrt(3) * _POLE ** abs(n) for n in range(-_DEPTH, _DEPTH + 1))
"""The inverse of the cubic B-spline. What is cut off adds up to 1e-16."""
_PAD = 12
"""SciPy adds this many pixels before it prefilters in the modes that have no exact formula."""
_SHORT = 15
"""Along fewer pixels, SciPy's prefilter for "reflect" is visibly not the exact one."""
_BATCH = 1 << 16
"""The values that the host computes at a time."""
_SOURCE = Path(__file__).with_suffix(".cu")
_COLUMNS, _ROWS = 16, 64
"""As in ``spline.cu``."""


class Lattice(NamedTuple):
    """The positions ``offset + matrix @ (index + before)`` for each index in a box."""

    matrix: tuple[tuple[float, ...], ...]
    offset: tuple[float, ...]
    before: tuple[float, ...]
    box: Region

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.offset), *self.box.shape)

    def along(self, axis: int, index: Sequence[Any]) -> Any:
        position = self.offset[axis]
        for factor, at, before in zip(self.matrix[axis], index, self.before, strict=True):
            if factor:
                position = position + (at + before) * factor
        return position

    def bounds(self, axis: int) -> tuple[float, float]:
        """Rounding keeps the order of numbers, so two corners give the exact extremes."""
        pairs = zip(self.matrix[axis], self.box, strict=True)
        ends = [(s.start, s.stop - 1)[:: -1 if factor < 0 else 1] for factor, s in pairs]
        low, high = (self.along(axis, [end[n] for end in ends]) for n in (0, 1))
        return low, high

    def positions(self, part: Region) -> list[Any]:
        index = np.ix_(*(np.arange(s.start, s.stop) for s in part.shift(self.box.start)))
        return [self.along(axis, index) for axis in range(len(self.offset))]


class _Axis(NamedTuple):
    """Where a window lies along an axis, counting the padding."""

    length: int
    start: int
    cut: int
    gap: int
    """The window lacks this many pixels from `cut` on."""
    size: int
    stride: int


@dataclass(frozen=True)
class Spline:
    """An array that is interpolated along `axes`, separately for each place along the others."""

    shape: tuple[int, ...]
    given: np.dtype[Any]
    axes: tuple[int, ...]
    order: int
    mode: str
    cval: complex
    prefilter: bool
    """Only for order 3."""
    dtype: np.dtype[Any]

    @property
    def reach(self) -> int:
        """How many pixels on each side of a position count towards its value."""
        return 1 + self.order // 2 + _DEPTH * self.prefilter

    @property
    def bytes_per_input(self) -> int:
        """The memory for each value of a window, beside the window itself."""
        return 2 * computable(self.given).itemsize + 24 * self.prefilter

    @property
    def bytes_per_result(self) -> int:
        """A second copy may be needed to put the axes in order."""
        return 2 * self.dtype.itemsize + (0 if Kernel.stores(self.dtype) else 24)

    @property
    def nothing(self) -> Window:
        return [[range(0)]] * len(self.shape)

    @property
    def _pad(self) -> int:
        return _PAD if self.prefilter and self.mode in ("nearest", "grid-constant") else 0

    def window(self, kept: Region, bounds: Sequence[tuple[float, float]]) -> Window:
        """`kept` along the other axes. It is empty if every position gives `cval`."""
        window = [[span] for span in kept]
        for axis, (low, high) in zip(self.axes, bounds, strict=True):
            window[axis] = self._spans(self.shape[axis], low, high)
        return window if all(window) else self.nothing

    def _spans(self, length: int, low: float, high: float) -> list[range]:
        last, reach = length - 1, self.reach
        spare = {"constant": 0, "grid-constant": self._pad + 2, "nearest": math.inf}
        beyond = spare.get(self.mode, FARTHEST)
        if high < -beyond or low > last + beyond:
            return []
        period = self._period(length)
        least, most = (-FARTHEST, FARTHEST) if period else (0, last)
        first = math.floor(min(max(low, least), most)) - reach
        final = math.ceil(min(max(high, least), most)) + reach
        if not period or (first >= 0 and final <= last):
            return [range(max(first, 0), min(final, last) + 1)]
        if final - first + 1 >= period:
            return [range(length)]
        first, final = first % period, first % period + final - first
        if "wrap" in self.mode:
            wraps = final >= period
            return [range(final - period + 1)] * wraps + [range(first, min(final, last) + 1)]
        turns = [turn for turn in (last, period, period + last) if first <= turn <= final]
        reached = continued(np.array([first, final, *turns]), length, self.mode).tolist()
        return [range(min(reached), max(reached) + 1)]

    def _period(self, length: int) -> int:
        periods = {"mirror": 2 * length - 2, "reflect": 2 * length, "wrap": length - 1}
        return (periods | {"grid-wrap": length}).get(self.mode, 0) if length > 1 else 0

    @np.errstate(invalid="ignore")
    def folded(self, positions: Block, length: int) -> Block:
        """Positions brought to within a pixel of an axis if the mode repeats it. NaN is `cval`."""
        xp, last = module_of(positions), length - 1
        if self.mode == "nearest":
            return positions.clip(-FARTHEST, FARTHEST)
        if "constant" in self.mode:
            spare = 0 if self.mode == "constant" else 2
            return xp.where((positions >= -spare) & (positions <= last + spare), positions, np.nan)
        period = self._period(length)
        rest = xp.fmod(positions, period or 1) * bool(period)
        if self.mode == "mirror":
            below = xp.where(rest <= -last, rest + period, -rest)
            above = xp.where(rest >= length, period - rest, rest)
        elif self.mode == "reflect" and period:
            below = xp.where(rest < -length, rest + period, -rest - 1)
            above = xp.where(rest >= length, period - rest - 1, rest)
        else:
            below, above = rest + period, rest
        moved = xp.where(positions < 0, below, xp.where(positions > last, above, positions))
        return xp.where(abs(positions) <= FARTHEST, moved, np.nan)

    @np.errstate(invalid="ignore")
    def pixels_under(self, points: Block) -> Block:
        """For an array of (axes, points), the nearest place in the array, or NaN for `cval`."""
        places = module_of(points).empty(points.shape)
        for n, axis in enumerate(self.axes):
            length, pad = self.shape[axis], self._pad
            place = self.folded(points[n] + pad, length + 2 * pad) - pad
            places[n] = (place % length if self.mode == "grid-wrap" else place).clip(0, length - 1)
        return places

    def filled(self, like: Block, shape: Sequence[int]) -> Block:
        """An array of `cval`."""
        value = cast(np.array([self.cval]), self.dtype)[0]
        return module_of(like).full(shape, value, self.dtype)

    def __call__(self, block: Block, window: Window, points: Lattice | Block) -> Block:
        """The values at a lattice, or at an array of doubles whose first axis is for `axes`.

        The block holds `window`, which is not empty. In the result, the points' axes follow all
        other axes but those that came after `axes`.
        """
        xp = module_of(block)
        if block.dtype.kind == "c":
            real, imaginary = (
                replace(self, cval=getattr(self.cval, part), dtype=np.finfo(self.dtype).dtype)(
                    getattr(block, part), window, points
                )
                for part in ("real", "imag")
            )
            return xp.stack([real, imaginary], -1).view(self.dtype)[..., 0]
        block, end = as_computable(block), self.axes[-1] + 1
        block = self._coefficients(block, window) if self.prefilter else block
        block = xp.ascontiguousarray(
            xp.moveaxis(block, self.axes, range(end - len(self.axes), end))
        )
        leading, trailing = block.shape[: end - len(self.axes)], block.shape[end:]
        axes = []
        for n, axis in enumerate(self.axes, len(leading)):
            first, final = window[axis][0], window[axis][-1]
            start = first.start and first.start + self._pad
            gap, stride = max(0, final.start - first.stop), math.prod(block.shape[n + 1 :])
            length = self.shape[axis] + 2 * self._pad
            axes.append(_Axis(length, start, first.stop, gap, block.shape[n], stride))
        planes, samples = math.prod(leading), math.prod(trailing)
        stored = self.dtype if Kernel.stores(self.dtype) else np.dtype("f8")
        out = xp.empty((planes, *points.shape[1:], samples), stored)
        (self._on_device if Kernel.takes(block) else self._on_host)(block, axes, points, out)
        return cast(out, self.dtype).reshape(*leading, *points.shape[1:], *trailing)

    def _coefficients(self, block: Block, window: Window) -> Block:
        if pad := self._pad:
            box = Region.whole(block.shape)
            for axis in self.axes:
                (span,) = window[axis]
                before, after = pad * (span.start == 0), pad * (span.stop == self.shape[axis])
                box = box.replace(axis, range(-before, len(span) + after))
            # SciPy pads in the input's dtype.
            cval = self.cval.real if self.given.kind in "fc" else np.trunc(self.cval.real)
            block = block if holds(block.dtype, cval) else block.astype("f8")
            block = copy_box(block, box, TAP_MODES[self.mode], cval)
        mode = "reflect" if self.mode == "nearest" else TAP_MODES[self.mode]
        mode = "mirror" if mode == "constant" else mode
        short = [a for a in self.axes if self.mode == "reflect" and self.shape[a] < _SHORT]
        lines = [Line(axis, _PREFILTER, mode, 0) for axis in self.axes if axis not in short]
        block = filter_lines(block, [lines], "f8")
        for axis in short:
            block = _prefiltered_as_scipy(block, axis)
        return block

    def _on_device(self, block: Block, axes: list[_Axis], points: Any, out: Block) -> None:
        listed: Any = 0
        if not isinstance(points, Lattice):
            listed = module_of(block).ascontiguousarray(points)
            width = points.shape[-1] if points.shape[-1] >= _COLUMNS else points[0].size
            box = Region.whole((points[0].size // width, width))
            points = Lattice(((0, 0),) * len(axes), (0,) * len(axes), (0, 0), box)
        lacking = (0,) * (2 - len(points.before))
        spans = (range(1),) * len(lacking) + points.box.spans
        *outer, rows, columns = map(len, spans)
        planes, samples = out.shape[0], out.shape[-1]
        constants = {"RANK": len(axes), "DIMS": len(spans), "ORDER": self.order}
        constants["SAMPLES"] = samples if samples <= MOST_SAMPLES else 0
        constants["LISTED"] = int(not isinstance(listed, int))
        prelude = "".join(f"#define {name} {value}\n" for name, value in constants.items())
        numbers = [*lacking, *points.before, *points.offset]
        numbers += [factor for row in points.matrix for factor in (*lacking, *row)]
        Kernel(_SOURCE, "interpolate", (block.dtype, np.dtype("f8"), out.dtype), prelude)(
            (planes * math.prod(outer) * -(-rows // _ROWS) * -(-columns // _COLUMNS),),
            *(block, out, listed, block.size // planes, samples),
            *(list(TAP_MODES).index(self.mode), MODES.index(TAP_MODES[self.mode])),
            *(field for axis in axes for field in self._fields(axis)),
            *(span.start for span in spans),
            *map(len, spans),
            *map(word_of, (*numbers, self._pad, self.cval.real)),
        )

    def _fields(self, axis: _Axis) -> tuple[int, ...]:
        stop, spare = axis.cut if axis.gap else axis.start + axis.size, self.order // 2
        within = (axis.start + spare, stop - spare - 1)
        return (*axis, self._period(axis.length), *map(word_of, within))

    @np.errstate(invalid="ignore", over="ignore")
    def _on_host(self, block: Block, axes: list[_Axis], points: Any, out: Block) -> None:
        planes, *shape, samples = out.shape
        starts = np.arange(planes)[:, None] * (block.size // planes) + np.arange(samples)
        starts = starts.reshape(planes, samples, *(1,) * len(shape))
        cval, flat = np.float64(self.cval.real), block.reshape(-1)
        for part in _batches(shape, _BATCH // starts.size):
            given = points.positions(part) if isinstance(points, Lattice) else points[:, *part.key]
            lost, taps = zip(*map(self._taps, given, axes), strict=True)
            total = None
            for tap in itertools.product(*taps):
                offsets, weights, beyond = zip(*tap, strict=True)
                values = flat.take(starts + sum(offsets), mode="clip")
                values = values.astype("f8") if self.order else values
                if (outside := sum(beyond, np.False_)).any() and self.order:
                    np.copyto(values, cval, where=outside)
                for weight in weights if self.order else ():
                    values *= weight
                total = values if total is None else np.add(total, values, out=total)
            target = np.moveaxis(out[:, *part.key], -1, 1)
            target[...] = cast(total, out.dtype)
            if (outside := sum(lost, np.False_ if self.order else outside)).any():
                np.copyto(target, cast(np.array([cval]), out.dtype), where=outside)

    def _taps(self, positions: Any, axis: _Axis) -> tuple[Any, list[tuple[Any, Any, Any]]]:
        """Which positions give `cval`. Each tap has an offset, a weight, and may be `cval`."""
        positions = np.atleast_1d(positions + self._pad)
        lost: Any = np.False_
        if not (inside := positions.min() >= 1 and positions.max() < axis.length - 2):
            positions = self.folded(positions, axis.length)
            positions[lost := np.isnan(positions)] = axis.start
        floor = np.floor(positions if self.order else positions + 0.5)
        first, mode, taps = floor.astype(np.intp) - self.order // 2, TAP_MODES[self.mode], []
        for n, weight in enumerate(_weights(positions - floor, self.order)):
            index, beyond = first + n, np.False_
            if not inside and mode == "constant":
                beyond = (index < 0) | (index >= axis.length)
            elif not inside:
                index = continued(index, axis.length, mode)
            if axis.gap:
                index -= axis.gap * (index >= axis.cut)
            taps.append(((index - axis.start) * axis.stride, weight, beyond))
        return lost, taps


def _weights(after: NDArray[np.float64], order: int) -> list[Any]:
    """Those of a B-spline for positions this far after a pixel. They add up to 1."""
    before = 1 - after
    if order < 3:
        return [before, 1 - before] if order else [1]
    outer = before * before * before / 6
    near, far = ((d * d * (d - 2) * 3 + 4) / 6 for d in (after, before))
    return [outer, near, far, 1 - outer - near - far]


def _prefiltered_as_scipy(block: Block, axis: int) -> Block:
    from scipy.ndimage import spline_filter1d

    xp, length = module_of(block), block.shape[axis]
    responses = xp.asarray(spline_filter1d(np.eye(length), mode="reflect"))
    total = xp.zeros(block.shape)
    for n, response in enumerate(
        responses.reshape(length, length, *(1,) * (block.ndim - axis - 1))
    ):
        total += block[along(axis, slice(n, n + 1))] * response
    return total


def _batches(shape: Sequence[int], most: int) -> list[Region]:
    """Boxes of up to `most` points. They are near cubes, so that few meet an edge."""
    steps = list(shape)
    while math.prod(steps) > max(1, most):
        steps[steps.index(max(steps))] = -(-max(steps) // 2)
    return list(Region.grid(normalize_chunks(tuple(steps), shape)).values())
