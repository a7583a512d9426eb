import gzip
import zlib

import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.errors import (
    ArgumentError,
    CorruptTileError,
    CorruptTileWarning,
    FormatError,
    MissingFileError,
    OpenPermissionError,
)
from gpuarrays.slide.slide import pyramid_of
from tests.support.files import digest, fresh, public_files
from tests.support.volumes import MISTAKES, VARIATIONS, assert_same, fuzz, pixels, place_of, values

ARRAY = values((4, 5, 6))
BYTES = ARRAY.tobytes()
TYPES = {
    **{"CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4"},
    **{"LONG": "i4", "ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8"},
    **{"FLOAT": "f4", "DOUBLE": "f8", "UCHAR_ARRAY": "u1"},
}


def header(source="LOCAL", **changes):
    fields = {"ObjectType": "Image", "NDims": 3, "DimSize": "6 5 4", "ElementType": "MET_SHORT"}
    fields |= changes | {"ElementDataFile": source}
    return "".join(f"{k} = {v}\n" for k, v in fields.items() if v is not None).encode()


def write(folder, data=b"", source="LOCAL", **changes):
    (path := fresh(folder, "")).write_bytes(header(source, **changes) + data)
    return path


def test_public_files(reader, public_data):
    for path, entry in public_files(public_data, "metaimage"):
        slide = reader.open(path)
        assert (slide.axes, slide.mpp) == ("yx", entry["mpp"])
        assert digest(reader.host(slide[0])) == entry["levels"][0]["sha256"]


@pytest.mark.parametrize(("name", "code"), TYPES.items())
@pytest.mark.parametrize("key", ["ElementByteOrderMSB", "BinaryDataByteOrderMSB"])
def test_types_and_byte_orders(tmp_path, name, code, key):
    for big in (False, True):
        array = values(ARRAY.shape, "<>"[big] + code)
        path = write(tmp_path, array.tobytes(), ElementType=f"MET_{name}", **{key: big})
        assert_same(pixels(path), array)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "channels", "axes", "shape"),
    [
        ("120", 1, "yx", (1, 120)),
        ("40", 3, "yxc", (1, 40, 3)),
        ("3 40", 1, "yx", (40, 3)),
        ("5 4", 6, "yxc", (4, 5, 6)),
        ("2 5 4", 3, "zyxc", (4, 5, 2, 3)),
        ("3 2 5 4", 1, "tzyx", (4, 5, 2, 3)),
        ("3 2 5 2 2", 1, "qtzyx", (2, 2, 5, 2, 3)),
    ],
)
def test_axes(reader, tmp_path, sizes, channels, axes, shape, compressed):
    fields = {"NDims": len(sizes.split()), "DimSize": sizes, "ElementNumberOfChannels": channels}
    data = zlib.compress(BYTES) if compressed else BYTES
    slide = reader.open(write(tmp_path, data, CompressedData=compressed, **fields), chunks=2)
    assert slide.axes == axes
    assert_same(reader.host(slide[0]), ARRAY.reshape(shape))


@pytest.mark.parametrize("name", ["a [1] é.raw", "my%20data.raw", "50% dose", "list.raw", "x 1 2"])
@pytest.mark.parametrize("size", [7, -1])
def test_a_data_file_with_a_header_of_its_own(tmp_path, name, size):
    (tmp_path / name).write_bytes(b"skip me" + BYTES)
    assert_same(pixels(write(tmp_path, source=name, HeaderSize=size)), ARRAY)


def test_a_name_that_is_not_utf_8_is_reported_as_it_was_read(tmp_path):
    (tmp_path / "é.raw").write_bytes(BYTES)
    (path := tmp_path / "a.mhd").write_bytes(header("é.raw").decode().encode("latin-1"))
    with pytest.raises(MissingFileError, match=r"'\ufffd\.raw', which is missing"):
        ga.open(path)


@pytest.mark.parametrize("size", [200, -1])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_header_size_counts_from_the_start_of_the_file(tmp_path, size, compressed):
    data = zlib.compress(BYTES) if compressed else BYTES
    text = header(HeaderSize=size, CompressedData=compressed, CompressedDataSize=len(data))
    (path := tmp_path / "a.MHA").write_bytes(text.ljust(200, b"x") + data)
    assert_same(pixels(path), ARRAY)


