"""JPEG 2000 tiles equal OpenJPEG's pixels bit for bit, lossy ones too, on every route."""

from functools import partial
from pathlib import Path

import dask
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pydicom import uid

import gpuarrays as ga
from gpuarrays.codecs.jpeg2000 import device
from gpuarrays.errors import CorruptTileError, CorruptTileWarning, FallbackError, FallbackWarning
from tests.support import dicoms, files, jpeg2000s, mutate_jpeg2000, sanitised
from tests.support.jpeg2000s import (
    APERIO,
    COD,
    PROGRESSIONS,
    QCD,
    SAMPLINGS,
    by_command,
    by_pillow,
    decode,
    encode,
    picture,
    write_tiff,
)

pytestmark = pytest.mark.usefixtures("no_help_from_the_host")


def read_one(reader, folder, stream, like, **options):
    path = write_tiff(folder, [stream], like.shape, like.shape[:2], like.dtype, **options)
    return reader.host(reader.open(path)[0])


def check(reader, folder, stream):
    expected = decode(stream)
    assert_array_equal(read_one(reader, folder, stream, expected), expected, strict=True)


shapes = st.tuples(st.integers(1, 150), st.integers(1, 150))
depths = st.sampled_from([("u1", 8), ("u1", 5), ("i1", 8), ("u2", 16), ("u2", 12), ("i2", 16)])
seeds = st.integers(0, 99)


@pytest.mark.slow
@settings(max_examples=60)
@given(shapes, st.sampled_from([1, 3]), depths, st.booleans(), seeds)
def test_lossless_streams_keep_their_pixels(reader, tmp_path, shape, samples, depth, mct, seed):
    pixels = picture(*shape, samples, *depth, seed)
    stream = encode(pixels, bitspersample=depth[1], reversible=True, mct=mct)
    assume((decode(stream) == pixels).all())  # The next test has a stream that is not lossless.
    assert_array_equal(read_one(reader, tmp_path, stream, pixels), pixels, strict=True)


def test_a_stream_that_overflowed_its_guard_bits_goes_to_the_host(kernels, tmp_path):
    """OpenJPEG's encoder has two, which these saturated colours outgrow."""
    pixels = picture(128, 132, seed=44)
    stream = encode(pixels, reversible=True)
    with pytest.raises(FallbackError, match="packets do not match"):
        check(kernels, tmp_path, stream)
    with dask.config.set({"gpuarrays.fallback.codec": "allow"}):
        check(kernels, tmp_path, stream)
    roomy = by_command(pixels, "-n 5 -mct 1 -GuardBits 3")
    assert_array_equal(read_one(kernels, tmp_path, roomy, pixels), pixels, strict=True)


@settings(max_examples=80)
@given(
    shape=shapes,
    samples=st.sampled_from([1, 3, 3]),
    depth=depths,
    options=st.fixed_dictionaries(
        {
            "level": st.sampled_from([10, 25, 40, 60, 100]),
            "reversible": st.booleans(),
            "mct": st.booleans(),
            "codecformat": st.sampled_from(["j2k", "jp2"]),
        }
    ),
    seed=seeds,
)
def test_lossy_streams(kernels, tmp_path, shape, samples, depth, options, seed):
    pixels = picture(*shape, samples, *depth, seed)
    check(kernels, tmp_path, encode(pixels, bitspersample=depth[1], **options))


layouts = st.fixed_dictionaries(
    {
        "progression": st.sampled_from(PROGRESSIONS),
        "quality_layers": st.sampled_from([[0], [20], [40, 10, 0], [*range(60, 2, -3)]]),
        "precinct_size": st.sampled_from([None, (64, 64), (32, 128), (128, 32)]),
        "codeblock_size": st.sampled_from([(64, 64), (32, 32), (16, 16), (8, 64), (64, 8)]),
        "num_resolutions": st.integers(1, 4),
        "irreversible": st.booleans(),
        "mct": st.integers(0, 1),
        "plt": st.booleans(),
    }
)


@settings(max_examples=120)
@given(st.tuples(st.integers(8, 130), st.integers(8, 130)), layouts, seeds)
def test_layers_precincts_and_progressions(kernels, tmp_path, shape, layout, seed):
    check(kernels, tmp_path, by_pillow(picture(*shape, seed=seed), **layout))


@pytest.mark.parametrize("irreversible", [False, True])
def test_the_smallest_blocks_and_precincts(kernels, tmp_path, irreversible):
    options = {"codeblock_size": (4, 4), "precinct_size": (8, 8), "num_resolutions": 3}
    check(kernels, tmp_path, by_pillow(picture(23, 21), irreversible=irreversible, **options))


