"""`map_overlap`: a user's function with a halo."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_array, as_axes, as_dtype, as_integer, per_axis
from gpuarrays.graph.boundary import as_cval, as_mode, holds, surround
from gpuarrays.graph.halo import Stencil, apply_stencil
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import device_of, module_for, to_device

_WORKING_COPIES = 4
"""A guess at how many arrays of the result's size a function holds."""
_TRIAL_EDGE = 8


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
        Takes a CuPy or NumPy array, which it may change, and `kwargs`. It returns an array of the
        same shape. A result must depend only on values within `depth` of it, because slicing and
        later filters change where the blocks are cut. An axis of depth 0 that is one chunk, as the
        colours are, always arrives whole.
    x
        A dask, CuPy or NumPy array. The result is of the same kind, with the same chunks.
    depth
        The halo on each side: one for all axes, colour included, one for each, or a mapping from
        axes. It may be wider than a block or the array.
    mode, cval
        How the array continues beyond its edges, as in `scipy.ndimage`.
    dtype
        The result's. By default it is found by calling `func` once on a few ones.

    Examples
    --------
    >>> def local_range(block):
    ...     return ga.ndimage.maximum_filter(block, 9) - ga.ndimage.minimum_filter(block, 9)
    >>> texture = ga.map_overlap(local_range, slide[0][..., 1], depth=4)
    """
    if not callable(func):
        raise ArgumentError(f"the first argument must be a function, not {type(func).__name__}")
    if "boundary" in kwargs:
        raise ArgumentError("give the boundary as mode=, with SciPy's names, and cval=")
    if lazy := [name for name, value in kwargs.items() if dask.is_dask_collection(value)]:
        raise ArgumentError(f"{lazy[0]} is lazy, and every block would compute it; do that first")
    array = as_array(x)
    padding = Padding.checked(array, depth, mode, cval)
    padded = _Padded(partial(func, **kwargs), padding)
    result = None if dtype is None else as_dtype("dtype", dtype)
    if not isinstance(array, da.Array) and array.size:
        return padded(result, array, Region.whole(array.shape))

    whole = padding.whole_axes(array)
    result = result or _try(padded, array, whole)
    size = array.itemsize + _WORKING_COPIES * max(array.itemsize, result.itemsize)
    function = partial(padded.whole_along, whole, result)
    return apply_stencil(
        Stencil(function, result, padding.depth, size, padding.wraps, whole), array
    )


@dataclass(frozen=True)
class Padding:
    """The halo that a user's code sees round each block."""

    depth: tuple[int, ...]
    modes: tuple[str, ...]
    cval: Any

    @classmethod
    def checked(cls, array: Any, depth: Any, mode: Any, cval: Any) -> Self:
        if isinstance(depth, Mapping):
            given = dict(zip(as_axes([*depth], array.ndim, "depth"), depth.values(), strict=True))
            depth = [given.get(axis, 0) for axis in range(array.ndim)]
        depths = tuple(as_integer("depth", n, 0) for n in per_axis("depth", depth, array.ndim))
        modes = tuple(map(as_mode, per_axis("mode", mode, array.ndim)))
        if not holds(array.dtype, cval := as_cval(cval, array.dtype)) and "constant" in modes:
            raise ArgumentError(f"cval={cval!r} is not a value of {array.dtype}; use astype first")
        return cls(depths, modes, cval)

    @property
    def wraps(self) -> tuple[int, ...]:
        return tuple(axis for axis, mode in enumerate(self.modes) if mode == "wrap")

    def whole_axes(self, array: Any) -> tuple[int, ...]:
        counts = getattr(array, "numblocks", (1,) * array.ndim)
        return tuple(axis for axis, n in enumerate(counts) if n == 1 and not self.depth[axis])

    def around(self, window: Block, place: Region) -> Block:
        """A contiguous copy of a place with its halo, so that changing it harms no other task."""
        return surround(window, place, self.depth, self.modes, self.cval).copy()

    def trim(self, padded: Block) -> Block:
        sides = zip(self.depth, padded.shape, strict=True)
        return padded[tuple(slice(n, length - n) for n, length in sides)]


@dataclass(frozen=True)
class _Padded:
    function: Callable[[Block], Block]
    padding: Padding

    def __call__(self, dtype: np.dtype[Any] | None, window: Block, place: Region) -> Block:
        given = self.padding.around(window, place)
        result = self.function(given)
        if (shape := getattr(result, "shape", None)) != given.shape:
            raise ArgumentError(f"func must keep the shape {given.shape}, but it returned {shape}")
        inner = to_device(self.padding.trim(result), device_of(given))
        return inner.astype(dtype or inner.dtype)

    def whole_along(
        self, axes: Sequence[int], dtype: np.dtype[Any], window: Block, place: Region
    ) -> Block:
        wide = place
        for axis in axes:
            wide = wide.replace(axis, range(window.shape[axis]))
        return self(dtype, window, wide)[place.within(wide)]


def _try(padded: _Padded, array: Any, whole: Sequence[int]) -> np.dtype[Any]:
    shape = [n if axis in whole else min(n, _TRIAL_EDGE) for axis, n in enumerate(array.shape)]
    xp = module_for(device_of(getattr(array, "_meta", array)))
    ones = xp.ones(np.maximum(shape, 1).tolist(), array.dtype)
    try:
        with np.errstate(all="ignore"):
            return as_dtype("func's result", padded(None, ones, Region.whole(ones.shape)).dtype)
    except ArgumentError:
        raise
    except Exception as error:
        raise ArgumentError(f"func raised {error!r} on a trial block; dtype= skips it") from error
