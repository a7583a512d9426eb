"""Numbers objects across blocks, given a way to label one block.

Each block is labelled by itself, the pieces that meet are joined, and each block then gets the
final numbers. In between, a block waits packed on the host, so the input is computed once and the
device holds nothing.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from numpy.typing import NDArray

from gpuarrays.graph import seams
from gpuarrays.graph.build import graph_of, new_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.gather import Inputs
from gpuarrays.graph.passes import Pass
from gpuarrays.graph.summary import as_one_block, then
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Device, Region
from gpuarrays.runtime.arrays import device_of, finish, module_for, module_of, to_host
from gpuarrays.runtime.memory import reserve
from gpuarrays.workers.tasks import task


class Labeller(Protocol):
    @property
    def structure(self) -> NDArray[np.bool_]:
        """Which neighbours meet, as in `scipy.ndimage.label`."""

    @property
    def bytes_per_value(self) -> int:
        """The peak memory of `label` and of `unpack`, over the size of a block."""

    def label(self, block: Block) -> tuple[Block, NDArray[Any], Block]:
        """The block's pieces numbered from 1, the kind of each, and what `unpack` takes.

        Pieces that meet across blocks are one object if they are of the same kind.
        """

    def unpack(self, packed: Block, shape: tuple[int, ...]) -> Block:
        """The numbered pieces again."""


def label_objects(
    labeller: Labeller, array: da.Array, dtype: np.dtype[Any]
) -> tuple[da.Array, da.Array]:
    """The objects of an array that is not empty, numbered by their first pixels, and how many."""
    token, chunks = tokenize(labeller, array, dtype), without_empty(array.chunks)
    name = f"label-pieces-{token}"
    regions, inputs = Region.grid(chunks), Inputs(name, [array], chunks)
    inputs.share_reads(chunks)
    directions = seams.directions_of(labeller.structure)
    neighbours = seams.neighbours_of(directions)

    def key(kind: str, *index: int) -> Any:
        return (f"label-{kind}-{token}", *index)

    tasks: dict[Any, Any] = {}
    blocks, previous = {}, None
    for number, (index, region) in enumerate(regions.items()):
        survey = partial(_survey, labeller, array.shape, number, region)
        size = labeller.bytes_per_value * region.size
        tasks[key("survey", *index)] = inputs.task(survey, [window_of(region)], size)
        for n, kind in enumerate(("packed", "starts", "border")):
            tasks[key(kind, *index)] = (operator.getitem, key("survey", *index), n)
        around = (tuple(map(operator.add, index, move)) for move in neighbours)
        borders = [key("border", *other) for other in around if other in regions]
        link = partial(seams.links, directions, array.shape)
        tasks[key("links", *index)] = (link, key("border", *index), borders)
        # Left free, dask would take the blocks in any order, and a filter would hold most of them.
        tasks[key("numbers", *index)] = (_item_after, name, number + 1, previous)
        previous = key("numbers", *index)
        blocks[key("block", *index)] = (
            partial(_relabel, labeller),
            key("packed", *index),
            previous,
        )
    everything = ([key(kind, *index) for index in regions] for kind in ("starts", "links"))
    tasks[name] = (partial(seams.number, dtype), *everything)

    numbers = Delayed(name, inputs.graph(tasks, layer=Pass))
    device, (last,) = device_of(array._meta), key("block")
    labels = new_array(last, graph_of(last, blocks, numbers), chunks, dtype, device)
    return labels, as_one_block(then(operator.itemgetter(0), numbers), (), int, device)


def runs_of(labels: Block) -> tuple[Block, Block, Block]:
    """The label, the flat index of the first pixel, and the length of each run but background's."""
    xp, flat = module_of(labels), labels.ravel()
    is_edge = xp.empty(flat.size + 1, bool)
    xp.not_equal(flat[1:], flat[:-1], out=is_edge[1:-1])
    is_edge[:: max(labels.shape[-1], 1)] = True
    edges = xp.flatnonzero(is_edge)
    kept = xp.flatnonzero(flat[edges[:-1]])
    starts = edges[kept]
    return flat[starts], starts, edges[kept + 1] - starts


@dataclass(frozen=True)
class _Packed:
    values: NDArray[Any]
    shape: tuple[int, ...]
    device: Device

    def __sizeof__(self) -> int:
        return self.values.nbytes


def _item_after(items: list[Any], number: int, previous: object) -> Any:
    return items[number]


def _survey(
    labeller: Labeller, shape: tuple[int, ...], number: int, region: Region, block: Block
) -> tuple[_Packed, seams.Pieces, seams.Border]:
    labels, kinds, packed = labeller.label(block)
    firsts = np.empty(0, np.int64)
    if len(kinds):
        pieces, starts, _ = runs_of(labels)
        firsts = to_host(starts[module_of(block).unique(pieces, return_index=True)[1]])
    firsts = seams.positions(np.unravel_index(firsts, block.shape), region, shape)
    border = seams.Border.of(labels, number, region, shape, seams.directions_of(labeller.structure))
    return _Packed(to_host(packed), block.shape, device_of(block)), (firsts, kinds), border


@task
def _relabel(labeller: Labeller, packed: _Packed, numbers: NDArray[Any]) -> Block:
    xp = module_for(packed.device)
    with reserve(packed.device, math.prod(packed.shape) * labeller.bytes_per_value):
        labels = labeller.unpack(xp.asarray(packed.values), packed.shape)
        return finish(xp.asarray(numbers).take(labels))
