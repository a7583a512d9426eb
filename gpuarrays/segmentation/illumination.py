"""Which of a slide's pixels show its nuclei, and whether they are brightfield or fluorescence."""

from typing import Any

import dask.array as da
import numpy as np

from gpuarrays.color.overview import Picture, overview_of
from gpuarrays.color.tissue import coarse_picture
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_real_array
from gpuarrays.slide.slide import Slide

_GLANCE, _OVERVIEW = 512, 1 << 18
"""The edge of the square in the middle that is judged first, and the pixels of an overview."""
_GREY, _BLACK, _DIM, _BRIGHT = 0.02, 0.03, 0.1, 0.5
"""Shares of the full scale: a difference between channels, and three levels."""
_NEARLY_ALL = 0.9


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
