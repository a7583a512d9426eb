"""The plan of the section: lobes of glands, in collagen that holds vessels and fat."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuarrays.sample.canvas import Canvas, Stain
from gpuarrays.sample.noise import Field, enlarged, noise, ramp, tiled
from gpuarrays.sample.structures import Outline, draw_fat, draw_gland, draw_vessel

_COARSE = 16
"""The pixels between the points of a map."""
_TEXTURE = 1024
"""The edge of the collagen's pattern: a power of two, so that a mask wraps an index."""


@dataclass(frozen=True)
class _Maps:
    """The first three are about the distance, in pixels, inside a region."""

    section: Field
    lobes: Field
    fat: Field
    lymph: Field
    """The chance that a cell is a lymphocyte."""
    flow: Field
    """Fibres follow its contours."""

    @classmethod
    def random(cls, rng: np.random.Generator, shape: tuple[int, int]) -> "_Maps":
        size = shape[0] // _COARSE + 1, shape[1] // _COARSE + 1
        y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in size), indexing="ij")

        def patch(row: float, column: float, height: float, width: float) -> Field:
            radius = np.hypot((y - row) / height, (x - column + 0.25 * (y - row)) / width)
            rough = 70 * noise(rng, size, 14) + 14 * noise(rng, size, 3)
            return np.asarray((1 - radius) * height * shape[0] / 2 + rough)

        section = patch(0, 0, 0.82, 0.86)
        lobes = np.maximum.reduce(
            [
                patch(-0.3, -0.42, 0.52, 0.36),
                patch(-0.25, 0.14, 0.42, 0.2),
                patch(0.1, 0.6, 0.5, 0.2),
            ]
        )
        fat = np.maximum(patch(0.52, -0.32, 0.2, 0.22), patch(0.62, 0.2, 0.12, 0.12))
        lymph = ramp(np.maximum(patch(0.16, -0.12, 0.14, 0.1), patch(-0.4, 0.47, 0.1, 0.07)), 200)
        flow = shape[0] / 2 * (y + 0.2 * x) + 110 * noise(rng, size, 20) + 9 * noise(rng, size, 4)
        return cls(section, lobes, fat, lymph, flow)


def draw_tissue(shape: tuple[int, int], nuclei: int) -> NDArray[np.uint8]:
    """RGB pixels with exactly this many nuclei, which has to exceed what the glands hold."""
    rng = np.random.default_rng(0)
    canvas, maps = Canvas(shape, rng), _Maps.random(rng, shape)
    _draw_stroma(canvas, maps)

    room = maps.section - 30
    crowded = np.minimum.reduce([room, maps.lobes + 50, -maps.fat - 70]) - 300 * maps.lymph
    for outline in _packed(rng, crowded, radii=(50, 88), stretch=110, gap=16):
        draw_gland(canvas, outline)
    for outline in _packed(rng, np.minimum(room, maps.fat + 50), radii=(26, 62), stretch=8, gap=-3):
        draw_fat(canvas, outline)
    fibrous = np.minimum.reduce([room, -maps.lobes - 50, -maps.fat - 50])
    for outline in _packed(rng, fibrous, radii=(26, 90), stretch=50, gap=420):
        draw_vessel(canvas, outline)

    for y, x, long, short, angle in _loose_cells(rng, maps):
        canvas.add_nucleus(y, x, (long, short), angle)
        if len(canvas.nuclei) >= nuclei:
            break
    return canvas.photograph()


def _draw_stroma(canvas: Canvas, maps: _Maps) -> None:
    rng, size = canvas.rng, (_TEXTURE, _TEXTURE)
    bundles = 0.75 * noise(rng, size, (3.5, 22)) + 0.6 * noise(rng, size, (1.1, 9))
    collagen = ramp(bundles + 0.85, 0.7) * (0.72 + 0.17 * bundles).clip(0)
    mesh = ramp(noise(rng, (600, 600), 2.2) + 0.7, 2)
    crimp, fray = 3.2 * noise(rng, (700, 700), (22, 7)), 5 * noise(rng, (640, 640), 5)
    density = 1 + 0.14 * noise(rng, maps.flow.shape, 5)
    cellular = np.maximum(ramp(maps.lobes + 40, 130), maps.lymph)
    columns = np.arange(canvas.shape[1], dtype=np.int32) % _TEXTURE
    for window in canvas.strips():
        section, flow, loose, dense = (
            enlarged(field, _COARSE, window[0])
            for field in (maps.section, maps.flow, cellular, density)
        )
        rows = np.floor(flow + tiled(crimp, *window)).astype(np.int32) & (_TEXTURE - 1)
        fibres, web = collagen.take(rows * _TEXTURE + columns), tiled(mesh, *window)
        eosin = fibres + loose * (0.38 * web - 0.7 * fibres)
        haematoxylin = 0.04 * fibres + 0.07 * loose * web
        section += tiled(fray, *window) + 14 * fibres
        canvas.paint(window, ramp(section, 3), Stain(haematoxylin, dense * eosin + 0.04))
        canvas.taken[window] = section < 12


def _packed(
    rng: np.random.Generator, room: Field, *, radii: tuple[int, int], stretch: int, gap: int
) -> Iterator[Outline]:
    """Outlines that lie where `room` is positive, until no more fit."""
    room = room.copy()
    rows, columns = (_COARSE * np.arange(n) for n in room.shape)
    for row, column in rng.permutation(np.argwhere(room > radii[0])).tolist():
        if (free := room[row, column]) < radii[0]:
            continue
        radius = min(free, rng.uniform(*radii))
        pull, angle = min(free - radius, rng.uniform(0, stretch)), rng.uniform(0, math.pi)
        y, x = row * _COARSE, column * _COARSE
        outline = Outline.random(rng, y, x, float(radius), float(pull), angle)
        near = tuple(slice(max(0, n - 45), n + 46) for n in (row, column))
        dy, dx = rows[near[0], None] - y, columns[near[1]] - x
        along = (dx * math.cos(angle) + dy * math.sin(angle)).clip(-pull, pull)
        spine = np.hypot(dy - along * math.sin(angle), dx - along * math.cos(angle))
        room[near] = np.minimum(room[near], spine - radius - gap)
        yield outline


def _loose_cells(
    rng: np.random.Generator, maps: _Maps
) -> Iterator[tuple[int, int, float, float, float]]:
    """Places for nuclei, without end: round ones among the glands, long ones along the fibres."""
    plump = np.maximum(maps.lymph, 0.17 * ramp(maps.lobes + 40, 130))
    weights = ((0.02 + plump) * (maps.section > 0)).ravel()
    slope_y, slope_x = np.gradient(maps.flow)
    along_fibres = np.arctan2(-slope_x, slope_y)
    while True:
        picks = rng.choice(weights.size, 10_000, p=weights / weights.sum())
        points, count = np.unravel_index(picks, plump.shape), len(picks)
        y, x = (n * _COARSE + rng.integers(_COARSE, size=count) for n in points)
        is_round = plump[points] > 0.08
        short = np.where(is_round, rng.uniform(4.5, 6, count), 4)
        long = np.where(is_round, short * rng.uniform(1, 1.35, count), rng.uniform(8, 14, count))
        angle = along_fibres[points] + rng.normal(0, np.where(is_round, 3, 0.15))
        yield from zip(*(a.tolist() for a in (y, x, long, short, angle)), strict=True)
