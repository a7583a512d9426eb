import pickle
import shutil
import struct
import tracemalloc
from functools import partial
from pathlib import Path

import fsspec
import imagecodecs
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_array_equal
from pydicom import uid
from pydicom.pixels import convert_color_space

import gpuarrays as ga
from gpuarrays import formats
from gpuarrays.errors import (
    ArgumentError,
    CorruptTileError,
    CorruptTileWarning,
    FileChangedError,
    FormatError,
    GPUArraysError,
    MissingLibraryError,
    OpenError,
    OpenPermissionError,
    TruncatedFileWarning,
)
from gpuarrays.formats import dicom
from gpuarrays.model import Channel, Jpeg, Raw
from gpuarrays.storage.folder import LocalFiles
from gpuarrays.storage.location import files_round, key_of
from tests.support import dicoms
from tests.support.dicoms import (
    JPEG,
    LOSSLESS,
    NATIVE,
    TILE,
    corners,
    item,
    optical_paths,
    patch,
    shared,
    tag,
    through_jpeg,
    write,
    write_frames,
    write_sparse,
)
from tests.support.files import APP14, cut, digest, encode, paste, picture, public_files, without

RGB = picture(70, 130)
GREY = picture(70, 130, 1)
OTHER_SERIES = f"{dicoms.SERIES}0"
PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slide.dcm"


def read(path, level=0, **options):
    return ga.open(path, device="cpu", **options)[level].compute()


def encoding_of(path):
    return formats.read_layout(files_round(key_of(path)), 0).levels[0].as_stored.encoding


def layout_of(path, series=None):
    return formats.read_layout(files_round(key_of(path)), series)


def noise(shape, dtype):
    values = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, shape)
    return values.astype(dtype)


def by_pydicom(path, shape):
    return paste(list(pydicom.dcmread(path).pixel_array), shape)


def by_openslide(path, level=0):
    with pytest.importorskip("openslide").OpenSlide(path) as slide:
        rgba = np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))
    return np.where(rgba[..., 3:], rgba[..., :3], 255)


def write_series(folder, **options):
    """Three levels and three photographs, under names that are in no useful order."""
    pictures = {"c": picture(140, 260), "a": RGB, "e": picture(35, 65)}
    for name, pixels in pictures.items():
        write(folder / f"{name}.dcm", pixels, syntax=JPEG, **options)
    for seed, flavour in enumerate(("LABEL", "OVERVIEW", "THUMBNAIL")):
        pixels = picture(20, 30, seed=seed)
        write_frames(folder / f"{flavour}.dcm", [pixels], pixels.shape, flavour=flavour, **options)
    return [through_jpeg(pixels) for pixels in pictures.values()]


def test_public_files_match_the_manifest(reader, public_data):
    for path, entry in public_files(public_data, "dicom"):
        slide = reader.open(path)
        assert [digest(reader.host(x)) for x in slide] == [x["sha256"] for x in entry["levels"]]
        assert slide.mpp == pytest.approx(entry["mpp"])
        assert (slide.axes, slide.channel_names) == ("yxc", ("red", "green", "blue"))


@pytest.mark.parametrize(
    "name",
    [
        "CT_small",
        "ExplVR_BigEnd",
        "693_J2KI",
        "J2K_pixelrep_mismatch",
        "MR_small_RLE",
        "MR_small_padded",
        "SC_jpeg_no_color_transform",
        "SC_rgb_rle_32bit_2frame",
        "SC_rgb_small_odd_big_endian",
        "SC_ybr_full_422_uncompressed",
        "examples_ybr_color",
        "examples_overlay",
        "rtdose_expb",
    ],
)
def test_plain_images_of_other_writers_equal_pydicom(name):
    path = PYDICOM_FILES / f"{name}.dcm"
    assert_array_equal(read(path), pydicom.dcmread(path).pixel_array)


@pytest.mark.parametrize("syntax", NATIVE)
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "f4", "f8"])
def test_native_samples(reader, path, syntax, dtype):
    pixels = noise(GREY.shape, dtype)
    slide = reader.open(write(path, pixels, syntax=syntax))
    assert_array_equal(reader.host(slide[0]), pixels, strict=True)
    assert slide.axes == "yx"
    assert isinstance(encoding_of(path), Raw)


@pytest.mark.parametrize("planar", [0, 1])
def test_native_colour(reader, path, planar):
    slide = reader.open(write(path, RGB, PlanarConfiguration=planar))
    assert_array_equal(by_pydicom(path, RGB.shape), RGB)
    assert_array_equal(reader.host(slide[0]), RGB)
    assert_array_equal(reader.host(slide[0][30:50, 40:100, 1:]), RGB[30:50, 40:100, 1:])
    assert isinstance(encoding_of(path), Raw)


