"""Tissue is what is darker than the slide's own glass, and is not a mark on it."""

import io
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import skimage.color
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from gpuarrays.graph.find_source import source_of
from tests.support import files

Y, X = np.mgrid[:480, :640]
SECTION = np.hypot(Y - 230, (X - 300) / 1.3) < 130
GLASS = (242, 241, 243)
HAEMATOXYLIN, EOSIN, DAB = skimage.color.rgb_from_hed
ALCIAN = skimage.color.rgb_from_ahx[0]
STAININGS = {
    "H&E": (0.6 * HAEMATOXYLIN, 0.6 * EOSIN),
    "faded H&E": (0.06 * HAEMATOXYLIN, 0.06 * EOSIN),
    "dark haematoxylin": (2.5 * HAEMATOXYLIN, 0.3 * EOSIN),
    "pale counterstain": (0.1 * HAEMATOXYLIN, 0.03 * DAB),
    "dark DAB": (0.3 * HAEMATOXYLIN, 2.5 * DAB),
    "blood": ((0.2, 1.7, 1.4), 0.2 * EOSIN),
    "trichrome": skimage.color.rgb_from_bpx[:2],
    "Alcian blue": (ALCIAN, 0.1 * EOSIN),
}
PENS = {
    "blue": (25, 45, 160),
    "light blue": (50, 130, 205),
    "green": (30, 140, 100),
    "black": (25, 25, 25),
    "red": (200, 25, 40),
    "navy": (20, 25, 90),
    "purple": (100, 40, 150),
    "orange": (240, 130, 30),
    "brown": (110, 60, 30),
}


def slide_of(stains=STAININGS["H&E"], where=SECTION, glass=GLASS):
    """By the Beer-Lambert law, with a camera's noise."""
    rng = np.random.default_rng(0)
    grain = ndimage.gaussian_filter(rng.normal(size=(*where.shape, 2)), (1.2, 1.2, 0))
    amounts = np.exp(0.35 * grain / grain.std()) * where[..., None]
    return as_bytes(
        glass * np.exp(-amounts @ np.array(stains)) + rng.normal(0, 1, (*where.shape, 3))
    )


def as_bytes(values):
    return np.rint(values).clip(0, 255).astype("u1")


def compressed(pixels, quality):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def check(mask, truth=SECTION, margin=4):
    assert mask.shape == truth.shape
    assert mask[truth].mean() > 0.97
    assert mask[~ndimage.binary_dilation(truth, iterations=margin)].mean() < 0.002


@pytest.mark.parametrize("staining", STAININGS)
@pytest.mark.parametrize("where", [SECTION, (abs(Y - 200 - X / 8) < 12) & (abs(X - 300) < 220)])
def test_sections_and_needle_biopsies_of_any_stain(staining, where):
    check(ga.color.tissue_mask(slide_of(STAININGS[staining], where)), where)


def test_a_pale_counterstain_beside_strong_dab():
    pale, strong = (slide_of(STAININGS[name]) for name in ("pale counterstain", "dark DAB"))
    check(ga.color.tissue_mask(np.where((X < 300)[..., None], pale, strong)))


@pytest.mark.parametrize("staining", ["H&E", "faded H&E"])
@pytest.mark.parametrize(
    "glass",
    [
        (255, 255, 255),
        (227, 222, 228),
        (236, 215, 230),
        (235, 222, 195),
        (170, 170, 170),
        GLASS * (1 - ((Y - 240) ** 2 + (X - 320) ** 2) / 8e5)[..., None],
        GLASS - X[..., None] * (0.02, 0.03, 0.05),
    ],
    ids=["white", "lilac", "pink", "yellow", "grey", "vignetted", "sloping"],
)
def test_any_glass(glass, staining):
    check(ga.color.tissue_mask(slide_of(STAININGS[staining], glass=glass)))
    bare = slide_of(where=SECTION & False, glass=glass)
    assert not ga.color.tissue_mask(compressed(bare, 70)).any()


@pytest.mark.parametrize("pen", ["blue", "light blue", "green", "black", "red"])
@pytest.mark.parametrize("width", [6, 24])
def test_pen_strokes_are_left_out(pen, width):
    drawing = ImageDraw.Draw(strokes := Image.new("1", SECTION.shape[::-1]))
    drawing.ellipse((70, 50, 540, 420), outline=1, width=width)
    drawing.line((380, 280, 620, 460), 1, width)
    cover = 0.9 * ndimage.gaussian_filter(np.asarray(strokes, float), 1)[..., None]
    mask = ga.color.tissue_mask(as_bytes((1 - cover) * slide_of() + cover * PENS[pen]))
    check(mask, SECTION & ~ndimage.binary_dilation(strokes, iterations=3), margin=8)


