"""Decodes the frames of each transfer syntax. No stream gets more memory than a frame takes."""

import struct
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom.config import IGNORE
from pydicom.pixels.processing import convert_color_space
from pydicom.uid import UID

from gpuarrays.bitstreams import jpeg2000, pictures
from gpuarrays.bitstreams.jpeg import END_OF_IMAGE, START_OF_IMAGE, Header, check_scan
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.dicom.frames import join_fragments
from gpuarrays.formats.dicom.instance import Pixels
from gpuarrays.model import Delegated, Jpeg, Jpeg2000, Raw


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


def _native(pixels: Pixels, data: bytes) -> NDArray[Any]:
    rows, columns, _ = pixels.shape
    if pixels.in_words:
        data = np.frombuffer(data, np.uint16).byteswap().tobytes()
    flat = np.frombuffer(data, pixels.stored, min(len(data), pixels.size) // pixels.dtype.itemsize)
    if pixels.ycbcr and len(data) < pixels.size:
        # Two pixels share their chroma, as Y, Y, Cb, Cr.
        frame = flat.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]].reshape(pixels.shape)
    elif pixels.planar:
        frame = flat.reshape(-1, rows, columns).transpose(1, 2, 0)
    else:
        frame = flat.reshape(pixels.shape)
    return _in_rgb(pixels, frame)


def _rle(pixels: Pixels, data: bytes) -> NDArray[Any]:
    """Each byte of each sample has a segment of its own, the most significant first."""
    rows, columns, samples = pixels.shape
    count, *starts = struct.unpack_from("<16I", data)
    if count != (needed := samples * pixels.dtype.itemsize) or count > len(starts):
        raise ValueError(f"it has {count} RLE segments, and needs {needed}")
    frame = np.empty((rows * columns, count), np.uint8)
    for n, (start, stop) in enumerate(zip(starts, [*starts[1:count], len(data)], strict=False)):
        # Some writers pad what they encode to an even length.
        segment = imagecodecs.packbits_decode(data[start:stop], out=len(frame) + 1)
        frame[:, n] = np.frombuffer(segment, np.uint8, len(frame))
    return _in_rgb(pixels, frame.view(pixels.dtype.newbyteorder(">")).reshape(pixels.shape))


def _jpeg(pixels: Pixels, data: bytes) -> NDArray[Any]:
    pictures.check_size(data, pixels.shape)
    if not (header := Header.of(data)).lossless:
        check_scan(data)
        stream = header.start(pixels.ycbcr) + data[len(START_OF_IMAGE) :]
        return np.asarray(imagecodecs.jpeg8_decode(stream))
    # libjpeg makes up the rest of a lossless scan in silence.
    if data.rfind(END_OF_IMAGE) < len(header.text):
        raise ValueError("its JPEG stream breaks off")
    # It converts no colours here, and must not be asked to.
    space = "RGB" if pixels.samples == 3 else None
    return _in_rgb(pixels, imagecodecs.jpeg8_decode(data, colorspace=space, outcolorspace=space))


def _jpeg_ls(pixels: Pixels, data: bytes) -> NDArray[Any]:
    # CharLS takes many seconds over a stream that ends in no marker.
    data += END_OF_IMAGE
    return _in_rgb(pixels, imagecodecs.jpegls_decode(data, out=_room(pixels)))


def _jpeg_xl(pixels: Pixels, data: bytes) -> NDArray[Any]:
    return np.asarray(imagecodecs.jpegxl_decode(data, 0, keeporientation=True, out=_room(pixels)))


def _jpeg_2000(pixels: Pixels, data: bytes) -> NDArray[Any]:
    """With either block coder."""
    return jpeg2000.decode(data, pixels.shape, pixels.dtype, ycbcr=pixels.plain_ycbcr)


def _room(pixels: Pixels) -> Any:
    """imagecodecs refuses a stream that would not fit this, before it decodes any of it."""
    return bytearray(pixels.size)


def _in_rgb(pixels: Pixels, frame: NDArray[Any]) -> NDArray[Any]:
    """For the encodings that know nothing of colour."""
    return convert_color_space(frame, "YBR_FULL", "RGB") if pixels.ycbcr else frame


_Decoder = Callable[[Pixels, bytes], NDArray[Any]]

_CODECS: dict[str, tuple[_Decoder, str]] = {
    Raw.name: (_native, "1.98"),
    Jpeg.name: (_jpeg, "4.50 4.51 4.53 4.55"),
    "lossless jpeg": (_jpeg, "4.57 4.70"),
    "jpeg-ls": (_jpeg_ls, "4.80 4.81"),
    Jpeg2000.name: (_jpeg_2000, "4.90 4.91 4.92 4.93"),
    "jpegxl": (_jpeg_xl, "4.110 4.111 4.112"),
    "htj2k": (_jpeg_2000, "4.201 4.202 4.203"),
    "rle": (_rle, "5"),
}
"""Each codec's decoder, and how the UIDs of its transfer syntaxes end."""
_NAMES = {"": Raw.name} | {
    f"1.2.840.10008.1.2.{end}": name for name, (_, ends) in _CODECS.items() for end in ends.split()
}
