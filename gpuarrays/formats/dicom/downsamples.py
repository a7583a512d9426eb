"""How much coarser than level 0 a level is, where padding to whole frames hides that."""

import math
from dataclasses import replace

from gpuarrays.formats.dicom.mosaic import Mosaic

_ROUNDING = 0.005
"""Some writers give a pixel spacing only three digits."""


def without_padding(base: Mosaic, level: Mosaic) -> tuple[Mosaic, float]:
    """The level, cut to what level 0 covers, and its downsample.

    The spacings count only if the sizes bear them out: some writers repeat that of level 0.
    """
    by_size = sum(fine / coarse for fine, coarse in zip(base.size, level.size, strict=True)) / 2
    spacings = base.instances[0].spacing, level.instances[0].spacing
    if not all(spacings):
        return level, by_size
    factors = [_whole_if_near(coarse / fine) for fine, coarse in zip(*spacings, strict=True)]
    if not all(1 < factor < math.inf for factor in factors):
        return level, by_size
    covered = [length / factor for length, factor in zip(base.size, factors, strict=True)]
    surplus = [length - part for length, part in zip(level.size, covered, strict=True)]
    is_padded = max(map(abs, surplus)) >= 1 and all(
        -1 - _room(base, axis) / factors[axis] < surplus[axis] < 1 + _room(level, axis)
        for axis in range(2)
    )
    if not is_padded:
        return level, by_size
    height, width = map(min, level.size, map(math.ceil, covered))
    return replace(level, size=(height, width)), sum(factors) / 2


def _room(mosaic: Mosaic, axis: int) -> int:
    """How many of its pixels along an axis can be padding."""
    frame = mosaic.pixels.shape[axis]
    return 0 if mosaic.size[axis] % frame else frame - 1


def _whole_if_near(factor: float) -> float:
    whole = round(factor, 0)
    return whole if math.isclose(factor, whole, rel_tol=_ROUNDING) else factor
