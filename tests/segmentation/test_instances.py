"""`map_instances`, against the labels that a scene was drawn from."""

import threading

import dask
import dask.array as da
import numpy as np
import pytest
import shapely
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage.segmentation import clear_border, expand_labels

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.runtime.arrays import to_host
from gpuarrays.segmentation import map_instances


def cells(shape, seed=0, radius=6, step=11):
    """Crowded ones, with sparse numbers. Most touch a neighbour."""
    rng, seeds = np.random.default_rng(seed), np.zeros(shape, np.int32)
    centres = np.stack(np.meshgrid(*(range(0, n, step) for n in shape)), -1).reshape(-1, len(shape))
    centres = (centres + rng.integers(0, 4, centres.shape)).clip(0, np.array(shape) - 1)
    seeds[tuple(centres.T)] = 7 * (rng.permutation(len(centres)) + 1)
    return expand_labels(seeds, radius)


def in_order(labels):
    _, firsts, inverse = np.unique(np.r_[0, labels.ravel()], True, True)
    return firsts.argsort().argsort()[inverse[1:]].reshape(labels.shape).astype(np.int32)


def renumbered(tile):
    """Every tile counts from 1, as a model does."""
    return in_order(to_host(tile))


def rng_of(tile):
    return np.random.default_rng(int(tile.sum()))


def shaky(tile):
    """It moves each outline by up to a pixel, in a way that differs from tile to tile."""
    return renumbered(ndimage.shift(tile, rng_of(tile).integers(-1, 2, 2), order=0, mode="nearest"))


def assert_each_once(labels, truth, least):
    table = np.zeros((labels.max() + 1, (truth := in_order(truth)).max() + 1))
    np.add.at(table, (labels, truth), 1)
    iou = (table / (table.sum(0) + table.sum(1, keepdims=True) - table))[1:, 1:]
    assert iou.shape[0] == iou.shape[1]
    assert (iou.max(axis=0) > least).all()


@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 220)),
    size=st.integers(24, 70),
    overlap=st.integers(13, 20),
    chunks=st.integers(30, 200),
)
def test_tiles_that_agree_give_the_whole_images_labels(reader, shape, size, overlap, chunks):
    truth = cells(shape)
    image = da.from_array(truth, chunks).map_blocks(reader.xp.asarray)
    labels = map_instances(renumbered, image, size, overlap)
    assert labels.chunks == image.chunks
    assert_array_equal(reader.host(labels), in_order(truth), strict=True)


def test_eager_arrays_and_volumes(reader):
    truth = cells((30, 70, 60), radius=4, step=9)
    labels = map_instances(renumbered, reader.xp.asarray(truth), (20, 32, 40), (9, 9, 12))
    assert isinstance(labels, reader.xp.ndarray)
    assert_array_equal(reader.host(labels), in_order(truth), strict=True)


@pytest.mark.parametrize("seed", range(4))
def test_outlines_that_differ_between_tiles(seed):
    truth = np.pad(cells((250, 300), seed, 8, 15)[8:-8, 8:-8], 4)
    truth[np.isin(truth, np.flatnonzero(np.bincount(truth.ravel()) < 120))] = 0
    labels = map_instances(shaky, truth, 64, 22)
    assert_each_once(labels, truth, 0.6)
    for chunks in (37, 128):
        assert_array_equal(map_instances(shaky, da.from_array(truth, chunks), 64, 22), labels)


def test_a_model_that_stops_short_of_a_tiles_edge_leaves_no_stumps():
    truth = np.pad(cells((200, 200), 1, 8, 15), 3)
    labels = map_instances(lambda tile: np.pad(tile[2:-2, 2:-2], 2), truth, 64, 26)
    assert_array_equal(labels, in_order(truth))


