"""How a kernel's parameters are declared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_dtype, as_integer


@dataclass(frozen=True, init=False)
class Array:
    dtype: np.dtype[Any]
    reads: ClassVar[bool] = True
    writes: ClassVar[bool] = True

    def __init__(self, dtype: DTypeLike) -> None:
        object.__setattr__(self, "dtype", _dtype("an array's type", dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype})"


class ReadOnly(Array):
    """An array that the kernel takes as a pointer to const. It is never copied back.

    Parameters
    ----------
    dtype
        The type of its values, with its width, such as "float32".
    """

    writes = False


class WriteOnly(Array):
    """An array whose every value the kernel writes. It is never sent to the device.

    Parameters
    ----------
    dtype
        The type of its values, with its width, such as "float32".
    """

    reads = False


class ReadWrite(Array):
    """An array that the kernel changes in place.

    Parameters
    ----------
    dtype
        The type of its values, with its width, such as "float32".
    """


@dataclass(frozen=True, init=False)
class Length:
    """An integer that is filled in at each launch, from the shape of an array argument.

    Parameters
    ----------
    array
        The name of an array parameter.
    axis
        One of its axes. By default the length is that of all its values.
    dtype
        The parameter's type. A length that it cannot hold is an error.

    Examples
    --------
    >>> parameters = {"image": ReadWrite("float32"), "width": Length("image", 1)}
    """

    array: str
    axis: int | None
    dtype: np.dtype[Any]

    def __init__(self, array: str, axis: int | None = None, *, dtype: DTypeLike = "int32") -> None:
        object.__setattr__(self, "array", array)
        object.__setattr__(self, "axis", None if axis is None else as_integer("axis", axis))
        object.__setattr__(self, "dtype", _dtype("a length's type", dtype))
        if self.dtype.kind not in "iu":
            raise ArgumentError(f"a length must be of an integer type, not {self.dtype}")

    def of(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """The number that the kernel gets.

        Parameters
        ----------
        shapes
            The shapes of the array arguments, by name.
        """
        shape = shapes[self.array]
        if self.axis is None:
            return int(np.prod(shape))
        if not -len(shape) <= self.axis < len(shape):
            raise ArgumentError(f"{self.array} has the shape {shape}, with no axis {self.axis}")
        return shape[self.axis]


@dataclass(frozen=True)
class Scalar:
    dtype: np.dtype[Any]


Parameter = Array | Length | Scalar


def declare(parameters: Any) -> dict[str, Parameter]:
    if not isinstance(parameters, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() for name in parameters
    ):
        raise ArgumentError(
            "parameters must map each name, in the kernel's order, to ReadOnly(dtype), "
            f"WriteOnly(dtype), ReadWrite(dtype), Length(...) or a dtype, not {parameters!r}"
        )
    declared = {
        name: each if isinstance(each, Array | Length) else Scalar(_dtype(name, each))
        for name, each in parameters.items()
    }
    for each in declared.values():
        if isinstance(each, Length):
            require_array(each, declared)
    return declared


def arrays_among(parameters: Mapping[str, Parameter]) -> dict[str, Array]:
    return {name: each for name, each in parameters.items() if isinstance(each, Array)}


def require_array(length: Length, parameters: Mapping[str, Parameter]) -> None:
    if not isinstance(parameters.get(length.array), Array):
        raise ArgumentError(f"Length({length.array!r}) names no array among {list(parameters)}")


def element_of(dtype: np.dtype[Any]) -> tuple[str, int]:
    """The kind and the size of the C number that values of a dtype are made of."""
    if dtype.kind == "c":
        return "f", dtype.itemsize // 2
    return dtype.kind.replace("b", "u"), dtype.itemsize


def expectation(index: int, name: str, parameter: Parameter) -> str:
    """What to say if the source disagrees with a declaration."""
    kind = str(parameter.dtype)
    if isinstance(parameter, Array):
        kind = f"a pointer to {'non-const' if parameter.writes else 'const'} {kind}"
    return f"parameter {index + 1} ({name}) must be {kind}, as it is declared"


def _dtype(name: str, value: Any) -> np.dtype[Any]:
    # NumPy takes each of these for 64 bits, and C takes its namesakes for 32.
    if value is None or any(value is kind for kind in (int, float)) or _is_unsized(value):
        raise ArgumentError(f"{name} must give its width, as 'float32' does, not {value!r}")
    return as_dtype(name, value)


def _is_unsized(value: Any) -> bool:
    return isinstance(value, str) and value in ("int", "uint", "float")
