"""Zarr at fsspec URLs: S3 on a server of our own, and a file system that has folders."""

import itertools
import os
import time
import uuid

import dask.array as da
import fsspec
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DestinationExistsError, MissingFileError, StorageError
from gpuarrays.model import Url
from tests.support import files, zarrs
from tests.support.servers import SECRET
from tests.support.zarrs import SMALL


def objects(s3, url):
    root = s3._strip_protocol(url)
    return {path.removeprefix(f"{root}/"): s3.cat_file(path) for path in s3.find(root)}


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"format": "0.4"}, {"codec": "copy"}])
def test_s3_holds_what_a_folder_does(s3, bucket, options, tmp_path, how):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    slide, url = ga.open(path, device="cpu"), f"{bucket}/é [1]/a.zarr"
    for place, access in ((tmp_path / "a.zarr", None), (url, options)):
        ga.to_zarr(slide, place, levels=2, shards="64 KiB", storage_options=access, **how)
        ga.to_zarr(pixels[..., 0] > 99, f"{place}/labels/mask", storage_options=access)
    assert objects(s3, f"{bucket}/é [1]") == {
        f"a.zarr/{key}": data for key, data in zarrs.contents(tmp_path / "a.zarr").items()
    }
    remote = ga.open(url, device="cpu", storage_options=options)
    assert_array_equal(remote[0], pixels.transpose(2, 0, 1))
    assert_array_equal(remote.labels["mask"][0][0], pixels[..., 0] > 99)
    assert (
        ga.open(url, device="cpu", storage_options=options | {"secret": "new"})[0].name
        == remote[0].name
    )
    assert SECRET not in f"{remote!r}{dict(remote[0].dask)}"


@pytest.mark.slow
@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_a_kill_on_s3_leaves_one_whole_image_and_resumes(s3, bucket, options, tmp_path, format):
    old, new, url = files.picture(9, 9, 1), files.picture(64, 128, 1), f"{bucket}/a.zarr"
    how = {"format": format, "levels": 2, "chunks": 64, "shards": "4 KiB", "overwrite": True}
    ga.to_zarr(new, tmp_path / "new", **how)
    ga.to_zarr(old, tmp_path / "old")
    images = [zarrs.contents(tmp_path / name) for name in ("old", "new")]

    def convert():
        ga.to_zarr(new, url, storage_options=options, **how)

    for kills, step in enumerate(itertools.accumulate(np.random.default_rng(1).integers(3, 9, 99))):
        s3.rm(s3.find(bucket)) if kills else None
        s3.pipe({f"{url}/{key}": data for key, data in images[0].items()})
        if not zarrs.killed(convert, lambda note: zarrs.watch_s3(s3, note), step):
            break
        found = objects(s3, url)
        if found not in images:
            assert not found.keys() & {"zarr.json", ".zgroup"}
            staged = {
                k.partition("/image/")[2]: v for k, v in objects(s3, f"{url}.partial").items()
            }
            assert images[1].items() <= staged.items()
            if "0/.zarray" in found or found.get("0/zarr.json") == images[1].get("0/zarr.json", 0):
                assert {key for key in images[1] if key[-1].isdigit()} <= found.keys()
        convert()
        assert objects(s3, bucket) == {f"a.zarr/{key}": data for key, data in images[1].items()}
    assert kills > 3


@pytest.mark.slow
def test_workers_write_to_s3_and_a_failure_resumes_from_it(s3, bucket, options, tmp_path):
    values, flag = files.picture(128, 256, 1), tmp_path / "mended"

    def compute(block, block_id=None):
        if block_id == (0, 1) and not flag.exists():
            time.sleep(1)
            raise ZeroDivisionError
        return block

    array = da.from_array(values, 128).map_blocks(compute, meta=values[:0, :0])
    how = {"levels": 2, "storage_options": options, **SMALL}
    with ga.cluster(device="cpu", n_workers=1, threads_per_worker=2):
        with pytest.raises(ZeroDivisionError):
            ga.to_zarr(array, f"{bucket}/a.zarr", **how)
        flag.touch()
        ga.to_zarr(array, f"{bucket}/a.zarr", **how)
        # Each process has a memory of its own.
        with pytest.raises(StorageError, match="did not arrive"):
            ga.to_zarr(values, f"memory://{uuid.uuid4().hex}/a.zarr")
    _, levels = zarrs.read(f"{bucket}/a.zarr", storage_options=options)
    assert_array_equal(levels[0], values)
    zarrs.check_means(levels)


