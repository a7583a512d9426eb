"""The threads of a launch, and cutting them into slices that each take a limited time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.kernels.parameters import Array, Length, Parameter, require_array
from gpuarrays.model.region import grid_shape

Extent = tuple[int, ...]
"""Along x, y and z, as far as the launch has them."""
Size = tuple[int | str | Length, ...]
Progress = Callable[[int, int], object]

_AIM = 0.5
"""The part of the limit that a slice is sized for. The rest is for threads that take longer."""
_GROWTH = 2
_SECONDS_BETWEEN_REPORTS = 0.25


def as_size(size: Any, parameters: Mapping[str, Parameter]) -> Size:
    def checked(item: Any) -> int | str | Length:
        if isinstance(item, Length):
            require_array(item, parameters)
            return item
        if not isinstance(item, str):
            return as_integer("size", item, 0)
        named = parameters.get(item)
        if named is None or isinstance(named, Array) or named.dtype.kind not in "iu":
            raise ArgumentError(f"size has {item!r}, which is not an integer parameter")
        return item

    return tuple(map(checked, _dimensions("size", size)))


def as_group(group: Any) -> Extent:
    return tuple(as_integer("group", item, 1) for item in _dimensions("group", group))


def _dimensions(name: str, value: Any) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not 1 <= len(items) <= 3:
        raise ArgumentError(f"{name} must have one to three dimensions, not {value!r}")
    return items


def threads_of(size: Size, values: Mapping[str, Any]) -> Extent:
    shapes = {name: value.shape for name, value in values.items()}
    counts = (each.of(shapes) if isinstance(each, Length) else each for each in size)
    return tuple(as_integer("size", values[n] if isinstance(n, str) else n, 0) for n in counts)


@dataclass(frozen=True)
class Pace:
    time_limit: float
    progress: Progress | None

    @staticmethod
    def checked(time_limit: Any, progress: Any) -> "Pace | None":
        """None if the launch need not be cut."""
        if progress is not None and not callable(progress):
            raise ArgumentError(f"progress must be a function, not {type(progress).__name__}")
        if time_limit is None:
            return None if progress is None else Pace(_SECONDS_BETWEEN_REPORTS, progress)
        if not (seconds := as_number("time_limit", time_limit)):
            raise ArgumentError("time_limit must be more than 0 seconds")
        return Pace(seconds, progress)


@dataclass(frozen=True)
class Grid:
    threads: Extent
    group: Extent
    most_groups: Extent = ()
    """The device's limits on one launch, if it has any."""

    @property
    def groups(self) -> Extent:
        return grid_shape(self.threads, self.group)

    @property
    def too_long(self) -> list[int]:
        pairs = enumerate(zip(self.groups, self.most_groups, strict=False))
        return [axis for axis, (count, most) in pairs if count > most]

    def run_in_slices(
        self, run: Callable[[Extent, Extent], float], pace: Pace, compute_units: int
    ) -> None:
        """Cut the dimension that has the most groups.

        `run` takes the first group of a slice and its numbers of groups, and returns its seconds.
        """
        groups, total = self.groups, math.prod(self.threads)
        axis = max(self.too_long or range(len(groups)), key=groups.__getitem__)
        length = groups[axis]
        most = self.most_groups[axis] if self.most_groups else length
        # Fewer groups than compute units would end no sooner.
        least = max(1, compute_units * length // math.prod(groups))
        done, step = 0, least if math.isfinite(pace.time_limit) else most
        while done < length:
            step = min(step, most, length - done)
            first = tuple(done * (each == axis) for each in range(len(groups)))
            seconds = run(first, (*groups[:axis], step, *groups[axis + 1 :]))
            done += step
            if pace.progress is not None:
                reached = min(done * self.group[axis], self.threads[axis])
                pace.progress(total // self.threads[axis] * reached, total)
            aim = _AIM * pace.time_limit
            step = max(least, int(step * (_GROWTH if seconds * _GROWTH <= aim else aim / seconds)))
