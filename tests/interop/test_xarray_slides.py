"""Slides as DataArrays, DataArrays as slides, and the backend of xarray."""

import json
import os
import pickle

import dask
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.slide.slide import description_of
from tests.support import files, installed
from tests.support.arrays import tasks_in
from tests.support.clusters import run_script

xr = pytest.importorskip("xarray")
from gpuarrays.interop.xarray_backend import Backend  # noqa: E402

PIXELS = np.random.default_rng(0).integers(0, 4000, (2, 3, 4, 64, 96)).astype("u2")
STEPS = {"t": 30, "z": 2, "y": 0.499, "x": 0.2527}
ORIGIN = {"t": 60, "z": -3, "y": 12_000.5, "x": 23_456.7}
CHANNELS = [
    {"name": "DAPI", "color": "0000FF", "window": (10, 3000)},
    {"name": "CD3", "color": "FF8800", "window": (20, 2000)},
    {"name": "CD8", "color": "00FF88", "window": (30, 1000)},
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("xarray") / "stack.ome.zarr"
    ga.to_zarr(PIXELS, path, axes="tczyx", mpp=(1, 1, 1), channels=CHANNELS, levels=2, chunks=32)
    root = json.loads((path / "zarr.json").read_text())
    (multiscale,) = root["attributes"]["ome"]["multiscales"]
    multiscale["axes"][0]["unit"] = "second"
    for factor, dataset in zip((1, 2), multiscale["datasets"], strict=True):
        scale, translation = dataset["coordinateTransformations"]
        steps = np.array([STEPS.get(axis, 1) for axis in "tczyx"])
        factors, origin = np.array([1, 1, 1, factor, factor]), [ORIGIN.get(a, 0) for a in "tczyx"]
        scale["scale"] = (steps * factors).tolist()
        translation["translation"] = (origin + steps * (factors - 1) / 2).tolist()
    (path / "zarr.json").write_text(json.dumps(root))
    return path


@pytest.fixture
def image(store):
    return ga.open(store, device="cpu").to_xarray()


def written(image, folder, **options):
    ga.to_zarr(image, path := files.fresh(folder, ".ome.zarr"), **options)
    return ga.open(path, device="cpu")


def known(values):
    return {axis: value for axis, value in values.items() if value is not None}


def test_a_level_has_the_coordinates_of_its_pixels(reader, store, reads):
    slide = reader.open(store)
    fine, coarse = slide.to_xarray(), slide.to_xarray(-1)
    assert (fine.dims, fine.name, fine.data.name) == (tuple("tczyx"), "image", slide[0].name)
    assert fine.c.values.tolist() == ["DAPI", "CD3", "CD8"]
    assert [fine[axis].units for axis in STEPS] == ["second", *["micrometer"] * 3]
    for axis, step in STEPS.items():
        assert_allclose(fine[axis], ORIGIN[axis] + step * np.arange(fine.sizes[axis]))
    assert_allclose(coarse.x, fine.x.coarsen(x=2).mean(), rtol=1e-12)
    assert not reads
    part = fine.sel(c="CD3", t=90, x=slice(23_460, None)).compute()
    assert_array_equal(reader.host(part.data), PIXELS[1, 1, ..., 14:])


def test_what_is_known_survives_operations_and_selections(device, store, tmp_path):
    smooth = ga.ndimage.gaussian_filter(device.open(store).to_xarray(), 1, output="f4")
    part = smooth.sel(c=["CD8", "DAPI"]).isel(z=[2], y=slice(5, 50), x=slice(1, None, 3))
    found = written(part.transpose("x", "c", "z", "t", "y"), tmp_path)
    assert (found.axes, found.channel_names) == ("tczyx", ("CD8", "DAPI"))
    assert known(found.spacing) == STEPS | {"x": 0.7581}
    moved = {"z": 1, "y": ORIGIN["y"] + 5 * 0.499, "x": ORIGIN["x"] + 0.2527}
    assert known(found.origin) == pytest.approx(ORIGIN | moved, rel=1e-12)
    channels = [(each.colour, each.window) for each in description_of(found).channels]
    assert channels == [("00FF88", (30, 1000)), ("0000FF", (10, 3000))]
    expected = ndimage.gaussian_filter(PIXELS, (0, 0, 1, 1, 1), output="f4")
    assert_allclose(found[0], expected[:, [2, 0], 2:3, 5:50, 1::3], atol=1e-2)


def test_one_plane_of_one_channel(image, tmp_path):
    plane = image.sel(c="CD3").isel(t=1, z=0)
    found = written(plane, tmp_path)
    (channel,) = description_of(found).channels
    assert (found.axes, found.mpp) == ("yx", (0.2527, 0.499))
    assert (channel.name, channel.colour, channel.window) == ("CD3", "FF8800", (20, 2000))
    assert found.to_xarray().c == "CD3"
    for other in (plane / 4000, ga.ndimage.laplace(plane, output="u2")):
        assert description_of(written(other, tmp_path)).channels[0].window != (20, 2000)


def test_coordinates_in_other_units_and_single_precision(image, tmp_path):
    units = {"y": "mm", "x": "\N{MICRO SIGN}m", "t": "min"}
    values = {"y": image.y / 1000, "x": image.x.astype("f4"), "t": image.t / 60}
    coords = {a: (a, values[a].values, {"units": unit}) for a, unit in units.items()}
    found = written(image.assign_coords(coords).rename(y="row", c="band"), tmp_path)
    assert known(found.spacing) == pytest.approx(STEPS, rel=1e-4)
    assert known(found.origin) == pytest.approx(ORIGIN, rel=1e-7)
    assert found.channel_names == ("DAPI", "CD3", "CD8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.isel(z=[0, 1, 3]), "along 'z' are not evenly spaced.*drop_vars"),
        (lambda x: x.isel(y=slice(None, None, -1)), "along 'y'.*sortby"),
        (lambda x: x.assign_coords(t=["before", "after"]), "along 't'"),
        (lambda x: x[0, 0, 0, 0], "expected an image"),
    ],
)
def test_what_a_slide_cannot_hold_is_refused(image, tmp_path, change, message):
    with pytest.raises(ArgumentError, match=message):
        written(change(image), tmp_path)