def _make_one_tile(header, shape):
    size = b"".join(n.to_bytes(4) for n in (*shape[::-1], 0, 0)) * 2
    header[jpeg2000s.SIZ] = b"\0\0" + size + header[jpeg2000s.SIZ][34:]


@pytest.mark.parametrize("reversible", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (3, 5), (2, 70), (70, 3)])
def test_more_levels_than_the_size_needs(kernels, tmp_path, shape, reversible):
    """No encoder writes these, so the packets of a small stream get empty ones after them."""
    for levels in (1, 3, 10):
        low = tuple(-(-n >> levels) for n in shape)
        stream = encode(picture(*low, 1, seed=levels), reversible=reversible, resolutions=1)
        header, packets = jpeg2000s.split(stream)
        _make_one_tile(header, shape)
        header[COD] = header[COD][:5] + bytes([levels]) + header[COD][6:]
        header[QCD] += header[QCD][1:] * 3 * levels
        check(kernels, tmp_path, jpeg2000s.join(header.items(), packets + bytes(levels)))


@pytest.mark.parametrize("irreversible", [False, True])
@pytest.mark.parametrize("shape", [(1, 70), (70, 1), (2, 33), (33, 3)])
def test_thin_streams_with_detail(kernels, tmp_path, shape, irreversible):
    """Encoders give so many levels only to the last tile of a larger image."""
    tile = tuple(64 if n < 4 else n for n in shape)
    whole = picture(*(n + 64 if n < 4 else n for n in shape))
    stream = by_pillow(whole, tile_size=tile[::-1], irreversible=irreversible, num_resolutions=4)
    header, _ = jpeg2000s.split(stream)
    _make_one_tile(header, shape)
    packets = stream[stream.index(b"\xff\x90\0\x0a\0\1") + 14 : -2]
    check(kernels, tmp_path, jpeg2000s.join(header.items(), packets))


