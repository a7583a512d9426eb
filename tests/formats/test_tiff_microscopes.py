"""The axes, steps and channels that microscopes note in TIFF files."""

import json
import struct

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from tifffile import TIFF

import gpuarrays as ga
from tests.support import files
from tests.support.omes import element


def planes(*shape, dtype="u2"):
    return np.random.default_rng(0).integers(0, 200, (*shape, 12, 20)).astype(dtype)


def write(path, pixels, each=lambda n: {}, header=b"", **options):
    """A page for each plane, with the options that `each` gives. `header` lies at offset 8."""
    with tifffile.TiffWriter(path, byteorder=options.pop("byteorder", "<")) as tiff:
        tiff.filehandle.write(header)
        for n, plane in enumerate(pixels.reshape(-1, *pixels.shape[-2:])):
            tiff.write(plane, metadata=None, **options | each(n))
    return path


def block(code, data):
    return code, "B", len(data), data


def check(path, pixels, axes, series=None, **steps):
    slide = ga.open(path, device="cpu", series=series)
    description = slide._pyramid.layout.description
    assert slide.axes == axes
    assert {axis: at.step for axis, at in description.calibrations.items()} == pytest.approx(steps)
    assert_array_equal(slide[0], pixels)
    return description


@pytest.mark.parametrize("count", [2, 9])
def test_unlabelled_pages(tmp_path, count):
    check(write(tmp_path / "a.tif", planes(count)), planes(count), "qyx")


