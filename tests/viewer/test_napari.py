"""Layers and the reader in napari itself, whose model needs no window."""

import logging

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.viewer.napari import get_reader
from tests.support import files, installed

model = pytest.importorskip("napari.components").ViewerModel
xr = pytest.importorskip("xarray")

PIXELS = np.random.default_rng(0).integers(0, 4000, (3, 2, 600, 640)).astype("u2")


@pytest.fixture
def viewer():
    installed.need_metadata()
    pytest.importorskip("npe2").PluginManager.instance().discover()
    return model()


@pytest.fixture
def movie():
    micrometres = {"units": "micrometer"}
    coords = {
        "t": ("t", [500, 750, 1000], {"units": "ms"}),
        "c": ["DAPI", "CD3"],
        "y": ("y", 100 + 0.5 * np.arange(600), micrometres),
        "x": ("x", -20 + 0.25 * np.arange(640), micrometres),
    }
    return xr.DataArray(PIXELS, coords, [*"tcyx"])


def test_a_slide_opens_lazily(viewer, sample, reads):
    (layer,) = viewer.open(sample, plugin="gpuarrays")
    assert (layer.rgb, layer.multiscale, layer.name) == (True, True, "sample.tif")
    assert {name for name, _ in reads} == {"level 2"}
    assert_allclose(layer.extent.world[1], (2047.5, 3071.5))
    part = layer.data[0][2000:2100, 3000:3100].compute()
    assert type(part) is np.ndarray
    assert_array_equal(part, ga.open(sample, device="cpu").read_region((3000, 2000), (100, 100)))


def test_labels_lie_on_their_image(viewer, movie, tmp_path):
    cells, _ = ga.ndimage.label(movie.sel(c="DAPI") > 3900)
    ga.to_zarr(movie, path := tmp_path / "a.ome.zarr", labels={"cells": cells})
    layers = viewer.open(path, plugin="gpuarrays")
    kinds = [(layer.name, type(layer).__name__) for layer in layers]
    assert kinds == [("DAPI", "Image"), ("CD3", "Image"), ("cells", "Labels")]
    for layer, expected in zip(layers, (PIXELS[:, 0], PIXELS[:, 1], cells), strict=True):
        assert_allclose(layer.data_to_world((2, 10, 40)), (1, 105, -10))
        assert [*map(str, layer.units)] == ["second", "micrometer", "micrometer"]
        assert_array_equal(layer.data[0], expected)
    (alone,) = viewer.open(path / "labels/cells", plugin="gpuarrays")
    assert type(alone).__name__ == "Labels"


def test_channels_and_masks_of_a_crop(movie):
    arguments = ga.to_napari(movie[..., 10::2, 40:])
    _, layer = model().add_image(**arguments)
    assert (layer.name, layer.data.shape) == ("CD3", (3, 295, 600))
    assert_allclose(layer.data_to_world((0, 1, 0)), (0.5, 106, -10))
    assert_allclose(layer.contrast_limits, arguments["contrast_limits"][1], atol=1)
    assert layer.colormap.colors[-1].tolist() == [0, 1, 0, 1]
    mask = PIXELS[0, 0] > 2000
    assert_array_equal(model().add_labels(**ga.to_napari(mask, mpp=8)).data, mask)


def test_the_reader_says_what_it_does_not_show(tmp_path, caplog):
    (path := tmp_path / "a.tif").write_text("not a TIFF file")
    with caplog.at_level(logging.WARNING, "gpuarrays"):
        assert get_reader(str(path)) is get_reader(str(tmp_path)) is get_reader([str(path)]) is None
        with tifffile.TiffWriter(path := tmp_path / "b.ome.tif") as tiff:
            tiff.write(PIXELS[0, 0])
            tiff.write(PIXELS[0, 1])
        assert len(get_reader(str(path))(str(path))) == 1
    assert "a.tif is not in a format" in caplog.text
    assert "holds 2 images, and one is shown" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["dicom", "nrrd", "ome-tiff", "ome-zarr", "svs", "tiff"])
def test_napari_takes_the_public_slides(public_data, folder):
    for path, _ in files.public_files(public_data, folder):
        slide, viewer = ga.open(path), model()
        viewer.add_image(**ga.to_napari(slide))
        assert sum(np.prod(layer.data.shape) for layer in viewer.layers) == slide[0].size
        for labels in slide.labels.values():
            assert viewer.add_labels(**ga.to_napari(labels)).data.shape == labels[0].shape