def drawn_on(pixels, where, pen):
    """In ink that lets some light through, and then compressed."""
    cover = 0.7 * ndimage.gaussian_filter(where.astype(float), 1)[..., None]
    return compressed(as_bytes(pixels * (1 - cover + cover * PENS[pen] / 255)), 85)


@pytest.mark.parametrize("pen", PENS)
def test_translucent_strokes_go_and_a_needle_biopsy_stays(pen):
    core = (abs(Y - 200 - X / 8) < 9) & (abs(X - 300) < 220)
    stroke = (abs(Y - 400 - 25 * np.sin(X / 80)) < 9) & (abs(X - 300) < 260)
    check(ga.color.tissue_mask(drawn_on(slide_of(where=core), stroke, pen)), core, margin=8)


def test_a_stroke_takes_no_distant_tissue_of_its_hue():
    crumbs = (np.hypot(Y % 40 - 20, X % 40 - 20) < 10) & (Y < 280)
    pixels = slide_of(((0.16, 0.04, 0.09), (0.03, 0.03, 0.02)), crumbs)
    stroke = (abs(Y - 400) < 15) & (abs(X - 320) < 280)
    check(ga.color.tissue_mask(drawn_on(pixels, stroke, "green")), crumbs, margin=8)


@pytest.mark.parametrize("cytoplasm", [0.02, 0.07])
def test_smooth_blue_nuclei_in_grey_cytoplasm_are_not_marks(cytoplasm):
    rng, field = np.random.default_rng(0), X < 520
    y, x = Y + 9 * np.sin(X / 31), X + 9 * np.sin(Y / 23)
    nuclei = (np.hypot(y % 48 - 24, (x % 64 - 32) / 1.6) < 13) & field
    density = nuclei[..., None] * (0.46, 0.28, 0.02) + cytoplasm * field[..., None]
    light = np.exp(-ndimage.gaussian_filter(density, (1.5, 1.5, 0)))
    mask = ga.color.tissue_mask(as_bytes(light * (221, 219, 210) + rng.normal(0, 1, light.shape)))
    assert mask[field if cytoplasm > 0.03 else nuclei].mean() > 0.98
    assert not mask[X > 530].any()


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("glass", [(245, 245, 245), (227, 222, 228), (238, 236, 225)])
@pytest.mark.parametrize("staining", ["H&E", "faded H&E"])
def test_white_padding_of_any_outline(staining, glass, step):
    scanned = np.hypot(Y // step * step - 230, (X // step * step - 300) / 1.3) < 170
    pixels = slide_of(STAININGS[staining], glass=glass)
    check(ga.color.tissue_mask(as_bytes(np.where(scanned[..., None], pixels, 255))))


def test_a_bright_strip_beyond_the_coverslip_is_not_the_glass():
    pixels = slide_of(glass=np.where(Y[..., None] < 20, (232, 228, 241), (220, 218, 228)))
    assert ga.color.Reinhard.fit(pixels).background == pytest.approx([0.863, 0.855, 0.894], 0.01)
    check(ga.color.tissue_mask(pixels))


@pytest.mark.parametrize("fill", [0, 128, 255])
@pytest.mark.parametrize("staining", ["H&E", "faded H&E"])
def test_padding_is_neither_tissue_nor_the_glass(fill, staining):
    pixels, sides = slide_of(STAININGS[staining], glass=(230, 220, 228)), [(0, 500), (200, 100)]
    padded = np.pad(pixels, [*sides, (0, 0)], constant_values=fill)
    check(ga.color.tissue_mask(padded), np.pad(SECTION, sides))


@pytest.mark.parametrize("staining", ["H&E", "dark DAB", "trichrome"])
def test_a_field_of_tissue(staining):
    assert ga.color.tissue_mask(slide_of(STAININGS[staining], SECTION | True)).mean() > 0.99


@pytest.mark.parametrize("colour", [(245, 235, 242), (120, 130, 190), (50, 30, 20), (180, 30, 40)])
def test_even_tissue_with_straight_edges_on_pure_white(colour):
    where = (abs(Y - 200) < 60) & (abs(X - 300) < 100)
    check(ga.color.tissue_mask(as_bytes(np.where(where[..., None], colour, 255))), where)


def test_a_small_biopsy_on_much_glass():
    where = np.pad(np.hypot(Y - 230, X - 300) < 14, [(0, 700), (0, 900)])
    mask = ga.color.tissue_mask(slide_of(STAININGS["pale counterstain"], where))
    check(mask, where)
    assert mask.sum() < 1.3 * where.sum()


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (3, 2), (9, 700)])
def test_tiny_images(shape):
    assert ga.color.tissue_mask(np.full((*shape, 3), (220, 120, 190), "u1")).all()
    for plain in (0, 240, 255):
        assert not ga.color.tissue_mask(np.full((*shape, 3), plain, "u1")).any()


