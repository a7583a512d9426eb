"""TIFF layouts, encodings and metadata."""

import os
import struct

import dask
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, FormatError, OpenError
from gpuarrays.formats import read_layout
from gpuarrays.storage import host
from gpuarrays.storage.folder import LocalFiles
from tests.support import files

APERIO = "Aperio Image Library v1\r\n64x64 [0,0 64x64] (32x32) JPEG/RGB Q=30"


def numbers(shape, dtype):
    return (np.random.default_rng(0).random(shape) * 120).astype(dtype)


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}, {}], ids=str)
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i4", "f2", "f4", "f8", "c8"])
def test_uncompressed(reader, tmp_path, layout, byteorder, dtype):
    pixels = numbers((45, 71, 2), dtype)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, pixels, byteorder=byteorder, planarconfig="contig", **layout)
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        found = reader.host(reader.open(path, chunks=(20, 33))[0])
    assert_array_equal(found, pixels, strict=True)


def test_uncompressed_edge_tiles_that_are_cropped(reader, tmp_path):
    pixels = files.picture(20, 21)
    tiles = [pixels[y : y + 16, x : x + 16].tobytes() for y in (0, 16) for x in (0, 16)]
    path = files.write_tiff(tmp_path / "a.tif", tiles, (20, 21, 3), (16, 16), 2, tags={259: [1]})
    assert_array_equal(reader.host(reader.open(path)[0]), pixels)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u1", {"compression": "lzw", "predictor": True}),
        ("u2", {"compression": "zlib", "predictor": True, "byteorder": ">"}),
        ("f4", {"compression": "zstd", "predictor": True}),
        ("u2", {"compression": "jpeg2000", "compressionargs": {"reversible": True}}),
        ("?", {}),
    ],
)
@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}], ids=str)
def test_host_codecs(reader, tmp_path, dtype, options, layout):
    pixels = (numbers((45, 71), "f4") // 2).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options, **layout)
    found = reader.host(reader.open(tmp_path / "a.tif", chunks=(20, 33))[0])
    assert_array_equal(found, pixels, strict=True)


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((3, 40, 50), {"photometric": "rgb", "planarconfig": "separate"}, "cyx"),
        ((40, 50, 4), {"photometric": "rgb"}, "yxc"),
        ((2, 3, 5, 40, 50), {"ome": True, "metadata": {"axes": "TCZYX"}}, "tczyx"),
        ((5, 40, 50, 3), {"metadata": {"axes": "ZYXS"}}, "zyxc"),
        ((2, 40, 50, 3), {"metadata": {"axes": "CYXS"}}, "cyxs"),
        ((5, 40, 50), {}, "qyx"),
    ],
)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_axes_stay_in_stored_order(reader, tmp_path, shape, options, axes, compression):
    pixels = numbers(shape, "u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(16, 16), compression=compression, **options)
    slide = reader.open(tmp_path / "a.tif")
    assert slide.axes == axes
    assert_array_equal(reader.host(slide[0]), pixels)
    inner = tuple(slice(1, None) for _ in shape)
    assert_array_equal(reader.host(slide[0][inner]), pixels[inner])
    cut = tuple({"y": slice(5, 25), "x": slice(7, 37)}.get(axis, slice(None)) for axis in axes)
    assert_array_equal(reader.host(slide.read_region((7, 5), (30, 20))), pixels[cut])


@pytest.mark.parametrize(
    ("shape", "tags", "background"),
    [((16, 32, 3), {}, 255), ((16, 32), {}, 0), ((16, 32), {42113: "17"}, 17)],
)
def test_a_tile_of_length_zero_is_background(reader, tmp_path, shape, tags, background):
    pixels = numbers(shape, "u1")
    tiles = [pixels[:, :16].tobytes(), b""]
    path = files.write_tiff(tmp_path / "a.tif", tiles, shape, (16, 16), 2, tags={259: [1]} | tags)
    pixels[:, 16:] = background
    assert_array_equal(reader.host(reader.open(path)[0]), pixels)
    assert_array_equal(reader.host(reader.open(path)[0][:, 20:]), pixels[:, 20:])


@pytest.mark.parametrize("aperio", [APERIO, "\ufeff" + APERIO, APERIO.replace(" ", "\xa0"), ""])
def test_compression_33003_is_ycbcr_only_in_aperio_files(tmp_path, aperio):
    stored = np.full((32, 32, 3), (148, 135, 165) if aperio else (200, 120, 160), np.uint8)
    stream = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True, mct=False)
    tags = {259: [33003]} | ({270: aperio} if aperio else {})
    path = files.write_tiff(tmp_path / "a.svs", [stream], (32, 32, 3), (32, 32), 2, tags=tags)
    assert abs(ga.open(path, device="cpu")[0].compute() - np.array([200, 120, 160])).max() <= 1