@pytest.mark.parametrize("pack", [bytes, zlib.compress, gzip.compress])
@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("LIST\nd\nc\n\nb b\na\nspare", ["d", "c", "b b", "a"]),
        ("list 2D\nd\nc\nb\na", "dcba"),
        ("LIST 3D\nall", ["all"]),
        ("LIST 1D\n" + "\n".join(map(str, range(20))), [*map(str, range(20))]),
        ("s%d", ["s1", "s2", "s3", "s4"]),
        ("s%02d.raw 8", ["s08.raw", "s09.raw", "s10.raw", "s11.raw"]),
        ("s%d 0 3", ["s0", "s1", "s2", "s3"]),
        ("my s.%d 7 1 -2", ["my s.7", "my s.5", "my s.3", "my s.1"]),
    ],
)
def test_several_data_files(reader, tmp_path, source, names, pack):
    for name, part in zip(names, ARRAY.reshape(len(names), -1), strict=True):
        (tmp_path / name).write_bytes(b"abc" + pack(part.tobytes()))
    packed = {"CompressedData": pack is not bytes, "CompressedDataSize": 9999}
    fields = packed if len(names) > 1 else {"CompressedData": pack is not bytes}
    slide = reader.open(write(tmp_path, source=source, HeaderSize=3, **fields))
    assert_same(reader.host(slide[0]), ARRAY)
    assert_same(reader.host(slide[0][1:3, 2:, 1:4]), ARRAY[1:3, 2:, 1:4])


def test_slices_in_files_of_their_own_are_tiles(tmp_path):
    (tmp_path / "slice").write_bytes(ARRAY[0].tobytes())
    slide = ga.open(write(tmp_path, source="LIST" + "\nslice" * 4), device="cpu")
    assert pyramid_of(slide).source(0).level.grid == (4, 1, 1)
    assert_same(slide[0].compute(), ARRAY[[0] * 4])


def test_remarks_and_spare_sizes(tmp_path):
    fields = {"NDims": "3 # A stack", "DimSize": "6.0 5 4 1", "BinaryData": "T # Of course"}
    assert_same(pixels(write(tmp_path, BYTES, **fields)), ARRAY)


def test_values_as_text(tmp_path):
    fields = {"NDims": 2, "DimSize": "2 2", "ElementType": "MET_INT", "BinaryData": False}
    expected = np.array([[1, -2], [1_000_000, 4]], "i4")
    assert_same(pixels(write(tmp_path, b"1 -2\r\n1e+06 4", **fields)), expected)


@pytest.mark.parametrize(
    ("fields", "spacing"),
    [
        ({"ElementSpacing": "0.5 0.25 2", "ElementSize": "9 9 9"}, (2000, 250, 500)),
        ({"ElementSize": "0.5, 0.25, 2"}, (2000, 250, 500)),
        ({"ElementSpacing": "1 1 3"}, (3000, 1000, 1000)),
        ({"ElementSpacing": "1 1 1", "DistanceUnits": "um"}, (1, 1, 1)),
        ({"ElementSpacing": "1 1 1", "DistanceUnits": "\xb5m"}, (1, 1, 1)),
        ({"ElementSpacing": "0,5 0,25 2,5"}, (2500, 250, 500)),
        ({"ElementSpacing": "1 1 1"}, (None, None, None)),
        ({"ElementSpacing": "-0.5 nan 0"}, (None, None, 500)),
        ({"ElementSpacing": "1" * 10**6 + "x 0 0"}, (None, None, None)),
        ({"ElementSpacing": "?", "Offset": "?", "TransformMatrix": "1"}, (None, None, None)),
    ],
)
def test_spacing(tmp_path, fields, spacing):
    slide = ga.open(write(tmp_path, BYTES, **fields), device="cpu")
    assert slide.spacing == dict(zip("zyx", spacing, strict=True))
    assert all(slide.properties[f"metaimage.{name}"] == value for name, value in fields.items())