@pytest.mark.parametrize(
    "options",
    [{}, {"PlanarConfiguration": 1}]
    + [{"syntax": each} for each in (uid.RLELossless, uid.JPEGLSLossless, uid.JPEGLosslessSV1)],
)
def test_ybr_becomes_rgb(path, options):
    write(path, RGB, PhotometricInterpretation="YBR_FULL", **options)
    assert_array_equal(read(path), convert_color_space(RGB, "YBR_FULL", "RGB"))


@pytest.mark.parametrize("syntax", [NATIVE[0], uid.JPEGLSLossless])
def test_signed_samples_of_12_bits_get_their_sign(path, syntax):
    pixels = noise(GREY.shape, "i2") >> 4
    write(path, pixels.view("u2") & 0xFFF, syntax=syntax, BitsStored=12, PixelRepresentation=1)
    assert_array_equal(read(path), pixels, strict=True)


@pytest.mark.parametrize("table", ["basic", "extended", "empty"])
def test_jpeg_goes_to_the_readers_own_decoders(reader, path, table):
    slide = reader.open(write(path, RGB, syntax=JPEG, table=table))
    assert_array_equal(reader.host(slide[0]), through_jpeg(RGB))
    assert isinstance(encoding_of(path), Jpeg)


@pytest.mark.parametrize("table", ["basic", "empty"])
@pytest.mark.parametrize("syntax", [JPEG, uid.JPEG2000Lossless])
def test_frames_of_several_fragments(reader, path, table, syntax):
    slide = reader.open(write(path, RGB, syntax=syntax, table=table, fragments=3))
    assert_array_equal(reader.host(slide[0]), through_jpeg(RGB) if syntax == JPEG else RGB)


def test_an_offset_table_that_is_wrong_is_passed_over(path):
    offsets = pydicom.dcmread(write(path, RGB, syntax=JPEG)).PixelData[8:44]
    for wrong in (bytes(36), (np.frombuffer(offsets, "<u4") - 8 * np.arange(9, dtype="u4")).data):
        patch(copy := shutil.copy(path, path.with_name("copy")), offsets, bytes(wrong))
        assert_array_equal(read(copy), through_jpeg(RGB))


@pytest.mark.parametrize("fragments", [1, 2])
def test_the_stream_says_which_colours_it_has_and_else_the_header(reader, tmp_path, fragments):
    def unmarked(frame):
        stream = without(encode(frame, keep_rgb=True), APP14)
        return stream.replace(b"R\x11\0G\x11\0B", b"\0\x11\0\1\x11\0\2", 1).replace(
            b"\3R\0G\0B", b"\3\0\0\1\0\2", 1
        )

    cases = [
        ("RGB", unmarked, {"keep_rgb": True}),
        ("RGB", partial(encode, subsampling=0), {"subsampling": 0}),
        ("YBR_FULL_422", partial(encode, keep_rgb=True), {"keep_rgb": True}),
    ]
    for n, (name, compress, options) in enumerate(cases):
        attributes = {"PhotometricInterpretation": name, "SeriesInstanceUID": f"1.{n}"}
        path = tmp_path / f"{n}.dcm"
        write(path, RGB, syntax=JPEG, compress=compress, fragments=fragments, **attributes)
        assert_array_equal(reader.host(reader.open(path)[0]), through_jpeg(RGB, **options))


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("pixels", [RGB, GREY, noise(GREY.shape, "u2")], ids=["rgb", "u1", "u2"])
def test_lossless_codecs(path, syntax, pixels):
    assert_array_equal(read(write(path, pixels, syntax=syntax)), pixels, strict=True)


@pytest.mark.parametrize(("name", "transform"), [("YBR_ICT", 1), ("YBR_ICT", 0), ("YBR_FULL", 0)])
def test_jpeg_2000_is_converted_to_rgb_once(path, name, transform):
    pixels = RGB if transform else convert_color_space(RGB, "RGB", "YBR_FULL")
    compress = partial(LOSSLESS[uid.JPEG2000Lossless], mct=transform)
    write(path, pixels, syntax=uid.JPEG2000, compress=compress, PhotometricInterpretation=name)
    assert np.abs(read(path).astype(int) - RGB).max() <= 1


@pytest.mark.parametrize("syntax", [JPEG, *LOSSLESS])
@pytest.mark.parametrize("fault", ["short", "large"])
def test_a_bad_frame_spoils_only_itself(path, syntax, fault):
    frames, compress = cut(RGB, TILE), LOSSLESS.get(syntax, encode)
    streams = [*map(compress, frames)]
    large = fault == "large" and syntax != dicoms.ENCAPSULATED_RAW
    streams[4] = compress(np.zeros((400, 400, 3), "u1")) if large else streams[4][:-150]
    write(path, RGB, syntax=syntax, compress=lambda _: streams.pop(0))
    with pytest.raises(CorruptTileError, match=r"tile 4 .*slide\.dcm|slide\.dcm.*tile 4"):
        read(path)
    expected = through_jpeg(RGB) if syntax == JPEG else RGB
    assert_array_equal(ga.open(path, device="cpu")[0][:32].compute(), expected[:32])


