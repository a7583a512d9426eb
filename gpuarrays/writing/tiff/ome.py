"""The OME-XML of a TIFF, and what it has no place for."""

import re
import string
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from gpuarrays.formats import text
from gpuarrays.model import Calibration, Channel, Description, Plate
from gpuarrays.model.layout import CHANNEL_COLOURS, RGB_NAMES
from gpuarrays.model.ome import CREATOR, DISCRETE, MARKS, PHOTOGRAPH, PROPERTIES, VERSION
from gpuarrays.slide.metadata import measured
from gpuarrays.writing import ome_xml
from gpuarrays.writing.collection import Collection
from gpuarrays.writing.container import StoredPyramid
from gpuarrays.writing.image import Image
from gpuarrays.writing.tiff.levels import TiffLevel

_MAGNIFICATIONS = (
    *("aperio.AppMag", "hamamatsu.SourceLens", "leica.objective", "ome.NominalMagnification"),
    *("openslide.objective-power", "ventana.Magnification"),
)
_POSITIONS = {"x": "PositionX", "y": "PositionY", "z": "PositionZ", "t": "DeltaT"}


def document(
    collection: Collection, pyramids: Sequence[StoredPyramid[TiffLevel]], marks: Mapping[str, str]
) -> bytes:
    """The pyramids are the collection's members, and then any photographs."""
    root, notes = ome_xml.root(), Element("StructuredAnnotations")
    root.set("Creator", CREATOR)
    _map(notes, MARKS, {"version": str(VERSION), **marks})
    if collection.plate:
        root.append(_plate(collection.plate, list(collection.members)))
    powers = [_magnification(pyramid.plan.image) for pyramid in pyramids]
    objectives = [*dict.fromkeys(filter(None, powers))]
    if objectives:
        SubElement(root, "Instrument", ID="Instrument:0").extend(
            Element("Objective", ID=f"Objective:{n}", NominalMagnification=each)
            for n, each in enumerate(objectives)
        )
    first_page = 0
    for number, (pyramid, power) in enumerate(zip(pyramids, powers, strict=True)):
        image, base = pyramid.plan.image, pyramid.levels[0]
        element, described = ome_xml.image(root, number, image), image.description
        if power:
            objective = Element("ObjectiveSettings", ID=f"Objective:{objectives.index(power)}")
            element[:0] = Element("InstrumentRef", ID="Instrument:0"), objective
        _pixels(element.findall("Pixels")[0], number, base, described, first_page)
        first_page += base.planes
        if described.properties:
            SubElement(element, "AnnotationRef", ID=_map(notes, PROPERTIES, described.properties))
        if pyramid.plan.method == "mode":
            SubElement(element, "AnnotationRef", ID=_tag(notes, DISCRETE, "discrete"))
        if number >= len(collection.members):
            SubElement(element, "AnnotationRef", ID=_tag(notes, PHOTOGRAPH, described.name))
    root.append(notes)
    return ome_xml.encoded(root)


def unheld(described: Description, samples: int) -> Iterator[str]:
    """What of a description is not written. `samples` is how many channels a tile holds."""
    channels = described.channels
    if any(each.window or each.limits or each.inverted or not each.active for each in channels):
        yield "the channels' windows and other display settings"
    elif {*described.first_view.items()} - {("model", "color"), ("model", "greyscale")}:
        yield "the plane that a viewer starts with"
    if samples > 1:
        names = zip(channels, (*RGB_NAMES, "alpha"), strict=False)
        if any(each.name and each.name.lower() != name for each, name in names):
            yield "the names of the channels, which copied tiles hold as RGB"
        colours = zip(channels, CHANNEL_COLOURS[:3], strict=False)
        if any(each.colour not in (None, colour) for each, colour in colours):
            yield "the colours of the channels, which are stored as RGB"
    for axis, at in described.calibrations.items():
        if at != Calibration() and axis not in _calibrations(described):
            yield f"the steps along {axis}, which have no known unit"
    if {*(described.label or ())} - {"version", "source"}:
        yield "the colours and properties of the labels"


def unheld_of_plate(collection: Collection) -> Iterator[str]:
    if plate := collection.plate:
        wells = [name.split("/") for name in collection.members]
        lines = (plate.rows, {w[0] for w in wells}), (plate.columns, {w[1] for w in wells})
        if not all(_convention([*listed, *used]) for listed, used in lines):
            yield "the names of the plate's rows and columns, which are numbered instead"
    if collection.acquisitions:
        yield "which acquisition each field belongs to"


def _calibrations(described: Description) -> dict[str, Calibration]:
    """In micrometres and seconds."""
    known = {axis: measured(axis, at) for axis, at in described.calibrations.items()}
    return {axis: at for axis, at in known.items() if at and axis in _POSITIONS}


