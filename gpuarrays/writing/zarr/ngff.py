"""The OME-NGFF attributes of an image, of a label image and of a list of labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuarrays.model import Calibration, Channel, Description, Direction
from gpuarrays.model.axes import AXIS_TYPES, channel_count
from gpuarrays.model.layout import CHANNEL_COLOURS, RGB_NAMES, is_identity
from gpuarrays.model.zarr import METHODS, SYSTEMS, TRANSFORMS, VOLUME_METHODS
from gpuarrays.runtime.arrays import integer_range
from gpuarrays.writing.halve import Method
from gpuarrays.writing.image import UNNAMED
from gpuarrays.writing.zarr.arrays import ZarrArray

Extremes = Mapping[int, tuple[float, float]]
"""The least and the greatest finite value of each channel, where they were measured."""

_OWN, _WORLD = "physical", "world"


def image_attributes(
    format: str,
    levels: Sequence[ZarrArray],
    description: Description,
    method: Method,
    extremes: Extremes,
) -> dict[str, Any]:
    base, calibrations = levels[0], description.calibrations
    axes = {axis: calibrations.get(axis, Calibration()) for axis in base.plan.axes or ""}
    version = {"version": "0.4"} if format == "0.4" else {}
    steps = [level.plan.step for level in levels]
    multiscale = version | {
        "name": description.name or UNNAMED,
        "type": method,
        "metadata": (METHODS if {*steps[1:]} <= {(1, 2, 2)} else VOLUME_METHODS)[method],
        "axes": [
            {"name": axis, "type": AXIS_TYPES[axis]} | ({"unit": at.unit} if at.unit else {})
            for axis, at in axes.items()
        ],
        "datasets": [_dataset(axes, *each) for each in enumerate(np.cumprod(steps, 0).tolist())],
    }
    if format == "0.6":
        multiscale = _with_systems(multiscale, description.directions)
    attributes: dict[str, Any] = {"multiscales": [multiscale]}
    if description.label is None:
        attributes["omero"] = _rendering(base, description, extremes)
    else:
        label = {key: value for key, value in description.label.items() if key != "version"}
        attributes["image-label"] = label | version
    return nested(format, attributes)


def nested(format: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    return dict(attributes) if format == "0.4" else {"ome": {"version": format, **attributes}}


def needs_extremes(dtype: np.dtype[Any]) -> bool:
    """An 8-bit image is shown in its whole range."""
    return dtype.itemsize > 1


def _dataset(axes: Mapping[str, Calibration], level: int, zyx: Sequence[int]) -> dict[str, Any]:
    factors = dict(zip("zyx", zyx, strict=True))
    placed = [at.coarser(factors.get(axis, 1)) for axis, at in axes.items()]
    return {
        "path": str(level),
        TRANSFORMS: [
            {"type": "scale", "scale": [at.step for at in placed]},
            {"type": "translation", "translation": [at.origin for at in placed]},
        ],
    }


def _with_systems(
    multiscale: Mapping[str, Any], directions: Mapping[str, Direction]
) -> dict[str, Any]:
    """The same in version 0.6. The directions become a transform into a second system."""
    found = {key: value for key, value in multiscale.items() if key != "axes"}
    axes, own = multiscale["axes"], {"name": _OWN}
    found["datasets"] = [
        {
            "path": each["path"],
            TRANSFORMS: [
                {
                    "type": "sequence",
                    "input": {"path": each["path"]},
                    "output": own,
                    "transformations": each[TRANSFORMS],
                }
            ],
        }
        for each in multiscale["datasets"]
    ]
    # Readers that apply no affine transform still tell left from right by the nearest terms.
    headings = {axis: each.heading for axis, each in directions.items()}
    are_apart = len({each.nearest for each in directions.values()}) == len(directions)
    found[SYSTEMS] = [own | {"axes": _oriented(axes, headings if are_apart else {})}]
    affine, names = np.eye(len(axes), len(axes) + 1), [axis["name"] for axis in axes]
    rows = [*map(names.index, directions)]
    for row, each in zip(rows, directions.values(), strict=True):
        affine[rows, row], affine[rows, -1] = each.vector, each.offset
    if not is_identity(affine):
        anatomy = dict(zip(directions, directions[names[rows[0]]].anatomy, strict=True))
        found[SYSTEMS].append({"name": _WORLD, "axes": _oriented(axes, anatomy)})
        ends = {"input": own, "output": {"name": _WORLD}}
        found[TRANSFORMS] = [{"type": "affine", "affine": affine.tolist(), **ends}]
    return found


def _oriented(axes: Sequence[dict[str, Any]], terms: Mapping[str, str]) -> list[dict[str, Any]]:
    """As RFC-4 of OME-NGFF has it."""
    return [
        axis | {"orientation": {"type": "anatomical", "value": term}}
        if (term := terms.get(axis["name"]))
        else axis
        for axis in axes
    ]


def _rendering(base: ZarrArray, description: Description, extremes: Extremes) -> dict[str, Any]:
    count, channels = channel_count(base.plan.axes, base.plan.shape), description.channels
    colours = CHANNEL_COLOURS if count > 1 else ("FFFFFF",)
    is_rgba = tuple(channel.name for channel in channels) == (*RGB_NAMES, "alpha")
    entries = [
        ({"label": channel.name} if channel.name else {})
        | {
            "color": channel.colour or colours[n % len(colours)],
            "active": channel.active and not (is_rgba and n == len(RGB_NAMES)),
            "window": _window(base.plan.dtype, channel, extremes.get(n)),
        }
        | ({"inverted": True} if channel.inverted else {})
        for n, channel in enumerate(channels or [Channel()] * count)
    ]
    model = {"model": "color" if count > 1 else "greyscale"}
    return {"channels": entries, "rdefs": model | dict(description.first_view)}


def _window(
    dtype: np.dtype[Any], channel: Channel, extremes: tuple[float, float] | None
) -> dict[str, float]:
    """``min`` and ``max`` bound a viewer's slider, and ``start`` and ``end`` set it."""
    low, high = extremes or integer_range(dtype)
    if low >= high:
        low, high = (low, low + max(1, abs(low) / 2**20)) if low == high else (0, 1)
    start, end = channel.window or (low, high)
    low, high = integer_range(dtype) if dtype.kind != "f" else (low, high)
    low, high = channel.limits or (low, high)
    return {"min": min(low, start), "max": max(high, end), "start": start, "end": end}
