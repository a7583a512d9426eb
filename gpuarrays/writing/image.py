"""What is to be written: pixels, with their axes and description."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from gpuarrays.graph import LevelSource, Source, files_behind
from gpuarrays.graph.recover import source_of
from gpuarrays.model import Description, Device, Url
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.runtime.arrays import device_of
from gpuarrays.storage.location import locate, stamp
from gpuarrays.writing.attempt import digest

_DICOM_ATTRIBUTE = re.compile(r"dicom\.|(nrrd|metaimage)\.(DICOM|\w{4}\|\w{4}$)")
"""Also as 3D Slicer and ITK name those that they copy into NRRD and MetaImage headers."""


@dataclass(frozen=True)
class Image:
    array: Any
    """A dask, CuPy or NumPy array."""
    axes: str | None = None
    description: Description = field(default_factory=Description)
    source: LevelSource | None = None
    """The slide's level, if it is one."""

    @property
    def has_dicom_attributes(self) -> bool:
        return any(map(_DICOM_ATTRIBUTE.match, self.description.properties))

    def without_dicom_attributes(self) -> "Image":
        """Hundreds of them can identify a patient, so none is taken to be safe."""
        properties = self.description.properties.items()
        kept = {name: value for name, value in properties if not _DICOM_ATTRIBUTE.match(name)}
        return replace(self, description=replace(self.description, properties=kept))

    @cached_property
    def _recovered(self) -> Source | None:
        return source_of(self.array) if isinstance(self.array, da.Array) else None

    @property
    def token(self) -> str:
        """Stands for the pixels, however they are cut into blocks; a slide's, on any device."""
        stamps = sorted(stamp(locate(file)) for file in self.files if not _is_foreign_url(file))
        if source := self.source:
            file = source.file
            return digest(*file.version, source.series, source.index, stamps)
        if not isinstance(self.array, da.Array):
            return tokenize(self.array)
        return tokenize(self._recovered or self.array.name, stamps)

    @property
    def device(self) -> Device:
        source = self._recovered
        return source.device if source else device_of(getattr(self.array, "_meta", self.array))

    @property
    def grain(self) -> tuple[int, ...]:
        """The shape of what is computed together."""
        if not isinstance(self.array, da.Array):
            return tuple(n if n <= MOST_SAMPLES else 1 for n in self.array.shape)
        source = self._recovered
        return source.grain if source else tuple(map(int, self.array.chunksize))

    @property
    def dtype(self) -> np.dtype[Any]:
        """As it is stored. Labels have to be integers."""
        is_mask = self.description.label is not None and self.array.dtype == bool
        return np.dtype("u1" if is_mask else self.array.dtype).newbyteorder("=")

    @property
    def fill(self) -> float:
        return self.source.level.background if self.source else 0

    @cached_property
    def files(self) -> set[str | Url]:
        if isinstance(self.array, da.Array):
            return files_behind(self.array)
        return {str(path)} if (path := getattr(self.array, "filename", None)) else set()


def _is_foreign_url(file: str | Url) -> bool:
    """Another library reads it, with options that we do not have."""
    return isinstance(file, str) and isinstance(locate(file), Url)
