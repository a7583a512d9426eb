"""From a file to its layout. Formats are recognised by content, never by name.

A format is a module with ``read_layout(files, series)``. It is imported when a file needs it.
"""

import importlib
import zlib
from dataclasses import replace

from gpuarrays.errors import FormatError, GPUArraysError
from gpuarrays.formats import limits, signatures
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.model import FileKey, Layout, RawArray, Series

__all__ = ["is_slide", "label_paths", "read_layout"]


def read_layout(files: Files, series: Series) -> Layout:
    path = files.main.path
    kind = signatures.RAW if isinstance(series, RawArray) else signatures.format_of(files)
    module = importlib.import_module(f"{__name__}.{kind.module}")
    try:
        layout: Layout = module.read_layout(files, series)
        # A raw file's own size has vouched for its shape, which may be one long line of bytes.
        for level in layout.levels if kind is not signatures.RAW else ():
            limits.check_shape(level.name, level.shape)
    except GPUArraysError:
        raise
    except UnreadableError as error:
        raise FormatError(f"{path} cannot be read: {error}") from None
    except Exception as error:  # Damage makes the parsing libraries fail in many ways.
        raise FormatError(f"{path} is a damaged {kind.name} file: {error!r}") from error
    if others := sorted((f.path, f.size, f.mtime_ns) for f in layout.files if f.path != path):
        return replace(layout, edition=zlib.crc32(ascii(others).encode()))
    return layout


def label_paths(file: FileKey, group: str) -> dict[str, str]:
    """Where the store has each label image of the image at `group`, as it is now."""
    if not file.member:
        return {}
    from gpuarrays.formats import zarr

    return zarr.label_paths(file, group)


def is_slide(files: Files) -> bool:
    """Whether a file starts as one of the formats does."""
    try:
        signatures.format_of(files)
    except FormatError:
        return False
    return True
