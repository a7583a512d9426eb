"""A store that has lost files, or has been edited, never passes for what it was."""

import itertools
import shutil

import distributed
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import (
    CorruptTileError,
    CorruptTileWarning,
    FileChangedError,
    FormatError,
    MissingFileError,
    StorageError,
    TruncatedFileWarning,
)
from gpuarrays.writing.copied import Copied
from tests.support import files
from tests.support.zarrs import SMALL, convert

PIXELS = files.picture(200, 300, 1)


def first_chunk(array):
    return min(path for path in array.rglob("[0-9]*") if path.is_file())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.zarr"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codec": "gzip"},
        {"codec": "copy"},
        {"format": "0.4"},
        {"format": "0.4", "codec": "none"},
    ],
    ids=str,
)
def test_a_lost_shard_is_an_error(reader, tmp_path, out, options):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path, device="cpu"), out, labels={"a": pixels[..., 0] > 99}, **options)
    for array in ("0", "labels/a/0"):
        first_chunk(out / array).unlink()
    slide = reader.open(out)
    for image in (slide, slide.labels["a"], reader.open(out / "0")):
        with pytest.raises(CorruptTileError, match="is missing"):
            image[0].compute()
    with pytest.raises(CorruptTileError, match="is missing"):
        slide.read_patches([(0, 0)], 8)
    with pytest.warns(CorruptTileWarning):
        assert (reader.host(reader.open(out, on_error="fill")[0])[0] == 255).all()


def test_a_lost_shard_of_a_plain_array_or_at_a_url(out, web):
    ga.to_zarr(PIXELS, out, format="array", **SMALL)
    first_chunk(out).unlink()
    for place in (out, f"{web.url}/a.zarr"):
        with pytest.raises(CorruptTileError, match="c/0/0 is missing"):
            ga.open(place)[0].compute()


@pytest.mark.parametrize("on_error", ["raise", "fill"])
def test_a_shard_that_is_lost_while_it_is_copied(tmp_path, out, web, monkeypatch, on_error):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path, device="cpu"), out, codec="copy")
    slide = ga.open(f"{web.url}/a.zarr", device="cpu", on_error=on_error)
    ga.to_zarr(slide, tmp_path / "b.zarr", codec="copy")
    assert first_chunk(tmp_path / "b.zarr/0").read_bytes() == first_chunk(out / "0").read_bytes()
    encode = Copied.encode

    def lose_and_encode(*arguments):
        first_chunk(out / "0").unlink()
        return encode(*arguments)

    monkeypatch.setattr(Copied, "encode", lose_and_encode)
    with pytest.raises(FileChangedError):
        ga.to_zarr(slide, tmp_path / "c.zarr", codec="copy")


def test_a_lost_profile_is_an_error(tmp_path, out):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", tags={34675: bytes(300)})
    ga.to_zarr(ga.open(path), out)
    assert ga.open(out).icc_profile == bytes(300)
    first_chunk(out / "icc_profile").unlink()
    with pytest.raises(FormatError, match="icc_profile"):
        ga.open(out)


@pytest.mark.parametrize("shards", [None, (64, 64)])
def test_other_writers_may_leave_chunks_out_even_with_our_attributes(tmp_path, out, shards):
    ga.to_zarr(PIXELS, out)
    group = zarr.create_group(tmp_path / "b.zarr", attributes=dict(zarr.open_group(out).attrs))
    copy = group.create_array("0", shape=(200, 300), dtype="u1", chunks=(32, 32), shards=shards)
    copy.attrs.update(zarr.open_array(out / "0").attrs)
    copy[:9] = 5
    slide = ga.open(tmp_path / "b.zarr")
    assert_array_equal(ga.to_numpy(slide[0]), copy[:])
    shutil.rmtree(tmp_path / "b.zarr/0")
    with pytest.raises(MissingFileError, match=r"has lost 0/zarr\.json"):
        slide[0].compute()


@pytest.mark.parametrize("on_error", ["raise", "fill"])
@pytest.mark.parametrize("codec", ["ours", "zstd", "bz2"])
def test_a_store_at_a_url_that_goes_away(out, web, codec, on_error):
    if codec == "ours":
        ga.to_zarr(PIXELS, out)
    else:
        zarr.create_array(out, data=PIXELS, zarr_format=2, compressors={"id": codec})
    slide = ga.open(f"{web.url}/a.zarr", on_error=on_error)
    web.always(404)
    with pytest.raises(MissingFileError, match="has gone"):
        slide[0].compute()


