"""`nuclei` finds what was drawn, whatever lies round it and however the slide is stored or cut."""

import tracemalloc
from argparse import Namespace

import dask
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from scipy import ndimage

import gpuarrays as ga
from benchmarks.suites import nuclei as suite
from benchmarks.suites.nuclei import f1
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Region
from gpuarrays.segmentation.detection import _Nuclei
from gpuarrays.segmentation.illumination import Brightfield, Fluorescence

HAEMATOXYLIN, EOSIN, DAB = ga.color.rgb_from_hed


def drawn(shape=(180, 240)):
    """Pairs of nuclei of 12 to 16 pixels, of which the two touch."""
    rng, labels = np.random.default_rng(0), np.zeros(shape, "i4")
    y, x = np.indices(shape)
    for row in range(30, shape[0] - 25, 40):
        for column in range(30, shape[1] - 25, 44):
            turn = rng.uniform(0, np.pi)
            for side in (-1, 1):
                radius = rng.uniform(6, 8)
                down, across = side * (radius - 0.7) * np.array([np.sin(turn), np.cos(turn)])
                labels[np.hypot(y - row - down, x - column - across) < radius] = labels.max() + 1
    return labels


TRUTH = drawn()
AMOUNT = np.append(0, np.random.default_rng(1).uniform(0.7, 1.3, TRUTH.max()))[TRUTH]


def noise(shape, sigma):
    return np.random.default_rng(2).normal(0, sigma, shape)


def brightfield(density):
    light = 240 * np.exp(-ndimage.gaussian_filter(density, (0.7, 0.7, 0)))
    return (light + noise(light.shape, 2)).clip(0, 255).astype("u1")


def fluorescence():
    light = ndimage.gaussian_filter(AMOUNT, 0.8) + 0.3
    return light * np.linspace(0.5, 1, TRUTH.shape[1]) + noise(TRUTH.shape, 0.03)


HE = brightfield(AMOUNT[..., None] * 1.2 * HAEMATOXYLIN + 0.5 * EOSIN + 0.1 * HAEMATOXYLIN)
IHC = brightfield(AMOUNT[..., None] * np.where(TRUTH[..., None] % 4 < 2, 2 * DAB, HAEMATOXYLIN / 2))
DAPI = (fluorescence() * 150).astype("u1")


@pytest.fixture
def slide_of(tmp_path):
    def open_(pixels, backend=None, axes=None, mpp=0.5, **options):
        axes = axes or "yxc"[: pixels.ndim]
        np.save(path := tmp_path / f"{len([*tmp_path.iterdir()])}.npy", pixels)
        device = backend.device if backend else "cpu"
        return ga.open(path, device=device, axes=axes, mpp=mpp, **options)

    return open_


def found(slide, **options):
    return ga.to_numpy(ga.segmentation.nuclei(slide, **options)).compute()


@pytest.mark.parametrize("pixels", [HE, IHC, DAPI], ids=["H&E", "IHC", "DAPI"])
def test_nuclei_are_found_and_parted_alike_on_every_device(reader, slide_of, pixels):
    lazy = ga.segmentation.nuclei(slide_of(pixels, reader))
    labels = reader.host(lazy)
    assert (lazy.dtype, lazy.shape) == (labels.dtype, labels.shape) == ("i4", TRUTH.shape)
    assert f1(TRUTH, labels) == 1
    numbers, firsts = np.unique(labels, return_index=True)
    assert_array_equal(numbers, range(TRUTH.max() + 1))
    assert (np.diff(firsts) > 0).all()
    assert_array_equal(labels, found(slide_of(pixels)))


@pytest.mark.parametrize(
    ("pixels", "axes", "options"),
    [
        (HE.transpose(2, 0, 1), "cyx", {}),
        (HE.transpose(1, 0, 2), "xyc", {}),
        (HE[None, None], "tzyxc", {}),
        (np.dstack([HE, np.full_like(DAPI, 255)]), "yxc", {}),
        (HE.astype("u2") * 16, "yxc", {}),
        (HE.astype(">u2") * 257, "yxc", {}),
        (HE / np.float32(255), "yxc", {}),
        (np.dstack([HE[..., 0]] * 3), "yxc", {}),
        (np.dstack([DAPI] * 3), "yxc", {}),
        (np.dstack([DAPI.astype("u2") + 700] * 3), "yxc", {}),
        (DAPI[None, None], "zcyx", {}),
        (np.stack([DAPI[::-1], DAPI]), "cyx", {"channel": 1}),
        (np.dstack([0 * DAPI, 0 * DAPI, DAPI]), "yxc", {"channel": -1}),
        ((fluorescence() * 2000 + 100).astype("u2"), "yx", {}),
        ((fluorescence() * 400 + 30_000).astype("u2"), "yx", {}),
        ((fluorescence() * 1e-6).astype("f4"), "yx", {}),
        (fluorescence().astype("f2"), "yx", {}),
        (np.where(np.arange(240) < 5, np.nan, fluorescence() - 0.2), "yx", {}),
    ],
)
def test_any_layout_and_any_scale(device, slide_of, pixels, axes, options):
    slide = slide_of(pixels, device, axes.replace("xy", "yx"))
    labels = found(slide, **options)
    assert f1(TRUTH.T if "xy" in axes else TRUTH, labels) == 1


