"""Packages whose names are imported when they are first used."""

import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from gpuarrays._util.process import per_process


def on_first_use(
    package: str, exports: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's ``__getattr__`` and ``__dir__``.

    `exports` gives, for modules within the package, the names that they supply, between spaces.
    """
    homes = {name: module for module, names in exports.items() for name in names.split()}
    names = vars(sys.modules[package])

    def find(name: str) -> Any:
        home = f"{package}.{homes.get(name, name)}"
        if (
            name.startswith("_")
            or not name.isidentifier()
            or not (name in homes or find_spec(home))
        ):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with nullcontext() if _is_importing() else _import_lock():
            module = import_module(home)
        names[name] = getattr(module, name) if name in homes else module
        return names[name]

    return find, lambda: sorted({*names, *names["__all__"]})


@per_process()
def _import_lock() -> threading.RLock:
    """Python fails threads that enter one package through different modules at the same time."""
    return threading.RLock()


def _is_importing() -> bool:
    """Such a thread must not wait for the lock: whoever has it may be waiting for that module."""
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
