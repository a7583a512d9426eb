"""The JPEG encoder gives the bytes of libjpeg-turbo on every device."""

import math
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuarrays.bitstreams.jpeg import DHT, segments
from gpuarrays.codecs.jpeg.encode import device, encode, working_bytes
from gpuarrays.errors import ArgumentError
from gpuarrays.runtime.kernel import struct_of
from tests.support import files, jpeg_tiles, sanitised
from tests.support.jpeg_tiles import CONTENTS, LAYOUTS, check, pixels_of


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("first", range(0, 140, 35))
def test_random_jobs(reader, first):
    for seed in range(first, first + 35):
        jpeg_tiles.check_at_random(reader.xp, seed)


@pytest.mark.slow
def test_random_jobs_under_address_sanitizer():
    assert "equal" in sanitised.run("tests.support.jpeg_tiles", 140)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(reader, rng, layout, samples):
    for width in (96, 83):
        check(reader.xp, pixels_of("noise", (2, 50, width, samples), rng), (32, 48), 90, layout)


@pytest.mark.parametrize(
    "tile", [(240, 240), (256, 256), (512, 512), (37, 500), (1, 1030), (999, 2)]
)
def test_sizes_of_tiles(kernels, rng, tile):
    pixels = pixels_of("picture", (1, tile[0] + 9, tile[1] + 1, 3), rng)
    check(kernels.xp, pixels, tile, 90, checksum=True)


def test_a_tile_of_more_blocks_than_its_parts_take_at_once(kernels, rng):
    assert device.Layout.of((2100, 2100), 1).part_blocks > device.Layout.of((8, 8), 1).part_blocks
    check(kernels.xp, pixels_of("glass", (1, 2100, 2100, 1), rng), (2100, 2100), 75)


def test_every_quality(kernels, rng):
    pixels = pixels_of("extremes", (1, 16, 32, 3), rng)
    for quality in range(1, 101):
        check(kernels.xp, pixels, (16, 32), quality)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("quality", [1, 100])
@pytest.mark.parametrize("content", CONTENTS)
def test_the_extremes_of_quality(kernels, rng, content, quality, samples):
    check(kernels.xp, pixels_of(content, (2, 160, 160, samples), rng), (160, 160), quality)
    check(kernels.xp, pixels_of(content, (9, 1, 1, samples), rng), (1, 1), quality)


def test_a_scan_with_many_stuffed_bytes(kernels, rng):
    (stream,) = check(kernels.xp, pixels_of("stuffing", (1, 256, 256, 1), rng), (256, 256), 100)
    assert stream.count(b"\xff\x00") > len(stream) / 10


def test_codes_that_would_be_longer_than_16_bits(kernels):
    """Each block has one coefficient, and each symbol is 1.7 times as common as the one before."""
    waves = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    places = [(0, 1), (1, 0), (2, 0), (1, 1), (0, 2), (0, 3), (1, 2), (2, 1), (3, 0)]
    kinds = [size * np.outer(waves[y], waves[x]) for y, x in places for size in (50, 200)]
    counts = [math.ceil(1.7**n) for n in range(len(kinds))]
    counts[-1] += 142**2 - sum(counts)
    blocks = np.repeat(128.5 + np.array(kinds), counts, axis=0).reshape(142, 142, 8, 8)
    pixels = blocks.swapaxes(1, 2).reshape(1, 1136, 1136, 1).astype("u1")
    (stream,) = check(kernels.xp, pixels, (1136, 1136), 50)
    *_, ac = (start for marker, start, _ in segments(stream) if marker == DHT)
    assert stream[ac + 16] > 2  # The count of 16-bit codes.


@pytest.mark.parametrize("layout", ["interleaved", "planar", "cropped"])
def test_only_a_tile_that_is_all_blank_is_absent(reader, layout):
    pixels = np.full((1, 40, 200, 3), 7, "u1")
    pixels[0, 39, 39, 2] = pixels[0, 0, 120, 0] = 8
    streams = check(reader.xp, pixels, (40, 40), 90, layout, blank=7, checksum=True)
    assert [*map(bool, streams)] == [True, False, False, True, False]
    assert all(check(reader.xp, pixels, (40, 40), 90, layout, blank=7 + 256))
    assert not any(check(reader.xp, pixels[:, :, 160:], (40, 16), 90, layout, blank=7))


@pytest.mark.parametrize("content", ["picture", "glass", "noise"])
def test_the_kernels_decode_what_they_encode(
    kernels, no_help_from_the_host, rng, tmp_path, content
):
    streams = check(kernels.xp, pixels_of(content, (1, 128, 256, 3), rng), (128, 128), 90)
    path = files.write_tiff(tmp_path / "a.tif", streams, (128, 256, 3), (128, 128))
    decoded = np.hstack([*map(imagecodecs.jpeg8_decode, streams)])
    assert_array_equal(kernels.host(kernels.open(path)[0]), decoded)


def test_threads_encode_at_once(kernels):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(jpeg_tiles.check_at_random, [kernels.xp] * 24, range(200, 224)))


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("tile", [(256, 256), (17, 200), (16, 16), (1, 1)])
def test_working_bytes_cover_noise_at_the_best_quality(kernels, monkeypatch, rng, tile, samples):
    pixels = pixels_of("extremes", (1, 2 * tile[0], 2 * tile[1], samples), rng)
    jobs = []
    monkeypatch.setattr(
        device, "struct_of", lambda fields: jobs.append(fields) or struct_of(fields)
    )
    encode(kernels.xp.asarray(pixels), tile, 100, checksum=True)
    held = sum(
        -(-field.nbytes // 512) * 512 for field in jobs[-1][1:] if not isinstance(field, int)
    )
    assert held <= working_bytes(pixels.size, tile, samples) < 3 * held


@pytest.mark.parametrize(
    ("pixels", "tile", "message"),
    [
        (np.zeros((1, 8, 8, 3), "u2"), (8, 8), "not 3 of uint16"),
        (np.zeros((1, 8, 8, 4), "u1"), (8, 8), "not 4 of uint8"),
        (np.zeros((1, 8, 8, 1), "u1"), (8, 65_501), "at most 65500 pixels"),
    ],
)
def test_what_jpeg_cannot_hold(pixels, tile, message):
    with pytest.raises(ArgumentError, match=message):
        encode(pixels, tile, 90)
