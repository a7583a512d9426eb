"""Which workers a machine gets."""

import itertools
from collections import Counter
from dataclasses import dataclass

from dask.system import CPU_COUNT

from gpuarrays._util.settings import choice, count
from gpuarrays.runtime.gpus import require_gpu, visible_gpus, why_no_gpu
from gpuarrays.runtime.memory import device_budget
from gpuarrays.workers.warn import fall_back

_THREADS_PER_GPU = range(2, 9)
"""A few overlap the disk, Python and the GPU. More only contend for the GIL."""


@dataclass(frozen=True)
class WorkerPlan:
    threads: int
    gpu: str | None = None
    """Its ``CUDA_VISIBLE_DEVICES``."""
    sharers: int = 1
    """How many workers, itself included, use that GPU."""


def plan_workers(device: str, workers: int | None, threads: int | None) -> list[WorkerPlan]:
    """By default one for each visible GPU. Any more go round the GPUs again."""
    workers = None if workers is None else count("the number of workers", workers)
    threads = None if threads is None else count("the number of threads", threads)
    device_budget()  # A wrong setting should fail here, and not in each task.
    if choice("device", device, ("auto", "cuda", "cpu")) == "auto" and (reason := why_no_gpu()):
        fall_back("device", f"starting CPU workers because {reason}")
        return _on_cpu(workers, threads)
    if device == "cpu":
        return _on_cpu(workers, threads)
    require_gpu()
    visible = [gpu.id for gpu in visible_gpus()]
    gpus = list(itertools.islice(itertools.cycle(visible), workers or len(visible)))
    share = min(max(CPU_COUNT // len(gpus), _THREADS_PER_GPU[0]), _THREADS_PER_GPU[-1])
    sharers = Counter(gpus)
    return [WorkerPlan(threads or share, gpu, sharers[gpu]) for gpu in gpus]


def _on_cpu(workers: int | None, threads: int | None) -> list[WorkerPlan]:
    from distributed.deploy.utils import nprocesses_nthreads

    workers = workers or (max(1, CPU_COUNT // threads) if threads else nprocesses_nthreads()[0])
    return [WorkerPlan(threads or max(1, CPU_COUNT // workers))] * workers