@pytest.mark.parametrize(
    ("syntax", "size", "huge"),
    [
        (uid.JPEG2000Lossless, struct.pack(">II", 48, 32), struct.pack(">II", 50_000, 50_000)),
        (uid.JPEGLSLossless, b"\x08\0\x20\0\x30\3", b"\x08\xf0\0\xf0\0\3"),
        (uid.JPEGLosslessSV1, b"\x08\0\x20\0\x30\3", b"\x08\xf0\0\xf0\0\3"),
        (JPEG, b"\x08\0\x20\0\x30\3", b"\x08\xf0\0\xf0\0\3"),
    ],
)
def test_a_stream_that_claims_to_be_huge_costs_no_memory(path, syntax, size, huge):
    patch(write(path, RGB, syntax=syntax, fragments=2), size, huge)
    slide = ga.open(path, device="cpu")
    tracemalloc.start()
    try:
        with pytest.raises(CorruptTileError):
            slide.read_region((0, 0), (9, 9))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("delimited", [False, True])
@pytest.mark.parametrize("syntax", [JPEG, *NATIVE])
def test_sparse_frames_in_any_order_with_white_between(reader, path, syntax, delimited):
    frames, places, kept = cut(RGB, TILE), corners(RGB.shape), [8, 0, 3, 2, 7, 5]
    frames, chosen = [frames[n] for n in kept], [places[n] for n in kept]
    write_sparse(path, frames, chosen, RGB.shape, syntax=syntax, delimited=delimited)
    expected = through_jpeg(RGB) if syntax == JPEG else RGB.copy()
    for top, left in set(places) - set(chosen):
        expected[top : top + TILE[0], left : left + TILE[1]] = 255
    assert_array_equal(reader.host(reader.open(path)[0]), expected)


def test_sparse_frames_equal_openslide(path):
    frames, places = cut(RGB, (32, 32))[:2:-1], corners(RGB.shape, (32, 32))[:2:-1]
    write_sparse(path, frames, places, RGB.shape, syntax=JPEG)
    assert_array_equal(read(path), by_openslide(path))


@pytest.mark.parametrize("delimited", [False, True])
def test_a_list_of_frames_is_read_in_pieces(path, monkeypatch, delimited):
    monkeypatch.setattr("gpuarrays.formats.dicom.header._WINDOW", 61)
    groups = [dicoms.at(*place) for place in corners(GREY.shape)[::-1]]
    for each in groups:  # It follows a delimiter as the pixel data does.
        each.add_new(0x70050010, "LO", "private")
    attributes = {"PerFrameFunctionalGroupsSequence": groups, "DimensionOrganizationType": None}
    write_frames(path, cut(GREY, TILE)[::-1], GREY.shape, delimited=delimited, **attributes)
    assert_array_equal(read(path), GREY)


@pytest.mark.parametrize("syntax", [NATIVE[0], uid.JPEGLSLossless])
def test_frames_off_the_grid_lie_where_they_say(reader, path, syntax):
    places = [(-5, -7), (10, 30), (50, 100), (500, 0)]
    frames = [picture(*TILE, seed=n) for n in range(4)]
    canvas = np.full((600, 300, 3), 255, "u1")
    for (top, left), frame in zip(places, frames, strict=True):
        canvas[top + 10 :, left + 10 :][: TILE[0], : TILE[1]] = frame
    expected = canvas[10:80, 10:140]
    slide = reader.open(write_sparse(path, frames, places, RGB.shape, syntax=syntax), chunks=32)
    assert_array_equal(reader.host(slide[0]), expected)
    assert_array_equal(reader.host(slide[0][11:60, 33:, 1]), expected[11:60, 33:, 1])


@pytest.mark.parametrize("shift", [0, 5])
@pytest.mark.parametrize("fault", ["scan", "samples"])
def test_damage_is_found_on_and_off_the_grid(path, shift, fault):
    stream = encode(RGB[:32, :48])
    stream = stream[:-150] + stream[-2:] if fault == "scan" else encode(GREY[:32, :48])
    options = {"syntax": JPEG, "compress": lambda _: stream, "fragments": 2}
    write_sparse(path, [RGB[:32, :48]], [(shift, shift)], RGB.shape, **options)
    with pytest.raises(CorruptTileError, match=r"slide\.dcm"):
        read(path)
    with pytest.warns(CorruptTileWarning):
        assert (read(path, on_error="fill") == 255).all()


