"""Reads into GPU memory."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, TypeAlias

import numpy as np

from gpuarrays._util.process import per_process
from gpuarrays.model import Block, FileKey, Reads
from gpuarrays.runtime.arrays import finish
from gpuarrays.runtime.launch_lock import waiting
from gpuarrays.runtime.streams import idle_bytes
from gpuarrays.storage import gds, host

_FILES_AT_ONCE, _FILES_IN_FLIGHT = 16, 48
"""A read opens so many while the others are in flight. A handle takes two descriptors."""
_turn = per_process()(threading.Lock)
"""Reads of many files take turns. Together they would all end at once, and leave the disk idle
while they are decoded."""
_Pending: TypeAlias = tuple[FileKey, Any, list[tuple[Any, int]]]
"""A file, the handle that has to outlive its preads, and their futures and lengths."""


@per_process(maxsize=32)
def _handle(file: FileKey, direct: bool) -> Any:
    """Handles close when their last user drops them, so eviction never interrupts a read."""
    host.confirm(file)
    return gds.open_handle(file.path, "r", direct=direct)


def _handles(files: Sequence[FileKey], direct: bool, *, keep: bool) -> list[Any]:
    if keep:
        return [_handle(file, direct) for file in files]
    try:
        with gds.opener(direct=direct) as open_file:
            return [open_file(file.path, "r") for file in files]
    except (OSError, RuntimeError):
        for file in files:
            host.confirm(file)
        raise


def pread_runs(reads: Reads, out: Block | None = None, *, direct: bool) -> Block:
    """Read each run with one KvikIO pread: by DMA if `direct`, else through its pinned buffers.

    Without `out` it waits for no kernel, and the caller has to `finish` before dropping the result.
    """
    # KvikIO writes outside any stream, so no queued kernel may still use the memory.
    if out is None:
        # CuPy aligns to 512 bytes, and direct reads want the run's alignment in memory too.
        padded = idle_bytes(reads.size + gds.ALIGNMENT)
        out = padded[-padded.data.ptr % gds.ALIGNMENT :][: reads.size]
    else:
        finish(out)
    pending: deque[_Pending] = deque()
    many = len(reads.parts) > _FILES_AT_ONCE
    with ExitStack() as stack:
        stack.callback(_wait, pending, but=0)
        if many:
            with waiting():
                stack.enter_context(_turn())
        for first in range(0, len(reads.parts), _FILES_AT_ONCE):
            files, tables = zip(*reads.parts[first : first + _FILES_AT_ONCE], strict=True)
            # The files of a read that has many are seldom read again, and would empty the cache.
            handles = _handles(files, direct, keep=not many)
            for file, handle, runs in zip(files, handles, tables, strict=True):
                pending.append((file, handle, futures := []))
                for offset, length, position in runs.tolist():
                    futures.append((handle.pread(out[position:], length, offset), length))
            _wait(pending, but=_FILES_IN_FLIGHT)
    return out


def _wait(pending: deque[_Pending], *, but: int) -> None:
    """For all files but the last few. It raises the first failure only when they are all done."""
    failures: list[Exception] = []
    with waiting() if len(pending) > but else nullcontext():
        while len(pending) > but:
            file, _, futures = pending[0]
            while futures:
                future, length = futures.pop()
                try:
                    host.check_count(file, future.get(), length)
                except (OSError, RuntimeError) as error:
                    failures.append(error)
            pending.popleft()
            try:
                host.confirm(file)
            except OSError as error:
                failures.insert(0, error)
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
