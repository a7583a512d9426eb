"""Everything that goes into one Zarr store, and the metadata that ties it together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuarrays.model.zarr import ATTRIBUTE, LABELS
from gpuarrays.writing import ngff
from gpuarrays.writing.arrays import group_documents
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import Options
from gpuarrays.writing.pyramid import Pyramid

_ASSOCIATED, _PROFILE = "associated", "icc_profile"
_FORMAT_VERSION = 1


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


class Output:
    def __init__(self, contents: Contents, options: Options) -> None:
        self._contents, self._options, image = contents, options, contents.image
        if options.format == "array":
            self._main = Pyramid.plain(image, "", options)
        else:
            self._main = Pyramid.multiscale(image, "", options, like=contents.axes)
        beside = replace(options.lossless, levels=len(self._main.levels))
        self._labels = {
            name: Pyramid.multiscale(label, f"{LABELS}/{name}", beside, like=image.axes or "")
            for name, label in contents.labels.items()
        }
        self._others = [
            Pyramid.plain(other, f"{_ASSOCIATED}/{name}", beside)
            for name, other in contents.associated.items()
        ]
        # Profiles run to megabytes, which viewers should not have to fetch with the attributes.
        if profile := image.description.icc_profile:
            whole = replace(beside, chunks=len(profile))
            self._others.append(Pyramid.plain(Image(np.frombuffer(profile, "u1")), _PROFILE, whole))

    @property
    def pyramids(self) -> list[Pyramid]:
        return [self._main, *self._labels.values(), *self._others]

    def documents(self, extremes: ngff.Extremes, job: str | None) -> dict[str, Any]:
        """The metadata files by their paths, the root's last."""
        zarr_format, main = self._options.zarr_format, self._main
        documents: dict[str, Any] = {}
        for pyramid in self.pyramids:
            for level in pyramid.levels:
                documents |= level.documents() if level.path else {}
        for name, label in self._labels.items():
            attributes = ngff.image_attributes(label.levels, label.image.description, {})
            documents |= group_documents(f"{LABELS}/{name}", zarr_format, attributes)
        if self._labels:
            listing = ngff.nested(zarr_format, {LABELS: list(self._labels)})
            documents |= group_documents(LABELS, zarr_format, listing)
        if self._contents.associated:
            documents |= group_documents(_ASSOCIATED, zarr_format, {})
        extras = {ATTRIBUTE: self._extras(job)}
        if self._options.format == "array":
            return documents | main.levels[0].documents(extras)
        attributes = ngff.image_attributes(main.levels, main.image.description, extremes)
        return documents | group_documents("", zarr_format, attributes | extras)

    def _extras(self, job: str | None) -> dict[str, Any]:
        description = self._main.image.description
        extras: dict[str, Any] = {
            "version": _FORMAT_VERSION,
            "job": job,
            "properties": dict(description.properties),
            "icc_profile": description.icc_profile and _PROFILE,
            "associated": {name: f"{_ASSOCIATED}/{name}" for name in self._contents.associated},
        }
        if self._options.format == "array":
            names = [channel.name or "" for channel in description.channels]
            extras |= {"spacing": description.spacing, "channel_names": names}
        return {key: value for key, value in extras.items() if value}
