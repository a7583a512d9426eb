"""OME-TIFF: where the XML places each plane, and what it says about them."""

import itertools
import pickle
import resource
from urllib.parse import quote

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays.errors import (
    ArgumentError,
    FileChangedError,
    FormatError,
    MissingFileError,
    OpenPermissionError,
    TruncatedFileWarning,
)
from gpuarrays.formats import xml
from gpuarrays.formats.text import decode
from gpuarrays.model import Calibration
from tests.support import files, omes
from tests.support.omes import document, element, entry, image, planes, write

MICRO = "\N{MICRO SIGN}"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.tif"


def read(path, **options):
    return ga.open(path, device="cpu", **options)[0].compute()


def layout_of(path, **options):
    return ga.open(path, **options)._pyramid.layout


@pytest.mark.parametrize("order", ["".join(axes) for axes in itertools.permutations("CZT")])
def test_every_dimension_order(reader, path, order):
    sizes = {"C": 2, "Z": 3, "T": 4}
    pixels = planes(*(sizes[axis] for axis in order))
    places = np.random.default_rng(0).permutation(list(np.ndindex(pixels.shape[:3])))
    entries = [
        entry(IFD=n, **{f"First{axis}": at for axis, at in zip(order, place, strict=True)})
        for n, place in enumerate(places)
    ]
    declared = {f"Size{axis}": size for axis, size in sizes.items()}
    text = document(image("".join(entries), DimensionOrder=f"XY{order[::-1]}", **declared))
    pages = [pixels[tuple(place)] for place in places]
    write(path, text, pages, steps=(2,))
    slide = reader.open(path)
    assert (layout_of(path).format, slide.axes) == ("ome-tiff", f"{order.lower()}yx")
    assert_array_equal(reader.host(slide[0]), pixels, strict=True)
    assert_array_equal(reader.host(slide[1]), pixels[..., ::2, ::2])
    assert_array_equal(tifffile.imread(write(path, text, pages)), pixels)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("", [0, 1, 2, 3]),
        (entry(), [0, 1, 2, 3]),
        (entry(PlaneCount=3), [0, 1, 2, None]),
        (entry(NumPlanes=3), [0, 1, 2, None]),
        (entry(IFD=2), [2, None, None, None]),
        (entry(FirstZ=2), [None, None, 0, 1]),
        (entry(IFD=1, PlaneCount=2, FirstZ=1) + entry(IFD=4, FirstZ=3), [None, 1, 2, 4]),
        (entry(IFD=3, PlaneCount=4), [3, 4, None, None]),
        (entry(IFD=1) + entry(IFD=0, FirstZ=1, PlaneCount=0), [1, None, None, None]),
        (entry(IFD=1) + entry(IFD=2, FirstZ=9), [1, None, None, None]),
        ("".join(entry(IFD=n, FirstZ=n + 1, FirstC=1) for n in range(4)), [0, 1, 2, 3]),
    ],
)
def test_the_defaults_of_tiff_data_and_planes_never_written(reader, path, entries, expected):
    pages = planes(5)
    write(path, document(image(entries, SizeZ=4)), pages, steps=(2,), compression="zlib")
    pixels = np.stack([0 * pages[0] if n is None else pages[n] for n in expected])
    for level, step in zip(reader.open(path), (1, 2), strict=True):
        assert_array_equal(reader.host(level), pixels[:, ::step, ::step])


@pytest.mark.parametrize(
    ("stored", "shape", "axes"),
    [
        ("YXS", (70, 90, 3), "yxc"),
        ("SYX", (3, 70, 90), "cyx"),
        ("ZYXS", (2, 70, 90, 3), "zyxc"),
        ("TCYXS", (2, 4, 70, 90, 3), "tcyxs"),
        ("CSYX", (2, 3, 70, 90), "csyx"),
    ],
)
def test_rgb_pyramids_that_tifffile_writes(reader, path, stored, shape, axes):
    pixels = np.random.default_rng(0).integers(0, 256, shape, "u1")
    planar = "contig" if stored.endswith("S") else "separate"
    options = {"photometric": "rgb", "planarconfig": planar, "tile": (32, 32)}
    keys = [tuple(slice(None, None, f if a in "YX" else 1) for a in stored) for f in (1, 2, 8)]
    with tifffile.TiffWriter(path, bigtiff=True, byteorder=">") as tiff:
        tiff.write(pixels, subifds=2, metadata={"axes": stored}, **options)
        for key in keys[:0:-1]:
            tiff.write(pixels[key], subfiletype=1, **options)
    slide = reader.open(path)
    assert slide.axes == axes
    assert slide.channel_names == (None if "s" in axes else ("red", "green", "blue"))
    for level, key in zip(slide, keys, strict=True):
        assert_array_equal(reader.host(level), pixels[key])


