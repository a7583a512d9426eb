"""`label`: connected components across blocks.

Each block is labelled by itself, the pieces that touch are joined, and each block is labelled again
with the final numbers. In between, a block waits on the host as one bit for each pixel, so the
input is computed once and the device holds nothing.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import small_array
from gpuarrays.graph.arguments import as_dtype, as_real_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Device, Region
from gpuarrays.ndimage import seams
from gpuarrays.ndimage.arguments import Output
from gpuarrays.ndimage.runs import runs_of
from gpuarrays.runtime.arrays import device_of, finish, meta_for, module_for, module_of, to_host
from gpuarrays.runtime.memory import reserve
from gpuarrays.workers.tasks import task

_BYTES_PER_VALUE = 20


def label(input: Any, structure: Any = None, output: Output = None) -> tuple[Any, Any]:
    """Number the connected objects, as `scipy.ndimage.label` on the whole array.

    Parameters
    ----------
    input
        A dask, CuPy or NumPy array, in which 0 is the background.
    structure
        Which neighbours connect: a symmetric array of length 3 along each axis. By default, those
        that share a face. ``np.ones((3, 3))`` adds the diagonals.
    output
        An integer dtype; by default int32.

    Returns
    -------
    labels, count
        Objects are numbered from 1, in the order of their first pixels. If the input is lazy, so
        are both, and any part of either needs the whole input. Compute them together.

    Examples
    --------
    >>> labels, count = ga.ndimage.label(haematoxylin > 0.05)
    """
    array = as_real_array(input)
    if not array.ndim:
        raise ArgumentError("expected an array of at least one dimension")
    structure = _as_structure(structure, array.ndim)
    dtype = as_dtype("output", "i4" if output is None else output)
    if dtype.kind not in "iu":
        raise ArgumentError(f"output must be an integer dtype, not {dtype}")
    if not isinstance(array, da.Array):
        labels, count = _label_block(array != 0, structure)
        seams.check_count(count, dtype)
        return labels.astype(dtype, copy=False), count
    if not array.size:
        return array.astype(dtype), da.zeros((), dtype=int)
    return _label_lazily(array, structure, dtype)


def _as_structure(structure: Any, ndim: int) -> NDArray[np.bool_]:
    from scipy.ndimage import generate_binary_structure

    given = generate_binary_structure(ndim, 1) if structure is None else structure
    members = small_array("structure", given).astype(bool)
    if members.shape != (3,) * ndim or (members != np.flip(members)).any():
        raise ArgumentError(f"structure must be symmetric about its centre, and {(3,) * ndim}")
    return members


def _label_block(mask: Block, structure: NDArray[np.bool_]) -> tuple[Block, int]:
    if device_of(mask) == "cuda":
        from cupyx.scipy import ndimage
    else:
        from scipy import ndimage
    labels, count = ndimage.label(module_of(mask).ascontiguousarray(mask), structure)
    return labels, int(count)


@dataclass(frozen=True)
class _Bits:
    packed: NDArray[np.uint8]
    shape: tuple[int, ...]
    device: Device

    def __sizeof__(self) -> int:
        return self.packed.nbytes


def _label_lazily(
    array: da.Array, structure: NDArray[np.bool_], dtype: np.dtype[Any]
) -> tuple[da.Array, da.Array]:
    token = tokenize(array, structure, dtype)
    name, count_name = f"label-block-{token}", f"label-count-{token}"
    chunks = without_empty(array.chunks)
    regions, inputs = Region.grid(chunks), Inputs(name, [array], chunks)
    directions = seams.directions_of(structure)
    neighbours = seams.neighbours_of(directions)

    def key(kind: str, *index: int) -> Any:
        return (f"label-{kind}-{token}", *index)

    tasks: dict[Any, Any] = {}
    previous = None
    for number, (index, region) in enumerate(regions.items()):
        survey = partial(_survey, structure, array.shape, number, region)
        tasks[key("survey", *index)] = inputs.task(survey, window_of(region), _BYTES_PER_VALUE)
        for n, kind in enumerate(("bits", "firsts", "rim")):
            tasks[key(kind, *index)] = (operator.getitem, key("survey", *index), n)
        around = (tuple(map(operator.add, index, move)) for move in neighbours)
        rims = [key("rim", *other) for other in around if other in regions]
        link = partial(seams.links, directions, array.shape)
        tasks[key("links", *index)] = (link, key("rim", *index), rims)
        # Left free, dask would take the blocks in any order, and a filter would hold most of them.
        tasks[key("numbers", *index)] = (_item_after, key("all"), number + 1, previous)
        previous = key("numbers", *index)
        relabel = partial(_relabel, structure)
        tasks[key("block", *index)] = (relabel, key("bits", *index), key("numbers", *index))
    everything = ([key(kind, *index) for index in regions] for kind in ("firsts", "links"))
    tasks[key("all")] = (partial(seams.number, dtype), *everything)

    meta = meta_for(device_of(array._meta), array.ndim, dtype)
    labels = da.Array(inputs.graph(tasks), name, chunks, meta=meta)
    counting = {key("count"): (operator.getitem, key("all"), 0)}
    graph = HighLevelGraph.from_collections(count_name, counting, [labels])  # type: ignore[list-item]
    return labels, da.Array(graph, count_name, (), dtype=int)


def _item_after(items: list[Any], number: int, previous: object) -> Any:
    return items[number]


def _survey(
    structure: NDArray[np.bool_], shape: tuple[int, ...], number: int, region: Region, block: Block
) -> tuple[_Bits, NDArray[np.int64], seams.Rim]:
    """The block itself, where in the array each of its pieces starts, and its outer pixels."""
    xp, mask = module_of(block), block != 0
    labels, count = _label_block(mask, structure)
    firsts = np.empty(0, np.int64)
    if count:
        pieces, starts, _ = runs_of(labels)
        firsts = to_host(starts[xp.unique(pieces, return_index=True)[1]])
    bits = _Bits(to_host(xp.packbits(mask.ravel())), block.shape, device_of(block))
    rim = seams.Rim.of(labels, number, region, shape, seams.directions_of(structure))
    return bits, seams.positions(np.unravel_index(firsts, block.shape), region, shape), rim


@task
def _relabel(structure: NDArray[np.bool_], bits: _Bits, numbers: NDArray[Any]) -> Block:
    xp, size = module_for(bits.device), math.prod(bits.shape)
    with reserve(bits.device, size * _BYTES_PER_VALUE):
        mask = xp.unpackbits(xp.asarray(bits.packed))[:size].reshape(bits.shape)
        return finish(xp.asarray(numbers).take(_label_block(mask.view(bool), structure)[0]))
