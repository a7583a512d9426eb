"""`map_windows` and `map_dense`, against loops over a padded NumPy image."""

import pickle
import re
from functools import partial
from itertools import product

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, ModelError
from gpuarrays.graph.find_source import source_of
from gpuarrays.model import Region
from tests.support import ROOT
from tests.support.arrays import tasks_in
from tests.support.onnx_models import (
    EXACT,
    Model,
    any_provider,
    close,
    convolution,
    correlated,
    encoded,
    encoder,
    level,
    map_dense,
    map_windows,
    pixels,
    save,
    unary,
)

pytestmark = any_provider

PADS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "constant": "constant"}
MARGIN = 40


def forms(backend, folder, image, chunks):
    eager = backend.xp.asarray(image)
    return level(backend, folder, image, chunks), da.from_array(eager, (*chunks, 2)), eager


def cut(image, y, x, size, mode="reflect"):
    options = {"constant_values": 7} if mode == "constant" else {}
    padded = np.pad(image, [(MARGIN,) * 2] * 2 + [(0, 0)], PADS[mode], **options)
    return padded[MARGIN + y :, MARGIN + x :][: size[0], : size[1]]


def starts(length, size, stride):
    found = [0]
    while found[-1] + size < length and found[-1] + stride < length:
        found.append(found[-1] + stride)
    return found


def centred(folder):
    """Each pixel less its window's mean, so that the windows disagree."""
    body = "m = ReduceMean <axes = [2, 3]> (x) y = Sub(x, m)"
    return save(folder / "centred.onnx", "(float[N, 3, H, W] x) => (float[N, 3, H, W] y)", body)


