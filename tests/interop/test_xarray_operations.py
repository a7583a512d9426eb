"""Every operation takes a DataArray, and returns one with the coordinates that still hold."""

import inspect
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ImageCms
from scipy import ndimage, signal
from skimage.restoration import richardson_lucy

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.named_axes import even_steps
from tests.support import drivers, user_kernels
from tests.support.arrays import from_file, tasks_in

xr = pytest.importorskip("xarray")

RGB = ["red", "green", "blue"]
VALUES = np.random.default_rng(0).random((2, 3, 20, 24)).astype("f4")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
WEIGHTS = np.arange(15.0).reshape(3, 5)


def named(data, dims="tcyx"):
    sizes, micrometres = dict(zip(dims, data.shape, strict=True)), {"units": "micrometer"}
    coords = {
        "y": ("y", 100 + 0.5 * np.arange(sizes["y"]), micrometres),
        "x": ("x", 7 + 0.25 * np.arange(sizes["x"]), micrometres),
    }
    if "t" in dims:
        coords["t"] = 30.0 * np.arange(sizes["t"])
    if "c" in dims:
        coords["c"] = "c", RGB, {"icc_profile": "AAAA"}
        coords["color"] = "c", ["FF0000", "00FF00", "0000FF"]
        coords["window_end"] = "c", [1.0, 2.0, 3.0], {"dtype": data.dtype.name}
    attrs = {"units": "photons", "stain": "H&E"}
    return xr.DataArray(data, coords, [*dims], "scan", attrs)


def never(*args, **kwargs):
    raise AssertionError("something was computed")


@pytest.fixture(params=["lazy", "eager"])
def image(request, device):
    data = device.xp.asarray(VALUES)
    return named(da.from_array(data, (1, 3, 12, 12)) if request.param == "lazy" else data)


def operations():
    for module in ("ndimage", "fft", "stats", "color", "segmentation"):
        for name in getattr(ga, module).__all__:
            if inspect.isfunction(getattr(getattr(ga, module), name)):
                yield f"{module}.{name}"


REQUIRED = {
    "weights": WEIGHTS,
    "sigma": 1.5,
    "low_sigma": 1.5,
    "size": 3,
    "percentile": 30,
    "q": 30,
    "conv_matrix": np.eye(3),
    "profile": SRGB,
}
"""A value for each parameter that some operation needs."""
APART = {
    "ndimage.measure": "test_a_table",
    "segmentation.map_instances": "test_a_function_of_tiles_gets_c_and_t_whole",
    "segmentation.nuclei": "test_nuclei_are_sized_by_the_coordinates",
    "color.tissue_mask": "test_tissue_and_stains_are_found_in_any_order_of_axes",
    "ndimage.affine_transform": "test_a_matrix_is_for_the_axes_in_space",
    "ndimage.map_coordinates": "test_points_take_the_place_of_y_and_x",
    "ndimage.rotate": "test_turning_and_shifting_move_the_picture_on_its_grid",
    "ndimage.shift": "test_turning_and_shifting_move_the_picture_on_its_grid",
    "ndimage.zoom": "test_a_zoom_has_the_coordinates_of_what_it_samples",
    "fft.phase_cross_correlation": "test_a_shift_that_was_found_can_be_applied",
    "fft.fftconvolve": "test_a_convolution_lies_under_the_centre_of_its_kernel",
    "fft.richardson_lucy": "test_a_deconvolution_keeps_the_grid",
}
"""Those whose positional call is not simply the same one with axes."""


