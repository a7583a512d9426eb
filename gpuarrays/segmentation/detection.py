"""`nuclei`: finds the nuclei of a slide, with no model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.graph import map_regions
from gpuarrays.graph.arguments import as_number
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.masks import mask_for
from gpuarrays.graph.named_axes import Call, is_dataarray, rule
from gpuarrays.graph.objects import number_objects
from gpuarrays.graph.pieces import Piecewise
from gpuarrays.graph.windows import Window, window_of
from gpuarrays.model import Block, Device, Region, grid_shape
from gpuarrays.ndimage.resample import rescale
from gpuarrays.runtime.arrays import module_of
from gpuarrays.segmentation.bins import REACH, enlarged
from gpuarrays.segmentation.illumination import Brightfield, Fluorescence, nuclear_pixels
from gpuarrays.segmentation.recipe import Recipe
from gpuarrays.slide.slide import Slide, as_slide
from gpuarrays.workers.target import block_size

_DIAMETERS = (3, 500)
"""In pixels."""
_FINEST = 12
"""Pixels are binned as long as a nucleus still spans this many bins. More find it no better."""
_BYTES_TO_ENLARGE = 24
_BYTES_PER_PIXEL = {"cuda": 64, "cpu": 200}
"""The peak, which is that of a watershed whose mask is full."""
_BYTES_PER_OBJECT = 640
"""For each square diameter. It counts only where nuclei are a few pixels wide."""
_BLOCKS_OF_ROOM, _NARROWEST_PIECE = 16, 3
"""A larger region is computed in pieces, as long as those are this many halos wide."""


@rule
def _on_its_plane(call: Call) -> Any:
    """A DataArray's labels have its y and x, with their coordinates."""
    image, call.arguments["slide"] = call.image, (slide := as_slide(call.arguments["slide"]))
    dims = [image.dims[slide.axes.index(axis)] for axis in "yx"]
    if is_dataarray(mask := call.arguments["mask"]):
        call.arguments["mask"] = mask.transpose(*(dim for dim in dims if dim in mask.dims), ...)
    labels, call.arguments["slide"] = call.run(), image
    return call.wrap(labels, dims)