def test_positions_counted_from_zero(path):
    places = [(top - 1, left - 1) for top, left in corners(RGB.shape)]
    assert_array_equal(read(write_sparse(path, cut(RGB, TILE), places, RGB.shape)), RGB)


@pytest.mark.parametrize("planes", [1, 2])
def test_a_focal_plane_may_follow_the_tissue(path, planes):
    stack = noise((planes, *GREY.shape), "u1")
    places = [(y, x, z + y / 7 + x / 9) for z in range(planes) for y, x in corners(GREY.shape)]
    write_sparse(path, [f for plane in stack for f in cut(plane, TILE)], places, GREY.shape)
    assert_array_equal(read(path), stack.squeeze())


STACK = noise((2, 3, *GREY.shape), "u2")


def stack_in_one_file(folder):
    write_frames(
        folder / "all.dcm",
        [frame for plane in STACK.reshape(6, *GREY.shape) for frame in cut(plane, TILE)],
        GREY.shape,
        OpticalPathSequence=optical_paths("1", "2"),
        TotalPixelMatrixFocalPlanes=3,
        SharedFunctionalGroupsSequence=shared(SpacingBetweenSlices=0.0015),
    )


def stack_in_sparse_frames(folder, shift=0):
    planes = list(np.ndindex(2, 3))[::-1]
    frames = [frame for at in planes for frame in cut(STACK[at], TILE)]
    places = [(*yx, 1.5 * z - 1, str(c + 1)) for c, z in planes for yx in corners(GREY.shape)]
    if shift:
        frames, places = [frames[-1], *frames], [(shift, shift, -1, "1"), *places]
    paths = optical_paths("1", "2")
    write_sparse(folder / "all.dcm", frames, places, GREY.shape, OpticalPathSequence=paths)


def stack_in_a_file_for_each_plane(folder):
    for c, z in np.ndindex(2, 3):
        write(
            folder / f"{9 - c}{9 - z}.dcm",
            STACK[c, z],
            OpticalPathSequence=optical_paths(str(c + 1)),
            TotalPixelMatrixOriginSequence=[item(ZOffsetInSlideCoordinateSystem=1.5 * z + c / 4)],
        )


@pytest.mark.parametrize(
    "build",
    [
        stack_in_one_file,
        stack_in_sparse_frames,
        partial(stack_in_sparse_frames, shift=5),
        stack_in_a_file_for_each_plane,
    ],
)
def test_optical_paths_and_focal_planes_are_axes(reader, tmp_path, build):
    build(tmp_path)
    slide = reader.open(tmp_path)
    assert_array_equal(reader.host(slide[0]), STACK)
    assert_array_equal(reader.host(slide[0][1:, 1:, 40:]), STACK[1:, 1:, 40:])
    assert slide.spacing == {"c": None, "z": 1.5, "y": 0.5, "x": 0.25}
    assert (slide.axes, slide.channel_names) == ("czyx", ("dye 1", "dye 2"))


def test_levels_share_their_axes_and_their_order_of_channels(tmp_path):
    stack_in_one_file(tmp_path)
    small = STACK[:, 0, ::2, ::2]
    frames, paths = cut(small[1], TILE) + cut(small[0], TILE), optical_paths("2", "1")
    write_frames(tmp_path / "small.dcm", frames, small.shape[1:], OpticalPathSequence=paths)
    assert_array_equal(read(tmp_path, 1), small[:, None], strict=True)


def test_planar_colour_in_several_optical_paths(path):
    frames, paths = cut(RGB, TILE) + cut(~RGB, TILE), optical_paths("1", "2")
    write_frames(path, frames, RGB.shape, OpticalPathSequence=paths, PlanarConfiguration=1)
    assert ga.open(path, device="cpu").axes == "cyxs"
    assert_array_equal(read(path), np.stack([RGB, ~RGB]))


@pytest.mark.parametrize("name", ["", "a.dcm", "LABEL.dcm"])
def test_any_file_opens_its_whole_series(reader, tmp_path, name):
    levels = write_series(tmp_path)
    slide = pickle.loads(pickle.dumps(reader.open(tmp_path / name)))
    for level, expected in zip(slide, levels, strict=True):
        assert_array_equal(reader.host(level), expected)
    assert len(slide.associated) == 3
    for seed, name in enumerate(("label", "macro", "thumbnail")):
        assert_array_equal(reader.host(slide.associated[name]), picture(20, 30, seed=seed))


