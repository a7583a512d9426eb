"""Keeps a conversion apart until it is whole, and lets a later run take it up.

Beside the destination NAME, ``NAME.partial/job.json`` says what is being written, and names the
folder there that holds the `Attempt`. Each fresh start takes a new name, so the tasks of an
abandoned one cannot reach the new image.
"""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpuarrays.errors import DestinationExistsError, GPUArraysError, ResumeError, StorageError
from gpuarrays.writing.attempt import Attempt, Manifest, digest, root_digest
from gpuarrays.writing.store import LOCK, Store, parsed

SUFFIX = ".partial"

_JOB = "job.json"
_WORK = re.compile(r"(draft-|trash-)?[0-9a-f]{32}(-0)?")
_VERSION = 2
_UNPROVEN_VERSION = 1
"""Its jobs have no proof."""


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
        was = {key: earlier.options.get(key) for key in self.options}
        changed = [f"{key}={value!r}" for key, value in was.items() if value != self.options[key]]
        return f"with other options: {', '.join(changed)}" if changed else None


@dataclass(frozen=True)
class _Record:
    job: Job
    shard_size: int
    """The default depends on the device, and a conversion may go on elsewhere."""
    attempt: str
    published: str | None = None
    """The digest of the destination's root, once only the clearing up is left."""
    replaces: str | None = None
    """The digest of the root of what an earlier run of this job put at the destination."""


class Staging:
    def __init__(self, destination: Store, job: Job, *, overwrite: bool) -> None:
        self._destination, self._job, self._overwrite = destination, job, overwrite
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
                self._save(_Record(self._job, shard_size, uuid.uuid4().hex, None, self._replaces))
            try:
                yield
            except BaseException as error:
                with suppress(GPUArraysError):
                    self._keep_or_clear(error)
                raise
            self._clear()

    @property
    def attempt(self) -> Attempt:
        return Attempt(self._folder / self._record.attempt)

    @property
    def shard_size(self) -> int:
        return self._record.shard_size

    @property
    def is_published(self) -> bool:
        return self._record.published is not None

    def publish(self, documents: Mapping[str, Any]) -> None:
        if not self._move(self.attempt.complete(documents)):
            raise StorageError(f"files have vanished from {self._folder}; is it in use elsewhere?")

    def _resume(self) -> bool:
        """Whether there is an earlier run to go on from. A move that it began is completed."""
        fields = parsed(self._folder.read([_JOB])[0])
        if not fields:
            return False
        if (version := fields.pop("version", None)) not in (_UNPROVEN_VERSION, _VERSION):
            self.discarded = True
            return self._give_way("by another version of gpuarrays")
        self._record = record = _Record(Job(**fields.pop("job")), **fields)
        self._replaces, difference = record.replaces, self._job.difference(record.job)
        manifest = None if self.is_published else self.attempt.manifest()
        # No call may be able to repeat an older version's job, and yet its image is not to be lost.
        if difference and not (self.is_published or (manifest and version != _VERSION)):
            self._give_way(difference)
        self.discarded = not (self.is_published and difference)
        # Even another job's: it may have removed the old image already.
        if manifest and not self._move(manifest):
            return False
        if not self.is_published:
            self._check_destination()
        elif self._record.published != root_digest(self._destination):
            return False
        if difference:
            self._replaces = None
            return False
        self._replaces = self._record.published or self._replaces
        self.discarded = self._job.proof is None or self._job.proof != record.job.proof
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
        if manifest.sizes.items() <= attempt.image.sizes().items():
            if manifest.root != root_digest(attempt.image):  # A copy of the folder has new times.
                manifest = attempt.complete({})
            if not self._holds_remains(manifest):
                self._check_destination()
                if not destination.renames:
                    attempt.note_old(destination.sizes())
            destination.take(attempt.image, manifest.sizes, attempt.replaced)
        elif not (destination.renames and manifest.describes(destination)):
            if self._holds_remains(manifest) and root_digest(destination) != manifest.root:
                destination.remove()
            destination.restore(attempt.replaced)
            return False
        destination.parent.sync([""])
        self._save(replace(self._record, published=manifest.root))
        return True

    def _holds_remains(self, manifest: Manifest) -> bool:
        """Whether the destination holds what a move that was cut short leaves behind."""
        destination = self._destination
        if destination.renames or (old := self.attempt.old_keys()) is None:
            return False
        opens = bool(destination.root().keys() - {".zattrs"})
        known = destination.sizes().keys() <= manifest.sizes.keys() | old
        return known and (not opens or root_digest(destination) == manifest.root)

    def _check_destination(self) -> None:
        destination = self._destination
        if not destination.names():
            return
        if not destination.root():
            raise DestinationExistsError(
                f"{destination} exists and is not Zarr, so it is left alone"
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

    def _save(self, record: _Record) -> None:
        self._folder.write_json({_JOB: {"version": _VERSION, **asdict(record)}})
        self._record = record

    def _clear(self) -> None:
        names = self._folder.names()
        for name in [*filter(_WORK.fullmatch, names), *filter(_JOB.__eq__, names)]:
            (self._folder / name).remove()
