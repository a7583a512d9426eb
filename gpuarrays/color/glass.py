"""Measures the bare glass of a slide's overview: the brightest large area that is flat and pale."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarrays.color.planes import Colours, Plane, blur, enlarge, shrink, widen

USUAL_GLASS = 239 / 255
"""What scanners aim for. It stands in where an image shows no glass."""
BLACK = 0.06
"""Below this in every channel no light came through: the place is padding, or covered."""

_WHITE = 0.99
_CELLS, _SMALLEST_CELL = 128, 4
"""How many cells lie along the image, and the fewest pixels along one."""
_FLAT = 0.006
"""How much the brightness of glass may vary within a cell."""
_EVEN = 0.08
"""Tissue varies by more than this share of its darkness, however far it has faded."""
_DEEPEST = 0.2
"""How much darker than its padding glass may be."""
_SAME = 0.02
"""Cells that differ by less are at the same level."""
_DIMMEST = 0.5
_OUTSHINES = 1.15
"""Nothing is this much brighter than glass. Fluorescence is, than its background."""
_LEAST_SHARE = 0.004
_MOST_TINT, _MOST_PINK, _CLEAR = 0.3, 0.125, 0.06
"""In optical density. Glass that is as pink as a stain cannot be told from a field of tissue."""
_STRAIGHT = 7
_ROUNDS = 16


@dataclass(frozen=True)
class Glass:
    colour: Colours | None
    """None if the image shows none."""
    light: Colours
    """(3, y, x): what each pixel would be with nothing on it."""
    bare: Plane
    """Pixels that are surely glass. There may be none."""


@dataclass(frozen=True)
class _Cells:
    """The image in squares."""

    edge: int
    colours: Colours
    level: Plane
    spread: Plane
    """How much the brightness varies within each, as a share of its level."""

    @classmethod
    def of(cls, image: Colours) -> "_Cells":
        grey = blur(image.mean(axis=0), 1)  # It takes away noise, and leaves texture.
        edge = min(max(_SMALLEST_CELL, max(grey.shape) // _CELLS), *grey.shape)
        level = shrink(grey, edge)
        spread = np.sqrt(shrink((grey - enlarge(level, edge, grey.shape)) ** 2, edge))
        colours = shrink(image, edge)
        return cls(edge, colours, colours.mean(axis=0), spread / level.clip(BLACK))


def find_glass(image: Colours) -> Glass:
    cells, white = _Cells.of(image), image.min(axis=0) >= _WHITE
    scanned = shrink(white, cells.edge) == 0
    # Scanners fill what they skipped with white. Where they clip, white is the glass itself.
    if white.mean() > _LEAST_SHARE and is_rectilinear(white):
        glass = _from_flat_areas(image, cells, scanned)
        if glass and (_pinkness(glass.colour) < _CLEAR / 2 or _holds_something(image, glass)):
            return glass
    brightest = _from_flat_areas(image, cells, np.ones_like(scanned))
    if not brightest:
        return _from_gaps(image)
    return _under_the_tissue(image, cells, brightest) or brightest


def _under_the_tissue(image: Colours, cells: _Cells, brightest: Glass) -> Glass | None:
    """A darker level is the glass if the tissue lies on it, and it is too plain to be tissue.

    The brighter one is then padding, whatever its outline, or lies beyond the coverslip.
    """
    passed = cells.colours / brightest.light[:, :: cells.edge, :: cells.edge]
    darkness, flat = 1 - passed.mean(axis=0), cells.spread < _FLAT
    white = brightest.colour is not None and brightest.colour.min() >= _WHITE
    # Glass that is nearly white varies from tile to tile by much of its slight darkness.
    even = cells.spread < (_EVEN * darkness).clip(_FLAT * 2 / 3 if white else 0, _FLAT)
    plain = even & (darkness > _SAME / 2) & (darkness < _DEEPEST)
    plain &= is_unstained(-np.log(passed.clip(BLACK)))
    if plain.sum() <= 0.1 * np.count_nonzero(darkness > _SAME / 2):
        return None
    step = np.median(darkness[plain])
    brighter, tissue = darkness < step / 2, passed.min(axis=0) < 1 - step - 3 * _SAME
    beside = flat & widen(tissue, 2)
    on_plain, on_brighter = (np.count_nonzero(beside & level) for level in (plain, brighter))
    # Scattered dark spots may be nuclei, in cytoplasm that is as plain as glass.
    whole = on_plain < tissue.sum() / 3
    if on_plain > on_brighter and (white or whole or brighter.sum() < plain.sum() / 5):
        return _from_flat_areas(image, cells, ~brighter)
    return None


def is_unstained(density: Colours) -> Plane:
    """Grey, or the faint yellow of mounting medium: not pink, blue or brown."""
    red, green, blue = density
    slack = 0.008 + 0.2 * density.mean(axis=0)
    return (green - (red + blue) / 2 < slack) & (abs(blue - red - 0.025) < slack + 0.025)


def is_rectilinear(area: Plane) -> bool:
    """Whether its outline runs mostly along rows and columns, as that of padding does."""
    from scipy import ndimage

    area = ndimage.uniform_filter(area.astype("f4"), 3) > 0.5
    edges = [plane[1:] ^ plane[:-1] for plane in (area, area.T)]
    straight = (ndimage.grey_opening(edge, (1, _STRAIGHT)) for edge in edges if edge.size)
    return bool(sum(map(np.count_nonzero, straight)) > 0.5 * sum(map(np.count_nonzero, edges)))


def _from_flat_areas(image: Colours, cells: _Cells, scanned: Plane) -> Glass | None:
    edge, colours, level, shape = cells.edge, cells.colours, cells.level, image.shape[1:]
    flat = scanned & _could_be_glass(colours) & (cells.spread < _FLAT)
    fewest = math.ceil(_LEAST_SHARE * np.count_nonzero(scanned & (colours.max(axis=0) > BLACK)))
    levels = np.sort(level[flat])
    sharing = np.searchsorted(levels, levels * (1 + _SAME)) - np.arange(len(levels))
    if not (sharing >= max(1, fewest)).any():
        return None
    top = np.median(levels[np.flatnonzero(sharing >= max(1, fewest))[-1] :][:fewest])
    bare = flat & (abs(level / top - 1) < _SAME)
    colour = np.median(colours[:, bare], axis=1)
    if np.count_nonzero(scanned & (colours.max(axis=0) > _OUTSHINES * colour.max())) > fewest:
        return None
    bare, light = _follow_the_light(np.log(colours.clip(BLACK)), flat, bare)
    colour = np.median(colours[:, bare], axis=1)
    light, bare = (enlarge(each, edge, shape) for each in (light, bare))
    if _pinkness(colour) > _CLEAR / 2:
        # Faded tissue can be as flat as tinted glass, but more light comes through its gaps.
        gaps = blur(image[1], 1) > light[1] * (1 + 2 * _SAME)
        if np.count_nonzero(gaps & ~enlarge(widen(~scanned, 1), edge, shape)) > fewest * edge**2:
            return None
    return Glass(colour, light, bare)


def _follow_the_light(logs: Colours, flat: Plane, bare: Plane) -> tuple[Plane, Colours]:
    """Fit a smooth surface to the glass, take in the flat cells that lie on it, and repeat.

    It follows a vignette or a gradient, but cannot take the step down at the edge of a section.
    """
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in flat.shape), indexing="ij")
    terms = np.stack([np.ones_like(y), y, x, y * y, y * x, x * x], axis=-1)
    for _ in range(_ROUNDS):
        known, values = terms[bare], logs[:, bare]
        # The damping keeps it level where the glass lies to one side only.
        damping = 1e-4 * len(known) * np.diag([0, 1, 1, 8, 8, 8])
        factors = np.linalg.solve(known.T @ known + damping, known.T @ values.T)
        ends = values.min(axis=1) - _SAME, values.max(axis=1) + _SAME
        surface = np.moveaxis((terms @ factors).clip(*ends), -1, 0)
        off = logs - surface  # JPEG keeps brightness better than colour.
        on_it = flat & (abs(off.mean(axis=0)) < _SAME / 2) & (abs(off).max(axis=0) < _SAME)
        if not on_it.any() or (on_it == bare).all():
            break
        bare = on_it
    return bare, np.exp(surface).astype("f4")


def _from_gaps(image: Colours) -> Glass:
    """In a field of tissue, glass shows only between the cells, if at all."""
    darkest = image.min(axis=0)
    colour = np.median(image[:, darkest >= np.quantile(darkest, 1 - _LEAST_SHARE)], axis=1)
    clear = _tint(colour) < _CLEAR and colour.min() > 0.8
    light = colour if clear else np.full(3, max(USUAL_GLASS, colour.max()), "f4")
    everywhere = np.broadcast_to(light[:, None, None], image.shape)
    return Glass(colour if clear else None, everywhere, np.zeros(darkest.shape, bool))


def _holds_something(image: Colours, glass: Glass) -> bool:
    return bool((image < 0.9 * glass.light).any(axis=0).mean() > _LEAST_SHARE / 10)


def _could_be_glass(colours: Colours) -> Plane:
    pale = (colours.max(axis=0) > _DIMMEST) & (_tint(colours) < _MOST_TINT)
    return pale & (_pinkness(colours) < _MOST_PINK)


def _pinkness(colours: Any) -> Any:
    """Haematoxylin and eosin both absorb green most."""
    red, green, blue = np.log(colours.clip(BLACK))
    return (red + blue) / 2 - green


def _tint(colours: Any) -> Any:
    return np.ptp(np.log(colours.clip(BLACK)), axis=0)
