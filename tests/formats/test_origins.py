"""Origins and time steps: what each format states, what is named as left out, and conversions."""

import math

import nrrd
import numpy as np
import pydicom
import pytest
import tifffile
import zarr

import gpuarrays as ga
from gpuarrays import formats
from gpuarrays.storage.location import files_round, key_of
from tests.support import dicoms, files, scanners, zarrs
from tests.support.omes import document, element, entry, image, planes, write

MICRONS = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}
ACROSS, DEPTH, TIMES = "along x and y", "along z", "times of the planes"
USUAL = [0, -1, 0, -1, 0, 0]


def check(path, origin, *phrases, **steps):
    """The origin is as given and else zero, these things are left out, and a conversion agrees."""
    slide = ga.open(path, device="cpu")
    assert {a: at for a, at in slide.origin.items() if at} == pytest.approx(origin)
    assert {axis: slide.spacing[axis] for axis in steps} == pytest.approx(steps)
    unread = formats.read_layout(files_round(key_of(path)), None).unread
    assert len(unread) == len(phrases), unread
    assert all(any(phrase in each for each in unread) for phrase in phrases), unread
    if origin:
        ga.to_zarr(slide, out := path.with_name("converted.zarr"), levels=1)
        (multiscale,) = zarrs.read(out)[0]["multiscales"]
        axes = multiscale["axes"]
        factors = {axis["name"]: 1e-3 if axis.get("unit") == "millisecond" else 1 for axis in axes}
        scale, shift = (
            {a: n * factors[a] for a, n in zip(factors, each[each["type"]], strict=True)}
            for each in multiscale["datasets"][0]["coordinateTransformations"]
        )
        assert {a: at for a, at in shift.items() if at} == pytest.approx(origin)
        assert {axis: scale[axis] for axis in steps} == pytest.approx(steps)


def position(x, y, unit="um", name="Position"):
    return {f"{name}X": x, f"{name}Y": y, f"{name}XUnit": unit, f"{name}YUnit": unit}


def ome(folder, listed, label=None, **attributes):
    inner = entry() + "".join(element("Plane", **each) for each in listed)
    after = element("StageLabel", **label) if label else ""
    count = math.prod(attributes.get(f"Size{axis}", 1) for axis in "CZT")
    text = document(image(inner, after=after, **MICRONS | attributes))
    return write(folder / "a.ome.tif", text, planes(count))


@pytest.mark.parametrize(
    ("listed", "label", "origin", "phrases"),
    [
        ([position(-3, 4, "mm")], None, {"x": -3000, "y": 4000}, []),
        ([position(3, 4), position(3.01, 4) | {"TheC": 1}], None, {"x": 3, "y": 4}, []),
        ([position(9, 4) | {"TheC": 1}, position(3, 4)], None, {"x": 3, "y": 4}, [ACROSS]),
        ([], position(3, 4, name="") | {"Name": "A"}, {"x": 3, "y": 4}, ["name of the stage"]),
        ([position(3, 4)], position(7, 4, name=""), {"x": 3, "y": 4}, [ACROSS]),
        ([position(3, 4) | {"PositionZ": 5}], None, {"x": 3, "y": 4}, [DEPTH]),
        ([position(0, 0, None) | {"PositionZ": 0, "DeltaT": 0}], None, {}, []),
        ([position(3, 4, None)], None, {}, [ACROSS]),
        ([position(3, 4, "reference frame")], None, {}, [ACROSS]),
        ([position(3, None)], None, {}, [ACROSS]),
        *(([position(3, bad, "m")], None, {}, [ACROSS]) for bad in ("NaN", "INF", "1e308", "far")),
    ],
)
def test_ome_stage_positions(tmp_path, listed, label, origin, phrases):
    check(ome(tmp_path, listed, label, SizeC=2), origin, *phrases)


