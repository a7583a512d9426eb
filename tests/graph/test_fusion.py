"""Point-wise steps and the reduction after them are one kernel, which no other code can tell."""

import gc
import math
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import skimage.color
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import gpuarrays as ga
from gpuarrays.graph.find_source import source_of
from gpuarrays.model import Region
from gpuarrays.runtime import gpus, memory
from gpuarrays.runtime.kernel import Kernel
from gpuarrays.workers import handover
from tests.support import files
from tests.support.arrays import check

JPEG = {"parse_headers", "unstuff_scans", "index_blocks", "transform_blocks", "write_pixels"}


@pytest.fixture
def level(kernels, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    return kernels.open(path, chunks=96)[0], pixels


@pytest.fixture
def launched(kernels, monkeypatch):
    """The names of the kernels that run, other than the decoder's."""
    names, launch = [], Kernel.launch

    def note(kernel, *others):
        names.extend({kernel.name} - JPEG)
        launch(kernel, *others)

    monkeypatch.setattr(Kernel, "launch", note)
    return names


REDUCED = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean(axis=(0, 1)),
    "max": lambda x: x.max(axis=(0, 1), keepdims=True),
    "min of a crop": lambda x: x[5:-9, 100:].min(axis=0),
    "std": lambda x: x.std(axis=(0, 1)),
    "mean of pixels": lambda x: x.mean(axis=2),
    "density": lambda x: (-np.log((x + 1.0) / 256)).sum(axis=(0, 1)),
    "band": lambda x: ((x > 50) & (x < 200)).sum(),
    "channel of a mask": lambda x: (x > 250)[..., 1].any(axis=1),
    "transposed": lambda x: np.all(x.T > 0, axis=(1, 2)),
    "nanmean": lambda x: np.nanmean(np.where(x > 99, x, np.nan), axis=(0, 1)),
    "nanmax": lambda x: np.nanmax(x.astype("f4")),
}


@pytest.mark.parametrize("name", REDUCED)
def test_dasks_own_reductions_run_as_one_pass(kernels, level, launched, name):
    (array, pixels), step = level, REDUCED[name]
    check(kernels, step(array), np.asarray(step(pixels)), array, rtol=1e-12)
    assert set(launched) == {"reduce"}


