"""What is to be written: pixels, with their axes and description."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib import metadata
from itertools import starmap
from typing import Any, Self

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize

from gpuarrays.codecs import checksums
from gpuarrays.graph import LevelSource, Source
from gpuarrays.graph.find_source import source_of
from gpuarrays.graph.provenance import Provenance, provenance_of
from gpuarrays.model import Block, Description, Device, Region, Url
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.runtime.arrays import device_of, module_of, to_host
from gpuarrays.storage.versions import Stamp
from gpuarrays.writing.scales import Scales
from gpuarrays.writing.staging import digest

UNNAMED = "image"
_STRETCH_BYTES, _PIECE_BYTES = 1 << 20, 256 << 20

Stamps = Mapping[str | Url, Stamp]
"""Of the files that can be looked at."""


@dataclass(frozen=True)
class Image:
    array: Any
    """A dask, CuPy or NumPy array."""
    axes: str | None = None
    description: Description = field(default_factory=Description)
    source: LevelSource | None = None
    """The file's level, if it is one."""
    made_from: LevelSource | None = None
    """Level 0 of the file that it is, or is derived from."""
    fill: float = 0
    given: Description = field(default_factory=Description)
    """What the slide or the DataArray said, before any text was left out."""
    stored_as: np.dtype[Any] | None = None
    """A wider type, if the container does not have the array's."""
    assumes_z: bool = False
    """Whether its axis z is a stack of unknown kind, which may be of times or of channels."""

    @property
    def is_under_its_image(self) -> bool:
        return "source" in (self.description.label or {})

    @cached_property
    def _found_source(self) -> Source | None:
        return source_of(self.array) if isinstance(self.array, da.Array) else None

    def token(self, stamps: Stamps) -> str:
        """Names the pixels, however they are cut into blocks; a slide's, on any device."""
        numbers = sorted(stamps[file].number for file in self.files if file in stamps)
        if source := self.source:
            axes = [source.axes] if source.axes else []
            return digest(*source.file.version, source.series, source.index, numbers, *axes)
        if not isinstance(self.array, da.Array):
            return tokenize(self.array) if self.device == "cpu" else _digest_on_device(self.array)
        name = self.array.name if self._provenance.lasting_name else self.array.shape
        return tokenize(self._found_source or name, numbers)

    def proof(self, stamps: Stamps) -> str | None:
        """With the same token and the same proof, the pixels are the same. None proves nothing."""
        proofs = [stamps[file].proof if file in stamps else None for file in self.files]
        if isinstance(self.array, da.Array) and not self.source:
            known = self._provenance
            if self._found_source:  # Its token has all its arguments, and not its blocks.
                proofs += ["" if known.data else None]
            else:
                proofs += [known.data if known.lasting_name else None]
            proofs += [_releases()]
        return None if None in proofs else digest(sorted(map(str, proofs)))

    @property
    def device(self) -> Device:
        source = self._found_source
        return source.device if source else device_of(getattr(self.array, "_meta", self.array))

    @property
    def native_chunks(self) -> tuple[int, ...]:
        """The shape of what is computed together."""
        if not isinstance(self.array, da.Array):
            return tuple(n if n <= MOST_SAMPLES else 1 for n in self.array.shape)
        block = Region.whole([int(edge) for edge in self.array.chunksize])
        if not (source := self._found_source) or not block.size:
            return block.shape

        def edge(axis: int, native: int) -> int:
            """With a halo, a thin slice of a block costs far more than its share."""
            thin = block.replace(axis, block.spans[axis][:native])
            share = source.working_bytes(block) * thin.size / block.size
            return block.shape[axis] if source.working_bytes(thin) > 1.5 * share else native

        return tuple(starmap(edge, enumerate(source.native_chunks)))

    @property
    def dtype(self) -> np.dtype[Any]:
        """As it is stored. Labels have to be integers."""
        is_mask = self.description.label is not None and self.array.dtype == bool
        own = "u1" if is_mask else self.array.dtype
        return np.dtype(own if self.stored_as is None else self.stored_as).newbyteorder("=")

    @cached_property
    def files(self) -> set[str | Url]:
        if self.source:
            return self.source.places
        if isinstance(self.array, da.Array):
            return self._provenance.files
        return {str(path)} if (path := getattr(self.array, "filename", None)) else set()

    @cached_property
    def _provenance(self) -> Provenance:
        return provenance_of(self.array)


@dataclass(frozen=True)
class Contents:
    """An image with all that belongs to it."""

    image: Image
    labels: Mapping[str, Image] = field(default_factory=dict)
    associated: Mapping[str, Image] = field(default_factory=dict)
    axes: str = ""
    """Those that the image gets if it lacks them."""
    scales: Scales | None = None
    """The levels that it gets, if it labels an image that exists."""

    @property
    def images(self) -> list[Image]:
        return [self.image, *self.labels.values(), *self.associated.values()]

    def described(self, description: Description) -> Self:
        return replace(self, image=replace(self.image, description=description))


def _digest_on_device(array: Block) -> str:
    """From a CRC32C of each MiB. dask would copy all of it to the host, several times over."""
    sums = []
    pieces = normalize_chunks("auto", array.shape, _PIECE_BYTES, array.dtype)
    whole = array.flags.c_contiguous
    for part in [array] if whole else (array[at.key] for at in Region.grid(pieces).values()):
        data = module_of(part).ascontiguousarray(part).reshape(-1).view(np.uint8)
        offsets = np.arange(0, len(data), _STRETCH_BYTES)
        lengths = np.minimum(len(data) - offsets, _STRETCH_BYTES)
        sums.append(to_host(checksums.of_stretches("crc32c", data, offsets, lengths)).tobytes())
    return digest(array.shape, array.dtype.str, sums)


@cache
def _releases() -> str:
    """Of the libraries that compute pixels. An upgrade may change their values."""
    names = ("gpuarrays", "dask", "numpy", "scipy")
    return digest([found.version for name in names for found in metadata.distributions(name=name)])
