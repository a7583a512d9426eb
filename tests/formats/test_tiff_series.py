"""Which of a TIFF file's pages are images, which are photographs, and what is left unread."""

import shutil

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.cli.batch import slides_in
from gpuarrays.errors import ArgumentError, FormatError
from tests.support import files, scanners

APERIO = "Aperio Image Library v1\r\n"
SCAN, LABEL, MACRO = files.picture(512, 640), files.picture(50, 45), files.picture(40, 120)
TILED = {"tile": (64, 64)}
LEVELS = [(SCAN, TILED), (SCAN[::4, ::4], TILED)]
THUMBNAIL = SCAN[::10, ::10]


def write(path, pages, description=None):
    with tifffile.TiffWriter(path) as tiff:
        for n, (pixels, options) in enumerate(pages):
            first = {"description": description} if n == 0 else {}
            tiff.write(pixels, **{"metadata": None} | first | options)
    return path


def layout_of(path, series=None):
    return ga.open(path, series=series)._pyramid.layout


def check(path, levels=2, **photographs):
    slide = ga.open(path, device="cpu")
    assert (slide._pyramid.layout.series_names, slide._pyramid.layout.unread) == (("0",), ())
    assert (slide[0].shape, len(slide)) == (SCAN.shape, levels)
    assert slide.associated.keys() == photographs.keys()
    for name, pixels in photographs.items():
        assert_array_equal(slide.associated[name], pixels)


@pytest.mark.parametrize("header", [APERIO, "Motic V1.0.0 640x512 JPEG/RGB Q = 75", ""])
@pytest.mark.parametrize("has_thumbnail", [True, False])
@pytest.mark.parametrize(
    ("label", "macro"),
    [
        ({"subfiletype": 1}, {"subfiletype": 9}),
        ({"description": f"{APERIO}label 45x50"}, {"description": f"{APERIO}macro 120x40"}),
        ({"subfiletype": 1} | TILED, {"subfiletype": 9} | TILED),
        ({}, {}),
    ],
)
def test_any_vendors_svs(tmp_path, header, has_thumbnail, label, macro):
    thumbnail = {"thumbnail": THUMBNAIL} if has_thumbnail else {}
    pages = [
        LEVELS[0],
        *[(THUMBNAIL, {})] * has_thumbnail,
        LEVELS[1],
        (LABEL, label),
        (MACRO, macro),
    ]
    path = write(tmp_path / "a.svs", pages, f"{header}|AppMag = 40|MPP = 0.25729")
    check(path, label=LABEL, macro=MACRO, **thumbnail)
    assert ga.open(path).mpp == (0.25729, 0.25729)
    assert ga.open(path, series=1 + has_thumbnail)[0].shape == LABEL.shape


def test_the_focal_planes_of_an_svs(tmp_path):
    pages = [LEVELS[0], (THUMBNAIL, {}), LEVELS[1], (~SCAN, TILED), (~SCAN[::4, ::4], TILED)]
    slide = ga.open(write(tmp_path / "a.svs", pages, APERIO), device="cpu")
    assert slide.axes == "zyxc"
    assert_array_equal(slide[1], [SCAN[::4, ::4], ~SCAN[::4, ::4]])


@pytest.mark.parametrize(
    ("words", "encoding"),
    [("病理、ポリープ", "shift_jis"), ("病理切片亖", "gbk"), ("Ђорђе Ѓ", "cp1251"), ("é", "utf-8")],
)
def test_an_svs_description_in_any_encoding(tmp_path, words, encoding):
    text = f"{APERIO}|Title = {words}|MPP = 0.5|User = {words}".encode(encoding)
    path = write(tmp_path / "a.svs", [*LEVELS, (LABEL, {"subfiletype": 1})], text)
    check(path, label=LABEL)
    assert ga.open(path).mpp == (0.5, 0.5)


@pytest.mark.parametrize("photographs_first", [False, True])
@pytest.mark.parametrize(
    ("label", "macro"),
    [
        ({}, {}),
        (TILED, TILED),
        ({"subfiletype": 1}, {"subfiletype": 9}),
        ({"description": "Label Image"}, {"description": "Overview"}),
    ],
)
def test_the_photographs_of_an_unknown_scanner(tmp_path, photographs_first, label, macro):
    others = [(LABEL, label), (MACRO, macro), (THUMBNAIL, {})]
    path = write(tmp_path / "a.tif", others + LEVELS if photographs_first else LEVELS + others)
    check(path, label=LABEL, macro=MACRO, thumbnail=THUMBNAIL)


def test_a_preview_before_the_image(tmp_path):
    path = write(tmp_path / "a.tif", [(THUMBNAIL, {"subfiletype": 1}), (SCAN, {})])
    check(path, levels=1, thumbnail=THUMBNAIL)


@pytest.mark.parametrize(
    "pages",
    [
        [(SCAN, {}), (LABEL, {}), (MACRO, {})],
        [(SCAN, {}), (files.picture(256, 320, seed=5), {})],
        [*LEVELS, (SCAN[:300, :200], TILED)],
        [*LEVELS, (LABEL[..., 0].astype("u2"), {"description": "label"})],
        [*LEVELS, (SCAN[..., 0], {"description": "label"})],
    ],
)
def test_every_image_is_listed(tmp_path, pages):
    path = write(tmp_path / "a.tif", pages)
    images = [pixels for pixels, _ in pages if pixels is not LEVELS[1][0]]
    assert layout_of(path).series_names == tuple(map(str, range(len(images))))
    for number, pixels in enumerate(images):
        assert layout_of(path, number).series == number
        assert_array_equal(ga.open(path, series=number, device="cpu")[0], pixels)