def test_a_threshold_of_ones_own():
    pale, strong = (slide_of(STAININGS[name]) for name in ("faded H&E", "H&E"))
    pixels = np.where((X < 300)[..., None], pale, strong)
    check(ga.color.tissue_mask(pixels, threshold=0.25), SECTION & (X >= 300))


FORMS = {
    "planar": lambda x: (np.moveaxis(x, 2, 0), 0),
    "RGBA": lambda x: (np.dstack([x, np.full_like(x[..., 0], 255)]), 2),
    "focal planes": lambda x: (np.stack([np.moveaxis(x, 2, 0)] * 4, 1), 0),
    "16 bits": lambda x: (x.astype("u2") * 257, 2),
    "12 bits": lambda x: (x.astype("u2") * 16, 2),
    "floats to 1": lambda x: (x / 255, 2),
    "floats to 255": lambda x: (x.astype("f4"), 2),
    "int64": lambda x: (x.astype(int), 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_layout_and_scale(device, form):
    pixels, axis = FORMS[form](slide_of())
    eager = device.xp.asarray(pixels)
    mask = device.host(ga.color.tissue_mask(eager, channel_axis=axis))
    check(mask)
    chunks = [2 if length < 5 else 111 for length in pixels.shape]
    lazy = ga.color.tissue_mask(da.from_array(eager, chunks), channel_axis=axis)
    assert_array_equal(device.host(lazy), mask, strict=True)


def test_what_is_transparent_is_not_tissue():
    pixels = np.dstack([slide_of(), as_bytes(255 * (X < 350))])
    check(ga.color.tissue_mask(pixels), SECTION & (X < 348))


def test_a_large_image_is_judged_alike_whatever_its_chunks(device):
    pixels = slide_of().repeat(4, 0).repeat(4, 1)[1:, 3:]
    mask = ga.color.tissue_mask(pixels)
    check(mask, SECTION.repeat(4, 0).repeat(4, 1)[1:, 3:], margin=8)
    lazy = ga.color.tissue_mask(da.from_array(device.xp.asarray(pixels), (333, 1001, 2)))
    assert_array_equal(device.host(lazy), mask, strict=True)


def test_a_mask_joins_the_tasks_of_a_chain(device, sample):
    slide = device.open(sample)
    assert source_of((slide[0][..., 1] < 128) & ga.color.tissue_mask(slide, level=0))


def locations(slide, size=64):
    return slide.patches(size).locations.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["yxc", "cyx", "czyx"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_the_same_patches_from_an_array_with_no_channel_names(device, tmp_path, axes, dtype):
    pixels = slide_of(STAININGS["faded H&E"], glass=(227, 222, 228))
    tiff = device.open(files.pyramid(tmp_path / "a.tif", [pixels], 0.5))
    shares = SECTION[:448].reshape(7, 64, 10, 64).mean((1, 3))
    assert locations(tiff) == (64 * np.argwhere(shares >= 0.25)[:, ::-1]).tolist()
    assert f"{80 - len(locations(tiff))} left out" in repr(tiff.patches(64))

    pixels = pixels.astype(dtype) * (np.iinfo(dtype).max // 255)
    planar = np.moveaxis(pixels, 2, 0)
    array = {"yxc": pixels, "cyx": planar, "czyx": np.stack([planar] * 3, 1)}[axes]
    ga.to_zarr(array, tmp_path / "a.zarr", axes=axes)
    slide = device.open(tmp_path / "a.zarr")
    assert locations(slide) == locations(tiff)
    check(device.host(ga.color.tissue_mask(slide)))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("background", [0, 40])
@pytest.mark.parametrize("colour", [(0, 40, 220), (255, 255, 255), (200, 60, 150)])
def test_fluorescence_keeps_every_patch(tmp_path, colour, background, dtype):
    nuclei = np.hypot(Y % 70 - 35, X % 90 - 45) < 20
    pixels = np.where((nuclei & SECTION)[..., None], colour, background).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels * np.array(1 + 9 * (dtype == "u2"), dtype))
    slide = ga.open(tmp_path / "a.tif", device="cpu")
    assert len(locations(slide)) == 80
    with pytest.raises(ArgumentError, match="brightfield"):
        slide.patches(64, tissue=0.5)
    with pytest.warns(GPUArraysWarning, match="dark background"):
        assert ga.color.tissue_mask(slide)[nuclei & SECTION].all().compute()


def test_channels_named_after_dyes_are_not_filtered(tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP", "Phase"]}}
    planar, path = np.moveaxis(slide_of(), 2, 0), tmp_path / "a.ome.tif"
    tifffile.imwrite(path, planar, photometric="minisblack", metadata=metadata)
    assert len(locations(ga.open(path, device="cpu"))) == 80


@pytest.mark.parametrize(
    "names", [["BF"] * 3, ["TL Brightfield"] * 3, ["Rot", "Grün", "Blau"], ["Cyan 1", "M", "Y"]]
)
def test_other_channel_names_leave_it_to_the_pixels(tmp_path, names):
    ga.to_zarr(slide_of(), tmp_path / "a.zarr", axes="yxc", channels=names)
    tiff = ga.open(files.pyramid(tmp_path / "a.tif", [slide_of()], 0.5), device="cpu")
    assert locations(ga.open(tmp_path / "a.zarr", device="cpu")) == locations(tiff)


def test_the_default_warns_if_there_is_more_ink_than_tissue(tmp_path):
    ring = abs(np.hypot(Y - 230, X - 300) - 180) < 12
    pixels = drawn_on(slide_of(where=(Y // 128 == 1) & (X // 128 == 2)), ring, "blue")
    slide = ga.open(files.pyramid(tmp_path / "a.tif", [pixels], 0.5), device="cpu")
    with pytest.warns(GPUArraysWarning, match=r"6\d% of what darkens .*a\.tif is left out as ink"):
        assert len(locations(slide)) == 4


def test_the_default_warns_if_it_leaves_out_much_of_the_tissue(tmp_path):
    crumbs = np.hypot(Y % 64 - 32, X % 64 - 32) < 12
    pixels = slide_of(where=crumbs | (np.maximum(Y, X) < 128))
    slide = ga.open(files.pyramid(tmp_path / "a.tif", [pixels], 0.5), device="cpu")
    with pytest.warns(GPUArraysWarning, match=r"6\d% of the tissue of .*a\.tif"):
        assert len(locations(slide)) == 4
    assert len(slide.patches(64, tissue=0.25).locations) == 4


def test_the_real_counterstain_is_found(public_data):
    pixels = np.asarray(Image.open(public_data / "samples/ihc.png").convert("RGB"))
    darker = pixels.mean(axis=2) < 0.95 * np.percentile(pixels.mean(axis=2), 97)
    assert ga.color.tissue_mask(pixels)[darker].mean() > 0.95


@pytest.mark.parametrize(
    "name", ["svs/CMU-1-Small-Region.svs", "svs/tcga-j2k-33005.svs", "dicom/camelyon-jpeg.dcm"]
)
@pytest.mark.parametrize("strength", [1, 0.2])
def test_real_slides_as_they_are_and_faded(public_data, name, strength):
    pixels = ga.open(public_data / "slides" / name, device="cpu").thumbnail(1000)
    green = ndimage.gaussian_filter(pixels[..., 1].astype(float), 1)
    glass = np.argmax(np.bincount(pixels[..., 1].ravel())[200:250]) + 200
    mask = ga.color.tissue_mask(as_bytes(255 * (pixels / 255) ** strength))
    assert mask[green < 0.8 * glass].mean() > 0.98
    assert mask[ndimage.minimum_filter(green, 9) > 0.98 * glass].mean() < 0.01


def test_real_fields_of_tissue(public_data):
    for path in public_data.glob("nuclei/he-??.png"):
        pixels = np.asarray(Image.open(path).convert("RGB"))
        assert ga.color.tissue_mask(pixels)[pixels[..., 1] < 170].mean() > 0.98, path


def test_real_fluorescence_in_an_rgb_file_keeps_every_patch(public_data):
    slide = ga.open(public_data / "slides/ndpi/test3-TRITC.ndpi", device="cpu")
    assert len(locations(slide, 512)) == 80


def test_a_long_thin_image_takes_no_more_memory_than_a_square_one():
    def peak(shape):
        tracemalloc.start()
        try:
            assert not ga.color.tissue_mask(np.full((*shape, 3), 200, "u1")).any()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak((16, 90_000)) < 2 * peak((1200, 1200))