@pytest.mark.parametrize("name", [*operations()])
def test_every_operation_leaves_c_and_t_alone(device, image, name):
    if name in APART:
        assert APART[name] in globals()
        return
    function = getattr(getattr(ga, name.split(".")[0]), name.split(".")[1])
    parameters = inspect.signature(function).parameters
    given = {key: value for key, value in REQUIRED.items() if key in parameters}
    positions = {"axes": (2, 3), "channel_axis": 1, "axis": (2, 3) if "stats" in name else 3}
    positions = {key: value for key, value in positions.items() if key in parameters}
    if "binary" in name or name.endswith(("label", "objects")):
        image = image > 0.5
    if name.endswith("labels"):
        image = (image * 9).astype("u1") * (image > 0.9)
    if "markers" in parameters:
        given["markers"] = (image.data * 9).astype("u1") * (image.data > 0.9)
    with dask.config.set(scheduler=never):
        found = function(image, **given)
    expected = function(image.data, **given, **positions)
    if isinstance(found, tuple):
        found, expected = found[0], expected[0]
    assert isinstance(found, xr.DataArray)
    assert type(found.data) is type(expected)
    assert_array_equal(device.host(found.data), device.host(expected), strict=True)
    assert found.name == "scan"
    assert found.t.identical(image.t)
    if "color" not in name:
        assert found.c.values.tolist() == RGB
        assert found.color.variable.equals(image.color.variable)
    if name.startswith(("ndimage", "color", "segmentation")):
        assert found.y.identical(image.y)
        assert found.x.identical(image.x)
    assert pickle.loads(pickle.dumps(function)) is function


def test_the_top_level_has_no_other_operation():
    others = {"cluster", "from_raw", "open", "write_sample"}
    images = {"patches", "plot", "to_napari", "to_tiff", "to_zarr", "view"}  # Tested apart.
    functions = {name for name in ga.__all__ if inspect.isfunction(getattr(ga, name))}
    assert functions - others - images == {"map_overlap", "to_numpy"}


