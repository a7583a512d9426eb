"""From the arguments of a writer, or of the command line, to a conversion."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuarrays import formats, reader
from gpuarrays._util.settings import byte_size, choice
from gpuarrays.errors import ArgumentError, GPUArraysError
from gpuarrays.graph.arguments import as_integer
from gpuarrays.model import Entry, Layout, Url
from gpuarrays.model.zarr import LABELS
from gpuarrays.slide import Slide
from gpuarrays.slide.slide import pyramid_of
from gpuarrays.slide.stored import Stored
from gpuarrays.storage.location import files_round, locate
from gpuarrays.writing import omissions
from gpuarrays.writing.arguments import Frame, as_image, as_label, associated_images, own_label
from gpuarrays.writing.collection import Collection, are_fields
from gpuarrays.writing.container import Container
from gpuarrays.writing.conversion import Conversion
from gpuarrays.writing.folder import Folder
from gpuarrays.writing.image import Contents, Image
from gpuarrays.writing.omissions import Omissions
from gpuarrays.writing.options import Options
from gpuarrays.writing.properties import without_text
from gpuarrays.writing.remote import Remote
from gpuarrays.writing.scales import Scales
from gpuarrays.writing.store import Store
from gpuarrays.writing.tiff.container import Tiff
from gpuarrays.writing.zarr.container import Zarr
from gpuarrays.writing.zarr.labels import labelled_image
from gpuarrays.writing.zarr.ozx import Ozx

_CONTAINERS = (Zarr, Ozx, Tiff)
_MOST_LEVELS = 32
_LONG_PROPERTY = 1 << 16


@dataclass(frozen=True)
class Request:
    """As `to_zarr` and `to_tiff` describe them."""

    axes: str | None = None
    mpp: Any = None
    channels: Any = None
    labels: Mapping[str, Any] | None = None
    associated: bool | Sequence[str] = False
    properties: bool = False
    format: str | None = None
    codec: str | None = None
    chunks: Any = None
    shards: str | None = None
    levels: int | None = None
    downsample: str | None = None
    overwrite: bool = False
    quality: int | None = None
    container: type[Container[Any]] = Zarr

    def options(self, default_format: str | None = None) -> Options:
        kind, codecs = self.container.name, self.container.codecs
        format: Any = self.format or default_format or next(iter(codecs))
        choice(f"for {kind}, format", format, (*codecs,))
        codec: Any = codecs[format][0] if self.codec is None else self.codec
        choice(f"for format {format!r}, codec", codec, codecs[format])
        chunks = None if self.chunks is None else _chunks(self.chunks)
        levels = None if self.levels is None else as_integer("levels", self.levels, 1)
        method: Any = choice("downsample", self.downsample, (None, "mean", "mode"))
        if chunks and codec == "copy":
            raise ArgumentError("with codec='copy', chunks are the source's tiles")
        if method == "mode" and codec in ("copy", "jpeg"):
            raise ArgumentError(
                f"with codec={codec!r}, coarser levels are JPEG, which makes new values"
            )
        if format == "array" and (method or levels not in (None, 1)):
            raise ArgumentError("a plain array has no coarser levels")
        if levels and levels > _MOST_LEVELS:
            raise ArgumentError(f"levels must be at most {_MOST_LEVELS}, not {levels}")
        size = 0 if self.shards is None else _shard_size(self.shards)
        properties = bool(choice("properties", self.properties, (False, True)))
        quality = self.container.quality
        if self.quality is not None:
            if quality is None:
                raise ArgumentError(f"{kind} takes no quality, which is that of a TIFF's new JPEG")
            if (quality := as_integer("quality", self.quality, 1)) > 100:
                raise ArgumentError(f"quality must be at most 100, not {quality}")
        return Options(format, codec, chunks, levels, size, method, properties, quality)

    def conversion(self, value: Any, to: Store, *, every_series: bool = False) -> Conversion:
        """`every_series` applies to a slide that stands for its whole file."""
        overwrite = bool(choice("overwrite", self.overwrite, (False, True)))
        if not self.container.is_file and (found := labelled_image(to)):
            contents, options = self._label(value, to.name, *found)
            collection = _alone(value, contents, options)
            return Conversion(Zarr, collection, options, to, overwrite, adds_label=True)
        options = self.options()
        opened = _stored(value) if every_series else None
        several = opened and opened.stands_for_file and self._every_series(opened, options)
        collection = several or _alone(value, self._contents(value, options), options)
        collection = self.container.fitted(collection, options)
        return Conversion(self.container, collection, options, to, overwrite)

    def _every_series(self, slide: Stored, options: Options) -> Collection | None:
        """None if that is the slide alone."""
        source, entries = slide.source(0), list(slide.entries())
        kinds = ("image", "photograph") if self.associated else ("image",)
        wanted = [entry for entry in entries if entry.kind in kinds]
        names, plate = [entry.name for entry in wanted], source.layout.plate
        if len(wanted) < 2 and (not plate or options.format == "array"):
            return None
        if options.format == "array":
            raise ArgumentError(
                f"{slide.path} holds {len(wanted)} images, and a plain array has room for one: "
                "use another --format, or pick one with --series"
            )
        is_plate = plate is not None and are_fields(names)
        paths = names if is_plate else [str(number) for number in range(len(wanted))]
        members, first = {}, None
        for path, entry in zip(paths, wanted, strict=True):
            members[path] = contents = self._member(slide, entry, path, options)
            if entry.series == source.series and len(members) > 1:
                first = path if is_plate else contents.image.description.name
        rest = Omissions(
            text=("the names of the series",) * (names != paths and not self.properties),
            photographs=tuple(e.name for e in entries if e.kind == "photograph" not in kinds),
            others=(
                *["the layout of the plate"] * bool(plate and not is_plate),
                *formats.unread_in_store(files_round(source.file), ""),
            ),
        )
        lost = (omissions.of_contents(each, options.format) for each in members.values())
        taken = zip(paths, (entry.acquisition for entry in wanted), strict=True)
        return Collection(
            _without_repeats(members),
            Omissions.merged([rest, *lost]),
            plate if is_plate else None,
            {path: number for path, number in taken if number is not None},
            first,
        )

    def _member(self, slide: Stored, entry: Entry, path: str, options: Options) -> Contents:
        try:
            sibling = slide.sibling(entry.series, corrected=entry.kind == "image")
            if sibling.given.steps and not _state_the_same_size(slide, sibling):
                raise ArgumentError(
                    f"the series of {slide.path} differ in pixel size, so one mpp cannot suit all"
                )
            contents = self._contents(Slide(sibling), options)
        except GPUArraysError as error:
            error.add_note(f"That is series {entry.name!r}. To convert one alone, pass --series.")
            raise
        described = contents.image.description
        if "/" in path:
            name = described.name or path
        else:  # This is all that names the series, and that shows a photograph to be one.
            name = entry.name if self.properties or entry.kind == "photograph" else path
        return contents.described(replace(described, name=name))

    def _contents(self, value: Any, options: Options) -> Contents:
        is_plain = options.format == "array"
        image = as_image(value, self.axes, self.mpp, self.channels, ome=not is_plain)
        others = associated_images(value, self.associated)
        if not isinstance(self.labels, Mapping | None):
            raise ArgumentError("labels must map names to arrays, as in {'nuclei': array}")
        if is_plain and (self.labels or others):
            raise ArgumentError("a plain array has no place for labels or associated images")
        labels = {} if is_plain else self._labels(value, image)
        labels = {name: self._cleaned(label) for name, label in labels.items()}
        return Contents(self._cleaned(image), labels, others)

    def _labels(self, value: Any, image: Image) -> dict[str, Image]:
        given = self.labels or {}
        if self.labels is None and isinstance(value, Slide):
            given = {name.replace("/", "-"): label for name, label in value.labels.items()}
        frame = Frame(image.axes or "", image.array.shape, image.description.calibrations)
        as_stored = self.labels is None and self.mpp is None and self.axes is None
        check = own_label if as_stored else partial(as_label, frame=frame)
        try:
            return {name: check(name, label) for name, label in given.items()}
        except ArgumentError as error:
            if self.labels is None:
                error.add_note("To leave the slide's labels out, pass labels={}.")
            raise

    def _label(self, value: Any, name: str, image: Layout, format: str) -> tuple[Contents, Options]:
        options, base = self.options(format), image.levels[0]
        fixed = (self.mpp, self.channels, self.labels, self.levels, self.associated or None)
        if options.format != format or any(given is not None for given in fixed):
            raise ArgumentError(
                f"a label image has its image's format ({format}), pixel size and number of "
                "levels, and no channels, labels or associated images"
            )
        frame = Frame(base.axes, base.shape, image.description.calibrations)
        label = self._cleaned(as_label(name, value, frame, self.axes))
        contents = Contents(label, axes=base.axes, scales=Scales.stored(image))
        return contents, replace(options.lossless, levels=len(image.levels))

    def _cleaned(self, image: Image) -> Image:
        return image if self.properties else without_text(image, keep_dicom=self.associated is True)


def container_named(name: str) -> type[Container[Any]] | None:
    """The kind of output that a name's suffix stands for."""
    return next((each for each in _CONTAINERS if name.lower().endswith(each.suffixes)), None)


