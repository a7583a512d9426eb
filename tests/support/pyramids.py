"""Coarser levels, worked out one value at a time, and a pyramid that zarr-python writes."""

import collections
import itertools
from fractions import Fraction

import numpy as np
import zarr


def groups(level, steps):
    """For each value of the next level, those that exist under it, in C order."""
    steps = (1,) * (level.ndim - len(steps)) + tuple(steps)
    starts = [range(0, n, step) for n, step in zip(level.shape, steps, strict=True)]
    boxes = (map(slice, start, np.add(start, steps)) for start in itertools.product(*starts))
    return [level[tuple(box)].ravel().tolist() for box in boxes], tuple(map(len, starts))


def exact_means(level, steps):
    found, shape = groups(level, steps)
    means = [round(Fraction(sum(group), len(group))) for group in found]
    return np.array(means, level.dtype).reshape(shape)


def modes(level, steps):
    found, shape = groups(level, steps)
    commonest = [collections.Counter(group).most_common(1)[0][0] for group in found]
    return np.array(commonest, level.dtype).reshape(shape)


def means(level, steps):
    """The same for large levels, of values that doubles hold. The `steps` are of the last axes."""
    found = level.astype("f8")
    for axis, step in enumerate(steps, level.ndim - len(steps)):
        starts = np.arange(0, level.shape[axis], step)
        counts = np.diff(starts, append=level.shape[axis])
        found = (np.add.reduceat(found, starts, axis).swapaxes(axis, -1) / counts).swapaxes(
            axis, -1
        )
    return (found if level.dtype.kind == "f" else np.rint(found)).astype(level.dtype)


def write(path, volume, spacing, factors, chunks=(1, 8, 32, 32), *, round_down=False):
    """A volume of czyx as OME-Zarr 0.5, with a level for each (z, y, x) of `factors`."""
    group, levels, datasets = zarr.create_group(path), [], []
    for number, factor in enumerate(factors):
        kept = np.floor_divide(volume.shape[1:], factor) if round_down else [None] * 3
        levels.append(means(volume, factor)[:, *map(slice, kept)])
        group.create_array(str(number), data=levels[-1], chunks=chunks, dimension_names=[*"czyx"])
        scale = np.multiply(spacing, factor)
        transforms = [
            {"type": "scale", "scale": [1, *scale.tolist()]},
            {"type": "translation", "translation": [0, *((scale - spacing) / 2).tolist()]},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
    axes = [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "zyx"]
    multiscale = {"axes": [{"name": "c", "type": "channel"}, *axes], "datasets": datasets}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}
    return levels
