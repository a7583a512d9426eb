"""An OME-TIFF under kills, failures and resumes, on each kind of storage."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import tracemalloc
import uuid
from pathlib import Path

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import DestinationExistsError, ResumeError, StorageError
from tests.support import files, tiffs, zarrs

OLD, NEW = files.picture(20, 20, 1), files.picture(128, 250, 1)
SMALL = {"chunks": 32, "levels": 3}


@pytest.fixture(autouse=True)
def several_shards():
    with dask.config.set({f"gpuarrays.block-size.{on}": "4 KiB" for on in ("cpu", "cuda")}):
        yield


@pytest.fixture
def out(tmp_path):
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs/a.ome.tif"


@pytest.fixture(params=["disk", "memory"])
def anywhere(request, out):
    """Tiles are copied into a file on tmpfs in another way."""
    if request.param == "disk":
        yield out
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder, out.name)


def check(path, values=NEW):
    levels = tiffs.levels(path)
    assert_array_equal(levels[0].squeeze(), values)
    zarrs.check_means(levels)


def interrupt(image, out, **options):
    with zarrs.stopping_after(5), pytest.raises(ZeroDivisionError):
        ga.to_tiff(image, out, **options)


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_step_leaves_only_whole_files_that_open(anywhere, overwrite):
    out = anywhere

    def convert():
        ga.to_tiff(NEW, out, overwrite=overwrite, **SMALL)

    def watch(note):
        zarrs.watch_files(note)
        for name in ("pwrite", "preadv", "fsync"):
            call = getattr(os, name)
            setattr(os, name, lambda *arguments, call=call: note() or call(*arguments))

    for step in itertools.accumulate(np.random.default_rng(0).integers(1, 8, 999)):
        out.unlink(missing_ok=True)
        if overwrite:
            ga.to_tiff(OLD, out)
        if not zarrs.killed(convert, watch, step):
            break
        assert out.exists() or not overwrite
        for path in filter(tiffs.opens, filter(Path.is_file, out.parent.rglob("*"))):
            check(path, OLD if path == out and ga.open(out)[0].shape == OLD.shape else NEW)
        if out.exists() and not list(out.parent.glob("*.partial/job.json")):
            shutil.rmtree(f"{out}.partial", ignore_errors=True)  # It had barely begun, or was over.
            continue
        convert()
        check(out)
        assert list(out.parent.iterdir()) == [out]
    assert step > 80


@pytest.mark.parametrize("samples", [1, 3])
def test_a_resume_computes_only_what_is_missing(device, tmp_path, out, samples, reads, caplog):
    values = files.picture(128, 250, samples)
    tifffile.imwrite(tmp_path / "a.tif", values, tile=(32, 32))
    slide = device.open(tmp_path / "a.tif")
    interrupt(slide, out, **SMALL)
    finished = len(list(out.parent.glob("*.partial/*/image/0/0/*")))
    reads.clear()
    ga.to_tiff(slide, out, **SMALL)
    computed = [region for name, region in reads if name == "level 0"]
    assert 0 < len(computed) == {1: 8, 3: 32}[samples] - finished
    assert "resuming with 5 of" in caplog.text
    check(out, np.moveaxis(values, -1, 0) if samples == 3 else values)


def test_resumed_jpeg_levels_are_not_made_from_jpeg(tmp_path, out):
    interrupt(NEW, out, codec="jpeg", **SMALL)
    with pytest.raises(ResumeError, match="other options: quality=90"):
        ga.to_tiff(NEW, out, codec="jpeg", quality=80, **SMALL)
    for path in (out, tmp_path / "whole.tif"):
        ga.to_tiff(NEW, path, codec="jpeg", **SMALL)
    for resumed, whole in zip(*map(tiffs.levels, (out, tmp_path / "whole.tif")), strict=True):
        assert_array_equal(resumed, whole)


def test_shards_are_copied_in_pieces_of_any_size(anywhere, monkeypatch):
    monkeypatch.setattr("gpuarrays.writing.joining._PIECE_BYTES", 777)
    monkeypatch.setattr("gpuarrays.writing.joining._BUFFER_BYTES", 100)
    with dask.config.set({"gpuarrays.block-size.cpu": "1 MiB"}):
        ga.to_tiff(NEW, anywhere, **SMALL)
    check(anywhere)


def test_an_error_in_the_pixels_stays_what_it_is(out):
    def fail(block):
        raise FileNotFoundError("the user's own")

    for place in (out, f"memory://{uuid.uuid4().hex}/a.ome.tif"):
        with pytest.raises(FileNotFoundError, match=r"^the user's own"):
            ga.to_tiff(da.ones((9, 9), "u1").map_blocks(fail, meta=OLD[:0]), place)
    assert not list(out.parent.iterdir())


def test_only_an_ome_tiff_is_replaced(tmp_path, out):
    ga.to_tiff(OLD, out)
    files.jpeg_tiff(tmp_path / "scanner.tif")
    (tmp_path / "notes.tif").write_text("keep")
    (tmp_path / "cut.tif").write_bytes(out.read_bytes()[:12])
    ga.to_zarr(OLD, tmp_path / "a.zarr")
    (tmp_path / "a.zarr").rename(tmp_path / "folder.tif")
    before = zarrs.contents(tmp_path)
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_tiff(NEW, out)
    for name in ("scanner.tif", "notes.tif", "cut.tif", "folder.tif"):
        with pytest.raises(DestinationExistsError, match="not OME-TIFF"):
            ga.to_tiff(NEW, tmp_path / name, overwrite=True)
    assert zarrs.contents(tmp_path) == before
    ga.to_tiff(NEW, out, overwrite=True)
    check(out)


def test_an_empty_file_holds_nothing_to_lose(out):
    out.touch()
    ga.to_tiff(NEW, out)
    check(out)


def test_a_file_in_place_of_an_empty_folder_is_no_program(out):
    out.mkdir(0o750)
    ga.to_tiff(NEW, out)
    assert stat.S_IMODE(out.stat().st_mode) == 0o640


def test_the_source_is_not_replaced(out):
    ga.to_tiff(OLD, out)
    (link := out.with_name("link.tif")).symlink_to(out)
    for source, destination in (
        (ga.open(out), out),
        (ga.open(link)[0] + 1, out),
        (ga.open(out), link),
    ):
        with pytest.raises(DestinationExistsError, match="is being read"):
            ga.to_tiff(source, destination, overwrite=True)
    check(out, OLD)


@pytest.mark.parametrize(("mode", "folder"), [(0o600, 0o700), (0o640, 0o750), (0o664, 0o775)])
def test_a_replacement_is_as_private_as_what_it_replaces(out, mode, folder):
    ga.to_tiff(OLD, out)
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(out, -1, group)
    out.chmod(mode)
    interrupt(NEW, out, overwrite=True, **SMALL)
    assert stat.S_IMODE(Path(f"{out}.partial").stat().st_mode) == folder
    ga.to_tiff(NEW, out, overwrite=True, **SMALL)
    assert (stat.S_IMODE(out.stat().st_mode), out.stat().st_gid) == (mode, group)


def test_the_file_is_on_disk_before_it_has_its_name(out, monkeypatch):
    synced, fsync = [], os.fsync

    def note(fd):
        synced.append((os.fstat(fd).st_ino, os.fstat(fd).st_size, out.exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", note)
    ga.to_tiff(NEW, out, **SMALL)
    assert (out.stat().st_ino, out.stat().st_size, False) in synced
    assert (out.parent.stat().st_ino, True) in {(inode, exists) for inode, _, exists in synced}


ON_A_SMALL_DISK = """
import subprocess, sys, numpy as np, gpuarrays as ga

