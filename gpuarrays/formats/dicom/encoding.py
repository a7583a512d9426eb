"""Who decodes the frames of each transfer syntax."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.config import IGNORE
from pydicom.uid import UID

from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.dicom import decoders
from gpuarrays.formats.dicom.frames import join_fragments
from gpuarrays.formats.dicom.pixels import Pixels
from gpuarrays.model import Delegated, Jpeg, Jpeg2000, Raw

_Decoder = Callable[[Pixels, bytes], NDArray[Any]]

_CODECS: dict[str, tuple[_Decoder, str]] = {
    Raw.name: (decoders.native, "1.98"),
    Jpeg.name: (decoders.jpeg, "4.50 4.51 4.53 4.55"),
    "lossless jpeg": (decoders.jpeg, "4.57 4.70"),
    "jpeg-ls": (decoders.jpeg_ls, "4.80 4.81"),
    Jpeg2000.name: (decoders.jpeg_2000, "4.90 4.91 4.92 4.93"),
    "jpegxl": (decoders.jpeg_xl, "4.110 4.111 4.112"),
    "htj2k": (decoders.jpeg_2000, "4.201 4.202 4.203"),
    "rle": (decoders.rle, "5"),
}
"""Each codec's decoder, and how the UIDs of its transfer syntaxes end."""
_NAMES = {"": Raw.name} | {
    f"1.2.840.10008.1.2.{end}": name for name, (_, ends) in _CODECS.items() for end in ends.split()
}


def for_reader(pixels: Pixels, planes: int) -> Raw | Jpeg | Jpeg2000 | None:
    """An encoding that the reader decodes itself, on either device, if the frames are in one."""
    if not (pixels.syntax or pixels.ycbcr or pixels.spare_bits or pixels.in_words):
        return Raw(swapped=not pixels.stored.isnative)
    if _name(pixels) == Jpeg.name and pixels.dtype == np.uint8 and pixels.samples in (1, 3):
        return Jpeg((b"",) * planes, ycbcr=pixels.ycbcr)
    if _name(pixels) == Jpeg2000.name and Jpeg2000.holds(pixels.dtype, pixels.samples):
        return None if pixels.spare_bits else Jpeg2000(ycbcr=pixels.plain_ycbcr)
    return None


def on_host(pixels: Pixels) -> Delegated:
    """It takes frames with the headers of their fragments."""
    name = _name(pixels)
    decoder, _ = _CODECS[name]

    def decode(data: bytes, number: int) -> NDArray[Any]:
        frame = decoder(pixels, join_fragments(data) if pixels.syntax else data)
        floats = frame.dtype.kind == "f", pixels.dtype.kind == "f"
        if frame.itemsize > pixels.dtype.itemsize or floats[0] != floats[1]:
            raise ValueError(f"its samples are {frame.dtype}, and the file declares {pixels.dtype}")
        frame = frame.reshape(*frame.shape[:2], -1).astype(pixels.dtype, copy=False)
        if frame.shape[2] != pixels.samples:
            raise ValueError(f"it has {frame.shape[2]} samples, and needs {pixels.samples}")
        return frame << pixels.spare_bits >> pixels.spare_bits if pixels.spare_bits else frame

    return Delegated(name, decode)


def _name(pixels: Pixels) -> str:
    if pixels.syntax not in _NAMES:
        known = UID(pixels.syntax, IGNORE).name
        raise UnreadableError(
            f"its frames have the transfer syntax {known!r}, which has no decoder"
        )
    return _NAMES[pixels.syntax]