@pytest.mark.parametrize(
    ("fields", "origin"),
    [
        ({}, (1000, 2000, 3000)),
        ({"TransformMatrix": "1 6e-17 0 -6e-17 1 0 0 0 1"}, (1000, 2000, 3000)),
        ({"ElementSpacing": "-2 2 2", "Rotation": "-1 0 0 0 1 0 0 0 1"}, (1000, 2000, 3000)),
        ({"Origin": "4 5 6", "Position": "7 8 9"}, (4000, 5000, 6000)),
        ({"ElementSpacing": "1 1 1"}, (1, 2, 3)),
        ({"TransformMatrix": "1 0 0 0 -1 0 0 0 1"}, None),
        ({"Orientation": "0 1 0 -1 0 0 0 0 1"}, None),
        ({"TransformMatrix": "1 0.01 0 0 1 0 0 0 1"}, None),
        ({"TransformMatrix": "1 0 0"}, None),
        ({"ElementSpacing": "2 -2 2"}, None),
        ({"Offset": "1 ? 3"}, None),
    ],
)
def test_only_a_whole_and_upright_position_is_an_origin(tmp_path, fields, origin):
    path = write(tmp_path, BYTES, **{"ElementSpacing": "2 2 2", "Offset": "1 2 3"} | fields)
    assert place_of(path) == (dict(zip("xyz", origin or (0, 0, 0), strict=True)), not origin)


@pytest.mark.parametrize(("slope", "offset", "count"), [(1, 0, 0), (2, 0, 1), (None, -1024, 1)])
def test_an_intensity_function_is_named_as_left_out(tmp_path, slope, offset, count):
    fields = {"ElementToIntensityFunctionSlope": slope, "ElementToIntensityFunctionOffset": offset}
    layout = pyramid_of(ga.open(write(tmp_path, BYTES, **fields), device="cpu")).source(0).layout
    assert ["slope" in phrase for phrase in layout.unread] == [True] * count


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("form", ["local", "compressed", "detached"])
def test_headers_as_people_write_them(tmp_path, variation, form):
    (tmp_path / "data.raw").write_bytes(BYTES)
    data = {"local": BYTES, "compressed": zlib.compress(BYTES), "detached": b""}[form]
    fields = {"ElementSpacing": "0.5 0.25 2.5", "CompressedData": form == "compressed"}
    text = VARIATIONS[variation](header("LOCAL" if data else "data.raw", **fields))
    (path := tmp_path / "header").write_bytes(text + data)
    assert ga.open(path, device="cpu").spacing == {"z": 2500, "y": 250, "x": 500}
    assert_same(pixels(path), ARRAY)


@pytest.mark.parametrize("mistake", ["blank lines", "lines of spaces"])
@pytest.mark.parametrize("compressed", [False, True])
def test_blank_lines_may_lie_in_a_header_but_not_after_it(tmp_path, mistake, compressed):
    (tmp_path / "data").write_bytes(data := zlib.compress(BYTES) if compressed else BYTES)
    path, edit = tmp_path / "detached", MISTAKES[mistake]
    path.write_bytes(edit(header("data", CompressedData=compressed)))
    assert_same(pixels(path), ARRAY)
    (path := tmp_path / "local").write_bytes(edit(header(CompressedData=compressed)) + data)
    with pytest.raises(FormatError, match="further lines come before its data"):
        ga.open(path)


def test_stray_bytes_are_refused(tmp_path):
    (path := tmp_path / "a.mha").write_bytes(MISTAKES["stray bytes"](header()) + BYTES)
    with pytest.raises(FormatError, match="its header"):
        ga.open(path)


