"""The loader of patches, and PyTorch's dataset over it."""

import gc
import pickle
import re
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, CorruptTileError, GPUArraysWarning
from gpuarrays.reader import layouts
from gpuarrays.slide.loader.cutter import Cutter
from tests.support import ROOT, files, stitched
from tests.support.clusters import LOCAL
from tests.support.files import patches_of

PINK, GLASS = (220, 120, 190), (243, 243, 245)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The paths of three slides, and their pixels."""
    folder = tmp_path_factory.mktemp("three")
    images = [files.picture(100 + 30 * n, 200 - 40 * n, seed=n) for n in range(3)]
    return [files.pyramid(files.fresh(folder), [pixels], 0.5) for pixels in images], images


@pytest.fixture(scope="module")
def section(tmp_path_factory):
    """Tissue from (512, 256) to (1,176, 800), on glass of 2,000 x 1,100."""
    pixels = np.full((1100, 2000, 3), GLASS, np.uint8)
    pixels[256:800, 512:1176] = PINK
    path = tmp_path_factory.mktemp("section") / "a.tif"
    return files.pyramid(path, [pixels, pixels[::2, ::2]], 0.25)


def indices_of(loader):
    return [index for batch in loader for index in batch.indices.tolist()]


def check(batch, images, size, host=np.asarray, y_axis=0):
    for pixels, at, slide in zip(host(batch.pixels), batch.locations, batch.slides, strict=True):
        assert_array_equal(pixels, patches_of(images[slide], [at.tolist()], size, 255, y_axis)[0])


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_from_many_slides_hold_what_they_say(reader, three, prefetch):
    paths, images = three
    slides = map(reader.open, paths)
    loader = ga.patches(slides, (48, 32), 7, tissue=0, shuffle=True, prefetch=prefetch)
    batches = list(loader)
    assert [len(batch.indices) for batch in batches] == [7] * 7 + [6]
    assert len(loader) == 8
    assert sorted(indices_of(batches)) == list(range(55))
    assert any(len(set(batch.slides)) == 3 for batch in batches)
    for batch in batches:
        check(batch, images, (48, 32), reader.host)
        assert_array_equal(batch.locations, loader.locations[batch.indices])
        assert_array_equal(batch.slides, loader.slides[batch.indices])


def test_given_locations_keep_their_order(reader, three):
    paths, images = three
    places = [[(5, 6), (-3, 90), (5, 6)], [], np.array([(70, 1)])]
    batches = list(ga.patches(map(reader.open, paths), 20, 2, locations=places))
    assert [batch.locations.tolist() for batch in batches] == [
        [[5, 6], [-3, 90]],
        [[5, 6], [70, 1]],
    ]
    assert [batch.slides.tolist() for batch in batches] == [[0, 0], [0, 2]]
    check(batches[1], images, (20, 20), reader.host)
    assert list(reader.open(paths[0]).patches(locations=[], shuffle=True)) == []


@given(
    counts=st.lists(st.integers(0, 25), min_size=3, max_size=3),
    batch_size=st.integers(1, 9),
    world_size=st.integers(1, 4),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
)
def test_ranks_share_the_patches(three, counts, batch_size, world_size, shuffle, drop_last):
    slides = [ga.open(path, device="cpu") for path in three[0]]
    options = {"shuffle": shuffle, "drop_last": drop_last, "world_size": world_size}
    locations = [np.zeros((count, 2), int) for count in counts]
    make = partial(ga.patches, slides, 1, batch_size, locations=locations, **options)
    ranks = [list(make(rank=rank)) for rank in range(world_size)]
    assert [*map(len, ranks)] == [len(make(rank=rank)) for rank in range(world_size)]
    seen = [indices_of(batches) for batches in ranks]
    together = sorted(index for share in seen for index in share)
    if drop_last:
        full = sum(counts) // (batch_size * world_size)
        assert {len(share) for share in seen} == {full * batch_size}
        assert len(set(together)) == len(together)
    else:
        assert together == list(range(sum(counts)))
        assert np.ptp([*map(len, seen)]) <= 1


def test_seed_and_epoch_decide_the_shuffle(three):
    make = partial(ga.open(three[0][0], device="cpu").patches, 16, 10, tissue=0, shuffle=True)
    loader = make(seed=1)
    first = indices_of(loader)
    assert first == indices_of(loader) == indices_of(make(seed=1)) != sorted(first)
    loader.set_epoch(1)
    assert first != indices_of(loader) != indices_of(make(seed=2)) != first
    assert indices_of(pickle.loads(pickle.dumps(loader))) == indices_of(loader)


@pytest.mark.parametrize(("asked", "found"), [(1, {1}), (4, {2, 3, 4}), (16, set(range(8, 17)))])
def test_how_many_slides_a_batch_draws_on(three, asked, found):
    slides, places = [ga.open(three[0][0], device="cpu")] * 30, np.zeros((30, 16, 2), int)
    loader = ga.patches(slides, 1, 16, locations=places, shuffle=True, slides_per_batch=asked)
    assert {len(set(batch.slides)) for batch in loader} <= found


@pytest.mark.parametrize(
    ("options", "xs", "ys"),
    [
        ({}, [512, 768, 1024], [256, 512]),
        ({"tissue": 0.7}, [512, 768], [256, 512]),
        ({"tissue": 0.05}, [512, 768, 1024], [256, 512, 768]),
        ({"tissue": 1, "stride": (200, 150)}, [600, 800], [300, 450]),
        ({"tissue": 0}, range(0, 2000, 256), range(0, 1100, 256)),
        ({"tissue": 0, "stride": 1000}, [0, 1000], [0, 1000]),
        ({"tissue": 0, "level": 1}, range(0, 2000, 512), range(0, 1100, 512)),
        ({"tissue": 0, "mpp": 0.75, "stride": 128}, range(0, 1537, 384), [0, 384]),
        ({"tissue": 0.4, "mpp": 0.5}, [512], [0, 512]),
    ],
)
def test_the_grid_over_tissue(device, section, options, xs, ys):
    loader = device.open(section).patches(**options)
    assert loader.locations.tolist() == [[x, y] for y in ys for x in xs]


def test_small_patches_beside_tissue_are_not_taken_for_it(device, section):
    found = device.open(section).patches(16, tissue=0.75).locations
    assert found.tolist() == [[x, y] for y in range(256, 800, 16) for x in range(512, 1168, 16)]


def test_a_grid_at_a_target_mpp_reads_as_read_patches_does(device, section):
    slide = device.open(section)
    (batch,) = slide.patches(100, mpp=0.7)
    expected = slide.read_patches(batch.locations, 100, mpp=0.7)
    assert_array_equal(device.host(batch.pixels), device.host(expected))


def test_real_tissue_is_kept_and_glass_is_not(device, public_data):
    slide = device.open(public_data / "slides/svs/CMU-1-Small-Region.svs")
    kept = {*map(tuple, slide.patches(128).locations)}
    (batch,) = slide.patches(128, 1000, tissue=0)
    stained = (np.ptp(device.host(batch.pixels), axis=3) > 25).mean(axis=(1, 2))
    found = np.array([tuple(at) in kept for at in batch.locations])
    assert found[stained > 0.3].all()
    assert not found[stained < 0.03].any()
    assert 100 < found.sum() < len(found) / 2


def test_only_brightfield_slides_are_masked(tmp_path):
    dark = np.zeros((3, 64, 96), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", dark, ome=True, photometric="minisblack")
    tifffile.imwrite(tmp_path / "b.tif", dark[0])
    tifffile.imwrite(tmp_path / "c.tif", np.full((64, 96, 4), (*GLASS, 255), "u1"))
    a, b, c = (ga.open(tmp_path / f"{name}.tif", device="cpu") for name in "abc")
    assert [len(slide.patches(32).locations) for slide in (a, b)] == [6, 6]
    with pytest.warns(GPUArraysWarning, match=r"no patch of .*c\.tif is 25% tissue"):
        assert not list(c.patches(32))
    with pytest.raises(ArgumentError, match="RGB slides"):
        b.patches(32, tissue=0.5)
    with pytest.raises(ArgumentError, match=r"cannot share a batch.*b\.tif gives yx \(32, 32\)"):
        ga.patches([a, b], 32)


@pytest.mark.parametrize("axes", ["cyx", "tczyx"])
def test_tissue_is_found_whatever_the_axes(device, section, tmp_path, axes):
    pixels = np.moveaxis(tifffile.imread(section), 2, 0)
    pixels = np.expand_dims(pixels, [n for n, axis in enumerate(axes) if axis in "tz"])
    zarr.create_array(tmp_path / "a", data=pixels, dimension_names=[*axes])
    found = device.open(tmp_path / "a").patches(tissue=0.7).locations
    assert found.tolist() == [[512, 256], [768, 256], [512, 512], [768, 512]]


def test_a_loader_keeps_tile_indexes_and_no_other_librarys_reader(three, tmp_path):
    zarr.create_array(tmp_path / "a", data=three[1][0], zarr_format=2, compressors={"id": "bz2"})
    slides = [ga.open(path, device="cpu") for path in (three[0][0], tmp_path / "a")]
    loader = ga.patches(slides, 64, tissue=0)
    (first,) = loader
    levels = [weakref.ref(cutter.source.source.level) for cutter in loader._cutters]
    del slides
    for n in range(128):  # As so many other slides would.
        layouts._slot(None, n)
    gc.collect()
    assert [level() is not None for level in levels] == [True, False]
    assert_array_equal(next(iter(loader)).pixels, first.pixels)


def test_a_loader_in_a_task_of_a_real_worker(device, three):
    def read(slides):
        loader = ga.patches(slides, 40, 9, tissue=0, shuffle=True)
        return [batch._replace(pixels=ga.to_numpy(batch.pixels)) for batch in loader]

    slides = [*map(device.open, three[0])]
    with Client(n_workers=1, threads_per_worker=1, **LOCAL) as client:
        batches = client.submit(read, slides).result(60)
    assert sorted(indices_of(batches)) == list(range(43))
    for batch in batches:
        check(batch, three[1], (40, 40))


def test_it_reads_ahead_so_far_and_stops_when_left(three, monkeypatch):
    started, cut = threading.Semaphore(0), Cutter.cut
    monkeypatch.setattr(Cutter, "cut", lambda *given: (started.release(), cut(*given)))
    before = set(threading.enumerate())
    batches = iter(ga.open(three[0][0], device="cpu").patches(8, 2, tissue=0, prefetch=2))
    next(batches)
    assert all(started.acquire(timeout=30) for _ in range(3))
    threads = [t for t in set(threading.enumerate()) - before if "loader" in t.name]
    del batches
    for thread in threads:
        thread.join(30)
    assert threads
    assert not any(thread.is_alive() for thread in threads)
    assert not started.acquire(blocking=False)


def test_an_error_comes_with_its_batch(device, tmp_path):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", change=lambda s: s.__setitem__(2, b"junk"))
    batches = iter(device.open(path).patches(64, 1, tissue=0))
    assert [next(batches).indices[0] for _ in range(2)] == [0, 1]
    with pytest.raises(CorruptTileError, match="tile 2 "):
        next(batches)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slides": "a.tif"}, "gpuarrays.open"),
        ({"slides": []}, "gpuarrays.open"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "less than world_size"),
        ({"seed": None}, "seed"),
        ({"stride": 0}, "stride"),
        ({"tissue": 2}, "tissue"),
        ({"tissue": True}, "a share"),
        ({"prefetch": -1}, "prefetch"),
        ({"locations": [[(0, 0)]] * 3, "tissue": 0.5}, "for a grid"),
        ({"locations": [(0, 0)]}, "each of 3 slides"),
        ({"locations": [(0, 0)] * 3}, "pairs of integers"),
    ],
)
def test_bad_arguments(three, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ga.patches(**{"slides": [ga.open(path, device="cpu") for path in three[0]]} | arguments)


@pytest.mark.gpu
def test_a_dropped_batch_outlasts_the_kernels_queued_on_it(sample):
    import cupy

    loader = ga.open(sample, device="cuda").patches(256, 8, tissue=0)
    expected = [int(batch.pixels.sum()) for batch in loader]
    source = 'extern "C" __global__ void f() { for (auto t = clock64(); clock64() < t + 4e7;); }'
    with cupy.cuda.Stream(non_blocking=True):
        dawdle = cupy.RawKernel(source, "f")
        sums = [(dawdle((1,), (1,), ()), batch.pixels.sum())[1] for batch in loader]
        assert [*map(int, sums)] == expected


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_libraries_are_imported_on_first_use(torch):
    code = """if True:
        import sys, gpuarrays as ga
        assert not {"torch", "nvidia.dali", "onnxruntime", "pyopencl", "cupy"} & {*sys.modules}
        sys.modules["torch"] = None
        try:
            ga.interop.torch
        except ga.errors.MissingLibraryError as error:
            assert "pip install torch" in str(error)
        del sys.modules["torch"]
        assert ga.interop.torch.PatchDataset and "torch" in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tensors_are_the_memory_that_was_read_into(device, three, torch, monkeypatch):
    from gpuarrays.runtime.arrays import address_of

    written, cut = [], Cutter.cut
    monkeypatch.setattr(Cutter, "cut", lambda *given: written.append(address_of(cut(*given))))
    loader = ga.patches(map(device.open, three[0]), 40, 9, tissue=0, shuffle=True)
    dataset = ga.interop.torch.PatchDataset(loader)
    assert isinstance(dataset, torch.utils.data.IterableDataset)
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=None))
    assert len(batches) == len(dataset)
    for batch in batches:
        assert (batch.pixels.device.type, batch.pixels.dtype) == (device.device, torch.uint8)
        assert batch.pixels.data_ptr() in written
        assert batch.indices.dtype == torch.int64
        check(batch, three[1], (40, 40), lambda tensor: tensor.cpu().numpy())
    loader.set_epoch(4)
    assert indices_of(dataset) == indices_of(loader) != indices_of(batches)


