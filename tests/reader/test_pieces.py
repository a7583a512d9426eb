"""Pieces that are copied together land where each alone would, within a bounded scratch."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.model import Tiles
from gpuarrays.reader import patches
from tests.support import files


def scattered(count, tile, size, rng):
    """A piece for each plane of the output. Each shares at least one pixel with it."""
    rows, columns = (rng.integers(1, edge + 1, count) for edge in tile)
    top, left = rng.integers(1 - rows, size[0]), rng.integers(1 - columns, size[1])
    unused = np.zeros((4, count), np.int64)
    return Tiles(*unused, rng.permutation(count), top, left, rows, columns)


@pytest.mark.parametrize("dtype", ["?", "u1", ">u2", "f2", "f8", "c16"])
@pytest.mark.parametrize("samples", [1, 5])
@pytest.mark.parametrize("count", [0, 1, 200])
@pytest.mark.parametrize(("scratch", "large"), [(1 << 24, 1 << 20), (5000, 200), (1, 1 << 20)])
def test_each_piece_lands_in_its_place(monkeypatch, dtype, samples, count, scratch, large):
    monkeypatch.setattr(patches, "_SCRATCH", scratch)
    monkeypatch.setattr(patches, "_LARGE", large)
    rng = np.random.default_rng(0)
    stack = rng.integers(0, 5, (3, 9, 40, samples)).astype(dtype)
    found, expected = np.ones((2, count, 7, 33, samples), dtype)
    table, slots = scattered(count, (9, 40), (7, 33), rng), rng.integers(3, size=count)
    for piece, slot in zip(table, slots, strict=True):
        target, part = piece.overlap(expected.shape)
        expected[target] = stack[slot][part]
    patches.copy_pieces(stack, table, slots, found)
    assert_array_equal(found, expected)


@pytest.mark.parametrize("size", [(64, 64), (256, 1)])
def test_overlapping_patches_take_little_more_memory_than_their_own(monkeypatch, size):
    monkeypatch.setattr(patches, "_SCRATCH", 1 << 20)
    zeros = np.zeros(2000, np.int64)
    table = Tiles(*[zeros] * 4, np.arange(len(zeros)), zeros, zeros, zeros + 256, zeros + 256)
    stack, out = np.ones((1, 256, 256, 3), np.uint8), np.zeros((len(zeros), *size, 3), np.uint8)
    tracemalloc.start()
    try:
        patches.copy_pieces(stack, table, zeros, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out.all()
    assert peak < 2 * patches._SCRATCH


@pytest.mark.parametrize(("samples", "dtype"), [(1, "u1"), (3, "u1"), (3, "u2")])
@pytest.mark.parametrize("size", [(1, 1), (37, 70), (256, 256)])
def test_many_patches_are_cut_together(tmp_path, monkeypatch, samples, dtype, size):
    monkeypatch.setattr("gpuarrays.reader.patches.CPU_COUNT", 2)
    pixels, path = files.picture(500, 700, samples).astype(dtype), tmp_path / "raw.tif"
    tifffile.imwrite(path, pixels, tile=(192, 208))
    corners = np.random.default_rng(0).integers(-40, 600, (200, 2))
    slide = ga.open(path, device="cpu")
    background = slide.read_region((-1, -1), (1, 1)).flat[0]
    expected = files.patches_of(pixels, corners, size, background)
    assert_array_equal(slide.read_patches(corners, size), expected)
