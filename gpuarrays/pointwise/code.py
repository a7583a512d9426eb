"""Turns terms into C++, and their arrays and numbers into the struct of ``formula.cuh``.

The code depends on the steps and their dtypes alone, so another size or threshold compiles nothing.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuarrays.model import Block
from gpuarrays.pointwise.terms import Term, steps_of
from gpuarrays.runtime.arrays import address_of, computable
from gpuarrays.runtime.kernel import Kernel, c_type, word_of

_MOST_BATCH, _UNROLLED_STEPS = 16, 64
"""A thread takes several values at once, to hide the latency of memory, if the code stays short."""


class Axis(NamedTuple):
    length: int
    strides: list[int]
    """Of each array, in bytes."""

    @property
    def pitch(self) -> float:
        """How far apart its neighbours lie, in the array where they are farthest."""
        return max(map(abs, self.strides)) if self.length > 1 else math.inf


class Code:
    def __init__(
        self,
        parts: Sequence[Term],
        shape: Sequence[int],
        outer: Sequence[int] = (),
        *,
        outputs: Sequence[Block] = (),
        last_constant: Any = 0,
    ) -> None:
        """A kernel counts the places along the `outer` axes in C order, and the rest in any."""
        self.dtype, self._parts = computable(parts[0].dtype), len(parts)
        self.arrays: list[Block] = []
        self._constants: list[Any] = []
        self._lines: list[str] = []
        self._write(parts)
        self.batch = max(1, min(_MOST_BATCH, _UNROLLED_STEPS // len(self._lines)))
        self.arrays += outputs
        self._constants.append(self.dtype.type(last_constant))
        strides = zip(*(_strides(array, len(shape)) for array in self.arrays), strict=True)
        axes = [Axis(length, list(each)) for length, each in zip(shape, strides, strict=True)]
        inner = [axis for n, axis in enumerate(axes) if n not in outer]
        self.outer = self._merged([axes[n] for n in outer])
        self.inner = self._merged(sorted(inner, key=lambda axis: -axis.pitch))

    def kernel(self, path: Path, name: str, *types: np.dtype[Any], **macros: str) -> Kernel:
        counts = map(len, (self.arrays, self._constants, self.outer, self.inner))
        text = "constexpr int ARRAYS = {}, CONSTANTS = {}, OUTER = {}, INNER = {}".format(*counts)
        text += f", PARTS = {self._parts}, BATCH = {self.batch};\n"
        macros["STEPS"] = " \\\n  ".join(self._lines)
        text += "".join(f"#define {macro} {body}\n" for macro, body in macros.items())
        return Kernel(path, name, types, text)

    @property
    def fields(self) -> list[Any]:
        axes = (*self.outer, *self.inner)
        fields = [n for a in axes for n in (a.length, (2**64 - 1) // max(a.length, 2), *a.strides)]
        return [*fields, *self.arrays, *self.constants]

    @property
    def constants(self) -> list[int]:
        return [word_of(each, each.dtype) for each in self._constants]

    def _write(self, parts: Sequence[Term]) -> None:
        names: dict[Term, str] = {}
        known: dict[object, str] = {}
        for term in steps_of(parts):
            operands, value = ", ".join(names[each] for each in term.operands), term.value
            same: object = operands or id(value)
            if term.name == "input":
                same = address_of(value), value.shape, value.strides
            if (key := (term.name, term.dtype, same)) not in known:
                known[key], kind = f"v{len(known)}", c_type(computable(term.dtype))
                self._lines.append(
                    f"const {kind} {known[key]} = {self._call(term, kind, operands)};"
                )
            names[term] = known[key]
        self._lines.append(f"return {{{', '.join(names[part] for part in parts)}}};")

    def _call(self, term: Term, kind: str, operands: str) -> str:
        if term.name == "input":
            self.arrays.append(term.value)
            return f"array<{kind}>({len(self.arrays) - 1}, place)"
        if term.name == "constant":
            self._constants.append(term.value)
            return f"constant<{kind}>({len(self._constants) - 1})"
        return f"np::{term.name}{f'<{kind}>' * (term.name in ('astype', 'rounded'))}({operands})"

    def _merged(self, axes: Sequence[Axis]) -> list[Axis]:
        """As few axes as reach the same places in the same order."""
        merged: list[Axis] = []
        for length, strides in (axis for axis in axes if axis.length > 1):
            if merged and merged[-1].strides == [length * stride for stride in strides]:
                merged[-1] = Axis(merged[-1].length * length, strides)
            else:
                merged.append(Axis(length, strides))
        return merged or [Axis(1, [0] * len(self.arrays))]


def _strides(array: Block, ndim: int) -> list[int]:
    """Once it is broadcast."""
    pairs = zip(array.shape, array.strides, strict=True)
    return [0] * (ndim - array.ndim) + [stride if length > 1 else 0 for length, stride in pairs]
