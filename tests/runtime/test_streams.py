"""Reads on side streams."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

import gpuarrays as ga


@pytest.mark.gpu
def test_a_freed_block_is_not_reused_under_a_running_kernel(tmp_path):
    """CuPy's per-channel mean is slow, so it is still reading when its block is freed."""
    edge = 4096
    bands = np.repeat(np.uint8([1, 2, 3, 4]), edge)[:, None, None]
    tifffile.imwrite(
        tmp_path / "a.tif", np.broadcast_to(bands, (4 * edge, edge, 3)), tile=(256, 256)
    )
    slide = ga.open(tmp_path / "a.tif", device="cuda")

    def mean(n):
        return slide.read_region((0, n % 4 * edge), (edge, edge)).mean(axis=(0, 1))

    for threads in (1, 8):
        with ThreadPoolExecutor(threads) as pool:
            means = list(pool.map(mean, range(40)))
        assert [m.tolist() for m in means] == [[n % 4 + 1] * 3 for n in range(40)]
