"""How the grids of pixels that cover one extent lie against each other."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuarrays.model import Calibration

Factors = tuple[float, ...]
"""For each axis, how many samples of the finest grid one of another grid spans."""

_COARSER = 1.05
"""A level this much coarser than the target still serves: scanners' 20x is 0.46 to 0.53 µm."""


def spanned(fine: Sequence[int], coarse: Sequence[int], *, guesses: bool = True) -> Factors:
    """The factors of a level along some axes that were shrunk alike, given both their lengths.

    Halving and windows round the size up or down. So a whole number that explains all the sizes is
    preferred to their ratios. Of several, it `guesses` the one that can be halved most often.
    """
    pairs = list(zip(fine, coarse, strict=True))
    ratios = tuple(a / b for a, b in pairs)
    if len({*ratios}) == 1 and ratios[0].is_integer():
        return ratios
    least = max(a // (b + 1) + 1 for a, b in pairs)
    most = min((a - 1) // (b - 1) if b > 1 else 2 * a for a, b in pairs)
    whole = max(range(least, most + 1), key=lambda n: n & -n, default=None)
    return (float(whole),) * len(pairs) if whole and (guesses or least == most) else ratios


def level_factors(
    axes: str,
    fine: Sequence[int],
    coarse: Sequence[int],
    declared: Mapping[str, float] | None = None,
) -> Factors:
    """`declared` has those that the file states."""
    plane = [axes.index("y"), axes.index("x")]
    found = spanned([fine[n] for n in plane], [coarse[n] for n in plane])
    along = {**dict(zip("yx", found, strict=True)), **(declared or {})}
    sizes = zip(axes, fine, coarse, strict=True)
    return tuple(along.get(axis) or spanned([a], [b])[0] for axis, a, b in sizes)


def planes_under(planes: Any, step: float, count: int) -> Any:
    """Which of `count` planes lie under the centres of some others, which each span `step`."""
    return np.minimum((np.add(planes, 0.5) * step).astype(int), count - 1)


def regridded(
    calibrations: Mapping[str, Calibration], axes: str, factors: Factors
) -> dict[str, Calibration]:
    """Those of a grid that starts at the same edge. An axis that had none is counted in samples."""
    return {
        axis: calibrations.get(axis, Calibration()).coarser(factor)
        for axis, factor in zip(axes, factors, strict=True)
        if axis in calibrations or (factor != 1 and axis in "zyx")
    }


def level_for(ratios: Iterable[float]) -> int:
    """The coarsest that is fine enough, or else the finest. A ratio is a step over the target."""
    return max((n for n, ratio in enumerate(ratios) if ratio <= _COARSER), default=0)
