"""What one start of a conversion has written so far.

image/           the output, which gets its metadata last
receipts/        for each shard, the sizes of its files
manifest.json    once the image is whole, the sizes of all its files
old.json         on an object store, the keys of the image that is being replaced
replaced/        the old image, between the two renames that replace it
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from gpuarrays.model import FileKey, Url
from gpuarrays.writing.arrays import File, Index, ZarrArray
from gpuarrays.writing.store import Store, parsed

_MANIFEST, _OLD = "manifest.json", "old.json"


@dataclass(frozen=True)
class Manifest:
    sizes: dict[str, int]
    root: str
    """The digest of the metadata at the root."""

    def describes(self, store: Store) -> bool:
        return root_digest(store) == self.root and self.sizes.items() <= store.sizes().items()


@dataclass(frozen=True)
class Attempt:
    store: Store

    @property
    def image(self) -> Store:
        return self.store / "image"

    @property
    def replaced(self) -> Store:
        return self.store / "replaced"

    @property
    def key(self) -> FileKey:
        """For reading finished shards back."""
        place = self.image.place
        return FileKey(str(place), 0, 0, url=place if isinstance(place, Url) else None)

    def prepare(self, arrays: Iterable[ZarrArray]) -> None:
        folders = (f"image/{key}" for array in arrays for key in array.folders())
        self.store.make_folders(["receipts", *folders])

    def put(self, name: str, files: Mapping[str, File], notes: Any) -> None:
        """The receipt goes first, so a shard is finished as soon as its last file is in place."""
        receipt = {"sizes": {key: file.size for key, file in files.items()}, "notes": notes}
        self.store.write_json({f"receipts/{name}": receipt}, durable=False)
        self.store.write({f"image/{key}": file for key, file in files.items()})

    def finished(self) -> dict[str, Any]:
        """The notes of each finished shard, by its name."""
        sizes, receipts = self.image.sizes().items(), self.store / "receipts"
        names = receipts.names()
        found = zip(names, map(parsed, receipts.read(names)), strict=True)
        return {name: r["notes"] for name, r in found if r and r["sizes"].items() <= sizes}

    def complete(self, documents: Mapping[str, Any]) -> Manifest:
        """Once the shards are on disk, add the metadata without which nothing opens."""
        self.image.sync(_folders(self.image.sizes()))
        self.image.make_folders(_folders(documents))
        self.store.write_json({f"image/{key}": value for key, value in documents.items()})
        self.image.sync(_folders(documents))
        manifest = Manifest(self.image.sizes(), root_digest(self.image))
        self.store.write_json({_MANIFEST: asdict(manifest)})
        return manifest

    def note_old(self, keys: Iterable[str]) -> None:
        self.store.write_json({_OLD: dict.fromkeys(keys)})

    def old_keys(self) -> set[str] | None:
        """None until a move has begun."""
        (text,) = self.store.read([_OLD])
        return None if text is None else set(parsed(text))

    def manifest(self) -> Manifest | None:
        fields = parsed(self.store.read([_MANIFEST])[0])
        return Manifest(**fields) if fields else None


def shard_name(array: ZarrArray, index: Index) -> str:
    return digest(array.path, index)


def root_digest(store: Store) -> str:
    """In a folder, it tells an image from another that has the same metadata."""
    root, place = store.root(), store.place
    times = [(place / name).stat().st_mtime_ns for name in root] if isinstance(place, Path) else []
    return digest(root, times)


def digest(*values: Any) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()


def _folders(keys: Iterable[str]) -> set[str]:
    lowest = {key.rpartition("/")[0] for key in keys}
    return lowest | {str(above) for key in lowest for above in PurePosixPath(key).parents[:-1]}
