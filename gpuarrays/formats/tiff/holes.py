"""Finds the tiles that a coarse level lacks, though a finer level has pixels there."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Layout, Level, TiledLevel, TileTable
from gpuarrays.model.level import Holes

_Flags = NDArray[np.bool_]
"""One for each tile, as (planes, rows, columns)."""

_FEW_TILES, _FEW_SHARE = 16, 0.01
"""A scanner's fault loses so few. A writer that leaves out bare glass leaves out more."""


def mended(layout: Layout) -> Layout:
    """With each level's holes marked, for the reader to draw."""
    levels = [level for level in layout.levels if isinstance(level, TiledLevel)]
    if len(levels) < max(2, len(layout.levels)) or all(_lengths(each).all() for each in levels):
        return layout
    is_svs, filled = layout.format == "svs", _lengths(levels[0]) != 0
    lost = ~filled & (np.count_nonzero(~filled) <= max(_FEW_TILES, _FEW_SHARE * filled.size))
    for n, level in enumerate(levels[1:], 1):
        finer, stored = levels[n - 1], _lengths(level) != 0
        steps = _steps(layout, n)
        if _other_axes(level) != _other_axes(finer) or min(steps) < 1:
            break
        # Aperio makes each level from the last, and may spoil a tile that takes in a lost one.
        spoilt = _over(lost & is_svs, finer, level, steps)
        lost = spoilt | (~stored & _over(filled, finer, level, steps))
        filled = stored | lost
        if lost.any():
            # Other images may be masks, in which a mean would be a label that no pixel has.
            averaged = level.dtype.char in "BH" and (is_svs or level.samples > 1)
            assert isinstance(level.index, TileTable)
            index = replace(level.index, lengths=np.where(lost, 0, level.index.lengths))
            levels[n] = replace(level, index=index, holes=Holes(lost, finer, steps, averaged))
    return replace(layout, levels=tuple(levels))


def _lengths(level: TiledLevel) -> NDArray[np.int64]:
    assert isinstance(level.index, TileTable)
    return level.index.lengths


def _other_axes(level: Level) -> tuple[object, ...]:
    return level.axes, level.dtype, level.shape[: level.y_axis], level.shape[level.x_axis + 1 :]


def _steps(layout: Layout, n: int) -> tuple[float, float]:
    """How many pixels of the level before make one of level `n`, down and across."""
    base, (finer, level) = layout.levels[0], layout.levels[n - 1 : n + 1]
    if layout.format != "svs":
        return finer.height / level.height, finer.width / level.width
    # One for both axes, as in OpenSlide and in `Slide.downsamples`.
    before, after = (base.height / at.height + base.width / at.width for at in (finer, level))
    return after / before, after / before


def _over(
    flags: _Flags, finer: TiledLevel, level: TiledLevel, steps: tuple[float, float]
) -> _Flags:
    """Which tiles of `level` lie over a flagged one of `finer`.

    Tiles are matched by their middles, since rounded sizes make neighbours overlap by a sliver.
    """
    for axis, step in enumerate(steps):
        fine, coarse = (_middles(each, axis) for each in (finer, level))
        above = (fine / step // level.tile_shape[axis]).astype(int).clip(0, len(coarse) - 1)
        below = (coarse * step // finer.tile_shape[axis]).astype(int).clip(0, len(fine) - 1)
        lines = flags.swapaxes(0, axis + 1)
        found = lines[below]
        np.logical_or.at(found, above, lines)
        flags = found.swapaxes(0, axis + 1)
    return flags


def _middles(level: TiledLevel, axis: int) -> NDArray[np.float64]:
    length, edge = level.shape[level.y_axis + axis], level.tile_shape[axis]
    starts = np.arange(0, length, edge)
    return np.asarray((starts + np.minimum(starts + edge, length)) / 2)
