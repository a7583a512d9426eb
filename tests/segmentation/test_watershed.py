"""`watershed` against scikit-image where nothing ties, and against a plain heap where much does."""

import heapq
import itertools
import tracemalloc

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage.segmentation import watershed as reference

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.find_source import source_of
from gpuarrays.model import Region
from gpuarrays.segmentation import flood_tiles, flooding
from tests.support import sanitised, shim
from tests.support.arrays import blocks_of, cases, check, counting, from_file, tasks_in


def by_the_rule(image, markers, connectivity=1, mask=None):
    """The docstring's rule, one pixel at a time."""
    structure = connectivity
    if np.isscalar(connectivity):
        structure = ndimage.generate_binary_structure(image.ndim, connectivity)
    moves = sorted((np.argwhere(structure) - 1).tolist(), key=np.count_nonzero)
    heights = np.unique(image.astype(float), return_inverse=True)[1].reshape(image.shape)
    inside = {*map(tuple, np.argwhere(np.ones(image.shape) if mask is None else mask).tolist())}
    queue = sorted((heights[at], 0, at) for at in inside if markers[at])
    labels, reached = np.zeros_like(markers), {}
    while queue:
        level, steps, at = heapq.heappop(queue)
        if at in reached:
            continue
        around = [tuple(map(int.__add__, at, move)) for move in moves]
        earlier = [other for other in around if other in reached]
        labels[at] = markers[at] or labels[min(earlier, key=reached.get)]
        reached[at] = level, steps
        for other in inside.intersection(around).difference(reached):
            rises = heights[other] > level
            heapq.heappush(
                queue, (heights[other], 0, other) if rises else (level, steps + 1, other)
            )
    return labels


def flooded(backend, image, markers, connectivity=1, mask=None, **options):
    image, markers = backend.xp.asarray(image), backend.xp.asarray(markers)
    mask = None if mask is None else backend.xp.asarray(mask)
    found = ga.segmentation.watershed(image, markers, connectivity, mask=mask, **options)
    assert found.dtype == markers.dtype
    return backend.host(found)


def scattered(shape, count, seed=0):
    markers, rng = np.zeros(shape, "i4"), np.random.default_rng(seed)
    markers.flat[rng.integers(markers.size, size=count)] = rng.integers(1, 1000, count)
    return markers


def hills(shape, seed=0, sigma=2):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)


def clumps(shape):
    """A negated distance, its peaks, and the mask."""
    mask = (heights := hills(shape, sigma=3)) > np.percentile(heights, 65)
    distance = ndimage.distance_transform_edt(mask)
    peaks = mask & (distance == ndimage.maximum_filter(distance, 5))
    return -distance, ndimage.label(peaks)[0], mask


def spiral(edge):
    """A mask that is one path, from a corner to the middle."""
    mask = np.zeros((edge, edge), bool)
    for low in range(0, edge // 2, 2):
        high = edge - 1 - low
        mask[low, max(low - 2, 0) : high] = mask[low:high, high] = True
        mask[high, low : high + 1] = mask[low + 2 : high, low] = True
    return mask


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("shape", "connectivity"),
    [((3000,), 1), ((97, 131), 1), ((97, 131), 2), *(((19, 23, 31), n) for n in (1, 2, 3))],
)
def test_distinct_heights_give_scikit_images_labels(reader, shape, connectivity, masked):
    image, markers = hills(shape), scattered(shape, 25)
    mask = hills(shape, 1, sigma=1) > -0.1 if masked else None
    expected = reference(image, markers, connectivity, mask=mask)
    assert len(np.unique(expected)) > 10
    assert_array_equal(flooded(reader, image, markers, connectivity, mask), expected)


