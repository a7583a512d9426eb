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

from gpuarrays.model import Block
from gpuarrays.pointwise import Formula, stored
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.memory import whole_task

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


class _ExposedError(Exception):
    """Other code would get the block, or something made from it."""


def is_elementwise(task: object) -> bool:
    # dask wraps the function if an operand is a lazy scalar.
    keywords = getattr(task, "kwargs", {})
    function = keywords.get("enforce_dtype_function", getattr(task, "func", None))
    is_ufunc = isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
    return is_ufunc or any(function is other for other in _ELEMENTWISE)


def is_only_reduced() -> bool:
    """Whether the caller's result goes into dask's reductions alone, by way of point-wise steps."""
    tasks = [arguments["self"] for arguments in _running_tasks()]
    with suppress(_ExposedError):
        for inner, outer in pairwise(tasks):
            if not (_is_fused(outer) and outer.args[0].get(inner.key) is inner):
                break
            if not _reaches_result(outer, {inner.key}):
                return True
    return False


def keep_reservations() -> None:
    """Make what this thread reserves from now on last until the caller's task ends.

    A worker does so for every task. dask's threads have no hook for that, so the scope is left
    among the values of the task's steps, which are dropped at its end.
    """

    def scope() -> Iterator[None]:
        with whole_task():
            yield

    _running_tasks()[-2]["values"][scope] = entered = scope()
    next(entered)


def _running_tasks() -> list[dict[str, Any]]:
    """The arguments of each task round our caller's caller, while only dask lies in between."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe(3)):
        if frame.f_code is Task.__call__.__code__:
            found.append(frame.f_locals)
        elif not (frame.f_code is getter.__code__ or frame.f_globals is Task.__call__.__globals__):
            break
    return found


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
