"""Measurements run in processes of their own, so that no library disturbs another."""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness.records import Figure
from benchmarks.harness.timing import Result, UnavailableError
from gpuarrays.runtime.gpus import why_no_gpu


class FailedError(Exception):
    """A measurement raised, crashed or hung."""


def attempt(figure: Figure, measure: Callable[[], Result], tolerance: float = 0) -> Figure:
    """The figure with its value, or with why it has none. Only gpuarrays has to be right."""
    ours = figure.role == "ours"
    try:
        result = measure()
    except (ImportError, UnavailableError) as reason:
        return replace(figure, note="not run", reason=str(reason))
    except Exception as error:
        return replace(figure, note="failed", reason=repr(error), failed=ours)
    wrong = ours and (result.failed or not result.difference <= tolerance)
    note = figure.note or result.note
    return replace(
        figure, value=result.value, difference=result.difference, note=note, failed=wrong
    )


def leave_gpu_memory() -> None:
    """For the process that is timed next."""
    if not why_no_gpu():
        import cupy

        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a new process, which inherits no caches, threads or CUDA state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Process:
    """One library's process, kept from one measurement to the next: starting one takes seconds.

    After a failure it is replaced, since its CUDA context may be lost.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._start()

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._process.is_alive():
            self._start()
        try:
            self._pipe.send((function, arguments))
            answered = self._pipe.poll(self._patience)
            result = (
                self._pipe.recv() if answered else FailedError(f"no answer in {self._patience:g} s")
            )
        except (EOFError, OSError):
            result = FailedError("its process died")
        if isinstance(result, FailedError):
            self.close()
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()


def _serve(pipe: Connection) -> None:
    os.setsid()  # So that the processes that a peer forks end with it.
    os.register_at_fork(after_in_child=pipe.close)
    with suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                result = function(*arguments)
            except (ImportError, UnavailableError) as reason:
                result = UnavailableError(str(reason))
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                result = FailedError(repr(error))
            pipe.send(result)
