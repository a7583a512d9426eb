"""A model's results lie where their windows do."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.onnx_models import (
    EXACT,
    Model,
    any_provider,
    close,
    convolution,
    correlated,
    encoded,
    encoder,
    map_dense,
    map_windows,
    pixels,
    save,
)

xr = pytest.importorskip("xarray")
pytestmark = any_provider

PIXELS = pixels(24, 32, 3)


@pytest.fixture
def image(device):
    coords = {"y": 10 + 0.5 * np.arange(24), "x": 0.25 * np.arange(32), "c": [*"rgb"]}
    lazy = da.from_array(device.xp.asarray(PIXELS), (16, 16, 3))
    return xr.DataArray(lazy, coords).transpose("c", "y", "x")


def test_shapes_are_not_laid_across_a_transposed_image(device, image, tmp_path):
    box = pytest.importorskip("shapely").box(0, 0, 8, 16)
    found = map_windows(Model(encoder(tmp_path)), image, mask=box)
    assert np.argwhere(np.isfinite(device.host(found.data)[..., 0])).tolist() == [[0, 0], [1, 0]]
    with pytest.raises(ValueError, match="y comes before x"):
        map_windows(Model(encoder(tmp_path)), image.transpose("c", "x", "y"), mask=box)


def test_windows(device, image, tmp_path):
    mask = xr.DataArray(np.ones((4, 3), bool), dims=("x", "y"))
    found = map_windows(Model(encoder(tmp_path), **EXACT), image, mask=mask)
    assert (found.dims, {*found.coords}) == (("y", "x", "c"), {"y", "x"})
    assert_allclose(found.y, image.y.coarsen(y=8).mean())
    assert_allclose(found.x, image.x.coarsen(x=8).mean())
    close(device.host(found.data)[1, 2], encoded(PIXELS[8:16, 16:24]))


def test_a_dense_map(device, image, tmp_path):
    found = map_dense(Model(convolution(tmp_path), **EXACT), image, 16, overlap=2)
    assert (found.dims, {*found.coords}) == (("c", "y", "x"), {"y", "x"})
    assert found.y.equals(image.y)
    close(device.host(found.transpose("y", "x", "c").data), correlated(PIXELS))


def test_a_coarser_map(device, image, tmp_path):
    body = "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x)"
    path = save(tmp_path / "pool.onnx", "(float[N, 3, H, W] x) => (float[N, 3, Y, X] y)", body)
    found = map_dense(Model(path), image, 8, downsample=2)
    assert_allclose(found.x, image.x.coarsen(x=2).mean())
    close(device.host(found.data)[1], PIXELS[..., 1].reshape(12, 2, 16, 2).mean((1, 3)))


def test_a_batch(device, tmp_path):
    values = pixels(2, 3, 8, 8)
    coords = {"patch": ["a", "b"], "c": [*"rgb"], "y": np.arange(8), "x": np.arange(8)}
    batch = xr.DataArray(device.xp.asarray(values), coords)
    features = Model(encoder(tmp_path), **EXACT)(batch)
    assert (features.dims, {*features.coords}) == (("patch", "c"), {"patch"})
    close(device.host(features.data), encoded(np.moveaxis(values, 1, -1)))
    maps = Model(convolution(tmp_path), **EXACT)(batch)
    assert (maps.dims, {*maps.coords}) == (batch.dims, {"patch", "y", "x"})
