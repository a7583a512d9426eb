"""Files at fsspec URLs. Every server is on loopback."""

import logging
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import traceback
import uuid
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

import dask
import fsspec
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.errors import (
    ArgumentError,
    FileChangedError,
    FormatError,
    MissingFileError,
    ResumeError,
    StorageError,
    StoragePermissionError,
)
from gpuarrays.model import Url
from gpuarrays.storage.location import files_round, key_of
from gpuarrays.storage.remote import ranges, requests, watched
from gpuarrays.storage.remote.link import BLOCK, PIECE
from tests.support import dicoms, files, omes, servers, stitched, zarrs
from tests.support.servers import SECRET

TRANSIENT = (500, 503, 429, "reset", "short", "stall", "silence", "trickle")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(requests, "_FIRST_WAIT", 0.001)


@dataclass
class Place:
    """A folder at a URL."""

    url: str
    options: dict | None = None
    system: object = None
    folder: object = None

    def put(self, source):
        """Returns the URL of the copy."""
        if self.system is None:
            copy = shutil.copytree if source.is_dir() else shutil.copyfile
            if source.parent != self.folder:
                copy(source, self.folder / source.name)
            return f"{self.url}/{quote(source.name)}"
        for path in filter(os.path.isfile, (source, *source.rglob("*"))):
            url = f"{self.url}/{path.relative_to(source.parent)}"
            self.system.pipe_file(url, path.read_bytes())
        return f"{self.url}/{source.name}"

    def open(self, url, **how):
        return ga.open(url, device="cpu", storage_options=self.options, **how)


@pytest.fixture(params=["http", "s3", "memory"])
def place(request, tmp_path):
    fixture = request.getfixturevalue
    if request.param == "http":
        return Place(fixture("web").url, folder=tmp_path)
    if request.param == "s3":
        return Place(f"{fixture('bucket')}/slides", fixture("options"), fixture("s3"))
    return Place(f"memory://{uuid.uuid4().hex}", system=fsspec.filesystem("memory"))


@pytest.fixture(params=["http", "s3"])
def client(request, web, tmp_path):
    """Either client, on the server that can be made to fail."""
    if request.param == "http":
        return Place(web.url, folder=tmp_path)
    pytest.importorskip("s3fs")
    url = f"s3://{tmp_path.name}"
    return Place(url, servers.s3_options(web.server_port), folder=tmp_path)


def noise(path, edge=512, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (edge, edge, 3), np.uint8)
    tifffile.imwrite(path, pixels, tile=(128, 128))
    return path, pixels


def assert_same(remote, local, host=np.asarray):
    for name in ("axes", "spacing", "downsamples", "channel_names", "properties", "icc_profile"):
        assert getattr(remote, name) == getattr(local, name)
    for ours, theirs in zip(remote, local, strict=True):
        assert_array_equal(host(ours), np.asarray(theirs), strict=True)
    assert list(remote.associated) == list(local.associated)
    for name, image in local.associated.items():
        assert_array_equal(host(remote.associated[name]), image)


def test_a_slide_gives_the_same_pixels(reader, place, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "é [1] 100% #2.TIF", (700, 900, 3))
    slide = reader.open(url := place.put(path), storage_options=place.options, chunks=256)
    assert slide.path == url
    assert_array_equal(reader.host(slide[0]), pixels)
    copy = pickle.loads(pickle.dumps(slide))
    assert_array_equal(reader.host(copy.read_region((70, 9), (99, 80))), pixels[9:89, 70:169])


@pytest.mark.parametrize("layout", [{"tile": (32, 48)}, {"rowsperstrip": 7}], ids=str)
@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
def test_lossless_tiles_and_strips(reader, web, tmp_path, compression, layout):
    pixels = files.picture(100, 130)
    tifffile.imwrite(tmp_path / "a.tif", pixels, compression=compression, **layout)
    level = reader.open(f"{web.url}/a.tif", chunks=(40, 130))[0]
    assert_array_equal(reader.host(level), pixels)
    assert_array_equal(reader.host(level[33:, 50:99, 1:]), pixels[33:, 50:99, 1:])


