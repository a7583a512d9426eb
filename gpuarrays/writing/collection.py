"""The images that go into one store: one alone, a bioformats2raw layout, or a plate."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

from gpuarrays._util.printing import printable
from gpuarrays.model import Plate
from gpuarrays.model.zarr import ATTRIBUTE, INDEX, LAYOUT, OME_XML, VERSION
from gpuarrays.writing import ngff
from gpuarrays.writing.arrays import group_documents
from gpuarrays.writing.image import Image
from gpuarrays.writing.omissions import Omissions
from gpuarrays.writing.output import Contents

_FIELD = re.compile(r"[A-Za-z0-9]+/[A-Za-z0-9]+/[A-Za-z0-9][\w.-]*", re.ASCII)
_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_PIXEL_TYPES = {"bool": "bit", "float32": "float", "float64": "double"} | {
    f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32)
}


def are_fields(names: Sequence[str]) -> bool:
    """Whether OME-NGFF allows them as the paths of a plate's images."""
    return all(map(_FIELD.fullmatch, names))


@dataclass(frozen=True)
class Collection:
    members: Mapping[str, Contents]
    """By their paths in the store. That of a lone image is empty."""
    left_out: Omissions = field(default_factory=Omissions)
    plate: Plate | None = None
    acquisitions: Mapping[str, int] = field(default_factory=dict)
    first: str | None = None
    """The name of the image that opens by default, if that is not the first."""

    @property
    def images(self) -> Iterator[Image]:
        return (image for contents in self.members.values() for image in contents.images)

    def documents(self, zarr_format: int, extras: Mapping[str, Any]) -> dict[str, Any]:
        """The metadata above the images' own, the root's last. A lone image has none."""
        if "" in self.members:
            return {}
        groups = self._plate(zarr_format, self.plate) if self.plate else self._series()
        *inner, (_, root) = (
            (path, ngff.nested(zarr_format, ome) if ome else {}) for path, ome in groups.items()
        )
        documents: dict[str, Any] = {} if self.plate else self._xml()
        for path, attributes in inner:
            documents |= group_documents(path, zarr_format, attributes)
        own = {"version": VERSION, **extras} | ({"series": self.first} if self.first else {})
        return documents | group_documents("", zarr_format, root | {ATTRIBUTE: own})

    def _series(self) -> dict[str, Any]:
        return {INDEX: {"series": list(self.members)}, "": {LAYOUT: 3}}

    def _plate(self, zarr_format: int, plate: Plate) -> dict[str, Any]:
        version = {"version": "0.4"} if zarr_format == 2 else {}
        wells: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for path in self.members:
            row, column, name = path.split("/")
            taken = {"acquisition": self.acquisitions[path]} if path in self.acquisitions else {}
            wells.setdefault((row, column), []).append({"path": name} | taken)
        rows, columns = (
            list(dict.fromkeys([*filter(str.isalnum, listed), *(well[n] for well in wells)]))
            for n, listed in enumerate((plate.rows, plate.columns))
        )
        described = version | {
            "rows": [{"name": name} for name in rows],
            "columns": [{"name": name} for name in columns],
            "wells": [
                {"path": f"{r}/{c}", "rowIndex": rows.index(r), "columnIndex": columns.index(c)}
                for r, c in wells
            ],
            "field_count": max(map(len, wells.values())),
        }
        if numbers := sorted({*self.acquisitions.values()}):
            described["acquisitions"] = [{"id": number} for number in numbers]
        return (
            {f"{r}/{c}": {"well": version | {"images": found}} for (r, c), found in wells.items()}
            | {row: {} for row, _ in wells}
            | {"": {"plate": described}}
        )

    def _xml(self) -> dict[str, bytes]:
        """Bio-Formats and napari find the images through it. It has no name for some dtypes."""
        root = ElementTree.Element("OME", xmlns=_SCHEMA)
        for number, contents in enumerate(self.members.values()):
            image = contents.image
            if image.dtype.name not in _PIXEL_TYPES:
                return {}
            lengths = dict(zip(image.axes or "", image.array.shape, strict=True))
            spacing = image.description.spacing
            name = printable(image.description.name or "")
            pixels = ElementTree.SubElement(
                ElementTree.SubElement(root, "Image", ID=f"Image:{number}", Name=name),
                "Pixels",
                {f"Size{axis.upper()}": str(lengths.get(axis, 1)) for axis in "xyzct"}
                | {f"PhysicalSize{a.upper()}": str(spacing[a]) for a in "xyz" if a in spacing},
                ID=f"Pixels:{number}",
                DimensionOrder="XYZCT",
                Type=_PIXEL_TYPES[image.dtype.name],
            )
            for n in range(lengths.get("c", 1)):
                ElementTree.SubElement(
                    pixels, "Channel", ID=f"Channel:{number}:{n}", SamplesPerPixel="1"
                )
            ElementTree.SubElement(pixels, "MetadataOnly")
        return {f"{INDEX}/{OME_XML}": ElementTree.tostring(root, "utf-8", xml_declaration=True)}
