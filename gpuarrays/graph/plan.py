"""Plans the work of one task, so that a region which several branches need is computed once.

The plan works backwards from the windows that the task wants. At each source it joins the wanted
regions that overlap, and then asks that source's inputs for what lies under them.

On the GPU, a point-wise step gives a formula. If its users take one, it is never stored, and they
hold its inputs in its place.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gpuarrays.graph.shared_read import SharedRead
from gpuarrays.graph.windows import Window, count_values, join, sizes_of
from gpuarrays.model import Block, Region
from gpuarrays.model.axes import MOST_SAMPLES
from gpuarrays.pointwise import evaluated

_LONGEST_ROUNDING = 1024
"""Regions count as overlapping if they share a stored chunk, unless it is longer than this."""
_MOST_SHARED = 4
"""Regions of one source that a task leaves for others. They are held until it ends."""


class Node(Protocol):
    """What a plan uses of a `Source`, which describes each part."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def token(self) -> str: ...
    @property
    def depth(self) -> int: ...
    @property
    def native_chunks(self) -> tuple[int, ...]: ...
    @property
    def is_pointwise(self) -> bool: ...
    @property
    def takes_formulas(self) -> bool: ...
    def needs(self, region: Region) -> Sequence[tuple["Node", Window]]: ...
    def step_bytes(self, region: Region) -> int: ...
    def step(self, region: Region, results: Mapping[Any, Any], *windows: Block) -> Block: ...


class Call(NamedTuple):
    """A function of some windows, with the memory that it takes beside them."""

    function: Callable[..., Any]
    windows: Sequence[tuple[Node, Window]]
    working_bytes: int = 0
    takes_formulas: bool = False


@dataclass(eq=False)
class _Step:
    function: Callable[..., Any]
    inputs: list["_Input"]
    working_bytes: int
    result_bytes: int = 0
    region: Region | None = None
    is_shared: bool = False
    is_deferred: bool = False
    frees: list["_Step"] = field(default_factory=list)
    """The steps whose results nothing needs after this one."""

    @property
    def used(self) -> list["_Step"]:
        return [part.step for each in self.inputs for part in each.parts]


@dataclass(eq=False)
class _Part:
    """A region that something needs, and the step whose result holds it."""

    region: Region
    user: "Node | Call | None"
    """None if it has to be an array, whatever uses it."""
    step: _Step = field(init=False)

    def cut(self, results: Mapping[_Step, Block]) -> Block:
        block, held = results[self.step], self.step.region
        return block if held is None or held == self.region else block[self.region.within(held)]


class _Input(NamedTuple):
    source: Node
    window: Window
    parts: list[_Part]


