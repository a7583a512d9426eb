"""`remove_small_objects`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays
from gpuarrays.graph.arguments import Axes, as_array, as_axes, as_integer, as_number
from gpuarrays.graph.objects import Rule, paint_objects
from gpuarrays.graph.runs import Runs
from gpuarrays.model import Block, Region, along
from gpuarrays.ndimage.labelling import as_structure
from gpuarrays.runtime.arrays import module_of

_DEFAULT_MAX_SIZE = 64


@dataarrays.filtered
def remove_small_objects(
    ar: Any,
    min_size: float | None = None,
    connectivity: int = 1,
    *,
    max_size: float | None = None,
    axes: Axes = None,
) -> Any:
    """Set small objects to 0, as `skimage.morphology.remove_small_objects` on the whole array.

    Parameters
    ----------
    ar
        A dask, CuPy or NumPy array. In a boolean mask, an object is a set of connected pixels. In
        labels, it is all the pixels of one positive number, whether or not they are connected.
    min_size
        Remove the objects that have fewer pixels than this, as scikit-image does up to 0.25.
        Version 0.26 takes this number for `max_size`, and so removes objects of just this size too.
    connectivity
        For a mask, along how many axes at once a step between neighbours may go. In 2-D, 1
        connects the pixels that share an edge, and 2 adds the diagonals.
    max_size
        Remove the objects that have this many pixels or fewer. Give one of the two sizes at most.
        With neither, this is 64.
    axes
        The axes along which an object extends; by default all. With ``(1, 2)``, each plane of a
        stack has objects of its own.

    Returns
    -------
    array
        It has the input's dtype, and the objects that stay keep their numbers. If the input is
        lazy, so is the result, and any part of it needs the whole input.

    Examples
    --------
    >>> stained = ga.segmentation.remove_small_objects(haematoxylin > 0.05, max_size=30)
    """
    array = as_array(ar)
    if array.dtype.kind not in "biu":
        raise ArgumentError(f"expected a boolean mask or integer labels, not {array.dtype}")
    if min_size is None:
        least = int(as_number("max_size", _DEFAULT_MAX_SIZE if max_size is None else max_size)) + 1
    elif max_size is None:
        least = int(np.ceil(as_number("min_size", min_size)))
    else:
        raise ArgumentError("give either min_size or max_size, not both")
    structure = as_structure(None, axes, array.ndim, as_integer("connectivity", connectivity, 1))
    if array.dtype == bool:
        return paint_objects(_Large(structure, array.dtype, least), array)
    others = sorted({*range(array.ndim)} - {*as_axes(axes, array.ndim)})
    return _by_planes(_Large(None, array.dtype, least), array, others)


def _by_planes(rule: Rule, array: Any, others: Sequence[int]) -> Any:
    """One label may stand for a different object at each place along the other axes."""
    if not others or not array.size:
        return paint_objects(rule, array)
    axis, *rest = others
    planes = (array[along(axis, slice(n, n + 1))] for n in range(array.shape[axis]))
    return np.concatenate([_by_planes(rule, plane, rest) for plane in planes], axis)


@dataclass(frozen=True)
class _Large(Rule):
    least: int

    combine = np.add

    def measure(self, runs: Runs, first: Block, region: Region, shape: Sequence[int]) -> Block:
        xp = module_of(first)
        areas = xp.zeros(len(first) + 1, first.dtype)
        xp.add.at(areas, runs.piece, xp.add(runs.further, 1, dtype=areas.dtype))
        return areas[1:].astype(np.int64)

    def values(self, own: Block, whole: Block, identities: Block) -> Block:
        is_large = whole >= min(self.least, np.iinfo(np.int64).max)
        if self.structure is not None:
            return is_large
        if (identities < 0).any():
            raise ArgumentError(f"labels must not be negative, but one is {identities.min()}")
        return identities * is_large