@pytest.mark.slow
@pytest.mark.parametrize("place", ["http", "s3"], indirect=True)
@pytest.mark.parametrize(
    "kind", ["svs", "tiff", "cog", "ome-tiff", "ndpi", "dicom", "metaimage", "nrrd"]
)
def test_public_files_equal_their_local_copies(place, public_data, kind):
    folder = place.put(public_data / "slides" / kind)
    for path, _ in files.public_files(public_data, kind):
        if path.suffix != ".raw":
            assert_same(place.open(f"{folder}/{path.name}"), ga.open(path, device="cpu"))


def test_images_of_several_files(place, tmp_path):
    (folder := tmp_path / "Scan [1] é").mkdir()
    for name, edge in (("fine.dcm", 200), ("coarse", 100)):
        dicoms.write(folder / name, files.picture(edge, edge))
    pixels = omes.planes(3, 2)
    first, *_ = omes.file_set(folder, pixels)
    url, local = place.put(folder), ga.open(folder, device="cpu")
    assert len(local) == 2
    for slide in (url, f"{url}/coarse"):
        assert_same(place.open(slide), local)
    assert_array_equal(np.squeeze(place.open(f"{url}/{first.name}")[0]), pixels)


def test_openslide_reads_a_downloaded_copy(place, tmp_path):
    pytest.importorskip("openslide")
    (folder := tmp_path / "scans").mkdir()
    stitched.mirax(folder, "é 1")
    local = ga.open(folder / "é 1.mrxs", device="cpu")
    assert_same(place.open(f"{place.put(folder)}/é 1.mrxs"), local)


@pytest.mark.parametrize(
    ("name", "most"), [("svs/CMU-1-Small-Region.svs", 5), ("cog/cog_tags.tif", 1)]
)
def test_opening_takes_few_requests(client, web, public_data, name, most):
    client.open(client.put(public_data / "slides" / name))
    assert 0 < len(web.requests) <= most


def test_reads_are_merged_cut_and_concurrent(client, web, tmp_path):
    path, pixels = noise(tmp_path / "a.tif", 2560)
    slide = client.open(client.put(path))
    assert len(web.requests) == 1
    assert_array_equal(slide.read_region((130, 130), (200, 200)), pixels[130:330, 130:330])
    assert len(web.requests) == 3  # The two rows of tiles lie far apart.
    together = threading.Barrier(3, timeout=20)
    web.requests.clear()
    web.fault = lambda request: None if together.wait() >= 0 else 500
    assert_array_equal(slide.read_region((0, 0), (2500, 2560)), pixels[:, :2500])
    assert len(web.requests) == 3


@given(st.lists(st.tuples(st.integers(1, 2 * ranges.GAP), st.integers(1, 3 * PIECE)), max_size=9))
def test_pieces_hold_every_byte_once(steps):
    runs, offset, position = [], 0, 0
    for gap, length in steps:
        runs.append((offset + gap, length, position))
        offset, position = offset + gap + length, position + length
    done = 0
    for piece in ranges.pieces(runs):
        assert piece[-1].stop - piece[0].offset <= PIECE
        for run in piece:
            assert run.position == done
            assert any(o <= run.offset < run.stop <= o + n for o, n, _ in runs)
            assert any(run.offset - o == run.position - p for o, _, p in runs)
            done += run.length
    assert done == position


def test_the_reader_acts_as_a_file_does(web, tmp_path):
    rng = np.random.default_rng(0)
    (path := tmp_path / "a").write_bytes(rng.bytes(size := PIECE + 9 * BLOCK + 7))
    folder = files_round(key_of(f"{web.url}/a"))
    with folder.open(folder.main) as remote:
        while remote.read(100):
            remote.seek(20_000, os.SEEK_CUR)
    assert len(web.requests) < 10
    with folder.open(folder.main) as remote, path.open("rb") as local:
        for count in [PIECE + BLOCK, -1, *rng.choice([0, 1, 9, BLOCK, 3 * BLOCK + 1], 200)]:
            at = 5 if count > PIECE else int(rng.integers(size + BLOCK))
            results = []
            for stream in (remote, local):
                stream.seek(at - size, os.SEEK_END)
                buffer = np.zeros(33, np.uint16)
                data = stream.read(count), stream.readline(), stream.readinto(buffer)
                results.append((data, buffer.tobytes(), stream.tell()))
            assert results[0] == results[1]


