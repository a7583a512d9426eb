"""CUDA in this process: GPUs, streams, the memory budget and kernels.

Importing these modules loads no CUDA library.
"""
