"""JPEG tiles equal libjpeg-turbo's pixels bit for bit, on every route."""

import dask
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageSequence, TiffImagePlugin

from gpuarrays.errors import CorruptTileWarning, FallbackError, FallbackWarning
from tests.support import files
from tests.support.files import (
    APP0,
    APP14,
    DHT,
    DQT,
    RGB,
    SAMPLINGS,
    YCBCR,
    decode,
    encode,
    picture,
)

pytestmark = pytest.mark.usefixtures("no_help_from_the_host")


def read_one(reader, folder, stream, shape, **options):
    path = files.write_tiff(files.fresh(folder), [stream], shape, shape[:2], **options)
    return reader.host(reader.open(path)[0])


encodings = st.fixed_dictionaries(
    {
        "quality": st.sampled_from([1, 30, 75, 90, 100]),
        "subsampling": st.sampled_from(SAMPLINGS),
        "optimize": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 0, 1, 3, 50]),
    }
)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    samples=st.sampled_from([1, 3, 3, 3]),
    options=encodings,
    seed=st.integers(0, 99),
)
def test_any_tile_size_and_encoding(reader, tmp_path, shape, samples, options, seed):
    pixels = picture(*shape, samples, seed)
    stream = encode(pixels, **options)
    assert_array_equal(read_one(reader, tmp_path, stream, pixels.shape), decode(stream))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("width", range(1, 8))
def test_tiles_too_narrow_to_interpolate(reader, tmp_path, sampling, width):
    pixels = np.random.default_rng(width).integers(0, 256, (9, width, 3), np.uint8)
    stream = encode(pixels, subsampling=sampling, quality=95)
    assert_array_equal(read_one(reader, tmp_path, stream, pixels.shape), decode(stream))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("content", ["flat", "noise", "checks"])
def test_large_tiles_of_extreme_content(reader, tmp_path, sampling, content):
    """A flat scan is periodic, so that a wrong guess at its phase never corrects itself."""
    pixels = {
        "flat": np.full((520, 530, 3), (250, 10, 128), np.uint8),
        "noise": np.random.default_rng(0).choice(np.uint8([0, 255]), (520, 530, 3)),
        "checks": (np.indices((520, 530, 3)).sum(axis=0) % 2 * 255).astype(np.uint8),
    }[content]
    stream = encode(pixels, subsampling=sampling, quality=100)
    assert_array_equal(read_one(reader, tmp_path, stream, pixels.shape), decode(stream))


@pytest.mark.slow
@given(options=st.lists(encodings, min_size=12, max_size=12), shared=st.booleans())
def test_every_tile_may_differ(reader, tmp_path, options, shared):
    shape, tile = (100, 130, 3), (40, 36)
    parts = files.cut(picture(*shape), tile)
    streams = [encode(part, **option) for part, option in zip(parts, options, strict=True)]
    expected = files.paste([decode(stream) for stream in streams], shape)
    tables = files.tables_of(streams[5]) if shared else None
    if shared:  # The other tiles override these tables, and that must not leak into this one.
        streams[5] = files.without(streams[5], DQT, DHT)
    path = files.write_tiff(files.fresh(tmp_path), streams, shape, tile, tables=tables)
    assert_array_equal(reader.host(reader.open(path)[0]), expected)


@pytest.mark.parametrize("inline", [(), (DQT,), (DHT,)])
def test_shared_tables(reader, tmp_path, inline):
    stream = encode(picture(64, 64))
    bare = files.without(stream, *({DQT, DHT} - set(inline)))
    found = read_one(reader, tmp_path, bare, (64, 64, 3), tables=files.tables_of(stream))
    assert_array_equal(found, decode(stream))


def test_only_tables_carry_over_from_the_shared_stream(reader, tmp_path):
    stream = encode(picture(64, 64), keep_rgb=True)
    other = files.split(encode(picture(8, 8), restart_marker_blocks=1))[0]
    jfif_and_restarts = b"".join(segment for segment in other if segment[1] in (APP0, 0xDD))
    tables = b"\xff\xd8" + jfif_and_restarts + files.tables_of(stream)[2:]
    found = read_one(reader, tmp_path, files.without(stream, DQT, DHT), (64, 64, 3), tables=tables)
    assert_array_equal(found, decode(stream))


