"""`map_windows` and `map_dense`: a model on every window of an image."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, Literal

import dask.array as da
import numpy as np

from gpuarrays._util.settings import choice
from gpuarrays.errors import ArgumentError
from gpuarrays.graph.arguments import (
    as_axis,
    as_integer,
    as_number,
    as_real_array,
    as_scalar,
    per_axis,
)
from gpuarrays.graph.boundary import as_mode, holds
from gpuarrays.graph.find_source import planned_device
from gpuarrays.graph.masks import as_mask_array
from gpuarrays.graph.named_axes import Call, is_dataarray, rule
from gpuarrays.graph.polygons import Polygons, are_shapes, as_geometries
from gpuarrays.graph.tile_grid import Line, TileGrid, covering, overlapping
from gpuarrays.graph.tiles import Tiling, map_tiles
from gpuarrays.interop.onnx.model import Model, chain_of, result_dims
from gpuarrays.interop.onnx.stage import Chain, Shape
from gpuarrays.model.axes import letter_of
from gpuarrays.runtime.arrays import device_of
from gpuarrays.slide.loader import coverage

_FINEST = 64
"""How many times a model may enlarge."""


def _plane(call: Call) -> tuple[list[Hashable], list[Hashable]]:
    """The two dimensions of a DataArray that windows cut, and that of its channels, if any."""
    channels = [call.channel_axis()] if len(call.dims) == 3 else []
    plane, mask = [dim for dim in call.dims if dim not in channels], call.arguments["mask"]
    if are_shapes(mask) and [*map(letter_of, plane)] == ["x", "y"]:
        raise ArgumentError("for a mask of shapes, transpose the image so that y comes before x")
    mask = call.ordered(mask)  # It is coarser, so it is not aligned.
    call.arguments["mask"] = mask.data if is_dataarray(mask) else mask
    return plane, channels


@rule
def _at_windows(call: Call) -> Any:
    (plane, _), given = _plane(call), call.arguments
    result, declared = call.run(), chain_of(given["model"]).stages[0].fixed_size
    sizes = _pair("size", declared if given["size"] is None else given["size"], 1)
    strides = sizes if given["stride"] is None else _pair("stride", given["stride"], 1)
    centres = {
        dim: call.at(dim, np.arange(count) * stride + (edge - 1) / 2)
        for dim, count, edge, stride in zip(plane, result.shape, sizes, strides, strict=False)
    }
    own = result_dims(result.ndim - 2)
    return call.wrap(result, [*plane, *own], dict.fromkeys(["c", *own]) | centres)


@rule
def _stitched(call: Call) -> Any:
    (plane, channels), result = _plane(call), call.run()
    dims = plane if result.ndim == 2 else call.dims if channels else [*plane, "c"]
    new: dict[Hashable, Any] = dict.fromkeys(channels or ["c"])
    factor = float(Fraction(call.arguments["downsample"] or 1).limit_denominator(_FINEST))
    for dim in plane if factor != 1 else ():
        new[dim] = call.at(dim, (np.arange(result.shape[dims.index(dim)]) + 0.5) * factor - 0.5)
    return call.wrap(result, dims, new)


@_at_windows
def map_windows(
    model: Model,
    x: Any,
    size: int | Sequence[int] | None = None,
    *,
    stride: int | Sequence[int] | None = None,
    partial: bool = True,
    mode: str = "reflect",
    cval: float = 0,
    mask: Any = None,
    fill: float | None = None,
    channel_axis: int = -1,
) -> Any:
    """A model's result for each window of an image, such as a score or an embedding.

    Parameters
    ----------
    model
        It sees window ``[i, j]`` with its corner at ``y = i * stride``, ``x = j * stride``.
    x
        A dask, CuPy or NumPy image, with or without a channel axis. The result is of the same kind.
    size
        Of a window: one number, or height and width. By default, that which the model declares.
    stride
        Likewise, from one window to the next. By default the size.
    partial
        Whether to add a last row and column of windows that stick out, where the others leave
        some of the image over.
    mode, cval
        How the image continues beyond its edges, as in `scipy.ndimage`, but for "wrap".
    mask
        A plane of booleans on any grid over the whole of `x`, which is computed now, or shapes in
        its pixels. Windows that touch none of it are not run, and blocks of only such windows are
        not read.
    fill
        Their result: by default NaN, or 0 for integers.
    channel_axis
        That of `x`, whatever the model's layout.

    Returns
    -------
    An array of shape ``(rows, columns, ...)``, which ends in the shape of one window's result.

    Examples
    --------
    >>> features = ga.interop.onnx.map_windows(encoder, slide[0], mask=ga.color.tissue_mask(slide))
    >>> features[10:20, 30:40].compute()  # Runs these windows only.
    """
    chain, x, partial = chain_of(model), as_real_array(x), choice("partial", partial, (True, False))
    beyond = _beyond(chain, x, mode, cval, fill)
    shapes, axes = _shapes(chain, x, size, channel_axis)
    strides = shapes[0][:2] if stride is None else _pair("stride", stride, 1)
    lines = [covering(x.shape[axes[n]], shapes[0][n], strides[n], partial) for n in (0, 1)]
    tiles = tuple(Line(line.count, 1, 1, line.count) for line in lines)
    return map_tiles(Tiling(chain, shapes, axes, _grid(lines, mask), tiles, None, *beyond), x)


@_stitched
def map_dense(
    model: Model,
    x: Any,
    size: int | Sequence[int] | None = None,
    *,
    overlap: int | Sequence[int] = 0,
    blend: Literal["crop", "linear", "mean"] = "crop",
    downsample: float | None = None,
    mode: str = "reflect",
    cval: float = 0,
    mask: Any = None,
    fill: float | None = None,
    channel_axis: int = -1,
) -> Any:
    """One map, stitched from the maps that a model gives for overlapping windows of an image.

    Parameters
    ----------
    model, x, size, mode, cval, mask, fill, channel_axis
        As for `map_windows`.
    overlap
        How many pixels of `x` the maps of two neighbouring windows share: one number, or one for
        y and one for x. The outer windows stick out of the image by half of it.
    blend
        What a shared pixel gets. "crop": the value of the window whose centre is nearest.
        "linear": a fade from one window to the next. "mean": the windows' mean. The last two need
        floats, and run the windows on the border of two blocks in both.
    downsample
        How many pixels of `x` one pixel of the model's map spans. It is needed if that map has
        another size than the window. A map that then spans less than the window is taken to be
        its centre, as from convolutions without padding.

    Returns
    -------
    A map of the image's height and width over `downsample`, rounded up. Its channels, if the model
    gives any, are where those of `x` are, or else last.

    Examples
    --------
    >>> classes = ga.interop.onnx.map_dense(unet, slide[0], 512, overlap=64)
    >>> ga.to_zarr(classes, "classes.ome.zarr", axes="yxc", mpp=slide.mpp)
    """
    chain, x, overlaps = chain_of(model), as_real_array(x), _pair("overlap", overlap, 0)
    if choice("blend", blend, ("crop", "linear", "mean")) != "crop" and chain.dtype.kind != "f":
        raise ArgumentError(f"{chain.dtype} results cannot be blended; use blend='crop'")
    beyond = _beyond(chain, x, mode, cval, fill)
    shapes, axes = _shapes(chain, x, size, channel_axis)
    factor = _as_downsample(downsample, shapes[0][:2], shapes[-1])
    each = zip((x.shape[axis] for axis in axes), shapes[0], shapes[-1], overlaps, strict=False)
    lines, tiles = zip(*(overlapping(*axis, factor) for axis in each), strict=True)
    return map_tiles(Tiling(chain, shapes, axes, _grid(lines, mask), tiles, blend, *beyond), x)


def _grid(lines: Sequence[Line], mask: Any) -> TileGrid:
    """With the windows that touch a mask."""
    grid, shape = TileGrid(tuple(lines)), tuple(line.length for line in lines)
    if mask is None:
        return grid
    spans = [np.add.outer([0.0, line.size], line.start(np.arange(line.count))) for line in lines]
    if are_shapes(mask):
        polygons = Polygons.of(as_geometries("mask", mask), shape, (1, 1))
        return grid.only(coverage.of_shapes(polygons, shape, *spans) > 0)
    mask = as_mask_array("mask", mask)
    if mask.ndim != 2 or mask.dtype.kind not in "biu" or not mask.size:
        raise ArgumentError(
            f"mask must be shapes or a plane of booleans, such as ga.color.tissue_mask(slide), not "
            f"{mask.dtype} of shape {mask.shape}"
        )
    (rows, columns), (height, width) = mask.shape, shape
    # A level's size is rounded, and some scanners pad it.
    if abs(rows * width - columns * height) > height + width + 0.02 * rows * width:
        raise ArgumentError(
            f"a mask of shape {mask.shape} does not cover an image of {shape}; crop both alike, or "
            "slice the result instead"
        )
    down, across = (at * m / n for at, m, n in zip(spans, mask.shape, shape, strict=True))
    return grid.only(coverage.of_array(mask, down, across) > 0)


def _shapes(chain: Chain, x: Any, size: Any, channel_axis: Any) -> tuple[tuple[Shape, ...], Shape]:
    """A tiling's `shapes` and `axes`."""
    if x.ndim not in (2, 3) or not x.size:
        raise ArgumentError(f"expected one image, with or without channels, not {x.shape}")
    channels = [as_axis(channel_axis, 3, "channel_axis")] * (x.ndim - 2)
    axes = (*(axis for axis in range(x.ndim) if axis not in channels), *channels)
    if size is None and not (len(size := chain.stages[0].fixed_size) == 2 and all(size)):
        raise ArgumentError("the model does not declare the size of its windows; give size")
    window = (*_pair("size", size, 1), *(x.shape[axis] for axis in channels))
    device = planned_device(x) if isinstance(x, da.Array) else device_of(x)
    return chain.shapes(window, x.dtype, device), axes


