"""Imports CuPy for use from many threads."""

import importlib
import threading
from types import ModuleType
from typing import Any

from gpuarrays._util.process import per_process


@per_process()
def load_cupy() -> ModuleType:
    """CuPy, made to compile one kernel at a time.

    Left alone, every dask thread that needs a new kernel compiles it again, and NVRTC runs those
    in series. Behind a lock, all but the first find it in the disk cache. CuPy has no hook for
    this, so its private function is wrapped, if it is still there.
    """
    cupy = importlib.import_module("cupy")
    compiler, lock = cupy.cuda.compiler, threading.RLock()
    if compile_module := getattr(compiler, "_compile_module_with_cache", None):

        def one_at_a_time(*args: Any, **kwargs: Any) -> Any:
            with lock:
                return compile_module(*args, **kwargs)

        compiler._compile_module_with_cache = one_at_a_time
    return cupy
