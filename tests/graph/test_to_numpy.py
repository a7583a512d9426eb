"""Whole arrays on their way to the host."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.graph import arrays
from gpuarrays.runtime import pinned


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(arrays, "_SLAB", 1000)
    monkeypatch.setattr(pinned, "_PIECE_BYTES", 3000)


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((5000,), 1999),
        ((70, 90, 3), -1),
        ((70, 90, 3), (32, 50, 2)),
        ((2, 3, 900), (1, 2, 500)),
        ((40, 50), ((0, 30, 0, 10), (50, 0))),
        ((3,) * 7, -1),
    ],
)
def test_blocks_are_joined_into_a_new_array(device, shape, chunks, monkeypatch):
    values = np.random.default_rng(0).random(shape)
    given = da.from_array(device.xp.asarray(values), chunks)
    monkeypatch.delattr(arrays, "finalize")
    found = ga.to_numpy(given).compute()
    assert type(found) is np.ndarray
    assert_array_equal(found, values, strict=True)
    found[...] = 0
    assert_array_equal(ga.to_numpy(given).compute(), values)


def test_the_lazy_result_is_a_plain_dask_array(reader, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (100, 130, 3), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(32, 32))
    lazy = ga.to_numpy(reader.open(tmp_path / "a.tif", chunks=64)[0])
    assert type(lazy) is da.Array
    assert type(lazy.blocks[1, 1].compute()) is np.ndarray
    for same in (lazy, lazy.persist(), pickle.loads(pickle.dumps(lazy))):
        assert_array_equal(np.asarray(same), pixels)
    whole, corner, total = dask.compute(lazy, ga.to_numpy(lazy[0, 0, 0]), lazy.sum())
    assert (corner, total) == (pixels[0, 0, 0], pixels.sum())
    assert_array_equal(whole, pixels)
    lazy[:10] = np.ma.masked
    assert lazy.compute().count() == pixels[10:].size


@pytest.mark.gpu
def test_a_download_follows_the_kernels_on_the_callers_stream():
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.zeros(1 << 18, "i4")
        busy = cupy.ones(1 << 27, "f4")
        for _ in range(200):
            busy += 1
        values += 7
        assert (ga.to_numpy(values) == 7).all()
        assert_array_equal(ga.to_numpy(values[::-2]), np.full(1 << 17, 7))
