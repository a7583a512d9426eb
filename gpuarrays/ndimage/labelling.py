"""`label`: connected components."""

import math
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import dataarrays, small_array
from gpuarrays.graph.arguments import Axes, as_axes, as_dtype, as_real_array
from gpuarrays.graph.objects import label_objects
from gpuarrays.graph.seams import check_count
from gpuarrays.model import Block
from gpuarrays.ndimage.arguments import Output
from gpuarrays.runtime.arrays import device_of, module_of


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
    if not array.ndim:
        raise ArgumentError("expected an array of at least one dimension")
    structure = _as_structure(structure, as_axes(axes, array.ndim), array.ndim)
    dtype = as_dtype("output", "i4" if output is None else output)
    if dtype.kind not in "iu":
        raise ArgumentError(f"output must be an integer dtype, not {dtype}")
    if not isinstance(array, da.Array):
        labels, count = _label_block(array != 0, structure)
        check_count(count, dtype)
        return labels.astype(dtype, copy=False), count
    if not array.size:
        return array.astype(dtype), da.zeros((), dtype=int)
    return label_objects(_Components(structure), array, dtype)


def _as_structure(structure: Any, axes: tuple[int, ...], ndim: int) -> NDArray[np.bool_]:
    from scipy.ndimage import generate_binary_structure

    given = generate_binary_structure(len(axes), 1) if structure is None else structure
    members = small_array("structure", given).astype(bool)
    if members.shape != (3,) * len(axes) or (members != np.flip(members)).any():
        raise ArgumentError(f"structure must be symmetric about its centre, and {(3,) * len(axes)}")
    whole = np.zeros((3,) * ndim, bool)
    whole[tuple(slice(None) if axis in axes else 1 for axis in range(ndim))] = members
    return whole


def _label_block(mask: Block, structure: NDArray[np.bool_]) -> tuple[Block, int]:
    if device_of(mask) == "cuda":
        from cupyx.scipy import ndimage
    else:
        from scipy import ndimage
    labels, count = ndimage.label(module_of(mask).ascontiguousarray(mask), structure)
    return labels, int(count)


@dataclass(frozen=True)
class _Components:
    """A block waits as one bit for each pixel, and is labelled again from those."""

    structure: NDArray[np.bool_]
    bytes_per_value = 20

    def label(self, block: Block) -> tuple[Block, NDArray[Any], Block]:
        mask = block != 0
        labels, count = _label_block(mask, self.structure)
        return labels, np.ones(count, bool), module_of(mask).packbits(mask.ravel())

    def unpack(self, packed: Block, shape: tuple[int, ...]) -> Block:
        mask = module_of(packed).unpackbits(packed)[: math.prod(shape)].reshape(shape)
        return _label_block(mask.view(bool), self.structure)[0]