@pytest.mark.parametrize(("size", "channels"), [(3, 3), (3, 0), (1, 1)])
def test_rgb_pages_whatever_the_channels_say(path, size, channels):
    pixels = files.picture(20, 30)
    inner = element("Channel", SamplesPerPixel=1) * channels + entry()
    write(path, document(image(inner, SizeC=size)), [pixels])
    assert_array_equal(read(path), pixels)
    assert ga.open(path).channel_names == ("red", "green", "blue")


def test_levels_that_follow_as_pages(path):
    pixels = planes(2)
    pages = [*pixels, *pixels[:, ::2, ::2], pixels[0, ::4, ::4]]
    write(path, document(image(SizeC=2)), pages, tile=(16, 16))
    _, level = ga.open(path, device="cpu")
    assert_array_equal(level.compute(), pixels[:, ::2, ::2])


def test_series_and_photographs(reader, path):
    names = ["label image", "left", "right", "a.vsi - Overview", "Thumbnail", "labelled nuclei"]
    pixels = {name: files.picture(20 + n, 30, seed=n) for n, name in enumerate(names)}
    with tifffile.TiffWriter(path) as tiff:
        for name, each in pixels.items():
            tiff.write(each, metadata={"Name": name})
    for series, name in enumerate(["left", "right", "labelled nuclei", "label image"]):
        assert_array_equal(reader.host(reader.open(path, series=series)[0]), pixels[name])
        assert layout_of(path, series=series).description.name == name
    found = reader.open(path).associated
    assert len(found) == 3
    for name, source in zip(("label", "macro", "thumbnail"), (names[0], *names[3:5]), strict=True):
        assert_array_equal(reader.host(found[name]), pixels[source])
    with pytest.raises(ArgumentError, match="has 3 series, and no series 6"):
        ga.open(path, series=6)


def test_a_label_in_a_missing_file_is_left_out(path):
    label = image(entry("b", "label.ome.tif"), name="label")
    write(path, document(image(entry("a", path.name)), label, uuid="a"), planes(1))
    assert not ga.open(path).associated


@pytest.mark.parametrize("axes", ["AZ", "ZA", "HCT", "TE", "CP"])
def test_modulo_axes_are_unfolded_as_tifffile_does(path, axes):
    pixels = planes(*range(2, 2 + len(axes)))
    tifffile.imwrite(path, pixels, photometric="minisblack", metadata={"axes": f"{axes}YX"})
    with tifffile.TiffFile(path) as tiff:
        assert ga.open(path).axes == tiff.series[0].axes.lower()
    assert_array_equal(read(path), pixels)


@pytest.mark.parametrize(
    ("along", "shape"),
    [
        (element("ModuloAlongC", "<Label>a</Label>" * 3, Type="lambda"), (2, 3)),
        (element("ModuloAlongC", Type="new", Start=0, Step=0.1, End=0.2), (2, 3)),
        (element("ModuloAlongC", Type="lambda", Start=0, End=4), (6,)),
        (element("ModuloAlongC", Type="lambda", Start=0, End=1e300), (6,)),
    ],
)
def test_modulo_annotations(path, along, shape):
    note = element("XMLAnnotation", element("Value", element("Modulo", along)), ID="m")
    links = element("AnnotationRef", ID="other") + element("AnnotationRef", ID="m")
    inner = element("Channel", Name="c") * 6 + entry()
    text = document(image(inner, SizeC=6, after=links), element("StructuredAnnotations", note))
    write(path, text, planes(6))
    assert_array_equal(read(path), planes(6).reshape(*shape, 20, 30))
    assert ga.open(path).channel_names == (("c",) * 6 if shape == (6,) else None)


