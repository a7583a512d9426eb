"""The store through which zarr-python reads for us."""

from collections.abc import Callable
from typing import Any

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from gpuarrays.errors import CorruptTileError, StorageError
from gpuarrays.model import FileKey


def store_of(file: FileKey, needs: Callable[[Any], int] = lambda data: 0) -> Any:
    """`needs` tells from the bytes of a whole file how many it should have at least."""
    if file.url is None:
        return _Checked(LocalStore(file.path, read_only=True), file, needs)
    store = FsspecStore.from_url(file.url.text, dict(file.url.options), read_only=True)
    return _Checked(store, file, needs)


class _Checked(WrapperStore[Any]):
    """Tells bytes that could not be fetched from damaged ones, which a read may fill in.

    It also finds files that are cut short, which zarr-python 3.1 takes for absent chunks.
    """

    def __init__(self, store: Any, file: FileKey, needs: Callable[[Any], int]) -> None:
        super().__init__(store)
        self._file, self._needs = file, needs

    def _with_store(self, store: Any) -> "_Checked":
        return _Checked(store, self._file, self._needs)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            data = await self._store.get(key, prototype, byte_range)
        except Exception as error:  # Each file system's client has exception classes of its own.
            reason = self._file.url.redact(error) if self._file.url else error
            raise StorageError(f"cannot read {key} of {self._file.path}: {reason}") from None
        if data is None:
            return None
        if byte_range is None:
            needed = self._needs(data.as_numpy_array())
        else:
            span = getattr(byte_range, "end", 0) - getattr(byte_range, "start", 0)
            needed = getattr(byte_range, "suffix", span)
            if len(data) > needed > 0:
                raise StorageError(f"the server of {self._file.path} does not serve parts of files")
        if len(data) < needed:
            raise CorruptTileError(f"{key} is cut short")
        return data

    def get_ranges(self, *arguments: Any, **options: Any) -> Any:
        """In newer versions of zarr-python, the wrapper has one that would go round `get`."""
        return getattr(Store, "get_ranges")(self, *arguments, **options)  # noqa: B009