def test_a_reduction_after_steps_that_no_kernel_takes(kernels, level):
    array, pixels = level
    for step in (lambda x: ((x + 1) // 7).sum(), lambda x: (x + 1)[[5, 3, 100]].max(axis=1)):
        check(kernels, step(array), np.asarray(step(pixels)), array)


def test_a_reduction_of_a_list_of_blocks(kernels, level):
    if kernels.xp is not np:
        pytest.skip("NumPy makes no array of a list of CuPy's")
    array, pixels = level
    found = da.blockwise(np.sum, "yx", array, "yxc", axis=(0, 3), dtype="u8")
    assert_array_equal(found.compute(), pixels.sum(axis=2), strict=True)


EXPOSING = {
    "a function": lambda x, see: x.map_blocks(see, meta=x._meta).sum(),
    "after arithmetic": lambda x, see: (x + 1).map_blocks(see, meta=x._meta).max(),
    "after slicing": lambda x, see: (x + 1)[3:].map_blocks(see, meta=x._meta).max(),
    "beside a reduction": lambda x, see: x.sum(2) + x.map_blocks(see, meta=x._meta).sum(2),
    "after a reduction": lambda x, see: x.max(axis=2).map_blocks(see, dtype="u1"),
    "a reduction's function": lambda x, see: da.reduction(
        x, lambda block, **options: see(block).sum(**options), np.sum, dtype="u8"
    ),
    "a task": lambda x, see: dask.delayed(see)((x + 1).blocks[0, 0]),
    "the result": lambda x, see: see((x + 1).blocks[0, 0].compute()),
    "persisted": lambda x, see: [*map(see, (x + 1)[..., 0].persist().dask.values())],
}


@pytest.mark.parametrize("name", EXPOSING)
def test_other_code_sees_only_plain_arrays(kernels, level, name):
    (array, _), seen = level, set()

    def see(block):
        seen.add(type(block))
        return block

    assert type(array) is da.Array
    dask.compute(EXPOSING[name](array, see))
    assert seen == {kernels.xp.ndarray}


def test_a_chain_of_point_wise_steps_is_stored_once(kernels, level, launched):
    def chain(color, rgb):
        stains = color.rgb2hed(rgb / 255)
        return np.where(stains[..., 0] > 0.02, stains[..., 1], color.rgb2gray(rgb)).T

    array, pixels = level
    found = ga.graph.fused(chain(ga.color, array))
    check(kernels, found, chain(skimage.color, pixels), array, atol=1e-12)
    assert launched.count("evaluate") == array.npartitions


def test_steps_that_are_not_stored_reserve_no_memory(level):
    array, _ = level
    region = Region.whole(array.shape)
    long = np.sqrt(ga.color.rgb2lab(array) ** 2 + array * 0.5) > 9
    assert source_of(long).working_bytes(region) == source_of(array > 9).working_bytes(region)


@pytest.mark.parametrize("order", [1, 3])
def test_steps_that_are_shifted_are_stored_in_planned_memory(kernels, tmp_path, launched, order):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    array = kernels.open(path, chunks=-1)[0]
    found, expected = np.diff(ga.color.rgb2lab(array), order, 0), skimage.color.rgb2lab(pixels)
    source = source_of(found.astype("f4"))
    assert source.working_bytes(Region.whole(source.shape)) > 8 * pixels.size
    assert_allclose(kernels.host(source[()]), np.diff(expected, order, 0), atol=1e-4)
    assert launched == ["evaluate"] * (order + 1)


def test_colours_go_straight_into_a_reduction(kernels, level, launched):
    array, pixels = level
    lab, expected = ga.color.rgb2lab(array), skimage.color.rgb2lab(pixels)
    assert_allclose(kernels.host(lab.mean(axis=(0, 1))), expected.mean(axis=(0, 1)), atol=1e-6)
    assert_allclose(ga.stats.std(lab[..., 1] * 2).compute(), 2 * expected[..., 1].std(), 1e-6)
    counts, _ = dask.compute(*ga.stats.histogram(lab[..., 0] > 50, 2, (0, 1)))
    assert counts[1] == (expected[..., 0] > 50).sum()
    assert "evaluate" not in launched


def test_a_worker_fuses_a_reduction_too(kernels, level, launched):
    array, pixels = level
    with Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0"):
        check(kernels, (array / 2).max(axis=(0, 1)), (pixels / 2).max(axis=(0, 1)), array)
    assert set(launched) == {"reduce"}


def test_a_reduction_after_a_filter_of_blocks(kernels, level, launched):
    array, pixels = level
    found = ga.ndimage.maximum_filter(array.persist(), (1, 1, 3)).sum(axis=(0, 1))
    check(kernels, found, scipy.ndimage.maximum_filter(pixels, (1, 1, 3)).sum(axis=(0, 1)), array)
    assert "reduce" in launched


@pytest.mark.parametrize(
    ("step", "stores"),
    [
        (lambda x: 1 - x.astype("f4") * 0.004, False),
        (lambda x: x.astype("f4") / 255, True),
        (lambda x: (x * 2).astype("f8") - 0.5, False),
        (lambda x: x[..., 1] * 0.5, True),  # The reader stores the channel.
        (lambda x: x[:, ::-1] * 0.5, True),
        (lambda x: np.log(x + 1.0), True),
        (lambda x: x[..., 0] / (x[..., 1] + 1.0), True),
    ],
)
@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_cheap_steps_become_part_of_a_filter(kernels, level, launched, step, stores, mode):
    (array, pixels), options = level, {"mode": mode, "cval": 0.25, "axes": (0, 1)}
    found = ga.ndimage.gaussian_filter(step(array), 2, **options)
    check(kernels, found, scipy.ndimage.gaussian_filter(step(pixels), 2, **options), array, 1e-6)
    assert set(launched) == {"correlate_plane", *["evaluate"] * stores}


def test_steps_that_two_filters_use_are_computed_once(kernels, level, launched):
    def edges(module, rgb):
        density = np.log(rgb[..., 0] + 1.0)
        return module.gaussian_filter(density, 1) - module.gaussian_filter(density, 2)

    array, pixels = level
    found = ga.stats.mean(abs(edges(ga.ndimage, array))).compute()
    assert_allclose(found, abs(edges(scipy.ndimage, pixels)).mean())
    assert launched.count("evaluate") == array.npartitions


class Crowd:
    """A function for `map_blocks`, which notes how many threads are in it at once."""

    def __init__(self, seconds):
        self.seconds, self.inside, self.counts = seconds, [], []

    def __call__(self, block):
        self.inside.append(None)
        time.sleep(self.seconds)
        self.counts.append(len(self.inside))
        self.inside.pop()
        return block

    def over(self, array):
        return array.map_blocks(self, meta=array._meta, name="crowd")


@pytest.mark.parametrize("name", ["mean", "std", "sum"])
def test_large_results_keep_their_room_until_the_task_ends(kernels, level, name):
    (array, pixels), crowd = level, Crowd(0.05)
    grey = getattr(array[:192, :288], name)(axis=2)
    with dask.config.set({"gpuarrays.device-budget": "2 MB"}, num_workers=6):
        found = crowd.over(grey)
        check(kernels, found, getattr(pixels[:192, :288], name)(axis=2), array, atol=1e-9)
    assert crowd.counts == [1] * 6
    assert not memory._ledger()._held


@pytest.fixture
def room_for_one(monkeypatch):
    """Other code is taken to need 0.44 MB for a block. A busy machine is slow to start a task."""
    monkeypatch.setattr(handover, "_POLL_SECONDS", 0.1)
    with dask.config.set({"gpuarrays.device-budget": "1 MB"}, num_workers=6):
        yield


@pytest.mark.parametrize("fuses", [True, False], ids=["in the same task", "in later tasks"])
@pytest.mark.usefixtures("room_for_one")
def test_other_code_gets_few_blocks_at_once_while_memory_is_short(level, monkeypatch, fuses):
    (array, pixels), crowd = level, Crowd(0.3)
    monkeypatch.setattr(handover, "used_bytes", lambda: 600_000)
    blocks = array[:192, :288].map_blocks(lambda block: block, meta=array._meta)
    found, *_ = dask.compute(crowd.over(blocks).sum(), *[] if fuses else [blocks.max()])
    assert int(found) == pixels[:192, :288].sum()
    assert crowd.counts == [1] * 6


@pytest.mark.usefixtures("room_for_one")
def test_other_code_gets_few_blocks_at_once_while_it_compiles(level, monkeypatch):
    (array, _), crowd = level, Crowd(0.3)
    monkeypatch.setattr(handover, "used_bytes", int)
    cupy = SimpleNamespace(cuda=SimpleNamespace(compiler=SimpleNamespace()))
    cupy.cuda.compiler._compile_module_with_cache = lambda source, block: crowd(block)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        compiler = gpus.load_cupy.__wrapped__().cuda.compiler._compile_module_with_cache
    blocks = array[:192, :288].map_blocks(lambda b: compiler(str(id(b)), b), meta=array._meta)
    blocks.compute()
    assert crowd.counts == [1] * 6


@pytest.mark.usefixtures("room_for_one")
def test_slow_code_that_takes_no_device_memory_gets_every_thread(level, monkeypatch):
    (array, _), together = level, threading.Barrier(6, timeout=20)
    monkeypatch.setattr(handover, "used_bytes", int)

    def meet(block):
        together.wait()
        return block

    array[:192, :288].map_blocks(meet, meta=array._meta).compute()
    assert not together.broken


@pytest.mark.usefixtures("room_for_one")
def test_a_task_that_computes_an_array_does_not_hold_up_its_reads(level, monkeypatch):
    array, pixels = level
    monkeypatch.setattr(handover, "used_bytes", lambda: 600_000)
    monkeypatch.setattr(handover, "_PATIENCE_SECONDS", math.inf)
    found = dask.delayed(lambda: array.compute())().compute()
    assert_array_equal(ga.to_numpy(found), pixels)


def test_a_step_that_no_kernel_takes_reserves_room(kernels, level, monkeypatch):
    (array, pixels), held, launch = level, [], Kernel.launch

    def note(kernel, *others):
        if kernel.name == "evaluate":
            held.append(memory._ledger()._held[threading.get_ident()])
        launch(kernel, *others)

    monkeypatch.setattr(Kernel, "launch", note)
    found = ((array.blocks[0, 0] + 0.5) // 7).sum()
    check(kernels, found, np.asarray(((pixels[:96, :96] + 0.5) // 7).sum()), array)
    assert min(held) >= 2 * 8 * 96 * 96 * 3


def test_a_failure_after_a_reduction_holds_no_room_for_long(kernels, level):
    array, pixels = level
    grey = array.blocks[0, 0].mean(axis=2)
    with dask.config.set(scheduler="sync"):
        with pytest.raises(ZeroDivisionError) as kept:
            grey.map_blocks(lambda block: 1 / 0, meta=grey._meta).compute()
        check(kernels, array.max(), np.asarray(pixels.max()), array)
    assert kept.tb
    assert not memory._ledger()._held


def test_a_reduced_block_is_freed_without_the_collector(kernels, level, monkeypatch):
    (array, _), blocks, read = level, [], ga.reader.read

    def note(*arguments):
        block = read(*arguments)
        blocks.append(weakref.ref(block if block.base is None else block.base))
        return block

    monkeypatch.setattr("gpuarrays.reader.read", note)
    gc.disable()
    try:
        (array + 1).std(axis=(0, 1)).compute()
        assert [block() is None for block in blocks] == [True] * array.npartitions
    finally:
        gc.enable()
