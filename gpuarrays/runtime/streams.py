"""Side streams, on which the reads of different tasks overlap."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpuarrays._util.process import per_process
from gpuarrays.runtime.launch_lock import Work, waiting


@per_process()
def _idle_streams(device_id: int, work: str) -> list[Any]:
    """CuPy keeps freed memory for each stream, so each stream keeps to one kind of work."""
    return []


@contextmanager
def side_stream(work: Work = "read") -> Iterator[None]:
    """Run the body on a stream of its own, after the caller's queued work, and wait for it.

    Allocate whatever outlives the body before entering it. CuPy returns freed memory to the
    stream that allocated it, at once, so a result allocated here could be handed to the next
    borrower while a kernel on the default stream still reads it. Memory from the caller's stream
    has the opposite hazard, which the event below covers.
    """
    import cupy

    with _borrowed(work, cupy.cuda.get_current_stream().record()):
        yield


@contextmanager
def following(event: Any, device_id: int) -> Iterator[None]:
    """A side stream for work that another thread hands over, after an event of that thread's."""
    import cupy

    with cupy.cuda.Device(device_id), _borrowed("load", event):
        yield


@contextmanager
def _borrowed(work: str, after: Any) -> Iterator[None]:
    import cupy

    idle = _idle_streams(cupy.cuda.get_device_id(), work)
    try:
        stream = idle.pop()
    except IndexError:
        stream = cupy.cuda.Stream(non_blocking=True)
    stream.wait_event(after)
    try:
        with stream:
            yield
    finally:
        with waiting():
            stream.synchronize()
        idle.append(stream)
