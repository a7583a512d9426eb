"""Geometric transforms give SciPy's values, whatever the chunks, the route and the device."""

import math
import time
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import with_chunks
from gpuarrays.graph.find_source import source_of
from gpuarrays.model import Region
from gpuarrays.ndimage import scattered
from gpuarrays.runtime.arrays import cast
from tests.support.arrays import (
    ALL_MODES,
    Case,
    blocks_of,
    cases,
    check,
    counting,
    forms,
    from_file,
    tasks_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:It is recommended to use mode")

ROUND = [0, 1, -1, 0.5, -0.5, 2, 1 / 3, 0.1, 1.5]
"""These put many positions on an edge, or halfway between two pixels."""
factors = st.sampled_from(ROUND) | st.floats(-3, 3).map(lambda x: round(x, 3))
moves = factors | st.integers(-140, 140).map(lambda n: n / 2)
options = st.fixed_dictionaries(
    {
        "order": st.sampled_from([0, 1, 3]),
        "mode": st.sampled_from(ALL_MODES),
        "cval": st.sampled_from([0, 8, 64.25]),
        "prefilter": st.sampled_from([True, True, False]),
    }
)
TURN = [[0.8, -0.55], [0.6, 0.85]]


def lists(values, count):
    return st.lists(values, min_size=count, max_size=count)


def compare(backend, name, values, arrays, *arguments, **options):
    """Orders 0 and 1 agree to the last bit, so that integers round alike."""
    exact = np.result_type(values, "f8")
    expected = getattr(ndimage, name)(values, *arguments, output=exact, **options)
    is_cubic = options.get("order", 3) == 3
    output = exact if is_cubic else values.dtype
    atol = 1e-13 * max(100, abs(values.astype(exact)).max()) if is_cubic else 0
    for array in arrays:
        found = getattr(ga.ndimage, name)(array, *arguments, output=output, **options)
        check(backend, found, cast(expected, output), array, atol)


@st.composite
def transforms(draw, ndim):
    """A function's name and arguments. Each axis moves, since SciPy also blends those that stay."""
    name = draw(st.sampled_from(["affine", "diagonal", "zoom", "shift", "rotate"]))
    offset = draw(lists(moves.filter(bool), ndim))
    if name == "affine":
        return "affine_transform", draw(lists(lists(factors, ndim), ndim)), offset
    if name == "diagonal":
        return "affine_transform", draw(lists(factors.filter(bool), ndim)), offset
    if name == "zoom":
        return name, draw(lists(st.sampled_from([0.1, 0.4, 1.6, 2, 3]), ndim))
    if name == "shift":
        return name, offset
    axes = tuple(draw(st.permutations(range(ndim)))[:2])
    return name, draw(st.sampled_from([30, 45, 90, 180, -7.3])), axes, draw(st.booleans())


@given(st.data(), cases(["u1", "f4"], least=2), options)
def test_transforms_give_scipys_values(reader, tmp_path, data, case, options):
    name, *arguments = data.draw(transforms(case.ndim))
    if name == "zoom":
        options["grid_mode"] = data.draw(st.booleans())
    arrays = forms(reader, tmp_path, case.values, case.chunks)
    compare(reader, name, case.values, arrays, *arguments, **options)


@given(cases(["u1", "f4"]), cases(["f8", "f4", "i2"], (1, 2, 3)), options, st.booleans())
def test_coordinates_give_scipys_values(reader, tmp_path, case, like, options, is_lazy):
    rng = np.random.default_rng(like.seed)
    points = rng.normal(4, 2 + like.seed / 4, (case.ndim, *like.shape))
    points = np.where(rng.random(points.shape) < 0.3, (2 * points).round() / 2, points)
    points, values = points.astype(like.dtype), case.values
    expected = ndimage.map_coordinates(values, points, "f8", **options)
    given = da.from_array(points, (1, *like.chunks)) if is_lazy else points
    with blocks_of(200 if like.seed % 2 else "1 MB"):
        for array in forms(reader, tmp_path, values, case.chunks):
            found = ga.ndimage.map_coordinates(array, given, "f8", **options)
            check(reader, found, expected, given if is_lazy else array, 1e-10)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("mode", ALL_MODES)
def test_windows_far_smaller_than_the_array(reader, tmp_path, mode, order):
    """They have to reach round the edges, and deep enough for the prefilter."""
    values, chunks = Case((170, 190), (), "u1").values, (64, 80)
    *lazy, _ = forms(reader, tmp_path, values, chunks)
    with blocks_of(60_000 if order == 3 else 3000):
        arguments = TURN, (-20.3, -170), (150, 260)
        assert ga.ndimage.affine_transform(lazy[0], *arguments, order=order).npartitions > 4
        compare(reader, "affine_transform", values, lazy, *arguments, order=order, mode=mode)
        compare(reader, "shift", values, lazy, (20.5, -400.25), order=order, mode=mode)
        points = np.random.default_rng(0).uniform(-250, 450, (2, 300))
        compare(reader, "map_coordinates", values, lazy, points, order=order, mode=mode)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "f8", "c8"])