@pytest.mark.parametrize("reversible", [False, True])
@pytest.mark.parametrize("content", ["flat", "grey", "noise", "checks"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_large_tiles_of_extreme_content(kernels, tmp_path, reversible, content, dtype):
    shape, top = (260, 330, 3), np.iinfo(dtype).max
    pixels = {
        "flat": np.full(shape, (top, 0, 7)),
        "grey": np.full(shape, top // 2 + 1),  # No code-block has a pass.
        "noise": np.random.default_rng(0).choice([0, top], shape),
        "checks": np.indices(shape).sum(axis=0) % 2 * top,
    }[content].astype(dtype)
    check(kernels, tmp_path, encode(pixels, reversible=reversible, level=0 if reversible else 90))


coders = st.builds(
    partial,
    st.just(encode),
    level=st.sampled_from([0, 30, 50]),
    reversible=st.booleans(),
    resolutions=st.integers(1, 4),
)


@settings(max_examples=60)
@given(shapes, st.sampled_from([*SAMPLINGS]), st.sampled_from(["u1", "u2"]), st.data())
def test_subsampled_components_in_their_own_ways(reader, tmp_path, shape, sampling, dtype, data):
    encoders = [data.draw(coders) for _ in range(3)]
    check(reader, tmp_path, jpeg2000s.of_components(picture(*shape, 3, dtype), sampling, encoders))


@pytest.mark.parametrize("progression", PROGRESSIONS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_subsampled_precincts_in_each_progression(kernels, tmp_path, progression, sampling):
    flags = f"-I -n 4 -r 30,8,3 -c [32,64],[32,16],[8,8] -b 16,16 -p {progression}"
    check(kernels, tmp_path, by_command(picture(100, 140), flags, sampling))


@pytest.mark.parametrize(
    "flags", ["-SOP", "-EPH", "-SOP -EPH -PLT", "-TP R -TLM -PLT", "-TP L", "-TP C -p CPRL"]
)
def test_markers_and_tile_parts(kernels, tmp_path, flags):
    check(kernels, tmp_path, by_command(picture(70, 90), f"-n 3 -r 20,5,1 {flags}"))


def test_steps_derived_from_one(kernels, tmp_path):
    header, packets = jpeg2000s.split(by_pillow(picture(64, 64), irreversible=True))
    guard_bits = 5  # So that each subband still has as many planes as its blocks use.
    header[QCD] = bytes([guard_bits << 5 | 1]) + header[QCD][1:3]
    check(kernels, tmp_path, jpeg2000s.join(header.items(), packets))


@pytest.mark.parametrize("padding", [b"", b"\0"])
@pytest.mark.parametrize("length", [None, 0])
def test_padding_and_a_part_of_no_stated_length(reader, tmp_path, padding, length):
    header, packets = jpeg2000s.split(encode(picture(40, 50)))
    check(reader, tmp_path, jpeg2000s.join(header.items(), packets, length=length) + padding)


def test_a_padded_jp2_file(reader, tmp_path):
    check(reader, tmp_path, encode(picture(40, 50), codecformat="jp2") + bytes(7))


@pytest.mark.parametrize("how", ["defaults", "exceptions"])
def test_a_tile_part_overrules_the_main_header(kernels, tmp_path, how):
    pixels = picture(40, 50)
    stream = by_pillow(pixels, irreversible=True, num_resolutions=3, codeblock_size=(16, 16))
    (own, packets), (other, _) = jpeg2000s.split(stream), jpeg2000s.split(by_pillow(pixels))
    in_part = [(COD, own[COD]), (QCD, own[QCD])]
    if how == "exceptions":
        in_part = [(jpeg2000s.COC, bytes([c, 0]) + own[COD][5:]) for c in range(3)]
        in_part += [(jpeg2000s.QCC, bytes([c]) + own[QCD]) for c in range(3)]
    overruled = jpeg2000s.join(other.items(), packets, in_part=in_part)
    assert_array_equal(read_one(kernels, tmp_path, overruled, pixels), decode(stream))


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(layouts, min_size=12, max_size=12), st.booleans())
def test_every_tile_may_differ(reader, tmp_path, each, cropped):
    shape, (height, width) = (100, 130, 3), (40, 36)
    pixels = picture(*shape)
    parts = files.cut(pixels, (height, width))
    if cropped:
        corners = [(y, x) for y in range(0, 100, height) for x in range(0, 130, width)]
        parts = [pixels[y : y + height, x : x + width] for y, x in corners]
    streams = [by_pillow(part, **layout) for part, layout in zip(parts, each, strict=True)]
    expected = files.paste([*map(decode, streams)], shape)
    slide = reader.open(write_tiff(tmp_path, streams, shape, (height, width)))
    assert_array_equal(reader.host(slide[0]), expected)
    assert_array_equal(reader.host(slide.read_region((31, 17), (70, 55))), expected[17:72, 31:101])
    corners = [(-5, 3), (100, 80), (30, 30)]
    patches = reader.host(slide.read_patches(corners, (45, 33)))
    assert_array_equal(patches, files.patches_of(expected, corners, (45, 33), 255))


@pytest.mark.parametrize(("warps", "room"), [(1, 1), (3, 1 << 20), (40, 100_000)])
def test_however_the_work_is_shared(kernels, tmp_path, monkeypatch, warps, room):
    """As in a large batch: warps are full, threads take many blocks, and tiles go in turns."""
    monkeypatch.setattr(device, "_BUSY_WARPS", warps)
    monkeypatch.setattr(device, "_LEAST_SCRATCH", room)
    shape, tile = (200, 300, 3), (64, 48)
    streams = [encode(part, level=35) for part in files.cut(picture(*shape), tile)]
    found = kernels.host(kernels.open(write_tiff(tmp_path, streams, shape, tile))[0])
    assert_array_equal(found, files.paste([*map(decode, streams)], shape))


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("layout", [{"tile": (32, 48)}, {"rowsperstrip": 17}])
@pytest.mark.parametrize("code", [33003, 33004, 33005, 34712])
def test_files_that_tifffile_writes(reader, tmp_path, planar, layout, code):
    pixels = picture(70, 100, 3, "u2")
    pixels = pixels if planar == "contig" else np.moveaxis(pixels, 2, 0)
    options = {"compression": code, "photometric": "rgb", "planarconfig": planar}
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **options, **layout)
    assert_array_equal(reader.host(reader.open(path)[0]), tifffile.imread(path), strict=True)


def test_narrow_samples_in_a_wider_type(reader, tmp_path):
    pixels = picture(20, 30, 1, "i1")
    wide = pixels.astype("i2")
    assert_array_equal(read_one(reader, tmp_path, encode(pixels), wide), wide, strict=True)


def test_aperios_ycbcr_is_converted_as_jpegs_is(reader, tmp_path):
    stored = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
    stream = encode(stored, mct=False)
    found = read_one(reader, tmp_path, stream, stored, code=33003, tags={270: APERIO})
    y, cb, cr = np.moveaxis(stored - np.array([0.0, 128, 128]), 2, 0)
    exact = np.dstack((y + 1.402 * cr, y - 0.344136 * cb - 0.714136 * cr, y + 1.772 * cb))
    assert abs(found - exact.clip(0, 255)).max() < 0.502
    path = write_tiff(tmp_path, [stream], stored.shape, (128, 128), code=33003, tags={270: APERIO})
    assert_array_equal(found, ga.open(path, device="cpu")[0].compute())


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("decoy", ["comment", "main header"])
def test_the_colour_transform_is_read_from_its_own_segment(reader, tmp_path, transform, decoy):
    pixels, options = picture(40, 50), {"code": 33003, "tags": {270: APERIO}}
    stream = encode(pixels, mct=transform)
    header, packets = jpeg2000s.split(stream)
    opposite = header[COD][:4] + bytes([not transform]) + header[COD][5:]
    size, *others = header.items()
    if decoy == "comment":
        comment = (jpeg2000s.COM, b"\0\0" + jpeg2000s.segment(COD, opposite))
        tricky = jpeg2000s.join([size, comment, *others], packets)
    else:
        main = header | {COD: opposite}
        tricky = jpeg2000s.join(main.items(), packets, in_part=[(COD, header[COD])])
    found, expected = (read_one(reader, tmp_path, s, pixels, **options) for s in (tricky, stream))
    assert_array_equal(found, expected)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_ycbcr_in_a_plain_tiff_becomes_rgb(reader, tmp_path, sampling):
    stored = np.full((32, 32, 3), (148, 135, 165), np.uint8)
    streams = [jpeg2000s.of_components(stored, sampling, [encode] * 3), b""]
    tags = {262: [files.YCBCR], 530: [*SAMPLINGS[sampling]]}
    slide = reader.open(write_tiff(tmp_path, streams, (32, 64, 3), (32, 32), tags=tags))
    assert slide.channel_names == ("red", "green", "blue")
    found = reader.host(slide[0])
    assert abs(found[:, :32] - np.array([200, 120, 160])).max() <= 1
    assert (found[:, 32:] == 255).all()


@pytest.mark.parametrize("how", ["subsampled", "transform", "sycc", "srgb"])
def test_a_stream_that_tells_its_colours_is_converted_once(reader, tmp_path, how):
    pixels = picture(40, 50)
    stream = {
        "subsampled": jpeg2000s.of_components(pixels, "4:2:2", [encode] * 3),
        "transform": encode(pixels, mct=True),
        "sycc": encode(
            pixels, codecformat="jp2", colorspace=imagecodecs.JPEG2K.CLRSPC.SYCC, mct=False
        ),
        "srgb": encode(pixels, codecformat="jp2", mct=False),
    }[how]
    tags = {270: APERIO} | ({530: [2, 1]} if how == "subsampled" else {})
    found = read_one(reader, tmp_path, stream, pixels, code=33003, tags=tags)
    assert_array_equal(found, decode(stream))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_dicom_frames(reader, tmp_path, dtype):
    pixels = picture(70, 100, 3 if dtype == "u1" else 1, dtype)
    path = dicoms.write(tmp_path / "a.dcm", pixels, syntax=uid.JPEG2000Lossless)
    assert_array_equal(reader.host(reader.open(path)[0]), pixels, strict=True)


@pytest.mark.parametrize(
    "name", ["JPEG2000", "MR_small_jp2klossless", "examples_jpeg2k", "SC_rgb_gdcm_KY"]
)
def test_streams_of_other_encoders(kernels, tmp_path, name):
    path = Path(pydicom.__file__).parent / f"data/test_files/{name}.dcm"
    frames = pydicom.encaps.generate_frames(pydicom.dcmread(path).PixelData, number_of_frames=1)
    check(kernels, tmp_path, next(frames))


@pytest.mark.slow
def test_the_real_slide(kernels, public_data):
    path = public_data / "slides/svs/tcga-j2k-33005.svs"
    slide = kernels.open(path)
    assert len(slide) == 2
    for number, level in enumerate(slide):
        assert_array_equal(kernels.host(level), tifffile.imread(path, level=number))


RARE = {
    "tiles of its own": (lambda p: by_pillow(p, tile_size=(32, 32)), "tiling is rare"),
    "an offset": (lambda p: by_command(p, "-d 3,5"), "offset"),
    "wide blocks": (lambda p: by_pillow(p, codeblock_size=(128, 32)), "rare option"),
    "very many blocks": (lambda p: by_pillow(p, codeblock_size=(4, 4)), "rare option"),
    "high throughput": (lambda p: bytes(imagecodecs.htj2k_encode(p)), "rare option"),
    "a region": (lambda p: by_command(p, "-ROI c=0,U=3"), "rare option"),
    "changes of order": (lambda p: by_command(p, "-POC T1=0,0,1,6,3,CPRL"), "rare option"),
} | {
    f"mode {mode}": (lambda p, mode=mode: by_command(p, f"-M {mode}"), "rare option")
    for mode in (1, 2, 4, 8, 32)
}


@pytest.mark.parametrize("kind", RARE)
def test_other_streams_go_to_the_host_visibly(kernels, tmp_path, kind):
    compress, reason = RARE[kind]
    streams = [encode(picture(64, 64)), compress(picture(64, 64, seed=1))]
    level = kernels.open(write_tiff(tmp_path, streams, (128, 64, 3), (64, 64)))[0]
    with pytest.raises(FallbackError, match=reason):
        level.compute()
    with dask.config.set({"gpuarrays.fallback.codec": "warn"}), pytest.warns(FallbackWarning):
        assert_array_equal(kernels.host(level), np.vstack([*map(decode, streams)]))


@pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.JPEGBaseline8Bit])
def test_fragmented_frames_go_to_the_host_visibly(kernels, tmp_path, syntax):
    path = dicoms.write(tmp_path / "a.dcm", picture(70, 90), syntax=syntax, fragments=2)
    with pytest.raises(FallbackError, match=r"this kind of jpeg(2000)? has no GPU decoder"):
        kernels.open(path)[0].compute()