def test_an_object_that_one_tile_misses_is_kept():
    truth = np.zeros((30, 100), np.int32)
    truth[5:10, 42:47], truth[15:20, 53:58], truth[0, 0] = 1, 2, 3

    def forgetful(tile):
        return tile * (tile != (1 if tile[0, 0] else 2))

    assert_array_equal(map_instances(forgetful, truth, 60, 19), in_order(truth))


def test_a_pair_that_one_tile_merges_loses_neither():
    """The merged object ranks between the two, and gives way to the better of them."""
    truth = np.zeros((20, 159), np.int32)
    truth[5:10, 62:72], truth[5:10, 72:97], truth[0, 0] = 1, 2, 3
    labels = map_instances(lambda tile: tile if tile[0, 0] else tile.clip(0, 1), truth, 100, 40)
    assert_array_equal(labels, in_order(truth))


@pytest.mark.parametrize("finish", [renumbered, clear_border])
def test_the_part_of_a_pair_that_a_tile_cuts_is_not_lost(finish):
    """The first tile has the left one deep inside, and the second sees both as one."""
    truth = np.zeros((20, 159), np.int32)
    truth[5:10, 66:80], truth[5:10, 80:102] = 1, 2
    labels = map_instances(
        lambda tile: finish(tile if tile[5, 66] else tile.clip(0, 1)), truth, 100, 40
    )
    assert_array_equal(labels > 0, truth > 0)


@pytest.mark.parametrize("seed", range(3))
def test_no_cell_is_lost_if_each_tile_joins_other_pairs(seed):
    def joining(tile):
        pairs = np.unique(np.c_[tile[:, 1:].ravel(), tile[:, :-1].ravel()], axis=0)
        names, used = np.arange(tile.max() + 1), {0}
        for a, b in rng_of(tile).permutation(pairs)[::2]:
            if a != b and used.isdisjoint((a, b)):
                names[a], used = b, used | {a, b}
        return names[tile]

    truth = in_order(cells((400, 400), seed))
    labels = map_instances(joining, truth, 100, 40)
    assert_array_equal(np.unique(truth[labels > 0]), np.unique(truth[truth > 0]))


def test_stumps_of_two_neighbours_are_not_one_long_object():
    """Two tiles cut them at the same edge, and disagree on where they meet."""
    image = np.zeros((83, 83), np.int32)
    image[25:41, 48:56], image[41:57, 48:56] = 1, 2

    def unsure(tile):
        labels = tile.copy()
        if tile[9, -1] == 2:
            labels[:, -2:] = 0
            labels[3:19, -2:] = 2
        return labels

    assert_array_equal(map_instances(unsure, image, 50, 16), image)


@pytest.mark.parametrize("left", range(20, 70, 3))
def test_the_overlap_is_the_greatest_length_wherever_an_object_lies(left):
    image = np.zeros((20, 130), np.uint8)
    image[4:, left : left + 16] = 1
    assert_array_equal(map_instances(renumbered, image, 50, 16), image)
    image[4, left + 16] = 1
    labels = map_instances(renumbered, da.from_array(image, 40), 50, 16)
    with pytest.raises(ArgumentError, match=rf"at \[4:20, {left}:.* 17 pixels long.* by 16"):
        labels.compute()


def test_an_object_that_two_tiles_each_see_short_and_cut_is_an_error():
    def one_object(tile):
        labels = np.zeros(tile.shape, int)
        labels[:, slice(-12, None) if tile[0, 0] == 0 else slice(12)] = 1
        return labels

    with pytest.raises(ArgumentError, match="17 pixels long"):
        map_instances(one_object, np.tile(np.arange(83), (5, 1)), 50, 16)


