"""The groups of a store, and the metadata that ties its arrays together."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from xml.etree import ElementTree

import numpy as np

from gpuarrays._util.printing import printable
from gpuarrays.model import Description, Plate
from gpuarrays.model.zarr import ATTRIBUTE, INDEX, LABELS, LAYOUT, OME_XML, VERSION
from gpuarrays.writing import ngff
from gpuarrays.writing.arrays import ZarrArray, group_documents
from gpuarrays.writing.image import Contents, Image
from gpuarrays.writing.omissions import Omissions
from gpuarrays.writing.pyramid import Options, Pyramid

_ASSOCIATED, _PROFILE = "associated", "icc_profile"
_FIELD = re.compile(r"[A-Za-z0-9]+/[A-Za-z0-9]+/[A-Za-z0-9][\w.-]*", re.ASCII)
_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_PIXEL_TYPES = {"bool": "bit", "float32": "float", "float64": "double"} | {
    f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32)
}


class Output:
    """The arrays and the metadata of one image, with its labels and photographs."""

    def __init__(self, contents: Contents, options: Options, path: str) -> None:
        self._contents, self._options, self._path, image = contents, options, path, contents.image
        if options.format == "array":
            self.main = Pyramid.plain(image, path, options)
        else:
            self.main = Pyramid.multiscale(image, path, options, like=contents.axes)
        beside = replace(options.lossless, levels=len(self.main.levels), downsample=None)
        self._labels = {
            name: Pyramid.multiscale(label, self._at(LABELS, name), beside, like=image.axes or "")
            for name, label in contents.labels.items()
        }
        self._others = [
            Pyramid.plain(other, self._at(_ASSOCIATED, name), beside)
            for name, other in contents.associated.items()
        ]
        # Profiles run to megabytes, which viewers should not have to fetch with the attributes.
        if profile := image.description.icc_profile:
            whole, values = replace(beside, chunks=len(profile)), np.frombuffer(profile, "u1")
            self._others.append(Pyramid.plain(Image(values), self._at(_PROFILE), whole))

    @property
    def pyramids(self) -> list[Pyramid]:
        return [self.main, *self._labels.values(), *self._others]

    @property
    def arrays(self) -> list[ZarrArray]:
        return [level for pyramid in self.pyramids for level in pyramid.levels]

    def documents(self, extremes: ngff.Extremes, marks: Mapping[str, Any]) -> dict[str, Any]:
        """The metadata files by their paths, the image's own last. That gets the `marks`."""
        zarr_format = self._options.zarr_format
        documents: dict[str, Any] = {}
        for array in self.arrays:  # The attribute tells a reader that no chunk was left out.
            documents |= array.documents({ATTRIBUTE: {"version": VERSION}}) if array.path else {}
        for name, label in self._labels.items():
            extras = {ATTRIBUTE: _extras(label.image.description, {})}
            documents |= self._group(self._at(LABELS, name), label, {}, extras)
        if self._labels:
            listing = ngff.nested(zarr_format, {LABELS: list(self._labels)})
            documents |= group_documents(self._at(LABELS), zarr_format, listing)
        if self._contents.associated:
            documents |= group_documents(self._at(_ASSOCIATED), zarr_format, {})
        description = self.main.image.description
        paths = {name: f"{_ASSOCIATED}/{name}" for name in self._contents.associated}
        more = {**marks, "associated": paths}
        if self._options.format == "array":
            names = [channel.name or "" for channel in description.channels]
            more |= {"spacing": description.spacing, "channel_names": names}
            more["discrete"] = description.discrete or description.label is not None
            extras = {ATTRIBUTE: _extras(description, more)}
            return documents | self.main.levels[0].documents(extras)
        extras = {ATTRIBUTE: _extras(description, more)}
        return documents | self._group(self._path, self.main, extremes, extras)

    def _at(self, *names: str) -> str:
        return posixpath.join(self._path, *names)

    def _group(
        self, path: str, pyramid: Pyramid, extremes: ngff.Extremes, extras: Mapping[str, Any]
    ) -> dict[str, Any]:
        description = pyramid.image.description
        attributes = ngff.image_attributes(pyramid.levels, description, pyramid.method, extremes)
        return group_documents(path, self._options.zarr_format, {**attributes, **extras})


def _extras(description: Description, more: Mapping[str, Any]) -> dict[str, Any]:
    extras = {
        "version": VERSION,
        "properties": dict(description.properties),
        "icc_profile": description.icc_profile and _PROFILE,
        **more,
    }
    return {key: value for key, value in extras.items() if value}


def are_fields(names: Sequence[str]) -> bool:
    """Whether OME-NGFF allows them as the paths of a plate's images."""
    return all(map(_FIELD.fullmatch, names))


@dataclass(frozen=True)
class Collection:
    """The images that go into one store: one alone, a bioformats2raw layout, or a plate."""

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
