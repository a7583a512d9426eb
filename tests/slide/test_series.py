"""Files of several images: choosing one, listing them, and converting them all."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.errors import ArgumentError, FormatError
from tests.support import files, omes, zarrs
from tests.support.zarrs import convert, read

IMAGES = {
    "Doe, left": omes.planes(2, seed=1),
    "<b>right</b>": omes.planes(3, dtype="f4", seed=2),
    "mask": omes.planes(1, dtype="u4", seed=3)[0],
}
FIELDS = {path: omes.planes(2, seed=n) for n, path in enumerate(["A/1/0", "B/2/0", "B/2/1"])}


@pytest.fixture
def several(tmp_path):
    """The label's photograph comes first in the file."""
    with tifffile.TiffWriter(path := tmp_path / "several.ome.tif") as tiff:
        tiff.write(files.picture(20, 30), metadata={"Name": "label image"})
        for name, pixels in IMAGES.items():
            about = {"Name": name, "axes": "CYX"[-pixels.ndim :], "PhysicalSizeX": 2.0}
            tiff.write(pixels, photometric="minisblack", metadata=about | {"PhysicalSizeY": 2.0})
    return path


def group(path, **ome):
    return zarr.create_group(path, attributes={"ome": {"version": "0.5", **ome}})


@pytest.fixture
def plate(tmp_path):
    wells = [{"path": "A/1"}, {"path": "B/2"}]
    rows, columns = ([{"name": name} for name in names] for names in ("ABC", "12"))
    about = {"name": "Barcode 42", "rows": rows, "columns": columns, "wells": wells}
    group(path := tmp_path / "plate.zarr", plate=about)
    group(path / "A/1", well={"images": [{"path": "0", "acquisition": 0}]})
    group(path / "B/2", well={"images": [{"path": f"{n}", "acquisition": n} for n in (0, 1)]})
    for name, pixels in FIELDS.items():
        ga.to_zarr(pixels, path / name, axes="cyx")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def info(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_series_is_chosen_by_its_name_or_its_number(device, several, plate):
    for path, images in ((several, IMAGES), (plate, FIELDS)):
        assert device.open(path).series_names == tuple(images)
        assert device.open(path)[0].name == device.open(path, series=0)[0].name
        for number, (name, pixels) in enumerate(images.items()):
            for series in (name, number, np.int64(number)):
                assert_array_equal(device.host(device.open(path, series=series)[0]), pixels)
        with pytest.raises(
            ArgumentError, match=f"no series 'C/1/0'; it has {next(iter(images))!r}"
        ):
            device.open(path, series="C/1/0")


def test_info_and_the_display_list_the_series(several, plate):
    found = json.loads(info(several, "--json", "--series", "mask"))
    assert (found["series"], found["series_names"], found["dtype"]) == (2, [*IMAGES], "uint32")
    assert "['A/1/0', 'B/2/0', 'B/2/1']" in info(plate, "--series", 1)
    page = ga.open(several, series="mask")._repr_html_()
    assert "&lt;b&gt;right&lt;/b&gt;</code>, <code>mask</code>; this is <code>mask" in page
    assert "B/2/1" in ga.open(plate)._repr_html_()


def test_info_and_the_display_give_an_orientation(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", files.picture(9, 9), extratags=[(274, "H", 1, 6)])
    for text in (info(tmp_path / "a.tif"), ga.open(tmp_path / "a.tif")._repr_html_()):
        assert "6: row 0 is the right and column 0 the top" in text


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_every_series_is_converted(device, several, out, public_data, format):
    result = convert(several, out, "--format", format, "--device", device.device, "--levels", 2)
    assert (result.exit_code, "(3 images)" in result.stdout) == (0, True)
    assert "photographs, which --associated keeps: label" in result.stderr
    root = zarr.open_group(out, mode="r")
    assert zarrs.ome_of(root)["bioformats2raw.layout"] == 3
    assert zarrs.ome_of(root["OME"])["series"] == [*"012"]
    assert sorted(root.group_keys()) == [*"012", "OME"]
    assert b"Doe" not in b"".join(zarrs.contents(out).values())
    described = tifffile.xml2dict((out / "OME/METADATA.ome.xml").read_text())["OME"]["Image"]
    assert [each["Pixels"]["Type"] for each in described] == ["uint16", "float", "uint32"]
    io, reading = map(pytest.importorskip, ("ome_zarr.io", "ome_zarr.reader"))
    for number, pixels in enumerate(IMAGES.values()):
        (node,) = reading.Reader(io.parse_url(out / str(number)))()
        assert_array_equal(node.data[0], pixels)
        assert ga.open(out, series=number).mpp == (2, 2)
        ome, _ = read(out / str(number))
        assert (
            ome["omero"]["channels"][0]["window"]["end"]
            == pixels.reshape(-1, *pixels.shape[-2:])[0].max()
        )
        assert ome["multiscales"][0]["type"] == ("mode" if pixels.dtype == "u4" else "mean")
        zarrs.validate(public_data, out / str(number), "image")
    zarrs.validate(public_data, out, "bf2raw")
    zarrs.validate(public_data, out / "OME", "ome")


def test_names_are_kept_on_request_and_survive_another_conversion(several, out, tmp_path):
    assert convert(several, out, "--properties").exit_code == 0
    assert convert(out, tmp_path / "again.zarr", "--properties").stderr.count("left out") == 0
    for path in (out, tmp_path / "again.zarr"):
        assert ga.open(path).series_names == tuple(IMAGES)
        assert_array_equal(ga.open(path, series="mask", device="cpu")[0], IMAGES["mask"])


def test_one_series_is_written_alone_and_the_others_are_named(several, out, tmp_path, caplog):
    assert "the file's other series" in convert(several, out, "--series", "mask").stderr
    assert_array_equal(read(out)[1][0], IMAGES["mask"])
    ga.to_zarr(ga.open(several), tmp_path / "b.zarr")
    assert "the file's other series" in caplog.text
    result = convert(several, tmp_path / "c.zarr", "--format", "array")
    assert (result.exit_code, "holds 3 images" in result.stderr) == (1, True)


@pytest.mark.parametrize("format", ["0.5", "0.4"])
def test_a_plate_stays_a_plate(plate, out, public_data, format):
    ga.to_zarr(FIELDS["A/1/0"][0] > 99, plate / "A/1/0/labels/cells")
    result = convert(plate, out, "--format", format)
    assert (result.exit_code, result.stderr.splitlines()[-1][-15:]) == (0, "zarr.plate.name")
    assert ga.open(out).series_names == ("A/1/0", "A/1/0/labels/cells", "B/2/0", "B/2/1")
    for name, pixels in FIELDS.items():
        assert_array_equal(read(out / name)[1][0], pixels)
    assert_array_equal(read(out / "A/1/0/labels/cells")[1][0][0], FIELDS["A/1/0"][0] > 99)
    well = zarrs.ome_of(zarr.open_group(out / "B/2"))["well"]
    assert [field["acquisition"] for field in well["images"]] == [0, 1]
    zarrs.validate(public_data, out, "plate")
    zarrs.validate(public_data, out / "B/2", "well")
    io, reading = map(pytest.importorskip, ("ome_zarr.io", "ome_zarr.reader"))
    stitched, blank = next(reading.Reader(io.parse_url(out))()).data[0], 0 * FIELDS["A/1/0"]
    expected = np.block([[FIELDS["A/1/0"], blank], [blank, FIELDS["B/2/0"]], [blank, blank]])
    assert_array_equal(stitched, expected)


def test_an_ome_tiff_plate_becomes_a_plate(tmp_path, out):
    def well(row, column, *numbers):
        samples = (omes.element("WellSample", f'<ImageRef ID="I{n}"/>', Index=n) for n in numbers)
        return omes.element("Well", "".join(samples), Row=row, Column=column)

    about = omes.element("Plate", well(0, 0, 0) + well(1, 1, 1, 2), Rows=2, Columns=3)
    entries = (omes.entry(IFD=2 * n, PlaneCount=2) for n in range(3))
    images = (omes.image(entry, ID=f"I{n}", SizeC=2) for n, entry in enumerate(entries))
    pages = np.concatenate([*FIELDS.values()])
    omes.write(tmp_path / "a.ome.tif", omes.document(about, *images), pages)
    assert convert(tmp_path / "a.ome.tif", out).exit_code == 0
    assert len(zarrs.ome_of(zarr.open_group(out))["plate"]["columns"]) == 3
    for name, pixels in FIELDS.items():
        assert_array_equal(ga.open(out, series=name, device="cpu")[0], pixels)


def test_a_missing_field_is_named_and_one_of_ours_is_an_error(plate, out, tmp_path):
    assert convert(plate, out).exit_code == 0
    for store in (plate, out):
        shutil.rmtree(store / "B/2/0")
    result = convert(plate, tmp_path / "b.zarr")
    assert "B/2/0, which the store lists and does not hold" in result.stderr
    assert convert(out, tmp_path / "c.zarr").exit_code == 1
    with pytest.raises(FormatError, match="has lost B/2/0"):
        ga.open(out, series=1)
    assert_array_equal(ga.open(out, series="B/2/1", device="cpu")[0], FIELDS["B/2/1"])


@pytest.mark.parametrize("count", [1, 2])
def test_photographs_in_a_bioformats2raw_layout_are_left_out(tmp_path, out, count):
    group(source := tmp_path / "a.zarr", **{"bioformats2raw.layout": 3})
    names = [*["scan"] * count, "label image", "a.svs [macro image]"]
    for number in range(len(names)):
        ga.to_zarr(np.full((9, 9), number, "u1"), source / str(number))
        image = zarr.open_group(source / str(number))
        del (ome := image.attrs["ome"])["multiscales"][0]["name"]
        image.attrs["ome"] = ome
    (source / "OME").mkdir()
    xml = omes.document(*(omes.image(name=name) for name in names))
    (source / "OME/METADATA.ome.xml").write_text(xml)
    result = convert(source, out)
    assert "OME in the store" in result.stderr
    assert "keeps: label image, a.svs [macro image]" in result.stderr
    assert len(ga.open(out).series_names) == count
    assert (out / "OME").exists() == (count > 1)
    convert(source, out, "--associated", "--overwrite")
    assert ga.open(out).series_names[count:] == tuple(names[count:])


def test_a_file_for_each_position_is_converted_once_and_opens_at_its_own(tmp_path, out):
    (folder := tmp_path / "in").mkdir()
    pixels, paths = omes.planes(3), [folder / f"P{n}.ome.tif" for n in range(3)]
    images = [omes.image(omes.entry(path.stem, path.name)) for path in paths]
    for path, plane in zip(paths, pixels, strict=True):
        omes.write(path, omes.document(*images, uuid=path.stem), [plane])
    assert convert(paths[2], out).exit_code == 0
    assert_array_equal(ga.open(out, device="cpu")[0], pixels[2])
    assert_array_equal([read(out / str(n))[1][0] for n in range(3)], pixels)
    assert "1 converted, 0 skipped" in convert(folder, tmp_path / "all").stdout
    assert "0 converted, 1 skipped" in convert(*paths, tmp_path / "all").stdout


def test_several_series_resume_and_reach_a_bucket_whole(several, bucket, options, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["client_kwargs"]["endpoint_url"])
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setattr("gpuarrays.writing.conversion._IMAGES_AT_ONCE", 2)
    with zarrs.stopping_after(2):
        assert convert(several, f"{bucket}/a.zarr").exit_code == 1
    assert not zarrs.opens(f"{bucket}/a.zarr/0", storage_options=options)
    assert "2 of 3 shards reused" in convert(several, f"{bucket}/a.zarr").stderr
    for number, pixels in enumerate(IMAGES.values()):
        assert_array_equal(ga.open(f"{bucket}/a.zarr", series=number, device="cpu")[0], pixels)


@pytest.mark.parametrize("names", [("Series 2", "Series 3"), ("Barcode", "SlidePreview")])
def test_photographs_under_other_names_are_left_out(tmp_path, out, names):
    shapes = (1024, 1100, 3), (90, 100, 3), (60, 170, 3)
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        tiff.write(np.ones(shapes[0], "u1"), metadata={"Name": "Series 1", "PhysicalSizeX": 0.5})
        for name, shape in zip(names, shapes[1:], strict=True):
            tiff.write(np.ones(shape, "u1"), metadata={"Name": name})
    group(store := tmp_path / "a.zarr", **{"bioformats2raw.layout": 3})
    for n in range(3):
        ga.to_zarr(ga.open(path, series=n), store / str(n), properties=True)
    for source in (path, store):
        assert "photographs" in convert(source, out, "--overwrite").stderr
        assert read(out)[1][0].shape == (3, 1024, 1100)
    assert sorted(ga.open(path).associated) == ["label", "macro"]


@pytest.mark.parametrize(("shape", "dtype"), [((4, 90, 90), "u2"), ((1, 90, 90), "u1")])
def test_a_scan_that_is_called_overview_is_converted(tmp_path, out, shape, dtype):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        for name, step in (("Overview", 1), ("Detail", 3)):
            about = {"Name": name, "axes": "CYX", "PhysicalSizeX": 0.6 / step}
            tiff.write(np.ones(shape, dtype)[:, ::step], photometric="minisblack", metadata=about)
    convert(path, out, "--properties")
    convert(out, tmp_path / "again.zarr")
    assert len(ga.open(tmp_path / "again.zarr").series_names) == 2
