"""The images that go into one output: one alone, several series, or a plate."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuarrays.model import Plate
from gpuarrays.writing.image import Contents, Image
from gpuarrays.writing.omissions import Omissions

_FIELD = re.compile(r"[A-Za-z0-9]+/[A-Za-z0-9]+/[A-Za-z0-9][\w.-]*", re.ASCII)


def are_fields(names: Sequence[str]) -> bool:
    """Whether OME-NGFF allows them as the paths of a plate's images."""
    return all(map(_FIELD.fullmatch, names))


@dataclass(frozen=True)
class Collection:
    members: Mapping[str, Contents]
    """By their numbers, or as "ROW/COLUMN/FIELD". A lone image has an empty name."""
    left_out: Omissions = field(default_factory=Omissions)
    plate: Plate | None = None
    acquisitions: Mapping[str, int] = field(default_factory=dict)
    first: str | None = None
    """The name of the image that opens by default, if that is not the first."""

    @property
    def images(self) -> Iterator[Image]:
        return (image for contents in self.members.values() for image in contents.images)
