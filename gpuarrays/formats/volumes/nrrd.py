"""Teem's NRRD: a header with its data after it (.nrrd), or in other files (.nhdr)."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, Literal

import numpy as np

from gpuarrays.formats import text
from gpuarrays.formats.base import Files, UnreadableError, choose
from gpuarrays.formats.streams import Stream
from gpuarrays.formats.volumes import geometry, header
from gpuarrays.formats.volumes.header import Fields, keyword, words
from gpuarrays.formats.volumes.level import Volume
from gpuarrays.formats.volumes.parts import Part, Plain, Text
from gpuarrays.model import Channel, Choice, Description, FileKey, Layout
from gpuarrays.model.axes import UNKNOWN
from gpuarrays.model.layout import RGB_NAMES

_DATA_FILE = "data file"
_LIST = re.compile(r"list(?:\s++(\d{1,2}))?", re.IGNORECASE | re.ASCII)
_MAGIC = re.compile(r"nrrd\d", re.IGNORECASE)
_ESCAPE = re.compile(r"\\([n\\])")
_NUMBERS = re.compile(r"(\s[-+]?\d{1,18}){3,4}$", re.ASCII)
_SPELLINGS = {
    "i1": "signed char, int8, int8_t",
    "u1": "uchar, unsigned char, uint8, uint8_t",
    "i2": "short, short int, signed short, signed short int, int16, int16_t",
    "u2": "ushort, unsigned short, unsigned short int, uint16, uint16_t",
    "i4": "int, signed int, int32, int32_t",
    "u4": "uint, unsigned int, uint32, uint32_t",
    "i8": "long long, long long int, signed long long, signed long long int, int64, int64_t",
    "u8": "ulonglong, unsigned long long, unsigned long long int, uint64, uint64_t",
    "f4": "float, float32",
    "f8": "double, float64",
}
_TYPES = {keyword(name): code for code, names in _SPELLINGS.items() for name in names.split(",")}
_ENCODINGS: dict[str, Literal["raw", "ascii", "hex", "gzip", "bzip2"]] = {
    **{"raw": "raw", "ascii": "ascii", "text": "ascii", "txt": "ascii", "hex": "hex"},
    **{"gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"},
}
_GZIP_SIZE_BYTES = 4
_UNSAID = ("", "none")
_DOMAINS = ("domain", "space", *_UNSAID)
_COLOURS = {"rgbcolor": RGB_NAMES, "rgbacolor": (*RGB_NAMES, "alpha")}
_SPACES = {
    **dict.fromkeys(("ras", "rast", "rightanteriorsuperior"), "ras"),
    **dict.fromkeys(("las", "last", "leftanteriorsuperior"), "las"),
    **dict.fromkeys(("lps", "lpst", "leftposteriorsuperior"), "lps"),
}
_DIRECTION = re.compile(r"\(([^()]{0,500})\)|none", re.IGNORECASE)
_has_digit = re.compile(r"\d").search
_QUOTED = re.compile(r'"([^"]*)"')
_LONGEST_VALUE = 1 << 13
_UNREAD = {
    "measurement frame": "the measurement frame",
    **dict.fromkeys(("old min", "old max"), "the range of the values before they were quantised"),
}
_SLICER_LABELS = "nrrd.Segment0_ID"


@dataclass
class _Header:
    fields: dict[str, str] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)
    listed: list[str] = field(default_factory=list)
    """The names in a list of data files."""
    end: int = 0
    """Where the data starts, if it is in the same file."""


def read_layout(files: Files, series: Choice) -> Layout:
    choose(files, series)
    found = _read_header(files)
    fields = Fields(found.fields, " before the blank line that ends it" if found.end else "")
    shape, dtype = fields.shape("dimension", "sizes"), _dtype(fields)
    attached = _DATA_FILE not in fields
    if attached and not found.end:
        raise UnreadableError("its header names no data file, and no blank line ends it")
    keys = [files.main] if attached else _data_files(files, fields, found.listed, shape)
    size = math.prod(shape) * dtype.itemsize // len(keys)
    part = cache(lambda key: _part(files, fields, key, found.end, size, dtype))
    volume = Volume([*map(part, keys)], shape, dtype)
    properties = {f"nrrd.{name}": value for name, value in (found.pairs | found.fields).items()}
    axes, description, unread = _describe(fields, shape, properties)
    return volume.layout("nrrd", axes, description, unread=unread)


def _read_header(files: Files) -> _Header:
    """The first blank line ends a header, unless that has put the data in other files."""
    found, values = _Header(), dict[str, str]()
    with files.open(files.main) as file, closing(header.lines_of(file)) as lines:
        for number, (line, end) in enumerate(lines, 1):
            if not line and values and keyword(_DATA_FILE) not in values:
                found.end = end
                break
            if not line or line.startswith("#") or (not values and _MAGIC.match(line)):
                continue
            key, is_pair, value = line.partition(":=")
            if is_pair and ": " not in key:
                found.pairs[_unescape(key.strip())] = _unescape(value.strip())
                continue
            name, colon, value = map(str.strip, line.partition(":"))
            if not colon:
                raise header.malformed(number, line, "field: value")
            if values.setdefault(keyword(name), value) != value:
                raise UnreadableError(
                    f"its header gives {name[:80]!r} twice, with different values"
                )
            found.fields[name] = value
            if keyword(name) == keyword(_DATA_FILE) and _LIST.fullmatch(value):
                found.listed = [each.text for each in lines if each.text]
    return found


def _unescape(written: str) -> str:
    return _ESCAPE.sub(lambda found: found[1].replace("n", "\n"), written)


def _dtype(fields: Fields) -> np.dtype[Any]:
    dtype = np.dtype(fields.choice("type", _TYPES))
    if dtype.itemsize == 1 or fields.choice("encoding", _ENCODINGS) == "ascii":
        return dtype
    return np.dtype(fields.choice("endian", {"little": "<", "big": ">"}) + dtype.str[1:])


def _data_files(
    files: Files, fields: Fields, listed: list[str], shape: tuple[int, ...]
) -> Sequence[FileKey]:
    """A list or a pattern may end in the number of dimensions that each file has."""
    name = header.file_name(fields[_DATA_FILE])
    spaced = " ".join(name.split())
    if found := _LIST.fullmatch(name):
        names: Iterable[str] = listed
        count, within = len(listed), [int(found[1])] if found[1] else []
    elif (found := _NUMBERS.search(spaced)) and header.PLACEHOLDER.search(name):
        first, last, step, *within = map(int, found[0].split())
        if not step:
            raise fields.refusal(_DATA_FILE, "has a step of zero")
        numbers = range(first, last + (1 if step > 0 else -1), step)
        pattern = name.rsplit(None, 3 + len(within))[0]
        names, count = header.numbered(pattern, numbers), len(numbers)
    else:
        return header.data_files(files, [name], 1)
    outer = len(shape) - within[0] if within else 1
    # Files of all the dimensions share the slowest axis among them.
    suits = count == math.prod(shape[:outer]) if outer else count and shape[0] % count == 0
    if outer < 0 or not suits:
        raise UnreadableError(f"its header names {count} data files, which do not make up {shape}")
    return header.data_files(files, names, count)


def _part(
    files: Files, fields: Fields, file: FileKey, end: int, size: int, dtype: np.dtype[Any]
) -> Part:
    """`end` is that of the header, if it is in this file."""
    encoding = fields.choice("encoding", _ENCODINGS)
    lines = fields.integer("line skip", least=0, default=0)
    skip = fields.integer("byte skip", least=-1, default=0)
    if skip < 0 and encoding == "raw":
        return Plain(files, file, max(end, file.size - size), size)
    if skip < 0 and encoding != "gzip":
        raise fields.refusal("byte skip", f"cannot be used with {encoding} data")
    offset = _after_lines(files, file, end, lines) if lines else end
    if end and not lines and (not skip or encoding in ("gzip", "bzip2")):
        header.check_data_follows(files, end, size, encoding)
    if encoding == "gzip" or encoding == "bzip2":
        # Here the bytes are skipped after they have been decompressed.
        whole = size + skip if skip >= 0 else _gzip_size(files, file, size)
        return Stream(files, file, offset, file.size - offset, encoding, whole)
    if encoding != "raw":
        return Text(files, file, offset + skip, size, dtype if encoding == "ascii" else None)
    return Plain(files, file, offset + skip, size)


def _after_lines(files: Files, file: FileKey, start: int, count: int) -> int:
    with files.open(file) as source:
        source.seek(start)
        with closing(header.lines_of(source)) as lines:
            last = next(islice(lines, count - 1, None), None)
    if last is None:
        raise UnreadableError(
            f"{file.path} ends within the {count} lines that come before its data"
        )
    return start + last.end


def _gzip_size(files: Files, file: FileKey, least: int) -> int:
    """A gzip stream ends with the lowest bytes of its decompressed size."""
    with files.open(file) as source:
        source.seek(max(0, file.size - _GZIP_SIZE_BYTES))
        lowest = int.from_bytes(source.read(_GZIP_SIZE_BYTES), "little")
    return least + (lowest - least) % (1 << 8 * _GZIP_SIZE_BYTES)


def _describe(
    fields: Fields, shape: Sequence[int], properties: Mapping[str, str]
) -> tuple[str, Description, tuple[str, ...]]:
    """The letters of the axes in C order, the description, and what that leaves out.

    Lists here and below have the fastest axis first, as in the header.
    """
    count = len(shape)
    kinds = _for_each_axis([*map(keyword, words(fields.get("kinds")))], count)
    directions = _for_each_axis(_vectors(fields.get("space directions")), count)
    spacings = fields.numbers("spacings", count)
    measured = [bool(vector or step) for vector, step in zip(directions, spacings, strict=True)]
    letters = _letters(kinds, measured)
    channels = _COLOURS.get(kinds[letters.index("c")], ()) if "c" in letters else ()
    if channels and len(channels) != shape[::-1][letters.index("c")]:
        channels = ()
    ends = {name: fields.numbers(name, count) for name in ("axis mins", "axis maxs")}
    is_read = not any(set(ends[name]) == {None} and _has_digit(fields.get(name)) for name in ends)
    axes, origin = {}, list(_origin(fields))
    for n, (letter, low, high) in enumerate(zip(letters, *ends.values(), strict=True)):
        number = geometry.PLACED.find(letter)
        if low is not None and number >= len(_origin(fields)) and not directions[n]:
            spacings[n], start, is_whole = _between(fields, n, shape[::-1], spacings[n], low, high)
            origin += [0.0] * (number + 1 - len(origin))
            origin[number] = start
            is_read &= is_whole
        else:
            is_read &= low is None and high is None
        if number >= 0 and (directions[n] or spacings[n]):
            axes[letter] = _axis(fields, n, letter, directions[n], spacings)
    space = _SPACES.get(keyword(fields.get("space")).removesuffix("time"), "") * any(directions)
    calibrations, unread = geometry.calibrations(axes, origin, space)
    unread += ("where the axes start and end",) * (not is_read)
    description = Description(
        calibrations=calibrations,
        channels=tuple(map(Channel, channels)),
        properties=properties,
        discrete=_SLICER_LABELS in properties,
    )
    others = (phrase for name, phrase in _UNREAD.items() if _has_digit(fields.get(name)))
    return letters[::-1], description, (*unread, *dict.fromkeys(others))


def _for_each_axis(values: list[str], count: int) -> list[str]:
    return values if len(values) == count else [""] * count


def _letters(kinds: Sequence[str], measured: Sequence[bool]) -> str:
    """An axis of no kind lies in space, unless others have a spacing and it has none."""
    spatial = [
        kind in _DOMAINS and (has_step or kind not in _UNSAID or sum(measured) < 2)
        for kind, has_step in zip(kinds, measured, strict=True)
    ]
    if sum(spatial) < 2:  # An image needs y and x, whatever they stand for.
        return "xyzt"[: len(kinds)].ljust(len(kinds), UNKNOWN)
    space = iter("xyz" if "time" in kinds else "xyzt")
    time, channel = iter("t"), iter("c")
    return "".join(
        next(space if in_space else time if kind == "time" else channel, UNKNOWN)
        for kind, in_space in zip(kinds, spatial, strict=True)
    )


def _axis(
    fields: Fields, number: int, letter: str, direction: str, spacings: Sequence[float | None]
) -> geometry.Axis:
    units = _strings(fields.get("units"))
    unit = units[number] if len(units) == len(spacings) else ""
    if not direction:
        step = spacings[number] or 0
        return geometry.Axis(abs(step), unit, [step * (each == letter) for each in geometry.PLACED])
    vector = _vector(fields, "space directions", direction)
    if not 0 < (step := math.hypot(*vector)) < math.inf:
        return geometry.Axis(None, unit, [])
    space_units = _strings(fields.get("space units"))
    if len(space_units) == len(vector):
        unit, *others = {name for name, part in zip(space_units, vector, strict=True) if part}
        unit = "" if others else unit
    return geometry.Axis(step, unit, vector)


def _between(
    fields: Fields,
    number: int,
    sizes: Sequence[int],
    step: float | None,
    low: float,
    high: float | None,
) -> tuple[float | None, float, bool]:
    """An axis's step and its first sample's centre, and whether it then ends at `high`.

    As in Teem, samples are cells between the ends, unless they are said to be nodes on them.
    """
    centres = words(fields.get("centers") or fields.get("centerings"))
    is_cell = keyword(_for_each_axis(centres, len(sizes))[number]) != "node"
    count = sizes[number] - (not is_cell)
    if not step and high is not None and count and math.isfinite(high - low):
        step = (high - low) / count
    miss = 0 if high is None else low + count * (step or 0) - high
    return step, low + is_cell * (step or 0) / 2, abs(miss) <= abs(step or 0) / 10


def _origin(fields: Fields) -> Sequence[float | None]:
    if not _has_digit(written := fields.get("space origin")):  # Teem's unknown is NaN.
        return []
    return _vector(fields, "space origin", "".join(_vectors(written)[:1])) or [None]


def _vectors(value: str) -> list[str]:
    """What stands in each pair of brackets, and nothing for a "none"."""
    return _DIRECTION.findall(value[:_LONGEST_VALUE])


def _strings(value: str) -> list[str]:
    return _QUOTED.findall(value := value[:_LONGEST_VALUE]) or value.split()


def _vector(fields: Fields, name: str, written: str) -> list[float]:
    """One of the vectors in the field `name`. It is empty unless all its numbers are known."""
    (declared,), space = fields.numbers("space dimension", 1), keyword(fields.get("space"))
    count = int(declared or (4 if space.endswith(("time", "ast", "pst")) else 3))
    numbers = [*map(text.number, written.split(","))]
    if len(numbers) > count:
        raise fields.refusal(name, f"has a vector of over {count} numbers. Use decimal points")
    return [] if None in numbers or len(numbers) < count else [each or 0.0 for each in numbers]
