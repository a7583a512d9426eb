import bz2
import gzip

import numpy as np
import pytest

import gpuarrays as ga
from gpuarrays.errors import CorruptTileError, FormatError, MissingFileError, OpenPermissionError
from gpuarrays.model import Calibration
from gpuarrays.slide.slide import pyramid_of
from tests.support.files import digest, fresh, public_files
from tests.support.volumes import MISTAKES, VARIATIONS, assert_same, fuzz, pixels, place_of, values

ARRAY = values((4, 5, 6))
BYTES = ARRAY.tobytes()
ENCODERS = {
    "raw": bytes,
    "gz": gzip.compress,
    "bzip2": bz2.compress,
    "hex": lambda data: data.hex("\n", -35).encode(),
    "text": lambda data: " ".join(map(str, np.frombuffer(data, "<i2"))).encode(),
}
SPACE = {
    "space": "RAS",
    "space_directions": "(0.5,0,0) (0,0.25,0) (0,0,2.5)",
    "space_units": '"mm" "mm" "mm"',
}


def header(**changes):
    fields = {"type": "short", "dimension": 3, "sizes": "6 5 4", "encoding": "raw"}
    fields |= {"endian": "little"} | changes
    lines = (f"{k.replace('_', ' ')}: {v}\n" for k, v in fields.items() if v is not None)
    return f"NRRD0005\n# A comment: with a colon\n{''.join(lines)}\n".encode()


def write(folder, data=b"", **changes):
    (path := fresh(folder, "")).write_bytes(header(**changes) + data)
    return path


def test_public_files(reader, public_data):
    for path, entry in public_files(public_data, "nrrd"):
        slide = reader.open(path)
        assert (slide.axes, slide.mpp) == ("zyx", entry["mpp"])
        assert digest(reader.host(slide[0])) == entry["levels"][0]["sha256"]


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr"])
def test_what_pynrrd_writes(tmp_path, encoding, suffix):
    nrrd = pytest.importorskip("nrrd")
    for dtype in ("i1", "u1", ">i2", "<u2", "<i4", ">u4", ">i8", "<u8", ">f4", "<f8"):
        path, array = str(fresh(tmp_path, suffix)), values((3, 4, 5), dtype)
        if encoding == "ascii" and dtype[1] != "f":  # pynrrd would round the largest integers.
            array = array % 100
        nrrd.write(path, array, {"encoding": encoding}, index_order="C")
        assert_same(pixels(path), nrrd.read(path, index_order="C")[0])


def test_every_spelling_of_a_type(tmp_path):
    nrrd = pytest.importorskip("nrrd")
    for name, code in nrrd.reader._TYPEMAP_NRRD2NUMPY.items():
        if name != "block":
            array = values(ARRAY.shape, f">{code}")
            assert_same(pixels(write(tmp_path, array.tobytes(), type=name, endian="big")), array)


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("attached", [True, False])
def test_lines_and_bytes_are_skipped(reader, tmp_path, encoding, attached):
    encode, inside = ENCODERS[encoding], encoding in ("gz", "bzip2")
    data = b"one: 1\n\ntwo\r\n" + (encode(b"abc" + BYTES) if inside else b"abc" + encode(BYTES))
    (tmp_path / "my data").write_bytes(data)
    fields = {"encoding": encoding, "line_skip": 3, "byteskip": 3}
    if attached:
        path = write(tmp_path, data.replace(b"one: 1", b"one"), **fields)
    else:
        path = write(tmp_path, datafile="./my data", **fields)
    assert_same(reader.host(reader.open(path, chunks=3)[0]), ARRAY)


@pytest.mark.parametrize("encoding", ["raw", "gz"])
def test_data_at_the_end_of_the_file(tmp_path, encoding):
    data = ENCODERS[encoding](b"of unknown length" + BYTES)
    assert_same(pixels(write(tmp_path, data, encoding=encoding, byte_skip=-1)), ARRAY)


@pytest.mark.parametrize("encoding", ["raw", "gz", "text"])
@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("LIST\nd\nc c\n\nb\na", ["d", "c c", "b", "a"]),
        ("LIST 3\ntop\nbottom", ["top", "bottom"]),
        ("s %02d.raw 8 11 1", ["s 08.raw", "s 09.raw", "s 10.raw", "s 11.raw"]),
        ("s%d 3 0 -3 3", ["s3", "s0"]),
        ("%d 0 19 1 1", [*map(str, range(20))]),
    ],
)
def test_several_data_files(reader, tmp_path, source, names, encoding):
    for name, part in zip(names, ARRAY.reshape(len(names), -1), strict=True):
        (tmp_path / name).write_bytes(b"title\n" + ENCODERS[encoding](part.tobytes()))
    slide = reader.open(write(tmp_path, encoding=encoding, line_skip=1, data_file=source))
    assert_same(reader.host(slide[0]), ARRAY)
    assert_same(reader.host(slide[0][1:3, 2:, 1:4]), ARRAY[1:3, 2:, 1:4])