@pytest.mark.parametrize("companion", [None, "set.companion.ome", "s\xe9rie [c1].ome.tif"])
def test_any_file_of_a_set_gives_the_whole(reader, tmp_path, companion):
    pixels = planes(3, 2)
    paths = omes.file_set(tmp_path, pixels, companion, steps=(2,), tile=(16, 16))
    for each in tmp_path.iterdir():
        slide = pickle.loads(pickle.dumps(reader.open(each)))
        assert slide.axes == "czyx"
        assert_array_equal(reader.host(slide[0]), pixels)
        assert_array_equal(reader.host(slide[1]), pixels[..., ::2, ::2])
    assert {key.path for key in layout_of(paths[0]).files} == set(map(str, tmp_path.iterdir()))
    assert_array_equal(read(paths[2].rename(tmp_path / "renamed")), pixels)


def test_files_of_a_set_may_differ_in_their_encoding(tmp_path):
    pixels = planes(3, 2, dtype="u1")
    paths = omes.file_set(tmp_path, pixels, compression="lzw", tile=(16, 16))
    text = tifffile.tiffcomment(paths[2])
    write(paths[2], text, pixels[2], compression="jpeg", tile=(16, 16))
    pixels[2] = tifffile.imread(paths[2], is_ome=False)
    assert_array_equal(read(paths[0]), pixels)


def test_a_set_may_have_more_files_than_can_be_open(tmp_path):
    pixels = planes(300, 1)
    paths = omes.file_set(tmp_path, pixels, "set.companion.ome")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert_array_equal(read(paths[7]), pixels[:, 0])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("uuids", "roots", "named"),
    [("aa", "aa", True), ("ab", "aa", True), ("ab", (None, None), True), ("ab", "ab", False)],
    ids=["one for both", "copied XML", "no root", "no names"],
)
def test_careless_uuids(tmp_path, uuids, roots, named):
    paths, pixels = [tmp_path / "0.tif", tmp_path / "1.tif"], planes(2)
    (tmp_path / "notes.txt").write_text("not a TIFF file")
    entries = [entry(uuids[c], paths[c].name if named else None, FirstC=c, IFD=0) for c in (0, 1)]
    for path, root, page in zip(paths, roots, pixels, strict=True):
        write(path, document(image("".join(entries), SizeC=2), uuid=root), [page])
    for path in paths:
        assert_array_equal(read(path), pixels)


@pytest.mark.parametrize(
    ("name", "root"),
    [("old.tif", "a"), ("old.tif", None), ("D:\\scans\\a.ome.tif", None), ("/gone/a.ome.tif", "a")],
)
def test_a_renamed_file_reads_its_own_planes(path, name, root):
    text = document(image(entry("a", name)), uuid=root)
    write(path.with_name("old.tif"), text, planes(1, seed=1))
    assert_array_equal(read(write(path, text, planes(1))), planes(1)[0])


def test_a_file_at_a_url_knows_its_own_name(tmp_path, web):
    first, second = omes.file_set(tmp_path, pixels := planes(2, 2))
    # As from a writer that gives every file the XML of the first.
    second.write_bytes(second.read_bytes().replace(b'UUID="urn:uuid:c1', b'UUID="urn:uuid:c0'))
    for path in (first, second):
        assert_array_equal(read(f"{web.url}/{quote(path.name)}"), pixels)


def test_what_is_wrong_with_another_file_is_said(tmp_path):
    first, second = omes.file_set(tmp_path, planes(2, 2))
    sound = second.read_bytes()
    with tifffile.TiffFile(second) as tiff:
        cut = sound[: tiff.pages[1].offset]
    for data, cause in [
        (b"not a TIFF file", "not a TIFF"),
        (b"", "not a TIFF"),
        (cut, "cut off"),
        (sound.replace(b'UUID="urn:uuid:c1', b'UUID="urn:uuid:zz'), "another data set"),
    ]:
        second.write_bytes(data)
        with pytest.raises(FormatError, match=rf"c0\]\.ome\.tif .*c1\]\.ome\.tif.*{cause}"):
            ga.open(first)
    second.unlink()
    with pytest.raises(MissingFileError, match=r"c1\]\.ome\.tif"):
        ga.open(first)


