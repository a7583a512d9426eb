"""LZW, deflate and zstd tiles, predictors and byte orders, against the pixels that were written."""

import zlib

import dask
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from gpuarrays.errors import CorruptTileError, CorruptTileWarning, FallbackError
from tests.support import files, mutate_lossless, sanitised
from tests.support.streams import ENCODERS

CODES = {"lzw": 5, "deflate": 8, "zstd": 50000, "packbits": 32773, "lzma": 34925}
ON_THE_GPU = ("lzw", "deflate", "zstd")
CLEAR, END = 256, 257


@pytest.fixture
def no_fallback():
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        yield


def any_bits(shape, dtype):
    """Stretches of noise over the whole range, between flat ones."""
    values = np.frombuffer(np.random.default_rng(1).bytes(np.empty(shape, dtype).nbytes), dtype)
    return np.where(np.arange(values.size) % 50 < 20, values[0], values).reshape(shape)


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def grey(path, codec, streams, shape, tile, tags=None):
    return files.write_tiff(path, streams, shape, tile, tags={259: [CODES[codec]]} | (tags or {}))


def lzw_stream(codes):
    bits, k = "", 0
    for code in codes:
        bits += f"{code:0{9 + (k >= 254) + (k >= 766) + (k >= 1790)}b}"
        k = 0 if code == CLEAR else k + 1
    return int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i8", "f2", "f4", "f8", "c8"])
def test_every_dtype_and_predictor(reader, tmp_path, no_fallback, dtype, byteorder):
    layouts = [{"tile": (16, 32)}, {"rowsperstrip": 7}, {"tile": (32, 16)}]
    for n, (codec, layout) in enumerate(
        zip(np.roll(ON_THE_GPU, int(dtype[1])), layouts, strict=True)
    ):
        for predictor in (False, True)[: 1 + (dtype != "c8")]:
            pixels, path = any_bits((45, 71, n + 2), dtype), files.fresh(tmp_path)
            options = {"compression": str(codec), "predictor": predictor, "byteorder": byteorder}
            if predictor and dtype == "i8":
                pixels = any_bits(pixels.shape, "i4")  # tifffile writes no more.
            tifffile.imwrite(
                path, pixels, photometric="minisblack", planarconfig="contig", **options, **layout
            )
            level = reader.open(path, chunks=(30, 41))[0]
            assert_same_bits(reader.host(level), pixels)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(("dtype", "form"), [("u8", 1), ("f4", 3), ("f8", 3)])
def test_predictor_2_takes_any_number_for_an_integer(reader, tmp_path, dtype, form, byteorder):
    pixels = any_bits((9, 20), dtype)
    bits = pixels.view(f"u{dtype[1]}")
    differences = np.diff(bits, prepend=0 * bits[:, :1]).astype(bits.dtype.newbyteorder(byteorder))
    path, options = tmp_path / "a.tif", {"compression": "zlib", "predictor": True}
    strips = iter([zlib.compress(differences.tobytes())])
    tifffile.imwrite(
        path, strips, shape=(9, 20), dtype="f" + dtype[1], byteorder=byteorder, **options
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Predictor"].overwrite(2)
        tiff.pages.first.tags["SampleFormat"].overwrite(form)
    assert_same_bits(reader.host(reader.open(path)[0]), pixels)


@pytest.mark.parametrize("codec", CODES)
def test_planes(reader, tmp_path, codec):
    pixels, path = any_bits((2, 3, 40, 50), "u2"), tmp_path / "a.tif"
    options = {"photometric": "rgb", "planarconfig": "separate", "predictor": codec != "packbits"}
    tifffile.imwrite(path, pixels, compression=codec, tile=(32, 32), **options)
    assert_array_equal(reader.host(reader.open(path)[0][:, 1:, 3:]), pixels[:, 1:, 3:])


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "raw"])
@pytest.mark.parametrize("predictor", [1, 2])
def test_what_libtiff_writes(reader, tmp_path, no_fallback, compression, predictor):
    """Without compression, it keeps the predictor's tag and does not apply it."""
    pixels, path = files.picture(150, 300), tmp_path / "a.tif"
    Image.fromarray(pixels).save(path, compression=compression, tiffinfo={317: predictor})
    assert_array_equal(reader.host(reader.open(path)[0]), pixels)


