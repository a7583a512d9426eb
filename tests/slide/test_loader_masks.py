"""A loader keeps the patches that a mask covers, and cuts labels at the same places."""

import pickle

import dask.array as da
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, GPUArraysWarning
from tests.support.arrays import nearest

SHAPE = (600, 520)
PIXELS = np.random.default_rng(0).integers(0, 255, (*SHAPE, 3), "u1")
LABELS = np.random.default_rng(1).integers(0, 1000, SHAPE, "i4")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("masks") / "slide.tif"
    with tifffile.TiffWriter(path) as writer:
        writer.write(PIXELS, tile=(64, 64), subifds=1)
        writer.write(PIXELS[::4, ::4], tile=(64, 64), subfiletype=1)
    return path


@pytest.fixture
def slide(device, path):
    return device.open(path, mpp=0.25)


@pytest.fixture
def shapes():
    shapely = pytest.importorskip("shapely")
    ring = shapely.Point(200, 330).buffer(170) - shapely.Point(210, 300).buffer(90)
    return [ring, shapely.box(300, 400, 700, 580), shapely.box(500, 10, 503, 12)]


def covered(mask, edge, stride, least):
    """The grid's locations that a mask of level 0 covers by that share."""
    padded = np.pad(mask != 0, (0, edge))
    ys, xs = (range(0, length - edge + stride, stride) for length in SHAPE)
    shares = {(x, y): padded[y : y + edge, x : x + edge].mean() for y in ys for x in xs}
    return [[*at] for at, share in shares.items() if share >= least and share]


