"""Glands, vessels and fat cells. Each is drawn from `depth`, the distance inside its outline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuarrays.sample.canvas import Canvas, Stain, Window, around, turned
from gpuarrays.sample.noise import Field, ramp

_CLEAR = Stain(0.0, 0.02)
_MUCUS = Stain(0.07, 0.06)
_BLOOD = Stain(0.0, 1.9)


@dataclass(frozen=True)
class Outline:
    window: Window
    depth: Field
    bearing: Field
    """The angle round the centre."""

    @classmethod
    def random(
        cls, rng: np.random.Generator, y: int, x: int, radius: float, stretch: float, angle: float
    ) -> "Outline":
        """An uneven circle, pulled out by `stretch` at each end."""
        reach = int(1.15 * (radius + stretch)) + 8
        along, across = turned(reach, angle)
        across += rng.uniform(-0.22, 0.22) * along * along / reach
        bearing = np.arctan2(across, along)
        lobes = sum(0.04 * np.sin(n * bearing + rng.uniform(0, math.tau)) for n in (2, 3, 5))
        spine = np.hypot((abs(along) - stretch).clip(0), across)
        return cls(around(y, x, reach), radius - spine * (1 + lobes), bearing)

    def inside(self, depth: float, softness: float = 2) -> Field:
        return ramp(self.depth - depth, softness)

    def contour(self, depth: float, step: int) -> Iterator[tuple[int, int, float]]:
        """Points at a depth, in order round the centre, each with the direction inwards."""
        y, x = np.nonzero(abs(self.depth[1:-1, 1:-1] - depth) < 0.5)
        order = np.argsort(self.bearing[y + 1, x + 1])[::step]
        y, x, d = y[order] + 1, x[order] + 1, self.depth
        inwards = np.arctan2(d[y + 1, x] - d[y - 1, x], d[y, x + 1] - d[y, x - 1])
        top, left = (span.start for span in self.window)
        return zip((y + top).tolist(), (x + left).tolist(), inwards.tolist(), strict=True)


def draw_gland(canvas: Canvas, outline: Outline) -> None:
    """Tall cells round a lumen, with their nuclei at the base and some drops of mucus."""
    rng, window = canvas.rng, outline.window
    height = min(50.0, float(outline.depth.max()) - 8)
    cells = np.sin(outline.bearing * (len(outline.depth) // 4) + np.sin(7 * outline.bearing))
    base = 1 - outline.inside(26, 30)
    cytoplasm = Stain(0.17 + 0.02 * cells, rng.uniform(0.4, 0.5) + 0.15 * base + 0.06 * cells)
    canvas.paint(window, 0.7 * outline.inside(-3), _CLEAR)
    canvas.paint(window, outline.inside(0), cytoplasm)
    for y, x, inwards in outline.contour(height - 13, 19):
        if rng.random() < 0.55:
            canvas.paint_oval(y, x, (rng.uniform(9, 13), rng.uniform(5, 7)), inwards, _MUCUS)
    canvas.paint(window, 0.6 * outline.inside(height - 3), Stain(0.12, 0.8))
    canvas.paint(window, outline.inside(height), _CLEAR)
    for y, x, inwards in outline.contour(13, 2):
        if not canvas.taken[y, x]:
            shift = rng.uniform(-2, 3)
            row, column = round(y + shift * math.sin(inwards)), round(x + shift * math.cos(inwards))
            axes = rng.uniform(7.5, 11), rng.uniform(4.5, 5.5)
            canvas.add_nucleus(row, column, axes, inwards + rng.normal(0, 0.12))
    canvas.taken[window] |= outline.depth > 0


def draw_vessel(canvas: Canvas, outline: Outline) -> None:
    """A wall of muscle, and red cells, which have no nuclei."""
    rng, window = canvas.rng, outline.window
    radius = float(outline.depth.max())
    wall = 0.35 * radius
    layers = np.sin(outline.depth * 0.9 + 2 * np.sin(5 * outline.bearing))
    canvas.paint(window, outline.inside(0, 5), Stain(0.08, 0.85 + 0.17 * layers))
    canvas.paint(window, outline.inside(wall), _CLEAR)
    for depth in np.arange(wall + 9, radius - 2, 11).tolist():
        for y, x, _ in outline.contour(depth, 12):
            if rng.random() < 0.65:
                row, column = rng.integers((y - 3, x - 3), (y + 4, x + 4)).tolist()
                canvas.paint_oval(row, column, (6, rng.uniform(3, 6)), rng.uniform(0, 3), _BLOOD)
    for y, x, inwards in outline.contour(wall / 2, 47):
        canvas.add_nucleus(y, x, (rng.uniform(9, 12), 4), inwards + math.pi / 2)
    canvas.taken[window] |= outline.depth > wall


def draw_fat(canvas: Canvas, outline: Outline) -> None:
    """An empty cell in a thin membrane."""
    canvas.paint(outline.window, outline.inside(-2.5), Stain(0.1, 0.65))
    canvas.paint(outline.window, outline.inside(0), _CLEAR)
    canvas.taken[outline.window] |= outline.depth > 3
