"""Frames that the host decodes. No stream is given more memory than a frame takes."""

import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom.pixels.processing import convert_color_space

from gpuarrays.bitstreams import jpeg2000, pictures
from gpuarrays.bitstreams.jpeg import END_OF_IMAGE, START_OF_IMAGE, Header, check_scan
from gpuarrays.formats.dicom.pixels import Pixels


def native(pixels: Pixels, data: bytes) -> NDArray[Any]:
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


def rle(pixels: Pixels, data: bytes) -> NDArray[Any]:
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


def jpeg(pixels: Pixels, data: bytes) -> NDArray[Any]:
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


def jpeg_ls(pixels: Pixels, data: bytes) -> NDArray[Any]:
    # CharLS takes many seconds over a stream that ends in no marker.
    data += END_OF_IMAGE
    return _in_rgb(pixels, imagecodecs.jpegls_decode(data, out=_room(pixels)))


def jpeg_xl(pixels: Pixels, data: bytes) -> NDArray[Any]:
    return np.asarray(imagecodecs.jpegxl_decode(data, 0, keeporientation=True, out=_room(pixels)))


def jpeg_2000(pixels: Pixels, data: bytes) -> NDArray[Any]:
    """With either block coder."""
    return jpeg2000.decode(data, pixels.shape, pixels.dtype, ycbcr=pixels.plain_ycbcr)


def _room(pixels: Pixels) -> Any:
    """imagecodecs refuses a stream that would not fit this, before it decodes any of it."""
    return bytearray(pixels.size)


def _in_rgb(pixels: Pixels, frame: NDArray[Any]) -> NDArray[Any]:
    """For the encodings that know nothing of colour."""
    return convert_color_space(frame, "YBR_FULL", "RGB") if pixels.ycbcr else frame
