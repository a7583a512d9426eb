"""What a slide's properties show that OpenSlide does not draw."""

import re
from collections.abc import Iterator, Mapping

from gpuarrays.formats import text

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


def in_properties(properties: Mapping[str, str]) -> Iterator[str]:
    def count(name: str) -> float:
        return text.number(properties.get(name)) or 0

    yield from (phrase for name, (most, phrase) in _MOST_DRAWN.items() if count(name) > most)
    if "FLUORESCENCE" in properties.get("mirax.GENERAL.SLIDE_TYPE", ""):
        yield _CHANNELS
    for name, value in properties.items():
        layer = _MIRAX_LAYER.fullmatch(name)
        if layer and value == "Microscope focus level" and count(f"{layer[1]}COUNT") > 1:
            yield _PLANES
