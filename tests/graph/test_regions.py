"""`map_regions`, and the parts of `graph` that are built on it, with operations of our own."""

from dataclasses import dataclass
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import BlockOp, map_regions
from gpuarrays.graph.tile_grid import TileGrid, overlapping
from gpuarrays.graph.tiles import Tiling, map_tiles
from tests.support.arrays import MODES, Case, cases, check, forms, from_file, tasks_in


@dataclass(frozen=True, eq=False)
class EveryOtherRowPlus(BlockOp):
    """``a[::2] + b``: two inputs on different grids."""

    def needs(self, region):
        rows, *rest = ([span] for span in region)
        return [[[range(2 * rows[0].start, 2 * rows[0].stop)], *rest], [rows, *rest]]

    def apply(self, region, a, b):
        return a[::2] + b

    def working_bytes(self, region):
        return region.size * self.dtype.itemsize


@pytest.mark.slow
@given(case=cases(["f4"]))
def test_inputs_of_any_kinds_on_any_grids(device, tmp_path, case):
    a, b = Case((2 * case.shape[0], *case.shape[1:]), (), "f4", 100).values, case.values
    op = EveryOtherRowPlus(b.shape, b.dtype)
    for first in forms(device, tmp_path, a, 5):
        for second in forms(device, tmp_path, b, case.chunks):
            like = first if isinstance(first, da.Array) else second
            check(device, map_regions(op, first, second, chunks=case.chunks), a[::2] + b, like)


def ranges(xp, block, axes):
    return sum(abs(xp.roll(block, 2, axis) - xp.roll(block, -2, axis)) for axis in axes)


SHAPES = {"yx": (30, 40), "yxc": (30, 40, 3), "cyx": (5, 30, 40)}
CHANNELS = {
    "drops": (["yxc"], lambda xp, a: ranges(xp, a.max(axis=-1), (0, 1))),
    "adds": (["yx"], lambda xp, a: xp.stack([a, ranges(xp, a, (0, 1))], axis=-1)),
    "adds first": (["yx"], lambda xp, a: xp.stack([a, ranges(xp, a, (0, 1))])),
    "resizes": (["yxc"], lambda xp, a: ranges(xp, a @ xp.eye(3, 5), (0, 1))),
    "as many as if padded": (["yxc"], lambda xp, a: a @ xp.eye(3, 7)),
    "as many as the trial": (["cyx"], lambda xp, a: xp.concatenate([a[:4], a[:4]])),
    "mixes colours": (["yxc"], lambda xp, a: ranges(xp, a @ xp.eye(3), (0, 1))),
    "keeps one": (["yxc"], lambda xp, a: a.sum(axis=-1, keepdims=True)),
    "drops first": (["cyx"], lambda xp, a: ranges(xp, a[1] - a[4], (0, 1))),
    "two": (["yx", "yx"], lambda xp, a, b: ranges(xp, a, (0, 1)) * ranges(xp, b, (0,))),
    "masks": (["yxc", "yx"], lambda xp, a, b: a * ranges(xp, b, (0, 1))[..., None]),
    "mixes": (["yx", "cyx", "yxc"], lambda xp, a, b, c: ranges(xp, a + b[3] - c[..., 1], (1,))),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CHANNELS)
def test_map_overlap_on_several_arrays_and_other_channels(device, tmp_path, name, mode):
    axes, function = CHANNELS[name]
    values = [Case(SHAPES[each], (), "f8", seed).values for seed, each in enumerate(axes)]
    named = {"reflect": "symmetric", "nearest": "edge", "mirror": "reflect"}.get(mode, mode)
    widths = ([(0, 0) if axis == "c" else (2, 2) for axis in each] for each in axes)
    padded = function(np, *(np.pad(v, w, named) for v, w in zip(values, widths, strict=True)))
    expected = padded[tuple(slice(2, -2) if n > 9 else slice(None) for n in padded.shape)]

    def chunks(each, edge):
        return tuple(2 if axis == "c" else edge for axis in each)

    pairs = enumerate(zip(values, axes, strict=True))
    every = [list(forms(device, tmp_path, v, chunks(a, 16 - n))) for n, (v, a) in pairs]
    by_axis = [0 if axis == "c" else 2 for axis in axes[0]]
    for arrays, depth, dtype in zip(
        zip(*every, strict=True), (2, by_axis, 2), (None, "f8", None), strict=True
    ):
        found = ga.map_overlap(
            lambda *blocks: function(device.xp, *blocks), arrays, depth, mode, dtype=dtype
        )
        check(device, found, expected, arrays[0], atol=1e-9)
        check(device, found[1:, ..., :2], expected[1:, ..., :2], arrays[0], atol=1e-9)
        check(device, ga.ndimage.sobel(found), scipy.ndimage.sobel(expected), found, atol=1e-8)


