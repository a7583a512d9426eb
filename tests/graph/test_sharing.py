"""Each tile is read once for each pass that is needed, and no pass holds an array whole."""

import logging
import os
import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import tifffile
from dask.callbacks import Callback
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from skimage.measure import regionprops_table

import gpuarrays as ga
from gpuarrays.graph.find_source import chain_of
from tests.support import files
from tests.support.arrays import Case, check, counting, from_file, tasks_in
from tests.support.clusters import run_script


@pytest.fixture
def level(device, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    return device.open(path, chunks=64)[0], pixels


def blur(module, array):
    return module.gaussian_filter(array, 1.5, output="f8", axes=(0, 1))


BRANCHING = {
    "high pass": lambda m, x: blur(m, x - blur(m, x)),
    "two widths": lambda m, x: m.sobel(m.uniform_filter(x[..., 0] / 2, 9) - blur(m, x[..., 2])),
    "each channel": lambda m, x: blur(m, sum(blur(m, x[..., n]) * n for n in range(3))),
    "diffusion": lambda m, x: blur(m, [x := x + m.laplace(x / 20) for _ in range(7)][-1]),
    "transposed twice": lambda m, x: blur(m, blur(m, x.transpose(1, 0, 2)).transpose(1, 0, 2) - x),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_branches_share_one_read(device, level, reads, name):
    array, pixels = level
    found = pickle.loads(pickle.dumps(BRANCHING[name](ga.ndimage, array)))
    check(device, found, BRANCHING[name](scipy.ndimage, pixels), array, atol=1e-9)
    assert len(reads) == tasks_in(found) == array.npartitions


def test_branches_share_an_operation(device, level):
    array, pixels = level
    calls = []
    once = ga.map_overlap(lambda block: calls.append(1) or block / 2, array, (1, 1, 0))
    calls.clear()
    found = blur(ga.ndimage, once[..., 0] - blur(ga.ndimage, once[..., 2]))
    expected = blur(scipy.ndimage, pixels[..., 0] / 2 - blur(scipy.ndimage, pixels[..., 2] / 2))
    check(device, found, expected, array, atol=1e-9)
    assert len(calls) == array.npartitions


SCALED = {
    "by dask": lambda stats, x: x / x.max(),
    "of scalars": lambda stats, x: (x - x.min()) / (x.max() - x.min()),
    "compared": lambda stats, x: x == x.max() - 1,
    "by ours": lambda stats, x: (x - stats.mean(x)) / stats.std(x),
    "each channel": lambda stats, x: np.where(x > stats.mean(x, axis=(0, 1)), x, 0)[5:, ::-1],
}


@pytest.mark.parametrize("name", SCALED)
def test_a_lazy_scalar_keeps_the_source(device, level, reads, name):
    array, pixels = level
    found = pickle.loads(pickle.dumps(blur(ga.ndimage, SCALED[name](ga.stats, array))))
    found = ga.ndimage.maximum_filter(found[..., 1], 3)
    expected = blur(scipy.ndimage, SCALED[name](np, pixels))[..., 1]
    check(device, found, scipy.ndimage.maximum_filter(expected, 3), array, atol=1e-9)
    assert len(reads) == array.npartitions + found.npartitions
    assert not any("border" in str(key) for key in found.dask)
    assert_allclose(device.host(ga.stats.mean(found) + 0), device.host(found).mean())
    assert_allclose(device.host(ga.fft.fft2(found))[0, 0], device.host(found).sum())


def test_a_lazy_scalar_is_written(device, level, tmp_path):
    array, pixels = level
    ga.to_zarr(blur(ga.ndimage, array / (array.max() + 0.5)), tmp_path / "a.zarr", axes="yxc")
    written = np.moveaxis(ga.open(tmp_path / "a.zarr", device="cpu")[0].compute(), 0, -1)
    assert_allclose(written, blur(scipy.ndimage, pixels / (pixels.max() + 0.5)), atol=1e-9)


@pytest.mark.parametrize("chunks", ["auto", (40, 32, 32), (3, 32, 64), (1, 64, 64)], ids=str)
@pytest.mark.parametrize("pick", [[3, 17], [31, 2]], ids=str)
def test_two_of_forty_channels(device, tmp_path, reads, chunks, pick):
    values = Case((40, 64, 64), (), "u2").values
    tifffile.imwrite(tmp_path / "a.ome.tif", values, tile=(32, 32), metadata={"axes": "CYX"})
    array = device.open(tmp_path / "a.ome.tif", chunks=chunks)[0][pick]
    found = ga.ndimage.median_filter(array, 3, axes=(1, 2))
    check(device, found, scipy.ndimage.median_filter(values[pick], (1, 3, 3)), array)
    assert_allclose(device.host(ga.stats.mean(array)), values[pick].mean())
    assert tasks_in(found) == found.npartitions
    if chunks == "auto":
        check(device, array, values[pick], array)
    assert {n for _, region in reads for n in region.spans[0]} == set(pick)


def analysis(array, sigma=1.5):
    smooth = ga.ndimage.gaussian_filter(array[..., 1], sigma, output="f8")
    labels, count = ga.ndimage.label(smooth > 120)
    counts, _ = ga.stats.histogram(array / 2, 8, (0, 128))
    return ga.stats.mean(array, axis=(0, 1)), counts, count, ga.ndimage.measure(labels, array)


def check_analysis(found, pixels, sigma=1.5):
    smooth = scipy.ndimage.gaussian_filter(pixels[..., 1], sigma, output="f8")
    labels, count = scipy.ndimage.label(smooth > 120)
    assert found[2] == count > 3
    assert_allclose(ga.to_numpy(found[0]), pixels.mean(axis=(0, 1)))
    assert_array_equal(ga.to_numpy(found[1]), np.histogram(pixels, 8, (0, 256))[0])
    columns = ["label", "area", "centroid", "bbox", "intensity_mean"]
    assert_allclose(found[3], pd.DataFrame(regionprops_table(labels, pixels, columns)))


def times_read(reads, pixels):
    """How often the most-read pixel was read. Those that a halo reaches are left out."""
    counts = np.zeros(pixels.shape[:2], int)
    for _, region in reads:
        counts[region.key[:2]] += 1
    reads.clear()
    return counts[32::64, 32::64].max()


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
@pytest.mark.parametrize("sigma", [0, 1.5])
def test_results_that_are_computed_together_share_their_passes(level, reads, sigma, scheduler):
    array, pixels = level
    mean, counts, count, table = analysis(array, sigma)
    check_analysis(dask.compute(mean, counts, count, table, scheduler=scheduler), pixels, sigma)
    assert times_read(reads, pixels) == 2
    dask.compute(mean + 1, table.area.sum(), scheduler=scheduler)
    assert times_read(reads, pixels) == 2
    dask.compute(count, counts, mean, scheduler=scheduler)
    assert times_read(reads, pixels) == 1


def test_sharing_changes_no_value(level):
    array, pixels = level
    check_analysis(dask.compute(*analysis(array), optimize_graph=False), pixels)
    check_analysis([each.compute() for each in dask.persist(*analysis(array))], pixels)
    found = dask.compute(array.min(), ga.stats.mean(array), array.max())
    assert_allclose([*map(float, found)], [pixels.min(), pixels.mean(), pixels.max()])


def test_shared_pixels_are_not_kept(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((6400, 1000), "u2"))
    array = ga.open(tmp_path / "a.npy", device="cpu", chunks=(64, 1000))[0]
    results = ga.stats.mean(array), ga.ndimage.label(array == 0)[1]
    dask.compute(results)
    tracemalloc.start()
    try:
        assert dask.compute(*results, num_workers=2) == (1, 0)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [1, 2])
def test_passes_on_workers(tmp_path, reads, workers):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    with Client(processes=False, n_workers=workers, dashboard_address="127.0.0.1:0") as client:
        array = ga.open(path, device="cpu", chunks=64)[0]
        check_analysis(client.gather(client.compute(list(analysis(array)))), pixels)
    assert times_read(reads, pixels) == 2 or workers > 1


def test_a_users_function_runs_once_beside_a_table():
    array, calls = counting(da.random.default_rng(0).random((40, 40), chunks=10))
    dask.compute(array, ga.ndimage.measure(ga.ndimage.label(array > 0.5)[0]), ga.stats.mean(array))
    assert len(calls) == array.npartitions


TWO_PASSES = {
    "percentile": (lambda x: ga.stats.percentile(x, 90), lambda x: np.percentile(x, 90)),
    "histogram": (lambda x: ga.stats.histogram(x)[0], lambda x: np.histogram(x)[0]),
    "measure": (
        lambda x: ga.ndimage.measure(ga.ndimage.label(x > -1e9)[0], x).intensity_mean[0],
        np.mean,
    ),
}
INPUTS = {
    "transposed": lambda x: x.T,
    "by a function": lambda x: x.map_blocks(np.negative),
    "joined": lambda x: np.concatenate([x, x[:100] * 2]),
    "filtered blocks": lambda x: ga.ndimage.uniform_filter(x.map_blocks(np.negative), 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("made", INPUTS)
@pytest.mark.parametrize("name", TWO_PASSES)
def test_two_passes_hold_few_blocks(device, tmp_path, name, made):
    ours, reference = TWO_PASSES[name]
    array = INPUTS[made](from_file(device, tmp_path, Case((960, 64), (), "f4").values, 16))
    held = []

    def count(key, result, graph, state, worker):
        arrays = (v for v in state["cache"].values() if isinstance(v, device.xp.ndarray))
        held.append(sum(value.shape == (16, 16) for value in arrays))

    with dask.config.set({f"gpuarrays.block-size.{device.device}": 1024}), Callback(posttask=count):
        found = ours(array).compute(scheduler="sync")
    assert max(held) < array.npartitions / 4
    assert_allclose(ga.to_numpy(found), reference(device.host(array)), rtol=1e-4)


@pytest.mark.parametrize("name", ["label", "distance_transform_edt"])
def test_arrays_that_each_wait_for_a_pass_hold_few_blocks(name):
    mask = da.random.default_rng(0).random((480, 64), chunks=16) > 0.5
    labels, other = ga.ndimage.label(mask)[0], getattr(ga.ndimage, name)(~mask)
    held = []

    def count(key, result, graph, state, worker):
        arrays = (value for value in state["cache"].values() if isinstance(value, np.ndarray))
        held.append(sum(value.shape == (16, 16) for value in arrays))

    with dask.config.set({"gpuarrays.block-size.cpu": 1024}), Callback(posttask=count):
        table = ga.ndimage.measure(labels, other[0] if name == "label" else other)
        table = table.compute(scheduler="sync")
    assert max(held) < mask.npartitions / 4
    assert table.area.sum() == mask.sum().compute()


def test_what_is_in_memory_is_not_computed_again():
    array, calls = counting(da.random.default_rng(0).random((40, 40), chunks=10))
    with dask.config.set({"gpuarrays.block-size.cpu": 1024}):
        held = array.persist()
        assert ga.stats.percentile(held, 50).compute() == np.median(held.compute())
    assert len(calls) == array.npartitions


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 3)], ids=str)
def test_memory_is_flat_for_a_long_thin_array(tmp_path, shape):
    def peak(length):
        path, axis = tmp_path / f"{length}.raw", shape.index(1)
        full = (*shape[:axis], length, *shape[axis + 1 :])
        with path.open("wb") as file:
            file.truncate(np.prod(full))
        tracemalloc.start()
        try:
            array = ga.from_raw(path, full, "u1", device="cpu", chunks="1 MiB")
            smooth = ga.ndimage.gaussian_filter(array[::-1], 1, output="f4")
            assert not ga.stats.mean(array[::2][..., ::2]).compute(scheduler="sync")
            assert ga.stats.histogram(smooth, 1)[0].compute(scheduler="sync") == array.size
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1000)
    assert peak(20_000_000 // max(shape)) < 1.3 * peak(2_000_000 // max(shape))


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_blocks_of_a_volume_allow_for_a_halo(tmp_path, monkeypatch, dtype):
    shape, counts, read = (330, 2048, 2048), [], ga.storage.host.read_runs
    with (tmp_path / "a.raw").open("wb") as file:
        file.truncate(2 * np.prod(shape))
    array = ga.from_raw(tmp_path / "a.raw", shape, dtype, device="cpu")
    middle = tuple(count // 2 for count in array.numblocks)
    block = ga.map_overlap(np.positive, array, 16).blocks[middle]

    def note(reads, *others, **options):
        counts.append(reads.size)
        return read(reads, *others, **options)

    monkeypatch.setattr("gpuarrays.storage.host.read_runs", note)
    assert not block.compute().any()
    assert block.nbytes < sum(counts) < 2 * block.nbytes


@pytest.mark.parametrize("width", [300, 1100])
def test_a_filtered_volume_is_written_with_few_reads(tmp_path, reads, width):
    values = Case((100, 128, width), (), "u1").values
    values.tofile(tmp_path / "a.raw")
    with dask.config.set({"gpuarrays.block-size.cpu": "4 MiB"}):
        array = ga.from_raw(tmp_path / "a.raw", values.shape, "u1", device="cpu")
        found = ga.ndimage.maximum_filter(array, 13)
        ga.to_zarr(found, tmp_path / "a.zarr", axes="zyx", codec="none", levels=1)
    assert sum(region.size for _, region in reads) < 2 * values.size
    written = ga.open(tmp_path / "a.zarr", device="cpu")[0]
    assert_array_equal(written, scipy.ndimage.maximum_filter(values, 13))


def test_a_loop_of_differences_reads_little(device, tmp_path, reads):
    values = Case((40, 16, 16), (), "f8").values
    array = from_file(device, tmp_path, values, (1, 16, 16))
    for step in range(1, 9):
        array, values = array[step:] - array[:-step], values[step:] - values[:-step]
    found = ga.ndimage.uniform_filter(array, 3, axes=(1, 2))
    check(device, found, scipy.ndimage.uniform_filter(values, (1, 3, 3)), array, atol=1e-6)
    assert len(reads) <= 40


def test_a_lost_source_is_logged(level, caplog):
    with caplog.at_level(logging.DEBUG, "gpuarrays.graph"):
        assert not chain_of(level[0].map_blocks(abs, name="mine") + 1)
    assert "mine" in caplog.text


def test_query_planning_gives_one_error(sample, tmp_path):
    script = """
        import sys, dask.array as da, numpy as np, gpuarrays as ga
        slide, x, out = ga.open(sys.argv[1], device="cpu"), da.ones((9, 9, 3)), sys.argv[2]
        assert slide.read_region((0, 0), (4, 4)).shape == (4, 4, 3)
        assert ga.ndimage.gaussian_filter(np.ones(4), 1).shape == (4,)
        for call in [
            "slide[0]", "slide.thumbnail(64)", "ga.color.tissue_mask(slide)", "slide.patches(64)",
            "ga.from_raw(sys.argv[1], (4, 4), 'u1')", "ga.to_numpy(x)", "ga.stats.mean(x)",
            "ga.ndimage.label(x)", "ga.ndimage.sobel(x)", "ga.fft.fft(x)", "ga.color.rgb2hed(x)",
            "ga.map_overlap(abs, x, 1)", "ga.to_napari(x)", "ga.to_napari(slide)", "ga.plot(x)",
            "ga.to_zarr(x, out)", "ga.to_zarr(slide, out)", "ga.to_zarr(np.ones((9, 9)), out)",
        ]:
            try:
                eval(call)
            except ga.errors.ArgumentError as error:
                assert "array.query-planning" in str(error), call
            else:
                print(call, "works")
    """
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True", "MPLBACKEND": "agg"}
    assert run_script(script, environment, sample, tmp_path / "a.zarr") == ""
    assert not [*tmp_path.iterdir()]
