"""Lets only a few of dask's threads at a time run other people's code on blocks.

That code does not say what memory it needs, and dask's threads have no hook round it. But it runs
only on the blocks that reads give it. So a read keeps its block, and its reservation, until few
enough threads are busy with such code. The threads that wait are not free for other tasks, so this
also holds if the block goes to later tasks. A worker has few threads, and spills instead.
"""

import gc
import sys
import threading
import time
import traceback
from types import FrameType

from dask.local import get_async
from dask.task_spec import Task

from gpuarrays._util.process import per_process
from gpuarrays.model import Block
from gpuarrays.runtime import gpus
from gpuarrays.runtime.memory import ROOM_FOR_COPIES, device_budget, reserving_threads, used_bytes

_SHARE = 0.7
"""Of the budget. The rest is for the reads."""
_POLL_SECONDS = 0.0005
"""There has to be room at two polls in a row, since a thread is idle between its tasks."""
_ALLOCATED_PER_SECOND = 200e9
"""In bytes. Code is slow if it takes longer than CUDA would to allocate its copies."""
_PATIENCE_SECONDS = 30
"""The other code may be waiting for this very block."""

_turn = per_process()(threading.Lock)


def wait_for_room(block: Block) -> None:
    """Return when there is room for other code to work on a block.

    Code that is slow, unless it compiles, mostly works on the host and needs many threads. By then
    it has made its copies, so it counts with the memory that is really in use.
    """
    budget, room = device_budget(), max(1, ROOM_FOR_COPIES * block.size)
    if (most := max(1, int(budget * _SHARE) // room)) >= threading.active_count():
        return
    with _turn():
        start, had_room = time.monotonic(), False
        while True:
            places, now = [*filter(None, map(_place, _other_frames()))], time.monotonic()
            start = now if "compiler" in places else start
            is_slow = (now - start) * len(places) > room / _ALLOCATED_PER_SECOND
            has_room = len(places) < most or (is_slow and used_bytes() < budget / 2)
            if (had_room and has_room) or now - start > _PATIENCE_SECONDS:
                return
            had_room = has_room
            time.sleep(_POLL_SECONDS)


def _other_frames() -> list[FrameType]:
    ours, collects = reserving_threads(), gc.isenabled()
    gc.disable()  # Before Python 3.11.9, a collection within this call can deadlock.
    try:
        return [frame for thread, frame in sys._current_frames().items() if thread not in ours]
    finally:
        if collects:
            gc.enable()


def _place(innermost: FrameType) -> str | None:
    """Where a thread is, if it runs a task. One that waits for tasks of its own does not count."""
    place = "task"
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code is Task.__call__.__code__:
            return place
        if frame.f_code is get_async.__code__:
            break
        place = "compiler" if frame.f_globals is vars(gpus) else place
    return None
