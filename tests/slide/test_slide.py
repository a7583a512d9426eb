"""Levels as dask arrays, and eager reads."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DeviceError, FallbackError
from gpuarrays.model import FileKey, Reads, Tiles
from gpuarrays.storage import host
from tests.support import files


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return files.jpeg_tiff(tmp_path_factory.mktemp("small") / "a.tif", (70, 100, 3), (32, 32))


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    """Levels whose ratio is not a whole number."""
    path = tmp_path_factory.mktemp("pyramid") / "a.tif"
    levels = [files.picture(1027, 1027), files.picture(256, 256, seed=1)]
    with tifffile.TiffWriter(path) as tiff:
        for n, pixels in enumerate(levels):
            tiff.write(pixels, tile=(128, 128), subfiletype=n, metadata=None)
    return path, levels


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """200,000 x 100,000 pixels, every tile pointing at the same bytes."""
    stream, count = files.encode(files.picture(240, 240)), 834 * 417
    index = {324: [8] * count, 325: [len(stream)] * count}
    path = tmp_path_factory.mktemp("huge") / "a.tif"
    return files.write_tiff(path, [stream], (100_000, 200_000, 3), (240, 240), tags=index), stream


def index_into(length):
    return st.one_of(st.slices(length), st.integers(-length, length - 1))


@given(
    key=st.tuples(index_into(70), index_into(100), index_into(3) | st.just([2, 0])),
    chunks=st.sampled_from(["auto", 32, (33, 47), (70, 9, 2), "7 kB"]),
)
def test_any_slice_of_any_chunking(reader, small, key, chunks):
    path, pixels = small
    found = reader.open(path, chunks=chunks)[0][key[:2]][..., key[2]]
    assert_array_equal(reader.host(found), pixels[key[:2]][..., key[2]], strict=True)


@pytest.mark.parametrize("convert", [da.asarray, ga.to_numpy])
def test_a_slice_reads_only_its_tiles(small, monkeypatch, convert):
    path, _ = small
    read, read_runs = [], host.read_runs
    monkeypatch.setattr(
        host, "read_runs", lambda r: read.extend(r.parts[0][1].tolist()) or read_runs(r)
    )
    level = convert(ga.open(path, device="cpu")[0])
    assert not read
    level[33:40, 40:70, 1].sum().compute()
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        assert read == [[page.dataoffsets[5], sum(page.databytecounts[5:7]), 0]]


@given(
    ranges=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 900), st.integers(1, 99)),
        min_size=1,
        max_size=12,
    ),
    gap=st.integers(0, 50),
    alignment=st.sampled_from([1, 64]),
)
def test_runs_hold_every_range(ranges, gap, alignment):
    data = {FileKey(str(n), 999, 0): np.random.default_rng(n).bytes(999) for n in range(3)}
    columns = np.array(ranges).T
    tiles = Tiles(np.arange(len(ranges)), *columns, *np.zeros((5, len(ranges)), int))
    reads = Reads.covering([*data], tiles, gap=gap, alignment=alignment)
    buffer = bytearray(reads.size)
    for file, runs in reads.parts:
        for offset, length, position in runs.tolist():
            memoryview(buffer)[position : position + length] = data[file][offset : offset + length]
            assert offset % alignment == position % alignment == 0
        assert (runs[1:, 0] > runs[:-1, :2].sum(axis=1) + gap).all()
    assert reads.size == position + length <= len(reads) * (alignment - 1) + 999 * len(reads.parts)
    for (file, offset, length), at in zip(ranges, reads.offsets, strict=True):
        assert buffer[at : at + length] == [*data.values()][file][offset : offset + length]


def test_a_slide_is_a_sequence_of_plain_dask_arrays(device, pyramid):
    path, levels = pyramid
    slide = device.open(path)
    assert [type(level) for level in slide] == [da.Array, da.Array]
    assert isinstance(slide[0]._meta, device.xp.ndarray)
    assert slide[-1].name == slide[1:][0].name == device.open(path)[1].name != slide[0].name
    assert slide.downsamples == (1, 1027 / 256)
    assert_array_equal(device.host(slide[1]), levels[1])
    with pytest.raises(IndexError, match="no level 2"):
        slide[2]


@given(
    location=st.tuples(st.integers(-300, 1300), st.integers(-300, 1300)),
    size=st.tuples(st.integers(0, 300), st.integers(0, 300)),
    level=st.integers(0, 1),
)
def test_read_region(reader, pyramid, location, size, level):
    path, levels = pyramid
    x, y = (600 + round(origin / [1, 1027 / 256][level]) for origin in location)
    padded = np.pad(levels[level], [(600, 600), (600, 600), (0, 0)], constant_values=255)
    found = reader.open(path).read_region(location, size, level)
    assert_array_equal(reader.host(found), padded[y : y + size[1], x : x + size[0]], strict=True)


def test_a_region_equals_its_halves(device, pyramid):
    slide = device.open(pyramid[0])
    halves = [
        slide.read_region((round(x * slide.downsamples[1]), 0), (128, 256), 1) for x in (0, 128)
    ]
    whole = slide.read_region((0, 0), (256, 256), 1)
    assert_array_equal(np.hstack([device.host(half) for half in halves]), device.host(whole))


def test_a_read_in_several_batches(reader, pyramid):
    with dask.config.set({"gpuarrays.block-size": {"cpu": "100 kB", "cuda": "100 kB"}}):
        found = reader.open(pyramid[0]).read_region((3, 3), (1024, 1024))
    assert_array_equal(reader.host(found), pyramid[1][0][3:, 3:])


@pytest.mark.parametrize("block_size", ["20 kB", "20 MB"])
@pytest.mark.parametrize(("size", "shape"), [(40, (28, 40)), ((90, 7), (7, 10)), (500, (70, 100))])
def test_a_thumbnail_is_an_area_average(reader, small, size, shape, block_size):
    path, pixels = small
    with dask.config.set({"gpuarrays.block-size": {"cpu": block_size, "cuda": block_size}}):
        found = reader.host(reader.open(path).thumbnail(size))
    fine = pixels.repeat(shape[0], axis=0).reshape(shape[0], 70, 100, 3).mean(axis=1)
    expected = fine.repeat(shape[1], axis=1).reshape(*shape, 100, 3).mean(axis=2)
    assert found.dtype == np.uint8
    assert_allclose(found, expected, atol=0.501)


def test_a_thumbnail_comes_from_the_coarsest_level_that_serves(device, pyramid):
    path, levels = pyramid
    assert_array_equal(device.host(device.open(path).thumbnail(256)), levels[1])
    expected = np.asarray(Image.fromarray(levels[1]).reduce(4))
    assert_allclose(device.host(device.open(path).thumbnail(64)), expected, atol=1)


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_blocks_follow_the_tile_grid_and_the_budget(huge, where):
    with dask.config.set({"gpuarrays.device-budget": "6400 MB"}):
        level = ga.open(huge[0], device=where)[0]
    assert all(size % 240 == 0 for axis in level.chunks[:2] for size in axis[:-1])
    limit = 100e6 if where == "cuda" else 48 << 20
    assert 0.8 * limit < np.prod(level.chunksize) <= limit


@pytest.mark.parametrize(("size", "bands"), [("1300 MB", True), ("1200 MB", False)])
def test_gpu_blocks_span_the_level_if_they_stay_high(huge, size, bands):
    level = ga.open(huge[0], device="cuda", chunks=size)[0]
    assert (level.numblocks[1] == 1) == bands
    assert level.chunksize[0] >= 2048


def test_a_huge_slide_makes_a_small_graph(device, huge):
    path, stream = huge
    slide = device.open(path)
    smooth = ga.ndimage.gaussian_filter(slide[0], 4, axes=(0, 1))
    assert len(smooth.dask) == smooth.npartitions
    assert max(len(pickle.dumps(thing)) for thing in (slide, slide[0], smooth)) < 20_000
    assert_array_equal(device.host(slide[0][-160:, -80:]), files.decode(stream)[:160, :80])


def test_slides_and_levels_pickle_into_a_new_process(device, small, tmp_path):
    path, pixels = small
    slide = device.open(path)
    program = (
        "import pickle, sys; slide, level = pickle.load(sys.stdin.buffer); "
        "print(int(level.sum().compute()), int(slide.read_region((0, 0), (100, 70)).sum()))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps((slide, slide[0])), cwd=tmp_path
    )
    assert list(map(int, output.split())) == [pixels.sum()] * 2


FORK = """
import multiprocessing, sys
import gpuarrays as ga

