"""TIFF files: their pyramids and metadata. tifffile parses the structure."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import tifffile
from tifffile import PHOTOMETRIC, TiffPage, TiffPageSeries

from gpuarrays.errors import ArgumentError, FormatError, GPUArraysError
from gpuarrays.formats import aperio
from gpuarrays.formats.tiff_level import UnreadableError, decodes_to_rgb, read_level
from gpuarrays.model import Calibration, Channel, Description, Layout, Level
from gpuarrays.model.layout import RGB_NAMES

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ASSOCIATED = ("label", "macro", "thumbnail")
_TEXT_TAGS = ("ImageDescription", "Make", "Model", "Software", "DateTime", "Artist", "Copyright")
_MICROMETRES_PER_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
_COARSEST_MPP = 20.0
"""Writers default to a screen's or a printer's resolution: 72 dpi is 353, 1,200 dpi is 21."""


def read_layout(path: str, series: int) -> Layout:
    try:
        with tifffile.TiffFile(path) as tiff:
            return _layout(tiff, series)
    except GPUArraysError:
        raise
    except UnreadableError as error:
        raise FormatError(f"{path} cannot be read: {error}") from None
    except Exception as error:  # A damaged directory makes tifffile fail in many ways.
        raise FormatError(f"{path} is a damaged TIFF file: {error!r}") from error


def _layout(tiff: tifffile.TiffFile, series: int) -> Layout:
    if not tiff.series:
        raise UnreadableError("it holds no image, or is cut off before its first directory")
    pyramids = _pyramids(tiff)
    if not 0 <= series < len(pyramids):
        count = len(pyramids)
        raise ArgumentError(f"{tiff.filehandle.path} has {count} series, and no series {series}")
    levels = tuple(read_level(level, f"level {n}") for n, level in enumerate(pyramids[series]))
    page = pyramids[series][0].keyframe

    properties = {
        f"tiff.{name}": text for name in _TEXT_TAGS if isinstance(text := _tag(page, name), str)
    }
    properties["tiff.PhotometricInterpretation"] = getattr(page.photometric, "name", "unknown")
    spacing = _spacing(page)
    if page.is_svs:
        properties |= aperio.properties(page.description)
        spacing = aperio.spacing(properties) or spacing
    profile = _tag(page, "InterColorProfile")
    return Layout(
        format="svs" if page.is_svs else "tiff",
        levels=levels,
        associated=dict(_associated(pyramid[0] for pyramid in pyramids[1:])),
        description=Description(
            calibrations={axis: Calibration.micrometres(step) for axis, step in spacing.items()},
            channels=tuple(map(Channel, _channel_names(page, levels[0]))),
            properties=properties,
            icc_profile=profile if isinstance(profile, bytes) else None,
        ),
        cut_off=_is_cut_off(tiff),
    )


def _pyramids(tiff: tifffile.TiffFile) -> list[list[TiffPageSeries]]:
    """tifffile's pyramids, with the levels that it sets apart because of a large step."""
    pyramids: list[list[TiffPageSeries]] = []
    for series in tiff.series:
        if pyramids and _is_level_of(pyramids[-1][0], series):
            pyramids[-1] = sorted([*pyramids[-1], *series.levels], key=lambda level: -level.size)
        else:
            pyramids.append(list(series.levels))
    return pyramids


def _is_level_of(base: TiffPageSeries, series: TiffPageSeries) -> bool:
    fine, page = base.keyframe, series.keyframe
    marked = page.is_reduced or fine.is_svs
    if not (page.is_tiled and marked) or series.name.lower() in ("label", "macro"):
        return False
    skew = abs(page.imagewidth * fine.imagelength - page.imagelength * fine.imagewidth)
    return (
        (series.axes, series.dtype, len(series)) == (base.axes, base.dtype, len(base))
        and page.samplesperpixel == fine.samplesperpixel
        and page.imagewidth < fine.imagewidth
        and skew <= 2 * (fine.imagewidth + fine.imagelength)  # Two pixels of rounding.
    )


def _is_cut_off(tiff: tifffile.TiffFile) -> bool:
    """Whether a directory lies beyond the end of the file. tifffile skips those."""
    file, form = tiff.filehandle, tiff.tiff
    file.seek(tiff.pages.next_page_offset or file.size)
    link = file.read(form.offsetsize).ljust(form.offsetsize, b"\0")
    offsets = (*struct.unpack(form.offsetformat, link), *(tiff.pages.first.subifds or ()))
    return bool(max(offsets) >= file.size)


def _tag(page: TiffPage, name: str) -> Any:
    return page.tags.valueof(name)


def _associated(others: Iterable[TiffPageSeries]) -> Iterator[tuple[str, Level]]:
    for series in others:
        if (name := series.name.lower()) in _ASSOCIATED:
            # An unreadable photograph, as anonymisers leave them, must not lock the slide away.
            with suppress(UnreadableError):
                yield name, read_level(series, name)


def _spacing(page: TiffPage) -> dict[str, float]:
    unit = _MICROMETRES_PER_UNIT.get(page.resolutionunit, 0)
    spacing = {}
    for axis in "yx":
        match _tag(page, f"{axis.upper()}Resolution"):
            case (pixels, length) if pixels and 0 < unit * length / pixels < _COARSEST_MPP:
                spacing[axis] = unit * length / pixels
            case _:
                return {}
    return spacing


def _channel_names(page: TiffPage, level: Level) -> tuple[str, ...]:
    if "s" in level.axes or page.samplesperpixel not in (3, 4):
        return ()
    if decodes_to_rgb(page):
        return (*RGB_NAMES, "alpha")[: page.samplesperpixel]
    if page.photometric == PHOTOMETRIC.YCBCR:
        return ("Y", "Cb", "Cr", "alpha")[: page.samplesperpixel]
    return ()
