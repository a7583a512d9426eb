"""The range of each channel, from which viewers take their first contrast."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuarrays.model import Block
from gpuarrays.runtime.arrays import as_computable, module_of, planes_fields, to_host
from gpuarrays.runtime.kernel import Kernel

_SOURCE = Path(__file__).with_suffix(".cu")
_THREAD_BLOCKS = 1024
_NOTHING = (np.inf, -np.inf)


def extremes(block: Block, c_axis: int | None) -> list[tuple[float, float]]:
    """The least and the greatest finite value of each channel, or (inf, -inf) if it has none."""
    planes = as_computable(block).reshape(-1, *block.shape[-2:])
    found = _on_device(planes) if Kernel.takes(planes) else np.array([*map(_on_host, planes)])
    found = found.reshape(*block.shape[:-2], -1, 2)
    by_channel = [found] if c_axis is None else np.moveaxis(found, c_axis, 0)
    return [(float(part[..., 0].min()), float(part[..., 1].max())) for part in by_channel]


def _on_device(planes: Block) -> NDArray[Any]:
    grid = len(planes), min(planes.shape[1], -(-_THREAD_BLOCKS // len(planes)))
    out = module_of(planes).asarray(np.full((*grid, 2), _NOTHING))
    Kernel(_SOURCE, "find_extremes", (planes.dtype,))(grid, *planes_fields(planes), out)
    return to_host(out)


def _on_host(plane: NDArray[Any]) -> tuple[float, float]:
    low, high = plane.min(), plane.max()
    if np.isfinite([low, high]).all():
        return float(low), float(high)
    finite = plane[np.isfinite(plane)]
    return _on_host(finite) if finite.size else _NOTHING
