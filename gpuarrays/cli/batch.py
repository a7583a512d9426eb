"""From the arguments of ``convert`` to the slides that it reads and the outputs that they get."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gpuarrays.cli.search import SLIDE_SUFFIX, folder_to_search, once_each, slides_in
from gpuarrays.errors import ArgumentError
from gpuarrays.storage.location import canonical, locate
from gpuarrays.writing.conversion import OTHER_FORMATS
from gpuarrays.writing.request import store_at
from gpuarrays.writing.store import Store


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
    if len(sources) > 1 or folder_to_search(sources[0]):
        return True
    if destination.rstrip("/").lower().endswith(".zarr") or store.root():
        return False
    return destination.endswith("/") or bool(folder_to_search(destination))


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
    parts = {*files} - {*once_each(dict.fromkeys(files))}
    for source in (source for source in sources if locate(source) not in parts):
        named = {source: PurePosixPath(shown(source)).name or store_at(source).name}
        if top := folder_to_search(source):
            # Where the outputs lie among the sources, those of an earlier run are not sources.
            outputs = Path(str(folder))
            paths = slides_in(top, outputs if outputs.is_relative_to(top) else None)
            named = {str(path): str(path.relative_to(top)) for path in paths}
            empty += [] if named else [Item(source, folder, "there is no slide in this folder")]
        found |= {(str(locate(path)), name): path for path, name in named.items()}

    uses = Counter(SLIDE_SUFFIX.sub("", name).casefold() for _, name in found)
    places = [canonical(locate(path)) for path in found.values()]
    held = {above for place in places for above in (place, *place.parents)}
    items: dict[str, Item] = {}
    for (_, name), path in found.items():
        # a.svs and a.tif keep their extensions.
        stem = SLIDE_SUFFIX.sub("", name)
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
