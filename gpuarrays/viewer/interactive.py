"""`view`."""

from typing import TYPE_CHECKING, Any

from gpuarrays._util.optional import require
from gpuarrays._util.settings import byte_size
from gpuarrays.viewer.image import Image

if TYPE_CHECKING:
    from gpuarrays.viewer.widget import View


def view(
    image: Any,
    *,
    overlay: Any = None,
    opacity: float = 0.5,
    overlay_downsample: float | None = None,
    region: tuple[float, float, float, float] | None = None,
    axes: str | None = None,
    mpp: float | tuple[float, float] | None = None,
    height: int = 480,
    limit: int | str = "1 GiB",
) -> "View":
    """Pan and zoom in a notebook. Only what is on screen is computed, in the background.

    Parameters
    ----------
    image
        A slide; a dask, CuPy or NumPy array; or a list of them as levels, finest first.
    overlay
        A mask (booleans), labels (integers) or a heat map (floats), in any of the same forms. It
        covers the whole image, on a grid that may be coarser.
    opacity
        Of the overlay, from 0 to 1.
    overlay_downsample
        How many of the image's pixels one of the overlay's spans, such as the stride of windows.
        By default it follows from the shapes.
    region
        The (x, y, width, height) to show first, in pixels of level 0. By default, everything.
    axes
        A letter for each axis, such as "cyx". By default a slide's own, or a guess from the shape.
    mpp
        Micrometres per pixel of level 0, or their (x, y), for the scale bar. By default a slide's.
    height
        Of the picture, in the page's pixels.
    limit
        How much data a screenful may work through. Above it, the view asks before it computes.

    Returns
    -------
    A Jupyter widget. Its ``overlay``, ``opacity`` and ``region`` can be read and set, and
    ``close()`` removes it.

    Examples
    --------
    >>> stain = [ga.color.rgb2hed(level)[..., 0] for level in slide]
    >>> view = ga.view(slide, overlay=[level > 0.05 for level in stain])
    >>> view.overlay = [level > 0.08 for level in stain]
    """
    require("anywidget", "'gpuarrays[notebook]'")
    from gpuarrays.viewer.widget import View

    pixels, size = Image.of(image, axes, mpp), byte_size("limit", limit)
    return View(pixels, overlay, overlay_downsample, opacity, region, height, size)