@pytest.mark.parametrize("encoding", ["raw", "gz"])
@pytest.mark.parametrize(
    ("fields", "axes"),
    [
        ({}, "tzyx"),
        ({"kinds": "RGB-color domain domain domain"}, "zyxc"),
        ({"kinds": "space space space list"}, "czyx"),
        ({"kinds": "space space list time"}, "tcyx"),
        ({"kinds": "domain vector domain domain"}, "zycx"),
        ({"kinds": "complex vector domain domain"}, "yxqc"),
        ({"kinds": "list list list domain"}, "tzyx"),
        ({"kinds": "too few"}, "tzyx"),
        ({"space_directions": "none (1,0,0) (0,1,0) (0,0,1)"}, "zyxc"),
        ({"spacings": "1 1 NaN 1", "kinds": "??? ??? ??? none"}, "zcyx"),
    ],
)
def test_axes_stay_in_stored_order(reader, tmp_path, fields, axes, encoding):
    data, array = ENCODERS[encoding](BYTES), ARRAY.reshape(4, 5, 2, 3)
    path = write(tmp_path, data, dimension=4, sizes="3 2 5 4", encoding=encoding, **fields)
    slide = reader.open(path)
    assert slide.axes == axes
    assert slide.channel_names == (("red", "green", "blue") if "RGB" in str(fields) else None)
    assert_same(reader.host(slide[0]), array)
    assert_same(reader.host(slide[0][1:, 2:4, 1:, 1:]), array[1:, 2:4, 1:, 1:])


@pytest.mark.parametrize(
    ("fields", "spacing"),
    [
        (SPACE, (2500, 250, 500)),
        (SPACE | {"space_directions": "(0, 3, 4) (-2,0,0) (0,4,-3)"}, (5000, 2000, 5000)),
        (SPACE | {"space_directions": "(x,0,0) (0,0,0) (1e999,0,0)"}, (None, None, None)),
        (SPACE | {"space_units": None}, (None, None, None)),
        (
            {"spacings": "0.5 -250 nan", "units": '"µm" "nm" ""', "kinds": "space " * 3},
            (None, 0.25, 0.5),
        ),
        ({"spacings": "1 2 3", "units": '"microns" "ms" "m"'}, (3e6, None, 1)),
    ],
)
def test_spacing(tmp_path, fields, spacing):
    slide = ga.open(write(tmp_path, BYTES, **fields), device="cpu")
    assert slide.spacing == dict(zip("zyx", spacing, strict=True))


@pytest.mark.parametrize(
    ("directions", "origin", "is_kept"),
    [
        ("(2,0,0) (0,2,1e-17) (0,0,2)", "(1,2,3)", True),
        ("(2,0,0) (0,-2,0) (0,0,2)", "(1,2,3)", False),
        ("(0,2,0) (2,0,0) (0,0,2)", "(1,2,3)", False),
        ("(2,0,0) (0,2,0) (0,1,2)", "(1,2,3)", False),
        ("(2,0,0) (0,2,0) none", "(1,2,3)", False),
        ("(2,0,0) (0,2,0) (0,0,2)", "(1,x,3)", False),
        ("(-2,0,0) (0,2,0) (0,0,2)", None, False),
    ],
)
def test_only_a_whole_and_upright_position_is_an_origin(tmp_path, directions, origin, is_kept):
    fields = SPACE | {"space_directions": directions, "space_origin": origin}
    origins, is_named = place_of(write(tmp_path, BYTES, **fields))
    assert is_named != is_kept
    assert origins == {"x": 1000, "y": 2000, "z": 3000} if is_kept else not any(origins.values())


def test_what_else_a_header_says_is_carried_or_named(tmp_path):
    def layout_of(**fields):
        return pyramid_of(ga.open(write(tmp_path, BYTES, **fields), device="cpu")).source(0).layout

    timed = layout_of(kinds="space space time", spacings="1 1 250", units='"mm" "mm" "ms"')
    assert (timed.description.calibrations["t"], timed.unread) == (Calibration(0.25, "second"), ())
    assert len(layout_of(old_min=0.5, old_max=9, axis_mins="1 2 3").unread) == 2
    assert not layout_of(axis_mins="NaN NaN NaN", space_origin="(nan,nan,nan)").unread
    (path := tmp_path / "a.seg.nrrd").write_bytes(header()[:-1] + b"Segment0_ID:=a\n\n" + BYTES)
    assert pyramid_of(ga.open(path, device="cpu")).source(0).layout.description.discrete