def _pixels(
    pixels: Element, number: int, base: TiffLevel, described: Description, first_page: int
) -> None:
    calibrations = _calibrations(described)
    if "t" in calibrations:
        pixels.set("TimeIncrement", repr(float(calibrations["t"].step)))
    pixels.set("Interleaved", str(base.samples > 1).lower())
    counts = dict.fromkeys("tcz", 1) | dict(zip(base.plan.axes or "", base.grid[:-2], strict=False))
    channels = described.channels if base.samples == 1 else ()
    for n, channel in enumerate(channels or [Channel()] * counts["c"]):
        about = {"ID": f"Channel:{number}:{n}", "SamplesPerPixel": str(base.samples)}
        if channel.name:
            about["Name"] = channel.name
        if channel.colour:
            about["Color"] = str(int.from_bytes(bytes.fromhex(f"{channel.colour}FF"), signed=True))
        SubElement(pixels, "Channel", about)
    SubElement(pixels, "TiffData", IFD=str(first_page), PlaneCount=str(base.planes))
    if any(at.origin for at in calibrations.values()):
        for place in np.ndindex(*counts.values()):
            index = dict(zip(counts, place, strict=True))
            plane = SubElement(pixels, "Plane", {f"The{a.upper()}": str(index[a]) for a in index})
            for axis, at in calibrations.items():
                plane.set(_POSITIONS[axis], repr(float(at.origin + index.get(axis, 0) * at.step)))
                plane.set(f"{_POSITIONS[axis]}Unit", "s" if axis == "t" else "\N{MICRO SIGN}m")


def _magnification(image: Image) -> str | None:
    """QuPath takes it for that of level 0, so a resampled slide gets none."""
    scanned, described = image.made_from and image.made_from.layout.description, image.description
    if not (image.source or (scanned and scanned.mpp and scanned.mpp == described.mpp)):
        return None
    powers = (text.positive(described.properties.get(name)) for name in _MAGNIFICATIONS)
    return next((f"{power:g}" for power in powers if power), None)


def _map(notes: Element, namespace: str, entries: Mapping[str, str]) -> str:
    """Adds an annotation, and returns its ID."""
    note = SubElement(notes, "MapAnnotation", ID=_next_id(notes), Namespace=namespace)
    value = SubElement(note, "Value")
    for key, entry in entries.items():
        SubElement(value, "M", K=key).text = entry
    return note.attrib["ID"]


def _tag(notes: Element, namespace: str, value: str | None) -> str:
    note = SubElement(notes, "TagAnnotation", ID=_next_id(notes), Namespace=namespace)
    SubElement(note, "Value").text = value
    return note.attrib["ID"]


def _next_id(notes: Element) -> str:
    return f"Annotation:{len(notes)}"


def _plate(plate: Plate, fields: Sequence[str]) -> Element:
    wells: dict[tuple[str, ...], list[int]] = {}
    for number, name in enumerate(fields):
        wells.setdefault(tuple(name.split("/")[:2]), []).append(number)
    element, places = Element("Plate", ID="Plate:0"), []
    for n, (axis, listed) in enumerate([("Row", plate.rows), ("Column", plate.columns)]):
        names = [*dict.fromkeys([*listed, *(well[n] for well in wells)])]
        convention = _convention(names)
        places.append({name: _place(name) if convention else at for at, name in enumerate(names)})
        element.set(f"{axis}s", str(max(places[n].values()) + 1))
        element.set(f"{axis}NamingConvention", convention or "number")
    for n, ((row, column), images) in enumerate(wells.items()):
        place = {"Row": str(places[0][row]), "Column": str(places[1][column])}
        well = SubElement(element, "Well", place, ID=f"Well:{n}")
        for image in images:
            sample = SubElement(well, "WellSample", ID=f"WellSample:{image}", Index=str(image))
            SubElement(sample, "ImageRef", ID=f"Image:{image}")
    return element


def _convention(names: Sequence[str]) -> str | None:
    """OME has no names for a plate's rows or columns, only these two ways of counting them."""
    for convention, form in (("letter", "[A-Z]{1,2}"), ("number", "0*[1-9][0-9]{,3}")):
        if all(re.fullmatch(form, name) for name in names):
            return convention if len({*map(_place, names)}) == len({*names}) else None
    return None


def _place(name: str) -> int:
    """0 for "A" or "1"."""
    if name.isdigit():
        return int(name) - 1
    digits = [string.ascii_uppercase.index(letter) + 1 for letter in name]
    return int(np.polyval(digits, len(string.ascii_uppercase))) - 1
