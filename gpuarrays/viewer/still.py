"""Checks of the arguments that choose what a still picture shows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.utils import format_bytes

from gpuarrays._util.settings import byte_size
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer, as_number, per_axis
from gpuarrays.slide.preview import colours
from gpuarrays.viewer.cutout import Cutout
from gpuarrays.viewer.image import Image


def box(region: Any, image: Image) -> tuple[int, int, int, int]:
    """(x, y, width, height), in whole pixels and cut off at the image's edges."""
    width, height = image.size()
    if region is None:
        return 0, 0, width, height
    try:
        x, y, across, down = (as_number("region", n, -math.inf) for n in region)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"region must be four numbers, (x, y, width, height), not {region!r}"
        ) from None
    left, right = max(math.floor(x), 0), min(math.ceil(x + across), width)
    top, bottom = max(math.floor(y), 0), min(math.ceil(y + down), height)
    if min(across, down, right - left, bottom - top) <= 0:
        raise ArgumentError(f"region={region!r} holds none of the {width} x {height} pixels")
    return left, top, right - left, bottom - top


def channels(wanted: Any, image: Image) -> list[int]:
    if wanted is None:
        return colours.shown(image.channels, rgb=image.rgb)
    names = [channel.name for channel in image.channels]
    listed = np.iterable(wanted) and not isinstance(wanted, str)
    # Cyclic staining repeats a name, such as DAPI, in each round. It means the first.
    known = {key: n for n, name in [*enumerate(names)][::-1] for key in (name, n, n - len(names))}
    try:
        picked = [known[each] for each in (wanted if listed else [wanted])]
    except (KeyError, TypeError):
        picked = []
    if not picked:
        raise ArgumentError(f"channels must be indices or names of {names}, not {wanted!r}")
    return picked


def plane(wanted: Any, image: Image) -> list[int]:
    """An index for each axis of the image's stack."""
    if wanted is None:
        return [length // 2 if axis == "z" else 0 for axis, length in image.stack]
    indices = [as_integer("plane", n) for n in (wanted if np.iterable(wanted) else [wanted])]
    lengths = [length for _, length in image.stack]
    pairs = list(zip(indices, lengths, strict=False))
    if len(indices) != len(lengths) or not all(-length <= n < length for n, length in pairs):
        raise ArgumentError(f"plane needs an index for each of {image.stack}, not {wanted!r}")
    return [n % length for n, length in pairs]


def window(contrast: Any) -> colours.Window:
    low, high = (as_number("contrast", n, -math.inf) for n in per_axis("contrast", contrast, 2))
    if low >= high:
        raise ArgumentError(f"contrast must be (low, high), not {contrast!r}")
    return low, high


def require_within(limit: int | str, cutouts: Sequence[Cutout], remedy: str) -> None:
    if (needed := sum(cutout.cost for cutout in cutouts)) > (allowed := byte_size("limit", limit)):
        raise ArgumentError(
            f"this picture would work through about {format_bytes(needed)}, and the limit is "
            f"{format_bytes(allowed)}. {remedy}, or raise limit="
        )