def test_a_series_equals_openslide(tmp_path):
    openslide = pytest.importorskip("openslide")
    paths = [item(OpticalPathIdentifier="1", ICCProfile=bytes(range(200)))]
    for n, pixels in enumerate((picture(141, 263), RGB)):
        frames = cut(pixels, (32, 32))
        write_frames(tmp_path / f"{n}.dcm", frames, pixels.shape, JPEG, OpticalPathSequence=paths)
    slide, theirs = ga.open(tmp_path, device="cpu"), openslide.OpenSlide(tmp_path / "1.dcm")
    assert slide.downsamples == pytest.approx(theirs.level_downsamples)
    assert slide.mpp == tuple(float(theirs.properties[f"openslide.mpp-{axis}"]) for axis in "xy")
    assert slide.icc_profile == bytes(range(200))
    for name in ("ImageType[2]", "Rows", "OpticalPathSequence[0].OpticalPathIdentifier"):
        assert slide.properties[f"dicom.{name}"] == theirs.properties[f"dicom.{name}"]
    assert not [name for name in slide.properties if "ICC" in name or "PixelData" in name]
    for n, level in enumerate(slide):
        assert_array_equal(level.compute(), by_openslide(tmp_path / "1.dcm", n))


def write_levels(folder, size, spacings, pad=True):
    """Each level takes every second pixel of the one before."""
    scene = picture(*size)
    for n, spacing in enumerate(spacings):
        level = scene[:: 2**n, :: 2**n]
        extra = [(0, -length % step * pad) for length, step in zip(level.shape, TILE, strict=False)]
        measures = shared(PixelSpacing=[spacing, spacing])
        pixels = np.pad(level, [*extra, (0, 0)], constant_values=255)
        write(folder / f"{9 - n}.dcm", pixels, SharedFunctionalGroupsSequence=measures)
    return scene


@pytest.mark.parametrize("size", [(160, 240), (130, 200), (65, 530), (20, 30)])
@pytest.mark.parametrize(
    "spacings", [(0.00025, 0.0005, 0.001, 0.002), (0.000243, 0.000485, 0.00097, 0.00194)]
)
def test_padded_levels_have_the_downsamples_of_their_spacings(reader, tmp_path, size, spacings):
    scene = write_levels(tmp_path, size, spacings)
    slide = reader.open(tmp_path)
    assert slide.downsamples == (1, 2, 4, 8)
    base = reader.host(slide[0])
    assert_array_equal(base[: size[0], : size[1]], scene)
    for n, level in enumerate(slide):
        assert_array_equal(reader.host(level), base[:: 2**n, :: 2**n])


@pytest.mark.parametrize(
    ("size", "spacings"),
    [((128, 192), (0.001, 0.001)), ((128, 192), (0.001, 0.016)), ((141, 263), (0.001, 0.002))],
    ids=["repeated", "far off", "no padding"],
)
def test_other_levels_have_the_downsamples_of_their_sizes(tmp_path, size, spacings):
    write_levels(tmp_path, size, spacings, pad=False)
    ratios = [length / -(-length // 2) for length in size]
    assert ga.open(tmp_path, device="cpu").downsamples == pytest.approx((1, np.mean(ratios)))


@pytest.mark.parametrize(
    ("attributes", "phrase"),
    [
        ({"RescaleSlope": 1, "RescaleIntercept": 0, "ImageOrientationSlide": []}, None),
        ({"RescaleIntercept": -1024}, "rescaling"),
        ({"ImageOrientationSlide": [0, -1, 0, -1, 0, 0]}, "on the slide"),
        ({"OpticalPathSequence": [item(IlluminationWaveLength=488.0)]}, "wavelengths"),
    ],
)
def test_what_the_description_has_no_place_for_is_named(path, attributes, phrase):
    unread = layout_of(write(path, GREY, **attributes)).unread
    assert [phrase in each for each in unread] == [True] * bool(phrase)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("CT_small", ["in the patient", "rescaling", "private"]),
        ("examples_palette", ["palette"]),
        ("examples_overlay", ["overlays"]),
        ("rtdose", ["rescaling"]),
    ],
)
def test_what_other_writers_add_is_named(name, phrases):
    layout = layout_of(PYDICOM_FILES / f"{name}.dcm")
    assert all(phrase in " ".join(layout.unread) for phrase in phrases)
    assert layout.description.discrete == ("palette" in name)


def test_the_window_and_white_for_zero_are_carried(path):
    shown = {"WindowCenter": 40, "WindowWidth": 400, "PhotometricInterpretation": "MONOCHROME1"}
    write(path, GREY, RescaleSlope=2, RescaleIntercept=-200, **shown)
    assert layout_of(path).description.channels == (Channel(window=(20, 220), inverted=True),)
    assert_array_equal(read(path), GREY)


def test_uneven_and_absent_focal_planes_are_named(tmp_path):
    for name, z in [("1", 0), ("1", 1), ("1", 3), ("2", 0)]:
        write(
            tmp_path / f"{name}{z}.dcm",
            GREY,
            OpticalPathSequence=optical_paths(name),
            TotalPixelMatrixOriginSequence=[item(ZOffsetInSlideCoordinateSystem=z)],
            SharedFunctionalGroupsSequence=shared(SpacingBetweenSlices=0.001),
        )
    assert ga.open(tmp_path, device="cpu").spacing["z"] is None
    assert all(word in " ".join(layout_of(tmp_path).unread) for word in ("uneven", "never written"))