@pytest.mark.parametrize(
    ("values", "stated", "start", "step", "is_whole"),
    [
        ([5, 7.1, 9], None, 5, 2, True),
        ([5, 7, 9], 2, 5, 2, True),
        ([5], 2, 5, 2, True),
        ([5], None, 0, None, False),
        ([9, 7, 5], None, 0, 2, False),
        ([9, 7, 5], 2, 0, 2, False),
        ([5, 5, 5], 2, 0, 2, False),
        ([5, 6, 9], None, 0, None, False),
        ([5, "NaN", 9], None, 0, None, False),
        ([-1e308, 0, 1e308], None, 0, None, False),
    ],
)
@pytest.mark.parametrize("axis", "zt")
def test_ome_heights_and_times(tmp_path, axis, values, stated, start, step, is_whole):
    name, size = {"z": ("PositionZ", "PhysicalSizeZ"), "t": ("DeltaT", "TimeIncrement")}[axis]
    letter = axis.upper()
    listed = [{f"The{letter}": n, name: at, "PositionZUnit": "um"} for n, at in enumerate(values)]
    path = ome(tmp_path, listed[::-1], **{f"Size{letter}": 3, size: stated})
    phrases = [] if is_whole else [DEPTH if axis == "z" else TIMES]
    check(path, {axis: start} if start else {}, *phrases, **{axis: step})


def test_ome_as_tifffile_writes_it(tmp_path):
    t, z = np.indices((3, 4)).reshape(2, -1)
    listed = {"DeltaT": 100 + 5000 * t + 900 * z, "PositionZ": 2 + z / 2}
    listed |= {"PositionX": 0 * t + 1.5, "PositionY": 0 * t - 2}
    units = {"DeltaT": "ms", "PositionZ": "µm", "PositionX": "mm", "PositionY": "mm"}
    listed = {name: each.tolist() for name, each in listed.items()}
    listed |= {f"{name}Unit": [unit] * 12 for name, unit in units.items()}
    metadata = {"axes": "TZYX", "Plane": listed, **MICRONS}
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, planes(3, 4), metadata=metadata, photometric="minisblack")
    check(path, {"t": 0.1, "z": 2, "y": -2000, "x": 1500}, TIMES, t=5, z=0.5)


@pytest.mark.parametrize(
    ("fields", "origin", "phrases"),
    [
        ({"xorigin": 10, "yorigin": -4, "zorigin": 1.5}, {"x": -5, "y": 1, "z": -3}, []),
        ({"xorigin": 10}, {"x": -5}, []),
        ({"xorigin": 10, "zorigin": "NaN"}, {"x": -5}, ["origin"]),
        ({"xorigin": 10, "yorigin": "Infinity"}, {}, ["origin"]),
        ({"xorigin": 10, "inverty": True}, {}, ["origin", "inverted"]),
        ({"xorigin": 10, "unit": "pixel"}, {}, ["origin"]),
    ],
)
def test_imagej(tmp_path, fields, origin, phrases):
    metadata = {"axes": "TZYX", "unit": "um", "spacing": 2, "finterval": 250, "tunit": "ms"}
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, planes(2, 5), imagej=True, resolution=(2, 4), metadata=metadata | fields)
    check(path, origin, *phrases, t=0.25)


def test_a_leica_region_starts_half_a_pixel_inside_its_corner(tmp_path):
    path = scanners.leica(tmp_path / "a.scn", {(40_000, 20_000): files.picture(200, 280)})
    check(path, {"x": 40.25, "y": 20.25})


def on_slide(x, y, z=None):
    offsets = zip("XYZ", (x, y, z), strict=True)
    return [dicoms.item(**{f"{a}OffsetInSlideCoordinateSystem": n for a, n in offsets if n})]


