"""The object that `gpuarrays.open` returns, and `patches`, which makes a loader of slides."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import dask.array as da

from gpuarrays import formats, reader
from gpuarrays._util.progress import progress
from gpuarrays.errors import ArgumentError, TruncatedFileWarning
from gpuarrays.graph import LevelSource, choose_chunks
from gpuarrays.graph.arguments import as_integer, as_number
from gpuarrays.model import Block, Device, FileKey, Level, Region, Series, grid_shape
from gpuarrays.model.tiles import Column
from gpuarrays.runtime.arrays import finish, module_of
from gpuarrays.runtime.gpus import why_no_gpu
from gpuarrays.slide.arguments import as_locations, check_alike, pair, width_and_height
from gpuarrays.slide.loader.batches import Patches
from gpuarrays.slide.loader.cutter import Cutter, level_for
from gpuarrays.slide.loader.order import Order
from gpuarrays.slide.metadata import Metadata, checked
from gpuarrays.slide.migration_hints import NOT_AN_ARRAY, MigrationHints
from gpuarrays.slide.thumbnail import shrink
from gpuarrays.storage.location import files_round, identify
from gpuarrays.storage.versions import revision


class Slide(Metadata, MigrationHints, Sequence[da.Array]):
    """A pyramid: a sequence of dask arrays, finest first. Get one from `gpuarrays.open`.

    It pickles small, and threads and forked processes may share it. Eager reads return arrays on
    `device`, with the slide's `axes`; they cut y and x, and keep the other axes whole. They run in
    this process, so on a cluster's client that has no GPU they return NumPy arrays.
    """

    def __init__(
        self,
        file: FileKey,
        series: Series,
        device: Device,
        options: reader.Options,
        chunks: Any,
        clustered: bool,
    ) -> None:
        if file.member:
            layout = reader.layout_of(file, series)
            count = sum(
                math.prod(grid_shape(each.shape, each.native_chunks)) for each in layout.levels
            )
            file = replace(file, revision=revision(file.inside(layout.group), count))
        super().__init__(file, series)
        self._device, self._options, self._clustered = device, options, clustered
        self._chunks = [choose_chunks(level, device, chunks) for level in self._layout.levels]

    def __len__(self) -> int:
        return len(self._chunks)

    @overload
    def __getitem__(self, level: int) -> da.Array: ...
    @overload
    def __getitem__(self, level: slice) -> list[da.Array]: ...
    def __getitem__(self, level: int | slice) -> da.Array | list[da.Array]:
        if isinstance(level, slice):
            return [self[index] for index in range(len(self))[level]]
        if isinstance(level, tuple):
            raise TypeError(f"{NOT_AN_ARRAY}: use slide[0][y0:y1, x0:x1]")
        level = self._number(level)
        return self._source(level).to_dask(self._chunks[level])

    def __repr__(self) -> str:
        base = self._layout.levels[0]
        return (
            f"<Slide {self.path!r}: {base.axes} {base.shape} {base.dtype}, "
            f"{len(self)} level{'s' * (len(self) > 1)}, on {self.device}>"
        )

    def _repr_html_(self) -> str:
        from gpuarrays.slide.preview.display import as_html

        return as_html(self, self._source(0), clustered=self._clustered)

    @property
    def device(self) -> Device:
        """Where blocks and eager reads live: "cuda" or "cpu"."""
        return self._device

    @property
    def associated(self) -> Mapping[str, Block]:
        """The "label", "macro" and "thumbnail" that the file has. Each is read when looked up."""
        return _ReadOnLookup(self._layout.associated, lambda name: self._eager(name)[()])

    @property
    def labels(self) -> Mapping[str, "Slide"]:
        """The label images of an OME-Zarr image, by name."""
        file, found = self._file, {}
        for name, path in formats.label_paths(files_round(file), self._layout.group).items():
            if path is None:
                message = f"{self.path} lists the label image {name!r}, and does not hold it"
                warnings.warn(message, TruncatedFileWarning, stacklevel=2)
                continue
            key = reader.current(identify(file.inside(path)), 0)
            found[name] = Slide(*key, self.device, self._options, "auto", self._clustered)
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
        if isinstance(level, Iterable) and not isinstance(size, Iterable):
            raise ArgumentError("read_region takes (location, size, level): size before level")
        (x, y), (width, height) = pair("location", location), pair("size", size, least=0)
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

    def read_patches(
        self, locations: Any, size: int | Sequence[int], level: int = 0, *, mpp: float | None = None
    ) -> Block:
        """Read many rectangles now, into one array that has an axis before the slide's.

        Each is what `read_region` gives. A tile is read and decoded once, however many need it.

        Parameters
        ----------
        locations
            The (x, y) of each top left corner, in pixels of level 0: a list, or an array of (n, 2).
        size
            (width, height) of each result, or the edge of a square.
        level
            Which level to read.
        mpp
            In place of `level`, the micrometres per pixel of the results. They are resized from the
            coarsest level that is fine enough: averaged if it is finer, else interpolated. Labels,
            booleans and integers of 32 bits or more take the nearest value instead.

        Examples
        --------
        >>> slide.read_patches([(0, 0), (20_000, 10_000)], size=(256, 128)).shape
        (2, 128, 256, 3)
        """
        cutter, locations = _cutter_of(self, size, level, mpp), as_locations(locations)
        return cutter.cut(locations, cutter.allocate(len(locations)))

    def patches(
        self, size: int | Sequence[int] = 256, batch_size: int = 256, **options: Any
    ) -> Patches:
        """A loader that reads batches of patches ahead.

        Parameters
        ----------
        size
            (width, height) of each patch, or the edge of a square.
        batch_size
            How many patches a batch holds. The last may hold fewer.
        **options
            The keyword arguments of `gpuarrays.patches`, such as `mpp`, `tissue` and `shuffle`.

        Examples
        --------
        >>> for batch in slide.patches(256, batch_size=512, mpp=0.5):
        ...     features[batch.indices] = model(batch.pixels)
        """
        return patches(self, size, batch_size, **options)

    def thumbnail(self, size: int | Sequence[int] = 1024) -> Block:
        """The whole slide, averaged down to fit a box.

        It keeps the slide's proportions and dtype, and is never enlarged. It is made from the
        coarsest level that is large enough, block by block. Labels, booleans and integers of 32
        bits or more take the nearest value in place of the mean.

        Parameters
        ----------
        size
            (width, height) of the box in pixels, or the edge of a square.

        Examples
        --------
        >>> slide.thumbnail(512).shape
        (341, 512, 3)
        """
        box = width_and_height("size", size)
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


def patches(
    slides: Slide | Iterable[Slide],
    size: int | Sequence[int] = 256,
    batch_size: int = 256,
    *,
    locations: Any = None,
    level: int = 0,
    mpp: float | None = None,
    stride: int | Sequence[int] | None = None,
    tissue: float | None = None,
    shuffle: bool = False,
    seed: int = 0,
    slides_per_batch: int = 8,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    prefetch: int = 2,
) -> Patches:
    """A loader that reads batches of patches ahead, from a grid over tissue or given locations.

    Tissue is found now, from each slide's thumbnail. Patches are read as they are asked for, in
    this process.

    Parameters
    ----------
    slides
        One slide, or several whose patches have the same axes, shape, dtype and device.
    size, level, mpp
        As in `Slide.read_patches`.
    batch_size
        How many patches a batch holds. The last may hold fewer.
    locations
        The (x, y) of top left corners in pixels of level 0, or for several slides a list of those.
        By default they form a grid, whose last row and column may be padded.
    stride
        The grid's step in pixels of a patch, or its (x, y). By default it is `size`.
    tissue
        The least share of a grid's patch that has to be tissue, by `color.tissue_mask`'s rule.
        By default it is 0.25 for brightfield RGB slides, and for others 0, which keeps all.
        A slide causes a warning if it is left with no patch, or if the default leaves out over a
        quarter of its tissue, or more ink than there is tissue.
    shuffle, seed
        Visit the patches in a random order, which the seed and `Patches.set_epoch` determine.
    slides_per_batch
        About how many slides a shuffled batch draws on. Each costs a read. Make it `batch_size`
        for a uniform shuffle.
    rank, world_size
        Take one of `world_size` shares, which together hold each patch once. All ranks have to
        give the same slides and other arguments.
    drop_last
        Leave out the last patches, so that all ranks have the same number of full batches.
    prefetch
        How many batches are read ahead.

    Examples
    --------
    >>> loader = ga.patches([ga.open(path) for path in paths], 224, mpp=0.5, shuffle=True)
    >>> for pixels, locations, slides, indices in loader:
    ...     train(pixels, labels[slides])
    """
    single = isinstance(slides, Slide)
    given = list(slides) if isinstance(slides, Iterable) and not single else [slides]
    opened = [slide for slide in given if isinstance(slide, Slide)]
    if not given or len(opened) < len(given):
        raise ArgumentError("slides must be one or more results of gpuarrays.open(path)")
    order = Order(batch_size, shuffle, seed, slides_per_batch, rank, world_size, drop_last)
    prefetch = as_integer("prefetch", prefetch, 0)
    cutters = [_cutter_of(slide, size, level, mpp) for slide in opened]
    check_alike((c.source, f"{c.axes} {c.shape}") for c in cutters)
    if locations is None:
        step = width_and_height("stride", size if stride is None else stride)
        places, left_out = _on_grids(opened, cutters, step, tissue)
    elif stride is not None or tissue is not None:
        raise ArgumentError("stride and tissue are for a grid; given locations are all used")
    else:
        places, left_out = _given([locations] if single else locations, len(opened)), 0
    return Patches(cutters, places, replace(order, counts=[*map(len, places)]), prefetch, left_out)


def _on_grids(
    slides: Sequence[Slide], cutters: Sequence[Cutter], stride: tuple[int, int], tissue: Any
) -> tuple[list[Column], int]:
    """Each slide's locations, and how many were left out for lack of tissue."""
    from gpuarrays.slide.loader import sampling  # It imports much of SciPy.

    least, places, left_out = sampling.as_share(tissue), list[Column](), 0
    with progress("finding tissue") as advance:
        for slide, cutter in zip(slides, cutters, strict=True):
            if advance and len(slides) > 1:  # For one slide, its thumbnail's share shows.
                advance(len(places) / len(slides))
            grid = sampling.Grid(cutter, stride[::-1])
            places.append(sampling.on_tissue(grid, least, slide, slide.thumbnail))
            left_out += len(grid) - len(places[-1])
    return places, left_out


