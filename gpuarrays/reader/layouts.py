"""Each process parses a file's tile index once, so that tasks need carry only its key."""

import threading
from dataclasses import dataclass, field, replace

from gpuarrays import codecs, formats
from gpuarrays._util.process import per_process
from gpuarrays.errors import FileChangedError
from gpuarrays.model import FileKey, Layout, Series
from gpuarrays.reader.axes import with_axes
from gpuarrays.storage import host
from gpuarrays.storage.location import files_round


@dataclass
class _Slot:
    layout: Layout | None = None
    with_axes: dict[str, Layout] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    """One for each image, so that a slow server holds up no other."""


def current(file: FileKey, series: Series) -> tuple[FileKey, Series]:
    """The key of an image as it is now, and the one way to say which image it is.

    Its other files can change while `file` does not.
    """
    layout = _slot(file, series).layout
    if layout is None or layout.edition:
        layout = _read(file, series)
    file = replace(file, edition=layout.edition)
    _slot(file, series).layout = _slot(file, layout.series).layout = layout
    return file, layout.series


def layout_of(file: FileKey, series: Series, axes: str | None = None) -> Layout:
    slot = _slot(file, series)
    with slot.lock:
        if slot.layout is None:
            layout = _read(file, series)
            if file.edition and file.edition != layout.edition:
                raise FileChangedError(file.changed)
            slot.layout = layout
        if axes is None:
            return slot.layout
        if axes not in slot.with_axes:
            slot.with_axes[axes] = with_axes(slot.layout, axes, file.path)
        return slot.with_axes[axes]


@per_process(maxsize=128)
def _slot(file: FileKey, series: Series) -> _Slot:
    return _Slot()


def _read(file: FileKey, series: Series) -> Layout:
    if file.is_store:
        codecs.register_with_zarr()
    with host.unchanged(file):
        return formats.read_layout(files_round(file), series)
