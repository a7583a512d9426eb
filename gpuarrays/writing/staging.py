"""Keeps a conversion apart until it is whole, and lets a later run take it up.

Beside the destination NAME, ``NAME.partial/job.json`` says what is being written, and names the
folder there that holds the `Attempt`. Each fresh start takes a new name, so the tasks of an
abandoned one cannot reach the new image. An attempt's folder holds:

image/           the shards; with their metadata, which comes last, they are a Zarr store
file             the shards joined together, if the output is one file
receipts/        a completion record for each shard, with the sizes of its files
manifest.json    once the image is whole, the sizes of all its files
old.json         on an object store, the keys of the image that is being replaced
replaced/        the old image, between the two renames that replace it
"""

import hashlib
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from gpuarrays.errors import DestinationExistsError, GPUArraysError, ResumeError, StorageError
from gpuarrays.writing.store import LOCK, File, Store, parsed

SUFFIX = ".partial"
LAYOUT = "layout"
"""Among a job's options, unless all its chunks are planes and its levels halve only y and x."""

_JOB, _MANIFEST, _OLD, _COMPLETIONS = "job.json", "manifest.json", "old.json", "receipts"
_WORK = re.compile(r"(draft-|trash-)?[0-9a-f]{32}(-0)?")
_ENDS = 1 << 16
"""At one end, a TIFF or a zip file lists the places of its contents."""
_VERSION = 2
_UNPROVEN_VERSION = 1
"""Its jobs have no proof."""
_OTHER_LAYOUT = "whose chunks and levels are laid out otherwise, perhaps by an earlier version"


@dataclass(frozen=True)
class Manifest:
    sizes: dict[str, int]
    root: str
    """The digest of the metadata at the root."""

    def describes(self, store: Store) -> bool:
        return root_digest(store) == self.root and self.sizes.items() <= store.sizes().items()


@dataclass(frozen=True)
class Attempt:
    """What one start of a conversion has written so far."""

    store: Store
    is_file: bool

    @property
    def image(self) -> Store:
        return self.store / "image"

    @property
    def output(self) -> Store:
        """What is moved to the destination."""
        return self.store / "file" if self.is_file else self.image

    @property
    def replaced(self) -> Store:
        return self.store / "replaced"

    def prepare(self, folders: Iterable[str]) -> None:
        self.store.make_folders([_COMPLETIONS, *(f"image/{key}" for key in folders)])

    def put(self, name: str, files: Mapping[str, File], notes: Any) -> None:
        """The completion record goes first, so a shard is finished once its last file is in."""
        record = {"sizes": {key: file.size for key, file in files.items()}, "notes": notes}
        self.store.write_json({f"{_COMPLETIONS}/{name}": record}, durable=False)
        self.store.write({f"image/{key}": file for key, file in files.items()})

    def finished(self) -> dict[str, Any]:
        """The notes of each finished shard, by its name."""
        sizes, records = self.image.sizes().items(), self.store / _COMPLETIONS
        names = records.names()
        found = zip(names, map(parsed, records.read(names)), strict=True)
        return {name: r["notes"] for name, r in found if r and r["sizes"].items() <= sizes}

    def add_metadata(self, documents: Mapping[str, Any]) -> None:
        """Once the shards are on disk, add the metadata without which nothing opens."""
        self.image.sync(_folders(self.image.sizes()))
        self.image.make_folders(_folders(documents))
        self.store.write_json({f"image/{key}": value for key, value in documents.items()})
        self.image.sync(_folders(documents))

    def seal(self) -> Manifest:
        """Record that the image is whole."""
        manifest = Manifest(self.output.sizes(), root_digest(self.output))
        self.store.write_json({_MANIFEST: asdict(manifest)})
        return manifest

    def note_old(self, keys: Iterable[str]) -> None:
        self.store.write_json({_OLD: dict.fromkeys(keys)})

    def old_keys(self) -> set[str] | None:
        """None until a move has begun."""
        (text,) = self.store.read([_OLD])
        return None if text is None else set(parsed(text))

    def manifest(self) -> Manifest | None:
        fields = parsed(self.store.read([_MANIFEST])[0])
        return Manifest(**fields) if fields else None


