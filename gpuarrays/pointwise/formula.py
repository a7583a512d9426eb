"""An array that notes down what NumPy's functions do to it, and computes nothing until it must."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from gpuarrays.model import Block, along
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.pointwise import passes, terms
from gpuarrays.pointwise.terms import BOOL, NoKernelError, Term
from gpuarrays.runtime.arrays import cast, device_of, is_compact, module_of
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.runtime.memory import ROOM_FOR_COPIES, reserve

_MOST_FIELDS, _MOST_STEPS = 400, 600
"""A kernel's parameter holds 512 fields, and a longer formula would be slow to compile."""
_ROOM_FOR_RESULT = 64
"""The bytes for each value of a large reduction: dask goes on to make several copies as doubles."""


@dataclass(frozen=True, eq=False)
class Formula(NDArrayOperatorsMixin):
    """It is never empty. What it cannot note down, it passes on to the library of its inputs."""

    shape: tuple[int, ...]
    parts: Sequence[Term]
    axis: int | None = None
    """If it is set, there is a part for each index of it. Their inputs lack this axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def astype(self, dtype: DTypeLike, **options: Any) -> Any:
        return _attempt(_astype, lambda x, *a, **k: x.astype(*a, **k), (self, dtype), options)

    def transpose(self, axes: Sequence[int]) -> "Formula":
        order = normalize_axis_tuple(axes, self.ndim)
        shape = tuple(self.shape[n] for n in order)
        if self.axis is None:
            return Formula(shape, self._viewed(lambda array: array.transpose(order)))
        rest = [n - (n > self.axis) for n in order if n != self.axis]
        parts = self.parts if rest == sorted(rest) else self._viewed(lambda a: a.transpose(rest))
        return Formula(shape, parts, order.index(self.axis))

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(self.shape[0]))

    def __getitem__(self, key: Any) -> Any:
        items = list(key) if isinstance(key, tuple) else [key]
        is_basic = all(item is None or type(item) in (int, slice) for item in items)
        if not is_basic or 0 in (shape := np.broadcast_to(0, self.shape)[key].shape):
            return evaluated(self)[key]
        items += [slice(None)] * (self.ndim + items.count(None) - len(items))
        picked, axis = self, None
        if self.axis is not None:
            at = [n for n, item in enumerate(items) if item is not None][self.axis]
            chosen = self.parts[items.pop(at)]
            if not isinstance(chosen, Term):
                axis = sum(type(item) is not int for item in items[:at])
            picked = replace(self, parts=[chosen] if isinstance(chosen, Term) else chosen)
        whole = _without(self.shape, self.axis)
        if _without(shape, axis) == whole and all(
            type(item) is slice and item.step in (None, 1) for item in items
        ):
            return Formula(shape, picked.parts, axis)
        return Formula(shape, picked._viewed(lambda array: array[*items, ...]), axis)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Any, **options: Any) -> Any:
        is_plain = method == "__call__" and ufunc.nout == 1
        note = partial(_combined, partial(terms.call, ufunc)) if is_plain else None
        return _attempt(note, getattr(ufunc, method), values, options)

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        return _attempt(_FUNCTIONS.get(function), function, values, options)

    def _viewed(self, view: Callable[[Block], Block]) -> list[Term]:
        shape, xp = _without(self.shape, self.axis), module_of(stored(self))
        return terms.with_inputs(self.parts, lambda array: view(xp.broadcast_to(array, shape)))


def deferred(block: Any) -> Any:
    """A block as a formula, if the kernels take it. Otherwise it is returned as it is."""
    is_plain = type(block) is np.ndarray or not isinstance(block, Formula | np.generic | np.ndarray)
    if is_plain and Kernel.takes(block) and block.size and terms.is_held(block.dtype):
        return Formula(block.shape, [Term("input", block.dtype, value=block)])
    return block


def stand_in(dtype: np.dtype[Any]) -> Formula:
    """A formula on the host, to learn whether some steps can be noted down."""
    return Formula((1,), [Term("input", dtype, value=np.ones(1, dtype))])


def stored(value: Any) -> Any:
    """One of a formula's inputs, which tells where it lives. An array is returned as it is."""
    if not isinstance(value, Formula):
        return value
    return next(term.value for term in terms.steps_of(value.parts[:1]) if term.name == "input")


def evaluated(value: Any) -> Any:
    """A formula as an array that holds no spare memory. Anything else is returned as it is."""
    if not isinstance(value, Formula):
        return value
    if value.axis is None and value.parts[0].name == "input" and is_compact(view := stored(value)):
        return view
    out = module_of(stored(value)).empty(value.shape, value.dtype)
    keys = [()] if value.axis is None else [along(value.axis, n) for n in range(len(value.parts))]
    passes.evaluate(value.parts, [out[*key, ...] for key in keys])
    return out


def rounded(value: Any, dtype: np.dtype[Any]) -> Any:
    """As `cast`, for floats that may be a formula."""
    if isinstance(value, Formula) and terms.is_held(dtype) and dtype != BOOL:
        return replace(value, parts=[Term("rounded", dtype, part) for part in value.parts])
    return cast(evaluated(value), dtype)


def _attempt(note: Any, function: Callable[..., Any], values: Sequence[Any], options: Any) -> Any:
    """`note` stands in for `function`, unless it refuses the arguments or has no such ones.

    Otherwise the formulas are stored, which the read that made them has not planned for.
    """
    if note:
        try:
            return note(*values, **options)
        except NoKernelError:
            pass
        except TypeError:
            if _takes(note, values, options):
                raise
    given = ([*map(evaluated, v)] if isinstance(v, list) else evaluated(v) for v in values)
    sizes = [v.size for v in values if isinstance(v, Formula) and Kernel.takes(stored(v))]
    with reserve("cuda", ROOM_FOR_COPIES * max(sizes), first=True) if sizes else nullcontext():
        return function(*given, **options)