@pytest.mark.parametrize(
    ("resolution", "unit", "mpp"),
    [
        ((40_000, 20_000), "centimeter", (0.25, 0.5)),
        ((50_800, 50_800), "inch", (0.5, 0.5)),
        ((72, 72), "inch", None),
        ((300, 300), "inch", None),
        ((40_000, 40_000), "none", None),
        ((0, 0), "centimeter", None),
    ],
)
def test_mpp_from_resolution_tags(tmp_path, resolution, unit, mpp):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, files.picture(16, 16), resolution=resolution, resolutionunit=unit)
    slide = ga.open(path)
    assert slide.mpp == mpp
    assert slide.spacing == {"y": mpp and mpp[1], "x": mpp and mpp[0], "c": None}


@pytest.mark.parametrize(
    ("field", "mpp"),
    [
        ("MPP = 0.2520", 0.252),
        ("MPP=0,2520", 0.252),
        ("MPP = 0.2520\r\n", 0.252),
        ("MPP = ", None),
        ("MPP = nan", None),
        ("MPP = 0", None),
    ],
)
def test_aperio_description(tmp_path, field, mpp):
    description = f"{APERIO}|AppMag = 40|Title = a=b|{field}"
    path = tmp_path / "a.svs"
    tifffile.imwrite(
        path, files.picture(64, 64), tile=(32, 32), description=description, metadata=None
    )
    slide = ga.open(path)
    assert slide.mpp == (mpp and (mpp, mpp))
    assert (slide.properties["aperio.AppMag"], slide.properties["aperio.Title"]) == ("40", "a=b")


def test_the_icc_profile_is_exposed_and_not_applied(tmp_path):
    pixels, profile = files.picture(16, 16), imagecodecs.cms_profile("adobergb")
    tifffile.imwrite(tmp_path / "a.tif", pixels, iccprofile=profile)
    slide = ga.open(tmp_path / "a.tif", device="cpu")
    assert slide.icc_profile == profile
    assert_array_equal(slide[0].compute(), pixels)


@pytest.mark.parametrize("description", [None, APERIO])
@pytest.mark.parametrize("factors", [(1, 4, 32), (1, 8, 64), (1, 16), (1, 2, 4)])
def test_levels_may_be_any_step_apart(tmp_path, factors, description):
    path, pixels = tmp_path / "a.tif", files.picture(701, 1027)
    with tifffile.TiffWriter(path) as tiff:
        for f in factors:
            tags = {"description": description, "subfiletype": int(f > 1 and not description)}
            tiff.write(pixels[::f, ::f], tile=(64, 64), metadata=None, **tags)
    slide = ga.open(path, device="cpu")
    assert not slide.associated
    for level, f in zip(slide, factors, strict=True):
        assert_array_equal(level.compute(), pixels[::f, ::f])


@pytest.mark.parametrize("rows", [None, 600, 701])
def test_large_uncompressed_strips_are_read_in_parts(reader, tmp_path, rows):
    path, pixels = tmp_path / "a.tif", numbers((2, 1301, 1000), "u2")
    tifffile.imwrite(path, pixels, rowsperstrip=rows, metadata={"axes": "ZYX"})
    level = reader.open(path, chunks="1.1 MB")[0]
    assert np.prod(level.chunksize) * 2 <= 1.1e6
    assert_array_equal(reader.host(level), pixels)


def test_a_stack_behind_one_directory(reader, tmp_path):
    path, pixels = tmp_path / "a.tif", numbers((4, 2, 20, 30), "u2")
    tifffile.imwrite(path, pixels, imagej=True, truncate=True, metadata={"axes": "ZCYX"})
    assert reader.open(path).axes == "zcyx"
    assert_array_equal(reader.host(reader.open(path)[0]), pixels)


