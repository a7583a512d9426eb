"""OME-Zarr in one zip file, laid out as RFC-9 of OME-NGFF recommends."""

import io
import json
import shutil
import stat
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, ClassVar

from gpuarrays.model.zarr import ATTRIBUTE, ROOT_FILES
from gpuarrays.storage.location import explained
from gpuarrays.writing.container import WriteShards
from gpuarrays.writing.staging import Attempt
from gpuarrays.writing.store import Store, as_json, parsed
from gpuarrays.writing.zarr.container import Zarr

_DOCUMENT = "zarr.json"
_PIECE = 8 << 20


class Ozx(Zarr):
    name = "zipped Zarr"
    is_file = True
    suffixes = (".ozx",)
    codecs: ClassVar[Mapping[str, tuple[str, ...]]] = {
        version: codecs for version, codecs in Zarr.codecs.items() if version in ("0.5", "0.6")
    }

    @classmethod
    def recognises(cls, store: Store) -> bool:
        """One with a store in a folder may hold anything else too."""
        with _opened(store) as archive:
            return any(name in ROOT_FILES for name in archive.namelist())

    @classmethod
    def check_name(cls, destination: Store) -> None:
        """It is chosen by its name."""

    @classmethod
    def job_of(cls, store: Store) -> str | None:
        with _opened(store) as archive:
            return _marks(archive).get("job")

    def write(self, attempt: Attempt, job: str | None, write_shards: WriteShards) -> None:
        documents = self._finished(attempt, job, write_shards(None))
        order = {"centralDirectory": {"jsonFirst": True}}
        comment = {"ome": {"version": self.options.format, "zipFile": order}}
        writing = partial(explained, attempt.output.place, "write to")
        with attempt.output.created() as target, writing(), zipfile.ZipFile(target, "w") as archive:
            archive.comment = json.dumps(comment).encode()
            for key in sorted(documents, key=_breadth_first):
                with _member(archive, key) as member:
                    member.write(as_json(documents[key]))
            for key in sorted(attempt.image.sizes()):
                shard = attempt.image / key
                with shard.opened() as source, writing(), _member(archive, key) as member:
                    shutil.copyfileobj(source, member, _PIECE)

    def is_whole(self, store: Store) -> bool:
        with _opened(store) as archive:
            sizes = {info.filename: info.file_size for info in archive.infolist()}
            has_chunks = _marks(archive).get("files") == self._inventory(sizes)
        return has_chunks and self._documents({}, {}).keys() <= sizes.keys()


def _breadth_first(key: str) -> tuple[bool, int, str]:
    return not key.endswith(_DOCUMENT), key.count("/"), key


def _member(archive: zipfile.ZipFile, key: str) -> IO[bytes]:
    """It has no owner, and the earliest time that a zip file can give."""
    info = zipfile.ZipInfo(key)
    info.external_attr = (stat.S_IFREG | 0o644) << 16
    return archive.open(info, "w", force_zip64=True)


@contextmanager
def _opened(store: Store) -> Iterator[zipfile.ZipFile]:
    """Whatever is no zip file counts as an empty one."""
    with store.opened() if store.size() else io.BytesIO() as stream:
        try:
            archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            archive = zipfile.ZipFile(io.BytesIO(), "w")
        with archive:
            yield archive


def _marks(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Our own root is stored as it is, so no other has to be inflated."""
    with suppress(LookupError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile):
        if archive.getinfo(_DOCUMENT).compress_type == zipfile.ZIP_STORED:
            return dict(parsed(archive.read(_DOCUMENT))["attributes"][ATTRIBUTE])
    return {}
