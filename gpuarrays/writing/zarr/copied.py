"""``codec="copy"`` in Zarr, whose chunks are then in a JPEG codec of our own."""

import base64
from dataclasses import dataclass
from typing import Any, Self

from gpuarrays.bitstreams.jpeg import END_OF_IMAGE, START_OF_IMAGE
from gpuarrays.errors import ArgumentError
from gpuarrays.model import Jpeg
from gpuarrays.model.zarr import JPEG_CODEC
from gpuarrays.writing import lossy
from gpuarrays.writing.copied import Copied
from gpuarrays.writing.zarr.arrays import CHECKSUM


@dataclass(frozen=True)
class CopiedChunks(Copied):
    checksum = True

    @classmethod
    def taking(cls, copied: Copied) -> Self:
        if not isinstance(copied.encoding, Jpeg):
            raise ArgumentError(
                f"{copied.source.file.path} has JPEG 2000 tiles, which Zarr cannot hold. to_tiff "
                "copies them, as does convert to a name that ends in .ome.tif; or use another codec"
            )
        return cls(**vars(copied))

    def metadata(self, zarr_format: int) -> Any:
        return _metadata(self.tables, self.encoding.ycbcr)

    def for_coarser_levels(self) -> "NewChunks":
        return NewChunks(**vars(lossy.above(self)))


class NewChunks(lossy.NewJpeg):
    def metadata(self, zarr_format: int) -> Any:
        return _metadata(b"", ycbcr=True)


def _metadata(tables: bytes, ycbcr: bool) -> Any:
    stream = START_OF_IMAGE + tables + END_OF_IMAGE if tables else b""
    settings = {
        "tables": base64.b64encode(stream).decode(),
        "components": "ycbcr" if ycbcr else "rgb",
    }
    return [{"name": JPEG_CODEC, "configuration": settings}, CHECKSUM]
