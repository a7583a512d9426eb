"""An OME-XML document, indexed once for all its images."""

import math
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import PureWindowsPath
from typing import NamedTuple, Self
from xml.etree.ElementTree import Element

from gpuarrays.formats import limits, text, xml
from gpuarrays.formats.base import UnreadableError, series_names
from gpuarrays.formats.photographs import Sketch, role_named, roles_of, unread_of
from gpuarrays.formats.tiff.ome import unread
from gpuarrays.model import Plate
from gpuarrays.model.ome import MARKS, PHOTOGRAPH

_MOST_ROWS = 1 << 16
"""Or columns."""


class Source(NamedTuple):
    """How the XML names a file. With both empty, it is the file that holds the XML."""

    uuid: str = ""
    name: str = ""

    @classmethod
    def of(cls, tiff_data: Element) -> Self:
        if (element := tiff_data.find("UUID")) is None:
            return cls()
        return cls((element.text or "").strip(), element.get("FileName", ""))


class Document:
    def __init__(self, root: Element) -> None:
        self.root = root
        self.described = [
            each for each in root.iterfind("Image") if each.find("Pixels") is not None
        ]
        """Every image, whether or not a TIFF file holds it."""
        placed = [each for each in self.described if each.find("Pixels/TiffData") is not None]
        self.is_placed = bool(placed)
        images = placed or (self.described if len(self.described) == 1 else [])
        fields = {each.get("ID") for each in root.iterfind("Plate/Well/WellSample/ImageRef")}
        guesses = zip(images, roles_of([*map(_sketch, images)]), strict=True)
        roles = {each: self._marked_role(each) or guess for each, guess in guesses}
        if all(roles.values()):  # There has to be an image to open.
            roles.pop(next(iter(roles), root), None)
        self.photographs = {
            each: role for each, role in roles.items() if role and each.get("ID") not in fields
        }
        self.images = sorted(
            images,
            key=lambda each: (each in self.photographs, bool(role_named(each.get("Name", "")))),
        )
        """By their numbers as series. Series 0 is the slide even if the label precedes it."""
        listed = self.images[: len(images) - len(self.photographs)]
        found = _plate_fields(root, listed)
        self.plate = found[0] if found else None
        self.names = series_names(found[1] if found else [each.get("Name") for each in listed])

    @cached_property
    def unread(self) -> tuple[str, ...]:
        phrases = dict.fromkeys(unread.in_document(self.root, is_plate=self.plate is not None))
        elsewhere = len(self.described) > len(self.images)
        return (
            *phrases,
            *["images whose pixels are in no TIFF file"] * elsewhere,
            *unread_of(self.photographs.values()),
        )

    @cached_property
    def most_planes(self) -> float:
        """In all its images. A plane of RGB counts as three."""
        sizes = (each.findall("Pixels")[0] for each in self.images)
        return sum(math.prod(text.number(p.get(f"Size{a}")) or 1 for a in "CZT") for p in sizes)

    @cached_property
    def sources(self) -> dict[Source, int]:
        """Each file, with the number of the first image that has planes in it."""
        found: dict[Source, int] = {}
        for number, image in enumerate(self.images):
            for entry in image.iterfind("Pixels/TiffData"):
                found.setdefault(Source.of(entry), number)
        if len(found) > limits.MOST_FILES:
            raise UnreadableError(f"it names over {limits.MOST_FILES} files, which is the limit")
        return found

    @cached_property
    def file_count(self) -> int:
        return len({source.name or source.uuid for source in self.sources})

    def with_name(self, name: str) -> list[Source]:
        """Those whose file has this `last_part`."""
        return self._by_name.get(name, [])

    def with_uuid(self, uuid: str) -> list[Source]:
        return self._by_uuid.get(uuid, [])

    def annotations(self, image: Element) -> list[Element]:
        ids = dict.fromkeys(each.get("ID") for each in image.iter("AnnotationRef"))
        return [self._annotations[each] for each in ids if each in self._annotations]

    def _marked_role(self, image: Element) -> str | None:
        tags = (each for each in self.annotations(image) if each.get("Namespace") == PHOTOGRAPH)
        return next((xml.text_at(tag, "Value") for tag in tags), None)

    @cached_property
    def marks(self) -> dict[str, str]:
        """What gpuarrays noted of a file that it wrote."""
        return entries_of(self._annotations.values(), MARKS)

    @cached_property
    def objectives(self) -> dict[str | None, Element]:
        return {each.get("ID"): each for each in self.root.iterfind("Instrument/Objective")}

    @cached_property
    def _annotations(self) -> dict[str | None, Element]:
        return {each.get("ID"): each for each in self.root.iterfind("StructuredAnnotations/*")}

    @cached_property
    def _by_name(self) -> dict[str, list[Source]]:
        found = defaultdict(list)
        for source in self.sources:
            found[last_part(source.name)].append(source)
        return found

    @cached_property
    def _by_uuid(self) -> dict[str, list[Source]]:
        found = defaultdict(list)
        for source in self.sources:
            found[source.uuid].append(source)
        return found


