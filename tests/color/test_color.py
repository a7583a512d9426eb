"""Colours equal scikit-image's and Pillow's, and fits recover the stains that made an image."""

import io
import pickle
from dataclasses import replace

import dask.array as da
import imagecodecs
import numpy as np
import pytest
import skimage.color
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

import gpuarrays as ga
from gpuarrays.errors import ArgumentError
from tests.support import files
from tests.support.arrays import cases, check, forms

CONVERSIONS = {
    "rgb2gray": [],
    "rgb2hsv": [],
    "rgb2lab": [],
    "rgb2hed": [],
    "hed2rgb": [],
    "separate_stains": [skimage.color.hdx_from_rgb],
    "combine_stains": [skimage.color.rgb_from_bex],
}
STAINS = np.array([[0.60, 0.74, 0.30], [0.22, 0.90, 0.38]])
STAINS /= np.linalg.norm(STAINS, axis=1, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERSIONS)
@settings(max_examples=20)
@given(case=cases(["u1", "u2", "i2", "?", "f4", "f8"], ndims=[1, 2, 3]), data=st.data())
def test_conversions(reader, tmp_path, name, case, data):
    axis = data.draw(st.integers(0, case.ndim))
    channels = [replace(case, seed=case.seed + n).values for n in range(3)]
    values = np.stack(data.draw(st.permutations([*channels, channels[0]]))[:3], axis)
    values = abs(values) % 256 / 256 if values.dtype.kind == "f" else values
    values = values if name in ("rgb2gray", "rgb2hed") or case.dtype != "i2" else abs(values // 2)
    chunks = (*case.chunks[:axis], data.draw(st.sampled_from([(3,), (1, 2)])), *case.chunks[axis:])
    arguments = CONVERSIONS[name]
    expected = getattr(skimage.color, name)(values, *arguments, channel_axis=axis)
    dtype = "f4" if case.dtype == "f4" else "f8"
    near = 300 * np.finfo(dtype).eps * max(1, 10 * abs(expected).max())
    for array in forms(reader, tmp_path, values, chunks):
        found = getattr(ga.color, name)(array, *arguments, channel_axis=axis - array.ndim)
        check(reader, found, expected.astype(dtype), array, atol=near)


@pytest.mark.parametrize("observer", ["2", "10", "R"])
@pytest.mark.parametrize("illuminant", ["A", "B", "C", "D50", "d55", "D65", "D75", "E"])
def test_illuminants(illuminant, observer):
    pixels = files.picture(20, 20)
    expected = skimage.color.rgb2lab(pixels, illuminant, observer)
    assert_allclose(ga.color.rgb2lab(pixels, illuminant, observer), expected, atol=1e-6)


def test_one_channel_in_single_precision(reader, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    level = reader.open(path, chunks=64)[0]
    expected = skimage.color.rgb2hed(pixels)[5:, :, 1].astype("f4")
    check(reader, ga.color.rgb2hed(level, dtype="f4")[5:, :, 1], expected, level, atol=1e-6)


def stained(stains, strength=1.0, glass=0):
    """An image made by the Beer-Lambert law. A tenth of its pixels hold each stain alone."""
    rng = np.random.default_rng(0)
    amounts = rng.uniform(0.3, 1.2, (100, 120, 2)) * strength
    amounts[:10, :, 0] = amounts[10:20, :, 1] = 0
    amounts = np.pad(amounts, [(0, glass), (0, 0), (0, 0)])
    return np.rint(240 * np.exp(-amounts @ stains) - 1).astype("u1"), amounts


def test_macenko_finds_the_stains_whatever_the_chunks_and_the_glass(device):
    pixels, amounts = stained(STAINS)
    fit = ga.color.Macenko.fit(pixels)
    assert_allclose(fit.stains, STAINS, atol=0.02)
    assert_allclose(fit.maxima, np.percentile(amounts, 99, axis=(0, 1)), rtol=0.03)
    planar = device.xp.asarray(stained(STAINS, glass=300)[0].transpose(2, 0, 1))
    assert ga.color.Macenko.fit(da.from_array(planar, (1, 33, 50)), channel_axis=0) == fit
    assert pickle.loads(pickle.dumps(fit)) == fit


def test_macenko_turns_one_staining_into_another(reader):
    other = np.array([[0.70, 0.66, 0.27], [0.25, 0.80, 0.55]])
    pale, goal = stained(other, strength=0.6)[0], stained(STAINS)[0]
    array = da.from_array(reader.xp.asarray(pale), (30, 50, 3))
    fit, target = ga.color.Macenko.fit(pale), ga.color.Macenko.fit(goal)
    assert abs(pale - goal.astype(int)).mean() > 20
    check(reader, fit.normalize(array, target), goal, array, atol=5)

    density = -np.log((pale.reshape(-1, 3) + 1.0) / 240)
    amounts = np.linalg.lstsq(np.transpose(fit.stains), density.T)[0].T
    reference = [[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]]
    expected = 240 * np.exp(-amounts / fit.maxima * [1.9705, 1.0308] @ reference) - 1
    check(reader, fit.normalize(array), np.rint(expected).astype("u1").reshape(pale.shape), array)


@pytest.mark.slow
def test_macenko_on_real_slides_finds_real_stains_and_leaves_glass_clear(public_data):
    paths = sorted(public_data.glob("slides/svs/[Ct]*.svs"))
    first, second = (ga.color.Macenko.fit(ga.open(path, device="cpu")) for path in paths)
    assert np.min([first.stains, second.stains]) > 0.1
    glass = np.uint8([[255, 255, 255], [246, 246, 245]])
    assert (first.normalize(glass, second) == 239).all()


@pytest.mark.filterwarnings("ignore:Conversion from CIE-LAB")
@pytest.mark.parametrize("convert", [skimage.img_as_ubyte, skimage.img_as_float32])
def test_reinhard(reader, convert):
    pale, goal = convert(stained(STAINS, 0.6, glass=50)[0]), stained(STAINS[::-1])[0]
    fit, target = ga.color.Reinhard.fit(pale), ga.color.Reinhard.fit(goal)
    lab, wanted = (skimage.color.rgb2lab(image).astype(float) for image in (pale, goal))
    lab = (lab - lab[:100].mean((0, 1))) / lab[:100].std((0, 1))
    expected = convert(skimage.color.lab2rgb(lab * wanted.std((0, 1)) + wanted.mean((0, 1))))
    expected[100:] = pale[100:]  # Glass stays clear.
    array = da.from_array(reader.xp.asarray(pale), (30, 50, 3))
    check(reader, fit.normalize(array, target), expected, array, atol=1e-4)


@pytest.mark.parametrize("method", [ga.color.Macenko, ga.color.Reinhard])
def test_tinted_glass_is_measured_and_comes_out_clear(reader, method):
    clear, tint = stained(STAINS, glass=100)[0], np.array([227, 222, 228])
    tinted = np.rint((clear + 1.0) * (tint + 1) / 240 - 1).astype("u1")
    tinted[180:] = 255
    fit = method.fit(tinted)
    assert_allclose(np.multiply(fit.background, 255), tint, atol=1.01)
    normal = reader.host(fit.normalize(reader.xp.asarray(tinted), method.fit(clear)))
    assert (normal[100:] == 239).all()
    assert abs(normal[:100] - clear[:100].astype(int)).mean() < 1
    assert not np.ptp(fit.normalize(tinted, fit)[100:], axis=2).any()


@pytest.mark.slow
@pytest.mark.parametrize("method", [ga.color.Macenko, ga.color.Reinhard])
def test_the_glass_of_a_real_tinted_slide(public_data, method):
    slide = ga.open(public_data / "slides/dicom/camelyon-jpeg.dcm", device="cpu")
    target = method.fit(ga.open(public_data / "slides/svs/CMU-1-Small-Region.svs", device="cpu"))
    glass = method.fit(slide).normalize(slide[0], target)[600:680].mean((0, 1)).compute()
    assert np.ptp(glass) < 2
    assert 238 < glass.mean() < 245  # There is some dust.


@pytest.mark.parametrize("method", [ga.color.Macenko, ga.color.Reinhard])
def test_ink_alpha_and_focal_planes_do_not_change_a_fit(method):
    pixels = stained(STAINS, glass=300)[0]
    marked = pixels.copy()
    marked[200:380, 50:60] = (20, 130, 90)
    planes = np.stack([np.dstack([marked, np.full(marked.shape[:2], 255, "u1")])] * 3)
    assert method.fit(planes) == method.fit(pixels)


def test_macenko_finds_the_stains_of_a_faded_slide():
    fit = ga.color.Macenko.fit(stained(STAINS, strength=0.15, glass=100)[0])
    assert_allclose(fit.stains, STAINS, atol=0.15)


ON_A_SCALE = {
    "rgb2gray": ga.color.rgb2gray,
    "rgb2hsv": ga.color.rgb2hsv,
    "rgb2lab": ga.color.rgb2lab,
    "rgb2hed": ga.color.rgb2hed,
    "macenko": ga.color.Macenko(STAINS, (1, 1)).normalize,
    "reinhard": lambda x: (fit := ga.color.Reinhard((50, 9, 9), (9, 9, 9))).normalize(x, fit),
    "icc": lambda x: ga.color.apply_icc(x, imagecodecs.cms_profile("adobergb")),
}


@pytest.mark.parametrize("name", ON_A_SCALE)
def test_floats_on_another_scale_are_refused(reader, name):
    def run(values):
        return reader.host(ON_A_SCALE[name](da.from_array(reader.xp.asarray(values), (9, 9, 3))))

    unit = (files.picture(20, 20) / 255).astype("f4")
    unit[0, :4, 0] = 1.3, -0.2, np.nan, np.inf
    assert np.isfinite(run(unit)[1:]).all()
    unit[19, 19, 2] = 255
    with pytest.raises(ArgumentError, match=r"from 0 to 1, but these reach 255"):
        run(unit)


@pytest.mark.parametrize("name", ON_A_SCALE)
@pytest.mark.parametrize("dtype", ["i4", "i8", "u4"])
def test_wide_integers_are_refused(name, dtype):
    with pytest.raises(ArgumentError, match=np.dtype(dtype).name):
        ON_A_SCALE[name](da.zeros((4, 4, 3), dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("method", [ga.color.Macenko, ga.color.Reinhard])
def test_normalize_refuses_fewer_bits_but_not_dark_blocks(reader, sample, method):
    pixels = ga.open(sample, device="cpu").thumbnail(400)
    fit = method.fit(pixels)

    def run(values, chunks):
        array = reader.xp.asarray(values)
        return reader.host(fit.normalize(da.from_array(array, chunks) if chunks else array, fit))

    full = pixels.astype("u2") * 257
    full[:100, :100] //= 16
    for chunks in (None, (100, 100, 3)):
        assert_array_equal(run(full, chunks), run(full, None))
        assert run(0 * full, chunks).dtype == "u2"
        for factor in (1, 16, 64):
            with pytest.raises(ArgumentError, match="divide it by its own scale"):
                run(pixels.astype("u2") * factor, chunks)


def test_amounts_of_stain_may_pass_any_scale():
    amounts = np.full((2, 2, 3), 2.5)
    assert_allclose(ga.color.hed2rgb(amounts), skimage.color.hed2rgb(amounts))


@pytest.mark.slow
@pytest.mark.parametrize("method", [ga.color.Macenko, ga.color.Reinhard])
def test_patches_of_a_large_slide_fit_as_the_whole_does(device, sample, method, monkeypatch):
    slide = device.open(sample)
    whole = method.fit(slide)
    monkeypatch.setattr("gpuarrays.color.sample._READ_WHOLE", 0)
    for ours, theirs in zip(vars(method.fit(slide)).values(), vars(whole).values(), strict=True):
        assert_allclose(ours, theirs, rtol=0.1, atol=0.02)
    with pytest.raises(ArgumentError, match="no stained tissue"):
        method.fit(slide[0][:200, :200])


def test_the_tissue_mask_comes_from_a_coarse_level(device, tmp_path, reads):
    y, x = np.ogrid[:2200, :2400]
    distance = np.hypot(y - 900, x - 1300)
    pixels = np.where(distance[..., None] < 500, (225, 190, 210), (243, 241, 244)).astype("u1")
    pixels[-100:] = (4, 0, 9)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for step in (1, 2, 8):
            tiff.write(pixels[::step, ::step], tile=(256, 256), subfiletype=step > 1, metadata=None)
    slide = device.open(tmp_path / "a.tif", chunks=700)
    coarse = device.host(ga.color.tissue_mask(slide))
    sure = abs(distance - 500)[::2, ::2] > 6
    sure[-56:-44] = False
    assert_array_equal(coarse[sure], (distance < 500)[::2, ::2][sure])
    assert_array_equal(coarse, ga.color.tissue_mask(pixels[::2, ::2]))
    assert ga.color.tissue_mask(slide, -1).shape == slide[2].shape[:2]

    fine = ga.color.tissue_mask(slide, level=0)
    assert fine.chunks == slide[0].chunks[:2]
    assert_array_equal(device.host(fine), coarse.repeat(2, 0).repeat(2, 1), strict=True)
    assert {level for level, _ in reads} == {"level 1"}


def test_a_third_of_the_public_slide_is_tissue(device, public_data):
    slide = device.open(public_data / "slides/svs/CMU-1-Small-Region.svs")
    assert 0.3 < device.host(ga.color.tissue_mask(slide)).mean() < 0.45


@pytest.mark.parametrize("axis", [0, 2])
def test_an_icc_profile(reader, axis):
    pixels, profile = files.picture(60, 70), imagecodecs.cms_profile("adobergb")
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    image = ImageCms.profileToProfile(
        Image.fromarray(pixels), source, ImageCms.createProfile("sRGB")
    )
    expected = np.moveaxis(np.asarray(image), 2, axis)
    assert abs(np.asarray(image, int) - pixels).max() > 20
    array = da.from_array(reader.xp.asarray(np.moveaxis(pixels, 2, axis)), 25)
    found = ga.color.apply_icc(array, profile, channel_axis=axis)
    check(reader, found, expected, array, atol=1)
    on_host = ga.color.apply_icc(pixels, profile)
    assert_array_equal(reader.host(found), np.moveaxis(on_host, 2, axis))
    for dtype, scale in (("u2", 257), ("f4", 1 / 255)):
        wide = ga.color.apply_icc(array.astype(dtype) * scale, profile, channel_axis=axis)
        assert np.percentile(abs(reader.host(wide) / scale - expected), 99) < 1


def test_a_slides_own_profile(device, public_data):
    slide = device.open(public_data / "slides/svs/tcga-j2k-33005.svs")
    crop = slide[0][:200, :300]
    same = ga.color.apply_icc(crop, slide.icc_profile, target=slide.icc_profile)
    check(device, same, device.host(crop), crop, atol=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ga.color.rgb2gray(x[..., :2]), "3 channels"),
        (lambda x: ga.color.rgb2hsv(x, channel_axis=3), "channel_axis"),
        (lambda x: ga.color.rgb2hed(x, dtype="u1"), "dtype"),
        (lambda x: ga.color.rgb2lab(x, "D64"), "illuminant"),
        (lambda x: ga.color.separate_stains(x, np.eye(2)), "conv_matrix"),
        (lambda x: ga.color.tissue_mask(x, level=1), "level"),
        (lambda x: ga.color.tissue_mask(x, threshold=20), "threshold"),
        (lambda x: ga.color.apply_icc(x, None), "no ICC profile"),
        (lambda x: ga.color.apply_icc(x, b"not a profile"), "profile"),
        (lambda x: ga.color.apply_icc(x, imagecodecs.cms_profile("gray")), "profile"),
        (lambda x: ga.color.Macenko.fit(x + np.uint8([200, 90, 150])), "one hue"),
        (lambda x: ga.color.Reinhard.fit(x + np.uint8([200, 90, 150])), "vary"),
        (lambda x: ga.color.Reinhard.fit(x + np.float32([200, 90, 150])), "from 0 to 1"),
        (lambda x: ga.color.Macenko.fit(x + np.uint16([3200, 1400, 2400])), "end at 4095"),
        (lambda x: ga.color.Macenko.fit(x + np.uint8([0, 9, 60])), "dark background"),
        (lambda x: ga.color.Macenko.fit(x, background=(1, 1)), "background"),
        (lambda x: ga.color.tissue_mask(x[..., :2]), "RGB or RGBA"),
        (lambda x: ga.color.Macenko(STAINS, (1, 1)).normalize(x, target=x), "target"),
    ],
)
def test_wrong_arguments_raise_when_the_graph_is_built(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(da.zeros((8, 8, 3), dtype="u1"))