@pytest.mark.parametrize("order", [0, 1, 3])
def test_dtypes(reader, dtype, order):
    values = Case((11, 14), (), dtype).values
    arrays, cval = [reader.xp.asarray(values)], 1 - 2j if dtype == "c8" else 1
    compare(reader, "rotate", values, arrays, 20, order=order, mode="grid-constant", cval=cval)
    assert ga.ndimage.rotate(arrays[0], 20, order=order).dtype == dtype


def test_arguments_may_be_lazy_or_on_the_device(device):
    values = Case((20, 30), (), "f8").values
    image = da.from_array(device.xp.asarray(values), 16)
    found = ga.fft.phase_cross_correlation(da.roll(image, (3, -4), (0, 1)), image)[0]
    for moves in (found, (found[0], -4), device.xp.array([3, -4]), list(device.xp.array([3, -4]))):
        moved = ga.ndimage.shift(image, moves, order=0, mode="grid-wrap")
        assert_array_equal(device.host(moved), np.roll(values, (3, -4), (0, 1)))
    picked = ga.ndimage.map_coordinates(image, [[1, 2], da.arange(2)], order=0)
    assert_array_equal(device.host(picked), values[[1, 2], [0, 1]])


def test_integer_results(reader):
    row = reader.xp.asarray(np.array([0, 1, 2, 255, 255, 0, 0, 0], "u1"))
    assert reader.host(ga.ndimage.shift(row, -0.5, order=1))[:4].tolist() == [0, 2, 128, 255]
    cubic = ndimage.shift(reader.host(row), -0.4, float)
    assert cubic.min() < -1
    assert cubic.max() > 256
    assert_array_equal(reader.host(ga.ndimage.shift(row, -0.4)), cubic.round().clip(0, 255))
    marked = reader.host(ga.ndimage.shift(row, 1, order=0, cval=np.nan))
    assert_array_equal(marked[:3], np.array([np.nan, 0, 1], "f4"), strict=True)
    labels = np.arange(6, dtype="u8") + (2**63 + 1)
    doubled = ga.ndimage.zoom(reader.xp.asarray(labels), 2, order=0, mode="nearest", grid_mode=True)
    assert_array_equal(reader.host(doubled), labels.repeat(2), strict=True)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((9, 40, 3), (0, 1)), ((9, 8, 6), (0, 1)), ((3, 70, 9), (1, 2)), ((2, 7, 3, 9), (1, 3))],
)
def test_other_axes_are_left_alone(reader, tmp_path, shape, axes, order):
    case = Case(shape, (2,) + (5,) * (len(shape) - 1), "u1")
    matrix, factor = np.eye(case.ndim + 1), np.ones(case.ndim)
    matrix[np.ix_(axes, axes)], matrix[axes, -1], factor[list(axes)] = TURN, (1.5, -2), (2, 0.7)
    for name, *arguments in [("affine_transform", matrix), ("zoom", factor), ("rotate", 30, axes)]:
        arrays = forms(reader, tmp_path, case.values, case.chunks)
        compare(reader, name, case.values, arrays, *arguments, order=order, mode="mirror")


@pytest.mark.parametrize("size", [100, "1 MB"])
def test_coordinates_for_some_axes(reader, tmp_path, size):
    values = Case((3, 20, 30, 2), (), "u1").values
    rows, columns = np.random.default_rng(0).uniform(-3, 32, (2, 5, 40))
    expected = np.empty((3, 5, 40, 2))
    for plane, colour in np.ndindex(3, 2):
        image = values[plane, ..., colour]
        expected[plane, ..., colour] = ndimage.map_coordinates(image, [rows, columns], float, 1)
    with blocks_of(size):
        for array in forms(reader, tmp_path, values, (2, 8, 16, 1)):
            points = [da.from_array(rows, (3, 25)), columns]
            found = ga.ndimage.map_coordinates(array, points, float, 1, axes=(1, 2))
            assert_array_equal(reader.host(found), expected)