def test_pairs_are_properties_and_never_fields(tmp_path):
    pairs = b"Note:=two\\nlines: \\\\n\nsizes:=1\ncontent: a:=b\n\n"
    (path := tmp_path / "pairs").write_bytes(header()[:-1] + pairs + BYTES)
    found = ga.open(path, device="cpu").properties
    assert found["nrrd.Note"] == "two\nlines: \\n"
    assert (found["nrrd.sizes"], found["nrrd.content"]) == ("6 5 4", "a:=b")


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("form", [*ENCODERS, "detached"])
def test_headers_as_people_write_them(tmp_path, variation, form):
    (tmp_path / "data.raw").write_bytes(BYTES)
    if form == "detached":
        text, data = header(data_file="data.raw", **SPACE).rstrip(), b""
    else:
        text, data = header(encoding=form, **SPACE), ENCODERS[form](BYTES)
    (path := tmp_path / "header").write_bytes(VARIATIONS[variation](text) + data)
    assert ga.open(path, device="cpu").spacing == {"z": 2500, "y": 250, "x": 500}
    assert_same(pixels(path), ARRAY)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("blank lines", "has no 'dimension' before the blank line"),
        ("lines of spaces", "has no 'dimension' before the blank line"),
        ("decimal commas", "'space directions'.*decimal points"),
        ("stray bytes", "'dimension'.*whole numbers"),
    ],
)
@pytest.mark.parametrize("form", [*ENCODERS, "detached"])
def test_malformed_headers_are_refused(tmp_path, mistake, cause, form):
    (tmp_path / "data.raw").write_bytes(BYTES)
    if form == "detached":
        text, data = header(data_file="data.raw", **SPACE), b""
    else:
        text, data = header(encoding=form, **SPACE), ENCODERS[form](BYTES)
    (path := tmp_path / "header").write_bytes(MISTAKES[mistake](text) + data)
    with pytest.raises(FormatError, match=cause):
        ga.open(path)


@pytest.mark.parametrize("form", ENCODERS)
@pytest.mark.parametrize("rest", [b"spacings: 1 2 3\n\n", b"# A note\n\n", b"byte skip: 1\n\n\0"])
def test_lines_after_the_blank_one_are_not_taken_for_pixels(tmp_path, form, rest):
    with pytest.raises(FormatError, match="further lines come before its data"):
        ga.open(write(tmp_path, rest + ENCODERS[form](BYTES), encoding=form))


def test_blank_lines_in_a_detached_header(tmp_path):
    (tmp_path / "data.raw").write_bytes(b"\0" + BYTES)
    assert_same(pixels(write(tmp_path, b"byte skip: 1\n", data_file="data.raw")), ARRAY)
    with pytest.raises(FormatError, match="Remove any blank lines"):
        ga.open(write(tmp_path, b"data file: data.raw\n"))


def test_a_micro_sign_in_latin_1(tmp_path):
    text = header(spacings="1 2 3", units='"\xb5m" ' * 3).decode().encode("latin-1")
    (path := tmp_path / "a.nrrd").write_bytes(text + BYTES)
    assert ga.open(path, device="cpu").spacing == {"z": 3, "y": 2, "x": 1}


@pytest.mark.parametrize(
    ("start", "tail"),
    [(b"\n\n", b""), (b"\n", b"\n"), (b"#\n\n", b""), (b"endian: big\n\n", b""), (b"#:", b"\n\n")],
)
def test_pixels_that_look_like_a_header(tmp_path, start, tail):
    data = start + BYTES[len(start) :]
    assert pixels(write(tmp_path, data + tail)).tobytes() == data


@pytest.mark.parametrize("value", b"\0\n#")
def test_pixels_of_one_value_with_bytes_to_spare(tmp_path, value):
    data = bytes([value]) * (17 << 20)
    path = write(tmp_path, data + bytes(100), type="uchar", sizes="1024 1024 17")
    assert pixels(path).tobytes() == data


def test_a_header_without_end(tmp_path):
    with pytest.raises(FormatError, match="does not end"):
        ga.open(write(tmp_path, content="a" + "\nkey:=value" * 120_000))