def test_a_companion_that_changes_or_goes(tmp_path):
    companion = tmp_path / "set.companion.ome"
    first, _ = omes.file_set(tmp_path, planes(2, 2), companion.name)
    before = ga.open(first, device="cpu")
    companion.write_bytes(companion.read_bytes().replace(b"SizeT", b'PhysicalSizeZ="3" SizeT'))
    assert ga.open(first).spacing["z"] == 3
    assert ga.open(first, device="cpu")[0].name != before[0].name
    companion.write_bytes(companion.read_bytes()[:-9])
    with pytest.raises(FormatError, match=r"set\.companion\.ome.*not valid"):
        ga.open(first)
    companion.unlink()
    with pytest.raises(MissingFileError, match=r"set\.companion\.ome"):
        ga.open(first)


def test_a_file_of_a_set_that_changes(tmp_path):
    first, second = omes.file_set(tmp_path, planes(2, 2))
    slide = ga.open(first, device="cpu")
    second.write_bytes(second.read_bytes() + b"\0")
    with pytest.raises(FileChangedError):
        slide[0].compute()


def test_a_file_outside_the_folder_needs_trust(tmp_path):
    (tmp_path / "inner").mkdir()
    write(tmp_path / "outer.tif", document(uuid="b"), planes(1, seed=1))
    text = document(image(entry("b", "../outer.tif")), uuid="a")
    path = write(tmp_path / "inner/a.tif", text, planes(1))
    with pytest.raises(OpenPermissionError, match=r"outer\.tif"):
        ga.open(path)
    assert_array_equal(read(path, trusted=True), planes(1, seed=1)[0])


@pytest.mark.parametrize(
    ("size", "unit", "micrometres"),
    [
        (0.25, None, 0.25),
        ("0,25", f"{MICRO}m", 0.25),
        (0.25, "\N{GREEK SMALL LETTER MU}m", 0.25),
        (0.25, "&#181;m", 0.25),
        (0.25, "um", 0.25),
        (250, "nm", 0.25),
        (2500, "\N{ANGSTROM SIGN}", 0.25),
        (2.5e-4, "mm", 0.25),
        (2.5e-7, "m", 0.25),
        (1, "pixel", None),
        (1, "reference frame", None),
        (0, None, 2),
        ("NaN", None, 2),
        (None, None, 2),
    ],
)
def test_physical_sizes_come_before_resolution_tags(path, size, unit, micrometres):
    sizes = {f"PhysicalSize{a}{part}": v for a in "XY" for part, v in (("", size), ("Unit", unit))}
    write(path, document(image(**sizes)), planes(1), resolution=(5e3, 5e3), resolutionunit=3)
    assert ga.open(path).mpp == (micrometres and pytest.approx((micrometres, micrometres)))


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("UTF-8", "UTF-16").replace("><", ">\r\n\r\n<").encode(),
        lambda text: b"\n" + text.encode().replace(b"<Pixels", b"\x01<Pixels") + b"\0 ld</OME",
        lambda text: text.replace("&amp;", "&").replace("<Pixels", "&#x1;<Pixels").encode(),
        lambda text: text.replace("<C", "<ome:C").replace("</C", "</ome:C").encode(),
    ],
    ids=["clean", "BOM", "code page", "declaration", "stray bytes", "unescaped", "prefix"],
)
def test_metadata_however_it_is_encoded(path, encode):
    channels = element("Channel", Name="H&amp;\xc9", Color=-16776961)
    channels += element("Channel", Fluor="GFP", Color=16711935) + element("Channel")
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeXUnit": f"{MICRO}m", "PhysicalSizeY": 0.5}
    sizes |= {"PhysicalSizeZ": 2, "TimeIncrement": 1.5, "TimeIncrementUnit": "min"}
    lens = element("Instrument", element("Objective", ID="o", NominalMagnification=40))
    used = element("ObjectiveSettings", ID="o")
    scene = image(channels + entry(), "sc\xe8ne", used, SizeC=3, SizeZ=2, SizeT=2, **sizes)
    slide = ga.open(write(path, encode(document(lens, scene)), planes(12)))
    assert slide.spacing == {"t": 90, "z": 2, "c": None, "y": 0.5, "x": 0.25}
    assert slide.channel_names == ("H&\xc9", "GFP", "")
    assert slide.properties["ome.NominalMagnification"] == "40"
    description = layout_of(path).description
    assert (description.name, description.calibrations["t"]) == (
        "sc\xe8ne",
        Calibration(90, "second"),
    )
    assert [channel.colour for channel in description.channels] == ["FF0000", "00FF00", None]


