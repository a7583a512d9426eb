"""The levels and the metadata of a slide that OpenSlide has opened."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuarrays.formats import limits, text
from gpuarrays.formats.base import Files, UnreadableError
from gpuarrays.formats.openslide.handle import Handle, Plan, library
from gpuarrays.formats.spool import Once
from gpuarrays.model import Calibration, Channel, DelegatedLevel, Description, Layout, Region
from gpuarrays.model.layout import RGB_NAMES, as_colour

_CHUNK = 512
"""OpenSlide resamples by where a read begins, so reads begin only on a grid of this step."""

_Draw: TypeAlias = Callable[[Region, Any], Any]
"""From a chunk and OpenSlide's handle to an RGBA image of Pillow's."""
_PLANES = "all focal planes but one"
_CHANNELS = "the separate channels, which OpenSlide draws as RGB"
_BITS = "the bits of each sample beyond 8"
_MOST_DRAWN = {
    "hamamatsu.NoLayers": (1, _PLANES),
    "hamamatsu.BitsPerPixel": (24, _BITS),
    "mirax.GENERAL.VIMSLIDE_SLIDE_BITDEPTH": (8, _BITS),
    "ventana.Z-layers": (1, _PLANES),
    "zeiss.Information.Image.ComponentBitCount": (8, _BITS),
    "zeiss.Information.Image.SizeC": (1, _CHANNELS),
    "zeiss.Information.Image.SizeT": (1, "all time points but one"),
    "zeiss.Information.Image.SizeZ": (1, _PLANES),
}
_MIRAX_LAYER = re.compile(r"(mirax\.HIERARCHICAL\.HIER_\d+_)NAME")


class Slide:
    def __init__(self, files: Files, plan: Plan) -> None:
        self._files, self._plan = files, plan
        self._handles: Once[Handle] = Once()

    @property
    def handle(self) -> Handle:
        return self._handles.get(partial(Handle, self._files, self._plan))

    def describe(self, vendor: str, handle: Any) -> Layout:
        api = library()
        found = {key: api.get_property_value(handle, key) for key in api.get_property_names(handle)}
        glass = bytes.fromhex(as_colour(found.get("openslide.background-color")) or "FFFFFF")
        canvas = partial(_Canvas, self, vendor, glass)
        levels, downsamples, associated = [], [], {}
        for n in range(api.get_level_count(handle)):
            downsamples.append(api.get_level_downsample(handle, n))
            size, draw = api.get_level_dimensions(handle, n), partial(_draw, n, downsamples[n])
            levels.append(canvas(size, _CHUNK, draw).level(f"level {n}"))
        for name in api.get_associated_image_names(handle):
            size, draw = api.get_associated_image_dimensions(handle, name), partial(_draw_all, name)
            with suppress(UnreadableError):
                associated[name] = canvas(size, max(size), draw).level(name)
        steps = {axis: text.positive(found.get(f"openslide.mpp-{axis}")) for axis in "yx"}
        description = Description(
            calibrations={axis: Calibration.micrometres(n) for axis, n in steps.items() if n},
            channels=tuple(map(Channel, RGB_NAMES)),
            properties={**found, **self._plan.properties},
            icc_profile=api.read_icc_profile(handle) if api.read_icc_profile.available else None,
        )
        return Layout(
            format=vendor,
            levels=tuple(levels),
            description=description,
            associated=associated,
            downsamples=tuple(downsamples),
            companions=self._plan.files,
            unread=tuple(dict.fromkeys(_unread(description.properties))),
        )

    def check_unchanged(self) -> None:
        """OpenSlide opens files again as it reads. Those from a URL are private copies."""
        for file in self._plan.files:
            if not file.url:
                with self._files.open(file):
                    pass


@dataclass(frozen=True)
class _Canvas:
    """One image, drawn chunk by chunk over the colour of the glass."""

    slide: Slide
    vendor: str
    glass: bytes
    size: tuple[int, int]
    """Width and height."""
    step: int
    draw: _Draw

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], len(self.glass)

    def level(self, name: str) -> DelegatedLevel:
        limits.check_shape(name, self.shape)
        chunk = [min(self.step, length) for length in self.shape[:2]]
        limits.check_tiles(name, chunk, chunk, pixel_bytes=4)
        return DelegatedLevel(
            name=name,
            axes="yxc",
            shape=self.shape,
            dtype=np.dtype(np.uint8),
            background=sum(self.glass) // len(self.glass),
            chunk_shape=(*chunk, len(self.glass)),
            encoding=self.vendor,
            reader="OpenSlide",
            read=self._read,
        )

    def _read(self, region: Region) -> NDArray[Any]:
        out, step = np.empty(region.shape, np.uint8), self.step
        starts = (range(span.start // step * step, span.stop, step) for span in region.spans[:2])
        try:
            for corner in itertools.product(*starts):
                chunk = Region.whole((step, step, 3)).shift((*corner, 0)).clip(self.shape)
                part = chunk.shift([-n for n in region.start]).clip(region.shape)
                out[part.key] = self._pixels(chunk)[part.shift(region.start).within(chunk)]
        finally:
            self.slide.check_unchanged()
        return out

    def _pixels(self, chunk: Region) -> NDArray[Any]:
        from PIL import Image

        drawn = self.slide.handle.call(partial(self.draw, chunk))
        pixels = Image.new("RGB", drawn.size, tuple(self.glass))
        pixels.paste(drawn, mask=drawn)
        return np.asarray(pixels)


def _draw(level: int, downsample: float, chunk: Region, handle: Any) -> Any:
    (top, left, _), (height, width, _) = chunk.start, chunk.shape
    x, y = round(left * downsample), round(top * downsample)
    return library().read_region(handle, x, y, level, width, height)


def _draw_all(name: str, chunk: Region, handle: Any) -> Any:
    return library().read_associated_image(handle, name)


def _unread(properties: Mapping[str, str]) -> Iterator[str]:
    """What a slide's properties show that OpenSlide does not draw."""

    def count(name: str) -> float:
        return text.number(properties.get(name)) or 0

    yield from (phrase for name, (most, phrase) in _MOST_DRAWN.items() if count(name) > most)
    if "FLUORESCENCE" in properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
        yield _CHANNELS
    for name, value in properties.items():
        layer = _MIRAX_LAYER.fullmatch(name)
        if layer and value == "Microscope focus level" and count(f"{layer[1]}COUNT") > 1:
            yield _PLANES
