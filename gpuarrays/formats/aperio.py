"""What Aperio SVS adds to TIFF."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, TiffPage

_JPEG2000_CODES = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.APERIO_JP2000_RGB)
_CODESTREAM_START = b"\xff\x4f\xff\x51"
_CODING_STYLE = b"\xff\x52"
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def properties(description: str) -> dict[str, str]:
    """The ``|key = value`` fields that follow a description's first part."""
    fields = (field.partition("=") for field in description.split("|")[1:])
    return {f"aperio.{key.strip()}": value.strip() for key, equals, value in fields if equals}


def spacing(properties: Mapping[str, str]) -> dict[str, float]:
    try:
        # A scanner set to a European locale writes a decimal comma.
        mpp = float(properties.get("aperio.MPP", "").replace(",", "."))
    except ValueError:
        return {}
    return {"y": mpp, "x": mpp} if 0 < mpp < math.inf else {}


def is_jpeg2000(page: TiffPage) -> bool:
    """Whether the page is colour JPEG 2000 in an SVS file. Other writers reuse the codes."""
    return page.parent.is_svs and page.compression in _JPEG2000_CODES and page.shaped[-1] == 3


def jpeg2000_to_rgb(stream: bytes, pixels: NDArray[Any]) -> NDArray[Any]:
    """Finish decoding a tile of compression 33003, whose components are Y, Cb and Cr.

    The decoder has already converted them if the stream shows the need: through a JP2 header,
    subsampled chroma or its own colour transform.
    """
    if not stream.startswith(_CODESTREAM_START) or pixels.dtype != np.uint8:
        return pixels
    subsampled = stream[46:48] != b"\1\1"
    style = stream.find(_CODING_STYLE, 51)
    if subsampled or stream[style + 8]:
        return pixels
    centred = pixels - np.array([0, 128, 128], np.float32)
    rgb: NDArray[Any] = np.rint(centred @ _YCBCR_TO_RGB).clip(0, 255).astype(np.uint8)
    return rgb