def test_images_go_by_their_names(tmp_path):
    named = {"label": LABEL, "before": SCAN, "after": MACRO}
    path = write(tmp_path / "a.tif", [(x, {"metadata": {"name": n}}) for n, x in named.items()])
    assert layout_of(path).series_names == ("before", "after")
    assert_array_equal(ga.open(path, series="after", device="cpu")[0], MACRO)
    assert_array_equal(ga.open(path, series=2, device="cpu")[0], LABEL)
    with pytest.raises(ArgumentError, match="no series 'label'"):
        ga.open(path, series="label")


def test_the_regions_of_a_leica_slide(tmp_path):
    regions = {(40_000, 20_000): SCAN[:200, :280], (0, 0): SCAN[:132, :92]}
    path = scanners.leica(tmp_path / "a.scn", regions)
    _, second = layout_of(path).series_names
    assert (layout_of(path, second).series, layout_of(path, second).levels[0].width) == (1, 92)


@pytest.mark.parametrize("name", ["a.vsi", "renamed.tif"])
def test_a_vsi_is_refused_and_found_by_a_search(public_data, tmp_path, name):
    shutil.copy(public_data / "samples/vsi_ets/vsi-ets-test-jpg2k.vsi", tmp_path / name)
    with pytest.raises(FormatError, match=r"only previews.*\.ets files"):
        ga.open(tmp_path / name, on_error="fill")
    assert list(slides_in(tmp_path, lambda path: False)) == [tmp_path / name]


@pytest.mark.parametrize(("mark", "name"), [(b"\x18\0IS", "a.vsi"), (b"CR\2\0", "a.tif")])
def test_files_that_hold_only_previews(tmp_path, mark, name):
    path = files.write_tiff(tmp_path / name, [mark * 64], (16, 16), 16, tags={259: [1]})
    with pytest.raises(FormatError, match="only previews"):
        ga.open(path)


def test_an_imaris_3_file_is_refused(tmp_path):
    pages = [(LABEL, {}), (SCAN[..., 0], {"rowsperstrip": 128})]
    path = write(tmp_path / "a.ims", pages, "[Imaris]\nVersion=3.0")
    assert len(layout_of(path).series_names) == 2
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[1].tags["ImageLength"].overwrite(128)
    with pytest.raises(FormatError, match="Imaris 3"):
        ga.open(path)


@pytest.mark.parametrize("ome", [False, True])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_orientation_is_reported_and_not_applied(tmp_path, ome, orientation):
    tifffile.imwrite(tmp_path / "a.tif", MACRO, ome=ome, extratags=[(274, "H", 1, orientation)])
    slide = ga.open(tmp_path / "a.tif", device="cpu")
    assert slide.properties.get("tiff.Orientation", "1") == str(orientation)
    assert_array_equal(slide[0], MACRO)


@pytest.mark.parametrize("ome", [False, True])
@pytest.mark.parametrize(
    ("samples", "options", "phrase"),
    [
        (1, {"colormap": files.picture(3, 256, 1).astype("u2") * 257}, "the palette"),
        (1, {"photometric": "miniswhite"}, "zero is white"),
        (4, {"photometric": "separated"}, "CMYK"),
        (3, {"photometric": "ycbcr", "subsampling": (1, 1)}, "YCbCr"),
        (3, {"extratags": [(34735, "H", 4, (1, 1, 0, 0))]}, "the geo-referencing"),
        (3, {"extratags": [(65100, "s", 0, "a secret")]}, "the vendor's own metadata"),
        (3, {"compression": "jpeg"}, None),
        (1, {"colormap": np.outer((0, 257, 0), range(256)).astype("u2")}, None),
        (1, {}, None),
    ],
)
def test_what_is_left_unread(tmp_path, ome, samples, options, phrase):
    tifffile.imwrite(tmp_path / "a.tif", files.picture(16, 16, samples), ome=ome, **options)
    unread = layout_of(tmp_path / "a.tif").unread
    assert [phrase in each for each in unread] == ([True] if phrase else [])


def test_a_gdal_mask_is_no_image(tmp_path):
    masks = [(x[..., 0] > 9, TILED | {"subfiletype": 4 + n}) for n, (x, _) in enumerate(LEVELS)]
    pages = [LEVELS[0], masks[0], (LEVELS[1][0], TILED | {"subfiletype": 1}), masks[1]]
    layout = layout_of(write(tmp_path / "a.tif", pages))
    assert (layout.series_names, len(layout.levels), layout.associated) == (("0",), 2, {})
    assert layout.unread == ("the transparency mask",)


def test_a_second_label_is_named_as_unread(tmp_path):
    path = write(tmp_path / "a.svs", [*LEVELS, (LABEL, {}), (LABEL[1:], {})], APERIO)
    assert layout_of(path).unread == ("further pages of the file",)


@pytest.mark.parametrize(
    "storage", [{}, {"rowsperstrip": 5}, {"tile": (16, 32)}, {"compression": "zlib"}]
)
@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.parametrize("leading", [(), (5,), (3, 4)])
def test_the_levels_in_a_plain_stacks_subifds(tmp_path, storage, metadata, leading):
    pixels = np.random.default_rng(0).integers(0, 999, (*leading, 64, 128), "u2")
    levels = [pixels[..., ::step, ::step] for step in (1, 2, 4)]
    options = {"photometric": "minisblack", "metadata": metadata, **storage}
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(pixels, subifds=2, **options)
        for level in levels[1:]:
            tiff.write(level, subfiletype=1, **options)
    for found, level in zip(ga.open(tmp_path / "a.tif", device="cpu"), levels, strict=True):
        assert_array_equal(found.compute().ravel(), level.ravel())
