"""How bytes reach the GPU, and what is said about it."""

import os
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import (
    FallbackError,
    FallbackWarning,
    FileChangedError,
    MissingFileError,
    TransportError,
)
from gpuarrays.model import Reads
from gpuarrays.storage import device, gds, host
from tests.support import files
from tests.support.clusters import run_script


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "a.tif"
    pixels = np.random.default_rng(0).integers(0, 256, (320, 2000, 3), np.uint8)
    tifffile.imwrite(path, pixels, tile=(80, 80))
    return path, pixels


@pytest.fixture
def calls(kernels, monkeypatch):
    """The name, runs and options of each call to the device's storage."""
    seen = []

    def spy(name, function):
        def call(reads, *out, **options):
            ((_, runs),) = reads.parts
            seen.append((name, [*map(tuple, runs.tolist())], options))
            return function(reads, *out, **options)

        monkeypatch.setattr(device, name, call)

    spy("pread_runs", device.pread_runs)
    spy("gather_runs", device.gather_runs)
    return seen


@pytest.mark.parametrize("transport", ["auto", "staged"])
def test_a_block_is_one_aligned_pread_for_each_row_of_tiles(kernels, wide, calls, transport):
    path, pixels = wide
    found = kernels.open(path, transport=transport)[0][:, :1000]
    assert_array_equal(kernels.host(found), pixels[:, :1000])
    ((name, runs, options),) = calls
    assert (name, len(runs)) == ("pread_runs", 4)
    assert not any(number % 4096 for run in runs for number in run)
    assert options == {"direct": transport == "auto" and ga.filesystem.is_gds_available(path)}


def test_whole_rows_are_one_pread_up_to_the_end_of_the_file(kernels, wide, calls):
    path, pixels = wide
    assert_array_equal(kernels.host(kernels.open(path)[0]), pixels)
    assert [runs for _, runs, _ in calls] == [[(0, path.stat().st_size, 0)]]


def test_rows_that_follow_one_another_are_one_pread_into_the_block(
    kernels, tmp_path, calls, monkeypatch
):
    pixels = np.arange(4 * 700 * 500, dtype="u4").reshape(4, 700, 500)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack")
    monkeypatch.delattr("gpuarrays.codecs.raw._PLACE")
    level = kernels.open(tmp_path / "a.tif")[0]
    for key in (np.s_[1:3], np.s_[2, 13:601]):
        assert_array_equal(kernels.host(level[key]), pixels[key])
        ((name, ((_, length, _),), _),) = calls
        assert (name, length) == ("pread_runs", pixels[key].nbytes)
        calls.clear()


def test_very_long_rows_are_read_in_pieces_by_the_kernels(kernels, tmp_path):
    values = np.arange(3 * 1_100_000, dtype="u4").reshape(3, -1)
    values.tofile(tmp_path / "a.raw")
    level = ga.from_raw(tmp_path / "a.raw", values.shape, "u4", device="cuda", chunks="6 MB")
    assert level.chunksize == (3, 440_000)  # Blocks of one row would be all halo.
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        assert_array_equal(kernels.host(level[:, -9:]), values[:, -9:])


def test_small_ranges_are_gathered(kernels, wide, calls):
    path, pixels = wide
    found = kernels.open(path, transport="staged")[0][:, 100:110]
    assert_array_equal(kernels.host(found), pixels[:, 100:110])
    assert [(name, len(runs)) for name, runs, _ in calls] == [("gather_runs", 4)]


def test_reads_work_without_kvikio(kernels, wide, calls, monkeypatch):
    monkeypatch.setattr(gds, "has_kvikio", lambda: False)
    path, pixels = wide
    assert_array_equal(kernels.host(kernels.open(path, transport="staged")[0]), pixels)
    assert [name for name, _, _ in calls] == ["gather_runs"]


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
def test_where_gds_is_on_even_small_ranges_use_it(kernels, wide, calls, monkeypatch):
    monkeypatch.setattr(gds, "why_off", lambda path: None)
    path, pixels = wide
    found = kernels.open(path, transport="gds")[0][:, 100:110]
    assert_array_equal(kernels.host(found), pixels[:, 100:110])
    assert [(name, options) for name, _, options in calls] == [("pread_runs", {"direct": True})]


