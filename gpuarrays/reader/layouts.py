"""Each process parses a file's tile index once, so that tasks need carry only its key."""

from dataclasses import replace

from gpuarrays import codecs, formats
from gpuarrays.errors import FileChangedError
from gpuarrays.model import FileKey, Layout
from gpuarrays.runtime.process import per_process
from gpuarrays.storage import host


def current(file: FileKey, series: int) -> FileKey:
    """The key of an image as it is now. A store's arrays can change while its root does not."""
    return replace(file, edition=_read(file, series).edition) if file.member else file


@per_process(maxsize=64)
def layout_of(file: FileKey, series: int) -> Layout:
    layout = _read(file, series)
    if file.edition and file.edition != layout.edition:
        raise FileChangedError(f"{file.path} has changed since it was opened; open it again")
    return layout


def _read(file: FileKey, series: int) -> Layout:
    if file.member:
        codecs.register_with_zarr()
    with host.unchanged(file) if file.member else host.opened(file):
        return formats.read_layout(file, series)