@pytest.mark.parametrize("encoding", ["hex", "text"])
def test_text_is_parsed_in_steps(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("gpuarrays.formats.volumes.parts._TEXT_STEP", 7)
    assert_same(pixels(write(tmp_path, ENCODERS[encoding](BYTES), encoding=encoding)), ARRAY)


@pytest.mark.parametrize(
    ("encoding", "data", "cause"),
    [
        ("ascii", b"1 2 3    ", "fewer values"),
        ("ascii", b"1,5 2,5 3,5 4,5", "more values"),
        ("ascii", b"1 2 3 256", "bad value"),
        ("ascii", b"1 2 3 4.5", "bad value"),
        ("ascii", b"1 2 3 four", "bad value"),
        ("ascii", b"1" * 999, "not text"),
        ("hex", b"010203xx", "bad value"),
        ("hex", b"0102030", "fewer values"),
        ("gzip", gzip.compress(bytes(1 << 24)), "inflates past"),
        ("bzip2", bz2.compress(bytes(4))[:-8], "cut off"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_damaged_data(tmp_path, encoding, data, cause):
    path = write(tmp_path, data, type="uchar", sizes="2 2 1", encoding=encoding)
    with pytest.raises(CorruptTileError, match=f"{path.name}.*{cause}"):
        pixels(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"type": "block"}, "'block'.*not supported"),
        ({"encoding": "zrl"}, "'zrl'.*not supported"),
        ({"endian": None}, "has no 'endian'"),
        ({"sizes": None}, "has no 'sizes'"),
        ({"sizes": "6 5"}, "does not suit 3 dimensions"),
        ({"sizes": "6 5 0"}, "no pixels"),
        ({"sizes": "6 5 5"}, "too short"),
        ({"sizes": "999999 999999 999999"}, "too large to be true"),
        ({"sizes": "9999 9999 9999", "encoding": "gzip"}, "too few"),
        ({"space_directions": "(0,5,0,0,0,0) (0,1,5,0) (1,1,1,1)"}, "'space directions'.*points"),
        ({"space_origin": "(0,5,0,0)"}, "'space origin'.*decimal points"),
        ({"content": "a\nbyte skip 2"}, "line 9 of its header is 'byte skip 2'"),
        ({"Endian": "big"}, "gives 'Endian' twice"),
        ({"byte_skip": 1}, "too short"),
        ({"byte_skip": -2}, "byte skip"),
        ({"byte_skip": -1, "encoding": "hex"}, "cannot be used with hex"),
        ({"line_skip": 10**18 - 1}, "ends within"),
        ({"data_file": "s%d 1 4 0"}, "step of zero"),
        ({"data_file": "s%d 1 3 1"}, "names 3 data files"),
        ({"data_file": "s%d 1 999999999999 1"}, "do not make up"),
        ({"data_file": "LIST 3"}, "names 0 data files"),
    ],
)
def test_bad_headers(tmp_path, fields, cause):
    path = write(tmp_path, b"" if "data_file" in fields else BYTES, **fields)
    with pytest.raises(FormatError, match=f"{path.name}.*{cause}"):
        ga.open(path)


def test_a_file_cut_anywhere(tmp_path):
    whole = header() + BYTES
    for length in range(len(whole)):
        (path := fresh(tmp_path)).write_bytes(whole[:length])
        with pytest.raises(FormatError, match=path.name):
            ga.open(path)


def test_data_files_that_are_missing_or_elsewhere(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    (data := tmp_path / "data").write_bytes(BYTES)
    with pytest.raises(MissingFileError, match="'data', which is missing"):
        ga.open(write(inner, data_file="data"))
    with pytest.raises(OpenPermissionError, match="outside its folder"):
        ga.open(path := write(inner, data_file=data))
    assert_same(pixels(path, trusted=True), ARRAY)


@pytest.mark.parametrize("form", ["raw", "gz", "text", "LIST 2\ns1\ns2\ns3\ns4", "s%d 1 4 1 2"])
def test_fuzzed_headers(tmp_path, form):
    for number, plane in enumerate(ARRAY, 1):
        (tmp_path / f"s{number}").write_bytes(plane.tobytes())
    fields = SPACE | {"kinds": "space space space", "line_skip": 0, "byte_skip": 0}
    fields |= {"space_origin": "(1,2,3)", "encoding" if form in ENCODERS else "data_file": form}
    text, data = header(**fields), ENCODERS[form](BYTES) if form in ENCODERS else b""
    fuzz(tmp_path, text + data, len(text), 200)
