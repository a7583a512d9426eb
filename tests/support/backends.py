"""The devices that tests run on."""

from dataclasses import dataclass

import numpy as np

import gpuarrays as ga


@dataclass(frozen=True)
class Backend:
    device: str
    xp: object

    def open(self, path, **options):
        return ga.open(path, device=self.device, **options)

    def host(self, array):
        """Computes an array, checks that it lives on this backend, and returns it as NumPy."""
        array = array.compute() if hasattr(array, "compute") else array
        assert isinstance(array, self.xp.ndarray | np.generic)
        return ga.to_numpy(array)