def test_unknown_axes_and_an_unknown_pixel_size(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS[0], photometric="minisblack")
    slide = ga.open(path, device="cpu")
    coarse = slide.with_pixels(slide[0][..., ::4, ::4]).to_xarray()
    assert (slide.axes, coarse.dims) == ("qqyx", ("q0", "q1", "y", "x"))
    assert coarse.x[:2].values.tolist() == [1.5, 5.5]
    assert "units" not in coarse.x.attrs
    assert (slide.with_pixels(coarse).axes, written(coarse, tmp_path).mpp) == ("qqyx", None)


def test_xarray_saves_it_without_the_text_of_the_file(tmp_path):
    tags = [(34675, "B", 5, b"icc\0\0", True)]
    options = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "software": "Jane Doe"}
    tifffile.imwrite(path := tmp_path / "a.tif", files.picture(40, 50), extratags=tags, **options)
    image = ga.open(path, device="cpu").to_xarray()
    assert "Jane" not in json.dumps(image.to_dict())
    image.to_dataset().to_zarr(tmp_path / "a.zarr", zarr_format=2)
    back = xr.open_zarr(tmp_path / "a.zarr").image
    found = written(ga.ndimage.median_filter(back, 3), tmp_path)
    assert (found.icc_profile, found.mpp) == (b"icc\0\0", (0.5, 0.5))
    assert found.channel_names == ("red", "green", "blue")
    for other in (back[..., ::-1], back[..., 0], ga.color.rgb2hsv(back)):
        assert written(other, tmp_path).icc_profile is None


def test_its_name_and_attributes_are_saved_on_request_or_said_to_be_lost(image, tmp_path, caplog):
    written(image, tmp_path)
    written(xr.DataArray(image.data, dims=image.dims), tmp_path)
    assert not caplog.text
    noted = image.rename("smooth").assign_attrs(patient="Jane Doe")
    assert not written(noted, tmp_path).properties
    assert "properties=True keeps: the image's name, xarray.patient" in caplog.text
    found = written(noted, tmp_path, properties=True)
    assert (found.series_names, found.properties) == (("smooth",), {"xarray.patient": "Jane Doe"})


