"""A file without a header, which the user describes."""

import math

from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.volumes.level import Volume
from gpuarrays.formats.volumes.parts import Plain
from gpuarrays.model import Layout, RawArray
from gpuarrays.model.axes import guess_axes


def read_layout(files: Files, series: RawArray) -> Layout:
    if files.main.folder or files.main.member:
        raise UnreadableError("it is a folder, and not a file of raw values")
    size = math.prod(series.shape) * series.dtype.itemsize
    part = Plain(files, files.main, series.offset, size)
    return Volume([part], series.shape, series.dtype).layout("raw", guess_axes(series.shape))
