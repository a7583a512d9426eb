"""The object that `gpuarrays.open` returns."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import dask.array as da

from gpuarrays import formats, reader
from gpuarrays.errors import ArgumentError
from gpuarrays.graph import LevelSource, choose_chunks
from gpuarrays.model import Block, Device, FileKey, Layout, Level, Region
from gpuarrays.runtime.arrays import finish, module_of
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.slide.thumbnail import shrink
from gpuarrays.storage.location import files_round, identify


class Slide(Sequence[da.Array]):
    """A pyramid: a sequence of dask arrays, finest first. Get one from `gpuarrays.open`.

    It pickles small, and threads and forked processes may share it. Eager reads return arrays on
    `device`, with the slide's `axes`; they cut y and x, and keep the other axes whole. They run in
    this process, so on a cluster's client that has no GPU they return NumPy arrays.
    """

    def __init__(
        self,
        file: FileKey,
        series: int,
        device: Device,
        options: reader.Options,
        chunks: Any,
        clustered: bool,
    ) -> None:
        self._file, self._series, self._device, self._options = file, series, device, options
        self._clustered = clustered
        self._chunks = [choose_chunks(level, device, chunks) for level in self._layout.levels]

    @cached_property
    def _layout(self) -> Layout:
        return reader.layout_of(self._file, self._series)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    def __len__(self) -> int:
        return len(self._chunks)

    @overload
    def __getitem__(self, level: int) -> da.Array: ...
    @overload
    def __getitem__(self, level: slice) -> list[da.Array]: ...
    def __getitem__(self, level: int | slice) -> da.Array | list[da.Array]:
        if isinstance(level, slice):
            return [self[index] for index in range(len(self))[level]]
        level = self._number(level)
        return self._source(level).to_dask(self._chunks[level])

    def __repr__(self) -> str:
        base = self._layout.levels[0]
        return (
            f"<Slide {self.path!r}: {base.axes} {base.shape} {base.dtype}, "
            f"{len(self)} level{'s' * (len(self) > 1)}, on {self.device}>"
        )

    @property
    def path(self) -> str:
        """The absolute path of the file or store, or its URL without any credentials."""
        return self._file.path

    @property
    def device(self) -> Device:
        """Where blocks and eager reads live: "cuda" or "cpu"."""
        return self._device

    @property
    def axes(self) -> str:
        """A letter for each axis, in stored order, such as "yxc" or "czyx"."""
        return self._layout.levels[0].axes

    @property
    def spacing(self) -> Mapping[str, float | None]:
        """For every axis, the micrometres between level 0's samples, or None if unknown."""
        return {axis: self._layout.description.spacing.get(axis) for axis in self.axes}

    @property
    def mpp(self) -> tuple[float, float] | None:
        """Micrometres per pixel at level 0, as (x, y), or None if the file gives none."""
        spacing = self._layout.description.spacing
        return (spacing["x"], spacing["y"]) if {"x", "y"} <= spacing.keys() else None

    @property
    def downsamples(self) -> tuple[float, ...]:
        """How much coarser than level 0 each level is: the mean over x and y, as in OpenSlide.

        For OME-Zarr it follows from the declared scales, where they agree with the shapes.
        """
        base = self._layout.levels[0]
        return self._layout.downsamples or tuple(
            (base.width / level.width + base.height / level.height) / 2
            for level in self._layout.levels
        )

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """A name for each index of the c axis, or None if they are unknown."""
        channels = self._layout.description.channels
        if "c" not in self.axes or not any(channel.name for channel in channels):
            return None
        return tuple(channel.name or "" for channel in channels)

    @property
    def properties(self) -> Mapping[str, str]:
        """The file's text fields, under names such as "aperio.AppMag" and "tiff.Software"."""
        return dict(self._layout.description.properties)

    @property
    def icc_profile(self) -> bytes | None:
        """The embedded colour profile. It is never applied to the pixels."""
        return self._layout.description.icc_profile

    @property
    def associated(self) -> Mapping[str, Block]:
        """The "label", "macro" and "thumbnail" that the file has. Each is read when looked up."""
        return _ReadOnLookup(self._layout.associated, lambda name: self._eager(name)[()])

    @property
    def labels(self) -> Mapping[str, "Slide"]:
        """The label images of an OME-Zarr image, by name."""
        file, found = self._file, {}
        for name, path in formats.label_paths(files_round(file), self._layout.group).items():
            key = identify(file.url / path if file.url else Path(file.path, path))
            found[name] = Slide(
                reader.current(key, 0), 0, self.device, self._options, "auto", self._clustered
            )
        return found

    def read_region(self, location: Sequence[int], size: Sequence[int], level: int = 0) -> Block:
        """Read a rectangle now. Whatever lies outside the slide is background.

        Parameters
        ----------
        location
            (x, y) of the top left corner, in pixels of level 0. At a coarser level it is divided
            by the downsample and rounded to the nearest pixel; nothing is resampled.
        size
            (width, height), in pixels of `level`.
        level
            Which level to read.

        Examples
        --------
        >>> slide.read_region(location=(20_000, 10_000), size=(512, 256), level=1).shape
        (256, 512, 3)
        """
        (x, y), (width, height) = _pair("location", location), _pair("size", size, least=0)
        level = self._number(level)
        x, y = (math.floor(origin / self.downsamples[level] + 0.5) for origin in (x, y))
        stored = self._layout.levels[level]
        wanted = Region.whole(stored.shape).replace(stored.y_axis, range(y, y + height))
        wanted = wanted.replace(stored.x_axis, range(x, x + width))
        held = wanted.clip(stored.shape)
        pixels = self._eager(level)[held.key]
        if held.shape == wanted.shape:
            return pixels
        padded = module_of(pixels).full(wanted.shape, stored.background, stored.dtype)
        if held.size:
            padded[held.within(wanted)] = pixels
        return finish(padded)

    def thumbnail(self, size: int | Sequence[int] = 1024) -> Block:
        """The whole slide, averaged down to fit a square of `size` pixels, or a (width, height).

        It keeps the slide's proportions and dtype, and is never enlarged. It is made from the
        coarsest level that is large enough, block by block.
        """
        box = _pair("size", size if isinstance(size, Iterable) else (size, size), least=1)
        levels = self._layout.levels
        scale = min(1, box[0] / levels[0].width, box[1] / levels[0].height)
        height, width = (max(1, round(n * scale)) for n in (levels[0].height, levels[0].width))
        best = max(n for n, at in enumerate(levels) if at.height >= height and at.width >= width)
        return shrink(self._here(best), height, width)

    def _number(self, level: int) -> int:
        if not -len(self) <= operator.index(level) < len(self):
            raise IndexError(f"{self.path} has levels 0 to {len(self) - 1}, and no level {level}")
        return operator.index(level) % len(self)

    def _source(self, index: int | str) -> LevelSource:
        level = self._layout.level(index)
        return LevelSource(
            level.shape, level.dtype, self.device, self._file, self._series, index, self._options
        )

    def _here(self, index: int | str) -> LevelSource:
        source = self._source(index)
        return replace(source, device="cpu") if self._clustered and why_no_gpu() else source

    def _eager(self, index: int | str) -> LevelSource:
        options = replace(self._options, all_cores=True)
        if isinstance(index, str) and options.transport == "gds":
            options = replace(options, transport="auto")  # Labels are LZW, which the host decodes.
        return replace(self._here(index), options=options)


def source_in(slide: Slide, index: int | str) -> LevelSource:
    """A level, or an associated image, as the layers above read it."""
    return slide._source(index) if isinstance(index, int) else slide._eager(index)


class _ReadOnLookup(Mapping[str, Block]):
    def __init__(self, images: Mapping[str, Level], read: Callable[[str], Block]) -> None:
        self._images, self._read = images, read

    def __getitem__(self, name: str) -> Block:
        if name not in self._images:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._images

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)

    def __repr__(self) -> str:
        return f"<associated images {list(self)}>"


def _pair(name: str, value: Any, least: float = -math.inf) -> tuple[int, int]:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} must be two integers, not {value!r}") from None
    if min(first, second) < least:
        raise ArgumentError(f"{name} must be at least {least}, not {value!r}")
    return first, second