@pytest.mark.parametrize(
    ("unit", "scale"),
    [("micron", 1), ("um", 1), (r"\u00B5m", 1), ("nm", 1e-3), ("pixel", None), ("cm", 1e4)],
)
def test_the_calibration_of_imagej(tmp_path, unit, scale):
    path, pixels = tmp_path / "a.tif", numbers((2, 3, 20, 30), "u2")
    fields = {"axes": "TZYX", "unit": unit, "spacing": 2.0, "finterval": 7}
    tifffile.imwrite(path, pixels, imagej=True, resolution=(4, 2), metadata=fields)
    steps = {"z": 2.0, "y": 0.5, "x": 0.25}
    assert ga.open(path).spacing == {"t": 7} | {a: scale and s * scale for a, s in steps.items()}
    assert read_layout(LocalFiles(host.identify(path)), 0).description.calibrations["t"].step == 7


def test_a_page_that_keeps_the_description_of_its_stack(tmp_path):
    pixels, text = files.picture(64, 64, 1), "ImageJ=1.5\nimages=100\nslices=100\n"
    tifffile.imwrite(tmp_path / "a.tif", pixels, description=text, metadata=None)
    assert_array_equal(ga.open(tmp_path / "a.tif", device="cpu")[0].compute(), pixels)


@pytest.mark.parametrize("codec", ["png", "webp", "jpegxl", "jpegxr", "jpeg2000", "lerc"])
@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 17}], ids=str)
def test_picture_codecs(tmp_path, codec, layout):
    tifffile.imwrite(tmp_path / "a.tif", files.picture(45, 71), compression=codec, **layout)
    found = ga.open(tmp_path / "a.tif", device="cpu")[0].compute()
    assert_array_equal(found, tifffile.imread(tmp_path / "a.tif"), strict=True)


def test_series(tmp_path):
    path, images = tmp_path / "a.tif", [files.picture(20, 30), files.picture(17, 19, 1)]
    for image in images:
        tifffile.imwrite(path, image, append=True)
    assert_array_equal(ga.open(path, series=1, device="cpu")[0].compute(), images[1])
    with pytest.raises(ArgumentError, match="has 2 series"):
        ga.open(path, series=2)


def test_a_file_is_recognised_by_content(tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "no suffix {0}")
    assert ga.open(path)[0].shape == (200, 300, 3)
    (tmp_path / "text.svs").write_text("not a slide")
    with pytest.raises(FormatError, match=r"text\.svs is not in a format"):
        ga.open(tmp_path / "text.svs")


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match=r"absent\.svs"):
        ga.open(tmp_path / "absent.svs")
    for path in (tmp_path / "pipe", "memory://bucket/a.svs"):
        with pytest.raises(OpenError, match=r"regular file|there is no file"):
            ga.open(path)


def test_an_unknown_compression_is_refused_at_open(tmp_path):
    path = files.write_tiff(tmp_path / "a.tif", [b"abc"], (16, 16), (16, 16), tags={259: [4242]})
    with pytest.raises(FormatError, match="compression 4242"):
        ga.open(path)


@pytest.mark.parametrize("name", ["svs/CMU-1-Small-Region.svs", "svs/tcga-j2k-33005.svs"])
def test_slides_agree_with_openslide(device, public_data, name):
    openslide = pytest.importorskip("openslide")
    path = public_data / "slides" / name
    ours, theirs = device.open(path), openslide.OpenSlide(path)
    assert ours.downsamples == pytest.approx(theirs.level_downsamples)
    assert [level.shape[1::-1] for level in ours] == list(theirs.level_dimensions)
    assert set(ours.associated) == set(theirs.associated_images)
    assert ours.channel_names == ("red", "green", "blue")
    for key, value in theirs.properties.items():
        if key.startswith("aperio."):
            assert ours.properties[key] == value
    mpp = theirs.properties.get("openslide.mpp-x")
    assert ours.mpp == (mpp and (float(mpp), float(mpp)))
    expected = np.asarray(theirs.read_region((1001, 703), 0, (555, 333)))[..., :3]
    assert_array_equal(device.host(ours.read_region((1001, 703), (555, 333))), expected)


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        ("f4", "-3.4028234663852886e+38", np.finfo("f4").min),
        ("f4", "-3.40282346639e+038", np.finfo("f4").min),
        ("f4", "nan", np.nan),
        ("f4", "-inf", -np.inf),
        ("i2", "32767", 32767),
        ("i2", "-9999,0", -9999),
        ("u8", str(2**64 - 1), 2**64 - 1),
        ("u1", "-9999", 0),
        ("u1", "nan", 0),
        ("u1", "1e999999", 0),
        ("u1", "none", 0),
    ],
)
def test_no_data_values(tmp_path, dtype, text, value):
    path, tile, tags = tmp_path / "a.tif", np.ones((16, 16), dtype), [(42113, "s", 0, text)]
    tiles = iter([tile, None])
    tifffile.imwrite(path, tiles, shape=(16, 32), dtype=dtype, tile=(16, 16), extratags=tags)
    found = ga.open(path, device="cpu")[0].compute()
    assert_array_equal(found, np.hstack([tile, np.full_like(tile, value)]), strict=True)


