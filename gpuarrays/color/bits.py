"""Tells values of 8 to 14 bits in a 16-bit image, given how bright its glass should be."""

import itertools
from typing import Any

import dask
import dask.array as da

from gpuarrays.errors import ArgumentError
from gpuarrays.model import Block

_BLACK, _DIMMEST = 1 / 512, 0.3
"""Any field of tissue lets the second share of the light through somewhere. 14 bits cannot."""
_WINDOWS, _WINDOW = 4, 64


def if_all_bits_are_used(result: Any, image: Any, channel_axis: int, glass: float) -> Any:
    """`result`, which fails if `image` is far too dark for glass of that value.

    One block may be rightly dark, so a lazy image is judged once, on windows from all over it.
    """
    if not isinstance(image, da.Array):
        _check(glass, image)
        return result
    verdict = dask.delayed(_check, pure=True)(glass, *_windows(image, channel_axis))
    return result.map_blocks(_after, verdict, meta=result._meta)


def _windows(image: Any, channel_axis: int) -> list[Any]:
    others = [axis for axis in range(image.ndim) if axis != channel_axis]
    spans = [[slice(None)] for _ in image.shape]
    for axis in others:
        edge, count = (_WINDOW, _WINDOWS) if axis in others[-2:] else (1, 1)
        if (length := image.shape[axis]) > edge * count:
            starts = ((2 * n + 1) * length // (2 * count) - edge // 2 for n in range(count))
            spans[axis] = [slice(start, start + edge) for start in starts]
    return [image[key] for key in itertools.product(*spans)]


def _check(glass: float, *parts: Block) -> None:
    brightest = max((int(part.max()) for part in parts if part.size), default=0)
    if _BLACK * glass < brightest < _DIMMEST * glass:
        raise ArgumentError(
            f"on the scale of {parts[0].dtype}, glass is at {glass:.0f}, but this image reaches "
            f"only {brightest}; divide it by its own scale, such as 4095 for 12 bits"
        )


def _after(block: Block, _: None) -> Block:
    return block
