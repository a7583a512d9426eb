"""`map_overlap`: a user's function with a halo."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_array, as_axes, as_dtype, as_integer, per_axis
from gpuarrays.graph.boundary import as_cval, as_mode, holds, surround
from gpuarrays.graph.halo import Halo
from gpuarrays.graph.regions import map_regions
from gpuarrays.graph.source import BlockOp
from gpuarrays.graph.windows import Window, count_values
from gpuarrays.model import Block, Region
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.runtime.arrays import compact, device_of, module_for, module_of, to_device

_WORKING_COPIES = 4
"""A guess at how many arrays of the result's size a function holds."""
_TRIAL_EDGE = 8
_MOST_CHANNELS = 1024


@dataarrays.mapped
def map_overlap(
    func: Callable[..., Any],
    x: Any,
    depth: int | Sequence[int] | Mapping[int, int],
    mode: str | Sequence[str] = "reflect",
    cval: float = 0,
    *,
    dtype: DTypeLike | None = None,
    **kwargs: Any,
) -> Any:
    """Apply a function to each block with a halo round it, and trim the halo off again.

    Parameters
    ----------
    func
        Takes a CuPy or NumPy block of each array, which it may change, and `kwargs`. It returns an
        array of the same shape, or one that drops, adds or resizes a channel axis. A result must
        depend only on values within `depth` of it, because slicing and later filters change where
        the blocks are cut. It is first tried on a few ones.
    x
        A dask, CuPy or NumPy array, or a list of them. They have one shape, apart from a channel
        axis. The result is lazy if any of them is, and has the first one's device and chunks.
    depth
        The halo on each side: one for all axes, one for each axis of the first array, or a mapping
        from its axes. It may be wider than a block or the array.
    mode, cval
        How the arrays continue beyond their edges, as in `scipy.ndimage`.
    dtype
        The result's. By default it is that of the trial. If it is given, the trial may fail, and
        the result then has to keep the first array's shape.
    **kwargs
        Passed on to `func`.

    Notes
    -----
    A channel axis is the first or the last. Where it differs between the arrays or in the result,
    it arrives whole and with no halo. Otherwise it is an axis like any other, and a single `depth`
    applies to it too. An axis of depth 0 that is one chunk, as the colours are, arrives whole.

    Examples
    --------
    >>> def local_range(block):
    ...     return ga.ndimage.maximum_filter(block, 9) - ga.ndimage.minimum_filter(block, 9)
    >>> texture = ga.map_overlap(local_range, slide[0][..., 1], depth=4)
    >>> def texture_within(rgb, mask):
    ...     return local_range(rgb.max(axis=-1)) * mask
    >>> tissue = ga.color.tissue_mask(slide, level=0)
    >>> texture = ga.map_overlap(texture_within, [slide[0], tissue], depth=4)
    """
    if not callable(func):
        raise ArgumentError(f"the first argument must be a function, not {type(func).__name__}")
    if "boundary" in kwargs:
        raise ArgumentError("give the boundary as mode=, with SciPy's names, and cval=")
    if lazy := [name for name, value in kwargs.items() if dask.is_dask_collection(value)]:
        raise ArgumentError(f"{lazy[0]} is lazy; put it in a list with x, or compute it first")
    several = isinstance(x, list | tuple) and all(getattr(each, "ndim", 0) for each in x)
    arrays = [as_array(each) for each in (x if several and x else [x])]
    function, given = partial(func, **kwargs), None if dtype is None else as_dtype("dtype", dtype)
    layouts = list(_layouts(arrays, depth, mode, cval))
    if all(array.size and not isinstance(array, da.Array) for array in arrays):
        layout = layouts[0]
        if len(layouts) > 1:
            with suppress(Exception):
                layout, _, _ = _try(function, layouts, arrays)
        _, result = layout.call(function, arrays)
        return result.astype(given or as_dtype("func's result", result.dtype))
    try:
        layout, output, found = _try(function, layouts, arrays)
    except Exception as error:
        if given:
            return layouts[0].apply(function, arrays, layouts[0].inputs[0], given, _WORKING_COPIES)
        if isinstance(error, ArgumentError):
            raise
        message = f"func raised {error!r} on a trial block; with dtype= that is ignored"
        raise ArgumentError(message) from error
    result_dtype = given or as_dtype("func's result", found)
    return layout.apply(function, arrays, output, result_dtype, _WORKING_COPIES)


