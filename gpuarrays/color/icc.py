"""ICC profiles, through Little CMS.

For 8-bit images on the GPU, it converts each of the 16.8 million colours once, and the pixels are
looked up. So both devices give the same bits, for any kind of profile.
"""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from gpuarrays._util.process import per_process
from gpuarrays._util.settings import choice
from gpuarrays.color.pipeline import as_colour_image, check_scale
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import Stencil, apply_stencil, dataarrays
from gpuarrays.model import Block, Region
from gpuarrays.runtime.arrays import device_of, finish, module_of, to_device, to_host
from gpuarrays.runtime.kernel import THREADS, Kernel

_INTENTS = ("perceptual", "relative", "saturation", "absolute")
"""In the order of their ICC codes."""
_LOOK_UP = Kernel(Path(__file__).with_name("icc.cu"), "look_up_colours")


@dataarrays.restained
def apply_icc(
    image: Any,
    profile: bytes | None,
    *,
    target: bytes | None = None,
    intent: str = "perceptual",
    channel_axis: int = -1,
) -> Any:
    """Convert an RGB array from the colours of an ICC profile to sRGB. It keeps its dtype.

    Parameters
    ----------
    image
        A dask, CuPy or NumPy array of uint8, uint16, or floats from 0 to 1. All but uint8 pass
        through the host.
    profile
        The bytes of the image's own profile, usually ``slide.icc_profile``.
    target
        The bytes of an RGB profile to convert to in place of sRGB.
    intent
        The ICC rendering intent, which decides what becomes of colours that the target lacks:
        "perceptual", "relative", "saturation" or "absolute".
    channel_axis
        The axis that holds red, green and blue.

    Examples
    --------
    >>> srgb = ga.color.apply_icc(slide[0], slide.icc_profile)
    """
    array, axis = as_colour_image(image, channel_axis)
    if array.dtype.char not in "BHfd":
        raise ArgumentError(f"expected uint8, uint16, float32 or float64, not {array.dtype}")
    if profile is None:
        raise ArgumentError("profile is None: this slide has no ICC profile to apply")
    if not isinstance(profile, bytes) or not isinstance(target, bytes | None):
        raise ArgumentError("profile and target must be the bytes of ICC profiles")
    transform = _Transform(profile, target, _INTENTS.index(choice("intent", intent, _INTENTS)))
    dtype = array.dtype.newbyteorder("=")
    try:
        transform.on_host(np.zeros((1, 3), dtype))
    except (RuntimeError, ValueError) as error:
        raise ArgumentError(f"the profile cannot convert RGB: {error}") from None
    function = partial(_convert, transform, axis)
    stencil = Stencil(function, dtype, (0,) * array.ndim, 2 * dtype.itemsize, whole=(axis,))
    return apply_stencil(stencil, array)


@dataclass(frozen=True)
class _Transform:
    profile: bytes
    target: bytes | None
    """None for sRGB, whose bytes would hold the time at which they were made."""
    intent: int

    def on_host(self, pixels: NDArray[Any]) -> NDArray[Any]:
        rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("=")).reshape(-1, 1, 3)
        if rows.dtype.kind == "f":
            check_scale(rows)
        target = self.target or imagecodecs.cms_profile("srgb")
        # Little CMS would interpolate 16 bits in a coarse table, and be off by several percent.
        flags = imagecodecs.CMS.FLAGS.NOOPTIMIZE if pixels.itemsize > 1 else None
        options: dict[str, Any] = {"colorspace": "rgb", "outcolorspace": "rgb", "planar": False}
        options |= {"intent": self.intent, "flags": flags}
        out = imagecodecs.cms_transform(rows, self.profile, target, **options).reshape(pixels.shape)
        return out.clip(0, 1) if out.dtype.kind == "f" else out


def _convert(transform: _Transform, axis: int, window: Block, place: Region) -> Block:
    xp = module_of(window)
    pixels = xp.ascontiguousarray(xp.moveaxis(window, axis, -1))
    if Kernel.takes(window) and window.dtype == np.uint8:
        out, count = xp.empty_like(pixels), pixels.size // 3
        gpu = xp.cuda.get_device_id() if device_of(window) == "cuda" else None
        _LOOK_UP((math.ceil(count / THREADS),), pixels, out, count, _table(transform, xp, gpu))
    else:
        out = to_device(transform.on_host(to_host(pixels)), device_of(window))
    return xp.moveaxis(out, -1, axis)[place.key]


@per_process(maxsize=2)
def _table(transform: _Transform, xp: ModuleType, gpu: int | None) -> Block:
    colours = np.moveaxis(np.indices((256,) * 3, np.uint8), 0, -1)
    return finish(xp.asarray(transform.on_host(colours)))
