"""Hamamatsu VMS and VMU: a header that names large JPEG or uncompressed files."""

from gpuarrays.errors import MissingFileError
from gpuarrays.formats import limits, text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.openslide import ini
from gpuarrays.formats.openslide.handle import Plan
from gpuarrays.model import FileKey

_GROUPS = ("Virtual Microscope Specimen", "Uncompressed Virtual Microscope Specimen")
_OPTIONAL = ("OptimisationFile", "MacroImage")
_NAMES = ("ImageFile", "MapFile", *_OPTIONAL)


def plan(files: Files) -> Plan:
    groups = ini.read(files, files.main)
    if not (group := next((name for name in _GROUPS if name in groups), None)):
        raise UnreadableError(f"its header has no [{_GROUPS[0]}] section")
    fields = dict(groups[group])
    links: dict[str, FileKey] = {}
    rows, columns = (abs(text.number(fields.get(f"NoJpeg{n}")) or 1) for n in ("Rows", "Columns"))
    if rows * columns > limits.MOST_FILES:
        raise UnreadableError(f"it claims {rows * columns:.0f} image files")
    for key, name in groups[group].items():
        if key.startswith(_NAMES):
            try:
                file = files.named(name)
            except MissingFileError:
                if key not in _OPTIONAL:
                    raise
                del fields[key]
            else:
                fields[key] = f"part{len(links)}"
                links[fields[key]] = file
    return Plan(
        vendor="hamamatsu",
        entry="slide",
        links=links,
        written={"slide": ini.written({group: fields})},
        header=files.main,
        properties={f"hamamatsu.{key}": value for key, value in groups[group].items()},
    )