class Channels(NamedTuple):
    """The length of an array's channel axis, before or after the axes that all arrays share."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, shape: tuple[int, ...], shared: tuple[int, ...], *, first: bool = False
    ) -> Self | None:
        """If all lengths are equal, the channel axis could be either, and `first` decides."""
        sides = cls(after=shape[-1:]), cls(before=shape[:1])
        candidates = cls(), *(sides[::-1] if first else sides)
        return next((each for each in candidates if each.around(shared) == shape), None)

    @property
    def length(self) -> int:
        return math.prod(self.before + self.after)

    def around(self, shared: Sequence[Any], whole: Callable[[int], Any] = int) -> tuple[Any, ...]:
        """From a value for each shared axis to one for each of the array's."""
        return (*map(whole, self.before), *shared, *map(whole, self.after))

    def shared(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(values[len(self.before) : len(values) - len(self.after)])


@dataclass(frozen=True)
class Layout:
    """How a user's code sees some arrays: with a halo along the axes that they share."""

    inputs: tuple[Channels, ...]
    halo: Halo
    modes: tuple[str, ...]
    cval: Any

    @classmethod
    def checked(
        cls, arrays: Sequence[Any], inputs: Sequence[Channels], depth: Any, mode: Any, cval: Any
    ) -> Self:
        first, channels = arrays[0], inputs[0]
        if not first.ndim:
            raise ArgumentError("expected an array of at least one dimension")
        if isinstance(depth, Mapping):
            given = dict(zip(as_axes([*depth], first.ndim, "depth"), depth.values(), strict=True))
            depth = [given.get(axis, 0) for axis in range(first.ndim)]
        depths = tuple(as_integer("depth", n, 0) for n in per_axis("depth", depth, first.ndim))
        if np.ndim(depth) and sum(depths) > sum(channels.shared(depths)):
            raise ArgumentError(f"the depth of the channel axis must be 0, not as in {depths}")
        depths = channels.shared(depths)
        modes = channels.shared([as_mode(each) for each in per_axis("mode", mode, first.ndim)])
        for array in arrays:
            if not holds(array.dtype, cval := as_cval(cval, array.dtype)) and "constant" in modes:
                raise ArgumentError(f"cval={cval!r} is not a value of {array.dtype}; use astype")
        counts = channels.shared(getattr(first, "numblocks", (1,) * first.ndim))
        wraps = tuple(axis for axis, each in enumerate(modes) if each == "wrap")
        whole = tuple(axis for axis, n in enumerate(counts) if n == 1 and not depths[axis])
        halo = Halo(channels.shared(first.shape), depths, wraps, whole)
        return cls(tuple(inputs), halo, modes, cval)

    def call(
        self,
        function: Callable[..., Block],
        windows: Sequence[Block],
        place: Region | None = None,
        expected: Channels | None = None,
    ) -> tuple[Channels, Block]:
        """The result for a place in the windows, by default all of them, and its channels."""
        place = place or Region.whole(self.inputs[0].shared(windows[0].shape))
        device, depth, given = device_of(windows[0]), self.halo.depth, []
        for channels, window in zip(self.inputs, windows, strict=True):
            wide, reach = Region(channels.around(place.spans, range)), channels.around(depth, _zero)
            modes = channels.around(self.modes, lambda _: "constant")
            # A copy, so that changing it harms no other task.
            given.append(surround(to_device(window, device), wide, reach, modes, self.cval).copy())
        result, padded = function(*given), self.inputs[0].shared(given[0].shape)
        shape, first = getattr(result, "shape", ()), bool((expected or self.inputs[0]).before)
        if (output := Channels.of(shape, padded, first=first)) is None:
            raise ArgumentError(
                f"func must keep the shape {given[0].shape}, apart from a channel axis, but it "
                f"returned {shape or type(result).__name__}"
            )
        inner = [slice(n, length - n) for n, length in zip(depth, padded, strict=True)]
        return output, to_device(result[output.around(inner, slice)], device)

    def apply(
        self,
        function: Callable[..., Block],
        arrays: Sequence[Any],
        output: Channels,
        dtype: np.dtype[Any],
        copies: int,
        *,
        owns_result: bool = False,
    ) -> Any:
        """The function on every block. It holds about `copies` of its blocks and its result.

        A result is copied, since a function may reuse its memory, unless `owns_result` is true.
        """
        pairs = zip([*self.inputs, output], [*(a.dtype for a in arrays), dtype], strict=True)
        sizes = [each.length * kind.itemsize for each, kind in pairs]
        size, chunks = sum(sizes[:-1]) + copies * max(sizes), None
        if any(isinstance(array, da.Array) for array in arrays):
            number = next(n for n, array in enumerate(arrays) if isinstance(array, da.Array))
            chunks = output.around(self.inputs[number].shared(arrays[number].chunks))
        shape = output.around(self.halo.shape)
        op = _Overlap(shape, dtype, function, self, output, size, owns_result)
        return map_regions(op, *arrays, chunks=chunks)


def _zero(length: int) -> int:
    return 0


@dataclass(frozen=True, eq=False)
class _Overlap(BlockOp):
    function: Callable[..., Block]
    layout: Layout
    output: Channels
    bytes_per_pixel: int
    owns_result: bool

    def needs(self, region: Region) -> Sequence[Window]:
        window, _ = self._window(region)
        return [each.around(window, lambda n: [range(n)]) for each in self.layout.inputs]

    def apply(self, region: Region, *windows: Block) -> Block:
        if not (region.size and windows[0].size):
            return module_of(windows[0]).zeros(region.shape, self.dtype)
        _, place = self._window(region)
        wide, halo = place, self.layout.halo
        for axis in halo.whole:
            wide = wide.replace(axis, range(halo.shape[axis]))
        output, result = self.layout.call(self.function, windows, wide, self.output)
        if output != self.output:
            raise ArgumentError(
                f"func must give blocks of {self.output.around(wide.shape)} once the halo is "
                f"trimmed, as it did on a trial block, but it gave {result.shape}"
            )
        key = list(region.key)
        key[len(output.before) : len(key) - len(output.after)] = place.within(wide)
        return compact(result[tuple(key)].astype(self.dtype, copy=not self.owns_result))

    def working_bytes(self, region: Region) -> int:
        return count_values(self._window(region)[0]) * self.bytes_per_pixel

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return self.output.around(
            self.layout.halo.native_chunks(self.layout.inputs[0].shared(inputs[0]))
        )

    def _window(self, region: Region) -> tuple[Window, Region]:
        return self.layout.halo.window(Region(self.output.shared(region.spans)))


def _layouts(arrays: Sequence[Any], depth: Any, mode: Any, cval: Any) -> Iterator[Layout]:
    """The ways to read the arrays' shapes: with no channel axis held back, the last, the first."""
    shapes = [array.shape for array in arrays]
    least, found = min(shapes, key=len), False
    for held in (Channels(), Channels(after=least[-1:]), Channels(before=least[:1])):
        shared = held.shared(least)
        inputs = [held if shape == least else Channels.of(shape, shared) for shape in shapes]
        # One depth for all axes says nothing of which is the channel axis, so two must remain.
        guessed = len(shared) < 2 and not np.iterable(depth)
        if None in inputs or (found and (guessed or held.length > _MOST_CHANNELS)):
            continue
        try:
            yield Layout.checked(arrays, [each or held for each in inputs], depth, mode, cval)
        except ArgumentError:
            if not found:
                raise
        found = True
    if not found:
        raise ArgumentError(f"the arrays must have one shape, apart from channels, not {shapes}")


@np.errstate(all="ignore")
def _try(
    function: Callable[..., Block], layouts: Sequence[Layout], arrays: Sequence[Any]
) -> tuple[Layout, Channels, np.dtype[Any]]:
    """The layout that suits a function, and the channels and the dtype of its result.

    An axis is held back if the function then changes it. That is tried first, because a padded axis
    may by chance be as long as the result's.
    """
    plain, *held_back = layouts
    colours = None
    for layout in held_back:
        with suppress(Exception):
            output, result = layout.call(function, _ones(layout, arrays))
            if output != layout.inputs[0]:
                return layout, output, result.dtype
            if output.length <= MOST_SAMPLES:
                colours = colours or (layout, output, result.dtype)
    try:
        output, result = plain.call(function, _ones(plain, arrays))
    except Exception:
        if colours:  # The function mixes them, and so cannot take more.
            return colours
        raise
    return plain, output, result.dtype


def _ones(layout: Layout, arrays: Sequence[Any]) -> list[Block]:
    """Small blocks, whose axes differ in length so that the result's can be told apart."""
    halo, first = layout.halo, arrays[0]
    counts = layout.inputs[0].shared(getattr(first, "numblocks", (1,) * first.ndim))
    shared = []
    for axis, (length, count) in enumerate(zip(halo.shape, counts, strict=True)):
        edge = length if axis in halo.whole else _TRIAL_EDGE * (axis + 1)
        shared.append(max(1, min(length, edge) if count == 1 else edge))
    xp = module_for(device_of(getattr(first, "_meta", first)))
    pairs = zip(layout.inputs, arrays, strict=True)
    return [xp.ones(channels.around(shared), array.dtype) for channels, array in pairs]
