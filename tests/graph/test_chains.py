"""A chain on a file is one task for each block, and equals the same chain on any other array."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import skimage.color
from dask.callbacks import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.provenance import provenance_of
from tests.support import files
from tests.support.arrays import ALL_MODES, Case, cases, check, forms, from_file, tasks_in

KEEP_THE_SOURCE = {
    "crop": lambda x: x[7:-20, 70:],
    "crop on block edges": lambda x: x[64:128, :64],
    "one row": lambda x: x[65],
    "flip": lambda x: x[::-1, 100:3:-1],
    "channel": lambda x: x[..., 1],
    "channels": lambda x: x[..., [2, 0]],
    "every other channel": lambda x: x[..., ::2],
    "astype": lambda x: x.astype("i2"),
    "scale": lambda x: 1 - x / np.float32(255),
    "wrap round": lambda x: x + 200,
    "ufunc": lambda x: np.log1p(x.astype("f4")) ** 2,
    "clip": lambda x: x.clip(50, None),
    "band": lambda x: (x > 50) & ~(x > 200),
    "where": lambda x: np.where(x > 99, x, 0),
    "crop and channels": lambda x: x[10:120, 5:100, [0, 2]],
    "two channels": lambda x: x[..., 0] / (x[..., 1] + 1.0),
    "all of it": lambda x: (x[3:][..., 0].astype("f8") * 2)[:, 5:90] - 1,
    "new axes": lambda x: x[None, 5:, 3, None, ::-1, None],
    "transpose": lambda x: x.transpose(1, 0, 2),
    "channels first": lambda x: np.moveaxis(x, -1, 0)[1:, 10:],
    "mask": lambda x: x * (x[..., 1] > 99)[..., None],
}
LOSE_THE_SOURCE = {
    "broadcast": lambda x: x[:1] * x,
    "stride": lambda x: x[::3, ::2],
    "rows": lambda x: x[[5, 100, 7, 8]],
    "along an axis": lambda x: x.sum(axis=2),
    "concatenate": lambda x: np.concatenate([x, x]),
}


def smooth(module, array):
    return module.gaussian_filter(array, 2, output="f8", mode="wrap", axes=(0, 1))


@pytest.fixture
def level(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    return device.open(path, chunks=64)[0], pixels


@pytest.mark.parametrize("name", [*KEEP_THE_SOURCE, *LOSE_THE_SOURCE])
def test_what_users_do_in_between(device, level, name):
    (array, pixels), step = level, (KEEP_THE_SOURCE | LOSE_THE_SOURCE)[name]
    between = pickle.loads(pickle.dumps(step(array)))
    found = smooth(ga.ndimage, between)
    check(device, found, smooth(scipy.ndimage, step(pixels)), array, atol=1e-5)
    assert found.chunks == between.chunks
    if name in KEEP_THE_SOURCE:
        assert len(found.dask) == found.npartitions
    else:
        assert 0 < len(found.dask) - len(between.dask) <= 2 * found.npartitions


@pytest.mark.parametrize(
    "pick", [[0, 4], [3, 2, 2], slice(None, None, 2), slice(4, 0, -3)], ids=str
)
def test_picking_planes_reads_only_those(device, tmp_path, reads, pick):
    values = Case((5, 20, 20), (), "u2").values
    array = from_file(device, tmp_path, values, (1, 20, 20))[pick]
    found = ga.ndimage.median_filter(array, 3, axes=(1, 2))
    check(device, found, scipy.ndimage.median_filter(values[pick], (1, 3, 3)), array)
    assert len(found.dask) == found.npartitions
    assert sorted(n for _, region in reads for n in region.spans[0]) == sorted(np.arange(5)[pick])


def test_branches_of_different_files(device, tmp_path):
    a, b = (Case((20, 20), (), "f8", seed).values for seed in range(2))
    x, y = (from_file(device, tmp_path, values, 8) for values in (a, b))
    found = smooth(ga.ndimage, ga.ndimage.sobel(x) - y)
    check(device, found, smooth(scipy.ndimage, scipy.ndimage.sobel(a) - b), x, atol=1e-9)
    assert len(found.dask) == found.npartitions
    assert len(provenance_of(found).files) == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda module, x: module.uniform_filter(x * 1.01, 3),
        lambda module, x: module.uniform_filter(x, 3, mode="wrap"),
        lambda module, x: x + module.laplace(x) / 9,
    ],
    ids=["long", "wrapping", "branching"],
)
def test_a_loop_of_filters_reads_little(device, tmp_path, reads, step):
    values = Case((40, 40), (), "f8").values
    array = from_file(device, tmp_path, values, (8, 20))
    for _ in range(40):
        array, values = step(ga.ndimage, array), step(scipy.ndimage, values)
    check(device, pickle.loads(pickle.dumps(array)), values, array, atol=1e-9)
    assert len(reads) < 200 * array.npartitions


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [da.negative, lambda x: ga.ndimage.label(x)[0], ga.ndimage.distance_transform_edt],
    ids=["any", "labels", "distances"],
)
def test_filters_on_blocks_hold_few_of_them(first):
    held = []

    def count(key, result, graph, state, worker):
        arrays = (value for value in state["cache"].values() if isinstance(value, np.ndarray))
        held.append(sum(value.shape == (16, 16) for value in arrays))

    array = first(da.ones((40 * 16, 12 * 16), chunks=16))
    for _ in range(3):
        array = ga.ndimage.uniform_filter(array)
    with Callback(posttask=count):
        array.sum().compute(scheduler="sync")
    assert 0 < max(held) < array.npartitions / 3


@settings(max_examples=60)
@given(case=cases(["u1"], least=3), data=st.data())
def test_any_indexing_of_any_indexing(device, tmp_path, case, data):
    array, values = from_file(device, tmp_path, case.values, case.chunks), case.values
    for _ in range(2):
        items = (st.slices(n) | st.integers(0, n - 1) for n in values.shape[1:] if n)
        key = (data.draw(st.slices(len(values))), *map(data.draw, items)) if values.size else ()
        array, values = array[key], values[key]
    expected = scipy.ndimage.maximum_filter(values, 3) if values.size else values
    check(device, ga.ndimage.maximum_filter(array, 3), expected, array)


def test_a_long_chain_on_each_kind_of_array(device, level):
    def chain(color, ndimage, rgb):
        eosin = color.rgb2hed(ndimage.median_filter(rgb[10:, 5:], 3, axes=(0, 1)))[..., 1]
        edges = ndimage.sobel(ndimage.gaussian_filter(eosin * 100, 2), mode="wrap")
        return ndimage.binary_closing(abs(edges) > 1, iterations=2)

    array, pixels = level
    expected = chain(skimage.color, scipy.ndimage, pixels)
    assert 0.1 < expected.mean() < 0.9
    assert len(chain(ga.color, ga.ndimage, array).dask) == array.npartitions
    for other in (array, array.persist(), array.rechunk(50)):
        found = chain(ga.color, ga.ndimage, other)
        check(device, found, expected, other)
        check(device, found[60:70, 120:140], expected[60:70, 120:140], other)


def test_every_operation_with_a_halo_takes_one_task_a_block(level):
    array, _ = level
    fit = ga.color.Reinhard((50, 0, 0), (9, 9, 9))
    grey = ga.color.rgb2gray(fit.normalize(array, fit))
    blurred = ga.fft.fftconvolve(ga.fft.bandpass(grey, 1), np.ones((5, 5)), "same")
    result = ga.ndimage.grey_opening(ga.map_overlap(abs, blurred, 3), 3)
    assert len(grey.dask) == len(result.dask) == array.npartitions
    assert tasks_in(result > 0) == array.npartitions
    held = grey.persist()
    for name in ("gaussian_laplace", "median_filter", "grey_closing"):
        assert len(getattr(ga.ndimage, name)(held, 3).dask) <= 3 * held.npartitions


def test_an_array_changed_in_place_is_not_taken_for_its_file(device, level):
    array, pixels = level
    array[50:90] = pixels[50:90] = 0
    assert_allclose(device.host(smooth(ga.ndimage, array)), smooth(scipy.ndimage, pixels))


def test_operations_that_differ_have_different_keys(device, level):
    array, _ = level
    results = [
        *(ga.ndimage.maximum_filter(x, 3) for x in (array + 1, array + 2, array[1:], array[:-1])),
        *(ga.ndimage.convolve(array, np.eye(3)[n, None, None]) for n in range(3)),
        *(ga.map_overlap(lambda block, n=n: block + n, array, 1) for n in range(2)),
    ]
    assert len({result.name for result in results}) == len(results)
    assert ga.ndimage.maximum_filter(array + 1, 3).name == results[0].name


@given(case=cases(["u1", "f4"]), data=st.data())
def test_map_overlap_gives_a_function_its_halo(device, tmp_path, case, data):
    depth = [data.draw(st.sampled_from([0, 1, 3, 40])) for _ in case.shape]
    options = {"mode": [data.draw(st.sampled_from(ALL_MODES)) for _ in case.shape], "cval": 7}
    expected = case.values.astype(float)
    for axis, (reach, mode) in enumerate(zip(depth, options["mode"], strict=True)):
        ends = np.eye(2 * reach + 1)[[0, -1]].sum(axis=0) / 2
        expected = scipy.ndimage.correlate1d(expected, ends, axis, mode=mode, cval=7)

    def mean_of_the_ends(block, spoil):
        result = block.astype(float)
        block.fill(spoil)
        for axis, reach in enumerate(depth):
            result = (np.roll(result, reach, axis) + np.roll(result, -reach, axis)) / 2
        return result

    for array in forms(device, tmp_path, case.values, case.chunks):
        found = ga.map_overlap(mean_of_the_ends, array, depth, **options, spoil=9)
        check(device, found, expected, array, atol=1e-9)


def test_map_overlap_keeps_the_colours_together(device, level):
    array, pixels = level
    swapped = ga.map_overlap(lambda block: block[..., ::-1], array, {0: 2, -2: 1}, dtype="i2")
    check(device, swapped[..., 0], pixels[..., 2].astype("i2"), array)


@pytest.mark.gpu
def test_a_function_may_use_the_library_under_a_tight_budget(sample):
    with dask.config.set({"gpuarrays.device-budget": "1 MB"}):
        slide = ga.open(sample, device="cuda", chunks=256)
        found = ga.map_overlap(lambda b: b - slide.read_region((0, 0), (1, 1)), slide[2], 0)
        pixels = slide[2].compute()
        assert (found.compute() == pixels - slide.read_region((0, 0), (1, 1))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"func": None}, "function"),
        ({"func": lambda block: block[1:]}, "keep the shape"),
        ({"func": lambda block: 1 / 0}, "trial block"),
        ({"depth": -1}, "depth"),
        ({"depth": (1, 2, 3)}, "depth"),
        ({"depth": {2: 1}}, "depth"),
        ({"boundary": "none"}, "mode="),
        ({"offset": da.zeros(3).mean()}, "offset is lazy"),
        ({"x": [da.zeros((4, 4)), da.zeros((5, 5))]}, "one shape"),
        ({"x": [da.zeros((4, 4, 3)), da.zeros((4, 4))], "depth": (1, 1, 1)}, "channel axis"),
        ({"x": {"a": da.zeros(3)}}, "one dask"),
        ({"x": da.ma.masked_less(da.zeros(3), 1)}, "mask"),
        ({"mode": "periodic"}, "mode"),
        ({"mode": "constant", "cval": -1}, "cval"),
    ],
)
def test_wrong_arguments_raise_when_the_graph_is_built(options, message):
    with pytest.raises(ArgumentError, match=message):
        ga.map_overlap(**{"func": abs, "x": da.zeros((4, 4), dtype="u1"), "depth": 1} | options)


TAKING_BLOCKS = {
    "mean": ga.stats.mean,
    "std": lambda y: ga.stats.std(y, axis=0),
    "percentile": lambda y: ga.stats.percentile(y, 50),
    "percentiles of pixels": lambda y: ga.stats.percentile(y, 50, axis=2),
    "mean of pixels": lambda y: ga.stats.mean(y, axis=2),
    "histogram": lambda y: ga.stats.histogram(y, 4, (0, 1)),
    "otsu": ga.stats.threshold_otsu,
    "gaussian": lambda y: ga.ndimage.gaussian_filter(y, 1),
    "opening": ga.ndimage.binary_opening,
    "dilation of": lambda y: ga.ndimage.binary_dilation(y, mask=np.ones(y.shape)),
    "dilation within": lambda y: ga.ndimage.binary_dilation(np.ones(y.shape), mask=y),
    "label": ga.ndimage.label,
    "measure": lambda y: ga.ndimage.measure(np.ones(y.shape, int), y),
    "weights": lambda y: ga.ndimage.convolve(np.ones(y.shape), y),
    "fft": ga.fft.fftn,
    "fftshift": ga.fft.fftshift,
    "colour": ga.color.rgb2gray,
    "tissue": ga.color.tissue_mask,
    "fit": ga.color.Reinhard.fit,
    "map_overlap": lambda y: ga.map_overlap(abs, y, 1),
    "to_numpy": ga.to_numpy,
}


@pytest.mark.parametrize("name", TAKING_BLOCKS)
def test_a_mask_that_only_the_blocks_show_is_refused(name):
    y = da.ones((40, 40, 3), chunks=20)
    y[:5] = np.ma.masked
    with pytest.raises(ArgumentError, match="masked array"):
        dask.compute(TAKING_BLOCKS[name](y))


def test_a_list_of_masked_arrays_is_refused():
    with pytest.raises(ArgumentError, match="masked array"):
        ga.stats.mean([np.ma.masked_less([1, 2], 2)])
