"""Finds the source behind a dask array, through indexing and through arithmetic with scalars.

This is the only module that looks inside dask's layers. `source_of` is an optimisation: where
it finds nothing, callers work on the array's blocks and get the same values. `files_behind` is a
safeguard, and sees only slides that are still layers of the graph.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import dask.array as da
import numpy as np
from dask.array import chunk
from dask.array.core import getter
from dask.blockwise import Blockwise, blockwise_token
from dask.task_spec import Alias, TaskRef

from gpuarrays.graph.source import Source
from gpuarrays.graph.views import Arithmetic, Call, Indexed, Pick, Result
from gpuarrays.model import Chunks

_LONGEST_CHAIN = 32
"""Halos add up along a chain. A loop that builds a longer one goes on by exchanging them."""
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
    return source if same and source.ndim and source.steps < _LONGEST_CHAIN else None


def source_for(array: da.Array, chunks: Chunks) -> Source | None:
    """The array's source, unless reading it in these chunks would decode strips many times."""
    if (source := source_of(array)) and chunks != array.chunks:
        for sizes, grain in zip(chunks, source.grain, strict=True):
            if len(sizes) > 1 and max(sizes) < grain:
                return None
    return source


def files_behind(array: da.Array) -> set[str]:
    """The paths of the slides that computing the array would read."""
    sources = map(_source_in, _layers(array).values())
    return {source.origin.file.path for source in sources if source}


def _layers(array: da.Array) -> Mapping[str, Any]:
    return getattr(array.dask, "layers", {})


def _source_in(layer: object) -> Source | None:
    if isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is getter:
        candidate = layer.indices[0][0]
        return candidate if isinstance(candidate, Source) else None
    return None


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
        """Every elementwise layer above one array. Two arrays would mean reading twice."""
        calls: list[Call] = []
        results: dict[str, Result] = {}

        def add(name: str) -> Result:
            if name in results:
                return results[name]
            layer = self._visit(name)
            if not _is_elementwise(layer):
                _expect(not results)
                return results.setdefault(name, Result(0))
            operands = {
                blockwise_token(n): _scalar(value) if index is None else add(value)
                for n, (value, index) in enumerate(layer.indices)
            }
            _expect(self.dependencies[name] <= results.keys())
            _expect(all(isinstance(item, TaskRef) for item in layer.task.args))
            arguments = tuple(operands[item.key] for item in layer.task.args)
            calls.append(Call(layer.task.func, arguments, layer.task.kwargs))
            return results.setdefault(name, Result(len(calls)))

        add(last)
        source, chunks = self.find(next(iter(results)))
        return Arithmetic.of(source, calls), chunks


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
    _expect(in_numpy or value is None or isinstance(value, Number))
    return value


def _indexed(
    name: str, layer: Mapping[Any, Any], parent: str, source: Source, chunks: Chunks
) -> tuple[Source, Chunks]:
    """Reads each axis's index off the tasks along that axis."""
    spans = [list(map(range, e, e[1:])) for e in ([0, *itertools.accumulate(n)] for n in chunks)]

    def indices(block: tuple[int, ...]) -> list[Any]:
        """For each axis of the parent, which of its indices a block of the result holds."""
        (read, *position), key = _getitem(layer, layer.get((name, *block)), source.ndim)
        _expect(read == parent and len(key) == source.ndim)
        return [_picked(axis[n], item) for axis, n, item in zip(spans, position, key, strict=True)]

    first = next((key[1:] for key in layer if isinstance(key, tuple) and key[0] == name), ())
    corner = (0,) * len(first)
    picks = indices(corner)
    kept = [axis for axis, pick in enumerate(picks) if not isinstance(pick, int)]
    _expect(kept and len(kept) == len(corner))
    sizes = []
    for n, axis in enumerate(kept):
        line = ((*corner[:n], i, *corner[n + 1 :]) for i in itertools.count())
        blocks = itertools.takewhile(lambda block: (name, *block) in layer, line)
        parts = [indices(block)[axis] for block in blocks]
        picks[axis] = _joined(parts, one_chunk=len(chunks[axis]) == 1)
        sizes.append(tuple(map(len, parts)))
    _expect(len(kept) == source.ndim or not any(isinstance(pick, tuple) for pick in picks))
    return Indexed.of(source, picks), tuple(sizes)


def _getitem(layer: Mapping[Any, Any], task: Any, ndim: int) -> tuple[Any, tuple[Any, ...]]:
    """The key of the block that a task reads, and its index into that block."""
    if isinstance(task, Alias):
        return task.target, (slice(None),) * ndim
    function = getattr(getattr(task, "func", None), "__name__", None)
    _expect(function in ("getitem", "_getitem") and isinstance(task.args[0], TaskRef))
    block, key = task.args
    if function == "_getitem":  # A list of indices is a node of its own.
        _, key = getattr(layer.get(key.key), "value", (None, None))
    _expect(isinstance(key, tuple))
    return block.key, key


def _picked(span: range, item: Any) -> Pick:
    if isinstance(item, slice | int | np.integer):
        return span[item]
    _expect(isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "iu")
    return tuple(span[n] for n in item.tolist())


def _joined(parts: Sequence[Any], one_chunk: bool) -> Pick:
    """Skipping indices makes a region read more than its size, so it has to stay in one chunk."""
    _expect(all(parts))
    if one_chunk and len(parts) == 1:
        pick: Pick = parts[0]
        return pick
    _expect(all(isinstance(part, range) and part.step == parts[0].step for part in parts))
    _expect(abs(step := parts[0].step) == 1)
    _expect(all(before[-1] + step == after[0] for before, after in itertools.pairwise(parts)))
    return range(parts[0][0], parts[-1][-1] + step, step)
