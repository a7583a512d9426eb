"""The object that `gpuarrays.open` returns, and `patches`, which makes a loader of slides."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import dask.array as da

from gpuarrays._util.printing import listed
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import as_integer
from gpuarrays.graph.build import as_lazy
from gpuarrays.graph.named_axes import is_dataarray
from gpuarrays.model import Block, Description, Device, Level, along
from gpuarrays.model.axes import channel_count
from gpuarrays.runtime.arrays import finish, module_of
from gpuarrays.slide.arguments import (
    as_corrections,
    as_locations,
    as_steps,
    check_alike,
    pair,
    width_and_height,
)
from gpuarrays.slide.dataarrays import (
    are_dataarrays,
    from_dataarrays,
    to_dataarray,
    with_dataarrays,
)
from gpuarrays.slide.derived import Derived, Pyramid, resampled, with_pixels
from gpuarrays.slide.loader.batches import Patches
from gpuarrays.slide.loader.cutter import cutter_of
from gpuarrays.slide.loader.labels import label_cutters
from gpuarrays.slide.loader.locations import as_given, on_grids
from gpuarrays.slide.loader.order import Order
from gpuarrays.slide.loader.overlays import as_overlays
from gpuarrays.slide.migration_hints import NOT_AN_ARRAY, MigrationHints
from gpuarrays.slide.stored import Stored
from gpuarrays.slide.thumbnail import thumbnail

_MOST_NAMES = 64


class Slide(MigrationHints, Sequence[da.Array]):
    """A pyramid: a sequence of dask arrays, finest first, and what their pixels mean.

    Get one from `gpuarrays.open`, and derive others from it with `with_pixels` and `at`.

    It pickles small, and threads and forked processes may share it. Eager reads return arrays on
    `device`, with the slide's `axes`; they cut y and x, and keep the other axes whole. They run in
    this process, so on a cluster's client that has no GPU they return NumPy arrays.
    """

    def __init__(self, pyramid: Pyramid) -> None:
        self._pyramid = pyramid

    def __len__(self) -> int:
        return len(self._pyramid.shapes)

    @overload
    def __getitem__(self, level: int) -> da.Array: ...
    @overload
    def __getitem__(self, level: slice) -> list[da.Array]: ...
    def __getitem__(self, level: int | slice) -> da.Array | list[da.Array]:
        if isinstance(level, slice):
            return [self[index] for index in range(len(self))[level]]
        if isinstance(level, tuple):
            raise TypeError(f"{NOT_AN_ARRAY}: use slide[0][y0:y1, x0:x1]")
        return as_lazy(self._pyramid.array(self._pyramid.number(level)))

    def __repr__(self) -> str:
        held = self._pyramid
        place = f"{'derived from ' * isinstance(held, Derived)}{held.path!r}"
        return (
            f"<Slide {place if held.path else 'of an array'}: {held.axes} {held.shapes[0]} "
            f"{held.dtype}, {len(self)} level{'s' * (len(self) > 1)}, on {self.device}>"
        )

    def _repr_html_(self) -> str:
        from gpuarrays.slide.preview.display import as_html

        return as_html(self._pyramid)

    @property
    def path(self) -> str:
        """The absolute path of the file or store, or its URL without any credentials.

        A derived slide gives that of the slide that was opened.
        """
        return self._pyramid.path

    @property
    def device(self) -> Device:
        """Where blocks and eager reads live: "cuda" or "cpu"."""
        return self._pyramid.device

    @property
    def axes(self) -> str:
        """A letter for each axis, such as "yxc" or "czyx"."""
        return self._pyramid.axes

    @property
    def spacing(self) -> Mapping[str, float | None]:
        """For every axis, the step of level 0: micrometres, or seconds for t. None if unknown."""
        known = self._pyramid.measures
        return {axis: known[axis].step if axis in known else None for axis in self.axes}

    @property
    def origin(self) -> Mapping[str, float | None]:
        """For every axis, where the centre of level 0's first sample lies, in `spacing`'s units.

        It is 0 if the file gives a step but no position, and None if it gives no step.
        """
        known = self._pyramid.measures
        return {axis: known[axis].origin if axis in known else None for axis in self.axes}

    @property
    def mpp(self) -> tuple[float, float] | None:
        """Micrometres per pixel at level 0, as (x, y), or None if unknown."""
        return self._pyramid.mpp

    @property
    def downsamples(self) -> tuple[float, ...]:
        """How much coarser than level 0 each level is: the mean over x and y, as in OpenSlide.

        For OME-Zarr and DICOM it follows from the declared scales, if the shapes agree. The levels
        of a volume may have fewer planes too; `to_xarray` gives each level's steps.
        """
        return self._pyramid.downsamples

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """A name for each index of the c axis, or None if they are unknown."""
        return self._pyramid.channel_names

    @property
    def properties(self) -> Mapping[str, str]:
        """The file's text fields, under names such as "aperio.AppMag" and "tiff.Software"."""
        return dict(self._pyramid.description.properties)

    @property
    def icc_profile(self) -> bytes | None:
        """The embedded colour profile. It is never applied to the pixels."""
        return self._pyramid.description.icc_profile

    @property
    def series_names(self) -> tuple[str, ...]:
        """A name for each image of the file, in the order of their numbers.

        `gpuarrays.open` takes either as `series`. The fields of a plate have names such as "B/2/0",
        and an image with no name has its number as text. Photographs are in `associated` instead.
        """
        opened = self._pyramid.original
        return tuple(entry.name for entry in opened.entries()) if opened else ()

    @property
    def associated(self) -> Mapping[str, Block]:
        """The "label", "macro" and "thumbnail" that the file has. Each is read when looked up."""
        if not (opened := self._pyramid.original):
            return {}
        return _ReadOnLookup(opened.layout.associated, lambda name: opened.eager(name)[()])

    @property
    def labels(self) -> Mapping[str, "Slide"]:
        """The label images of an OME-Zarr image, by name. A derived slide has none."""
        held = self._pyramid.labels() if isinstance(self._pyramid, Stored) else {}
        return {name: Slide(label) for name, label in held.items()}

    def channel(self, name: str | int, level: int = 0) -> da.Array:
        """One channel of a level, without the axis c.

        Parameters
        ----------
        name
            One of `channel_names`, or a channel's number.
        level
            Which level to take it from.

        Examples
        --------
        >>> nuclei = slide.channel("DAPI") > 500
        """
        array = self[self._pyramid.number(level)]
        names = [channel.name for channel in self._pyramid.description.channels]
        count = channel_count(self.axes, array.shape)
        if not isinstance(name, str):
            found = [as_integer("the channel's number", name)]
        else:
            found = [n for n, each in enumerate(names) if each == name]
        if len(found) > 1:
            raise ArgumentError(f"the channels {found} are all named {name!r}; give a number")
        if not found or not -count <= found[0] < count:
            known = listed([*map(repr, names)], _MOST_NAMES) if any(names) else f"{count}, unnamed"
            raise ArgumentError(f"{self._pyramid.name} has no channel {name!r}; it has {known}")
        picked: da.Array = (
            array[along(self.axes.index("c"), found[0])] if "c" in self.axes else array
        )
        return picked

    def with_pixels(
        self, pixels: Any, *, axes: str | None = None, channel_names: Sequence[str] | None = None
    ) -> "Slide":
        """A slide that has other pixels over the same extent, such as a result of this one's.

        Its steps follow from their shape. The channels keep their names and colours if there are as
        many, and their windows if the dtype is the same too. The ICC profile is not kept.

        Parameters
        ----------
        pixels
            A dask, CuPy or NumPy array, or a list of them as levels, finest first. It may be finer
            or coarser than the slide along z, y and x, may lack other axes, and may have other
            channels. Nothing is computed. A DataArray brings its own axes, channels and
            coordinates, which have to cover the slide.
        axes
            A letter for each of its axes. By default they follow from the slide's, in their order.
        channel_names
            A name for each of its channels.

        Raises
        ------
        ArgumentError
            If the pixels cannot cover the slide, since they have other proportions or other times.

        Examples
        --------
        >>> smooth = slide.with_pixels(ga.ndimage.gaussian_filter(slide[0], (2, 2, 0)))
        >>> ga.to_zarr(smooth, "smooth.ome.zarr")
        """
        derive = with_dataarrays if are_dataarrays(pixels) else with_pixels
        return Slide(derive(self._pyramid, pixels, as_corrections(axes, None, channel_names)))

    def at(self, *, mpp: float | Sequence[float]) -> "Slide":
        """The slide at another pixel size, resampled lazily.

        Its level 0 is made from the coarsest level that is fine enough: averaged by area if that is
        finer, else interpolated. Labels, booleans and integers of 32 bits or more take the nearest
        value instead. The slide's coarser levels follow it as they are.

        Parameters
        ----------
        mpp
            Micrometres per pixel, as one number, (x, y) or (x, y, z).

        Examples
        --------
        >>> slide.at(mpp=0.5).mpp
        (0.5, 0.5)
        """
        return Slide(resampled(self._pyramid, as_steps(mpp)))

    def to_xarray(self, level: int = 0) -> Any:
        """A level as a lazy `xarray.DataArray`, with named dimensions and physical coordinates.

        Coordinates are those of the pixels' centres, with a "units" attribute. Where the pixel size
        is unknown, y and x count pixels of level 0. The channels' names, colours and windows are
        coordinates along c. Operations, views and writers all take the result.

        Parameters
        ----------
        level
            Which level to give.

        Examples
        --------
        >>> corner = slide.to_xarray().sel(x=slice(0, 500), y=slice(0, 500), c="red")
        """
        return to_dataarray(self._pyramid, self._pyramid.number(level))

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
        level = self._pyramid.number(level)
        down, across = self._pyramid.scale(level)
        corner = math.floor(y / down + 0.5), math.floor(x / across + 0.5)
        source = self._pyramid.pixels(level)
        wanted = source.rectangle(corner, (height, width))
        pixels = source.read(held := wanted.clip(source.shape))
        if held.shape == wanted.shape:
            return pixels
        padded = module_of(pixels).full(wanted.shape, source.background, source.dtype)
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
            booleans and integers of 32 bits or more take the nearest value instead. They have all
            the planes of level 0.

        Examples
        --------
        >>> slide.read_patches([(0, 0), (20_000, 10_000)], size=(256, 128)).shape
        (2, 128, 256, 3)
        """
        cutter, locations = cutter_of(self._pyramid, size, level, mpp), as_locations(locations)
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
            The keyword arguments of `gpuarrays.patches`, such as `mpp`, `mask` and `shuffle`.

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
        bits or more take the nearest value in place of the mean. A volume's has that level's
        planes, which may be fewer than those of level 0.

        Parameters
        ----------
        size
            (width, height) of the box in pixels, or the edge of a square.

        Examples
        --------
        >>> slide.thumbnail(512).shape
        (341, 512, 3)
        """
        return thumbnail(self._pyramid, *width_and_height("size", size))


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
    mask: Any = None,
    labels: Any = None,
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
        One slide or DataArray, or several whose patches agree in axes, shape, dtype and device.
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
    mask
        What counts as tissue, in place of the detection: an array on any grid over the slide's
        extent, where it is not zero, or shapes in pixels of level 0. `tissue` is then 0.25 by
        default, and 0 keeps every patch that the mask touches. For several slides, a list of those.
    labels
        What to give as `Batch.labels`: an array on any grid over the slide's extent, a slide, or
        shapes, which are painted as by `shapes.rasterize`. Each pixel of a patch gets the value
        under its centre. Lazy labels that are not a fused chain are computed now, and are kept
        compressed on the host. For several slides, a list of those.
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
    single = isinstance(slides, Slide) or is_dataarray(slides)
    given = list(slides) if isinstance(slides, Iterable) and not single else [slides]
    opened = [slide._pyramid for slide in map(as_slide, given) if isinstance(slide, Slide)]
    if not given or len(opened) < len(given):
        raise ArgumentError(
            "slides must be one or more results of gpuarrays.open(path), or DataArrays"
        )
    order = Order(batch_size, shuffle, seed, slides_per_batch, rank, world_size, drop_last)
    prefetch = as_integer("prefetch", prefetch, 0)
    cutters = [cutter_of(slide, size, level, mpp) for slide in opened]
    check_alike((c.name, c.source, c.shape) for c in cutters)
    masks = as_overlays("mask", mask, opened, single)
    overlays = as_overlays("labels", labels, opened, single)
    if locations is None:
        step = width_and_height("stride", size if stride is None else stride)
        places, left_out = on_grids(opened, cutters, step, tissue, masks)
    elif not (stride is None and tissue is None and mask is None):
        raise ArgumentError("mask, stride and tissue are for a grid; given locations are all used")
    else:
        places, left_out = as_given([locations] if single else locations, len(opened)), 0
    for cutter in cutters:
        cutter.source.prepare()
    under = [] if labels is None else label_cutters(cutters, opened, overlays)
    order = replace(order, counts=[*map(len, places)])
    return Patches(cutters, places, order, prefetch, left_out, under)


def pyramid_of(slide: Slide) -> Pyramid:
    """The slide as the layers above read it."""
    return slide._pyramid


def description_of(slide: Slide) -> Description:
    return slide._pyramid.description


def as_slide(value: Any) -> Any:
    """A DataArray, or a list of them as levels, becomes a slide. Anything else stays as it is."""
    return Slide(from_dataarrays(value)) if are_dataarrays(value) else value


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
