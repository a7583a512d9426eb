"""ome-zarr-py and ngff-zarr read what we write, and we read the OME-Zarr 0.6 that they write.

ome-zarr-py knows 0.6 from its release 0.21, which needs Python 3.12.
"""

import json

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import gpuarrays as ga
from gpuarrays.cli import app
from gpuarrays.codecs import register_with_zarr
from gpuarrays.slide.slide import pyramid_of

OUTPUTS = [
    *(("0.4", codec) for codec in (None, "zlib", "zstd", "gzip", "none")),
    *((format, codec) for format in ("0.5", "0.6") for codec in (None, "gzip", "none")),
]
PIXELS = np.random.default_rng(5).integers(0, 4000, (2, 3, 72, 100), "u2")
MASK = (PIXELS[0] // 1000).astype("u4")
MICRONS = dict.fromkeys("zyx", "micrometer")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.zarr"


@pytest.fixture
def ngff_zarr():
    return pytest.importorskip("ngff_zarr")


@pytest.fixture
def ome_zarr():
    if not hasattr(module := pytest.importorskip("ome_zarr"), "OMEZarrScene"):
        pytest.skip("OME-Zarr 0.6 needs ome-zarr-py 0.21")
    return module


def by_ngff_zarr(path, format):
    images = pytest.importorskip("ngff_zarr").from_ome_zarr(path, validate=True).images
    return [(each.data, each.scale, each.axes_units) for each in images]


def by_ome_zarr_py(path, format):
    if hasattr(module := pytest.importorskip("ome_zarr"), "OMEZarrScene"):
        images = module.OMEZarrMultiscale.from_ome_zarr(str(path)).images
        return [(each.data, each.scale, each.axes_units) for each in images]
    if format == "0.6":
        pytest.skip("OME-Zarr 0.6 needs ome-zarr-py 0.21")
    io, reading = map(pytest.importorskip, ("ome_zarr.io", "ome_zarr.reader"))
    node = reading.Node(io.parse_url(path), [])
    units = {axis["name"]: axis.get("unit") for axis in node.metadata["axes"]}
    scales = (each[0]["scale"] for each in node.metadata["coordinateTransformations"])
    pairs = zip(node.data, scales, strict=True)
    return [(data, dict(zip(units, scale, strict=True)), units) for data, scale in pairs]


READERS = pytest.mark.parametrize("read", [by_ngff_zarr, by_ome_zarr_py])


def means(fine):
    return np.rint(fine.reshape(*fine.shape[:-2], -1, 2, fine.shape[-1] // 2, 2).mean((-3, -1)))


def check(levels, pixels, steps, halve=means):
    assert len(levels) == 3
    for n, (data, scale, units) in enumerate(levels):
        assert data.dtype == pixels.dtype
        if halve or not n:
            assert_array_equal(data, pixels)
            pixels = halve(pixels).astype(pixels.dtype) if halve and n < 2 else pixels
        assert {a: scale[a] for a in steps} == {
            a: s * 2 ** (n * (a != "z")) for a, s in steps.items()
        }
        assert {units[axis] for axis in steps} == {"micrometer"}


@READERS
@pytest.mark.parametrize(("format", "codec"), OUTPUTS)
def test_pixels_levels_and_pixel_size(reader, out, read, format, codec):
    options = {"axes": "czyx", "mpp": (0.5, 0.25, 8), "chunks": 32, "levels": 3}
    ga.to_zarr(reader.xp.asarray(PIXELS), out, format=format, codec=codec, **options)
    ga.to_zarr(reader.xp.asarray(MASK), out / "labels/cells", codec=codec)
    if (read, codec) == (by_ngff_zarr, "zlib"):  # Which is why that is not the default.
        with pytest.raises(Exception, match="codec zlib is not supported"):
            read(out, format)
        return
    steps = {"z": 8, "y": 0.25, "x": 0.5}
    check(read(out, format), PIXELS, steps)
    check(read(out / "labels/cells", format), MASK[None], steps, halve=None)


@pytest.mark.parametrize("format", ["0.5", "0.6"])
def test_ome_zarr_py_reads_copied_tiles_beside_gpuarrays(tmp_path, out, format):
    register_with_zarr()
    picture = (np.indices((3, 128, 192)).sum(0) // 2).astype("u1").transpose(1, 2, 0)
    tifffile.imwrite(path := tmp_path / "a.tif", picture, tile=(64, 64), compression="jpeg")
    ga.to_zarr(ga.open(path, device="cpu", mpp=0.5), out, format=format, codec="copy", levels=3)
    stored = tifffile.imread(path).transpose(2, 0, 1)
    check(by_ome_zarr_py(out, format), stored, {"y": 0.5, "x": 0.5}, halve=None)


def versions(path):
    documents = (json.loads(each.read_text()) for each in path.rglob("zarr.json"))
    return {ome["version"] for each in documents if (ome := each["attributes"].get("ome"))}


def validate(ngff_zarr, path, *models):
    for model in models:
        ngff_zarr.validate(zarr.open_group(path).attrs.asdict(), "0.6", model)


@READERS
def test_series_in_0_6(tmp_path, out, read):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        for plane in PIXELS[0]:
            tiff.write(plane, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    arguments = ["convert", str(path), str(out), "--format", "0.6", "--levels", "3"]
    assert not CliRunner().invoke(app, arguments).exit_code
    assert versions(out) == {"0.6"}
    for n, plane in enumerate(PIXELS[0]):
        check(read(out / str(n), "0.6"), plane, {"y": 0.5, "x": 0.5})
        assert_array_equal(ga.open(out, series=n, device="cpu")[0], plane)
    if read is by_ngff_zarr:
        validate(pytest.importorskip("ngff_zarr"), out, "bf2raw")
        validate(pytest.importorskip("ngff_zarr"), out / "OME", "ome")


def test_a_plate_in_0_6(ngff_zarr, tmp_path, out):
    def described(group, **ome):
        group.attrs["ome"] = {"version": "0.6", **ome}

    plate = {"rows": [{"name": "B"}], "columns": [{"name": "1"}, {"name": "2"}]}
    plate["wells"] = [{"path": f"B/{n + 1}", "rowIndex": 0, "columnIndex": n} for n in (0, 1)]
    described(root := zarr.create_group(path := tmp_path / "a.zarr"), plate=plate)
    for well, plane in zip(plate["wells"], PIXELS[:, 0], strict=True):
        described(root.create_group(well["path"]), well={"images": [{"path": "0"}]})
        ga.to_zarr(plane, field := tmp_path / "field.zarr", format="0.6", labels={"a": plane > 9})
        field.rename(path / well["path"] / "0")
    assert (
        not CliRunner().invoke(app, ["convert", str(path), str(out), "--format", "0.6"]).exit_code
    )
    assert versions(out) == {"0.6"}
    validate(ngff_zarr, out, "plate")
    validate(ngff_zarr, out / "B/2", "well")
    validate(ngff_zarr, out / "B/2/0", "image", "strict_image")
    validate(ngff_zarr, out / "B/2/0/labels/a", "image", "label")
    found = ngff_zarr.from_hcs_zarr(str(out), validate=True).get_well("B", "2").get_image(0)
    assert_array_equal(found.images[0].data, PIXELS[1, 0])
    assert_array_equal(ga.open(out, series="B/2/0", device="cpu")[0], PIXELS[1, 0])


def directions_of(slide):
    found = [*pyramid_of(slide).description.directions.values()]
    return np.transpose([*(each.vector for each in found), found[0].offset])


AFFINE = [[1.0, 0, 0, 5], [0, 0.6, 0.8, 6], [0, -0.8, 0.6, 7]]


def test_ngff_zarr_writes_an_affine_transform_and_orientations(ngff_zarr, tmp_path, out):
    from ngff_zarr.v06 import zarr_metadata as v06

    image = ngff_zarr.to_ngff_image(
        PIXELS[0], "zyx", {"z": 8, "y": 2, "x": 2}, {"z": 1, "y": 2, "x": 3}, axes_units=MICRONS
    )
    image.axes_orientations = ngff_zarr.RAS
    written = ngff_zarr.to_multiscales(image, [], cache=False)
    for version in ("0.5", "0.6"):
        ngff_zarr.to_ome_zarr(path := tmp_path / f"{version}.zarr", written, version=version)
        ga.to_zarr(ga.open(path, device="cpu"), out, format="0.6", overwrite=True)
        assert ngff_zarr.from_ome_zarr(out).images[0].axes_orientations == ngff_zarr.RAS

    (own,), named = written.metadata.coordinateSystems, v06.CoordinateSystemIdentifier
    written.metadata.coordinateSystems.append(v06.CoordinateSystem("atlas", own.axes))
    turn = v06.Affine(affine=AFFINE, input=named(name=own.name), output=named(name="atlas"))
    written.metadata.coordinateTransformations = [turn]
    ngff_zarr.to_ome_zarr(path := tmp_path / "a.zarr", written, version="0.6")
    slide = ga.open(path, device="cpu")
    assert (slide.spacing, slide.origin) == (image.scale, image.translation)
    assert_array_equal(slide[0], PIXELS[0])
    assert_allclose(directions_of(slide), AFFINE)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_ome_zarr_py_writes_labels_transforms_and_a_scene(ome_zarr, tmp_path, out):
    from ome_zarr_models.v06 import coordinate_transforms as v06

    def image(pixels, name):
        scale = {"z": 8, "y": 2, "x": 2}
        return ome_zarr.OMEZarrImage(pixels, "zyx", scale, axes_units=MICRONS, name=name)

    axes = tuple(v06.Axis(name=axis, type="space", unit="micrometer") for axis in "zyx")
    named, atlas = v06.CoordinateSystemIdentifier, v06.CoordinateSystem(name="atlas", axes=axes)
    turn = v06.Affine(affine=AFFINE, input=named(name="physical"), output=named(name="atlas"))
    written = ome_zarr.OMEZarrMultiscale(
        image(PIXELS[0], "left"),
        scale_factors=[2],
        coordinate_transformations=(turn,),
        coordinate_systems=[atlas],
        labels=ome_zarr.OMEZarrLabels(image(MASK, "cells"), scale_factors=[2]),
    )
    written.to_ome_zarr(path := tmp_path / "a.zarr")
    slide = ga.open(path, device="cpu")
    assert (slide.mpp, slide.downsamples, pyramid_of(slide).layout.unread) == ((2, 2), (1, 2), ())
    assert_array_equal(slide.labels["cells"][0], MASK)
    assert_allclose(directions_of(slide), AFFINE)

    ga.to_zarr(MASK + 1, path / "labels/later")
    ga.to_zarr(ga.open(path, device="cpu"), out, format="0.6")
    again = ome_zarr.OMEZarrMultiscale.from_ome_zarr(str(out))
    assert_allclose(again.metadata.coordinateTransformations[0].affine, AFFINE)
    assert_array_equal(again.labels["later"].images[0].data, MASK + 1)

    other = ome_zarr.OMEZarrMultiscale(image(PIXELS[1], "right"), scale_factors=[2])
    left, right = (named(name="physical", path=name) for name in ("left", "right"))
    link = v06.Translation(translation=(0, 0, 9), input=left, output=right)
    ome_zarr.OMEZarrScene([written, other], [link]).to_ome_zarr(str(path := tmp_path / "b.zarr"))
    assert_array_equal(ga.open(path, series="right", device="cpu")[0], PIXELS[1])