def test_what_is_not_a_slide(place, tmp_path):
    with pytest.raises(MissingFileError, match=r"absent\.svs"):
        place.open(f"{place.url}/absent.svs")
    for content, reason in ((b"", "it is empty"), (b"notes", "it starts with")):
        (path := files.fresh(tmp_path)).write_bytes(content)
        with pytest.raises(FormatError, match=f"{path.name}.*{reason}"):
            place.open(place.put(path))


def test_stores_and_folders_are_told_from_files(place, tmp_path):
    values = files.picture(64, 64, 1)
    for name, format in (("a.zarr", "0.5"), ("b", "0.5"), ("c", "0.4")):
        ga.to_zarr(values, tmp_path / name, format=format)
        assert_array_equal(place.open(place.put(tmp_path / name) + "/")[0], values)
    assert_array_equal(place.open(f"{place.url}/b/zarr.json")[0], values)
    (tmp_path / "plain/deeper").mkdir(parents=True)
    for name in ("b é.dcm", "a&b.dcm", "deeper/c.dcm"):
        (tmp_path / "plain" / name).write_text(name)
    key = key_of(url := place.put(tmp_path / "plain"), place.options)
    assert key.folder
    for main in (key, key_of(f"{url}/a&b.dcm", place.options)):
        folder, texts = files_round(main), []
        for file in folder.neighbours():
            texts.append(folder.on_disk(file).read_text())
        assert texts == ["a&b.dcm", "b é.dcm"]
    assert main in folder.neighbours()


def test_a_web_page_is_no_file(web, tmp_path):
    path, pixels = noise(tmp_path / "a.tif")
    web.always("mislabelled")
    assert_array_equal((slide := ga.open(url := f"{web.url}/{path.name}", device="cpu"))[0], pixels)
    web.always("login page")
    with pytest.raises(MissingFileError, match="no file"):
        ga.open(url)
    with pytest.raises(StorageError, match=r"a\.tif.*web page"):
        slide[0].compute()


@pytest.mark.parametrize("fault", TRANSIENT)
def test_transient_failures_are_retried_so_often_and_no_more(client, web, tmp_path, fault):
    path, pixels = noise(tmp_path / "a.tif")
    slide = client.open(client.put(path), on_error="fill")
    stalls = fault in ("stall", "silence", "trickle")
    # Under botocore, aiohttp connects once more after a reset.
    each = 2 if fault == "reset" and client.options else 1
    with dask.config.set({"gpuarrays.remote": {"attempts": 2, "timeout": 0.3 if stalls else 20}}):
        web.always(fault)
        with pytest.raises(StorageError, match=r"cannot read .*a\.tif: .*attempt 2"):
            slide[0].compute()
        assert 2 <= len(web.requests) <= 2 * each
    with dask.config.set({"gpuarrays.remote.timeout": "0.3 s" if stalls else "20 s"}):
        web.fail(fault)
        assert_array_equal(slide[0], pixels)


@pytest.mark.parametrize(
    ("status", "error"), [(403, StoragePermissionError), (404, MissingFileError)]
)
def test_refusals_are_not_retried(client, web, tmp_path, status, error):
    slide = client.open(url := client.put(noise(tmp_path / "a.tif")[0]), on_error="fill")
    web.always(status)
    with pytest.raises(error, match=r"a\.tif"):
        slide[0].compute()
    assert len(web.requests) == 1
    web.always(status)
    with pytest.raises(error, match=r"a\.tif"):
        client.open(url)
    assert len({request.path for request in web.requests}) == len(web.requests)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["0.5", "0.4"])
