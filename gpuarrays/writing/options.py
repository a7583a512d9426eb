"""How an image is to be stored, from checked arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from gpuarrays.codecs.encode import Compression
from gpuarrays.writing.halve import Method

Format = Literal["0.5", "0.6", "0.4", "array"]
CodecName = Compression | Literal["blosc", "copy"]

QUALITY = 90


@dataclass(frozen=True)
class Options:
    format: Format | Literal["tiff"]
    codec: CodecName | Literal["auto", "jpeg", "deflate"]
    chunks: int | tuple[int, ...] | Mapping[str, int] | None = None
    """An edge, or sizes: for each of the image's axes, or for some by their letters."""
    levels: int | None = None
    shard_size: int = 0
    """Zero until the default is settled."""
    downsample: Method | None = None
    properties: bool = False
    quality: int | None = None
    """Of new JPEG in a TIFF."""

    @property
    def zarr_format(self) -> int:
        return 2 if self.format == "0.4" else 3

    @property
    def lossless(self) -> Self:
        """For what is written beside the image."""
        return replace(self, codec="zstd") if self.codec == "copy" else self
