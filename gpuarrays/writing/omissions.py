"""Says what a conversion does not keep of its source, by comparing the two."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuarrays import formats
from gpuarrays._util.printing import listed
from gpuarrays.model import Description
from gpuarrays.model.layout import is_identity
from gpuarrays.slide.stored import Stored
from gpuarrays.storage.location import files_round
from gpuarrays.writing.image import UNNAMED, Contents, Image

_MOST_NAMES = 200
_SAME_WAY = 1e-3
_IN_A_SEQUENCE = re.compile(r"(?<=Sequence)\[.*")
"""DICOM nests attributes, and the outermost stands for the rest."""


@dataclass(frozen=True)
class Omissions:
    text: tuple[str, ...] = ()
    photographs: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    """Each a phrase."""

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in [cls(), *parts]), strict=True)
        return cls(*(tuple(name for names in column for name in names) for column in columns))

    def __str__(self) -> str:
        """Empty if all is kept."""
        text = _listed(_IN_A_SEQUENCE.sub("", name) for name in self.text)
        photographs, labels = _listed(self.photographs), _listed(self.labels)
        phrases = [
            _listed(self.others, "; "),
            labels and f"label images: {labels}",
            photographs and f"photographs, which associated=True keeps: {photographs}",
            text and f"fields that may name a patient, which properties=True keeps: {text}",
        ]
        return "; ".join(filter(None, phrases))


def of_contents(contents: Contents, format: str) -> Omissions:
    """What is lost of the images that are slides. A plain array holds less than OME-Zarr."""
    images = [contents.image, *contents.labels.values()]
    found = [_of_image(image, is_plain=format == "array") for image in images]
    found += [Omissions(others=tuple(_of_directions(image, format))) for image in images]
    if source := contents.image.made_from:
        held = formats.label_paths(files_round(source.file), source.layout.group)
        kept = {name for name, label in contents.labels.items() if label.made_from}
        labels = tuple(name for name in held if held[name] and name.replace("/", "-") not in kept)
        photographs = tuple(n for n in source.layout.associated if n not in contents.associated)
        found.append(Omissions(photographs=photographs, labels=labels))
    return Omissions.merged(found)


def beside(slide: Stored) -> Omissions:
    """What a slide's file holds beyond that one image."""
    source, photographs = slide.source(0), []
    files, others, group = files_round(source.file), list[str](), ""
    for entry in slide.entries():
        if entry.kind == "photograph" and entry.series != source.series:
            photographs.append(entry.name)
        elif entry.kind == "image" and entry.series != source.series:
            others, group = ["the file's other series"], source.layout.group
            break
    place = ("its place in the plate",) * bool(source.layout.plate and not others)
    unread = formats.unread_in_store(files, group)
    return Omissions(photographs=tuple(photographs), others=(*others, *place, *unread))


def _of_image(image: Image, *, is_plain: bool) -> Omissions:
    given, kept, layout = image.given, image.description, image.made_from and image.made_from.layout
    plain_names = None, UNNAMED, layout and layout.group, kept.name
    is_telling = given.name not in plain_names and kept.label is None and not is_plain
    text = (
        *["the image's name"] * is_telling,
        *(name for name in given.properties if name not in kept.properties),
    )
    if not layout:
        return Omissions(text, others=tuple(_beyond_an_array(kept)) * is_plain)
    own = layout.levels[0].axes if image.source else image.axes or ""
    renamed = [(a, b) for a, b in zip(own, image.axes or own, strict=True) if a not in f"tczyx{b}"]
    others = (
        *layout.unread,
        *["the levels, pages or metadata that the file has lost"] * bool(layout.cut_off),
        *(f"the meaning of axis {old}, which is written as {new}" for old, new in renamed),
        *(_beyond_an_array(kept) if is_plain else ()),
        *["the ICC profile"] * bool(layout.description.icc_profile and not kept.icc_profile),
    )
    return Omissions(text, others=others)


def _of_directions(image: Image, format: str) -> Iterator[str]:
    kept, own = image.description.directions, image.given.directions
    affine = np.transpose([*(each.vector for each in kept.values())])
    sources = image.given, *([image.made_from.layout.description] if image.made_from else [])
    # A label image takes the place of its image, whatever its own file says.
    is_turned = image.description.label is not None and any(
        abs(a - b) > _SAME_WAY
        for axis in own.keys() & kept.keys()
        for a, b in zip(own[axis].vector[::-1], kept[axis].vector[::-1], strict=False)
    )
    if is_turned or (not kept and any(each.has_direction for each in sources)):
        yield "the direction and position in space, which no longer suit the axes or their steps"
    elif kept and format != "0.6":
        is_upright = is_identity(affine) and not any(any(each.offset) for each in kept.values())
        what = "anatomical orientation" if is_upright else "direction and position in space"
        yield f"the {what}, which OME-Zarr with format='0.6' keeps"


def _beyond_an_array(description: Description) -> Iterator[str]:
    calibrations = description.calibrations.values()
    if description.name not in (None, UNNAMED):
        yield "the image's name"
    if any(at.origin for at in calibrations):
        yield "the origin"
    if any(at.unit != "micrometer" and (at.unit or at.step != 1) for at in calibrations):
        yield "the steps that are no lengths, such as that in time"
    if description.first_view or any(each.colour or each.window for each in description.channels):
        yield "the channels' colours and windows"
    if description.label is not None:
        yield "the colours and properties of the labels"


def _listed(names: Iterable[str], between: str = ", ") -> str:
    return listed(list(dict.fromkeys(names)), _MOST_NAMES, between)
