"""MIRAX: an .mrxs file that holds only a preview, beside a folder of the same name."""

import re
import struct
from contextlib import suppress

from gpuarrays.errors import MissingFileError
from gpuarrays.formats import limits, text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.openslide import ini
from gpuarrays.formats.openslide.handle import Plan
from gpuarrays.model import FileKey

_NAME = re.compile(r"INDEXFILE|FILE_\d+")
_DECIMAL = re.compile(r"(OVERLAP|MICROMETER_PER_PIXEL)_[XY]")
_VERSION_BYTES = 5
_LARGEST_IMAGE = 1 << 26
"""In pixels. Scanners store a few hundred on a side."""


def folder_names(main: FileKey) -> list[str]:
    """Empty unless the file is named as one of MIRAX's, since its content says nothing."""
    names = [main.url.name] if main.url else [p.rpartition("/")[2] for p in (main.link, main.path)]
    return [name[: -len(".mrxs")] for name in names if name.lower().endswith(".mrxs")]


def find_header(files: Files) -> tuple[str, FileKey]:
    *first, last = folder_names(files.main)
    for folder in first:
        with suppress(MissingFileError):
            return folder, files.named(f"{folder}/Slidedat.ini")
    return last, files.named(f"{last}/Slidedat.ini")


def plan(files: Files) -> Plan:
    folder, header = find_header(files)
    groups = ini.read(files, header)
    properties = {f"mirax.{g}.{key}": value for g in groups for key, value in groups[g].items()}
    _check_sizes(groups)
    links: dict[str, FileKey] = {}
    for group, fields in groups.items():
        for key, value in fields.items():
            if group in ("HIERARCHICAL", "DATAFILE") and _NAME.fullmatch(key):
                links[f"slide/{key}"] = file = files.named(f"{folder}/{value}")
                fields[key] = key
                if key == "INDEXFILE":
                    _check_index(files, file, groups)
            elif _DECIMAL.fullmatch(key):
                # A pixel size that cannot be read must not lock the pixels away. An overlap must.
                number = text.number(value)
                fields[key] = value if number is None and "OVERLAP" in key else repr(number or 0)
    written = {"slide.mrxs": b"", "slide/Slidedat.ini": ini.written(groups)}
    return Plan("mirax", "slide.mrxs", links, written, header, properties)


def _count(fields: dict[str, str], key: str) -> int:
    return max(1, abs(int(text.number(fields.get(key)) or 1)))


def _check_sizes(groups: ini.Ini) -> None:
    """OpenSlide allocates by these, and aborts the process if it cannot."""
    general = groups.get("GENERAL", {})
    across, down = _count(general, "IMAGENUMBER_X"), _count(general, "IMAGENUMBER_Y")
    limits.check_tile_count("level 0", across * down)
    for group, fields in groups.items():
        width, height = _count(fields, "DIGITIZER_WIDTH"), _count(fields, "DIGITIZER_HEIGHT")
        if width * height > _LARGEST_IMAGE:
            raise UnreadableError(f"[{group}] claims images of {width} x {height} pixels")
        for key in fields if group in ("HIERARCHICAL", "DATAFILE") else ():
            if key.endswith("_COUNT") and _count(fields, key) > limits.MOST_FILES:
                raise UnreadableError(f"its {key} of {fields[key]} is too large to be true")


def _check_index(files: Files, index: FileKey, groups: ini.Ini) -> None:
    """Each level has a linked list of pages, which OpenSlide would follow round a loop."""
    root = _VERSION_BYTES + len(groups.get("GENERAL", {}).get("SLIDE_ID", "").encode())
    with files.open(index) as source:

        def pointer(at: int) -> int:
            source.seek(at)
            return max(0, *struct.unpack("<i", source.read(4).ljust(4, b"\0")))

        table = pointer(root)
        for level in range(_count(groups.get("HIERARCHICAL", {}), "HIER_0_COUNT")):
            page, seen = pointer(table + 4 * level), set()
            while page:
                if page in seen:
                    raise UnreadableError(f"the pages of level {level} form a loop in {index.path}")
                seen.add(page)
                page = pointer(page + 4)
