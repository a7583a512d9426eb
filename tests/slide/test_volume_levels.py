"""Pyramids whose levels have fewer planes, as other programs write them."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.errors import ArgumentError
from gpuarrays.viewer.image import Image
from gpuarrays.viewer.layer import Layer, Tile
from tests.support import pyramids

VOLUME = np.random.default_rng(0).integers(0, 4000, (2, 35, 90, 101), "u2")
SPACING = (0.5, 1, 1)
FACTORS = [(1, 1, 1), (2, 1, 1), (2, 2, 2), (4, 4, 4), (16, 4, 8)]
"""Only z is halved, then all but z, then all, and then each axis in a way of its own."""


@pytest.fixture(scope="module", params=[False, True], ids=["up", "down"])
def stored(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("volume") / "a.zarr"
    return path, pyramids.write(path, VOLUME, SPACING, FACTORS, round_down=request.param)


@pytest.fixture
def slide(stored):
    return ga.open(stored[0], device="cpu")


def plane_of(level, factor, z):
    return level[:, min(z // factor[0], level.shape[1] - 1)]


def test_each_level_has_its_own_pixels_and_steps(reader, stored):
    slide, levels = reader.open(stored[0]), stored[1]
    assert slide.downsamples == (1, 1, 2, 4, 6)
    assert (slide.spacing["z"], slide.origin["z"]) == (0.5, 0)
    for number, (level, (_, down, across)) in enumerate(zip(levels, FACTORS, strict=True)):
        assert_array_equal(reader.host(slide.channel(1, number)), level[1])
        expected = level[..., 16 // down :, 40 // across :][..., :5, :6]
        assert_array_equal(reader.host(slide.read_region((40, 16), (6, 5), number)), expected)
        assert_array_equal(reader.host(slide.read_patches([(40, 16)], (6, 5), number))[0], expected)


def test_coordinates_are_the_centres_of_each_levels_voxels(slide):
    pytest.importorskip("xarray")
    for number, factor in enumerate(FACTORS):
        image = slide.to_xarray(number)
        for axis, step, by in zip("zyx", SPACING, factor, strict=True):
            assert_allclose(image[axis], step * (by * np.arange(image.sizes[axis]) + (by - 1) / 2))
        assert slide.with_pixels(image).spacing["z"] == SPACING[0] * factor[0]


def test_a_result_of_a_level_gets_its_steps(slide):
    for number, factor in enumerate(FACTORS):
        mask = slide.channel(0, number) > 9
        result = slide.with_pixels(mask, axes="zyx" if len(mask) == len(VOLUME) else None)
        assert result.spacing == dict(zip("zyx", np.multiply(SPACING, factor), strict=True))
        assert result.origin["z"] == SPACING[0] * (factor[0] - 1) / 2
    assert slide.with_pixels(slide[0].max(1)).axes == "cyx"


def test_another_pixel_size_keeps_the_planes_unless_it_names_z(slide, stored):
    assert_array_equal(slide.at(mpp=(2, 2, 1))[0][:, :17, :, :50], stored[1][2][:, :17, :, :50])
    expected = pyramids.means(VOLUME, (2, 2))
    assert_allclose(slide.at(mpp=2)[0], expected[..., :50], atol=1)
    assert_allclose(slide.read_patches([(0, 0)], 8, mpp=2)[0], expected[..., :8, :8], atol=1)


@pytest.mark.parametrize("number", range(len(FACTORS)))
@pytest.mark.parametrize("given", [0, 1, 3])
def test_the_labels_of_a_patch_have_its_planes(reader, stored, number, given):
    slide, shape = reader.open(stored[0]), stored[1][given].shape[1:]
    labels = np.broadcast_to(np.arange(shape[0], dtype="u1")[:, None, None], shape).copy()
    (batch,) = slide.patches(4, locations=[(8, 8)], level=number, labels=labels)
    centres = (np.arange(batch.pixels.shape[2]) + 0.5) * FACTORS[number][0]
    expected = np.minimum(centres // FACTORS[given][0], shape[0] - 1)[None, :, None, None]
    assert_array_equal(reader.host(batch.labels), np.tile(expected, (1, 1, 4, 4)))


def test_a_view_shows_the_plane_that_holds_the_one_asked_for(slide, stored):
    layer = Layer.of(Image.of(slide))
    assert [grid.level for grid in layer.grids] == [0, 0, 2, 3]
    for z in range(VOLUME.shape[1]):
        for number, grid in enumerate(layer.grids[1:], 1):
            pixels = layer.cutout([Tile(0, number, (z,), (0, 1), 0, 0)]).pixels().compute()
            expected = plane_of(stored[1][grid.level], FACTORS[grid.level], z)
            assert_array_equal(pixels.transpose(2, 0, 1), expected)


@pytest.mark.parametrize("number", [0, 1, 3, 4])
def test_an_overlay_may_have_the_planes_of_any_level(slide, stored, number):
    plt = pytest.importorskip("matplotlib.figure")
    heat = stored[1][number].astype("f4")
    layer = Layer.over(Image.of(slide), heat[0])
    assert layer.downsample == FACTORS[number][:0:-1]
    for z in (0, 7, 34):
        expected = plane_of(heat, FACTORS[number], z)[0]
        ax = ga.plot(slide, overlay=heat[0], plane=z, channels=0, ax=plt.Figure().subplots())
        assert_array_equal(ax.images[0].get_array(), VOLUME[0, z])
        assert_array_equal(ax.images[1].get_array(), expected)
        assert_array_equal(
            layer.cutout([Tile(0, 1, (z,), (0,), 0, 0)]).pixels()[0, 0], expected[0, 0]
        )
    with pytest.raises(ArgumentError, match="does not suit"):
        Layer.over(Image.of(slide), VOLUME[0, :30])


def test_a_thumbnail_and_info_give_the_planes_of_a_level(slide, stored):
    height, width = stored[1][3].shape[2:]
    assert slide.thumbnail((width, height)).shape[:2] == stored[1][3].shape[:2]
    told = json.loads(CliRunner().invoke(app, ["info", "--json", str(stored[0])]).stdout)
    assert [tuple(each["shape"]) for each in told["levels"]] == [a.shape for a in stored[1]]
    assert told["levels"][0]["tile_shape"] == [8, 32, 32]


def test_the_limit_of_a_plot_counts_the_planes_that_it_decodes(slide):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    ga.plot(slide, channels=0, ax=ax, limit=8 * VOLUME[0, 0].nbytes)
    with pytest.raises(ArgumentError, match="limit"):
        ga.plot(slide, channels=0, ax=ax, limit=7 * VOLUME[0, 0].nbytes)


def test_blocks_hold_whole_chunks(stored):
    for chunks in ("auto", "40 KiB", 64):
        level = ga.open(stored[0], device="cpu", chunks=chunks)[0]
        for sizes, edge in zip(level.chunks, (1, 8, 32, 32), strict=True):
            assert not np.mod(sizes[:-1], edge).any()
