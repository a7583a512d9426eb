"""The manual's page on xarray runs, and its SpatialData object has everything in its place."""

import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import gpuarrays as ga
from tests.support import ROOT, files, installed

xr = pytest.importorskip("xarray")
color = pytest.importorskip("skimage.color")

*ABOUT_XARRAY, ABOUT_SPATIALDATA = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/xarray.md").read_text(), re.S
)


@pytest.fixture
def pixels(device, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = ga.open(sample, device="cpu").read_region((2400, 1600), (1344, 768))
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))
    return found


def test_xarray(device, pixels, tmp_path):
    installed.need_metadata()
    files.pyramid(tmp_path / "scan.svs", [pixels[::n, ::n] for n in (1, 2, 4)], 0.5)
    exec("".join(ABOUT_XARRAY), names := {})
    part, saved = pixels[100:601, 200:1001], ga.open("part.ome.zarr")
    assert (saved.origin["x"], saved.origin["y"], saved.mpp) == (100, 50, (0.5, 0.5))
    expected, _ = ndimage.label(ndimage.gaussian_filter(color.rgb2hed(part)[..., 0], 2) > 0.05)
    assert_array_equal(device.host(saved.labels["nuclei"][0]).squeeze(), expected)
    assert_allclose(device.host(names["centred"].data), part - part.mean((0, 1)), atol=1e-9)
    assert float(names["brightest"]) == np.percentile(part, 99)
    assert (names["spectrum"].x[400], names["spectrum"].x.units) == (0, "1/micrometer")
    assert names["coarse"].identical(names["same"])
    assert_array_equal(names["same"], pixels[::4, ::4])


def test_spatialdata(pixels, tmp_path):
    sd = pytest.importorskip("spatialdata")
    y, x = 1000 + 0.5 * np.arange(768), -200 + 0.25 * np.arange(1344)
    coords = {name: (name, at, {"units": "um"}) for name, at in (("y", y), ("x", x))}
    image = xr.DataArray(pixels, coords | {"c": ["red", "green", "blue"]}, [*"yxc"])
    ga.to_zarr(image, "scan.zarr", levels=3)
    (tmp_path / "scan.zarr").rename("scan.svs")  # Unlike a real SVS file, it has an origin.
    exec(ABOUT_SPATIALDATA, names := {})

    data = sd.read_zarr("scan.spatialdata.zarr")
    for level, stored in zip(data["scan"].values(), ga.open("scan.svs"), strict=True):
        assert_array_equal(level["image"], ga.to_numpy(stored))
        assert level["image"].c.values.tolist() == ["red", "green", "blue"]
    labels, table = data["nuclei"].values, data["cells"]
    assert_array_equal(labels, ga.to_numpy(names["nuclei"]))
    assert labels.max() == len(table) > 100
    for element in ("scan", "nuclei"):
        extent = sd.get_extent(data[element])
        assert_allclose([extent["y"], extent["x"]], [(999.75, 1383.75), (-200.125, 135.875)])

    centres = np.array(ndimage.center_of_mass(labels > 0, labels, table.obs["label"]))
    expected = np.column_stack([-200 + 0.25 * centres[:, 1], 1000 + 0.5 * centres[:, 0]])
    assert_allclose(table.obsm["spatial"], expected)
    theirs = sd.get_centroids(data["nuclei"]).compute().loc[table.obs["label"], ["x", "y"]]
    assert_allclose(theirs, expected, atol=1e-3)
    means = ndimage.mean(color.rgb2hed(pixels)[..., 0], labels, table.obs["label"])
    assert_allclose(table[:, "haematoxylin"].X.ravel(), means, rtol=1e-4)