def test_sixteen_bit_quantisation_tables(reader, tmp_path):
    stream = encode(picture(64, 64), qtables=[[16] + [300] * 63] * 2)
    assert any(s[1] == DQT and s[4] >> 4 for s in files.split(stream)[0])
    assert_array_equal(read_one(reader, tmp_path, stream, (64, 64, 3)), decode(stream))


def test_fill_bytes_comments_and_trailing_bytes(reader, tmp_path):
    stream = encode(picture(64, 64), comment=b"\xff\xda\xff\xd9", restart_marker_rows=1)
    segments, scan = files.split(stream)
    scan = scan.replace(b"\xff\xd1", b"\xff\xff\xff\xd1").replace(b"\xff\xd9", b"\xff\xff\xd9")
    padded = b"\xff\xd8" + b"\xff\xff".join(segments) + scan + b"\0\0\xff\xd0junk"
    assert_array_equal(read_one(reader, tmp_path, padded, (64, 64, 3)), decode(stream))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("last_rows", [5, 16])
def test_strips(reader, tmp_path, sampling, last_rows):
    """The last strip's frame is as high as the rows left, or as high as the others."""
    pixels = picture(48 + last_rows, 333)
    streams = [encode(pixels[y : y + 16], subsampling=sampling) for y in range(0, 53, 16)]
    path = files.write_tiff(tmp_path / "strips.tif", streams, (53, 333, 3), 16)
    expected = np.vstack([decode(stream) for stream in streams])[:53]
    assert_array_equal(reader.host(reader.open(path)[0]), expected)


def test_edge_tiles_whose_frames_are_cropped(reader, tmp_path):
    pixels = picture(50, 75)
    streams = [encode(pixels[y : y + 32, x : x + 32]) for y in (0, 32) for x in (0, 32, 64)]
    path = files.write_tiff(tmp_path / "cropped.tif", streams, pixels.shape, (32, 32))
    expected = files.paste([decode(stream) for stream in streams], pixels.shape)
    assert_array_equal(reader.host(reader.open(path)[0]), expected)


def test_separate_planes(reader, tmp_path):
    path = tmp_path / "planar.tif"
    pixels = picture(70, 90).transpose(2, 0, 1)
    options = {"photometric": "rgb", "planarconfig": "separate", "tile": (32, 32)}
    tifffile.imwrite(path, pixels, compression="jpeg", **options)
    assert_array_equal(reader.host(reader.open(path)[0]), tifffile.imread(path))


@pytest.mark.parametrize(
    ("stored", "strip", "ids", "photometric"),
    [
        pytest.param("rgb", APP14, b"\0\1\2", RGB, id="aperio: only the container says RGB"),
        pytest.param("rgb", APP14, b"\1\2\3", RGB, id="likewise, with JFIF's ids"),
        pytest.param("rgb", APP14, b"RGB", YCBCR, id="ids overrule the container"),
        pytest.param("rgb", None, b"\1\2\3", YCBCR, id="Adobe overrules the container"),
        pytest.param("4:4:4", None, b"\1\2\3", RGB, id="JFIF overrules the container"),
        pytest.param("4:2:0", APP0, b"\1\2\3", RGB, id="subsampling overrules the container"),
        pytest.param("4:4:4", APP0, b"\0\1\2", YCBCR, id="only the container says YCbCr"),
    ],
)
def test_the_stream_wins_over_its_container(reader, tmp_path, stored, strip, ids, photometric):
    pixels = np.full((32, 32, 3), (200, 120, 160), np.uint8)
    options = {"keep_rgb": True} if stored == "rgb" else {"subsampling": stored}
    stream = encode(pixels, quality=100, **options)
    bare = files.with_component_ids(files.without(stream, strip), ids)
    wrong_subsampling = {530: [1, 1] if stored == "4:2:0" else [2, 2]}
    found = read_one(
        reader, tmp_path, bare, pixels.shape, photometric=photometric, tags=wrong_subsampling
    )
    assert_array_equal(found, decode(stream))
    assert abs(found - pixels.astype(int)).max() <= 1