@pytest.mark.parametrize(
    "options", [{}, {"shards": (64, 64)}, {"zarr_format": 2, "compressors": {"id": "bz2"}}], ids=str
)
def test_a_server_that_answers_404_now_and_then(out, web, options):
    values = PIXELS * (np.arange(300) < 128)
    zarr.create_array(out, data=values, chunks=(32, 32), **options)
    slide = ga.open(f"{web.url}/a.zarr")
    assert_array_equal(ga.to_numpy(slide[0]), values)
    count = itertools.count()
    web.fault = lambda request: 404 if next(count) % 5 == 3 else None
    with pytest.raises((StorageError, MissingFileError), match=r"and then sent it|has gone"):
        slide[0].compute()


@pytest.mark.parametrize(
    "lost", ["0/c/0/0/0", "0", "1/zarr.json", "0/c/0/0/0 cut", "0/zarr.json cut"]
)
def test_a_batch_does_not_skip_an_output_that_is_not_whole(tmp_path, lost):
    (scans := tmp_path / "in").mkdir()
    files.jpeg_tiff(scans / "a.tif")
    arguments, out = (scans, tmp_path / "out", "--levels", 2), tmp_path / "out/a.ome.zarr"
    assert convert(*arguments).exit_code == 0
    ga.to_zarr(PIXELS > 9, out / "labels/added")
    assert "1 skipped" in convert(*arguments).stdout
    path = out / lost.split()[0]
    if "cut" in lost:
        path.write_bytes(path.read_bytes()[:-1])
    else:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    result = convert(*arguments)
    assert (result.exit_code, "0 skipped, 1 failed" in result.stdout) == (1, True)
    assert "is not whole" in result.stderr


@pytest.mark.parametrize("where", ["disk", "large", "url"])
def test_an_edited_store_gives_new_values_beside_persisted_ones(out, web, monkeypatch, where):
    monkeypatch.setattr("gpuarrays.storage.versions._MOST_FILES", 3 if where == "large" else 99)
    source = zarr.create_array(out, data=PIXELS, chunks=(64, 64))
    place = f"{web.url}/a.zarr" if where == "url" else out

    def lazy():
        level = ga.open(place, device="cpu")[0]
        return level, ga.ndimage.maximum_filter(level, 1) + 0

    assert (lazy()[1].name == lazy()[1].name) == (where == "disk")
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        distributed.wait(kept := client.persist(list(lazy())))
        source[:] = 7
        assert all((array == 7).all().compute() for array in lazy())
        assert_array_equal(kept[0], PIXELS)


def test_an_edited_store_in_a_bucket_gets_a_new_name(bucket, options):
    source = zarr.create_array(url := f"{bucket}/a.zarr", data=PIXELS, storage_options=options)
    before = ga.open(url, device="cpu", storage_options=options)[0].name
    source[:] = 7
    assert ga.open(url, device="cpu", storage_options=options)[0].name != before


def test_a_lost_label_image_is_announced(out):
    ga.to_zarr(PIXELS, out, labels={"a": PIXELS > 9, "b": PIXELS > 99})
    shutil.rmtree(out / "labels/a")
    with pytest.warns(TruncatedFileWarning, match="label image 'a'"):
        assert list(ga.open(out).labels) == ["b"]


def test_a_server_that_denies_everything_for_a_while(out, web):
    zarr.create_array(out, data=PIXELS)
    slide = ga.open(f"{web.url}/a.zarr")
    web.fail(404, 404, 404)
    with pytest.raises(MissingFileError, match="has gone"):
        slide[0].compute()


def test_a_batch_does_not_vouch_for_a_source_that_may_have_changed(tmp_path, out, web):
    zarr.create_array(out, data=PIXELS)
    arguments = f"{web.url}/a.zarr", f"{tmp_path}/outputs/"
    assert convert(*arguments).exit_code == 0
    assert "does not tell whether that has changed" in convert(*arguments).stderr
