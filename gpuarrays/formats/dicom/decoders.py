"""Frames that the host decodes. No stream is given more memory than a frame takes."""

import struct
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom.pixels.processing import convert_color_space

from gpuarrays.formats import jpeg2000
from gpuarrays.formats.dicom.pixels import Pixels
from gpuarrays.model.jpeg import END_OF_IMAGE, FRAMES, segments

_LOSSLESS_FRAME = 0xC3
_LARGEST_MCU = 16
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_MOST_JPEG2000_TILES = 4096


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
    marker, sampling = check_jpeg(pixels, data)
    if marker == _LOSSLESS_FRAME:  # libjpeg converts no colours here, and must not be asked to.
        space = "RGB" if pixels.samples == 3 else None
        frame = imagecodecs.jpeg8_decode(data, colorspace=space, outcolorspace=space)
        return _in_rgb(pixels, frame)
    if pixels.samples == 3 and not pixels.ycbcr and len(set(sampling)) == 1:
        data = data[:2] + _ADOBE_RGB + data[2:]  # The stream's own markers overrule this one.
    return np.asarray(imagecodecs.jpeg8_decode(data))


def check_jpeg(pixels: Pixels, data: bytes) -> tuple[int, bytes]:
    """Returns the marker of a stream's frame, and the sampling of its components."""
    for marker, start, stop in segments(data):
        if marker in FRAMES:
            _check_size(pixels, *struct.unpack_from(">HHB", data, start + 1))
            # libjpeg makes up the rest of a lossless scan in silence.
            if marker == _LOSSLESS_FRAME and data.rfind(END_OF_IMAGE) < stop:
                raise ValueError("its JPEG stream breaks off")
            return marker, data[start + 7 : stop : 3]
    raise ValueError("it does not start with the headers of a JPEG stream")


def jpeg_ls(pixels: Pixels, data: bytes) -> NDArray[Any]:
    # CharLS takes many seconds over a stream that ends in no marker.
    data += END_OF_IMAGE
    return _in_rgb(pixels, imagecodecs.jpegls_decode(data, out=_room(pixels)))


def jpeg_xl(pixels: Pixels, data: bytes) -> NDArray[Any]:
    return np.asarray(imagecodecs.jpegxl_decode(data, 0, keeporientation=True, out=_room(pixels)))


def jpeg_2000(pixels: Pixels, data: bytes) -> NDArray[Any]:
    """With either block coder. OpenJPEG decodes before the size of its output is checked."""
    if (start := data.find(_CODESTREAM_START)) < 0:
        raise ValueError("it is not a JPEG 2000 stream")
    right, bottom, left, top, *tile, _, _, samples = struct.unpack_from(">8IH", data, start + 8)
    _check_size(pixels, bottom - top, right - left, samples)
    if (right // max(1, tile[0])) * (bottom // max(1, tile[1])) > _MOST_JPEG2000_TILES:
        raise ValueError("its JPEG 2000 stream has too many tiles to be true")
    frame = np.asarray(imagecodecs.jpeg2k_decode(data))
    converted = pixels.ycbcr and pixels.photometric != "YBR_RCT"
    return jpeg2000.ycbcr_to_rgb(data, frame) if converted else frame


def _room(pixels: Pixels) -> Any:
    """imagecodecs refuses a stream that would not fit this, before it decodes any of it."""
    return bytearray(pixels.size)


def _check_size(pixels: Pixels, rows: int, columns: int, samples: int) -> None:
    height, width, needed = pixels.shape
    if rows >= height + _LARGEST_MCU or columns >= width + _LARGEST_MCU or samples != needed:
        raise ValueError(
            f"its stream holds {columns} x {rows} x {samples} values, "
            f"where frames are {width} x {height} x {needed}"
        )


def _in_rgb(pixels: Pixels, frame: NDArray[Any]) -> NDArray[Any]:
    """For the encodings that know nothing of colour."""
    return convert_color_space(frame, "YBR_FULL", "RGB") if pixels.ycbcr else frame