@pytest.mark.parametrize("dtype", ["?", "u2", "f2", "c8"])
def test_tensors_of_other_types(device, torch, tmp_path, dtype):
    np.save(tmp_path / "a.npy", pixels := (np.arange(600).reshape(20, 30) % 7).astype(dtype))
    (batch,) = ga.interop.torch.PatchDataset(device.open(tmp_path / "a.npy").patches((30, 10)))
    assert_array_equal(batch.pixels.cpu().numpy(), pixels.reshape(2, 10, 30), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_worker_processes_share_the_batches_and_hear_of_epochs(three, torch, start):
    slides = [ga.open(path, device="cpu") for path in three[0]]
    dataset = ga.interop.torch.PatchDataset(ga.patches(slides, 40, 4, tissue=0, shuffle=True))
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    workers, epochs = torch.utils.data.DataLoader(dataset, batch_size=None, **options), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        epochs.append(indices_of(dataset))
        batches = list(workers)
        assert indices_of(batches) == epochs[-1]
        check(batches[-1], three[1], (40, 40))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("kind", ["tiff at a URL", "zarr at a URL", "openslide"])
def test_forked_workers_read_what_their_parent_has_read(torch, web, tmp_path, kind):
    if kind == "openslide":
        pytest.importorskip("openslide")
        path, pixels = stitched.ventana(tmp_path)
    else:
        _, pixels = files.jpeg_tiff(tmp_path / "a.tiff")
        ga.to_zarr(ga.open(tmp_path / "a.tiff", device="cpu"), tmp_path / "a.zarr")
        path = f"{web.url}/a.{kind[:4]}"
    slide = ga.open(path, device="cpu")
    loader = slide.patches(30, 2, locations=[(11 * n, 17 * n) for n in range(7)])
    assert indices_of(loader) == list(range(7))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    batches = list(
        torch.utils.data.DataLoader(ga.interop.torch.PatchDataset(loader), None, **options)
    )
    assert indices_of(batches) == list(range(7))
    for batch in batches:
        check(
            batch,
            [np.moveaxis(pixels, 2, slide.axes.index("c"))],
            (30, 30),
            y_axis=slide.axes.index("y"),
        )


@pytest.mark.gpu
def test_worker_processes_are_refused_for_the_gpu(three, torch):
    dataset = ga.interop.torch.PatchDataset(ga.open(three[0][0], device="cuda").patches(tissue=0))
    with pytest.raises(ArgumentError, match="num_workers=0"):
        list(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["default", "side", "alternating", "recorded"])
def test_tensors_are_safe_on_busy_streams(sample, torch, way):
    dataset = ga.interop.torch.PatchDataset(
        ga.open(sample, device="cuda").patches(256, 8, tissue=0)
    )
    expected = [int(batch.pixels.sum()) for batch in dataset]
    default, streams = torch.cuda.default_stream(), [torch.cuda.Stream() for _ in range(3)]
    batches, sums = iter(dataset), []
    for step in range(len(dataset)):
        stream = {"default": default, "alternating": streams[step % 3]}.get(way, streams[0])
        with torch.cuda.stream(default if way == "recorded" else stream):
            pixels = next(batches).pixels
        if way == "recorded":
            pixels.record_stream(stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)
            sums.append(pixels.sum())
        del pixels
    torch.cuda.synchronize()
    assert [*map(int, sums)] == expected


def test_the_manuals_examples(device, sample, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ga, "open", partial(ga.open, device=device.device))
    for name in ("scan.svs", "other.svs"):
        Path(name).symlink_to(sample)
    names, text = {}, (ROOT / "docs/patches.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, names)
    assert names["patches"].shape == (2, 256, 256, 3)
    assert 100 < names["brightness"].min() < names["brightness"].max() < 245
    assert names["model"][0].weight.grad.abs().sum() > 0