@pytest.mark.parametrize("tail", [b"", b"\n", b"\r\n", b"more bytes"])
def test_pixels_that_look_like_blank_lines(tmp_path, tail):
    data = b"\n\n" + BYTES[2:]
    assert pixels(write(tmp_path, data + tail)).tobytes() == data


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ObjectType": "Tube"}, "'ObjectType' is 'Tube'"),
        ({"Name": "a\nElementByteOrderMSB True"}, "line 6 of its header is 'ElementByteOrderMSB T"),
        ({"NDims": 0}, "'NDims' is '0'"),
        ({"NDims": 99}, "over the limit"),
        ({"NDims": 2}, "does not suit 2 dimensions"),
        ({"DimSize": None}, "has no 'DimSize'"),
        ({"DimSize": "6 5 1,000"}, "whole numbers"),
        ({"DimSize": "6 5 -4"}, "no pixels"),
        ({"DimSize": "6 5 5"}, "too short"),
        ({"DimSize": "6 5 5", "HeaderSize": -1}, "too short"),
        ({"DimSize": "999999 999999 999999"}, "too large to be true"),
        ({"DimSize": "9999 9999 9999", "CompressedData": True}, "too few"),
        ({"DimSize": "9999 9999 9999", "BinaryData": False}, "too short"),
        ({"CompressedData": True, "CompressedDataSize": 999}, "too short"),
        ({"ElementType": "MET_STRING"}, "MET_STRING.*not supported"),
        ({"ElementByteOrderMSB": "perhaps"}, "perhaps"),
        ({"ElementNumberOfChannels": 0}, "ElementNumberOfChannels"),
        ({"HeaderSize": 10**15}, "too short"),
        ({"HeaderSize": 5}, "less than the header's own"),
        ({"source": "a/" * 2000}, "name is over"),
        ({"source": "s%d 1 4 0"}, "step of zero"),
        ({"source": "s%d 1 3 1"}, "needs 4 data files, and its header names 3"),
        ({"source": "s%d", "DimSize": "1 1 99999999"}, "the limit is"),
    ],
)
def test_bad_headers(tmp_path, fields, cause):
    path = write(tmp_path, b"" if "source" in fields else BYTES, **fields)
    with pytest.raises(FormatError, match=f"{path.name}.*{cause}"):
        ga.open(path)


@pytest.mark.parametrize("filler", [b"\n", b"x"])
def test_a_header_without_end(tmp_path, filler):
    (path := tmp_path / "endless").write_bytes(b"NDims = 2\n" + filler * (17 << 20))
    with pytest.raises(FormatError, match="does not end"):
        ga.open(path)


def test_data_files_that_are_missing_short_or_elsewhere(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    (tmp_path / "data").write_bytes(BYTES)
    with pytest.raises(MissingFileError, match="'data', which is missing"):
        ga.open(write(inner, source="data"))
    with pytest.raises(FormatError, match="data is too short: it has 240 bytes, and 480"):
        ga.open(write(tmp_path, source="data", ElementType="MET_INT"))
    with pytest.raises(OpenPermissionError, match="outside its folder"):
        ga.open(path := write(inner, source="../data"))
    assert_same(pixels(path, trusted=True), ARRAY)
    with pytest.raises(ArgumentError, match="no series 1"):
        ga.open(path, series=1, trusted=True)


@pytest.mark.parametrize(
    "data",
    [zlib.compress(BYTES)[:-9], zlib.compress(BYTES[1:]), zlib.compress(bytes(1 << 24)), BYTES],
    ids=["cut off", "short", "long", "foreign"],
)
def test_damaged_streams(tmp_path, data):
    path = write(tmp_path, data, CompressedData=True)
    with pytest.raises(CorruptTileError, match=f"{path.name}.*deflate stream"):
        pixels(path)
    with pytest.warns(CorruptTileWarning):
        assert not pixels(path, on_error="fill").any()


@pytest.mark.parametrize(
    ("source", "data"),
    [("LOCAL", zlib.compress(BYTES)), ("LIST 2D\ns1\ns2\ns3\ns4", b""), ("s%d 1 4 1", b"")],
    ids=["local", "list", "pattern"],
)
def test_fuzzed_headers(tmp_path, source, data):
    for number, plane in enumerate(ARRAY, 1):
        (tmp_path / f"s{number}").write_bytes(plane.tobytes())
    fields = {"HeaderSize": 0, "ElementSpacing": "1 2 3", "Offset": "0 0 0", "BinaryData": True}
    text = header(source, CompressedData=bool(data), ElementNumberOfChannels=1, **fields)
    fuzz(tmp_path, text + data, len(text), 250)
