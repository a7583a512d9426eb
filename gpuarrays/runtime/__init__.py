"""Per-process state: settings, GPUs, streams, the memory budget, kernels, threads and workers.

Importing these modules loads no CUDA library.
"""