@dataclass(frozen=True)
class Job:
    """What has to be the same for one run to go on from another."""

    source: str
    options: Mapping[str, Any]
    """By the names that users know, and as JSON gives them back."""
    proof: str | None = None
    """What shows that a source of the same name has the same pixels, if anything can."""

    @property
    def digest(self) -> str:
        return digest(self.source, sorted(self.options.items()))

    def difference(self, earlier: "Job") -> str | None:
        if earlier.source != self.source:
            return "of another source, or of this one before it changed"
        was = {key: earlier.options.get(key) for key in self.options if key != LAYOUT}
        changed = [f"{key}={value!r}" for key, value in was.items() if value != self.options[key]]
        if changed:
            return f"with other options: {', '.join(changed)}"
        same = earlier.options.get(LAYOUT) == self.options.get(LAYOUT)
        return None if same else _OTHER_LAYOUT


@dataclass(frozen=True)
class _JobFile:
    job: Job
    shard_size: int
    """The default depends on the device, and a conversion may go on elsewhere."""
    attempt: str
    published: str | None = None
    """The digest of the destination's root, once only the clearing up is left."""
    replaces: str | None = None
    """The digest of the root of what an earlier run of this job put at the destination."""


class Kind(Protocol):
    """Of output: a `Container`'s class."""

    @property
    def name(self) -> str: ...

    @property
    def is_file(self) -> bool: ...

    def recognises(self, store: Store) -> bool: ...


