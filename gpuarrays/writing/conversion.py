"""One conversion, from its checks to its published output."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph

from gpuarrays._util.printing import printable
from gpuarrays._util.progress import Advance, progress
from gpuarrays.errors import ArgumentError, DestinationExistsError, FileChangedError, StorageError
from gpuarrays.graph.find_source import share_work
from gpuarrays.model import Url
from gpuarrays.storage.location import canonical, locate
from gpuarrays.storage.versions import stamp
from gpuarrays.workers import schedule
from gpuarrays.workers.target import block_size
from gpuarrays.writing.collection import Collection
from gpuarrays.writing.container import Arrived, Container, StoredLevel, StoredPyramid
from gpuarrays.writing.image import Image, Stamps
from gpuarrays.writing.options import Options
from gpuarrays.writing.properties import is_dicom_attribute
from gpuarrays.writing.pyramid import native_of
from gpuarrays.writing.staging import LAYOUT, Attempt, Job, Staging, digest
from gpuarrays.writing.store import Store
from gpuarrays.writing.tasks import Tasks
from gpuarrays.writing.zarr import labels

Say = Callable[[str], None]
"""Tells the user what became of an earlier run."""

_logger = logging.getLogger("gpuarrays")

_IMAGES_AT_ONCE = 64
"""Enough small ones to keep a cluster busy. A plate has thousands, whose graphs would add up."""


@dataclass(frozen=True)
class Conversion:
    container: type[Container[Any]]
    collection: Collection
    options: Options
    destination: Store
    overwrite: bool
    adds_label: bool = False
    """Whether the destination is among the labels of an image that exists."""

    def is_done(self) -> bool:
        """Whether the destination is what this slide and these options give.

        It raises if that is another job's, has since lost files, or if there is no telling.
        """
        job = self.container.job_of(self.destination)
        if job is None or self._staging().is_under_way():
            return False
        if job != self._job.digest:
            raise DestinationExistsError(
                f"{self.destination} exists; pass overwrite=True to replace it. It is of another "
                "source, or has other options, or an earlier version's default chunks or codec"
            )
        if not self._planned(self._shard_size).is_whole(self.destination):
            raise DestinationExistsError(
                f"{self.destination} is not whole: files of it have been lost or changed, or an "
                "earlier version wrote other ones. Delete it, or pass overwrite=True, to convert "
                "the slide again"
            )
        if self._job.proof is None:
            raise DestinationExistsError(
                f"{self.destination} exists, and the source's server does not tell whether that "
                "has changed since; pass overwrite=True to convert it again"
            )
        return True

    def run(self, say: Say, advance: Advance | None = None) -> None:
        """`advance` is told first the share that was there already, and then of each shard."""
        if reason := self.destination.why_unusable():
            raise ArgumentError(f"{self.destination} cannot be a destination, because {reason}")
        self._spare_the_sources()
        if not self.adds_label:
            self.container.check_name(self.destination)
        staging = self._staging()
        with staging.opened(self._shard_size):
            if staging.discarded:
                say(
                    "starting again with 0 shards reused, because nothing proves that the earlier "
                    "run had the same pixels"
                )
            if not staging.is_published:
                planned = self._planned(staging.shard_size)
                staging.attempt.prepare(key for each in planned.levels for key in each.folders())

                def write_shards(arrived: Arrived | None) -> dict[str, Any]:
                    notes = _write_shards(planned, staging.attempt, say, advance, arrived)
                    self._check_the_sources()
                    return notes

                # Only a slide's digest means anything to a later run.
                job = self._job.digest if self._main.source else None
                planned.write(staging.attempt, job, write_shards)
                staging.publish()
            if self.adds_label:
                labels.register(self.destination, self.options)

    def run_and_log(self) -> None:
        """As the library's writers do."""

        def say(text: str) -> None:
            _logger.warning("%s", printable(f"{self.destination}: {text}"))

        with progress(f"writing {self.container.name}") as advance:
            self.run(say, advance)
        if left_out := str(self.collection.left_out):
            say(f"left out: {left_out}")

    @property
    def _main(self) -> Image:
        return next(self.collection.images)

    @property
    def _shard_size(self) -> int:
        usual = min(self.container.largest_shard, block_size(self._main.device))
        return self.options.shard_size or usual

    def _staging(self) -> Staging:
        return Staging(self.destination, self.container, self._job, overwrite=self.overwrite)

    def _planned(self, shard_size: int) -> Container[Any]:
        return self.container(self.collection, replace(self.options, shard_size=shard_size))

    @cached_property
    def files(self) -> set[str | Url]:
        """Those that it reads."""
        return {file for image in self.collection.images for file in image.files}

    @cached_property
    def _stamps(self) -> Stamps:
        return _stamps_of(self.files)

    @cached_property
    def _job(self) -> Job:
        contents, image = next(iter(self.collection.members.values())), self._main
        described, options = image.description, asdict(self.options)
        spacing, size = described.spacing, options.pop("shard_size")
        if options["quality"] is None:  # A Zarr job keeps the digest that it has always had.
            del options["quality"]
        channels = [
            {key: vars(channel)[key] for key in ("name", "colour", "window", "active")}
            for channel in described.channels
        ]
        has_dicom = any(map(is_dicom_attribute, described.properties))
        options |= {
            "shards": f"{size} B" if size else None,
            "axes": image.axes,
            "mpp": [spacing[axis] for axis in "xyz" if axis in spacing] or None,
            "channels": channels or None,
            "labels": list(contents.labels),
            "associated": [*contents.associated, *["DICOM attributes"] * has_dicom],
            "properties": self.options.properties or None,
            "on_error": image.source and image.source.options.on_error,
        }
        source = digest([each.token(self._stamps) for each in self.collection.images])
        proofs = [each.proof(self._stamps) for each in self.collection.images]
        scales = [self.container.scales(c, self.options) for c in self.collection.members.values()]
        if not all(each.only_halve_planes for each in scales):
            options[LAYOUT] = digest(scales)
            proofs += [digest(scales, [native_of(each) for each in self.collection.images])]
        proof = None if None in proofs else digest(proofs)
        return Job(source, json.loads(json.dumps(options)), proof)

    def _spare_the_sources(self) -> None:
        store, destination = self.destination, canonical(self.destination.place)
        for file in map(locate, self.files):
            if canonical(file).is_relative_to(destination):
                raise DestinationExistsError(f"{store} holds {file}, which is being read")
            if destination.is_relative_to(canonical(file)) and not self.adds_label:
                raise DestinationExistsError(f"{store} lies in {file}, which is being read")

    def _check_the_sources(self) -> None:
        """A read notices a change to a slide's file, but not one to a store's chunk."""
        for file, now in _stamps_of(self.files).items():
            if now.number != self._stamps[file].number:
                raise FileChangedError(f"{locate(file)} changed while it was being converted")