@pytest.mark.parametrize("fault", [503, "short", "stall", "silence"])
def test_chunks_of_a_store_are_retried_too(client, web, tmp_path, fault, format):
    ga.to_zarr(pixels := files.picture(64, 64, 1), tmp_path / "a.zarr", format=format, chunks=32)
    corner = client.open(f"{client.url}/a.zarr", on_error="fill")[0][:9, :9]
    timeout = 0.3 if fault in ("stall", "silence") else 20
    with dask.config.set({"gpuarrays.remote": {"attempts": 2, "timeout": timeout}}):
        web.always(fault)
        with pytest.raises(StorageError, match=r"cannot read .*a\.zarr/0/.*attempt 2"):
            corner.compute()
        assert len(web.requests) == 2
    with dask.config.set({"gpuarrays.remote.timeout": timeout}):
        web.fail(fault)
        assert_array_equal(corner, pixels[:9, :9])


@pytest.mark.slow
def test_waiting_for_a_connection_is_no_stall(client, web, tmp_path, monkeypatch):
    path, pixels = noise(tmp_path / "a.tif")
    slide, timed, counts, sync = client.open(client.put(path)), [], [], watched.sync

    def counted(loop, request):
        timed.append(request)
        counts.append(len(timed))
        result = sync(loop, request)
        timed.remove(request)
        return result

    monkeypatch.setattr(watched, "sync", counted)
    web.fault = lambda request: web.ended.wait(0.5) or None
    with ThreadPoolExecutor(150) as pool:
        for region in pool.map(lambda _: slide.read_region((0, 0), (9, 9)), range(150)):
            assert_array_equal(region, pixels[:9, :9])
    assert 1 < max(counts) <= watched.CONNECTIONS


