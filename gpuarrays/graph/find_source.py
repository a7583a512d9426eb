"""Finds the source behind a dask array, through indexing, transposes and elementwise arithmetic.

It depends on what is inside dask's layers. Finding a source is an optimisation: where there is
none, callers work on the array's blocks and get the same values.
"""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import getter
from dask.blockwise import Blockwise, blockwise_token
from dask.task_spec import TaskRef

from gpuarrays.graph.consumers import is_elementwise
from gpuarrays.graph.source import Computed, LevelSource, Source, TaskResult
from gpuarrays.graph.views import (
    MOST_PLANES,
    Elementwise,
    Indexed,
    Operand,
    Pick,
    Transposed,
    indexed,
    reads_apart,
)
from gpuarrays.model import Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of

_log = logging.getLogger("gpuarrays.graph")

_LONGEST_CHAIN, _MOST_LAYERS = 64, 256
"""Halos add up along a chain. A loop that builds a longer one goes on by exchanging them."""
_MOST_REPEATS = 8
"""After ``x = x + laplace(x)``, dask holds a chain for each round, and each repeats the last."""
_MOST_PLACES = 64
"""A task reads each place that indexing leads to, and a loop of differences doubles them."""
_SMALL = 1024
"""An operand of one block and up to this many values is computed by a task of its own."""


def chain_of(array: da.Array) -> Source | None:
    """A source that has this array's values. It may need the results of other tasks."""
    try:
        walk = _Walk(_layers(array), array.dask.dependencies)
        source = walk.find(array.name)
        _expect((source.shape, source.dtype) == (array.shape, array.dtype))
        _expect(source.depth < _LONGEST_CHAIN, "its chain is too long")
        _expect(walk.count_repeats() <= _MOST_REPEATS, "it is a long loop")
        _places(source, {})
    except _UnknownError as error:
        _log.debug("%s is computed from its blocks, not from a file: %s", array.name, error)
        return None
    return source


def source_of(array: da.Array) -> Source | None:
    """A source that has this array's values, and needs no other task."""
    return source if (source := chain_of(array)) and not source.keys else None


def planned_device(array: da.Array) -> Device:
    """The device to choose sizes for. A client with no GPU has only a NumPy `meta` to go by."""
    source = chain_of(array)
    return source.device if source else device_of(array._meta)


def chain_for(array: da.Array, chunks: Chunks) -> Source | None:
    """The array's source, unless reading it in these chunks would decode strips many times."""
    if (source := chain_of(array)) and chunks != array.chunks:
        for sizes, edge in zip(chunks, source.native_chunks, strict=True):
            if len(sizes) > 1 and max(sizes) < edge:
                _log.debug("%s is cut from its blocks: it is stored in larger ones", array.name)
                return None
    return source


def share_work(arrays: Sequence[da.Array]) -> bool:
    """Whether any two are made from the same blocks, beyond those that a file holds."""
    uses = Counter(
        name
        for array in arrays
        for name, layer in _layers(array).items()
        if not isinstance(_source_in(layer), LevelSource)
    )
    return max(uses.values(), default=0) > 1


def _layers(array: da.Array) -> Mapping[str, Any]:
    return array.dask.layers  # type: ignore[no-any-return]


def _source_in(layer: object) -> Source | None:
    """What one of our layers computes, or what ``from_array(..., inline_array=True)`` reads."""
    found = getattr(layer, "source", None)
    if isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is getter:
        found = layer.indices[0][0]
    return found if isinstance(found, Source) else None


def _places(source: Source, known: dict[Source, set[int]]) -> set[int]:
    """A number for each way in which indexing leads from a source to its files."""
    if source not in known:
        below = {place for each in source.inputs for place in _places(each, known)} or {0}
        _expect(len(below) <= _MOST_PLACES, "each block would read too many places")
        moves = isinstance(source, Computed) and isinstance(source.op, Indexed)
        known[source] = {hash((source.token, place)) for place in below} if moves else below
    return known[source]