@_on_its_plane
def nuclei(
    slide: Any,
    diameter: float = 7,
    channel: str | int | None = None,
    *,
    sensitivity: float = 1,
    mask: Any = None,
) -> Any:
    """Find the nuclei in H&E, in IHC or in a fluorescence channel, and part those that touch.

    No model is used. Each nucleus is judged against its own surroundings, so the result does not
    depend on how much glass was scanned, nor on the chunks, the workers or the device.

    Parameters
    ----------
    slide
        A slide of one plane whose pixel size is known. It may be a derived one, such as
        ``slide.at(mpp=0.5)``, or a DataArray with coordinates in micrometres.
    diameter
        That of a typical nucleus, in micrometres. Nuclei from about half to twice as wide are
        found. It has to span 3 to 500 pixels, and 10 or more give the best results. From 24,
        pixels are binned first.
    channel
        The name or number of a fluorescence channel in which nuclei are bright, on any scale.
        Leave it out for a brightfield slide, and for one that has a single channel or is grey. A
        coarse level of an RGB slide is then read now, to tell which it is.
    sensitivity
        A larger number, such as 2, also keeps paler, thinner and noisier objects. A smaller one
        keeps only the clearest. It changes no outline.
    mask
        Keep only the nuclei whose centres lie in this: an array on any grid over the slide's
        extent, or shapes in level 0's pixels. Those that are kept are whole.

    Returns
    -------
    dask.array.Array
        int32 labels on level 0's y and x, numbered from 1 in the order of their first pixels. Any
        part of them needs the whole slide, so compute all that you want from them together. A
        DataArray gives a DataArray.

    Notes
    -----
    An object that is more than four diameters long, or nearly three wide, is left out. Keratin,
    specks of ink, and DAB in membranes or cytoplasm can pass for nuclei.

    Examples
    --------
    >>> labels = ga.segmentation.nuclei(slide)
    >>> table = ga.ndimage.measure(labels, spacing=slide.spacing).compute()
    """
    if not isinstance(slide := as_slide(slide), Slide):
        raise ArgumentError(
            f"expected a slide, which has a pixel size, not {type(slide).__name__}; for an array "
            "over a slide's extent, give slide.with_pixels(array)"
        )
    diameter, sensitivity = as_number("diameter", diameter), as_number("sensitivity", sensitivity)
    if slide.mpp is None:
        raise ArgumentError(
            "diameter is in micrometres, but the slide has no pixel size; give it with "
            "ga.open(path, mpp=...)"
        )
    width, height = (diameter / step for step in slide.mpp)
    if not all(_DIAMETERS[0] <= pixels <= _DIAMETERS[1] for pixels in (height, width)):
        raise ArgumentError(
            f"diameter={diameter:g} micrometres is {width:.3g} x {height:.3g} pixels at "
            f"mpp={slide.mpp}, but has to be {_DIAMETERS[0]} to {_DIAMETERS[1]}. Correct the "
            "pixel size with ga.open(path, mpp=...), or resample with slide.at(mpp=...)"
        )
    pixels, white = nuclear_pixels(slide, channel)
    shape, device, inputs = pixels.shape[:2], planned_device(pixels), [pixels]
    if mask is not None:
        inputs.append(mask_for(mask, pixels[..., 0], (0, 1)).array)
        if inputs[1].shape != shape:
            raise ArgumentError(f"mask has to have both y and x, not the shape {inputs[1].shape}")
    bins = tuple(1 << max(0, int(n // _FINEST).bit_length() - 1) for n in (height, width))
    given = (height / bins[0], width / bins[1]), sensitivity
    recipe = Brightfield(*given, white) if white else Fluorescence(*given)
    room, channels = _BLOCKS_OF_ROOM * block_size(device), pixels.shape[2]
    op = _Nuclei(shape, np.dtype("i8"), recipe, bins, channels, mask is not None, device, room)
    return number_objects(map_regions(op, *inputs, chunks=pixels.chunks[:2]), "i4")[0]


@dataclass(frozen=True, eq=False)
class _Nuclei(Piecewise):
    """A nucleus gets 1 + the flat position of its seed, on which all the blocks agree."""

    recipe: Recipe
    bins: tuple[int, ...]
    """The pixels along each side of a bin, which are powers of two."""
    channels: int
    has_mask: bool
    device: Device
    most_bytes: int

    def needs(self, region: Region) -> Sequence[Window]:
        read, searched = (window_of(self._pixels(box)) for box in self._boxes(region)[:2])
        return [[*read, [range(self.channels)]]] + [searched] * self.has_mask

    def native_chunks(self, *inputs: tuple[int, ...]) -> tuple[int, ...]:
        return inputs[0][:2]

    def working_bytes(self, region: Region) -> int:
        read, searched, _ = self._boxes(region)
        objects, pixels = _BYTES_PER_OBJECT // int(math.prod(self.recipe.diameter)), 0
        if self.bins != (1, 1):
            pixels = searched.size * math.prod(self.bins)
        return read.size * (_BYTES_PER_PIXEL[self.device] + objects) + pixels * _BYTES_TO_ENLARGE

    def axis_to_halve(self, region: Region) -> int | None:
        halos = np.add(self.recipe.map_halo, self.recipe.object_halo) * self.bins
        halos = region.shape / halos
        fits = self.working_bytes(region) <= self.most_bytes or halos.max() < 2 * _NARROWEST_PIECE
        return None if fits else int(halos.argmax())

    def apply(self, region: Region, *windows: Block) -> Block:
        xp, (read, searched, own) = module_of(windows[0]), self._boxes(region)
        if not region.size or (self.has_mask and not windows[1].any()):
            return xp.zeros(region.shape, self.dtype)
        binned = rescale(windows[0], (*read.shape, self.channels), (*self.bins, 1), discrete=False)
        place = searched.shift([-start for start in read.start])
        labels, seeds, kept = self.recipe.objects(self.recipe.maps(binned, place))
        y, x = (at * n for at, n in zip(divmod(seeds, searched.shape[1]), self.bins, strict=True))
        if self.has_mask:
            kept &= windows[1][y, x]
        top, left = self._pixels(searched).start
        identities = (1 + (top + y) * self.shape[1] + left + x) * kept
        identities = xp.concatenate([xp.zeros(1, self.dtype), identities])
        labels = enlarged(labels[own.within(searched)], self.bins)
        return identities.take(labels[region.within(self._pixels(own))])

    def _boxes(self, region: Region) -> tuple[Region, Region, Region]:
        """In bins: what is read for a region, where objects are sought, and what is enlarged."""
        pairs = zip(region, self.bins, strict=True)
        own = Region(tuple(range(s.start // n, -(-s.stop // n)) for s, n in pairs))
        whole = grid_shape(self.shape, self.bins)
        searched = own.widened(self.recipe.object_halo).clip(whole)
        own = own.widened(REACH * (self.bins != (1, 1))).clip(whole)
        return searched.widened(self.recipe.map_halo).clip(whole), searched, own

    def _pixels(self, box: Region) -> Region:
        spans = (range(s.start * n, s.stop * n) for s, n in zip(box, self.bins, strict=True))
        return Region(tuple(spans)).clip(self.shape)
