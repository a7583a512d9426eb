"""Each property equals scikit-image's, and the table does not depend on how it was computed."""

import math
import statistics
import warnings

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import xarray as xr
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from skimage.measure import regionprops_table

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Region
from gpuarrays.ndimage import medians, totals
from gpuarrays.ndimage.properties import PROPERTIES, Objects
from tests.support.arrays import Case, counting, forms

INTENSITIES = [name for name in PROPERTIES if name.startswith("intensity")]


def suited(ndim):
    return [name for name, one in PROPERTIES.items() if ndim in (one.ndims or [ndim])]


def measure(*arrays, **options):
    return dask.compute(ga.ndimage.measure(*arrays, **options))[0]


def check(found, labels, image, names, **options):
    """scikit-image needs memory for every label up to the largest."""
    numbers, ranks = np.unique(labels, return_inverse=True)
    ranks = np.where(labels == 0, 0, ranks.reshape(labels.shape) + 1)
    image = None if image is None else image.astype(float)
    with warnings.catch_warnings(action="ignore"):
        expected = pd.DataFrame(regionprops_table(ranks, image, ["label", *names], **options))
    assert found.label.tolist() == numbers[numbers != 0].tolist()
    assert list(found) == list(expected)
    for name in list(expected)[1:]:
        ours, theirs = found[name].to_numpy(), expected[name].to_numpy()
        if name == "orientation":  # Its rounding turns a symmetric object any way, or end for end.
            kept = expected.eccentricity > 1e-6
            ours, theirs = (np.exp(2j * each[kept]) for each in (ours, theirs))
        is_root = name.startswith(("axis", "ecc"))
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-6 if is_root else 1e-9, err_msg=name)