@pytest.mark.parametrize("shift", [0, 5])
def test_a_missing_codec_is_not_damage(path, monkeypatch, shift):
    def absent(*arguments, **options):
        raise imagecodecs.DelayedImportError("jpegls_decode")

    write_sparse(path, [RGB[:32, :48]], [(shift, shift)], RGB.shape, syntax=uid.JPEGLSLossless)
    monkeypatch.setattr(imagecodecs, "jpegls_decode", absent)
    with pytest.raises(MissingLibraryError, match="jpegls"):
        read(path, on_error="fill")


def test_copies_and_strangers_in_the_folder_change_nothing(tmp_path):
    (folder := tmp_path / "Scan [1] é").mkdir()
    levels = write_series(folder)
    shutil.copy(folder / "c.dcm", folder / "c (copy)")
    shutil.copy(PYDICOM_FILES / "CT_small.dcm", folder)
    shutil.copy(PYDICOM_FILES / "dicomdirtests/DICOMDIR", folder)
    other = write(folder / "other.dcm", picture(280, 520), SeriesInstanceUID=OTHER_SERIES)
    other.write_bytes(other.read_bytes()[:5000])
    (folder / "notes.txt").write_text("notes " * 50)
    (folder / "junk").write_bytes(bytes(128) + b"DICM" + b"\xfe" * 500)
    (folder / "empty").touch()
    (folder / "inner").mkdir()
    for name in ("", "c (copy)"):
        for level, expected in zip(ga.open(folder / name, device="cpu"), levels, strict=True):
            assert_array_equal(level.compute(), expected)


@pytest.mark.parametrize("kept", [0, 300, None])
def test_a_file_of_an_unknown_series_is_passed_over_with_a_warning(tmp_path, monkeypatch, kept):
    levels = write_series(tmp_path)
    stranger = write(tmp_path / "0.dcm", GREY, SeriesInstanceUID=OTHER_SERIES)
    stranger.write_bytes(stranger.read_bytes()[:kept])
    opened = LocalFiles.open

    def forbidden(files, file):
        if file.path == str(stranger):
            raise OpenPermissionError(file.path)
        return opened(files, file)

    if kept is None:
        monkeypatch.setattr(LocalFiles, "open", forbidden)
    for name in ("", "a.dcm"):
        with pytest.warns(TruncatedFileWarning, match=r"0\.dcm is unreadable or cut off"):
            assert_array_equal(read(tmp_path / name), levels[0])


@pytest.mark.parametrize("kept", [700, -100])
def test_a_half_copied_stranger_does_not_hide_the_slide_of_a_folder(tmp_path, kept):
    stranger = write(tmp_path / "0.dcm", GREY, SeriesInstanceUID=OTHER_SERIES)
    stranger.write_bytes(stranger.read_bytes()[:kept])
    write(tmp_path / "00.dcm", ~RGB, flavour="LABEL", SeriesInstanceUID="1.2")
    with pytest.raises(FormatError, match=r"0\.dcm, .*cut off"):
        read(tmp_path)
    write(tmp_path / "a.dcm", RGB)
    assert_array_equal(read(tmp_path), RGB)
    with pytest.raises(FormatError, match=r"0\.dcm, .*cut off"):
        read(tmp_path, series=1)


def test_series_picks_a_slide_of_a_folder(tmp_path):
    write(tmp_path / "0.dcm", ~RGB, flavour="LABEL", SeriesInstanceUID="1.2")
    write(tmp_path / "a.dcm", RGB)
    write(tmp_path / "b.dcm", GREY, SeriesInstanceUID=OTHER_SERIES)
    for series, pixels in enumerate((RGB, GREY, ~RGB)):
        assert_array_equal(read(tmp_path, series=series), pixels)
    assert layout_of(tmp_path).series_names == ("0", "1")
    with pytest.raises(ArgumentError, match="has 2 series, and no series 3"):
        read(tmp_path, series=3)
    with pytest.raises(ArgumentError, match="has 1 series"):
        read(tmp_path / "a.dcm", series=1)


def test_another_region_in_the_series_is_no_level(tmp_path):
    write(tmp_path / "wide.dcm", wide := picture(100, 400))
    write(tmp_path / "tall.dcm", tall := picture(200, 90))
    assert len(ga.open(tmp_path, device="cpu")) == 1
    assert_array_equal(read(tmp_path), wide)
    assert_array_equal(read(tmp_path, series=1), tall)
    assert_array_equal(read(tmp_path / "tall.dcm"), tall)


