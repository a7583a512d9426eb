"""Gives each object a value that depends on all of it, however many blocks it spans.

Each block's pieces are found and measured, the pieces of one object are joined, and each block is
then painted with their values. In between, a block waits packed, so the input is computed once. It
waits on the host unless the whole array would take only a small part of the device's budget.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from numpy.typing import DTypeLike, NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import seams
from gpuarrays.graph.build import graph_of, new_array
from gpuarrays.graph.chunks import without_empty
from gpuarrays.graph.gather import Inputs, Painted
from gpuarrays.graph.passes import Pass
from gpuarrays.graph.runs import (
    Runs,
    Structure,
    Unpainted,
    directions_of,
    find_pieces,
    most_runs,
    sent_to,
)
from gpuarrays.graph.summary import as_one_block, then
from gpuarrays.graph.windows import window_of
from gpuarrays.model import Block, Device, Region
from gpuarrays.runtime.arrays import compact, device_of, finish, module_of
from gpuarrays.runtime.memory import device_budget, reserve
from gpuarrays.runtime.pinned import download
from gpuarrays.workers.tasks import task

_BYTES_PER_PIXEL, _BYTES_PER_RUN, _STORED_PER_RUN = 2, 36, 9
_PIXELS_PER_BYTE = 4
"""A mask waits as runs unless they take more room than this. It then waits as bits."""
_SHARE_HELD = 32
"""A packed array stays on the device if it takes no more than the budget divided by this."""


@dataclass(frozen=True)
class Rule(ABC):
    """What the objects are, what to measure of each, and which value that gives it."""

    structure: Structure
    dtype: np.dtype[Any]

    combine: ClassVar[np.ufunc]
    """It makes an object's measure from those of its pieces."""
    background: ClassVar[int] = 0

    def members(self, block: Block) -> Block:
        """What `find_pieces` takes."""
        return block if self.structure is None or block.dtype == bool else block != 0

    @abstractmethod
    def measure(self, runs: Runs, first: Block, region: Region, shape: Sequence[int]) -> Block:
        """A number for each piece in a region of an array, from the results of `find_pieces`."""

    @abstractmethod
    def values(self, own: Block, whole: Block, identities: Block) -> Block:
        """Of the pieces, from their own measures and their objects'."""


def number_objects(array: Any, dtype: DTypeLike, structure: Structure = None) -> tuple[Any, Any]:
    """Labels from 1, in the order of the objects' first pixels, and how many there are.

    With no structure, the array holds identities: 0 for the background, and for each object any
    integer of its own. Such objects may touch, and need not be connected. Both results are lazy if
    the array is.
    """
    rule, is_lazy = _Numbering(structure, np.dtype(dtype)), isinstance(array, da.Array)
    if not array.size:
        return array.astype(dtype), da.zeros((), dtype=int) if is_lazy else 0
    if is_lazy:
        labels, tables = _in_blocks(rule, array)
        return labels, as_one_block(then(_largest, tables), (), int, device_of(array._meta))
    runs, first = find_pieces(rule.members(array), structure)
    check_count(len(first), rule.dtype)
    return runs.paint(module_of(array).arange(len(first) + 1, dtype=dtype)), len(first)


def paint_objects(rule: Rule, array: Any) -> Any:
    """The array with each object's value on its pixels. It is lazy if the input is."""
    if not array.size:
        return array.astype(rule.dtype)
    if isinstance(array, da.Array):
        return _in_blocks(rule, array)[0]
    runs, first = find_pieces(members := rule.members(array), rule.structure)
    measures = rule.measure(runs, first, Region.whole(array.shape), array.shape)
    identities = members.ravel()[first] if rule.structure is None else None
    return runs.paint(_with_background(rule, rule.values(measures, measures, identities)))


def check_count(count: int, dtype: np.dtype[Any]) -> None:
    if count > np.iinfo(dtype).max:
        raise ArgumentError(f"an output of {dtype} cannot number {count:,} objects")


class _Numbering(Rule):
    combine = np.minimum

    def measure(self, runs: Runs, first: Block, region: Region, shape: Sequence[int]) -> Block:
        return seams.positions(download(first), region, shape)

    def values(self, own: Block, whole: Block, identities: Block) -> Block:
        is_first = own == whole
        check_count(int(np.count_nonzero(is_first)), self.dtype)
        # Each block's pieces are in order already, and so are all if the blocks are bands.
        order = np.argsort(own, kind="stable") if (own[1:] < own[:-1]).any() else slice(None)
        ranks, later = np.cumsum(is_first[order], dtype=self.dtype), np.flatnonzero(~is_first)
        numbers = np.empty_like(ranks)
        numbers[order] = ranks
        numbers[later] = ranks[own[order].searchsorted(whole[later])]
        return numbers


