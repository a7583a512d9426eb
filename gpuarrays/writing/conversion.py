"""One conversion, from its checks to its published output."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from gpuarrays.errors import ArgumentError, DestinationExistsError, StorageError
from gpuarrays.model.zarr import ATTRIBUTE
from gpuarrays.storage.location import locate
from gpuarrays.writing import geometry, labels, ngff, schedule
from gpuarrays.writing.options import Options
from gpuarrays.writing.output import Contents, Output
from gpuarrays.writing.staging import Attempt, Job, Staging, shard_name
from gpuarrays.writing.store import Store
from gpuarrays.writing.tasks import Tasks

Progress = Callable[[float], None]
"""Hears what share of the output is written: first what was there already, then at each shard."""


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
        job, extras = self._job(), self.destination.attributes().get(ATTRIBUTE)
        same = isinstance(extras, dict) and extras.get("job") == job.digest
        return same and not Staging(self.destination, job, overwrite=False).exists()

    def run(self, progress: Progress | None = None) -> None:
        if reason := self.destination.why_unusable():
            raise ArgumentError(f"{self.destination} cannot be a destination, because {reason}")
        self._spare_the_sources()
        job = self._job()
        size = self.options.shard_size or geometry.shard_size(self.contents.image.device)
        output = Output(self.contents, replace(self.options, shard_size=size))
        staging = Staging(self.destination, job, overwrite=self.overwrite)
        with staging.opened(size):
            if staging.shard_size != size:
                output = Output(self.contents, replace(self.options, shard_size=staging.shard_size))
            if not staging.is_whole:
                extremes = _write_shards(output, staging.attempt, progress)
                # Only a slide's digest means anything to a later run.
                digest = job.digest if self.contents.image.source else None
                staging.complete(output.documents(extremes, digest))
            staging.publish()
            if self.adds_label:
                labels.register(self.destination, self.options.zarr_format)

    def _job(self) -> Job:
        contents, image = self.contents, self.contents.image
        options = asdict(self.options) | {
            "axes": image.axes,
            "mpp": repr(sorted(image.description.spacing.items())),
            "channels": repr(image.description.channels),
            "labels": list(contents.labels),
            "associated": list(contents.associated),
            "on_error": image.source and image.source.options.on_error,
        }
        return Job(tokenize([each.token for each in contents.images]), options)

    def _spare_the_sources(self) -> None:
        destination = PurePosixPath(str(self.destination))
        for path in {file for image in self.contents.images for file in image.files}:
            source = PurePosixPath(str(locate(path)))
            if source.is_relative_to(destination):
                raise DestinationExistsError(
                    f"{self.destination} holds {path}, which is being read"
                )
            inside = destination.is_relative_to(source) and not self.adds_label
            if inside and self.destination.names():
                raise DestinationExistsError(
                    f"{self.destination} is part of {path}, which is being read"
                )


def _write_shards(output: Output, attempt: Attempt, progress: Progress | None) -> ngff.Extremes:
    arrays = [level for pyramid in output.pyramids for level in pyramid.levels]
    attempt.prepare(arrays)
    finished = attempt.finished()
    tasks = [Tasks(pyramid, attempt, finished) for pyramid in output.pyramids]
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