def test_a_region_of_the_same_shape_elsewhere_on_the_glass_is_no_level(tmp_path):
    pictures = {20: picture(140, 260), 20.001: RGB, 30: ~RGB}
    for n, (x, pixels) in enumerate(pictures.items()):
        corner = item(XOffsetInSlideCoordinateSystem=x, YOffsetInSlideCoordinateSystem=40)
        write(tmp_path / f"{2 - n}.dcm", pixels, TotalPixelMatrixOriginSequence=[corner])
    assert_array_equal(read(tmp_path, level=1), RGB)
    assert_array_equal(read(tmp_path, series=1), ~RGB)


def test_the_layers_of_a_segmentation_are_not_mixed(path):
    options = {"SegmentSequence": [item(SegmentNumber=n) for n in (1, 2)]}
    write(path, GREY, SegmentationType="LABELMAP", **options)
    assert_array_equal(read(path), GREY)
    frames, places = cut(GREY, TILE) * 2, corners(GREY.shape) * 2
    write_sparse(path, frames, places, GREY.shape, SegmentationType="FRACTIONAL", **options)
    with pytest.raises(FormatError, match="segmentation in 2 layers"):
        read(path)


def test_the_opened_file_overrules_another_of_the_same_picture(tmp_path):
    assert_array_equal(read(write(tmp_path / "a.dcm", RGB, syntax=JPEG)), through_jpeg(RGB))
    assert_array_equal(read(write(tmp_path / "b.dcm", RGB)), RGB)
    assert "same size and place" in layout_of(tmp_path / "b.dcm").unread[0]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_concatenation_is_one_level_and_needs_every_part(reader, tmp_path, sparse, lost):
    frames, places = cut(RGB, TILE), corners(RGB.shape)
    for n, part in enumerate((slice(0, 2), slice(2, 7), slice(7, 9))):
        build = partial(write_sparse, places=places[part]) if sparse else write_frames
        build(
            tmp_path / f"{2 - n}.dcm",
            frames[part],
            size=RGB.shape,
            syntax=JPEG,
            ConcatenationUID="1.2.3",
            InConcatenationNumber=n + 1,
            InConcatenationTotalNumber=3 if sparse else None,
            ConcatenationFrameOffsetNumber=part.start,
        )
    assert_array_equal(reader.host(reader.open(tmp_path / "1.dcm")[0]), through_jpeg(RGB))
    (tmp_path / f"{lost}.dcm").unlink()
    with pytest.raises(FormatError, match="missing"):
        reader.open(tmp_path)


@pytest.mark.parametrize("kept", [600, 3000, -100])
def test_a_cut_off_level_0_is_not_replaced_by_level_1(tmp_path, kept):
    write_series(tmp_path)
    (tmp_path / "c.dcm").write_bytes((tmp_path / "c.dcm").read_bytes()[:kept])
    with pytest.raises(FormatError, match=r"a\.dcm cannot be read: in its file c\.dcm, .*cut off"):
        ga.open(tmp_path / "a.dcm", device="cpu")


def test_a_level_that_is_added_later_is_found(tmp_path):
    pixels = picture(64, 64)
    dicoms.write(tmp_path / "a.dcm", pixels, SeriesInstanceUID="1.1")
    assert len(ga.open(tmp_path / "a.dcm")) == 1
    dicoms.write(tmp_path / "b.dcm", pixels[::2, ::2], SeriesInstanceUID="1.1")
    assert len(ga.open(tmp_path / "a.dcm")) == 2


@pytest.mark.parametrize(("name", "kept"), [("e", -100), ("LABEL", -100), ("e", 700)])
def test_a_cut_off_lesser_image_is_left_out_on_request(tmp_path, name, kept):
    levels, damaged = write_series(tmp_path), tmp_path / f"{name}.dcm"
    damaged.write_bytes(damaged.read_bytes()[:kept])
    with pytest.raises(FormatError, match=rf"{name}\.dcm is cut off or damaged"):
        ga.open(tmp_path)
    with pytest.warns(TruncatedFileWarning):
        slide = ga.open(tmp_path, device="cpu", on_error="fill")
    assert len(slide) + len(slide.associated) == 5
    assert_array_equal(slide[0].compute(), levels[0])
    with pytest.raises(FormatError, match="cut off"):
        ga.open(damaged, device="cpu")


def test_a_changed_neighbour_is_noticed(tmp_path):
    write_series(tmp_path)
    slide = ga.open(tmp_path / "a.dcm", device="cpu")
    write(tmp_path / "c.dcm", pixels := picture(140, 260))
    with pytest.raises(FileChangedError):
        slide[0].compute()
    assert_array_equal(read(tmp_path / "a.dcm"), pixels)


def test_a_series_at_a_url(tmp_path):
    levels = write_series(tmp_path)
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    for name in ("", "/a.dcm"):
        assert_array_equal(read(f"memory://{tmp_path.name}{name}"), levels[0])


