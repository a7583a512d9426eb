"""A made-up slide, for trying the library without a file."""

import errno
import os
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

from gpuarrays._util.progress import progress
from gpuarrays.errors import DestinationExistsError, MissingFileError
from gpuarrays.sample.tissue import draw_tissue

__all__ = ["write_sample"]

_SHAPE = (4096, 6144)
_MPP = 0.5
_LEVELS = 3
_STEP = 4
_NUCLEI = 10_000


def write_sample(path: str | os.PathLike[str]) -> None:
    """Write a generated slide that looks like H&E-stained tissue, and is the same every time.

    It is a pyramidal TIFF of JPEG tiles: 6,144 x 4,096 pixels of 0.5 micrometres, in three levels.
    It has glands, collagen, fat and blood vessels, and exactly 10,000 nuclei, of which no two
    touch.

    Parameters
    ----------
    path
        The file to write, in a local folder that exists. An existing file is never replaced.

    Examples
    --------
    >>> ga.write_sample("sample.tif")
    >>> ga.open("sample.tif").properties["tiff.ImageDescription"]
    'Generated H&E section with 10000 nuclei'
    """
    if Path(path).exists():
        raise DestinationExistsError(f"{os.fspath(path)} exists")
    if not (folder := Path(path).parent).is_dir():
        raise MissingFileError(errno.ENOENT, "No such folder", str(folder))
    with progress("drawing a sample slide"):
        pixels = draw_tissue(_SHAPE, _NUCLEI)
    with tifffile.TiffWriter(path, mode="x") as tiff:
        for level in range(_LEVELS):
            per_centimetre = 1e4 / (_MPP * _STEP**level)
            tiff.write(
                pixels,
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                subfiletype=int(level > 0),
                resolution=(per_centimetre, per_centimetre),
                resolutionunit="centimeter",
                description=None if level else f"Generated H&E section with {_NUCLEI} nuclei",
                metadata=None,
            )
            pixels = _reduced(pixels)


def _reduced(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rows = pixels.reshape(-1, _STEP, *pixels.shape[1:]).sum(axis=1, dtype=np.uint16)
    sums = sum(rows[:, x::_STEP] for x in range(_STEP))
    return np.asarray(np.rint(sums / np.float32(_STEP**2)), np.uint8)