slide = ga.open(sys.argv[1], device=sys.argv[2])
level = slide[0]
if slide.device == "cpu":  # Starts threads that a child will not have. CUDA itself forbids this.
    slide.read_region((0, 0), (100, 70)), level.compute()

def total(_):
    lazy, eager = level.sum().compute(), slide.read_region((0, 0), (100, 70)).sum()
    return int(lazy), int(eager), int(slide.thumbnail(100).sum())

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*{n for sums in pool.map(total, range(4)) for n in sums})
"""


def test_a_slide_works_after_a_fork(device, small):
    """On a GPU this also proves that importing and opening did not initialise CUDA."""
    path, pixels = small
    output = subprocess.check_output([sys.executable, "-c", FORK, path, device.device], timeout=99)
    assert int(output) == pixels.sum()


def test_threads_share_a_slide(reader, small):
    path, pixels = small
    slide = reader.open(path)
    with ThreadPoolExecutor(8) as pool:
        regions = list(pool.map(lambda x: slide.read_region((x, 3), (40, 40)), range(40)))
    for x, region in enumerate(regions):
        assert_array_equal(reader.host(region), pixels[3:43, x : x + 40])


def test_to_numpy_keeps_lazy_arrays_lazy(device, small):
    path, pixels = small
    lazy = ga.to_numpy(device.open(path, chunks=32)[0])
    assert type(lazy._meta) is type(lazy.blocks[1, 1].compute()) is np.ndarray
    assert_array_equal(lazy.compute(), pixels)
    assert type(ga.to_numpy(device.xp.ones(3))) is np.ndarray


def test_a_client_without_a_gpu(small, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert ga.open(small[0]).device == "cpu"
    with dask.config.set({"gpuarrays.fallback.device": "raise"}), pytest.raises(FallbackError):
        ga.open(small[0])

    slide = ga.open(small[0], device="cuda")
    graph = abs(ga.fft.rfft2(ga.ndimage.gaussian_filter(slide[0], 1)[..., 0])).mean()
    assert type(slide[0]._meta) is np.ndarray
    for attempt in (graph.compute, slide.thumbnail, lambda: slide.read_region((0, 0), (1, 1))):
        with pytest.raises(
            DeviceError, match=r"CuPy is not installed|names no GPU|no NVIDIA driver"
        ):
            attempt()


@pytest.mark.parametrize(
    "options",
    [
        {"device": "gpu"},
        {"transport": "dma"},
        {"on_error": "ignore"},
        *({"chunks": chunks} for chunks in (0, -5, "big", (1,), (1, 2, 3, 4), 1.5, ((5, 5), 9))),
    ],
    ids=str,
)
def test_wrong_options(small, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        ga.open(small[0], **options)


def test_wrong_regions(small):
    slide = ga.open(small[0], device="cpu")
    for location, size in [((0.5, 0), (1, 1)), ((0,), (1, 1)), ((0, 0), (-1, 1)), ((0, 0), 5)]:
        with pytest.raises(ArgumentError):
            slide.read_region(location, size)
    with pytest.raises(ArgumentError):
        slide.thumbnail(0)
    with pytest.raises(ArgumentError):
        ga.to_numpy(slide)
    assert slide.associated.get("label") is slide.associated.get(0) is None
    assert pickle.loads(pickle.dumps(slide.properties)) == {
        "tiff.PhotometricInterpretation": "YCBCR"
    }


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
def test_a_thumbnail_is_made_on_the_callers_gpu(kernels, small, monkeypatch):
    moved, readers, read = set(), set(), ga.reader.read
    gpu = SimpleNamespace(use=lambda: moved.add(threading.current_thread()))
    monkeypatch.setattr("gpuarrays.slide.thumbnail.current_gpu", lambda: gpu)
    monkeypatch.setattr(
        "gpuarrays.reader.read", lambda *a: readers.add(threading.current_thread()) or read(*a)
    )
    kernels.open(small[0]).thumbnail(20)
    assert moved >= readers != set()
