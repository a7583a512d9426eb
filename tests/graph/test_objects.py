"""Objects across blocks: their numbers, their holes and their sizes."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import skimage.morphology
import xarray as xr
from dask.callbacks import Callback
from dask.core import flatten
from dask.sizeof import sizeof
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.objects import _working_bytes, number_objects
from gpuarrays.workers.serialize import device_arrays
from tests.support.arrays import counting

CROSS = scipy.ndimage.generate_binary_structure(2, 1)
SEEDS = st.integers(0, 10_000)


def scene(seed, kinds=2):
    """Values below `kinds`, as noise or in runs of up to several hundred pixels, and chunks."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(1, 12, rng.integers(1, 4))
    values = rng.integers(kinds, size=coarse) * (rng.random(coarse) < rng.choice([0.7, 1]))
    values = values.repeat(rng.choice([1, 1, 3, 32, 150][: 6 - values.ndim]), -1)
    if rng.random() < 0.3:
        values = values.repeat(40, -1)[..., : 4000 // np.prod(coarse[:-1], dtype=int)]
    chunks = [int(rng.integers(-(-n // 3), n + 1)) for n in values.shape]
    return values, tuple(chunks)


def structure_for(seed, ndim):
    half = np.random.default_rng(seed).random((3,) * ndim) < 0.8
    return [None, np.ones_like(half), half & np.flip(half)][seed % 3]


def both(backend, values, chunks):
    array = backend.xp.asarray(values)
    return array, da.from_array(array, chunks)


def same(backend, found, expected):
    assert found.dtype == expected.dtype
    assert_array_equal(backend.host(found), expected, strict=True)


@settings(max_examples=30)
@given(seed=SEEDS)
def test_connected_objects(reader, seed):
    values, chunks = scene(seed)
    structure = structure_for(seed, values.ndim)
    expected, count = scipy.ndimage.label(values, structure)
    for array in both(reader, values, chunks):
        labels, found = dask.compute(*ga.ndimage.label(array, structure))
        same(reader, labels, expected)
        assert found == count


@settings(max_examples=30)
@given(seed=SEEDS, dtype=st.sampled_from(["i4", "i8"]), kinds=st.sampled_from([2, 5, 200]))
def test_identities_are_numbered_by_their_first_pixels(reader, seed, dtype, kinds):
    values, chunks = scene(seed, kinds)
    order = dict.fromkeys([0, *values.ravel().tolist()])
    numbers = np.zeros(kinds, "i4")
    numbers[list(order)] = range(len(order))
    # They differ only in their upper bits, and some are negative.
    identities = values.astype(dtype) << (8 * np.dtype(dtype).itemsize - 8)
    for array in both(reader, identities, chunks):
        labels, count = dask.compute(*number_objects(array, "i4"))
        same(reader, labels, numbers[values])
        assert count == len(order) - 1


def test_identities_are_computed_once(device):
    values = np.arange(1, 7).repeat(100).reshape(6, 100)
    array, calls = counting(da.from_array(device.xp.asarray(values * 7), (4, 50)))
    labels, count = dask.compute(*number_objects(array, "u1"))
    same(device, labels, values.astype("u1"))
    assert (count, len(calls)) == (6, 4)


@settings(max_examples=30)
@given(seed=SEEDS, planes=st.booleans())
def test_holes(reader, seed, planes):
    values, chunks = scene(seed, 4)
    axes = (values.ndim - 2, values.ndim - 1) if planes and values.ndim > 2 else None
    structure = structure_for(seed, len(axes or values.shape))
    expected = scipy.ndimage.binary_fill_holes(values, structure, axes=axes)
    for array in both(reader, values, chunks):
        same(reader, ga.ndimage.binary_fill_holes(array, structure, axes=axes), expected)


def test_a_hole_that_spans_many_blocks(device):
    ring = np.zeros((40, 600), bool)
    ring[2:-2, 2:-2] = True
    solid, ring[3:-3, 3:-3] = ring.copy(), False
    for array in both(device, ring, (7, 100)):
        same(device, ga.ndimage.binary_fill_holes(array, output="u1"), solid.astype("u1"))
    ring[-3, -3] = False
    for array in both(device, ring, (7, 100)):
        assert device.host(ga.ndimage.binary_fill_holes(array)).sum() == solid.sum() - 1
        same(device, ga.ndimage.binary_fill_holes(array, np.ones((3, 3))), ring)


@pytest.mark.filterwarnings("ignore:Only one label")
@settings(max_examples=30)
@given(seed=SEEDS, dtype=st.sampled_from(["?", "?", "u1", "i4"]), connectivity=st.integers(1, 3))
def test_small_objects(reader, seed, dtype, connectivity):
    values, chunks = scene(seed, 2 if dtype == "?" else 30)
    values = values.astype(dtype)
    sizes = np.bincount((scipy.ndimage.label(values)[0] if dtype == "?" else values).ravel())
    size = int(np.sort(sizes)[len(sizes) // 2])
    remove = ga.segmentation.remove_small_objects
    expected = skimage.morphology.remove_small_objects(
        values, connectivity=connectivity, max_size=size
    )
    eager, lazy = both(reader, values, chunks)
    same(reader, remove(eager, size + 1, connectivity), expected)
    same(reader, remove(lazy, connectivity=connectivity, max_size=size), expected)


def test_the_two_sizes_and_the_default(device):
    mask = device.xp.asarray(np.arange(70) < np.array([[63], [0], [64], [0], [65]]))
    for options, area in (
        ({}, 65),
        ({"min_size": 64}, 129),
        ({"min_size": 64.5}, 65),
        ({"max_size": 63.5}, 129),
        ({"max_size": 0}, 192),
        ({"max_size": 1e30}, 0),
    ):
        assert ga.segmentation.remove_small_objects(mask, **options).sum() == area


@pytest.mark.parametrize("dtype", ["?", "i4"])
def test_each_plane_has_its_own_objects(device, dtype):
    values = np.zeros((3, 4, 4), dtype)
    values[:, 0, :2], values[1, 1] = 7, 7
    expected = values.copy()
    expected[::2] = 0
    for array in both(device, values, 2):
        same(device, ga.segmentation.remove_small_objects(array, 3, axes=(1, 2)), expected)
        same(device, ga.segmentation.remove_small_objects(array, 3), values)
        movie = xr.DataArray(array, dims=("t", "y", "x"))
        same(device, ga.segmentation.remove_small_objects(movie, 3).data, expected)


@pytest.mark.parametrize("shape", [(5, 5), (0, 5)])
def test_no_objects_and_no_pixels(reader, shape):
    for dtype in ("?", "i4"):
        for array in both(reader, zeros := np.zeros(shape, dtype), 3):
            same(reader, ga.segmentation.remove_small_objects(array), zeros)
            same(reader, ga.ndimage.binary_fill_holes(array), zeros != 0)
            same(reader, ga.ndimage.binary_fill_holes(array == 0), zeros == 0)
            assert int(number_objects(array, "i4")[1]) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ga.ndimage.binary_fill_holes(x, np.ones((5, 5))), "structure"),
        (lambda x: ga.ndimage.binary_fill_holes(x, origin=(0, 1)), "origin"),
        (lambda x: ga.ndimage.binary_fill_holes(x[0, 0]), "dimension"),
        (lambda x: ga.segmentation.remove_small_objects(x / 2), "mask or integer"),
        (lambda x: ga.segmentation.remove_small_objects(x, 3, max_size=4), "not both"),
        (lambda x: ga.segmentation.remove_small_objects(x, -1), "min_size"),
        (lambda x: ga.segmentation.remove_small_objects(x, 3, 0), "connectivity"),
        (lambda x: ga.segmentation.remove_small_objects(x - 1).compute(), "negative"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(da.zeros((4, 4), dtype=int))


@settings(max_examples=15)
@given(seed=SEEDS, mode=st.sampled_from(["reflect", "wrap"]))
def test_a_filter_paints_its_own_windows_of_labels(reader, seed, mode):
    values, chunks = scene(seed)
    labels, _ = ga.ndimage.label(da.from_array(reader.xp.asarray(values), chunks))
    found = ga.ndimage.maximum_filter(labels, 3, mode=mode)
    needed = found.dask.cull({*flatten(found.__dask_keys__())})
    assert needed.keys().isdisjoint(flatten(labels.__dask_keys__()))
    expected = scipy.ndimage.maximum_filter(scipy.ndimage.label(values)[0], 3, mode=mode)
    same(reader, found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", ["2 MB", "1 GB"])
@pytest.mark.parametrize("grain", [1, 100])
def test_blocks_wait_on_the_host_if_the_budget_is_small(budget, grain):
    import cupy

    values = np.random.default_rng(0).integers(2, size=(1500, 2000 // grain)).repeat(grain, 1)
    expected = scipy.ndimage.label(values)[0]
    for structure, array in ((CROSS, values > 0), (None, expected)):
        held = []

        def note(key, result, graph, state, worker, held=held):
            held.extend(device_arrays(result) if "label-packed" in str(key) else ())

        labels, _ = number_objects(da.from_array(cupy.asarray(array), 500), "i4", structure)
        with dask.config.set({"gpuarrays.device-budget": budget}), Callback(posttask=note):
            filtered = ga.ndimage.maximum_filter(labels, 3)
            found = dask.compute(labels, filtered, optimize_graph=False)
        assert bool(held) == (budget == "1 GB")
        assert_array_equal(found[0].get(), expected)
        assert_array_equal(found[1].get(), scipy.ndimage.maximum_filter(expected, 3))


def test_noise_waits_as_bits():
    board = da.indices((400, 400), chunks=100).sum(axis=0) % 2 > 0
    held = []

    def note(key, result, graph, state, worker):
        held.extend([sizeof(result)] if "label-packed" in str(key) else [])

    with Callback(posttask=note):
        labels, count = dask.compute(
            *ga.ndimage.label(board, np.ones((3, 3))), optimize_graph=False
        )
    assert count == 1
    assert_array_equal(labels, board)
    assert 0 < sum(held) < board.size / 4


NOISE = {
    "label": lambda x: ga.ndimage.label(x > 0)[0],
    "label down columns": lambda x: ga.ndimage.label(x > 0, axes=0)[0],
    "holes": ga.ndimage.binary_fill_holes,
    "small parts": lambda x: ga.segmentation.remove_small_objects(x > 0),
    "small labels": ga.segmentation.remove_small_objects,
    "identities": lambda x: number_objects(x, "i4")[0],
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", NOISE)
def test_noise_stays_within_the_declared_memory(peak_device_memory, name):
    import cupy

    values = np.arange(2000 * 2001).reshape(2000, 2001)
    if not (distinct := name in ("small labels", "identities")):
        values = values % 2 > 0
    found = NOISE[name](cupy.asarray(values))
    structure = None if distinct or "columns" in name else np.ones((3, 3), bool)
    planned = _working_bytes(structure, values.shape) + found.nbytes
    assert peak_device_memory() <= planned + values.nbytes
    assert_array_equal(found.get(), NOISE[name](values))