def test_named_channels_derived_slides_and_dataarrays(device, slide_of):
    slide = slide_of(np.stack([DAPI[::-1], DAPI]), device, "cyx", channel_names=["CD3", "DAPI"])
    labels = found(slide, channel="DAPI")
    assert f1(TRUTH, labels) == 1
    assert_array_equal(found(slide.with_pixels(slide.channel("DAPI").persist())), labels)
    assert_array_equal(found(slide.with_pixels(device.xp.asarray(DAPI))), labels)
    assert f1(TRUTH, found(slide.at(mpp=0.25), channel="DAPI")[::2, ::2]) == 1
    pytest.importorskip("xarray")
    image = slide.to_xarray()
    for given in (image, image.transpose("x", "c", "y"), image.sel(c="DAPI")):
        named = found(given, channel="DAPI" if "c" in given.dims else None)
        assert (named.dims, "c" in named.coords) == (("y", "x"), "c" not in given.dims)
        assert named.x.variable.identical(image.x.variable)
        assert_array_equal(named, labels)
    assert_array_equal(found([image, image[:, ::2, ::2]], channel="DAPI"), labels)


def test_sizes_are_in_micrometres_along_each_axis(device, slide_of):
    assert_array_equal(found(slide_of(HE, device, mpp=2), diameter=28), found(slide_of(HE, device)))
    assert f1(TRUTH, found(slide_of(HE.repeat(2, 1), device, mpp=(0.25, 0.5)))[:, ::2]) == 1


