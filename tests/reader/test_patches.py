"""`read_patches`, against padded copies of the whole image."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.transform import resize_local_mean

import gpuarrays as ga
from gpuarrays import codecs
from gpuarrays.errors import (
    ArgumentError,
    CorruptTileError,
    CorruptTileWarning,
    DeviceMemoryError,
    FileChangedError,
)
from gpuarrays.model import Reads
from gpuarrays.storage import gds, host, scattered
from tests.support import files, stitched
from tests.support.files import patches_of

corners = st.lists(st.tuples(st.integers(-90, 330), st.integers(-90, 230)), max_size=12)
sizes = st.tuples(st.integers(1, 150), st.integers(1, 80))


@pytest.fixture(scope="module")
def jpeg(tmp_path_factory):
    return files.jpeg_tiff(tmp_path_factory.mktemp("jpeg") / "a.tif", tile=(48, 64))


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    """Of 0.25 µm, and then about 1."""
    levels = [files.picture(515, 643), files.picture(128, 160, seed=1)]
    return files.pyramid(tmp_path_factory.mktemp("pyramid") / "a.tif", levels, 0.25), levels


@given(locations=corners, size=sizes, block=st.sampled_from(["10 kB", "10 MB"]))
def test_any_patches_in_any_batches(reader, jpeg, locations, size, block):
    path, pixels = jpeg
    with dask.config.set({f"gpuarrays.block-size.{reader.device}": block}):
        found = reader.open(path).read_patches(locations, size)
    assert_array_equal(reader.host(found), patches_of(pixels, locations, size, 255), strict=True)


def tiff(**options):
    return lambda path, pixels: tifffile.imwrite(path, pixels, **options)


def store(**options):
    def write(path, pixels):
        zarr.create_array(path, data=pixels, dimension_names=[*"czyx"], **options)

    return write


STACK, GREY = (2, 3, 200, 300), {"photometric": "minisblack"}
LAYOUTS = {
    "strips": ((200, 300), tiff(rowsperstrip=7, compression="lzw", predictor=True)),
    "one strip": ((200, 300), tiff(byteorder=">")),
    "planes": (STACK, tiff(tile=(32, 48), compression="zstd", **GREY)),
    "host codec": ((200, 300, 3), tiff(tile=(32, 48), compression="png", photometric="rgb")),
    "deep chunks": (STACK, store(chunks=(1, 2, 32, 50), shards=(2, 4, 64, 100))),
    "chunk files": (STACK, store(chunks=(1, 2, 32, 50), compressors=zarr.codecs.BloscCodec())),
    "delegated": (STACK, store(chunks=(1, 2, 32, 50), compressors=[zarr.codecs.ZstdCodec()] * 2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_way_of_storing(reader, tmp_path, layout):
    (shape, write), random = LAYOUTS[layout], np.random.default_rng(0)
    write(tmp_path / "a", pixels := random.integers(1, 60_000, shape, "u2"))
    slide, locations = reader.open(tmp_path / "a"), random.integers(-60, 320, (40, 2))
    with dask.config.set({f"gpuarrays.block-size.{reader.device}": "30 kB"}):
        found = slide.read_patches(locations, (70, 41))
    expected = patches_of(pixels, locations, (70, 41), 0, slide.axes.index("y"))
    assert_array_equal(reader.host(found), expected, strict=True)
    assert not reader.host(slide.read_patches([(-900, 5), (5, 900)], 8)).any()


@pytest.mark.parametrize("shape", [(90, 110), (3, 90, 110), (90, 110, 3), (5, 90, 110), STACK])
def test_arrays_in_fortran_order(reader, tmp_path, shape):
    random = np.random.default_rng(0)
    np.save(
        tmp_path / "a.npy", pixels := np.asfortranarray(random.integers(1, 60_000, shape, "u2"))
    )
    slide, locations = reader.open(tmp_path / "a.npy"), random.integers(-40, 120, (20, 2))
    expected = patches_of(pixels, locations, (37, 50), 0, slide.axes.index("y"))
    assert_array_equal(reader.host(slide.read_patches(locations, (37, 50))), expected, strict=True)


@pytest.mark.parametrize("options", [{}, {"codec": "copy"}], ids=["lossless", "jpeg"])
def test_our_own_stores(reader, jpeg, tmp_path, options):
    ga.to_zarr(ga.open(jpeg[0], device="cpu"), tmp_path / "a.zarr", **options)
    slide, locations = reader.open(tmp_path / "a.zarr"), [(0, 0), (250, 170), (-9, 30)]
    expected = [reader.host(slide.read_region(at, (70, 41))) for at in locations]
    assert_array_equal(reader.host(slide.read_patches(locations, (70, 41))), expected)


@pytest.mark.parametrize(
    "folder", ["svs", "tiff", "cog", "ome-tiff", "ndpi", "dicom", "metaimage", "nrrd", "ome-zarr"]
)
def test_public_files_give_their_regions(reader, public_data, folder):
    for path, _ in files.public_files(public_data, folder):
        slide = reader.open(path)
        height, width = (slide[0].shape[slide.axes.index(axis)] for axis in "yx")
        locations = [(-5, -7), (width // 2, height // 3), (width - 20, height - 9), (11, 3)]
        for level in {0, len(slide) - 1}:
            expected = [reader.host(slide.read_region(at, (37, 50), level)) for at in locations]
            found = reader.host(slide.read_patches(locations, (37, 50), level))
            assert_array_equal(found, np.stack(expected), str(path), strict=True)


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
def test_a_slide_at_a_url(reader, web, tmp_path, name):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path, device="cpu"), tmp_path / "a.zarr")
    slide = reader.open(f"{web.url}/{name}")
    locations = np.random.default_rng(0).integers(-60, 320, (200, 2))
    web.fail(503)
    found = reader.host(slide.read_patches(locations, (70, 41)))
    found = np.moveaxis(found, slide.axes.index("c") + 1, 3)
    assert_array_equal(found, patches_of(pixels, locations, (70, 41), 255), strict=True)
    assert 1 < len(web.requests) < 10


@pytest.mark.parametrize("vendor", ["mirax", "ventana", "vms"])
def test_a_slide_that_openslide_draws(reader, tmp_path, vendor):
    pytest.importorskip("openslide")
    path, scene = getattr(stitched, vendor)(tmp_path)
    slide, random = reader.open(path), np.random.default_rng(0)
    locations = random.integers(0, np.subtract(scene.shape[1::-1], (70, 41)), (40, 2))
    found = reader.host(slide.read_patches(locations, (70, 41)))
    assert_array_equal(found, patches_of(scene, locations, (70, 41), 0), strict=True)
    locations = [(-30, -9), (101, 203), scene.shape[1::-1]]
    expected = [reader.host(slide.read_region(at, (70, 41), 1)) for at in locations]
    assert_array_equal(reader.host(slide.read_patches(locations, (70, 41), 1)), expected)


def test_shards_that_were_never_written_are_background(reader, tmp_path):
    options = {"chunks": (1, 2, 32, 50), "shards": (2, 4, 64, 100), "dimension_names": [*"czyx"]}
    array = zarr.create_array(tmp_path / "a", shape=STACK, dtype="u2", fill_value=7, **options)
    array[1, 1:, :32, :50] = 9
    slide = reader.open(tmp_path / "a")
    for locations in ([(150, 100)], [(150, 100), (40, 20)]):
        expected = patches_of(array[:], locations, (30, 30), 7, y_axis=2)
        assert_array_equal(reader.host(slide.read_patches(locations, 30)), expected)


def test_each_tile_is_read_and_decoded_once(reader, jpeg, monkeypatch):
    decoded, fetched, covering = Counter(), Counter(), Reads.covering

    def count_decoded(make):
        def decoder(level, encoding):
            decode = make(level, encoding)
            return lambda data, tiles, out: decoded.update(tiles.number) or decode(data, tiles, out)

        return decoder

    def count_fetched(files, tiles, **options):
        if "alignment" not in options:  # That is a plan for KvikIO, which these are too small for.
            fetched.update(tiles.number)
        return covering(files, tiles, **options)

    for name in ("host_decoder", "device_decoder"):
        monkeypatch.setattr(codecs, name, count_decoded(getattr(codecs, name)))
    monkeypatch.setattr(Reads, "covering", count_fetched)
    locations = np.random.default_rng(0).integers(0, 30, (500, 2))
    with dask.config.set({f"gpuarrays.block-size.{reader.device}": "10 kB"}):
        reader.open(jpeg[0], transport="staged").read_patches(locations, 60)
    assert decoded == fetched == dict.fromkeys([0, 1, 5, 6], 1)


def test_locations_are_in_level_0(reader, pyramid):
    path, levels = pyramid
    found = reader.open(path).read_patches(np.array([(402, 201), (6, 7)], "u2"), 30, level=-1)
    assert_array_equal(
        reader.host(found), patches_of(levels[1], [(100, 50), (1, 2)], (30, 30), 255)
    )


@pytest.mark.parametrize(
    ("mpp", "level", "extent"),
    [(0.25, 0, (40, 24)), (0.5, 0, (80, 48)), (0.66, 0, (106, 63)), (1, 1, (40, 24)),
     (2, 1, (80, 48)), (0.1, 0, (16, 10))],
)  # fmt: skip
def test_a_target_mpp(reader, pyramid, mpp, level, extent):
    path, levels = pyramid
    locations = np.array([(0, 0), (120, 80), (600, -20)])
    with dask.config.set({f"gpuarrays.block-size.{reader.device}": "12 kB"}):
        found = reader.host(reader.open(path).read_patches(locations, (40, 24), mpp=mpp))
    corners = np.rint(locations / (1, 4.021)[level]).astype(int)
    for patch, under in zip(found, patches_of(levels[level], corners, extent, 255), strict=True):
        if mpp < 0.25:
            zoom = (24 / extent[1], 40 / extent[0], 1)
            expected = ndimage.zoom(under, zoom, float, order=1, mode="nearest", grid_mode=True)
        else:
            expected = resize_local_mean(under.astype(float), (24, 40), channel_axis=2)
        assert patch.dtype == np.uint8
        assert_allclose(patch, expected, atol=0.501)


@pytest.mark.parametrize("dtype", ["u2", "i2", "f2", "f4", "f8", "c8"])
def test_oblong_pixels_of_any_type_become_square(reader, tmp_path, dtype):
    pixels = np.random.default_rng(0).integers(0, 200, (2, 60, 80)).astype(dtype) * 2
    options = {"resolution": (4e4, 2e4), "resolutionunit": "centimeter", **GREY}
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    (found,) = reader.host(reader.open(tmp_path / "a.tif").read_patches([(8, 4)], 20, mpp=0.5))
    expected = (pixels[:, 4:24, 8:48:2] + pixels[:, 4:24, 9:48:2]) / 2
    assert_array_equal(found, expected.astype(dtype), strict=True)


@pytest.mark.parametrize("kind", ["labels", "u4", "i8", "?"])
@pytest.mark.parametrize("mpp", [0.3, 0.7, 0.9])
def test_labels_take_the_nearest_value(reader, tmp_path, kind, mpp):
    values = (
        np.random.default_rng(0).choice([0, 4], (120, 130)).astype(kind.replace("labels", "u1"))
    )
    if kind == "labels":
        ga.to_zarr(values, tmp_path / "a.zarr", mpp=0.5, labels={"cells": values})
        slide = reader.open(tmp_path / "a.zarr").labels["cells"]
    else:
        values = values if kind == "?" else values * (2**29 + 1)  # More than a float32 holds.
        tifffile.imwrite(tmp_path / "a.tif", values, resolution=(2e4, 2e4), resolutionunit=3)
        slide = reader.open(tmp_path / "a.tif")

    def nearest(pixels, *shape):
        centres = [
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for old, new in zip(pixels.shape, shape, strict=True)
        ]
        return pixels[np.ix_(*centres)]

    extent = round(25 * mpp / 0.5)
    (found,) = reader.host(slide.read_patches([(8, 4)], 25, mpp=mpp))
    assert_array_equal(found, nearest(values[4:, 8:][:extent, :extent], 25, 25), strict=True)
    assert_array_equal(reader.host(slide.thumbnail(39)), nearest(values, 36, 39), strict=True)


def test_damage_is_named_or_filled_once(reader, tmp_path):
    def change(streams):
        streams[1], streams[2] = b"junk", b""

    path, pixels = files.jpeg_tiff(tmp_path / "a.tif", change=change)
    locations = [(60, 0), (100, 10), (0, 100)]
    with pytest.raises(CorruptTileError, match="tile 1 "):
        reader.open(path).read_patches(locations, 64)
    with pytest.warns(CorruptTileWarning, match="tile 1 ") as warnings:
        found = reader.open(path, on_error="fill").read_patches(locations, 64)
    pixels[:64, 64:192] = 255
    assert len(warnings) == 1
    assert_array_equal(reader.host(found), patches_of(pixels, locations, (64, 64), 255))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"locations": (3, 4)}, "pairs of integers"),
        ({"locations": [(1.5, 2)]}, "not float64"),
        ({"locations": [(1, 2), (3,)]}, "pairs of integers"),
        ({"locations": [(1, 2**62)]}, "within"),
        ({"locations": None}, "pairs of integers"),
        ({"size": 0}, "at least 1"),
        ({"size": (1, 2, 3)}, "two integers"),
        ({"mpp": 0}, "above 0"),
        ({"mpp": "0.5"}, "finite number"),
        ({"mpp": 1e9}, "use thumbnail"),
        ({"mpp": 1, "level": 1}, "either"),
    ],
)
def test_bad_arguments(pyramid, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ga.open(pyramid[0], device="cpu").read_patches(**{"locations": [], "size": 8} | arguments)


def test_mpp_needs_a_slide_that_states_it(jpeg):
    with pytest.raises(ArgumentError, match="does not state its mpp"):
        ga.open(jpeg[0], device="cpu").read_patches([(0, 0)], 8, mpp=0.5)


@pytest.mark.gpu
def test_too_many_for_the_gpu(jpeg):
    with pytest.raises(DeviceMemoryError, match="read fewer at once"):
        ga.open(jpeg[0], device="cuda").read_patches(np.zeros((500_000, 2), int), 1024)


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
def test_many_small_ranges_are_gathered_unless_gds_is_demanded(kernels, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 255, (16 * 300, 5120), "u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(16, 16))
    locations = [(0, 16 * row) for row in range(300)]
    monkeypatch.setattr(gds, "why_off", lambda path: None)
    for transport, unused in (("auto", "pread_runs"), ("gds", "gather_runs")):
        with monkeypatch.context() as context:
            context.delattr(f"gpuarrays.storage.device.{unused}")
            found = kernels.open(tmp_path / "a.tif", transport=transport).read_patches(locations, 9)
        assert_array_equal(found, patches_of(pixels, locations, (9, 9), 0))


@pytest.fixture
def scatter(tmp_path):
    """A file's key, 700 runs of it, and their bytes."""
    data = np.random.default_rng(0).integers(0, 256, (700, 9000), "u1")
    data.tofile(tmp_path / "a")
    runs = np.arange(700)[:, None] * (9000, 0, 8000) + (3, 8000, 0)
    return host.identify(tmp_path / "a"), runs, data[:, 3:8003].ravel()


