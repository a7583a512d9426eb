"""One image with all that belongs to it, and the metadata that ties it together."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gpuarrays.model import Description
from gpuarrays.model.zarr import ATTRIBUTE, LABELS, VERSION
from gpuarrays.writing import ngff
from gpuarrays.writing.arrays import ZarrArray, group_documents
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import Options
from gpuarrays.writing.pyramid import Pyramid

_ASSOCIATED, _PROFILE = "associated", "icc_profile"


@dataclass(frozen=True)
class Contents:
    image: Image
    labels: Mapping[str, Image] = field(default_factory=dict)
    associated: Mapping[str, Image] = field(default_factory=dict)
    axes: str = ""
    """Those that the image gets if it lacks them."""

    @property
    def images(self) -> list[Image]:
        return [self.image, *self.labels.values(), *self.associated.values()]

    def described(self, description: Description) -> Self:
        return replace(self, image=replace(self.image, description=description))


class Output:
    def __init__(self, contents: Contents, options: Options, path: str) -> None:
        self._contents, self._options, self._path, image = contents, options, path, contents.image
        if options.format == "array":
            self.main = Pyramid.plain(image, path, options)
        else:
            self.main = Pyramid.multiscale(image, path, options, like=contents.axes)
        beside = replace(options.lossless, levels=len(self.main.levels), downsample=None)
        self._labels = {
            name: Pyramid.multiscale(label, self._at(LABELS, name), beside, like=image.axes or "")
            for name, label in contents.labels.items()
        }
        self._others = [
            Pyramid.plain(other, self._at(_ASSOCIATED, name), beside)
            for name, other in contents.associated.items()
        ]
        # Profiles run to megabytes, which viewers should not have to fetch with the attributes.
        if profile := image.description.icc_profile:
            whole, values = replace(beside, chunks=len(profile)), np.frombuffer(profile, "u1")
            self._others.append(Pyramid.plain(Image(values), self._at(_PROFILE), whole))

    @property
    def pyramids(self) -> list[Pyramid]:
        return [self.main, *self._labels.values(), *self._others]

    @property
    def arrays(self) -> list[ZarrArray]:
        return [level for pyramid in self.pyramids for level in pyramid.levels]

    def documents(self, extremes: ngff.Extremes, marks: Mapping[str, Any]) -> dict[str, Any]:
        """The metadata files by their paths, the image's own last. That gets the `marks`."""
        zarr_format = self._options.zarr_format
        documents: dict[str, Any] = {}
        for array in self.arrays:  # The attribute tells a reader that no chunk was left out.
            documents |= array.documents({ATTRIBUTE: {"version": VERSION}}) if array.path else {}
        for name, label in self._labels.items():
            extras = {ATTRIBUTE: _extras(label.image.description, {})}
            documents |= self._group(self._at(LABELS, name), label, {}, extras)
        if self._labels:
            listing = ngff.nested(zarr_format, {LABELS: list(self._labels)})
            documents |= group_documents(self._at(LABELS), zarr_format, listing)
        if self._contents.associated:
            documents |= group_documents(self._at(_ASSOCIATED), zarr_format, {})
        description = self.main.image.description
        paths = {name: f"{_ASSOCIATED}/{name}" for name in self._contents.associated}
        more = {**marks, "associated": paths}
        if self._options.format == "array":
            names = [channel.name or "" for channel in description.channels]
            more |= {"spacing": description.spacing, "channel_names": names}
            more["discrete"] = description.discrete or description.label is not None
            extras = {ATTRIBUTE: _extras(description, more)}
            return documents | self.main.levels[0].documents(extras)
        extras = {ATTRIBUTE: _extras(description, more)}
        return documents | self._group(self._path, self.main, extremes, extras)

    def _at(self, *names: str) -> str:
        return posixpath.join(self._path, *names)

    def _group(
        self, path: str, pyramid: Pyramid, extremes: ngff.Extremes, extras: Mapping[str, Any]
    ) -> dict[str, Any]:
        description = pyramid.image.description
        attributes = ngff.image_attributes(pyramid.levels, description, pyramid.method, extremes)
        return group_documents(path, self._options.zarr_format, {**attributes, **extras})


def _extras(description: Description, more: Mapping[str, Any]) -> dict[str, Any]:
    extras = {
        "version": VERSION,
        "properties": dict(description.properties),
        "icc_profile": description.icc_profile and _PROFILE,
        **more,
    }
    return {key: value for key, value in extras.items() if value}