def _in_blocks(rule: Rule, array: da.Array) -> tuple[da.Array, Delayed]:
    """The painted array, and for each block the values of its background and its pieces."""
    token, chunks = tokenize(rule, array), without_empty(array.chunks)
    name = f"label-pieces-{token}"
    regions, inputs = Region.grid(chunks), Inputs(name, [array], chunks)
    inputs.share_reads(chunks)
    directions = _directions(rule, array.ndim)
    neighbours = seams.neighbours_of(directions)

    def key(kind: str, *index: int) -> Any:
        return (f"label-{kind}-{token}", *index)

    tasks: dict[Any, Any] = {}
    blocks, links, previous = {}, [], None
    for number, (index, region) in enumerate(regions.items()):
        survey = partial(_survey, rule, array.shape, number, region)
        size = _working_bytes(rule.structure, region.shape)
        tasks[key("survey", *index)] = inputs.task(survey, [window_of(region)], size)
        for n, kind in enumerate(("packed", "measures", "border")):
            tasks[key(kind, *index)] = (operator.getitem, key("survey", *index), n)
        if rule.structure is not None:
            around = (tuple(map(operator.add, index, move)) for move in neighbours)
            borders = [key("border", *other) for other in around if other in regions]
            link = partial(seams.links, directions)
            tasks[key("links", *index)] = (link, key("border", *index), borders)
            links.append(key("links", *index))
        # Left free, dask would take the blocks in any order, and a filter would hold most of them.
        tasks[key("values", *index)] = (_item_after, name, number, previous)
        previous = key("values", *index)
        blocks[key("unpainted", *index)] = (_unpack, key("packed", *index), previous)
        blocks[key("block", *index)] = (_paint, key("packed", *index), previous)
    tasks[name] = (partial(_join, rule), [key("measures", *index) for index in regions], links)

    tables = Delayed(name, inputs.graph(tasks, layer=Pass))
    device, (last,) = device_of(array._meta), key("block")
    largest, itemsize = tuple(map(max, chunks)), rule.dtype.itemsize
    size = itemsize * math.prod(largest)
    size += (_STORED_PER_RUN + itemsize) * most_runs(largest, rule.structure)
    graph = graph_of(last, Painted(blocks, key("unpainted")[0], size), tables)
    return new_array(last, graph, chunks, rule.dtype, device), tables


def _directions(rule: Rule, ndim: int) -> seams.Integers:
    return np.empty((0, ndim), int) if rule.structure is None else directions_of(rule.structure)


def _working_bytes(structure: Structure, shape: tuple[int, ...]) -> int:
    return _BYTES_PER_PIXEL * math.prod(shape) + _BYTES_PER_RUN * most_runs(shape, structure)


class _Packed(NamedTuple):
    """A block that waits. Noise has too many runs, so its pixels are kept and joined again."""

    contents: Runs | Block
    shape: tuple[int, ...]
    structure: Structure
    device: Device

    @classmethod
    def of(cls, members: Block, runs: Runs, structure: Structure, share: float) -> "_Packed":
        """`share` is the block's size over the array's."""
        device = device_of(members)
        contents: Runs | Block
        room = share * device_budget() / _SHARE_HELD if device == "cuda" else 0
        if runs.nbytes <= max(
            room, members.nbytes / (1 if structure is None else _PIXELS_PER_BYTE)
        ):
            contents = runs if runs.nbytes <= room else runs.map(download)
        else:
            xp = module_of(members)
            pixels = compact(members) if structure is None else xp.packbits(members.ravel())
            contents = pixels if pixels.nbytes <= room else download(pixels)
        return cls(contents, members.shape, structure, device)

    @property
    def working_bytes(self) -> int:
        """Of `runs`."""
        is_ready = isinstance(self.contents, Runs)
        return self.contents.nbytes + (
            0 if is_ready else _working_bytes(self.structure, self.shape)
        )

    def runs(self) -> Runs:
        """On the block's device."""
        if isinstance(self.contents, Runs):
            return self.contents.map(partial(sent_to, self.device))
        members = sent_to(self.device, self.contents)
        if self.structure is not None:
            bits = module_of(members).unpackbits(members)
            members = bits[: math.prod(self.shape)].reshape(self.shape).view(bool)
        return find_pieces(members, self.structure)[0]


def _survey(
    rule: Rule, shape: tuple[int, ...], number: int, region: Region, block: Block
) -> tuple[_Packed, tuple[NDArray[Any], NDArray[Any]], seams.Border]:
    runs, first = find_pieces(members := rule.members(block), rule.structure)
    labels = module_of(block).arange(len(first) + 1, dtype=np.uint32)
    windows = seams.faces(region, shape, _directions(rule, len(shape)), outer=False)
    faces = {face: runs.paint(labels, face) for face in windows}
    packed = _Packed.of(members, runs, rule.structure, region.size / math.prod(shape))
    measures = download(rule.measure(runs, first, region, shape))
    identities = download(members.ravel()[first]) if rule.structure is None else np.empty(0)
    border = seams.Border(number, region, {face: download(each) for face, each in faces.items()})
    return packed, (measures, identities), border


def _join(
    rule: Rule, pieces: Sequence[tuple[NDArray[Any], NDArray[Any]]], links: Sequence[seams.Integers]
) -> list[NDArray[Any]]:
    own, identities = map(np.concatenate, zip(*pieces, strict=True))
    offsets = np.cumsum([0, *(len(measures) for measures, _ in pieces)])
    ends = seams.alike(identities) if rule.structure is None else seams.linked(offsets, links)
    values = rule.values(own, seams.combined(rule.combine, own, ends), identities)
    return [_with_background(rule, part) for part in np.split(values, offsets[1:-1])]


def _with_background(rule: Rule, values: Block) -> Block:
    table = module_of(values).full(len(values) + 1, rule.background, rule.dtype)
    table[1:] = values
    return table


def _largest(tables: Sequence[NDArray[Any]]) -> np.int64:
    return np.int64(max(table.max() for table in tables))


def _item_after(items: list[Any], number: int, previous: object) -> Any:
    return items[number]


@task
def _unpack(packed: _Packed, values: NDArray[Any]) -> Unpainted:
    if isinstance(packed.contents, Runs):
        return Unpainted(packed.contents, values, packed.device)
    with reserve(packed.device, packed.working_bytes):
        return Unpainted(packed.runs().map(download), values, packed.device)


@task
def _paint(packed: _Packed, values: NDArray[Any]) -> Block:
    size = packed.working_bytes + values.nbytes + math.prod(packed.shape) * values.itemsize
    with reserve(packed.device, size):
        return finish(packed.runs().paint(sent_to(packed.device, values)))
