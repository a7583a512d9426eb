"""Chooses how each level of an image is encoded."""

import re
from dataclasses import replace

import numpy as np
from tifffile import COMPRESSION

from gpuarrays.errors import ArgumentError
from gpuarrays.model.axes import channel_count
from gpuarrays.model.layout import RGB_NAMES
from gpuarrays.writing import lossy
from gpuarrays.writing.container import StoredPyramid
from gpuarrays.writing.copied import CannotCopyError, Copied
from gpuarrays.writing.image import Image
from gpuarrays.writing.options import QUALITY, Options
from gpuarrays.writing.pyramid import Pyramid, Tiling
from gpuarrays.writing.tiff.copied import CopiedTiles, jpeg2000_code
from gpuarrays.writing.tiff.levels import Lossless, TiffLevel

TILE_MULTIPLE = 16

_JPEG = {"compression": COMPRESSION.JPEG}
"""tifffile then says that colour is YCbCr 4:2:0."""
_COMPACT = re.compile("jp|j2k|webp")
"""Finds the names of the codecs that beat deflate."""


def planned(image: Image, path: str, options: Options) -> StoredPyramid[TiffLevel]:
    name, is_discrete = options.codec, image.description.is_discrete(image.dtype)
    samples = colour_samples(image)
    if isinstance(copied := _copying(image, options), CopiedTiles):
        return _with_copied_tiles(image, path, options, copied)
    codec: lossy.NewJpeg | Lossless
    if name == "jpeg":
        if image.dtype != np.uint8 or is_discrete:
            found = "labels" if is_discrete else image.array.dtype
            raise ArgumentError(f"codec='jpeg' takes 8-bit intensities, not {found}; leave it out")
        codec, samples = lossy.NewJpeg(options.quality or QUALITY), samples * (samples == 3)
    else:
        # Bio-Formats has no predictor for floats, and objects' numbers gain nothing from one.
        predicts = image.dtype.kind in "iu" and not is_discrete
        codec = Lossless("zstd" if name == "zstd" else "deflate", predicts)
    plan = Pyramid.multiscale(image, options, Tiling(multiple=TILE_MULTIPLE, samples=samples > 1))
    tags = codec.tags if isinstance(codec, Lossless) else _JPEG
    levels = (TiffLevel(level, f"{path}/{n}", codec, tags) for n, level in enumerate(plan.levels))
    return StoredPyramid(plan, tuple(levels))


def why_large(image: Image, options: Options) -> list[str]:
    """A phrase for what is left out, if the default could not keep a slide's compact tiles."""
    if not (image.source and _COMPACT.search(image.source.level.codec)):
        return []
    reason = _copying(image, options)
    phrase = f"the source's compression, without which the file is larger, since {reason}"
    return [phrase] * isinstance(reason, str)


def _copying(image: Image, options: Options) -> CopiedTiles | str | None:
    """Text is the reason why the default is lossless."""
    if options.codec not in ("auto", "copy"):
        return None
    try:
        copied = Copied.of(image)
        if options.chunks:
            raise CannotCopyError("chunks asks for new tiles")
        is_discrete = image.description.is_discrete(image.dtype)
        if options.downsample == "mode" or (is_discrete and not options.downsample):
            raise CannotCopyError("the coarser levels must have no new values")
        return CopiedTiles.taking(copied)
    except CannotCopyError as error:
        if options.codec == "copy":
            raise
        return str(error.args[0])


def _with_copied_tiles(
    image: Image, path: str, options: Options, copied: CopiedTiles
) -> StoredPyramid[TiffLevel]:
    plan = Pyramid.multiscale(image, options, replace(copied.tiling, multiple=TILE_MULTIPLE))
    base, *coarser = plan.levels
    levels = [TiffLevel(base, f"{path}/0", copied, copied.tags, copied.blank, copied.corrections)]
    if coarser:
        codec = lossy.above(copied, options.quality or QUALITY)
        for n, level in enumerate(coarser, 1):
            tags, blank = {"compression": jpeg2000_code(copied.tiled.samples == 1)}, b""
            if isinstance(codec, lossy.NewJpeg):
                pixels = np.full((*level.chunk[-2:], copied.tiled.samples), level.fill, np.uint8)
                # At a lower quality, the background would not come back exactly.
                tags, blank = _JPEG, lossy.NewJpeg(100).compress(pixels)
            levels.append(TiffLevel(level, f"{path}/{n}", codec, tags, blank))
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
