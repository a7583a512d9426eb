"""`rescale` against means in exact fractions, and against other libraries."""

import math
import tracemalloc
from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import with_chunks
from gpuarrays.graph.find_source import chain_of
from gpuarrays.model import Region
from gpuarrays.ndimage.resample import rescale
from tests.support import sanitised, shim
from tests.support.arrays import blocks_of

CASES = {
    "yxc": ((61, 95, 3), (28, 44, 3), ("2.2", "2.2", "1")),
    "cyx": ((2, 40, 263), (2, 27, 88), ("1", "1.5", "3")),
    "czyx": ((2, 5, 17, 19), (2, 3, 9, 27), ("1", "2", "1.9", "0.7")),
    "ycx": ((23, 3, 31), (8, 3, 13), ("3.1", "1", "2.4")),
    "enlarged": ((9, 11), (23, 37), ("0.4", "0.3")),
    "past the end": ((10, 10), (7, 26), ("2.5", "0.5")),
    "cropped": ((20, 30), (4, 12), ("2", "1")),
    "strong": ((130, 301), (3, 2), ("50.5", "300")),
    "wide": ((11, 1500, 3), (5, 682, 3), ("2.2", "2.2", "1")),
    "zy": ((7, 9, 1100), (5, 4, 1100), ("1.5", "2.5", "1")),
    "longer than a tile": ((5, 2500, 2), (2, 3, 2), ("2.5", "1100.5", "1")),
    "wider and lower": ((30, 600), (10, 3000), ("3", "0.2")),
    "higher and narrower": ((6, 50), (20, 10), ("0.3", "5")),
    "a line": ((100,), (31,), ("3.3",)),
}


def exact_weights(length, count, step, discrete):
    matrix, step = np.zeros((count, length)), Fraction(step)
    for n in range(count):
        centre, reach = (n + Fraction(1, 2)) * step, Fraction(max(step, 1), 2)
        low, high = max(centre - reach, 0), min(centre + reach, length)
        if discrete or low >= length:
            matrix[n, min(math.floor(centre), length - 1)] = 1
            continue
        for pixel in range(math.floor(low), math.ceil(high)):
            matrix[n, pixel] = (min(pixel + 1, high) - max(pixel, low)) / (high - low)
    return matrix


def exact(pixels, shape, steps, discrete=False):
    for axis, (count, step) in enumerate(zip(shape, steps, strict=True)):
        matrix = exact_weights(pixels.shape[axis], count, step, discrete)
        pixels = np.moveaxis(np.tensordot(matrix, pixels, (1, axis)), 0, axis)
    return pixels


def noise(shape, dtype):
    values = np.random.default_rng(0).uniform(0, 255, (2, *shape))
    if dtype == "?":
        return values[0] > 128
    return (values[0] + 1j * values[1] if dtype[0] == "c" else values[0]).astype(dtype)


def scaled(reader, pixels, shape, steps, chunks=None, discrete=False):
    array = reader.xp.asarray(pixels)
    array = da.from_array(array, chunks) if chunks else array
    return reader.host(rescale(array, shape, tuple(map(float, steps)), discrete=discrete))


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("case", CASES)
def test_values_are_exact_means_whatever_the_chunks(reader, case, dtype, discrete):
    old, shape, steps = CASES[case]
    pixels = noise(old, dtype)
    found = scaled(reader, pixels, shape, steps, discrete=discrete)
    assert found.dtype == dtype
    tolerance = 0 if discrete else 1e-4 + 0.5 * (dtype == "u1")
    assert_allclose(found, exact(pixels, shape, steps, discrete), 0, tolerance)
    chunks = tuple(n // 3 + 1 for n in old)
    assert_array_equal(scaled(reader, pixels, shape, steps, chunks, discrete), found, strict=True)
    on_host = rescale(pixels, shape, tuple(map(float, steps)), discrete=discrete)
    assert_allclose(found, on_host, 3e-7, 0)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("?", 0.501), ("i2", 0.501), ("u4", 0.501), ("f2", 0.07), ("f8", 1e-11), ("c8", 1e-4)],
)
def test_every_dtype_is_kept(reader, dtype, tolerance):
    old, shape, steps = CASES["yxc"]
    found = scaled(reader, pixels := noise(old, dtype), shape, steps, 40)
    assert found.dtype == dtype
    assert_allclose(found.astype(complex), exact(pixels, shape, steps), 0, tolerance)


def test_other_libraries_agree(reader):
    pixels = noise((60, 84), "f4")
    box = Image.fromarray(pixels).resize((21, 20), Image.Resampling.BOX)
    assert_allclose(scaled(reader, pixels, (20, 21), (3, 4)), box, 1e-6)
    linear = ndimage.zoom(pixels, 2.5, order=1, mode="nearest", grid_mode=True)
    assert_allclose(scaled(reader, pixels, (150, 210), (0.4, 0.4)), linear, 1e-6)


