"""A mask on any grid gives each pixel of an image the value under its centre."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.find_source import chain_of
from gpuarrays.graph.masks import mask_for, picked
from gpuarrays.model import Region
from tests.support.arrays import forms, nearest

SHAPE = (96, 70)


@pytest.mark.parametrize("shape", [SHAPE, (24, 18), (24, 17), (37, 27), (384, 280), (1, 70)])
def test_any_grid_and_any_kind_of_array(reader, tmp_path, shape):
    labels = np.random.default_rng(0).integers(0, 3, shape).astype("u2")
    image = reader.xp.zeros((*SHAPE, 3), "u1")
    for mask in (labels, *forms(reader, tmp_path, labels, (20, 33))):
        for like in (image, da.from_array(image, (40, 32, 3))):
            found = mask_for(mask, like, (0, 1)).array
            assert isinstance(found, da.Array) == any(isinstance(a, da.Array) for a in (mask, like))
            assert found.dtype == bool
            found = np.broadcast_to(reader.host(found), (*SHAPE, 1))
            assert_array_equal(found[..., 0], nearest(labels, SHAPE) > 0)


def test_rows_that_start_within_a_word(device):
    values = np.arange(17) % 3 == 0
    found = picked(device.xp.asarray(values)[None, 1:], [np.zeros(2, int), np.arange(16)])
    assert_array_equal(device.host(found), [values[1:]] * 2)


def test_a_coarse_array_fuses_and_tells_where_it_selects():
    mask = np.zeros((24, 18), bool)
    mask[3:5, 9] = True
    found = mask_for(mask, da.zeros((2, 96, 72), chunks=40), (1, 2))
    assert chain_of(found.array)
    assert found.box_in(Region.whole((2, 96, 72))).key == np.s_[0:2, 12:20, 36:40]
    assert not found.box_in(Region.whole((2, 12, 72))).size


def test_shapes_on_an_image_whose_x_comes_first(reader):
    box = pytest.importorskip("shapely").box(10, 2, 30, 5)
    image, expected = reader.xp.zeros((50, 20)), np.zeros((50, 20), bool)
    expected[10:30, 2:5] = True
    for like in (image, da.from_array(image, 16)):
        assert_array_equal(reader.host((found := mask_for(box, like, (1, 0))).array), expected)
    assert found.box_in(Region.whole((50, 20))).key == np.s_[10:30, 2:5]


@pytest.mark.parametrize("shape", [(70, 96), (18, 24), (95, 70), (48, 20), (24, 18, 2), (0, 0)])
def test_a_mask_of_another_extent_is_refused(shape):
    with pytest.raises(ArgumentError, match="cannot cover"):
        mask_for(np.ones(shape, bool), np.zeros((*SHAPE, 3)), (0, 1))