def _takes(function: Callable[..., Any], values: Sequence[Any], options: Any) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(function).bind(*values, **options))
    return False


def _combined(step: Callable[..., Term], *values: Any) -> Formula:
    """Broadcasts formulas, arrays and numbers, and makes a term of theirs for each part."""
    device = device_of(stored(next(each for each in values if isinstance(each, Formula))))
    operands = [_operand(each, device) for each in values]
    formulas = [each for each in operands if isinstance(each, Formula)]
    shapes = {each.shape for each in formulas}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop()
    split = {each.axis - each.ndim for each in formulas if each.axis is not None}
    if not split:
        return _checked(shape, [step(*(_part(each, None, 0) for each in operands))], None)
    if len(split) > 1 or shape[axis := split.pop()] > MOST_SAMPLES:
        raise NoKernelError
    parts = [step(*(_part(each, axis, n) for each in operands)) for n in range(shape[axis])]
    return _checked(shape, parts, axis + len(shape))


def _operand(value: Any, device: str) -> Any:
    if isinstance(value, Formula | int | float | np.generic):
        return value
    if type(value) is np.ndarray and not value.ndim:
        return value[()]
    if type(value).__name__ == "ndarray" and device_of(value) == device and value.size:
        return Formula(value.shape, [Term("input", value.dtype, value=value)])
    raise NoKernelError


def _part(operand: Any, axis: int | None, n: int) -> Any:
    """`axis` counts from the end."""
    if not isinstance(operand, Formula):
        return operand
    if axis is None or operand.ndim < -axis:
        return operand.parts[0]
    n %= operand.shape[axis]
    return (
        operand[along(axis + operand.ndim, n)].parts[0]
        if operand.axis is None
        else operand.parts[n]
    )


def _checked(shape: tuple[int, ...], parts: Sequence[Term], axis: int | None) -> Formula:
    steps = terms.steps_of(parts)
    if len(steps) > _MOST_STEPS or sum(steps.values()) > _MOST_FIELDS:
        raise NoKernelError
    return Formula(shape, parts, axis)


def _without(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return tuple(length for n, length in enumerate(shape) if n != axis)


def _astype(value: Formula, dtype: DTypeLike) -> Formula:
    return _combined(partial(terms.astype, dtype=np.dtype(dtype)), value)


def _clip(value: Any, low: Any, high: Any, /) -> Formula:
    def step(value: Any, low: Any, high: Any) -> Term:
        value = terms.call(np.maximum, value, low) if has_low else value
        return terms.call(np.minimum, value, high) if has_high else value

    has_low, has_high = low is not None, high is not None
    return _combined(step, value, low if has_low else 0, high if has_high else 0)


def _stack(values: Sequence[Any]) -> Formula:
    kinds = {(type(each), each.shape, each.dtype, getattr(each, "axis", 0)) for each in values}
    if kinds != {(Formula, values[0].shape, values[0].dtype, None)}:
        raise NoKernelError
    return _checked((len(values), *values[0].shape), [each.parts[0] for each in values], 0)


def _reduce(
    ufunc: np.ufunc, value: Formula, axis: Any, keepdims: bool, dtype: np.dtype[Any]
) -> Block:
    axes = normalize_axis_tuple(range(value.ndim) if axis is None else axis, value.ndim)
    if not terms.is_held(dtype):
        raise NoKernelError
    others = [n for n in range(value.ndim) if n != value.axis]
    kept = [at for at, n in enumerate(others) if n not in axes]
    shape, joins = _without(value.shape, value.axis), value.axis in (None, *axes)
    ones = [1 if n in axes else length for n, length in enumerate(value.shape)]
    room = _ROOM_FOR_RESULT * math.prod(ones)
    with reserve("cuda", room, first=True) if room > value.size else nullcontext():
        out = passes.reduce(ufunc, value.parts, shape, kept, dtype, joins_parts=joins)
    if value.axis is not None and not joins:
        out = module_of(out).moveaxis(out, -1, value.axis - sum(n < value.axis for n in axes))
    return out.reshape(ones) if keepdims else out


def _sum(value: Formula, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Block:
    dtype = np.zeros(1, value.dtype).sum().dtype if dtype is None else np.dtype(dtype)
    if dtype == BOOL:
        raise NoKernelError
    # Narrow integers are added up exactly, whatever the result's dtype.
    is_narrow = value.dtype.kind in "biu" and value.dtype.itemsize <= 2
    return _reduce(np.add, value if is_narrow else _astype(value, dtype), axis, keepdims, dtype)


def _nansum(value: Any, **options: Any) -> Any:
    zero = value.dtype.type(0)
    return np.sum(np.where(np.isnan(value), zero, value), **options)


def _extreme(
    ufunc: np.ufunc, dtype: Any, value: Formula, *, axis: Any = None, keepdims: bool = False
) -> Block:
    value = _astype(value, dtype or value.dtype)
    return _reduce(ufunc, value, axis, keepdims, value.dtype)


_FUNCTIONS: dict[Any, Any] = {
    np.where: lambda condition, yes, no, /: _combined(terms.where, condition, yes, no),
    np.clip: _clip,
    np.stack: _stack,
    np.transpose: Formula.transpose,
    np.sum: _sum,
    np.nansum: _nansum,
    np.min: partial(_extreme, np.minimum, None),
    np.max: partial(_extreme, np.maximum, None),
    np.nanmin: partial(_extreme, np.fmin, None),
    np.nanmax: partial(_extreme, np.fmax, None),
    np.all: partial(_extreme, np.minimum, bool),
    np.any: partial(_extreme, np.maximum, bool),
}