@pytest.mark.parametrize(
    ("matrix", "shape"),
    [
        ([[0.5, 0], [0.2, 1], [0, 0.7]], (9, 8)),
        ([[0.5], [0.4], [0.3]], (12,)),
        (np.eye(3), (4, 9, 9)),
    ],
)
def test_sections_and_crops(reader, tmp_path, matrix, shape):
    values = Case((6, 7, 8), (), "f4").values
    arrays = forms(reader, tmp_path, values, (3, 4, 5))
    compare(reader, "affine_transform", values, arrays, matrix, 0, shape, order=1)


@pytest.mark.parametrize("order", [0, 1])
def test_ties_fall_as_in_scipy_far_from_the_corner(reader, order):
    values = Case((4, 200_000), (), "u1").values
    arrays = [da.from_array(reader.xp.asarray(values), (4, 30_000))]
    matrix = [[0.7, 1e-5], [0.3, 1.1]]
    compare(reader, "affine_transform", values, arrays, matrix, (-0.5, 0.1), order=order)
    compare(reader, "affine_transform", values, arrays, [0.5, 1.1], 0.3, order=order)
    compare(reader, "zoom", values, arrays, (0.5, 0.6), order=order, grid_mode=True)


@pytest.mark.parametrize("mode", ALL_MODES)
@pytest.mark.parametrize("order", [0, 3])
def test_coordinates_that_are_nowhere(reader, tmp_path, mode, order):
    values = Case((20, 30), (), "f4").values
    points = np.array([[3, np.nan, np.inf, -1e300, 1e19, 1e15], [4] * 6])
    expected = np.array([values[3, 4], 9, 9, 9, 9, 9], "f4")
    if mode == "nearest":
        expected[2:] = values[[-1, 0, -1, -1], 4]
    else:
        expected[5:] = ndimage.map_coordinates(values, points[:, 5:], None, order, mode, 9)
    with blocks_of(100):
        for array in forms(reader, tmp_path, values, (8, 16)):
            for part in (slice(None), slice(1, 2), slice(0)):
                found = ga.ndimage.map_coordinates(array, points[:, part], None, order, mode, 9)
                check(reader, found, expected[part], array, 1e-4)


def test_a_nan_spoils_only_its_neighbours(reader):
    values = Case((100, 100, 2), (), "f8").values
    values[50, 50, 0] = np.nan
    eager = reader.xp.asarray(values)
    whole, cut = (
        reader.host(ga.ndimage.shift(each, (0.5, 0.5, 0)))
        for each in (eager, da.from_array(eager, 30))
    )
    assert_allclose(cut, whole, atol=1e-10)
    assert np.isnan(whole).sum() == np.isnan(whole[21:81, 21:81, 0]).sum() == 60 * 60


