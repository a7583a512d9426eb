"""Reads into GPU memory."""

from typing import Any

import numpy as np

from gpuarrays.model import Block, FileKey, Runs
from gpuarrays.runtime.arrays import finish
from gpuarrays.runtime.process import per_process
from gpuarrays.runtime.turns import waiting
from gpuarrays.storage import gds, host


@per_process(maxsize=32)
def _handle(file: FileKey, direct: bool) -> Any:
    """Handles close when their last user drops them, so eviction never interrupts a read."""
    return gds.open_handle(file.path, "r", direct=direct)


def pread_runs(file: FileKey, runs: Runs, *, direct: bool) -> Block:
    """Read each run with one KvikIO pread: by DMA if `direct`, else through its pinned buffers."""
    import cupy

    # CuPy aligns to 512 bytes, and direct reads want the run's alignment in memory too.
    padded = cupy.empty(runs.size + gds.ALIGNMENT, np.uint8)
    out = padded[-padded.data.ptr % gds.ALIGNMENT :][: runs.size]
    # KvikIO writes outside any stream, and queued kernels may still use this memory.
    finish(out)
    with host.opened(file):
        handle = _handle(file, direct)
        reads = []
        try:
            for offset, length, position in runs:
                reads.append((handle.pread(out[position:], length, offset), length))
        finally:
            with waiting():
                _wait_for_all(file, reads)
    return out


def _wait_for_all(file: FileKey, reads: list[tuple[Any, int]]) -> None:
    """Raise the first failure only when no read is left to write into the buffer."""
    failures = []
    for future, length in reads:
        try:
            host.check_count(file, future.get(), length)
        except (OSError, RuntimeError) as error:
            failures.append(error)
    if failures:
        raise failures[0]


def gather_runs(file: FileKey, runs: Runs) -> Block:
    """Read all runs into one pinned buffer, and copy that to the device once."""
    import cupy
    import cupyx

    pinned, out = cupyx.empty_pinned(runs.size, np.uint8), cupy.empty(runs.size, np.uint8)
    with waiting():
        out.set(host.read_runs(file, runs, pinned), cupy.cuda.get_current_stream())
        return finish(out)