def _chunks(chunks: Any) -> int | tuple[int, ...] | dict[str, int]:
    size = partial(as_integer, "a size in chunks", least=1)
    if isinstance(chunks, Mapping):
        return {str(axis): size(n) for axis, n in sorted(chunks.items(), key=str)}
    is_list = np.iterable(chunks) and not isinstance(chunks, str)
    return tuple(map(size, chunks)) if is_list else as_integer("chunks", chunks, 1)


def _shard_size(shards: Any) -> int:
    # A bare number would be taken for an edge in pixels.
    if not isinstance(shards, str) or shards.strip().isdigit():
        raise ArgumentError(
            f"shards must be a size with its unit, such as '64 MiB', not {shards!r}"
        )
    return byte_size("shards", shards)


def _without_repeats(members: Mapping[str, Contents]) -> dict[str, Contents]:
    """A long property, such as the XML of a whole plate, is written with the first image alone."""
    seen: set[tuple[str, str]] = set()
    found = {}
    for path, contents in members.items():
        described = contents.image.description
        kept = dict(item for item in described.properties.items() if item not in seen)
        seen |= {item for item in kept.items() if len(item[1]) > _LONG_PROPERTY}
        found[path] = contents.described(replace(described, properties=kept))
    return found


def _state_the_same_size(*slides: Stored) -> bool:
    """Whatever the user has said in place of it."""
    steps = [reader.layout_of(s.file, s.series).description.spacing.get("x", 0) for s in slides]
    return math.isclose(min(steps), max(steps), rel_tol=0.01)


def _stored(value: Any) -> Stored | None:
    held = pyramid_of(value) if isinstance(value, Slide) else None
    return held if isinstance(held, Stored) else None


def _alone(value: Any, contents: Contents, options: Options) -> Collection:
    """One image, of a file that may hold more."""
    lost = [omissions.beside(opened)] if (opened := _stored(value)) else []
    lost.append(omissions.of_contents(contents, options.format))
    return Collection({"": contents}, Omissions.merged(lost))


def store_at(
    destination: str | os.PathLike[str] | Url, options: Mapping[str, Any] | None = None
) -> Store:
    place = locate(destination, options)
    if isinstance(place, Url):
        return Remote(place)
    typed = Path(str(destination))
    if typed.parent.name == LABELS and os.path.islink(typed.parent):  # noqa: PTH114
        # With that link resolved, nothing would show that it is a label image.
        return Folder(typed.parent.parent.resolve() / LABELS / typed.name)
    return Folder(place)