out, write = sys.argv[1], getattr(ga, sys.argv[2])
values = np.random.default_rng(0).integers(0, 256, (1024, 1024), "u1")
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", "disk"], check=True)
write(values[:9], out)
try:
    write(values, out, overwrite=True)
except ga.errors.StorageError as error:
    print(error, *error.__notes__)
assert (ga.open(out, device="cpu")[0].compute() == values[:9]).all()
subprocess.run(["mount", "-o", "remount,size=3m", "disk"], check=True)
write(values, out, overwrite=True)
assert (ga.open(out, device="cpu")[0].compute() == values).all()
"""


@pytest.mark.parametrize(("name", "writer"), [("a.tif", "to_tiff"), ("a.ozx", "to_zarr")])
def test_a_disk_with_room_for_the_shards_and_not_the_file(tmp_path, name, writer):
    private = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this needs a mount namespace")
    (tmp_path / "disk").mkdir()
    command = [*private, sys.executable, "-c", ON_A_SMALL_DISK, f"disk/{name}", writer]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert f"cannot write to {tmp_path}/disk/{name}.partial" in output
    assert os.strerror(errno.ENOSPC) in output
    assert "for a resume" in output


@pytest.mark.slow
def test_memory_does_not_grow_with_the_image(tmp_path):
    tile = np.random.default_rng(0).integers(0, 256, (512, 512), "u1")
    tiles, shape = itertools.repeat(tile, 24 * 24), (24 * 512, 24 * 512)
    tifffile.imwrite(tmp_path / "source.tif", tiles, shape=shape, dtype="u1", tile=tile.shape)
    ga.to_tiff(OLD, tmp_path / "for the imports.tif")
    with dask.config.set({"gpuarrays.block-size.cpu": "1 MiB", "num_workers": 2}):
        slide = ga.open(tmp_path / "source.tif", device="cpu")
        tracemalloc.start()
        ga.to_tiff(slide, tmp_path / "a.tif", codec="zstd")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < (tmp_path / "a.tif").stat().st_size / 8


@pytest.mark.slow
def test_workers_write_to_a_folder_and_to_s3(s3, bucket, options, tmp_path, out):
    np.save(tmp_path / "a.npy", NEW)
    array, url = ga.open(tmp_path / "a.npy", device="cpu")[0] + 0, f"{bucket}/é [1]/a.ome.tif"
    ga.to_tiff(NEW, tmp_path / "whole.tif", codec="jpeg", **SMALL)
    with ga.cluster(device="cpu", n_workers=2, threads_per_worker=1):
        ga.to_tiff(array, out, codec="jpeg", **SMALL)
        ga.to_tiff(array, url, codec="jpeg", storage_options=options, **SMALL)
        with pytest.raises(StorageError, match="did not arrive"):
            ga.to_tiff(array, f"memory://{uuid.uuid4().hex}/a.ome.tif")
    assert s3.find(bucket) == [s3._strip_protocol(url)]
    remote = ga.open(url, device="cpu", storage_options=options)
    for number, level in enumerate(tiffs.levels(tmp_path / "whole.tif")):
        assert_array_equal(tiffs.levels(out)[number], level)
        assert_array_equal(remote[number], level.squeeze())


@pytest.mark.slow
def test_a_kill_on_s3_leaves_the_old_file_or_the_new(s3, bucket, options, tmp_path):
    url, new = f"{bucket}/a.ome.tif", NEW[:64, :128]
    ga.to_tiff(OLD, tmp_path / "old.tif")

    def convert():
        ga.to_tiff(new, url, storage_options=options, chunks=64, levels=2, overwrite=True)

    def found():
        s3.invalidate_cache()
        (tmp_path / "found.tif").write_bytes(s3.cat_file(url))
        return tifffile.imread(tmp_path / "found.tif")

    for step in itertools.count():
        s3.pipe_file(url, (tmp_path / "old.tif").read_bytes())
        if not zarrs.killed(convert, lambda note: zarrs.watch_s3(s3, note), 3 * step):
            break
        assert any(np.array_equal(found(), each) for each in (OLD, new))
        if s3.exists(f"{url}.partial/job.json") or np.array_equal(found(), OLD):
            convert()
            assert s3.find(bucket) == [s3._strip_protocol(url)]
        assert_array_equal(found(), new)
    assert step > 3


def test_a_file_system_with_folders_takes_and_replaces_a_file():
    url = f"memory://{uuid.uuid4().hex}/a.ome.tif"
    ga.to_tiff(OLD, url)
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_tiff(NEW, url)
    interrupt(NEW, url, overwrite=True, **SMALL)
    ga.to_tiff(NEW, url, overwrite=True, **SMALL)
    system, path = fsspec.core.url_to_fs(url)
    assert system.find(path.rpartition("/")[0]) == [path]
    assert_array_equal(ga.open(url, device="cpu")[0], NEW)
