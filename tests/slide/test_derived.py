"""`Slide.with_pixels` and `Slide.at`."""

import logging
import pickle

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pytest
import tifffile
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Description
from gpuarrays.slide.derived import Derived
from tests.support.files import fresh, patches_of, picture, pyramid
from tests.support.zarrs import read

PIXELS = picture(200, 260)


def halved(pixels):
    height, width = (n // 2 for n in pixels.shape[:2])
    squares = pixels[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1)
    return np.rint(squares.mean((1, 3))).astype(pixels.dtype)


@pytest.fixture
def scan(tmp_path):
    return pyramid(tmp_path / "scan.tif", [PIXELS, halved(PIXELS), halved(halved(PIXELS))], 0.25)


@pytest.fixture
def stack(tmp_path):
    """Of (t, c, z, y, x), with everything that a file can say of it."""
    pixels = np.random.default_rng(0).integers(0, 4000, (2, 3, 6, 40, 60), "u2")
    ga.to_zarr(pixels, path := tmp_path / "stack.zarr", axes="tczyx", mpp=(0.5, 0.5, 2))
    group = zarr.open_group(path)
    ome = group.attrs["ome"]
    (multiscale,), channels = ome["multiscales"], ome["omero"]["channels"]
    multiscale["axes"][0]["unit"] = "second"
    scale, translation = multiscale["datasets"][0]["coordinateTransformations"]
    scale["scale"][0], translation["translation"] = 30, [5, 0, -4, 100, 200]
    for channel, name, colour in zip(channels, "ABC", ("0000FF", "FF00FF", "FFFF00"), strict=True):
        channel |= {"label": name, "color": colour}
        channel["window"] |= {"start": 10, "end": 900}
    group.attrs["ome"] = ome
    return ga.open(path, device="cpu")


class TestWithPixels:
    @pytest.mark.parametrize("kind", [da.asarray, np.asarray])
    def test_saving_keeps_the_calibration_and_the_colours(self, stack, tmp_path, kind):
        smooth = kind(ga.ndimage.gaussian_filter(stack[0], 1, axes=(3, 4)))
        ga.to_zarr(stack.with_pixels(smooth), tmp_path / "a.zarr")
        (ours, levels), (theirs, _) = read(tmp_path / "a.zarr"), read(stack.path)
        assert_array_equal(levels[0], smooth)
        assert ours["multiscales"] == theirs["multiscales"]
        assert ours["omero"] == theirs["omero"]

    def test_the_steps_follow_from_the_shape(self, stack):
        result = stack.with_pixels(np.zeros((2, 3, 12, 10, 15), "u2"))
        assert result.spacing == {"t": 30, "c": None, "z": 1, "y": 2, "x": 2}
        # The outer edges stay where they were.
        assert result.origin == {"t": 5, "c": None, "z": -4.5, "y": 100.75, "x": 200.75}

    def test_a_whole_factor_is_found_though_the_shape_is_rounded(self, stack):
        for pixels in (stack[0][..., ::3, ::3], stack[0][..., :39:3, ::3]):
            assert stack.with_pixels(pixels).mpp == (1.5, 1.5)

    def test_a_thumbnail_covers_the_whole_extent(self, scan):
        slide = ga.open(scan, device="cpu")
        assert slide.with_pixels(slide.thumbnail(9)).mpp == pytest.approx((65 / 9, 50 / 7))

    def test_steps_that_differ_may_become_square(self, scan):
        slide = ga.open(scan, mpp=(0.5, 1), device="cpu")
        assert slide.with_pixels(np.zeros((400, 260))).mpp == (0.5, 0.5)

    @pytest.mark.parametrize(
        ("shape", "axes", "names"),
        [
            ((2, 3, 40, 60), "tcyx", ("A", "B", "C")),
            ((2, 6, 40, 60), "tzyx", None),
            ((3, 20, 30), "cyx", ("A", "B", "C")),
            ((40, 60), "yx", None),
            ((2, 5, 6, 40, 60), "tczyx", None),
        ],
    )
    def test_the_axes_follow_from_the_shape(self, stack, shape, axes, names):
        result = stack.with_pixels(np.zeros(shape))
        assert (result.axes, result.channel_names) == (axes, names)

    @pytest.mark.parametrize(("shape", "axes"), [((20, 30, 3), "yxc"), ((3, 20, 30), "cyx")])
    def test_an_image_may_gain_channels(self, stack, shape, axes):
        grey = stack.with_pixels(np.zeros((40, 60)))
        result = grey.with_pixels(np.zeros(shape), channel_names=[*"abc"])
        assert (result.axes, result.channel_names, result.mpp) == (axes, (*"abc",), (1, 1))

    def test_axes_that_are_in_doubt_have_to_be_given(self, stack):
        with pytest.raises(ArgumentError, match="'cyx' or 'zyx'; give axes="):
            stack.with_pixels(np.zeros((4, 40, 60)))
        assert stack.with_pixels(np.zeros((60, 40, 4)), axes="xyz").spacing["z"] == 3

    @pytest.mark.parametrize(
        ("shape", "message"),
        [
            ((2, 3, 6, 20, 60), "other proportions"),
            ((2, 3, 6, 60, 40), "other proportions"),
            ((2, 3, 6, 38, 60), "other proportions"),
            ((1, 3, 6, 40, 60), "differs along t"),
            ((40,), "no axes y and x"),
            ((1, 2, 3, 6, 40, 60), "no axes y and x"),
            ((0, 60), "not the shape"),
        ],
    )
    def test_an_extent_that_cannot_match_is_refused(self, stack, shape, message):
        with pytest.raises(ArgumentError, match=message):
            stack.with_pixels(np.zeros(shape))

    @given(st.integers(1, 5000), st.integers(1, 5000), st.floats(0.2, 300), st.data())
    def test_any_rounding_of_a_scaled_size_is_taken(self, height, width, factor, data):
        slide = ga.Slide(Derived([da.zeros((height, width))], "yx", Description(), [(1, 1)]))
        rounded = data.draw(st.sampled_from([np.floor, np.ceil, np.rint]))
        shape = tuple(max(1, int(rounded(n / factor))) for n in (height, width))
        assert slide.with_pixels(da.zeros(shape))[0].shape == shape

    def test_windows_go_with_the_dtype(self, stack, tmp_path):
        ga.to_zarr(stack.with_pixels(stack[0] / 4000), tmp_path / "a.zarr")
        channels = read(tmp_path / "a.zarr")[0]["omero"]["channels"]
        assert [each["color"] for each in channels] == ["0000FF", "FF00FF", "FFFF00"]
        assert all(each["window"]["end"] <= 1 for each in channels)

    def test_a_list_gives_a_pyramid(self, scan, reads):
        slide = ga.open(scan, device="cpu")
        result = slide.with_pixels([255 - level for level in slide[1:]])
        assert (result.mpp, result.downsamples, reads) == ((0.5, 0.5), (1, 2), [])
        assert_array_equal(result.thumbnail(65), 255 - halved(halved(PIXELS)))
        assert {name for name, _ in reads} == {"level 2"}

    @pytest.mark.parametrize(
        "levels",
        [lambda s: s[::-1], lambda s: [s[0], s[1] / 2], lambda s: [s[0], s[0]], lambda s: []],
    )
    def test_a_list_that_is_no_pyramid_is_refused(self, scan, levels):
        slide = ga.open(scan, device="cpu")
        with pytest.raises(ArgumentError, match="levels"):
            slide.with_pixels(levels(slide))

    def test_a_conversion_says_what_it_lacks(self, tmp_path, caplog):
        labels = {"cells": np.ones((200, 260), "u4")}
        ga.to_zarr(PIXELS, tmp_path / "a.zarr", axes="yxc", labels=labels)
        tifffile.imwrite(tmp_path / "a.tif", PIXELS, iccprofile=b"x" * 200, description="Jo Bloggs")
        for name, missing in (("a.zarr", "label images: cells"), ("a.tif", "the ICC profile")):
            slide = ga.open(tmp_path / name, device="cpu")
            with caplog.at_level(logging.WARNING, "gpuarrays"):
                ga.to_zarr(slide.with_pixels(slide[0] // 2), out := fresh(tmp_path, ".zarr"))
            assert missing in caplog.text
        assert "Bloggs" not in (out / "zarr.json").read_text()

    def test_it_pickles_small_and_shows_itself_without_computing(self, scan, reads):
        slide = ga.open(scan, device="cpu")
        result = slide.with_pixels(ga.color.rgb2gray(slide[0]))
        assert "yx (200, 260) float64" in repr(result)
        assert "260 &times; 200" in result._repr_html_()
        assert not reads
        result.read_patches([(0, 0)], 8)
        pickled = pickle.dumps(result)
        assert len(pickled) < 20_000
        assert_array_equal(pickle.loads(pickled).read_region((5, 5), (9, 9)), result[0][5:14, 5:14])

    def test_plots_and_views_have_its_scale_and_pixels(self, scan):
        slide = ga.open(scan, device="cpu")
        result = slide.with_pixels(255 - slide[1])
        ours, theirs = (
            ga.plot(result),
            ga.plot(255 - halved(PIXELS), mpp=0.5, ax=plt.figure().gca()),
        )
        assert_array_equal(ours.images[0].get_array(), theirs.images[0].get_array())
        assert [t.get_text() for t in ours.texts] == [t.get_text() for t in theirs.texts]
        plt.close("all")
        assert ga.to_napari(result)["scale"] == (0.5, 0.5)
        ga.view(result, overlay=slide.with_pixels(slide[2][..., 0] > 100)).close()


RESULTS = {
    "point-wise": lambda x: 255 - x // 2,
    "colour": lambda x: ga.color.rgb2hed(x, dtype="f4")[..., 0],
    "channels first": lambda x: x.transpose(2, 0, 1) // 2,
    "less its mean": lambda x: x - x.mean(axis=(0, 1)),
    "times a ramp": lambda x: x * da.from_array(np.linspace(0, 1, 260)[:, None], asarray=False),
    "flipped": lambda x: x[::-1] // 2,
    "filtered": lambda x: ga.ndimage.uniform_filter(x, (3, 3, 1)),
    "a user's blocks": lambda x: x.map_blocks(lambda block: block // 3),
    "eager": lambda x: x.compute(),
}


class TestEagerReads:
    @pytest.mark.parametrize("name", RESULTS)
    def test_they_are_those_of_the_array(self, reader, scan, name):
        if name == "times a ramp" and reader.xp is not np:
            pytest.skip("CuPy takes no NumPy operand")
        slide = reader.open(scan, chunks=64)
        array = RESULTS[name](slide[0])
        result = slide.with_pixels(array, axes="cyx" if name == "channels first" else None)
        pixels, y = reader.host(array), result.axes.index("y")
        background = 255 * (pixels.dtype == np.uint8)
        scattered = np.random.default_rng(0).integers(-40, 280, (40, 2))
        grid = [(x, y) for y in range(0, 200, 30) for x in range(0, 260, 40)]
        for corners, size in ((scattered, (21, 33)), (grid, (40, 30)), ([(-1, -1)], (300, 220))):
            wanted = patches_of(pixels, corners, size, background, y)
            assert_array_equal(reader.host(result.read_patches(corners, size)), wanted, strict=True)
        for corner in ((250, -3), (900, 900)):
            wanted = patches_of(pixels, [corner], (20, 10), background, y)[0]
            assert_array_equal(reader.host(result.read_region(corner, (20, 10))), wanted)
        squares = np.moveaxis(pixels, (y, y + 1), (0, 1)).reshape(50, 4, 65, 4, -1).mean((1, 3))
        small = np.moveaxis(reader.host(result.thumbnail(65)), (y, y + 1), (0, 1))
        assert_allclose(small.reshape(squares.shape), squares, atol=0.501)

    def test_a_result_is_the_callers_own(self, scan):
        result = ga.open(scan, device="cpu").with_pixels(pixels := PIXELS.copy())
        result.read_region((0, 0), (260, 200))[...] = 0
        result.thumbnail()[...] = 0
        assert_array_equal(pixels, PIXELS)

    def test_a_normalised_slide_is_read_as_patches_of_the_same_places(self, reader, sample, reads):
        slide = reader.open(sample)
        normal = slide.with_pixels(ga.color.Macenko.fit(slide).normalize(slide[0]))
        ours, theirs = (each.patches(128, 16, shuffle=True) for each in (normal, slide))
        assert_array_equal(ours.locations, theirs.locations)
        assert 0 < len(ours.locations) < len(slide.patches(128, tissue=0).locations)
        inner = slide.patches(128, locations=[(640, 512), (100, 900), (1000, 128)]).locations
        reads.clear()
        (batch,) = normal.patches(128, locations=inner)
        assert not reads
        for pixels, (x, y) in zip(reader.host(batch.pixels), batch.locations, strict=True):
            assert_array_equal(pixels, reader.host(normal[0][y : y + 128, x : x + 128]))

    def test_a_statistic_of_the_whole_is_computed_once(self, scan, reads):
        slide = ga.open(scan, device="cpu")
        result = slide.with_pixels(slide[0] - slide[0].mean())
        pickled = pickle.dumps(result.patches(20, 4, tissue=0))
        for _ in range(2):  # As by a loader's worker processes.
            assert len(list(pickle.loads(pickled))) > 30
        assert sum(region.size for _, region in reads) == PIXELS.size

    def test_blocks_that_a_cluster_holds(self, scan):
        with Client(processes=False, n_workers=1, dashboard_address=None):
            slide = ga.open(scan, device="cpu", chunks=64)
            result = slide.with_pixels((slide[0] // 2).persist())
            assert_array_equal(result.read_patches([(60, 60)], 9)[0], PIXELS[60:69, 60:69] // 2)
            assert_array_equal(result.thumbnail(130), halved(PIXELS // 2))

    def test_forked_workers_do_not_wait_for_their_parents_cluster(self, scan):
        torch = pytest.importorskip("torch")

        def first(pixels):
            dataset = ga.interop.torch.PatchDataset(slide.with_pixels(pixels).patches(9, tissue=0))
            options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
            return next(iter(torch.utils.data.DataLoader(dataset, None, **options))).pixels[0]

        with Client(processes=False, n_workers=1, dashboard_address=None):
            slide = ga.open(scan, device="cpu", chunks=64)
            assert_allclose(first(slide[0] - slide[0].mean()), PIXELS[:9, :9] - PIXELS.mean())
            assert_array_equal(first(slide[0].cumsum(0, "i8")), PIXELS[:9, :9].cumsum(0))
            with pytest.raises(ArgumentError, match="num_workers=0"):
                first((slide[0] // 2).persist())


class TestAt:
    @pytest.mark.parametrize(
        ("mpp", "level", "downsamples"),
        [(0.325, 0, (1, 2 / 1.3, 4 / 1.3)), (0.65, 1, (1, 2 / 1.3)), (1.3, 2, (1,))],
    )
    def test_it_averages_the_best_level(self, reader, scan, reads, mpp, level, downsamples):
        slide = reader.open(scan, chunks=64)
        result = slide.at(mpp=mpp)
        assert (result.mpp, reads) == ((mpp, mpp), [])
        assert result.downsamples == pytest.approx(downsamples)
        assert result.origin["x"] == pytest.approx((mpp - 0.25) / 2)
        found = reader.host(result[0])
        assert {name for name, _ in reads} == {f"level {level}"}
        assert found.shape == (round(50 / mpp), round(65 / mpp), 3)
        # Ten samples to a pixel make each result 13 whole ones.
        fine = reader.host(slide[level]).repeat(10, 0).repeat(10, 1)
        rows, columns = (n // 13 for n in fine.shape[:2])
        means = fine[: 13 * rows, : 13 * columns].reshape(rows, 13, columns, 13, 3).mean((1, 3))
        assert_allclose(found[:rows, :columns], means, atol=0.501)

    def test_it_interpolates_to_enlarge(self, reader, scan):
        result = reader.open(scan).at(mpp=0.125)
        wanted = Image.fromarray(PIXELS).resize((520, 400), Image.Resampling.BILINEAR)
        assert_allclose(reader.host(result[0]).astype(int), np.asarray(wanted), atol=1)
        assert result.downsamples == (1, 2, 4, 8)

    def test_a_levels_own_size_gives_that_level(self, tmp_path):
        fine = picture(203, 263)
        slide = ga.open(pyramid(tmp_path / "a.tif", [fine, halved(fine)], 0.25), device="cpu")
        for mpp in (0.5, 0.25 * slide.downsamples[1]):
            assert_array_equal(slide.at(mpp=mpp)[0][:101, :131], halved(fine))

    def test_labels_take_the_nearest_value(self, reader, tmp_path):
        labels = np.kron(np.arange(30).reshape(5, 6) * 7, np.ones((9, 9), int)).astype("u1")
        image = np.zeros((45, 54), "u1")
        ga.to_zarr(image, tmp_path / "a.zarr", mpp=1, labels={"cells": labels})
        cells = reader.open(tmp_path / "a.zarr").labels["cells"]
        for mpp in (0.4, 2.2):
            rows, columns = ((np.arange(round(n / mpp)) + 0.5) * mpp for n in labels.shape)
            wanted = labels[np.ix_(rows.astype(int).clip(0, 44), columns.astype(int).clip(0, 53))]
            assert_array_equal(reader.host(cells.at(mpp=mpp)[0]), wanted)

    def test_a_volume_keeps_its_other_axes(self, stack):
        result = stack.at(mpp=1)
        assert result.spacing == {"t": 30, "c": None, "z": 2, "y": 1, "x": 1}
        assert (result[0].shape, result.channel_names) == ((2, 3, 6, 20, 30), ("A", "B", "C"))
        cubes = stack.at(mpp=(1, 1, 1))
        assert (cubes[0].shape, cubes.origin["z"]) == ((2, 3, 12, 20, 30), -4.5)

    def test_finer_planes_need_no_finer_level(self, tmp_path, reads):
        ga.to_zarr(np.ones((4, 64, 64)), tmp_path / "a.zarr", axes="zyx", mpp=(1, 1, 8), levels=3)
        cubes = ga.open(tmp_path / "a.zarr", device="cpu").at(mpp=(4, 4, 4))
        assert_allclose(cubes[0], np.ones((8, 16, 16)))
        assert {name for name, _ in reads} == {"level 2"}

    def test_slides_of_two_scanners_share_a_loader(self, scan):
        slides = [ga.open(scan, mpp=mpp, device="cpu").at(mpp=0.6) for mpp in (0.25, 0.23)]
        for batch in ga.patches(slides, 32, 5, tissue=0, shuffle=True):
            for pixels, corner, n in zip(batch.pixels, batch.locations, batch.slides, strict=True):
                assert_array_equal(pixels, slides[n].read_region(corner, (32, 32)))

    def test_coarser_levels_are_read_in_place_when_pixels_are_made_square(self, scan):
        slide = ga.open(scan, mpp=(0.5, 0.25), device="cpu")
        result, wanted = slide.at(mpp=0.5), slide[2][20:28, 30:38]
        assert_array_equal(result.read_region((120, 40), (8, 8), 1), wanted)
        assert_array_equal(result.read_patches([(120, 40)], 8, 1)[0], wanted)
        assert result.patches(10, level=1, tissue=0).locations[-1].tolist() == [240, 80]
        assert_array_equal(
            result.read_patches([(120, 40)], 8, mpp=2), slide.read_patches([(120, 80)], 8, mpp=2)
        )

    def test_an_overlay_may_have_pixels_of_another_shape(self, scan):
        slide = ga.open(scan, mpp=(0.5, 0.25), device="cpu")
        mask = slide.with_pixels(slide[0][..., 0] > 100)
        for image, overlay in ((slide.at(mpp=1), mask), (slide, mask.at(mpp=1))):
            below, above = ga.plot(image, overlay=overlay).images
            assert above.get_extent() == below.get_extent()
        plt.close("all")

    def test_an_unknown_step_is_refused(self, tmp_path):
        tifffile.imwrite(tmp_path / "a.tif", PIXELS)
        with pytest.raises(ArgumentError, match=r"ga\.open\(mpp=\)"):
            ga.open(tmp_path / "a.tif", device="cpu").at(mpp=1)
