"""Halving a block along any of z, y and x."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuarrays.writing import halve as module
from gpuarrays.writing.halve import halve
from tests.support import pyramids

AXES = ["z", "y", "x", "zy", "zx", "yx", "zyx"]
SHAPES = [(2, 5, 7, 9), (4, 6, 2), (1, 1, 1), (3, 2, 1, 263)]


def steps_of(axes):
    return [1 + (axis in axes) for axis in "zyx"]


def cases(reader, values):
    rng = np.random.default_rng(0)
    for axes in AXES:
        for shape in SHAPES:
            block = rng.choice(values, shape)
            yield axes, block, reader.xp.asarray(block)
            yield axes, block.T, reader.xp.asarray(block).T


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
def test_integer_means_are_rounded_once_and_never_overflow(reader, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = np.array([low, low + 1, low + 2, 0, 1, 4, high - 1, high, high, high], dtype)
    for axes, block, given in cases(reader, ends):
        expected = pyramids.exact_means(block, steps_of(axes))
        assert_array_equal(reader.host(halve(given, "mean", axes)), expected, strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_float_means_are_the_same_on_every_device(reader, dtype):
    values = np.r_[np.random.default_rng(0).random(40), [np.finfo(dtype).max] * 40, np.nan]
    for axes, block, given in cases(reader, values.astype(dtype)):
        found = reader.host(halve(given, "mean", axes))
        assert_allclose(found, pyramids.means(block, steps_of(axes)), 2 * np.finfo(dtype).eps)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module.Kernel, "takes", lambda block: False)
            assert_array_equal(found, halve(block, "mean", axes), strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8"])
def test_the_mode_is_the_first_of_the_commonest(reader, dtype):
    for axes, block, given in cases(reader, np.array([0, 0, 3, 9, 50, 77]).astype(dtype)):
        expected = pyramids.modes(block, steps_of(axes))
        assert_array_equal(reader.host(halve(given, "mode", axes)), expected, strict=True)


def test_the_host_works_in_bands(monkeypatch):
    monkeypatch.setattr(module, "_BAND", 20)
    block = np.random.default_rng(0).integers(0, 999, (2, 3, 21, 9), "u2")
    for axes in AXES:
        assert_array_equal(halve(block, "mean", axes), pyramids.means(block, steps_of(axes)))
