"""From the arguments of ``convert`` to the slides that it reads and the outputs that they get."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpuarrays import formats
from gpuarrays.errors import ArgumentError
from gpuarrays.model.zarr import ROOT_FILES
from gpuarrays.storage.location import locate
from gpuarrays.writing import staging
from gpuarrays.writing.store import Store

_SLIDE_SUFFIX = re.compile(
    r"(\.ome)?\.(svs|tiff?|btf|tf8|tf2|qptiff|ndpi|scn|bif|mrxs|vsi|czi|zarr)$", re.IGNORECASE
)
"""In a folder, a file with such a name is always tried, so that a bad one is reported."""


@dataclass(frozen=True)
class Item:
    source: str
    destination: Store


def is_batch(sources: Sequence[str], destination: str, store: Store) -> bool:
    """As with ``cp``, unless the destination is named as Zarr is, or holds it."""
    if len(sources) > 1 or _is_plain_folder(sources[0]):
        return True
    if store.name.lower().endswith(".zarr") or store.root():
        return False
    return destination.endswith("/") or _is_plain_folder(destination)


def items_of(sources: Sequence[str], folder: Store, suffix: str) -> list[Item]:
    """Outputs are named after their slides, and mirror the folders that those were found in."""
    if folder.name.lower().endswith(".zarr") or folder.root():
        raise ArgumentError(f"{folder} names one image, and a batch needs a folder")
    found: dict[str, tuple[str, str]] = {}
    for source in sources:
        named = [(source, PurePosixPath(str(locate(source)) if "://" in source else source).name)]
        if _is_plain_folder(source):
            named = [(str(p), str(p.relative_to(source))) for p in _slides_in(Path(source), folder)]
            if not named:
                raise ArgumentError(f"there is no slide in {source}")
        found |= {str(locate(path)): (path, name) for path, name in named}

    stems = {path: _SLIDE_SUFFIX.sub("", name) for path, name in found.values()}
    uses = Counter(stem.casefold() for stem in stems.values())
    outputs: dict[str, Item] = {}
    for path, name in found.values():
        # a.svs and a.tif keep their extensions.
        key = (stems[path] if uses[stems[path].casefold()] == 1 else name) + suffix
        if other := outputs.get(key):
            raise ArgumentError(f"{other.source} and {path} would both be written to {key}")
        outputs[key] = Item(path, folder / key)
    return list(outputs.values())


def _is_plain_folder(path: str) -> bool:
    return Path(path).is_dir() and not _is_store(Path(path))


def _is_store(folder: Path) -> bool:
    return any(os.access(folder / name, os.F_OK) for name in ROOT_FILES)


def _slides_in(folder: Path, outputs: Store) -> Iterator[Path]:
    """Links to folders are followed only where they are slides, so that no loop is."""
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
            if not (path.parent.resolve() / path.name).is_relative_to(str(outputs)):
                yield path
        elif not (path.is_symlink() or path.name.endswith(f".zarr{staging.SUFFIX}")):
            yield from _slides_in(path, outputs)


def _starts_as_slide(path: Path) -> bool:
    try:
        return path.is_file() and formats.is_slide(path)
    except OSError:
        return False
