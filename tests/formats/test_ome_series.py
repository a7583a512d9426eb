"""OME-XML with several images: their names, and which of them a file opens as."""

import json
import shutil

import pytest
import tifffile
from numpy.testing import assert_array_equal

import gpuarrays as ga
from gpuarrays import formats
from gpuarrays.errors import FormatError
from gpuarrays.formats import xml
from gpuarrays.model import Plate
from gpuarrays.storage.location import files_round, key_of
from tests.support.omes import document, element, entry, image, planes, write

PIXELS = planes(3)


def layout_of(path, series=None):
    return formats.read_layout(files_round(key_of(path)), series)


def read(path, series=None):
    return ga.open(path, series=layout_of(path, series).series, device="cpu")[0].compute()


def positions(folder, companion=None, roots=("p0", "p1", "p2"), noted=False):
    """A file for each image. Micro-Manager has `noted` each file's name in it."""
    paths = [folder / f"P{n}.ome.tif" for n in range(3)]
    images = [image(entry(f"p{n}", path.name), f"Pos{n}") for n, path in enumerate(paths)]
    stub = element("BinaryOnly", MetadataFile=companion, UUID="urn:uuid:meta")
    for path, root, page in zip(paths, roots, PIXELS, strict=True):
        parts = [stub] if companion and companion != path.name else images
        note = [(51123, "s", 0, json.dumps({"FileName": path.name}), False)] * noted
        write(path, document(*parts, uuid=root), [page], extratags=note)
    if companion and not (folder / companion).exists():
        (folder / companion).write_text(document(*images, uuid="meta"))
    return paths


def well(row, column, *numbers):
    samples = (element("WellSample", element("ImageRef", ID=f"i{n}")) for n in numbers)
    return element("Well", "".join(samples), Row=row, Column=column)


def with_plate(path, *plates, last="c"):
    names = ("a", None, last)
    images = [image(entry(IFD=n), name, ID=f"i{n}") for n, name in enumerate(names)]
    return write(path / "plate.ome.tif", document(*plates, *images), PIXELS)


@pytest.mark.parametrize("companion", [None, "set.companion.ome", "P1.ome.tif"])
@pytest.mark.parametrize("roots", [("p0", "p1", "p2"), ("p0",) * 3, (None,) * 3], ids=str)
def test_a_file_opens_as_the_image_that_it_holds(tmp_path, web, companion, roots):
    for n, path in enumerate(positions(tmp_path, companion, roots)):
        for place in (path, f"{web.url}/{path.name}"):
            assert_array_equal(read(place), PIXELS[n])
        assert layout_of(path).series_names == ("Pos0", "Pos1", "Pos2")
        assert_array_equal(read(path, 0), PIXELS[0])
        assert_array_equal(read(path, "Pos1"), PIXELS[1])
    assert layout_of(tmp_path / (companion or "P0.ome.tif")).series == (companion == "P1.ome.tif")


@pytest.mark.parametrize("move", [shutil.move, shutil.copy])
@pytest.mark.parametrize(
    "options",
    [{}, {"companion": "set.companion.ome"}, {"roots": (None,) * 3, "noted": True}],
    ids=["UUID", "companion", "Micro-Manager"],
)
def test_a_renamed_file_opens_as_its_own_image(tmp_path, options, move):
    renamed = move(positions(tmp_path, **options)[2], tmp_path / "best.tif")
    assert_array_equal(read(renamed), PIXELS[2])
    assert layout_of(renamed).description.name == "Pos2"


def test_a_renamed_file_that_nothing_identifies_does_not_open_as_another(tmp_path):
    renamed = positions(tmp_path, roots=(None,) * 3)[2].rename(tmp_path / "best.tif")
    with pytest.raises(FormatError, match="names this file for none"):
        read(renamed)
    assert_array_equal(read(renamed, 1), PIXELS[1])