class _UnknownError(Exception):
    """A layer does something else, or is not laid out as expected."""


def _expect(condition: object, otherwise: str = "a layer is not laid out as expected") -> None:
    if not condition:
        raise _UnknownError(otherwise)


class _Declared(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Chunks


@dataclass
class _Walk:
    layers: Mapping[str, Any]
    dependencies: Mapping[str, set[str]]
    found: dict[str, Source] = field(default_factory=dict)
    visited: int = 0

    def find(self, name: str) -> Source:
        if name not in self.found:
            self.visited += 1
            _expect(name in self.layers and self.visited < _MOST_LAYERS, "its graph is too large")
            self.found[name] = _source_in(self.layers[name]) or self._operation(name)
        return self.found[name]

    def count_repeats(self) -> int:
        """How many of the layers that compute a source are also steps of another's."""
        ours = [source for name in self.found if (source := _source_in(self.layers[name]))]
        steps = {step.token for source in ours for step in source.chain[1:]}
        return sum(source.token in steps for source in ours if source.inputs)

    def _operation(self, name: str) -> Source:
        layer = self.layers[name]
        if _is_elementwise(layer):
            return self._elementwise(name, layer)
        function = getattr(getattr(layer, "task", None), "func", None)
        is_indexing = name.startswith("getitem-") and not isinstance(layer, Blockwise)
        _expect(is_indexing or function is np.transpose, f"{name} cannot be fused")
        _expect(len(self.dependencies[name]) == 1, f"{name} has a lazy index")
        (parent,) = self.dependencies[name]
        source = self.find(parent)
        if is_indexing:
            return _indexed(name, layer, parent, source, self._declared(parent).chunks)
        axes = tuple(map(int, layer.task.kwargs["axes"]))
        shape = tuple(source.shape[axis] for axis in axes)
        return Computed.of(Transposed(shape, source.dtype, axes), [source], source.device)

    def _declared(self, name: str) -> _Declared:
        notes = getattr(self.layers.get(name), "collection_annotations", None) or {}
        _expect(notes.keys() >= set(_Declared._fields) and not math.isnan(sum(notes["shape"])))
        return _Declared(*(notes[each] for each in _Declared._fields))

    def _elementwise(self, name: str, layer: Any) -> Source:
        result = self._declared(name)
        given = {blockwise_token(n): pair for n, pair in enumerate(layer.indices)}
        _expect(self.dependencies[name] <= {value for value, at in layer.indices if at is not None})
        _expect(all(isinstance(item, TaskRef) for item in layer.task.args))
        arguments, operands = [], []
        for value, index in (given[item.key] for item in layer.task.args):
            if index is None:
                arguments.append(_scalar(value))
                continue
            _expect(index == layer.output_indices[len(result.shape) - len(index) :])
            operands.append(operand := self._operand(value, result))
            arguments.append(Operand(operand.shape, operand.dtype))
        devices = {each.device for each in operands if not isinstance(each, TaskResult)}
        _expect(len(devices) == 1, f"the operands of {name} are not from files on one device")
        call = layer.task.func, tuple(arguments), layer.task.kwargs
        return Computed.of(Elementwise(result.shape, result.dtype, *call), operands, devices.pop())

    def _operand(self, name: str, result: _Declared) -> Source:
        shape, dtype, chunks = self._declared(name)
        if shape == result.shape:
            return self.find(name)
        if math.prod(shape) <= _SMALL and all(len(sizes) == 1 for sizes in chunks):
            return TaskResult(shape, dtype, "cpu", (name, *[0] * len(shape)))
        repeated = math.prod(map(len, result.chunks)) > math.prod(map(len, chunks))
        _expect(not repeated, f"several blocks would each compute {name}")
        return self.find(name)


def _is_elementwise(layer: object) -> bool:
    return isinstance(layer, Blockwise) and not layer.new_axes and is_elementwise(layer.task)


def _scalar(value: Any) -> Any:
    in_numpy = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
    _expect(not isinstance(value, np.ma.MaskedArray), "an operand is masked")
    _expect(in_numpy or value is None or isinstance(value, Number), "an operand is not a number")
    return value


@dataclass(frozen=True)
class _Probe:
    """Stands in for a block, to learn which of the array's indices a task picks from it."""

    picks: tuple[Any, ...]

    @property
    def kept(self) -> list[int]:
        return [axis for axis, pick in enumerate(self.picks) if not isinstance(pick, int)]

    def __getitem__(self, key: tuple[Any, ...]) -> "_Probe":
        _expect(sum(item is not None for item in key) == len(self.kept))
        picks: list[Pick] = []
        items = list(key)
        for pick in self.picks:
            while items and items[0] is None and not isinstance(pick, int):
                picks.append(items.pop(0))
            picks.append(pick if isinstance(pick, int) else _picked(pick, items.pop(0)))
        return _Probe((*picks, *items))

    def __array_function__(self, function: Any, types: Any, given: Any, options: Any) -> "_Probe":
        """dask gathers a list of indices from several blocks with `concatenate` and `take`."""
        _expect(function in (np.concatenate, np.take))
        axis = self.kept[options["axis"]]
        if function is np.take:
            pick = _picked(self.picks[axis], given[1])
        else:
            pick = tuple(index for probe in given[0] for index in probe.picks[axis])
        return _Probe((*self.picks[:axis], pick, *self.picks[axis + 1 :]))


def _picked(indices: range | tuple[int, ...], item: Any) -> Pick:
    if isinstance(item, slice | int | np.integer):
        return indices[item]
    _expect(isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "iu")
    return tuple(indices[n] for n in item.tolist())


def _indexed(
    name: str, layer: Mapping[Any, Any], parent: str, source: Source, chunks: Chunks
) -> Source:
    """Runs the tasks along each axis on probes, and joins what they pick."""
    spans = Region.spans_of(chunks)

    def run(key: Any) -> Any:
        if isinstance(key, tuple) and key[0] == parent:
            return _Probe(tuple(axis[n] for axis, n in zip(spans, key[1:], strict=True)))
        try:
            return layer[key]({needed: run(needed) for needed in layer[key].dependencies})
        except Exception:
            raise _UnknownError(f"{name} does more than pick indices") from None

    def probe_of(block: tuple[int, ...]) -> _Probe:
        _expect(isinstance(probe := run((name, *block)), _Probe))
        return probe  # type: ignore[no-any-return]

    first = next((key[1:] for key in layer if isinstance(key, tuple) and key[0] == name), ())
    corner = (0,) * len(first)
    picks, kept = list(probe_of(corner).picks), probe_of(corner).kept
    _expect(kept and len(kept) == len(corner), f"{name} is a single value")
    for n, at in enumerate(kept):
        if picks[at] is None:
            continue
        line = ((*corner[:n], i, *corner[n + 1 :]) for i in itertools.count())
        blocks = itertools.takewhile(lambda block: (name, *block) in layer, line)
        picks[at] = pick = _joined([probe_of(block).picks[at] for block in blocks])
        axis = at - picks[:at].count(None)
        bounded = len(chunks[axis]) == 1 or reads_apart(source, axis, len(pick))
        is_run = isinstance(pick, range) and abs(pick.step) == 1
        _expect(is_run or bounded, f"{name} would read far more than it keeps")
    return indexed(source, picks)


def _joined(parts: Sequence[Sequence[int]]) -> range | tuple[int, ...]:
    """Ranges are not spelt out, which would take much memory along an axis of a slide."""
    _expect(all(parts), "a block is empty")
    first, *more = itertools.islice(itertools.chain(*parts), 2)
    step, count = more[0] - first if more else 1, sum(map(len, parts))
    rest = run = range(first, first + count * step, step or 1)
    for part in parts:
        due, rest = rest[: len(part)], rest[len(part) :]
        if part != (due if isinstance(part, range) else tuple(due)):
            return tuple(itertools.chain(*parts))
    return run if abs(step) == 1 or count > MOST_PLANES else tuple(run)
