"""From a file to its layout. Formats are recognised by content, never by name.

A format is a module with ``read_layout(files, series)``. It is imported when a file needs it.
"""

import importlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpuarrays.errors import FormatError, GPUArraysError, MissingLibraryError
from gpuarrays.formats import limits, signatures
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.model import Entry, Layout, RawArray, Series

__all__ = [
    "dicom_series",
    "is_slide",
    "label_paths",
    "list_series",
    "may_be_a_part",
    "read_layout",
    "unread_in_store",
]


def read_layout(files: Files, series: Series) -> Layout:
    path = files.main.path
    kind = signatures.RAW if isinstance(series, RawArray) else signatures.format_of(files)
    module = importlib.import_module(f"{__name__}.{kind.module}")
    with _explained(files, kind):
        layout: Layout = module.read_layout(files, series)
        # A raw file's own size has vouched for its shape, which may be one long line of bytes.
        for level in layout.levels if kind is not signatures.RAW else ():
            limits.check_shape(level.name, level.shape)
    others = sorted((f.path, f.size, f.mtime_ns) for f in layout.files if f.path != path)
    if others or kind is signatures.DICOM:  # A series may gain files.
        return replace(layout, edition=zlib.crc32(ascii(others).encode()))
    return layout


def list_series(files: Files, layout: Layout) -> Iterator[Entry]:
    """The images of the file that `layout` is of. A store's are looked for one by one."""
    if not files.main.is_store:
        return (Entry(name, number) for number, name in enumerate(layout.series_names))
    from gpuarrays.formats import zarr

    return zarr.list_series(files)


def unread_in_store(files: Files, group: str) -> list[str]:
    """As `Layout.unread`, for all that lies under a group. It has to list the store's folders."""
    if not files.main.is_store:
        return []
    from gpuarrays.formats import zarr

    return zarr.unread(files, group)


def label_paths(files: Files, group: str) -> dict[str, str | None]:
    """Where the store now has each label image of the image at `group`. None is one it has lost."""
    if not files.main.is_store:
        return {}
    from gpuarrays.formats import zarr

    return zarr.label_paths(files, group)


def is_slide(files: Files, *, if_in_doubt: bool) -> bool:
    """Whether a search for slides should take a file, as it never does a slide's photograph.

    It raises for a file that is in no format.
    """
    kind = signatures.format_of(files)
    if kind is signatures.METAIMAGE and not if_in_doubt:
        read_layout(files, 0)  # Scripts and settings have lines like those of its header.
    if kind is not signatures.DICOM:
        return kind is not signatures.NUMPY or if_in_doubt
    from gpuarrays.formats.dicom.series import identify

    member = identify(files, files.main)
    return member.associated is None if member else if_in_doubt


def dicom_series(files: Files) -> str | None:
    """The slide that a DICOM file belongs to: empty if it names none, None for another format."""
    if signatures.format_of(files) is not signatures.DICOM:
        return None
    from gpuarrays.formats import dicom

    return dicom.series_id(files) or ""


def may_be_a_part(files: Files) -> bool:
    """Whether other files may open as the same image."""
    if (kind := signatures.format_of(files)) is not signatures.TIFF:
        return kind in (signatures.DICOM, signatures.OME_XML)
    from gpuarrays.formats.tiff import file, ome

    with _explained(files, kind), file.opened(files, files.main) as tiff:
        return ome.recognises(tiff)


@contextmanager
def _explained(files: Files, kind: signatures.Format) -> Iterator[None]:
    try:
        yield
    except (GPUArraysError, MemoryError):
        raise
    except ImportError as error:
        raise MissingLibraryError(f"{files.main.path} needs a missing library: {error}") from error
    except UnreadableError as error:
        raise FormatError(f"{files.main.path} cannot be read: {error}") from None
    except Exception as error:  # Damage makes the parsing libraries fail in many ways.
        raise FormatError(f"{files.main.path} is a damaged {kind.name} file: {error!r}") from error
