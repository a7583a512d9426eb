"""What a conversion needs of a kind of output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from gpuarrays.codecs.encode import Packed
from gpuarrays.model import Block, FileKey, Level, Region, grid_shape
from gpuarrays.writing.collection import Collection
from gpuarrays.writing.image import Contents
from gpuarrays.writing.options import Options
from gpuarrays.writing.pyramid import Index, Pyramid, Resolution, scales_of
from gpuarrays.writing.scales import Scales
from gpuarrays.writing.staging import Attempt, digest
from gpuarrays.writing.store import File, Store


class Codec(Protocol):
    def encode(self, level: Resolution, region: Region, block: Block) -> Packed:
        """The chunks, in C order, of the shard that covers `region`."""

    def working_bytes(self, level: Resolution, size: int) -> int:
        """The device memory that it takes to encode `size` bytes of whole chunks."""


@dataclass(frozen=True)
class StoredLevel(ABC):
    """A level as a container holds it. It pickles."""

    plan: Resolution
    path: str
    """From the root of the staged files."""
    codec: Codec

    def shard_name(self, index: Index) -> str:
        return digest(self.path, index)

    def shard_names(self) -> dict[str, Index]:
        indices = np.ndindex(*map(len, self.plan.shards))
        return {self.shard_name(index): index for index in indices}

    def working_bytes(self, index: Index) -> int:
        """The device memory that it takes to encode a shard."""
        plan = self.plan
        chunks = math.prod(grid_shape(plan.region(index).shape, plan.chunk))
        return self.codec.working_bytes(plan, chunks * math.prod(plan.chunk) * plan.dtype.itemsize)

    @property
    @abstractmethod
    def reads_back(self) -> bool:
        """Whether a finished shard is worth more to a resume than its source."""

    @abstractmethod
    def folders(self) -> list[str]:
        """Those that its files go in."""

    @abstractmethod
    def files(self, index: Index, block: Block) -> tuple[dict[str, File], Any]:
        """Encode a shard. Also returns its *notes*, as JSON, which `WriteShards` returns."""

    @abstractmethod
    def staged(self, store: Store, index: Index) -> tuple[FileKey, Level, Region]:
        """Where to read a finished shard."""

    def as_planned(self, block: Block, index: Index) -> Block:
        """What was read from there, with the axes of the plan."""
        return block


L = TypeVar("L", bound=StoredLevel, covariant=True)


@dataclass(frozen=True)
class StoredPyramid(Generic[L]):
    plan: Pyramid
    levels: tuple[L, ...]


Arrived = Callable[[str], None]
"""Is told the name of a shard that a task has just finished."""
WriteShards = Callable[[Arrived | None], Mapping[str, Any]]
"""Writes all that are missing, and returns each shard's notes by its name."""


class Container(ABC, Generic[L]):
    """The images of a collection, laid out as one output. Nothing is written yet."""

    name: ClassVar[str]
    """What messages call it."""
    is_file: ClassVar[bool] = False
    quality: ClassVar[int | None] = None
    """The default for new JPEG, if the user may choose it."""
    suffixes: ClassVar[tuple[str, ...]]
    largest_shard: ClassVar[int]
    """In bytes before compression, unless the user says otherwise."""
    codecs: ClassVar[Mapping[str, tuple[str, ...]]]
    """For each of its formats. The first of each is the default."""
    holds_volumes: ClassVar[bool] = False
    """Whether its chunks may have several planes, and its levels fewer."""

    def __init__(self, collection: Collection, options: Options) -> None:
        self.collection, self.options = collection, options

    @classmethod
    def fitted(cls, collection: Collection, options: Options) -> Collection:
        """The images as it can hold them, with whatever else that leaves out."""
        return collection

    @classmethod
    def scales(cls, contents: Contents, options: Options) -> Scales:
        volumes = cls.holds_volumes and options.codec != "copy"
        return contents.scales or scales_of(contents.image, options.levels, volumes=volumes)

    @classmethod
    @abstractmethod
    def recognises(cls, store: Store) -> bool:
        """Whether that holds an output of this kind, so that overwriting may replace it."""

    @classmethod
    @abstractmethod
    def check_name(cls, destination: Store) -> None: ...

    @classmethod
    @abstractmethod
    def job_of(cls, store: Store) -> str | None:
        """The `job` that a finished output was given, if it is one of ours."""

    @property
    @abstractmethod
    def images(self) -> Sequence[Sequence[StoredPyramid[L]]]:
        """For each image, its pyramid and those that belong to it."""

    @property
    def levels(self) -> Sequence[L]:
        return [level for image in self.images for pyramid in image for level in pyramid.levels]

    @cached_property
    def shards(self) -> Mapping[str, tuple[L, Index]]:
        """By their names."""
        return {name: (each, at) for each in self.levels for name, at in each.shard_names().items()}

    @abstractmethod
    def write(self, attempt: Attempt, job: str | None, write_shards: WriteShards) -> None:
        """Have the shards written, and make them into an attempt's `output`."""

    @abstractmethod
    def is_whole(self, store: Store) -> bool:
        """Whether a finished output of this job still has all its bytes."""
