"""A still picture on matplotlib's axes, with a scale bar."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.optional import require
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_number
from gpuarrays.slide.preview import colours
from gpuarrays.viewer import still
from gpuarrays.viewer.cutout import Cutout
from gpuarrays.viewer.image import Image
from gpuarrays.viewer.layer import Layer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OVERSAMPLING = 1.5
"""Pixels for each of the figure's, which leaves some for a dense screen or a saved figure."""
_UNITS = ((1e3, "mm"), (1, "\N{MICRO SIGN}m"), (1e-3, "nm"))
_MASK_COLOUR = (0, 230, 118)


class _Box(NamedTuple):
    """In pixels of the image's level 0, from its corner."""

    x: float
    y: float
    width: float
    height: float


class _Part(NamedTuple):
    cutout: Cutout
    corner: tuple[float, float]
    pixel: tuple[float, float]
    """The width and height that a pixel of the cutout covers."""

    def draw(self, ax: "Axes", pixels: NDArray[Any], **style: Any) -> None:
        (x, y), (width, height) = self.corner, np.multiply(self.pixel, pixels.shape[1::-1])
        extent = (x - 0.5, x + width - 0.5, y + height - 0.5, y - 0.5)
        ax.imshow(pixels, extent=extent, origin="upper", **style)


def plot(
    image: Any,
    *,
    overlay: Any = None,
    opacity: float = 0.5,
    overlay_downsample: float | None = None,
    region: Sequence[float] | None = None,
    mpp: float | Sequence[float] | None = None,
    axes: str | None = None,
    channels: int | str | Sequence[int | str] | None = None,
    plane: int | Sequence[int] | None = None,
    contrast: Sequence[float] | None = None,
    limit: int | str = "1 GiB",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a slide or an array with matplotlib, with a scale bar, and return the axes.

    It reads the coarsest level that fills the axes, and shrinks each block where it is computed.
    The coordinates of the axes are pixels of level 0, so points can be drawn on top.

    Parameters
    ----------
    image
        A slide; a dask, CuPy or NumPy array; or a list of levels, finest first.
    overlay
        The same, with one channel, covering the whole image at any resolution. Booleans are a mask,
        integers are labels and floats are a heat map. False, label 0 and NaN are clear.
    opacity
        Of the overlay, from 0 to 1.
    overlay_downsample
        How many of the image's pixels one of the overlay's spans, such as the stride of windows.
        By default it follows from the shapes.
    region
        (x, y, width, height) of the part to draw, in pixels of level 0.
    mpp
        Micrometres per pixel, or (x, y). A slide has its own. With none, the bar counts pixels.
    axes
        A letter for each axis of an array, such as "czyx", if the guess from its shape is wrong.
    channels
        The indices or names of those to draw. By default those that `view` starts with.
    plane
        The index along each axis other than y, x and c. By default the middle of z, and else 0.
    contrast
        The values that are drawn as black and at full brightness. By default those in the file,
        0 and 255 for 8-bit RGB, and else percentiles of what is drawn.
    limit
        The bytes that computing the picture may work through, such as "20 GiB". Beyond it,
        `ArgumentError` is raised and nothing is computed.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> ga.plot(slide)
    >>> nuclei = ga.color.rgb2hed(slide[0])[..., 0] > 0.05
    >>> ga.plot(slide, overlay=nuclei, region=(2000, 1000, 800, 600))
    """
    kind: type[Axes] = require("matplotlib.axes", "matplotlib").Axes
    if not (ax is None or isinstance(ax, kind)):
        raise ArgumentError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    base, opacity = Image.of(image, axes, mpp), as_number("opacity", opacity, most=1)
    box, picked = _Box(*still.box(region, base)), still.channels(channels, base)
    window = None if contrast is None else still.window(contrast)
    indices = still.plane(plane, base)
    downsample = max(np.divide(box[2:], _room(ax))) / _OVERSAMPLING
    under = Layer.of(base)
    parts = [_part(under, box, downsample, indices, picked)]
    if overlay is not None:
        over = Layer.over(base, overlay, overlay_downsample)
        parts.append(_part(over, box, downsample, indices, [0]))
    still.require_within(limit, [part.cutout for part in parts], "Pass region= or a coarser level")
    pixels, *above = dask.compute(*(part.cutout.pixels() for part in parts))

    ax = ax or require("matplotlib.pyplot", "matplotlib").subplots()[1]
    chosen, rgb = [base.channels[n] for n in picked], base.rgb and picked == [0, 1, 2]
    windows = [window] * len(chosen) if window else colours.windows_of(pixels, chosen, rgb=rgb)
    if under.kind == "labels":
        parts[0].draw(ax, _tinted(pixels[..., 0]), interpolation="nearest")
    elif len(chosen) == 1:
        parts[0].draw(ax, pixels[..., 0], cmap="gray", vmin=windows[0][0], vmax=windows[0][1])
    else:
        parts[0].draw(ax, colours.blend(pixels, chosen, windows))
    for part, values in zip(parts[1:], above, strict=True):
        values = _tinted(values[..., 0]) if part.cutout.discrete else values[..., 0]
        part.draw(ax, values, alpha=opacity, interpolation="nearest")
    ax.set_xlim(box.x - 0.5, box.x + box.width - 0.5)
    ax.set_ylim(box.y + box.height - 0.5, box.y - 0.5)
    ax.set_aspect(base.mpp[1] / base.mpp[0] if base.mpp else 1)
    _add_scale_bar(ax, box.width, base.mpp[0] if base.mpp else None)
    return ax


def _room(ax: "Axes | None") -> tuple[float, float]:
    """The width and height of the axes, or of a new figure, in its pixels."""
    settings = require("matplotlib", "matplotlib").rcParams
    size = ax.bbox.size if ax else np.multiply(settings["figure.figsize"], settings["figure.dpi"])
    return max(1, size[0]), max(1, size[1])


def _part(
    layer: Layer, box: _Box, downsample: float, plane: Sequence[int], channels: Sequence[int]
) -> _Part:
    """`downsample` and `plane` are in terms of the image, though the layer may be its overlay."""
    image, scale = layer.image, layer.downsample
    plane = layer.plane_under([0 if axis is None else plane[axis] for axis in layer.follows])
    level, step = image.level_for(downsample / min(scale))
    across, down = np.multiply(scale, image.downsamples[level]).tolist()
    columns, rows = (
        range(min(math.floor(start / pixel), length - 1), math.ceil((start + size) / pixel))
        for start, size, pixel, length in zip(
            box[:2], box[2:], (across, down), image.size(level), strict=True
        )
    )
    cutout = image.cutout(level, rows, columns, step, plane, channels)
    return _Part(cutout, (columns.start * across, rows.start * down), (across * step, down * step))


def _tinted(labels: NDArray[Any]) -> NDArray[Any]:
    """As RGBA. Steps of the golden ratio give labels that are close hues that are not."""
    hues = labels.astype("u4") * ((math.sqrt(5) - 1) / 2) % 1
    tints = require("matplotlib", "matplotlib").colormaps["hsv"](hues, bytes=True)
    if labels.dtype == bool:
        tints[..., :3] = _MASK_COLOUR
    tints[..., 3] = 255 * (labels != 0)
    return np.asarray(tints)


def _add_scale_bar(ax: "Axes", width: float, mpp: float | None) -> None:
    """1, 2 or 5 times a power of ten, and at most a quarter of the width."""
    kind = require("mpl_toolkits.axes_grid1.anchored_artists", "matplotlib").AnchoredSizeBar
    most = width * mpp / 4 if mpp else max(1, width / 4)
    power = 10.0 ** math.floor(math.log10(most))
    length = max((n for n in (2, 5) if n * power <= most), default=1) * power
    size, unit = next((pair for pair in _UNITS if length >= pair[0]), _UNITS[-1])
    label = f"{length / size:,g} {unit}" if mpp else f"{length:,.0f} px"
    bar = kind(ax.transData, length / (mpp or 1), label, "lower right", 0.3, 0.5, 3)
    bar.size_bar.get_children()[0].set(linewidth=2, color="black")
    bar.txt_label.get_children()[0].set_color("black")
    bar.patch.set(facecolor="white", edgecolor="none", alpha=0.8)
    ax.add_artist(bar)
