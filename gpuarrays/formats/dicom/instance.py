"""One DICOM file: what its frames hold, and where its parts are."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from pydicom.dataset import Dataset, FileDataset

from gpuarrays.formats import limits, text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.dicom import values
from gpuarrays.formats.dicom.header import (
    FLOAT_PIXEL_DATA,
    PER_FRAME_GROUPS,
    PIXEL_DATA,
    UNDEFINED_LENGTH,
    Element,
    Groups,
    Header,
    read_groups,
)
from gpuarrays.model import FileKey


@dataclass(frozen=True)
class Pixels:
    """What the frames of an instance hold."""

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


@dataclass(frozen=True, eq=False)
class Instance:
    file: FileKey
    dataset: FileDataset
    count: int
    """Of its frames."""
    groups: Groups
    data: Element
    pixels: Pixels

    @property
    def tiled(self) -> bool:
        """Whether its frames are parts of a larger picture."""
        return "TotalPixelMatrixRows" in self.dataset or "TotalPixelMatrixColumns" in self.dataset

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the whole picture."""
        if not self.tiled:
            return self.pixels.shape[:2]
        return self.integer("TotalPixelMatrixRows"), self.integer("TotalPixelMatrixColumns")

    @cached_property
    def spacing(self) -> tuple[float, ...]:
        """Micrometres between rows and between columns. Empty if that is unknown."""
        extent = (text.positive(self.string(f"ImagedVolume{n}")) for n in ("Height", "Width"))
        holders = self.shared("PixelMeasuresSequence"), self.dataset
        candidates = (
            *(map(text.positive, values.strings(holder, "PixelSpacing")) for holder in holders),
            (length and length / count for length, count in zip(extent, self.size, strict=True)),
        )
        for candidate in candidates:
            match [*candidate]:
                case [float(y), float(x)] if min(y, x) > 0:
                    return 1000 * y, 1000 * x
        return ()

    @property
    def rescale(self) -> tuple[float, float]:
        """The slope and the intercept that turn a stored value into a real one."""
        group = "PixelValueTransformationSequence"
        slope, intercept = (self.number(group, f"Rescale{n}") for n in ("Slope", "Intercept"))
        return slope or 1.0, intercept or 0.0

    @property
    def byte_order(self) -> str:
        return _byte_order(self.dataset)

    def integer(self, name: str, default: int = 0) -> int:
        return values.integer(self.dataset, name, default)

    def string(self, name: str) -> str:
        return values.string(self.dataset, name)

    def number(self, group: str, name: str) -> float | None:
        """From a shared functional group, or from the top level as in older kinds of image."""
        return text.number(values.string(self.shared(group), name) or self.string(name))

    def shared(self, group: str) -> Dataset:
        """A functional group that holds for all the frames."""
        return values.item(self.dataset, "SharedFunctionalGroupsSequence", group)


def read_instance(files: Files, file: FileKey) -> Instance:
    with blamed(files, file), files.open(file) as stream:
        header, groups = Header(stream, file), Groups()
        dataset = header.start(until=PER_FRAME_GROUPS)
        count = values.integer(dataset, "NumberOfFrames", 1)
        if not 0 < count <= min(file.size, limits.MOST_TILES):
            raise UnreadableError(f"it claims {count} frames, which cannot be true")
        if header.next and header.next.tag == PER_FRAME_GROUPS:
            groups = read_groups(stream, header.next, count, _byte_order(dataset))
        if header.next and header.next.tag < FLOAT_PIXEL_DATA:
            dataset.update(header.resume(groups.end or stream.tell(), until=FLOAT_PIXEL_DATA))
        if not (data := header.next) or data.tag > PIXEL_DATA:
            raise UnreadableError("it holds no pixel data, or is damaged or cut off before them")
        instance = Instance(file, dataset, count, groups, data, Pixels.of(dataset, data))
        limits.check_shape("its picture", instance.size)
        return instance


@contextmanager
def blamed(files: Files, file: FileKey) -> Iterator[None]:
    """Name the file that is at fault, where that is not the one that the user opened."""
    try:
        yield
    except UnreadableError as error:
        if file.path == files.main.path:
            raise
        raise UnreadableError(f"in its file {PurePath(file.path).name}, {error}") from None


def _byte_order(dataset: FileDataset) -> str:
    return "<" if dataset.original_encoding[1] else ">"
