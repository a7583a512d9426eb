"""OME-Zarr in one zip file: its layout, other people's readers, and the rules of any output."""

import itertools
import json
import shutil
import subprocess
import sys
import tracemalloc
import warnings
import zipfile

import dask
import dask.array as da
import numpy as np
import pytest
import tensorstore
import tifffile
import zarr
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import ArgumentError, DestinationExistsError
from tests.support import files, zarrs

PIXELS = files.picture(150, 200)
PLANES = PIXELS.transpose(2, 0, 1)
NUCLEI = (PIXELS[..., 0] // 40).astype("u4")
OPTIONS = {"axes": "yxc", "mpp": (0.25, 0.5), "levels": 3, "labels": {"é": NUCLEI}, **zarrs.SMALL}
VERSIONS = pytest.mark.parametrize("version", ["0.5", "0.6"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.ozx"


def members(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return {name: archive.read(name) for name in archive.namelist()}


@VERSIONS
def test_it_holds_what_the_folder_would(reader, tmp_path, out, version):
    slide = reader.open(files.pyramid(tmp_path / "a.tif", [PIXELS], 0.25))
    for place in (out, tmp_path / "a.zarr"):
        ga.to_zarr(slide, place, format=version, **OPTIONS)
    assert members(out) == zarrs.contents(tmp_path / "a.zarr")
    assert_array_equal(reader.host(reader.open(out)[0]), PLANES)
    assert not list(tmp_path.glob("*.partial"))


@VERSIONS
def test_the_layout_is_that_of_rfc_9(tmp_path, out, version):
    with tifffile.TiffWriter(source := tmp_path / "a.ome.tif") as tiff:
        tiff.write(PLANES[0])
        tiff.write(PLANES[1])
    assert zarrs.convert(source, out, "--levels", 2, "--format", version).exit_code == 0
    with zipfile.ZipFile(out) as archive:
        infos, comment = archive.infolist(), json.loads(archive.comment)
    order = {"centralDirectory": {"jsonFirst": True}}
    assert comment == {"ome": {"version": version, "zipFile": order}}
    folders = ["", "0/", "1/", "OME/", "0/0/", "0/1/", "1/0/", "1/1/"]
    names = [info.filename for info in infos]
    assert names[:8] == [f"{folder}zarr.json" for folder in folders]
    assert not any(name.endswith("zarr.json") for name in names[8:])
    assert infos == sorted(infos, key=lambda info: info.header_offset)
    kinds = {(info.compress_type, info.extract_version, info.date_time) for info in infos}
    assert kinds == {(zipfile.ZIP_STORED, zipfile.ZIP64_VERSION, (1980, 1, 1, 0, 0, 0))}
    assert_array_equal(ga.open(out, series=1, device="cpu")[0], PLANES[1])


def test_zarr_python_and_tensorstore_read_it(out):
    ga.to_zarr(PIXELS, out, **OPTIONS)
    with zarr.storage.ZipStore(out) as store:
        group = zarr.open_group(store, mode="r")
        levels = [group[str(number)][...] for number in range(3)]
        assert_array_equal(group["labels/é/0"][0], NUCLEI)
    assert_array_equal(levels[0], PLANES)
    zarrs.check_means(levels)
    kvstore = {"driver": "zip", "base": f"file://{out}", "path": "0/"}
    array = tensorstore.open({"driver": "zarr3", "kvstore": kvstore}, read=True).result()
    assert_array_equal(array.read().result(), PLANES)


@VERSIONS
def test_ngff_zarr_reads_it(out, version):
    ngff_zarr = pytest.importorskip("ngff_zarr")
    ga.to_zarr(PIXELS, out, format=version, **OPTIONS)
    images = ngff_zarr.from_ngff_zarr(str(out)).images
    assert [(each.scale["x"], each.scale["y"]) for each in images] == [
        (0.25, 0.5),
        (0.5, 1),
        (1, 2),
    ]
    assert_array_equal(images[0].data, PLANES)
    zarrs.check_means([np.asarray(each.data) for each in images])


@pytest.mark.skipif(not shutil.which("unzip"), reason="it needs unzip")
def test_unzip_gives_a_folder_that_ome_zarr_py_reads(tmp_path, out):
    io, reader = (pytest.importorskip(f"ome_zarr.{name}") for name in ("io", "reader"))
    ga.to_zarr(PIXELS, out, **OPTIONS | {"labels": {}})
    subprocess.run(["unzip", "-q", out, "-d", tmp_path / "a.zarr"], check=True)
    with warnings.catch_warnings(action="ignore"):
        image = next(reader.Reader(io.parse_url(tmp_path / "a.zarr"))())
    assert len(image.data) == 3
    assert_array_equal(image.data[0], PLANES)


def test_copied_tiles(tmp_path, out):
    path, pixels = files.jpeg_tiff(tmp_path / "a.tif")
    ga.to_zarr(ga.open(path), out, codec="copy")
    assert_array_equal(ga.open(out, device="cpu")[0], pixels.transpose(2, 0, 1))


def test_in_a_bucket(s3, bucket, options, out):
    url = f"{bucket}/a.ozx"
    zarrs.interrupt(PIXELS, url, storage_options=options, **OPTIONS)
    assert not s3.exists(url)
    ga.to_zarr(PIXELS, url, storage_options=options, **OPTIONS)
    assert s3.find(bucket) == [url.removeprefix("s3://")]
    assert_array_equal(ga.open(url, device="cpu", storage_options=options)[0], PLANES)
    s3.get_file(url, str(out))
    ga.to_zarr(PIXELS, local := out.with_name("b.ozx"), **OPTIONS)
    assert members(out) == members(local)
    with pytest.raises(DestinationExistsError, match="overwrite=True"):
        ga.to_zarr(NUCLEI, url, storage_options=options)
    ga.to_zarr(NUCLEI, url, storage_options=options, overwrite=True)
    assert_array_equal(ga.open(url, device="cpu", storage_options=options)[0], NUCLEI)


def test_it_resumes(out, caplog):
    zarrs.interrupt(PIXELS, out, **OPTIONS)
    assert not out.exists()
    ga.to_zarr(PIXELS, out, **OPTIONS)
    assert "resuming with 6 of" in caplog.text
    ga.to_zarr(PIXELS, whole := out.with_name("b.ozx"), **OPTIONS)
    assert out.read_bytes() == whole.read_bytes()


@pytest.mark.slow
def test_a_kill_leaves_the_old_file_or_the_new(out):
    def watch(note):
        changes = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}
        sys.addaudithook(lambda event, _: event in changes and note())

    def convert():
        ga.to_zarr(NUCLEI + 1, out, overwrite=True)

    for step in itertools.count():
        ga.to_zarr(NUCLEI, out, overwrite=True)
        if not zarrs.killed(convert, watch, step):
            break
        found = ga.open(out, device="cpu")[0].compute()
        assert np.array_equal(found, NUCLEI) or np.array_equal(found, NUCLEI + 1)
        convert()
        assert_array_equal(ga.open(out, device="cpu")[0], NUCLEI + 1)
        assert list(out.parent.iterdir()) == [out]
    assert step > 8


def test_memory_does_not_grow_with_the_file(out):
    values = da.ones((4096, 32768), dtype="u1", chunks=1024)
    tracemalloc.start()
    try:
        with dask.config.set(scheduler="sync"):
            ga.to_zarr(values, out, codec="none", shards="1 MiB", levels=1)
        assert tracemalloc.get_traced_memory()[1] < out.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_only_zipped_zarr_is_replaced(tmp_path, out):
    ga.to_zarr(NUCLEI, folder := tmp_path / "a.zarr")
    others = [b"notes", zarrs.zipped(folder, out, top="project/a.zarr/").read_bytes()]
    for data in (*others, zarrs.zipped({"notes.txt": b"!"}, out).read_bytes()):
        out.write_bytes(data)
        with pytest.raises(DestinationExistsError, match="is not zipped Zarr, so it is left alone"):
            ga.to_zarr(NUCLEI, out, overwrite=True)
        assert out.read_bytes() == data
    with pytest.raises(DestinationExistsError, match="is left alone"):
        ga.to_zarr(NUCLEI, shutil.copytree(folder, tmp_path / "b.ozx"), overwrite=True)
    zarrs.zipped(folder, out, zipfile.ZIP_DEFLATED)
    with pytest.raises(DestinationExistsError, match="pass overwrite=True"):
        ga.to_zarr(NUCLEI + 1, out)
    ga.to_zarr(NUCLEI + 1, out, overwrite=True)
    assert_array_equal(ga.open(out, device="cpu")[0], NUCLEI + 1)


def test_the_source_is_never_replaced(out):
    ga.to_zarr(PIXELS, out, **OPTIONS)
    slide = ga.open(out)
    for image in (slide, slide.labels["é"], slide[0][0] + 1):
        with pytest.raises(DestinationExistsError, match="is being read"):
            ga.to_zarr(image, out, overwrite=True)


@pytest.mark.parametrize("version", ["0.4", "array"])
def test_other_formats_are_refused(out, version):
    with pytest.raises(ArgumentError, match=r"format must be one of '0\.5', '0\.6'"):
        ga.to_zarr(NUCLEI, out, format=version)
    assert not list(out.parent.iterdir())


def test_labels_cannot_be_added(out):
    for _ in ("absent", "present"):
        with pytest.raises(ArgumentError, match=r"nothing can be added .* labels="):
            ga.to_zarr(NUCLEI, out / "labels/nuclei")
        ga.to_zarr(NUCLEI, out, overwrite=True)
    with pytest.raises(ArgumentError, match="nothing can be added"):
        ga.to_zarr(NUCLEI, out.rename(out.with_suffix(".zip")) / "labels/nuclei")


def test_a_batch_skips_what_is_whole(tmp_path):
    for name in "abc":
        files.pyramid(tmp_path / f"{name}.tif", [PIXELS], 0.25)

    def convert():
        return zarrs.convert(tmp_path, f"{tmp_path}/", "--suffix", ".ozx")

    assert "3 converted, 0 skipped, 0 failed" in convert().stdout
    again = convert()
    assert "0 converted, 3 skipped, 0 failed" in again.stdout
    assert "no slide" not in again.stderr
    held = members(tmp_path / "b.ozx")
    del held["0/c/0/0/0"]
    zarrs.zipped(held, tmp_path / "b.ozx")
    again = convert()
    assert "0 converted, 2 skipped, 1 failed" in again.stdout
    assert "b.ozx is not whole" in again.stderr
