"""Which well and field of a plate each image shows."""

import string
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from gpuarrays.formats import xml
from gpuarrays.model import Plate

_MOST_ROWS = 1 << 16
"""Or columns."""


def fields_of(root: Element, images: Sequence[Element]) -> tuple[Plate, list[str]] | None:
    """The plate and a name such as "B/2/0" for each image, if all are fields of that one plate."""
    ids = [image.get("ID") for image in images]
    for plate in root.iterfind("Plate"):
        try:
            wells = [
                (xml.integer(well, "Row"), xml.integer(well, "Column"), well)
                for well in plate.iterfind("Well")
            ]
            rows = _names(plate, "Row", "letter", [row for row, _, _ in wells])
            columns = _names(plate, "Column", "number", [column for _, column, _ in wells])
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


def _names(plate: Element, axis: str, default: str, used: Sequence[int]) -> tuple[str, ...]:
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
