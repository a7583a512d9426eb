"""The colours of JPEG 2000 tiles whose container says that they hold Y, Cb and Cr."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

CODESTREAM_START = b"\xff\x4f\xff\x51"
_CODING_STYLE = b"\xff\x52"
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def ycbcr_to_rgb(stream: bytes, pixels: NDArray[Any]) -> NDArray[Any]:
    """Finish decoding a tile.

    The decoder has already converted it if the stream shows the need: through a JP2 header,
    subsampled chroma or its own colour transform.
    """
    if not stream.startswith(CODESTREAM_START) or pixels.dtype != np.uint8:
        return pixels
    subsampled = stream[46:48] != b"\1\1"
    style = stream.find(_CODING_STYLE, 51)
    if subsampled or stream[style + 8]:
        return pixels
    centred = pixels - np.array([0, 128, 128], np.float32)
    rgb: NDArray[Any] = np.rint(centred @ _YCBCR_TO_RGB).clip(0, 255).astype(np.uint8)
    return rgb