def test_a_failure_among_the_directories_is_not_taken_for_damage(client, web, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for edge in (1024, 512, 256):
            writer.write(files.picture(edge, edge), tile=(128, 128), subfiletype=edge < 1024)
    web.fault = lambda request: 500 if len(web.requests) > 1 else None
    with pytest.raises(StorageError, match="attempt 5"):
        client.open(client.put(path))
    assert len(web.requests) == 6
    web.fail()
    assert len(client.open(client.put(path))) == 3

    folder = files_round(key_of(client.put(path), client.options))
    web.always(403)
    for consequence in (int, lambda: 1 / 0):
        with pytest.raises(StoragePermissionError), folder.open(folder.main) as stream:  # noqa: PT012
            with suppress(Exception):
                stream.read()
            consequence()


def test_nothing_is_written_after_a_failure(web, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(bytes(4 * ranges.GAP))
    file, written, late = key_of(f"{web.url}/a"), [], threading.Event()
    together = threading.Barrier(2, timeout=20)

    def fault(request):
        together.wait()
        return 403 if request.headers["Range"] == "bytes=0-8" or not late.wait(20) else None

    web.fault = fault
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(requests, "pool", lambda: pool)
        with pytest.raises(StoragePermissionError):
            ranges.read([(file, [(0, 9, 0), (3 * ranges.GAP, 9, 9)])], lambda *a: written.append(a))
        late.set()
    assert not written


@pytest.mark.parametrize("edge", [512, 128])
def test_a_file_that_changes_is_noticed(place, tmp_path, edge):
    slide = place.open(place.put(noise(tmp_path / "a.tif")[0]), on_error="fill")
    path, pixels = noise(tmp_path / "a.tif", edge, seed=1)
    url = place.put(path)
    with pytest.raises(FileChangedError, match=r"a\.tif has changed"):
        slide.read_region((400, 400), (9, 9))
    assert_array_equal(place.open(url)[0], pixels)


@pytest.mark.parametrize(("fault", "reason"), [("no ranges", "Range"), ("stored gzip", "Encoding")])
def test_a_server_of_whole_files_needs_the_cache(web, tmp_path, fault, reason):
    path, pixels = noise(tmp_path / "a.tif", 1024)
    web.always(fault)
    with pytest.raises(StorageError, match=f"{reason}.*simplecache::"):
        ga.open(url := f"{web.url}/{path.name}")
    assert len(web.requests) == 1
    breaks = iter(["short"])
    web.fault = lambda request: fault if "Range" in request.headers else next(breaks, fault)
    assert_array_equal(ga.open(f"simplecache::{url}", device="cpu", chunks=256)[0], pixels)
    assert sum("Range" not in request.headers for request in web.requests) == 2
    assert len(web.requests) <= 6


@pytest.mark.parametrize("fault", ["no ranges", "gzip", "small parts"])
def test_servers_that_can_be_read_all_the_same(web, tmp_path, fault):
    path, pixels = noise(tmp_path / "a.tif")
    web.always(fault)
    assert_array_equal(ga.open(f"{web.url}/{path.name}", device="cpu")[0], pixels)


def test_a_chunk_may_come_in_parts(web, tmp_path):
    ga.to_zarr(pixels := noise(tmp_path / "a.tif", 1024)[1][..., 0], tmp_path / "a", chunks=512)
    web.always("small parts")
    assert_array_equal(ga.open(f"{web.url}/a", device="cpu")[0][:9, :9], pixels[:9, :9])


def test_a_block_cache_is_passed_by(web, tmp_path):
    path, pixels = noise(tmp_path / "a.tif")
    assert_array_equal(ga.open(f"blockcache::{web.url}/{path.name}", device="cpu")[0], pixels)


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_keeps_a_copy_of_each_version(place, tmp_path, cache):
    protocol = place.url.partition(":")[0]
    access = {protocol: place.options or {}, cache: {"cache_storage": str(tmp_path / "cache")}}
    for seed in range(2):
        path, pixels = noise(tmp_path / "a.tif", seed=seed)
        url = f"{cache}::{place.put(path)}"
        assert_array_equal(
            ga.open(url, device="cpu", chunks=128, storage_options=access)[0], pixels
        )
        assert path.read_bytes() in [copy.read_bytes() for copy in (tmp_path / "cache").iterdir()]


def test_a_slide_in_an_archive(place, tmp_path):
    path, pixels = noise(tmp_path / "a.tif")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "scans/a.tif")
    access = {place.url.partition(":")[0]: place.options or {}}
    url = f"zip://scans/a.tif::{place.put(tmp_path / 'a.zip')}"
    assert_array_equal(ga.open(url, device="cpu", chunks=256, storage_options=access)[0], pixels)
    for absent in (url.replace("a.tif", "b.tif"), url.replace("a.zip", "b.zip")):
        with pytest.raises(MissingFileError):
            ga.open(absent, storage_options=access)


@pytest.mark.parametrize("way", ["zip://é #1@2.zarr::{}/a.zip", "simplecache::{}/{}", "{}/{}"])
def test_a_store_with_absent_chunks(place, tmp_path, way):
    pixels, path = files.picture(128, 128, 1), tmp_path / "é #1@2.zarr"
    pixels[:64] = 0
    array = zarr.create_array(path, data=pixels, chunks=(32, 32), shards=(64, 64))
    assert array.nchunks_initialized < array.nchunks
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, path.name)
    place.put(tmp_path / "a.zip")
    url = way.format(place.url, place.put(path).rpartition("/")[2])
    access = {place.url.partition(":")[0]: place.options or {}} if "::" in url else place.options
    level = ga.open(url, device="cpu", storage_options=access)[0]
    assert_array_equal(level, pixels)
    assert_array_equal(level[60:70, 60:70], pixels[60:70, 60:70])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zipped_store(place, tmp_path, method):
    path, pixels = noise(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path), folder := tmp_path / "a.zarr", labels={"n": pixels[..., 0]})
    slide = place.open(place.put(zarrs.zipped(folder, tmp_path / "a.ozx", method, zip64=True)))
    assert_same(slide, ga.open(folder, device="cpu"))
    assert_array_equal(slide.labels["n"][0][0], pixels[..., 0])


def test_presigned_urls(s3, bucket, web, tmp_path):
    path, pixels = noise(tmp_path / "a.tif")
    s3.put_file(str(path), f"{bucket}/é a.tif")
    slides = [ga.open(s3.sign(f"{bucket}/é a.tif", life), device="cpu") for life in (100, 200)]
    assert_array_equal(slides[0][0], pixels)
    assert slides[0][0].name == slides[1][0].name

    query = "Signature=a%2Fb%7E%3D/"
    web.fault = lambda request: None if (request.method, request.query) == ("GET", query) else 403
    assert_array_equal(ga.open(f"{web.url}/a.tif?{query}", device="cpu")[0], pixels)