class Plan:
    def __init__(self, call: Call, results: Mapping[Any, Any]) -> None:
        """`results` are those of other tasks by key, and any `SharedRead` by its source's token."""
        self._wanted: dict[str, tuple[Node, list[_Part]]] = {}
        self._call = _Step(call.function, self._ask(call.windows, call), call.working_bytes)
        while self._wanted:
            # A source is deeper than its inputs, so all who need it have asked by now.
            deepest = max(self._wanted, key=lambda token: self._wanted[token][0].depth)
            source, parts = self._wanted.pop(deepest)
            joined = _joined(source, parts)
            shared = results.get(source.token) if len(joined) <= _MOST_SHARED else None
            for region, served in joined:
                step = self._step(source, region, results, shared)
                if source.is_pointwise and _may_defer(served):
                    step.is_deferred, step.working_bytes, step.result_bytes = True, 0, 0
                for part in served:
                    part.step = step
        self._order: dict[_Step, None] = {}
        self._schedule(self._call)
        holds: dict[_Step, set[_Step]] = {}
        for step in self._order:
            holds[step] = set(step.used).union(*(holds[s] for s in step.used if s.is_deferred))
        for step, user in {held: s for s in self._order for held in holds[s]}.items():
            if not step.is_shared:
                user.frees.append(step)

    @classmethod
    def reading(
        cls, source: Node, window: Window, results: Mapping[Any, Any], *, as_formula: bool = False
    ) -> Self:
        """The plan whose result is one window of a source."""
        return cls(Call(lambda block: block, [(source, window)], 0, as_formula), results)

    @property
    def peak_bytes(self) -> int:
        held = peak = 0
        for step in self._order:
            copied = (each for each in step.inputs if len(each.parts) > 1)
            copies = sum(count_values(c.window) * c.source.dtype.itemsize for c in copied)
            peak = max(peak, held + copies + step.working_bytes)
            held += step.result_bytes - sum(done.result_bytes for done in step.frees)
        return peak

    def run(self) -> Any:
        results: dict[_Step, Any] = {}
        for step in self._order:
            results[step] = step.function(*self._windows(step, results))
            if not step.is_deferred and step is not self._call:
                results[step] = evaluated(results[step])
        return results[self._call]

    def _step(
        self, source: Node, region: Region, results: Mapping[Any, Any], shared: SharedRead | None
    ) -> _Step:
        function = partial(source.step, region, results)
        if shared:
            if source.native_chunks[-1] == source.shape[-1] <= MOST_SAMPLES:
                # All the colours are decoded anyway, and another task may want the rest.
                region = region.replace(len(source.shape) - 1, range(source.shape[-1]))
            function = partial(shared.get, region, lambda part: source.step(part, results))
        inputs = self._ask(source.needs(region), source if region.size else None)
        size = region.size * source.dtype.itemsize
        return _Step(function, inputs, source.step_bytes(region), size, region, bool(shared))

    def _ask(
        self, windows: Sequence[tuple[Node, Window]], user: Node | Call | None
    ) -> list[_Input]:
        inputs = []
        for source, window in windows:
            boxes = list(itertools.product(*window))
            parts = [_Part(Region(spans), user if len(boxes) == 1 else None) for spans in boxes]
            self._wanted.setdefault(source.token, (source, []))[1].extend(parts)
            inputs.append(_Input(source, window, parts))
        return inputs

    def _schedule(self, step: _Step) -> None:
        """The longest branch goes first, so that few results wait for it."""
        if step not in self._order:
            for each in sorted(step.inputs, key=lambda each: -each.source.depth):
                for part in each.parts:
                    self._schedule(part.step)
            self._order[step] = None

    @staticmethod
    def _windows(step: _Step, results: dict[_Step, Any]) -> list[Block]:
        windows = [
            join(sizes_of(each.window), (part.cut(results) for part in each.parts))
            for each in step.inputs
        ]
        for done in step.frees:
            del results[done]
        return windows


def _may_defer(parts: Sequence[_Part]) -> bool:
    """Point-wise users meet in one kernel again, where others would each repeat the steps.

    So would those that want a region shifted, as in ``x[1:] - x[:-1]``. The formula would soon be
    too long for a kernel, and be stored with no memory planned for it.
    """
    if len(parts) == 1:
        return bool(parts[0].user and parts[0].user.takes_formulas)
    pairs = itertools.combinations({part.region for part in parts}, 2)
    is_pointwise = all(getattr(part.user, "is_pointwise", False) for part in parts)
    return is_pointwise and not any(itertools.starmap(_is_shifted, pairs))


def _is_shifted(a: Region, b: Region) -> bool:
    """Whether two regions of one shape overlap."""
    return a.shape == b.shape and all(
        s.start in t or t.start in s for s, t in zip(a, b, strict=True)
    )


def _joined(source: Node, parts: list[_Part]) -> list[tuple[Region, list[_Part]]]:
    """Regions that hold the parts. Two are joined if the box round both costs less than they do."""
    if len(parts) == 1:
        return [(parts[0].region, parts)]
    steps = [edge if 0 < edge <= _LONGEST_ROUNDING else 1 for edge in source.native_chunks]

    def cost(region: Region) -> int:
        spans = zip(region, steps, strict=True)
        return math.prod(-(-s.stop // n) - s.start // n if s else 0 for s, n in spans)

    groups: list[tuple[Region, int, list[_Part]]] = []
    for part in parts:
        region, own, served = part.region, cost(part.region), [part]
        while (group := _first_gain(groups, region, own, cost)) is not None:
            other, _, theirs = groups.pop(group)
            region, served = _box_round(region, other), theirs + served
            own = cost(region)
        groups.append((region, own, served))
    return [(region, served) for region, _, served in groups]


def _first_gain(
    groups: Sequence[tuple[Region, int, object]],
    region: Region,
    own: int,
    cost: Callable[[Region], int],
) -> int | None:
    gains = (cost(_box_round(region, other)) < own + theirs for other, theirs, _ in groups)
    return next((n for n, gain in enumerate(gains) if gain), None)


def _box_round(a: Region, b: Region) -> Region:
    pairs = zip(a, b, strict=True)
    return Region(tuple(range(min(s.start, t.start), max(s.stop, t.stop)) for s, t in pairs))
