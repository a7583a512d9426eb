"""Learns what dask will do with a block, later in the task that is making it.

CuPy reduces a block to a few values on one thread block, and stores every point-wise step. A
`Formula` does both far better, but other code must only ever see plain arrays. dask fuses the steps
that follow a read into one task, so that task tells whether any other code gets the block. dask has
no hook that shows it, short of replacing its optimiser for everyone, so it is found on the stack.
This is an optimisation: if anything is not as expected, the block stays a plain array.
"""

import operator
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from dask.array import chunk, reductions
from dask.array.core import getter
from dask.array.dispatch import numel_lookup
from dask.task_spec import Alias, Task

from gpuarrays.model import Block, Device
from gpuarrays.pointwise import Formula, stored
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.memory import whole_task
from gpuarrays.workers.local import current_worker

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs lt le gt ge eq ne and_ or_ xor"
_ELEMENTWISE = (
    *(getattr(operator, name) for name in f"{_OPERATORS} invert lshift rshift".split()),
    *(chunk.astype, np.clip, np.imag, np.nan_to_num, np.real, np.round, np.where),
)
_VIEWS = (chunk.getitem, np.transpose)
_PER_BLOCK = "chunk_min chunk_max _nanmin_skip _nanmax_skip mean_chunk moment_chunk"
_REDUCTIONS = (
    *(np.sum, np.nansum, np.any, np.all),
    *(getattr(reductions, name) for name in _PER_BLOCK.split() if hasattr(reductions, name)),
)
_TASK_SPEC, _TASK_AND_VALUES = Task.__call__.__globals__, operator.itemgetter("self", "values")


class _ExposedError(Exception):
    """Other code would get the block, or something made from it."""


def is_elementwise(task: object) -> bool:
    # dask wraps the function if an operand is a lazy scalar.
    keywords = getattr(task, "kwargs", {})
    function = keywords.get("enforce_dtype_function", getattr(task, "func", None))
    is_ufunc = isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
    return is_ufunc or any(function is other for other in _ELEMENTWISE)


class Consumers:
    """Those of the block that the caller is about to make. On the host, none are sought."""

    def __init__(self, device: Device = "cuda") -> None:
        self._calls: list[tuple[Task, Any]] = []
        """Each task round the caller, with its values, while only dask lies in between."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)) if device == "cuda" else ():
            if frame.f_code is Task.__call__.__code__:
                self._calls.append(_TASK_AND_VALUES(frame.f_locals))
            elif frame.f_code is not getter.__code__ and frame.f_globals is not _TASK_SPEC:
                break
        self.only_reduce = self._only_reduce()
        """Whether the block goes into dask's reductions alone, by way of point-wise steps."""
        self.are_unplanned = bool(self._calls) and not (self.only_reduce or current_worker())
        """Whether it goes to code whose memory nothing counts."""

    @property
    def hold_blocks(self) -> bool:
        """Whether earlier steps of the task have made some."""
        made = (value for _, values in self._calls[:-1] for value in values.values())
        return any(hasattr(value, "nbytes") for value in made)

    def keep_reservations(self) -> None:
        """Make what this thread reserves from now on last until the task ends.

        A worker does so for every task. dask's threads have no hook for that, so the scope is left
        among the values of the task's steps, which are dropped at its end.
        """

        def scope() -> Iterator[None]:
            with whole_task():
                yield

        self._calls[-2][1][scope] = entered = scope()
        next(entered)

    def _only_reduce(self) -> bool:
        with suppress(_ExposedError):
            for (inner, _), (outer, _) in pairwise(self._calls):
                if not (_is_fused(outer) and outer.args[0].get(inner.key) is inner):
                    break
                if not _reaches_result(outer, {inner.key}):
                    return True
        return False


def _is_fused(task: object) -> bool:
    """Its arguments are then its own tasks, its result's key, its inputs' keys, and its inputs."""
    return getattr(getattr(task, "func", None), "__name__", "") == "_execute_subgraph"


def _reaches_result(fused: Task, keys: set[Any]) -> bool:
    """Whether the result would be a formula, if the values of these keys were."""
    tasks, result = fused.args[:2]
    waiting = list(keys)
    while waiting:
        key = waiting.pop()
        for user in tasks.values():
            if key in user.dependencies and _passes_on(user, key) and user.key not in keys:
                keys.add(user.key)
                waiting.append(user.key)
    return result in keys


def _passes_on(task: Any, key: Any) -> bool:
    if _is_fused(task):
        pairs = zip(task.args[2], task.args[3:], strict=True)
        return _reaches_result(task, {own for own, given in pairs if given.key == key})
    arguments = (*getattr(task, "args", ()), *getattr(task, "kwargs", {}).values())
    if any(isinstance(each, Task) and key in each.dependencies for each in arguments):
        raise _ExposedError  # A list of blocks, or another call, lies in between.
    function = getattr(task, "func", None)
    if isinstance(task, Alias) or is_elementwise(task) or any(function is view for view in _VIEWS):
        return True
    while isinstance(function, partial):
        function = function.func
    if any(function is reduction for reduction in _REDUCTIONS):
        return False
    raise _ExposedError


def _numel(value: Formula, **options: Any) -> Block:
    """dask wants the counts for a mean in the same kind of array as its sums."""
    xp, counts = module_of(stored(value)), numel_lookup(np.broadcast_to(0, value.shape), **options)
    return xp.broadcast_to(xp.full((), counts.flat[0], counts.dtype), counts.shape)


numel_lookup.register(Formula, _numel)
