"""What a conversion keeps of its source, what it leaves out, and that it says so."""

import numpy as np
import pytest
import tifffile
import zarr

import gpuarrays as ga
from tests.support import dicoms, files, zarrs
from tests.support.zarrs import convert

SECRET = "Doe^Jane"
PIXELS = files.picture(64, 64)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def left_out(*arguments):
    result = convert(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stderr.partition("left out: ")[2].strip()


def svs(folder):
    fields = {"AppMag": 20, "MPP": 0.5} | dict.fromkeys(("Barcode", "User", "Left", "New"), SECRET)
    text = "|".join(["Aperio Image Library\n", *(f"{k} = {v}" for k, v in fields.items())])
    path, _ = files.jpeg_tiff(folder / "a.svs", tags={270: text, 315: SECRET})
    lost = ["aperio.Barcode", "aperio.User", "aperio.Left", "aperio.New", "tiff.Artist"]
    return path, lost, ["aperio.AppMag", "aperio.MPP"]


def ome_tiff(folder):
    about = {"Name": SECRET, "Description": SECRET, "PhysicalSizeX": 2}
    tifffile.imwrite(path := folder / "a.ome.tif", PIXELS, metadata=about)
    return path, ["the image's name", "ome.Description"], ["ome.PhysicalSizeX"]


def metaimage(folder):
    header = f"NDims = 2\nPatientName = {SECRET}\nDimSize = 2 2\nElementType = MET_UCHAR\n"
    (path := folder / "a.mha").write_text(f"{header}ElementDataFile = LOCAL\nabcd")
    return path, ["metaimage.PatientName"], ["metaimage.DimSize"]


def nrrd(folder):
    header = f"NRRD0004\ntype: uchar\ndimension: 2\nsizes: 2 2\nencoding: raw\ncontent: {SECRET}\n"
    (path := folder / "a.nrrd").write_text(f"{header}PatientName:={SECRET}\n\nabcd")
    return path, ["nrrd.PatientName", "nrrd.content"], ["nrrd.sizes"]


def dicom(folder):
    dicoms.write(path := folder / "a.dcm", PIXELS, PatientName=SECRET)
    return path, ["dicom.PatientName"], []


def store(folder):
    ga.to_zarr(PIXELS, path := folder / "a.zarr", axes="yxc", labels={"a": PIXELS[..., 0] > 9})
    zarr.open_group(path / "labels/a").attrs["drawn by"] = SECRET
    ome = (group := zarr.open_group(path)).attrs["ome"]
    ome["omero"]["name"] = ome["multiscales"][0]["name"] = SECRET
    group.attrs.update(ome=ome, case=SECRET)
    return path, ["the image's name", "zarr.omero.name", "zarr.case", "zarr.drawn by"], []


@pytest.mark.parametrize("make", [svs, ome_tiff, metaimage, nrrd, dicom, store])
def test_only_technical_fields_are_kept_unless_all_are_asked_for(tmp_path, out, caplog, make):
    path, lost, kept = make(tmp_path)
    slide = ga.open(path)
    ga.to_zarr(slide, tmp_path / "b.zarr", format="0.4")
    for said in (left_out(path, out), caplog.text):
        assert [name for name in lost if name not in said] == []
        assert SECRET not in said
    for written in (out, tmp_path / "b.zarr"):
        assert SECRET.encode() not in b"".join(zarrs.contents(written).values())
        assert ga.open(written).properties.items() >= {(k, slide.properties[k]) for k in kept}
    assert "patient" not in left_out(path, out, "--properties", "--overwrite")
    assert ga.open(out).properties == slide.properties


def test_a_real_slide(public_data, out):
    said = left_out(public_data / "slides/svs/CMU-1-Small-Region.svs", out)
    for name in ("label", "macro", "thumbnail", "aperio.Filename", "aperio.User", "aperio.Date"):
        assert name in said
    assert b"CMU-1" not in (out / "zarr.json").read_bytes()
    assert ga.open(out).properties["aperio.StripeWidth"] == "2040"


def test_nothing_is_said_where_nothing_is_lost(tmp_path, out, caplog):
    ga.to_zarr(PIXELS, tmp_path / "a.zarr", axes="yxc", labels={"a": PIXELS[..., 0] > 9})
    ga.to_zarr(ga.open(files.pyramid(tmp_path / "a.tif", [PIXELS], 0.5)), tmp_path / "b.zarr")
    assert (left_out(tmp_path / "a.zarr", out), caplog.text) == ("", "")


def test_the_rest_of_a_store_is_named(tmp_path, out, web):
    ga.to_zarr(PIXELS, path := tmp_path / "a.zarr", axes="yxc", labels={"a": PIXELS[..., 0] > 9})
    zarr.create_array(path / "tables/cells", data=np.ones(3))
    (path / "labels/a/notes.csv").write_text("")
    for source in (path, f"{web.url}/a.zarr"):
        said = left_out(source, out, "--overwrite")
        assert said == "tables in the store; labels/a/notes.csv in the store"
    assert "label images: a" in left_out(path, out, "--overwrite", "--no-labels")
    said = left_out(path, out, "--overwrite", "--format", "array")
    assert "label images: a" in said
    assert "colours and windows" in said


def test_a_skipped_slide_still_names_what_its_output_lacks(tmp_path):
    (folder := tmp_path / "in").mkdir()
    svs(folder)
    assert left_out(folder, tmp_path / "out") == left_out(folder, tmp_path / "out") != ""


def test_rendering_settings_are_kept(tmp_path, out):
    ga.to_zarr(np.ones((2, 9, 8, 8), "u2"), path := tmp_path / "a.zarr", axes="czyx")
    ome = (group := zarr.open_group(path)).attrs["ome"]
    window = {"min": 5, "max": 4095, "start": 10, "end": 900}
    ome["omero"]["channels"][1] |= {"inverted": True, "active": False, "window": window}
    ome["omero"]["rdefs"] = {"defaultZ": 4, "defaultT": 0, "model": "greyscale"}
    group.attrs["ome"] = ome
    assert left_out(path, out) == ""
    assert zarrs.read(out)[0]["omero"] == ome["omero"]


def test_imagejs_colours_and_ranges_are_kept(tmp_path, out):
    ramp, dark = np.arange(256, dtype="u1"), np.zeros(256, "u1")
    luts = [np.stack([dark, ramp, ramp]), np.stack([ramp, dark, dark])]
    about = {"axes": "CYX", "mode": "composite", "LUTs": luts, "Ranges": (1.0, 50.0, 2.0, 70.0)}
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2, 9, 9), "u2"), imagej=True, metadata=about)
    left_out(tmp_path / "a.tif", out)
    channels = zarrs.read(out)[0]["omero"]["channels"]
    found = [(each["color"], each["window"]["start"], each["window"]["end"]) for each in channels]
    assert found == [("00FFFF", 1, 50), ("FF0000", 2, 70)]