def test_what_is_on_s3_is_not_destroyed(s3, bucket, options):
    values, access = files.picture(9, 9, 1), {"storage_options": options}
    ga.to_zarr(values, f"{bucket}/a.zarr", **access)
    s3.pipe({f"{bucket}/notes/1.txt": b"keep", f"{bucket}/a.zarr2/1.txt": b"keep"})
    ga.to_zarr(values + 1, f"{bucket}/a.zarr/", overwrite=True, **access)
    before, alias = objects(s3, bucket), f"{bucket}/a.zarr".replace("s3:", "s3a:")
    assert "a.zarr2/1.txt" in before
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_zarr(values, f"{bucket}/a.zarr", **access)
    for name in ("notes", "notes/1.txt"):
        with pytest.raises(DestinationExistsError, match="not Zarr"):
            ga.to_zarr(values, f"{bucket}/{name}", overwrite=True, **access)
    with pytest.raises(DestinationExistsError, match="is being read"):
        ga.to_zarr(
            ga.open(f"{bucket}/a.zarr", **access), f"{bucket}/a.zarr", overwrite=True, **access
        )
    with pytest.raises(DestinationExistsError, match="is being read"):
        ga.to_zarr(ga.open(f"{bucket}/a.zarr", **access), alias, overwrite=True, **access)
    with pytest.raises(ArgumentError, match="whole bucket"):
        ga.to_zarr(values, bucket, **access)
    with pytest.raises(StorageError, match=r"s3://absent/a\.zarr.*bucket does not exist"):
        ga.to_zarr(values, "s3://absent/a.zarr", **access)
    with pytest.raises(MissingFileError):
        ga.open(f"{bucket}/note", **access)
    assert objects(s3, bucket) == before


def test_a_move_that_failed_is_completed_only_where_that_is_safe(s3, bucket, options, monkeypatch):
    values, url = files.picture(9, 9, 1), f"{bucket}/a.zarr"

    def convert(overwrite=False):
        ga.to_zarr(values, url, storage_options=options, overwrite=overwrite)

    async def refuse(*arguments, **named):
        raise PermissionError("no copies")

    with monkeypatch.context() as patch:
        patch.setattr(type(s3), "_copy_basic", refuse)
        with pytest.raises(PermissionError, match=f"cannot write to {url}: no copies") as raised:
            convert()
    assert "The image is whole" in raised.value.__notes__[0]
    s3.pipe(f"{url}/results.csv", b"keep")
    for overwrite in (False, True):
        with pytest.raises(DestinationExistsError, match="not Zarr"):
            convert(overwrite)
    s3.rm([f"{url}/results.csv", *(key for key in s3.find(bucket) if key.endswith("c/0/0"))])
    convert()
    assert_array_equal(zarrs.read(url, storage_options=options)[1][0], values)


def test_a_file_system_with_folders(device, tmp_path):
    values, url = files.picture(99, 99, 1), f"local://{tmp_path}/new/a[1].zarr"
    for format in ("0.4", "0.5"):
        ga.to_zarr(device.xp.asarray(values), url, format=format, levels=2, overwrite=True, **SMALL)
        for name in "ab":
            ga.to_zarr(values, f"{url}/labels/{name}")
        assert_array_equal(device.host(device.open(url).labels["b"][0]), values)
        assert_array_equal(device.host(device.open(url)[0]), values)
        assert os.listdir(tmp_path / "new") == ["a[1].zarr"]  # noqa: PTH208


@pytest.mark.parametrize("part", [slice(None), slice(30)])
def test_a_chunk_that_cannot_be_fetched_is_not_filled_in(monkeypatch, part):
    url, system = f"memory://{uuid.uuid4().hex}/a.zarr", type(fsspec.filesystem("memory"))
    ga.to_zarr(files.picture(64, 64, 1), url, chunks=32)
    fetch = system.cat_file

    def flaky(self, path, start=None, end=None, **options):
        if path.endswith("c/0/0") and (start or 0) >= 0:
            raise TimeoutError
        return fetch(self, path, start, end, **options)

    monkeypatch.setattr(system, "cat_file", flaky)
    monkeypatch.setattr("gpuarrays.storage.remote.requests._FIRST_WAIT", 0.001)
    with pytest.raises(StorageError, match=f"cannot read {url}/0/c/0/0"):
        ga.open(url, device="cpu", on_error="fill")[0][part, part].compute()


def test_a_server_that_ignores_ranges_is_not_taken_for_damage(web, tmp_path):
    values = files.picture(64, 64, 1)
    for format in ("0.4", "0.5"):
        ga.to_zarr(values, tmp_path / format, format=format, chunks=32)
    web.always("no ranges")
    assert_array_equal(ga.open(f"{web.url}/0.4", device="cpu")[0], values)
    with pytest.raises(StorageError, match="does not serve parts"):
        ga.open(f"{web.url}/0.5", device="cpu", on_error="fill")[0][:9, :9].compute()


def test_credentials_in_a_url_are_not_shown():
    url = Url(f"nowhere://user:{SECRET}@host/a.zarr?token={SECRET}", {"key": SECRET})
    assert repr(url) == "nowhere://host/a.zarr"
    assert url.redact(OSError(f"no {url.text}")) == "no nowhere://host/a.zarr"
    with pytest.raises(ArgumentError, match=r"nowhere://host/a\.zarr cannot be used"):
        ga.open(url.text.partition("?")[0])
