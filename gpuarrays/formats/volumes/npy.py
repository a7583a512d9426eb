"""NumPy's own files. Nothing in them is ever unpickled."""

import io
import math
from dataclasses import replace

from numpy.lib import format as npy

from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, UnreadableError, choose
from gpuarrays.formats.volumes.level import Volume
from gpuarrays.formats.volumes.parts import Plain
from gpuarrays.model import Choice, Layout
from gpuarrays.model.axes import guess_axes

_START_BYTES = 1 << 16
"""More than the longest header that NumPy parses. It would allocate any length that one claims."""
# Version 3 differs only in the encoding of the names in a structured type.
_READERS = {
    1: npy.read_array_header_1_0,
    2: npy.read_array_header_2_0,
    3: npy.read_array_header_2_0,
}


def read_layout(files: Files, series: Choice) -> Layout:
    choose(files, series)
    with files.open(files.main) as file:
        start = io.BytesIO(file.read(_START_BYTES))
    major, minor = npy.read_magic(start)
    if major not in _READERS:
        raise UnreadableError(f"it has version {major}.{minor} of NumPy's format, which is unknown")
    try:
        shape, fortran, dtype = _READERS[major](start)
    except ValueError as error:
        raise UnreadableError(f"its header is malformed: {error!s:.200}") from None
    if dtype.kind not in "biufc":
        held = "Python objects" if dtype.kind == "O" else f"values of type {dtype}"
        raise UnreadableError(f"it holds {'records' if dtype.names else held}, and not numbers")
    limits.check_shape("its array", shape := tuple(map(int, shape)))
    part = Plain(files, files.main, start.tell(), math.prod(shape) * dtype.itemsize)
    volume = Volume([part], shape[::-1] if fortran else shape, dtype)
    return replace(volume.layout("npy", guess_axes(shape), fortran=fortran), axes_are_guessed=True)
