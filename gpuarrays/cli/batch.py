"""From the arguments of ``convert`` to the slides that it reads and the outputs that they get.

Folders are searched, and each slide is found once, however many files it has.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from gpuarrays import formats, reader
from gpuarrays.errors import ArgumentError, GPUArraysError
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage.location import canonical, files_round, key_of, locate
from gpuarrays.writing import staging
from gpuarrays.writing.folder import Folder
from gpuarrays.writing.request import container_named, store_at
from gpuarrays.writing.store import Store
from gpuarrays.writing.zarr.container import OTHER_FORMATS

_SLIDE_SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|btf|tf8|tf2|qptiff|ndpi|scn|bif|mrxs|vm[su]|vsi|czi|zarr(\.zip)?|ozx"
    r"|lsm|stk|svslide|dcm|mh[ad]|nrrd|nhdr)$",
    re.IGNORECASE,
)
"""In a folder, a file with such a name is always tried, so that a bad one is reported."""


@dataclass(frozen=True)
class Item:
    source: str
    destination: Store
    problem: str | None = None


def shown(source: str) -> str:
    """Without the credentials that a URL may hold."""
    return source if isinstance(place := locate(source), Path) else str(place)


def is_batch(sources: Sequence[str], destination: str, store: Store) -> bool:
    """As with ``cp``, unless the destination is named as an output is, or holds Zarr."""
    if len(sources) > 1 or _folder_to_search(sources[0]):
        return True
    if container_named(destination.rstrip("/")) or store.root():
        return False
    return destination.endswith("/") or bool(_folder_to_search(destination))


def items_of(sources: Sequence[str], folder: Store, suffix: str) -> list[Item]:
    """Outputs are named after their slides, and mirror the folders that those were found in."""
    name = folder.name.lower()
    if (
        name.endswith(".zarr")
        or folder.root()
        or (name.endswith(OTHER_FORMATS) and not folder.names())
    ):
        raise ArgumentError(f"{folder} names one image, and a batch needs a folder")
    found: dict[tuple[str, str], str] = {}
    empty = []
    files = [place for place in map(locate, sources) if isinstance(place, Path) and place.is_file()]
    parts = {*files} - {*_once_each(dict.fromkeys(files))}
    for source in (source for source in sources if locate(source) not in parts):
        named = {source: PurePosixPath(shown(source)).name or store_at(source).name}
        if top := _folder_to_search(source):
            # Where the outputs lie among the sources, those of an earlier run are not sources.
            outputs = Path(str(folder))
            earlier = outputs if outputs.is_relative_to(top) else None
            paths = slides_in(top, partial(_is_converted, earlier, suffix))
            named = {str(path): str(path.relative_to(top)) for path in paths}
            empty += [] if named else [Item(source, folder, "there is no slide in this folder")]
        found |= {(str(locate(path)), name): path for path, name in named.items()}

    uses = Counter(_SLIDE_SUFFIX.sub("", name).casefold() for _, name in found)
    places = [canonical(locate(path)) for path in found.values()]
    held = {above for place in places for above in (place, *place.parents)}
    items: dict[str, Item] = {}
    for (_, name), path in found.items():
        # a.svs and a.tif keep their extensions.
        stem = _SLIDE_SUFFIX.sub("", name)
        key = (stem if uses[stem.casefold()] == 1 else name) + suffix
        if other := items.get(key):
            raise ArgumentError(
                f"{shown(other.source)} and {shown(path)} would both be written to {key}"
            )
        output = store_at((folder / key).place)
        problem = (
            f"{output} holds a source of this batch" if canonical(output.place) in held else None
        )
        items[key] = Item(path, output, problem)
    return [*empty, *items.values()]


def _folder_to_search(source: str) -> Path | None:
    """None if the source is no folder, or one that is an image."""
    place = locate(source)
    if isinstance(place, Path) and os.access(f"{place}/.", os.F_OK):
        return None if _is_store(place) or _is_dicom_slide(place) else place
    return None


def slides_in(
    folder: Path, is_output: Callable[[Path], bool], above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link has led back.
        return
    try:
        paths = _listed(folder)
    except OSError:
        yield folder  # Opening it will say what is wrong.
        return
    files = set(_once_each(filter(_is_slide, paths)))
    for path in paths:
        if not path.is_dir():
            if path in files and not is_output(path):
                yield path
        elif _is_store(path):
            if not is_output(path):
                yield path
        elif _is_dicom_slide(path):
            yield path
        elif not _is_unfinished(path):
            yield from slides_in(path, is_output, (*above, real))


def _once_each(paths: Iterable[Path]) -> Iterator[Path]:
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
        paths = [path for path in _listed(folder) if not _is_made(path)]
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
    named = bool(_SLIDE_SUFFIX.search(path.name))
    with suppress(GPUArraysError, OSError):
        if path.is_dir():
            return False
        return formats.is_slide(files_round(key_of(path)), if_in_doubt=named)
    return named


def _is_store(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in ROOT_FILES)


def _is_unfinished(path: Path) -> bool:
    return path.suffix == staging.SUFFIX and container_named(path.stem) is not None


def _is_made(path: Path) -> bool:
    """Whether it is what a conversion writes."""
    is_zarr = path.suffix == ".zarr"
    return is_zarr or _is_unfinished(path) or _is_converted(path.parent, path.name, path)


def _is_converted(outputs: Path | None, suffix: str, path: Path) -> bool:
    """Whether it lies among the `outputs`, and is a converted image of the suffix's kind."""
    container = container_named(suffix)
    with suppress(GPUArraysError):  # As a source, it will be reported.
        if container and outputs and path.is_relative_to(outputs):
            return container.job_of(Folder(path)) is not None
    return False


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
            if not (_is_store(path) or _is_unfinished(path) or path == outputs)
        ]
        paths = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (path for path in paths if os.path.realpath(path) not in used)
