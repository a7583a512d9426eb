"""The store through which zarr-python reads for us."""

from collections.abc import Callable
from typing import Any

from zarr.abc.store import Store
from zarr.storage import WrapperStore

from gpuarrays.errors import CorruptTileError, GPUArraysError, StorageError
from gpuarrays.formats.base import Files
from gpuarrays.model import FileKey
from gpuarrays.model.zarr import CUT


def store_of(files: Files) -> Any:
    return _Checked(files.store(), files.main, lambda data: 0, set())


class _Checked(WrapperStore[Any]):
    """Tells bytes that could not be fetched from damaged ones, which a read may fill in.

    It also finds files that are cut short, which zarr-python 3.1 takes for absent chunks.
    """

    def __init__(
        self, store: Any, file: FileKey, needs: Callable[[Any], int], absent: set[str]
    ) -> None:
        super().__init__(store)
        self._file, self._needs, self._absent = file, needs, absent

    def watched(self, needs: Callable[[Any], int], absent: set[str]) -> "_Checked":
        """`needs` tells from the bytes of a whole file how many it should have at least.

        The keys that are asked for in vain are added to `absent`.
        """
        return _Checked(self._store, self._file, needs, absent)

    def _with_store(self, store: Any) -> "_Checked":
        return _Checked(store, self._file, self._needs, self._absent)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            data = await self._store.get(key, prototype, byte_range)
        except GPUArraysError:
            raise
        except OSError as error:
            raise StorageError(f"cannot read {key} of {self._file.path}: {error}") from None
        if data is None:
            self._absent.add(key)
            return None
        if byte_range is None:
            needed = self._needs(data.as_numpy_array())
        else:
            span = getattr(byte_range, "end", 0) - getattr(byte_range, "start", 0)
            needed = getattr(byte_range, "suffix", span)
        if len(data) < needed:
            raise CorruptTileError(f"{key} {CUT}")
        return data

    def get_ranges(self, *arguments: Any, **options: Any) -> Any:
        """In newer versions of zarr-python, the wrapper has one that would go round `get`."""
        return getattr(Store, "get_ranges")(self, *arguments, **options)  # noqa: B009