def _beyond(chain: Chain, x: Any, mode: Any, cval: Any, fill: Any) -> tuple[str, Any, Any]:
    """A tiling's `mode`, `cval` and `fill`."""
    if (mode := as_mode(mode)) == "wrap":
        raise ArgumentError("windows do not wrap; use 'reflect', 'mirror', 'nearest', 'constant'")
    if fill is None:
        fill = math.nan if chain.dtype.kind == "f" else 0
    cval = _value("cval", cval, x.dtype) if mode == "constant" else 0
    return mode, cval, _value("fill", fill, chain.dtype)


def _pair(name: str, value: Any, least: int) -> tuple[int, ...]:
    return tuple(as_integer(name, n, least) for n in per_axis(name, value, 2))


def _value(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    if not (isinstance(number := as_scalar(value), int | float) and holds(dtype, number)):
        raise ArgumentError(f"{name}={value!r} is not a value of {dtype}")
    return number


def _as_downsample(downsample: Any, size: tuple[int, ...], result: tuple[int, ...]) -> Fraction:
    if len(result) not in (2, 3):
        raise ArgumentError(f"the model gives {result} for a window, not a map; use map_windows")
    if downsample is None and result[:2] != size:
        raise ArgumentError(
            f"the model gives a map of {result[:2]} for a window of {size}. Give downsample=1 if "
            f"that is the window's centre, or downsample={size[0] / result[0]:g} if it is all of "
            "it; or check the model's output_layout"
        )
    factor = as_number("downsample", 1 if downsample is None else downsample, 1 / _FINEST)
    return Fraction(factor).limit_denominator(_FINEST)
