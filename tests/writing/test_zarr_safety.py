"""Kills, failures, resumes and destinations that hold something."""

import errno
import itertools
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DestinationExistsError, ResumeError, StorageError
from tests.support import files, zarrs
from tests.support.zarrs import SMALL, contents, interrupt, read, watch_files

OLD = files.picture(20, 20, 1)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs/a.zarr"


def shard_inodes(folder):
    paths = (path for path in folder.rglob("[0-9]*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_ino for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"chunks": 32}, {"chunks": 48, "format": "0.4"}, {"codec": "copy"}],
    ids=["0.5", "0.4", "copy"],
)
def test_a_kill_at_any_step_loses_nothing(tmp_path, out, options, overwrite):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif", (90, 200, 3), (32, 32))
    labels = {"mask": pixels[..., 0] > 99}

    def convert(to=out):
        slide = ga.open(path, device="cpu")
        ga.to_zarr(
            slide, to, labels=labels, levels=3, shards="28 KiB", overwrite=overwrite, **options
        )

    convert(tmp_path / "whole")
    ga.to_zarr(OLD, tmp_path / "old")
    whole, old, rng = (
        contents(tmp_path / "whole"),
        contents(tmp_path / "old"),
        np.random.default_rng(0),
    )
    for step in itertools.accumulate(rng.integers(1, 8, 999)):
        shutil.rmtree(out, ignore_errors=True)
        if overwrite:
            shutil.copytree(tmp_path / "old", out)
        if not zarrs.killed(convert, watch_files, step):
            break
        staged = next(out.parent.glob("*.partial/[0-9a-f]*/image"), out.parent / "nowhere")
        if contents(out) != whole:
            assert contents(out) == (old if overwrite else {}) or contents(staged) == whole
            if any(zarrs.opens(folder) for folder in [staged, *staged.glob("[0-9]")]):
                assert shard_inodes(staged).keys() == shard_inodes(tmp_path / "whole").keys()
        elif not list(out.parent.glob("*.partial/job.json")):
            shutil.rmtree(f"{out}.partial", ignore_errors=True)  # It was as good as over.
            continue
        before = shard_inodes(staged)
        convert()
        assert contents(out) == whole
        assert list(out.parent.iterdir()) == [out]
        assert "format" in options or before.items() <= shard_inodes(out).items()
    assert step > 40


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_replacement(out):
    def convert():
        ga.to_zarr(OLD + 1, out, overwrite=True)

    for step in itertools.count():
        ga.to_zarr(OLD, out, overwrite=True)
        if not zarrs.killed(convert, watch_files, step):
            break
        # Even a different conversion that then fails must not lose both images.
        with pytest.raises(ZeroDivisionError):
            ga.to_zarr(failing(np.ones((9, 9)), (0, 0)), out, overwrite=True)
        assert any(np.array_equal(read(out)[1][0], pixels) for pixels in (OLD, OLD + 1))
    assert step > 10


def failing(values, at):
    """An array that fails at one block."""

    def compute(block, block_id):
        if block_id == at:
            raise ZeroDivisionError
        return block

    return da.from_array(values, 64).map_blocks(compute, meta=values[:0, :0])


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_a_resume_computes_only_what_is_missing(device, tmp_path, out, format, reads, caplog):
    values = np.random.default_rng(0).normal(size=(256, 250)).astype("f4")
    tifffile.imwrite(tmp_path / "a.tif", values, tile=(64, 64))
    options, array = {"format": format, "levels": 4, **SMALL}, device.open(tmp_path / "a.tif")[0]
    interrupt(array, out, **options)
    (staged,) = out.parent.glob("*.partial/*/image")
    assert not any(map(zarrs.opens, [out, staged, *staged.iterdir()]))
    finished = len(shard_inodes(staged / "0")) // (4 if format == "0.4" else 1)
    reads.clear()
    ga.to_zarr(array, out, **options)
    computed = [region for name, region in reads if name == "level 0"]
    assert 0 < len(set(computed)) == len(computed) == 16 - finished < 16
    assert "resuming with 6 of 22 shards reused" in caplog.text
    ga.to_zarr(device.xp.asarray(values), tmp_path / "whole", **options)
    (ome, levels), (expected_ome, expected) = read(out), read(tmp_path / "whole")
    assert ome == expected_ome
    for level, twin in zip(levels, expected, strict=True):
        assert_array_equal(level, twin)


def test_a_resume_keeps_the_shard_size_and_redoes_shards_that_were_cut_short(out):
    values = np.random.default_rng(0).normal(size=(256, 250)).astype("f4")
    with dask.config.set({"gpuarrays.block-size.cpu": "16 KiB"}):
        interrupt(values, out, chunks=32)
    shard = next(path for path in out.parent.glob("*.partial/*/image/0/c/*/*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    ga.to_zarr(values, out, chunks=32)
    assert zarr.open_array(out / "0").shards == (64, 64)
    assert_array_equal(read(out)[1][0], values)


def test_another_source_or_other_options_do_not_resume(out):
    values = np.ones((256, 250), "f4")
    interrupt(values, out, **SMALL)
    before = contents(out.parent)
    with pytest.raises(ResumeError, match="another source"):
        ga.to_zarr(values + 1, out, **SMALL)
    for name, value in {
        "codec": "gzip",
        "format": "0.4",
        "mpp": 1,
        "axes": "xy",
        "levels": 2,
    }.items():
        with pytest.raises(ResumeError, match=f"other options: .*{name}="):
            ga.to_zarr(values, out, **SMALL, **{name: value})
    assert contents(out.parent) == before
    ga.to_zarr(values + 1, out, overwrite=True, **SMALL)
    assert_array_equal(read(out)[1][0], values + 1)


def test_a_slide_that_has_changed_does_not_resume(tmp_path, out):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    assert zarrs.killed(
        lambda: ga.to_zarr(ga.open(path, device="cpu"), out, **SMALL), watch_files, 40
    )
    files.jpeg_tiff(path, quality=50)
    with pytest.raises(ResumeError, match="before it changed"):
        ga.to_zarr(ga.open(path), out, **SMALL)


@pytest.mark.parametrize(
    "lazy", [partial(ga.open, device="cpu"), da.from_zarr, partial(da.from_zarr, inline_array=True)]
)
def test_a_store_that_was_edited_does_not_resume(tmp_path, out, lazy):
    source = zarr.create_array(tmp_path / "b.zarr", data=np.ones((256, 256), "f4"))
    (tmp_path / "b.zarr/c/0").symlink_to((tmp_path / "b.zarr/c/0").rename(tmp_path / "elsewhere"))

    def convert():
        ga.to_zarr(lazy(tmp_path / "b.zarr"), out, **SMALL)

    assert zarrs.killed(convert, watch_files, 25)
    source[:] = 2
    with pytest.raises(ResumeError, match="before it changed"):
        convert()


def test_a_filter_of_a_slide_resumes_with_other_blocks(tmp_path, out):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")

    def convert(chunks):
        level = ga.open(path, device="cpu", chunks=chunks)[0]
        ga.to_zarr(ga.ndimage.maximum_filter(level[..., 0], 3), out, chunks=32, shards="4 KiB")

    assert zarrs.killed(partial(convert, 64), watch_files, 25)
    convert(128)
    assert_array_equal(read(out)[1][0], ga.ndimage.maximum_filter(pixels[..., 0], 3))


def test_a_shard_that_is_damaged_after_it_was_finished_is_not_built_on(out):
    values = np.random.default_rng(0).normal(size=(256, 250)).astype("f4")
    interrupt(values, out, levels=4, **SMALL)
    for shard in out.parent.glob("*.partial/*/image/*/c/*/*"):
        shard.write_bytes(bytes(50) + shard.read_bytes()[50:])
    with pytest.raises(ResumeError, match=r"damaged; delete .*a\.zarr\.partial to start again"):
        ga.to_zarr(values, out, levels=4, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["*.partial/*/image/0/c", "*.partial/*/image", "a.zarr"])
def test_what_is_deleted_after_a_kill_is_written_again(out, lost):
    def convert():
        ga.to_zarr(OLD + 1, out, overwrite=True)

    for step in itertools.count(8):
        ga.to_zarr(OLD, out, overwrite=True)
        if not zarrs.killed(convert, watch_files, step):
            break
        for folder in list(out.parent.glob(lost)):
            shutil.rmtree(folder)
        convert()
        assert_array_equal(read(out)[1][0], OLD + 1)
    assert step > 15


def test_labels_can_be_added_at_the_same_time(out):
    ga.to_zarr(OLD, out)
    names = [f"label {number}" for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: ga.to_zarr(OLD > 9, out / "labels" / name), names))
    assert sorted(ga.open(out).labels) == sorted(names)


def test_two_conversions_do_not_share_a_destination(out):
    started, release = threading.Event(), threading.Event()

    def wait(block):
        started.set()
        release.wait()
        return block

    slow = da.ones((9, 9)).map_blocks(wait, meta=np.empty((0, 0)), name="slow")
    first = threading.Thread(target=ga.to_zarr, args=(slow, out))
    first.start()
    started.wait()
    try:
        with pytest.raises(DestinationExistsError, match="another conversion"):
            ga.to_zarr(OLD, out, overwrite=True)
    finally:
        release.set()
        first.join()
    assert_array_equal(read(out)[1][0], np.ones((9, 9)))


def test_everything_is_on_disk_before_it_is_published(out, monkeypatch):
    synced, fsync, rename = set(), os.fsync, os.rename

    def publish(source, target):
        if target == out:
            assert {path.stat().st_ino for path in [source, *source.rglob("*")]} <= synced
            synced.clear()
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "rename", publish)
    ga.to_zarr(files.picture(99, 99), out, axes="yxc", levels=2, **SMALL)
    assert out.parent.stat().st_ino in synced
    assert out.stat().st_ino not in synced


def test_what_exists_is_not_destroyed(tmp_path, out):
    ga.to_zarr(OLD, out)
    (tmp_path / "notes.txt").write_text("keep")
    (tmp_path / "b.zarr.partial").mkdir()
    (tmp_path / "b.zarr.partial/mine").write_text("keep")
    before = contents(tmp_path)
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_zarr(OLD + 1, out)
    for destination in (out.parent, tmp_path / "notes.txt", tmp_path / "b.zarr"):
        with pytest.raises(DestinationExistsError, match=r"not Zarr|in the way"):
            ga.to_zarr(OLD, destination, overwrite=True)
    with pytest.raises(ZeroDivisionError):
        ga.to_zarr(failing(OLD, (0, 0)), out, overwrite=True)
    assert contents(tmp_path) == before


def test_a_destination_that_holds_the_source_is_refused(out):
    ga.to_zarr(OLD, out)
    path, _ = files.jpeg_tiff(out / "scan.tif")
    np.save(out / "values.npy", OLD)
    (link := out.with_name("link")).symlink_to(out)
    before = contents(out)
    for source, destination in (
        (ga.open(path)[0][..., 0] + 1, out),
        (ga.open(link), out),
        (ga.open(out), link),
        (ga.open(out), out / "0"),
        (dask.optimize(ga.open(out)[0].map_blocks(lambda block: block) + 1)[0], out),
        (da.from_zarr(out / "0") + 1, out),
        (da.from_zarr(zarr.open_group(out)["0"]), out),
        (np.load(out / "values.npy", mmap_mode="r"), out),
    ):
        with pytest.raises(DestinationExistsError, match="is being read"):
            ga.to_zarr(source, destination, overwrite=True)
    with pytest.raises(DestinationExistsError, match="is being read"):
        ga.to_zarr(OLD, out, labels={"a": np.load(out / "values.npy", "r")}, overwrite=True)
    assert contents(out) == before


ON_A_SMALL_DISK = """
import subprocess, numpy as np, gpuarrays as ga, zarr

def attempt(mount_options):
    subprocess.run(["mount", "-o", f"remount,{mount_options}", "disk"], check=True)
    try:
        ga.to_zarr(values, "disk/a.zarr", overwrite=True, chunks=64, shards="64 KiB")
    except ga.errors.StorageError as error:
        print(error)

values = np.random.default_rng(0).integers(0, 256, (1024, 1024), "u1")
subprocess.run(["mount", "-t", "tmpfs", "none", "disk"], check=True)
ga.to_zarr(values[:9], "disk/a.zarr")
attempt("ro")
attempt("rw,size=600k")
assert (zarr.open_array("disk/a.zarr/0")[:] == values[:9]).all()
attempt("size=9m")
assert (zarr.open_array("disk/a.zarr/0")[:] == values).all()
"""


def test_a_read_only_and_a_full_disk(tmp_path):
    private = ["unshare", "--mount", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this needs a mount namespace")
    (tmp_path / "disk").mkdir()
    output = subprocess.check_output(
        [*private, sys.executable, "-c", ON_A_SMALL_DISK], cwd=tmp_path
    )
    for line, number in zip(output.decode().splitlines(), (errno.EROFS, errno.ENOSPC), strict=True):
        assert f"cannot write to {tmp_path}/disk/a.zarr.partial" in line
        assert os.strerror(number) in line


def test_ways_to_name_a_folder(tmp_path, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    for name in ("a.zarr/", f"file://{out}", f"file://localhost{out}", f"file:{out}"):
        ga.to_zarr(OLD, name, overwrite=True)
        assert list(out.parent.iterdir()) == [out]
    shutil.rmtree(out)
    for name in ("", "."):
        with pytest.raises(ArgumentError):
            ga.to_zarr(OLD, name)


def test_a_destination_under_a_file_is_a_clear_error(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(StorageError, match=r"cannot write to .*file/a\.zarr"):
        ga.to_zarr(OLD, tmp_path / "file/a.zarr")


@pytest.mark.parametrize("name", ["a.zip", "a.ome.zarr.ZIP", "a.tar.gz", "a.h5"])
def test_a_folder_does_not_get_the_name_of_a_file(out, name):
    with pytest.raises(ArgumentError, match="named as another format"):
        ga.to_zarr(OLD, out.with_name(name))
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [(0o700, 0o644, 0o700), (0o2750, 0o640, 0o2750), (0o755, 0o600, 0o700), (0o775, 0o664, 0o775)],
)
def test_a_replacement_is_as_private_as_what_it_replaces(out, folder, file, expected):
    values = np.ones((256, 250), "f4")
    ga.to_zarr(OLD, out)
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(out, -1, group)
    out.chmod(folder)
    (out / "zarr.json").chmod(file)
    interrupt(values, out, overwrite=True, **SMALL)
    partial_status = out.with_name("a.zarr.partial").stat()
    ga.to_zarr(values, out, overwrite=True, **SMALL)
    for status in (partial_status, out.stat()):
        assert (stat.S_IMODE(status.st_mode), status.st_gid) == (expected, group)
