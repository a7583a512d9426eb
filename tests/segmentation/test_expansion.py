"""`expand_labels` gives the nearest label, and of equally near ones the smallest."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import skimage.segmentation
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support.arrays import cases, check, forms, from_file, one_or_each, tasks_in

expand_labels = ga.segmentation.expand_labels


def reference(labels, distance, spacing=1):
    """Measures from one label at a time. Also says where labels tie."""
    out, tied = np.zeros_like(labels), np.zeros(labels.shape, bool)
    best = np.full(labels.shape, np.inf)
    for label in np.unique(labels[labels != 0]):
        own = scipy.ndimage.distance_transform_edt(labels != label, spacing).round(9)
        tied = (tied & (own > best)) | (own == best)
        out[(own < best) & (own <= distance)] = label
        best = np.minimum(best, own)
    return out, tied


def scattered(shape, count, dtype, seed=0):
    random, labels = np.random.default_rng(seed), np.zeros(shape, dtype)
    numbers = np.frombuffer(random.bytes(8 * count), "u1" if dtype == "?" else dtype)[:count]
    labels.flat[random.integers(labels.size, size=count)] = numbers
    return labels


@given(case=cases(["?", "u1", "i4", "u8", "i8"]), data=st.data())
def test_any_chunks_dtype_and_spacing(reader, tmp_path, case, data):
    labels = scattered(case.shape, data.draw(st.integers(0, 12)), case.dtype, case.seed)
    spacing = data.draw(one_or_each(st.sampled_from([1, 2, 0.1, 0.3, np.e]), case.ndim))
    distance = data.draw(st.sampled_from([0, 0.5, 1, 3, 5, 1e9, np.inf]))
    expected, _ = reference(labels, distance, spacing)
    for array in forms(reader, tmp_path, labels, case.chunks):
        check(reader, expand_labels(array, distance, spacing), expected, array, 0)


@pytest.mark.parametrize("distance", [20, 90, 600])
@pytest.mark.parametrize(("shape", "spacing"), [((260, 900), 1), ((20, 60, 300), (3, 1, 1))])
def test_it_is_scikit_images_but_for_ties(reader, shape, spacing, distance):
    labels = scattered(shape, 9, "u2")
    expected, tied = reference(labels, distance, spacing)
    theirs = skimage.segmentation.expand_labels(labels, distance, spacing)
    for array in (own := reader.xp.asarray(labels)), da.from_array(own, 170):
        found = reader.host(expand_labels(array, distance, spacing))
        assert_array_equal(found, expected, strict=True)
        assert_array_equal(found[~tied], theirs[~tied])


@pytest.mark.parametrize("gap", [2, 40, 700])
def test_the_smaller_label_wins_on_either_side(reader, gap):
    labels = np.zeros((gap + 1, gap + 1), "i4")
    labels[0, 0], labels[-1, -1] = 7, 3
    expected = np.where(np.indices(labels.shape).sum(axis=0) < gap, 7, 3)
    for turns in range(4):
        found = expand_labels(reader.xp.asarray(np.rot90(labels, turns)), gap)
        assert_array_equal(reader.host(found), np.rot90(expected, turns))


def test_planes_grow_apart_in_one_task_for_each_block(reader, tmp_path):
    labels = scattered((3, 40, 50), 20, "u2")
    found = expand_labels(from_file(reader, tmp_path, labels, (2, 16, 32)), 6, (1, 2), axes=(2, 1))
    assert tasks_in(found) == found.npartitions
    assert_array_equal(reader.host(found), [reference(one, 6, (2, 1))[0] for one in labels])


def test_a_slides_spacing():
    labels, spacing = scattered((40, 50), 20, "u2"), {"z": 3, "y": 0.5, "x": 0.25, "c": None}
    expected, _ = reference(labels, 2, (0.5, 0.25))
    assert_array_equal(expand_labels(labels, 2, spacing), expected)
    assert_array_equal(expand_labels(xr.DataArray(labels.T, dims=[*"xy"]), 2, spacing).T, expected)
    with pytest.raises(ArgumentError, match="as a tuple"):
        expand_labels(labels, 2, spacing, axes=0)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("f4", {}, "must be integers"),
        ("i4", {"distance": -1}, "distance must be"),
        ("i4", {"distance": np.nan}, "distance must be"),
        ("i4", {"spacing": (1, 0)}, "spacing must be above 0"),
    ],
)
def test_bad_arguments(dtype, options, message):
    with pytest.raises(ArgumentError, match=message):
        expand_labels(da.ones((4, 4), dtype=dtype), **options)