def blobs(shape, seed, dtype="i4"):
    """Objects that touch, have holes and come in several parts, among lines and single pixels."""
    rng = np.random.default_rng(seed)
    field = scipy.ndimage.gaussian_filter(rng.normal(size=shape), rng.choice([0.7, 1.5, 4]))
    labels = scipy.ndimage.label(field > 0)[0] % 23 + scipy.ndimage.label(field < -field.std())[0]
    labels[tuple(rng.integers(0, n, 12) for n in shape)] = np.arange(200, 212) * (np.arange(12) % 3)
    labels[(*(n // 2 for n in shape[:-1]), slice(1, None))] = 250
    return labels.astype(dtype)


@pytest.mark.parametrize("seed", range(6))
def test_every_property_in_a_plane(reader, tmp_path, seed):
    shape = [(40, 53), (31, 300), (1, 40), (45, 2), (64, 64), (23, 19)][seed]
    chunks = [(16, 20), (9, 128), (1, 7), (3, 1), (32, 32), ((1, 1, 4, 5, 12), (2, 3, 13, 1))][seed]
    labels, image = blobs(shape, seed), Case((*shape, 2), (), "u1", seed).values
    first = measure(labels, image, properties=suited(2))
    check(first, labels, image, suited(2)[1:])
    for array in forms(reader, tmp_path, labels, chunks):
        found = measure(array, reader.xp.asarray(image), properties=suited(2))
        assert_frame_equal(found, first, check_exact=True)


@pytest.mark.parametrize("shape", [(700,), (3, 4, 5, 6)])
def test_dimensions_that_scikit_image_refuses(reader, shape):
    labels, image = blobs(shape, 1), Case(shape, (), "u1").values
    found = measure(da.from_array(reader.xp.asarray(labels), shape[-1] // 2), image)
    expected = []
    for label in np.unique(labels[labels > 0]):
        at, mean = np.argwhere(labels == label), image[labels == label].mean()
        expected.append(
            [label, len(at), *at.mean(axis=0), *at.min(axis=0), *at.max(axis=0) + 1, mean]
        )
    assert found.to_numpy().tolist() == expected


def test_volumes(reader):
    shape = 9, 12, 14
    labels, image = blobs(shape, 1), Case(shape, (), "u1").values
    spacing = 2, 0.5, 0.3
    names = [name for name in suited(len(shape))[1:] if PROPERTIES[name].needs != "corners"]
    arrays = [reader.xp.asarray(each) for each in (labels, image)]
    whole = measure(*arrays, properties=names, spacing=spacing)
    check(whole, labels, image, names, spacing=spacing)
    lazy = [da.from_array(each, shape[-1] // 3 + 1) for each in arrays]
    assert_frame_equal(measure(*lazy, properties=names, spacing=spacing), whole, check_exact=True)


def test_hulls_of_solids(reader):
    labels, names = blobs((12, 15, 17), 2), ["area_convex", "solidity"]
    found = measure(da.from_array(reader.xp.asarray(labels), 7), properties=names)
    points = [np.argwhere(labels == label) for label in found.label]
    is_solid = np.array([np.linalg.matrix_rank(each - each[0]) == 3 for each in points])
    assert 3 < is_solid.sum() < len(found)
    check(found[is_solid], labels * np.isin(labels, found.label[is_solid]), None, names)
    assert found.solidity[found.label == 250].item() == 1


def test_hulls_of_scattered_pixels(device):
    rng, labels = np.random.default_rng(0), np.zeros((150, 170), "u2")
    labels[rng.integers(0, 150, 900), rng.integers(0, 170, 900)] = rng.integers(1, 300, 900)
    found = measure(da.from_array(device.xp.asarray(labels), 64), properties=["area_convex"])
    check(found, labels, None, ["area_convex"])


def test_orientations_that_are_special_cases(reader):
    labels = np.zeros((30, 30), "i4")
    labels[0, :5], labels[2:7, 0], labels[9, 9], labels[20:24, 20:24] = 1, 2, 3, 4
    labels[10:14, 10:14], labels[10:14, 20:24] = 5 * np.eye(4), 6 * np.eye(4)[::-1]
    found = measure(da.from_array(reader.xp.asarray(labels), 11), properties="orientation")
    expected = regionprops_table(labels, properties=["orientation"])["orientation"]
    assert found.orientation.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_each_dtype_of_image(reader, dtype):
    labels, image = blobs((30, 41), 0), Case((30, 41, 2), (), dtype).values
    if image.dtype.kind == "f":
        image[3, 3:5, 0], image[20, 7, 1], image[9, 30], image[15, 1, 1] = (
            np.nan,
            np.inf,
            -np.inf,
            np.nan,
        )
    arrays = (da.from_array(reader.xp.asarray(each), 16) for each in (labels, image))
    check(measure(*arrays, properties=INTENSITIES), labels, image, INTENSITIES)


@pytest.mark.parametrize(
    ("dtype", "offset"), [("i4", 0), ("i8", 0), ("i8", -(2**62)), ("f8", 1e12)]
)
def test_deviations_keep_their_precision(reader, dtype, offset):
    rng, labels = np.random.default_rng(0), blobs((30, 41), 0)
    low, high = (0, 9) if offset else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    image = (rng.integers(low, high, labels.shape) + offset).astype(dtype)
    arrays = [reader.xp.asarray(each) for each in (labels, image)]
    found = measure(*(da.from_array(each, 13) for each in arrays), properties=INTENSITIES)
    for name, exact in {"std": statistics.pstdev, "mean": statistics.mean}.items():
        expected = [exact(image[labels == label].tolist()) for label in found.label]
        assert_allclose(found[f"intensity_{name}"], np.array(expected, float), rtol=1e-13)
    assert_frame_equal(found, measure(*arrays, properties=INTENSITIES), check_exact=dtype != "f8")


@pytest.mark.parametrize("corner", [10**5, 2 * 10**9])
def test_moments_keep_their_precision_far_from_the_origin(reader, corner):
    labels, survey = reader.xp.asarray(blobs((30, 41), 0)), totals.Survey((2**32, 2**32), ())
    halves = [Region((range(n, n + 15), range(41))) for n in (0, 15)]
    parts = [survey.totals(half.shift([corner] * 2), labels[half.key]) for half in halves]
    far = Objects(*totals.merge(parts), (1, 1))
    near = measure(labels, properties=["orientation", "eccentricity", "centroid"])
    assert far.orientation().tolist() == near.orientation.tolist()
    with np.errstate(invalid="ignore"):
        assert far.eccentricity().tolist() == near.eccentricity.tolist()
    assert_allclose(far.centroid()[1], near["centroid-1"] + corner, rtol=1e-15)


@pytest.mark.parametrize("n", [200_000, 3_200_000])
def test_lines_whose_sums_pass_64_bits(device, n):
    line = device.xp.ones((1, n), "u1")
    found = measure(line, properties=["axis_major_length", "centroid"]).iloc[0]
    assert found["centroid-1"] == (n - 1) / 2
    assert found.axis_major_length == pytest.approx(4 * math.sqrt((n * n - 1) / 12), rel=1e-14)


@pytest.mark.parametrize(("dtype", "factor"), [("u8", 2**55 + 1), ("i8", -(2**40)), ("u1", 1)])
def test_any_numbers_will_do_as_labels(reader, dtype, factor):
    labels, names = blobs((30, 41), 3, dtype) * np.array(factor, dtype), ["perimeter", "solidity"]
    found = measure(da.from_array(reader.xp.asarray(labels), 16), properties=names)
    assert found.label.dtype == dtype
    check(found, labels, None, names)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_small_limits_change_nothing(reader, monkeypatch, dtype):
    """Blocks are then cut into parts, tables into slabs, and medians lie between close bounds."""
    labels, image = blobs((60, 90), 5), Case((60, 90, 2), (), dtype).values
    labels[:20] = np.random.default_rng(0).integers(0, 400, (20, 90))
    for module, name, value in [
        (totals, "_SMALL_BLOCK", 6000),
        (totals, "_SLAB", 64),
        (medians, "_STEP", 4),
    ]:
        monkeypatch.setattr(module, name, value)
    arrays = (da.from_array(reader.xp.asarray(each), 45) for each in (labels, image))
    check(measure(*arrays, properties=suited(2)), labels, image, suited(2)[1:])


def test_the_median_of_a_huge_object_brings_few_values_to_the_host(device, monkeypatch):
    image, sizes, merge = Case((1000, 1000), (), "f8").values, [], medians.Counts.merge

    def noting(parts):
        sizes.append(sum(len(part.value) for part in parts))
        return merge(parts)

    monkeypatch.setattr(medians.Counts, "merge", noting)
    lazy = da.from_array(device.xp.asarray(image), 500)
    found = measure((lazy < np.inf).astype("u1"), lazy, properties="intensity_median")
    assert found.intensity_median.item() == np.median(image)
    assert 0 < max(sizes) < image.size / 25


def test_the_result_of_label_is_measured_across_blocks(reader):
    mask, names = blobs((60, 70), 2) % 2 == 1, ["perimeter", "solidity"]
    labels, _ = ga.ndimage.label(da.from_array(reader.xp.asarray(mask), (21, 34)))
    check(measure(labels, properties=names), scipy.ndimage.label(mask)[0], None, names)


def test_a_perimeter_computes_each_block_once(device):
    labels = blobs((60, 60), 4)
    array, calls = counting(da.from_array(device.xp.asarray(labels), 20))
    check(measure(array, properties=["perimeter"]), labels, None, ["perimeter"])
    assert len(calls) == array.npartitions


@pytest.mark.parametrize("shape", [(6, 6), (0, 6), (4, 4, 4)])
def test_no_objects(reader, shape):
    ones, names = np.ones((2,) * len(shape), "u1"), suited(len(shape))
    zeros = da.from_array(reader.xp.zeros(shape, "u1"), 3)
    expected = measure(ones, ones, properties=names).iloc[:0]
    assert_frame_equal(measure(zeros, zeros, properties=names), expected)


def test_spacing():
    labels, names = blobs((30, 41), 0), [n for n in suited(2)[1:] if n not in INTENSITIES]
    check(measure(labels, properties=names, spacing=0.25), labels, None, names, spacing=0.25)
    names.remove("perimeter")
    for spacing in (0.5, 0.2), {"c": None, "z": 3, "y": 0.5, "x": 0.2}:
        found = measure(labels, properties=names, spacing=spacing)
        check(found, labels, None, names, spacing=(0.5, 0.2))
    assert measure(labels).area.dtype == int


def test_a_perimeter_allows_for_a_scanners_calibration():
    labels = blobs((30, 41), 0)
    found = measure(labels, properties=["perimeter"], spacing={"y": 0.4550, "x": 0.4564})
    check(found, labels, None, ["perimeter"], spacing=0.4557)


def test_channels_anywhere_and_by_name(reader):
    labels, image = blobs((30, 41), 0), Case((30, 41, 3), (), "u1").values
    expected = measure(labels, image)
    expected.columns = [*expected.columns[:-3], *(f"intensity_mean-{n}" for n in ("DAPI", 1, "=A"))]
    for axis in 0, 1, -1:
        moved = reader.xp.asarray(np.moveaxis(image, -1, axis).copy())
        for array in moved, da.from_array(moved, 25):
            options = {"channel_axis": axis, "channel_names": ["DAPI", "", "=A"]}
            assert_frame_equal(measure(reader.xp.asarray(labels), array, **options), expected)


def test_dataarrays():
    labels, image = blobs((30, 41), 0), Case((30, 41, 2), (), "u1").values
    names = ["centroid", "intensity_max"]
    expected = measure(labels, image, properties=names, spacing=(2, 3), channel_names=["a", "b"])
    arrays = (
        xr.DataArray(labels, dims=["y", "x"]),
        xr.DataArray(image.T, {"c": ["a", "b"]}, [*"cxy"]),
    )
    for axis in None, 0, "c":
        found = measure(*arrays, properties=names, spacing={"x": 3, "y": 2}, channel_axis=axis)
        assert_frame_equal(found, expected)
    assert list(measure(*arrays))[-1] == "intensity_mean-1"
    with pytest.raises(ArgumentError, match="channel_axis is 'x'"):
        measure(*arrays, channel_axis=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"properties": ["size"]}, "must be one of 'label', 'area'"),
        ({"properties": ["intensity_std"], "intensity": None}, "needs an intensity"),
        ({"properties": ["perimeter"], "spacing": (1, 2)}, "square pixels"),
        ({"properties": ["perimeter"], "labels": np.ones((4, 4, 2), int)}, "only for 2-D"),
        ({"spacing": (1, 2, 3)}, "3 values for 2 axes"),
        ({"spacing": 0}, "above 0"),
        ({"spacing": math.nan}, "finite"),
        ({"spacing": {"y": 1, "x": None}}, "a number for each"),
        ({"spacing": {"x": 1, "y": 2}}, "as a tuple"),
        ({"channel_axis": 0}, "at channel_axis"),
        ({"channel_axis": 3}, "does not suit"),
        ({"channel_axis": 0, "intensity": None}, "for an intensity image"),
        ({"channel_names": "ab"}, "2 strings"),
        ({"channel_names": ["a", "a"]}, "differ"),
        ({"channel_names": ["a", "b\n=1+1"]}, "spreadsheet"),
        ({"channel_names": ["a", "b; =1+1"]}, "spreadsheet"),
    ],
)
def test_wrong_arguments_raise_at_the_call(options, message):
    arrays = {"labels": da.zeros((4, 4), dtype=int), "intensity": da.zeros((4, 4, 2))}
    with pytest.raises(ArgumentError, match=message):
        ga.ndimage.measure(**arrays | options)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["noise", "one object"])
@pytest.mark.parametrize("name", ["perimeter", "solidity", "intensity_max", "intensity_median"])
def test_a_block_keeps_to_the_memory_that_it_declares(peak_device_memory, kind, name):
    import cupy

    numbers = np.arange(1, 2**22 + 1, dtype="i4").reshape(2048, -1)
    labels = cupy.asarray(numbers if kind == "noise" else numbers > 0, "i4")
    image = cupy.asarray(Case((*labels.shape, 2), (), "f8").values)
    ga.ndimage.measure(labels, image, properties=[name])
    survey = totals.Survey(labels.shape, (PROPERTIES[name].needs,))
    declared = survey.bytes_per_value(labels, image) * labels.size
    assert peak_device_memory() <= labels.nbytes + image.nbytes + declared