@pytest.fixture
def level(device, tmp_path):
    """Some pixels, and their level in a file, with blocks of a sixteenth."""
    values = Case((768, 768), (), "u1").values
    with blocks_of(values.size // 16):
        yield values, from_file(device, tmp_path, values, (48, 768))


@pytest.mark.parametrize(
    ("name", "arguments", "most"),
    [
        ("rotate", (45,), 2.3),
        ("rotate", (90,), 1.1),
        ("zoom", (0.01,), 1.1),
        ("affine_transform", ([[1, 0], [2, 1]], (0, -1536), (768, 2304)), 1.6),
        ("affine_transform", ([50, 50],), 1.1),
    ],
)
def test_reads_are_small_and_seldom_repeated(device, level, reads, name, arguments, most):
    values, array = level
    expected = getattr(ndimage, name)(values, *arguments, output=float, order=1).round()
    found = getattr(ga.ndimage, name)(array, *arguments, order=1)
    assert tasks_in(found) == found.npartitions < 200
    for asked in (found, with_chunks(found, -1), with_chunks(found, (128, -1))):
        reads.clear()
        assert_array_equal(device.host(asked), expected)
        sizes = [region.size for _, region in reads]
        assert max(sizes) <= 1.5 * values.size / 16
        assert sum(sizes) <= most * values.size


@pytest.mark.parametrize("order", [1, 3])
def test_the_colours_of_an_array_with_no_source_stay_in_one_block(order):
    image = da.zeros((10_000, 20_000, 3), dtype="u1", chunks=(1024, 10_000, 3))
    assert ga.ndimage.rotate(image, 45, order=order).chunks[2] == (3,)
    assert ga.ndimage.zoom(image, (2, 2, 1), order=order).chunks[2] == (3,)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_a_block_beyond_the_edge_reads_only_what_it_shows(device, level, reads, mode):
    values, array = level
    for offset in (760, -2000):
        arguments = np.eye(2), offset, (20, 20)
        compare(device, "affine_transform", values, [array], *arguments, order=1, mode=mode)
        is_empty = offset < 0 and "constant" in mode
        assert sum(region.size for _, region in reads) <= (0 if is_empty else 24 * 24)
        reads.clear()


def test_a_lazy_field_reads_the_input_under_each_block(device, level, reads):
    values, array = level
    y, x = da.indices(values.shape, dtype=float, chunks=256)
    field = da.stack([y + 3 * da.sin(x / 50), x - 2.5])
    found = ga.ndimage.map_coordinates(array, field, order=1)
    assert (reads, found.chunks) == ([], y.chunks)
    expected = ndimage.map_coordinates(values, field.compute(), float, 1)
    assert_array_equal(device.host(found), expected.round())
    assert sum(region.size for _, region in reads) < 1.4 * values.size


@pytest.mark.filterwarnings("ignore:Increasing number of chunks")
@pytest.mark.parametrize("join", [list, da.stack])
def test_a_field_is_not_held_while_its_other_axis_is_computed(device, level, join):
    values, array = level
    steps = da.arange(768, chunks=64, dtype=float)
    field = [steps[:, None] + 0 * steps, da.outer(da.ones_like(steps), steps)]
    found, held = ga.ndimage.map_coordinates(array, join(field), order=0), [0]

    def note(key, result, graph, state, worker):
        held.append(sum(getattr(value, "nbytes", 0) for value in state["cache"].values()))

    with Callback(posttask=note), dask.config.set(num_workers=16):
        assert_array_equal(device.host(found), values)
    assert max(held) < field[0].nbytes / 3


def test_few_threads_stack_a_field_at_once(monkeypatch):
    """NumPy stands in for CuPy. Tasks share 1 MB, and a block with its copy takes 0.64 MB."""
    inside, counts = [], []

    def stack(rows):
        inside.append(None)
        time.sleep(0.05)
        counts.append(len(inside))
        inside.pop()
        return np.stack(rows)

    monkeypatch.setattr(scattered, "device_of", lambda block: "cuda")
    monkeypatch.setattr(scattered, "to_device", lambda block, device: block)
    monkeypatch.setattr(scattered, "module_for", lambda device: SimpleNamespace(stack=stack))
    row = da.arange(80_000, chunks=20_000, dtype=float)
    with dask.config.set({"gpuarrays.device-budget": "2 MB"}, num_workers=4):
        assert_array_equal(scattered.stacked([row, -row]), np.outer([1, -1], range(80_000)))
    assert counts == [1] * 4


def test_stacks_of_other_kinds_keep_their_values():
    values = Case((9, 9), (), "f8").values
    rows = [da.from_array(row, 1) for row in np.random.default_rng(0).uniform(0, 8, (2, 2, 3))]
    for points in (da.stack(rows, axis=1), da.stack(rows).persist(), da.stack([rows[0]] * 2)):
        expected = ndimage.map_coordinates(values, points.compute(), order=1)
        assert_array_equal(ga.ndimage.map_coordinates(values, points, order=1).compute(), expected)


def test_a_curved_section_goes_on_into_other_operations(device, tmp_path):
    """It has fewer axes than the volume, and a source, since the field is a file's too."""
    values, rng = Case((9, 40, 40), (), "f4").values, np.random.default_rng(0)
    field = rng.uniform(0, 8, (3, 30, 50)).astype("f4")
    volume, points = (from_file(device, tmp_path, each, (9, 16, 16)) for each in (values, field))
    section = ga.ndimage.map_coordinates(volume, points, order=1)
    expected = ndimage.map_coordinates(values, field, order=1)
    check(
        device, ga.ndimage.maximum_filter(section, 3), ndimage.maximum_filter(expected, 3), volume
    )
    compare(device, "rotate", expected, [section], 30, order=1)
    ga.to_zarr(section, tmp_path / "section.ome.zarr")
    assert_array_equal(device.host(device.open(tmp_path / "section.ome.zarr")[0]), expected)


@pytest.mark.parametrize("count", [4, 2000])
def test_scattered_points_are_read_a_part_at_a_time(device, level, reads, count):
    values, array = level
    points = np.random.default_rng(0).uniform(0, 767, (2, count))
    compare(device, "map_coordinates", values, [array], points, order=1)
    sizes = [region.size for _, region in reads]
    assert max(sizes) <= 1.5 * values.size / 16
    assert sum(sizes) <= values.size * (0.2 if count == 4 else 1.1)


def test_points_use_only_their_blocks_of_an_array_with_no_source(device, level):
    values, array = level
    array, calls = counting(array)
    compare(device, "map_coordinates", values, [array], [[10.5, 700], [3, 500.25]], order=1)
    assert len(calls) <= 6 < array.npartitions


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *((name, order) for name in ("reduce", "turn", "look up") for order in (1, 3)),
        ("enlarge", 1),
    ],
)
def test_any_region_keeps_to_the_memory_that_it_declares(device, request, tmp_path, name, order):
    array = from_file(device, tmp_path, Case((2048, 2048), (), "u1").values, 512)
    with blocks_of("1 MiB"):
        if name == "look up":
            field = from_file(device, tmp_path, Case((2, 300, 400), (), "f4").values, -1) * 9
            found = ga.ndimage.map_coordinates(array, field, order=order, mode="mirror")
        elif name == "turn":
            found = ga.ndimage.rotate(array, 45, order=order, mode="nearest")[1000:1500]
        else:
            part, factor = (array, 0.01) if name == "reduce" else (array[:300, :300], 4)
            found = ga.ndimage.zoom(part, factor, "f2", order, "grid-wrap")
    source = source_of(found)
    declared = source.working_bytes(Region.whole(found.shape))
    source[:2, :2]
    peak = request.getfixturevalue("peak_memory")
    source[:]
    scratch = 0 if device.device == "cuda" else 16 << 20
    assert peak() <= declared + scratch
    blocks = 16 if name == "look up" else 12  # The budget holds 64.
    assert declared < (blocks << 20) + 30 * math.prod(found.shape)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("shift", (1,), {"order": 2}, r"order must be 0 \(nearest\), 1 \(linear\) or 3"),
        ("shift", (1,), {"mode": "edge"}, "mode"),
        ("shift", (1,), {"output": np.zeros(3)}, "must be a dtype"),
        ("shift", ((1, 2),), {}, "2 values for 3 axes"),
        ("shift", (np.nan,), {}, "shift must be real and finite"),
        ("zoom", (-1,), {}, "cannot be negative"),
        ("zoom", ((1e7, 1e7, 1),), {}, "would take .* blocks"),
        ("rotate", (10, (0, 0)), {}, "axes"),
        ("rotate", (10, (0, 1, 2)), {}, "two axes of a plane"),
        ("rotate", ([10, 20],), {}, "angle"),
        ("affine_transform", ([1, 1j, 1],), {}, "matrix must be real"),
        ("affine_transform", (np.eye(2),), {}, "the colours included"),
        ("affine_transform", (np.ones((4, 4)),), {}, "homogeneous"),
        ("affine_transform", (np.eye(3) * 1e300,), {}, "finite coordinates"),
        ("affine_transform", (np.eye(3), 0, (4, -1, 3)), {}, "output_shape"),
        ("map_coordinates", (np.zeros((2, 5)),), {}, "give axes"),
        ("map_coordinates", (np.zeros((2, 5)),), {"axes": (0, 2)}, "adjacent"),
        ("map_coordinates", (np.zeros((3, 5), complex),), {}, "real numbers"),
        ("map_coordinates", ([np.zeros(2), np.zeros(3)],), {"axes": (0, 1)}, "differ in shape"),
    ],
)
def test_bad_arguments_are_refused_at_once(name, arguments, options, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(ga.ndimage, name)(da.zeros((8, 9, 3)), *arguments, **options)
