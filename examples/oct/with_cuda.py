"""Depth profiles by a CUDA kernel and `ga.fft`: ``python -m examples.oct.with_cuda``."""

from pathlib import Path
from typing import Any

import dask.array as da

import gpuarrays as ga
from examples.oct.spectra import POSITIONS, SAMPLES, WINDOW, check, record
from gpuarrays.kernels import CudaKernel, Length, ReadOnly, WriteOnly

RESAMPLE = CudaKernel(
    Path(__file__).with_name("resample.cu"),
    "resample",
    {
        "spectra": ReadOnly("int16"),
        "positions": ReadOnly("float32"),
        "window": ReadOnly("float32"),
        "fringes": WriteOnly("float32"),
        "rows": Length("spectra", 0),
    },
    size=(SAMPLES, "rows"),
    macros={"SAMPLES": SAMPLES},
)


def depth_profiles(spectra: Any) -> Any:
    """Of an (n, 2048) CuPy array, or lazily of a dask array such as `ga.from_raw` gives."""
    if spectra.shape[1:] != (SAMPLES,):
        raise ValueError(f"expected rows of {SAMPLES} samples, not the shape {spectra.shape}")
    tables = {"positions": POSITIONS, "window": WINDOW}
    # With channels=, rows arrive whole however the array is chunked.
    fringes = RESAMPLE.map_overlap(spectra, depth=0, constants=tables, channels=SAMPLES)
    return ga.fft.rfft(fringes)  # cuFFT reads the memory that the kernel wrote.


def main() -> None:
    import cupy

    spectra = record(1000)
    on_gpu = cupy.asarray(spectra)
    check(ga.to_numpy(depth_profiles(on_gpu)), spectra)
    in_blocks = da.from_array(on_gpu, chunks=(256, SAMPLES), asarray=False)
    check(ga.to_numpy(depth_profiles(in_blocks)).compute(), spectra)


if __name__ == "__main__":
    main()
