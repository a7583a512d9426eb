"""Chooses how each level of an image is encoded."""

import numpy as np

from gpuarrays.errors import ArgumentError
from gpuarrays.model.axes import channel_count
from gpuarrays.model.layout import RGB_NAMES
from gpuarrays.writing.container import StoredPyramid
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import QUALITY, Options
from gpuarrays.writing.pyramid import Pyramid, Tiling
from gpuarrays.writing.tiff.levels import Jpeg, Lossless, TiffLevel

TILE_MULTIPLE = 16


def planned(image: Image, path: str, options: Options) -> StoredPyramid[TiffLevel]:
    name, is_discrete = str(options.codec), image.description.is_discrete(image.dtype)
    samples = colour_samples(image)
    codec: Jpeg | Lossless
    if name == "jpeg":
        if image.dtype != np.uint8 or is_discrete:
            found = "labels" if is_discrete else image.array.dtype
            raise ArgumentError(f"codec='jpeg' takes 8-bit intensities, not {found}; leave it out")
        codec, samples = Jpeg(options.quality or QUALITY), samples * (samples == 3)
    else:
        # Bio-Formats has no predictor for floats, and objects' numbers gain nothing from one.
        predicts = name != "none" and image.dtype.kind in "iu" and not is_discrete
        codec = Lossless(name if name in ("zstd", "none") else "deflate", predicts)
    plan = Pyramid.multiscale(image, options, Tiling(multiple=TILE_MULTIPLE, samples=samples > 1))
    tags = codec.tags
    levels = (TiffLevel(level, f"{path}/{n}", codec, tags) for n, level in enumerate(plan.levels))
    return StoredPyramid(plan, tuple(levels))


def colour_samples(image: Image) -> int:
    """3 or 4 if its channels are red, green, blue and perhaps alpha, and else 1."""
    axes, channels = image.axes or "", image.description.channels
    count = channel_count(axes, image.array.shape)
    names = tuple((channel.name or "").lower() for channel in channels)
    if any(names) or any(channel.colour for channel in channels):
        is_colour = names == (*RGB_NAMES, "alpha")[: max(count, 3)]
    else:
        is_colour = axes.endswith("c") and count in (3, 4)
    return count if is_colour and image.dtype.name in ("uint8", "uint16") else 1
