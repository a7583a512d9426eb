"""What the standard tags say about an image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from tifffile import DATATYPE, PHOTOMETRIC, TiffPage

from gpuarrays.formats import text, units
from gpuarrays.formats.tiff.encoding import decodes_to_rgb
from gpuarrays.formats.tiff.file import short_ndpi_text
from gpuarrays.model import Calibration, Channel, Description, Level
from gpuarrays.model.layout import RGB_NAMES

_TEXT_TAGS = (
    *("ImageDescription", "Make", "Model", "Software", "DateTime", "Artist", "Copyright"),
    *("DocumentName", "PageName", "HostComputer"),
)
_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_FINEST_PRINT, _COARSEST_SCAN = 20.0, 250.0
"""In micrometres: 1,200 dpi is 21, and 100 dpi is 254."""
_PRINT_RESOLUTIONS = np.array([72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200])
_ROUNDING = 0.03
"""In dpi. A PNG, and so a TIFF that is made from one, has whole dots to the metre."""
_INLINE_BYTES = 4


def describe(page: TiffPage, level: Level) -> Description:
    """From the first page of level 0."""
    properties = {f"tiff.{name}": value for name in _TEXT_TAGS if (value := text_of(page, name))}
    properties["tiff.PhotometricInterpretation"] = getattr(page.photometric, "name", "unknown")
    if isinstance(orientation := page.tags.valueof("Orientation"), int) and orientation != 1:
        properties["tiff.Orientation"] = str(int(orientation))
    channels = tuple(map(Channel, _channel_names(page, level)))
    if "c" not in level.axes and (colour := palette_colour(page)):
        channels = (Channel(colour=colour),)
    profile = page.tags.valueof("InterColorProfile")
    description = Description(
        channels=channels,
        icc_profile=profile if isinstance(profile, bytes) else None,
        discrete=page.photometric == PHOTOMETRIC.PALETTE and not palette_colour(page),
    )
    return amended(description, properties, _spacing(page))


def amended(
    description: Description, properties: Mapping[str, str], spacing: Mapping[str, float | None]
) -> Description:
    """With further properties, and with the steps in micrometres that are known."""
    steps = {axis: Calibration.micrometres(step) for axis, step in spacing.items() if step}
    return replace(
        description,
        properties={**description.properties, **properties},
        calibrations={**description.calibrations, **steps},
    )


def text_of(page: TiffPage, tag: int | str = "ImageDescription") -> str:
    """Empty if the tag is absent. tifffile decodes most text, and gives bytes for the rest."""
    value, found = page.tags.valueof(tag), page.tags.get(tag)
    in_ndpi = page.parent.tiff.is_ndpi
    if in_ndpi and found and found.dtype == DATATYPE.ASCII and found.count <= _INLINE_BYTES:
        file = cast(BinaryIO, page.parent.filehandle)
        value = short_ndpi_text(file, page.offset, found.offset) or value
    if isinstance(value, bytes):
        return text.decode(value).strip("\0")
    return value if isinstance(value, str) else ""


def pixel_size(page: TiffPage, axis: str) -> float:
    """In the file's unit, whatever that is. Zero if it is not given."""
    match page.tags.valueof(f"{axis.upper()}Resolution"):
        case (pixels, length) if pixels:
            return float(length / pixels)
    return 0.0


def is_for_print(step: float, unit: str) -> bool:
    """Whether a step in micrometres is a writer's default: a screen's or a printer's resolution."""
    if step < _FINEST_PRINT:
        return False
    dots = units.MICROMETRES["inch"] / step
    # In a metric unit, a round step such as 50 µm is a whole number of dots too.
    is_meant = unit == "inch" or (round(dots) % 10 == 0 and abs(step - round(step)) > 1e-3)
    if is_meant and abs(dots - round(dots)) < _ROUNDING:
        return True
    # Some convert it to their unit, roughly, and some only change the unit's name.
    given = np.array([[dots], [units.MICROMETRES[unit] / step]])
    return bool(np.isclose(given, _PRINT_RESOLUTIONS, rtol=0.005).any())


def ramp_colour(table: NDArray[Any]) -> str | None:
    """The colour to which a table of (3, entries) rises evenly from black, if it does."""
    if abs(table - table[:, -1:] * np.linspace(0, 1, table.shape[1])).max() > 1.5:
        return None
    return table[:, -1].astype(np.uint8).tobytes().hex().upper()


def palette_colour(page: TiffPage) -> str | None:
    """Microscopes save a channel's colour as a palette."""
    table = page.colormap
    if not isinstance(table, np.ndarray) or table.ndim != 2 or len(table) != 3 or not table.size:
        return None
    # Writers fill the high byte of each entry, or the low one, or both.
    return (
        ramp_colour(table >> 8 if table.max() > 255 else table)
        if table.dtype.kind in "iu"
        else None
    )


def _spacing(page: TiffPage) -> dict[str, float]:
    if (unit := _UNITS.get(page.resolutionunit)) is None:
        return {}
    spacing = {axis: units.MICROMETRES[unit] * pixel_size(page, axis) for axis in "yx"}
    is_real = all(0 < s < _COARSEST_SCAN and not is_for_print(s, unit) for s in spacing.values())
    return spacing if is_real else {}


def _channel_names(page: TiffPage, level: Level) -> tuple[str, ...]:
    if "s" in level.axes or "c" not in level.axes or page.samplesperpixel not in (3, 4):
        return ()
    if decodes_to_rgb(page):
        return (*RGB_NAMES, "alpha")[: page.samplesperpixel]
    if page.photometric == PHOTOMETRIC.YCBCR:
        return ("Y", "Cb", "Cr", "alpha")[: page.samplesperpixel]
    return ()
