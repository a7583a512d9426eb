"""Moving arrays to the host, and to other chunks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, overload

import dask.array as da
import numpy as np
from dask.array.core import chunks_from_arrays, finalize, normalize_chunks
from dask.core import flatten
from numpy.typing import NDArray

from gpuarrays._util.process import map_on_all_cores
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import as_array, unmasked
from gpuarrays.graph.build import require_task_graphs
from gpuarrays.graph.find_source import chain_for, source_of
from gpuarrays.graph.source import LevelSource, Source
from gpuarrays.model import Block, Region
from gpuarrays.runtime.memory import reserve
from gpuarrays.runtime.pinned import download_on_all_cores

_SLAB = 32 << 20
"""The bytes that one thread copies at a time."""


@overload
def to_numpy(array: da.Array) -> da.Array: ...  # type: ignore[overload-overlap]
@overload
def to_numpy(array: object) -> NDArray[Any]: ...
@dataarrays.moved
def to_numpy(array: Any) -> Any:
    """Move an array to the host: a lazy one block by block, an eager one at once.

    Parameters
    ----------
    array
        A dask, CuPy or NumPy array.

    Examples
    --------
    >>> pixels = ga.to_numpy(slide[2]).compute()
    >>> plt.imshow(ga.to_numpy(slide.thumbnail(1024)))
    """
    if not isinstance(array, da.Array):
        return download_on_all_cores(array if np.isscalar(array) else as_array(array))
    require_task_graphs()
    if source := source_of(array):
        if source.device != "cpu":
            source = _OnHost(source.shape, source.dtype, "cpu", source)
        lazy = source.to_dask(array.chunks)
    else:
        # A NumPy meta does not rule out CuPy blocks: a client with no GPU can make no other.
        lazy = array.map_blocks(to_host_unmasked, meta=np.empty((0,) * array.ndim, array.dtype))
    # Of dask's protocol for collections. It holds for this array alone, and not for its copies.
    vars(lazy)["__dask_postcompute__"] = lambda: (_join_on_all_cores, ())
    return lazy


def _join_on_all_cores(results: Any) -> Any:
    """dask's own way to end `compute` copies all the blocks on one thread."""
    blocks = list(flatten(results))
    if any(type(b) is not np.ndarray for b in blocks) or sum(b.nbytes for b in blocks) <= _SLAB:
        return finalize(results)
    chunks = chunks_from_arrays(results)
    out, slabs = np.empty(tuple(map(sum, chunks)), blocks[0].dtype), list[Any]()
    for region, block in zip(Region.grid(chunks).values(), blocks, strict=True):
        count = -(-block.nbytes // _SLAB)
        axis = next((n for n, length in enumerate(block.shape) if length >= count), 0)
        if count:
            sides = (np.array_split(side, count, axis) for side in (out[region.key], block))
            slabs += zip(*sides, strict=True)
    map_on_all_cores(lambda pair: np.copyto(pair[0], pair[1], "unsafe"), slabs)
    return out


def to_host_unmasked(block: Block) -> NDArray[Any]:
    return download_on_all_cores(unmasked(block))


@dataclass(frozen=True, eq=False)
class _OnHost(Source):
    """It starts a chain of its own, so that work on the host holds none of the device's budget."""

    source: Source

    @property
    def origins(self) -> list[LevelSource]:
        return self.source.origins

    @property
    def native_chunks(self) -> tuple[int, ...]:
        return self.source.native_chunks

    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block:
        with reserve(self.source.device, self.source.working_bytes(region)):
            return download_on_all_cores(self.source[region.key])

    def step_bytes(self, region: Region) -> int:
        return region.size * self.dtype.itemsize


def small_array(name: str, values: Any) -> NDArray[Any]:
    """An argument such as weights or a footprint, computed now and on the host."""
    try:
        array = as_array(values)
    except ValueError as error:
        raise ArgumentError(f"{name}: {error}") from None
    return np.array(to_numpy(array))


def fused(array: Any) -> Any:
    """The same array. If it has a source, its graph becomes that source's one task a block."""
    source = isinstance(array, da.Array) and source_of(array)
    return source.to_dask(array.chunks) if source else array


def with_chunks(array: da.Array, chunks: Any) -> da.Array:
    """Rechunk. A source is cut anew instead, where that suits it."""
    if (source := chain_for(array, normalize_chunks(chunks, array.shape))) and not source.keys:
        return source.to_dask(chunks)
    # The other method would send every piece through the host's disk.
    rechunked: da.Array = array.rechunk(chunks, method="tasks")
    return rechunked
