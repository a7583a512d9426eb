"""What the standard tags say about an image."""

from collections.abc import Mapping
from dataclasses import replace

from tifffile import PHOTOMETRIC, TiffPage

from gpuarrays.formats.tiff.encoding import decodes_to_rgb
from gpuarrays.model import Calibration, Channel, Description, Level
from gpuarrays.model.layout import RGB_NAMES

_TEXT_TAGS = ("ImageDescription", "Make", "Model", "Software", "DateTime", "Artist", "Copyright")
_MICROMETRES_PER_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
_COARSEST_MPP = 20.0
"""Writers default to a screen's or a printer's resolution: 72 dpi is 353, 1,200 dpi is 21."""


def describe(page: TiffPage, level: Level) -> Description:
    """From the first page of level 0."""
    properties = {f"tiff.{name}": text for name in _TEXT_TAGS if (text := text_of(page, name))}
    properties["tiff.PhotometricInterpretation"] = getattr(page.photometric, "name", "unknown")
    profile = page.tags.valueof("InterColorProfile")
    description = Description(
        channels=tuple(map(Channel, _channel_names(page, level))),
        icc_profile=profile if isinstance(profile, bytes) else None,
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


def text_of(page: TiffPage, tag: int | str) -> str:
    """tifffile gives bytes for text that has a stray byte."""
    value = page.tags.valueof(tag)
    if isinstance(value, bytes):
        return value.decode(errors="replace").strip("\0")
    return value if isinstance(value, str) else ""


def pixel_size(page: TiffPage, axis: str) -> float:
    """In the file's unit, whatever that is. Zero if it is not given."""
    match page.tags.valueof(f"{axis.upper()}Resolution"):
        case (pixels, length) if pixels:
            return float(length / pixels)
    return 0.0


def _spacing(page: TiffPage) -> dict[str, float]:
    unit = _MICROMETRES_PER_UNIT.get(page.resolutionunit, 0)
    spacing = {axis: unit * pixel_size(page, axis) for axis in "yx"}
    return spacing if all(0 < step < _COARSEST_MPP for step in spacing.values()) else {}


def _channel_names(page: TiffPage, level: Level) -> tuple[str, ...]:
    if "s" in level.axes or page.samplesperpixel not in (3, 4):
        return ()
    if decodes_to_rgb(page):
        return (*RGB_NAMES, "alpha")[: page.samplesperpixel]
    if page.photometric == PHOTOMETRIC.YCBCR:
        return ("Y", "Cb", "Cr", "alpha")[: page.samplesperpixel]
    return ()
