"""Finds what darkens a slide's overview and is not tissue: ink, padding, shadows and dust.

Colour alone cannot tell: blue ink has the hue of a counterstain, and red ink that of blood. But
tissue has texture in every direction, and its stains shade into one another. Ink is smooth, at
least along its stroke, and ends abruptly. So does a nucleus, but it is small and lies among others.
In doubt, a thing counts as tissue.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpuarrays.color.areas import BORDER, FAINT, SPECK, Areas, View, luma, norm
from gpuarrays.color.glass import is_unstained
from gpuarrays.color.planes import Colours, Plane, blur, narrow, widen

_GLASSY, _SMOOTH, _STREAKY = 0.005, 0.009, 0.028
"""Roughness. The densest tissue has about 0.012, and most over 0.03."""
_EVEN = 0.012
"""The darkness of the most uniform tissue varies by twice this share."""
_WIDEST, _SHORTEST, _LONG, _FRINGE = 0.1, 0.08, 0.25, 0.01
"""Of strokes, and how far ink thins out round them, as shares of the image's length."""
_STUBBY, _SLENDER = 2.5, 25
"""Length over width. A stroke has more than the first, and most biopsies less than the second."""
_PENS = 3
_SAME_HUE = np.cos(np.radians(10))


class Marks(NamedTuple):
    ink: Plane
    everything: Plane
    """With a margin."""


def find_marks(passed: Colours, dark: Plane, bare: Plane) -> Marks:
    """The arguments are those of a `View`."""
    view, ink = View(passed, dark, bare), np.zeros_like(dark)
    for hue in _hues_of_ink(view):
        if hue.any():
            ink |= Areas(hue, view).choose(_is_ink, 3 * _STREAKY)
    for colour in _even_colours(view, ink):
        ink |= Areas(colour, view).choose(_is_even_stroke, _STREAKY)
    ink = _with_fringe(ink, view)
    grey = _colourless(view)
    shades = Areas(dark & grey & (view.roughness < _STREAKY), view).choose(_is_shade, _GLASSY)
    marks = widen(ink | shades, 2)
    return Marks(ink, marks | _leftovers(view, marks, grey))


def _hues_of_ink(view: View) -> Iterator[Plane]:
    """Green or blue, red or orange, and black."""
    red, green, blue = view.density
    # Haematoxylin mostly absorbs green more than red, and a good deal of blue.
    yield (red - green > 0.1) | (red - blue > 0.3) & (red > 0.75 * green) & (blue < 0.33 * green)
    # Eosin lets more blue through, and DAB less red.
    yield (green - red > 0.8) & (red < 0.3 * green) & (blue > 0.65 * green)
    # Dark DAB is nearly black, but absorbs blue most.
    yield (view.darkness > 2 * FAINT) & (view.chroma < 0.1) & (blue < np.maximum(1.07 * red, green))


def _is_ink(areas: Areas) -> Plane:
    """The less an area's colour speaks for ink, the more its shape and place have to."""
    red, green, blue = areas.density
    is_green, is_blue = (red > green + 0.1) & (blue > 0.9 * green), red > blue + 0.3
    streaky, slender = areas.smoother_than(_STREAKY), areas.length > _SLENDER * areas.width
    is_black = (areas.density.min(axis=0) > 0.7) & (areas.on_glass > 0.1)
    # A clot of blood is redder than any counterstain is blue.
    vivid = is_green | (np.ptp(areas.density, axis=0) > np.where(is_blue | slender, 0.9, 1.3))
    odd = (is_blue | is_black) & _has_eosin(areas.view)
    # The darkness of dense tissue hides some of its texture.
    vivid |= is_black & (odd | slender | areas.smoother_than(_SMOOTH))

    thread = areas.length > 2 * _SLENDER * areas.width
    on_glass = areas.on_glass > np.where(vivid, 0.4, 0.6)
    on_glass &= np.where(vivid | odd, streaky | slender, streaky & thread)
    anywhere = vivid & streaky & (is_green | (areas.length > _LONG * areas.view.length))
    stroke = _is_stroke(areas) & (on_glass | anywhere)
    # A smooth spot of red or black may be blood or pigment.
    smooth = areas.smoother_than(_GLASSY, 0.5) | (is_green | is_blue) & areas.smoother_than(_SMOOTH)
    blot = vivid & streaky & (areas.on_glass > 0.25) & (areas.width < _WIDEST * areas.view.length)
    blot &= np.sum([areas.on_glass > 0.7, smooth, odd | stroke.any()], axis=0) >= 2
    return stroke | blot | is_green & areas.smoother_than(_GLASSY)


