"""NVIDIA's C libraries, from their wheels."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.harness.timing import UnavailableError

Call: TypeAlias = Callable[..., None]
"""Takes a function's name without the library's, and its arguments. A bad status raises."""


def load(name: str) -> Call:
    found = (path for at in sys.path for path in Path(at).glob(f"nvidia/*/lib/lib{name}.so*"))
    if not (path := next(found, None)):
        raise UnavailableError(f"lib{name} is not installed")
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(library, name + function)(*arguments):
            raise RuntimeError(f"{name}{function} returned {status}")

    return call
