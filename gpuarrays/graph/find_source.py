"""Finds the source behind a dask array, through indexing and elementwise arithmetic.

This is the only module that looks inside dask's layers. `source_of` is an optimisation: where
it finds nothing, callers work on the array's blocks and get the same values.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import dask.array as da
import numpy as np
from dask.array import chunk
from dask.array.core import getter
from dask.blockwise import Blockwise, blockwise_token
from dask.task_spec import TaskRef

from gpuarrays.graph.source import LevelSource, Source
from gpuarrays.graph.views import Arithmetic, Call, Indexed, Pick, Result, reads_apart
from gpuarrays.model import Chunks, Device, Region
from gpuarrays.runtime.arrays import device_of

_LONGEST_CHAIN = 32
"""Halos add up along a chain. A loop that builds a longer one goes on by exchanging them."""
MOST_BRANCHES = 4
"""Each branch of an expression reads the file for itself, and a loop would double them."""
_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs lt le gt ge eq ne and_ or_ xor"
_ELEMENTWISE = (
    *(getattr(operator, name) for name in f"{_OPERATORS} invert lshift rshift".split()),
    *(chunk.astype, np.clip, np.imag, np.nan_to_num, np.real, np.round, np.where),
)


def source_of(array: da.Array) -> Source | None:
    """A source that has this array's values."""
    try:
        source, _ = _Walk(_layers(array), getattr(array.dask, "dependencies", {})).find(array.name)
    except _UnknownError:
        return None
    same = source.shape == array.shape and source.dtype == array.dtype
    modest = source.steps < _LONGEST_CHAIN and len(source.origins) <= MOST_BRANCHES
    return source if same and modest else None


def planned_device(array: da.Array) -> Device:
    """The device to choose sizes for. A client with no GPU has only a NumPy `meta` to go by."""
    source = source_of(array)
    return source.device if source else device_of(array._meta)


def source_for(array: da.Array, chunks: Chunks) -> Source | None:
    """The array's source, unless reading it in these chunks would decode strips many times."""
    if (source := source_of(array)) and chunks != array.chunks:
        for sizes, grain in zip(chunks, source.grain, strict=True):
            if len(sizes) > 1 and max(sizes) < grain:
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
    return getattr(array.dask, "layers", {})


def _array_in(layer: object) -> Any:
    """What a layer of ``from_array(..., inline_array=True)`` reads."""
    if isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is getter:
        return layer.indices[0][0]
    return None


def _source_in(layer: object) -> Source | None:
    return candidate if isinstance(candidate := _array_in(layer), Source) else None


class _UnknownError(Exception):
    """A layer does something else, or is not laid out as expected."""


def _expect(condition: object) -> None:
    if not condition:
        raise _UnknownError


@dataclass
class _Walk:
    layers: Mapping[str, Any]
    dependencies: Mapping[str, set[str]]
    visited: int = 0

    def find(self, name: str) -> tuple[Source, Chunks]:
        layer = self._visit(name)
        if source := _source_in(layer):
            (slices,) = layer.io_deps.values()
            return source, slices.chunks
        if _is_elementwise(layer):
            return self._arithmetic(name)
        _expect(name.startswith("getitem-") and not isinstance(layer, Blockwise))
        _expect(len(self.dependencies[name]) == 1)
        (parent,) = self.dependencies[name]
        return _indexed(name, layer, parent, *self.find(parent))

    def _visit(self, name: str) -> Any:
        self.visited += 1
        _expect(name in self.layers and self.visited < 4 * _LONGEST_CHAIN)
        return self.layers[name]

    def _arithmetic(self, last: str) -> tuple[Source, Chunks]:
        """All the elementwise layers that lead up to one."""
        program: list[Source | Call] = []
        results: dict[str, Result] = {}
        layouts = set()

        def add(name: str) -> Result:
            if name not in results:
                layer = self._visit(name)
                program.append(call(name, layer) if _is_elementwise(layer) else leaf(name))
                results[name] = Result(len(program) - 1)
            return results[name]

        def leaf(name: str) -> Source:
            source, chunks = self.find(name)
            layouts.add((source.device, chunks))
            return source

        def call(name: str, layer: Any) -> Call:
            operands = {
                blockwise_token(n): _scalar(value) if index is None else add(value)
                for n, (value, index) in enumerate(layer.indices)
            }
            _expect(self.dependencies[name] <= results.keys())
            _expect(all(isinstance(item, TaskRef) for item in layer.task.args))
            arguments = tuple(operands[item.key] for item in layer.task.args)
            return Call(layer.task.func, arguments, layer.task.kwargs)

        add(last)
        _expect(len(layouts) == 1)
        return Arithmetic.of(program), layouts.pop()[1]


