"""What surrounds the function of each task that may touch a file or the GPU.

A task carries its client's settings, so that clients can share a cluster. They are added when a
client pickles a graph to send it, kept when the scheduler passes a task on, and left out of every
other pickle. So neither dask's tokens nor the digests of `graph.provenance` depend on them.
"""

import functools
import inspect
import pkgutil
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar

from gpuarrays._util.settings import Settings, changed_settings, overriding
from gpuarrays.errors import FileChangedError, GPUArraysError, OpenError
from gpuarrays.runtime.memory import device_budget, explain_if_full, is_out_of_memory, reserve
from gpuarrays.workers.context_loss import watching_context
from gpuarrays.workers.install import install, install_while_unpickling
from gpuarrays.workers.local import current_worker, name_of

P = ParamSpec("P")
R = TypeVar("R")

_PICKLERS = (__name__, "pickle", "cloudpickle")

_inside = threading.local()


class Portable:
    """A base for objects that travel inside dask's own tasks, which call their `task` methods."""

    _client_settings: Settings | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if (settings := _settings_to_send(state.pop("_client_settings", None))) is not None:
            state["_client_settings"] = settings
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker gets here before it runs the task, of which this may be a small part.
        install_while_unpickling()
        vars(self).update(state)


def task(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function or a method that tasks call. It is pickled by its name.

    It then runs with its client's settings, on a worker that can hold CuPy blocks. It is tried
    again if the GPU is full, and its errors name the worker.
    """
    return _TaskFunction(function)


class _TaskFunction:
    """It is not a closure, because a function cannot choose how it is pickled."""

    def __init__(self, function: Callable[..., Any], settings: Settings | None = None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._settings = function, settings

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        name = f"{self._function.__module__}:{self._function.__qualname__}"
        return _load_task, (name, _settings_to_send(self._settings))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        settings = self._settings
        if settings is None and args and isinstance(args[0], Portable):
            settings = args[0]._client_settings
        with nullcontext() if settings is None else overriding(settings):
            return _run(functools.partial(self._function, *args, **kwargs))


def _load_task(name: str, settings: Settings | None) -> _TaskFunction:
    return _TaskFunction(pkgutil.resolve_name(name)._function, settings)


def _settings_to_send(carried: Settings | None) -> Settings | None:
    """What the pickle that is being made should hold. Only the call stack tells who makes it."""
    is_sent = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("distributed.protocol."):
            is_sent = True
        elif not module.startswith(_PICKLERS):
            if is_sent and module == "distributed.client":
                return changed_settings()
            break
    return carried if is_sent else None


def _run(call: Callable[[], R]) -> R:
    if getattr(_inside, "task", False):  # A second try from here would not be alone.
        return call()
    install()
    _inside.task = True
    try:
        with watching_context():
            return _with_room(call)
    except GPUArraysError as error:
        if isinstance(error, OSError | RuntimeError | MemoryError):
            _name_the_worker(error)
        raise
    finally:
        _inside.task = False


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