@pytest.mark.parametrize("connectivity", [1, 2])
@pytest.mark.parametrize("kind", ["distance", "gradient", "flat", "volume"])
def test_ties_follow_the_rule_and_stay_near_scikit_image(reader, kind, connectivity):
    image, markers, mask = clumps((20, 24, 28) if kind == "volume" else (100, 140))
    if kind in ("gradient", "flat"):
        image = (abs(hills(image.shape)) * 100 * (kind == "gradient")).astype("u1")
        markers, mask = scattered(image.shape, 20), None
    found = flooded(reader, image, markers, connectivity, mask)
    assert_array_equal(found, by_the_rule(image, markers, connectivity, mask))
    assert (found == reference(image, markers, connectivity, mask=mask)).mean() > 0.9
    structure = ndimage.generate_binary_structure(image.ndim, connectivity)
    for number in np.unique(found[found != 0]):
        grown = ndimage.binary_propagation(markers == number, structure, found == number)
        assert_array_equal(grown, found == number)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@given(cases(["?", "u1", "i2", "i4", "u8", "f2", "f4", "f8"], (1, 2, 3)), st.data())
def test_any_small_array(device, case, data):
    _check_any(device, case, data)


@settings(max_examples=8)  # Each example compiles kernels of its own.
@given(cases(["u1", "f4", "f8"], (1, 2, 3)), st.data())
def test_any_small_array_in_the_kernels(kernels, case, data):
    _check_any(kernels, case, data)


def _check_any(reader, case, data):
    rng = np.random.default_rng(case.seed)
    image = case.values if rng.random() < 0.3 else rng.integers(0, 4, case.shape).astype(case.dtype)
    if image.dtype.kind == "f":
        odd = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0], case.shape)
        image = np.where(rng.random(case.shape) < 0.3, odd, image).astype(case.dtype)
    dtype = data.draw(st.sampled_from(["?", "u1", "i2", "i4", "i8", "u8"]))
    numbers = rng.choice([-1, -(2**63), 2**63 - 1, 2**40 + 3, 1, 2], case.shape)
    markers = (numbers * (rng.random(case.shape) < rng.choice([0.02, 0.2]))).astype(dtype)
    mask = data.draw(st.sampled_from([None, (rng.random(case.shape) < 0.8) * 256]))
    some = rng.random((3,) * case.ndim) < 0.3
    connectivity = data.draw(st.sampled_from([1, 2, 3, some | np.flip(some)]))
    expected = by_the_rule(image, markers, connectivity, mask)
    assert_array_equal(flooded(reader, image, markers, connectivity, mask), expected)

    lazy = da.from_array(reader.xp.asarray(image), case.chunks)
    found = ga.segmentation.watershed(lazy, markers, connectivity, mask=mask, overlap=1)
    assert found.chunks == lazy.chunks
    check(reader, found, expected, lazy)


def test_a_plateau_is_split_midway_between_those_who_reach_it(reader):
    image = np.array([0, 1, 2, 3, *[9] * 10, 0], "u1")
    markers = np.array([5, *[0] * 13, -7])
    assert flooded(reader, image, markers).tolist() == [5] * 9 + [-7] * 6


def test_denormal_heights_differ(reader):
    image = np.array([0, 1, 2, 3, 4, 5, 6, 1, 0], "u4").view("f4")
    assert flooded(reader, image, np.array([1, *[0] * 7, 2])).tolist() == [1] * 6 + [2] * 3


def test_neither_position_nor_numbers_matter(reader):
    image, markers, mask = clumps((70, 90))
    expected = flooded(reader, image, markers, mask=mask)
    image, markers, mask = (np.pad(each, ((13, 2), (7, 40))) for each in (image, markers, mask))
    assert_array_equal(flooded(reader, image, -markers, mask=mask)[13:-2, 7:-40], -expected)


def test_a_spiral_is_flooded_from_both_ends(reader):
    mask, markers = spiral(101), np.zeros((101, 101), "u1")
    markers[0, 0], markers[48, 48] = 1, 2
    found = flooded(reader, np.zeros(mask.shape, "f4"), markers, mask=mask)
    assert_array_equal(found, by_the_rule(mask, markers, mask=mask))
    assert abs(np.diff(np.bincount(found[mask])[1:])) < 20