def _is_elementwise(layer: object) -> bool:
    if not isinstance(layer, Blockwise) or layer.new_axes:
        return False
    function = getattr(layer.task, "func", None)
    is_ufunc = isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
    indices = {index for _, index in layer.indices if index is not None}
    known = is_ufunc or any(function is other for other in _ELEMENTWISE)
    return known and indices == {layer.output_indices}


def _scalar(value: Any) -> Any:
    in_numpy = isinstance(value, np.generic | np.ndarray) and value.ndim == 0
    _expect(not isinstance(value, np.ma.MaskedArray))
    _expect(in_numpy or value is None or isinstance(value, Number))
    return value


@dataclass(frozen=True)
class _Probe:
    """Stands in for a block, to learn which of the array's indices a task picks from it."""

    picks: tuple[Pick, ...]

    def __getitem__(self, key: tuple[Any, ...]) -> "_Probe":
        _expect(len(key) == sum(not isinstance(pick, int) for pick in self.picks))
        items = iter(key)
        return _Probe(
            tuple(p if isinstance(p, int) else _picked(p, next(items)) for p in self.picks)
        )


def _picked(indices: range | tuple[int, ...], item: Any) -> Pick:
    if isinstance(item, slice | int | np.integer):
        return indices[item]
    _expect(isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "iu")
    return tuple(indices[n] for n in item.tolist())


def _indexed(
    name: str, layer: Mapping[Any, Any], parent: str, source: Source, chunks: Chunks
) -> tuple[Source, Chunks]:
    """Runs the tasks along each axis on probes, and joins what they pick."""
    spans = Region.spans_of(chunks)

    def run(key: Any) -> Any:
        if isinstance(key, tuple) and key[0] == parent:
            return _Probe(tuple(axis[n] for axis, n in zip(spans, key[1:], strict=True)))
        try:
            return layer[key]({needed: run(needed) for needed in layer[key].dependencies})
        except Exception:  # Such as a task that concatenates.
            raise _UnknownError from None

    def picks_of(block: tuple[int, ...]) -> tuple[Pick, ...]:
        _expect(isinstance(probe := run((name, *block)), _Probe))
        return tuple(probe.picks)

    first = next((key[1:] for key in layer if isinstance(key, tuple) and key[0] == name), ())
    corner = (0,) * len(first)
    picks = list(picks_of(corner))
    kept = [axis for axis, pick in enumerate(picks) if not isinstance(pick, int)]
    _expect(kept and len(kept) == len(corner))
    sizes = []
    for n, axis in enumerate(kept):
        line = ((*corner[:n], i, *corner[n + 1 :]) for i in itertools.count())
        blocks = itertools.takewhile(lambda block: (name, *block) in layer, line)
        parts: list[Any] = [picks_of(block)[axis] for block in blocks]
        picks[axis] = pick = _joined(parts)
        # Or a region would read far more than its size.
        bounded = len(chunks[axis]) == 1 or reads_apart(source, axis, len(pick))
        _expect(isinstance(pick, range) or bounded)
        sizes.append(tuple(map(len, parts)))
    return Indexed.of(source, picks), tuple(sizes)


def _joined(parts: Sequence[Sequence[int]]) -> range | tuple[int, ...]:
    _expect(all(parts))
    first, last = parts[0][0], parts[-1][-1]
    run = range(first, last + 1) if first <= last else range(first, last - 1, -1)
    rest = run
    for part in parts:
        # Ranges compare without being spelt out, which matters along an axis of a slide.
        due, rest = rest[: len(part)], rest[len(part) :]
        if part != (due if isinstance(part, range) else tuple(due)):
            return tuple(itertools.chain(*parts))
    return run
