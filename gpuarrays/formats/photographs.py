"""Which images of an OME data set are photographs of the slide, which may show a patient's name."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Bio-Formats writes "label image", "macro image" or "overview", at times after the file's name.
_NAME = re.compile(
    r"(?:.*\[|.* - )?(?:slide[ _]?)?(label|macro|overview|thumbnail)(?:[ _]?image)?\]?"
)
_LOOSE_NAME = re.compile(r"(?:slide[ _]?)?(label|barcode|macro|overview|preview)[ _#]*\d*")
_NUMBERED = re.compile(r"series \d+|.+ #\d+")
"""Bio-Formats' names for an image that it knows nothing of."""
_ROLES = {"overview": "macro", "preview": "macro", "barcode": "label"}
_SMALLEST_SCAN, _LARGEST_PHOTOGRAPH = 1 << 20, 1 << 24
"""In pixels."""
_SLIDE_SHAPE = 1.8
"""A picture of the whole slide is at least this many times as long as it is wide."""


@dataclass(frozen=True)
class Sketch:
    """What can be told of an image without its pixels."""

    name: str
    height: float
    width: float
    channels: float
    planes: float
    dtype: str
    is_calibrated: bool

    @property
    def area(self) -> float:
        return self.height * self.width

    @property
    def is_colour(self) -> bool:
        return self.dtype == "uint8" and self.channels in (3, 4) and self.planes == 1


def role_named(name: str) -> str | None:
    """Whether the name is that of a "label", a "macro" or a "thumbnail"."""
    found = _NAME.fullmatch(name.strip().lower())
    return _ROLES.get(found[1], found[1]) if found else None


def role_by_shape(aspect: float, of_the_scan: float) -> str:
    """For a photograph that has no name. Each is a width over a height."""
    if abs(aspect - of_the_scan) <= 0.02 * of_the_scan:
        return "thumbnail"
    return "label" if 1 / _SLIDE_SHAPE < aspect < _SLIDE_SHAPE else "macro"


def unread_of(roles: Iterable[str]) -> tuple[str, ...]:
    """A phrase for a conversion to print, if several have the same role."""
    are_alike = any(count > 1 for count in Counter(roles).values())
    return ("all but the first photograph of each kind",) * are_alike


def may_name_one(name: str) -> bool:
    return any(form.fullmatch(name.strip().lower()) for form in (_NAME, _LOOSE_NAME, _NUMBERED))


def roles_of(images: Sequence[Sketch]) -> list[str | None]:
    """None for each that is no photograph. They are never all photographs."""
    largest = max(images, key=lambda image: image.area, default=None)
    roles = [_role(image, largest or image) for image in images]
    return [None] * len(roles) if all(roles) else roles


def _role(image: Sketch, largest: Sketch) -> str | None:
    """A stack that is called "overview", or a mask that is called "label", is an image."""
    name = image.name.strip().lower()
    is_plain = image.planes == 1 and image.channels in (1, 3) and image.dtype in ("uint8", "uint16")
    is_a_scan = image.area == largest.area and image.is_calibrated
    if not (is_plain or image.is_colour) or (is_a_scan and "overview" in name):
        return None
    if role := role_named(name):
        return role
    if not image.is_colour or image.area == largest.area:
        return None
    if found := _LOOSE_NAME.fullmatch(name):
        return _ROLES.get(found[1], found[1])
    beside_a_scan = largest.is_colour and largest.is_calibrated and largest.area >= _SMALLEST_SCAN
    is_snapshot = not image.is_calibrated and image.area <= _LARGEST_PHOTOGRAPH
    if beside_a_scan and is_snapshot and _NUMBERED.fullmatch(name):
        return role_by_shape(image.width / image.height, largest.width / largest.height)
    return None
