"""Sources: small picklable arrays that compute any region on demand.

An operation on sources is another source, so a block of a whole chain is still one task.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any
from weakref import WeakValueDictionary

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.tokenize import normalize_token, tokenize

from gpuarrays import reader
from gpuarrays.graph.arguments import unmasked
from gpuarrays.graph.build import read_in_blocks
from gpuarrays.graph.consumers import Consumers
from gpuarrays.graph.plan import Plan
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Device, FileKey, Layout, Level, Region, Series, Url
from gpuarrays.pointwise import deferred, stored
from gpuarrays.runtime.arrays import compact, finish
from gpuarrays.runtime.memory import require_room, reserve
from gpuarrays.workers.handover import wait_for_room
from gpuarrays.workers.tasks import Portable, task


@dataclass(frozen=True, eq=False)
class BlockOp(ABC):
    """An operation that computes any region of its result from a window of each input."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def needs(self, region: Region) -> Sequence[Window]:
        """For each input, the window that a region of the result depends on."""

    @abstractmethod
    def apply(self, region: Region, *windows: Block) -> Block:
        """The region's values. Other operations may share the windows, so it changes none."""

    @abstractmethod
    def working_bytes(self, region: Region) -> int:
        """About how much memory `apply` takes beside its windows, the result included."""

    @property
    def is_pointwise(self) -> bool:
        """Whether `apply` gives a `Formula` on the GPU, and takes no memory to do so."""
        return False

    @property
    def takes_formulas(self) -> bool:
        """Whether a window may be a `Formula`."""
        return self.is_pointwise

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of what is computed together, given that of each input."""
        return inputs[0]

    def __dask_tokenize__(self) -> object:
        return type(self).__name__, normalize_token([getattr(self, f.name) for f in fields(self)])


@dataclass(frozen=True, eq=False)
class Source(Portable, ABC):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: Device

    @property
    @abstractmethod
    def native_chunks(self) -> tuple[int, ...]:
        """The shape of what is decoded together. A smaller read costs as much."""

    @abstractmethod
    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block:
        """The values of a region, from the windows that it `needs` and other tasks' results."""

    @abstractmethod
    def step_bytes(self, region: Region) -> int:
        """About how much memory `step` takes beside its windows, the result included."""

    def needs(self, region: Region) -> Sequence[tuple["Source", Window]]:
        return ()

    @property
    def is_pointwise(self) -> bool:
        return False

    @property
    def takes_formulas(self) -> bool:
        return False

    @property
    def inputs(self) -> Sequence["Source"]:
        return ()

    @property
    def token(self) -> str:
        """It is the same for sources that have the same values."""
        # Python 3.11's `cached_property` has a lock, which would deadlock with `tokenize`'s.
        if "token" not in vars(self):
            values = [getattr(self, f.name) for f in fields(self)]
            vars(self)["token"] = tokenize(type(self).__name__, values)
        return str(vars(self)["token"])

    @property
    def depth(self) -> int:
        """The most operations that lie between a file and this."""
        return 0

    @property
    def chain(self) -> list["Source"]:
        """This source and all that it is computed from, each once."""
        found, seen = [self], {id(self)}
        for source in found:
            new = {id(each): each for each in source.inputs if id(each) not in seen}
            found += new.values()
            seen |= new.keys()
        return found

    @property
    def origins(self) -> list["LevelSource"]:
        """The levels that it reads."""
        starts = (source for source in self.chain[1:] if not source.inputs)
        return [level for source in starts for level in source.origins]

    @property
    def keys(self) -> list[Any]:
        """Those of the other tasks whose results it needs."""
        return [source.key for source in self.chain if isinstance(source, TaskResult)]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def working_bytes(self, region: Region) -> int:
        """About how much memory it takes to compute a region."""
        return self._plan(region).peak_bytes

    def __getitem__(self, key: Any) -> Block:
        """What a task runs. dask folds a slice of the array into `key`."""
        block = self._compute(key, consumers := Consumers(self.device))
        if consumers.only_reduce:
            consumers.keep_reservations()
        return block

    @task
    def _compute(self, key: Any, consumers: Consumers) -> Block:
        region, rest = Region.around(key, self.shape)
        require_room(self.device, region.size * self.dtype.itemsize)
        plan = self._plan(region, as_formula=(as_formula := consumers.only_reduce))
        with reserve(self.device, plan.peak_bytes, first=consumers.hold_blocks):
            block = deferred(plan.run())[rest] if as_formula else compact(plan.run()[rest])
            finish(stored(block))
            if consumers.are_unplanned:
                wait_for_room(block)
            return block

    def _plan(self, region: Region, *, as_formula: bool = False) -> Plan:
        return Plan.reading(self, window_of(region), {}, as_formula=as_formula)

    def __dask_tokenize__(self) -> object:
        return self.token

    def to_dask(self, chunks: Any) -> da.Array:
        """For a source that needs no `keys`."""
        chunks = normalize_chunks(chunks, self.shape, dtype=self.dtype)
        revisions = sorted({origin.file.revision for origin in self.origins})
        return read_in_blocks(f"array-{tokenize(self, chunks, revisions)}", self, chunks)


