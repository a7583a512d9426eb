"""The generated slide, judged by tifffile, SciPy and scikit-image."""

import re

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage.color import rgb2hed, rgb2hsv
from skimage.filters import threshold_otsu

import gpuarrays as ga


@pytest.fixture(scope="module")
def haematoxylin(sample):
    strips = np.split(tifffile.imread(sample), 32)
    return np.vstack([rgb2hed(strip / np.float32(255))[..., 0].astype("f4") for strip in strips])


def stated_count(slide):
    return int(re.search(r"(\d+) nuclei", slide.properties["tiff.ImageDescription"])[1])


def test_its_layout(sample):
    slide = ga.open(sample, device="cpu")
    assert [level.shape for level in slide] == [(4096, 6144, 3), (1024, 1536, 3), (256, 384, 3)]
    assert slide.mpp == (0.5, 0.5)
    assert stated_count(slide) == 10_000
    with tifffile.TiffFile(sample) as tiff:
        assert {(p.tile, p.compression.name) for p in tiff.pages} == {((256, 256), "JPEG")}


def test_each_level_is_the_mean_of_the_one_before(sample):
    for level in (0, 1):
        fine, coarse = (tifffile.imread(sample, key=n) for n in (level, level + 1))
        means = fine.reshape(len(coarse), 4, -1, 4, 3).mean(axis=(1, 3))
        assert abs(means - coarse).mean() < 6  # Each is JPEG.
        np.testing.assert_allclose(means.mean(axis=(0, 1)), coarse.mean(axis=(0, 1)), atol=0.5)


def test_it_is_pink_and_purple_tissue_on_clean_glass(sample):
    hue, saturation, value = np.moveaxis(rgb2hsv(tifffile.imread(sample, key=1)), -1, 0)
    tissue = saturation > 0.1
    assert 0.4 < tissue.mean() < 0.6
    assert (hue[tissue] > 0.7).mean() > 0.99
    for edge in np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]:
        assert saturation[edge].max() < 0.03
        assert value[edge].min() > 0.94


@pytest.mark.slow
@pytest.mark.parametrize(("sigma", "factors"), [(1, (0.7, 1.4)), (2, (0.85, 1.4))])
def test_the_count_holds_far_from_otsus_threshold(sample, haematoxylin, sigma, factors):
    smooth = ndimage.gaussian_filter(haematoxylin, sigma)
    otsu = threshold_otsu(smooth)
    for factor in factors:
        labels, count = ndimage.label(smooth > factor * otsu)
        assert count == stated_count(ga.open(sample, device="cpu"))
        assert np.bincount(labels[labels > 0])[1:].min() > 40


def test_it_is_the_same_every_time_and_replaces_nothing(sample, tmp_path):
    path = tmp_path / "again.tif"
    ga.write_sample(path)
    assert path.read_bytes() == sample.read_bytes()
    path.write_text("mine")
    with pytest.raises(ga.errors.DestinationExistsError, match=r"again\.tif"):
        ga.write_sample(path)
    assert path.read_text() == "mine"