def _stamps_of(files: Iterable[str | Url]) -> Stamps:
    """A URL in plain text is read by another library, with options that we do not have."""
    places = {file: locate(file) for file in files}
    ours = (file for file in places if isinstance(file, Url) or not isinstance(places[file], Url))
    return {file: stamp(places[file]) for file in ours}


def _write_shards(
    planned: Container[Any],
    attempt: Attempt,
    say: Say,
    advance: Advance | None,
    arrived: Arrived | None,
) -> dict[str, Any]:
    """Returns the notes of each shard, by its name."""
    images, shards, finished = planned.images, planned.shards, attempt.finished()
    if reused := [shards[name] for name in finished if name in shards]:
        say(f"resuming with {len(reused):,} of {len(shards):,} shards reused")
    total = sum(math.prod(level.plan.shape) for level in planned.levels)
    done = sum(level.plan.region(index).size for level, index in reused)
    names: dict[Any, str] = {}

    def report(key: Any) -> None:
        nonlocal done
        level, index = shards[names[key]]
        done += level.plan.region(index).size
        if arrived:
            arrived(names[key])
        if advance:
            advance(done / total)

    if advance:
        advance(done / total)
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        some = images[start : start + _IMAGES_AT_ONCE]
        tasks = [each for pyramids in some for each in _tasks(pyramids, attempt, finished)]
        if names := {key: name for each in tasks for key, name in each.names.items()}:
            graph = HighLevelGraph.merge(*(each.graph for each in tasks))
            schedule.run(graph, names, report if advance or arrived else None)
    finished = attempt.finished()
    if missing := shards.keys() - finished.keys():
        raise StorageError(
            f"{len(missing)} of {len(shards)} shards did not arrive in {attempt.image}; "
            "all workers have to see the same storage"
        )
    return finished


def _tasks(
    pyramids: Sequence[StoredPyramid[StoredLevel]], attempt: Attempt, finished: Mapping[str, Any]
) -> list[Tasks]:
    inputs = (pyramid.plan.image.array for pyramid in pyramids)
    shared = share_work([array for array in inputs if isinstance(array, da.Array)])
    return [
        Tasks(pyramid, attempt, finished, shared=shared and not pyramid.plan.image.source)
        for pyramid in pyramids
    ]