@pytest.mark.parametrize("values", [1, 2, 5, 256])
def test_lzw_of_long_strings_and_many_tables(kernels, tmp_path, no_fallback, values):
    pixels = np.random.default_rng(0).integers(values, size=(256, 512), dtype="u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, compression="lzw", tile=(256, 256))
    assert_array_equal(kernels.host(kernels.open(tmp_path / "a.tif")[0]), pixels)


@pytest.mark.parametrize("length", [1, 127, 128, 253, 254, 255, 766, 1790, 3836])
@pytest.mark.parametrize("ending", [[END], [CLEAR, END], []], ids=str)
def test_lzw_may_be_cleared_anywhere(reader, tmp_path, no_fallback, length, ending):
    row = np.random.default_rng(0).integers(256, size=length).tolist()
    stream = lzw_stream([CLEAR, *row, CLEAR, *row, *ending])
    path = grey(tmp_path / "a.tif", "lzw", [stream], (2, length), 2)
    assert_array_equal(reader.host(reader.open(path)[0]), [row, row])


def test_lzw_whose_end_code_has_the_wrong_width(reader, tmp_path):
    row = list(range(254))
    stream = lzw_stream([CLEAR, *row, END << 1])
    path = grey(tmp_path / "a.tif", "lzw", [stream], (1, 254), 1)
    assert_array_equal(reader.host(reader.open(path)[0]), [row])


def test_lzw_of_little_but_clear_codes_is_left_to_the_host(kernels, tmp_path, no_fallback):
    stream = lzw_stream([CLEAR] * 1000 + [7, END])
    with pytest.raises(FallbackError, match="lzw stream"):
        kernels.open(grey(tmp_path / "a.tif", "lzw", [stream], (1, 1), 1))[0].compute()


def test_deflate_is_held_to_its_checksum(reader, tmp_path):
    stream = zlib.compress(bytes(range(256)), 0).replace(b"abc", b"xyz")
    path = grey(tmp_path / "a.tif", "deflate", [stream], (16, 16), (16, 16))
    with pytest.raises(CorruptTileError, match="deflate cannot decompress"):
        reader.open(path)[0].compute()


@pytest.mark.parametrize("codec", CODES)
@pytest.mark.parametrize(
    ("size", "cause"),
    [(300, "inflates past its size"), (10**5, "inflates past"), (200, "needs 256")],
)
def test_a_tile_of_the_wrong_size(reader, tmp_path, codec, size, cause):
    encode = getattr(imagecodecs, f"{codec}_encode")
    streams = [bytes(encode(b"\1" * n)) for n in (256, size, 256)]
    path = grey(tmp_path / "a.tif", codec, streams, (16, 48), (16, 16))
    with pytest.raises(CorruptTileError, match=rf"a\.tif, level 0: tile 1 .*{cause}"):
        reader.open(path)[0].compute()
    with pytest.warns(CorruptTileWarning, match="tile 1"):
        found = reader.host(reader.open(path, on_error="fill").read_region((0, 0), (48, 1)))
    assert_array_equal(found[0], np.repeat([1, 0, 1], 16))


def zstd_frame(size, width, single_segment=False):
    """Ones, under a header that states their number in `width` bytes."""
    descriptor = {0: 0, 1: 0, 2: 1, 4: 2, 8: 3}[width] << 6 | single_segment << 5
    stated = (size - 256 * (width == 2)).to_bytes(8, "little")[:width]
    header = b"\x28\xb5\x2f\xfd" + bytes([descriptor]) + b"\x50" * (not single_segment) + stated
    frame = header + (size << 3 | 0b011).to_bytes(3, "little") + b"\1"
    assert imagecodecs.zstd_decode(frame, out=size) == b"\1" * size
    return frame


@pytest.mark.parametrize("header", [(0, False), (1, True), (2, False), (4, True), (8, False)])
def test_zstd_that_outgrows_its_tile_is_an_error(kernels, tmp_path, header):
    edge = 8 if header[0] == 1 else 16

    def read(*sizes):
        frames = [zstd_frame(size, *header) for size in sizes]
        path = grey(files.fresh(tmp_path), "zstd", frames, (16, 2 * edge), (16, edge))
        return kernels.host(kernels.open(path)[0])

    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        assert_array_equal(read(16 * edge, 16 * edge), np.ones((16, 2 * edge)))
    with pytest.raises(CorruptTileError, match=r"tile 0 .*inflates past"):
        read(20 * edge, 20 * edge)
    with pytest.raises(CorruptTileError, match=r"tile 1 .*inflates past"):
        read(16 * edge, 20 * edge)


@pytest.mark.parametrize("codec", ON_THE_GPU)
@pytest.mark.parametrize("height", [5, 13])
def test_the_last_strip_may_be_padded(reader, tmp_path, codec, height):
    pixels, encode = files.picture(16, 30, 1), getattr(imagecodecs, f"{codec}_encode")
    streams = [bytes(encode(pixels[y : y + 8].tobytes())) for y in range(0, height, 8)]
    path = grey(tmp_path / "a.tif", codec, streams, (height, 30), 8)
    assert_array_equal(reader.host(reader.open(path)[0]), pixels[:height])


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_an_absent_strip_between_others(reader, tmp_path, compression):
    """tifffile 2026.3 shifts the strips that follow it."""
    pixels, path = any_bits((20, 9), "u2"), tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, compression=compression, rowsperstrip=8)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        counts = tiff.pages.first.tags["StripByteCounts"]
        counts.overwrite((counts.value[0], 0, counts.value[2]))
    pixels[8:16] = 0
    assert_array_equal(reader.host(reader.open(path)[0]), pixels)


def test_mutated_tiles(kernels, tmp_path):
    assert mutate_lossless.run(tmp_path, rounds=6).total() == 3 * 6 * 44


@pytest.mark.slow
def test_mutated_streams_under_address_sanitizer():
    assert sanitised.run("tests.support.mutate_lossless", 27).count("refused") == len(ENCODERS)
