"""From a file to its layout. Formats are recognised by content, never by name."""

from pathlib import Path

from gpuarrays.errors import FormatError
from gpuarrays.formats import tiff
from gpuarrays.model import Layout

__all__ = ["read_layout"]


def read_layout(path: str, series: int) -> Layout:
    with Path(path).open("rb") as file:
        signature = file.read(4)
    if signature in tiff.SIGNATURES:
        return tiff.read_layout(path, series)
    found = f"it starts with {signature!r}" if signature else "it is empty"
    raise FormatError(f"{path} is not an SVS or TIFF file: {found}")
