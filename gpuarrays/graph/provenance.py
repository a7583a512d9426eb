"""What an array's values come from: which files, and whether from anything else that can change.

A dask name does not say. It holds the name of an imported function and not its code, nor what that
function reads, and `persist` keeps it. So this walks every object in the graph, as pickle does.
"""

import hashlib
import types
from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import dask.array as da
import numpy as np
from dask.highlevelgraph import Layer
from dask.task_spec import Task
from dask.tokenize import tokenize

from gpuarrays.graph.source import LevelSource
from gpuarrays.model import Url
from gpuarrays.runtime.arrays import device_of
from gpuarrays.storage.versions import ONCE

_PURE = (
    *("gpuarrays", "numpy", "cupy", "cupyx.scipy", "scipy.ndimage", "scipy.signal", "scipy.fft"),
    *("dask.array", "dask._task_spec", "dask.base", "dask.blockwise", "dask.core"),
    *("dask.highlevelgraph", "dask.layers", "dask.optimization", "dask.utils"),
    *("_operator", "builtins", "collections", "functools", "math", "toolz", "cytoolz"),
    *("cloudpickle", "copyreg", "dataclasses", "pathlib.PosixPath", "types", "typing"),
)
"""Packages whose functions give the same for the same arguments."""
_IMPURE = (
    *("dask.array.image", "numpy.random.mtrand", "cupy.random"),
    *(f"builtins.{name}" for name in ("__import__", "eval", "exec", "input")),
)
_CACHES = ("_cached", "_dims", "has_legacy_tasks")
_READERS = ("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap")


@dataclass(frozen=True)
class Provenance:
    files: set[str | Url]
    """Where the slides, and zarr-python's arrays, are that computing the array would read."""
    data: str | None
    """A digest of the graph's functions and values. None if it hangs on more, files aside."""
    lasting_name: bool
    """Whether another process would give the same array the same name."""


def provenance_of(array: da.Array) -> Provenance:
    walk = _Walk()
    graph = array.dask
    digests = sorted(map(walk.digest, getattr(graph, "layers", {"": graph}).values()))
    files = walk.files | {place for level in walk.levels for place in level.places}
    lasting = not any(level.file.revision.startswith(ONCE) for level in walk.levels)
    return Provenance(files, tokenize(digests) if walk.is_pure else None, lasting)


class _Walk(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len))
        self.is_pure = True
        self.levels: list[LevelSource] = []
        self.files: set[str | Url] = set()

    def digest(self, layer: Any) -> str:
        """Of its functions and their arguments. A pickle would differ between processes."""
        self._seen = hashlib.blake2b()
        self.clear_memo()
        try:
            self.dump(layer)
        except Exception:  # What cannot be pickled, such as an open file, cannot be vouched for.
            self.is_pure = False
        return self._seen.hexdigest()

    def persistent_id(self, value: Any) -> str | None:
        """Pickle shows this every object, and `reducer_override` none of a built-in type."""
        if type(value) in (set, frozenset):  # Their order varies. In a graph they hold keys.
            self._note(sorted(map(repr, value)))
            return "set"
        if type(value) in (bool, int, float, complex, str, bytes, types.NoneType):
            self._note(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        self._note(name := _name_of(value))
        if isinstance(value, LevelSource):
            self.levels.append(value)
            self._note(tokenize(value))
        elif isinstance(value, np.ndarray):
            self._note(tokenize(value))
        elif device_of(value) == "cuda":
            self.is_pure &= not value.size  # Comparing it would take longer than writing it.
        elif name.startswith("zarr.") and hasattr(value, "store_path"):
            self._note_zarr(value)
        elif not _is_pure(name):
            self.is_pure = False
        elif isinstance(value, Task):  # This and a layer gain caches once they are computed.
            return tuple, ((value.func, value.args, value.kwargs),)
        elif isinstance(value, Layer):
            return tuple, (
                [item for item in vars(value).items() if not item[0].startswith(_CACHES)],
            )
        else:
            return super().reducer_override(value)
        return tuple, ()

    def _note(self, value: object) -> None:
        self._seen.update(f"{value!a},".encode())

    def _note_zarr(self, array: Any) -> None:
        if isinstance(array, type):
            return
        if (system := getattr(array.store, "fs", None)) is None:
            self.files.add(str(array.store_path))
        else:
            root = getattr(system, "sync_fs", system).unstrip_protocol(array.store.path)
            self.files.add(f"{root}/{array.path}")
        self._note(str(array.store_path))
        self.is_pure &= system is not None or hasattr(array.store, "root")


def _name_of(value: Any) -> str:
    """The full name of a function, a class or a module, and else that of the value's class."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_named = callable(value) and isinstance(getattr(value, "__qualname__", None), str)
    named = value if is_named and getattr(value, "__module__", None) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def _is_pure(name: str) -> bool:
    def is_in(packages: tuple[str, ...]) -> bool:
        return any(f"{name}.".startswith(f"{package}.") for package in packages)

    reads = name.startswith(("numpy", "cupy")) and name.rpartition(".")[2] in _READERS
    return is_in(_PURE) and not is_in(_IMPURE) and not reads
