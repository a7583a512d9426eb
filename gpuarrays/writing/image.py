"""What is to be written: pixels, with axes and a description, from checked arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import LevelSource, files_behind
from gpuarrays.graph.arguments import as_array, as_number
from gpuarrays.graph.recover import source_of
from gpuarrays.model import Calibration, Channel, Description, Device
from gpuarrays.model.layout import as_colour
from gpuarrays.model.zarr import AXIS_TYPES
from gpuarrays.runtime.arrays import device_of
from gpuarrays.slide.slide import Slide, source_in


@dataclass(frozen=True)
class Image:
    array: Any
    """A dask, CuPy or NumPy array."""
    axes: str | None = None
    description: Description = field(default_factory=Description)
    source: LevelSource | None = None
    """The slide's level, if it is one."""

    @property
    def token(self) -> str:
        """Stands for the pixels. A slide's does not depend on the device or on its blocks."""
        if self.source:
            file = self.source.file
            return tokenize(
                file.path, file.size, file.mtime_ns, self.source.series, self.source.index
            )
        return str(self.array.name if isinstance(self.array, da.Array) else tokenize(self.array))

    @property
    def device(self) -> Device:
        source = source_of(self.array) if isinstance(self.array, da.Array) else None
        return source.device if source else device_of(getattr(self.array, "_meta", self.array))

    @property
    def grain(self) -> tuple[int, ...]:
        """The shape of what is computed together."""
        if not isinstance(self.array, da.Array):
            return tuple(n if n <= 4 else 1 for n in self.array.shape)
        source = source_of(self.array)
        return source.grain if source else tuple(map(int, self.array.chunksize))

    @property
    def fill(self) -> float:
        return self.source.level.background if self.source else 0

    @property
    def files(self) -> set[str]:
        if isinstance(self.array, da.Array):
            return files_behind(self.array)
        return {str(path)} if (path := getattr(self.array, "filename", None)) else set()


def as_image(
    value: Any, axes: str | None = None, mpp: Any = None, channels: Any = None, *, ome: bool = True
) -> Image:
    """`ome` asks for what OME-Zarr can hold, and not just any array."""
    image = Image(value) if not isinstance(value, Slide) else _of_slide(value)
    array = as_array(image.array)
    if not array.size or not array.ndim:
        raise ArgumentError(f"an array of shape {array.shape} has no pixels")
    if ome and array.dtype.kind == "c":
        raise ArgumentError(f"an image cannot hold {array.dtype}; write abs(x), or format='array'")
    if axes is None and image.axes:
        axes = _with_known_letters(image.axes) if ome else None
    if ome or axes is not None:
        axes = _checked_axes(axes, array.ndim)
    description = image.description
    if image.axes and axes and axes != image.axes:
        description = _renamed(description, image.axes, axes)
    elif image.axes and len({*image.axes}) == len(image.axes):
        axes = image.axes
    if mpp is not None:
        description = replace(description, calibrations=_calibrated(description, mpp))
    if channels is not None:
        count = array.shape[axes.index("c")] if axes and "c" in axes else 1
        description = replace(description, channels=_channels(channels, count))
    # A memory map stays one, so that its file is known.
    array = value if isinstance(value, np.memmap) else array
    return Image(array, axes, description, image.source)


def as_label(
    name: Any, value: Any, axes: str, shape: Sequence[int], of: Description, own: str | None = None
) -> Image:
    """A label image of one with these axes and this shape. Axes that it lacks get length 1."""
    named = isinstance(name, str) and name.isprintable() and not {*name} & {*"/\\"}
    if not named or name in ("", "zarr.json") or name.startswith((".", "__")):
        raise ArgumentError(f"{name!r} cannot name a label image: it has to suit a folder")
    label = _of_slide(value) if isinstance(value, Slide) else Image(as_array(value))
    array = label.array.astype(np.uint8) if label.array.dtype == bool else label.array
    if array.dtype.kind not in "iu":
        raise ArgumentError(f"label image {name!r} must hold integers, not {array.dtype}")
    by_rank = {len(option): option for option in ("yx", axes.replace("c", ""), axes)}
    own = _checked_axes(own, array.ndim) if own else label.axes or by_rank.get(array.ndim, "")
    lengths = dict(zip(axes, shape, strict=True))
    pairs = zip(own, array.shape, strict=False)
    if not own or any(
        n != lengths.get(a) and (n != 1 or a in "yx" or a not in axes) for a, n in pairs
    ):
        raise ArgumentError(
            f"label image {name!r} has shape {array.shape}, which does not suit an image of "
            f"{tuple(shape)} with axes {axes!r}"
        )
    metadata = {**(label.description.label or {}), "source": {"image": "../../"}}
    description = Description(of.calibrations, label=metadata)
    return Image(array, own, description, label.source if array is label.array else None)