def test_very_many_layers_of_very_many_blocks_go_to_the_host(kernels, tmp_path):
    options = {"codeblock_size": (16, 16), "quality_layers": [*range(100, 0, -1)]}
    with pytest.raises(FallbackError, match="rare option"):
        check(kernels, tmp_path, by_pillow(np.zeros((512, 512, 3), np.uint8), **options))


def test_huge_tiles_go_to_the_host_visibly(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_MOST_PIXELS", 1000)
    with pytest.raises(FallbackError, match="over 1,000 pixels"):
        check(kernels, tmp_path, encode(picture(40, 40)))


def _with_length(stream, more):
    header, packets = jpeg2000s.split(stream)
    return jpeg2000s.join(header.items(), packets[:more])


def _transform_of_unequal_levels(_):
    encoders = [partial(encode, resolutions=count) for count in (3, 2, 2)]
    stream = bytearray(jpeg2000s.of_components(picture(64, 64), "4:4:4", encoders))
    stream[stream.index(b"\xff\x52") + 8] = 1
    return bytes(stream)


DAMAGE = {
    "unequal levels": (_transform_of_unequal_levels, "packets are damaged"),
    "cut in the header": (lambda stream: stream[:30], "header breaks off"),
    "cut in the packets": (lambda stream: stream[:-200], "stream breaks off"),
    "short packets": (lambda stream: _with_length(stream, -200), "packets are damaged"),
    "no steps": (lambda stream: stream.replace(b"\xff\x5c", b"\xff\x64", 1), "header is damaged"),
    "zeros": (lambda stream: bytes(len(stream)), "holds no JPEG 2000 stream"),
    "too small": (lambda _: encode(picture(20, 64)), "decodes to 64 x 20 x 3 values"),
    "too large": (lambda _: encode(picture(64, 200)), "holds 200 x 64 x 3 values"),
    "grey": (lambda _: encode(picture(64, 64, 1)), "decodes to 64 x 64 x 1 values"),
    "too deep": (lambda _: encode(picture(64, 64, 3, "u2")), "samples are uint16"),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_tile_is_named_and_spoils_only_itself(reader, tmp_path, fault):
    spoil, reason = DAMAGE[fault]
    pixels = picture(64, 192)
    streams = [*map(encode, files.cut(pixels, (64, 64)))]
    streams[1] = spoil(streams[1])
    path = write_tiff(tmp_path, streams, pixels.shape, (64, 64))
    with pytest.raises(CorruptTileError, match=rf"{path.name}.*tile 1 .*{reason}"):
        reader.open(path)[0].compute()
    pixels[:, 64:128] = 255
    with pytest.warns(CorruptTileWarning):
        assert_array_equal(reader.host(reader.open(path, on_error="fill")[0]), pixels)


@pytest.mark.gpu
def test_mutated_streams_on_the_gpu(tmp_path):
    with dask.config.set({"gpuarrays.fallback.codec": "allow"}):
        assert mutate_jpeg2000.run(tmp_path, rounds=40)


@pytest.mark.slow
def test_mutated_streams_under_the_sanitisers():
    assert "reported" in sanitised.run("tests.support.mutate_jpeg2000", 20)