def test_halves_round_to_even_and_long_sums_do_not_drift(reader):
    pairs = np.array([0, 1, 1, 2, 2, 3, 254, 255], "u1")
    assert scaled(reader, pairs, (4,), (2,)).tolist() == [0, 2, 2, 254]
    flat = np.full((9001, 2), 65533, "u2")
    assert scaled(reader, flat, (1, 1), (9001, 2)).item() == 65533


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("step", ["2.2", "0.4", "0.2"])
def test_a_value_that_is_not_finite_stays_where_it_is(reader, value, step):
    spots, shape = np.zeros((60, 60)), (math.ceil(60 / float(step)),) * 2
    spots[11, 54] = spots[55, 32] = 1
    pixels = np.where(spots, value, 0).astype("f4")
    expected = np.where(exact(spots, shape, (step, step)), value, 0)
    assert_array_equal(scaled(reader, pixels, shape, (step, step), 25), expected)


def test_labels_keep_all_their_bits(reader):
    labels = np.arange(36).reshape(6, 6) + 2**62
    assert_array_equal(scaled(reader, labels, (2, 2), (3, 3), 4, True), labels[1::3, 1::3])


def test_a_task_reads_only_what_lies_under_its_block(reader, reads, tmp_path):
    pixels = noise((256, 256), "u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(32, 32))
    level = reader.open(tmp_path / "a.tif", chunks=128)[0]
    result = rescale(level, (117, 117), (2.2, 2.2), discrete=False)
    assert chain_of(result).native_chunks == (15, 15)
    assert_allclose(reader.host(result), exact(pixels, (117, 117), ("2.2", "2.2")), 0, 0.501)
    assert sorted(r.shape for _, r in reads) == [(127, 127), (127, 130), (130, 127), (130, 130)]
    assert reader.host(result[5:5]).shape == (0, 117)


@pytest.mark.parametrize("layout", [{"tile": (32, 32)}, {"rowsperstrip": 4}], ids=str)
def test_a_large_region_of_a_strong_reduction_is_read_in_pieces(reader, reads, tmp_path, layout):
    """A writer or a later operation chooses its own blocks."""
    pixels = noise((512, 512), "u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, compression="zlib", **layout)
    with blocks_of(pixels.size // 16):
        small = rescale(reader.open(tmp_path / "a.tif")[0], (32, 32), (16, 16), discrete=False)
    found = reader.host(with_chunks(small, -1))
    assert_allclose(found, pixels.reshape(32, 16, 32, 16).mean(axis=(1, 3)), 0, 0.501)
    sizes = [region.size for _, region in reads]
    assert (max(sizes), sum(sizes)) == (pixels.size // 8, pixels.size)
    assert "tile" in layout or {region.shape[1] for _, region in reads} == {512}


@pytest.mark.parametrize(
    ("edge", "chunks", "step", "blocks"),
    [
        (64_000, 1000, 1000, 64),
        (64_000, 100, 1000, 64),
        (2000, 1000, 0.01, 200),
        (10, 10, 1e-3, 10),
    ],
)
def test_blocks_stay_near_their_size_at_any_step(edge, chunks, step, blocks):
    array = da.zeros((edge, edge), dtype="u1", chunks=chunks)
    with dask.config.set({"gpuarrays.block-size.cpu": "1 MB"}):
        result = rescale(array, (round(edge / step),) * 2, (step, step), discrete=False)
    assert result.numblocks == (blocks, blocks)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f4", "c8"])
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("step", [0.7, 1.01, 2.2, 1000])
def test_the_declared_memory_covers_the_peak(monkeypatch, dtype, discrete, step):
    monkeypatch.setattr("gpuarrays.ndimage.resample.map_regions", lambda op, *_, **__: op)
    monkeypatch.setattr("gpuarrays.ndimage.resample._PIECE", 1 << 14)
    pixels = np.ones((700, 701, 2), dtype)[:, 1:]
    op = rescale(pixels, (*[math.ceil(700 / step)] * 2, 2), (step, step, 1), discrete=discrete)
    region = Region.whole(op.shape)
    tracemalloc.start()
    try:
        op.apply(region, pixels[op.under(region).key])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= op.working_bytes(region) + 10_000


@pytest.mark.parametrize("step", [0, -1, math.nan, math.inf])
def test_a_bad_step_is_refused(step):
    with pytest.raises(ArgumentError, match="cannot rescale"):
        rescale(np.ones(4), (2,), (step,), discrete=False)


@pytest.mark.slow
def test_no_access_is_out_of_bounds():
    assert "checked" in sanitised.run("tests.ndimage.test_resample")


if __name__ == "__main__":
    shim.install(pytest.MonkeyPatch(), shim.SANITISERS)
    for old, shape, steps in CASES.values():
        rescale(noise(old, "u1"), shape, tuple(map(float, steps)), discrete=False)
    print("checked")
