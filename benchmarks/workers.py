"""What benchmarks ask of a cluster. Workers import it, which they could not do with a script."""

import time
from typing import Any

from benchmarks.timing import peak_memory


def until_idle(client: Any, kept: int = 0) -> None:
    """Until then, a scheduler could answer a repeated job with the last one's results."""
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) > kept:
        time.sleep(0.01)


def memory_held() -> tuple[int, int]:
    """All that CuPy has taken of the GPU, which it keeps, and the peak on the host."""
    import cupy

    return cupy.get_default_memory_pool().total_bytes(), peak_memory()


def limit_gpu(size: int) -> None:
    import cupy

    cupy.get_default_memory_pool().set_limit(size)
