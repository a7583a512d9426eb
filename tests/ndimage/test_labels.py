"""Labels equal SciPy's, number for number, and their table equals scikit-image's."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import regionprops_table

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support.arrays import Case, cases, check, counting, forms


def reference(labels, intensity=None):
    names = ["label", "area", "centroid", "bbox"] + ["intensity_mean"] * (intensity is not None)
    return pd.DataFrame(regionprops_table(labels, intensity, names))


def same_table(found, expected):
    (found,) = dask.compute(found)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-9)


@settings(max_examples=60)
@given(case=cases(["?", "?", "f4"], ndims=[1, 2, 2, 3]), seed=st.none() | st.integers(0, 99))
def test_labels(device, tmp_path, case, seed):
    values, structure = case.values, None
    values = values if values.dtype == bool else values.clip(0)
    if seed is not None:
        half = Case((3,) * case.ndim, (), "?", seed).values
        structure = half & np.flip(half)
    expected, count = scipy.ndimage.label(values, structure)
    for array in forms(device, tmp_path, values, case.chunks):
        labels, found = ga.ndimage.label(array, structure)
        check(device, labels, expected, array)
        assert int(found) == count


def test_one_object_winds_through_every_block(device):
    snake = np.zeros((41, 40), bool)
    snake[::2], snake[1::4, -1], snake[3::4, 0] = True, True, True
    array, calls = counting(da.from_array(device.xp.asarray(snake), ((0, 20, 0, 1, 20), 3)))
    labels, count = dask.compute(*ga.ndimage.label(array, output="u1"))
    assert count == 1
    assert (device.host(labels) == snake).all()
    assert len(calls) == 3 * 14


def test_objects_that_touch_only_at_the_corners_of_blocks(device):
    array = da.from_array(device.xp.asarray(np.eye(12) + np.eye(12)[::-1]), 3)
    assert int(ga.ndimage.label(array, np.ones((3, 3)))[1]) == 1
    assert int(ga.ndimage.label(array)[1]) == 21


def test_no_objects_and_no_pixels(device):
    for shape in ((6, 6), (0, 6)):
        labels, count = ga.ndimage.label(da.from_array(device.xp.zeros(shape), 3))
        assert (int(count), device.host(labels).any()) == (0, False)
        table = ga.ndimage.measure(labels, labels).compute()
        assert table.empty
        assert list(table) == list(reference(np.ones((2, 2), int), np.ones((2, 2))))


def test_too_many_objects_for_the_output(device):
    dots = device.xp.asarray(np.indices((40, 40)).sum(axis=0) % 2)
    for array in (dots, da.from_array(dots, 10)):
        with pytest.raises(ArgumentError, match="uint8 cannot number 800"):
            dask.compute(ga.ndimage.label(array, output="u1"))


@pytest.mark.slow
@given(case=cases(["u1", "f8"], least=2), channels=st.sampled_from([(), (3,)]))
def test_the_table(device, tmp_path, case, channels):
    """Here the labels have gaps, and objects come in several parts."""
    labels = (Case(case.shape, (), "u2", case.seed).values % 5 * 1000).astype("i4")
    labels[0] = 7
    intensity = Case(case.shape + channels, (), case.dtype).values
    lazy = da.from_array(device.xp.asarray(intensity), 4)
    for array in forms(device, tmp_path, labels, case.chunks):
        same_table(ga.ndimage.measure(array), reference(labels))
        for image in (intensity, lazy):
            same_table(ga.ndimage.measure(array, image), reference(labels, intensity))


def test_a_large_intensity_is_computed_again(device):
    values = Case((60, 60), (), "f8").values
    array, calls = counting(da.from_array(device.xp.asarray(values), 20))
    with dask.config.set({f"gpuarrays.block-size.{device.device}": values.nbytes // 2}):
        table = ga.ndimage.measure(ga.ndimage.label(array > 50)[0], array)
    same_table(table, reference(scipy.ndimage.label(values > 50)[0], values))
    assert len(calls) == 2 * array.npartitions


def test_from_a_slide_to_a_table_of_nuclei(device, public_data):
    import skimage
    import tifffile

    path = public_data / "slides/svs/CMU-1-Small-Region.svs"

    def analyse(rgb, color, ndimage, otsu):
        haematoxylin = ndimage.gaussian_filter(color.rgb2hed(rgb)[..., 0], 2)
        nuclei = ndimage.binary_opening(haematoxylin > float(otsu(haematoxylin)), iterations=2)
        return ndimage.label(nuclei)[0], haematoxylin

    crop = np.s_[900:1900, 700:1500]
    level = device.open(path, chunks=480)[0][crop]
    found = ga.ndimage.measure(*analyse(level, ga.color, ga.ndimage, ga.stats.threshold_otsu))
    others = skimage.color, scipy.ndimage, skimage.filters.threshold_otsu
    expected = reference(*analyse(tifffile.imread(path)[crop], *others))
    assert len(expected) > 100
    same_table(found, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ga.ndimage.label(x, np.ones((2, 2))), "structure"),
        (lambda x: ga.ndimage.label(x, np.tri(3)), "symmetric"),
        (lambda x: ga.ndimage.label(x, output="f4"), "integer"),
        (lambda x: ga.ndimage.label(x, output=np.zeros((4, 4), int)), "existing array"),
        (lambda x: ga.ndimage.measure(ga.ndimage.label(x)), "not tuple"),
        (lambda x: ga.ndimage.measure(x > 0), "integers"),
        (lambda x: ga.ndimage.measure(x, np.ones((3, 4, 4))), "channels last"),
    ],
)
def test_wrong_arguments_raise_when_the_graph_is_built(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(da.zeros((4, 4), dtype=int))