class Staging:
    def __init__(self, destination: Store, kind: Kind, job: Job, *, overwrite: bool) -> None:
        self._destination, self._kind = destination, kind
        self._job, self._overwrite = job, overwrite
        self._folder = destination.parent / f"{destination.name}{SUFFIX}"
        self._replaces: str | None = None
        self.discarded = False
        """Whether an earlier run could not be built on."""

    def is_under_way(self) -> bool:
        return _JOB in self._folder.names()

    @contextmanager
    def opened(self, shard_size: int) -> Iterator[None]:
        """Start, or take up what is there. A failure keeps whatever is worth resuming."""
        if not self.is_under_way():
            names = self._folder.names()
            if any(not (_WORK.fullmatch(n) or n == LOCK or n.startswith(".")) for n in names):
                raise DestinationExistsError(f"{self._folder} is in the way, and is no conversion")
            self._check_destination()
        with self._folder.locked():
            self._folder.copy_access(self._destination)
            if not self._resume():
                self._clear()
                self._check_destination()
                self._save(_JobFile(self._job, shard_size, uuid.uuid4().hex, None, self._replaces))
            try:
                yield
            except BaseException as error:
                with suppress(GPUArraysError):
                    self._keep_or_clear(error)
                raise
            self._clear()

    @property
    def attempt(self) -> Attempt:
        return Attempt(self._folder / self._saved.attempt, self._kind.is_file)

    @property
    def shard_size(self) -> int:
        return self._saved.shard_size

    @property
    def is_published(self) -> bool:
        return self._saved.published is not None

    def publish(self) -> None:
        if not self._move(self.attempt.seal()):
            raise StorageError(f"files have vanished from {self._folder}; is it in use elsewhere?")

    def _resume(self) -> bool:
        """Whether there is an earlier run to go on from. A move that it began is completed."""
        fields = parsed(self._folder.read([_JOB])[0])
        if not fields:
            return False
        if (version := fields.pop("version", None)) not in (_UNPROVEN_VERSION, _VERSION):
            self.discarded = True
            return self._give_way("by another version of gpuarrays")
        self._saved = saved = _JobFile(Job(**fields.pop("job")), **fields)
        self._replaces, difference = saved.replaces, self._job.difference(saved.job)
        manifest = None if self.is_published else self.attempt.manifest()
        # No call may be able to repeat an older version's job, and yet its image is not to be lost.
        is_older = version != _VERSION or difference == _OTHER_LAYOUT
        if difference and not (self.is_published or (manifest and is_older)):
            self._give_way(difference)
        self.discarded = not (self.is_published and difference)
        # Even another job's: it may have removed the old image already.
        if manifest and not self._move(manifest):
            return False
        if not self.is_published:
            self._check_destination()
        elif self._saved.published != root_digest(self._destination):
            return False
        if difference:
            self._replaces = None
            return False
        self._replaces = self._saved.published or self._replaces
        self.discarded = self._job.proof is None or self._job.proof != saved.job.proof
        return not self.discarded

    def _give_way(self, difference: str) -> bool:
        if not self._overwrite:
            raise ResumeError(
                f"{self._folder} holds an unfinished conversion {difference}. Repeat that one to "
                "finish it, or pass overwrite=True to start again"
            )
        return False

    def _move(self, manifest: Manifest) -> bool:
        """Put the whole image in place. Returns False if it has since lost files."""
        destination, attempt = self._destination, self.attempt
        if manifest.sizes.items() <= attempt.output.sizes().items():
            if manifest.root != root_digest(attempt.output):  # A copy of the folder has new times.
                manifest = attempt.seal()
            if not self._holds_remains(manifest):
                self._check_destination()
                if not destination.renames:
                    attempt.note_old(destination.sizes())
            destination.take(attempt.output, manifest.sizes, attempt.replaced)
        elif not (destination.renames and manifest.describes(destination)):
            if self._holds_remains(manifest) and root_digest(destination) != manifest.root:
                destination.remove()
            destination.restore(attempt.replaced)
            return False
        destination.parent.sync([""])
        self._save(replace(self._saved, published=manifest.root))
        return True

    def _holds_remains(self, manifest: Manifest) -> bool:
        """Whether the destination holds what a move that was cut short leaves behind."""
        destination = self._destination
        if destination.renames or (old := self.attempt.old_keys()) is None:
            return False
        opens = destination.size() or destination.root().keys() - {".zattrs"}
        known = destination.sizes().keys() <= manifest.sizes.keys() | old
        return known and (not opens or root_digest(destination) == manifest.root)

    def _check_destination(self) -> None:
        destination = self._destination
        if not destination.names() or (self._kind.is_file and destination.size() == 0):
            return
        if not self._kind.recognises(destination):
            raise DestinationExistsError(
                f"{destination} exists and is not {self._kind.name}, so it is left alone"
            )
        if not (self._overwrite or self._replaces == root_digest(destination)):
            raise DestinationExistsError(f"{destination} exists; pass overwrite=True to replace it")

    def _keep_or_clear(self, error: BaseException) -> None:
        if self.is_published or self.attempt.manifest():
            error.add_note(f"The image is whole. Keep {self._folder}, and repeat this to finish.")
        elif self.attempt.finished():
            error.add_note(f"What is done is kept in {self._folder}, for a resume.")
        else:
            self._clear()

    def _save(self, saved: _JobFile) -> None:
        self._folder.write_json({_JOB: {"version": _VERSION, **asdict(saved)}})
        self._saved = saved

    def _clear(self) -> None:
        names = self._folder.names()
        for name in [*filter(_WORK.fullmatch, names), *filter(_JOB.__eq__, names)]:
            (self._folder / name).remove()


def root_digest(store: Store) -> str:
    """Of a store's metadata or a file's ends. On disk, it tells an image from its like."""
    root, place = store.root(), store.place
    if size := store.size():
        with store.opened() as stream:
            start = stream.read(_ENDS)
            stream.seek(max(0, size - _ENDS))
            root = {"": start + stream.read()}
    times = [(place / name).stat().st_mtime_ns for name in root] if isinstance(place, Path) else []
    return digest(root, times)


def digest(*values: Any) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()


def _folders(keys: Iterable[str]) -> set[str]:
    lowest = {key.rpartition("/")[0] for key in keys}
    return lowest | {str(above) for key in lowest for above in PurePosixPath(key).parents[:-1]}
