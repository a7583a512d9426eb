"""Lets zarr-python read the JPEG chunks that ``codec="copy"`` writes. An entry point names it."""

import asyncio
import base64
import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec

from gpuarrays.codecs.batch import DamagedError
from gpuarrays.codecs.jpeg.host import decode_alone
from gpuarrays.errors import ArgumentError, CorruptTileError
from gpuarrays.model import Jpeg
from gpuarrays.model.zarr import JPEG_CODEC


@dataclass(frozen=True)
class JpegCodec(ArrayBytesCodec):
    """A chunk of (..., y, x) with one or three planes, as one JPEG stream. It is read-only."""

    is_fixed_size = False

    tables: str = ""
    """In base 64, a tables-only stream that is loaded before each chunk."""
    components: Literal["rgb", "ycbcr"] = "ycbcr"
    """What three components are, unless a chunk's own markers say."""

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data.get("configuration", {}))

    def to_dict(self) -> dict[str, Any]:
        settings = {"tables": self.tables, "components": self.components}
        return {"name": JPEG_CODEC, "configuration": settings}

    def validate(self, *, shape: tuple[int, ...], dtype: Any, chunk_grid: Any) -> None:
        if len(shape) < 2 or dtype.to_native_dtype() != np.uint8:
            raise ArgumentError(f"{JPEG_CODEC} holds images of uint8, not {shape} of {dtype}")

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError  # As zarr-python expects of a codec whose output varies.

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        return await asyncio.to_thread(self._decode, chunk_data.to_bytes(), chunk_spec)

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        raise ArgumentError("JPEG chunks cannot be changed: encoding them again would lose detail")

    def _decode(self, stream: bytes, spec: Any) -> Any:
        *leading, height, width = spec.shape
        encoding = Jpeg((base64.b64decode(self.tables),), self.components == "ycbcr")
        try:
            pixels = decode_alone(encoding, stream, (height, width, math.prod(leading)))
        except DamagedError as error:
            raise CorruptTileError(f"a JPEG chunk is corrupt: {error}") from None
        # At the image's edge, a scanner's tile may be smaller than the others.
        planes = pixels[:height, :width].transpose(2, 0, 1)
        chunk = np.full((len(planes), height, width), spec.fill_value, np.uint8)
        chunk[tuple(map(slice, planes.shape))] = planes
        return spec.prototype.nd_buffer.from_numpy_array(chunk.reshape(spec.shape))
