"""Still pictures in matplotlib, and levels for napari."""

import json

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support import files

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
plt = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@pytest.fixture
def stack(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 4000, (2, 5, 96, 128)).astype("u2")
    pixels[1] //= 10
    metadata = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "CD3"]}}
    metadata |= {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
    with tifffile.TiffWriter(path := tmp_path / "stack.ome.tif") as tiff:
        tiff.write(pixels, tile=(32, 32), subifds=1, metadata=metadata)
        tiff.write(pixels[..., ::2, ::2], tile=(32, 32), subfiletype=1)
    return path, pixels


def drawn(ax, layer=0):
    return np.asarray(ax.images[layer].get_array())


def colour_at(ax, x, y):
    """As it is rendered."""
    ax.figure.canvas.draw()
    canvas = np.asarray(ax.figure.canvas.buffer_rgba())
    across, up = ax.transData.transform((x, y))
    return tuple(canvas[int(len(canvas) - up), int(across), :3].tolist())


def bar(ax):
    (artist,) = ax.artists
    return artist.txt_label.get_text(), artist.size_bar.get_children()[0].get_width()


def zarr_with(path, pixels, changes):
    """A slide of (c, y, x), with changes to what its file says of each channel."""
    ga.to_zarr(da.from_array(pixels), path, axes="cyx", levels=1)
    root = next(file for name in ("zarr.json", ".zattrs") if (file := path / name).exists())
    metadata = json.loads(root.read_text())
    channels = metadata.get("attributes", {"ome": metadata})["ome"]["omero"]["channels"]
    for channel, change in zip(channels, changes, strict=True):
        channel.update(change)
    root.write_text(json.dumps(metadata))
    return ga.open(path)


def lit(ax):
    """Of an image whose channel n is bright in column n alone, those that are drawn."""
    return np.flatnonzero(drawn(ax)[0, :, :3].any(-1)).tolist()


def never(*_, **__):
    raise AssertionError("something was computed")


def test_a_slide_is_drawn_from_a_coarse_level(device, sample, reads):
    ax = ga.plot(slide := device.open(sample))
    assert {name for name, _ in reads} == {"level 1"}
    assert np.array_equal(drawn(ax)[..., :3], device.host(slide[1]))
    assert ax.images[0].get_extent() == [-0.5, 6143.5, 4095.5, -0.5]
    assert bar(ax) == ("500 \xb5m", 1000)


def test_a_region_with_a_lazy_mask(device, sample, reads):
    slide = device.open(sample)
    mask = ga.ndimage.gaussian_filter(slide[0][..., 0], 2, output="float32") < 150
    ax = ga.plot(slide, overlay=mask, region=(2000, 1000, 400, 300))
    assert all(region.size < 400 * 400 * 3 * 2 for _, region in reads)
    pixels = device.host(slide[0][950:1350, 1950:2450])
    assert np.array_equal(drawn(ax)[..., :3], pixels[50:-50, 50:-50])
    expected = ndimage.gaussian_filter(pixels[..., 0].astype("f4"), 2)[50:-50, 50:-50] < 150
    assert 0 < expected.mean() < 1
    assert (drawn(ax, 1)[..., 3] != 255 * expected).mean() < 1e-4
    assert ax.axis() == (1999.5, 2399.5, 1299.5, 999.5)


@pytest.mark.parametrize("lazy", [False, True])
def test_an_array_is_averaged_into_the_axes_that_are_given(device, lazy):
    values = np.random.default_rng(0).random((1200, 1200), "f4")
    array = device.xp.asarray(values)
    ax = plt.figure(figsize=(2, 2), dpi=100).add_axes((0, 0, 1, 1))
    assert ga.plot(da.from_array(array, 500) if lazy else array, contrast=(0, 2), ax=ax) is ax
    assert np.allclose(drawn(ax), values.reshape(300, 4, 300, 4).mean((1, 3)), atol=1e-5)
    assert ax.images[0].get_clim() == (0, 2)
    assert bar(ax) == ("200 px", 200)


@pytest.mark.parametrize("region", [None, (1500, 900, 700, 500), (1601.5, 1001, 60.2, 60)])
@pytest.mark.parametrize("coarser", [1, 4, 20])
def test_an_overlay_of_any_resolution_lies_on_its_pixels(region, coarser):
    image = np.zeros((2000, 3000, 3), "u1")
    image[1000:1040, 1600:1640] = (255, 0, 0)
    mask = image[::coarser, ::coarser, 0] > 0
    mask[:, : 1620 // coarser] = False
    ax = ga.plot([image, image[::2, ::2]], overlay=mask, region=region, opacity=1)
    colours = [colour_at(ax, x, 1020) for x in (1610, 1630, 1650)]
    assert np.allclose(colours, [(255, 0, 0), (0, 230, 118), (0, 0, 0)], atol=30)


def test_an_overlay_with_a_stride():
    ax = ga.plot(np.zeros((300, 400)), overlay=np.eye(8, 11), overlay_downsample=32)
    assert ax.images[1].get_extent() == [-0.5, 351.5, 255.5, -0.5]
    ax = ga.plot(
        np.zeros((300, 400)), overlay=np.ones((8, 11)), overlay_downsample=32, region=(390, 0, 9, 9)
    )
    assert (
        colour_at(ax, 392, 2) == colour_at(ax, 397, 2) == colour_at(ga.plot(np.zeros((9, 9))), 2, 2)
    )


def test_labels_and_heat_maps():
    image, labels = np.zeros((30, 40), "u1"), np.zeros((30, 40), "i4")
    labels[:10, :10], labels[:10, 10:20] = 1, 2
    ax = ga.plot(image, overlay=labels)
    assert colour_at(ax, 5, 20) == (0, 0, 0)
    assert len({colour_at(ax, x, 5) for x in (5, 15, 25)}) == 3
    ax = ga.plot(image, overlay=np.where(labels, labels / 4, np.nan))
    assert colour_at(ax, 5, 20) == (0, 0, 0) != colour_at(ax, 15, 5)
    assert ax.figure.colorbar(ax.images[-1]).mappable.get_clim() == (0.25, 0.5)


@pytest.mark.parametrize(("scale", "dtype"), [(1, "f4"), (1 / 255, "f8"), (257, "u2")])
def test_rgb_of_any_range_keeps_its_colours(scale, dtype):
    pixels = files.picture(60, 80)
    picture = drawn(ga.plot((pixels.astype(float) * scale).astype(dtype)))
    assert np.array_equal(picture[..., :3], pixels)


def test_channels_and_planes(stack):
    slide, pixels = ga.open(stack[0]), stack[1]
    assert np.array_equal(drawn(ga.plot(slide, channels="CD3")), pixels[1, 2])
    ax = ga.plot(slide, channels=0, plane=-1, overlay=pixels[1] > 200)
    assert np.array_equal(drawn(ax), pixels[0, 4])
    assert np.array_equal(drawn(ax, 1)[..., 3] > 0, pixels[1, 4] > 200)
    assert (ax.get_aspect(), bar(ax)) == (2, ("5 \xb5m", 20))
    both = drawn(ga.plot(pixels, axes="czyx", contrast=(0, 4000)))
    assert np.allclose(both[..., :2], np.dstack(pixels[:, 2]) / 4000 * 255, atol=0.51)


@pytest.mark.parametrize(("count", "shown"), [(4, 4), (5, 3), (40, 3)])
def test_of_many_channels_three_are_shown(count, shown):
    pixels = np.eye(count, dtype="u2")[:, None].repeat(2, 1)
    assert lit(ga.plot(pixels, axes="cyx")) == [*range(shown)]
    assert ga.to_napari(pixels, axes="cyx")["visible"] == [n < shown for n in range(count)]


def test_the_file_may_switch_on_any_channels(tmp_path):
    pixels = np.eye(10, dtype="u2")[:, None].repeat(2, 1)
    changes = [{"active": n in (7, 9), "label": f"round {n // 2}"} for n in range(10)]
    slide = zarr_with(tmp_path / "a.zarr", pixels, changes)
    assert lit(ga.plot(slide)) == [7, 9]
    assert np.flatnonzero(ga.to_napari(slide)["visible"]).tolist() == [7, 9]
    assert lit(ga.plot(slide, channels=["round 0", "round 2"])) == [0, 4]


def test_an_empty_window_in_the_file_is_replaced(tmp_path):
    pixels = np.array([[[100, 900]] * 600] * 2, "u2")
    window = {"min": 0, "max": 0, "start": 0, "end": 0}
    slide = zarr_with(tmp_path / "a.zarr", pixels, [{"window": window}] * 2)
    assert ga.to_napari(slide)["contrast_limits"] == [(100, 900)] * 2


def test_large_labels_that_are_close_differ():
    ax = ga.plot(np.zeros((1, 2)), overlay=np.array([[2**60 + 1, 2**60 + 2]]))
    assert len(np.unique(drawn(ax, 1)[0], axis=0)) == 2


@pytest.mark.parametrize(
    ("mpp", "expected"), [(0.004, ("100 nm", 25)), (1, ("20 \xb5m", 20)), (250, ("5 mm", 20))]
)
def test_the_scale_bar(mpp, expected):
    label, length = bar(ga.plot(np.eye(101), mpp=mpp))
    assert (label, round(length, 6)) == expected


@pytest.mark.parametrize("function", [ga.plot, ga.to_napari])
def test_an_expensive_image_is_refused_before_any_work(function, sample):
    huge, slide = da.zeros((100_000, 100_000), chunks=5000), ga.open(sample)
    with dask.config.set(scheduler=never):
        with pytest.raises(ArgumentError, match=r"GiB, and the limit is 1\.00 GiB.*limit="):
            function(huge)
        with pytest.raises(ArgumentError, match=r"limit is 10\.00 MiB"):
            function(ga.color.rgb2hed(slide[0]), limit="10 MiB")
    assert not plt.get_fignums()


def test_an_overlay_counts_towards_the_limit(sample):
    slide = ga.open(sample)
    with dask.config.set(scheduler=never), pytest.raises(ArgumentError, match="region="):
        ga.plot(slide, overlay=slide[0][..., 0] > 9, limit="30 MiB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": (1, 2)}, "four numbers"),
        ({"region": (90, 0, 5, 5)}, "holds none"),
        ({"region": (5, 5, -2, 5)}, "holds none"),
        ({"channels": "DAPI"}, "red.*not 'DAPI'"),
        ({"channels": []}, "indices or names"),
        ({"plane": 1}, "plane needs"),
        ({"contrast": (5, 5)}, "low, high"),
        ({"opacity": 2}, "opacity"),
        ({"limit": "lots"}, "limit must be"),
        ({"mpp": 0}, "mpp"),
        ({"ax": np.empty(2, object)}, "one matplotlib Axes"),
        ({"overlay": np.ones((80, 60))}, "cover the whole image"),
        ({"overlay": np.ones((60, 80, 3))}, "pick a channel"),
        ({"overlay": np.ones((2, 7, 60, 80))}, "overlay"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        ga.plot(files.picture(60, 80), **options)
    assert not plt.get_fignums()


def test_napari_gets_lazy_numpy_levels_in_small_blocks(device, sample):
    slide = device.open(sample)
    with dask.config.set(scheduler=never):
        layer = ga.to_napari(slide)
    assert (layer["rgb"], layer["contrast_limits"], layer["scale"]) == (True, (0, 255), (0.5, 0.5))
    assert layer["data"][0].chunksize == (1024, 1024, 3)
    for ours, level in zip(layer["data"], slide, strict=True):
        part = ours[200:1100, 300:400].compute()
        assert type(part) is np.ndarray
        assert np.array_equal(part, device.host(level[200:1100, 300:400]))


def test_napari_gets_channels_with_their_contrast(device, stack):
    layer, pixels = ga.to_napari(device.open(stack[0])), stack[1]
    assert (layer["name"], layer["channel_axis"]) == (["DAPI", "CD3"], 0)
    assert layer["scale"] == (2, 0.5, 0.25)
    assert layer["data"][0].chunksize == (1, 1, 96, 128)
    assert np.array_equal(layer["data"][0].compute(), pixels)
    expected = np.percentile(pixels[:, 2, ::2, ::2], (0.1, 99.9), (1, 2)).T
    assert np.allclose(layer["contrast_limits"], expected)


def test_napari_gets_planar_rgb_interleaved(tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path), tmp_path / "a.ome.zarr", levels=2)
    layer = ga.to_napari(ga.open(tmp_path / "a.ome.zarr"))
    assert layer["rgb"]
    assert np.array_equal(layer["data"][0].compute(), pixels)


def test_a_mask_that_was_assigned_is_not_ignored():
    values = da.ones((40, 40), chunks=20)
    values[:5] = np.ma.masked
    with pytest.raises(ArgumentError, match="mask"):
        ga.plot(values)
