"""One OME-TIFF, joined from the staged shards of all its images."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import tifffile

from gpuarrays.errors import ArgumentError
from gpuarrays.formats import xml
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff.ome.document import Document
from gpuarrays.model import Description
from gpuarrays.writing.collection import Collection
from gpuarrays.writing.container import Container, StoredPyramid, WriteShards
from gpuarrays.writing.image import Contents, Image
from gpuarrays.writing.joining import joined
from gpuarrays.writing.ome_xml import PIXEL_TYPES
from gpuarrays.writing.omissions import Omissions
from gpuarrays.writing.options import QUALITY, Options
from gpuarrays.writing.staging import Attempt
from gpuarrays.writing.store import Store
from gpuarrays.writing.tiff import encodings, ome
from gpuarrays.writing.tiff.levels import Lossless, TiffLevel
from gpuarrays.writing.tiff.structure import Structure

_WIDER: dict[str, np.dtype[Any]] = {"bool": np.dtype("u1"), "float16": np.dtype("f4")}
"""OME has no half floats, and few programs read its bits."""
_LARGEST_TILE = 4096
_COPIES_AT_ONCE = 4


class Tiff(Container[TiffLevel]):
    name = "OME-TIFF"
    is_file = True
    quality = QUALITY
    largest_shard = 1 << 30
    """JPEG is encoded so fast that the Python for each smaller one would take the time."""
    suffixes = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
    codecs: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tiff": ("auto", "copy", "jpeg", "deflate", "zstd")
    }

    @classmethod
    def fitted(cls, collection: Collection, options: Options) -> Collection:
        edge, multiple = options.chunks or encodings.TILE_MULTIPLE, encodings.TILE_MULTIPLE
        if not isinstance(edge, int) or edge % multiple or edge > _LARGEST_TILE:
            raise ArgumentError(
                f"a TIFF's tiles are squares, so chunks must be one multiple of {multiple} up to "
                f"{_LARGEST_TILE}, not {edge}"
            )
        members = {
            name: Contents(_fitted(contents.image), associated=contents.associated)
            for name, contents in collection.members.items()
        }
        fitted = replace(collection, members=members)
        others = [*ome.unheld_of_plate(fitted)]
        for pyramid in cls(fitted, replace(options, levels=1))._planned():
            image = pyramid.plan.image
            others += ome.unheld(image.description, pyramid.levels[0].samples)
            if isinstance(pyramid.levels[0].codec, Lossless):
                others += encodings.why_large(image, options)
            if image.stored_as:
                others.append(f"the type {image.array.dtype}, which is written as {image.dtype}")
        labels = (name for contents in collection.members.values() for name in contents.labels)
        lost = Omissions(labels=tuple(labels), others=tuple(others))
        return replace(fitted, left_out=Omissions.merged([collection.left_out, lost]))

    @classmethod
    def recognises(cls, store: Store) -> bool:
        return xml.peek(_description(store)).tag == "OME"

    @classmethod
    def check_name(cls, destination: Store) -> None:
        if not destination.name.lower().endswith(cls.suffixes):
            raise ArgumentError(f"{destination} is not named as a TIFF: use NAME.ome.tif")

    @classmethod
    def job_of(cls, store: Store) -> str | None:
        return _marks(store).get("job")

    @property
    def images(self) -> list[list[StoredPyramid[TiffLevel]]]:
        return [[pyramid] for pyramid in self._pyramids]

    def write(self, attempt: Attempt, job: str | None, write_shards: WriteShards) -> None:
        structure = Structure(self._pyramids, self._xml(job, 0))
        places = {level.path: np.zeros((2, *level.grid), np.int64) for level in self.levels}
        copies: dict[str, Future[None]] = {}

        def copy(name: str) -> None:
            level, index = self.shards[name]
            table, start = file.add(attempt.image / level.key(index), level.table_size(index))
            places[level.path][:, *level.tiles(index).key] = level.places(index, table, start)

        def begin(name: str) -> None:
            if name not in copies:
                copies[name] = pool.submit(copy, name)

        with joined(attempt.output, structure.size) as file:
            pool = ThreadPoolExecutor(_COPIES_AT_ONCE)
            try:
                write_shards(begin if file.adds_early else None)
                for name in self.shards:
                    begin(name)
                for each in copies.values():
                    each.result()
            finally:
                pool.shutdown(cancel_futures=True)
            file.finish(structure.filled(places, self._xml(job, file.size)))

    def is_whole(self, store: Store) -> bool:
        return _marks(store).get("size") == _padded(store.size() or 0)

    @cached_property
    def _pyramids(self) -> list[StoredPyramid[TiffLevel]]:
        return list(self._planned())

    def _planned(self) -> Iterator[StoredPyramid[TiffLevel]]:
        """The images, and then one photograph of each name. A plate's layouts are not all kept."""
        members = self.collection.members.values()
        images = [(contents.image, self.options) for contents in members]
        photographs = {
            name: replace(image, description=Description(name))
            for contents in members
            for name, image in contents.associated.items()
        }
        lossless = replace(self.options, codec="deflate", levels=1, downsample=None)
        images += [(image, lossless) for image in photographs.values()]
        return (encodings.planned(image, str(n), each) for n, (image, each) in enumerate(images))

    def _xml(self, job: str | None, size: int) -> bytes:
        marks = {"job": job, "size": _padded(size), "series": self.collection.first}
        stated = {key: value for key, value in marks.items() if value}
        return ome.document(self.collection, self._pyramids, stated)


def _fitted(image: Image) -> Image:
    wider, described = _WIDER.get(image.array.dtype.name), image.description
    if wider is None and image.dtype.name not in PIXEL_TYPES:
        raise ArgumentError(
            f"OME-TIFF cannot hold {image.dtype}. Write Zarr, or convert it first, as with "
            f"x.astype('{'float64' if image.dtype.kind == 'f' else 'int32'}')"
        )
    discrete = described.discrete or image.array.dtype == bool
    return replace(image, stored_as=wider, description=replace(described, discrete=discrete))


def _padded(size: int) -> str:
    """The XML holds the file's size, so its length must not depend on that."""
    return f"{size:020}"


def _description(store: Store) -> str:
    """Empty unless it is a TIFF."""
    if store.size():
        with store.opened() as stream, suppress(Exception):  # Damage has no one kind of error.
            return tifffile.TiffFile(stream, is_ome=False).pages.first.description
    return ""


def _marks(store: Store) -> Mapping[str, str]:
    with suppress(UnreadableError):
        return Document(xml.parse(_description(store))).marks
    return {}