def test_labels_have_to_lie_on_their_image(device, store, tmp_path):
    image = device.open(store).to_xarray().isel(t=0)
    labels, _ = ga.ndimage.label(image.sel(c="DAPI") > 3000)
    ga.to_zarr(image[..., 1:], path := tmp_path / "a.zarr", labels={"a": labels[..., 1:]})
    ga.to_zarr(labels[..., 1:].transpose(), path / "labels/b")
    with pytest.raises(ArgumentError, match=r"spans .* along x"):
        ga.to_zarr(labels[..., :-1], path / "labels/c")
    stored = ga.open(path, device="cpu").labels
    for name in "ab":
        back = stored[name].to_xarray().squeeze()
        assert_array_equal(back, ndimage.label(PIXELS[0, 0] > 3000)[0][..., 1:])
        assert_allclose(back.x, image.x[1:], rtol=1e-12)
    assert description_of(written(back[:, 8:], tmp_path)).label is not None


def test_with_pixels(device, sample):
    slide = device.open(sample)
    hed = ga.color.rgb2hed(slide.to_xarray(1)).transpose("c", "y", "x")
    found = slide.with_pixels(hed)
    assert (found.axes, found.mpp) == ("cyx", (2, 2))
    assert (found.channel_names, found.path) == (("haematoxylin", "eosin", "DAB"), slide.path)
    assert found.properties == slide.properties
    levels = slide.with_pixels([slide.to_xarray(n).sel(c="red") for n in (1, 2)])
    assert (levels.downsamples, levels.channel_names) == ((1, 4), ("red",))
    small = ga.ndimage.zoom(hed, 0.25, mode="nearest", grid_mode=True)
    assert slide.with_pixels(small, channel_names=[*"abc"]).mpp == (8, 8)
    with pytest.raises(ArgumentError, match="Cut both alike"):
        slide.with_pixels(hed[:, :512, :768])  # It has the slide's proportions.


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[..., ::4, ::4],
        lambda x: x.isel(z=[2]),
        lambda x: x.isel(z=slice(None, None, 3)),
        lambda x: ga.ndimage.zoom(x, {"y": 0.25, "x": 0.25}),
    ],
)
def test_with_pixels_keeps_the_coordinates(store, image, change):
    back = ga.open(store, device="cpu").with_pixels(result := change(image)).to_xarray()
    for axis in STEPS:
        assert_allclose(back[axis], result[axis], rtol=1e-12)


def test_with_pixels_keeps_labels_as_labels(store, image):
    labels = image.isel(c=0).assign_attrs(image_label="{}")
    coarse = ga.open(store, device="cpu").with_pixels(labels).at(mpp=(0.2527 * 3, 0.499 * 3))
    assert_array_equal(coarse[0], PIXELS[:, 0, :, 1::3, 1::3])


def test_a_crop_is_refused_with_no_pixel_size_too(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PIXELS[0, 0, 0])
    slide = ga.open(path, device="cpu")
    crop = slide.to_xarray()[:32, :48]
    for call in (slide.with_pixels, lambda x: ga.plot(slide, overlay=x)):
        with pytest.raises(ArgumentError, match="Cut both alike"):
            call(crop)


def test_patches(device, sample):
    slide = device.open(sample)
    part = slide.to_xarray()[1024:1536, 2048:2560]
    for given in (part, [part]):
        (batch,) = ga.patches(given, 64, mpp=1, tissue=0)
        expected = slide.read_patches([(2048 + 128, 1024)], 64, mpp=1)
        assert_array_equal(device.host(batch.pixels[1]), device.host(expected[0]))


def test_patches_are_padded_with_the_slide_s_background(sample):
    image = ga.open(sample, device="cpu").to_xarray()
    for given, wanted in (
        (image, 255),
        (ga.ndimage.median_filter(image, 3), 255),
        (image / 255, 0),
    ):
        (batch,) = ga.patches(given, 4, locations=[(-4, -4)])
        assert_array_equal(batch.pixels, np.full((1, 4, 4, 3), wanted))


