"""One conversion, from its checks to its published output."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.errors import ArgumentError, DestinationExistsError, StorageError
from gpuarrays.graph.recover import share_work
from gpuarrays.model.zarr import ATTRIBUTE
from gpuarrays.storage.location import canonical, locate
from gpuarrays.writing import geometry, labels, ngff, schedule
from gpuarrays.writing.attempt import Attempt, digest, shard_name
from gpuarrays.writing.options import Options
from gpuarrays.writing.output import Contents, Output
from gpuarrays.writing.staging import Job, Staging
from gpuarrays.writing.store import Store
from gpuarrays.writing.tasks import Tasks

Progress = Callable[[float], None]
"""Hears what share of the output is written: first what was there already, then at each shard."""

_OTHER_FORMATS = (".tif", ".tiff", ".svs", ".ndpi", ".dcm", ".png", ".jpg", ".jpeg")


@dataclass(frozen=True)
class Conversion:
    contents: Contents
    options: Options
    destination: Store
    overwrite: bool
    adds_label: bool = False
    """Whether the destination is among the labels of an image that exists."""

    def is_done(self) -> bool:
        """Whether the destination is what this slide and these options give."""
        extras = self.destination.attributes().get(ATTRIBUTE)
        same = isinstance(extras, dict) and extras.get("job") == self._job.digest
        return same and not self._staging().is_under_way()

    def run(self, progress: Progress | None = None) -> None:
        if reason := self.destination.why_unusable():
            raise ArgumentError(f"{self.destination} cannot be a destination, because {reason}")
        self._spare_the_sources()
        self._check_the_name()
        staging = self._staging()
        with staging.opened(
            self.options.shard_size or geometry.shard_size(self.contents.image.device)
        ):
            if not staging.is_published:
                output = Output(self.contents, replace(self.options, shard_size=staging.shard_size))
                extremes = _write_shards(output, staging.attempt, progress)
                # Only a slide's digest means anything to a later run.
                job = self._job.digest if self.contents.image.source else None
                staging.publish(output.documents(extremes, job))
            if self.adds_label:
                labels.register(self.destination, self.options.zarr_format)

    def _staging(self) -> Staging:
        return Staging(self.destination, self._job, overwrite=self.overwrite)

    @cached_property
    def _job(self) -> Job:
        contents, image, options = self.contents, self.contents.image, asdict(self.options)
        spacing, size = image.description.spacing, options.pop("shard_size")
        options |= {
            "shards": f"{size} B" if size else None,
            "axes": image.axes,
            "mpp": [spacing[axis] for axis in "xyz" if axis in spacing] or None,
            "channels": [asdict(channel) for channel in image.description.channels] or None,
            "labels": list(contents.labels),
            "associated": [
                *contents.associated,
                *["DICOM attributes"] * image.has_dicom_attributes,
            ],
            "on_error": image.source and image.source.options.on_error,
        }
        source = digest([each.token for each in contents.images])
        return Job(source, json.loads(json.dumps(options)))

    def _check_the_name(self) -> None:
        store = self.destination
        if store.name.lower().endswith(_OTHER_FORMATS) and not (self.adds_label or store.root()):
            raise ArgumentError(
                f"{store} is named as another format, and only Zarr is written: use NAME.ome.zarr"
            )

    def _spare_the_sources(self) -> None:
        store, destination = self.destination, canonical(self.destination.place)
        for file in {locate(file) for image in self.contents.images for file in image.files}:
            if canonical(file).is_relative_to(destination):
                raise DestinationExistsError(f"{store} holds {file}, which is being read")
            if destination.is_relative_to(canonical(file)) and not self.adds_label:
                raise DestinationExistsError(f"{store} lies in {file}, which is being read")


def _write_shards(output: Output, attempt: Attempt, progress: Progress | None) -> ngff.Extremes:
    arrays = [level for pyramid in output.pyramids for level in pyramid.levels]
    attempt.prepare(arrays)
    finished = attempt.finished()
    inputs = (pyramid.image.array for pyramid in output.pyramids)
    shared = share_work([array for array in inputs if isinstance(array, da.Array)])
    tasks = [
        Tasks(pyramid, attempt, finished, shared=shared and not pyramid.image.source)
        for pyramid in output.pyramids
    ]
    weights = {key: weight for each in tasks for key, weight in each.weights.items()}
    total, left = sum(math.prod(array.shape) for array in arrays), sum(weights.values())

    def report(key: Any = None) -> None:
        nonlocal left
        left -= weights.get(key, 0)
        if progress:
            progress(1 - left / total)

    report()
    if weights:
        graph = HighLevelGraph.merge(*(each.graph for each in tasks))
        schedule.run(graph, weights, report if progress else None)
        finished = attempt.finished()
    names = {shard_name(a, index) for a in arrays for index in np.ndindex(*map(len, a.shards))}
    if missing := names - finished.keys():
        raise StorageError(
            f"{len(missing)} of {len(names)} shards did not arrive in {attempt.image}; "
            "all workers have to see the same storage"
        )
    return _merged(finished)


def _merged(notes: Mapping[str, Any]) -> ngff.Extremes:
    extremes: dict[int, tuple[float, float]] = {}
    for channel, (low, high) in (entry for entries in notes.values() for entry in entries):
        least, greatest = extremes.get(channel, (low, high))
        extremes[channel] = min(low, least), max(high, greatest)
    return extremes
