"""Which format a file has, from its first bytes."""

import re
from dataclasses import dataclass

from gpuarrays.errors import FormatError
from gpuarrays.formats import openslide
from gpuarrays.formats.base import Files

_START_BYTES = 4096


@dataclass(frozen=True)
class Format:
    name: str
    module: str
    signature: bytes | None = None
    """A regular expression for the start of a file."""


RAW = Format("raw", "volumes.raw")
_ZARR = Format("Zarr", "zarr")
# The preamble of a DICOM file is free for other uses, and some hold a TIFF header there.
_DICOM = Format("DICOM", "dicom", rb".{128}DICM")
_OPENSLIDE = Format("slide", "openslide", openslide.SIGNATURE)
_TEXT = rb"(\xef\xbb\xbf)?\s*"
_LINE = rb"(\xef\xbb\xbf|[^\0]*[\r\n])?[ \t]*+"
_FORMATS = (
    # The pixels of these two can begin where DICOM has its mark.
    Format("NumPy", "volumes.npy", rb"\x93NUMPY"),
    Format("NRRD", "volumes.nrrd", _TEXT + rb"(?i:NRRD)\d"),
    _DICOM,
    Format("TIFF", "tiff", rb"II[*+]\0|MM\0[*+]"),
    Format("OME-XML", "tiff.ome.companion", _TEXT + rb"(?><\?.*?>\s*|<!--.*?-->\s*)*<(\w+:)?OME\s"),
    Format("MetaImage", "volumes.metaimage", _LINE + rb"(?i:NDims|ObjectType)[ \t]*+[=:]"),
    _OPENSLIDE,
)


def format_of(files: Files) -> Format:
    main = files.main
    if main.member or main.folder:
        return _ZARR if main.member else _DICOM
    with files.open(main) as file:
        start = file.read(_START_BYTES)
    for kind in _FORMATS:
        if kind.signature and re.match(kind.signature, start, re.DOTALL):
            return kind
    if openslide.recognises(files, start):
        return _OPENSLIDE
    found = f"it starts with {start[:8]!r}" if start else "it is empty"
    raise FormatError(f"{main.path} is not in a format that gpuarrays reads: {found}")
