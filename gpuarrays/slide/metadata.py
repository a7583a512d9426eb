"""What is known of a slide without reading its pixels. This does not import `dask.array`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from gpuarrays import formats, reader
from gpuarrays.errors import FormatError, TruncatedFileWarning
from gpuarrays.model import Entry, FileKey, Layout, Level, Series
from gpuarrays.storage.location import files_round

_ORIENTATIONS = {
    str(number): f"{number}: row 0 is the {row} and column 0 the {column}; pixels are as stored"
    for number, (row, column) in enumerate(
        [
            *(("top", "right"), ("bottom", "right"), ("bottom", "left"), ("left", "top")),
            *(("right", "top"), ("right", "bottom"), ("left", "bottom")),
        ],
        2,
    )
}
"""What TIFF's Orientation tag says, unless it is the usual 1."""


def checked(file: FileKey, series: Series, on_error: str) -> tuple[FileKey, Series]:
    """As `reader.current`. What the image has lost is refused, or announced."""
    file, series = reader.current(file, series)
    layout = reader.layout_of(file, series)
    if layout.passed_over:
        message = f"{file.path} may lack a level: {layout.passed_over[0]} is unreadable or cut off"
        warnings.warn(message, TruncatedFileWarning, stacklevel=3)
    if lost := layout.cut_off:
        part = "it" if lost == file.path else f"its file {lost}"
        message = f"{file.path} has lost levels, pages or metadata: {part} is cut off or damaged"
        if on_error == "raise":
            raise FormatError(f"{message}. Open with on_error='fill' to read what is left.")
        warnings.warn(message, TruncatedFileWarning, stacklevel=3)
    return file, series


class Metadata:
    """The part of a slide that its file's directories give."""

    def __init__(self, file: FileKey, series: Series) -> None:
        self._file, self._series = file, series

    @cached_property
    def _layout(self) -> Layout:
        return reader.layout_of(self._file, self._series)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    @property
    def path(self) -> str:
        """The absolute path of the file or store, or its URL without any credentials."""
        return self._file.path

    @property
    def series_names(self) -> tuple[str, ...]:
        """A name for each image of the file, in the order of their numbers.

        `gpuarrays.open` takes either as `series`. The fields of a plate have names such as "B/2/0",
        and an image with no name has its number as text. Photographs are in `associated` instead.
        """
        return tuple(entry.name for entry in entries_of(self))

    @property
    def axes(self) -> str:
        """A letter for each axis, in stored order, such as "yxc" or "czyx"."""
        return self._layout.levels[0].axes

    @property
    def spacing(self) -> Mapping[str, float | None]:
        """For every axis, the micrometres between level 0's samples, or None if unknown."""
        return {axis: self._layout.description.spacing.get(axis) for axis in self.axes}

    @property
    def mpp(self) -> tuple[float, float] | None:
        """Micrometres per pixel at level 0, as (x, y), or None if the file gives none."""
        spacing = self._layout.description.spacing
        return (spacing["x"], spacing["y"]) if {"x", "y"} <= spacing.keys() else None

    @property
    def downsamples(self) -> tuple[float, ...]:
        """How much coarser than level 0 each level is: the mean over x and y, as in OpenSlide.

        For OME-Zarr and DICOM it follows from the declared scales, if the shapes agree.
        """
        base = self._layout.levels[0]
        return self._layout.downsamples or tuple(
            (base.width / level.width + base.height / level.height) / 2
            for level in self._layout.levels
        )

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """A name for each index of the c axis, or None if they are unknown."""
        channels = self._layout.description.channels
        if "c" not in self.axes or not any(channel.name for channel in channels):
            return None
        return tuple(channel.name or "" for channel in channels)

    @property
    def properties(self) -> Mapping[str, str]:
        """The file's text fields, under names such as "aperio.AppMag" and "tiff.Software"."""
        return dict(self._layout.description.properties)

    @property
    def icc_profile(self) -> bytes | None:
        """The embedded colour profile. It is never applied to the pixels."""
        return self._layout.description.icc_profile


def entries_of(slide: Metadata) -> Iterator[Entry]:
    """The images of a slide's file."""
    return formats.list_series(files_round(slide._file), slide._layout)


def summary_of(slide: Metadata, route: Callable[[Level], str]) -> dict[str, Any]:
    """What ``gpuarrays info`` and a notebook show, as values that JSON can hold."""
    layout = slide._layout
    return {
        "path": slide.path,
        "format": layout.format,
        "axes": slide.axes,
        "dtype": str(layout.levels[0].dtype),
        "mpp": slide.mpp,
        "spacing": {axis: step for axis, step in slide.spacing.items() if step},
        "channel_names": slide.channel_names,
        "orientation": _ORIENTATIONS.get(layout.description.properties.get("tiff.Orientation", "")),
        "associated": list(layout.associated),
        "levels": [
            {
                "shape": level.shape,
                "downsample": downsample,
                "tile_shape": (
                    level.native_chunks[level.y_axis],
                    level.native_chunks[level.x_axis],
                ),
                "encoding": level.codec,
                "route": route(level),
            }
            for level, downsample in zip(layout.levels, slide.downsamples, strict=True)
        ],
    }
