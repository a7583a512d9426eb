"""One conversion, from its checks to its published output."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gpuarrays._util.progress import Advance
from gpuarrays.errors import ArgumentError, DestinationExistsError, FileChangedError, StorageError
from gpuarrays.graph.find_source import share_work
from gpuarrays.model import Url
from gpuarrays.model.zarr import ATTRIBUTE, OME_XML
from gpuarrays.storage.location import canonical, locate
from gpuarrays.storage.versions import stamp
from gpuarrays.workers import schedule
from gpuarrays.writing import labels, ngff
from gpuarrays.writing.arrays import ZarrArray
from gpuarrays.writing.image import Image, Stamps
from gpuarrays.writing.output import Collection, Output
from gpuarrays.writing.properties import is_dicom_attribute
from gpuarrays.writing.pyramid import Options, default_shard_size
from gpuarrays.writing.staging import Attempt, Job, Staging, digest, shard_name
from gpuarrays.writing.store import Store, parsed
from gpuarrays.writing.tasks import Tasks

Say = Callable[[str], None]
"""Tells the user what became of an earlier run."""

OTHER_FORMATS = (
    *(".ozx", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"),
    *(".tif", ".tiff", ".btf", ".qptiff", ".svs", ".ndpi", ".scn", ".mrxs", ".dcm", ".czi", ".nd2"),
    *(".png", ".jpg", ".jpeg", ".jp2", ".h5", ".hdf5", ".ims", ".n5", ".nc", ".npy", ".npz"),
    *(".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".mrc"),
)
_IMAGES_AT_ONCE = 64
"""Enough small ones to keep a cluster busy. A plate has thousands, whose graphs would add up."""


@dataclass(frozen=True)
class Conversion:
    collection: Collection
    options: Options
    destination: Store
    overwrite: bool
    adds_label: bool = False
    """Whether the destination is among the labels of an image that exists."""

    def is_done(self) -> bool:
        """Whether the destination is what this slide and these options give.

        It raises if that has since lost files, or if there is no telling.
        """
        extras = self.destination.attributes().get(ATTRIBUTE)
        same = isinstance(extras, dict) and extras.get("job") == self._job.digest
        if not (extras and same) or self._staging().is_under_way():
            return False
        outputs, sizes = self._outputs(self._shard_size), self.destination.sizes()
        keys = [key for key in self._documents(outputs, {}, {}) if not key.endswith(OME_XML)]
        if not all(map(_is_json, self.destination.read(keys))) or extras.get("files") != _inventory(
            outputs, sizes
        ):
            raise DestinationExistsError(
                f"{self.destination} is not whole: files of it have been lost or changed. "
                "Delete it, or pass overwrite=True, to convert the slide again"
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
        self._check_the_name()
        staging = self._staging()
        with staging.opened(self._shard_size):
            if staging.discarded:
                say(
                    "starting again with 0 shards reused, because nothing proves that the earlier "
                    "run had the same pixels"
                )
            if not staging.is_published:
                outputs = self._outputs(staging.shard_size)
                notes = _write_shards(outputs, staging.attempt, say, advance)
                self._check_the_sources()
                # Only a slide's digest means anything to a later run.
                files = self._main.source and _inventory(outputs, staging.attempt.image.sizes())
                marks = {"job": self._job.digest, "files": files} if files else {}
                staging.publish(self._documents(outputs, notes, marks))
            if self.adds_label:
                labels.register(self.destination, self.options.zarr_format)

    @property
    def _main(self) -> Image:
        return next(self.collection.images)

    @property
    def _shard_size(self) -> int:
        return self.options.shard_size or default_shard_size(self._main.device)

    def _staging(self) -> Staging:
        return Staging(self.destination, self._job, overwrite=self.overwrite)

    def _outputs(self, shard_size: int) -> list[Output]:
        options = replace(self.options, shard_size=shard_size)
        return [Output(each, options, path) for path, each in self.collection.members.items()]

    def _documents(
        self, outputs: Sequence[Output], notes: Mapping[str, Any], marks: Mapping[str, Any]
    ) -> dict[str, Any]:
        above = self.collection.documents(self.options.zarr_format, marks)
        documents: dict[str, Any] = {}
        for output in outputs:
            extremes = _merged(notes.get(name, ()) for name in _shard_names(output.main.levels[:1]))
            documents |= output.documents(extremes, {} if above else marks)
        return documents | above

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
        proof = None if None in proofs else digest(proofs)
        return Job(source, json.loads(json.dumps(options)), proof)

    def _check_the_name(self) -> None:
        store = self.destination
        if store.name.lower().endswith(OTHER_FORMATS) and not (self.adds_label or store.root()):
            raise ArgumentError(
                f"{store} is named as another format, and only Zarr folders are written: "
                "use NAME.ome.zarr"
            )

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
    outputs: Sequence[Output], attempt: Attempt, say: Say, advance: Advance | None
) -> dict[str, Any]:
    """Returns the notes of each shard, by its name."""
    arrays = [array for output in outputs for array in output.arrays]
    attempt.prepare(arrays)
    finished, names = attempt.finished(), _shard_names(arrays)
    if reused := len(names & finished.keys()):
        say(f"resuming with {reused:,} of {len(names):,} shards reused")
    total = sum(math.prod(array.shape) for array in arrays)
    done = sum(
        array.region(index).size
        for array in arrays
        for index in (np.ndindex(*map(len, array.shards)) if finished else ())
        if shard_name(array, index) in finished
    )
    weights: dict[Any, int] = {}

    def report(key: Any = None) -> None:
        nonlocal done
        done += weights.get(key, 0)
        if advance:
            advance(done / total)

    report()
    for start in range(0, len(outputs), _IMAGES_AT_ONCE):
        some = outputs[start : start + _IMAGES_AT_ONCE]
        tasks = [each for output in some for each in _tasks(output, attempt, finished)]
        if weights := {key: weight for each in tasks for key, weight in each.weights.items()}:
            graph = HighLevelGraph.merge(*(each.graph for each in tasks))
            schedule.run(graph, weights, report if advance else None)
    finished = attempt.finished()
    if missing := names - finished.keys():
        raise StorageError(
            f"{len(missing)} of {len(names)} shards did not arrive in {attempt.image}; "
            "all workers have to see the same storage"
        )
    return finished


def _tasks(output: Output, attempt: Attempt, finished: Mapping[str, Any]) -> list[Tasks]:
    inputs = (pyramid.image.array for pyramid in output.pyramids)
    shared = share_work([array for array in inputs if isinstance(array, da.Array)])
    return [
        Tasks(pyramid, attempt, finished, shared=shared and not pyramid.image.source)
        for pyramid in output.pyramids
    ]


def _shard_names(arrays: Iterable[ZarrArray]) -> set[str]:
    return {shard_name(a, index) for a in arrays for index in np.ndindex(*map(len, a.shards))}


def _is_json(text: bytes | None) -> bool:
    return bool(parsed(text)) or text == b"{}"


def _inventory(outputs: Sequence[Output], sizes: Mapping[str, int]) -> str:
    """A digest of the names and sizes of the arrays' chunks. Labels may be added beside them."""
    arrays = {PurePosixPath(array.path) for output in outputs for array in output.arrays}
    paths = ((PurePosixPath(key), size) for key, size in sorted(sizes.items()))
    return digest(
        [(str(p), size) for p, size in paths if p.name.isdigit() and arrays & {*p.parents}]
    )


def _merged(notes: Iterable[Any]) -> ngff.Extremes:
    extremes: dict[int, tuple[float, float]] = {}
    for channel, (low, high) in (entry for entries in notes for entry in entries):
        least, greatest = extremes.get(channel, (low, high))
        extremes[channel] = min(low, least), max(high, greatest)
    return extremes
