"""Connected components: `label`, and `binary_fill_holes`, which finds those of the background."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays, small_array
from gpuarrays.graph.arguments import Axes, as_axes, as_dtype, as_real_array
from gpuarrays.graph.objects import Rule, check_count, number_objects, paint_objects
from gpuarrays.graph.runs import Runs, directions_of
from gpuarrays.graph.seams import faces
from gpuarrays.model import Block, Region
from gpuarrays.ndimage.arguments import Output
from gpuarrays.runtime.arrays import module_of
from gpuarrays.runtime.kernel import Kernel


@dataarrays.labelled
def label(
    input: Any, structure: Any = None, output: Output = None, *, axes: Axes = None
) -> tuple[Any, Any]:
    """Number the connected objects, as `scipy.ndimage.label` on the whole array.

    Parameters
    ----------
    input
        A dask, CuPy or NumPy array, in which 0 is the background.
    structure
        Which neighbours connect: a symmetric array of length 3 along each of `axes`. By default,
        those that share a face. ``np.ones((3, 3))`` adds the diagonals.
    output
        An integer dtype; by default int32.
    axes
        The axes along which pixels connect; by default all. With ``(1, 2)``, each plane of a stack
        has objects of its own, and the numbers run on from plane to plane.

    Returns
    -------
    labels, count
        Objects are numbered from 1, in the order of their first pixels. If the input is lazy, so
        are both, and any part of either needs the whole input. Compute them together.

    Examples
    --------
    >>> labels, count = ga.ndimage.label(haematoxylin > 0.05)
    """
    array = as_real_array(input)
    structure = as_structure(structure, axes, array.ndim)
    dtype = as_dtype("output", "i4" if output is None else output)
    if dtype.kind not in "iu":
        raise ArgumentError(f"output must be an integer dtype, not {dtype}")
    if isinstance(array, da.Array) or Kernel.takes(array):
        return number_objects(array, dtype, structure)
    import scipy.ndimage

    labels, count = scipy.ndimage.label(array != 0, structure)
    check_count(count, dtype)
    return labels.astype(dtype, copy=False), count


@dataarrays.filtered
def binary_fill_holes(
    input: Any, structure: Any = None, output: Output = None, origin: Any = 0, *, axes: Axes = None
) -> Any:
    """Fill the holes in objects, as `scipy.ndimage.binary_fill_holes` on the whole array.

    A hole is background from which no path leads out of the array. It may be of any size.

    Parameters
    ----------
    input
        A dask, CuPy or NumPy array, in which 0 is the background.
    structure
        Which neighbours a path through the background may step to: a symmetric array of length 3
        along each of `axes`. By default, those that share a face. With ``np.ones((3, 3))``, a
        hole that is open at a corner is not filled. SciPy's larger structures are refused.
    output
        The dtype of the result, which is bool by default.
    origin
        It is accepted for SciPy's sake, and has to be 0.
    axes
        The axes along which a path may run; by default all. With ``(1, 2)``, each plane of a stack
        is filled by itself.

    Returns
    -------
    array
        True on the objects and in their holes. If the input is lazy, so is the result, and any
        part of it needs the whole input.

    Examples
    --------
    >>> solid = ga.ndimage.binary_fill_holes(haematoxylin > 0.05)
    """
    array = as_real_array(input)
    structure = as_structure(structure, axes, array.ndim)
    if np.any(origin):
        raise ArgumentError(f"origin must be 0, not {origin!r}")
    dtype = as_dtype("output", bool if output is None else output)
    return paint_objects(_Holes(structure, dtype), array)


class _Holes(Rule):
    """The objects are those of the background, and the measure is whether one leads outside."""

    combine = np.maximum
    background = 1

    def members(self, block: Block) -> Block:
        return block == 0

    def measure(self, runs: Runs, first: Block, region: Region, shape: Sequence[int]) -> Block:
        assert self.structure is not None
        xp, size = module_of(first), len(first) + 1
        labels, is_open = xp.arange(size, dtype=first.dtype), xp.zeros(size, bool)
        windows = faces(region, shape, directions_of(self.structure), outer=True)
        if on_faces := [runs.paint(labels, face).ravel() for face in windows]:
            is_open[xp.concatenate(on_faces)] = True
        return is_open[1:]

    def values(self, own: Block, whole: Block, identities: Block) -> Block:
        return ~whole


def as_structure(structure: Any, axes: Axes, ndim: int, connectivity: int = 1) -> NDArray[np.bool_]:
    """Check a structure, or make one of this connectivity, and widen it to every axis."""
    from scipy.ndimage import generate_binary_structure

    if not ndim:
        raise ArgumentError("expected an array of at least one dimension")
    axes = as_axes(axes, ndim)
    given = generate_binary_structure(len(axes), connectivity) if structure is None else structure
    members = small_array("structure", given).astype(bool)
    if members.shape != (3,) * len(axes) or (members != np.flip(members)).any():
        raise ArgumentError(f"structure must be symmetric about its centre, and {(3,) * len(axes)}")
    whole = np.zeros((3,) * ndim, bool)
    whole[tuple(slice(None) if axis in axes else 1 for axis in range(ndim))] = members
    return whole