def test_a_map_has_no_glass(tmp_path):
    tags = {259: [1], 34735: [1, 1, 0, 0]}
    path = files.write_tiff(tmp_path / "a.tif", [b""], (16, 16, 3), (16, 16), 2, tags=tags)
    assert not ga.open(path, device="cpu")[0].compute().any()


@pytest.mark.parametrize("shape", [(16, 32), (16, 32, 3)])
def test_the_mask_of_lerc_floats_is_nan(tmp_path, shape):
    path, pixels, valid = tmp_path / "a.tif", numbers(shape, "f4"), numbers((16, 32), "u1") > 30
    tiles = iter([imagecodecs.lerc_encode(pixels, masks=valid)])
    options = {"compression": "lerc", "photometric": "rgb" if len(shape) == 3 else None}
    tifffile.imwrite(path, tiles, shape=shape, dtype="f4", tile=(16, 32), **options)
    pixels[~valid] = np.nan
    assert_array_equal(ga.open(path, device="cpu")[0].compute(), pixels, strict=True)


@pytest.mark.parametrize("compression", [None, "lzw", "png"])
@pytest.mark.parametrize("layout", [{"tile": (1, 16, 32)}, {"rowsperstrip": 7}], ids=str)
def test_a_page_with_depth(device, tmp_path, layout, compression):
    path, pixels = tmp_path / "a.tif", numbers((3, 5, 20, 40), "u1")
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    tifffile.imwrite(path, pixels, volumetric=True, **options, **layout)
    assert device.open(path).axes == "czyx"
    assert_array_equal(device.host(device.open(path)[0]), pixels)


@pytest.mark.parametrize("links_on", [False, True])
def test_every_frame_of_a_scanimage_file(tmp_path, links_on):
    path, pixels = tmp_path / "a.tif", numbers((9, 16, 16), "u2")
    with tifffile.TiffWriter(path) as tiff:
        for frame in pixels:
            tiff.write(frame, description="state.acq=1", metadata=None)
    if links_on:
        with tifffile.TiffFile(path, is_scanimage=False) as tiff, path.open("r+b") as file:
            file.seek(tiff.pages.next_page_offset)
            file.write(path.stat().st_size.to_bytes(4, "little"))
    assert_array_equal(ga.open(path, device="cpu")[0].compute(), pixels)


def test_a_scanimage_acquisition_that_was_stopped(tmp_path):
    path, pixels = tmp_path / "a.tif", numbers((5, 16, 16), "u2")
    plan = b"SI.hChannels.channelSave = 1\nSI.hStackManager.framesPerSlice = 100\n\0"
    # Its header follows that of BigTIFF.
    header = struct.pack("<4I", 117637889, 3, len(plan), 0) + plan
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.filehandle.write(header)
        for frame in pixels:
            tiff.write(frame, software="SI.LINE_FORMAT_VERSION = 1", metadata=None)
    with tifffile.TiffFile(path) as tiff:
        assert tiff.scanimage_metadata["FrameData"]["SI.hStackManager.framesPerSlice"] == 100
    assert_array_equal(ga.open(path, device="cpu")[0].compute(), pixels)


def test_ome_planes_that_are_stored_in_different_ways(tmp_path):
    path, pixels, xml = tmp_path / "a.tif", numbers((5, 20, 30, 3), "u2"), tifffile.OmeXml()
    xml.addimage("u2", pixels.shape, (5, 1, 1, 20, 30, 3), axes="ZYXS")
    ways = [(None, False), ("lzw", False), ("lzw", True), ("lzw", False), (None, False)]
    for plane, (codec, predictor) in zip(pixels, ways, strict=True):
        options = {"compression": codec, "predictor": predictor, "description": xml.tostring()}
        tifffile.imwrite(path, plane, append="force", photometric="rgb", metadata=None, **options)
    assert_array_equal(ga.open(path, device="cpu")[0].compute(), pixels)