def _given(locations: Any, slides: int) -> list[Column]:
    if not isinstance(locations, Iterable) or len(lists := list(locations)) != slides:
        raise ArgumentError(f"locations must hold a list of (x, y) for each of {slides} slides")
    return [as_locations(each) for each in lists]


def source_in(slide: Slide, index: int | str) -> LevelSource:
    """A level, or an associated image, as the layers above read it."""
    return slide._source(index) if isinstance(index, int) else slide._eager(index)


def series_in(slide: Slide, series: Series) -> Slide:
    """Another image of the same file, opened in the same way."""
    key = checked(replace(slide._file, edition=0), series, slide._options.on_error)
    return Slide(*key, slide.device, slide._options, "auto", slide._clustered)


def _cutter_of(slide: Slide, size: Any, level: int, mpp: float | None) -> Cutter:
    extent = size = width_and_height("size", size)[::-1]
    if mpp is not None:
        if level or not (mpp := as_number("mpp", mpp)):
            raise ArgumentError("give either a level, or an mpp above 0")
        if not (finest := slide.mpp):
            raise ArgumentError(f"{slide.path} does not state its mpp; give a level instead")
        level = level_for(mpp, finest, slide.downsamples)
        across, down = (mpp / (own * slide.downsamples[level]) for own in finest)
        extent = max(1, round(size[0] * down)), max(1, round(size[1] * across))
    level = slide._number(level)
    source = slide._eager(level)
    return Cutter(source, slide.downsamples[level], extent, size, source.is_discrete)


class _ReadOnLookup(Mapping[str, Block]):
    def __init__(self, images: Mapping[str, Level], read: Callable[[str], Block]) -> None:
        self._images, self._read = images, read

    def __getitem__(self, name: str) -> Block:
        if name not in self._images:
            raise KeyError(f"{name!r} is not among the associated images, {list(self)}")
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._images

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)

    def __repr__(self) -> str:
        return f"<associated images {list(self)}>"
