"""Conversions between the kinds of array that operations accept."""

import math
from dataclasses import dataclass
from typing import Any, overload

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.recover import source_of
from gpuarrays.graph.source import Derived
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import device_of, to_host


@overload
def to_numpy(array: da.Array) -> da.Array: ...  # type: ignore[overload-overlap]
@overload
def to_numpy(array: object) -> NDArray[Any]: ...
def to_numpy(array: Any) -> Any:
    """Move an array to the host: a lazy one block by block, an eager one at once.

    Examples
    --------
    >>> pixels = ga.to_numpy(slide[2]).compute()
    >>> plt.imshow(ga.to_numpy(slide.thumbnail(1024)))
    """
    if not isinstance(array, da.Array):
        return to_host(array if np.isscalar(array) else as_array(array))
    if source := source_of(array):
        return _OnHost(source.shape, source.dtype, "cpu", source).to_dask(array.chunks)
    # A NumPy meta does not rule out CuPy blocks: a client with no GPU can make no other.
    return array.map_blocks(to_host, meta=np.empty((0,) * array.ndim, array.dtype))


@dataclass(frozen=True)
class _OnHost(Derived):
    def read(self, region: Region) -> Block:
        return to_host(self.source[region.key])

    def working_bytes(self, region: Region) -> int:
        return region.size * self.dtype.itemsize


def as_array(array: Any) -> Any:
    """Check that an operation's input is a dask, CuPy or NumPy array of numbers."""
    if not isinstance(array, da.Array) and device_of(array) == "cpu":
        # Converting anything else, such as a slide, could compute far more than was meant.
        if not isinstance(array, np.ndarray | list | tuple):
            raise ArgumentError(
                f"expected a dask, CuPy or NumPy array like slide[0], not {type(array).__name__}"
            )
        array = np.asarray(array)
    if array.dtype.kind not in "biufc":
        raise ArgumentError(f"expected an array of numbers, not of {array.dtype}")
    if math.isnan(array.size):
        raise ArgumentError("the array's chunk sizes are unknown; call compute_chunk_sizes() on it")
    return array


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """Check an ``axes`` argument, and count negative axes from the end. None is all."""
    try:
        return normalize_axis_tuple(range(ndim) if axes is None else axes, ndim)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"axes={axes!r} does not suit {ndim} dimensions: {error}") from None


def with_chunks(array: da.Array, chunks: tuple[int, ...]) -> da.Array:
    """Rechunk. A source is cut anew instead, unless that would decode its strips many times."""
    if source := source_of(array):
        level = source.origin.level
        if np.all(np.less_equal(level.tile_shape, chunks[level.y_axis :][:2])):
            return source.to_dask(chunks)
    # The other method would send every piece through the host's disk.
    rechunked: da.Array = array.rechunk(chunks, method="tasks")
    return rechunked
