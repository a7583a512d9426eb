"""What OME-XML says of an image that its description has no place for."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from gpuarrays.model.ome import CREATOR, DISCRETE, MARKS, PHOTOGRAPH, PROPERTIES

_ROOT = {
    "ROI": "the regions of interest",
    "Instrument": "the details of the instrument",
    **dict.fromkeys(("Experimenter", "ExperimenterGroup"), "the experimenter"),
    **dict.fromkeys(("Project", "Dataset", "Folder"), "the project, data set or folder"),
    "Experiment": "the details of the experiment",
    "Screen": "the screen and its reagents",
    "Rights": "the statement of rights",
}
_PYRAMID_NOTE = "openmicroscopy.org/PyramidResolution"
"""Bio-Formats repeats the sizes of the levels there."""
_LAYOUT_OF_A_PLATE = {
    *("ID", "Rows", "Columns", "RowNamingConvention", "ColumnNamingConvention"),
    *("Row", "Column", "Index", "FieldIndex"),
}
_WAVELENGTHS = {"ExcitationWavelength", "EmissionWavelength"}
_OF_A_CHANNEL = {"ID", "Name", "Color", "SamplesPerPixel", *_WAVELENGTHS}


def in_document(root: Element, *, is_plate: bool) -> Iterator[str]:
    """What concerns all its images. `is_plate` says whether they are named as fields."""
    is_ours = root.get("Creator") == CREATOR
    parts = (each for each in root if not (is_ours and _is_only_a_power(each)))
    yield from (_ROOT[each.tag] for each in parts if each.tag in _ROOT)
    notes = root.iterfind("StructuredAnnotations/*")
    known = {_PYRAMID_NOTE, MARKS, PROPERTIES, DISCRETE, PHOTOGRAPH}
    if any(note.get("Namespace") not in known for note in notes):
        yield "the annotations"
    for plate in root.iterfind("Plate"):
        if not is_plate and plate.find("Well") is not None:
            yield "the layout of the plate"
        elif any(_stated(each) - _LAYOUT_OF_A_PLATE or _has_text(each) for each in plate.iter()):
            yield "the details of the plate and its wells"


def in_image(image: Element, names: Sequence[str | None]) -> Iterator[str]:
    """`names` are those that its channels were given."""
    if any(label.get("Name") for label in image.iterfind("StageLabel")):
        yield "the name of the stage position"
    if any(map(_stated, image.iterfind("ImagingEnvironment"))):
        yield "the imaging environment"
    if any("ExposureTime" in plane.attrib for plane in image.iterfind("Pixels/Plane")):
        yield "the exposure times"
    kept = {None, "", *names}
    for channel in image.iterfind("Pixels/Channel"):
        stated = _stated(channel)
        if (name := channel.get("Name") or channel.get("Fluor")) not in kept:
            yield "the names of the channels"
        if stated & _WAVELENGTHS:
            yield "the wavelengths of the channels"
        if name == channel.get("Fluor"):
            stated.discard("Fluor")
        if stated - _OF_A_CHANNEL or any(len(each) or each.attrib for each in channel):
            yield "the settings of the channels"


def _stated(element: Element) -> set[str]:
    """Its attributes that have a value. A unit is part of another attribute."""
    return {name for name, value in element.items() if value and not name.endswith("Unit")}


def _is_only_a_power(element: Element) -> bool:
    """Whether it is an instrument of which only the magnification is given, which is read."""
    stated = {name for each in element.iter() for name in _stated(each)}
    return element.tag == "Instrument" and stated <= {"ID", "NominalMagnification"}


def _has_text(element: Element) -> bool:
    return bool((element.text or "").strip())