@pytest.mark.parametrize("all_cores", [False, True])
@pytest.mark.parametrize("refused", [None, "setup", "get_events", "submit"])
def test_scattered_reads_whatever_the_system_refuses(scatter, monkeypatch, refused, all_cores):
    (file, runs, expected), kernel = scatter, scattered._Kernel()
    if refused:
        kernel.calls = kernel.calls._replace(**{refused: -1})
    else:
        monkeypatch.delattr(os, "preadv")
    monkeypatch.setattr(scattered, "_kernel", lambda: kernel)
    reads = Reads([(file, np.add(runs, (0, 0, 5)))], expected.size + 5, runs[:, 2])
    assert_array_equal(host.read_runs(reads, all_cores=all_cores)[5:], expected)


def test_many_threads_leave_the_machine_queues_for_other_programs(scatter, monkeypatch):
    class Slow(scattered._Kernel):
        def __call__(self, *words):
            time.sleep(0.02)
            return super().__call__(*words)

    (file, runs, expected), kernel = scatter, Slow()
    monkeypatch.setattr(scattered, "_kernel", lambda: kernel)
    reads = Reads([(file, runs)], expected.size, runs[:, 2])
    with ThreadPoolExecutor(24) as pool:
        assert all(pool.map(lambda _: np.array_equal(host.read_runs(reads), expected), range(24)))
    assert len(kernel.idle_queues) <= 16


def test_a_scattered_read_that_comes_short_is_an_error(scatter):
    file, runs, expected = scatter
    runs[:, 0] += 1000
    with pytest.raises(FileChangedError, match="7997 bytes where 8000"):
        host.read_runs(Reads([(file, runs)], expected.size, runs[:, 2]))
