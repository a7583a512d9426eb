"""Depth profiles by an OpenCL kernel and reikna: ``python -m examples.oct.with_opencl``.

``PYOPENCL_CTX`` chooses the device.
"""

from pathlib import Path

import numpy as np
from pyopencl import CommandQueue
from pyopencl.array import Array, empty, to_device
from reikna.cluda import ocl_api
from reikna.fft import FFT

from examples.oct.spectra import POSITIONS, SAMPLES, WINDOW, check, record
from gpuarrays.kernels import Length, OpenCLKernel, ReadOnly, WriteOnly


def resampler(queue: CommandQueue | None = None) -> OpenCLKernel:
    return OpenCLKernel(
        Path(__file__).with_name("resample.cl"),
        "resample",
        {
            "spectra": ReadOnly("int16"),
            "positions": ReadOnly("float32"),
            "window": ReadOnly("float32"),
            "fringes": WriteOnly("complex64"),
        },
        size=(SAMPLES, Length("spectra", 0)),
        macros={"SAMPLES": SAMPLES},
        queue=queue,
    )


def depth_profiles(spectra: Array) -> Array:
    """Of an (n, 2048) array, on its queue. Past bin 1024, a profile is its own mirror image."""
    if spectra.shape[1:] != (SAMPLES,):
        raise ValueError(f"expected rows of {SAMPLES} samples, not the shape {spectra.shape}")
    queue = spectra.queue
    fringes = empty(queue, spectra.shape, np.complex64)
    transform = FFT(fringes, axes=(1,)).compile(ocl_api().Thread(queue))

    resampler(queue).launch(spectra, POSITIONS, WINDOW, fringes)
    transform(fringes, fringes)  # In place, in the buffer that the kernel wrote.
    return fringes


def main() -> None:
    spectra = record(1000)
    profiles = depth_profiles(to_device(resampler().queue, spectra))
    check(profiles.get()[:, : SAMPLES // 2 + 1], spectra)


if __name__ == "__main__":
    main()
