"""The decoding alone: as many streams as an image has, in one batch that is already on the GPU."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from benchmarks.harness.multiplex import CHANNELS, CHUNK, PERIOD, Multiplex
from benchmarks.harness.slides import Mosaic
from benchmarks.harness.timing import Result, median_seconds, require_gpu
from gpuarrays.codecs import decompress
from gpuarrays.runtime.arrays import module_for, module_of, to_host

REPEATS = 3
_CODECS = {"ADOBE_DEFLATE": "deflate", "DEFLATE": "deflate", "ZSTD": "zstd", "LZW": "lzw"}


@dataclass(frozen=True)
class Batch:
    codec: str
    streams: list[bytes]
    """The distinct ones."""
    plain: Any
    """What each holds, as a row of bytes, according to imagecodecs."""
    copies: int

    @classmethod
    def of(cls, codec: str, streams: list[bytes], copies: int) -> "Batch":
        decode = getattr(imagecodecs, f"{codec.partition('/')[0]}_decode")
        plain = np.stack([np.frombuffer(decode(stream), np.uint8) for stream in streams])
        return cls(codec, streams, plain, copies)

    def upload(self, streams: Sequence[bytes], alignment: int = 1) -> tuple[Any, Any, Any]:
        """The data, offsets and lengths. Each copy has memory of its own, as in the file."""
        xp, lengths = module_for("cuda"), np.array([*map(len, streams)] * self.copies)
        padded = [stream + bytes(-len(stream) % alignment) for stream in streams]
        once = xp.asarray(np.frombuffer(b"".join(padded), np.uint8))
        data = xp.empty((self.copies, len(once)), np.uint8)
        for copy in data:
            copy[:] = once
        room = lengths + -lengths % alignment
        return data.ravel(), np.cumsum(room) - room, lengths

    def result(self, seconds: float, out: Any, counts: Any, note: str = "") -> Result:
        """Decoded GB/s. `out` has a row for each stream, and every byte is compared."""
        size, difference = self.plain.shape[1], 0
        if wrong := int((counts != size).sum()):
            raise RuntimeError(f"{wrong} of {len(counts)} streams did not give {size} bytes")
        expected = module_of(out).asarray(self.plain)
        for copy in out.reshape(self.copies, len(expected), -1)[..., :size]:
            if int((copy != expected).view(np.uint8).sum()):
                difference = int(abs(to_host(copy).astype("i2") - self.plain).max())
                break
        return Result(self.copies * self.plain.size / seconds / 1e9, difference, note)


def read(image: Mosaic | Multiplex) -> Batch:
    """The tiles under the first repeat of the image's pattern."""
    if image.path.is_dir():
        count = math.ceil(image.size / CHUNK)
        places = np.ndindex(CHANNELS, *[min(count, PERIOD // CHUNK)] * 2)
        streams = [image.chunk(*place).read_bytes() for place in places]
        return Batch.of("blosc/lz4", streams, CHANNELS * count**2 // len(streams))
    period = image.pattern.shape[:2] if isinstance(image, Mosaic) else (PERIOD, PERIOD)
    with tifffile.TiffFile(image.path) as tiff:
        first, file = tiff.pages.first, tiff.filehandle.fileno()
        grid = np.arange(len(first.dataoffsets)).reshape(first.chunked[:2])
        numbers = grid[: period[0] // first.tilelength, : period[1] // first.tilewidth].ravel()
        streams = [
            os.pread(file, page.databytecounts[number], page.dataoffsets[number])
            for page in tiff.pages
            for number in numbers
        ]
    return Batch.of(_CODECS[first.compression.name], streams, grid.size // numbers.size)


def kernels(image: Mosaic | Multiplex) -> Result:
    """Ours. The time includes allocating the output, and checking any checksums."""
    require_gpu()
    batch, last = read(image), []
    arguments = batch.codec, *batch.upload(batch.streams), batch.plain.shape[1]

    def run() -> None:
        last.append(decompress.batch(*arguments))

    seconds = median_seconds(run, REPEATS, last.clear)
    return batch.result(seconds, last[0][0], last[0][2])
