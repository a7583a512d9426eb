"""Checks the arguments that describe images and their labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_array, as_number
from gpuarrays.model import Calibration, Channel, Description
from gpuarrays.model.axes import AXIS_TYPES, channel_count, guess_axes
from gpuarrays.model.layout import as_colour
from gpuarrays.slide.arguments import as_letters, as_steps
from gpuarrays.slide.dataarrays import are_dataarrays, from_dataarrays, require_same_place
from gpuarrays.slide.slide import Slide, as_slide, pyramid_of
from gpuarrays.writing.image import Image
from gpuarrays.writing.staging import SUFFIX


@dataclass(frozen=True)
class Frame:
    """Where an image's level 0 lies."""

    axes: str
    shape: tuple[int, ...]
    calibrations: Mapping[str, Calibration]


def as_image(
    value: Any, axes: str | None = None, mpp: Any = None, channels: Any = None, *, ome: bool = True
) -> Image:
    """`ome` asks for what OME-Zarr can hold, and not just any array."""
    image = _of(value)
    array = image.array
    if not array.size or not array.ndim:
        raise ArgumentError(f"an array of shape {array.shape} has no pixels")
    if ome and array.dtype.kind == "c":
        raise ArgumentError(f"an image cannot hold {array.dtype}; write abs(x), or format='array'")
    if axes is None and image.axes:
        axes = _with_known_letters(image.axes) if ome else None
        image = replace(image, assumes_z="z" not in image.axes)
    if ome or axes is not None:
        axes = _checked_axes(axes, array.ndim)
    description = image.description
    if image.axes and axes and axes != image.axes:
        description = _renamed(description, image.axes, axes)
    elif image.axes and len({*image.axes}) == len(image.axes):
        axes = image.axes
    if mpp is not None:
        description = description.with_steps(as_steps(mpp))
    if channels is not None:
        count = channel_count(axes or guess_axes(array.shape), array.shape)
        description = replace(description, channels=_channels(channels, count))
    if description.label:  # It no longer lies under its image.
        label = {key: entry for key, entry in description.label.items() if key != "source"}
        description = replace(description, label=label)
    return replace(image, axes=axes, description=description)


def as_label(name: Any, value: Any, frame: Frame, axes: str | None = None) -> Image:
    """A label image that covers an image's level 0."""
    label = own_label(name, value)
    array, by_rank = label.array, ("yx", frame.axes.replace("c", ""), frame.axes)
    guess = label.axes or {len(option): option for option in by_rank}.get(array.ndim)
    axes = _checked_axes(axes, array.ndim) if axes else guess
    lengths = dict(zip(frame.axes, frame.shape, strict=True))
    allowed = {axis: {n} if axis in "yx" else {n, 1} for axis, n in lengths.items()}
    if not axes or any(n not in allowed.get(a, ()) for a, n in zip(axes, array.shape, strict=True)):
        raise ArgumentError(
            f"label image {name!r} has shape {array.shape}, which does not suit an image of "
            f"{frame.shape} with axes {frame.axes!r}"
        )
    if are_dataarrays(value):
        require_same_place(from_dataarrays(value), frame.axes, frame.shape, frame.calibrations)
    description = replace(label.description, calibrations=frame.calibrations)
    return replace(label, axes=axes, description=description)


def own_label(name: Any, value: Any) -> Image:
    """A label image, which stays where its own metadata puts it."""
    named = isinstance(name, str) and name.isprintable() and not {*name} & {*"/\\"}
    if (
        not named
        or name in ("", "zarr.json")
        or name.startswith((".", "__"))
        or name.endswith(SUFFIX)
    ):
        raise ArgumentError(f"{name!r} cannot name a label image: it has to suit a folder")
    label = _of(value)
    if label.array.dtype.kind not in "biu":
        raise ArgumentError(f"label image {name!r} must hold integers, not {label.array.dtype}")
    metadata = {**(label.description.label or {}), "source": {"image": "../../"}}
    given = label.description
    description = Description(name, given.calibrations, properties=given.properties, label=metadata)
    return replace(
        label, axes=label.axes and _with_known_letters(label.axes), description=description
    )


def associated_images(slide: Any, wanted: bool | Sequence[str]) -> dict[str, Image]:
    held = list(slide.associated) if isinstance(slide, Slide) else []
    names = held * wanted if isinstance(wanted, bool) else np.atleast_1d(wanted).tolist()
    if missing := [name for name in names if name not in held]:
        raise ArgumentError(f"there is no associated image {missing[0]!r}, only {held}")
    opened = pyramid_of(slide).original if names else None
    sources = {name: opened.eager(name) for name in names if opened}
    return {
        name: Image(s.to_dask(-1), s.level.axes, source=s, fill=s.level.background)
        for name, s in sources.items()
    }


def _of(value: Any) -> Image:
    if isinstance(value := as_slide(value), Slide):
        held = pyramid_of(value)
        first = held.original.source(0) if held.original else None
        source = first if held is held.original else None
        given = held.description
        return Image(held.array(0), held.axes, given, source, first, held.background, given)
    array = as_array(value)
    # A memory map stays one, so that its file is known.
    return Image(value if isinstance(value, np.memmap) else array)


def _with_known_letters(axes: str) -> str:
    """A stack whose kind the file does not give is taken to be in z, or else in t or c."""
    spare = (axis for axis in "ztc" if axis not in axes)
    return "".join(axis if axis in AXIS_TYPES else next(spare, axis) for axis in axes)


def _checked_axes(axes: Any, ndim: int) -> str:
    return "yx" if axes is None and ndim == 2 else as_letters(axes, "".join(AXIS_TYPES), ndim)


def _renamed(description: Description, old: str, new: str) -> Description:
    """What is known of an axis holds only while it keeps its kind."""
    kept = {a: b for a, b in zip(old, new, strict=True) if AXIS_TYPES.get(a) == AXIS_TYPES[b]}
    calibrations = {kept[a]: at for a, at in description.calibrations.items() if a in kept}
    channels = description.channels if old.find("c") == new.find("c") else ()
    return replace(description, calibrations=calibrations, channels=channels, first_view={})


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
