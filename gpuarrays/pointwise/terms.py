"""The steps of a formula, with NumPy's rules for their dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuarrays.model import Block
from gpuarrays.runtime.kernel import Kernel

BOOL = np.dtype(bool)

_OF_FLOATS = """
    divide power sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan tanh arctan2 hypot
    floor ceil rint trunc
"""
_OF_NUMBERS = """
    add subtract multiply negative absolute square minimum maximum fmin fmax isnan isfinite
    less less_equal greater greater_equal equal not_equal
"""
_OF_INTEGERS = "bitwise_and bitwise_or bitwise_xor invert"
KINDS = (
    dict.fromkeys(_OF_FLOATS.split(), "f")
    | dict.fromkeys(_OF_NUMBERS.split(), "biuf")
    | dict.fromkeys(_OF_INTEGERS.split(), "biu")
)
"""The ufuncs that ``ufuncs.cuh`` has, and the kinds of dtype that each takes."""

_LOGICAL = {
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "logical_not": "invert",
}
_ON_BOOLS = {"add": "bitwise_or", "invert": "logical_not"}
"""Kernels hold a boolean as a byte, on which the other ufuncs do the right thing."""
_INPUT_FIELDS = 8
"""Its address, and its stride along each axis."""


class NoKernelError(Exception):
    """A formula cannot hold this step, so the array library has to take it."""


class Term:
    """An "input" or a "constant", which have a value, or else a function of other terms."""

    __slots__ = ("dtype", "earlier", "name", "operands", "value")

    def __init__(
        self, name: str, dtype: np.dtype[Any], *operands: "Term", value: Any = None
    ) -> None:
        if not is_held(dtype):
            raise NoKernelError
        self.name, self.dtype, self.operands, self.value = name, dtype, operands, value
        self.earlier = steps_of(operands)

    @property
    def fields(self) -> int:
        """About how much of a kernel's parameter it takes."""
        return {"input": _INPUT_FIELDS, "constant": 1}.get(self.name, 0)


def is_held(dtype: np.dtype[Any]) -> bool:
    return dtype == BOOL or Kernel.stores(dtype)


def steps_of(terms: Sequence[Term]) -> dict[Term, int]:
    """These terms and all that they use, each after its operands, with their `fields`."""
    steps: dict[Term, int] = {}
    for term in terms:
        steps |= term.earlier
        steps[term] = term.fields
    return steps


def with_inputs(terms: Sequence[Term], change: Callable[[Block], Block]) -> list[Term]:
    """The same functions of other views of their inputs."""
    new: dict[Term, Term] = {}
    for term in steps_of(terms):
        value = change(term.value) if term.name == "input" else term.value
        new[term] = Term(term.name, term.dtype, *map(new.__getitem__, term.operands), value=value)
    return [new[term] for term in terms]


def astype(value: Any, dtype: np.dtype[Any]) -> Term:
    """Of a term or a number."""
    if not isinstance(value, Term):
        try:
            return Term("constant", dtype, value=dtype.type(value))
        except (OverflowError, TypeError):
            raise NoKernelError from None
    if value.dtype == dtype:
        return value
    return call(np.not_equal, value, 0) if dtype == BOOL else Term("astype", dtype, value)


def call(ufunc: np.ufunc, *values: Any) -> Term:
    name = ufunc.__name__
    if name in _LOGICAL:
        return call(getattr(np, _LOGICAL[name]), *(astype(value, BOOL) for value in values))
    if name == "power" and type(values[1]) is int and values[1] == 2 and values[0].dtype != BOOL:
        return call(np.square, values[0])
    given = (BOOL if type(v) is bool else getattr(v, "dtype", type(v)) for v in values)
    try:
        *loop, result = ufunc.resolve_dtypes((*given, None))
    except TypeError:
        raise NoKernelError from None
    if np.dtype(object) in loop:  # NumPy compares with a Python integer of any size.
        loop = [value.dtype for value in values if isinstance(value, Term)][:1] * 2
    if loop[0].kind not in KINDS.get(name, "") or loop[0] != loop[-1]:
        raise NoKernelError
    if name == "power" and isinstance(values[1], float) and values[1] == 0.5:
        return Term("sqrt", result, astype(values[0], result))
    name = _ON_BOOLS.get(name, name) if loop[0] == BOOL else name
    return Term(name, result, *map(astype, values, loop))


def where(condition: Any, yes: Any, no: Any) -> Term:
    dtype = np.result_type(*(getattr(each, "dtype", each) for each in (yes, no)))
    return Term("where", dtype, astype(condition, BOOL), astype(yes, dtype), astype(no, dtype))