def under(labels, location, size, step):
    """What lies under the centres of a patch's pixels, which each span `step` of level 0."""
    y, x = (at + (np.arange(size) + 0.5) * step for at in location[::-1])
    indices = (
        (at * m // n).astype(int) for at, m, n in zip((y, x), labels.shape, SHAPE, strict=False)
    )
    values = labels[
        np.ix_(*(at.clip(0, m - 1) for at, m in zip(indices, labels.shape, strict=False)))
    ]
    values[(y < 0) | (y >= SHAPE[0])] = values[:, (x < 0) | (x >= SHAPE[1])] = 0
    return values


def assert_labels(device, loader, labels, size, step):
    count = 0
    for batch in loader:
        expected = [under(labels, at, size, step) for at in batch.locations]
        assert_array_equal(device.host(batch.labels), np.array(expected), strict=True)
        count += len(expected)
    assert count == len(loader.locations) > 0


@pytest.mark.parametrize("tissue", [None, 0, 1])
@pytest.mark.parametrize(("size", "options"), [(64, {}), (16, {"level": 1}), (32, {"mpp": 0.5})])
def test_shapes_are_in_pixels_of_level_0(slide, shapes, size, options, tissue):
    painted = ga.shapes.rasterize(shapes, SHAPE, chunks=200, device=slide.device)
    expected = covered(ga.to_numpy(painted).compute(), 64, 48, 0.25 if tissue is None else tissue)
    for mask in (shapes, painted):
        loader = slide.patches(size, stride=size * 3 // 4, mask=mask, tissue=tissue, **options)
        assert loader.locations.tolist() == expected


@pytest.mark.parametrize("shape", [(60, 52), (150, 130), (1200, 1040)])
def test_a_mask_on_any_grid(device, slide, shape):
    coarse = np.random.default_rng(2).random((15, 13)) < 0.4
    mask, expected = nearest(coarse, shape) * 3, covered(nearest(coarse, SHAPE), 77, 77, 0.4)
    for given in (mask, device.xp.asarray(mask), da.from_array(mask, 47), slide.with_pixels(mask)):
        assert slide.patches(77, mask=given, tissue=0.4).locations.tolist() == expected


def test_several_slides_have_one_mask_and_one_set_of_labels_each(device, slide, shapes):
    given = {"mask": [shapes[1], LABELS < 0], "labels": [LABELS, shapes]}
    with pytest.warns(GPUArraysWarning, match="covers 0% at most"):
        assert {*ga.patches([slide, slide], 64, **given).slides} == {0}
    given["mask"][1] = LABELS
    labels = LABELS, ga.shapes.rasterize(shapes, SHAPE, device="cpu").compute()
    for batch in ga.patches([slide, slide], 64, 16, shuffle=True, **given):
        pixels, locations, slides, _, found = batch
        assert isinstance(batch, ga.Batch)
        expected = [under(labels[n], at, 64, 1) for n, at in zip(slides, locations, strict=True)]
        assert_array_equal(device.host(found), expected)
        assert_array_equal(device.host(pixels), device.host(slide.read_patches(locations, 64)))


def test_without_labels_a_batch_has_four_fields(slide):
    batch = next(iter(slide.patches(64, tissue=0)))
    assert (len(batch), batch.labels) == (4, None)


@pytest.mark.parametrize("grid", [1, 4, 5])
@pytest.mark.parametrize(("step", "options"), [(1, {}), (4, {"level": 1}), (3, {"mpp": 0.75})])
def test_labels_on_any_grid(device, slide, grid, step, options):
    labels, locations = LABELS[::grid, ::grid], [(0, 0), (-20, 36), (500, 584), (104, 88), (900, 0)]
    for given in (labels, device.xp.asarray(labels), da.from_array(device.xp.asarray(labels), 300)):
        loader = slide.patches(32, 3, locations=locations, labels=given, **options)
        assert_labels(device, loader, labels, 32, step)


def test_labels_with_channels_or_from_a_file(device, slide, tmp_path):
    several = np.stack([LABELS, -LABELS], -1)[::2, ::2]
    assert_labels(device, slide.patches(96, tissue=0, labels=several), several, 96, 1)
    ga.to_zarr(slide.with_pixels(LABELS), tmp_path / "labels.zarr")
    loader = slide.patches(96, tissue=0, labels=device.open(tmp_path / "labels.zarr"))
    assert_labels(device, loader, LABELS, 96, 1)
    assert_labels(device, slide.patches(96, tissue=0, labels=slide), PIXELS, 96, 1)


def test_shapes_as_labels_on_a_coarser_level(device, slide, shapes):
    painted = ga.shapes.rasterize(shapes, (150, 130), downsample=4, device="cpu").compute()
    assert_labels(device, slide.patches(40, level=1, mask=shapes, labels=shapes), painted, 40, 4)


def test_lazy_outlines_are_shapes(device, slide, shapes):
    painted = ga.shapes.rasterize(shapes, SHAPE, values=[7, 3, 9], device="cpu")
    cells, labels = ga.shapes.outlines(painted), painted.compute()
    loader = slide.patches(64, mask=cells, labels=cells)
    assert loader.locations.tolist() == covered(labels, 64, 64, 0.25)
    assert_labels(device, loader, labels, 64, 1)
    assert ga.stats.mean(PIXELS, where=cells) == pytest.approx(PIXELS[labels > 0].mean())


def test_lazy_labels_are_computed_once(device, slide):
    blocks = []

    def bright(block):
        blocks.append(block.size)
        return block > 200

    red = slide[0][..., 0].rechunk(290)
    labels, _ = ga.ndimage.label(red.map_blocks(bright, meta=red._meta.astype(bool)))
    loader = slide.patches(64, 8, tissue=0, shuffle=True, labels=labels)
    expected, _ = ga.ndimage.label(PIXELS[..., 0] > 200)
    assert_labels(device, loader, expected, 64, 1)
    assert_labels(device, pickle.loads(pickle.dumps(loader)), expected, 64, 1)
    assert sum(blocks) == red.size


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("workers", [0, 2])
def test_pytorch(path, shapes, workers):
    torch = pytest.importorskip("torch")
    loader = ga.open(path, device="cpu").patches(64, 8, mask=shapes, labels=da.from_array(LABELS))
    dataset = ga.interop.torch.PatchDataset(loader)
    batches = [*torch.utils.data.DataLoader(dataset, None, num_workers=workers)]
    expected = [under(LABELS, at, 64, 1) for at in loader.locations]
    assert_array_equal(torch.cat([batch.labels for batch in batches]), expected)


def test_dali(device, slide):
    source, outputs = ga.interop.dali.PatchSource, ("locations", "labels")
    locations, labels = next(iter(source(slide.patches(tissue=0, labels=LABELS), outputs=outputs)))
    assert_array_equal(device.host(labels), [under(LABELS, at, 256, 1) for at in locations])
    with pytest.raises(ArgumentError, match="labels"):
        source(slide.patches(tissue=0), outputs=outputs)


@pytest.mark.parametrize("name", ["mask", "labels"])
@pytest.mark.parametrize("value", [LABELS.T, LABELS[1:], LABELS[0], "notes.geojson"])
def test_what_cannot_lie_over_the_slide(slide, name, value):
    with pytest.raises(ArgumentError, match=name):
        slide.patches(**{name: value})


def test_other_mistakes(slide):
    with pytest.raises(ArgumentError, match="one for each of 2"):
        ga.patches([slide, slide], mask=LABELS)
    with pytest.raises(ArgumentError, match="cannot share a batch"):
        ga.patches([slide, slide], tissue=0, labels=[LABELS, LABELS > 0])
    with pytest.raises(ArgumentError, match="for a grid"):
        slide.patches(locations=[(0, 0)], mask=LABELS)
