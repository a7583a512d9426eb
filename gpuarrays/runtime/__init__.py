"""Per-process state: settings, GPUs, streams, the memory budget, kernels and threads.

Importing these modules loads no CUDA library.
"""