@pytest.mark.parametrize(
    ("given", "shape", "axes"),
    [
        ("ZYX", (3, 12, 20), "zyx"),
        ("TEYX", (2, 5, 12, 20), "tcyx"),
        ("AHCYX", (2, 2, 5, 12, 20), "qqcyx"),
        ("RYX", (5, 12, 20), "qyx"),
        ("YXZ", (12, 20, 6), "yxz"),
        ("XYT", (12, 20, 6), "xyt"),
        ("YXC", (12, 20, 6), "yxc"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_axes_that_tifffile_was_given(reader, tmp_path, given, shape, axes):
    pixels = np.random.default_rng(0).integers(0, 200, shape).astype("u1")
    tifffile.imwrite(tmp_path / "a.tif", pixels, metadata={"axes": given})
    slide = reader.open(tmp_path / "a.tif")
    assert slide.axes == axes
    assert_array_equal(reader.host(slide[0]), pixels)
    cut = tuple({"y": slice(2, 6), "x": slice(1, 6)}.get(axis, slice(None)) for axis in axes)
    assert_array_equal(reader.host(slide.read_patches([(1, 2)], (5, 4)))[0], pixels[cut])


def test_a_last_axis_of_one(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", planes(2, 5)[..., None], metadata={"axes": "TZYXC"})
    check(tmp_path / "a.tif", planes(2, 5), "tzyx")


@pytest.mark.parametrize(
    "fields",
    [
        {"unit": "nm", "spacing": 2000, "finterval": 500, "tunit": "ms"},
        {"PhysicalSizeZ": 2, "PhysicalSizeX": 0.25, "TimeIncrement": 0.5}
        | {"PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm"},
    ],
)
def test_steps_in_tifffiles_description(tmp_path, fields):
    path, pixels = tmp_path / "a.tif", planes(2, 5)
    tifffile.imwrite(path, pixels, resolution=(0.004, 0.002), metadata={"axes": "TZYX"} | fields)
    check(path, pixels, "tzyx", t=0.5, z=2, y=0.5, x=0.25)


@pytest.mark.parametrize(
    ("resolution", "unit", "step"),
    [
        (400 / 3, "centimeter", 75),
        (0.02, "micrometer", 50),
        (25, "millimeter", 40),
        (118.11, "centimeter", None),
        (72, "centimeter", None),
        (220, "inch", None),
        (150.0124, "inch", None),
        (220 / 2.54, "centimeter", None),
        (800 / 2.54, "centimeter", None),
        (500, "centimeter", 20),
    ],
)
def test_coarse_pixels_are_told_from_a_prints(tmp_path, resolution, unit, step):
    path = write(tmp_path / "a.tif", planes(), resolution=(resolution,) * 2, resolutionunit=unit)
    check(path, planes(), "yx", **({"y": step, "x": step} if step else {}))


@pytest.mark.parametrize(
    ("unit", "scale"), [("cm", 1e4), ("Microns", 1), (r"\u00C5", 1e-4), (r"\u03BCm", 1)]
)
def test_the_units_of_imagej(tmp_path, unit, scale):
    path, fields = tmp_path / "a.tif", {"axes": "ZYX", "unit": unit, "spacing": 1e-3}
    tifffile.imwrite(path, planes(5), imagej=True, resolution=(2e4, 2e4), metadata=fields)
    check(path, planes(5), "zyx", z=scale * 1e-3, y=scale / 2e4, x=scale / 2e4)


def test_the_colours_and_ranges_of_imagej(tmp_path):
    path, ramp = tmp_path / "a.tif", np.arange(256)
    tables = [np.outer(rgb, ramp).astype("u1") for rgb in ((1, 0, 1), (1, 0.5, 0))]
    fields = {"axes": "CYX", "mode": "composite", "LUTs": tables, "Ranges": (5, 90, 0, 4095)}
    tifffile.imwrite(path, planes(2), imagej=True, metadata=fields)
    found = [(c.colour, c.window) for c in check(path, planes(2), "cyx").channels]
    assert found == [("FF00FF", (5, 90)), ("FF7F00", (0, 4095))]
    assert ga.open(path)._pyramid.layout.unread == ()

    fields |= {"LUTs": [tables[0], files.picture(3, 256, 1)], "Labels": ["a", "b"], "ROI": b"Iout"}
    tifffile.imwrite(path := tmp_path / "b.tif", planes(2), imagej=True, metadata=fields)
    assert [c.colour for c in check(path, planes(2), "cyx").channels] == ["FF00FF", None]
    left = ("selection and overlays", "slice labels", "colour tables")
    assert ga.open(path)._pyramid.layout.unread == tuple(f"ImageJ's {part}" for part in left)


def test_one_channel_of_imagej(tmp_path):
    path, table = tmp_path / "a.tif", np.outer((0, 256, 256), range(256)).astype("u2")
    pixels, fields = planes(dtype="u1"), {"min": 3, "max": 99}
    tifffile.imwrite(path, pixels, imagej=True, colormap=table, metadata=fields)
    (channel,) = check(path, pixels, "yx").channels
    assert (channel.colour, channel.window) == ("00FFFF", (3, 99))


def test_lsm_with_two_positions(tmp_path):
    path, pixels = tmp_path / "a.lsm", planes(2, 3, 4, 5, dtype="u1")
    info = np.zeros((), TIFF.CZ_LSMINFO)
    sizes = {"P": 2, "Time": 3, "Z": 4, "Channels": 5, "Y": 12, "X": 20}
    fields = {f"Dimension{axis}": size for axis, size in sizes.items()}
    fields |= {"VoxelSizeX": 2e-7, "VoxelSizeY": 3e-7, "VoxelSizeZ": 1e-6, "TimeIntervall": 2.5}
    fields |= {"MagicNumber": 67127628, "StructureSize": info.nbytes, "ScanType": 6}
    for name, value in fields.items():
        info[name] = value
    options = {"planarconfig": "separate", "photometric": "minisblack", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for n, plane in enumerate(pixels.reshape(-1, 5, 12, 20)):
            tiff.write(plane, extratags=[block(34412, info.tobytes())] * (n == 0), **options)
            tiff.write(plane[:, ::2, ::2], subfiletype=1, **options)
    for series in range(2):
        check(path, pixels[series], "tzcyx", series, t=2.5, z=1, y=0.3, x=0.2)
    layout = ga.open(path)._pyramid.layout
    assert (layout.series_names, list(layout.associated)) == (("0", "1"), ["thumbnail"])


@pytest.mark.parametrize(
    ("depth", "unit", "axes", "steps"),
    [
        (5, b"um", "zyx", {"z": 2.5, "y": 0.5, "x": 0.25}),
        (5, b"nm", "zyx", {"z": 2.5e-3, "y": 0.5e-3, "x": 0.25e-3}),
        (0, b"pixel", "tyx", {"t": 0.4}),
    ],
)
def test_metamorph_stk(tmp_path, depth, unit, axes, steps):
    pixels = planes(3)
    values = struct.pack("<5I6s", 1, 4, 1, 2, len(unit) + 1, unit)
    each = b"".join(struct.pack("<6I", depth, 2, 2455000, 400 * n, 2455000, 0) for n in range(3))
    at = 8 + pixels.nbytes
    settings = struct.pack("<8I", 3, 1, 4, at, 5, at + 8, 6, at + 16)
    tags = {258: [16], 259: [1], 279: [pixels[0].nbytes], 33628: [1], 33629: [1]}
    stream = pixels.tobytes() + values + settings + each
    path = files.write_tiff(tmp_path / "a.stk", [stream], (12, 20), 12, tags=tags)
    data = path.read_bytes()
    # MetaMorph counts these two in records.
    for code, entry in ((33628, (4, 4, at + 26)), (33629, (5, 3, at + 58))):
        data = data.replace(*(struct.pack("<HHII", code, *e) for e in ((4, 1, 1), entry)))
    path.write_bytes(data)
    assert_array_equal(tifffile.imread(path), pixels)
    check(path, pixels, axes, **steps)


@pytest.mark.parametrize(
    ("rise", "filters", "axes", "steps"),
    [(1.5, "aaa", "zyx", {"z": 1.5}), (0, "aaa", "tyx", {"t": 2}), (0, "abc", "qyx", {})],
)
def test_metaseries(tmp_path, rise, filters, axes, steps):
    def each(n):
        fields = {"spatial-calibration-x": 0.3, "spatial-calibration-y": 0.4}
        fields |= {"spatial-calibration-state": "on", "spatial-calibration-units": "um"}
        fields |= {"z-position": 90 + n * rise, "_IllumSetting_": filters[n]}
        fields["acquisition-time-local"] = f"20240422 09:57:{10 + 2 * n}.294"
        info = "".join(element("prop", id=name, value=value) for name, value in fields.items())
        return {"description": f"<MetaData><PlaneInfo>{info}</PlaneInfo></MetaData>"}

    path = write(tmp_path / "a.tif", planes(3), each, software="MetaSeries")
    check(path, planes(3), axes, y=0.4, x=0.3, **steps)


def test_fluoview(tmp_path):
    header = np.zeros((), TIFF.MM_HEADER)
    header["Dimensions"]["Size"] = 1
    axes = [("X", 20, 0.2, "µm"), ("Y", 12, 300, "nm"), ("Z", 3, -2, "µm"), ("T", 2, 50, "ms")]
    for n, (name, size, step, unit) in enumerate(axes):
        header["Dimensions"][n] = name, size, 0, step, unit.encode("cp1252")
    tags = [block(34361, header.tobytes()), (34362, "d", 8, (0,) * 8)]
    path = write(tmp_path / "a.tif", planes(2, 3), extratags=tags)
    check(path, planes(2, 3), "tzyx", t=0.05, z=2, y=0.3, x=0.2)


@pytest.mark.parametrize("preview", [False, True])
def test_olympus_sis(tmp_path, preview):
    path, pixels = tmp_path / "a.tif", planes()
    calibration = struct.pack("<10xhdd8xd2x34s32s", -9, 250, 500, 40, b"", b"")
    head = struct.pack("<4s6x5h6x32sHhhI", b"SIS0", 0, 0, 1, 0, 100, b"", 1, 1, 1, 8)
    with tifffile.TiffWriter(path) as tiff:
        tiff.filehandle.write(calibration)
        if preview:
            tiff.write(files.picture(12, 20), metadata=None)
        tiff.write(pixels, metadata=None, extratags=[block(33560, head)])
    check(path, pixels, "yx", y=0.5, x=0.25)
    assert ga.open(path)._pyramid.layout.series_names == ("0",)


@pytest.mark.parametrize(("version", "unit"), [(150, 1), (160, 6)])
def test_nih_image(tmp_path, version, unit):
    header = np.zeros((), np.dtype(TIFF.NIH_IMAGE_HEADER).newbyteorder(">"))
    fields = {"Version": version, "UnitsID": unit, "XScale": 4, "SliceSpacing": 8}
    for name, value in fields.items():
        header[name] = value
    tags = [block(43314, header.tobytes().ljust(256, b"\0"))]
    path = write(tmp_path / "a.tif", planes(3), extratags=tags, byteorder=">")
    check(path, planes(3), "zyx", z=2, y=0.25, x=0.25)


@pytest.mark.parametrize(
    ("code", "text", "step"),
    [
        (34682, "[Scan]\r\nPixelWidth=3.5e-009\r\nPixelHeight=3.5e-009\r\n", 0.0035),
        (34682, "[Scan]\r\nPixelWidth=\r\n", None),
        (34118, "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 12.33 nm\r\n", 0.01233),
        (34118, "0\r\n0\r\n0\r\n1.234567e-08\r\n", 0.01234567 * 1024 / 20),
    ],
)
def test_electron_microscopes(tmp_path, code, text, step):
    path = write(tmp_path / "a.tif", planes(), extratags=[(code, "s", 0, text)])
    check(path, planes(), "yx", **({"y": step, "x": step} if step else {}))


@pytest.mark.parametrize(
    ("settings", "shape", "axes", "steps"),
    [
        ("numSlices = 1|framesPerSlice = Inf|scanFrameRate = 4", (6, 2), "tcyx", {"t": 0.25}),
        ("numSlices = 3|framesPerSlice = 2|stackZStepSize = -5", (3, 2, 2), "ztcyx", {"z": 5}),
        ("numSlices = 3|framesPerSlice = 8|logAverageFactor = 8", (3, 2), "zcyx", {}),
        ("numSlices = 3|framesPerSlice = 1|scanVolumeRate = 2", (2, 3, 2), "tzcyx", {"t": 0.5}),
        ("numSlices = 3|framesPerSlice = 4", (5, 2), "qcyx", {}),
    ],
)
def test_scanimage(tmp_path, settings, shape, axes, steps):
    lines = (f"scanimage.SI.h.{line}" for line in f"channelSave = [1;2]|{settings}".split("|"))
    path = write(tmp_path / "a.tif", planes(*shape), description="\n".join(lines))
    check(path, planes(*shape), axes, **steps)


def test_micromanager_places_each_page(tmp_path):
    pixels, names = planes(2, 3, 2), ("DAPI", "Cy5")
    order = [(p, z, c) for z in range(3) for c in range(2) for p in range(2)][:-1]

    def each(n):
        position, z, channel = order[n]
        axes = {"z": z - 1, "channel": names[channel], "position": position}
        fields = {"Axes": axes, "PixelSizeUm": 65.5, "ZPosition_um_Intended": 0.5 * z}
        return {"extratags": [(51123, "s", 0, json.dumps(fields))]}

    path = write(tmp_path / "a.tif", np.stack([pixels[place] for place in order]), each)
    pixels[1, 2, 1] = 0
    for series in range(2):
        check(path, pixels[series].swapaxes(0, 1), "czyx", series, z=0.5, y=65.5, x=65.5)
    assert ga.open(path).channel_names == names


@pytest.mark.parametrize(("resolution", "unit", "step"), [(72, "inch", None), (20, "cm", 500)])
def test_imagej_takes_its_unit_from_a_print_too(tmp_path, resolution, unit, step):
    options = {"resolution": (resolution,) * 2, "metadata": {"unit": unit}}
    tifffile.imwrite(tmp_path / "a.tif", planes(), imagej=True, **options)
    assert ga.open(tmp_path / "a.tif").mpp == (step and (step, step))
