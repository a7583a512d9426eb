"""Philips, Leica and Akoya files, against OpenSlide, tifffile and the pixels that were written."""

import re

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, CorruptTileError, FormatError, TruncatedFileWarning
from tests.support import files, omes, scanners
from tests.support.scanners import PHOTOGRAPHS

REGIONS = {
    (40_000, 20_000): files.picture(200, 280),
    (600_000, 100_000): files.picture(132, 92, seed=5),
}
MARKERS = (
    {"Name": "DAPI", "Color": "0,0,255"},
    {"Name": "Cy5", "Biomarker": "CD8\N{GREEK SMALL LETTER ALPHA}", "Color": "255, 128, 0"},
    {"Name": "Cy5", "Biomarker": "H&E", "Color": "300,0,0"},
)


def layout_of(path, series=0):
    return ga.open(path, series=series)._pyramid.layout


def on_white(image):
    rgba = np.asarray(image)
    return np.where(rgba[..., 3:] == 0, 255, rgba[..., :3])


def assert_same_photographs(reader, ours, theirs):
    assert set(ours.associated) == set(theirs.associated_images)
    for name, image in theirs.associated_images.items():
        assert_array_equal(reader.host(ours.associated[name]), on_white(image))


def assert_same_properties(ours, theirs, prefix):
    expected = {k: v for k, v in theirs.properties.items() if k.startswith(prefix)}
    assert expected
    assert {key: ours.properties.get(key) for key in expected} == expected
    assert ours.mpp == pytest.approx([float(theirs.properties[f"openslide.mpp-{a}"]) for a in "xy"])


def cut_before(path, page):
    with tifffile.TiffFile(path) as tiff:
        end = tiff.pages[page].offset
    path.write_bytes(path.read_bytes()[:end])


@pytest.mark.parametrize(
    "options",
    [{}, {"directories": True}, {"factors": (1, 4, 16)}, {"shapes": {1: (256, 320)}}],
    ids=str,
)
def test_philips_agrees_with_openslide(reader, tmp_path, options):
    openslide = pytest.importorskip("openslide")
    path = scanners.philips(tmp_path / "a.tiff", **options)
    ours, theirs = reader.open(path), openslide.OpenSlide(path)
    assert (layout_of(path).format, theirs.properties["openslide.vendor"]) == ("philips",) * 2
    assert ours.downsamples == theirs.level_downsamples
    for n, (level, size) in enumerate(zip(ours, theirs.level_dimensions, strict=True)):
        assert_array_equal(reader.host(level), on_white(theirs.read_region((0, 0), n, size)))
    expected = on_white(theirs.read_region((128, 64), 2, (10, 9)))
    assert_array_equal(reader.host(ours.read_region((128, 64), (10, 9), 2)), expected)
    assert_same_photographs(reader, ours, theirs)
    assert_same_properties(ours, theirs, "philips.")


