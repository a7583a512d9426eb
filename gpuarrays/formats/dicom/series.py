"""Which files of a folder belong together."""

from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from gpuarrays.errors import FileChangedError, OpenError, StoragePermissionError
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.header import Header
from gpuarrays.model import FileKey

_PREAMBLE, _MAGIC = 128, b"DICM"
_AFTER_SERIES_UID = 0x0020000F
_SLIDE_CLASSES = ("1.2.840.10008.5.1.4.1.1.77.1.6", "1.2.840.10008.5.1.4.1.1.77.1.9")
"""Whole-slide microscopy, and its confocal twin."""
_ASSOCIATED = {"LABEL": "label", "OVERVIEW": "macro", "THUMBNAIL": "thumbnail", "LOCALIZER": ""}


@dataclass(frozen=True)
class Member:
    """A whole-slide instance, as far as the start of its header tells."""

    file: FileKey
    series: str | None
    """The series' UID, which may be empty. None if the file cannot be read that far."""
    associated: str | None = None
    """The name of its image, unless it is part of a pyramid. Empty if that has no name here."""


def identify(files: Files, file: FileKey) -> Member | None:
    """None for any file that is not a whole-slide instance."""
    if file.size < _PREAMBLE + len(_MAGIC):
        return None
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
    return Member(file, series, associated)
