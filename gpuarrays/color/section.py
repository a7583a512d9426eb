"""The rule for tissue: it is darker than the slide's own glass, and is not a mark.

It runs on an overview on the host, so that neither chunks nor device can change the verdict.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpuarrays.color.glass import BLACK, Glass, find_glass, is_rectilinear
from gpuarrays.color.planes import Colours, Plane, blur, enlarge, narrow, shrink, widen

LEAST_DARKNESS = 0.03
"""Glass varies by less than this from place to place, and a pale counterstain absorbs more."""

_FADED, _LEAST_IF_FADED = 0.15, 0.02
"""A section that is nearly all paler than the first is searched down to the second."""
_SIGMAS = 5
_SURVEYED = 1 << 20
"""Glass and marks are found on at most this many pixels."""
_DIM = 0.3


@dataclass(frozen=True)
class Section:
    tissue: Plane
    glass: Colours | None
    """Its colour, if the image shows any."""
    brightfield: bool
    """If not, `tissue` is merely what is not black."""
    ink: float = 0
    """The share of the tissue and ink together that was left out as ink."""


def find_section(image: Colours, threshold: float | None = None) -> Section:
    from gpuarrays.color.marks import find_marks  # It imports SciPy, which is slow.

    shape = image.shape[1:]
    factor = math.ceil(math.sqrt(math.prod(shape) / _SURVEYED))
    small = shrink(image, factor)
    glass = find_glass(small)
    dark = _darker(small, glass, 1, threshold)
    ink, marks = find_marks(small / glass.light, dark, glass.bare)
    if not _is_brightfield(small, glass, (dark & ~marks).any()):
        return Section(image.max(axis=0) > BLACK, None, brightfield=False)
    inked = float(ink.sum() / max(1, (ink | dark & ~marks).sum()))
    if factor > 1:
        dark = _darker(image, glass, factor, threshold) & enlarge(widen(dark, 1), factor, shape)
    return Section(dark & ~enlarge(marks, factor, shape), glass.colour, True, inked)


def _darker(image: Colours, glass: Glass, factor: int, threshold: float | None) -> Plane:
    """Where some channel is darker than the glass by more than the glass's own noise."""
    shape = image.shape[1:]
    passed = np.full(shape, np.inf, "f4")
    for channel, light in zip(image, glass.light, strict=True):
        np.minimum(passed, channel / enlarge(light, factor, shape), out=passed)
    smooth, usual, noise = blur(passed, 1.2), 1.0, 0.0
    if glass.bare.any():
        low, usual = np.quantile(smooth[::factor, ::factor][glass.bare], [0.16, 0.5])
        noise = usual - low
    if threshold is None:
        clear = smooth < usual * (1 - LEAST_DARKNESS)
        faded = clear.mean() > 0.002 and (smooth < usual * (1 - _FADED)).mean() < clear.mean() / 10
        threshold = max(_LEAST_IF_FADED if faded else LEAST_DARKNESS, _SIGMAS * noise)
    limit = usual * (1 - threshold)
    # Smoothing joins the strands of loose tissue, but alone it would widen every outline.
    return (smooth < limit) & narrow(widen(passed < limit, 2), 2)


def _is_brightfield(image: Colours, glass: Glass, has_tissue: bool) -> bool:
    """Much darkness is the background of fluorescence, unless it is padding round a scan."""
    dim = image.max(axis=0) < _DIM
    if dim.all():
        return False
    if glass.bare.any() and dim.mean() < 0.5:
        return True
    if glass.bare[~dim].mean() > 0.2 and has_tissue:
        return True
    # Stains let some of every colour through, where a fluorophore gives one alone.
    pale = np.median(image.min(axis=0)[~dim]) > 0.1
    return bool(pale and (dim.mean() < 0.25 or is_rectilinear(image.max(axis=0) < BLACK)))
