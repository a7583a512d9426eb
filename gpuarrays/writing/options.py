"""How an image is to be stored, from checked arguments."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from gpuarrays._util.settings import byte_size, choice
from gpuarrays.codecs.encode import Compression
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer
from gpuarrays.writing.halve import Method

Format = Literal["0.5", "0.4", "array"]
CodecName = Compression | Literal["copy"]

_CODECS = {
    "0.5": ("zstd", "gzip", "none", "copy"),
    # QuPath, for which Zarr v2 is mostly wanted, reads no zstd. And zlib has a checksum.
    "0.4": ("zlib", "zstd", "gzip", "none"),
    "array": ("zstd", "gzip", "none"),
}
"""The first is the default."""
_MOST_LEVELS = 32


@dataclass(frozen=True)
class Options:
    format: Format
    codec: CodecName
    chunks: int | None = None
    levels: int | None = None
    shard_size: int = 0
    """Zero until the default is settled."""
    downsample: Method | None = None
    properties: bool = False

    @classmethod
    def of(
        cls,
        format: Any,
        codec: Any,
        chunks: Any,
        levels: Any,
        shards: Any,
        downsample: Any,
        properties: bool,
    ) -> Self:
        codecs = _CODECS[choice("format", format, tuple(_CODECS))]
        codec = choice(
            f"for format {format!r}, codec", codecs[0] if codec is None else codec, codecs
        )
        if chunks is not None and codec == "copy":
            raise ArgumentError("with codec='copy', chunks are the source's tiles")
        if levels is not None and as_integer("levels", levels, 1) > 1 and format == "array":
            raise ArgumentError("a plain array has no coarser levels")
        if choice("downsample", downsample, (None, "mean", "mode")) and format == "array":
            raise ArgumentError("a plain array has no coarser levels")
        if downsample == "mode" and codec == "copy":
            raise ArgumentError(
                "with codec='copy', coarser levels are JPEG, which makes new values"
            )
        if levels is not None and levels > _MOST_LEVELS:
            raise ArgumentError(f"levels must be at most {_MOST_LEVELS}, not {levels}")
        return cls(
            format,
            codec,
            None if chunks is None else as_integer("chunks", chunks, 1),
            None if levels is None else int(levels),
            0 if shards is None else _shard_size(shards),
            downsample,
            properties,
        )

    @property
    def zarr_format(self) -> int:
        return 2 if self.format == "0.4" else 3

    @property
    def lossless(self) -> Self:
        """For what is written beside the image."""
        return replace(self, codec="zstd") if self.codec == "copy" else self


def _shard_size(shards: Any) -> int:
    # A bare number would be taken for an edge in pixels.
    if not isinstance(shards, str) or shards.strip().isdigit():
        raise ArgumentError(
            f"shards must be a size with its unit, such as '64 MiB', not {shards!r}"
        )
    return byte_size("shards", shards)
