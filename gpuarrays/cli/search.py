"""Finds the slides in a folder, each once, however many files it has."""

import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gpuarrays import formats, reader
from gpuarrays.errors import GPUArraysError
from gpuarrays.model.zarr import ATTRIBUTE, ROOT_FILES
from gpuarrays.storage.location import files_round, key_of, locate
from gpuarrays.writing import staging
from gpuarrays.writing.folder import Folder

SLIDE_SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|btf|tf8|tf2|qptiff|ndpi|scn|bif|mrxs|vm[su]|vsi|czi|zarr"
    r"|lsm|stk|svslide|dcm|mh[ad]|nrrd|nhdr)$",
    re.IGNORECASE,
)
"""In a folder, a file with such a name is always tried, so that a bad one is reported."""
_UNFINISHED = f".zarr{staging.SUFFIX}"
_OUTPUTS = (".zarr", _UNFINISHED)


def folder_to_search(source: str) -> Path | None:
    """None if the source is no folder, or one that is an image."""
    place = locate(source)
    if isinstance(place, Path) and os.access(f"{place}/.", os.F_OK):
        return None if _is_store(place) or _is_dicom_slide(place) else place
    return None


def slides_in(folder: Path, outputs: Path | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Stores under `outputs` that a conversion made are left out."""
    if (real := folder.resolve()) in above:  # A link has led back.
        return
    try:
        paths = _listed(folder)
    except OSError:
        yield folder  # Opening it will say what is wrong.
        return
    files = set(once_each(filter(_is_slide, paths)))
    for path in paths:
        if not path.is_dir():
            if path in files:
                yield path
        elif _is_store(path):
            if not (outputs and path.is_relative_to(outputs) and _is_converted(path)):
                yield path
        elif _is_dicom_slide(path):
            yield path
        elif not path.name.endswith(_UNFINISHED):
            yield from slides_in(path, outputs, (*above, real))


def once_each(paths: Iterable[Path]) -> Iterator[Path]:
    """Of the files that open as the same images, the first."""
    parts: set[str] = set()
    images: set[frozenset[str]] = set()
    for path in paths:
        if os.path.realpath(path) in parts:
            continue
        if (files := _files_of(path)) not in images:
            yield path
        parts |= files
        images |= {files} if files else set()


def _files_of(path: Path) -> frozenset[str]:
    """Of all its series, since they are converted together."""
    found: set[str] = set()
    with suppress(GPUArraysError):  # Its conversion will say what is wrong.
        if formats.may_be_a_part(files_round(key := key_of(path))):
            for series in range(len(reader.layout_of(key, None).series_names)):
                with suppress(GPUArraysError):
                    found |= {file.path for file in reader.layout_of(key, series).files}
    return frozenset(found)


def _is_dicom_slide(folder: Path) -> bool:
    """Whether it holds one series and no other slide, and no folder that might."""
    try:
        paths = [path for path in _listed(folder) if not path.name.endswith(_OUTPUTS)]
        if any(path.is_dir() for path in paths):
            return False
    except OSError:
        return False
    found = set()
    for series in map(_series_of, filter(_is_slide, paths)):
        if series != "":
            found.add(series)
        if None in found or len(found) > 1:
            return False
    return bool(found)


def _series_of(path: Path) -> str | None:
    """As `formats.dicom_series`, going by the name of a file that cannot be read."""
    try:
        return formats.dicom_series(files_round(key_of(path)))
    except (GPUArraysError, OSError):
        return "" if path.suffix.lower() == ".dcm" else None


def _listed(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _is_slide(path: Path) -> bool:
    named = bool(SLIDE_SUFFIX.search(path.name))
    with suppress(GPUArraysError, OSError):
        if path.is_dir():
            return False
        return formats.is_slide(files_round(key_of(path)), if_in_doubt=named)
    return named


def _is_store(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in ROOT_FILES)


def _is_converted(store: Path) -> bool:
    return "job" in Folder(store).attributes().get(ATTRIBUTE, ())


def passed_over(source: str, outputs: Path, used: Container[str]) -> Iterator[Path]:
    """The files under a source that are part of none of the slides whose real paths are `used`."""
    top = locate(source)
    if not isinstance(top, Path) or not top.is_dir() or _is_store(top):
        return
    for folder, folders, names in os.walk(top):
        below = (Path(folder, name) for name in sorted(folders) if name[0] != ".")
        folders[:] = [
            path.name
            for path in below
            if not (_is_store(path) or path.name.endswith(_UNFINISHED) or path == outputs)
        ]
        paths = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if os.path.realpath(path) not in used)
