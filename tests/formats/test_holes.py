"""Tiles that a coarse level has lost are drawn from the finer one."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.slide.preview.picture import read_preview
from gpuarrays.writing.copied import Copied
from gpuarrays.writing.image import Image
from tests.support import files

APERIO = "Aperio Image Library v1\r\n|AppMag = 20|MPP = 0.5"
TILE = 32


def tissue(height=512, width=768):
    return ndimage.gaussian_filter(files.picture(height, width), (3, 3, 0)) // 2


def shrunk(pixels, step):
    height, width = (n // step for n in pixels.shape[:2])
    cells = pixels[: height * step, : width * step].reshape(height, step, width, step, -1)
    return np.floor(cells.mean((1, 3)) + 0.5).astype(pixels.dtype)


def write(path, levels, empty, description=APERIO, **options):
    """`empty` gives, by level, the numbers of the tiles that have no bytes."""
    options = {"tile": (TILE, TILE), "compression": "lzw", "metadata": None} | options
    with tifffile.TiffWriter(path) as tiff:
        for n, pixels in enumerate(levels):
            about = {"description": description, "subfiletype": int(n > 0 and not description)}
            tiff.write(pixels, **about, **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for n, numbers in empty.items():
            lengths = np.array(tiff.pages[n].databytecounts)
            lengths[list(numbers)] = 0
            tiff.pages[n].tags["TileByteCounts"].overwrite(lengths.tolist())
    return path


def pyramid(pixels, step=4):
    return [pixels, middle := shrunk(pixels, step), shrunk(middle, step)]


@pytest.mark.slow
@pytest.mark.parametrize("description", [APERIO, None])
def test_every_way_of_reading(reader, tmp_path, description):
    levels = pyramid(tissue())
    path = write(tmp_path / "a.svs", levels, {1: (1, 8, 9, 23), 2: (0,)}, description)
    slide = reader.open(path, chunks=(50, 70))
    for ours, expected in zip(slide, levels, strict=True):
        assert_array_equal(reader.host(ours), expected)
    assert_array_equal(reader.host(slide[1][5:40, 60:, 1]), levels[1][5:40, 60:, 1])
    region = slide.read_region((160, 20), (50, 60), level=1)
    assert_array_equal(reader.host(region), levels[1][5:65, 40:90])
    corners = np.array([(30, -3), (40, 20), (41, 22), (170, 110), (0, 64)])
    patches = slide.read_patches(4 * corners, (40, 30), level=1)
    assert_array_equal(reader.host(patches), files.patches_of(levels[1], corners, (40, 30), 255))
    whole = reader.open(write(tmp_path / "whole.svs", levels, {}, description))
    assert_array_equal(*(reader.host(each.thumbnail(100)) for each in (slide, whole)))


def test_the_display(tmp_path):
    levels = pyramid(tissue(1024, 1536))
    slides = (ga.open(write(files.fresh(tmp_path), levels, e)) for e in ({1: (1, 30)}, {}))
    assert_array_equal(
        *(read_preview(slide._pyramid.file, slide._pyramid.layout).pixels for slide in slides)
    )


@pytest.mark.parametrize("shape", [(512, 768), (523, 781)])
def test_they_agree_with_openslide(reader, tmp_path, shape):
    openslide = pytest.importorskip("openslide")
    levels = pyramid(tissue(*shape))
    levels[2][:, :TILE] = 255  # The scanner made it from the level that has the holes.
    path = write(tmp_path / "a.svs", levels, {1: (1, 2, 8)}, compression="jpeg")
    ours, theirs = reader.open(path), openslide.OpenSlide(path)
    for n in (1, 2):
        expected = np.asarray(theirs.read_region((0, 0), n, theirs.level_dimensions[n]))[..., :3]
        errors = abs(reader.host(ours[n]).astype(int) - expected)
        assert errors.mean() < 1
        assert errors.max() <= 8


def test_a_tile_lost_from_level_0_spoils_those_above_it(tmp_path):
    levels = pyramid(tissue())
    levels[1][:TILE, :TILE] = 7
    found = ga.open(write(tmp_path / "a.svs", levels, {0: (1,)}), device="cpu")[1].compute()
    levels[0][:TILE, TILE : 2 * TILE] = 255
    assert_array_equal(found, shrunk(levels[0], 4))


def test_glass_that_was_left_out_costs_no_further_reads(tmp_path):
    levels = pyramid(tissue())
    empty = {0: range(6 * 24), 1: range(6)}
    slide = ga.open(write(tmp_path / "a.svs", levels, empty), device="cpu")
    assert not any(level.holes for level in slide._pyramid.layout.levels)
    levels[1][:TILE] = 255
    assert_array_equal(slide[1].compute(), levels[1])


def test_a_mask_gains_no_values(reader, tmp_path):
    mask = (files.picture(256, 256, 1) > 99).astype("u2") * 1000
    path = write(tmp_path / "a.tif", [mask, mask[1::2, 1::2]], {1: (0, 5)}, None)
    assert_array_equal(reader.host(reader.open(path)[1]), mask[1::2, 1::2])


def test_planes_and_large_steps(reader, tmp_path):
    path, planes = (
        tmp_path / "a.ome.tif",
        np.stack([files.picture(1280, 128, 1, n) for n in (0, 1)]),
    )
    small = planes[:, 32::64, 32::64]
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(planes, tile=(32, 32), subifds=1, metadata={"axes": "CYX"})
        tiles = iter([small[0], None])
        tiff.write(
            tiles, shape=small.shape, dtype="u1", tile=(32, 32), subfiletype=1, photometric=1
        )
    assert_array_equal(reader.host(reader.open(path)[1]), small)


def test_a_level_whose_size_was_rounded_up(reader, tmp_path):
    pixels = np.full((130, 197, 3), 90, "u1")
    path = write(tmp_path / "a.svs", [pixels, pixels[::4, ::4]], {1: range(4)})
    assert_allclose(reader.host(reader.open(path)[1]), 90)


def test_such_a_level_is_not_copied_with_its_holes(tmp_path):
    path = write(tmp_path / "a.svs", pyramid(tissue()), {1: (1,)}, compression="jpeg")
    slide = ga.open(path, device="cpu")
    with pytest.raises(ArgumentError, match="has lost tiles"):
        Copied.of(Image(slide[1], "yxc", source=slide._pyramid.source(1)))