def test_a_query_may_say_which_file_is_meant(web, tmp_path):
    slides = []
    for seed in range(2):
        path, pixels = noise(tmp_path / "get", seed=seed)
        os.utime(path, ns=(1, 1))
        slides.append(ga.open(f"{web.url}/get?id={seed}", device="cpu"))
        assert_array_equal(slides[-1][0], pixels)
    assert slides[0][0].name != slides[1][0].name
    ga.to_zarr(slides[1], tmp_path / "a.zarr")
    with pytest.raises(ArgumentError, match="has a query"):
        ga.open(f"{web.url}/a.zarr?token=1")


def everything_in(error):
    """With the exceptions that a traceback leaves out."""
    if error is None:
        return ""
    chain = everything_in(error.__cause__) + everything_in(error.__context__)
    return f"{error!r}{vars(error)}{traceback.format_exception_only(error)}{chain}"


@pytest.mark.parametrize("way", ["login", "query", "header", "keys", "cache"])
def test_credentials_are_never_shown(web, tmp_path, caplog, way):
    path, _ = files.jpeg_tiff(tmp_path / "a.tif", (512, 512, 3))
    url, keys = f"{web.url}/{path.name}", servers.s3_options(web.server_port)
    if way == "keys":
        pytest.importorskip("s3fs")
    url, access = {
        "login": (url.replace("//", f"//me:{SECRET}@"), None),
        "query": (f"{url}?a=1&pass={SECRET}", None),
        "header": (url, {"headers": {"Authorization": f"Bearer {SECRET}"}}),
        "keys": (f"s3://{tmp_path.name}/a.tif", keys | {"key": f"{SECRET}-id"}),
        "cache": (f"simplecache::{url}?token={SECRET}", None),
    }[way]
    for logger in ("gpuarrays", "fsspec", "tifffile"):
        caplog.set_level(logging.DEBUG, logger)
    slide = ga.open(url, device="cpu", storage_options=access)
    assert web.requests[0].query or web.requests[0].headers["Authorization"]
    ga.to_zarr(slide, tmp_path / "a.zarr")
    shown = [slide, slide.path, slide.properties, dict(slide[0].dask)]
    shown += [zarrs.contents(tmp_path / "a.zarr")]
    if not access:
        result = CliRunner().invoke(app, ["info", url])
        assert "a.tif" in result.output
        shown.append(result.output)
    for fault in (403, 404, 500, "reset", "short"):
        web.always(fault)
        with pytest.raises(OSError, match=r"a\.tif") as raised:
            ga.open(url, storage_options=access)
        shown.append(everything_in(raised.value))
    assert SECRET not in f"{shown}{caplog.text}"


def test_a_store_fails_without_its_credentials(client, web, tmp_path):
    ga.to_zarr(files.picture(64, 64, 1), tmp_path / "a.zarr")
    access = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    access = client.options | {"key": f"{SECRET}-id"} if client.options else access
    slide = ga.open(f"{client.url}/a.zarr", device="cpu", storage_options=access, on_error="fill")
    for fault in (403, 500, "reset", *["login page"] * (not client.options)):
        web.always(fault)
        with pytest.raises(StorageError, match=r"a\.zarr") as raised:
            slide[0].compute()
        assert SECRET not in everything_in(raised.value)


@pytest.mark.parametrize("prefix", ["", "file://", "local://"])
def test_a_local_path_is_shown_as_it_is(tmp_path, prefix):
    (path := tmp_path / "me:you@lab #2?.tif").write_text("notes")
    with pytest.raises(FormatError) as raised:
        ga.open(f"{prefix}{path}")
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://id:sec/ret@bucket/a.svs", "s3://bucket/a.svs"),
        ("x://me:p@ss@host/a@2x.svs", "x://host/a@2x.svs"),
        ("x://me:p?ss@host/a.svs", "x://host/a.svs"),
        ("x://host:80/a@2x.svs?mail=me@host", "x://host:80/a@2x.svs"),
        ("x://host?mail=me@host&token=1", "x://host"),
        ("https://host/a.svs?token", "https://host/a.svs"),
        ("s3://bucket/tumour?/#2@40x.svs", "s3://bucket/tumour?/#2@40x.svs"),
        ("memory://a@2x.svs", "memory://a@2x.svs"),
        ("abfs://scans@account/a.svs?sig=a/b", "abfs://scans@account/a.svs"),
        ("tar://a@2x.svs::x://me:pass@host/a.tar", "tar://a@2x.svs::x://host/a.tar"),
        ("zip://a.svs::x://me:pass@host/a.zip?token=1", "zip://a.svs::x://host/a.zip"),
    ],
)
def test_how_urls_print(text, shown):
    assert repr(Url(text)) == shown


