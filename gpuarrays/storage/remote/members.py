"""Reads the files of a Zarr store at a URL, whose sizes are not known and which may be absent."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import FileChangedError, MissingFileError, StorageError
from gpuarrays.model import FileKey, Reads
from gpuarrays.storage.remote import ranges
from gpuarrays.storage.remote.requests import concurrently, link_to, retried

WHOLE = slice(None)


class Members:
    def __init__(self, store: FileKey, most: int = sys.maxsize) -> None:
        """A whole file may be cut off after `most` bytes."""
        assert store.url
        self._store, self._link, self._most = store, link_to(store.url), most

    def get(self, part: slice, key: str, ended: threading.Event | None = None) -> bytes | None:
        """What a file has of `part`, or None if it is absent.

        To Zarr, an absent file means the fill value. So the server has to say so three times. In
        between it has to send the store's root, or it may be denying everything for a while.
        """
        store, ask = self._store, partial(self._ask, part, key, ended)
        if (data := ask()) is not None:
            return data
        again = ask()
        if again is None and store.member not in ("", key):
            if self._ask(WHOLE, store.member, ended) is None:
                raise MissingFileError(f"{store.path} has gone, or its server has lost sight of it")
            again = ask()
        if again is not None:
            raise StorageError(
                f"the server of {store.path} said that {key} does not exist, and then sent it; "
                "a chunk that it withholds cannot be told from an empty one"
            )
        return None

    def get_each(self, part: slice, keys: Sequence[str]) -> list[bytes | None]:
        return concurrently(partial(self.get, part), keys)

    def read_runs(self, reads: Reads) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The buffer, and the start and stop of each stretch of it that lies past a file's end."""
        out, unread = np.empty(reads.size, np.uint8), []

        def request(piece: tuple[FileKey, list[ranges.Run]], ended: threading.Event) -> None:
            file, runs = piece
            start = runs[0].offset
            if (data := self.get(slice(start, runs[-1].stop), file.member, ended)) is None:
                raise FileChangedError(self._store.changed)
            for offset, length, at in runs:
                came = memoryview(data)[offset - start :][:length]
                out.data[at : at + len(came)] = came
                if len(came) < length:
                    unread.append((at + len(came), at + length))

        parts = reads.parts
        concurrently(request, [(f, p) for f, runs in parts for p in ranges.pieces(runs.tolist())])
        return out, np.array(sorted(unread), np.int64).reshape(-1, 2)

    def _ask(self, part: slice, key: str, ended: threading.Event | None) -> bytes | None:
        link, span = self._link / key, (part.stop or 0) - (part.start or 0)
        most = span + 1 if span > 0 else self._most
        with suppress(MissingFileError):
            data = retried(link, partial(link.get, part, most), ended)
            if len(data) > span > 0:
                path = self._store.path
                raise StorageError(f"the server of {path} does not serve parts of files")
            return data
        return None
