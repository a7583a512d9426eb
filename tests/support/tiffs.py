"""Looks at the TIFF files that we write through tifffile."""

import numpy as np
import tifffile


def levels(path, series=0):
    """Each as (t, c, z, y, x), with the samples of RGB along c."""
    found = []
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.is_bigtiff, tiff.is_ome) == (True, True)
        for level in tiff.series[series].levels:
            assert level.keyframe.is_tiled
            lengths = dict(zip(level.axes, level.shape, strict=True))
            pixels = level.asarray().reshape([lengths.get(axis, 1) for axis in "TCZYXS"])
            t, c, z, y, x, samples = pixels.shape
            found.append(np.moveaxis(pixels, -1, 2).reshape(t, c * samples, z, y, x))
    return found


def xml_of(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.description


def opens(path):
    try:
        with tifffile.TiffFile(path) as tiff:
            return bool(tiff.pages)
    except tifffile.TiffFileError:
        return False