def test_gds_is_used_or_refused_and_never_pretended(kernels, wide):
    path, pixels = wide
    if not (reason := gds.why_off(str(path))):
        assert_array_equal(kernels.host(kernels.open(path, transport="gds")[0]), pixels)
        return
    with pytest.raises(TransportError) as refusal:
        kernels.open(path, transport="gds")[0].compute()
    assert reason in str(refusal.value)
    with dask.config.set({"gpuarrays.fallback.transport": "raise"}):
        kernels.open(path, transport="staged")[0].compute()
        with pytest.raises(FallbackError, match="staged through pinned memory"):
            kernels.open(path)[0].compute()
    with dask.config.set({"gpuarrays.fallback.transport": "warn"}), pytest.warns(FallbackWarning):
        kernels.open(path).read_region((0, 0), (1, 1))


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
def test_gds_is_refused_where_the_host_decodes(kernels, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", files.picture(32, 32), compression="lzma")
    with pytest.raises(TransportError, match="lzma has no GPU decoder"):
        kernels.open(tmp_path / "a.tif", transport="gds")[0].compute()
    for where in ("cpu", "auto"):
        with pytest.raises(TransportError, match="is off"):
            ga.open(tmp_path / "a.tif", device=where, transport="gds")


def small_files(folder, count):
    data, parts = np.random.default_rng(0).integers(0, 256, (count, 50), "u1"), []
    for number, row in enumerate(data):
        row.tofile(path := folder / str(number))
        parts.append((host.identify(path), np.array([[0, 50, 50 * number]])))
    return data, Reads(parts, data.size, np.arange(count) * 50)


class LateFile:
    """Stands in for KvikIO's handle. A read happens when it is awaited, if the handle is alive."""

    alive, most, unawaited = weakref.WeakSet(), 0, 0

    def __init__(self, path, flags):
        if not Path(path).exists():
            raise RuntimeError("Unable to open file")
        self.data = np.fromfile(path, "u1")
        self.alive.add(self)
        LateFile.most = max(LateFile.most, len(self.alive))

    def pread(self, out, length, offset):
        handle = weakref.ref(self)
        LateFile.unawaited += 1

        def get():
            LateFile.unawaited -= 1
            data = handle().data[offset:][:length]
            out[: len(data)] = data
            return len(data)

        return SimpleNamespace(get=get)


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("fault", [None, FileChangedError, MissingFileError])
def test_preads_of_many_files_hold_few_handles_and_all_end(tmp_path, monkeypatch, count, fault):
    monkeypatch.setattr(gds, "opener", lambda direct: nullcontext(LateFile))
    data, reads = small_files(tmp_path, count)
    out = np.zeros(data.size, "u1")
    if fault:
        path = tmp_path / str(count // 2)
        path.unlink() if fault is MissingFileError else os.utime(path, ns=(1, 1))
    before = LateFile.most = len(LateFile.alive)
    with pytest.raises(fault) if fault else nullcontext():
        assert_array_equal(device.pread_runs(reads, out, direct=False), data.ravel())
    assert not LateFile.unawaited
    assert LateFile.most <= before + 64


def test_many_small_files_are_gathered_on_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CPU_COUNT", 4)
    data, reads = small_files(tmp_path, 99)
    assert_array_equal(host.read_runs(reads, all_cores=True), data.ravel())
    os.utime(tmp_path / "70", ns=(1, 1))
    with pytest.raises(FileChangedError, match="70 has changed"):
        host.read_runs(reads, all_cores=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variables", "before", "size"),
    [
        ({}, "", 4 << 20),
        ({"KVIKIO_BOUNCE_BUFFER_SIZE": str(16 << 20)}, "", 16 << 20),
        ({}, "defaults.set('bounce_buffer_size', 1 << 20)", 1 << 20),
    ],
)
def test_kvikio_pins_no_more_than_it_fills_unless_told_to(variables, before, size):
    script = f"""
        from kvikio import defaults
        from gpuarrays.storage import gds
        {before}
        gds.has_kvikio()
        print(defaults.get("bounce_buffer_size"), defaults.get("task_size"))
    """
    assert run_script(script, os.environ | variables).split() == [str(size), str(4 << 20)]
