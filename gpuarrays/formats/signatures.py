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


_TEXT = rb"(\xef\xbb\xbf)?\s*"
_LINE = rb"(\xef\xbb\xbf|[^\0]*[\r\n])?[ \t]*+"
_PROLOGUE = rb"(?><\?.*?>\s*|<!--.*?-->\s*)*"

RAW = Format("raw", "volumes.raw")
ZARR = Format("Zarr", "zarr")
NUMPY = Format("NumPy", "volumes.npy", rb"\x93NUMPY")
NRRD = Format("NRRD", "volumes.nrrd", _TEXT + rb"(?i:NRRD)\d")
DICOM = Format("DICOM", "dicom", rb".{128}DICM")
TIFF = Format("TIFF", "tiff", rb"II[*+]\0|MM\0[*+]")
OME_XML = Format("OME-XML", "tiff.ome.companion", _TEXT + _PROLOGUE + rb"<(\w+:)?OME\s")
METAIMAGE = Format("MetaImage", "volumes.metaimage", _LINE + rb"(?i:NDims|ObjectType)[ \t]*+[=:]")
OPENSLIDE = Format("slide", "openslide", openslide.SIGNATURE)

# The pixels of the first two can begin where DICOM has its mark. The preamble of a DICOM file is
# free for other uses, and some hold a TIFF header there.
_IN_ORDER = (NUMPY, NRRD, DICOM, TIFF, OME_XML, METAIMAGE, OPENSLIDE)


def format_of(files: Files) -> Format:
    main = files.main
    if main.member or main.folder:
        return ZARR if main.member else DICOM
    if main.zipped and files.members(""):
        return ZARR
    with files.open(main) as file:
        start = file.read(_START_BYTES)
    for kind in _IN_ORDER:
        if kind.signature and re.match(kind.signature, start, re.DOTALL):
            return kind
    if openslide.recognises(files, start):
        return OPENSLIDE
    found = f"it starts with {start[:8]!r}" if start else "it is empty"
    if main.zipped and main.path.lower().endswith((".ozx", ".zip")):
        found = "it is a zip file with no Zarr store in it"
    raise FormatError(f"{main.path} is not in a format that gpuarrays reads: {found}")
