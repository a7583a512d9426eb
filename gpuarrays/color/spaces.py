"""From sRGB to grey, HSV and CIELAB."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuarrays._util.docstrings import shared_parameters
from gpuarrays._util.settings import choice
from gpuarrays.color import stages
from gpuarrays.color.pipeline import convert
from gpuarrays.color.stages import Stage, affine
from gpuarrays.graph import dataarrays, fused
from gpuarrays.model import along

_LUMINANCE = (0.2125, 0.7154, 0.0721)
_XYZ_FROM_RGB = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_LAB_FROM_CURVES = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_LAB_OFFSET = np.array([-16, 0, 0])
_OBSERVERS = ("2", "10", "R")
_WHITES = {
    "A": (1.098466069, 0.355822800, 1.111420407, 0.351997832, 1.098466069, 0.355822800),
    "B": (0.990927448, 0.853132732, 0.991777715, 0.843493054, 0.990927448, 0.853132732),
    "C": (0.980705972, 1.182249494, 0.972856919, 1.161448049, 0.980705972, 1.182249494),
    "D50": (0.964211994, 0.825188285, 0.967206275, 0.814280151, 0.963950149, 0.824128029),
    "D55": (0.956797053, 0.921480586, 0.957966568, 0.909252516, 0.956531745, 0.920255459),
    "D65": (0.95047, 1.08883, 0.948096677, 1.073051360, 0.953205713, 1.085384382),
    "D75": (0.949722090, 1.226393521, 0.944171393, 1.206427221, 0.949722090, 1.226393521),
    "E": (1, 1, 1, 1, 1, 1),
}
"""X and Z of each CIE illuminant, for each of the observers in turn. Y is 1."""

PARAMETERS = """
rgb
    A dask, CuPy or NumPy array with three channels. Floats run from 0 to 1, and integers of 8 or 16
    bits over their whole range. The result is of the same kind, on the same device.
illuminant
    The CIE light source that counts as white: "A", "B", "C", "D50", "D55", "D65", "D75" or "E".
observer
    The standard observer's field of view in degrees, "2" or "10", or "R" for the white points that
    the R language uses.
channel_axis
    The axis that holds the channels.
dtype
    The dtype of the result, float32 or float64. By default integers give float64, and single
    precision stays single.
"""
_documented = shared_parameters(PARAMETERS)


@dataarrays.recoloured()
@_documented
def rgb2gray(rgb: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None) -> Any:
    """The luminance from 0 to 1, with no channel axis, as `skimage.color.rgb2gray`.

    It is ``0.2125 * red + 0.7154 * green + 0.0721 * blue``.
    """
    grey = convert(rgb, [affine([_LUMINANCE])], channel_axis, dtype, channels=1)
    return fused(grey[along(channel_axis % grey.ndim, 0)])


@dataarrays.recoloured("hue", "saturation", "value")
@_documented
def rgb2hsv(rgb: Any, *, channel_axis: int = -1, dtype: DTypeLike | None = None) -> Any:
    """Hue, saturation and value, each from 0 to 1, as `skimage.color.rgb2hsv`."""
    return convert(rgb, [stages.hsv], channel_axis, dtype)


@dataarrays.recoloured("L", "a", "b")
@_documented
def rgb2lab(
    rgb: Any,
    illuminant: str = "D65",
    observer: str = "2",
    *,
    channel_axis: int = -1,
    dtype: DTypeLike | None = None,
) -> Any:
    """CIELAB, as `skimage.color.rgb2lab`.

    The channels are lightness from 0 to 100, a from green to red, and b from blue to yellow.
    """
    return convert(rgb, to_lab(illuminant, observer), channel_axis, dtype)


def to_lab(illuminant: str = "D65", observer: str = "2") -> list[Stage]:
    to_xyz = affine(_relative_xyz(illuminant, observer))
    return [stages.from_srgb, to_xyz, stages.to_lab, affine(_LAB_FROM_CURVES, _LAB_OFFSET)]


def from_lab() -> list[Stage]:
    curves = np.linalg.inv(_LAB_FROM_CURVES)
    to_rgb = affine(np.linalg.inv(_relative_xyz("D65", "2")))
    return [affine(curves, -curves @ _LAB_OFFSET), stages.from_lab, to_rgb, stages.to_srgb]


def _relative_xyz(illuminant: str, observer: str) -> Any:
    whites = _WHITES[choice("illuminant", str(illuminant).upper(), tuple(_WHITES))]
    at = 2 * _OBSERVERS.index(choice("observer", str(observer).upper(), _OBSERVERS))
    return _XYZ_FROM_RGB / [[whites[at]], [1], [whites[at + 1]]]
