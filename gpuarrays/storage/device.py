"""Reads into GPU memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.model import Block, FileKey, Reads, Runs
from gpuarrays.runtime.arrays import finish
from gpuarrays.runtime.launch_lock import waiting
from gpuarrays.storage import gds, host

_FILES_AT_ONCE = 16
"""Each takes three descriptors while it is read."""


@per_process(maxsize=32)
def _handle(file: FileKey, direct: bool) -> Any:
    """Handles close when their last user drops them, so eviction never interrupts a read."""
    return gds.open_handle(file.path, "r", direct=direct)


def pread_runs(reads: Reads, out: Block | None = None, *, direct: bool) -> Block:
    """Read each run with one KvikIO pread: by DMA if `direct`, else through its pinned buffers."""
    import cupy

    if out is None:
        # CuPy aligns to 512 bytes, and direct reads want the run's alignment in memory too.
        padded = cupy.empty(reads.size + gds.ALIGNMENT, np.uint8)
        out = padded[-padded.data.ptr % gds.ALIGNMENT :][: reads.size]
    # KvikIO writes outside any stream, and queued kernels may still use this memory.
    finish(out)
    for first in range(0, len(reads.parts), _FILES_AT_ONCE):
        _pread_files(reads.parts[first : first + _FILES_AT_ONCE], out, direct)
    return out


def _pread_files(parts: Sequence[tuple[FileKey, Runs, int]], out: Block, direct: bool) -> None:
    with ExitStack() as stack:
        handles, pending = [], []
        try:
            for file, runs, start in parts:
                stack.enter_context(host.opened(file))
                handles.append(_handle(file, direct))
                for offset, length, position in runs:
                    future = handles[-1].pread(out[start + position :], length, offset)
                    pending.append((file, future, length))
        finally:
            with waiting():
                _wait_for_all(pending)


def _wait_for_all(pending: list[tuple[FileKey, Any, int]]) -> None:
    """Raise the first failure only when no read is left to write into the buffer."""
    failures = []
    for file, future, length in pending:
        try:
            host.check_count(file, future.get(), length)
        except (OSError, RuntimeError) as error:
            failures.append(error)
    if failures:
        raise failures[0]


def gather_runs(reads: Reads) -> Block:
    """Read all runs into one pinned buffer, and copy that to the device once."""
    import cupy
    import cupyx

    pinned, out = cupyx.empty_pinned(reads.size, np.uint8), cupy.empty(reads.size, np.uint8)
    with waiting():
        out.set(host.read_runs(reads, pinned, all_cores=True), cupy.cuda.get_current_stream())
        return finish(out)
