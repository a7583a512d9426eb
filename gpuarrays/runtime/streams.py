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
def following(event: Any, device_id: int, work: str = "load") -> Iterator[None]:
    """A side stream for work that another thread hands over, after an event of that thread's."""
    import cupy

    with cupy.cuda.Device(device_id), _borrowed(work, event):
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
        wait_for(stream)
        idle.append(stream)


def wait_for(stream: Any) -> None:
    """It keeps the launch lock if there is nothing to wait for. Winning that back is slow."""
    if not stream.done:
        with waiting():
            stream.synchronize()


def idle_bytes(size: int) -> Any:
    """Device memory that no queued kernel uses. The caller has to leave it so when it is freed."""
    import cupy

    with _unused_stream(cupy.cuda.get_device_id()):
        return cupy.empty(size, "u1")


@per_process()
def _unused_stream(device_id: int) -> Any:
    import cupy

    return cupy.cuda.Stream(non_blocking=True)