def test_views(device, store):
    pytest.importorskip("matplotlib").use("agg")
    plt = pytest.importorskip("matplotlib.pyplot")
    slide = device.open(store)
    image = slide.to_xarray()
    mask = image.sel(c="DAPI").transpose() > 3000
    ours = ga.plot(image.transpose(), overlay=mask, plane=(1, 1)).images
    theirs = ga.plot(slide, overlay=slide[0][:, 0] > 3000, plane=(1, 1)).images
    for a, b in zip(ours, theirs, strict=True):
        assert_array_equal(a.get_array(), b.get_array())
    with pytest.raises(ArgumentError, match="Cut both alike"):
        ga.plot(slide, overlay=mask.isel(x=slice(48), y=slice(32)))
    plt.close("all")
    pytest.importorskip("anywidget")
    view = ga.view([image, slide.to_xarray(1)], overlay=mask)
    assert view.overlay is mask
    view.close()


def test_napari_gets_the_origin_and_the_time_step(store, image):
    for given in (ga.open(store), image):
        layer = ga.to_napari(given)
        assert (layer["scale"], layer["translate"]) == ((*STEPS.values(),), (*ORIGIN.values(),))
        assert layer["units"] == ("second", *["micrometer"] * 3)
        assert layer["contrast_limits"] == [each["window"] for each in CHANNELS]


def test_napari_takes_a_step_along_z():
    assert ga.to_napari(PIXELS[0, 0], axes="zyx", mpp=(1, 2, 3))["scale"] == (3, 2, 1)


@pytest.mark.parametrize("chunks", [None, {}])
def test_the_backend_gives_the_slide_s_own_arrays(reader, sample, reads, chunks):
    slide, options = reader.open(sample), {"engine": Backend, "device": reader.device}
    tree = xr.open_datatree(sample, chunks=chunks, **options)
    assert [*tree] == ["scale0", "scale1", "scale2"]
    images = [node["image"] for node in tree.values()]
    images.append(xr.open_dataarray(sample, chunks=chunks, group="scale1", **options))
    images.append(xr.open_groups(sample, chunks=chunks, **options)["/scale2"].image)
    for level, image in zip((0, 1, 2, 1, 2), images, strict=True):
        assert image.data.name == slide[level].name
        assert image.coords.identical(slide.to_xarray(level).coords)
    assert "scale2" in repr(tree)
    assert "scale2" in tree._repr_html_()
    assert not reads
    small = pickle.loads(pickle.dumps(images[2]))[:50].compute()
    assert not dask.is_dask_collection(small)
    assert_array_equal(reader.host(small.data), reader.host(slide[2][:50]))


def test_the_backend_takes_options(device, store):
    options = {"engine": Backend, "device": device.device}
    with pytest.warns(UserWarning, match="separate the stored chunks"):
        image = xr.open_dataarray(store, mpp=2, chunks={"x": 32}, **options)
    assert (image.x.diff("x")[0], image.chunksizes["x"]) == (2, (32, 32, 32))
    assert tasks_in(ga.ndimage.laplace(image).data) == image.data.npartitions
    assert_array_equal(device.host(image.data), PIXELS)
    whole = xr.open_dataset(store, drop_variables="color", **options)
    assert "color" not in whole
    assert_array_equal(device.host(whole.load().image.data), PIXELS)
    whole.image.data = 0 * PIXELS
    assert not whole.image.chunk().any()
    with pytest.raises(TypeError, match="devise"):
        xr.open_dataset(store, engine=Backend, devise="cpu")


def test_the_engine_is_registered_and_cheap_to_load(sample):
    installed.need_metadata()
    script = """
        import sys, xarray
        xarray.backends.list_engines()
        print(*sorted({"cupy", "gpuarrays.slide", "imagecodecs", "tifffile"} & {*sys.modules}))
        print(xarray.open_datatree(sys.argv[1], engine="gpuarrays")["scale2/image"].shape)
    """
    assert run_script(script, os.environ, sample) == "\n(256, 384, 3)\n"
