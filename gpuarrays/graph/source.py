"""Sources: small picklable arrays that compute any region on demand.

An operation on a source is another source, so a block of a whole chain is still one task.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.tokenize import normalize_token, tokenize

from gpuarrays import reader
from gpuarrays.model import Block, Device, FileKey, Layout, Level, Region, Series, Url
from gpuarrays.runtime.arrays import compact, finish, meta_for
from gpuarrays.runtime.memory import require_room, reserve
from gpuarrays.workers.tasks import Portable, task


@dataclass(frozen=True)
class Source(Portable, ABC):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: Device

    @abstractmethod
    def read(self, region: Region) -> Block:
        """The values of a region that lies in the array."""

    @abstractmethod
    def working_bytes(self, region: Region) -> int:
        """About how much memory `read` holds at its peak."""

    @property
    @abstractmethod
    def origins(self) -> tuple["LevelSource", ...]:
        """The level at the start of the chain, once for each branch that reads one."""

    @property
    @abstractmethod
    def grain(self) -> tuple[int, ...]:
        """The shape of what is decoded together. A smaller read costs as much."""

    @property
    def steps(self) -> int:
        """How many operations lie between the level and this."""
        return 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @task
    def __getitem__(self, key: Any) -> Block:
        """What a task runs. dask folds a slice of the array into `key`."""
        region, rest = Region.around(key, self.shape)
        require_room(self.device, region.size * self.dtype.itemsize)
        with reserve(self.device, self.working_bytes(region)):
            return finish(compact(self.read(region)[rest]))

    def __dask_tokenize__(self) -> object:
        return type(self).__name__, normalize_token([getattr(self, f.name) for f in fields(self)])

    def to_dask(self, chunks: Any) -> da.Array:
        meta = meta_for(self.device, self.ndim, self.dtype)
        chunks = normalize_chunks(chunks, self.shape, dtype=self.dtype)
        name = f"array-{tokenize(self, chunks, [each.file.revision for each in self.origins])}"
        array: da.Array = da.from_array(
            self, chunks, name, inline_array=True, asarray=False, meta=meta
        )
        return array


@dataclass(frozen=True)
class LevelSource(Source):
    """One level of a file. It carries the file's key, and finds the tile index when first read."""

    file: FileKey
    series: Series
    index: int | str
    options: reader.Options

    @property
    def origins(self) -> tuple["LevelSource", ...]:
        return (self,)

    @property
    def layout(self) -> Layout:
        return reader.layout_of(self.file, self.series)

    @property
    def places(self) -> set[str | Url]:
        """Of the image's files, or of the image in its store."""
        file = self.file
        if file.member and (group := self.layout.group):
            return {file.url / group if file.url else f"{file.path}/{group}"}
        files = {file, *self.layout.files} if file.edition else {file}
        return {each.url or each.path for each in files if not each.folder}

    @property
    def level(self) -> Level:
        return self.layout.level(self.index)

    @property
    def is_discrete(self) -> bool:
        return self.layout.description.is_discrete(self.dtype)

    @property
    def grain(self) -> tuple[int, ...]:
        return self.level.grain

    def read(self, region: Region) -> Block:
        return reader.read(self.file, self.level, region, self.device, self.options)

    def working_bytes(self, region: Region) -> int:
        return reader.working_bytes(self.level, region)


@dataclass(frozen=True)
class Derived(Source):
    """An operation on another source."""

    source: Source

    @property
    def origins(self) -> tuple[LevelSource, ...]:
        return self.source.origins

    @property
    def grain(self) -> tuple[int, ...]:
        return self.source.grain

    @property
    def steps(self) -> int:
        return self.source.steps + 1