@pytest.mark.parametrize("kind", ["fine", "coarse", "lazy", "shapes"])
@pytest.mark.parametrize("lazy", [False, True])
def test_tiles_off_the_mask_are_skipped_and_cut_nothing(device, kind, lazy):
    truth, calls, wanted = cells((400, 480)), [], np.zeros((400, 480), bool)
    wanted[96:136, 200:264] = True
    mask = {
        "fine": wanted,
        "coarse": wanted[::8, ::8],
        "lazy": da.from_array(wanted[::2, ::2], 64),
        "shapes": shapely.box(200, 96, 264, 136),
    }[kind]

    def counted(tile):
        calls.append(tile.shape)
        return tile

    image = device.xp.asarray(truth)
    image = da.from_array(image, 100, asarray=False) if lazy else image
    labels = device.host(map_instances(counted, image, 48, 15, mask))
    assert calls == [(48, 48)] * 12
    assert labels[wanted & (truth > 0)].all()
    assert_array_equal(labels, in_order(truth * np.isin(truth, truth[labels > 0])))


def test_an_empty_mask_or_image_gives_no_objects():
    image = da.ones((90, 90), dtype=int)
    assert not map_instances(pytest.fail, image, 32, 8, np.zeros((9, 9), bool)).any()
    assert not map_instances(lambda tile: 0 * tile, image, 32, 8).any()
    assert map_instances(pytest.fail, image[:0], mask=image[:0]).shape == (0, 90)


def test_labels_may_be_floats_as_a_network_gives_them(device):
    truth = cells((70, 90))
    labels = map_instances(lambda tile: tile.astype("f4"), device.xp.asarray(truth), 40, 14)
    assert_array_equal(device.host(labels), in_order(truth), strict=True)


@pytest.mark.parametrize(("axis", "count", "axes"), [(2, 3, None), (0, 2, None), (1, 6, (0, 2))])
def test_channels_arrive_whole(axis, count, axes):
    truth = cells((70, 90))
    image = da.from_array(np.stack([truth * n for n in range(count)], axis), 25)
    labels = map_instances(np.max, image, 40, 14, axes=axes, axis=axis)
    assert_array_equal(labels, in_order(truth))


def test_a_dataarray_keeps_its_coordinates():
    truth, coords = cells((60, 70)), {"c": [*"abcde"], "x": np.arange(70) / 2}
    image = xr.DataArray(np.stack([truth] * 5), coords, ("c", "y", "x"))
    mask = xr.DataArray(np.ones((6, 7), bool), dims=("y", "x"))
    labels = map_instances(lambda tile: tile[0], image, {"x": 40, "y": 30}, 14, mask)
    xr.testing.assert_equal(labels, image[0].drop_vars("c").copy(data=in_order(truth)))


def test_a_slides_tiles_are_each_labelled_once_and_may_be_changed(device, tmp_path):
    truth, calls, lock = cells((300, 300)), [], threading.Lock()
    tifffile.imwrite(tmp_path / "a.tif", truth, tile=(64, 64))
    image = device.open(tmp_path / "a.tif", chunks=128)[0]

    def spoiling(tile):
        with lock:
            calls.append(type(tile))
        labels, tile[...] = tile.copy(), 0
        return labels

    labels = map_instances(spoiling, image, 64, 15)
    assert not calls
    labels, table = dask.compute(labels, ga.ndimage.measure(labels, image))
    assert calls == [device.xp.ndarray] * 36
    assert_array_equal(to_host(labels), in_order(truth))
    assert sorted(table.intensity_mean) == np.unique(truth[truth > 0]).tolist()


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        ("stardist", {}, "must be a function"),
        (renumbered, {"size": 20, "overlap": 19}, "from 1 to 18"),
        (renumbered, {"size": (20, 20, 20)}, "3 values for 2 axes"),
        (renumbered, {"mask": np.ones((10, 5))}, "cannot cover"),
        (renumbered, {"scale": da.ones(3).sum()}, "scale is lazy"),
        (ndimage.label, {}, r"shape \(50, 100\), not tuple"),
        (lambda tile: tile > 0, {}, "not bool"),
        (lambda tile: tile / 2, {}, "not float64"),
    ],
)
def test_mistakes(func, options, message):
    with pytest.raises(ArgumentError, match=message):
        map_instances(func, np.ones((50, 100), int), **options)
