"""Brightfield and fluorescence: which a slide is, and how their nuclei differ."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import dask.array as da
import numpy as np

from gpuarrays.color.overview import Picture, overview_of
from gpuarrays.color.tissue import coarse_picture
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_real_array
from gpuarrays.segmentation.recipe import Recipe
from gpuarrays.slide.slide import Slide

_GLANCE, _OVERVIEW = 512, 1 << 18
"""The edge of the square in the middle that is judged first, and the pixels of an overview."""
_GREY, _BLACK, _DIM, _BRIGHT = 0.02, 0.03, 0.1, 0.5
"""Shares of the full scale: a difference between channels, and three levels."""
_NEARLY_ALL = 0.9
_STRAY_LIGHT = 0.2
"""A share of white that caps the densities."""
_MOST_GREEN, _EOSIN = 2, 0.3
"""A nucleus absorbs up to twice as much green as red. This share of any more is taken from red."""
_PADDING, _PADDING_NOISE = 0.01, 5
"""Pixels up to this share of white count as so noisy that no nucleus is made of them."""
_ROUNDING_NOISE, _UNEVEN_LIGHT = 0.5, 0.0002
"""The least noise of fluorescence: that of integers, and a share of any value."""


@dataclass(frozen=True)
class Brightfield(Recipe):
    white: float

    reach, level, lowest, faintest, largest_hole, weighs_clutter = 3, 0.9, 0.7, 0.12, 0.4, True

    def signal(self, channels: list[Any]) -> tuple[Any, Any]:
        """Haematoxylin and DAB absorb red, and eosin and red cells hardly do. All absorb green."""
        gain = 1 / (self.white * (1 + _STRAY_LIGHT))
        red, green = (
            -np.log(np.maximum(each.astype("f8"), 0) * gain + _STRAY_LIGHT / (1 + _STRAY_LIGHT))
            for each in channels[:2]
        )
        is_padding = reduce(np.maximum, channels) <= _PADDING * self.white
        eosin = np.maximum(green - _MOST_GREEN * red, 0)
        return red - _EOSIN * eosin, is_padding.astype("f4") * _PADDING_NOISE

    def score(self, depth: Any, contrast: Any, noise: Any, wide: Any, clutter: Any) -> Any:
        """Fibres and cytoplasm are thinner than nuclei, and paler for the edges round them."""
        # Distances run to the centres of pixels, half a pixel beyond the outline.
        thickness, clutter = (depth - 0.5) / self.diameter[0], clutter * self.diameter[0]
        return 66 * thickness * (contrast / clutter) * (contrast > 3 * noise)


@dataclass(frozen=True)
class Fluorescence(Recipe):
    reach, level, lowest, largest_hole, dips, relief = 8, 0.7, 0.2, 0.2, 2, 0.2

    def signal(self, channels: list[Any]) -> tuple[Any, Any]:
        (values,) = channels
        rounding = _ROUNDING_NOISE if values.dtype.kind in "iu" else 0
        return values.astype("f8"), _UNEVEN_LIGHT * abs(values.astype("f4")) + rounding

    def score(self, depth: Any, contrast: Any, noise: Any, wide: Any, clutter: Any) -> Any:
        """Noise gives specks a contrast that follows from its slopes. Debris is dim or thin."""
        clear = contrast - 0.15 * self.diameter[0] * clutter
        return depth * (clear / noise) * (contrast / wide) / 12


def nuclear_pixels(slide: Slide, channel: str | int | None) -> tuple[da.Array, float | None]:
    """Level 0 as y, x and one channel; or in brightfield as y, x and RGB, with the full scale."""
    lengths = dict(zip(slide.axes, slide[0].shape, strict=True))
    if stacked := [f"{n} along {a}" for a, n in lengths.items() if a not in "yxc" and n != 1]:
        raise ArgumentError(
            f"nuclei are found in one plane, but the slide has {' and '.join(stacked)}; pick or "
            "project one, and give slide.with_pixels(plane)"
        )
    count, names = lengths.get("c", 1), slide.channel_names
    if channel is None and count > 1:
        initials = "".join(name[:1].lower() for name in names[:3]) if names else "rgb"
        could_be_rgb = count in (3, 4) and initials == "rgb"
        kind, white = _judged(slide) if could_be_rgb else ("channels", 0)
        if kind == "brightfield":
            return _arranged(slide[0], slide.axes, "yxc")[..., :3], white
        if kind != "grey":
            raise ArgumentError(
                "the slide looks like fluorescence, so say with channel= which of its channels "
                f"shows the nuclei: {names or f'0 to {count - 1}'}"
            )
    picked = slide.channel(0 if channel is None else channel)
    return _arranged(picked, slide.axes.replace("c", ""), "yx")[..., None], None


def _arranged(array: Any, axes: str, wanted: str) -> Any:
    array = as_real_array(array)[tuple(slice(None) if axis in wanted else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in wanted]
    return array.transpose([kept.index(axis) for axis in wanted])


def _judged(slide: Slide) -> tuple[str, float]:
    """What an RGB slide shows, and its full scale. Its middle mostly settles that."""
    whole = coarse_picture(slide, -1)
    middle = [slice(None)] * whole.array.ndim
    for axis, length in zip(whole.plane, whole.shape, strict=True):
        middle[axis] = slice(max(0, (length - _GLANCE) // 2), (length + _GLANCE) // 2)
    for picture in (Picture(whole.array[*middle], whole.plane, whole.channel_axis), whole):
        overview = overview_of(picture, _OVERVIEW)
        low, mid, high = np.sort(overview.colours, axis=0)
        is_grey, is_lit = (high - low).max() <= _GREY * high.max(), high > _BLACK
        mid, high = mid[is_lit], high[is_lit]  # What is black may be padding.
        if not high.size:
            share = 0.0
        elif is_grey:  # Dark objects skew the values downwards.
            share = np.mean(high > _BRIGHT) * (np.mean((high - high.mean()) ** 3) < 0)
        else:  # A section lets much of the light through, and in more than one colour.
            share = np.mean((mid > _DIM) & (high > high.max() / 3))
        if share > _NEARLY_ALL and not is_grey:
            break
    return "brightfield" if share > 1 / 2 else "grey" if is_grey else "channels", overview.scale