@pytest.mark.parametrize(
    ("given", "sigma", "order"),
    [
        ({"sigma": 2, "axes": ("y", "x")}, (0, 0, 2, 2), 0),
        ({"sigma": 2, "axes": "tx"}, (2, 0, 0, 2), 0),
        ({"sigma": (1, 2), "axes": ("x", -2)}, (0, 0, 2, 1), 0),
        ({"sigma": (1, 2)}, (0, 0, 1, 2), 0),
        ({"sigma": {"x": 1, "t": 2}}, (2, 0, 0, 1), 0),
        ({"sigma": 2, "order": {"x": 1}}, (0, 0, 2, 2), (0, 0, 0, 1)),
    ],
)
def test_axes_and_values_by_name(device, image, given, sigma, order):
    found = ga.ndimage.gaussian_filter(image, **given)
    expected = ndimage.gaussian_filter(VALUES, sigma, order)
    assert_allclose(device.host(found.data), expected, atol=1e-5)
    assert ("window_end" in found.coords) == ("units" in found.attrs) == (not order)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ga.ndimage.gaussian_filter(x, 1, axes="z"), "'z' is not one of"),
        (lambda x: ga.ndimage.gaussian_filter(x, {"y": 1}, axes="yx"), "sigma is for"),
        (lambda x: ga.ndimage.gaussian_filter(x, 1, order={"t": 1}), "order is for"),
        (lambda x: ga.ndimage.gaussian_filter(x, (0, 0, 1, 1)), "4 values for 2 axes"),
        (lambda x: ga.ndimage.uniform_filter(x, origin={"x": 1}, axes="xy"), "in the order"),
        (lambda x: ga.ndimage.gaussian_filter(x[..., 0, 0], 1), "none in space"),
        (lambda x: ga.ndimage.sobel(x, "yx"), "must be one of"),
        (lambda x: ga.color.rgb2gray(x[:, ::-1]), "order red, green, blue"),
        (lambda x: ga.ndimage.binary_dilation(x[..., 1:], mask=x[..., :-1]), "along 'x'"),
        (lambda x: ga.map_overlap(np.add, [x, x.rename(y="z")], 0), "not on one grid"),
        (lambda x: ga.stats.percentile(x, [[1], [2]]), "list of numbers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(named(VALUES))


def test_only_what_still_holds_is_kept():
    image = named((VALUES * 255).astype("u1"))
    before = image.copy()
    smooth = ga.ndimage.gaussian_filter(image, 1, output="f4")
    assert smooth.attrs == image.attrs
    assert smooth.window_end.attrs == {"dtype": "float32"}
    assert smooth.c.attrs == {"icc_profile": "AAAA"}
    for other in (ga.ndimage.sobel(image), ga.color.apply_icc(image, SRGB)):
        assert other.attrs == {"stain": "H&E"}
        assert {*other.coords} == {*"tcyx", "color"}
        assert other.c.attrs == {}
    assert ga.fft.fft2(image).attrs == {}
    assert ga.stats.mean(image).attrs == {"units": "photons"}
    assert image.identical(before)
    assert ga.ndimage.laplace(image.chunk().rename(None)).name is None


def test_a_chain_on_a_file_stays_one_task_a_block(reader, tmp_path):
    values = (VALUES[0] * 255).astype("u1")
    level = from_file(reader, tmp_path, values, (3, 16, 16))
    image = named(level, "cyx").transpose("y", "x", "c")
    found = ga.ndimage.median_filter(ga.color.rgb2gray(image) * 2, 3)
    assert tasks_in(found.data) == 4
    grey = 2 * np.tensordot([0.2125, 0.7154, 0.0721], values / 255, 1)
    assert_allclose(reader.host(found.compute().data), ndimage.median_filter(grey, 3))


@pytest.mark.parametrize("chunks", [None, (1, 3, 12, 12)])
def test_kernels_and_masks_are_matched_by_name(reader, chunks):
    image = named(reader.xp.asarray(VALUES))
    image = named(da.from_array(image.data, chunks)) if chunks else image
    found = ga.ndimage.correlate(image, xr.DataArray(WEIGHTS.T, dims=("x", "t")))
    expected = ndimage.correlate(VALUES, WEIGHTS[:, None, None])
    assert_allclose(reader.host(found.data), expected, rtol=1e-5)
    mask = image.isel(t=0, c=0).transpose() > 0.5
    found = ga.ndimage.binary_dilation(image > 0.9, mask=mask)
    within = np.broadcast_to(VALUES[0, 0] > 0.5, VALUES.shape)
    expected = ndimage.binary_dilation(VALUES > 0.9, mask=within, axes=(2, 3))
    assert_array_equal(reader.host(found.data), expected)


@pytest.mark.parametrize("structure", [None, np.ones((3, 3))])
def test_objects_do_not_join_across_channels_or_time(device, image, structure):
    labels, count = ga.ndimage.label(image > 0.6, structure)
    found, total = device.host(labels.data), 0
    for index in np.ndindex(2, 3):
        expected, more = ndimage.label(VALUES[index] > 0.6, structure)
        assert_array_equal(found[index], np.where(expected, expected + total, 0))
        total += more
    assert int(count) == total
    _, joined = ga.ndimage.label(image[:, 0] > 0.6, axes="tyx")
    assert int(joined) == ndimage.label(VALUES[:, 0] > 0.6)[1]


def test_a_table(image):
    labels, _ = ga.ndimage.label(image[0, 0] > 0.6)
    (table,) = dask.compute(ga.ndimage.measure(labels, image[0].transpose("c", "x", "y")))
    expected, count = ndimage.label(VALUES[0, 0] > 0.6)
    means = ndimage.mean(VALUES[0, 2], expected, range(1, count + 1))
    assert_allclose(table["intensity_mean-2"], means, rtol=1e-5)


def test_a_function_of_tiles_gets_c_and_t_whole(device, image):
    found = ga.segmentation.map_instances(
        lambda t: ga.ndimage.label(t[1, 2] > 0.8)[0], image, 16, 9
    )
    assert (found.dims, {*found.coords}) == (("y", "x"), {"y", "x"})
    assert_array_equal(device.host(found.data), ndimage.label(VALUES[1, 2] > 0.8)[0])


def test_nuclei_are_sized_by_the_coordinates():
    y, x = np.ogrid[:80, :160]
    discs = np.hypot((y % 40 - 20) * 0.5, (x % 80 - 40) * 0.25) < 3.5
    image = named(ndimage.gaussian_filter(200.0 * discs + 5, 1).astype("u1"), "yx")
    found = ga.to_numpy(ga.segmentation.nuclei(image, 7)).compute()
    assert found[20::40, 40::80].values.tolist() == [[1, 2], [3, 4]]
    assert found.max() == 4


def test_colours_get_their_own_channels():
    image = named(VALUES)
    hed = ga.color.rgb2hed(image)
    assert hed.dims == image.dims
    assert hed.c.values.tolist() == ["haematoxylin", "eosin", "DAB"]
    assert {*hed.coords} == {*"tcyx"}
    assert ga.color.hed2rgb(hed).c.values.tolist() == RGB
    assert {*ga.color.separate_stains(image, np.eye(3)).coords} == {*"tyx"}
    grey = ga.color.rgb2gray(image.rename(c="band"))
    assert (grey.dims, {*grey.coords}) == (("t", "y", "x"), {*"tyx"})
    assert ga.color.rgb2hsv(image.rename(c="k"), channel_axis="k").k[0] == "hue"


def test_tissue_and_stains_are_found_in_any_order_of_axes(device, sample):
    level = device.open(sample)[2]
    image = named(level[None], "zyxc").transpose("c", "y", "z", "x")
    mask = ga.color.tissue_mask(image)
    assert (mask.dims, {*mask.coords}) == (("y", "x"), {"y", "x"})
    assert_array_equal(device.host(mask.data), device.host(ga.color.tissue_mask(level)))
    for method in (ga.color.Macenko, ga.color.Reinhard):
        fit = method.fit(image)
        assert fit == method.fit(level)
        normal = fit.normalize(image, fit).squeeze("z").transpose("y", "x", "c")
        assert_array_equal(device.host(normal.data), device.host(fit.normalize(level, fit)))
        assert normal.c.values.tolist() == RGB


def test_statistics(device, image):
    mean = ga.stats.mean(image, ("t", "y", "x"))
    assert (mean.dims, mean.c.values.tolist()) == (("c",), RGB)
    expected = VALUES - VALUES.mean((0, 2, 3), keepdims=True)
    assert_allclose(device.host((image - mean).data), expected, atol=1e-5)
    whole = ga.stats.std(image, image.dims)
    assert (whole.dims, {*whole.coords}) == ((), set())
    assert float(whole) == pytest.approx(VALUES.std(), 1e-5)
    ends = ga.stats.percentile(image, [1, 99], "x", keepdims=True)
    assert ends.sizes == {"percentile": 2, "t": 2, "c": 3, "y": 20, "x": 1}
    assert "x" not in ends.coords
    expected = np.percentile(VALUES, 99, 3, keepdims=True)
    assert_allclose(device.host(ends.sel(percentile=99).data), expected, rtol=1e-5)
    counts, edges = ga.stats.histogram(image, 4, (0, 1))
    assert (counts.dims, edges.dims) == (("t", "c", "bin"), ("edge",))
    assert_array_equal(device.host(edges.data), [0, 0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize(
    ("name", "given"),
    [("fft2", {}), ("rfft2", {}), ("rfftn", {"s": {"y": 20, "x": 49}}), ("rfft", {"n": 23})],
)
def test_a_wave_peaks_at_its_frequency(name, given):
    image = named(VALUES).transpose("y", "x", "t", "c")
    wave = image.copy(data=(np.cos(2 * np.pi * image.x * 0.5) + 0 * image).transpose(*image.dims))
    spectrum = getattr(ga.fft, name)(wave, **given)
    assert spectrum.x.attrs == {"units": "1/micrometer"}
    length = {"rfftn": 49, "rfft": 23}.get(name, 24)
    assert float(spectrum.x[1]) == pytest.approx(4 / length)
    assert abs(abs(spectrum).sum(["y", "t", "c"]).idxmax()) == pytest.approx(0.5, abs=2 / length)
    assert spectrum.y.attrs["units"] == ("micrometer" if name == "rfft" else "1/micrometer")


def test_shifts_and_inverses():
    spectrum = ga.fft.fft2(named(VALUES[..., :23]))
    centred = ga.fft.fftshift(spectrum)
    assert centred.identical(spectrum.sortby(["y", "x"]))
    assert ga.fft.ifftshift(centred).identical(spectrum)
    back = ga.fft.ifft2(spectrum)
    assert not {"y", "x"} & {*back.coords}
    assert_allclose(back, VALUES[..., :23], atol=1e-5)
    assert "x" not in ga.fft.fft(named(VALUES).isel(x=[0, 1, 3])).coords


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_convolution_lies_under_the_centre_of_its_kernel(device, image, mode):
    found = ga.fft.fftconvolve(image, WEIGHTS, mode)
    expected = signal.fftconvolve(VALUES, WEIGHTS[None, None], mode, axes=(2, 3))
    assert_allclose(device.host(found.data), expected, atol=1e-4)
    point = np.pad([[1.0]], [(1, 1), (2, 2)])
    a, b = xr.align(ga.to_numpy(ga.fft.fftconvolve(image, point, mode)), named(VALUES))
    assert a.shape == (found.shape if mode == "valid" else VALUES.shape)
    assert_allclose(a, b, atol=1e-5)
    assert_allclose(np.diff(found.x), 0.25)


def test_a_deconvolution_keeps_the_grid(device, image):
    expected = richardson_lucy(VALUES, WEIGHTS[None, None], 2, clip=False)
    for psf in (WEIGHTS, xr.DataArray(WEIGHTS.T, dims=["x", "y"])):
        found = ga.fft.richardson_lucy(image, psf, 2, clip=False)
        assert found.coords.to_dataset().equals(image.coords.to_dataset())
        assert_allclose(device.host(found.data), expected, atol=1e-5)


@pytest.mark.parametrize("grid_mode", [False, True])
@pytest.mark.parametrize("zoom", [0.45, (2, 1.5), {"x": 3}])
def test_a_zoom_has_the_coordinates_of_what_it_samples(device, zoom, grid_mode):
    image = named(VALUES)
    ramp = (image.y + 10 * image.x).broadcast_like(image).transpose(*image.dims)
    ramp = image.copy(data=device.xp.asarray(ramp.values))
    found = ga.ndimage.zoom(ramp, zoom, order=1, mode="nearest", grid_mode=grid_mode)
    assert found.shape[:2] == (2, 3)
    assert found.shape[3] in (11, 36, 72)
    assert (found.x.units, found.c.values.tolist()) == ("micrometer", RGB)
    inner = found[1, 2, 2:-2, 2:-2]
    assert_allclose(device.host(inner.data), inner.y + 10 * inner.x)


def test_turning_and_shifting_move_the_picture_on_its_grid(device, image):
    moved = ga.ndimage.shift(image, {"x": 2.5}, order=1)
    assert moved.coords.identical(image.coords)
    expected = ndimage.shift(VALUES, (0, 0, 0, 2.5), order=1)
    assert_allclose(device.host(moved.data), expected, atol=1e-5)
    turned = ga.ndimage.rotate(image.assign_coords(x=image.x * 2), 90, order=0)
    assert_array_equal(device.host(turned.data), np.rot90(VALUES, 1, (2, 3)))
    assert_allclose(turned.y, 99 + 0.5 * np.arange(24))
    assert_allclose(turned.x, 15 + 0.5 * np.arange(20))
    assert not {"y", "x"} & {*ga.ndimage.rotate(image, 30, ("y", "x"), False).coords}


def test_a_matrix_is_for_the_axes_in_space(device, image):
    whole = np.array([[0.9, 0.1, 2], [-0.1, 1.1, -1], [0, 0, 1]])
    expected = ndimage.affine_transform(VALUES[1, 2], whole, output_shape=(20, 30), order=1)
    for given in ((whole,), (whole[:2],), (whole[:2, :2], whole[:2, 2])):
        found = ga.ndimage.affine_transform(image, *given, output_shape={"x": 30}, order=1)
        assert_allclose(device.host(found.data)[1, 2], expected, atol=1e-5)
        assert {*found.coords} == {*image.coords} - {"y", "x"}
    for given in ((whole, (1, 2, 0)), (np.eye(4),), (2 * whole,)):
        with pytest.raises(ArgumentError, match="alone"):
            ga.ndimage.affine_transform(image, *given)


def test_points_take_the_place_of_y_and_x(device, image):
    found = ga.ndimage.map_coordinates(image, [[1, 2], [3, 4]], order=0)
    assert (found.dims, found.c.values.tolist()) == (("t", "c", "point"), RGB)
    assert_array_equal(device.host(found.data), VALUES[..., [1, 2], [3, 4]])
    rows, columns = xr.DataArray([1, 2], {"y": [0.1, 0.2]}), xr.DataArray([3, 4, 5], dims="x")
    found = ga.ndimage.map_coordinates(image, [rows, columns], order=0)
    assert (found.dims, found.y.values.tolist()) == (image.dims, [0.1, 0.2])
    assert "x" not in found.coords
    assert_array_equal(device.host(found.data), VALUES[..., 1:3, 3:6])


def test_a_shift_that_was_found_can_be_applied(device, image):
    fixed, moving = (
        image[0, 0],
        image[0, 0].copy(data=device.xp.asarray(np.roll(VALUES[0, 0], 3, 1))),
    )
    shift, _, _ = ga.fft.phase_cross_correlation(fixed, moving.transpose())
    assert shift.to_series().to_dict() == {"y": 0, "x": -3}
    back = ga.ndimage.shift(moving.transpose(), shift, order=0, mode="grid-wrap")
    assert_array_equal(device.host(back.data), VALUES[0, 0].T)
    with pytest.raises(ArgumentError, match="pick one 't'"):
        ga.fft.phase_cross_correlation(image, image)


def test_a_function_of_blocks(device, image):
    def difference(block):
        return block - device.xp.roll(block, 1, -1)

    found = ga.map_overlap(difference, image, 1, {"x": "wrap"})
    assert found.coords.to_dataset().equals(image.drop_vars("window_end").coords.to_dataset())
    assert_array_equal(device.host(found.data), VALUES - np.roll(VALUES, 1, -1))
    shapes = set()
    ga.map_overlap(lambda b: shapes.add(b.shape) or b, named(VALUES), 1)
    ga.map_overlap(lambda b: shapes.add(b.shape) or b, named(VALUES), {"t": 2})
    assert shapes >= {(2, 3, 22, 26), (6, 3, 20, 24)}

    plane = image[0, 1]
    summed = ga.map_overlap(lambda rgb, g: rgb.sum(0) - g, [image[0], plane.transpose()], 0)
    assert (summed.dims, {*summed.coords}) == (("y", "x"), {*"tyx"})
    assert_allclose(device.host(summed.data), VALUES[0, 0] + VALUES[0, 2], atol=1e-6)
    fewer = ga.map_overlap(lambda rgb: rgb[:2], image[0], 0)
    assert (fewer.dims, {*fewer.coords}) == (("c", "y", "x"), {*"tyx"})
    more = ga.map_overlap(lambda g: device.xp.stack([g, g], -1), plane, 0)
    assert (more.dims, {*more.coords}) == (("y", "x", "c"), {*"tyx"})


def test_to_numpy(image):
    found = ga.to_numpy(image)
    assert (found.chunks is None) == (image.chunks is None)
    assert type(found.compute().data) is np.ndarray
    assert found.identical(named(VALUES))


@pytest.mark.parametrize("name", ["pocl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_kernel(request, name):
    language = user_kernels.LANGUAGES[name]
    if name == "pocl":
        drivers.need(request, language.choice["platform"])
    image = named(language.lazy(user_kernels.IMAGE, (12, 16, 3)), "yxc")
    constants = {"weights": user_kernels.WEIGHTS}
    found = language.correlate().map_overlap(image, depth=2, constants=constants)
    expected = ndimage.correlate(user_kernels.IMAGE.astype("f4"), user_kernels.WEIGHTS[..., None])
    assert_array_equal(language.host(found.data), expected)
    assert all(
        found[dim].equals(image[dim].drop_vars("window_end", errors="ignore")) for dim in "yxc"
    )
    with pytest.raises(ArgumentError, match="channels last"):
        language.correlate().map_overlap(image.transpose(), depth=2, channels=3)
    x, y = (xr.DataArray(language.array(np.ones(5, "f4"))) for _ in range(2))
    language.axpy().launch(x, y, 2)
    assert language.host(y.data).tolist() == [3] * 5


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(("origin", "step"), [(0, 0.499), (23_456.7, 0.2527), (-5, 3), (9, -0.1)])
def test_a_step_survives_rounding(origin, step, dtype):
    values = (origin + step * np.arange(100_000)).astype(dtype)
    for key, factor in ((np.s_[:], 1), (np.s_[70_001:75_000], 1), (np.s_[5::7], 7)):
        for each in (values[key], values[key].astype("f8")):
            assert even_steps(xr.DataArray(each)) == (each[0], round(step * factor, 6))
    assert even_steps(xr.DataArray(np.delete(values, 50_000))) is None
    assert even_steps(xr.DataArray(np.delete(values[:9], 4))) is None
