"""Starting dask workers."""

from gpuarrays.deploy.local import cluster

__all__ = ["cluster"]