def entries_of(annotations: Iterable[Element], namespace: str) -> dict[str, str]:
    """Of the map annotations in a namespace."""
    maps = (note for note in annotations if note.get("Namespace") == namespace)
    return {each.get("K", ""): each.text or "" for note in maps for each in note.iter("M")}


def last_part(path: str) -> str:
    return PureWindowsPath(path).name.casefold()


def _sketch(image: Element) -> Sketch:
    pixels = image.findall("Pixels")[0]
    y, x, c, z, t = (text.number(pixels.get(f"Size{axis}")) or 1 for axis in "YXCZT")
    is_calibrated = text.positive(pixels.get("PhysicalSizeX")) not in (None, 1)
    dtype = pixels.get("Type", "uint8").lower()
    return Sketch(image.get("Name", ""), y, x, c, z * t, dtype, is_calibrated)


def _plate_fields(root: Element, images: Sequence[Element]) -> tuple[Plate, list[str]] | None:
    """The plate and a name such as "B/2/0" for each image, if all are fields of that one plate."""
    ids = [image.get("ID") for image in images]
    for plate in root.iterfind("Plate"):
        try:
            wells = [
                (xml.integer(well, "Row"), xml.integer(well, "Column"), well)
                for well in plate.iterfind("Well")
            ]
            rows = _line_names(plate, "Row", "letter", [row for row, _, _ in wells])
            columns = _line_names(plate, "Column", "number", [column for _, column, _ in wells])
        except xml.InvalidXmlError:
            continue
        names = {
            reference.get("ID"): f"{rows[row]}/{columns[column]}/{field}"
            for row, column, well in wells
            for field, sample in enumerate(well.iterfind("WellSample"))
            for reference in sample.iterfind("ImageRef")
        }
        if len({names[each] for each in ids if each in names}) == len(ids):
            return Plate(rows, columns), [names[each] for each in ids]
    return None


def _line_names(plate: Element, axis: str, default: str, used: Sequence[int]) -> tuple[str, ...]:
    count = max(xml.integer(plate, f"{axis}s", 0), max(used, default=-1) + 1)
    if count > _MOST_ROWS:
        raise xml.InvalidXmlError(f"its plate has {count} {axis.lower()}s")
    convention = plate.get(f"{axis}NamingConvention", "").strip().lower()
    in_letters = (convention if convention in ("letter", "number") else default) == "letter"
    return tuple(_letters(n) if in_letters else str(n) for n in range(1, count + 1))


def _letters(number: int) -> str:
    """A for 1, and AA after Z."""
    before, last = divmod(number - 1, len(string.ascii_uppercase))
    return (_letters(before) if before else "") + string.ascii_uppercase[last]
