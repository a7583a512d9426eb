"""Each process parses a file's tile index once, so that tasks need carry only its key."""

from gpuarrays import formats
from gpuarrays.model import FileKey, Layout
from gpuarrays.runtime.process import per_process
from gpuarrays.storage import host


@per_process(maxsize=64)
def layout_of(file: FileKey, series: int) -> Layout:
    with host.opened(file):
        return formats.read_layout(file.path, series)
