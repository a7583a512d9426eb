"""What is known of a slide without reading its pixels. This does not import `dask.array`."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuarrays import formats, reader
from gpuarrays.errors import ArgumentError, FormatError, TruncatedFileWarning
from gpuarrays.formats.units import SECONDS
from gpuarrays.model import Calibration, Channel, Description, Entry, FileKey, Layout, Level, Series
from gpuarrays.model.axes import channel_count
from gpuarrays.model.layout import RGB_NAMES
from gpuarrays.slide.grids import Factors, level_factors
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


def measured(axis: str, at: Calibration) -> Calibration | None:
    """In micrometres, or in seconds along t. None if its unit is unknown."""
    if axis == "t" and (seconds := SECONDS.get(at.unit or "")):
        return Calibration(at.step * seconds, "second", at.origin * seconds)
    return at if at.unit == "micrometer" else None


class Corrections(NamedTuple):
    """What a user says of an image, in place of its file."""

    axes: str | None = None
    steps: Mapping[str, float] = {}
    """Micrometres, by axis."""
    channel_names: tuple[str, ...] | None = None

    def applied(self, description: Description, axes: str, shape: Sequence[int]) -> Description:
        if lacking := [axis for axis in self.steps if axis not in axes]:
            problem = f"mpp has a step along {lacking[0]}, but the axes are {axes!r}"
            raise ArgumentError(f"{problem}; name that axis with axes=")
        description = description.with_steps(self.steps)
        if (names := self.channel_names) is None:
            return description
        if len(names) != (count := channel_count(axes, shape)):
            hint = "; name the channels' axis with axes=" * ("c" not in axes)
            raise ArgumentError(
                f"channel_names has {len(names)} names, for {count} in {axes!r} of {shape}{hint}"
            )
        known = description.channels
        if not known or tuple(each.name for each in known[:3]) == RGB_NAMES != names[:3]:
            known = (Channel(),) * count
        pairs = zip(known, names, strict=True)
        return replace(description, channels=tuple(replace(c, name=name) for c, name in pairs))


class Metadata:
    """The levels of a slide, and what their samples mean."""

    path: str
    """Empty if it has no file."""
    axes: str
    dtype: np.dtype[Any]
    background: float
    description: Description
    shapes: Sequence[tuple[int, ...]]
    factors: Sequence[Factors]
    downsamples: tuple[float, ...]
    is_named_by_user: bool
    """A file's name for its only channel is not among `channel_names`, but a user's is."""

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path or "the image"

    @property
    def plane(self) -> tuple[int, int]:
        """The positions of the axes y and x."""
        return self.axes.index("y"), self.axes.index("x")

    @property
    def measures(self) -> dict[str, Calibration]:
        """The calibrations whose unit is known, in micrometres and seconds."""
        stated = self.description.calibrations.items()
        return {axis: found for axis, at in stated if (found := measured(axis, at))}

    @property
    def mpp(self) -> tuple[float, float] | None:
        return self.description.mpp

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        names = tuple(channel.name or "" for channel in self.description.channels)
        return names if any(names) and ("c" in self.axes or self.is_named_by_user) else None

    @property
    def is_discrete(self) -> bool:
        return self.description.is_discrete(self.dtype)

    def number(self, level: int) -> int:
        """A level's, counted from the finest."""
        count = len(self.shapes)
        if not -count <= operator.index(level) < count:
            raise IndexError(f"{self.name} has levels 0 to {count - 1}, and no level {level}")
        return operator.index(level) % count

    def scale(self, level: int) -> tuple[float, float]:
        """What the y and x of a location in level 0 are divided by, to find it in a level."""
        y, x = self.plane
        return self.factors[level][y], self.factors[level][x]

    def depth(self, level: int) -> tuple[int, float]:
        """A level's length along z, and how many planes of level 0 one of its own spans."""
        z = self.axes.find("z")
        return (self.shapes[level][z], self.factors[level][z]) if z >= 0 else (1, 1.0)

    def summary(self) -> dict[str, Any]:
        """What ``gpuarrays info`` and a notebook show, as values that JSON can hold."""
        known = self.measures
        measures = {axis: known[axis] for axis in self.axes if axis in known}
        pairs = zip(self.shapes, self.downsamples, strict=True)
        return {
            "axes": self.axes,
            "dtype": str(self.dtype),
            "mpp": self.mpp,
            "spacing": {axis: at.step for axis, at in measures.items()},
            "origin": {axis: at.origin for axis, at in measures.items()},
            "channel_names": self.channel_names,
            "levels": [{"shape": shape, "downsample": downsample} for shape, downsample in pairs],
        }


class FileMetadata(Metadata):
    """What a file's directories give. It pickles without them."""

    def __init__(self, file: FileKey, series: Series, given: Corrections) -> None:
        self.file, self.series, self.given = file, series, given
        layout, base = self.layout, self.layout.levels[0]
        self.path, self.axes, self.dtype = file.path, base.axes, base.dtype
        self.background, self.is_named_by_user = base.background, bool(given.channel_names)
        self.shapes = [level.shape for level in layout.levels]
        declared = layout.factors or [dict.fromkeys("yx", n) for n in layout.downsamples or ()]
        self.downsamples = tuple((each["y"] + each["x"]) / 2 for each in declared) or tuple(
            (base.width / level.width + base.height / level.height) / 2 for level in layout.levels
        )
        pairs, self._by_axis = itertools.zip_longest(self.shapes, declared), bool(layout.factors)
        self.factors = [level_factors(base.axes, base.shape, *pair) for pair in pairs]

    def scale(self, level: int) -> tuple[float, float]:
        """OpenSlide's one number, unless the file has its own for each axis."""
        return super().scale(level) if self._by_axis else (self.downsamples[level],) * 2

    @cached_property
    def layout(self) -> Layout:
        layout = reader.layout_of(self.file, self.series, self.given.axes)
        base = layout.levels[0]
        description = self.given.applied(layout.description, base.axes, base.shape)
        return replace(layout, description=description)

    @property
    def description(self) -> Description:  # type: ignore[override]
        return self.layout.description

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layout"}

    def entries(self) -> Iterator[Entry]:
        """The images of the file."""
        return formats.list_series(files_round(self.file), self.layout)

    def summary_with(self, route: Callable[[Level], str]) -> dict[str, Any]:
        """The `summary`, and how the image is stored."""
        layout, summary = self.layout, self.summary()
        for entry, level in zip(summary["levels"], layout.levels, strict=True):
            edges = dict(zip(self.axes, level.native_chunks, strict=True))
            tile = tuple(edges[axis] for axis in ("zyx" if edges.get("z", 1) > 1 else "yx"))
            entry |= {"tile_shape": tile, "encoding": level.codec, "route": route(level)}
        orientation = _ORIENTATIONS.get(layout.description.properties.get("tiff.Orientation", ""))
        stored = {"orientation": orientation, "associated": list(layout.associated)}
        return {"path": self.path, "format": layout.format} | summary | stored
