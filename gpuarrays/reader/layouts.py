"""Each process parses a file's tile index once, so that tasks need carry only its key."""

from gpuarrays import codecs, formats
from gpuarrays.model import FileKey, Layout
from gpuarrays.runtime.process import per_process
from gpuarrays.storage import host


@per_process(maxsize=64)
def layout_of(file: FileKey, series: int) -> Layout:
    if file.member:
        codecs.register_with_zarr()
    with host.unchanged(file) if file.member else host.opened(file):
        return formats.read_layout(file, series)