@dataclass(frozen=True, eq=False)
class LevelSource(Source):
    """One level of a file. It carries the file's key, and finds the tile index when first read."""

    file: FileKey
    series: Series
    index: int | str
    options: reader.Options
    axes: str | None = None
    """In place of the stored ones."""

    @property
    def origins(self) -> list["LevelSource"]:
        return [self]

    @property
    def layout(self) -> Layout:
        return reader.layout_of(self.file, self.series, self.axes)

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
    def native_chunks(self) -> tuple[int, ...]:
        return self.level.native_chunks

    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block:
        return reader.read(self.file, self.level, region, self.device, self.options)

    def step_bytes(self, region: Region) -> int:
        return reader.working_bytes(self.level, region)


@dataclass(frozen=True, eq=False)
class TaskResult(Source):
    """A small array that another task computes, such as the mean in ``x - mean(x)``."""

    key: Any

    @property
    def native_chunks(self) -> tuple[int, ...]:
        return (1,) * self.ndim

    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block:
        value = unmasked(results[self.key])
        return value[region.key] if self.shape else value

    def step_bytes(self, region: Region) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class Computed(Source):
    """An operation on other sources."""

    op: BlockOp
    operands: tuple[Source, ...]
    _depth: int
    _native_chunks: tuple[int, ...]

    @staticmethod
    def of(op: BlockOp, operands: Sequence[Source], device: Device) -> "Computed":
        """The same operation on the same objects gives one object, which keeps pickles small."""
        depth = max((each.depth + 1 for each in operands), default=0)
        native = op.native_chunks(*(each.native_chunks for each in operands))
        source = Computed(op.shape, op.dtype, device, op, tuple(operands), depth, native)
        return _existing.setdefault((source.token, *map(id, operands)), source)

    @property
    def inputs(self) -> Sequence[Source]:
        return self.operands

    @property
    def is_pointwise(self) -> bool:
        return self.device == "cuda" and self.op.is_pointwise

    @property
    def takes_formulas(self) -> bool:
        return self.op.takes_formulas

    @property
    def depth(self) -> int:
        return self._depth

    @property
    def native_chunks(self) -> tuple[int, ...]:
        return self._native_chunks

    def needs(self, region: Region) -> Sequence[tuple[Source, Window]]:
        return list(zip(self.operands, self.op.needs(region), strict=True))

    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block:
        return self.op.apply(region, *windows)

    def step_bytes(self, region: Region) -> int:
        return self.op.working_bytes(region)


_existing: WeakValueDictionary[tuple[Any, ...], Computed] = WeakValueDictionary()
