"""From the arguments of ``convert`` to the slides that it reads and the outputs that they get."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpuarrays import formats
from gpuarrays.errors import ArgumentError
from gpuarrays.model.zarr import ATTRIBUTE, ROOT_FILES
from gpuarrays.storage.location import canonical, files_round, key_of, locate
from gpuarrays.writing import staging
from gpuarrays.writing.folder import Folder
from gpuarrays.writing.request import store_at
from gpuarrays.writing.store import Store

_SLIDE_SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|btf|tf8|tf2|qptiff|ndpi|scn|bif|mrxs|vsi|czi|zarr)$", re.IGNORECASE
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
    """As with ``cp``, unless the destination is named as Zarr is, or holds it."""
    if len(sources) > 1 or _plain_folder(sources[0]):
        return True
    if destination.rstrip("/").lower().endswith(".zarr") or store.root():
        return False
    return destination.endswith("/") or bool(_plain_folder(destination))


def items_of(sources: Sequence[str], folder: Store, suffix: str) -> list[Item]:
    """Outputs are named after their slides, and mirror the folders that those were found in."""
    if folder.name.lower().endswith(".zarr") or folder.root():
        raise ArgumentError(f"{folder} names one image, and a batch needs a folder")
    found: dict[tuple[str, str], str] = {}
    empty = []
    for source in sources:
        named = {source: PurePosixPath(shown(source)).name or store_at(source).name}
        if top := _plain_folder(source):
            # Where the outputs lie among the sources, those of an earlier run are not sources.
            outputs = Path(str(folder))
            paths = _slides_in(top, outputs if outputs.is_relative_to(top) else None)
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


def _plain_folder(source: str) -> Path | None:
    place = locate(source)
    if isinstance(place, Path) and os.access(f"{place}/.", os.F_OK) and not _is_store(place):
        return place
    return None


def _is_store(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in ROOT_FILES)


def _slides_in(folder: Path, outputs: Path | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link has led back.
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        yield folder  # Opening it will say what is wrong.
        return
    for path in paths:
        if not path.is_dir():
            if _SLIDE_SUFFIX.search(path.name) or _starts_as_slide(path):
                yield path
        elif _is_store(path):
            if not (outputs and path.is_relative_to(outputs) and _is_converted(path)):
                yield path
        elif not path.name.endswith(f".zarr{staging.SUFFIX}"):
            yield from _slides_in(path, outputs, (*above, real))


def _is_converted(store: Path) -> bool:
    return "job" in Folder(store).attributes().get(ATTRIBUTE, ())


def _starts_as_slide(path: Path) -> bool:
    try:
        return path.is_file() and formats.is_slide(files_round(key_of(path)))
    except OSError:
        return False