RARE = {
    "progressive": lambda pixels: encode(pixels, progressive=True),
    "4:1:1": lambda pixels: imagecodecs.jpeg8_encode(pixels, subsampling="411"),
    "4:4:0": lambda pixels: imagecodecs.jpeg8_encode(pixels, subsampling="440"),
    "standard tables left out": lambda pixels: files.without(encode(pixels), DHT),
    "fill bytes before data": lambda pixels: encode(pixels).replace(b"\xff\0", b"\xff\xff\0"),
    "no end marker": lambda pixels: encode(pixels)[:-2],
    "zeros before the end marker": lambda pixels: encode(pixels)[:-2] + bytes(40) + b"\xff\xd9",
    "zeros for an end marker": lambda pixels: encode(pixels)[:-2] + bytes(40),
}


@pytest.mark.parametrize("kind", RARE)
def test_rare_streams_go_to_the_host(reader, tmp_path, kind):
    shape, tile = (70, 90, 3), (32, 48)
    parts = files.cut(picture(*shape), tile)
    streams = [(RARE[kind] if n % 3 else encode)(part) for n, part in enumerate(parts)]
    expected = files.paste([decode(stream + b"\xff\xd9") for stream in streams], shape)
    path = files.write_tiff(tmp_path / "rare.tif", streams, shape, tile)
    with dask.config.set({"gpuarrays.fallback.codec": "allow"}):
        assert_array_equal(reader.host(reader.open(path)[0][5:, 7:]), expected[5:, 7:])


def test_fill_bytes_before_data_are_left_to_libjpeg(kernels, tmp_path):
    stream = encode(picture(64, 64), quality=95).replace(b"\xff\0", b"\xff\xff\0")
    with pytest.raises(FallbackError, match="unexpected marker"):
        read_one(kernels, tmp_path, stream, (64, 64, 3))


def test_lossless_jpeg(reader, tmp_path):
    pixels = picture(32, 32)
    stream = imagecodecs.jpeg8_encode(pixels, lossless=True, colorspace="rgb", outcolorspace="rgb")
    with dask.config.set({"gpuarrays.fallback.codec": "allow"}):
        assert_array_equal(
            read_one(reader, tmp_path, stream, pixels.shape, photometric=RGB), pixels
        )


def test_twelve_bit_jpeg(reader, tmp_path):
    path = tmp_path / "12.tif"
    pixels = picture(70, 90, 1).astype(np.uint16) * 16
    tifffile.imwrite(path, pixels, tile=(32, 32), compression="jpeg", bitspersample=12)
    with dask.config.set({"gpuarrays.fallback.codec": "allow"}):
        assert_array_equal(reader.host(reader.open(path)[0]), tifffile.imread(path))


def test_a_host_decode_can_be_seen_or_forbidden(kernels, tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "progressive.tif", progressive=True)
    with pytest.raises(FallbackError, match=r"level 0 of .*progressive.tif.*not baseline"):
        kernels.open(path)[0].compute()
    warn = dask.config.set({"gpuarrays.fallback.codec": "warn"})
    with warn, pytest.warns(FallbackWarning, match="not baseline"):
        kernels.open(path).read_region((0, 0), (1, 1))


def test_a_filled_tile_is_no_host_decode_and_hides_none(kernels, tmp_path):
    def change(streams):
        streams[0] = bytes(len(streams[0]))
        streams[1] = encode(picture(64, 64), progressive=True)

    path, _ = files.jpeg_tiff(tmp_path / "a.tif", change=change)
    slide = kernels.open(path, on_error="fill")
    with pytest.warns(CorruptTileWarning):
        assert (kernels.host(slide.read_patches([(0, 0)], (64, 64))) == 255).all()
    with pytest.warns(CorruptTileWarning), pytest.raises(FallbackError, match="not baseline"):
        slide.read_region((0, 0), (128, 64))


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_each_page_has_its_own_tables(reader, tmp_path, mode):
    path = tmp_path / "pages.tif"
    with TiffImagePlugin.AppendingTiffWriter(path, new=True) as file:
        for quality in (95, 30, 60):
            page = Image.fromarray(picture(64, 80)).convert(mode)
            page.save(file, "TIFF", compression="jpeg", quality=quality)
            file.newFrame()
    expected = [np.asarray(page) for page in ImageSequence.Iterator(Image.open(path))]
    with dask.config.set({"gpuarrays.fallback.codec": "raise" if mode == "L" else "allow"}):
        assert_array_equal(reader.host(reader.open(path)[0]), expected)
        assert_array_equal(reader.host(reader.open(path)[0][1:]), expected[1:])