@pytest.mark.parametrize(
    ("cosines", "offsets", "origin", "phrases"),
    [
        ([1, 0, 0, 0, 1, 0], (2, 3), {"x": 2000, "y": 3000}, []),
        (USUAL, (2, 3), {"x": -3000, "y": -2000}, ["orientation"]),
        ([0.6, 0.8, 0, -0.8, 0.6, 0], (3, 4), {"x": 5000}, ["orientation"]),
        ([1, 0, 0, 0, 1, 0], (2, 3, 7), {"x": 2000, "y": 3000}, ["height"]),
        ([1, 0, 0, 1, 0, 0], (2, 3), {}, ["orientation", "position"]),
        ([1, 0, 0], (2, 3), {}, ["orientation", "position"]),
        (None, (2, 3), {}, ["position"]),
        ([1, 0, 0, 0, 1, 0], (2, None), {}, ["position"]),
        ([1, 0, 0, 0, 1, 0], (2, "1e308"), {}, ["position"]),
    ],
)
def test_dicom(tmp_path, cosines, offsets, origin, phrases):
    place = {"ImageOrientationSlide": cosines, "TotalPixelMatrixOriginSequence": on_slide(*offsets)}
    check(dicoms.write(tmp_path / "a.dcm", files.picture(40, 50), **place), origin, *phrases)


def test_dicom_focal_planes_start_at_the_lowest(tmp_path):
    frames, places = [files.picture(*dicoms.TILE)] * 3, [(0, 0, z) for z in (7, 3, 5)]
    check(dicoms.write_sparse(tmp_path / "a.dcm", frames, places, dicoms.TILE), {"z": 3}, z=2)


def test_a_public_dicom_slide_lies_where_pydicom_says(public_data):
    path = public_data / "slides/dicom/sm_image.dcm"
    header, slide = pydicom.dcmread(path), ga.open(path, device="cpu")
    (stated,) = header.TotalPixelMatrixOriginSequence
    along_x, along_y = np.reshape(header.ImageOrientationSlide, (2, 3))
    found = (slide.origin["x"] * along_x + slide.origin["y"] * along_y) / 1000
    offsets = stated.XOffsetInSlideCoordinateSystem, stated.YOffsetInSlideCoordinateSystem
    assert found.tolist() == pytest.approx([*offsets, 0])


@pytest.mark.parametrize(
    ("fields", "origin", "phrases", "steps"),
    [
        ({"spacings": [2, 4]}, {"x": 11, "y": 22}, [], (2, 4)),
        ({"spacings": [2, 4], "centerings": ["node", "cell"]}, {"x": 10, "y": 22}, [], (2, 4)),
        ({"axis maxs": [22, 28], "centerings": ["cell", "node"]}, {"x": 11, "y": 20}, [], (2, 2)),
        ({"spacings": [2, 4], "axis maxs": [99, 40]}, {"x": 11, "y": 22}, ["start and"], (2, 4)),
        ({"axis maxs": [-2, 40]}, {}, [], (2, 4)),
        ({"spacings": [2, 4], "axis mins": [1e308, 0]}, {}, ["position"], (2, 4)),
        ({}, {}, ["position"], (None, None)),
        ({"spacings": [2, 4], "axis mins": [10]}, {}, ["start and"], (2, 4)),
    ],
)
def test_nrrd_axis_mins(tmp_path, fields, origin, phrases, steps):
    header = {"axis mins": [10, 20], "units": ["um", "um"]} | fields
    nrrd.write(str(path := tmp_path / "a.nrrd"), np.ones((6, 5), "u1"), header)
    check(path, origin, *phrases, x=steps[0], y=steps[1])


@pytest.mark.parametrize(
    ("moved", "origin"),
    [
        ({"translation": [500, 2, -3]}, {"t": 0.5, "y": 2000, "x": -3000}),
        *(({"translation": [500, bad, 3]}, {}) for bad in (None, "far", math.nan, 1e308)),
        ({"translation": [2, 3]}, {}),
        ({"path": "shift"}, {}),
    ],
)
def test_ome_zarr(tmp_path, moved, origin):
    group = zarr.create_group(path := tmp_path / "a.zarr", zarr_format=2)
    group.create_array("0", data=planes(2))
    axes = [{"name": "t", "type": "time", "unit": "millisecond"}]
    axes += [{"name": name, "type": "space", "unit": "millimeter"} for name in "yx"]
    transforms = [{"type": "scale", "scale": [250, 1, 2]}, {"type": "translation", **moved}]
    datasets = [{"path": "0", "coordinateTransformations": transforms}]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    check(path, origin, *["translation"] * (not origin), t=0.25, y=1000, x=2000)