def _has_eosin(view: View) -> bool:
    """Beside it, haematoxylin is purple, and neither blue nor black."""
    red, green, blue = view.density[:, ::4, ::4][:, view.dark[::4, ::4]]
    return bool(np.count_nonzero(green > 1.2 * np.maximum(red, blue)) > len(green) / 3)


def _even_colours(view: View, ink: Plane) -> Iterator[Plane]:
    """For each of the commonest colours along smooth ridges on glass, all that has it."""
    smooth = view.by_open_glass & (view.darkness > FAINT) & (view.roughness < 2 * _SMOOTH) & ~ink
    if not smooth.any():
        return
    seeds = view.passed[:, smooth & (view.darkness > 0.97 * widen(view.darkness, 3))]
    # Tissue of the very same colour may touch a stroke.
    rough = narrow(view.darkness > FAINT, BORDER + 1) & (blur(view.roughness, 1.5) > 1.3 * _SMOOTH)
    for _ in range(_PENS):
        bins = np.ravel_multi_index(tuple((12 * seeds).astype(int)), (13,) * 3, "clip")
        counts = np.bincount(bins, minlength=1)
        if counts.max() < SPECK / 2:
            return
        colour = np.median(seeds[:, bins == counts.argmax()], axis=1)
        seeds = seeds[:, ~_matches(seeds, colour)]
        yield _matches(view.passed, colour) & ~rough


def _matches(passed: Colours, colour: Colours) -> Plane:
    same = abs(luma(passed) - luma(colour)) < 0.12 * (1 - luma(colour))
    same[same] = norm(passed[:, same] - colour[:, None]) < 0.25 * norm(1 - colour)
    return same


def _is_even_stroke(areas: Areas) -> Plane:
    """Ink may have the very colour of a stain, but no tissue is as even. It may be in pieces."""
    placed = (areas.on_glass > 0.25) | (areas.length > _LONG * areas.view.length)
    even = placed & areas.is_even(_EVEN) & areas.ends_abruptly
    long = areas.length > _LONG / 2 * areas.view.length
    return even & (even & long & _is_stroke(areas)).any()


def _is_stroke(areas: Areas) -> Plane:
    long = areas.length > np.maximum(_STUBBY * areas.width, _SHORTEST * areas.view.length)
    return long & (areas.width < _WIDEST * areas.view.length) & areas.ends_abruptly


def _with_fringe(ink: Plane, view: View) -> Plane:
    if not ink.any():
        return ink
    distance, (y, x) = ndimage.distance_transform_edt(~ink, return_indices=True)
    smooth = (distance < _FRINGE * view.length) & (view.roughness < _STREAKY)
    near = view.dark & ~ink & (smooth | (distance < BORDER))
    own, inks = view.density[:, near], view.density[:, y[near], x[near]]
    near[near] = (own * inks).sum(axis=0) > _SAME_HUE * norm(own) * norm(inks)
    return ink | near


def _colourless(view: View) -> Plane:
    """Grey, or the faint yellow of mounting medium, as far as single pixels tell."""
    red, green, blue = view.passed
    yellow = (view.darkness < 0.06) & (blue < red) & ((red + blue) / 2 - green < 0.005)
    return yellow | (view.chroma < (0.2 * view.darkness).clip(0.02, 0.1))


def _is_shade(areas: Areas) -> Plane:
    """Padding and shadows come in from outside. Grey among stained things is cytoplasm."""
    view = areas.view
    border = np.ones_like(view.dark)
    border[2:-2, 2:-2] = False
    large = (areas.mean(border) > 0) & (areas.size > border.size / 200)
    if not large.any():
        return large
    padding = (areas.mean(view.darkness) > 2 * FAINT) & areas.smoother_than(_GLASSY, 0.75)
    grey = is_unstained(np.stack([areas.mean(channel) for channel in view.density]))
    apart = areas.around(view.chroma > (0.4 * view.darkness).clip(0.02)) < 0.2
    along_the_edge = areas.mean(border) * np.sqrt(areas.size) > 2
    return large & (padding | grey & apart & along_the_edge)


def _leftovers(view: View, marks: Plane, grey: Plane) -> Plane:
    """Dust, and the scraps that lie along a mark."""
    areas = Areas(view.dark & ~marks, view)
    small = areas.size < SPECK * min(1, marks.size / 250_000)
    dust = small & (areas.mean(view.by_open_glass) > 0.5)
    near, beside = (areas.mean(widen(marks, reach)) > 0.6 for reach in (2 * BORDER, BORDER - 1))
    return areas.where(beside | (dust | near) & (areas.mean(grey) > 0.5))
