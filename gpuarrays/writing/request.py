"""From the arguments of `to_zarr`, or of the command line, to a conversion."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Layout, Url
from gpuarrays.model.zarr import LABELS
from gpuarrays.runtime.settings import choice
from gpuarrays.slide import Slide
from gpuarrays.storage.location import locate
from gpuarrays.writing.arguments import Frame, as_image, as_label, associated_images, own_label
from gpuarrays.writing.conversion import Conversion
from gpuarrays.writing.folder import Folder
from gpuarrays.writing.labels import labelled_image
from gpuarrays.writing.options import Options
from gpuarrays.writing.output import Contents
from gpuarrays.writing.remote import Remote
from gpuarrays.writing.store import Store


@dataclass(frozen=True)
class Request:
    """As `to_zarr` describes them."""

    axes: str | None = None
    mpp: Any = None
    channels: Any = None
    labels: Mapping[str, Any] | None = None
    associated: bool | Sequence[str] = False
    format: str | None = None
    codec: str | None = None
    chunks: int | None = None
    shards: str | None = None
    levels: int | None = None
    overwrite: bool = False

    def options(self, format: str = "0.5") -> Options:
        return Options.of(self.format or format, self.codec, self.chunks, self.levels, self.shards)

    def conversion(self, value: Any, destination: Store) -> Conversion:
        overwrite = bool(choice("overwrite", self.overwrite, (False, True)))
        if found := labelled_image(destination):
            contents, options = self._label(value, destination.name, *found)
            return Conversion(contents, options, destination, overwrite, adds_label=True)
        options = self.options()
        return Conversion(self._contents(value, options), options, destination, overwrite)

    def _contents(self, value: Any, options: Options) -> Contents:
        image = as_image(value, self.axes, self.mpp, self.channels, ome=options.format != "array")
        if self.associated is not True:
            image = image.without_dicom_attributes()
        others = associated_images(value, self.associated)
        if not isinstance(self.labels, Mapping | None):
            raise ArgumentError("labels must map names to arrays, as in {'nuclei': array}")
        if options.format == "array":
            if self.labels or others:
                raise ArgumentError("a plain array has no place for labels or associated images")
            return Contents(image)
        given = self.labels or {}
        if self.labels is None and isinstance(value, Slide):
            given = {name.replace("/", "-"): label for name, label in value.labels.items()}
        frame = Frame(image.axes or "", image.array.shape, image.description.calibrations)
        as_stored = self.labels is None and self.mpp is None and self.axes is None
        check = own_label if as_stored else partial(as_label, frame=frame)
        try:
            labels = {name: check(name, label) for name, label in given.items()}
        except ArgumentError as error:
            if self.labels is None:
                error.add_note("To leave the slide's labels out, pass labels={}.")
            raise
        return Contents(image, labels, others)

    def _label(self, value: Any, name: str, image: Layout, format: str) -> tuple[Contents, Options]:
        options, base = self.options(format), image.levels[0]
        fixed = (self.mpp, self.channels, self.labels, self.levels, self.associated or None)
        if options.format != format or any(given is not None for given in fixed):
            raise ArgumentError(
                f"a label image has its image's format ({format}), pixel size and number of "
                "levels, and no channels, labels or associated images"
            )
        frame = Frame(base.axes, base.shape, image.description.calibrations)
        contents = Contents(as_label(name, value, frame, self.axes), axes=base.axes)
        return contents, replace(options.lossless, levels=len(image.levels))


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