def test_philips_levels_lose_their_padding(reader, tmp_path):
    path = scanners.philips(tmp_path / "a.tiff", shapes={1: (128, 192)})
    slide = reader.open(path)
    assert [level.shape for level in slide] == [(320 // f, 448 // f, 3) for f in (1, 2, 4, 8, 16)]
    assert (reader.host(slide[0][:64, 64:128]) == 255).all()
    assert_array_equal(reader.host(slide[2]), tifffile.imread(path, key=2)[:80, :112])
    short = np.pad(tifffile.imread(path, key=1), ((0, 32), (0, 32), (0, 0)), constant_values=255)
    assert_array_equal(reader.host(slide[1]), short)
    assert max(map(len, slide.properties.values())) < 100


@pytest.mark.parametrize(
    ("edit", "has_mpp"),
    [
        (lambda text: text.replace(b"0.000", b"0,000").replace(b"PHILIPS", b"\x81\x01\xe9"), True),
        (lambda text: text.replace(b"0.000454545", b"45.4545"), True),
        (lambda text: text.replace(b"0.000454545", b""), True),
        (lambda text: text[:900], False),
        (lambda text: b"anonymised", False),
    ],
)
def test_philips_downsamples_survive_damaged_xml(tmp_path, edit, has_mpp):
    slide = ga.open(scanners.philips(tmp_path / "a.tiff", edit=edit))
    assert slide.downsamples == (1, 2, 4, 8, 16)
    assert slide[-1].shape == (20, 28, 3)
    assert slide.mpp == (pytest.approx((0.226891, 0.226316)) if has_mpp else None)


def test_a_ruined_philips_label_spoils_only_itself(tmp_path):
    def blank(text):
        return text.replace(b"/9j/", b"AAAA", 1)

    def shorten(text):
        return re.sub(rb"[^>]{200}(?=</Attribute>)", b"", text, count=1)

    assert set(ga.open(scanners.philips(tmp_path / "a.tiff", edit=blank)).associated) == {"macro"}
    slide = ga.open(scanners.philips(tmp_path / "b.tiff", edit=shorten), device="cpu")
    assert slide.associated["macro"].shape == PHOTOGRAPHS["macro"].shape
    with pytest.raises(CorruptTileError, match="label"):
        slide.associated["label"]


@pytest.mark.parametrize("namespace", [scanners.SCN_OLD, scanners.SCN_NEW])
def test_leica_regions_lie_on_the_canvas_of_openslide(reader, tmp_path, namespace):
    openslide = pytest.importorskip("openslide")
    path = scanners.leica(tmp_path / "a.scn", REGIONS, namespace)
    theirs = openslide.OpenSlide(path)
    for series, pixels in enumerate(REGIONS.values()):
        ours = reader.open(path, series=series)
        assert (layout_of(path, series).format, ours[0].shape) == ("scn", pixels.shape)
        assert ours.downsamples == theirs.level_downsamples
        origin = [int(ours.properties[f"leica.bounds-{axis}"]) for axis in "xy"]
        for n, level in enumerate(ours):
            expected = theirs.read_region(origin, n, level.shape[1::-1])
            assert_array_equal(reader.host(level), on_white(expected))
        assert_same_photographs(reader, ours, theirs)
        assert_same_properties(ours, theirs, "leica.")


def test_leica_bounds_between_pixels_are_those_of_openslide(tmp_path):
    openslide = pytest.importorskip("openslide")
    path = scanners.leica(tmp_path / "a.scn", {(40_499, 20_251): files.picture(200, 280)})
    ours, theirs = ga.open(path, device="cpu"), openslide.OpenSlide(path)
    origin = [int(theirs.properties[f"openslide.bounds-{axis}"]) for axis in "xy"]
    assert [int(ours.properties[f"leica.bounds-{axis}"]) for axis in "xy"] == origin
    assert ours.properties["leica.offset-x"] == "40499"
    assert_array_equal(ours[0].compute(), on_white(theirs.read_region(origin, 0, (280, 200))))


def test_the_leica_macro_image_is_the_last_series(tmp_path):
    path = scanners.leica(tmp_path / "a.scn", REGIONS)
    assert [level.shape for level in ga.open(path, series=2)] == [(25, 70, 3), (7, 18, 3)]
    with pytest.raises(ArgumentError, match="has 2 series, and no series 3"):
        ga.open(path, series=3)


@pytest.mark.parametrize(
    ("channels", "depth", "axes"), [(3, 1, "cyx"), (2, 3, "czyx"), (1, 2, "zyx")]
)
def test_leica_fluorescence(reader, tmp_path, channels, depth, axes):
    pixels = omes.planes(channels, depth)
    options = {"compression": "zlib", "resolution": None, "resolutionunit": None}
    path = scanners.leica(tmp_path / "a.scn", {(1000, 0): pixels}, **options)
    slide = reader.open(path)
    assert (slide.axes, slide.mpp) == (axes, (0.5, 0.5))
    assert slide.spacing.get("z") == (0.8 if depth > 1 else None)
    assert_array_equal(reader.host(slide[0]), pixels.squeeze())
    assert_array_equal(reader.host(slide[0]), tifffile.imread(path, series=1))
    assert_array_equal(reader.host(slide[1]), pixels[..., ::4, ::4].squeeze())
    found = [(channel.name, channel.colour) for channel in layout_of(path).description.channels]
    assert found == [(f"filter {c}", f"00{c}0FF") for c in range(channels)]


def test_a_leica_label_beside_the_images(tmp_path):
    def edit(text):
        return text.replace(
            b"</collection>", b'<supplementalImage type="label" ifd="1"/></collection>'
        )

    path = scanners.leica(tmp_path / "a.scn", REGIONS, edit=edit)
    assert_array_equal(
        ga.open(path, device="cpu").associated["label"], tifffile.imread(path, key=1)
    )


def test_invalid_leica_xml_leaves_a_plain_tiff(tmp_path):
    path = scanners.leica(tmp_path / "a.scn", REGIONS, edit=lambda text: text[:-3])
    assert layout_of(path).format == "tiff"
    assert_array_equal(ga.open(path, device="cpu", series=1)[0], tifffile.imread(path, key=2))


def test_leica_xml_that_was_copied_to_a_crop_is_ignored(tmp_path):
    text = tifffile.tiffcomment(scanners.leica(tmp_path / "a.scn", REGIONS))
    path = omes.write(tmp_path / "crop.tif", text, omes.planes(1))
    assert_array_equal(ga.open(path, device="cpu")[0], omes.planes(1)[0])


@pytest.mark.parametrize("change", [(b'ifd="2"', b'ifd="77"'), (b'"280"', b'"999"')])
def test_the_macro_image_does_not_stand_in_for_a_lost_region(tmp_path, change):
    path = scanners.leica(tmp_path / "a.scn", REGIONS, edit=lambda text: text.replace(*change))
    with pytest.raises(FormatError, match=r"directory (77|2)"):
        ga.open(path)
    assert ga.open(path, series=1)[0].shape == (132, 92, 3)


def test_a_leica_file_that_is_cut_off(tmp_path):
    path = scanners.leica(tmp_path / "a.scn", REGIONS)
    cut_before(path, 3)
    with pytest.warns(TruncatedFileWarning):
        assert len(ga.open(path, on_error="fill")) == 1
    with pytest.raises(FormatError, match=r"a\.scn .* ends before directory 4"):
        ga.open(path, series=1)


def test_absurd_leica_planes_are_refused(tmp_path):
    def edit(text):
        return text.replace(b'ifd="2"', b'ifd="2" z="2000000000"')

    with pytest.raises(FormatError, match="2000000001 planes"):
        ga.open(scanners.leica(tmp_path / "a.scn", REGIONS, edit=edit))


@pytest.mark.parametrize("brightfield", [True, False])
def test_akoya_agrees_with_tifffile(reader, tmp_path, brightfield):
    path, picture = tmp_path / "a.qptiff", files.picture(200, 280)
    if brightfield:
        scanners.akoya(path, picture[None], compression="jpeg")
    else:
        scanners.akoya(path, np.moveaxis(picture, 2, 0) * np.uint16(200), MARKERS)
    slide = reader.open(path)
    assert (layout_of(path).format, slide.axes) == ("qptiff", "yxc" if brightfield else "cyx")
    assert (slide.mpp, slide.downsamples) == ((0.5, 0.5), (1, 2, 4, 8))
    with tifffile.TiffFile(path) as tiff:
        for ours, theirs in zip(slide, tiff.series[0].levels, strict=True):
            assert_array_equal(reader.host(ours), theirs.asarray(), strict=True)
        assert set(slide.associated) == {"thumbnail", "macro", "label"}
        for series in tiff.series[1:]:
            assert_array_equal(reader.host(slide.associated[series.name.lower()]), series.asarray())


def test_akoya_channels_and_fields(tmp_path):
    path = scanners.akoya(tmp_path / "a.qptiff", omes.planes(3, dtype="f4"), MARKERS, steps=())
    slide = ga.open(path)
    assert slide.channel_names == ("DAPI", MARKERS[1]["Biomarker"], "H&E")
    assert [c.colour for c in layout_of(path).description.channels] == ["0000FF", "FF8000", None]
    assert slide.properties["akoya.SlideID"] == "L\xe9a 7"
    assert slide.properties["akoya.channel[2].Name"] == "Cy5"
    assert (len(slide), set(slide.associated)) == (1, {"thumbnail", "macro", "label"})


@pytest.mark.parametrize("edit", [bytes, lambda text: text[:-9]], ids=["sound", "damaged"])
def test_akoya_levels_of_odd_sizes_are_told_from_the_thumbnail(tmp_path, edit):
    pixels = files.picture(203, 281)[None]
    slide = ga.open(scanners.akoya(tmp_path / "a.qptiff", pixels, edit=edit), device="cpu")
    for level, step in zip(slide, (1, 2, 4, 8), strict=True):
        assert_array_equal(level.compute(), pixels[0, ::step, ::step])
    assert_array_equal(slide.associated["thumbnail"], scanners.akoya_thumbnail(pixels))
    assert slide.channel_names == ("red", "green", "blue")


def test_an_akoya_thumbnail_of_full_size_is_no_channel(tmp_path, monkeypatch):
    monkeypatch.setattr(scanners, "akoya_thumbnail", lambda pixels: pixels[0])
    slide = ga.open(scanners.akoya(tmp_path / "a.qptiff", files.picture(20, 30)[None], steps=()))
    assert (slide.axes, "thumbnail" in slide.associated) == ("yxc", True)


def test_an_akoya_level_that_lacks_channels_is_left_out(tmp_path):
    path = scanners.akoya(tmp_path / "a.qptiff", omes.planes(3), MARKERS)
    cut_before(path, 8)
    with pytest.warns(TruncatedFileWarning):
        assert [level.shape for level in ga.open(path, on_error="fill")] == [
            (3, 20, 30),
            (3, 10, 15),
        ]


@pytest.mark.parametrize(
    "build",
    [
        lambda path: scanners.philips(path, factors=(1, 4), directories=True),
        lambda path: scanners.leica(path, {(1000, 0): omes.planes(2, 2, dtype="u1")}),
        lambda path: scanners.akoya(path, omes.planes(3), MARKERS, steps=(2,)),
    ],
    ids=["philips", "leica", "akoya"],
)
def test_fuzzed_files_read_or_are_refused(tmp_path, build):
    omes.fuzz(build(tmp_path / "a.tif"))
