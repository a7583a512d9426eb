"""The zarr-python store of a key."""

from typing import Any

from zarr.storage import FsspecStore, LocalStore, WrapperStore

from gpuarrays.errors import StorageError
from gpuarrays.model import FileKey


def store_of(file: FileKey) -> Any:
    if file.url is None:
        return _Explained(LocalStore(file.path, read_only=True), file)
    return _Explained(FsspecStore.from_url(file.url.text, dict(file.url.options), True), file)


class _Explained(WrapperStore[Any]):
    """Tells bytes that could not be fetched from damaged ones, which a read may fill in."""

    def __init__(self, store: Any, file: FileKey) -> None:
        super().__init__(store)
        self._file = file

    def _with_store(self, store: Any) -> "_Explained":
        return _Explained(store, self._file)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return await self._store.get(key, prototype, byte_range)
        except Exception as error:  # Each file system's client has exception classes of its own.
            reason = self._file.url.redact(error) if self._file.url else error
            raise StorageError(f"cannot read {key} of {self._file.path}: {reason}") from None