@pytest.mark.parametrize(
    ("attributes", "colour"), [({"Name": "a"}, "00FF00"), ({"Color": -16776961}, "FF0000")]
)
def test_a_palette_gives_the_colour_that_the_xml_does_not(path, attributes, colour):
    green = np.outer([0, 257, 0], range(256)).astype("u2")
    text = document(image(element("Channel", **attributes) + entry(), Type="uint8"))
    layout = layout_of(write(path, text, planes(1, dtype="u1"), colormap=green))
    assert (layout.description.channels[0].colour, layout.unread) == (colour, ())


def test_xml_in_utf_16_keeps_its_ascii():
    data = '<?xml version="1.0"?><a b="c"/>'.encode("utf-16")
    assert xml.parse(decode(data)).get("b") == "c"


def test_a_byte_that_is_not_utf_8_spoils_only_the_text(path):
    sizes = {f"PhysicalSize{a}{k}": v for a in "XY" for k, v in (("", 0.5), ("Unit", "\xb5m"))}
    text = document(image(entry(), "scan", **sizes)).encode()
    slide = ga.open(write(path, text.replace(b"<Pixels", b"\xe9<Pixels"), planes(1)))
    assert (slide.mpp, slide.series_names) == ((0.5, 0.5), ("scan",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "DOCTYPE"),
        ("<a>" * 1000 + "</a>" * 1000, "too deeply"),
        ("<!--" * 100_000, "not valid"),
        ("", "not valid"),
    ],
    ids=["entity", "deep", "comments", "empty"],
)
def test_xml_that_is_refused(text, cause):
    assert not len(xml.peek(text))
    with pytest.raises(xml.InvalidXmlError, match=cause):
        xml.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        document(image(SizeC=2))[:-20],
        document(image(SizeC=2)).replace("</Pixels>", ""),
        document(image(SizeC=2)).replace("<!--", '<!DOCTYPE OME [<!ENTITY a "b">]><!--'),
        document(image(SizeC="two")),
        document(image(SizeC=0)),
        document(image(SizeC=2, SizeZ=2, DimensionOrder="XYCC")),
        document(image(SizeC=2, SizeX=60, PhysicalSizeX=1, PhysicalSizeY=1)),
        document(image(entry(IFD=5))),
        document(),
    ],
    ids=["cut", "unclosed", "entity", "word", "zero", "order", "stale", "no plane", "no image"],
)
def test_invalid_xml_leaves_a_plain_tiff(path, text):
    slide = ga.open(write(path, text, planes(2)), device="cpu")
    assert (layout_of(path).format, slide.mpp) == ("tiff", None)
    assert "OME-XML" in layout_of(path).unread[-1]
    assert_array_equal(slide[0].compute(), planes(2))


def test_invalid_xml_does_not_turn_the_label_into_a_series(path):
    text = document(image(entry(IFD=0)), image(entry(IFD=1), "label image"))[:-20]
    with pytest.raises(FormatError, match="not valid"):
        ga.open(write(path, text, [planes(1)[0], planes(1)[0, :5]]))


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [
        ([image(), element("ROI")], "regions of interest"),
        ([image(), element("StructuredAnnotations", element("MapAnnotation"))], "annotations"),
        ([element("Experimenter", LastName="Secret"), image()], "experimenter"),
        ([element("Instrument"), image()], "instrument"),
        ([image(entry() + element("Plane", TheZ=0, PositionX=3))], "stage positions"),
        ([image(entry() + element("Plane", TheZ=0, DeltaT=3))], "times of the planes"),
        ([image(element("Channel", EmissionWavelength=520) + entry())], "wavelengths"),
        ([image(element("Channel", Name="a", Fluor="Secret") + entry())], "settings"),
        ([image(element("Channel", Name="Secret") * 2 + entry())], "names of the channels"),
        ([image(SizeZ=2)], "never written"),
        ([image(), image("<BinData/>")], "in no TIFF file"),
        ([image(element("Channel", "<LightPath/>", Fluor="a") + entry() + "<Plane/>")], None),
    ],
)
def test_what_the_description_has_no_place_for_is_named(path, parts, phrase):
    unread = layout_of(write(path, document(*parts), planes(1))).unread
    assert [phrase in each and "Secret" not in each for each in unread] == [True] * bool(phrase)