def test_a_forked_process_reads_it(client, tmp_path):
    path, pixels = noise(tmp_path / "a.tif", 1280)
    slide = client.open(client.put(path), chunks=(1280, 256))
    assert_array_equal(slide[0], pixels)

    def child():
        assert_array_equal(slide.read_region((0, 0), (9, 1280)), pixels[:, :9])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.slow
def test_workers_read_it(web, s3, bucket, options, tmp_path):
    path, pixels = noise(tmp_path / "a.tif")
    s3.put_file(str(path), url := f"{bucket}/a.tif")
    with ga.cluster(device="cpu", n_workers=1, threads_per_worker=2):
        for place, access in ((f"{web.url}/a.tif", None), (url, options)):
            slide = ga.open(place, device="cpu", chunks=256, storage_options=access)
            assert slide[0].sum().compute() == pixels.sum()
        with dask.config.set({"gpuarrays.remote.attempts": 2, "gpuarrays.remote.timeout": "2 s"}):
            corner = ga.open(f"{web.url}/a.tif", device="cpu")[0][:9, :9]
            web.always("silence")
            with pytest.raises(StorageError, match=r"worker .* stalled for 2 s \(attempt 2"):
                corner.compute()


@pytest.mark.parametrize("changed", [None, "a.mhd", "a.raw"])
def test_a_conversion_resumes_only_from_the_same_files(web, tmp_path, changed):
    pixels = files.picture(2048, 2048, 1)
    pixels.tofile(tmp_path / "a.raw")
    header = "NDims = 2\nDimSize = 2048 2048\nElementType = MET_UCHAR\nElementDataFile = a.raw\n"
    (tmp_path / "a.mhd").write_text(header)

    def convert(token):
        slide = ga.open(f"{web.url}/a.mhd?token={token}", device="cpu")
        ga.to_zarr(slide, tmp_path / "a.zarr", levels=1, shards="1 MiB")

    def expiry(request):
        """The token lasts until a shard is written."""
        written = any((tmp_path / "a.zarr.partial").glob("*/image/0/c/*/[0-9]"))
        return 403 if written and request.query == "token=old" else None

    web.fault = expiry
    small = {"scheduler": "synchronous", "gpuarrays.block-size.cpu": "1 MiB"}
    with dask.config.set(small), pytest.raises(StoragePermissionError):
        convert("old")
    if changed:
        os.utime(tmp_path / changed, ns=(1, 1))
        with pytest.raises(ResumeError):
            convert("new")
    else:
        convert("new")
        assert_array_equal(zarrs.read(tmp_path / "a.zarr")[1][0], pixels)


def test_jpeg_tiles_are_copied_from_a_url(place, tmp_path):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(place.open(place.put(path)), tmp_path / "a.zarr", codec="copy")
    assert_array_equal(ga.open(tmp_path / "a.zarr", device="cpu")[0], pixels.transpose(2, 0, 1))


def test_downloads_are_removed_at_exit(web, tmp_path):
    (tmp_path / "a").write_text("header")
    script = (
        "from gpuarrays.storage.location import files_round, key_of\n"
        f"folder = files_round(key_of('{web.url}/a'))\n"
        "print(path := folder.on_disk(folder.main), path.read_text())"
    )
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.startswith(str(scratch))
    assert output.endswith("/a header\n")
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("setting", [{"attempts": 0}, {"timeout": "soon"}, {"timeout": -1}])
def test_bad_settings(setting):
    with dask.config.set({"gpuarrays.remote": setting}), pytest.raises(ArgumentError, match="must"):
        ga.open("memory://bucket/a.svs")
