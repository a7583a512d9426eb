"""The levels of a slide that a file holds."""

import math
import warnings
from dataclasses import replace
from typing import Any

import dask.array as da

from gpuarrays import formats, reader
from gpuarrays.errors import TruncatedFileWarning
from gpuarrays.graph import LevelSource, choose_chunks
from gpuarrays.model import (
    Calibration,
    Device,
    FileKey,
    Series,
    ZarrImage,
    grid_shape,
)
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.slide.metadata import Corrections, FileMetadata, checked
from gpuarrays.slide.pixels import FromFile, Pixels
from gpuarrays.storage.location import files_round, identify
from gpuarrays.storage.versions import revision


class Stored(FileMetadata):
    def __init__(
        self,
        file: FileKey,
        series: Series,
        given: Corrections,
        device: Device,
        options: reader.Options,
        clustered: bool,
        chunks: Any = "auto",
        *,
        stands_for_file: bool = False,
    ) -> None:
        """A slide stands for its whole file if the user chose no series."""
        if file.member:
            layout = reader.layout_of(file, series)
            count = sum(
                math.prod(grid_shape(each.shape, each.native_chunks)) for each in layout.levels
            )
            file = replace(file, revision=revision(file.inside(layout.group), count))
        super().__init__(file, series, given)
        self.device, self.options, self.clustered = device, options, clustered
        self.stands_for_file = stands_for_file
        self._chunks = [choose_chunks(level, device, chunks) for level in self.layout.levels]

    @property
    def original(self) -> "Stored":
        return self

    def array(self, level: int) -> da.Array:
        return self.source(level).to_dask(self._chunks[level])

    def pixels(self, level: int) -> Pixels:
        return FromFile.of(self.eager(level))

    def source(self, index: int | str) -> LevelSource:
        """Of a level, or of an associated image."""
        level, axes = self.layout.level(index), self.given.axes
        key = self.file, self.series, index, self.options
        return LevelSource(level.shape, level.dtype, self.device, *key, axes)

    def eager(self, index: int | str) -> LevelSource:
        """The same, to be read by this process."""
        options = replace(self.options, all_cores=True)
        if isinstance(index, str) and options.transport == "gds":
            options = replace(options, transport="auto")  # Labels are LZW, which the host decodes.
        device = "cpu" if self.clustered and why_no_gpu() else self.device
        return replace(self.source(index), device=device, options=options)

    def sibling(self, series: Series, *, corrected: bool) -> "Stored":
        """Another image of the same file, opened in the same way."""
        key = checked(replace(self.file, edition=0), series, self.options.on_error)
        return self._alike(*key, self.given if corrected else Corrections())

    def labels(self) -> dict[str, "Stored"]:
        file, found = self.file, {}
        for name, path in formats.label_paths(files_round(file), self.layout.group).items():
            if path is None:
                message = f"{self.path} lists the label image {name!r}, and does not hold it"
                warnings.warn(message, TruncatedFileWarning, stacklevel=3)
                continue
            if file.zipped:
                key = reader.current(replace(file, edition=0), ZarrImage(path))
            else:
                key = reader.current(identify(file.inside(path)), 0)
            found[name] = self._alike(*key, self._for_label(*key))
        return found

    def _alike(self, file: FileKey, series: Series, given: Corrections) -> "Stored":
        return Stored(file, series, given, self.device, self.options, self.clustered)

    def _for_label(self, file: FileKey, series: Series) -> Corrections:
        """The corrections that keep a label image over this one."""
        label, image = reader.layout_of(file, series), reader.layout_of(self.file, self.series)
        own, axes = label.levels[0], self.given.axes
        if axes:  # Beside the image's axes, it keeps any long one of its own.
            long = (a for a, n in zip(own.axes, own.shape, strict=True) if n > 1 and a not in axes)
            axes = "".join([*long, *(axis for axis in axes if axis in own.axes)])
        steps = {}
        for axis in self.given.steps.keys() & {*(axes or own.axes)}:
            ours, its = (
                each.description.calibrations.get(axis, Calibration()) for each in (image, label)
            )
            steps[axis] = self.given.steps[axis] * its.step / ours.step
        return Corrections(axes, steps)
