"""ImageJ: a plain stack, whose description gives the unit of its resolution tags."""

from dataclasses import replace

from gpuarrays.formats import units
from gpuarrays.formats.base import UnreadableError
from gpuarrays.formats.tiff import generic, tags
from gpuarrays.formats.tiff.file import Tiff
from gpuarrays.model import Calibration, Choice, Layout

_SPARE_BYTES = 1024
_PRINTERS_UNITS = ("cm", "inch")
"""ImageJ takes them from a resolution such as 72 dpi, so they are left to the tags."""


def recognises(tiff: Tiff) -> bool:
    return bool(tiff.is_imagej)


def read_layout(tiff: Tiff, series: Choice) -> Layout:
    layout = generic.read_layout(tiff, series)
    _check_stack(tiff)
    if layout.series:
        return layout
    found = {axis: at for axis, at in _calibrations(tiff).items() if axis in layout.levels[0].axes}
    calibrations = {**layout.description.calibrations, **found}
    return replace(layout, description=replace(layout.description, calibrations=calibrations))


def _check_stack(tiff: Tiff) -> None:
    """tifffile takes ImageJ's stack for its first page if the rest is cut off.

    A page that was copied out of a stack may still have its description, but no pixels follow it.
    """
    page, count = tiff.pages.first, (tiff.imagej_metadata or {}).get("images")
    if isinstance(count, int) and page.is_contiguous and tiff.series[0].size == page.size:
        after = tiff.key.size - page.dataoffsets[0] - page.nbytes
        if page.offset < page.dataoffsets[0] and _SPARE_BYTES < after < (count - 1) * page.nbytes:
            raise UnreadableError(f"it is cut off, and cannot hold its {count} pages")


def _calibrations(tiff: Tiff) -> dict[str, Calibration]:
    fields, page, found = tiff.imagej_metadata or {}, tiff.pages.first, {}
    steps = {"z": fields.get("spacing"), **{axis: tags.pixel_size(page, axis) for axis in "yx"}}
    for axis, step in steps.items():
        unit = str(fields.get(f"{axis}unit", fields.get("unit"))).replace(r"\u00B5", "u")
        if unit not in _PRINTERS_UNITS and (size := units.quantity(step, unit, units.MICROMETRES)):
            found[axis] = Calibration.micrometres(size)
    unit = str(fields.get("tunit", "sec"))
    if interval := units.quantity(fields.get("finterval"), unit, units.SECONDS):
        found["t"] = Calibration(interval, "second")
    return found
