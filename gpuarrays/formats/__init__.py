"""From a file to its layout. Formats are recognised by content, never by name."""

from pathlib import Path

from gpuarrays.errors import FormatError
from gpuarrays.formats import tiff
from gpuarrays.model import FileKey, Layout

__all__ = ["is_slide", "label_paths", "read_layout"]


def read_layout(file: FileKey, series: int) -> Layout:
    if file.member:
        from gpuarrays.formats import zarr  # zarr-python takes a while to import.

        return zarr.read_layout(file, series)
    if (signature := _signature(file.path)) in tiff.SIGNATURES:
        return tiff.read_layout(file.path, series)
    found = f"it starts with {signature!r}" if signature else "it is empty"
    raise FormatError(f"{file.path} is not an SVS or TIFF file: {found}")


def label_paths(file: FileKey, group: str) -> dict[str, str]:
    """Where the store has each label image of the image at `group`, as it is now."""
    if not file.member:
        return {}
    from gpuarrays.formats import zarr

    return zarr.label_paths(file, group)


def is_slide(path: Path) -> bool:
    """Whether a file starts as one of the formats does."""
    return _signature(str(path)) in tiff.SIGNATURES


def _signature(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(4)