SHAPE = (400, 500)
STEP = (np.indices(SHAPE) // 100).sum(0) > 3
DOME = 2 - np.square(np.indices(SHAPE) / 400 - 0.5).sum(0)
BLANKS = {
    "white": np.full((*SHAPE, 3), 255, "u1"),
    "black": np.zeros((*SHAPE, 3), "u1"),
    "tinted": (noise((*SHAPE, 3), 6) + np.array([215, 200, 225])).astype("u1"),
    "padded glass": (noise((*SHAPE, 3), 2) + 235).astype("u1") * STEP[..., None],
    "thin padding": np.pad(np.full((390, 490, 3), 235, "u1"), [(0, 10), (0, 10), (0, 0)]),
    "dark": np.zeros(SHAPE, "u2"),
    "photons": np.random.default_rng(0).poisson(0.2, SHAPE).astype("u2"),
    "hot pixels": (noise(SHAPE, 1) > 3.5).astype("u2") * 4000,
    "padded noise": (noise(SHAPE, 20) + 500).astype("u2") * STEP,
    "smoothed noise": ndimage.gaussian_filter(noise(SHAPE, 1), 0.6),
    "JPEG": imagecodecs.jpeg_decode(
        imagecodecs.jpeg_encode((noise(SHAPE, 3) + 20).astype("u1"), 60)
    ),
    "vignette": DOME,
    "rounded vignette": (DOME * 50).astype("u1"),
    "one pixel": np.ones((1, 1), "u1"),
}


@pytest.mark.parametrize("mpp", [0.25, 0.7])
@pytest.mark.parametrize("name", BLANKS)
def test_an_empty_slide_has_no_nuclei(device, slide_of, name, mpp):
    assert not found(slide_of(BLANKS[name], device, mpp=mpp)).any()


@pytest.mark.parametrize(
    ("pixels", "glass", "sigma"),
    [(HE, 255, 0), (HE, (225, 215, 230), 4), (HE, 0, 0), (DAPI, 0, 0), (DAPI, 20, 3)],
)
def test_the_amount_of_glass_and_the_place_on_it_do_not_matter(slide_of, pixels, glass, sigma):
    results = []
    for margin in (250, 333):
        shape = (2 * margin + 180, 2 * margin + 240, *pixels.shape[2:])
        scan, place = (noise(shape, sigma) + glass).astype("u1"), np.s_[margin:-margin]
        scan[place, place] = pixels
        labels = found(slide_of(scan))
        assert labels.max() == TRUTH.max()
        results.append(labels[place, place])
    assert f1(TRUTH, results[0]) == f1(*results) == 1
    assert sigma or np.array_equal(*results)


def clutter(seed):
    """Blobs of every size, long fibres, a fold and a blot of ink."""
    rng, shape = np.random.default_rng(seed), (420, 460)
    fields = [ndimage.gaussian_filter(rng.normal(size=shape), s) for s in (1.2, 3, (1, 40), 25)]
    blobs, clumps, fibres, where = (field / field.std() for field in fields)
    amount = np.select([where > 0.5, where < -0.5], [fibres, clumps], blobs).clip(0, 1.2)
    amount[100:108], amount[250:330, 60:300] = 1.5, 3
    return amount


@pytest.mark.parametrize("is_brightfield", [True, False])
def test_chunks_and_pieces_do_not_matter(device, slide_of, is_brightfield):
    amount = clutter(int(is_brightfield))
    pixels = brightfield(amount[..., None] * HAEMATOXYLIN) if is_brightfield else amount
    whole = found(slide_of(pixels, mpp=1))
    assert whole.max() > 200
    assert max(max(y.stop - y.start, x.stop - x.start) for y, x in ndimage.find_objects(whole)) < 29
    assert_array_equal(found(slide_of(pixels, device, mpp=1, chunks=(101, 127))), whole)
    wide = np.concatenate([pixels[:120]] * 3, axis=1)
    with dask.config.set({f"gpuarrays.block-size.{device.device}": 1000}):
        in_pieces = found(slide_of(wide, device, mpp=1, chunks=-1))
    assert_array_equal(in_pieces, found(slide_of(wide, mpp=1)))


@pytest.mark.parametrize("mpp", [0.25, 0.125, (0.25, 0.5)])
def test_binned_pixels_give_the_same_nuclei_in_any_chunks(reader, slide_of, mpp):
    zoom = 0.5 / np.broadcast_to(mpp, 2)[::-1]
    pixels = ndimage.zoom(HE[:90, :140], (*zoom, 1), order=1, mode="nearest", grid_mode=True)
    pixels, kept = pixels[:-1, :-1], np.s_[:, : int(75 * zoom[1])]
    labels = found(slide_of(pixels, mpp=mpp))
    truth = TRUTH[:90, :140].repeat(int(zoom[0]), 0).repeat(int(zoom[1]), 1)[:-1, :-1]
    assert f1(truth, labels) == 1
    assert_array_equal(found(slide_of(pixels, reader, mpp=mpp, chunks=(131, 203))), labels)
    mask = np.zeros(labels.shape, bool)
    mask[kept] = True
    chosen = found(slide_of(pixels, reader, mpp=mpp), mask=mask)
    assert_array_equal(chosen > 0, np.isin(labels, labels[chosen > 0]))
    assert 0.3 < chosen.max() / labels.max() < 0.7


def test_a_mask_keeps_whole_nuclei(device, slide_of):
    slide = slide_of(HE, device, chunks=128)
    labels, mask = found(slide), np.zeros((45, 60), bool)
    mask[:, :18] = True
    kept = found(slide, mask=mask)
    centres = np.array(ndimage.center_of_mass(labels > 0, labels, range(1, labels.max() + 1)))
    chosen = np.append(False, np.bincount(labels.ravel(), (kept > 0).ravel())[1:] > 0)
    assert_array_equal(kept, (np.cumsum(chosen) * chosen)[labels])
    assert chosen[1:][centres[:, 1] < 70].all()
    assert not chosen[1:][centres[:, 1] > 74].any()
    assert kept[:, 72:].any()
    assert not found(slide, mask=np.zeros_like(mask)).any()


def test_sensitivity_adds_objects_and_changes_none(slide_of):
    slide = slide_of(brightfield(clutter(0)[..., None] * HAEMATOXYLIN))
    few, many = found(slide, sensitivity=0.5), found(slide, sensitivity=2)
    assert 0 < few.max() < many.max()
    assert f1(few, np.where(few, many, 0)) == 1
    assert_array_equal(np.isin(many, many[few > 0]), few > 0)


def test_the_slide_is_read_once(tmp_path, reads):
    tifffile.imwrite(tmp_path / "a.tif", HE)
    labels = ga.segmentation.nuclei(ga.open(tmp_path / "a.tif", device="cpu", mpp=0.5, chunks=128))
    reads.clear()
    ga.ndimage.measure(labels).compute()
    assert len(reads) == labels.npartitions == 4


@pytest.mark.parametrize("reader", ["cpu", "shim"], indirect=True)
@pytest.mark.parametrize("recipe", [Brightfield((14, 14), 1, 255), Fluorescence((3, 3), 1)])
@pytest.mark.parametrize("bins", [(1, 1), (4, 4)])
def test_the_declared_memory_covers_the_peak(reader, recipe, bins):
    edge = recipe.diameter[0]
    crowd = np.tile(np.pad(np.full((edge - 2,) * 2, 200, "u1"), 1), (420 // edge,) * 2)[..., None]
    pixels = (255 - crowd).repeat(3, 2) if isinstance(recipe, Brightfield) else crowd
    pixels = pixels.repeat(bins[0], 0).repeat(bins[1], 1)
    whole = Region.whole(pixels.shape[:2])
    op = _Nuclei(
        whole.shape, np.dtype("i8"), recipe, bins, pixels.shape[2], False, reader.device, 0
    )
    op.apply(whole, pixels)  # The first call imports and compiles.
    tracemalloc.start()
    op.apply(whole, pixels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert op.working_bytes(whole) / 4 < peak < op.working_bytes(whole)


@pytest.mark.parametrize(
    ("pixels", "opening", "options", "message"),
    [
        (HE, {"mpp": None}, {}, r"ga\.open\(path, mpp="),
        (HE, {"mpp": 8}, {}, "has to be 3 to 500"),
        (HE, {}, {"diameter": 7000}, "has to be 3 to 500"),
        (HE, {}, {"diameter": "7"}, "diameter must be"),
        (HE, {}, {"sensitivity": -1}, "sensitivity must be"),
        (HE, {}, {"mask": np.ones((50, 7))}, "cannot cover"),
        (HE, {}, {"channel": "DAPI"}, "no channel 'DAPI'"),
        (HE, {"channel_names": ["DAPI", "CD3", "CD8"]}, {}, "channel=.*CD3"),
        (np.dstack([0 * DAPI, DAPI[::-1] // 4, DAPI]), {}, {}, "channel="),
        (np.dstack([DAPI, DAPI]), {}, {}, "channel="),
        (np.stack([DAPI] * 5), {"axes": "zyx"}, {}, "5 along z"),
    ],
)
def test_bad_input_is_refused(slide_of, pixels, opening, options, message):
    slide = slide_of(pixels, **opening)
    with pytest.raises(ArgumentError, match=message):
        ga.segmentation.nuclei(slide, **options)


def test_an_array_is_refused():
    with pytest.raises(ArgumentError, match="with_pixels"):
        ga.segmentation.nuclei(HE)


def test_the_score_counts_matches_above_a_half():
    truth = np.array([[1, 1, 1, 1, 0, 5, 5, 0, 7, 7]])
    assert f1(truth, np.array([[3, 3, 3, 0, 0, 4, 0, 0, 0, 0]])) == 2 * 1 / (3 + 2)


def test_the_benchmark_scores_both_methods(tmp_path):
    for name, pixels in [("he", HE), ("fluorescence", DAPI)]:
        for ending, image in [("", pixels), ("-labels", TRUTH.astype("u1"))]:
            imagecodecs.imwrite(tmp_path / f"{name}-0{ending}.png", image.repeat(2, 0).repeat(2, 1))
    figures = [*suite.run(Namespace(images=tmp_path), tmp_path)]
    assert [figure.role for figure in figures if figure.value > 0.9] == ["ours", "peer"] * 2


@pytest.mark.parametrize(("name", "least"), [("he", 0.65), ("fluorescence", 0.9)])
def test_the_score_on_annotated_images(public_data, tmp_path, name, least):
    cases = suite.cases(public_data / "nuclei", name)
    assert np.mean([f1(truth, suite.ours(*case, tmp_path)) for truth, *case in cases]) > least


def test_a_real_slide_is_the_same_on_any_device_and_in_any_chunks(device, public_data):
    path = public_data / "slides/ome-tiff/OS-1-detail.ome.tif"
    whole = found(ga.open(path, device="cpu"))
    assert 250 < whole.max() < 450
    assert_array_equal(found(device.open(path, chunks=560)), whole)


@pytest.mark.parametrize(
    ("inside", "outside"),
    [((243, 243, 243), (225, 110, 160)), ((180, 35, 70), (240, 240, 240))],
    ids=["gaps in eosin", "red cells"],
)
def test_round_things_with_no_haematoxylin_are_no_nuclei(slide_of, inside, outside):
    pixels = ndimage.gaussian_filter(np.where(TRUTH[..., None], inside, outside), (0.7, 0.7, 0))
    assert not found(slide_of(pixels.astype("u1"))).any()