def stitched(image, size, overlap, blend, mode="reflect", keep=lambda y, x: True):
    sums, totals = np.zeros((2, *np.add(image.shape, (2 * MARGIN, 2 * MARGIN, 0))))
    corners, weights = [], []
    for length, edge, shared in zip(image.shape, size, overlap, strict=False):
        corners.append(np.arange(0, length, edge - shared) - shared // 2)
        core = np.pad(np.ones(edge - shared), (shared // 2, shared - shared // 2))
        fade = [min(n + 1, edge - n, shared + 1) for n in range(edge)]
        weights.append({"crop": core, "mean": np.ones(edge), "linear": fade}[blend])
    weight = np.outer(*weights)[..., None]
    for y, x in product(*corners):
        if keep(y, x):
            window = cut(image, y, x, size, mode)
            place = np.s_[MARGIN + y : MARGIN + y + size[0], MARGIN + x : MARGIN + x + size[1]]
            sums[place] += weight * (window - window.mean(axis=(0, 1)))
            totals[place] += weight
    with np.errstate(invalid="ignore"):
        return (sums / totals)[MARGIN:-MARGIN, MARGIN:-MARGIN]


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


def check_all(device, data, apply, inputs, expected):
    for x in inputs:
        found = apply(x)
        assert isinstance(found, da.Array) == isinstance(x, da.Array)
        assert (found.shape, found.dtype) == (expected.shape, "f4")
        close(device.host(found), expected)
        low = [data.draw(st.integers(0, n - 1)) for n in expected.shape]
        key = tuple(slice(n, n + data.draw(st.integers(1, 9))) for n in low)
        close(device.host(found[key]), expected[key])


@settings(max_examples=25)
@given(st.data(), pairs(2, 30), pairs(1, 14), pairs(3, 16), pairs(8, 30), st.sampled_from([*PADS]))
def test_a_value_for_each_window(device, tmp_path, data, shape, size, stride, chunks, mode):
    image, batch_size = pixels(*shape, 3), data.draw(st.integers(1, 9))
    model = Model(encoder(tmp_path, "N, 3, H, W"), batch_size=batch_size, **EXACT)
    rows, columns = map(starts, shape, size, stride)
    expected = encoded(np.array([[cut(image, y, x, size, mode) for x in columns] for y in rows]))
    apply = partial(map_windows, model, size=size, stride=stride, mode=mode, cval=7)
    check_all(device, data, apply, forms(device, tmp_path, image, chunks), expected)


@pytest.mark.parametrize("blend", ["crop", "linear", "mean"])
@settings(max_examples=15)
@given(st.data(), pairs(2, 30), pairs(4, 9), pairs(0, 11), pairs(8, 30), st.sampled_from([*PADS]))
def test_a_stitched_map(device, tmp_path, blend, data, shape, stride, overlap, chunks, mode):
    image, size = pixels(*shape, 3), np.add(stride, overlap)
    model = Model(centred(tmp_path), batch_size=data.draw(st.integers(1, 9)))
    apply = partial(map_dense, model, size=size, overlap=overlap, blend=blend, mode=mode, cval=7)
    expected = stitched(image, size, overlap, blend, mode)
    check_all(device, data, apply, forms(device, tmp_path, image, chunks), expected)


def test_blends_are_the_same_bits_for_any_chunks_and_batches(device, tmp_path):
    image, path = pixels(50, 60, 3), unary(tmp_path, "Sqrt")
    results = [
        map_dense(Model(path, batch_size=n), x, 12, overlap=8, blend="linear")
        for n, edge in [(1, 16), (7, 33)]
        for x in forms(device, tmp_path, image, (edge, edge))
    ]
    for result in results[1:]:
        assert_array_equal(device.host(result), device.host(results[0]))


@pytest.mark.parametrize(("pad", "options"), [(1, {"overlap": 2}), (0, {"downsample": 1})])
def test_a_convolution_has_no_seams(device, tmp_path, pad, options):
    image, model = pixels(45, 52, 3), Model(convolution(tmp_path, pad), **EXACT)
    for x in forms(device, tmp_path, image, (16, 32)):
        close(device.host(map_dense(model, x, 16, **options)), correlated(image))


@pytest.mark.parametrize("blend", ["crop", "linear"])
def test_a_coarser_map(device, tmp_path, blend):
    body = "y = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (x)"
    path = save(tmp_path / "a.onnx", "(float[N, 3, 16, 16] x) => (float[N, 3, 4, 4] y)", body)
    image = pixels(37, 30, 3)
    expected = cut(image, 0, 0, (40, 32)).reshape(10, 4, 8, 4, 3).mean(axis=(1, 3))
    for x, overlap in zip(forms(device, tmp_path, image, (16, 16)), (0, 4, 8), strict=True):
        found = map_dense(Model(path), x, overlap=overlap, downsample=4, blend=blend)
        close(device.host(found), expected)
    with pytest.raises(ArgumentError, match="downsample=4"):
        map_dense(Model(path), image)
    with pytest.raises(ArgumentError, match="multiple of 4"):
        map_dense(Model(path), image, downsample=4, overlap=6)


def test_a_finer_map(device, tmp_path):
    signature, image = "(float[N, 3, 8, 8] x) => (float[N, 3, 16, 16] y)", pixels(21, 19, 3)
    scales = {"s": np.array([1, 1, 2, 2], "f4")}
    model = Model(save(tmp_path / "a.onnx", signature, "y = Resize(x, , s)", scales))
    found = map_dense(model, level(device, tmp_path, image, 16), overlap=2, downsample=0.5)
    assert_array_equal(device.host(found), image.repeat(2, 0).repeat(2, 1))


def test_a_map_that_declares_the_size_at_which_it_was_exported(device, tmp_path):
    model, image = Model(convolution(tmp_path, out="1, 2, 8, 8"), **EXACT), pixels(21, 19, 3)
    found = map_dense(model, device.xp.asarray(image), 16, overlap=2)
    close(device.host(found), correlated(image))


def test_a_map_of_labels(device, tmp_path):
    body = "y = ArgMax <axis = 1, keepdims = 0> (x)"
    model = Model(save(tmp_path / "a.onnx", "(float[N, 3, 8, 8] x) => (int64[N, 8, 8] y)", body))
    image = np.random.default_rng(0).permutation(1800).reshape(20, 30, 3)
    x = da.from_array(device.xp.asarray(image), 16)
    assert_array_equal(device.host(map_dense(model, x, overlap=3)), image.argmax(-1), strict=True)
    with pytest.raises(ArgumentError, match="cannot be blended"):
        map_dense(model, x, blend="mean")


def test_channels_first_and_no_channels(device, tmp_path):
    image = pixels(21, 30, 3)
    planar = da.from_array(device.xp.asarray(image.transpose(2, 0, 1)), (1, 9, 16))
    dense = map_dense(Model(convolution(tmp_path), **EXACT), planar, 12, overlap=2, channel_axis=0)
    close(device.host(dense), correlated(image).transpose(2, 0, 1))
    model = Model(encoder(tmp_path), **EXACT)
    whole = map_windows(model, planar, channel_axis=0, partial=False)
    close(device.host(whole), encoded(image[:16, :24].reshape(2, 8, 3, 8, 3).swapaxes(1, 2)))
    grey = map_dense(Model(unary(tmp_path, "Neg", "float[N, 1, 8, 8]")), planar[1], overlap=2)
    assert_array_equal(device.host(grey), -1.0 * image[..., 1:2])


def test_one_task_a_block_after_filters_and_before_them(device, tmp_path):
    image = pixels(64, 96, 3)
    smooth = partial(ga.ndimage.gaussian_filter, sigma=1, axes=(0, 1), output="float32")
    model = Model(convolution(tmp_path), **EXACT)
    found = smooth(map_dense(model, smooth(level(device, tmp_path, image, 32)), 18, overlap=2))
    assert tasks_in(found) == found.npartitions == 6
    reference = partial(scipy.ndimage.gaussian_filter, sigma=1, axes=(0, 1), output="f8")
    close(device.host(found), reference(correlated(reference(image))))


def test_a_slice_reads_only_its_windows(device, tmp_path, reads):
    image = pixels(64, 96, 3)
    found = map_windows(Model(encoder(tmp_path), **EXACT), level(device, tmp_path, image, 64))
    assert not reads
    close(device.host(found[2, 3]), encoded(image[16:24, 24:32]))
    assert [region.key for _, region in reads] == [np.s_[16:24, 24:32, 0:3]]
    assert found[:0].compute().shape == (0, 12, 5)


def test_an_expression_runs_the_model_once(tmp_path, reads, device):
    found = map_windows(Model(encoder(tmp_path)), level(device, tmp_path, pixels(32, 32, 3), 32))
    assert ga.to_numpy(found[..., 0] > found[..., 1]).compute().shape == (4, 4)
    assert len(reads) == 1


def test_a_mask_skips_windows_and_reads(device, tmp_path, reads):
    image, mask = pixels(64, 96, 3), np.zeros((16, 24), bool)
    mask[1, 2] = mask[5, 3] = mask[15, 23] = True
    kept = mask.reshape(8, 2, 12, 2).any(axis=(1, 3))
    expected = encoded(image.reshape(8, 8, 12, 8, 3).swapaxes(1, 2))
    model = Model(encoder(tmp_path), **EXACT)
    for x, fill in zip(forms(device, tmp_path, image, (32, 32)), (None, -1, 0), strict=True):
        found = map_windows(model, x, mask=da.from_array(device.xp.asarray(mask)), fill=fill)
        blank = np.nan if fill is None else fill
        close(device.host(found), np.where(kept[..., None], expected, blank))
    assert sum(region.size for _, region in reads) == (3 + 1) * 8 * 8 * 3


@pytest.mark.parametrize("blend", ["crop", "linear"])
def test_a_masked_map(device, tmp_path, blend):
    image, mask = pixels(40, 50, 3), np.zeros((40, 50), bool)
    mask[14, 17] = True
    expected = stitched(
        image, (12, 12), (4, 4), blend, keep=lambda y, x: 0 <= 14 - y < 12 and 0 <= 17 - x < 12
    )
    for x in forms(device, tmp_path, image, (16, 16)):
        found = map_dense(Model(centred(tmp_path)), x, 12, overlap=4, blend=blend, mask=mask)
        close(device.host(found), expected)


def test_a_mask_of_shapes(device, tmp_path):
    box, model = pytest.importorskip("shapely").box, Model(encoder(tmp_path))
    shapes, kept = [box(8, 16, 17, 24), box(90, -9, 200, 3)], [[0, 11], [2, 1], [2, 2]]
    found = map_windows(model, device.xp.asarray(pixels(64, 96, 3)), mask=shapes)
    assert np.argwhere(np.isfinite(device.host(found)[..., 0])).tolist() == kept


def test_graphs_are_small_and_named_by_what_they_compute(device, tmp_path, sample):
    slide, path = device.open(sample), encoder(tmp_path)
    mask = np.zeros(np.floor_divide(slide[0].shape[:2], 16), bool)
    mask[40:90, 30:120] = True

    def names(x):
        options = [{}, {"stride": 4}, {"mode": "mirror"}, {"mask": mask}, {"mask": ~mask}]
        found = [map_windows(Model(path), x, **own) for own in options]
        return [each.name for each in (*found, map_windows(Model(path, scale=2), x))]

    for x in (slide[0], slide[0].map_blocks(abs, meta=slide[0]._meta)):
        assert names(x) == names(x)
        assert len(set(names(x))) == 6
    assert len(pickle.dumps(source_of(map_windows(Model(path), slide[0], mask=mask)))) < 8000


def test_blocks_shrink_to_hold_a_large_result(tmp_path):
    model, x = Model(convolution(tmp_path)), da.zeros((4096, 4096, 3), chunks=-1, dtype="u1")
    with dask.config.set({"gpuarrays.block-size.cpu": "8 MiB"}):
        assert map_dense(model, x, 256).chunksize == (1024, 1024, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("blend", ["crop", "linear"])
def test_a_task_announces_the_memory_that_it_uses(tmp_path, sample, peak_device_memory, blend):
    x = ga.open(sample, device="cuda")[0][:2000, :2000]
    model = Model(convolution(tmp_path), scale=1 / 255, batch_size=8)
    source = source_of(map_dense(model, x, 256, overlap=32, blend=blend))
    assert source[:, :].shape == (2000, 2000, 2)
    announced = source.working_bytes(Region.whole(source.shape))
    assert announced / 5 < peak_device_memory() <= announced


def test_a_shape_that_depends_on_the_values_is_refused(tmp_path):
    body = """m = ReduceMax <axes = [0, 2, 3], keepdims = 0> (x) on = Cast <to = 9> (m)
              y = Compress <axis = 1> (x, on)"""
    path = save(tmp_path / "a.onnx", "(float[N, 3, 8, 8] x) => (float[N, K, 8, 8] y)", body)
    with pytest.raises(ModelError, match="must not depend"):
        map_windows(Model(path), pixels(8, 8, 3))
    with pytest.raises(ModelError, match=r"\(8, 8, 3\), not \(8, 8, 2\)"):
        Model(path, batch_size=1)(np.stack([np.full((8, 8, 3), (0, 1, 1)), np.ones((8, 8, 3))]))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (map_windows, {"size": None}, "give size"),
        (map_windows, {"size": 0}, "size"),
        (map_windows, {"stride": (1, 2, 3)}, "stride"),
        (map_windows, {"size": 64, "partial": False}, "no window"),
        (map_windows, {"channel_axis": 0}, "do not fit"),
        (map_windows, {"mode": "wrap"}, "wrap"),
        (map_windows, {"mode": "constant", "cval": 256}, "cval"),
        (map_windows, {"fill": "white"}, "fill"),
        (map_windows, {"mask": np.ones((20, 30))}, "booleans"),
        (map_windows, {"mask": np.ones((30, 20), bool)}, "does not cover"),
        (map_dense, {"overlap": 8}, "overlap must be below"),
        (map_dense, {"overlap": -1}, "overlap"),
        (map_dense, {"blend": "max"}, "blend"),
        (map_dense, {"downsample": 2}, "not the centre"),
    ],
)
def test_bad_arguments_raise_as_the_graph_is_built(tmp_path, function, options, message):
    x = da.zeros((40, 60, 3), dtype="u1")
    with pytest.raises(ArgumentError, match=message):
        function(Model(unary(tmp_path)), x, **{"size": 8} | options)


def test_bad_models_and_images(tmp_path, sample):
    model, x = Model(path := encoder(tmp_path)), da.zeros((40, 60, 3))
    for call, message in [
        (lambda: map_dense(model, x), "use map_windows"),
        (lambda: map_windows(path, x), "expected a"),
        (lambda: map_windows(model, x[None]), "one image"),
        (lambda: map_windows(model, ga.open(sample, device="cpu")), r"slide\[0\]"),
        (lambda: map_windows(model.then(model), x), "do not fit"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


def test_the_manual(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))
    image = pixels(700, 900, 3) | np.array([128, 0, 128], "u1")
    image[:, 400:] = 255
    tifffile.imwrite("scan.svs", image, tile=(256, 256), resolution=(2e4, 2e4), resolutionunit=3)
    encoder(tmp_path, "N, 3, 224, 224")
    convolution(tmp_path).rename("unet.onnx")
    signature = "(float[N, 5] x, float temperature) => (float[N, 5] y)"
    save("head.onnx", signature, "y = Div(x, temperature)")
    names, page = {}, ROOT / "docs/onnx.md"
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
        exec(code, names)
    features = device.host(names["features"])
    assert features.shape == (4, 5, 5)
    assert np.isnan(features[0, :, 0]).tolist() == [False, False, True, True, True]
    # Loose enough for TF32, which the manual leaves on.
    written = device.host(ga.open("classes.ome.zarr")[0]).transpose(1, 2, 0)
    np.testing.assert_allclose(written, correlated(image / 255), atol=0.05)
    np.testing.assert_allclose(device.host(names["scores"])[0, 0], features[0, 0] * 2, atol=0.05)
