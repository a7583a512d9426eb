"""ITK's MetaImage: a header with its data after it (.mha), or in other files (.mhd)."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Any

import numpy as np

from gpuarrays.errors import MissingFileError
from gpuarrays.formats import limits
from gpuarrays.formats.base import Files, choose
from gpuarrays.formats.streams import Stream
from gpuarrays.formats.volumes import geometry, header
from gpuarrays.formats.volumes.header import Fields, keyword
from gpuarrays.formats.volumes.level import Volume
from gpuarrays.formats.volumes.parts import Part, Plain, Text, too_short
from gpuarrays.model import Calibration, Choice, Description, FileKey, Layout
from gpuarrays.model.axes import UNKNOWN

_DATA_FILE = "ElementDataFile"
_SPACING = ("ElementSpacing", "ElementSize")
_FIELD = re.compile(r"([^=:]*)[=:](.*)", re.DOTALL)
_LIST = re.compile(r"list(?:\W++(\d{1,2})\s*+d?)?", re.IGNORECASE | re.ASCII)
_SAMPLES = {
    **{"char": "i1", "short": "i2", "int": "i4", "long": "i4", "longlong": "i8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "ulong": "u4", "ulonglong": "u8"},
    **{"asciichar": "i1", "float": "f4", "double": "f8"},
}
_TYPES = {f"met{name}{end}": code for name, code in _SAMPLES.items() for end in ("", "array")}
_BOOLEANS = dict.fromkeys(("true", "t", "1"), True) | dict.fromkeys(("false", "f", "0"), False)


def read_layout(files: Files, series: Choice) -> Layout:
    choose(files, series)
    written, listed, end = _read_header(files)
    fields = Fields(written)
    fields.choice("ObjectType", {"image": True}, "image")
    shape = fields.shape("NDims", "DimSize")
    channels = fields.integer("ElementNumberOfChannels", least=1, default=1)
    axes = "tzyx"[-len(shape) :].rjust(len(shape), UNKNOWN)
    properties = {f"metaimage.{name}": value for name, value in written.items()}
    calibrations, unread = _calibrations(fields, axes)
    description = Description(calibrations=calibrations, properties=properties)
    slope, offset = (
        fields.numbers(f"ElementToIntensityFunction{n}", 1)[0] for n in ("Slope", "Offset")
    )
    if slope not in (None, 1) or offset:
        unread += ("the slope and offset that turn stored values into intensities",)

    keys = [files.main] if end else _data_files(files, fields, listed, shape)
    if channels > 1:
        limits.check_shape("its array", shape := (*shape, channels))
    dtype = _dtype(fields)
    size = math.prod(shape) * dtype.itemsize // len(keys)
    # With several files, writers give the length of any one of them, or the sum.
    length = int(fields.numbers("CompressedDataSize", 1)[0] or 0) if len(keys) == 1 else 0
    part = cache(lambda key: _part(files, fields, key, end, size, length, dtype))
    volume = Volume([*map(part, keys)], shape, dtype)
    return volume.layout("metaimage", axes + "c" * (channels > 1), description, unread=unread)


def _read_header(files: Files) -> tuple[dict[str, str], list[str], int]:
    """The fields, the names in a list of data files, and where the data starts if it follows."""
    written, last = {}, keyword(_DATA_FILE)
    with files.open(files.main) as file, closing(header.lines_of(file)) as lines:
        for number, line in enumerate(lines, 1):
            if not line.text or line.text.startswith(("#", "//")):
                continue
            if not (found := _FIELD.match(line.text)):
                raise header.malformed(number, line.text, "Name = value")
            name, value = found[1].strip(), found[2].strip()
            written[name] = value
            if keyword(name) == last:
                if value.lower() == "local":
                    return written, [], line.end
                if _LIST.fullmatch(value):
                    return written, [line.text for line in lines if line.text], 0
    return written, [], 0


def _dtype(fields: Fields) -> np.dtype[Any]:
    older = "true" if fields.choice("ElementByteOrderMSB", _BOOLEANS, "false") else "false"
    big = fields.choice("BinaryDataByteOrderMSB", _BOOLEANS, older)
    return np.dtype("<>"[big] + fields.choice("ElementType", _TYPES))


def _data_files(
    files: Files, fields: Fields, listed: list[str], shape: tuple[int, ...]
) -> Sequence[FileKey]:
    name = header.file_name(fields[_DATA_FILE])
    if found := _LIST.fullmatch(name):
        within = int(found[1] or 0)
        count = math.prod(shape[:-within]) if 0 < within <= len(shape) else shape[0]
        return header.data_files(files, listed, count)
    if not header.PLACEHOLDER.search(name):
        return header.data_files(files, [name], 1)
    with suppress(MissingFileError):  # Such as "my%20data.raw".
        return [files.named(name)]
    return header.data_files(files, _numbered(fields, shape[0]), shape[0])


def _numbered(fields: Fields, count: int) -> Iterator[str]:
    """The pattern may be followed by the first number, then the last, and then the step."""
    pattern, numbers = fields[_DATA_FILE], list[int]()
    while len(numbers) < 3 and re.fullmatch(r"[-+]?\d{1,18}", pattern.rsplit(None, 1)[-1]):
        pattern, word = pattern.rsplit(None, 1)
        numbers.insert(0, int(word))
    first = numbers[0] if numbers else 1
    last = numbers[1] if len(numbers) > 1 else first + count - 1
    step = numbers[2] if len(numbers) > 2 else max(1, (last - first) // count)
    if not step:
        raise fields.refusal(_DATA_FILE, "has a step of zero")
    return header.numbered(pattern, range(first, last + (1 if step > 0 else -1), step))


def _part(
    files: Files,
    fields: Fields,
    file: FileKey,
    end: int,
    size: int,
    length: int,
    dtype: np.dtype[Any],
) -> Part:
    """`end` is that of the header, if it is in this file. `length` is compressed, if known."""
    binary = fields.choice("BinaryData", _BOOLEANS, "true")
    compressed = binary and fields.choice("CompressedData", _BOOLEANS, "false")
    # It counts from the start of the file, even where the header is in that file.
    offset = fields.integer("HeaderSize", least=-1, default=0)
    if 0 < offset < end:
        raise fields.refusal("HeaderSize", f"is less than the header's own {end} bytes")
    at_end = offset < 0
    if end and not offset:
        codec = "deflate" if compressed else "raw" if binary else "ascii"
        header.check_data_follows(files, end, size, codec)
    offset = max(end, offset)
    if not binary:
        return Text(files, file, offset, size, dtype)
    if not compressed:
        return Plain(files, file, max(end, file.size - size) if at_end else offset, size)
    if length > file.size - offset:
        raise too_short(files, file, f"{length} bytes are needed at offset {offset}")
    offset = file.size - length if at_end and length > 0 else offset
    return Stream(files, file, offset, file.size - offset, "deflate", size)


def _calibrations(fields: Fields, axes: str) -> tuple[dict[str, Calibration], tuple[str, ...]]:
    count, unit = len(axes), fields.get("DistanceUnits").partition("#")[0].strip(' "')
    steps = _first(fields, _SPACING, [1.0] * count)
    origin = _first(fields, ("ImagePosition", "Origin", "Offset", "Position"), [0.0] * count)
    identity = np.eye(count).ravel().tolist()
    matrix = _first(fields, ("TransformMatrix", "Rotation", "Orientation"), identity)
    # ITK writes ones for an image whose spacing it does not know.
    is_unknown = set(steps) == {1} and not (unit and any(map(fields.get, _SPACING)))
    found = {}
    for n, (letter, step) in enumerate(zip(geometry.PLACED, steps, strict=False)):
        row = matrix[n * count : (n + 1) * count]
        direction = [] if None in row else [(step or 1) * (cosine or 0) for cosine in row]
        found[letter] = geometry.Axis(
            step and abs(step), "" if is_unknown else unit or "mm", direction
        )
    calibrations, unread = geometry.calibrations(found, origin, _space(fields, found))
    return {axis: at for axis, at in calibrations.items() if at != Calibration()}, unread


def _space(fields: Fields, axes: Mapping[str, geometry.Axis]) -> str:
    """ITK's is LPS. The field gives the side that each axis starts from, which has to agree."""
    vectors = [axes[letter].direction[:3] for letter in "xyz" if letter in axes]
    nearest = ((int(np.abs(each).argmax()), each) for each in vectors if each)
    sides = "".join("rai"[n] if vector[n] > 0 else "lps"[n] for n, vector in nearest)
    return "lps" * (len(sides) == 3 and keyword(fields.get("AnatomicalOrientation")) == sides)


def _first(fields: Fields, synonyms: Sequence[str], default: list[float]) -> Sequence[float | None]:
    """The synonyms are in the order in which ITK prefers them."""
    name = next((name for name in synonyms if fields.get(name)), None)
    return fields.numbers(name, len(default)) if name else default