def test_several_arrays_of_one_file_are_one_read_a_block(device, tmp_path, reads):
    values = Case((40, 40), (), "f8").values
    array = from_file(device, tmp_path, values, 16)
    found = ga.map_overlap(lambda a, b: a - b, [array, ga.ndimage.sobel(array)], 3)
    check(device, found, values - scipy.ndimage.sobel(values), array, atol=1e-9)
    assert len(reads) == tasks_in(found) == array.npartitions


@pytest.mark.filterwarnings("error")
def test_the_trial_raises_no_warning():
    array = da.full((4, 4), 2.0)
    assert (ga.map_overlap(lambda block: 1 / (block - 1), array, 1).compute() == 1).all()


def test_a_dtype_excuses_the_trial():
    def picky(block):
        assert block.any() != block.all()
        return block

    array = da.eye(8, 4)
    assert (ga.map_overlap(picky, array, 4, dtype="f4").compute() == np.eye(8)).all()
    with pytest.raises(ArgumentError, match="must give blocks of"):
        ga.map_overlap(lambda block: picky(block)[..., None], array, 4, dtype="f4").compute()


class Maximum:
    dtype = np.dtype("f4")

    def results(self, take, count, like, shape):
        for n in range(count):
            yield slice(n, n + 1), scipy.ndimage.maximum_filter(take(slice(n, n + 1)), (1, 5, 5))

    def working_bytes(self, shapes):
        return 0


def test_any_function_runs_on_overlapping_tiles():
    values = Case((50, 70), (), "f4").values
    lines, tiles = zip(*(overlapping(n, 16, 16, 4, Fraction(1)) for n in values.shape), strict=True)
    grid = TileGrid(lines)
    tiling = Tiling(Maximum(), ((16, 16),) * 2, (0, 1), grid, tiles, "crop", "reflect", 0, 0)
    for array in (values, da.from_array(values, 20)):
        assert (map_tiles(tiling, array) == scipy.ndimage.maximum_filter(values, 5)).all()


def test_a_function_may_reuse_its_results_memory():
    reused, values = np.empty((4, 4)), Case((8, 8), (), "f8").values

    def negate(block):
        return np.negative(block, out=reused)

    found = ga.map_overlap(negate, da.from_array(values, 4), 0, dtype="f8")
    assert (found.compute(scheduler="sync") == -values).all()


@pytest.mark.parametrize(
    ("shape", "chunks"), [((5, 1), 1), ((20, 20, 5), (7, 20, 2)), ((9, 9, 5), -1), ((5, 5, 5), 5)]
)
def test_axes_of_equal_length_are_not_confused(shape, chunks):
    values = Case(shape, (), "f8").values
    for array in (values, da.from_array(values, chunks)):
        for axis in range(values.ndim):
            for depth in (2, {axis: 2}):
                found = ga.map_overlap(
                    scipy.ndimage.maximum_filter1d, array, depth, size=5, axis=axis
                )
                expected = scipy.ndimage.maximum_filter1d(values, 5, axis)
                np.testing.assert_array_equal(found, expected, strict=True)


def test_a_block_may_be_as_long_as_its_channels():
    values = Case((8, 8), (), "f8").values
    found = ga.map_overlap(lambda block: np.stack([block] * 6), da.from_array(values, 4), 1)
    np.testing.assert_array_equal(found, np.stack([values] * 6), strict=True)