def test_a_folder_without_a_slide(tmp_path):
    shutil.copy(PYDICOM_FILES / "CT_small.dcm", tmp_path)
    with pytest.raises(OpenError, match=r"is a folder, and not a Zarr store.*no DICOM slide"):
        ga.open(tmp_path, device="cpu")


def test_series_id(path):
    (text := path.with_name("text")).write_text("text" * 50)
    found = (write(path, RGB), PYDICOM_FILES / "CT_small.dcm", text, path.parent)
    ids = [dicom.series_id(files_round(key_of(each))) for each in found]
    assert ids == [dicoms.SERIES, None, None, None]


def test_odd_metadata_does_not_lock_the_pixels_away(path):
    write(path, RGB, SpecificCharacterSet="ISO_IR 192", Manufacturer="Müller & Co")
    patch(path, b"0.0005\\0.00025", b"0,0005\\0,00025")
    patch(path, b"& Co", b"\xff Co")
    slide = ga.open(path, device="cpu")
    assert (slide.mpp, slide.properties["dicom.Manufacturer"]) == ((0.25, 0.5), "Müller \ufffd Co")
    patch(path, tag(0x28, 0x9110) + b"SQ", tag(0x28, 0x9110) + b"FD")
    assert ga.open(path, device="cpu").mpp is None
    assert_array_equal(read(path), RGB)


def test_the_imaged_volume_stands_in_for_the_pixel_spacing(path):
    extent = {"ImagedVolumeWidth": 0.13, "ImagedVolumeHeight": 0.14}
    write(path, RGB, SharedFunctionalGroupsSequence=None, **extent)
    assert ga.open(path, device="cpu").mpp == pytest.approx((1, 2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"TotalPixelMatrixColumns": 200}, "needs 15 frames, and it has 9"),
        ({"TotalPixelMatrixColumns": 40}, "needs 3 frames, and it has 9"),
        ({"TotalPixelMatrixRows": 0}, "no pixels"),
        ({"TotalPixelMatrixRows": 0xFFFFFFFF}, "too large"),
        ({"NumberOfFrames": 2_000_000_000}, "claims 2000000000 frames"),
        ({"Rows": 0}, "cannot be true"),
        ({"BitsAllocated": 1}, "1-bit"),
        ({"SamplesPerPixel": 1}, "but it holds"),
        ({"PixelData": None}, "no pixel data"),
        ({"syntax": uid.MPEG2MPML}, "MPEG2.*no decoder"),
    ],
)
def test_refusals_name_the_file_and_the_cause(path, options, reason):
    with pytest.raises(FormatError, match=rf"slide\.dcm cannot be read: .*{reason}"):
        ga.open(write(path, RGB, **options), device="cpu")


@pytest.mark.parametrize(
    ("count", "size", "reason"), [(8, RGB.shape, "places of 8"), (9, (1 << 24, 1 << 24), "limit")]
)
def test_refusals_of_sparse_files(path, count, size, reason):
    write_sparse(path, cut(RGB, TILE), corners(RGB.shape)[:count], size)
    with pytest.raises(FormatError, match=reason):
        ga.open(path, device="cpu")


def test_a_header_of_zeros_is_not_parsed_to_its_end(path):
    with write(path, RGB).open("r+b") as file:
        file.truncate(file.read().index(tag(0x28, 0x10)))
        file.truncate(1 << 31)
    with pytest.raises(FormatError, match="too long"):
        ga.open(path, device="cpu")


def test_a_deflated_file_is_not_inflated():
    with pytest.raises(FormatError, match="deflated as a whole"):
        ga.open(PYDICOM_FILES / "image_dfl.dcm", device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"syntax": uid.ImplicitVRLittleEndian, "delimited": True},
        {"syntax": JPEG, "table": "extended"},
        {"syntax": JPEG, "table": "empty", "fragments": 2, "delimited": True},
        {"syntax": uid.RLELossless},
        {"syntax": uid.JPEG2000Lossless, "compress": imagecodecs.jpeg2k_encode},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fuzzed_files_read_or_are_refused(path, options):
    frames, places = cut(RGB[:16, :16], (8, 8)), corners((16, 16), (8, 8))
    sound = np.fromfile(write_sparse(path, frames, places, (16, 16), **options), np.uint8)
    rng, refusals = np.random.default_rng(0), []
    for n in range(120):
        data = sound[: None if n % 8 else rng.integers(132, len(sound))].copy()
        data[rng.integers(len(data), size=2)] = rng.choice([0, 1, 255, rng.integers(256)], 2)
        data.tofile(path := path.rename(path.with_name(f"{n}.dcm")))
        try:
            ga.open(path, device="cpu").read_region((0, 0), (16, 16))
        except GPUArraysError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 120
    assert not [reason for reason in refusals if "is a damaged DICOM file" in reason]