@pytest.mark.parametrize("axes", [(1, 2), (3, 0), (2,), (0, 2, 3)])
def test_other_axes_are_left_alone(reader, axes):
    image, markers = hills((3, 5, 40, 36), sigma=1), scattered((3, 5, 40, 36), 900)
    structure = np.zeros((3,) * 4, bool)
    structure[tuple(slice(None) if axis in axes else 1 for axis in range(4))] = True
    expected = reference(image, markers, structure)
    assert_array_equal(flooded(reader, image, markers, 3, axes=axes), expected)
    lazy = da.from_array(reader.xp.asarray(image), (2, 2, 25, 25))
    check(reader, ga.segmentation.watershed(lazy, markers, 3, axes=axes), expected, lazy)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_empty_array(device, lazy):
    image = device.xp.zeros((0, 5))
    image = da.from_array(image) if lazy else image
    check(device, ga.segmentation.watershed(image, image > 0), np.zeros((0, 5), bool), image)


@pytest.mark.parametrize("ndim", [2, 3])
def test_a_block_is_right_or_refused(reader, ndim):
    shape, outcomes = ((48, 48), (16, 16, 16))[ndim - 2], set()
    for seed, overlap in itertools.product(range(3), (1, 2, 4)):
        image, connectivity = (hills(shape, seed, 1) * 8).astype("i1"), seed + 1
        markers, mask = scattered(shape, image.size // 8, seed), hills(shape, 9, 1) > -0.2
        expected = by_the_rule(image, markers, connectivity, mask)
        lazy = da.from_array(reader.xp.asarray(image), 8)
        with blocks_of(64):
            found = ga.segmentation.watershed(
                lazy, markers, connectivity, mask=mask, overlap=overlap
            )
        for index, region in [*Region.grid(found.chunks).items()][::3]:
            try:
                assert_array_equal(reader.host(found.blocks[index]), expected[region.key])
                outcomes.add("right")
            except ArgumentError:
                outcomes.add("refused")
    assert outcomes == {"right", "refused"}


def test_a_region_wider_than_the_overlap_is_an_error(device):
    image, markers = da.from_array(device.xp.zeros((20, 300)), 100), np.zeros((20, 300), "i4")
    markers[3, 0], markers[3, -1] = 1, 2
    with blocks_of(1000):
        with pytest.raises(ArgumentError, match=r"label at \(\d+, \d+\).* overlap=10 "):
            ga.segmentation.watershed(image, markers, overlap=10).compute()
        found = ga.segmentation.watershed(image, markers, overlap=200)
    check(device, found, np.tile(np.repeat([1, 2], 150).astype("i4"), (20, 1)), image)


def test_files_give_a_fused_chain(reader, tmp_path):
    arrays = clumps((128, 192))
    image, markers, mask = (from_file(reader, tmp_path, each, (64, 64)) for each in arrays)
    with blocks_of(4096):
        found = ga.segmentation.watershed(image, markers, mask=mask, overlap=32)
    assert source_of(found)
    assert tasks_in(found) == 6
    check(reader, found, by_the_rule(arrays[0], arrays[1], mask=arrays[2]), image)


def test_small_chunks_are_flooded_together_with_the_default_overlap(device, monkeypatch):
    image, markers = abs(hills((150, 6000))).astype("f4"), np.zeros((150, 6000), "i4")
    markers[::30, ::30] = np.arange(1, 1001).reshape(5, 200)
    expected, shapes = flooded(device, image, markers), []
    apply = flooding._Watershed.apply
    monkeypatch.setattr(
        flooding._Watershed, "apply", lambda *args: shapes.append(args[1].shape) or apply(*args)
    )
    lazy, calls = counting(da.from_array(device.xp.asarray(image), 100))
    with blocks_of(image.nbytes // 2):
        found = ga.segmentation.watershed(lazy, markers)
    assert (found.chunks, calls) == (lazy.chunks, [])
    check(device, found, expected, lazy)
    assert shapes == [(150, 3000)] * 2


def _declared_and_run(backend, folder, shape, connectivity, kind):
    image = np.random.default_rng(0).random(shape) * (kind == "noise")
    markers = scattered(shape, 3).astype("i8")
    lazy = [from_file(backend, folder, each, shape) for each in (image, markers)]
    op = source_of(ga.segmentation.watershed(*lazy, connectivity)).op
    region, windows = Region.whole(shape), [*map(backend.xp.asarray, (image, markers))]
    return op.working_bytes(region), lambda: op.apply(region, *windows)


SHAPES = [((300, 300), 1), ((300, 300), 2), ((40, 40, 40), 1), ((40, 40, 40), 3)]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["noise", "flat"])
@pytest.mark.parametrize(("shape", "connectivity"), SHAPES)
def test_the_host_takes_no_more_memory_than_declared(device, tmp_path, shape, connectivity, kind):
    declared, run = _declared_and_run(device, tmp_path, shape, connectivity, kind)
    run()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= declared


def test_a_dataarray_keeps_its_coordinates_and_its_channels_apart(device):
    xr = pytest.importorskip("xarray")
    image, markers, mask = clumps((40, 50))
    coords = {"y": np.arange(40) / 2, "x": np.arange(50) / 2}
    stack = xr.DataArray(device.xp.asarray(np.stack([image, -image])), coords, [*"cyx"])
    seeds, inside = (xr.DataArray(device.xp.asarray(a.T), coords, [*"xy"]) for a in (markers, mask))
    found = ga.segmentation.watershed(stack, seeds, mask=inside)
    assert found.coords.identical(stack.coords)
    expected = [by_the_rule(sign * image, markers, mask=mask) for sign in (1, -1)]
    assert_array_equal(device.host(found.data), expected)
    with pytest.raises(ArgumentError, match="different coordinates"):
        ga.segmentation.watershed(stack, seeds.assign_coords(x=seeds.x + 3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"markers": 20}, "markers must be an array"),
        ({"markers": None}, "markers must be an array"),
        ({"markers": np.ones((4, 5))}, "integers or booleans, not float64"),
        ({"markers": np.ones((4, 4), int)}, r"markers has shape \(4, 4\)"),
        ({"mask": np.ones(5)}, r"mask has shape \(5,\)"),
        ({"image": np.ones((4, 5), complex)}, "real numbers"),
        ({"connectivity": 0}, "connectivity must be an integer of at least 1"),
        ({"connectivity": np.ones((5, 5))}, r"symmetric and \(3, 3\)"),
        ({"connectivity": np.tri(3)}, "symmetric"),
        ({"overlap": 0}, "overlap must be an integer of at least 1"),
        ({"axes": ()}, "1 to 3 axes, not 0"),
        ({"image": np.ones((2,) * 4), "markers": np.ones((2,) * 4, int)}, "1 to 3 axes, not 4"),
    ],
)
def test_wrong_arguments(given, message):
    with pytest.raises(ArgumentError, match=message):
        ga.segmentation.watershed(
            **{"image": da.ones((4, 5)), "markers": da.ones((4, 5), dtype=int), **given}
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "connectivity"), [((1500, 1700), 2), ((90, 100, 110), 1)])
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_the_gpus_schedule_changes_nothing(shape, connectivity, dtype, peak_device_memory):
    import cupy

    image, markers = (abs(hills(shape)) * 100).astype(dtype), scattered(shape, 300)
    expected = ga.segmentation.watershed(image, markers, connectivity)
    image, markers = cupy.asarray(image), cupy.asarray(markers)
    for _ in range(5):
        assert_array_equal(ga.segmentation.watershed(image, markers, connectivity).get(), expected)
    taken = peak_device_memory() - image.nbytes - markers.nbytes
    assert taken <= image.size * flood_tiles.bytes_per_value(connectivity)


@pytest.mark.slow
def test_no_access_is_out_of_bounds():
    assert "checked" in sanitised.run("tests.segmentation.test_watershed")


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    for shape in [(30, 60), (2, 2), (13, 7, 29)]:
        arguments = (hills(shape) * 20).astype("i1"), scattered(shape, 5), 3, hills(shape, 1) > -0.1
        assert_array_equal(
            ga.segmentation.watershed(*arguments[:3], mask=arguments[3]), by_the_rule(*arguments)
        )
    print("checked")
