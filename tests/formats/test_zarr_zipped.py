"""A zipped store opens as its folder does, whoever zipped it, and a bad zip file is refused."""

import json
import pickle
import subprocess
import sys
import warnings
import zipfile
from zipfile import ZIP_DEFLATED, ZIP_STORED

import dask
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.errors import (
    CorruptTileError,
    CorruptTileWarning,
    FallbackError,
    FileChangedError,
    FormatError,
    GPUArraysError,
)
from tests.support import files, zarrs

PIXELS = files.picture(150, 200)
PLANES = PIXELS.transpose(2, 0, 1)
NUCLEI = (PIXELS[..., 0] // 40).astype("u4")
METHODS = pytest.mark.parametrize("method", [ZIP_STORED, ZIP_DEFLATED], ids=["stored", "deflated"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("zipped") / "a.zarr"
    ga.to_zarr(PIXELS, path, axes="yxc", mpp=0.25, levels=2, labels={"é": NUCLEI}, **zarrs.SMALL)
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.ozx"


def plain(path, values, **options):
    zarr.create_array(path, data=values, **{"chunks": (32, 32)} | options)
    return zarrs.contents(path)


def info(path):
    result = CliRunner().invoke(app, ["info", "--json", str(path)], catch_exceptions=False)
    return json.loads(result.stdout)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@METHODS
@pytest.mark.parametrize("top", ["", "./", "a.zarr/", "data\\a.zarr\\"])
def test_it_opens_as_the_folder_does(reader, folder, out, method, top, no_help_from_the_host):
    slide = pickle.loads(pickle.dumps(reader.open(zarrs.zipped(folder, out, method, top))))
    assert (slide.path, slide.mpp, len(slide)) == (str(out), (0.25, 0.25), 2)
    assert_array_equal(reader.host(slide[0]), PLANES)
    assert_array_equal(reader.host(slide[1]), zarrs.read(folder)[1][1])
    assert_array_equal(reader.host(slide.read_patches([(50, 9)], 70))[0], PLANES[:, 9:79, 50:120])
    assert_array_equal(reader.host(slide.labels["é"][0])[0], NUCLEI)
    assert slide.labels["é"].mpp == slide.mpp


def test_info_says_what_it_says_of_the_folder(folder, out):
    ours, theirs = info(zarrs.zipped(folder, out)), info(folder)
    for level in (*ours["levels"], *theirs["levels"]):
        assert "zarr-python" not in level.pop("route")
    assert ours == theirs | {"path": str(out)}


@METHODS
def test_photographs_the_profile_and_copied_tiles(reader, sample, tmp_path, out, method):
    source = reader.open(sample)
    ga.to_zarr(source, tmp_path / "a.zarr", codec="copy", associated=True, levels=1)
    slide = reader.open(zarrs.zipped(tmp_path / "a.zarr", out, method))
    assert list(slide.associated) == list(source.associated)
    for name, image in source.associated.items():
        assert_array_equal(reader.host(slide.associated[name]), reader.host(image))
    assert slide.icc_profile == source.icc_profile
    with dask.config.set({"gpuarrays.fallback.codec": "raise"}):
        region = reader.host(slide.read_region((500, 300), (300, 200)))
    expected = reader.host(source.read_region((500, 300), (300, 200)))
    assert_array_equal(region.transpose(1, 2, 0), expected)


def test_the_public_stores(public_data, tmp_path):
    stores = [path for path, _ in files.public_files(public_data, "ome-zarr")]
    assert stores
    for number, path in enumerate(stores):
        archive = zarrs.zipped(path, tmp_path / f"{number}.zarr.zip", top=f"{path.name}/")
        names = ga.open(path).series_names
        assert ga.open(archive).series_names == names
        ours, theirs = (ga.open(each, series=names[-1], device="cpu") for each in (archive, path))
        assert (ours.properties, ours.spacing) == (theirs.properties, theirs.spacing)
        assert list(ours.labels) == list(theirs.labels)
        assert_array_equal(ours[-1], theirs[-1], strict=True)


def test_a_plate_stays_a_plate(tmp_path, out):
    plate, names = tmp_path / "plate.zarr", ("A/1/0", "A/2/0")
    wells = [{"path": f"A/{n + 1}", "rowIndex": 0, "columnIndex": n} for n in range(2)]
    grid = {"rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}], "wells": wells}
    root = zarr.create_group(plate, attributes={"ome": {"plate": grid}})
    for number, name in enumerate(names):
        root.create_group(name[:-2], attributes={"ome": {"well": {"images": [{"path": "0"}]}}})
        ga.to_zarr(NUCLEI + number, plate / name, labels={"n": number < NUCLEI})
    assert zarrs.convert(zarrs.zipped(plate, tmp_path / "plate.zip"), out).exit_code == 0
    field = ga.open(out, series="A/2/0", device="cpu")
    assert field.series_names == ga.open(plate).series_names
    assert_array_equal(field[0], NUCLEI + 1)
    assert_array_equal(field.labels["n"][0], NUCLEI > 1)


@pytest.mark.parametrize("version", [2, 3])
def test_what_zarr_python_writes_twice_counts_as_last_written(tmp_path, version):
    path = tmp_path / "no suffix"
    with warnings.catch_warnings(action="ignore"), zarr.storage.ZipStore(path, mode="w") as store:
        options = {"chunks": (32, 32), "dtype": "u1", "zarr_format": version, "fill_value": 3}
        array = zarr.create_array(store, shape=(64, 96), **options)
        array[:, :64] = 1
        array[:40, :40] = 2
        array.attrs["stain"] = "DAPI"
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) > len({*archive.namelist()})
    slide = ga.open(path, device="cpu")
    assert_array_equal(slide[0], zarr.open_array(zarr.storage.ZipStore(path))[...])
    assert slide.properties["zarr.stain"] == "DAPI"


@pytest.mark.parametrize("version", ["0.5", "0.6"])
def test_what_ngff_zarr_writes(reader, out, version):
    ngff_zarr = pytest.importorskip("ngff_zarr")
    image = ngff_zarr.to_ngff_image(PLANES, dims=[*"cyx"], scale={"y": 0.5, "x": 0.25})
    image.axes_units = dict.fromkeys("yx", "micrometer")
    with warnings.catch_warnings(action="ignore"):
        pyramid = ngff_zarr.to_multiscales(image, [2], ngff_zarr.Methods.DASK_BIN_SHRINK, 64)
        ngff_zarr.to_ngff_zarr(str(out), pyramid, version=version)
    slide = reader.open(out)
    assert slide.mpp == (0.25, 0.5)
    for level, theirs in zip(slide, pyramid.images, strict=True):
        assert_array_equal(reader.host(level), theirs.data)


def test_what_macos_adds_is_ignored_and_other_files_are_named(folder, tmp_path, out):
    members = {f"a.zarr/{key}": data for key, data in zarrs.contents(folder).items()}
    members |= {"a.zarr/": b"", "__MACOSX/a.zarr/zarr.json": b"\0", ".DS_Store": b"\0"}
    members |= {"notes.txt": b"!", "a.zarr/tables/x": b"!"}
    zarrs.zipped({name.replace("é", "@@"): data for name, data in members.items()}, out)
    out.write_bytes(out.read_bytes().replace(b"labels/@@", "labels/é".encode()))
    assert_array_equal(ga.open(out, device="cpu").labels["é"][0][0], NUCLEI)
    result = zarrs.convert(out, tmp_path / "b.zarr")
    assert "left out: notes.txt in the store; tables in the store\n" in result.stderr


@METHODS
def test_codecs_that_only_zarr_python_has(tmp_path, out, method):
    options = {"zarr_format": 2, "compressors": {"id": "bz2"}}
    zarrs.zipped(plain(tmp_path / "a.zarr", NUCLEI, **options), out, method)
    assert_array_equal(ga.open(out, device="cpu")[0], NUCLEI)


@pytest.mark.parametrize("shards", [None, (512, 512)])
@pytest.mark.parametrize("zip64", [False, True])
def test_a_block_fetches_only_its_part(reader, tmp_path, out, web, shards, zip64):
    values = np.random.default_rng(0).integers(0, 256, (2048, 2048), "u1")
    members = plain(tmp_path / "a.zarr", values, chunks=(256, 256), shards=shards)
    zarrs.zipped(members, out, zip64=zip64)
    slide = reader.open(f"{web.url}/a.ozx")
    for most in (3, 1):  # The header and the table are read once.
        web.requests.clear()
        assert_array_equal(reader.host(slide[0][600:700, 600:700]), values[600:700, 600:700])
        spans = [r.headers["Range"].removeprefix("bytes=").split("-") for r in web.requests]
        assert len(spans) <= most
        assert sum(int(stop) - int(start) for start, stop in spans) < out.stat().st_size / 10


def test_the_directory_is_read_once_for_all_images(folder, out, monkeypatch):
    zarrs.zipped(folder, out)
    calls, real = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: calls.append(1) or real(file))
    slide = ga.open(out, device="cpu", chunks=64)
    dask.compute(slide[0], ga.open(out, device="cpu").labels["é"][1])
    assert len(calls) == 1


def test_another_process_reads_it_under_the_same_name(folder, out):
    level = ga.open(zarrs.zipped(folder, out), device="cpu").labels["é"][0]
    script = (
        "import pickle, sys, gpuarrays as ga; sent = pickle.load(sys.stdin.buffer).sum().compute();"
        "print(sent, ga.open(sys.argv[1], device='cpu').labels['é'][0].name)"
    )
    command = [sys.executable, "-c", script, out]
    printed = subprocess.check_output(command, input=pickle.dumps(level)).decode()
    assert printed.split() == [str(NUCLEI.sum()), level.name]


@METHODS
def test_a_change_is_noticed(reader, folder, out, method):
    slide = reader.open(zarrs.zipped(folder, out, method))
    reader.host(slide[0])
    zarrs.zipped(folder, out, method, "moved/")
    for level in slide:
        with pytest.raises(FileChangedError):
            level.compute()
    assert reader.open(out)[0].name != slide[0].name


def test_a_conversion_from_it_resumes(folder, tmp_path, out):
    zarrs.interrupt(ga.open(zarrs.zipped(folder, out)), tmp_path / "b.zarr", **zarrs.SMALL)
    result = zarrs.convert(out, tmp_path / "b.zarr", "--chunks", 32, "--shards", "16 KiB")
    assert "resuming with 6 of" in result.stderr
    assert_array_equal(zarrs.read(tmp_path / "b.zarr")[1][0], PLANES)
    assert_array_equal(zarrs.read(tmp_path / "b.zarr/labels/é")[1][0][0], NUCLEI)


def test_a_batch_finds_them_by_content(folder, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name in ("a.ozx", "b.ome.zarr.zip", "c.dat"):
        zarrs.zipped(folder, scans / name)
    zarrs.zipped({"notes.txt": b"!"}, scans / "d.zip")
    result = zarrs.convert(scans, tmp_path / "out")
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["a.ome.zarr", "b.ome.zarr", "c.dat.ome.zarr"]
    assert result.stderr.endswith(f"no slide that was read: {scans / 'd.zip'}\n")
    assert "3 skipped" in zarrs.convert(scans, tmp_path / "out").stdout


def test_xarray_opens_it(folder, out):
    xarray = pytest.importorskip("xarray")
    from gpuarrays.interop.xarray_backend import Backend

    image = xarray.open_dataarray(zarrs.zipped(folder, out), engine=Backend, device="cpu")
    assert_array_equal(image, PLANES)


def test_deflated_chunks_cannot_go_straight_to_the_gpu(kernels, folder, out):
    slide = kernels.open(zarrs.zipped(folder, out, ZIP_DEFLATED))
    with (
        dask.config.set({"gpuarrays.fallback.transport": "raise"}),
        pytest.raises(FallbackError, match="the zip file has deflated its chunks"),
    ):
        slide[0].compute()


def test_other_zip_files_are_refused(folder, tmp_path, out):
    np.savez(arrays := tmp_path / "a.npz", a=NUCLEI)
    with pytest.raises(FormatError, match=r"not in a format .* it starts with b'PK"):
        ga.open(arrays)
    with pytest.raises(FormatError, match="a zip file with no Zarr store in it"):
        ga.open(zarrs.zipped({"notes.txt": b"!"}, out))
    with pytest.raises(FormatError, match="several Zarr stores, such as a/ and b/"):
        ga.open(zarrs.zipped({"a/zarr.json": b"{}", "b/zarr.json": b"{}"}, out))
    with pytest.raises(FormatError, match="uses more than deflate"):
        ga.open(zarrs.zipped(folder, out, zipfile.ZIP_BZIP2))
    overwrite(out, zarrs.zipped(folder, out).read_bytes().rindex(b"PK\1\2") + 8, b"\1")
    with pytest.raises(FormatError, match="is an encrypted zip file"):
        ga.open(out)


def test_raw_values_may_start_as_a_zip_file_does(tmp_path):
    (path := tmp_path / "a.raw").write_bytes(b"PK\3\4" * 4)
    assert ga.from_raw(path, (4, 4), "u1", device="cpu").compute().tobytes() == path.read_bytes()


@pytest.mark.parametrize("keep", [4, 100, 20_000, -100, -1])
def test_a_cut_file_is_refused(folder, out, web, keep):
    out.write_bytes(zarrs.zipped(folder, out).read_bytes()[:keep])
    for place in (out, f"{web.url}/a.ozx"):
        with pytest.raises(FormatError, match="a zip file that is cut short or damaged"):
            ga.open(place)


def test_damaged_metadata_names_its_zip_file(tmp_path, out):
    members = plain(tmp_path / "a.zarr", PLANES[0])
    with zipfile.ZipFile(zarrs.zipped(members, out, ZIP_STORED)) as archive:
        overwrite(out, archive.getinfo("zarr.json").header_offset + 80, b"\xff")
    with pytest.raises(CorruptTileError, match=f"{out.name}: zarr.json is damaged"):
        ga.open(out)


@pytest.mark.parametrize("shards", [None, (64, 64)])
@pytest.mark.parametrize(("method", "skip"), [(ZIP_STORED, 0), (ZIP_DEFLATED, 80)])
def test_a_damaged_member_can_be_filled(reader, tmp_path, out, method, skip, shards):
    values = PLANES[0, :64, :128]
    members = plain(tmp_path / "a.zarr", values, compressors=None, shards=shards)
    with zipfile.ZipFile(zarrs.zipped(members, out, method, zip64=True)) as archive:
        overwrite(out, archive.getinfo("c/0/1").header_offset + skip, b"\xff" * 4)
    with pytest.raises(CorruptTileError, match="c/0/1 is damaged in the zip file"):
        reader.open(out)[0].compute()
    expected, edge = values.copy(), 64 if shards else 32
    expected[:edge, edge : 2 * edge] = 0
    with pytest.warns(CorruptTileWarning):
        assert_array_equal(reader.host(reader.open(out, on_error="fill")[0]), expected)


def test_a_shard_of_ours_that_was_left_out_is_missed(folder, out):
    members = zarrs.contents(folder)
    del members["0/c/0/0/0"]
    with pytest.raises(CorruptTileError, match="is missing, though gpuarrays wrote it"):
        ga.open(zarrs.zipped(members, out))[0].compute()


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("c/0/0", {}),
        ("c/0/0", {"shards": (64, 64)}),
        ("0.0", {"zarr_format": 2, "compressors": {"id": "bz2"}}),
        ("zarr.json", {}),
    ],
)
def test_a_member_that_is_far_too_large_is_not_inflated(tmp_path, out, monkeypatch, key, options):
    monkeypatch.setattr("gpuarrays.storage.archive._LARGE", 1 << 20)
    members = plain(tmp_path / "a.zarr", NUCLEI, **options) | {key: bytes(2 << 20)}
    zarrs.zipped(members, out, ZIP_DEFLATED)
    with pytest.raises(CorruptTileError, match=r"too many for one chunk|would inflate to 2097152"):
        ga.open(out, device="cpu")[0].compute()


@METHODS
def test_any_damage_gives_our_error_or_the_right_pixels(tmp_path, method):
    """Our chunks have checksums, and none of them may be absent."""
    values, rng = PLANES[0, :40, :40], np.random.default_rng(0)
    ga.to_zarr(values, tmp_path / "a.zarr", **zarrs.SMALL)
    sound = zarrs.zipped(tmp_path / "a.zarr", tmp_path / "a.zip", method, zip64=True).read_bytes()
    refused = 0
    for number in range(150):
        data = bytearray(sound)
        first = sound.index(b"PK\1\2") if number % 2 else 0
        data[rng.integers(first, len(data))] ^= 1 << rng.integers(8)
        (path := tmp_path / f"{number}.ozx").write_bytes(data)
        try:
            assert_array_equal(ga.open(path, device="cpu")[0], values)
        except GPUArraysError:
            refused += 1
    assert 30 < refused < 150
