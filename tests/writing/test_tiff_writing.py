"""OME-TIFF of new tiles, as tifffile, Bio-Formats and libvips read it."""

import logging
import re

import dask
import dask.array as da
import imagecodecs
import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import ImageCms

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support import dicoms, files, omes, readers, scanners, tiffs, zarrs

SMALL_SHARDS = {"gpuarrays.block-size.cpu": "16 KiB", "gpuarrays.block-size.cuda": "16 KiB"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.tif"


@pytest.fixture(autouse=True)
def several_shards():
    with dask.config.set(SMALL_SHARDS):
        yield


def noise(shape, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.lognormal(0, 9, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def check_other_readers(path, series=0, first_page=0):
    """They find the pixels that tifffile does, at every level."""
    readers.validate_ome_xml(tiffs.xml_of(path))
    levels = tiffs.levels(path, series)
    assert readers.bioformats_series(path)[series].levels == [level.shape for level in levels]
    for number, level in enumerate(levels):
        assert_array_equal(readers.bioformats_pixels(path, number, series), level, strict=True)
        if level.dtype == "f8":  # libvips 8.14 reads no TIFF of 64 bits.
            continue
        image = readers.vips_image(path, first_page, number)
        planes = image.numpy().reshape(image.height, image.width, -1).transpose(2, 0, 1)
        assert_array_equal(planes, level[0, : image.bands, 0], strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
@pytest.mark.parametrize("codec", [None, "zstd"])
def test_every_type_is_lossless_in_every_reader(out, dtype, codec):
    values = noise((2, 3, 2, 45, 70), dtype)
    ga.to_tiff(values, out, axes="tczyx", codec=codec, chunks=32, levels=3, downsample="mean")
    levels = tiffs.levels(out)
    assert_array_equal(levels[0], values, strict=True)
    zarrs.check_means(levels)
    assert_array_equal(ga.open(out, device="cpu")[0], values)
    check_other_readers(out)


@pytest.mark.parametrize(("samples", "dtype"), [(3, "u1"), (4, "u1"), (3, "u2")])
def test_colour_is_stored_as_samples(out, samples, dtype):
    values = noise((2, 75, 130, samples), dtype)
    ga.to_tiff(values, out, axes="zyxc", chunks=32, levels=3)
    levels = tiffs.levels(out)
    assert_array_equal(levels[0][0], np.moveaxis(values, -1, 0))
    zarrs.check_means(levels)
    assert readers.bioformats_series(out)[0].samples == samples
    check_other_readers(out)
    again = ga.open(out, device="cpu")
    assert (again.axes, again.channel_names[:3]) == ("zyxc", ("red", "green", "blue"))


@pytest.mark.parametrize(
    ("axes", "channels", "samples"),
    [("cyx", None, 1), ("cyx", ["red", "green", "blue"], 3), ("yxc", ["DAPI", "CD3", "CD8"], 1)],
)
def test_three_channels_are_rgb_only_if_they_say_so(out, axes, channels, samples):
    values = noise([3 if axis == "c" else 40 for axis in axes], "u1")
    ga.to_tiff(values, out, axes=axes, channels=channels)
    assert tifffile.TiffFile(out).pages.first.samplesperpixel == samples
    assert_array_equal(ga.open(out, device="cpu", axes=axes)[0], values)


@pytest.mark.parametrize("codec", [None, "zstd", "jpeg"])
@pytest.mark.parametrize("axes", ["yxc", "zyx"])
def test_the_device_changes_no_pixel(reader, tmp_path, out, codec, axes):
    values = files.picture(75, 130)
    values = values if axes == "yxc" else values.transpose(2, 0, 1)
    how = {"axes": axes, "codec": codec, "chunks": 32, "levels": 3}
    ga.to_tiff(reader.xp.asarray(values), out, **how)
    np.save(tmp_path / "values.npy", values)
    ga.to_tiff(255 - (255 - reader.open(tmp_path / "values.npy")[0]), tmp_path / "lazy.tif", **how)
    ga.to_tiff(values, tmp_path / "host.tif", **how)
    for path in (out, tmp_path / "lazy.tif"):
        for found, expected in zip(*map(tiffs.levels, (path, tmp_path / "host.tif")), strict=True):
            assert_array_equal(found, expected)
    assert_array_equal(reader.host(reader.open(out)[0]), tifffile.imread(out))


@settings(max_examples=25)
@given(
    sizes=st.fixed_dictionaries(
        {axis: st.integers(1, 70 if axis in "yx" else 4) for axis in "tczyx"}
    ),
    order=st.permutations("tczyx"),
    levels=st.integers(1, 9),
    chunks=st.sampled_from([None, 16, 48]),
)
def test_any_shape_in_any_order(tmp_path_factory, sizes, order, levels, chunks):
    out = files.fresh(tmp_path_factory.mktemp("shapes"))
    values = noise([sizes[axis] for axis in "tczyx"], "u2")
    moved = da.from_array(values.transpose(["tczyx".index(axis) for axis in order]), 23)
    ga.to_tiff(moved, out, axes="".join(order), levels=levels, chunks=chunks)
    slide = ga.open(out, device="cpu", axes="tczyx")
    found = [level.compute() for level in slide]
    assert len(found) == levels or values.shape[-2:] == (1, 1)
    assert_array_equal(found[0], values)
    zarrs.check_means(found)


@pytest.mark.parametrize("quality", [30, 90, 100])
@pytest.mark.parametrize("samples", [1, 3])
def test_jpeg_is_libjpegs_at_that_quality(out, quality, samples):
    values = files.picture(128, 192, samples)
    axes = "yxc"[: values.ndim]
    ga.to_tiff(values, out, axes=axes, codec="jpeg", quality=quality, chunks=64, levels=2)
    tiles = [imagecodecs.jpeg8_encode(tile, quality) for tile in files.cut(values, (64, 64))]
    expected = files.paste([*map(imagecodecs.jpeg8_decode, tiles)], values.shape)
    assert_array_equal(tifffile.imread(out), expected)
    assert sum(tifffile.TiffFile(out).pages.first.databytecounts) <= sum(map(len, tiles))
    check_other_readers(out)


def test_calibration_channels_and_magnification(tmp_path, out, caplog):
    values = noise((2, 2, 3, 40, 50), "u2")
    coordinates = {"t": 10 + 2.5 * np.arange(2), "z": -4 + 2.0 * np.arange(3)}
    coordinates |= {"y": 100 + 0.5 * np.arange(40), "x": -7 + 0.25 * np.arange(50)}
    image = xr.DataArray(values, coordinates, tuple("tczyx"))
    for axis in coordinates:
        image[axis].attrs["units"] = "second" if axis == "t" else "micrometer"
    names = ['<b>&"é\N{GREEK SMALL LETTER ALPHA}', "CD3 µ"]
    channels = [{"name": names[0], "color": "FF8000"}, {"name": names[1], "color": "0000FF"}]
    ga.to_tiff(image, out, channels=channels, levels=2)
    assert not caplog.text
    slide, (series,) = ga.open(out, device="cpu"), readers.bioformats_series(out)
    assert slide.spacing == {"t": 2.5, "c": None, "z": 2, "y": 0.5, "x": 0.25}
    assert slide.origin == {"t": 10, "c": None, "z": -4, "y": 100, "x": -7}
    assert [*slide.channel_names] == series.channel_names == names
    assert (series.mpp, series.channel_colors) == ((0.25, 0.5, 2), ["FF8000", "0000FF"])
    for level in range(2):
        per_millimetre = readers.vips_image(out, level=level)
        assert (per_millimetre.xres, per_millimetre.yres) == (4000 >> level, 2000 >> level)
    check_other_readers(out)


def test_an_image_of_no_known_size_gets_none(out):
    ga.to_tiff(files.picture(40, 50, 1), out)
    assert ga.open(out).mpp is None
    assert readers.bioformats_series(out)[0].mpp == (None, None, None)


def scan(path):
    """A slide as Aperio's scanners write it, with a patient's name in its text."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    text = "Aperio Image Library\r\n|AppMag = 40|MPP = 0.25|User = Jane <Doe>\x01|Filename = Doe"
    with tifffile.TiffWriter(path) as tiff:
        common = {"compression": "zlib", "metadata": None}
        about = {"description": text, "iccprofile": profile, "tile": (64, 64)}
        tiff.write(files.picture(200, 300), **about, **common)
        tiff.write(files.picture(20, 30), description="Aperio Image Library\n", **common)
        label = {"description": "Aperio Image Library\nlabel 31x32", "subfiletype": 1}
        tiff.write(files.picture(32, 31, seed=1), **label, **common)
    return ga.open(path, device="cpu")


def test_nothing_that_names_a_patient_is_written_by_default(tmp_path, out, caplog):
    slide = scan(tmp_path / "Doe.svs")
    ga.to_tiff(slide, out)
    assert b"Doe" not in out.read_bytes()
    assert "thumbnail, label" in caplog.text
    assert "aperio.User, aperio.Filename" in caplog.text
    again, (series,) = ga.open(out, device="cpu"), readers.bioformats_series(out)
    assert (again.properties["aperio.AppMag"], series.magnification) == ("40", 40)
    assert again.icc_profile == slide.icc_profile == readers.vips_image(out).get("icc-profile-data")
    assert not again.associated


def test_only_pixels_of_the_scans_size_have_its_magnification(tmp_path, out):
    slide = scan(tmp_path / "a.svs")
    for image, stated in ((slide.with_pixels(255 - slide[0]), True), (slide.at(mpp=1), False)):
        ga.to_tiff(image, out, overwrite=True)
        assert ('NominalMagnification="40"' in tiffs.xml_of(out)) == stated


def test_text_and_photographs_are_kept_on_request(tmp_path, out, caplog):
    slide = scan(tmp_path / "a.svs")
    ga.to_tiff(slide, out, properties=True, associated=True)
    ga.to_tiff(ga.open(out), tmp_path / "again.ome.tif", properties=True, associated=True)
    for path in (out, tmp_path / "again.ome.tif"):
        again = ga.open(path, device="cpu")
        for name, value in slide.properties.items():
            assert again.properties[name] == value.replace("\x01", "\\x01")
        assert again.series_names == ("0",)
        for name, pixels in slide.associated.items():
            assert_array_equal(again.associated[name], pixels)
        found = [series.name for series in readers.bioformats_series(path)]
        assert sorted(found[1:]) == ["label", "thumbnail"]
        check_other_readers(path)
    assert not caplog.text
    ga.to_tiff(again, out, overwrite=True)
    assert b"Doe" not in out.read_bytes()


def test_a_photograph_of_any_name_stays_one(tmp_path, out, caplog):
    """Else a second conversion would take it for a series, and keep it."""
    ga.to_zarr(scan(tmp_path / "a.svs"), source := tmp_path / "a.zarr", associated=True)
    (root := source / "zarr.json").write_text(root.read_text().replace('"thumbnail":', '"map":'))
    ga.to_tiff(slide := ga.open(source, device="cpu"), out, associated=True)
    again = ga.open(out, device="cpu")
    assert_array_equal(again.associated["map"], slide.associated["map"])
    ga.to_tiff(again, second := tmp_path / "again.ome.tif")
    assert len(ga.open(second).series_names) == 1
    assert "map" in caplog.text.rpartition("photographs")[2]
    readers.validate_ome_xml(tiffs.xml_of(out))


def two_labels(folder):
    folder.mkdir()
    for n, kind in enumerate(("VOLUME", "LABEL", "LABEL")):
        about = {"ImageType": ["ORIGINAL", "PRIMARY", kind, "NONE"]}
        dicoms.write(folder / f"{n}.dcm", files.picture(30, 40, seed=n), **about)
    return folder


def two_macros(path):
    def twice(text):
        return re.sub(rb'<image name="glass".*?</image>', rb"\g<0>\g<0>", text)

    return scanners.leica(path, {(0, 0): files.picture(100, 150)}, edit=twice)


@pytest.mark.parametrize("make", [two_labels, two_macros])
def test_a_second_photograph_of_a_kind_is_named(tmp_path, out, caplog, make):
    ga.to_tiff(ga.open(make(tmp_path / "source"), device="cpu"), out, associated=True)
    assert "all but the first photograph of each kind" in caplog.text


def several_series(path):
    images = [noise((2, 40, 50), "u2"), files.picture(600, 70), noise((3, 20, 20), "f4")]
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for n, (pixels, axes) in enumerate(zip(images, ("CYX", "YXS", "ZYX"), strict=True)):
            about = {
                "axes": axes,
                "Name": f"Doe {n}",
                "PhysicalSizeX": 2 + n,
                "PhysicalSizeY": 2 + n,
            }
            tiff.write(pixels, metadata=about, photometric="rgb" if n == 1 else "minisblack")
    return images


def test_a_file_brings_all_its_series(tmp_path, out, caplog):
    images = several_series(source := tmp_path / "source.ome.tif")
    ga.to_tiff(ga.open(source, device="cpu"), out)
    assert b"Doe" not in out.read_bytes()
    assert "the names of the series" in caplog.text
    for number, (pixels, page) in enumerate(zip(images, (0, 2, 3), strict=True)):
        slide = ga.open(out, series=number, device="cpu")
        assert_array_equal(slide[0], pixels)
        assert slide.mpp == readers.bioformats_series(out)[number].mpp[:2] == (2 + number,) * 2
        check_other_readers(out, number, page)


@pytest.mark.parametrize(("opening", "writing"), [({"series": 0}, {}), ({}, {"mpp": 1})])
def test_a_chosen_or_corrected_series_comes_alone(tmp_path, out, caplog, opening, writing):
    images = several_series(source := tmp_path / "source.ome.tif")
    ga.to_tiff(ga.open(source, device="cpu", **opening), out, **writing)
    assert len(ga.open(out).series_names) == 1
    assert_array_equal(tifffile.imread(out), images[0])
    assert "the file's other series" in caplog.text


def test_the_series_that_was_opened_opens_again(tmp_path, out):
    pixels = omes.planes(2)
    entries = [omes.entry(f"u{n}", f"{n}.ome.tif") for n in range(2)]
    for n in range(2):
        text = omes.document(*(omes.image(each) for each in entries), uuid=f"u{n}")
        omes.write(tmp_path / f"{n}.ome.tif", text, pixels[n : n + 1])
    ga.to_tiff(ga.open(tmp_path / "1.ome.tif", device="cpu"), out)
    assert len(ga.open(out).series_names) == 2
    assert_array_equal(ga.open(out, device="cpu")[0], pixels[1])


def test_a_plate_stays_one(tmp_path, out):
    places = [(1, 1), (1, 1), (27, 11)]
    samples = [
        omes.element("WellSample", omes.element("ImageRef", ID=f"Image:{n}")) for n in range(3)
    ]
    wells = omes.element("Well", "".join(samples[:2]), Row=1, Column=1)
    wells += omes.element("Well", samples[2], Row=27, Column=11)
    images = [omes.image(omes.entry(IFD=n), ID=f"Image:{n}") for n in range(len(places))]
    text = omes.document(omes.element("Plate", wells, Rows=32, Columns=48), *images)
    source = omes.write(tmp_path / "plate.ome.tif", text, pixels := omes.planes(3))
    assert zarrs.convert(source, tmp_path / "plate.zarr", "--device", "cpu").exit_code == 0
    ga.to_tiff(ga.open(tmp_path / "plate.zarr", device="cpu"), out)
    assert ga.open(out).series_names == ("B/2/0", "B/2/1", "AB/12/0")
    assert_array_equal(ga.open(out, series="AB/12/0", device="cpu")[0], pixels[2])
    assert 'Rows="32"' in tiffs.xml_of(out)
    check_other_readers(out, 2, 2)


@pytest.mark.parametrize(("dtype", "stored"), [("?", "u1"), ("f2", "f4"), (">u2", "u2")])
def test_types_that_ome_lacks_are_widened(out, dtype, stored, caplog):
    values = (files.picture(70, 90, 1) // 128).astype(dtype)
    ga.to_tiff(values, out, levels=2, chunks=32)
    levels = tiffs.levels(out)
    assert_array_equal(levels[0][0, 0, 0], values.astype(stored), strict=True)
    assert ("is written as" in caplog.text) == (dtype != ">u2")
    if dtype == "?":
        assert_array_equal(levels[1], zarrs.modes(levels[0]))
    else:
        zarrs.check_means(levels)


def test_a_mask_stays_one_through_a_second_conversion(tmp_path, out):
    values = np.random.default_rng(0).choice(np.uint16([0, 8, 1000]), (40, 40))
    ga.to_tiff(values, out, downsample="mode", levels=2)
    ga.to_zarr(ga.open(out, device="cpu"), tmp_path / "a.zarr", levels=2)
    for levels in (tiffs.levels(out), zarrs.read(tmp_path / "a.zarr")[1]):
        assert_array_equal(levels[1], zarrs.modes(levels[0]))


def test_what_a_tiff_has_no_place_for_is_named(tmp_path, out, caplog):
    values, source = noise((2, 40, 40), "u2"), tmp_path / "a.zarr"
    channels = [{"name": "a", "window": (1, 9)}, "b"]
    ga.to_zarr(values, source, axes="cyx", channels=channels, labels={"cells": values[0]})
    with caplog.at_level(logging.WARNING):
        ga.to_tiff(ga.open(source, device="cpu"), out)
    assert "the channels' windows" in caplog.text
    assert "label images: cells" in caplog.text


GREY = np.zeros((4, 4), "u1")


@pytest.mark.parametrize(
    ("array", "options", "words"),
    [
        (GREY.astype("i8"), {}, "cannot hold int64"),
        (GREY.astype("c8"), {}, "cannot hold complex64"),
        (GREY.astype("u2"), {"codec": "jpeg"}, "8-bit intensities, not uint16"),
        (GREY > 0, {"codec": "jpeg"}, "8-bit intensities"),
        (GREY, {"codec": "jpeg", "downsample": "mode"}, "makes new values"),
        (GREY, {"codec": "copy"}, "cannot be copied, since this is an array"),
        (GREY, {"codec": "lzw"}, "codec"),
        (GREY, {"quality": 0}, "quality"),
        (GREY, {"quality": 101}, "quality"),
        (GREY, {"chunks": 100}, "multiple of 16"),
        (GREY, {"chunks": 1 << 16}, "up to 4096"),
        (GREY[None], {}, "axes"),
        (GREY[:0], {}, "no pixels"),
        ("a.svs", {}, "the image comes first"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, out, array, options, words):
    with pytest.raises(ArgumentError, match=words):
        ga.to_tiff(array, out, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.zarr", "a.png", "a.svs", "a"])
def test_the_name_has_to_be_a_tiffs(tmp_path, name):
    with pytest.raises(ArgumentError, match=r"use NAME\.ome\.tif"):
        ga.to_tiff(GREY, tmp_path / name)


def test_each_block_is_computed_once(out):
    values, seen = files.picture(256, 256, 1), []

    def note(block, block_id):
        seen.append(block_id)
        return block

    array = da.from_array(values, 100).map_blocks(note, meta=values[:0, :0])
    ga.to_tiff(array, out, chunks=32, levels=4)
    assert sorted(seen) == sorted(np.ndindex(3, 3))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["ome-tiff", "ome-zarr", "tiff", "nrrd", "metaimage", "cog"])
def test_public_files_are_kept_whole(public_data, tmp_path, folder):
    paths = [path for path in (public_data / "slides" / folder).iterdir() if path.suffix != ".raw"]
    for path in paths:
        out, slide = files.fresh(tmp_path), ga.open(path, device="cpu")
        if slide[0].nbytes > 20e6 or slide[0].dtype.name.endswith("int64"):
            continue
        with dask.config.set({"gpuarrays.block-size.cpu": "16 MiB"}):
            ga.to_tiff(slide, out, codec="deflate")
        again = ga.open(out, device="cpu", axes="tczyx")
        assert_array_equal(again[0], ga.open(path, device="cpu", axes="tczyx")[0])
        assert again.mpp == slide.mpp
        check_other_readers(out)
    assert list(tmp_path.iterdir())