def test_a_file_with_parts_of_several_images_opens_as_the_first_of_them(tmp_path):
    stacks = [entry("b", "b.tif", IFD=n) + entry("c", "c.tif", IFD=n, FirstC=1) for n in range(2)]
    images = [image(entry("a", "a.tif")), *(image(each, SizeC=2) for each in stacks)]
    pixels = planes(3, 2)
    for name, pages in zip("abc", pixels, strict=True):
        write(tmp_path / f"{name}.tif", document(*images, uuid=name), pages)
    assert_array_equal(read(tmp_path / "c.tif"), pixels[1:, 0])


def test_photographs_are_not_listed_and_images_with_their_names_are(tmp_path):
    images = [
        image(entry(IFD=0), "Slide Label"),
        image(entry(IFD=1)),
        image(entry(IFD=1, PlaneCount=2), "overview", SizeZ=2),
    ]
    path = write(tmp_path / "a.tif", document(*images), PIXELS)
    assert layout_of(path).series_names == ("0", "overview")
    assert list(layout_of(path).associated) == ["label"]
    assert_array_equal(read(path, 2), PIXELS[0])
    alone = write(tmp_path / "b.tif", document(images[0]), PIXELS)
    assert layout_of(alone).series_names == ("Slide Label",)


@pytest.mark.parametrize(
    ("attributes", "names", "counts"),
    [
        ({}, ("B/2/1", "AB/1/0", "B/2/0"), (28, 2)),
        ({"Rows": 32, "Columns": 48}, ("B/2/1", "AB/1/0", "B/2/0"), (32, 48)),
        (
            {"RowNamingConvention": "number", "ColumnNamingConvention": "letter"},
            ("2/B/1", "28/A/0", "2/B/0"),
            (28, 2),
        ),
    ],
)
def test_the_fields_of_a_plate(tmp_path, attributes, names, counts):
    plate = element("Plate", well(1, 1, 2, 0) + well(0, 0) + well(27, 0, 1), **attributes)
    layout = layout_of(path := with_plate(tmp_path, plate, last="overview"))
    assert layout.series_names == names
    assert (len(layout.plate.rows), len(layout.plate.columns)) == counts
    assert not layout.unread
    for name, pixels in zip(names, PIXELS, strict=True):
        assert_array_equal(read(path, name), pixels)


def test_a_plate_lists_its_empty_rows_and_columns(tmp_path):
    path = with_plate(tmp_path, element("Plate", well(0, 0, 0, 1, 2), Rows=2, Columns=3))
    assert layout_of(path).plate == Plate(("A", "B"), ("1", "2", "3"))


@pytest.mark.parametrize(
    "plates",
    [
        [well(0, 0, 0, 1)],
        [well(0, 0, 0, 1), well(0, 0, 2)],
        [well(0, 0, 0, 1) + well(0, 0, 2)],
        [well(0, 10**9, 0, 1, 2)],
        [well(None, 0, 0, 1, 2)],
    ],
    ids=["an image outside", "two plates", "a well twice", "huge", "no row"],
)
def test_images_that_are_not_one_plate_have_plain_names(tmp_path, plates):
    layout = layout_of(with_plate(tmp_path, *(element("Plate", each) for each in plates)))
    assert (layout.series_names, layout.plate) == (("a", "1", "c"), None)
    assert layout.unread == ("the layout of the plate",)


def test_the_xml_is_parsed_once_for_all_its_series(tmp_path, monkeypatch):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        for page in PIXELS:
            tiff.write(page)
    parsed, parse = [], xml.parse
    monkeypatch.setattr(xml, "parse", lambda text: parsed.append(text) or parse(text))
    assert [layout_of(path, n).series for n in range(3)] == [0, 1, 2]
    assert len(parsed) == 1


def test_a_first_image_that_was_never_written_is_not_replaced_by_the_second(tmp_path):
    path = write(tmp_path / "a.tif", document(image(entry(IFD=5)), image(entry(IFD=0))), PIXELS)
    with pytest.raises(FormatError, match="none of the planes"):
        read(path)
    assert_array_equal(read(path, 1), PIXELS[0])
