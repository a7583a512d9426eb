"""The arrays and the metadata of one image, with its labels and photographs."""

import base64
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from gpuarrays.model import Description
from gpuarrays.model.zarr import ATTRIBUTE, LABELS, VERSION
from gpuarrays.writing.container import StoredPyramid
from gpuarrays.writing.copied import Copied
from gpuarrays.writing.image import Contents, Image
from gpuarrays.writing.options import Options
from gpuarrays.writing.pyramid import Pyramid, Tiling
from gpuarrays.writing.scales import Scales
from gpuarrays.writing.zarr import ngff
from gpuarrays.writing.zarr.arrays import Compressed, ZarrArray, ZarrCodec, group_documents
from gpuarrays.writing.zarr.copied import CopiedChunks

_ASSOCIATED, _PROFILE = "associated", "icc_profile"
_FILE_EDGE = 1024
"""In Zarr v2 each chunk is a file, and making files is what takes the time."""


class Output:
    def __init__(self, contents: Contents, options: Options, path: str, scales: Scales) -> None:
        self._contents, self._options, self._path, image = contents, options, path, contents.image
        if options.format == "array":
            self.main = _plain(image, path, options, scales)
        else:
            self.main = _multiscale(image, path, options, contents.axes, scales)
        edge = options.chunks if isinstance(options.chunks, int) else None
        beside = replace(options.lossless, chunks=edge, downsample=None)
        self._labels = {}
        for name, label in contents.labels.items():
            alike = replace(beside, chunks=edge or _chunks_like(self.main.plan, label, options))
            at = self._at(LABELS, name)
            self._labels[name] = _multiscale(label, at, alike, image.axes or "", scales)
        self._others = [
            _plain(other, self._at(_ASSOCIATED, name), beside)
            for name, other in contents.associated.items()
        ]
        # Profiles run to megabytes, which viewers should not have to fetch with the attributes.
        if (profile := image.description.icc_profile) and options.zarr_format == 3:
            whole, values = replace(beside, chunks=len(profile)), np.frombuffer(profile, "u1")
            self._others.append(_plain(Image(values), self._at(_PROFILE), whole))

    @property
    def pyramids(self) -> list[StoredPyramid[ZarrArray]]:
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
            extras = {ATTRIBUTE: _extras(label.plan.image.description, {})}
            documents |= self._group(self._at(LABELS, name), label, {}, extras)
        if self._labels:
            listing = ngff.nested(self._options.format, {LABELS: list(self._labels)})
            documents |= group_documents(self._at(LABELS), zarr_format, listing)
        if self._contents.associated:
            documents |= group_documents(self._at(_ASSOCIATED), zarr_format, {})
        description = self.main.plan.image.description
        if description.icc_profile and zarr_format == 2:
            # Bio-Formats would take an array for the store's first image.
            text = {"base64": base64.b64encode(description.icc_profile).decode()}
            documents |= group_documents(self._at(_PROFILE), zarr_format, text)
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
        self,
        path: str,
        pyramid: StoredPyramid[ZarrArray],
        extremes: ngff.Extremes,
        extras: Mapping[str, Any],
    ) -> dict[str, Any]:
        description, method = pyramid.plan.image.description, pyramid.plan.method
        attributes = ngff.image_attributes(
            self._options.format, pyramid.levels, description, method, extremes
        )
        return group_documents(path, self._options.zarr_format, {**attributes, **extras})


def _plain(
    image: Image, path: str, options: Options, scales: Scales | None = None
) -> StoredPyramid[ZarrArray]:
    plan = Pyramid.plain(image, options, _tiling(options), scales)
    codec = _compressed(options)
    return StoredPyramid(plan, (ZarrArray(plan.levels[0], path, codec, options.zarr_format),))


def _chunks_like(image: Pyramid, label: Image, options: Options) -> dict[str, int] | None:
    """If the user gave sizes for the image's axes, those of its chunks along the label's."""
    sizes = zip(image.levels[0].axes or "", image.levels[0].chunk, strict=True)
    return {a: n for a, n in sizes if a in (label.axes or "")} if options.chunks else None


def _multiscale(
    image: Image, path: str, options: Options, like: str, scales: Scales
) -> StoredPyramid[ZarrArray]:
    codecs: list[ZarrCodec]
    if options.codec == "copy":
        copied = CopiedChunks.taking(Copied.of(image, like))
        plan = Pyramid.multiscale(image, options, copied.tiling, like)
        codecs = [copied]
        if len(plan.levels) > 1:
            codecs += [copied.for_coarser_levels()] * (len(plan.levels) - 1)
    else:
        plan = Pyramid.multiscale(image, options, _tiling(options), like, scales)
        codecs = [_compressed(options)] * len(plan.levels)
    measured = image.description.label is None and ngff.needs_extremes(image.dtype)
    levels = (
        ZarrArray(
            level, posixpath.join(path, str(n)), codec, options.zarr_format, measured and not n
        )
        for n, (level, codec) in enumerate(zip(plan.levels, codecs, strict=True))
    )
    return StoredPyramid(plan, tuple(levels))


def _compressed(options: Options) -> Compressed:
    return Compressed(cast(Any, options.codec), checksum=options.zarr_format == 3)


def _tiling(options: Options) -> Tiling:
    return Tiling(edge=_FILE_EDGE) if options.zarr_format == 2 else Tiling()


def _extras(description: Description, more: Mapping[str, Any]) -> dict[str, Any]:
    extras = {
        "version": VERSION,
        "properties": dict(description.properties),
        "icc_profile": description.icc_profile and _PROFILE,
        **more,
    }
    return {key: value for key, value in extras.items() if value}
