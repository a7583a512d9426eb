"""Equips the dask workers of this process for CuPy blocks, whoever started them.

A worker is equipped when a client opens a slide, and when one of our tasks or a block
arrives. So a cluster needs no set-up, and nothing is left on its scheduler.
"""

import math
import threading
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.runtime.hosted import device_arrays, pickle_cupy_arrays
from gpuarrays.runtime.memory import bytes_for_results
from gpuarrays.runtime.poison import check_context
from gpuarrays.runtime.process import local_workers
from gpuarrays.runtime.spill import DeviceBuffer, sending

_SERIALISING = ("tcp", "tls", "ws")
"""The other protocols hand CuPy arrays over as they are."""

_lock = threading.Lock()


def equip() -> None:
    pickle_cupy_arrays()
    for worker in local_workers():
        if not isinstance(worker.data, DeviceBuffer) and not why_no_gpu():
            with _lock:
                if not isinstance(worker.data, DeviceBuffer):
                    _equip(worker)


def _equip(worker: Any) -> None:
    # dask-cuda's device_memory_limit holds too.
    theirs = getattr(getattr(worker.data, "device_buffer", None), "n", math.inf)
    buffer = DeviceBuffer(worker.data, lambda: min(bytes_for_results(), theirs))
    worker.memory_manager.data = worker.state.data = buffer
    worker.metrics["gpu_results_bytes"] = lambda _: buffer.device_bytes
    worker.executor.submit = partial(worker.executor.submit, _run)
    if worker.address.startswith(_SERIALISING):
        worker.handlers["get_data"] = _sending(worker.handlers["get_data"])


def _run(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Around every task, ours or not. Its outcome is a dict with the result, or with the error."""
    outcome = task(*args, **kwargs)
    failed = isinstance(outcome, dict) and "exception" in outcome
    # A fault that showed only when the result was sent would be blamed on no task, and repeat.
    if failed or any(True for _ in device_arrays(outcome)):
        check_context()
    if failed:
        _drop_frames(outcome)
    return outcome


def _drop_frames(failure: dict[str, Any]) -> None:
    """The worker's log keeps an error for long. A copy has no frames, and so holds no blocks."""
    from distributed.protocol import Serialize, pickle

    for part in failure.values():
        if isinstance(part, Serialize):
            with suppress(Exception):
                part.data = pickle.loads(pickle.dumps(part.data))


def _sending(handler: Any) -> Any:
    @wraps(handler)
    async def get_data(*args: Any, **kwargs: Any) -> Any:
        token = sending.set(True)
        try:
            return await handler(*args, **kwargs)
        finally:
            sending.reset(token)

    return get_data
