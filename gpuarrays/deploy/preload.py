"""What each worker runs before its first task."""

from gpuarrays.runtime.serialise import pickle_cupy_blocks


def dask_setup(worker: object) -> None:
    pickle_cupy_blocks()
