"""What surrounds the function of each task that may touch a file or the GPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpuarrays._util.process import current_worker, name_of
from gpuarrays.errors import FileChangedError, GPUArraysError, OpenError
from gpuarrays.runtime.memory import device_budget, explain_if_full, is_out_of_memory, reserve
from gpuarrays.workers.context_loss import watched
from gpuarrays.workers.install import equip

P = ParamSpec("P")
R = TypeVar("R")

_inside = threading.local()


class Portable:
    """A base for objects that travel to workers inside dask's own tasks."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        equip()  # A worker gets here before it runs the task, of which this may be a small part.
        vars(self).update(state)


def task(function: Callable[P, R]) -> Callable[P, R]:
    """Equip the worker, try again if the GPU is full, and name the worker in its errors."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if getattr(_inside, "task", False):  # A try from here would not be alone.
            return function(*args, **kwargs)
        equip()
        _inside.task = True
        try:
            with watched():
                return _with_room(functools.partial(function, *args, **kwargs))
        except GPUArraysError as error:
            if isinstance(error, OSError | RuntimeError | MemoryError):
                _name_the_worker(error)
            raise
        finally:
            _inside.task = False

    return run


def _with_room(call: Callable[[], R]) -> R:
    """A second try runs alone, with all that the worker holds spilled."""
    try:
        return call()
    except MemoryError as error:
        if not is_out_of_memory(error):
            raise
    with reserve("cuda", device_budget()):
        return explain_if_full(call)


def _name_the_worker(error: Exception) -> None:
    if not (worker := current_worker()):
        return
    name = name_of(worker)
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{name}: {error.strerror}"
        error.args = error.errno, error.strerror
    else:
        error.args = (f"{name}: {error}",)
    if isinstance(error, OpenError | FileChangedError):
        error.add_note("Every worker has to see the same file, at the same path, as the client.")
