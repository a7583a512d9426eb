"""Which files of a folder belong together."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO, Self

from pydicom.dataset import Dataset

from gpuarrays.errors import FileChangedError, OpenError, StoragePermissionError
from gpuarrays.formats import limits, text
from gpuarrays.formats.base import Files, Memo, UnreadableError
from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.header import Header
from gpuarrays.model import FileKey

_PREAMBLE, _MAGIC = 128, b"DICM"
_AFTER_SERIES_UID = 0x0020000F
_AFTER_ORIGIN = 0x00480009
_SAME_PLACE = 0.25
"""In millimetres. The origin of a coarse level may be off by half of one of its pixels."""
_SLIDE_CLASSES = ("1.2.840.10008.5.1.4.1.1.77.1.6", "1.2.840.10008.5.1.4.1.1.77.1.9")
"""Whole-slide microscopy, and its confocal twin."""
_ASSOCIATED = {"LABEL": "label", "OVERVIEW": "macro", "THUMBNAIL": "thumbnail", "LOCALIZER": ""}


@dataclass(frozen=True)
class Outline:
    """As much of a picture as tells which pyramid it belongs to."""

    size: tuple[int, ...]
    frame: tuple[int, ...]
    samples: tuple[int, ...]
    """Their number, their bits and their sign."""
    origin: tuple[float, ...]
    """Where its first pixel lies on the glass, in millimetres. Empty if that is unknown."""

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        frame = tuple(values.integer(dataset, name) for name in ("Rows", "Columns"))
        size = tuple(values.integer(dataset, f"TotalPixelMatrix{n}") for n in ("Rows", "Columns"))
        kind = {"SamplesPerPixel": 1, "BitsAllocated": 0, "PixelRepresentation": 0}
        samples = tuple(values.integer(dataset, *each) for each in kind.items())
        corner = values.item(dataset, "TotalPixelMatrixOriginSequence")
        x, y = (
            text.number(values.string(corner, f"{a}OffsetInSlideCoordinateSystem")) for a in "XY"
        )
        return cls(
            size if any(size) else frame, frame, samples, () if x is None or y is None else (x, y)
        )

    def has_level(self, other: "Outline") -> bool:
        """Whether that has the same place, samples and shape. Either may be padded."""
        if self.origin and other.origin and math.dist(self.origin, other.origin) > _SAME_PLACE:
            return False
        (height, width), (rows, columns) = other.size, other.frame
        skew = abs(height * self.size[1] - width * self.size[0])
        most = max(rows * self.size[1], columns * self.size[0])
        if not any(
            length % (step or 1) for length, step in zip(self.size, self.frame, strict=True)
        ):
            most += max(self.frame[0] * width, self.frame[1] * height)
        return self.samples == other.samples and skew <= most


@dataclass(frozen=True)
class Member:
    """A whole-slide instance, as far as the start of its header tells."""

    file: FileKey
    series: str | None
    """The series' UID, which may be empty. None if the file cannot be read that far."""
    associated: str | None = None
    """The name of its image, unless it is part of a pyramid. Empty if that has no name here."""
    outline: Outline | None = None
    """None if the file cannot be read that far."""


_members: Memo[Member | None] = Memo(limits.MOST_FILES)


def identify(files: Files, file: FileKey) -> Member | None:
    """None for any file that is not a whole-slide instance."""
    if file.size < _PREAMBLE + len(_MAGIC):
        return None
    member = _members.get(file, lambda: _identify(files, file))
    return member and replace(member, file=file)


def _identify(files: Files, file: FileKey) -> Member | None:
    with files.open(file) as stream:
        is_dicom = stream.read(_PREAMBLE + len(_MAGIC)).endswith(_MAGIC)
        return _member(stream, file) if is_dicom else None


def neighbours(files: Files) -> list[Member]:
    """The whole-slide instances in the folder, by name."""
    return [member for file in files.neighbours() if (member := _neighbour(files, file))]


def _neighbour(files: Files, file: FileKey) -> Member | None:
    if file.size:
        with suppress(OpenError, StoragePermissionError, FileChangedError):
            return identify(files, file)
    # Its name is all there is to go by.
    return Member(file, None) if file.path.lower().endswith(".dcm") else None


def _member(stream: BinaryIO, file: FileKey) -> Member | None:
    header = Header(stream, file)
    try:
        dataset = header.start(until=_AFTER_SERIES_UID)
    except UnreadableError:
        stream.seek(0)
        start = stream.read(1024)
        return Member(file, None) if any(uid.encode() in start for uid in _SLIDE_CLASSES) else None
    kind = values.string(dataset, "SOPClassUID")
    stored_as = values.string(dataset.file_meta, "MediaStorageSOPClassUID")
    if kind not in _SLIDE_CLASSES and stored_as not in _SLIDE_CLASSES:
        return None
    flavours = (value.upper() for value in values.strings(dataset, "ImageType"))
    associated = next((_ASSOCIATED[each] for each in flavours if each in _ASSOCIATED), None)
    series = values.string(dataset, "SeriesInstanceUID") if header.next else None
    with suppress(UnreadableError):
        header = Header(stream, file)
        dataset = header.start(until=_AFTER_ORIGIN)
        if header.next:
            return Member(file, series, associated, Outline.of(dataset))
    return Member(file, series, associated)