def associated_images(slide: Any, wanted: bool | Sequence[str]) -> dict[str, Image]:
    held = list(slide.associated) if isinstance(slide, Slide) else []
    names = held * wanted if isinstance(wanted, bool) else np.atleast_1d(wanted).tolist()
    if missing := [name for name in names if name not in held]:
        raise ArgumentError(f"there is no associated image {missing[0]!r}, only {held}")
    sources = {name: source_in(slide, name) for name in names}
    return {name: Image(s.to_dask(-1), s.level.axes, source=s) for name, s in sources.items()}


def _of_slide(slide: Slide) -> Image:
    source = source_in(slide, 0)
    return Image(slide[0], slide.axes, source.layout.description, source)


def _with_known_letters(axes: str) -> str:
    """A stack whose kind the file does not give is taken to be in z, or else in t or c."""
    spare = (axis for axis in "ztc" if axis not in axes)
    return "".join(axis if axis in AXIS_TYPES else next(spare, axis) for axis in axes)


def _checked_axes(axes: Any, ndim: int) -> str:
    if axes is None and ndim == 2:
        return "yx"
    letters = {*axes} if isinstance(axes, str) else set()
    if not ({*"yx"} <= letters <= {*AXIS_TYPES} and len(axes) == len(letters) == ndim):
        raise ArgumentError(
            f"axes must name each of the {ndim} dimensions with its own letter of 'tczyx', "
            f"y and x among them, such as 'yxc'; not {axes!r}"
        )
    return str(axes)


def _renamed(description: Description, old: str, new: str) -> Description:
    """What is known of an axis holds only while it keeps its kind."""
    kept = {a: b for a, b in zip(old, new, strict=True) if AXIS_TYPES.get(a) == AXIS_TYPES[b]}
    calibrations = {kept[a]: at for a, at in description.calibrations.items() if a in kept}
    channels = description.channels if old.find("c") == new.find("c") else ()
    return replace(description, calibrations=calibrations, channels=channels)


def _calibrated(description: Description, mpp: Any) -> dict[str, Calibration]:
    try:
        steps = [float(step) for step in (mpp if np.ndim(mpp) else (mpp, mpp))]
    except (ValueError, TypeError):
        steps = []
    if len(steps) not in (2, 3) or not all(0 < step < math.inf for step in steps):
        raise ArgumentError(f"mpp must be a positive number, (x, y) or (x, y, z), not {mpp!r}")
    given = {axis: Calibration.micrometres(step) for axis, step in zip("xyz", steps, strict=False)}
    return {**description.calibrations, **given}


def _channels(given: Any, count: int) -> tuple[Channel, ...]:
    entries = [given] if isinstance(given, str | Mapping) or not np.iterable(given) else [*given]
    if len(entries) != count:
        raise ArgumentError(f"channels has {len(entries)} entries for {count} channels")
    return tuple(_channel({"name": e} if isinstance(e, str) else e) for e in entries)


def _channel(entry: Any) -> Channel:
    if not (isinstance(entry, Mapping) and {*entry} <= {"name", "color", "window"}):
        raise ArgumentError(f"a channel is a name, or a dict of name, color and window: {entry!r}")
    name, colour, window = map(entry.get, ("name", "color", "window"))
    if colour is not None and not as_colour(colour):
        raise ArgumentError(f"a color is six hexadecimal digits, such as 'FF00FF', not {colour!r}")
    if window is not None:
        if np.shape(window) != (2,):
            raise ArgumentError(f"a window is (start, end), not {window!r}")
        window = tuple(as_number("a window's end", end, least=-math.inf) for end in window)
    return Channel(None if name is None else str(name), as_colour(colour), window)