@pytest.mark.parametrize("count", [1, 2])
def test_pages_that_the_xml_does_not_list_are_named(path, count):
    write(path, document(*(image(entry(IFD=n)) for n in range(count))), planes(3))
    assert layout_of(path).unread == ("the pages that its XML does not list",)


def test_no_other_series_stands_in_for_one_that_was_never_written(path):
    text = document(image(entry(IFD=0)), image(entry(IFD=2)))
    write(path, text, [planes(1)[0], planes(1)[0, :5]])
    with pytest.raises(FormatError, match="none of the planes"):
        ga.open(path, series=1)


def test_a_part_of_a_set_does_not_pass_for_the_whole(tmp_path):
    first, _ = omes.file_set(tmp_path, planes(2, 2))
    first.write_bytes(first.read_bytes().replace(b"</Pixels>", b"</Pixelz>"))
    with pytest.raises(FormatError, match=r"one of several files.*not valid"):
        ga.open(first)


@pytest.mark.parametrize(
    "sizes", [{"SizeT": 2**31 - 1}, {"SizeT": 1000, "SizeZ": 1000}, {"SizeX": 10**15}], ids=str
)
def test_absurd_sizes_are_refused(path, sizes):
    with pytest.raises(FormatError, match=r"a\.ome\.tif .*(limit|too large)"):
        ga.open(write(path, document(image(**sizes)), planes(1)))


def test_lost_planes_are_an_error_where_lost_levels_can_be_left_out(path):
    sound = write(path, document(image(SizeC=2)), planes(2), steps=(2, 4)).read_bytes()
    with tifffile.TiffFile(path) as tiff:
        last = tiff.pages[1]
    path.write_bytes(sound[: last.subifds[1]])
    with pytest.warns(TruncatedFileWarning):
        assert [level.shape for level in ga.open(path, on_error="fill")] == [
            (2, 20, 30),
            (2, 10, 15),
        ]
    path.write_bytes(sound[: last.offset])
    with pytest.raises(FormatError, match="cut off before directory 1"):
        ga.open(path)


def test_aperio_text_in_a_converted_file(path):
    about = element("Description", "Aperio Image Library v1|MPP = 9")
    write(path, document(image(after=about, PhysicalSizeX=1, PhysicalSizeY=1)), planes(1))
    assert ga.open(path).mpp == (1, 1)
    assert ga.open(path).properties["ome.Description"].startswith("Aperio")


def test_public_files_have_the_pixel_size_of_their_manifest(public_data):
    for path, listed in files.public_files(public_data, "ome-tiff"):
        assert layout_of(path).format == "ome-tiff"
        is_annotated = "<XMLAnnotation" in tifffile.tiffcomment(path)
        assert layout_of(path).unread == ("the annotations",) * is_annotated
        assert ga.open(path).mpp == (listed["mpp"] and tuple(listed["mpp"]))


def test_fuzzed_files_read_or_are_refused(path):
    zero, one, two = (f"{n:09}" for n in range(3))  # With room for larger numbers.
    places = ({"IFD": zero, "FirstZ": zero}, {"IFD": two, "FirstZ": one})
    entries = [entry("a", path.name, PlaneCount=two, **place) for place in places]
    sizes = {"SizeC": two, "SizeZ": two, "PhysicalSizeX": one}
    inner = element("Channel", Color=16711935) * 2 + "".join(entries)
    omes.fuzz(write(path, document(image(inner, **sizes), uuid="a"), planes(4), steps=(2,)), 150)
