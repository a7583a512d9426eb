"""What the suites ask of a cluster's scheduler and workers."""

import sys
import time
from typing import Any

from benchmarks.harness.timing import peak_memory


def task_count(client: Any) -> int:
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


def until_idle(client: Any, kept: int = 0) -> None:
    """Until then, a scheduler could answer a repeated job with the last one's results."""
    while task_count(client) > kept:
        time.sleep(0.01)


def memory_held() -> tuple[int, int]:
    """All that CuPy has taken of the GPU, which it keeps, and the peak on the host."""
    cupy = sys.modules.get("cupy")
    return cupy.get_default_memory_pool().total_bytes() if cupy else 0, peak_memory()


def limit_gpu(size: int) -> None:
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().set_limit(size)
