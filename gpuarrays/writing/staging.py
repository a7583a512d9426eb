"""Keeps a conversion apart until it is whole, and lets a later run take it up.

Beside the destination NAME, there is

    NAME.partial/job.json            what is being written, and how far that has come
    NAME.partial/ID/image/           the output, which gets its metadata last
    NAME.partial/ID/receipts/        for each shard, the sizes of its files

ID changes with each fresh start, so the tasks of an abandoned one cannot reach the new image.
"""

import hashlib
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from gpuarrays.errors import DestinationExistsError, GPUArraysError, ResumeError
from gpuarrays.model import FileKey, Url
from gpuarrays.writing.arrays import File, Index, ZarrArray
from gpuarrays.writing.store import LOCK, Store, parsed

SUFFIX = ".partial"

_JOB = "job.json"
_OWN_NAMES = re.compile(rf"{_JOB}|{LOCK}|(draft-|trash-)?[0-9a-f]{{32}}(-0)?|\.nfs\w+")


@dataclass(frozen=True)
class Job:
    """What has to be the same for one run to go on from another."""

    source: str
    options: Mapping[str, Any]
    """As JSON gives them back."""

    @property
    def digest(self) -> str:
        return _digest(self.source, sorted(self.options.items()))


@dataclass(frozen=True)
class _Record:
    source: str
    options: Mapping[str, Any]
    shard_size: int
    """The default depends on the device, and a conversion may go on elsewhere."""
    attempt: str
    state: Literal["writing", "whole", "published"] = "writing"
    layout: int = 1
    """The version of this folder's contents."""


@dataclass(frozen=True)
class Attempt:
    """Where tasks put their shards."""

    store: Store

    @property
    def image(self) -> Store:
        return self.store / "image"

    @property
    def key(self) -> FileKey:
        """For reading finished shards back."""
        place = self.image.place
        return FileKey(str(place), 0, 0, url=place if isinstance(place, Url) else None)

    def prepare(self, arrays: Iterable[ZarrArray]) -> None:
        folders = (f"image/{key}" for array in arrays for key in array.folders())
        self.store.make_folders(["receipts", *folders])

    def put(self, name: str, files: Mapping[str, File], notes: Any) -> None:
        """The receipt goes first, so a shard is finished as soon as its last file is in place."""
        receipt = {"sizes": {key: file.size for key, file in files.items()}, "notes": notes}
        self.store.write_json({f"receipts/{name}": receipt}, durable=False)
        self.store.write({f"image/{key}": file for key, file in files.items()})

    def finished(self) -> dict[str, Any]:
        """The notes of each finished shard, by its name."""
        sizes, receipts = self.image.sizes().items(), self.store / "receipts"
        names = receipts.names()
        found = zip(names, map(parsed, receipts.read(names)), strict=True)
        return {name: r["notes"] for name, r in found if r and r["sizes"].items() <= sizes}


def shard_name(array: ZarrArray, index: Index) -> str:
    return _digest(array.path, index)


class Staging:
    def __init__(self, destination: Store, job: Job, *, overwrite: bool) -> None:
        self._destination, self._job, self._overwrite = destination, job, overwrite
        self._folder = destination.parent / f"{destination.name}{SUFFIX}"

    def exists(self) -> bool:
        return bool(self._folder.names())

    @contextmanager
    def opened(self, shard_size: int) -> Iterator[None]:
        """Start, or take up what is there. A failure keeps whatever is worth resuming."""
        if not all(map(_OWN_NAMES.fullmatch, self._folder.names())):
            raise DestinationExistsError(f"{self._folder} is in the way, and is no conversion")
        if not self.exists():
            self._check_destination()
        with self._folder.locked():
            self._begin(shard_size)
            try:
                yield
            except BaseException as error:
                with suppress(GPUArraysError):
                    if self.is_whole or self.attempt.finished():
                        error.add_note(f"What is done is kept in {self._folder}, for a resume.")
                    else:
                        self._clear()
                raise
            self._clear()

    @property
    def attempt(self) -> Attempt:
        return Attempt(self._folder / self._record.attempt)

    @property
    def shard_size(self) -> int:
        return self._record.shard_size

    @property
    def is_whole(self) -> bool:
        return self._record.state != "writing"

    def complete(self, documents: Mapping[str, Any]) -> None:
        """Once the shards are on disk, add the metadata without which nothing opens."""
        image = self.attempt.image
        image.sync()
        image.make_folders({key.rpartition("/")[0] for key in documents})
        self.attempt.store.write_json({f"image/{key}": value for key, value in documents.items()})
        image.sync()
        self._check_destination()
        self._save(replace(self._record, state="whole"))

    def publish(self) -> None:
        if self._record.state == "whole":
            if not self._destination.is_taking(self.attempt.image):
                self._check_destination()
            self._destination.take(self.attempt.image, self.attempt.store / "replaced")
            self._save(replace(self._record, state="published"))

    def _begin(self, shard_size: int) -> None:
        earlier = parsed(self._folder.read([_JOB])[0])
        difference = self._difference(earlier) if earlier else None
        if earlier and earlier.get("layout") == _Record.layout:
            self._record = _Record(**earlier)
        if difference and not self._overwrite and earlier.get("state") != "published":
            raise ResumeError(
                f"{self._folder} holds an unfinished conversion {difference}. Repeat that one to "
                "finish it, or start again with overwrite=True"
            )
        if earlier and not difference:
            if not self.is_whole:
                self._check_destination()
            return
        if earlier.get("state") == "whole":
            self.publish()  # Or what it has already moved aside would be lost.
        self._clear()
        self._check_destination()
        self._save(_Record(self._job.source, self._job.options, shard_size, uuid.uuid4().hex))

    def _difference(self, earlier: Mapping[str, Any]) -> str | None:
        if earlier.get("layout") != _Record.layout:
            return "by another version of gpuarrays"
        if earlier["source"] != self._job.source:
            return "of another source, or of this one before it changed"
        was, now = earlier["options"], self._job.options
        changed = [f"{key}={was.get(key)!r}" for key in now if was.get(key) != now[key]]
        return f"with other options: {', '.join(changed)}" if changed else None

    def _check_destination(self) -> None:
        destination = self._destination
        if not destination.names():
            return
        if not destination.root():
            raise DestinationExistsError(
                f"{destination} exists and is not Zarr, so it is left alone"
            )
        if not self._overwrite:
            raise DestinationExistsError(f"{destination} exists; pass overwrite=True to replace it")

    def _save(self, record: _Record) -> None:
        self._folder.write_json({_JOB: asdict(record)})
        self._record = record

    def _clear(self) -> None:
        for name in sorted(self._folder.names(), key=_JOB.__eq__):
            if name != LOCK:
                (self._folder / name).remove()


def _digest(*values: Any) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()