def test_a_palette_and_an_unknown_axis_are_named(tmp_path, out):
    palette = np.random.default_rng(0).integers(0, 2**16, (3, 256), "u2")
    tifffile.imwrite(tmp_path / "a.tif", np.ones((5, 9, 9), "u1"), colormap=palette, metadata=None)
    said = left_out(tmp_path / "a.tif", out)
    assert "palette" in said
    assert "axis q, which is written as z" in said


def test_a_batch_lists_the_files_that_it_passes_over(tmp_path):
    (folder := tmp_path / "in/more").mkdir(parents=True)
    (folder / "a.mhd").write_text(
        "NDims = 2\nDimSize = 2 2\nElementType = MET_UCHAR\nElementDataFile = a.raw\n"
    )
    for name in ("a.raw", "b.nd2", ".hidden", "../notes.txt"):
        (folder / name).write_text("abcd")
    for _ in range(2):
        said = convert(folder.parent, folder.parent / "out").stderr.splitlines()[-1]
        assert said.endswith(f"was read: {folder.parent}/notes.txt, {folder}/b.nd2")


def test_odd_corners_of_a_store_are_named(tmp_path, out):
    ga.to_zarr(PIXELS, path := tmp_path / "a.zarr", axes="yxc", labels={"a": PIXELS[..., 0] > 9})
    zarr.open_array(path / "0").attrs["note"] = zarr.open_group(path / "labels").attrs["by"] = "me"
    ome = (group := zarr.open_group(path)).attrs["ome"]
    ome["omero"]["channels"].pop()
    ome["multiscales"][0]["datasets"][0]["coordinateTransformations"] = [
        {"type": "scale", "scale": [1, -0.5, 0.5]},
        {"type": "translation", "translation": [0, 30, 40]},
    ]
    group.attrs["ome"] = ome
    said = left_out(path, out)
    for phrase in ("zarr.0.note", "zarr.labels.by", "list of channels", "--format 0.6 keeps"):
        assert phrase in said
    scale, moved = zarrs.read(out)[0]["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], moved["translation"]) == ([1, 0.5, 0.5], [0, 0, 0])
    zarr.create_array(plain := tmp_path / "b.zarr", data=PIXELS)
    (plain / "notes.txt").touch()
    assert left_out(plain, out, "--overwrite") == "notes.txt in the store"


def test_odd_corners_of_a_tiff_are_named(tmp_path, out):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for text in ("DAPI", "GFP"):
            position = [(286, "2I", 1, (5, 1))]
            tiff.write(PIXELS, description=text, metadata=None, extratags=position)
    assert "position on the stage or the page; the text of each" in left_out(
        tmp_path / "a.tif", out
    )
    with tifffile.TiffWriter(tmp_path / "b.ome.tif") as tiff:
        tiff.write(PIXELS, subifds=1)
        tiff.write(~PIXELS)
    assert "SubIFDs" in left_out(tmp_path / "b.ome.tif", out, "--overwrite")


def test_indices_and_labels_stay_discrete(tmp_path, out):
    values = np.random.default_rng(0).choice([0, 8], (40, 40)).astype("u1")
    palette = np.random.default_rng(0).integers(0, 2**16, (3, 256), "u2")
    tifffile.imwrite(tmp_path / "a.tif", values, colormap=palette)
    ga.to_zarr(ga.open(tmp_path / "a.tif"), out, levels=2, mpp=1)
    assert np.unique(zarrs.read(out)[1][1]).tolist() == [0, 8]
    ga.to_zarr(ga.open(out), tmp_path / "b.zarr", format="array")
    patches = ga.open(tmp_path / "b.zarr", device="cpu").read_patches([(0, 0)], 9, mpp=3)
    assert np.unique(patches).tolist() == [0, 8]
