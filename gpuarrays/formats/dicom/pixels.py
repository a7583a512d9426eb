"""What the frames of an instance hold."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydicom.dataset import FileDataset

from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.header import PIXEL_DATA, UNDEFINED_LENGTH, Element


@dataclass(frozen=True)
class Pixels:
    syntax: str
    """The transfer syntax of encapsulated frames. Empty for native ones."""
    shape: tuple[int, int, int]
    """Rows, columns and samples."""
    stored: np.dtype[Any]
    """In the file's byte order."""
    spare_bits: int
    """How many high bits of a signed sample need not repeat its sign."""
    photometric: str
    planar: bool
    in_words: bool
    """Whether bytes are stored as big-endian pairs."""

    @classmethod
    def of(cls, dataset: FileDataset, data: Element) -> Self:
        bits, little = values.integer(dataset, "BitsAllocated"), dataset.original_encoding[1]
        signed = values.integer(dataset, "PixelRepresentation")
        kind = "f" if data.tag != PIXEL_DATA else "i" if signed else "u"
        if bits not in ((32, 64) if kind == "f" else (8, 16, 32, 64)):
            raise UnreadableError(f"it has {bits}-bit samples, which are not supported")
        samples = values.integer(dataset, "SamplesPerPixel", 1)
        shape = values.integer(dataset, "Rows"), values.integer(dataset, "Columns"), samples
        if min(shape) < 1 or samples > 4:
            raise UnreadableError(f"its frames have the shape {shape}, which cannot be true")
        syntax = values.string(dataset.file_meta, "TransferSyntaxUID") or "unknown"
        used = values.integer(dataset, "BitsStored", bits)
        return cls(
            syntax=syntax if data.length == UNDEFINED_LENGTH else "",
            shape=shape,
            stored=np.dtype(f"{'<' if little else '>'}{kind}{bits // 8}"),
            spare_bits=bits - used if kind == "i" and 0 < used < bits else 0,
            photometric=values.string(dataset, "PhotometricInterpretation").upper(),
            planar=samples > 1 and values.integer(dataset, "PlanarConfiguration") == 1,
            in_words=not little and bits == 8 and data.vr == "OW",
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.newbyteorder("=")

    @property
    def samples(self) -> int:
        return self.shape[2]

    @property
    def size(self) -> int:
        """Of a decoded frame, in bytes."""
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def ycbcr(self) -> bool:
        return self.samples == 3 and self.photometric.startswith("YBR")

    @property
    def plain_ycbcr(self) -> bool:
        """And not the components of JPEG 2000's reversible transform, which are no such thing."""
        return self.ycbcr and self.photometric != "YBR_RCT"

    @property
    def rgb(self) -> bool:
        """Whether a frame is red, green and blue once it is decoded."""
        return self.samples == 3 and (self.ycbcr or self.photometric == "RGB")
